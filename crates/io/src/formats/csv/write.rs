//! Writes CSV that reads back the same. Arrow's writer does not quote empty text or spaces at the ends, and
//! takes no lists.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use manylane_common::types::is_text;

/// What a spreadsheet takes for the start of a formula, as OWASP lists them.
const FORMULA_STARTS: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];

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
    /// Whether a row of NULLs starts with `""`, to tell it from a spreadsheet's unused row. With one column it
    /// always does, since it would be a blank line.
    pub(crate) marks_null_rows: bool,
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
            marks_null_rows: false,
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
        let [date, time, timestamp, zoned] = self.time_formats.each_ref().map(Option::as_deref);
        let options = (FormatOptions::new()
            .with_null("NULL")
            .with_display_error(false))
        .with_date_format(date)
        .with_time_format(time)
        .with_timestamp_format(timestamp)
        .with_timestamp_tz_format(zoned);
        let columns = batch.columns().iter().map(|column| {
            let ty = column.data_type();
            let is_text = is_text(ty) || matches!(ty, DataType::Dictionary(_, of) if is_text(of));
            Ok((
                ArrayFormatter::try_new(column, &options)?,
                column.logical_nulls(),
                is_text,
            ))
        });
        let columns = columns.collect::<Result<Vec<_>, ArrowError>>()?;
        let (mut out, is_alone) = (String::new(), columns.len() == 1);
        if has_header {
            for (index, field) in batch.schema_ref().fields().iter().enumerate() {
                out.extend((index > 0).then_some(char::from(self.delimiter)));
                let start = out.len();
                out.push_str(field.name());
                self.quote_if_needed(&mut out, start, true, is_alone);
            }
            out.push('\n');
        }
        for row in 0..batch.num_rows() {
            let row_start = out.len();
            for (index, (formatter, nulls, is_text)) in columns.iter().enumerate() {
                out.extend((index > 0).then_some(char::from(self.delimiter)));
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    out.push_str(&self.null);
                    continue;
                }
                let start = out.len();
                formatter.value(row).write(&mut out)?;
                self.quote_if_needed(&mut out, start, *is_text, is_alone);
            }
            let is_bare = out.len() - row_start < columns.len();
            if is_bare && (self.marks_null_rows || is_alone) {
                out.insert_str(row_start, &char::from(self.quote).to_string().repeat(2));
            }
            out.push('\n');
        }
        Ok(out)
    }

    /// Quotes the field that `out` ends with, if it must be.
    fn quote_if_needed(&self, out: &mut String, start: usize, is_text: bool, is_alone: bool) {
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
        let is_bare =
            !(self.quotes_all || is_formula || field.is_empty() || field.bytes().any(is_special));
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
