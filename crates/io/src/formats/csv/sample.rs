//! A CSV file's first rows, in the dialect that suits them best, and the row that its table starts with.
//!
//! `csv-nose` proposes the separator, the quote and the lines above the table. It would also split one column at spaces or
//! slashes, and it finds no header above text, so what it says is weighed against the alternatives here.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use csv_nose::Sniffer;
use csv_nose::metadata::Quote;

use super::marks::{Marks, may_need_quotes};
use super::records::{Comments, CsvDialect, MalformedField, RecordSplitter};
use crate::formats::MAX_COLUMNS;
use crate::formats::cells::observed::ObservedTypes;
use crate::formats::options::ReadOptions;

const DELIMITERS: [u8; 4] = *b",;\t|";

/// The layout is taken from so many rows.
pub(super) const SAMPLE_ROWS: usize = 200;

/// The most of them that the library is shown, since it tries every dialect on all.
const SNIFFED_BYTES: usize = 1 << 13;

pub(super) struct SampleRow {
    pub cells: Vec<String>,
    pub are_quoted: Vec<bool>,
    /// The cells with any spaces that they have within quotes.
    untrimmed: Vec<String>,
    /// Whether it ends as the lines of `COPY` do.
    ends_plainly: bool,
    /// Whether it starts with `#`, outside quotes.
    pub has_hash: bool,
    /// Whether a space follows each separator, as in a sentence.
    pub is_spaced: bool,
    pub end: usize,
}

impl SampleRow {
    pub(super) fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    /// Its fields up to the last that has a value.
    pub(super) fn used(&self) -> usize {
        (self.cells.iter().rposition(|cell| !cell.is_empty())).map_or(0, |last| last + 1)
    }

    pub(super) fn is_quoted(&self) -> bool {
        !self.are_quoted.contains(&false)
    }

    pub(super) fn has_needless_quotes(&self) -> bool {
        (self.fields()).any(|(cell, is_quoted)| is_quoted && !may_need_quotes(cell))
    }

    fn fields(&self) -> impl Iterator<Item = (&str, bool)> {
        (self.untrimmed.iter().map(String::as_str)).zip(self.are_quoted.iter().copied())
    }
}

/// The first rows in some dialect.
pub(super) struct DialectSample {
    pub dialect: CsvDialect,
    pub rows: Vec<SampleRow>,
    pub malformed: Option<MalformedField>,
    /// The rows above the table, in the library's view.
    preamble: usize,
}

impl DialectSample {
    fn new(text: &str, is_all: bool, dialect: CsvDialect) -> Self {
        let (mut records, mut fields) = (RecordSplitter::new(text, dialect), Vec::new());
        let (mut rows, mut malformed) = (Vec::new(), None);
        while rows.len() < SAMPLE_ROWS {
            if records.skip_comment() {
                continue;
            }
            let start = records.at.min(text.len());
            let has_hash = text[start..].starts_with('#');
            match records.next(&mut fields) {
                Ok(true) => rows.push(SampleRow {
                    cells: (fields.iter().take(MAX_COLUMNS + 1))
                        .map(|&field| dialect.value(text, field).trim().to_owned())
                        .collect(),
                    are_quoted: fields.iter().map(|field| field.is_quoted).collect(),
                    untrimmed: (fields.iter().take(MAX_COLUMNS + 1))
                        .map(|field| field.raw(text).to_owned())
                        .collect(),
                    ends_plainly: !text[..records.at.min(text.len())]
                        .trim_end_matches('\n')
                        .ends_with('\r'),
                    has_hash,
                    is_spaced: fields.len() > 1
                        && fields[1..].iter().all(|field| {
                            let around = text.as_bytes()[field.start as usize - 1..].iter().take(2);
                            around.into_iter().any(|&byte| byte == b' ')
                        }),
                    end: records.at.min(text.len()),
                }),
                Ok(false) => break,
                Err(_) if has_hash => {
                    records.skip_line();
                    rows.push(SampleRow {
                        cells: vec![text[start..records.at].trim().to_owned()],
                        are_quoted: vec![false],
                        untrimmed: Vec::new(),
                        ends_plainly: false,
                        has_hash,
                        is_spaced: false,
                        end: records.at,
                    });
                }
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
            preamble: 0,
        }
    }

    /// The commonest number of fields, and the rows that have it. An earlier one wins a tie.
    pub(super) fn width(&self) -> (usize, usize) {
        let mut counts = BTreeMap::new();
        let rows = (self.rows.iter().enumerate()).filter(|(_, row)| row.filled() > 0);
        let has_others = rows.clone().any(|(_, row)| !row.has_hash);
        for (index, row) in rows.filter(|(_, row)| !(row.has_hash && has_others)) {
            counts
                .entry(row.cells.len())
                .or_insert((0, Reverse(index)))
                .0 += 1;
        }
        let most = counts.into_iter().max_by_key(|&(_, count)| count);
        most.map_or((0, 0), |(width, (count, _))| (width, count))
    }

    /// Whether all rows are among the `alike`, and one has a line end in quotes. Another separator may find more rows in that.
    fn is_proved_by_quotes(&self, alike: usize) -> bool {
        let mut cells = self.rows.iter().flat_map(|row| &row.cells);
        alike == self.rows.len() && cells.any(|cell| cell.contains('\n'))
    }

    /// How much of the first rows is numbers, dates and the like. A wrong separator makes text of them.
    fn typed_bytes(&self, options: &ReadOptions) -> usize {
        let cells = self.rows.iter().take(8).flat_map(|row| &row.cells);
        let typed = cells.filter(|cell| observe(cell, options).is_typed());
        typed.map(String::len).sum()
    }

    /// The sample in the dialect that makes most rows alike.
    pub(super) fn best(text: &str, is_all: bool, options: &ReadOptions) -> Self {
        let sniffed = &text[..text.floor_char_boundary(SNIFFED_BYTES)];
        let proposed = Sniffer::new()
            .sniff_bytes(sniffed.as_bytes())
            .ok()
            .map(|found| found.dialect);
        let preamble = proposed
            .as_ref()
            .map_or(0, |it| it.header.num_preamble_rows);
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
                        comments: (options.comment.flatten())
                            .map_or(Comments::None, Comments::Starting),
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
            (0 | 1, _) => (false, 0, 0, sample.dialect.delimiter == b','),
            // A comma that is not the separator is far commoner than any other that is not.
            (_, rows) => (
                sample.is_proved_by_quotes(rows),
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
        Self {
            preamble,
            ..best.expect("there is a delimiter")
        }
    }

    /// What the row `header` says, if it is one.
    pub(super) fn marks(&self, header: usize) -> Marks {
        let cells = self.rows[header + 1..].iter().flat_map(SampleRow::fields);
        let own = &self.rows[header];
        match own.ends_plainly && own.cells.len() == self.width().0 {
            true => Marks::read(&Vec::from_iter(own.fields()), cells),
            false => Marks::default(),
        }
    }

    /// The row that the table starts with. Those above it are a title, comments or notes.
    pub(super) fn top(&self, options: &ReadOptions) -> usize {
        let (rows, width) = (&self.rows, self.width().0);
        let first = rows.iter().position(|row| row.filled() > 0).unwrap_or(0);
        let is_marked = || self.marks(first).has_null_rows && width > 1;
        if options.skip.is_some() || options.header == Some(false) || is_marked() {
            return first;
        }
        let has_types = |row: &SampleRow| {
            row.cells
                .iter()
                .any(|cell| observe(cell, options).is_typed())
        };
        let is_header = |&top: &usize| {
            let filled = rows[top].filled();
            let next = rows[top + 1..]
                .iter()
                .find(|row| !row.has_hash || row.cells.len() == width);
            let is_telling = || next.is_some_and(has_types);
            let names_types = || {
                let below = next.into_iter().flat_map(|row| &row.cells);
                let mut typed = (rows[top].cells.iter().zip(below))
                    .filter(|(_, cell)| observe(cell, options).is_typed());
                is_telling()
                    && typed.all(|(name, _)| observe(name, options).has(ObservedTypes::TEXT))
            };
            // Rows that are alike, and end before the first typed column, may be the table before it grew wider.
            let could_be_table = |row: &SampleRow| {
                let mut shared = next
                    .into_iter()
                    .flat_map(|next| &next.cells)
                    .take(row.used());
                row.used() > 1
                    && rows[..top]
                        .iter()
                        .filter(|other| other.used() == row.used())
                        .count()
                        > 1
                    && !shared.any(|cell| observe(cell, options).is_typed())
            };
            let is_note = |(index, row): (usize, &SampleRow)| match row.cells.len() == width {
                _ if row.filled() == 0 => true,
                false if row.has_hash => true,
                // A header may lack the name of a first column of labels, as R's does.
                false
                    if row.used() != rows[top].used()
                        && !could_be_table(row)
                        && (names_types()
                            || top == self.preamble
                                && row.used() + 1 != width
                                && rows.len() > top + 1) =>
                {
                    true
                }
                false if row.filled() >= filled => is_set_apart(&rows[index..top]),
                true if row.filled() >= filled => {
                    let is_comment = row.has_hash && row.cells[0].starts_with("# ");
                    let is_prose = row.is_spaced
                        && !rows[top].is_spaced
                        && row.cells.iter().flat_map(|it| it.split(' ')).count() > width + 1;
                    let is_label =
                        row.cells[0].ends_with(':') && !row.cells[width - 1].ends_with(':');
                    let is_aside = is_comment || is_set_apart(&rows[index..top]);
                    is_comment && row.is_spaced && !rows[top].is_spaced
                        || (is_prose || is_label || is_aside && !has_types(row)) && names_types()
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
    rows.iter()
        .any(|row| row.filled() == 0 && (row.is_quoted() || !row.are_quoted.contains(&true)))
}

pub(super) fn observe(cell: &str, options: &ReadOptions) -> ObservedTypes {
    if cell.is_empty() {
        ObservedTypes::NONE
    } else {
        ObservedTypes::of(cell, cell.as_bytes(), options)
    }
}
