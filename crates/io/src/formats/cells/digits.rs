//! Whether a type keeps every digit of a number.

use serde::{Deserialize, Serialize};

use super::number::{self, DecimalMark};
use super::plain::{AMOUNT_DECIMALS, EXACT_DIGITS, with_digits, with_exponent};

/// So many digits tell any two doubles apart.
const ROUND_TRIP_DIGITS: usize = 17;

/// A number as [`number::read`] leaves it, without the zeros before its first digit.
pub(super) struct Decimal {
    is_negative: bool,
    digits: String,
    /// The power of ten that the last digit counts.
    exponent: i32,
}

impl Decimal {
    pub(super) fn of(plain: &str) -> Option<Self> {
        let (number, exponent) = plain.split_once('e').unwrap_or((plain, "0"));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let mut digits = [whole, fraction].concat();
        digits.drain(..digits.len() - digits.trim_start_matches(['-', '0']).len());
        Some(Self {
            is_negative: plain.starts_with('-'),
            digits,
            exponent: exponent.parse::<i32>().ok()? - i32::try_from(fraction.len()).ok()?,
        })
    }

    pub(super) fn normal_form(&self) -> String {
        match self.significant() {
            "" => "0".to_owned(),
            digits => format!(
                "{}.{digits}e{}",
                if self.is_negative { "-" } else { "" },
                self.magnitude()
            ),
        }
    }

    /// In hundredths.
    pub(super) fn percent(self) -> Self {
        let exponent = self.exponent - 2;
        Self { exponent, ..self }
    }

    fn significant(&self) -> &str {
        self.digits.trim_end_matches('0')
    }

    /// The power of ten just above its first digit.
    fn magnitude(&self) -> i32 {
        self.exponent + self.digits.len() as i32
    }

    /// It is rounded half away from zero, and comes with whether that has kept its value.
    pub(super) fn scaled(&self, scale: usize) -> Option<(i128, bool)> {
        let len = self.magnitude() + scale as i32;
        let (kept, cut) = (self.digits).split_at(len.clamp(0, self.digits.len() as i32) as usize);
        let mut size: i128 = if kept.is_empty() {
            0
        } else {
            kept.parse().ok()?
        };
        if size != 0 {
            size = size.checked_mul(10_i128.checked_pow(len as u32 - kept.len() as u32)?)?;
        }
        size = size.checked_add((len >= 0 && cut >= "5").into())?;
        let is_exact = cut.bytes().all(|digit| digit == b'0');
        Some((if self.is_negative { -size } else { size }, is_exact))
    }

    pub(super) fn double(&self) -> Option<f64> {
        let size: f64 = format!("0{}e{}", self.digits, self.exponent).parse().ok()?;
        size.is_finite()
            .then_some(if self.is_negative { -size } else { size })
    }

    /// With `is_amount`, only its own digits will do for it.
    fn fit(&self, is_amount: bool) -> Fit {
        let count = self.significant().len();
        if count == 0 || count <= EXACT_DIGITS && self.magnitude().abs() < 300 {
            return Fit::Exact;
        }
        let Some(double) = self.double().map(f64::abs).filter(|&size| size > 0.0) else {
            return Fit::Lost;
        };
        let is_this = |text: String| {
            Self::of(&text).is_some_and(|own| {
                (own.significant(), own.magnitude()) == (self.significant(), self.magnitude())
            })
        };
        // Programs print a double with its fewest digits, or with a fixed number of them.
        let decimals = (self.digits.len() - 1).min(800);
        if is_this(format!("{double:e}")) || !is_amount && is_this(format!("{double:.decimals$e}"))
        {
            Fit::Exact
        } else if count <= ROUND_TRIP_DIGITS && !is_amount && double.is_normal() {
            Fit::Near
        } else {
            Fit::Lost
        }
    }
}

/// What a double makes of a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fit {
    /// It prints as the same digits again.
    Exact,
    /// The last of at most 17 digits changes.
    Near,
    Lost,
}

impl Fit {
    /// `rest` is the text from the cell's start on.
    #[inline]
    pub(super) fn of(cell: &str, rest: &[u8]) -> Self {
        let is_sure = with_digits(cell, rest, |digits| Some(digits.is_surely_double(None)))
            .or_else(|| {
                with_exponent(cell, rest, |digits, power| {
                    Some(digits.is_surely_double(Some(power)))
                })
            });
        if is_sure == Some(true) {
            return Self::Exact;
        }
        let mut plain = String::new();
        // Only a short number has two readings.
        let is_read = [DecimalMark::Point, DecimalMark::Comma]
            .into_iter()
            .any(|mark| number::read(cell.trim_ascii(), mark, &mut plain).is_some());
        if is_read {
            Self::of_plain(&plain)
        } else {
            Self::Exact
        }
    }

    fn of_plain(plain: &str) -> Self {
        let fit = |number: Decimal| {
            number.fit(!plain.contains('e') && -number.exponent <= AMOUNT_DECIMALS as i32)
        };
        Decimal::of(plain).map_or(Self::Exact, fit)
    }
}

/// Whether a column's long numbers are doubles.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct DoubleFit {
    exact: u64,
    near: u64,
    is_lost: bool,
}

impl DoubleFit {
    /// Returns whether a double changes `cell`, unless the column is known to be lost already.
    #[inline]
    pub(crate) fn add(&mut self, cell: &str, rest: &[u8]) -> bool {
        let fit = (!self.is_lost).then(|| Fit::of(cell, rest));
        self.exact += u64::from(fit == Some(Fit::Exact));
        self.near += u64::from(fit == Some(Fit::Near));
        self.is_lost |= fit == Some(Fit::Lost);
        fit.is_some_and(|fit| fit != Fit::Exact)
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.exact += other.exact;
        self.near += other.near;
        self.is_lost |= other.is_lost;
    }

    /// Whether it [`holds`](Self::holds) although a last digit changes.
    pub(crate) fn is_near(self) -> bool {
        self.holds() && self.near > 0
    }

    /// Java before version 19, and Grisu2 in C++'s JSON libraries, now and then end a double with a digit that is not the
    /// nearest. Among true decimals that are too long for a double, that is far commoner than one in fifty.
    pub(crate) fn holds(self) -> bool {
        !self.is_lost && 50 * self.near <= self.exact
    }
}

#[cfg(test)]
mod tests {
    use manylane_kernel::suite::Rng;

    use super::*;

    #[test]
    fn the_fast_test_agrees_with_printing() {
        let (mut rng, mut counts) = (Rng(3), [0; 2]);
        for _ in 0..20_000 {
            let digits = (0..15 + rng.below(6)).map(|_| char::from(rng.pick(b"0123456789")));
            let mut cell = String::from_iter(digits);
            let power = 2_f64.powi(rng.below(60) as i32 - 8);
            match rng.below(4) {
                0 => cell = format!("{:.1$}", power, 3 + rng.below(15)),
                1 => cell = format!("0.00{cell}"),
                _ => cell.insert(1 + rng.below(14), '.'),
            }
            if rng.below(3) == 0 {
                cell.pop();
                cell.push(char::from(rng.pick(b"0123456789")));
            }
            if rng.below(4) == 0 {
                cell = format!(
                    "{}.{}e{}",
                    1 + rng.below(9),
                    cell.replace('.', ""),
                    rng.below(70) as i32 - 45
                );
            }
            let slow = Fit::of_plain(&cell);
            assert_eq!(Fit::of(&cell, cell.as_bytes()), slow, "{cell}");
            counts[usize::from(slow == Fit::Exact)] += 1;
            let double: f64 = cell.parse().unwrap();
            for printed in [
                format!("{double}"),
                format!("{double:.16e}"),
                format!("{double:.20}"),
            ] {
                assert_eq!(
                    Fit::of(&printed, printed.as_bytes()),
                    Fit::Exact,
                    "{printed}"
                );
            }
        }
        assert!(counts.iter().all(|&count| count > 3000), "{counts:?}");
    }
}
