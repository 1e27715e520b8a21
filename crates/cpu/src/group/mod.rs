//! The grouping sink: a table of groups that lasts from one morsel to the next.
//!
//! Groups lie one after another in the order of their arrival, each as its key and its state. An
//! [index](index::GroupIndex) finds them, and can change its kind without moving them. A tile's rows
//! are first given their groups' places, and then each fold takes one pass, or
//! a JIT-compiled loop does all folds in one. Where many rows in a row have one key, they go as [runs].

mod index;
mod numbered;
mod runs;

use std::ops::Range;
use std::sync::Arc;

use manylane_kernel::group::{Moments, PairMoments, wide};
use manylane_kernel::{Fold, Groups, HeldGroups};

use crate::jit::{Routine, RoutineSpec, supports_folds};
use crate::layout::{MAX_TILE_ROWS, Mask};
use crate::{Isa, bits};
use index::GroupIndex;
pub use numbered::NumberedGroups;

const SMALL_GROUPS: usize = 1 << 16;

pub(crate) struct GroupTable {
    isa: Isa,
    key_words: usize,
    folds: Vec<Fold>,
    /// The first is no group. Dropped rows are folded into it, which spares the loops a test.
    groups: Groups,
    index: GroupIndex,
    rows: usize,
    /// The JIT-compiled loop for all folds at once, and its slots.
    routine: Option<(Arc<Routine>, Vec<u64>)>,
    /// Those of the last tile.
    runs: Vec<Range<usize>>,
}

impl GroupTable {
    pub fn new(isa: Isa, key_words: usize, folds: &[Fold]) -> Self {
        let mut groups = Groups::new(key_words, folds);
        groups.words.resize(groups.stride, 0);
        Self {
            isa,
            key_words,
            folds: folds.to_vec(),
            groups,
            index: GroupIndex::default(),
            rows: 0,
            routine: None,
            runs: Vec::new(),
        }
    }

    /// Moves to a JIT-compiled loop, if it can. Returns whether it did.
    pub fn generate(&mut self) -> bool {
        let is_possible = self.isa.width().is_some() && supports_folds(&self.folds);
        let spec = is_possible.then(|| RoutineSpec::Folds(self.folds.clone(), self.groups.stride));
        self.routine = spec.and_then(|spec| Some((Routine::get(&spec)?, Vec::new())));
        self.routine.is_some()
    }

    pub fn held(&self) -> HeldGroups {
        HeldGroups {
            groups: self.groups.len() - 1,
            rows: self.rows,
            len_bytes: 8 * self.groups.words.capacity() + self.index.len_bytes(),
        }
    }

    /// Empties the table. One that is small keeps its size, since it is likely to be flushed often.
    pub fn flush(&mut self) -> Groups {
        let mut empty = Self::new(self.isa, self.key_words, &self.folds);
        empty.routine = self.routine.take();
        if self.groups.len() <= SMALL_GROUPS {
            empty.groups.words.reserve(self.groups.words.len());
            empty.index = self.index.emptied();
        }
        let mut groups = std::mem::replace(self, empty).groups;
        let last = groups.words.len() - groups.stride;
        groups.words.copy_within(last.., 0);
        groups.words.truncate(last);
        groups
    }

    /// Adds the rows that are `alive`. `operands` has the keys, then what each fold reads.
    pub fn add(&mut self, operands: &[&[u64]], rows: usize, alive: &Mask) {
        let (keys, folded) = operands.split_at(self.key_words);
        self.rows += bits::count(self.isa, alive);
        match runs::find(self.isa, keys, rows, alive, &mut self.runs) {
            true => self.add_runs(keys, folded),
            false => self.add_rows(operands, alive, &mut [0; MAX_TILE_ROWS][..rows]),
        }
    }

    /// Also writes each row's group to `numbers`, which are zero.
    fn add_rows(&mut self, operands: &[&[u64]], alive: &Mask, numbers: &mut [u32]) {
        let ((keys, mut operands), rows) = (operands.split_at(self.key_words), numbers.len());
        (self.index).number(self.isa, &mut self.groups, keys, alive, numbers);
        if let Some((routine, slots)) = &mut self.routine {
            let states = self.groups.words[self.key_words..].as_mut_ptr();
            slots.clear();
            slots.extend([
                numbers.as_ptr().expose_provenance() as u64,
                states.expose_provenance() as u64,
            ]);
            slots.extend(
                operands
                    .iter()
                    .map(|values| values[..rows].as_ptr().expose_provenance() as u64),
            );
            // SAFETY: the routine is for these folds and this stride, each fold has a value for each row, and
            // the index gives only the numbers of groups that exist.
            return unsafe { routine.call(slots, &mut [], rows) };
        }
        let mut states = States {
            stride: self.groups.stride,
            words: &mut self.groups.words[self.key_words..],
            numbers,
        };
        for fold in &self.folds {
            let values = operands[0];
            match fold {
                Fold::Sum(_) => states.fold(values, |[sum], x| *sum = sum.wrapping_add(x)),
                Fold::Max(_) => states.fold(values, |[greatest], x| *greatest = x.max(*greatest)),
                Fold::FloatSum(_) => states.fold(values, |[sum], x| {
                    *sum = (f64::from_bits(*sum) + f64::from_bits(x)).to_bits();
                }),
                Fold::WideSum(_) => states.fold(values, |state: &mut [u64; 2], x| {
                    let sum = wide(state).wrapping_add((x as i64).into());
                    *state = [sum as u64, (sum >> 64) as u64];
                }),
                Fold::Moments(..) => {
                    operands = &operands[1..];
                    let mut counts = operands[0].iter();
                    states.fold(values, |state: &mut [u64; 4], x| {
                        if counts.next().is_some_and(|&counts| counts != 0) {
                            add_moment(state, f64::from_bits(x));
                        }
                    });
                }
                Fold::PairMoments(..) => {
                    let mut rest = operands[1].iter().zip(operands[2]);
                    operands = &operands[2..];
                    states.fold(values, |state: &mut [u64; 8], x| {
                        if let Some((&y, 1..)) = rest.next() {
                            add_pair(state, x, y);
                        }
                    });
                }
            }
            operands = &operands[1..];
            states.words = &mut states.words[fold.words()..];
        }
    }

    fn add_runs(&mut self, keys: &[&[u64]], operands: &[&[u64]]) {
        let (count, mut alive) = (self.runs.len(), Mask::default());
        let firsts = keys
            .iter()
            .flat_map(|key| self.runs.iter().map(|run| key[run.start]));
        let firsts: Vec<u64> = firsts.collect();
        let firsts: Vec<&[u64]> = firsts.chunks(count.max(1)).collect();
        let numbers = &mut [0; runs::MAX_RUNS][..count];
        bits::fill(&mut alive, count);
        (self.index).number(self.isa, &mut self.groups, &firsts, &alive, numbers);
        for (run, &number) in self.runs.iter().zip(&*numbers) {
            let state = &mut self.groups.words[number as usize * self.groups.stride + keys.len()..];
            runs::fold(self.isa, &self.folds, operands, run.clone(), state);
        }
    }
}

#[inline(always)]
fn add_moment(state: &mut [u64], value: f64) {
    let mut moments = Moments::read(state);
    add_distance(&mut moments, value);
    moments.write(state);
}

#[inline(always)]
fn add_pair(state: &mut [u64; 8], x: u64, y: u64) {
    let mut pairs = PairMoments::read(state);
    let [x, y] = [(&mut pairs.x, x), (&mut pairs.y, y)]
        .map(|(own, bits)| add_distance(own, f64::from_bits(bits)));
    pairs.products += x * y;
    pairs.write(state);
}

/// Adds `value`, and gives its distance from the origin.
#[inline(always)]
fn add_distance(moments: &mut Moments, value: f64) -> f64 {
    if moments.count == 0 {
        moments.origin = value;
    }
    let distance = value - moments.origin;
    moments.count += 1;
    moments.sum += distance;
    moments.squares += distance * distance;
    distance
}

/// One fold's words of every group, and the group of each row.
struct States<'a> {
    /// From the fold's words in the first group to the end of the last group.
    words: &'a mut [u64],
    stride: usize,
    numbers: &'a [u32],
}

impl States<'_> {
    #[inline(never)]
    fn fold<const WORDS: usize>(
        &mut self,
        values: &[u64],
        mut add: impl FnMut(&mut [u64; WORDS], u64),
    ) {
        let (words, stride) = (self.words.as_mut_ptr(), self.stride);
        for (&number, &value) in self.numbers.iter().zip(values) {
            debug_assert!(number as usize * stride + WORDS <= self.words.len());
            // SAFETY: the index gives only the numbers of groups that exist, and `WORDS` is the size
            // of the fold whose words these are.
            add(
                unsafe { &mut *words.add(number as usize * stride).cast() },
                value,
            );
        }
    }
}
