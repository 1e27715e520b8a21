//! CSV as it is really saved.
//!
//! | Module | Job |
//! |---|---|
//! | `sample`, `layout` | The dialect, the header, and what lies above it |
//! | `records`, `rows` | Fields, and the rows that fit the header |
//! | `inference` | A column's type and spelling |
//! | `decode` | Rows as batches |
//! | `write`, `marks` | Writes what reads back the same |

mod decode;
pub(crate) mod inference;
mod layout;
pub(crate) mod marks;
mod records;
mod rows;
mod sample;
pub(crate) mod write;

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{DataFusionError, Result, exec_err};
use futures::{StreamExt, TryStreamExt};
use manylane_common::batch::Batches;
use manylane_common::join;
use manylane_common::task::blocking;
use serde::{Deserialize, Serialize};

use super::cells::column::CellFormat;
use super::cells::number::DecimalMark;
use super::cells::observed::ObservedTypes;
use super::chunks::{TextChunk, TextReader};
use super::input::InputFile;
use super::options::ReadOptions;
use decode::{CsvDecoder, rest};
use inference::{ColumnInference, FormatHints};
use layout::CsvLayout;
use rows::{OmittedRows, RowReader};
use write::spans_rows;

/// Any more are only named.
const MAX_WARNED_COLUMNS: usize = 5;

/// What schema inference has found in a CSV file.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct CsvSchema {
    #[serde(with = "super::portable::shared")]
    layout: Arc<CsvLayout>,
    found: ChunkInference,
    hints: FormatHints,
    pub is_whole: bool,
}

#[derive(Debug, Default, Deserialize, Serialize)]
struct ChunkInference {
    rows: u64,
    /// For each column. Those after the last that has a name or a value are dropped in the end.
    columns: Vec<ColumnInference>,
    empty: OmittedRows,
    bad: OmittedRows,
    comments: OmittedRows,
    /// Where a quoted field first has both tabs and line ends, as it would if its quotes were text in different rows.
    swallowing_line: Option<u64>,
}

impl ChunkInference {
    fn of(chunk: &TextChunk, layout: &CsvLayout, options: &ReadOptions) -> Result<Self> {
        let (mut rows, mut count) = (RowReader::new(chunk, layout, options)?, 0);
        let column = |name: &String| ColumnInference::new(options.type_of(name));
        let (mut columns, mut swallowing_line) =
            (Vec::from_iter(layout.names.iter().map(column)), None);
        let may_swallow =
            layout.dialect.delimiter == b'\t' && !layout.marks.has_null_rows && !layout.quotes_all;

        while rows.advance()? {
            for (index, (column, &field)) in columns.iter_mut().zip(&rows.fields).enumerate() {
                if field.is_quoted && !field.is_empty() {
                    if may_swallow && swallowing_line.is_none() && spans_rows(field.raw(rows.text))
                    {
                        swallowing_line = Some(chunk.line(field.start as usize));
                    }
                    let cell = field.raw(rows.text);
                    if layout.marks.is_text(index, cell) && !column.takes_amounts {
                        column.add_marked(cell);
                        continue;
                    }
                }
                if field.is_empty() || column.is_settled() {
                    continue;
                }
                let cell = layout.dialect.value(rows.text, field);
                if !options.nulls.iter().any(|null| *null == cell) {
                    column.add(&cell, rest(rows.text, field.start, &cell), options, || {
                        chunk.line(field.start as usize)
                    });
                }
            }
            count += 1;
        }
        Ok(Self {
            rows: count,
            columns,
            empty: rows.empty,
            bad: rows.bad,
            comments: rows.comments,
            swallowing_line,
        })
    }

    fn merge(&mut self, later: Self) {
        self.rows += later.rows;
        (self.columns.iter_mut().zip(later.columns))
            .for_each(|(column, later)| column.merge(later));
        self.empty.add(later.empty);
        self.bad.add(later.bad);
        self.comments.add(later.comments);
        self.swallowing_line = self.swallowing_line.or(later.swallowing_line);
    }
}

impl CsvSchema {
    /// Absent if the file has nothing in it.
    pub(super) async fn of(input: &InputFile) -> Result<Option<Self>> {
        let given = &*input.options;
        let Some((text, layout)) = Self::open(input, given.clone()).await? else {
            return Ok(None);
        };
        let first = Self::infer(text, layout.clone(), input).await;
        // Quotes may come only after the rows that the dialect is from.
        let may_unquote = layout.dialect.delimiter == b'\t' && given.quote.is_none();
        let swallowing_line = (first.as_ref().ok()).and_then(|it| it.found.swallowing_line);
        let (tries_escape, tries_unquoted) = match &first {
            Ok(_) => (
                false,
                may_unquote
                    && swallowing_line.is_some()
                    && !given.pads_rows
                    && !given.skips_bad_rows,
            ),
            Err(DataFusionError::Execution(message)) => (
                message.contains(" quote") && layout.dialect.escape.is_none(),
                may_unquote && layout.is_unquoted,
            ),
            Err(_) => (false, false),
        };
        let others = [
            tries_escape.then(|| ReadOptions {
                escape: Some(b'\\'),
                ..given.clone()
            }),
            tries_unquoted.then(|| ReadOptions {
                quote: Some(None),
                ..given.clone()
            }),
        ];
        let mut inferred = first;
        for mut options in others.into_iter().flatten() {
            options.delimiter = Some(layout.dialect.delimiter);
            if let Ok(Some((text, layout))) = Self::open(input, options).await
                && let Ok(other) = Self::infer(text, layout, input).await
            {
                inferred = Ok(other);
                break;
            }
        }
        let inferred = inferred?;
        match (swallowing_line.filter(|_| may_unquote), inferred.layout.dialect.quote) {
            (Some(line), None) => input.warn(format_args!(
                "quotes are read as plain text, since the one on line {line} would make one field of whole \
                 rows; read_csv(..., quote => '') or '\"' settles it"
            )),
            (Some(line), Some(_)) if !tries_unquoted => input.warn(format_args!(
                "the quote on line {line} makes one field of what may be rows; read_csv(..., quote => '') \
                 or '\"' settles it"
            )),
            _ => {}
        }
        inferred.warn(input);
        Ok(Some(inferred))
    }

    /// The text from its first row on.
    async fn open(
        input: &InputFile,
        options: ReadOptions,
    ) -> Result<Option<(TextReader, Arc<CsvLayout>)>> {
        let mut text = TextReader::open(input).await?;
        blocking(move || {
            let layout = CsvLayout::find(&mut text, options)?;
            text.skip(layout.as_ref().map_or(0, |layout| layout.start))?;
            Ok(layout.map(|layout| (text, Arc::new(layout))))
        })
        .await
    }

    async fn infer(text: TextReader, layout: Arc<CsvLayout>, input: &InputFile) -> Result<Self> {
        let (shared, options, dialect) = (layout.clone(), input.options.clone(), layout.dialect);
        let look = move |chunk: &TextChunk| ChunkInference::of(chunk, &shared, &options);
        let mut parts = text.map(
            Box::new(move |bytes| dialect.cut(bytes)),
            input.threads,
            look,
        );
        let (mut found, mut is_whole) = (ChunkInference::default(), true);
        found
            .columns
            .resize(layout.names.len(), ColumnInference::default());
        while is_whole && let Some(part) = parts.try_next().await? {
            input.progress.add_rows(part.rows);
            found.merge(part);
            is_whole = input
                .options
                .sample_rows
                .is_none_or(|most| found.rows < most);
        }
        let last_used = found
            .columns
            .iter()
            .rposition(|column| column.observed != ObservedTypes::NONE);
        found
            .columns
            .truncate(layout.named.max(last_used.map_or(1, |last| last + 1)));
        Ok(Self {
            hints: FormatHints::of(found.columns.iter()),
            layout,
            found,
            is_whole,
        })
    }

    pub(super) fn rows(&self) -> u64 {
        self.found.rows
    }

    fn columns(&self) -> impl Iterator<Item = (&String, &ColumnInference)> {
        self.layout.names.iter().zip(&self.found.columns)
    }

    fn warn(&self, input: &InputFile) {
        let (
            options,
            ChunkInference {
                empty,
                bad,
                comments,
                ..
            },
        ) = (&input.options, &self.found);
        (self.layout.warnings.iter()).for_each(|warning| input.warn(format_args!("{warning}")));
        if empty.0 > 0 && options.keeps_empty_rows.is_none() {
            input.warn(format_args!(
                "rows without values are left out, {} from line {} on; read_csv(..., keep_empty_rows => \
                 true) or false settles it",
                empty.0, empty.1
            ));
        }
        if bad.0 > 0 {
            input.warn(format_args!(
                "bad rows are left out, {} from line {} on",
                bad.0, bad.1
            ));
        }
        if comments.0 > 0 && options.comment.is_none() {
            input.warn(format_args!(
                "lines that start with # are left out, {} from line {} on; read_csv(..., comment => '#') \
                 or '' settles it",
                comments.0, comments.1
            ));
        }
        let inferred = self
            .columns()
            .filter(|(name, _)| options.type_of(name).is_none());
        let mut surprises = inferred.filter_map(|(name, column)| {
            let mark = column.cell_format([self.hints; 2], options).0.mark;
            Some((
                name,
                column.surprise(mark, name, self.found.columns.len() == 1)?,
            ))
        });
        for (name, surprise) in surprises.by_ref().take(MAX_WARNED_COLUMNS) {
            input.warn(format_args!("column {name} {surprise}"));
        }
        let others = join(surprises.map(|(name, _)| name), ", ");
        if !others.is_empty() {
            input.warn(format_args!(
                "more columns have another type than they seem to, which types can give: {others}"
            ));
        }
    }

    pub(super) fn hints(schemas: &[&Self]) -> FormatHints {
        FormatHints::of(schemas.iter().flat_map(|inferred| &inferred.found.columns))
    }

    /// The columns of all files, matched by name in any letter case.
    pub(super) fn unite(schemas: &[&Self], options: &ReadOptions) -> Result<Schema> {
        let (hints, mut places) = (Self::hints(schemas), HashMap::new());
        let mut columns: Vec<(&String, ObservedTypes)> = Vec::new();
        for inferred in schemas {
            for (name, column) in inferred.columns() {
                let mark = column.cell_format([inferred.hints, hints], options).0.mark;
                let own = column.settled().respelled(mark);
                let place = *places.entry(name.to_lowercase()).or_insert(columns.len());
                match columns.get_mut(place) {
                    Some((_, all)) => *all |= own,
                    None => columns.push((name, own)),
                }
            }
        }
        options.check_types(columns.iter().map(|column| column.0))?;
        let field = |(name, observed): (&String, ObservedTypes)| {
            let ty = observed.data_type(DecimalMark::Point);
            let found = if ty.is_null() { DataType::Utf8View } else { ty };
            Field::new(name, options.type_of(name).unwrap_or(found), true)
        };
        Ok(Schema::new(
            columns.into_iter().map(field).collect::<Vec<_>>(),
        ))
    }

    /// The rows of `input`, with the columns of `schema`. `hints` are those of the whole table.
    pub(super) async fn read(
        &self,
        input: &InputFile,
        schema: SchemaRef,
        hints: FormatHints,
        batch_rows: usize,
    ) -> Result<Batches> {
        let own = self.columns().enumerate();
        let own: HashMap<_, _> = own
            .map(|(index, (name, column))| (name.to_lowercase(), (index, column)))
            .collect();
        let source = |field: &Arc<Field>| {
            let Some(&(index, column)) = own.get(&field.name().to_lowercase()) else {
                return Ok((usize::MAX, CellFormat::default()));
            };
            match column.cell_format([self.hints, hints], &input.options) {
                (_, Some(ambiguity)) if !field.data_type().is_string() => {
                    exec_err!("in column {}, {ambiguity}", field.name())
                }
                (mut cell_format, _) => {
                    cell_format.is_given = input.options.type_of(field.name()).is_some();
                    cell_format.checks_doubles = !cell_format.is_given
                        && (!self.is_whole || column.settled().has(ObservedTypes::NOT_DOUBLE));
                    Ok((index, cell_format))
                }
            }
        };
        let decoder = CsvDecoder {
            sources: schema.fields().iter().map(source).collect::<Result<_>>()?,
            layout: self.layout.clone(),
            options: input.options.clone(),
            schema,
            batch_rows,
        };
        let (mut text, start, dialect) = (
            TextReader::open(input).await?,
            self.layout.start,
            self.layout.dialect,
        );
        let text = blocking(move || Ok(text.skip(start).map(|()| text)?)).await?;
        let (cut, has_warned, input) = (
            move |bytes: &[u8]| dialect.cut(bytes),
            self.is_whole,
            input.clone(),
        );
        let parts = text.map(Box::new(cut), input.threads, move |chunk| {
            let (batches, bad) = decoder.decode(chunk)?;
            // Inference has already warned of them, if it saw the whole file.
            if bad.0 > 0 && !has_warned {
                input.warn(format_args!(
                    "bad rows are left out, {} from line {} on",
                    bad.0, bad.1
                ));
            }
            Ok(futures::stream::iter(batches).map(Ok))
        });
        Ok(parts.try_flatten().boxed())
    }
}
