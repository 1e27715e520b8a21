//! Writes CSV that reads back the same. Arrow's writer does not quote empty text or spaces at the ends, and
//! takes no lists.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use manylane_common::types::is_text;

use super::marks::ExtraQuotes;

/// What a spreadsheet takes for the start of a formula, as OWASP lists them.
const FORMULA_STARTS: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];

/// Where a file's header is, as seen from some of its lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Header {
    Here,
    Earlier,
    Never,
}

/// Whether a field of a file with tabs might be a run of rows between two stray quotes.
pub(super) fn spans_rows(field: &str) -> bool {
    field.contains('\t') && field.contains(['\n', '\r'])
}

/// Turns batches into CSV, as `COPY` and `--format csv` do.
#[derive(Clone, Debug)]
pub struct CsvWriter {
    pub(crate) delimiter: u8,
    pub(crate) quote: u8,
    pub(crate) quotes_all: bool,
    pub(crate) null: String,
    /// For dates, times, timestamps, and timestamps with a zone.
    pub(crate) time_formats: [Option<String>; 4],
    pub(crate) escapes_formulas: bool,
    /// Absent when printing. Then a NULL that is alone in its row is `""`, which more readers take for a row.
    pub(crate) extra_quotes: Option<ExtraQuotes>,
}

impl Default for CsvWriter {
    fn default() -> Self {
        Self {
            delimiter: b',',
            quote: b'"',
            quotes_all: false,
            null: String::new(),
            time_formats: Default::default(),
            escapes_formulas: false,
            extra_quotes: None,
        }
    }
}

impl CsvWriter {
    /// Whether to put `'` before text that a spreadsheet would take for a formula. Numbers are left alone.
    pub fn with_escaped_formulas(self, escapes_formulas: bool) -> Self {
        Self {
            escapes_formulas,
            ..self
        }
    }

    /// The lines of `batch`, after those of its header if that is wanted.
    pub fn write(&self, batch: &RecordBatch, has_header: bool) -> Result<String, ArrowError> {
        let header = if has_header {
            Header::Here
        } else {
            Header::Earlier
        };
        Ok(self.lines(batch, header)?.0)
    }

    /// The same, and whether they read back the same only under a [marked](super::marks) header.
    pub(crate) fn lines(
        &self,
        batch: &RecordBatch,
        header: Header,
    ) -> Result<(String, bool), ArrowError> {
        let extra = self.extra_quotes.clone().unwrap_or_default();
        let [date, time, timestamp, zoned] = self.time_formats.each_ref().map(Option::as_deref);
        let options = (FormatOptions::new()
            .with_null("NULL")
            .with_display_error(false))
        .with_date_format(date)
        .with_time_format(time)
        .with_timestamp_format(timestamp)
        .with_timestamp_tz_format(zoned);
        let columns = batch.columns().iter().enumerate().map(|(index, column)| {
            Ok((
                ArrayFormatter::try_new(column, &options)?,
                column.logical_nulls(),
                is_text(column.data_type()),
                extra.columns.contains(&index),
            ))
        });
        let columns = columns.collect::<Result<Vec<_>, ArrowError>>()?;
        let (mut out, mut needs_marks, is_alone) = (String::new(), false, columns.len() == 1);
        if header == Header::Here {
            for (index, field) in batch.schema_ref().fields().iter().enumerate() {
                out.extend((index > 0).then_some(char::from(self.delimiter)));
                let start = out.len();
                out.push_str(field.name());
                let is_forced =
                    extra.names.contains(&index) || self.is_misread(&out[start..], index);
                self.quote_if_needed(&mut out, start, true, is_alone, is_forced);
            }
            out.push('\n');
        }
        for row in 0..batch.num_rows() {
            let row_start = out.len();
            for (index, (formatter, nulls, is_text, is_marked)) in columns.iter().enumerate() {
                out.extend((index > 0).then_some(char::from(self.delimiter)));
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    out.push_str(&self.null);
                    continue;
                }
                let start = out.len();
                formatter.value(row).write(&mut out)?;
                let is_forced = *is_marked || *is_text && self.is_misread(&out[start..], index);
                needs_marks |= self.delimiter == b'\t' && *is_text && spans_rows(&out[start..]);
                self.quote_if_needed(&mut out, start, *is_text, is_alone, is_forced);
            }
            if out.len() - row_start < columns.len() {
                needs_marks = true;
                // Where there is no header to mark, `""` is NULL in a column that is not text.
                let place = match &self.extra_quotes {
                    None => is_alone.then_some(0),
                    Some(_) if header == Header::Never => {
                        columns.iter().position(|column| !column.2)
                    }
                    Some(_) => None,
                };
                if let Some(place) = place {
                    out.insert_str(
                        row_start + place,
                        &char::from(self.quote).to_string().repeat(2),
                    );
                }
            }
            out.push('\n');
        }
        Ok((out, needs_marks))
    }

    /// Whether a file's field would be taken for a comment, or for one in single quotes.
    fn is_misread(&self, field: &str, index: usize) -> bool {
        self.extra_quotes.is_some()
            && (field.starts_with('\'') || index == 0 && field.starts_with('#'))
    }

    /// Quotes the field that `out` ends with, if it must be.
    fn quote_if_needed(
        &self,
        out: &mut String,
        start: usize,
        is_text: bool,
        is_alone: bool,
        is_forced: bool,
    ) {
        let field = &out[start..];
        let is_formula = self.escapes_formulas
            && is_text
            && field.trim_start_matches(' ').starts_with(FORMULA_STARTS);
        let is_special = |byte: u8| {
            // A spreadsheet may split at these whatever the separator is, and so start a cell within the text.
            // So may any reader, if the file has no separator.
            let may_split =
                (self.escapes_formulas || is_alone) && matches!(byte, b',' | b';' | b'\t' | b'|');
            byte == self.delimiter
                || byte == self.quote
                || matches!(byte, b'\n' | b'\r')
                || may_split
        };
        let is_bare = !(self.quotes_all
            || is_forced
            || is_formula
            || field.is_empty()
            || field.bytes().any(is_special));
        if is_bare && !field.starts_with(' ') && !field.ends_with(' ') {
            return;
        }
        let (field, quote) = (out.split_off(start), char::from(self.quote));
        out.push(quote);
        for next in is_formula.then_some('\'').into_iter().chain(field.chars()) {
            out.extend((next == quote).then_some(quote));
            out.push(next);
        }
        out.push(quote);
    }
}
