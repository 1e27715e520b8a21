//! CSV as it is really saved.
//!
//! | Module | Job |
//! |---|---|
//! | `layout` | The dialect, the header, and what lies above it |
//! | `records`, `rows` | Fields, and the rows that fit the header |
//! | `inference` | A column's type and spelling |
//! | `write` | Writes what reads back the same |

pub(crate) mod inference;
mod layout;
mod records;
mod rows;
pub(crate) mod write;

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{Result, exec_err};
use futures::{StreamExt, TryStreamExt};
use manylane_common::batch::{Batches, record_batch};
use manylane_common::task::blocking;
use serde::{Deserialize, Serialize};

use super::cells::column::{CellFormat, ColumnBuilder};
use super::cells::observed::ObservedTypes;
use super::chunks::{TextChunk, TextReader};
use super::input::InputFile;
use super::options::ReadOptions;
use super::{type_mismatch, unite};
use inference::{ColumnInference, FormatHints};
use layout::CsvLayout;
use rows::{OmittedRows, RowReader};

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
}

impl ChunkInference {
    fn of(chunk: &TextChunk, layout: &CsvLayout, options: &ReadOptions) -> Result<Self> {
        let (mut rows, mut count) = (RowReader::new(chunk, layout, options)?, 0);
        let mut columns = vec![ColumnInference::default(); layout.names.len()];
        while rows.advance()? {
            for (column, &field) in columns.iter_mut().zip(&rows.fields) {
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
        })
    }

    fn merge(&mut self, later: Self) {
        self.rows += later.rows;
        (self.columns.iter_mut().zip(later.columns))
            .for_each(|(column, later)| column.merge(later));
        self.empty.add(later.empty);
        self.bad.add(later.bad);
    }
}

impl CsvSchema {
    /// Absent if the file has nothing in it.
    pub(super) async fn of(input: &InputFile) -> Result<Option<Self>> {
        let (mut text, own) = (TextReader::open(input).await?, input.clone());
        let find = move || {
            let layout = CsvLayout::find(&mut text, &own)?;
            text.skip(layout.as_ref().map_or(0, |layout| layout.start))?;
            Ok(layout.map(|layout| (text, Arc::new(layout))))
        };
        let Some((text, layout)) = blocking(find).await? else {
            return Ok(None);
        };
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
        let inferred = Self {
            hints: FormatHints::of(found.columns.iter()),
            layout,
            found,
            is_whole,
        };
        inferred.warn(input);
        Ok(Some(inferred))
    }

    pub(super) fn rows(&self) -> u64 {
        self.found.rows
    }

    fn columns(&self) -> impl Iterator<Item = (&String, &ColumnInference)> {
        self.layout.names.iter().zip(&self.found.columns)
    }

    fn warn(&self, input: &InputFile) {
        let (options, ChunkInference { empty, bad, .. }) = (&input.options, &self.found);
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
        let text_columns = self.columns().filter_map(|(name, column)| {
            let why = column.why_text(column.cell_format([self.hints; 2], options).0.mark)?;
            options.type_of(name).is_none().then_some((name, why))
        });
        for (name, why) in text_columns.take(5) {
            input.warn(format_args!(
                "column {name} is read as text, since {why}; read_csv has nullstr for words that mean \
                 NULL, and types"
            ));
        }
    }

    pub(super) fn hints(schemas: &[&Self]) -> FormatHints {
        FormatHints::of(schemas.iter().flat_map(|inferred| &inferred.found.columns))
    }

    /// The columns of all files, matched by name in any letter case.
    pub(super) fn unite(schemas: &[&Self], options: &ReadOptions) -> Result<Schema> {
        let (hints, mut places) = (Self::hints(schemas), HashMap::new());
        let mut columns: Vec<(&String, DataType)> = Vec::new();
        for inferred in schemas {
            for (name, column) in inferred.columns() {
                let ty = (column.observed)
                    .data_type(column.cell_format([inferred.hints, hints], options).0.mark);
                let place = *places.entry(name.to_lowercase()).or_insert(columns.len());
                match columns.get_mut(place) {
                    Some((_, wide)) => {
                        *wide = unite::widen(wide, &ty).unwrap_or(DataType::Utf8View)
                    }
                    None => columns.push((name, ty)),
                }
            }
        }
        options.check_types(columns.iter().map(|column| column.0))?;
        let field = |(name, ty): (&String, DataType)| {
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
                (cell_format, _) => Ok((index, cell_format)),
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

/// The text from the start of a field's value on.
#[inline(always)]
#[expect(
    clippy::ptr_arg,
    reason = "an owned value has been unescaped, so it does not lie in the text"
)]
fn rest<'a>(text: &'a str, start: u32, value: &'a Cow<'_, str>) -> &'a [u8] {
    match value {
        Cow::Borrowed(_) => &text.as_bytes()[start as usize..],
        Cow::Owned(value) => value.as_bytes(),
    }
}

struct CsvDecoder {
    layout: Arc<CsvLayout>,
    options: Arc<ReadOptions>,
    schema: SchemaRef,
    /// For each column of `schema`, its field in a row and its spelling.
    sources: Vec<(usize, CellFormat)>,
    batch_rows: usize,
}

impl CsvDecoder {
    fn decode(&self, chunk: &TextChunk) -> Result<(Vec<RecordBatch>, OmittedRows)> {
        let (layout, options) = (&*self.layout, &*self.options);
        let columns = self.schema.fields().iter().zip(&self.sources);
        let column = |(field, (index, cell_format)): (&Arc<Field>, &(usize, CellFormat))| {
            Ok((
                *index,
                ColumnBuilder::new(field.data_type(), cell_format.clone())?,
            ))
        };
        let mut columns = columns.map(column).collect::<Result<Vec<_>>>()?;
        let (mut rows, mut batches) = (RowReader::new(chunk, layout, options)?, Vec::new());
        loop {
            let mut count = 0;
            while count < self.batch_rows && rows.advance()? {
                for (index, column) in &mut columns {
                    let field = rows.fields.get(*index).copied();
                    let field = field
                        .filter(|field| !field.is_empty() || field.is_quoted && !layout.quotes_all);
                    let cell =
                        field.map(|field| (field.start, layout.dialect.value(rows.text, field)));
                    match cell {
                        Some((at, cell)) if !options.nulls.iter().any(|null| *null == cell) => {
                            if !column.push_within(&cell, rest(rows.text, at, &cell)) {
                                let line = chunk.line(at as usize);
                                return type_mismatch(
                                    line,
                                    &layout.names[*index],
                                    &cell,
                                    column.data_type(),
                                );
                            }
                        }
                        _ => column.push_null(),
                    }
                }
                count += 1;
            }
            if count == 0 {
                return Ok((batches, rows.bad));
            }
            let arrays = columns.iter_mut().map(|(_, column)| column.finish());
            batches.push(record_batch(
                &self.schema,
                arrays.collect::<Result<_>>()?,
                count,
            )?);
        }
    }
}
