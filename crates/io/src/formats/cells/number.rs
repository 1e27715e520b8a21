//! Numbers as people write them.

use serde::{Deserialize, Serialize};

/// What stands before a number's fraction. The other of the two may separate thousands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum DecimalMark {
    /// As in `1,234.5`.
    #[default]
    Point,
    /// As in `1.234,5`.
    Comma,
}

/// Also between thousands. A plain space is not, since it is how telephone numbers are written.
const SPACERS: [char; 4] = ['\u{a0}', '\u{202f}', '\'', '’'];

pub(super) struct WrittenNumber {
    pub is_whole: bool,
    /// Before the mark.
    pub digits: usize,
    /// After the mark.
    pub decimals: usize,
    pub exponent: Option<i32>,
    /// Whether no program would write a quantity so: `007`, or `4821E907`.
    pub is_code: bool,
}

/// Reads `cell`, and leaves it in `plain` as a program would write it.
pub(super) fn read(cell: &str, mark: DecimalMark, plain: &mut String) -> Option<WrittenNumber> {
    let (mark, grouper) = match mark {
        DecimalMark::Point => ('.', ','),
        DecimalMark::Comma => (',', '.'),
    };
    plain.clear();
    let mut rest = match cell.strip_prefix(['-', '−']) {
        Some(rest) => {
            plain.push('-');
            rest
        }
        None => cell.strip_prefix('+').unwrap_or(cell),
    };
    let first = take_digits(&mut rest);
    let mut digits = first.len();
    plain.push_str(first);
    let is_separator = |next: &char| *next == grouper || SPACERS.contains(next);
    if let Some(separator) = rest.chars().next().filter(is_separator) {
        if !(1..=3).contains(&first.len()) || first.starts_with('0') {
            return None;
        }
        while let Some(after) = rest.strip_prefix(separator) {
            rest = after;
            plain.push_str(Some(take_digits(&mut rest)).filter(|group| group.len() == 3)?);
            digits += 3;
        }
    }
    let (mut is_whole, mut fraction, mut power) = (true, "", None);
    let mut is_code = first.len() > 1 && first.starts_with('0');
    if let Some(after) = rest.strip_prefix(mark) {
        (is_whole, rest) = (false, after);
        fraction = take_digits(&mut rest);
        plain.push('.');
        plain.push_str(fraction);
    }
    if let Some(exponent) = rest.strip_prefix(['e', 'E']) {
        is_code |= is_whole && first.len() > 2 && !exponent.starts_with(['-', '+']);
        power = exponent.parse().ok();
        (is_whole, rest) = (false, exponent.strip_prefix(['-', '+']).unwrap_or(exponent));
        // More digits are those of a hexadecimal code.
        Some(take_digits(&mut rest)).filter(|digits| (1..=3).contains(&digits.len()))?;
        plain.push('e');
        plain.push_str(exponent);
    }
    (rest.is_empty() && digits + fraction.len() > 0).then_some(WrittenNumber {
        is_whole,
        digits,
        decimals: fraction.len(),
        exponent: power,
        is_code,
    })
}

/// NaN or an infinity.
pub(super) fn special(cell: &str) -> Option<f64> {
    let word = cell.strip_prefix(['-', '+']).unwrap_or(cell);
    let is = |name: &str| word.eq_ignore_ascii_case(name);
    match cell.starts_with('-') {
        _ if is("nan") => Some(f64::NAN),
        _ if !is("inf") && !is("infinity") => None,
        true => Some(f64::NEG_INFINITY),
        false => Some(f64::INFINITY),
    }
}

#[inline]
pub(super) fn take_digits<'a>(text: &mut &'a str) -> &'a str {
    let digits;
    (digits, *text) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    digits
}
