//! What one column's cells have shown, and the spelling that follows from it.

use datafusion::arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use crate::formats::cells::column::CellFormat;
use crate::formats::cells::number::DecimalMark;
use crate::formats::cells::observed::ObservedTypes;
use crate::formats::excerpt;
use crate::formats::options::ReadOptions;

/// A column with so many more words than typed values is not looked at for the rest of a chunk.
const SURELY_TEXT: u64 = 16;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct ColumnInference {
    pub facts: ObservedTypes,
    typed: u64,
    words: u64,
    /// The first cell that is text, and the first with two readings. Each is quoted, with its line.
    word: Option<String>,
    doubt: Option<String>,
}

/// The spellings that a file's or a table's columns have proved.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct FormatHints(ObservedTypes);

impl FormatHints {
    pub(super) fn of<'a>(tallies: impl Iterator<Item = &'a ColumnInference>) -> Self {
        let proved = |facts: ObservedTypes| match facts.class() {
            ObservedTypes::NUMBER
                if facts.has(ObservedTypes::NOT_POINT) && !facts.has(ObservedTypes::HAS_COMMA) =>
            {
                ObservedTypes::NONE
            }
            ObservedTypes::NUMBER | ObservedTypes::DATE => facts,
            _ => ObservedTypes::NONE,
        };
        Self(tallies.fold(ObservedTypes::NONE, |all, tally| all | proved(tally.facts)))
    }
}

/// The second of two spellings if only the first is refuted, and the other way round.
fn proved<T>(facts: ObservedTypes, [first, second]: [(ObservedTypes, T); 2]) -> Option<T> {
    match (facts.has(first.0), facts.has(second.0)) {
        (false, true) => Some(first.1),
        (true, false) => Some(second.1),
        _ => None,
    }
}

impl ColumnInference {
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
        let facts = ObservedTypes::of(cell, rest, options);
        self.facts |= facts;
        self.typed += u64::from(!facts.has(ObservedTypes::TEXT | ObservedTypes::NULL_WORD));
        if facts.has(ObservedTypes::TEXT | ObservedTypes::EITHER) {
            self.words += u64::from(facts.has(ObservedTypes::TEXT));
            let first = if facts.has(ObservedTypes::TEXT) {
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

    /// The column's spelling, and why that is only a guess, if it is. `hints` are the file's and the table's.
    pub(super) fn style(
        &self,
        hints: [FormatHints; 2],
        options: &ReadOptions,
    ) -> (CellFormat, Option<String>) {
        let marks = [
            (ObservedTypes::NOT_POINT, DecimalMark::Point),
            (ObservedTypes::NOT_COMMA, DecimalMark::Comma),
        ];
        let orders = [
            (ObservedTypes::NOT_DAY_FIRST, true),
            (ObservedTypes::NOT_MONTH_FIRST, false),
        ];
        let usual_mark = hints.iter().find_map(|hints| proved(hints.0, marks));
        let has_comma = self.facts.has(ObservedTypes::HAS_COMMA);
        let mark = options.mark.or(match proved(self.facts, marks) {
            // Points alone, as in an address or a version, prove no thousands.
            Some(DecimalMark::Comma) if !has_comma => usual_mark.or(Some(DecimalMark::Point)),
            None if !has_comma => {
                (usual_mark != Some(DecimalMark::Comma)).then_some(DecimalMark::Point)
            }
            None if self.facts.has(ObservedTypes::HAS_POINT) => None,
            own => own.or(usual_mark),
        });
        let day_first = (options.day_first.or(proved(self.facts, orders)))
            .or_else(|| hints.iter().find_map(|hints| proved(hints.0, orders)));
        let doubt = self.doubt.as_ref().and_then(|cell| match self.facts.class() {
            ObservedTypes::NUMBER if mark.is_none() => Some(format!(
                "{cell} may have a fraction or thousands; say which mark comes before a fraction, with \
                 read_csv(..., decimal_separator => '.') or ','"
            )),
            ObservedTypes::DATE if day_first.is_none() => Some(format!(
                "{cell} may have its day or its month first; say which with read_csv(..., day_first => \
                 true) or false"
            )),
            _ => None,
        });
        let style = CellFormat {
            mark: mark.unwrap_or_default(),
            day_first,
            date_formats: options.date_formats.clone(),
        };
        (style, doubt)
    }

    /// Why the column is text, if most of it looks otherwise.
    pub(super) fn surprise(&self, mark: DecimalMark) -> Option<String> {
        let is_surprising = self.facts.data_type(mark) == DataType::Utf8View
            && self.typed >= 2 * self.words
            && !self.facts.has(ObservedTypes::CODE | ObservedTypes::HUGE)
            && (self.word.is_some()
                || !self.facts.has(ObservedTypes::NOT_POINT)
                || self.facts.has(ObservedTypes::HAS_COMMA));
        is_surprising.then(|| match &self.word {
            Some(cell) => format!("it has {cell}"),
            None => "it mixes kinds or spellings of values".to_owned(),
        })
    }
}
