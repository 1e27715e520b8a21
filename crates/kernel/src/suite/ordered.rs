//! Checks the [`Primitives`] against their reference.

use super::{CaseError, Rng};
use crate::RunStats;
use crate::ordered::{Combine, Frames, Primitives, reference};

/// Lengths on both sides of a lane's run and a work-group's, and one of several work-groups.
pub const PRIMITIVE_ROWS: [usize; 8] = [0, 1, 31, 33, 256, 257, 1025, 5000];

/// One primitive, on random input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum PrimitiveCase {
    Partition,
    Sort,
    Gather,
    /// A scan and a fold.
    Scan(Combine),
}

impl PrimitiveCase {
    /// Every case.
    pub fn all() -> impl Iterator<Item = Self> {
        let moves = [Self::Partition, Self::Sort, Self::Gather];
        moves.into_iter().chain(Combine::ALL.map(Self::Scan))
    }

    /// What it checks, such as `sorting`.
    pub fn name(self) -> String {
        match self {
            Self::Partition => "partitioning".to_owned(),
            Self::Sort => "sorting".to_owned(),
            Self::Gather => "gathering".to_owned(),
            Self::Scan(combine) => format!("scans and frames with {}", combine.name()),
        }
    }

    /// Runs the case on `device`, with each of the `lengths`.
    pub fn check(self, device: &dyn Primitives, lengths: &[usize]) -> Result<(), CaseError> {
        lengths.iter().try_for_each(|&rows| {
            let mut check = PrimitiveCheck {
                device,
                rows,
                rng: Rng(rows as u64),
                stats: RunStats::default(),
            };
            match self {
                Self::Partition => check.partition(),
                Self::Sort => check.sort(),
                Self::Gather => check.gather(),
                Self::Scan(combine) => check.scan(combine),
            }
        })
    }
}

struct PrimitiveCheck<'a> {
    device: &'a dyn Primitives,
    rows: usize,
    rng: Rng,
    stats: RunStats,
}

impl PrimitiveCheck<'_> {
    fn column<T>(&mut self, mut value: impl FnMut(&mut Rng, u64) -> T) -> Vec<T> {
        let rows = 0..self.rows as u64;
        rows.map(|row| value(&mut self.rng, row)).collect()
    }

    fn expect<T: std::fmt::Debug>(
        &self,
        got: &[T],
        want: &[T],
        same: impl Fn(&T, &T) -> bool,
    ) -> Result<(), CaseError> {
        let at = got.iter().zip(want).take_while(|(a, b)| same(a, b)).count();
        match (got.get(at), want.get(at)) {
            (None, None) => Ok(()),
            (got, want) => Err(CaseError::Mismatch(format!(
                "got {got:x?} at position {at}, not {want:x?} ({} rows)",
                self.rows
            ))),
        }
    }

    fn partition(&mut self) -> Result<(), CaseError> {
        let parts = self.column(|rng, _| rng.below(600) as u16);
        let key: Vec<u64> = parts.iter().map(|&part| part.into()).collect();
        let got = self.device.partition(&parts, &mut self.stats)?;
        self.expect(&got, &reference::sort(&[&key]), u32::eq)
    }

    fn sort(&mut self) -> Result<(), CaseError> {
        let few = self.column(|rng, _| rng.pick(&[0, 1, 1 << 40, u64::MAX]));
        let skewed = self.column(|rng, _| rng.bits() >> rng.below(64));
        let falling = self.column(|_, row| !row);
        let falling_with_ties = self.column(|_, row| !(row / 3));
        let same = self.column(|_, _| 7);
        let choices: [&[&[u64]]; 4] = [
            &[&few, &skewed],
            &[&same, &falling_with_ties],
            &[&few, &same, &falling],
            &[&same],
        ];
        choices.into_iter().try_for_each(|keys| {
            let got = self.device.sort(keys, &mut self.stats)?;
            self.expect(&got, &reference::sort(keys), u32::eq)
        })
    }

    fn gather(&mut self) -> Result<(), CaseError> {
        let count = self.rows / 2 + 1;
        let rows = self.column(|rng, _| rng.below(count) as u32);
        [1, 2, 4, 8, 16, 32].into_iter().try_for_each(|width| {
            let values: Vec<u8> = (0..count * width).map(|_| self.rng.bits() as u8).collect();
            let [mut got, mut want] = [0, 1].map(|fill| vec![fill; rows.len() * width]);
            (self.device).gather(width, &values, &rows, &mut got, &mut self.stats)?;
            reference::gather(width, &values, &rows, &mut want);
            self.expect(&got, &want, u8::eq)
        })
    }

    fn scan(&mut self, combine: Combine) -> Result<(), CaseError> {
        let states = self.column(|rng, _| {
            let x = match rng.below(2000) {
                0 => rng.pick(&[f64::NAN, f64::INFINITY]),
                _ => rng.below(1000) as f64,
            };
            match combine {
                _ if rng.below(9) == 0 => vec![0; combine.words()],
                Combine::AddFloat => vec![x.to_bits()],
                Combine::Moments if x.is_finite() => [1.0, x, 0.0].map(f64::to_bits).into(),
                Combine::Moments => [1.0, f64::NAN, f64::NAN].map(f64::to_bits).into(),
                _ => (0..combine.words()).map(|_| rng.bits()).collect(),
            }
        });
        let states = states.concat();
        // Sums of such whole numbers are exact, but their means are not.
        let same = |a: &u64, b: &u64| {
            let (x, y) = (f64::from_bits(*a), f64::from_bits(*b));
            let is_close = combine == Combine::Moments && (x - y).abs() <= 1e-9 * y.abs();
            a == b || is_close || combine.has_floats() && x.is_nan() && y.is_nan()
        };
        for spacing in [3, 2000] {
            let heads = self.column(|rng, _| rng.below(spacing) == 0);
            let got = (self.device).scan(combine, &states, &heads, &mut self.stats)?;
            self.expect(&got, &reference::scan(combine, &states, &heads), same)?;
        }
        for width in [4, 100] {
            let (rows, mut last) = (self.rows, [0, 0]);
            let bounds = self.column(|rng, row| {
                let reach = [row as usize - rng.below(width).min(row as usize) / 2; 2];
                last = [
                    last[0].max(reach[0]),
                    last[1].max(reach[1] + rng.below(width)),
                ];
                last.map(|bound| bound.min(rows) as u32)
            });
            let (starts, ends) = bounds.into_iter().map(<(u32, u32)>::from).unzip();
            let frames = Frames::new(starts, ends);
            let got = (self.device).fold(combine, &states, &frames, &mut self.stats)?;
            self.expect(&got, &reference::fold(combine, &states, &frames), same)?;
        }
        Ok(())
    }
}
