//! Turns a chunk's rows into batches.

use std::borrow::Cow;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Field, SchemaRef};
use datafusion::common::Result;
use manylane_common::batch::record_batch;

use super::layout::CsvLayout;
use super::rows::{OmittedRows, RowReader};
use crate::formats::cells::column::{CellFormat, ColumnBuilder};
use crate::formats::chunks::TextChunk;
use crate::formats::options::ReadOptions;
use crate::formats::type_mismatch;

/// The text from the start of a field's value on.
#[inline(always)]
#[expect(
    clippy::ptr_arg,
    reason = "an owned value has been unescaped, so it does not lie in the text"
)]
pub(super) fn rest<'a>(text: &'a str, start: u32, value: &'a Cow<'_, str>) -> &'a [u8] {
    match value {
        Cow::Borrowed(_) => &text.as_bytes()[start as usize..],
        Cow::Owned(value) => value.as_bytes(),
    }
}

pub(super) struct CsvDecoder {
    pub layout: Arc<CsvLayout>,
    pub options: Arc<ReadOptions>,
    pub schema: SchemaRef,
    /// For each column of `schema`, its field in a row and its spelling.
    pub sources: Vec<(usize, CellFormat)>,
    pub batch_rows: usize,
}

impl CsvDecoder {
    pub(super) fn decode(&self, chunk: &TextChunk) -> Result<(Vec<RecordBatch>, OmittedRows)> {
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
