//! Infers one column's type, and the format of its numbers and dates, from its cells.

use datafusion::arrow::datatypes::DataType;
use manylane_common::types::sql_type;
use serde::{Deserialize, Serialize};

use crate::formats::cells::column::CellFormat;
use crate::formats::cells::digits::DoubleFit;
use crate::formats::cells::lookalike::Amount;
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
    /// Those of the words that look like amounts or dates.
    lookalikes: u64,
    fit: DoubleFit,
    /// Whether a number is text only since its file marks it so.
    is_marked: bool,
    /// Whether the user has made it a column of numbers.
    pub takes_amounts: bool,
    /// The first cell that is a word, a lookalike, changed by a double, or has two readings. Each is quoted, with its line.
    first_word: Option<String>,
    first_lookalike: Option<String>,
    first_long: Option<String>,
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
    /// `given` is the type that the user has given the column.
    pub(super) fn new(given: Option<DataType>) -> Self {
        Self {
            takes_amounts: given.is_some_and(|ty| ty.is_numeric()),
            ..Self::default()
        }
    }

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
        line: impl Fn() -> u64,
    ) {
        let observed = ObservedTypes::of(cell, rest, options);
        if observed.has(ObservedTypes::TEXT | ObservedTypes::EITHER | ObservedTypes::LONG) {
            return self.add_unusual(observed, cell, rest, line);
        }
        self.observed |= observed;
        self.typed += u64::from(!observed.has(ObservedTypes::NULL_WORD));
    }

    #[inline]
    fn add_unusual(
        &mut self,
        mut observed: ObservedTypes,
        cell: &str,
        rest: &[u8],
        line: impl Fn() -> u64,
    ) {
        if self.takes_amounts
            && observed.has(ObservedTypes::LOOKALIKE)
            && let Some(amount) = Amount::of(cell)
        {
            observed = ObservedTypes::of_number(&amount.number);
        }
        self.observed |= observed;
        self.words += u64::from(observed.has(ObservedTypes::TEXT));
        self.typed += u64::from(!observed.has(ObservedTypes::TEXT));
        self.lookalikes += u64::from(observed.has(ObservedTypes::LOOKALIKE));
        let first = match observed {
            _ if observed.has(ObservedTypes::LOOKALIKE) => &mut self.first_lookalike,
            _ if observed.has(ObservedTypes::TEXT) => &mut self.first_word,
            _ if observed.has(ObservedTypes::EITHER) => &mut self.first_ambiguous,
            _ if observed.has(ObservedTypes::LONG) && self.fit.add(cell, rest) => {
                &mut self.first_long
            }
            _ => return,
        };
        first.get_or_insert_with(|| format!("{} on line {}", excerpt(cell), line()));
    }

    /// Takes a cell that its file marks as text.
    pub(super) fn add_marked(&mut self, cell: &str) {
        self.is_marked = self.is_marked
            || ObservedTypes::of(cell, cell.as_bytes(), &ReadOptions::default())
                .has(ObservedTypes::NUMBER);
        self.observed |= ObservedTypes::CODE;
    }

    pub(super) fn merge(&mut self, later: Self) {
        self.observed |= later.observed;
        (self.typed, self.words) = (self.typed + later.typed, self.words + later.words);
        self.first_word = self.first_word.take().or(later.first_word);
        self.lookalikes += later.lookalikes;
        self.fit.merge(later.fit);
        self.is_marked |= later.is_marked;
        self.first_lookalike = self.first_lookalike.take().or(later.first_lookalike);
        self.first_long = self.first_long.take().or(later.first_long);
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
            ..CellFormat::default()
        };
        (cell_format, ambiguity)
    }

    /// All that the cells show.
    pub(super) fn settled(&self) -> ObservedTypes {
        self.observed.with_fit(self.fit)
    }

    /// A warning, to follow the column's name, if it has another type than it looks to have.
    pub(super) fn surprise(&self, mark: DecimalMark, name: &str, is_alone: bool) -> Option<String> {
        let (observed, ty) = (self.settled(), self.settled().data_type(mark));
        let as_type = |ty: &str| {
            format!(
                "read_csv(..., types => {{'{}': '{ty}'}})",
                name.replace('\'', "''")
            )
        };
        let long = self.first_long.as_deref().unwrap_or("a number");
        let is_typed = self.typed + self.lookalikes >= 2 * (self.words - self.lookalikes);
        let why = match &self.first_word {
            _ if ty.is_decimal() && observed.has_many_scales() && observed.has(ObservedTypes::NOT_DOUBLE) && !matches!(ty, DataType::Decimal128(_, 0)) => {
                let (ty, double) = (sql_type(&ty), as_type("DOUBLE"));
                return Some(format!("is read as {ty}, since DOUBLE would change {long}; {double} rounds it"));
            }
            _ if ty == DataType::Float64 && self.fit.is_near() => {
return Some(format!("is read as DOUBLE, which changes the last digit of {long}; {} keeps it", as_type("VARCHAR")));
}
_ if ty == DataType::Boolean && !observed.has(ObservedTypes::NOT_F) => {
return Some(format!("has only f, which is read as false; {} keeps the letter", as_type("VARCHAR")));
}
_ if self.is_marked && is_alone  => format!("its cells are in quotes and its name is not; {} reads numbers", as_type("DOUBLE")),
_ if is_typed && observed.has(ObservedTypes::LIKE_EXPONENT) => format!("it has what may be a code, like 4821E12; {} reads that as an exponent", as_type("DOUBLE")),
_ if ty != DataType::Utf8View || !is_typed || observed.has(ObservedTypes::CODE) => return None,
            _ if let Some(cell) = &self.first_lookalike => match observed.has(ObservedTypes::LIKE_DATE) {
                true => format!(
                    "{cell} is no date in a known spelling; read_csv has dateformat, as in dateformat => \
                     '%d-%m-%y', and nullstr for what stands for no date"
                ),
                false => format!(
                    "{cell} is no plain number; {} reads amounts without their currency, and 5% as 0.05",
                    as_type("DOUBLE")
                ),
            },
            Some(cell) => format!("it has {cell}; read_csv has nullstr for words that mean NULL, and types"),
            None if observed.is_typed() && observed.has(ObservedTypes::NOT_DOUBLE | ObservedTypes::WIDE) => format!(
                "neither DOUBLE nor DECIMAL holds all its digits, as in {long}; {} rounds them",
                as_type("DOUBLE")
            ),
            None if observed.has(ObservedTypes::NANOS) && observed.has(ObservedTypes::FAR) => format!(
                "no timestamp holds both its nanoseconds and its years; {} cuts it to microseconds",
                as_type("TIMESTAMP")
            ),
            // Points alone are those of addresses or versions.
            None if observed.has(ObservedTypes::NOT_POINT) && !observed.has(ObservedTypes::HAS_COMMA) => return None,
            None => "it mixes kinds or spellings of values; read_csv has nullstr for words that mean NULL, and types".to_owned(),
        };
        Some(format!("is read as text, since {why}"))
    }
}
