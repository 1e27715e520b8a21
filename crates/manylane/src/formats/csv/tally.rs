//! What one column's cells have shown, and the spelling that follows from it.

use datafusion::arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use crate::formats::cells::{Facts, Mark, Style};
use crate::formats::{ReadOptions, excerpt};

/// A column with so many more words than typed values is not looked at for the rest of a chunk.
const SURELY_TEXT: u64 = 16;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Tally {
    pub facts: Facts,
    typed: u64,
    words: u64,
    /// The first cell that is text, and the first with two readings. Each is quoted, with its line.
    word: Option<String>,
    doubt: Option<String>,
}

/// The spellings that a file's or a table's columns have proved.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Habits(Facts);

impl Habits {
    pub(super) fn of<'a>(tallies: impl Iterator<Item = &'a Tally>) -> Self {
        let proved = |facts: Facts| match facts.class() {
            Facts::NUMBER if facts.has(Facts::NOT_POINT) && !facts.has(Facts::HAS_COMMA) => {
                Facts::NONE
            }
            Facts::NUMBER | Facts::DATE => facts,
            _ => Facts::NONE,
        };
        Self(tallies.fold(Facts::NONE, |all, tally| all | proved(tally.facts)))
    }
}

/// The second of two spellings if only the first is refuted, and the other way round.
fn proved<T>(facts: Facts, [first, second]: [(Facts, T); 2]) -> Option<T> {
    match (facts.has(first.0), facts.has(second.0)) {
        (false, true) => Some(first.1),
        (true, false) => Some(second.1),
        _ => None,
    }
}

impl Tally {
    #[inline(always)]
    pub(super) fn is_settled(&self) -> bool {
        self.words > self.typed + SURELY_TEXT
    }

    /// `cell` is not empty, and `rest` is the text from its start on.
    #[inline(always)]
    pub(super) fn add(
        &mut self,
        cell: &str,
        rest: &[u8],
        options: &ReadOptions,
        line: impl FnOnce() -> u64,
    ) {
        let facts = Facts::of(cell, rest, options);
        self.facts |= facts;
        self.typed += u64::from(!facts.has(Facts::TEXT | Facts::NULL_WORD));
        if facts.has(Facts::TEXT | Facts::EITHER) {
            self.words += u64::from(facts.has(Facts::TEXT));
            let first = if facts.has(Facts::TEXT) {
                &mut self.word
            } else {
                &mut self.doubt
            };
            first.get_or_insert_with(|| format!("{} on line {}", excerpt(cell), line()));
        }
    }

    pub(super) fn merge(&mut self, later: Self) {
        self.facts |= later.facts;
        (self.typed, self.words) = (self.typed + later.typed, self.words + later.words);
        self.word = self.word.take().or(later.word);
        self.doubt = self.doubt.take().or(later.doubt);
    }

    /// The column's spelling, and why that is only a guess, if it is. `habits` are the file's and the table's.
    pub(super) fn style(
        &self,
        habits: [Habits; 2],
        options: &ReadOptions,
    ) -> (Style, Option<String>) {
        let marks = [
            (Facts::NOT_POINT, Mark::Point),
            (Facts::NOT_COMMA, Mark::Comma),
        ];
        let orders = [
            (Facts::NOT_DAY_FIRST, true),
            (Facts::NOT_MONTH_FIRST, false),
        ];
        let usual_mark = habits.iter().find_map(|habits| proved(habits.0, marks));
        let has_comma = self.facts.has(Facts::HAS_COMMA);
        let mark = options.mark.or(match proved(self.facts, marks) {
            // Points alone, as in an address or a version, prove no thousands.
            Some(Mark::Comma) if !has_comma => usual_mark.or(Some(Mark::Point)),
            None if !has_comma => (usual_mark != Some(Mark::Comma)).then_some(Mark::Point),
            None if self.facts.has(Facts::HAS_POINT) => None,
            own => own.or(usual_mark),
        });
        let day_first = (options.day_first.or(proved(self.facts, orders)))
            .or_else(|| habits.iter().find_map(|habits| proved(habits.0, orders)));
        let doubt = self.doubt.as_ref().and_then(|cell| match self.facts.class() {
            Facts::NUMBER if mark.is_none() => Some(format!(
                "{cell} may have a fraction or thousands; say which mark comes before a fraction, with \
                 read_csv(..., decimal_separator => '.') or ','"
            )),
            Facts::DATE if day_first.is_none() => Some(format!(
                "{cell} may have its day or its month first; say which with read_csv(..., day_first => \
                 true) or false"
            )),
            _ => None,
        });
        let style = Style {
            mark: mark.unwrap_or_default(),
            day_first,
            date_formats: options.date_formats.clone(),
        };
        (style, doubt)
    }

    /// Why the column is text, if most of it looks otherwise.
    pub(super) fn surprise(&self, mark: Mark) -> Option<String> {
        let is_surprising = self.facts.data_type(mark) == DataType::Utf8View
            && self.typed >= 2 * self.words
            && !self.facts.has(Facts::CODE | Facts::HUGE)
            && (self.word.is_some()
                || !self.facts.has(Facts::NOT_POINT)
                || self.facts.has(Facts::HAS_COMMA));
        is_surprising.then(|| match &self.word {
            Some(cell) => format!("it has {cell}"),
            None => "it mixes kinds or spellings of values".to_owned(),
        })
    }
}
