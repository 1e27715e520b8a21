//! What a grouping sink keeps for each group, and how two such states become one.
//!
//! A state is a few 64-bit words, all zero before its first row. So a device starts a table by
//! clearing it, and a row that should not count gives zeros.

use std::collections::BTreeMap;

use crate::{Scalar, Type, Value};

/// The most key words of a grouping sink. A GPU keeps one bit of each in one more word.
pub const MAX_KEY_WORDS: usize = 63;

/// One part of a group's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    /// The wrapping sum of a `U64`.
    Sum(Value),
    /// The exact sum of an `I64`: its low word, then its high word.
    WideSum(Value),
    /// The sum of an `F64`, in any order.
    FloatSum(Value),
    /// The greatest of a `U64`.
    Max(Value),
    /// The [`Moments`] of an `F64`, over the rows whose second operand, a `U64`, is not zero.
    Moments(Value, Value),
}

impl Fold {
    /// The words of its state.
    pub const fn words(self) -> usize {
        match self {
            Self::Sum(_) | Self::FloatSum(_) | Self::Max(_) => 1,
            Self::WideSum(_) => 2,
            Self::Moments(..) => 4,
        }
    }

    /// Its name in printed IR.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sum(_) => "sum",
            Self::WideSum(_) => "wide_sum",
            Self::FloatSum(_) => "float_sum",
            Self::Max(_) => "max",
            Self::Moments(..) => "moments",
        }
    }

    /// The values that it reads, each with the type that it must have.
    pub fn operands(self) -> Vec<(Value, Type)> {
        match self {
            Self::Sum(a) | Self::Max(a) => vec![(a, Type::U64)],
            Self::WideSum(a) => vec![(a, Type::I64)],
            Self::FloatSum(a) => vec![(a, Type::F64)],
            Self::Moments(a, counts) => vec![(a, Type::F64), (counts, Type::U64)],
        }
    }

    pub(crate) fn map_operands(self, f: impl Fn(Value) -> Value) -> Self {
        match self {
            Self::Sum(a) => Self::Sum(f(a)),
            Self::WideSum(a) => Self::WideSum(f(a)),
            Self::FloatSum(a) => Self::FloatSum(f(a)),
            Self::Max(a) => Self::Max(f(a)),
            Self::Moments(a, counts) => Self::Moments(f(a), f(counts)),
        }
    }

    /// The state of one row.
    pub(crate) fn of_row(self, operand: impl Fn(Value) -> Scalar) -> Vec<u64> {
        match self {
            Self::Sum(a) | Self::Max(a) | Self::FloatSum(a) => vec![operand(a).bits()],
            Self::WideSum(a) => vec![operand(a).bits(), (operand(a).as_int() >> 64) as u64],
            Self::Moments(_, counts) if operand(counts).bits() == 0 => vec![0; 4],
            Self::Moments(a, _) => vec![1, !operand(a).canonical().bits(), 0, 0],
        }
    }

    /// Adds `other` to `state`. Both begin with this fold's words.
    pub fn merge(self, state: &mut [u64], other: &[u64]) {
        match self {
            Self::Sum(_) => state[0] = state[0].wrapping_add(other[0]),
            Self::WideSum(_) => {
                let sum = wide(state).wrapping_add(wide(other));
                [state[0], state[1]] = [sum as u64, (sum >> 64) as u64];
            }
            Self::FloatSum(_) => {
                state[0] = (f64::from_bits(state[0]) + f64::from_bits(other[0])).to_bits();
            }
            Self::Max(_) => state[0] = state[0].max(other[0]),
            Self::Moments(..) if other[0] == 0 => {}
            Self::Moments(..) => {
                let other = Moments::read(other);
                let mut total = Moments::read(state);
                if total.count == 0 {
                    total.origin = other.origin;
                }
                let other = other.about(total.origin);
                total.count += other.count;
                total.sum += other.sum;
                total.squares += other.squares;
                total.write(state);
            }
        }
    }
}

/// The integer whose low and high words begin `words`.
#[inline(always)]
pub fn wide(words: &[u64]) -> i128 {
    (u128::from(words[1]) << 64 | u128::from(words[0])) as i128
}

/// The sums from which a variance follows. They are taken about one of the values, since sums about
/// zero would cancel for values far from it, such as timestamps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moments {
    /// The number of values.
    pub count: u64,
    /// Any one of them. Its bits are stored inverted, so that a zero word means that there is none.
    pub origin: f64,
    /// The sum of their distances from the origin.
    pub sum: f64,
    /// The sum of the squares of those.
    pub squares: f64,
}

impl Moments {
    /// The state that begins `words`.
    #[inline(always)]
    pub fn read(words: &[u64]) -> Self {
        Self {
            count: words[0],
            origin: f64::from_bits(!words[1]),
            sum: f64::from_bits(words[2]),
            squares: f64::from_bits(words[3]),
        }
    }

    /// Writes the state to the start of `words`.
    #[inline(always)]
    pub fn write(self, words: &mut [u64]) {
        let floats = [
            !self.origin.to_bits(),
            self.sum.to_bits(),
            self.squares.to_bits(),
        ];
        words[0] = self.count;
        words[1..4].copy_from_slice(&floats);
    }

    /// The same values, measured from `origin`.
    pub fn about(self, origin: f64) -> Self {
        let shift = self.origin - origin;
        let sum = self.sum + self.count as f64 * shift;
        Self {
            count: self.count,
            origin,
            sum,
            squares: self.squares + shift * (self.sum + sum),
        }
    }

    /// The mean, and the sum of the squared distances from it. Both are zero for no values.
    pub fn centred(self) -> (f64, f64) {
        if self.count == 0 {
            return (0.0, 0.0);
        }
        let offset = self.sum / self.count as f64;
        let squares = self.squares - self.sum * offset;
        (
            self.origin + offset,
            if squares < 0.0 { 0.0 } else { squares },
        )
    }
}

/// Groups in no order, each as its key words and then its state. A key may come more than once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Groups {
    /// The words of one group. At least one, even if it has neither keys nor folds.
    pub stride: usize,
    /// The groups, one after another.
    pub words: Vec<u64>,
}

impl Groups {
    /// No groups, for a sink of `keys` key words.
    pub fn new(keys: usize, folds: &[Fold]) -> Self {
        Self {
            stride: (keys + folds.iter().map(|fold| fold.words()).sum::<usize>()).max(1),
            words: Vec::new(),
        }
    }

    /// The number of groups.
    pub fn len(&self) -> usize {
        self.words.len() / self.stride
    }

    /// Whether there is no group.
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// The words of each group.
    pub fn iter(&self) -> std::slice::ChunksExact<'_, u64> {
        self.words.chunks_exact(self.stride)
    }

    /// The one form that all results of a kernel share, provided that its float sums are exact:
    /// each key once and in order, with moments about zero.
    pub fn normalized(&self, keys: usize, folds: &[Fold]) -> Self {
        let mut merged: BTreeMap<&[u64], Vec<u64>> = BTreeMap::new();
        for group in self.iter() {
            let state = merged.entry(&group[..keys]).or_insert_with(|| {
                let mut empty = vec![0; self.stride];
                empty[..keys].copy_from_slice(&group[..keys]);
                empty
            });
            merge_state(folds, &mut state[keys..], &group[keys..]);
        }
        for group in merged.values_mut() {
            let mut state = &mut group[keys..];
            for fold in folds {
                if matches!(fold, Fold::Moments(..)) && state[0] > 0 {
                    Moments::read(state).about(0.0).write(state);
                }
                state = &mut state[fold.words()..];
            }
        }
        Self {
            stride: self.stride,
            words: merged.into_values().flatten().collect(),
        }
    }
}

/// Adds the state `other` to `state`.
pub fn merge_state(folds: &[Fold], state: &mut [u64], other: &[u64]) {
    let mut at = 0;
    for fold in folds {
        fold.merge(&mut state[at..], &other[at..]);
        at += fold.words();
    }
}
