//! CSV as it is really saved.
//!
//! | Module | Job |
//! |---|---|
//! | `layout` | The dialect, the header, and what lies above it |
//! | `records`, `rows` | Fields, and the rows that fit the header |
//! | `tally` | A column's type and spelling |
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
use super::chunks::{Text, TextChunk};
use super::input::InputFile;
use super::options::ReadOptions;
use super::{misfit, unite};
use inference::{ColumnInference, FormatHints};
use layout::CsvLayout;
use rows::{Omitted, RowReader};

/// What a pass over a file has found.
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
    tallies: Vec<ColumnInference>,
    empty: Omitted,
    bad: Omitted,
}

impl ChunkInference {
    fn of(chunk: &TextChunk, layout: &CsvLayout, options: &ReadOptions) -> Result<Self> {
        let (mut rows, mut count) = (RowReader::new(chunk, layout, options)?, 0);
        let mut tallies = vec![ColumnInference::default(); layout.names.len()];
        while rows.advance()? {
            for (tally, &field) in tallies.iter_mut().zip(&rows.fields) {
                if field.is_empty() || tally.is_settled() {
                    continue;
                }
                let cell = layout.dialect.value(rows.text, field);
                if !options.nulls.iter().any(|null| *null == cell) {
                    tally.add(&cell, rest(rows.text, field.start, &cell), options, || {
                        chunk.line(field.start as usize)
                    });
                }
            }
            count += 1;
        }
        Ok(Self {
            rows: count,
            tallies,
            empty: rows.empty,
            bad: rows.bad,
        })
    }

    fn merge(&mut self, later: Self) {
        self.rows += later.rows;
        (self.tallies.iter_mut().zip(later.tallies)).for_each(|(tally, later)| tally.merge(later));
        self.empty.add(later.empty);
        self.bad.add(later.bad);
    }
}

impl CsvSchema {
    /// Absent if the file has nothing in it.
    pub(super) async fn of(input: &InputFile) -> Result<Option<Self>> {
        let (mut text, own) = (Text::open(input).await?, input.clone());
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
            .tallies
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
            .tallies
            .iter()
            .rposition(|tally| tally.facts != ObservedTypes::NONE);
        found
            .tallies
            .truncate(layout.named.max(last_used.map_or(1, |last| last + 1)));
        let inferred = Self {
            hints: FormatHints::of(found.tallies.iter()),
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
        self.layout.names.iter().zip(&self.found.tallies)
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
        let surprises = self.columns().filter_map(|(name, tally)| {
            let why = tally.surprise(tally.style([self.hints; 2], options).0.mark)?;
            options.type_of(name).is_none().then_some((name, why))
        });
        for (name, why) in surprises.take(5) {
            input.warn(format_args!(
                "column {name} is read as text, since {why}; read_csv has nullstr for words that mean \
                 NULL, and types"
            ));
        }
    }

    pub(super) fn hints(schemas: &[&Self]) -> FormatHints {
        FormatHints::of(schemas.iter().flat_map(|inferred| &inferred.found.tallies))
    }

    /// The columns of all files, matched by name in any letter case.
    pub(super) fn unite(schemas: &[&Self], options: &ReadOptions) -> Result<Schema> {
        let (hints, mut places) = (Self::hints(schemas), HashMap::new());
        let mut columns: Vec<(&String, DataType)> = Vec::new();
        for inferred in schemas {
            for (name, tally) in inferred.columns() {
                let ty =
                    (tally.facts).data_type(tally.style([inferred.hints, hints], options).0.mark);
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
            .map(|(index, (name, tally))| (name.to_lowercase(), (index, tally)))
            .collect();
        let source = |field: &Arc<Field>| {
            let Some(&(index, tally)) = own.get(&field.name().to_lowercase()) else {
                return Ok((usize::MAX, CellFormat::default()));
            };
            match tally.style([self.hints, hints], &input.options) {
                (_, Some(doubt)) if !field.data_type().is_string() => {
                    exec_err!("in column {}, {doubt}", field.name())
                }
                (style, _) => Ok((index, style)),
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
            Text::open(input).await?,
            self.layout.start,
            self.layout.dialect,
        );
        let text = blocking(move || Ok(text.skip(start).map(|()| text)?)).await?;
        let (cut, is_inferred, input) = (
            move |bytes: &[u8]| dialect.cut(bytes),
            self.is_whole,
            input.clone(),
        );
        let parts = text.map(Box::new(cut), input.threads, move |chunk| {
            let (batches, bad) = decoder.decode(chunk)?;
            if bad.0 > 0 && !is_inferred {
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
    fn decode(&self, chunk: &TextChunk) -> Result<(Vec<RecordBatch>, Omitted)> {
        let (layout, options) = (&*self.layout, &*self.options);
        let columns = self.schema.fields().iter().zip(&self.sources);
        let column = |(field, (index, style)): (&Arc<Field>, &(usize, CellFormat))| {
            Ok((
                *index,
                ColumnBuilder::new(field.data_type(), style.clone())?,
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
                                return misfit(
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
