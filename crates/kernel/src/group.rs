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
    /// The [`PairMoments`] of two `F64`s, over the rows whose third operand, a `U64`, is not zero.
    PairMoments(Value, Value, Value),
}

impl Fold {
    /// The words of its state.
    pub const fn words(self) -> usize {
        match self {
            Self::Sum(_) | Self::FloatSum(_) | Self::Max(_) => 1,
            Self::WideSum(_) => 2,
            Self::Moments(..) => 4,
            Self::PairMoments(..) => 8,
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
            Self::PairMoments(..) => "pair_moments",
        }
    }

    /// The values that it reads, each with the type that it must have.
    pub fn operands(self) -> Vec<(Value, Type)> {
        match self {
            Self::Sum(a) | Self::Max(a) => vec![(a, Type::U64)],
            Self::WideSum(a) => vec![(a, Type::I64)],
            Self::FloatSum(a) => vec![(a, Type::F64)],
            Self::Moments(a, counts) => vec![(a, Type::F64), (counts, Type::U64)],
            Self::PairMoments(x, y, counts) => {
                vec![(x, Type::F64), (y, Type::F64), (counts, Type::U64)]
            }
        }
    }

    pub(crate) fn map_operands(self, f: impl Fn(Value) -> Value) -> Self {
        match self {
            Self::Sum(a) => Self::Sum(f(a)),
            Self::WideSum(a) => Self::WideSum(f(a)),
            Self::FloatSum(a) => Self::FloatSum(f(a)),
            Self::Max(a) => Self::Max(f(a)),
            Self::Moments(a, counts) => Self::Moments(f(a), f(counts)),
            Self::PairMoments(x, y, counts) => Self::PairMoments(f(x), f(y), f(counts)),
        }
    }

    /// The state of one row.
    pub(crate) fn of_row(self, operand: impl Fn(Value) -> Scalar) -> Vec<u64> {
        match self {
            Self::Sum(a) | Self::Max(a) | Self::FloatSum(a) => vec![operand(a).bits()],
            Self::WideSum(a) => vec![operand(a).bits(), (operand(a).as_int() >> 64) as u64],
            Self::Moments(_, counts) if operand(counts).bits() == 0 => vec![0; 4],
            Self::Moments(a, _) => vec![1, !operand(a).canonical().bits(), 0, 0],
            Self::PairMoments(.., counts) if operand(counts).bits() == 0 => vec![0; 8],
            Self::PairMoments(x, y, _) => {
                let [x, y] = [x, y].map(|a| !operand(a).canonical().bits());
                vec![1, x, 0, 0, y, 0, 0, 0]
            }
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
            Self::Moments(..) | Self::PairMoments(..) if other[0] == 0 => {}
            Self::PairMoments(..) if state[0] == 0 => state[..8].copy_from_slice(&other[..8]),
            Self::PairMoments(..) => {
                let mut total = PairMoments::read(state);
                let other = PairMoments::read(other).about(total.x.origin, total.y.origin);
                for (total, other) in [(&mut total.x, other.x), (&mut total.y, other.y)] {
                    total.count += other.count;
                    total.sum += other.sum;
                    total.squares += other.squares;
                }
                total.products += other.products;
                total.write(state);
            }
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

/// The sums from which a covariance follows too. The words are those of `x`, those of `y` after its count, and the
/// products.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PairMoments {
    /// Of the first variable.
    pub x: Moments,
    /// Of the second, with the same count.
    pub y: Moments,
    /// The sum of the products of their distances from their origins.
    pub products: f64,
}

impl PairMoments {
    /// The state that begins `words`.
    #[inline(always)]
    pub fn read(words: &[u64]) -> Self {
        Self {
            x: Moments::read(words),
            y: Moments {
                count: words[0],
                ..Moments::read(&words[3..])
            },
            products: f64::from_bits(words[7]),
        }
    }

    /// Writes the state to the start of `words`.
    #[inline(always)]
    pub fn write(self, words: &mut [u64]) {
        self.y.write(&mut words[3..]);
        self.x.write(words);
        words[7] = self.products.to_bits();
    }

    /// The same pairs, measured from other origins.
    pub fn about(self, origin_x: f64, origin_y: f64) -> Self {
        let (x, y) = (self.x.about(origin_x), self.y.about(origin_y));
        let (shift_x, shift_y) = (self.x.origin - origin_x, self.y.origin - origin_y);
        Self {
            x,
            y,
            products: self.products + shift_x * y.sum + shift_y * self.x.sum,
        }
    }

    /// The sum of the products of their distances from their means, which is zero for no pairs.
    pub fn centred_products(self) -> f64 {
        self.products - self.x.sum * (self.y.sum / self.x.count.max(1) as f64)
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
                match fold {
                    Fold::Moments(..) if state[0] > 0 => {
                        Moments::read(state).about(0.0).write(state)
                    }
                    Fold::PairMoments(..) if state[0] > 0 => {
                        let pairs = PairMoments::read(state).about(0.0, 0.0);
                        // A sum of products may be either zero.
                        PairMoments {
                            products: pairs.products + 0.0,
                            ..pairs
                        }
                        .write(state);
                    }
                    _ => {}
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
