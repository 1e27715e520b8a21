//! Infers one column's type, and the format of its numbers and dates, from its cells.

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
    pub observed: ObservedTypes,
    typed: u64,
    words: u64,
    /// The first cell that is text, and the first with two readings. Each is quoted, with its line.
    first_word: Option<String>,
    first_ambiguous: Option<String>,
}

/// The spellings that a file's or a table's columns have proved.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct FormatHints(ObservedTypes);

impl FormatHints {
    pub(super) fn of<'a>(columns: impl Iterator<Item = &'a ColumnInference>) -> Self {
        let proved = |observed: ObservedTypes| match observed.class() {
            ObservedTypes::NUMBER
                if observed.has(ObservedTypes::NOT_POINT)
                    && !observed.has(ObservedTypes::HAS_COMMA) =>
            {
                ObservedTypes::NONE
            }
            ObservedTypes::NUMBER | ObservedTypes::DATE => observed,
            _ => ObservedTypes::NONE,
        };
        Self(columns.fold(ObservedTypes::NONE, |all, column| {
            all | proved(column.observed)
        }))
    }
}

/// The second of two spellings if only the first is refuted, and the other way round.
fn proved<T>(observed: ObservedTypes, [first, second]: [(ObservedTypes, T); 2]) -> Option<T> {
    match (observed.has(first.0), observed.has(second.0)) {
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
        let observed = ObservedTypes::of(cell, rest, options);
        self.observed |= observed;
        self.typed += u64::from(!observed.has(ObservedTypes::TEXT | ObservedTypes::NULL_WORD));
        if observed.has(ObservedTypes::TEXT | ObservedTypes::EITHER) {
            self.words += u64::from(observed.has(ObservedTypes::TEXT));
            let first = if observed.has(ObservedTypes::TEXT) {
                &mut self.first_word
            } else {
                &mut self.first_ambiguous
            };
            first.get_or_insert_with(|| format!("{} on line {}", excerpt(cell), line()));
        }
    }

    pub(super) fn merge(&mut self, later: Self) {
        self.observed |= later.observed;
        (self.typed, self.words) = (self.typed + later.typed, self.words + later.words);
        self.first_word = self.first_word.take().or(later.first_word);
        self.first_ambiguous = self.first_ambiguous.take().or(later.first_ambiguous);
    }

    /// The column's spelling, and why that is only a guess, if it is. `hints` are the file's and the table's.
    pub(super) fn cell_format(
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
        let has_comma = self.observed.has(ObservedTypes::HAS_COMMA);
        let mark = options.mark.or(match proved(self.observed, marks) {
            // Points alone, as in an address or a version, prove no thousands.
            Some(DecimalMark::Comma) if !has_comma => usual_mark.or(Some(DecimalMark::Point)),
            None if !has_comma => {
                (usual_mark != Some(DecimalMark::Comma)).then_some(DecimalMark::Point)
            }
            None if self.observed.has(ObservedTypes::HAS_POINT) => None,
            own => own.or(usual_mark),
        });
        let day_first = (options.day_first.or(proved(self.observed, orders)))
            .or_else(|| hints.iter().find_map(|hints| proved(hints.0, orders)));
        let ambiguity = self.first_ambiguous.as_ref().and_then(|cell| match self.observed.class() {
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
        let cell_format = CellFormat {
            mark: mark.unwrap_or_default(),
            day_first,
            date_formats: options.date_formats.clone(),
        };
        (cell_format, ambiguity)
    }

    /// Why the column is text, if most of it looks otherwise.
    pub(super) fn why_text(&self, mark: DecimalMark) -> Option<String> {
        let is_unexpected_text = self.observed.data_type(mark) == DataType::Utf8View
            && self.typed >= 2 * self.words
            && !self.observed.has(ObservedTypes::CODE | ObservedTypes::HUGE)
            && (self.first_word.is_some()
                || !self.observed.has(ObservedTypes::NOT_POINT)
                || self.observed.has(ObservedTypes::HAS_COMMA));
        is_unexpected_text.then(|| match &self.first_word {
            Some(cell) => format!("it has {cell}"),
            None => "it mixes kinds or spellings of values".to_owned(),
        })
    }
}
