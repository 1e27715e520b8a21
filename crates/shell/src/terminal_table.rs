//! A result as a table that fits a terminal: its first and last rows, the columns that fit, and a
//! count of all.

use std::collections::VecDeque;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// A column is left out before it is made narrower than this.
const MIN_WIDTH: usize = 20;

/// What a column takes beside its text.
const MARGIN: usize = 3;

/// No terminal shows more of a value.
const MAX_CHARS: usize = 1000;

pub struct TerminalTable {
    schema: SchemaRef,
    max_rows: usize,
    first: Vec<Vec<String>>,
    last: VecDeque<Vec<String>>,
    rows: usize,
}

/// A terminal would obey control characters, and not show them.
pub fn printable(text: &str) -> String {
    let mut shown = String::new();
    for next in text.chars().take(MAX_CHARS) {
        match next.is_control() {
            true => shown.extend(next.escape_default()),
            false => shown.push(next),
        }
    }
    shown
}

pub fn with_commas(count: u64) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", with_commas(count / 1000), count % 1000),
    }
}

/// `text` in exactly so many cells.
fn fit(text: &str, width: usize, is_right: bool) -> String {
    let mut shown = text.to_owned();
    if text.width() > width {
        let mut used = 1;
        let fits = |next: &char| {
            used += next.width().unwrap_or(0);
            used <= width
        };
        shown = text.chars().take_while(fits).chain(['…']).collect();
    }
    let padding = " ".repeat(width.saturating_sub(shown.width()));
    if is_right {
        padding + &shown
    } else {
        shown + &padding
    }
}

impl TerminalTable {
    pub fn new(schema: SchemaRef, max_rows: usize) -> Self {
        Self {
            schema,
            max_rows,
            first: Vec::new(),
            last: VecDeque::new(),
            rows: 0,
        }
    }

    pub fn add(&mut self, batch: &RecordBatch) -> Result<(), ArrowError> {
        let options = FormatOptions::new().with_null("NULL");
        let columns = batch
            .columns()
            .iter()
            .map(|column| ArrayFormatter::try_new(column, &options));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        let cells = |row| {
            columns
                .iter()
                .map(|column| printable(&column.value(row).to_string()))
                .collect()
        };
        let (len, tail) = (batch.num_rows(), self.max_rows / 2);
        let head = len.min(self.max_rows - tail - self.first.len());
        self.first.extend((0..head).map(cells));
        self.last
            .extend((head.max(len.saturating_sub(tail))..len).map(cells));
        self.last.drain(..self.last.len().saturating_sub(tail));
        self.rows += len;
        Ok(())
    }

    /// The table, in lines of at most `width` cells.
    pub fn draw(&self, width: usize) -> String {
        let fields = self.schema.fields();
        let names = fields.iter().map(|field| printable(field.name())).collect();
        let types = fields
            .iter()
            .map(|field| printable(&manylane::sql_type(field.data_type()).to_lowercase()))
            .collect();
        let (header, gap): ([Vec<String>; 2], _) =
            ([names, types], vec!["·".to_owned(); fields.len()]);
        let shown_rows = self.first.len() + self.last.len();
        let body = || {
            self.first
                .iter()
                .chain((shown_rows < self.rows).then_some(&gap))
                .chain(&self.last)
        };
        let natural = |column: usize| {
            header
                .iter()
                .chain(body())
                .map(|row| row[column].width())
                .max()
                .unwrap_or(0)
        };
        let columns = choose((0..fields.len()).map(natural).collect(), width);
        let rule = |[left, middle, right]: [&str; 3]| {
            let parts: Vec<String> = columns
                .iter()
                .map(|(_, width)| "─".repeat(width + 2))
                .collect();
            format!("{left}{}{right}\n", parts.join(middle))
        };
        let line = |row: &Vec<String>| {
            let cell = |&(column, width): &(Option<usize>, usize)| match column {
                Some(column) => fit(&row[column], width, fields[column].data_type().is_numeric()),
                None => "…".to_owned(),
            };
            format!(
                "│ {} │\n",
                columns.iter().map(cell).collect::<Vec<_>>().join(" │ ")
            )
        };
        let mut text = rule(["┌", "┬", "┐"]);
        text.extend(header.iter().map(line));
        text += &rule(["├", "┼", "┤"]);
        text.extend(body().map(line));
        text += &rule(["└", "┴", "┘"]);
        text += &format!(
            "{} {}",
            with_commas(self.rows as u64),
            if self.rows == 1 { "row" } else { "rows" }
        );
        if shown_rows < self.rows {
            text += &format!(" ({shown_rows} shown)");
        }
        if columns.iter().any(|(column, _)| column.is_none()) {
            text += &format!(", {} columns ({} shown)", fields.len(), columns.len() - 1);
        }
        text + "\n"
    }
}

/// The columns to show, with their widths. `None` stands for those in the middle that are left out.
fn choose(natural: Vec<usize>, width: usize) -> Vec<(Option<usize>, usize)> {
    let total = |columns: &[(Option<usize>, usize)], cap: usize| {
        1 + columns
            .iter()
            .map(|&(_, width)| width.min(cap) + MARGIN)
            .sum::<usize>()
    };
    let mut columns: Vec<_> = natural
        .iter()
        .enumerate()
        .map(|(place, &width)| (Some(place), width))
        .collect();
    if columns.len() > 1 && total(&columns, MIN_WIDTH) > width {
        let keeping = |count: usize| {
            let (first, last) = (
                &columns[..count.div_ceil(2)],
                &columns[columns.len() - count / 2..],
            );
            [first, &[(None, 1)], last].concat()
        };
        let counts =
            (2..columns.len()).take_while(|&count| total(&keeping(count), MIN_WIDTH) <= width);
        columns = keeping(counts.last().unwrap_or(1));
    }
    let cap = (1..=width)
        .rev()
        .find(|&cap| total(&columns, cap) <= width)
        .unwrap_or(1);
    columns
        .into_iter()
        .map(|(place, width)| (place, width.min(cap)))
        .collect()
}
