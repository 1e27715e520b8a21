//! Goes through a chunk's rows, passing over empty ones and refusing those that do not fit the header.

use datafusion::common::{Result, exec_err};
use serde::{Deserialize, Serialize};

use super::layout::CsvLayout;
use super::records::{CsvField, MalformedField, RecordSplitter};
use crate::formats::chunks::TextChunk;
use crate::formats::options::ReadOptions;

/// Rows that were left out: how many, and the line of the first.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(super) struct OmittedRows(pub u64, pub u64);

impl OmittedRows {
    pub(super) fn add(&mut self, later: Self) {
        *self = Self(self.0 + later.0, if self.0 > 0 { self.1 } else { later.1 });
    }

    fn note(&mut self, line: impl FnOnce() -> u64) {
        self.add(Self(1, if self.0 == 0 { line() } else { 0 }));
    }
}

pub(super) struct RowReader<'a> {
    records: RecordSplitter<'a>,
    chunk: &'a TextChunk,
    layout: &'a CsvLayout,
    options: &'a ReadOptions,
    pub text: &'a str,
    /// Those of the current row. It has as many as the layout, or fewer if it is to be padded.
    pub fields: Vec<CsvField>,
    pub empty: OmittedRows,
    pub bad: OmittedRows,
    pub comments: OmittedRows,
}

impl<'a> RowReader<'a> {
    pub(super) fn new(
        chunk: &'a TextChunk,
        layout: &'a CsvLayout,
        options: &'a ReadOptions,
    ) -> Result<Self> {
        let text = chunk.text()?;
        Ok(Self {
            records: RecordSplitter::new(text, layout.dialect),
            chunk,
            layout,
            options,
            text,
            fields: Vec::new(),
            empty: OmittedRows::default(),
            bad: OmittedRows::default(),
            comments: OmittedRows::default(),
        })
    }

    /// Moves to the next row, and returns whether there is one.
    #[inline(always)]
    pub(super) fn advance(&mut self) -> Result<bool> {
        loop {
            let start = self.records.at;
            if self.records.skip_comment() {
                self.comments.note(|| self.chunk.line(start));
                continue;
            }
            match self.records.next(&mut self.fields) {
                Ok(false) => return Ok(false),
                Ok(true)
                    if self.fields.len() == self.layout.names.len()
                        && !self.fields[0].is_empty() =>
                {
                    return Ok(true);
                }
                Ok(true) if self.is_kept(start)? => return Ok(true),
                Ok(true) => {}
                Err(_) if self.layout.may_be_comment(&self.text.as_bytes()[start..]) => {
                    self.comments.note(|| self.chunk.line(start));
                    self.records.skip_line();
                }
                Err(malformed) => {
                    let column = self.layout.names.get(self.fields.len());
                    let column = column
                        .map(|name| format!(", column {name}"))
                        .unwrap_or_default();
                    return exec_err!("{}", describe(malformed, &column, |at| self.chunk.line(at)));
                }
            }
        }
    }

    /// The row is empty or does not fit, and lies from the byte `start` on.
    fn is_kept(&mut self, start: usize) -> Result<bool> {
        let (names, options, first) = (&self.layout.names, self.options, self.fields[0]);
        let (found, line) = (self.fields.len(), || self.chunk.line(first.start as usize));
        if self.fields.iter().all(|field| field.is_empty()) {
            let has_text = self.fields.iter().any(|field| field.is_quoted);
            if !has_text || self.layout.quotes_all && found > 1 {
                let is_row = found > 1 || names.len() == 1;
                let is_kept =
                    is_row && (options.keeps_empty_rows).unwrap_or(self.layout.marks.has_null_rows);
                match is_kept {
                    true => self.fields.clear(),
                    false if is_row => self.empty.note(line),
                    false => {}
                }
                return Ok(is_kept);
            }
        }
        if found != names.len() && self.layout.may_be_comment(&self.text.as_bytes()[start..]) {
            self.comments.note(line);
            return Ok(false);
        }
        if found == names.len() || found < names.len() && options.pads_rows {
            return Ok(true);
        }
        if options.skips_bad_rows {
            self.bad.note(line);
            return Ok(false);
        }
        let (line, wanted) = (line(), names.len());
        match names.get(found) {
            Some(missing) => exec_err!(
                "line {line} ends before column {missing}, with {found} of {wanted} fields; read_csv \
                 has null_padding => true to fill such rows, and skip_bad_rows => true to leave them out"
            ),
            None => exec_err!(
                "line {line} goes on after column {}, with {found} fields for {wanted}; look for a \
                 separator that is not in quotes. read_csv has delimiter, skip for lines above the \
                 header, and skip_bad_rows => true",
                names[wanted - 1]
            ),
        }
    }
}

/// `line` gives the line of a byte.
pub(super) fn describe(
    malformed: MalformedField,
    column: &str,
    line: impl Fn(usize) -> u64,
) -> String {
    match malformed {
        MalformedField::Unclosed(at) => format!(
            "line {}{column}: a quote is never closed, so the file may be cut short; if its quotes \
             are plain text, use read_csv(..., quote => '')",
            line(at)
        ),
        MalformedField::AfterQuote(at) => format!(
            "line {}{column}: text follows a closing quote; read_csv has escape => '\\' for quotes \
             that are not doubled, and quote => '' for those that are plain text",
            line(at)
        ),
    }
}
