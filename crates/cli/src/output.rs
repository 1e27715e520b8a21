//! Prints a statement's rows as they arrive.

use std::collections::HashSet;
use std::io::Write;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, StringArray,
};
use datafusion::arrow::csv;
use datafusion::arrow::datatypes::{
    DataType, Field, FieldRef, Float32Type, Float64Type, Schema, SchemaRef,
};
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::json::writer::{
    Encoder, EncoderFactory, EncoderOptions, LineDelimited, NullableEncoder, WriterBuilder,
};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::arrow::util::pretty::pretty_format_batches_with_options;
use futures::TryStreamExt;
use manylane::Execution;

use crate::arguments::Format;
use crate::failure::Failure;

/// The rows that one table aligns. A longer result goes on in another, so that memory stays bounded.
const TABLE_ROWS: usize = 10_000;

pub async fn print(
    execution: &mut Execution,
    format: Format,
    out: &mut impl Write,
) -> Result<(), Failure> {
    let Some(schema) = execution.schema().cloned() else {
        return Ok(());
    };
    let mut printer = Printer {
        format,
        schema,
        held: Vec::new(),
        started: false,
    };
    while let Some(batch) = execution.try_next().await? {
        if batch.num_rows() > 0 {
            out.write_all(&printer.batch(batch)?)?;
        }
    }
    out.write_all(&printer.finish()?)?;
    Ok(out.flush()?)
}

struct Printer {
    format: Format,
    schema: SchemaRef,
    /// The rows of a table that is not yet printed.
    held: Vec<RecordBatch>,
    started: bool,
}

impl Printer {
    fn batch(&mut self, batch: RecordBatch) -> Result<Vec<u8>, ArrowError> {
        let first = !std::mem::replace(&mut self.started, true);
        match self.format {
            Format::Table => {
                self.held.push(batch);
                let rows: usize = self.held.iter().map(RecordBatch::num_rows).sum();
                if rows < TABLE_ROWS {
                    Ok(Vec::new())
                } else {
                    self.table()
                }
            }
            Format::Csv => {
                let mut writer = csv::WriterBuilder::new()
                    .with_header(first)
                    .build(Vec::new());
                writer.write(&flatten(&batch)?)?;
                Ok(writer.into_inner())
            }
            Format::Ndjson => json_lines(&batch),
            Format::Json => {
                let (lines, mut text) = (json_lines(&batch)?, Vec::new());
                for line in lines
                    .split(|&byte| byte == b'\n')
                    .filter(|line| !line.is_empty())
                {
                    text.extend(if first && text.is_empty() {
                        b"[\n"
                    } else {
                        b",\n"
                    });
                    text.extend(line);
                }
                Ok(text)
            }
        }
    }

    fn finish(mut self) -> Result<Vec<u8>, ArrowError> {
        let no_rows = RecordBatch::new_empty(self.schema.clone());
        match (self.format, self.started) {
            (Format::Table, false) => {
                self.held.push(no_rows);
                self.table()
            }
            (Format::Table, true) if !self.held.is_empty() => self.table(),
            (Format::Csv, false) => self.batch(no_rows),
            (Format::Json, false) => Ok(b"[]\n".to_vec()),
            (Format::Json, true) => Ok(b"\n]\n".to_vec()),
            _ => Ok(Vec::new()),
        }
    }

    fn table(&mut self) -> Result<Vec<u8>, ArrowError> {
        let held = std::mem::take(&mut self.held);
        let table =
            pretty_format_batches_with_options(&held, &FormatOptions::new().with_null("NULL"))?;
        Ok(format!("{table}\n").into_bytes())
    }
}

/// `batch` with its lists and structs as text, which is all that CSV can hold.
fn flatten(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    let (mut fields, mut columns) = (Vec::new(), Vec::<ArrayRef>::new());
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let mut column = column.clone();
        if field.data_type().is_nested() {
            let formatter =
                ArrayFormatter::try_new(&column, &FormatOptions::new().with_null("NULL"))?;
            let text = |row| {
                column
                    .is_valid(row)
                    .then(|| formatter.value(row).try_to_string())
                    .transpose()
            };
            let texts = (0..column.len())
                .map(text)
                .collect::<Result<StringArray, _>>()?;
            drop(formatter);
            column = Arc::new(texts);
        }
        fields.push(Field::new(field.name(), column.data_type().clone(), true));
        columns.push(column);
    }
    RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)
}

fn json_lines(batch: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
    let builder = WriterBuilder::new()
        .with_explicit_nulls(true)
        .with_encoder_factory(Arc::new(Floats));
    let mut writer = builder.build::<_, LineDelimited>(Vec::new());
    writer.write(&with_distinct_names(batch)?)?;
    Ok(writer.into_inner())
}

/// `batch` with a second `id` renamed `id_1`. Readers of JSON keep only one value for a key.
fn with_distinct_names(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    let fields = batch.schema_ref().fields();
    let mut taken: HashSet<String> = fields.iter().map(|field| field.name().clone()).collect();
    let (mut seen, mut renamed) = (HashSet::new(), Vec::new());
    for field in fields {
        let mut name = field.name().clone();
        if !seen.insert(field.name()) {
            let mut numbered = (1..).map(|number| format!("{name}_{number}"));
            name = numbered
                .find(|name| taken.insert(name.clone()))
                .unwrap_or_default();
        }
        renamed.push(Field::clone(field).with_name(name));
    }
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(
        Arc::new(Schema::new(renamed)),
        batch.columns().to_vec(),
        &options,
    )
}

/// Writes NaN and the infinities as strings, as PostgreSQL does. Arrow would write `null`.
#[derive(Debug)]
struct Floats;

impl EncoderFactory for Floats {
    fn make_default_encoder<'a>(
        &self,
        _field: &'a FieldRef,
        array: &'a dyn Array,
        _options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        if !matches!(array.data_type(), DataType::Float32 | DataType::Float64) {
            return Ok(None);
        }
        let encoder = FloatEncoder(
            array,
            ArrayFormatter::try_new(array, &FormatOptions::new())?,
        );
        Ok(Some(NullableEncoder::new(
            Box::new(encoder),
            array.nulls().cloned(),
        )))
    }
}

struct FloatEncoder<'a>(&'a dyn Array, ArrayFormatter<'a>);

impl Encoder for FloatEncoder<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let value = match self.0.as_primitive_opt::<Float64Type>() {
            Some(doubles) => doubles.value(row),
            None => self.0.as_primitive::<Float32Type>().value(row).into(),
        };
        match value {
            f64::INFINITY => out.extend(b"\"Infinity\""),
            f64::NEG_INFINITY => out.extend(b"\"-Infinity\""),
            _ if value.is_nan() => out.extend(b"\"NaN\""),
            _ => out.extend(self.1.value(row).to_string().bytes()),
        }
    }
}
