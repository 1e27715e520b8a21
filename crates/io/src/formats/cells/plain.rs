//! Fast paths for the spellings that programs write. Each gives what the general reader would, or nothing.

use chrono::NaiveDate;
use manylane_common::datetime::{DateTime, NANOS_PER_SECOND};

/// So many digits make a whole number that a double holds exactly.
pub(super) const EXACT_DIGITS: usize = 15;

/// A number with at most so many decimals, and no exponent, is an amount or an ID rather than a printed double.
pub(super) const AMOUNT_DECIMALS: usize = 6;

/// So many always fit an `i64`.
pub(super) const INTEGER_DIGITS: usize = 18;

const POWERS_OF_TEN: [u64; 9] = [
    1,
    10,
    100,
    1_000,
    10_000,
    100_000,
    1_000_000,
    10_000_000,
    100_000_000,
];

/// The powers of five, with those of ten as doubles.
static POWERS: [(i128, f64); 52] = {
    let (mut powers, mut n) = ([(1, 1.0); 52], 1);
    while n < powers.len() {
        let five = 5 * powers[n - 1].0;
        powers[n] = (five, five as f64 * (1_u64 << n) as f64);
        n += 1;
    }
    powers
};

/// The longest number that is read here, and the bytes that may be looked at for it.
const MAX_BYTES: usize = 24;
const ROOM_BYTES: usize = MAX_BYTES + 8;

/// A 1 in each byte.
const EACH: u64 = u64::MAX / 0xff;

/// Digits, perhaps with a minus before them and a point among them.
///
/// They are parsed eight at a time within a word (SWAR), since a loop over each would be mispredicted wherever
/// lengths vary.
#[derive(Clone, Copy)]
pub(super) struct Digits<'a> {
    /// From the first digit on.
    room: &'a [u8; ROOM_BYTES],
    is_negative: bool,
    /// How many come before the point, and how many after it. Without a point, none do.
    pub whole: usize,
    pub fraction: usize,
}

/// What `read` makes of `cell`, if that is such digits. `rest` is the text from the cell's start on.
#[inline(always)]
pub(super) fn with_digits<T>(
    cell: &str,
    rest: &[u8],
    read: impl FnOnce(Digits<'_>) -> Option<T>,
) -> Option<T> {
    let is_negative = rest.first() == Some(&b'-');
    let (rest, len) = (
        &rest[usize::from(is_negative)..],
        cell.len().wrapping_sub(is_negative.into()),
    );
    if !(1..=MAX_BYTES).contains(&len) {
        return None;
    }
    let mut padded;
    let room = match rest.first_chunk() {
        Some(room) => room,
        None => {
            padded = [0; ROOM_BYTES];
            padded[..len].copy_from_slice(&rest[..len]);
            &padded
        }
    };
    let mut digits = Digits {
        room,
        is_negative,
        whole: len,
        fraction: 0,
    };
    let mut others = digits.others(0);
    if len > 8 {
        others |= digits.others(8) << 8 | digits.others(16) << 16;
    }
    others &= (1 << len) - 1;
    if others != 0 {
        digits.whole = others.trailing_zeros() as usize;
        digits.fraction = len - digits.whole - 1;
        if others & (others - 1) != 0 || room[digits.whole] != b'.' || digits.fraction == 0 {
            return None;
        }
    }
    read(digits)
}

/// What `read` makes of the digits and the exponent of `cell`, if that is like `1.25e-7`.
#[inline]
pub(super) fn with_exponent<T>(
    cell: &str,
    rest: &[u8],
    read: impl FnOnce(Digits<'_>, i32) -> Option<T>,
) -> Option<T> {
    let len = 1 + (cell.bytes().rev().take(5)).position(|byte| byte | 32 == b'e')?;
    let (digits, exponent) = (&cell[..cell.len() - len], &cell[cell.len() + 1 - len..]);
    let exponent = exponent
        .parse()
        .ok()
        .filter(|_| exponent.trim_start_matches(['+', '-']).len() <= 3)?;
    with_digits(digits, rest, |digits| {
        (digits.whole == 1).then(|| read(digits, exponent))?
    })
}

impl Digits<'_> {
    /// The eight bytes from `at` on, in which a digit has become its value.
    #[inline(always)]
    fn word(self, at: usize) -> u64 {
        let bytes = self.room[at..]
            .first_chunk()
            .expect("the room is a word longer than a number");
        u64::from_le_bytes(*bytes) ^ (0x30 * EACH)
    }

    /// A bit for each of those that is no digit.
    #[inline(always)]
    fn others(self, at: usize) -> u32 {
        let word = self.word(at);
        let above_nine = ((word & (0x7f * EACH)) + 0x76 * EACH) | word;
        // The product gathers the low bits of eight bytes into its top byte.
        ((above_nine >> 7 & EACH).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u32
    }

    /// `value`, with the `len` digits from `at` on written after it.
    #[inline(always)]
    fn append(self, mut value: u64, mut at: usize, len: usize) -> u64 {
        let end = at + len;
        while at < end {
            let len = (end - at).min(8);
            let word = self.word(at) << (64 - 8 * len);
            let pairs = word.wrapping_mul(10 << 8 | 1) >> 8 & 0x00ff_00ff_00ff_00ff;
            let fours = pairs.wrapping_mul(100 << 16 | 1) >> 16 & 0x0000_ffff_0000_ffff;
            value = value * POWERS_OF_TEN[len] + (fours.wrapping_mul(10_000 << 32 | 1) >> 32);
            at += len;
        }
        value
    }

    #[inline(always)]
    pub(super) fn starts_with_zero(self) -> bool {
        self.room[0] == b'0'
    }

    #[inline(always)]
    pub(super) fn integer(self) -> Option<i64> {
        let size = (self.fraction == 0 && self.whole <= INTEGER_DIGITS)
            .then(|| self.append(0, 0, self.whole))? as i64;
        Some(if self.is_negative { -size } else { size })
    }

    /// Whether some double, rounded to as many digits, gives these with the `exponent`. It may deny what is so.
    #[inline]
    pub(super) fn is_surely_double(self, exponent: Option<i32>) -> bool {
        let (whole, fraction) = (self.whole, self.fraction);
        let text = &self.room[..whole + fraction + usize::from(fraction > 0)];
        let zeros = text.iter().take_while(|&&byte| byte <= b'0').count();
        let count = whole + fraction - (zeros - usize::from(zeros > whole));
        if !(EXACT_DIGITS + 1..=INTEGER_DIGITS + 1).contains(&count) {
            return count <= EXACT_DIGITS && exponent.is_none_or(|it| it.abs() < 270);
        }
        let all = self.append(self.append(0, 0, whole), whole + 1, fraction);
        let scale = fraction as i64 - i64::from(exponent.unwrap_or(0));
        let Some(&(five, ten)) = POWERS.get(scale as usize).filter(|_| scale > 0) else {
            return scale == 0 && all <= 1 << 53;
        };
        // This is `mantissa / 2^(shift + scale)`, and at most a few steps from the nearest double.
        let near = (all as f64 / ten).to_bits();
        let (mantissa, shift) = (
            near & ((1 << 52) - 1) | 1 << 52,
            1075 - (near >> 52) as i64 - scale,
        );
        if !(1..126).contains(&shift) || !(1 << 52..(1 << 53) - 4).contains(&(mantissa - 2)) {
            return false;
        }
        if exponent.is_none() && fraction <= AMOUNT_DECIMALS {
            // Doubles lie closer than such numbers do, also in the next power of two.
            return 2 * five <= 1 << shift;
        }
        // Both sides are in units of `1 / (10^scale * 2^shift)`. Their high bits cancel.
        let miss = (i128::from(all) << shift).wrapping_sub(i128::from(mantissa).wrapping_mul(five));
        let is_near = |step: i128| (miss - step * five).abs() < 1 << (shift - 1);
        is_near(0) | is_near(1) | is_near(-1) || is_near(2) | is_near(-2)
    }

    #[inline(always)]
    pub(super) fn float(self) -> Option<f64> {
        let Self {
            whole, fraction, ..
        } = self;
        let all = (whole + fraction <= EXACT_DIGITS)
            .then(|| self.append(self.append(0, 0, whole), whole + 1, fraction))?;
        // Both numbers are exact, so their quotient is rounded once.
        let power = POWERS_OF_TEN[fraction / 2] * POWERS_OF_TEN[fraction - fraction / 2];
        let size = all as i64 as f64 / power as i64 as f64;
        Some(if self.is_negative { -size } else { size })
    }
}

/// A finite number whose fraction, if it has one, comes after a point.
#[inline(always)]
pub(super) fn float(cell: &str, rest: &[u8]) -> Option<f64> {
    let short =
        (cell.len() <= EXACT_DIGITS + 1).then(|| with_digits(cell, rest, |digits| digits.float()));
    (short.flatten()).or_else(|| cell.parse().ok().filter(|value: &f64| value.is_finite()))
}

#[inline(always)]
fn pair(tens: u8, ones: u8) -> Option<i64> {
    let [tens, ones] = [tens, ones].map(|byte| i64::from(byte.wrapping_sub(b'0')));
    (tens < 10 && ones < 10).then_some(10 * tens + ones)
}

/// `2024-01-31`, perhaps with `13:05:09` after it.
#[inline]
pub(super) fn datetime(cell: &str) -> Option<DateTime> {
    let (&[a, b, c, d, b'-', e, f, b'-', g, h], clock) = cell.as_bytes().split_first_chunk()?
    else {
        return None;
    };
    let nanos = match *clock {
        [] => None,
        [b' ' | b'T', a, b, b':', c, d, b':', e, f] => {
            let (hour, minute, second) = (pair(a, b)?, pair(c, d)?, pair(e, f)?);
            if hour > 23 || minute > 59 || second > 59 {
                return None;
            }
            Some((3600 * hour + 60 * minute + second) * NANOS_PER_SECOND)
        }
        _ => return None,
    };
    let (year, month, day) = (100 * pair(a, b)? + pair(c, d)?, pair(e, f)?, pair(g, h)?);
    let date = NaiveDate::from_ymd_opt(year as i32, month as u32, day as u32)?;
    Some(DateTime {
        days: [Some(date.to_epoch_days()); 2],
        is_dotted: false,
        nanos,
        offset: None,
    })
}

#[cfg(test)]
mod tests {
    use manylane_kernel::suite::Rng;

    use super::*;
    use crate::formats::cells::datetime::spelled;
    use crate::formats::cells::observed::ObservedTypes;
    use crate::formats::options::ReadOptions;

    /// Cells of these shapes, with any digit for a 9, and now and then another byte in any place.
    fn cells(shapes: &[&str]) -> Vec<String> {
        let mut rng = Rng(7);
        let mut cell = |shape: &&str| {
            let byte = |byte| match byte {
                _ if rng.below(40) == 0 => rng.pick(b"/:.,- e0"),
                b'9' => rng.pick(b"00011223456789"),
                _ => byte,
            };
            shape.bytes().map(byte).map(char::from).collect()
        };
        shapes.iter().cycle().take(20_000).map(&mut cell).collect()
    }

    #[test]
    fn numbers_are_read_as_the_general_reader_would() {
        let (options, mut fractions) = (ReadOptions::default(), 0);
        let shapes = "9 -99 .9 9. 9.999 -999.999 9999.999 -0.00 999999.999999999 9.99999999999999999 \
                      -999999999999999999 9999999999999999999 99999999999.999999999999 9.99e-99 9.999e9 \
                      -9.9999999999999999E+999 9e-9";
        for cell in cells(&shapes.split(' ').collect::<Vec<_>>()) {
            for text in [cell.clone(), format!("{cell}{}", "1.é".repeat(9))] {
                let (rest, parsed) = (
                    text.as_bytes(),
                    cell.parse().ok().filter(|n: &f64| n.is_finite()),
                );
                assert_eq!(
                    float(&cell, rest).map(f64::to_bits),
                    parsed.map(f64::to_bits)
                );
                let integer = with_digits(&cell, rest, |digits| digits.integer());
                assert!(integer.is_none() || integer == cell.parse().ok(), "{cell}");
                if with_digits(&cell, rest, |_| Some(()))
                    .or(with_exponent(&cell, rest, |_, _| Some(())))
                    .is_some()
                {
                    assert_eq!(
                        ObservedTypes::of(&cell, rest, &options),
                        ObservedTypes::of_number(&cell),
                        "{cell}"
                    );
                    fractions += usize::from(cell.contains('.'));
                }
            }
        }
        assert!(fractions > 10_000);
    }

    #[test]
    fn datetimes_are_read_as_the_general_reader_would() {
        let cells = cells(&["9999-09-19", "2999-19-99 99:99:99", "2024-02-29T19:39:59"]);
        let read = |cell: &String| Some((datetime(cell)?, spelled(cell)));
        let both: Vec<_> = cells.iter().filter_map(read).collect();
        assert!(both.len() > 5000);
        for (short, general) in both {
            assert_eq!(Some(short), general);
        }
    }
}
