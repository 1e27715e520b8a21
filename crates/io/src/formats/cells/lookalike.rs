//! Text that looks like a number or a date, but that only the user can say how to read.

use super::number::{self, DecimalMark, take_digits};

const CURRENCIES: [&str; 30] = [
    "US$", "CA$", "AU$", "R$", "$", "€", "£", "¥", "₹", "₩", "₽", "₺", "₪", "฿", "zł", "kr", "USD",
    "EUR", "GBP", "JPY", "CHF", "CAD", "AUD", "CNY", "INR", "BRL", "SEK", "NOK", "DKK", "PLN",
];

const SPACES: [char; 3] = [' ', '\u{a0}', '\u{202f}'];

/// A number with a currency, a percent sign, an accountant's minus, or plain spaces between its thousands.
pub(crate) struct Amount {
    /// Without those.
    pub number: String,
    pub is_percent: bool,
}

impl Amount {
    pub(crate) fn of(cell: &str) -> Option<Self> {
        let (mut rest, mut signs, mut units) = (cell, 0, Vec::new());
        for _ in 0..3 {
            let unsigned = (rest.strip_prefix('(').and_then(|it| it.strip_suffix(')')))
                .or(rest.strip_prefix(['-', '−']).or(rest.strip_suffix('-')));
            signs += usize::from(unsigned.is_some());
            rest = unsigned.unwrap_or(rest).trim_matches(SPACES);
            let without = |unit: &'static str| {
                let before = rest.strip_prefix(unit).filter(|_| unit != "%");
                Some((unit, before.or(rest.strip_suffix(unit))?))
            };
            if let Some((unit, bare)) = CURRENCIES.into_iter().chain(["%"]).find_map(without) {
                units.push(unit);
                rest = bare.trim_matches(SPACES);
            }
        }
        let number = format!("{}{}", "-".repeat(signs), rest.replace(' ', "\u{a0}"));
        let is_read = |mark| number::read(&number, mark, &mut String::new()).is_some();
        let is_number = [DecimalMark::Point, DecimalMark::Comma]
            .into_iter()
            .any(is_read);
        (is_number && units.len() <= 1).then(|| Self {
            number,
            is_percent: units == ["%"],
        })
    }
}

/// Whether `cell` starts as a date in figures would, as `25-03-98` does. A version such as `1.2.10` does not.
pub(super) fn is_like_date(mut cell: &str) -> bool {
    let first = take_digits(&mut cell).len();
    let Some(separator) = cell
        .chars()
        .next()
        .filter(|next| ['-', '/', '.'].contains(next))
    else {
        return false;
    };
    cell = &cell[1..];
    let second = take_digits(&mut cell).len();
    cell = cell.strip_prefix(separator).unwrap_or("x");
    let (third, least) = (
        take_digits(&mut cell).len(),
        1 + usize::from(separator == '.'),
    );
    let is_part = |len: usize| (least..=2).contains(&len);
    let is_date = first == 4 && is_part(third) || is_part(first) && [2, 4].contains(&third);
    is_date && is_part(second) && (cell.is_empty() || cell.starts_with([' ', 'T', ',', '_']))
}
