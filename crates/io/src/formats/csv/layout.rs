//! Finds a CSV file's dialect, its header and the start of its rows, from its first lines.

use std::collections::{BTreeMap, HashSet};

use datafusion::common::{Result, exec_err};
use memchr::memrchr2;
use serde::{Deserialize, Serialize};

use super::marks::Marks;
use super::records::{Comments, CsvDialect, next_line};
use super::rows::describe;
use super::sample::{DialectSample, SAMPLE_ROWS, SampleRow, observe};
use crate::formats::cells::observed::ObservedTypes;
use crate::formats::chunks::{TextReader, as_text, line_ends, too_long};
use crate::formats::options::ReadOptions;
use crate::formats::{MAX_COLUMNS, MAX_ROW_BYTES, excerpt};

/// The sample is taken at first from no more than these bytes.
const SAMPLE_BYTES: usize = 1 << 16;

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
    pub marks: Marks,
    /// Whether a line that starts with `#` is a comment if it does not fit.
    hash_starts_comments: bool,
    /// Whether the first rows have no field in quotes, so that a later quote may be plain text.
    pub is_unquoted: bool,
    /// What has been guessed.
    pub warnings: Vec<String>,
}

/// Whether `first` is a row like the `others`: it has a value of the right type, and none of a wrong one.
fn is_data(first: &SampleRow, others: &[&SampleRow], options: &ReadOptions) -> bool {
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
    pub(super) fn find(file: &mut TextReader, mut options: ReadOptions) -> Result<Option<Self>> {
        let mut wanted = SAMPLE_BYTES;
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
                _ => return Self::of(&sample, start, text, &options).map(Some),
            }
        }
    }

    /// `sample` is of `text`, which lies `offset` bytes into the file.
    fn of(
        sample: &DialectSample,
        offset: usize,
        text: &str,
        options: &ReadOptions,
    ) -> Result<Self> {
        let (top, mut warnings) = (sample.top(options), Vec::new());
        let (above, first, below) = (
            &sample.rows[..top],
            &sample.rows[top],
            &sample.rows[top + 1..],
        );
        if first.cells.len() > MAX_COLUMNS {
            return exec_err!("it has more than the limit of {MAX_COLUMNS} columns");
        }
        let (hashed, mut dialect) = (below.iter().filter(|row| row.has_hash), sample.dialect);
        let (usual_width, _) = sample.width();
        let (fitting, odd): (Vec<_>, Vec<_>) =
            hashed.partition(|row| row.cells.len() == usual_width);
        let is_prose =
            |row: &&SampleRow| row.is_spaced && !first.is_spaced && row.cells[0].starts_with("# ");
        let has_comments =
            !odd.is_empty() || fitting.iter().any(is_prose) || above.iter().any(|row| row.has_hash);
        let is_spaced = |row: &SampleRow| Comments::Spaced.has(row.cells[0].as_bytes());
        // If rows start so, one that does not fit is a bad row.
        let hash_starts_comments = options.comment.is_none()
            && fitting.iter().all(|row| has_comments && is_spaced(row))
            && (has_comments || !options.pads_rows);
        if options.comment.is_none()
            && has_comments
            && (hash_starts_comments || !fitting.iter().any(|row| is_spaced(row)))
        {
            dialect.comments = Comments::Spaced;
        }
        let is_comment = |row: &SampleRow| {
            row.has_hash
                && (hash_starts_comments || dialect.comments != Comments::None && is_spaced(row))
        };
        let below = &Vec::from_iter(below.iter().filter(|row| !is_comment(row)));
        let top_start = above.last().map_or(0, |row| row.end);
        if above.iter().any(|row| row.filled() > 0) {
            warnings.push(format!(
                "the lines above the header, from {}, are left out; read_csv(..., skip => {}) says so",
                excerpt(text.trim_start().lines().next().unwrap_or_default()),
                line_ends(&text.as_bytes()[..top_start])
            ));
        }
        let has_header = (options.header).unwrap_or_else(|| !is_data(first, below, options));
        if !has_header && options.header.is_none() && options.names.is_empty() {
            warnings.push(
                "the first row looks like data, so the columns are column0, column1 and so on; \
                 read_csv(..., header => true) or false settles it"
                    .to_owned(),
            );
        }
        let mut names = match has_header {
            true => first.cells.clone(),
            false => vec![String::new(); first.cells.len()],
        };
        let named = match has_header {
            true => first.used(),
            false => names.len(),
        };
        // The header or the rows may end with a separator that the other lacks.
        let mut rows = below
            .iter()
            .copied()
            .filter(|row| row.filled() > 0)
            .peekable();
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
        let marks = if has_header {
            sample.marks(top)
        } else {
            Marks::default()
        };
        Ok(Self {
            dialect,
            start: offset + if has_header { first.end } else { top_start },
            names: distinct(names),
            named: named.max(options.names.len()),
            quotes_all: first.is_quoted()
                && !marks.has_null_rows
                && (first.has_needless_quotes()
                    || below.iter().any(|row| row.has_needless_quotes()))
                && below.iter().all(|row| row.is_quoted() || row.filled() == 0),
            marks,
            hash_starts_comments,
            is_unquoted: !(below.iter().chain([&first])).any(|row| row.are_quoted.contains(&true)),
            warnings,
        })
    }

    /// Whether a row that does not fit, and lies at the start of `text`, is a comment.
    pub(super) fn may_be_comment(&self, text: &[u8]) -> bool {
        self.hash_starts_comments && text.starts_with(b"#")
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
