//! Finds a CSV file's dialect, its header and the start of its rows, from its first lines.
//!
//! `csv-nose` proposes the separator and the quote. It would also split one column at spaces or slashes, and it
//! finds no header above text, so what it says is weighed against the alternatives here.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use csv_nose::Sniffer;
use csv_nose::metadata::Quote;
use datafusion::common::{Result, exec_err};
use memchr::{memchr2, memrchr2};
use serde::{Deserialize, Serialize};

use super::records::{CsvDialect, MalformedField, RecordSplitter};
use super::rows::describe;
use crate::formats::cells::observed::ObservedTypes;
use crate::formats::chunks::{TextReader, as_text, line_ends, too_long};
use crate::formats::input::InputFile;
use crate::formats::options::ReadOptions;
use crate::formats::{MAX_COLUMNS, MAX_ROW_BYTES, excerpt};

const DELIMITERS: [u8; 4] = *b",;\t|";

/// The layout is taken from so many rows, and at first from no more than these bytes.
const SAMPLE_ROWS: usize = 200;
const SAMPLE_BYTES: usize = 1 << 16;

/// The most of them that the library is shown, since it tries every dialect on all.
const SNIFFED_BYTES: usize = 1 << 13;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct CsvLayout {
    pub dialect: CsvDialect,
    /// Where the rows start.
    pub start: usize,
    /// One for each field of a row.
    pub names: Vec<String>,
    /// The fields up to the last that the header names.
    pub named: usize,
    /// Whether even numbers are quoted, so that `""` is the only way to write NULL.
    pub quotes_all: bool,
}

struct SampleRow {
    cells: Vec<String>,
    is_quoted: bool,
    end: usize,
}

impl SampleRow {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }
}

/// The first rows in some dialect.
struct DialectSample {
    dialect: CsvDialect,
    rows: Vec<SampleRow>,
    malformed: Option<MalformedField>,
}

impl DialectSample {
    fn new(text: &str, is_all: bool, dialect: CsvDialect) -> Self {
        let (mut records, mut fields) = (RecordSplitter::new(text, dialect), Vec::new());
        let (mut rows, mut malformed) = (Vec::new(), None);
        while rows.len() < SAMPLE_ROWS {
            match records.next(&mut fields) {
                Ok(true) => rows.push(SampleRow {
                    cells: (fields.iter().take(MAX_COLUMNS + 1))
                        .map(|&field| dialect.value(text, field).trim().to_owned())
                        .collect(),
                    is_quoted: fields.iter().all(|field| field.is_quoted),
                    end: records.at.min(text.len()),
                }),
                Ok(false) => break,
                Err(MalformedField::Unclosed(_)) if !is_all => break,
                Err(found) => {
                    malformed = Some(found);
                    break;
                }
            }
        }
        Self {
            dialect,
            rows,
            malformed,
        }
    }

    /// The commonest number of fields, and the rows that have it. An earlier one wins a tie.
    fn width(&self) -> (usize, usize) {
        let mut counts = BTreeMap::new();
        for (index, row) in self
            .rows
            .iter()
            .enumerate()
            .filter(|(_, row)| row.filled() > 0)
        {
            counts
                .entry(row.cells.len())
                .or_insert((0, Reverse(index)))
                .0 += 1;
        }
        let most = counts.into_iter().max_by_key(|&(_, count)| count);
        most.map_or((0, 0), |(width, (count, _))| (width, count))
    }

    /// How much of the first rows is numbers, dates and the like. A wrong separator makes text of them.
    fn typed_bytes(&self, options: &ReadOptions) -> usize {
        let cells = self.rows.iter().take(8).flat_map(|row| &row.cells);
        let typed = cells.filter(|cell| observe(cell, options).is_typed());
        typed.map(String::len).sum()
    }

    /// The sample in the dialect that makes most rows alike.
    fn best(text: &str, is_all: bool, options: &ReadOptions) -> Self {
        let sniffed = &text[..text.floor_char_boundary(SNIFFED_BYTES)];
        let proposed = Sniffer::new()
            .sniff_bytes(sniffed.as_bytes())
            .ok()
            .map(|found| found.dialect);
        let is_usual = |delimiter: &u8| DELIMITERS.contains(delimiter);
        let delimiters = match options.delimiter {
            Some(given) => vec![given],
            None => (proposed
                .as_ref()
                .map(|found| found.delimiter)
                .filter(is_usual)
                .into_iter())
            .chain(DELIMITERS)
            .collect(),
        };
        let is_single = proposed.is_some_and(|found| found.quote == Quote::Some(b'\''));
        let in_dialect = |delimiter: u8| {
            let sample = |(quote, escape)| {
                let (quote, escape) = (options.quote.unwrap_or(quote), options.escape.or(escape));
                let trims = !options.keeps_spaces;
                Self::new(
                    text,
                    is_all,
                    CsvDialect {
                        delimiter,
                        quote,
                        escape,
                        trims,
                    },
                )
            };
            let quotings = [
                (is_single && !text.contains('"')).then_some((Some(b'\''), None)),
                Some((Some(b'"'), None)),
                Some((Some(b'"'), Some(b'\\'))),
                // Many programs write tabs without any quoting.
                (delimiter == b'\t').then_some((None, None)),
            ];
            let sound = quotings
                .into_iter()
                .flatten()
                .map(sample)
                .find(|sample| sample.malformed.is_none());
            sound.unwrap_or_else(|| sample((Some(b'"'), None)))
        };
        let score = |sample: &Self| match sample.width() {
            (0 | 1, _) => (0, 0, sample.dialect.delimiter == b','),
            // A comma that is not the separator is far commoner than any other that is not.
            (_, rows) => (
                rows,
                sample.typed_bytes(options),
                sample.dialect.delimiter != b',',
            ),
        };
        let best = delimiters
            .into_iter()
            .rev()
            .map(in_dialect)
            .max_by_key(score);
        best.expect("there is a delimiter")
    }

    /// The row that the table starts with. Those above it are a title, comments or notes.
    fn top(&self, options: &ReadOptions) -> usize {
        let (rows, width) = (&self.rows, self.width().0);
        let first = rows.iter().position(|row| row.filled() > 0).unwrap_or(0);
        if options.skip.is_some() || options.header == Some(false) {
            return first;
        }
        let has_types = |row: &SampleRow| {
            row.cells
                .iter()
                .any(|cell| observe(cell, options).is_typed())
        };
        let is_header = |&top: &usize| {
            let filled = rows[top].filled();
            let is_telling = || rows.get(top + 1).is_some_and(has_types);
            let names_types = || {
                let below = rows.get(top + 1).into_iter().flat_map(|row| &row.cells);
                let mut typed = (rows[top].cells.iter().zip(below))
                    .filter(|(_, cell)| observe(cell, options).is_typed());
                is_telling()
                    && typed.all(|(name, _)| observe(name, options).has(ObservedTypes::TEXT))
            };
            let is_note = |(index, row): (usize, &SampleRow)| match row.cells.len() == width {
                _ if row.filled() == 0 => true,
                false if row.cells[0].starts_with('#') => true,
                false if row.filled() >= filled => is_set_apart(&rows[index..top]),
                true if row.filled() >= filled => {
                    let is_aside =
                        row.cells[0].starts_with("# ") || is_set_apart(&rows[index..top]);
                    is_aside && !has_types(row) && names_types()
                }
                is_padded => {
                    let is_sparse = 2 * row.filled() <= filled + usize::from(is_padded);
                    is_set_apart(&rows[index..top]) || is_sparse && (!is_padded || is_telling())
                }
            };
            filled > 0
                && rows[top].cells.len() == width
                && !has_types(&rows[top])
                && rows[..top].iter().enumerate().all(is_note)
        };
        (first..rows.len().min(SAMPLE_ROWS / 4))
            .rev()
            .find(is_header)
            .unwrap_or(first)
    }
}

fn is_set_apart(rows: &[SampleRow]) -> bool {
    rows.iter().any(|row| row.filled() == 0)
}

fn observe(cell: &str, options: &ReadOptions) -> ObservedTypes {
    if cell.is_empty() {
        ObservedTypes::NONE
    } else {
        ObservedTypes::of(cell, cell.as_bytes(), options)
    }
}

/// Whether `first` is a row like the `others`: it has a value of the right type, and none of a wrong one.
fn is_data(first: &SampleRow, others: &[SampleRow], options: &ReadOptions) -> bool {
    let years: Vec<u16> = first
        .cells
        .iter()
        .filter_map(|cell| cell.parse().ok())
        .collect();
    let are_years = years.iter().all(|year| (1900..2100).contains(year));
    if years.len() > 1 && are_years && years.is_sorted_by(|a, b| a < b) {
        return false;
    }
    let mut fits = false;
    for (index, cell) in first.cells.iter().enumerate() {
        let below = others.iter().filter_map(|row| row.cells.get(index));
        let below = below.fold(ObservedTypes::NONE, |all, cell| {
            all | observe(cell, options)
        });
        let own = observe(cell, options);
        match (below | own).is_typed() {
            true => fits |= own.is_typed(),
            false if below.is_typed() => return false,
            false => {}
        }
    }
    fits
}

impl CsvLayout {
    /// Absent if the file has no rows and no header. This may block.
    pub(super) fn find(file: &mut TextReader, input: &InputFile) -> Result<Option<Self>> {
        let (mut options, mut wanted) = (ReadOptions::clone(&input.options), SAMPLE_BYTES);
        loop {
            let (bytes, is_all) = file.peek(wanted)?;
            let whole = memrchr2(b'\n', b'\r', bytes).map_or(0, |end| end + 1);
            let bytes = &bytes[..if is_all { bytes.len() } else { whole }];
            let mut start = (0..options.skip.unwrap_or(0).min(bytes.len()))
                .fold(0, |at, _| next_line(bytes, at));
            // Excel's hint.
            if let [
                b's',
                b'e',
                b'p',
                b'=',
                delimiter @ ..0x80,
                b'\r' | b'\n',
                ..,
            ] = bytes[start..]
            {
                options.delimiter.get_or_insert(delimiter);
                start = next_line(bytes, start);
            }
            let line = 1 + line_ends(&bytes[..start]);
            let text = as_text(&bytes[start..], line)?;
            let sample = DialectSample::best(text, is_all, &options);
            let is_last_try = is_all || wanted >= MAX_ROW_BYTES || sample.rows.len() == SAMPLE_ROWS;
            match (sample.width().1, sample.malformed) {
                (0, Some(malformed)) => {
                    return exec_err!(
                        "{}",
                        describe(malformed, "", |at| line + line_ends(&text.as_bytes()[..at]))
                    );
                }
                (0, _) if is_all => return Ok(None),
                (0, _) if is_last_try => return too_long(line),
                (0..3, None) if !is_last_try => wanted *= 2,
                _ => return Self::of(&sample, start, text, input).map(Some),
            }
        }
    }

    /// `sample` is of `text`, which lies `offset` bytes into the file.
    fn of(sample: &DialectSample, offset: usize, text: &str, input: &InputFile) -> Result<Self> {
        let (options, top) = (&*input.options, sample.top(&input.options));
        let (above, first, below) = (
            &sample.rows[..top],
            &sample.rows[top],
            &sample.rows[top + 1..],
        );
        if first.cells.len() > MAX_COLUMNS {
            return exec_err!("it has more than the limit of {MAX_COLUMNS} columns");
        }
        let top_start = above.last().map_or(0, |row| row.end);
        if above.iter().any(|row| row.filled() > 0) {
            input.warn(format_args!(
                "the lines above the header, from {}, are left out; read_csv(..., skip => {}) says so",
                excerpt(text.trim_start().lines().next().unwrap_or_default()),
                line_ends(&text.as_bytes()[..top_start])
            ));
        }
        let has_header = (options.header).unwrap_or_else(|| !is_data(first, below, options));
        if !has_header && options.header.is_none() && options.names.is_empty() {
            input.warn(format_args!(
                "the first row looks like data, so the columns are column0, column1 and so on; \
                 read_csv(..., header => true) or false settles it"
            ));
        }
        let mut names = match has_header {
            true => first.cells.clone(),
            false => vec![String::new(); first.cells.len()],
        };
        let named = match has_header {
            true => names
                .iter()
                .rposition(|name| !name.is_empty())
                .map_or(0, |last| last + 1),
            false => names.len(),
        };
        // The header or the rows may end with a separator that the other lacks.
        let mut rows = below.iter().filter(|row| row.filled() > 0).peekable();
        let width = rows.peek().map_or(names.len(), |row| row.cells.len());
        let is_alike = |row: &SampleRow| {
            row.cells.len() == width && row.cells.iter().skip(named).all(String::is_empty)
        };
        if (named..=names.len() + 1).contains(&width) && rows.all(is_alike) {
            names.resize(width, String::new());
        }
        if options.names.len() > names.len() {
            return exec_err!(
                "names has {} names, for {} columns",
                options.names.len(),
                names.len()
            );
        }
        names[..options.names.len()].clone_from_slice(&options.names);
        Ok(Self {
            dialect: sample.dialect,
            start: offset + if has_header { first.end } else { top_start },
            names: distinct(names),
            named: named.max(options.names.len()),
            quotes_all: first.is_quoted
                && below.iter().all(|row| row.is_quoted || row.filled() == 0),
        })
    }
}

fn next_line(bytes: &[u8], at: usize) -> usize {
    match memchr2(b'\n', b'\r', &bytes[at..]).map(|found| at + found) {
        Some(end) => end + 1 + usize::from(bytes[end..].starts_with(b"\r\n")),
        None => bytes.len(),
    }
}

/// `names`, with none empty and no two alike in any letter case.
fn distinct(mut names: Vec<String>) -> Vec<String> {
    let mut taken: HashSet<String> = names.iter().map(|name| name.to_lowercase()).collect();
    let mut repeats = BTreeMap::new();
    for (index, name) in names.iter_mut().enumerate() {
        if name.is_empty() {
            *name = format!("column{index}");
            if !taken.insert(name.clone()) {
                repeats.entry(name.clone()).or_insert(1);
            }
        }
        let (count, stem) = (
            repeats.entry(name.to_lowercase()).or_insert(0),
            name.clone(),
        );
        while *count > 0 {
            *name = format!("{stem}_{count}");
            if taken.insert(name.to_lowercase()) {
                break;
            }
            *count += 1;
        }
        *count += 1;
    }
    names
}
