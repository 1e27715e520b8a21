//! PostgreSQL's patterns for `to_char`, `to_date` and `to_timestamp`. Those with a `%` are left to DataFusion.

mod read;
mod write;

use datafusion::common::{Result, not_impl_err};

pub(super) use read::from_pattern;
pub(super) use write::to_char;

/// Each comes before any that it begins with.
const KEYWORDS: &str = "A.D. A.M. AD AM B.C. BC CC DAY DDD DD DY D FF1 FF2 FF3 FF4 FF5 FF6 FX HH24 HH12 HH IDDD ID IW \
    IYYY IYY IY I J MI MM MONTH MON MS OF P.M. PM Q RM SSSSS SSSS SS TZH TZM TZ US WW W Y,YYY YYYY YYY YY Y";

/// Those that may have only their first letter in capitals.
const NAMES: [&str; 4] = ["Day", "Dy", "Month", "Mon"];

#[rustfmt::skip]
const MONTHS: [&str; 12] = [
    "January", "February", "March", "April", "May", "June", "July", "August", "September", "October", "November",
    "December",
];
const DAYS: [&str; 7] = [
    "Monday",
    "Tuesday",
    "Wednesday",
    "Thursday",
    "Friday",
    "Saturday",
    "Sunday",
];
const ROMAN_MONTHS: [&str; 12] = [
    "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX", "X", "XI", "XII",
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Case {
    Upper,
    Lower,
    Title,
}

impl Case {
    /// `name`, which is in title case or in capitals, in this case.
    fn apply(self, name: &str) -> String {
        match self {
            Self::Upper => name.to_ascii_uppercase(),
            Self::Lower => name.to_ascii_lowercase(),
            Self::Title => name.to_owned(),
        }
    }
}

#[derive(Clone, Copy)]
struct Keyword {
    /// In capitals.
    name: &'static str,
    case: Case,
    /// Unless `FM` comes before it.
    is_padded: bool,
    /// The case of a `TH` after it.
    ordinal: Option<Case>,
}

#[derive(Clone, Copy)]
enum Item {
    Keyword(Keyword),
    Character(char),
    /// One from between double quotes.
    Quoted(char),
}

/// The keyword that `text` begins with.
fn keyword(text: &str) -> Option<(&'static str, Case)> {
    KEYWORDS.split(' ').find_map(|name| {
        let start = text
            .get(..name.len())
            .filter(|start| start.eq_ignore_ascii_case(name))?;
        match start {
            _ if start == name => Some((name, Case::Upper)),
            _ if start == name.to_ascii_lowercase() => Some((name, Case::Lower)),
            _ => NAMES.contains(&start).then_some((name, Case::Title)),
        }
    })
}

fn parse(pattern: &str) -> Result<Vec<Item>> {
    let (mut items, mut rest) = (Vec::new(), pattern);
    let skip = |rest: &mut &str, word: &str| {
        let cases = [Case::Upper, Case::Lower];
        let case = (cases.into_iter()).find(|case| rest.starts_with(&case.apply(word)))?;
        *rest = &rest[word.len()..];
        Some(case)
    };
    while !rest.is_empty() {
        let is_padded = skip(&mut rest, "FM").is_none();
        if skip(&mut rest, "TM").is_some() {
            return not_impl_err!("TM, for names in another language, in the pattern '{pattern}'");
        }
        if let Some((name, case)) = keyword(rest) {
            rest = &rest[name.len()..];
            let ordinal = skip(&mut rest, "TH");
            items.push(Item::Keyword(Keyword {
                name,
                case,
                is_padded,
                ordinal,
            }));
            continue;
        }
        let mut characters = rest.chars();
        match characters.next() {
            Some('"') => {
                while let Some(next) = characters.next().filter(|&next| next != '"') {
                    let escaped = if next == '\\' {
                        characters.next()
                    } else {
                        None
                    };
                    items.push(Item::Quoted(escaped.unwrap_or(next)));
                }
            }
            Some('\\') if rest.starts_with("\\\"") => {
                items.extend(characters.next().map(Item::Character))
            }
            next => items.extend(next.map(Item::Character)),
        }
        rest = characters.as_str();
    }
    Ok(items)
}
