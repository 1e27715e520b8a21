//! Writes JSON Lines.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Float32Type, Float64Type, Schema};
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::json::writer::{
    Encoder, EncoderFactory, EncoderOptions, LineDelimited, NullableEncoder, WriterBuilder,
};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};

/// An object on a line for each row of `batch`, as `COPY` and `--format ndjson` write them.
pub fn json_lines(batch: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
    let builder = WriterBuilder::new()
        .with_explicit_nulls(true)
        .with_encoder_factory(Arc::new(FloatEncoders));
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
struct FloatEncoders;

impl EncoderFactory for FloatEncoders {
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
