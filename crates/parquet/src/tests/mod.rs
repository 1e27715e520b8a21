//! Seeded comparisons with the parquet crate, in both directions.

mod read;
mod write;

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::NullBuffer;
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use bytes::Bytes;
use manylane_kernel::suite::Rng;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};

use crate::read::FileBytes;

impl FileBytes for Bytes {
    fn append(
        &self,
        at: u64,
        len: RangeInclusive<usize>,
        bytes: &mut Vec<u8>,
    ) -> std::io::Result<()> {
        let len = if at.is_multiple_of(2) {
            len.start()
        } else {
            len.end()
        };
        bytes.extend_from_slice(&self[at as usize..][..*len]);
        Ok(())
    }
}

fn types() -> Vec<DataType> {
    use DataType as D;
    let decimals = [(9, 2), (15, 2), (18, 0), (25, 4), (38, 10)]
        .map(|(digits, scale)| D::Decimal128(digits, scale));
    let times = [
        D::Date32,
        D::Time32(TimeUnit::Millisecond),
        D::Time64(TimeUnit::Microsecond),
        D::Timestamp(TimeUnit::Nanosecond, Some("+01:00".into())),
        D::Duration(TimeUnit::Microsecond),
    ];
    let integers = [
        D::Int8,
        D::Int16,
        D::Int32,
        D::Int64,
        D::UInt8,
        D::UInt16,
        D::UInt32,
        D::UInt64,
    ];
    let strings = [
        D::Utf8View,
        D::Utf8View,
        D::Utf8View,
        D::Utf8,
        D::LargeUtf8,
        D::BinaryView,
        D::Binary,
    ];
    [
        &decimals[..],
        &times,
        &integers,
        &strings,
        &[D::Float32, D::Float64, D::Float64],
    ]
    .concat()
}

/// So many values, few of which are equal.
fn values(rng: &mut Rng, ty: &DataType, len: usize) -> ArrayRef {
    let shift = rng.pick(&[0, 0, 20, 45, 60]);
    let longest = rng.pick(&[3, 14, 40, 200]);
    let text = |rng: &mut Rng| -> String {
        let start = rng
            .pick(&[
                "",
                "",
                "http://www.",
                &"é".repeat(40),
                &"\u{10ffff}".repeat(20),
            ])
            .to_owned();
        let rest = (0..rng.below(longest))
            .map(|_| rng.pick(&['a', 'b', '\0', 'z', '\x7f', 'ß', '\u{d7fe}', '😀']));
        start.chars().chain(rest).collect()
    };
    let each = 0..len;
    match *ty {
        DataType::Float32 | DataType::Float64 => {
            let edges = [
                0.0,
                -0.0,
                f64::NAN,
                -f64::NAN,
                f64::INFINITY,
                f64::NEG_INFINITY,
            ];
            let float = |_| match rng.below(4) {
                0 => rng.pick(&edges),
                _ => (rng.bits() as i64 >> shift) as f64 / 7.0,
            };
            cast(&Float64Array::from_iter_values(each.map(float)), ty).unwrap()
        }
        DataType::Decimal128(digits, _) => {
            let value = |_| {
                (i128::from(rng.bits() as i64) * i128::from(rng.bits() >> 1 >> shift))
                    % 10_i128.pow(digits.into())
            };
            Arc::new(Decimal128Array::from_iter_values(each.map(value)).with_data_type(ty.clone()))
        }
        _ if let Some(width) = ty.primitive_width() => {
            let bytes = each.flat_map(|_| {
                (rng.bits() as i64 >> shift)
                    .to_le_bytes()
                    .into_iter()
                    .take(width)
            });
            let data = ArrayData::builder(ty.clone())
                .len(len)
                .add_buffer(bytes.collect::<Vec<_>>().into());
            make_array(data.align_buffers(true).build().unwrap())
        }
        _ if ty.is_string() => {
            cast(&StringArray::from_iter_values(each.map(|_| text(rng))), ty).unwrap()
        }
        _ => {
            let bytes = |_| Vec::from_iter(text(rng).bytes().map(|byte| !byte));
            cast(&BinaryArray::from_iter_values(each.map(bytes)), ty).unwrap()
        }
    }
}

/// Which of some entries each row has: in runs or not, and with NULLs that are rare, common, or in long stretches.
fn keys(rng: &mut Rng, entries: usize, rows: usize, is_nullable: bool) -> Int32Array {
    let (run, null_run) = (rng.pick(&[1, 1, 3, 40]), rng.pick(&[1, 1, 70, 700]));
    let null_tenths = if is_nullable {
        rng.pick(&[0, 1, 5, 9, 10])
    } else {
        0
    };
    let (mut key, mut is_valid) = (0, null_tenths == 0);
    let mut next = |_| {
        if rng.below(run) == 0 {
            key = rng.below(entries) as i32;
        }
        if rng.below(null_run) == 0 {
            is_valid = rng.below(10) >= null_tenths;
        }
        (key, is_valid)
    };
    let (keys, valid): (Vec<i32>, Vec<bool>) = (0..rows).map(&mut next).unzip();
    Int32Array::new(
        keys.into(),
        Some(NullBuffer::from(valid)).filter(|it| it.null_count() > 0),
    )
}

/// A column of `ty`, and the same as keys into entries.
fn column(rng: &mut Rng, ty: &DataType, rows: usize, is_nullable: bool) -> (ArrayRef, ArrayRef) {
    let entries = rng.pick(&[1, 2, 7, 300, rows]);
    let (values, keys) = (
        values(rng, ty, entries),
        keys(rng, entries, rows, is_nullable),
    );
    let plain = take(&values, &keys, None).unwrap();
    (plain, Arc::new(DictionaryArray::new(keys, values)))
}

fn schema(ty: &DataType, is_nullable: bool) -> Arc<Schema> {
    Arc::new(Schema::new(vec![Field::new("c", ty.clone(), is_nullable)]))
}

fn footer(file: &Bytes, index: PageIndexPolicy) -> Arc<ParquetMetaData> {
    let reader = ParquetMetaDataReader::new().with_page_index_policy(index);
    Arc::new(reader.parse_and_finish(file).unwrap())
}

/// All rows, as the parquet crate reads them.
fn by_crate(file: &Bytes) -> RecordBatch {
    let builder = ParquetRecordBatchReaderBuilder::try_new(file.clone()).unwrap();
    let schema = builder.schema().clone();
    let batches: Vec<_> = builder.build().unwrap().map(Result::unwrap).collect();
    arrow::compute::concat_batches(&schema, &batches).unwrap()
}
