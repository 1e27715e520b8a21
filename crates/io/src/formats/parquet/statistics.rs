//! Keeps only the statistics that are sure to be true, since they skip rows and answer `min`, `max` and `count`.

use std::cmp::Ordering;

use datafusion::arrow::datatypes::{SchemaRef, i256};
use datafusion::common::stats::Precision;
use datafusion::common::{Result, Statistics as TableStatistics};
use datafusion::datasource::physical_plan::parquet::metadata::DFParquetMetadata;
use datafusion::parquet::arrow::parquet_column;
use datafusion::parquet::basic::{ColumnOrder, ConvertedType, LogicalType, SortOrder, Type};
use datafusion::parquet::data_type::ByteArray;
use datafusion::parquet::file::metadata::{ColumnChunkMetaData, FileMetaData, ParquetMetaData};
use datafusion::parquet::file::statistics::{Statistics, ValueStatistics};
use datafusion::parquet::schema::types::ColumnDescriptor;
use manylane_common::types::is_text;

/// Whether the file's bounds of `column` follow the order of its type. `is_deprecated` is for the older pair of fields.
pub(super) fn has_known_order(about: &FileMetaData, column: usize, is_deprecated: bool) -> bool {
    let own = &about.schema_descr().columns()[column];
    let is_bytes = matches!(
        own.physical_type(),
        Type::BYTE_ARRAY | Type::FIXED_LEN_BYTE_ARRAY
    );
    // Before Arrow 4, it compared every byte of a decimal as signed (PARQUET-1655).
    let is_old_cpp = (about.created_by()).is_some_and(|by| by.starts_with("parquet-cpp version"));
    match about.column_order(column) {
        _ if own.sort_order() == SortOrder::UNDEFINED => false,
        _ if is_bytes && is_old_cpp && own.converted_type() == ConvertedType::DECIMAL => false,
        ColumnOrder::TYPE_DEFINED_ORDER(_) if !is_deprecated => true,
        // Each order of floats agrees on the numbers, and NaN is looked for.
        ColumnOrder::UNKNOWN => matches!(own.physical_type(), Type::FLOAT | Type::DOUBLE),
        // These were compared as signed, byte by byte.
        _ => {
            own.physical_type() == Type::BOOLEAN
                || own.sort_order() == SortOrder::SIGNED && !is_bytes
        }
    }
}

/// Whether two bounds, in their plain encoding, are whole values in order, and neither is NaN.
pub(super) fn are_in_order(column: &ColumnDescriptor, min: &[u8], max: &[u8]) -> bool {
    fn by<const N: usize, T: PartialOrd>(
        bounds: [&[u8]; 2],
        read: impl Fn([u8; N]) -> T,
    ) -> Option<Ordering> {
        read(bounds[0].try_into().ok()?).partial_cmp(&read(bounds[1].try_into().ok()?))
    }
    let decimal = |bytes: &[u8]| {
        let mut wide = [if *bytes.first()? < 0x80 { 0 } else { 0xff }; 32];
        wide[32_usize.checked_sub(bytes.len())?..].copy_from_slice(bytes);
        Some(i256::from_be_bytes(wide))
    };
    let (bounds, is_signed) = ([min, max], column.sort_order() == SortOrder::SIGNED);
    let is_whole = |bound: &[u8]| bound.len() == column.type_length() as usize;
    let order = match column.physical_type() {
        Type::INT32 if is_signed => by(bounds, i32::from_le_bytes),
        Type::INT32 => by(bounds, u32::from_le_bytes),
        Type::INT64 if is_signed => by(bounds, i64::from_le_bytes),
        Type::INT64 => by(bounds, u64::from_le_bytes),
        Type::FLOAT => by(bounds, f32::from_le_bytes),
        Type::DOUBLE => by(bounds, f64::from_le_bytes),
        Type::FIXED_LEN_BYTE_ARRAY if !bounds.into_iter().all(is_whole) => None,
        _ if column.logical_type_ref() == Some(&LogicalType::Float16) => {
            by(bounds, half::f16::from_le_bytes)
        }
        _ if is_signed => (decimal(min).zip(decimal(max))).map(|(min, max)| min.cmp(&max)),
        _ => Some(min.cmp(max)),
    };
    order.is_some_and(Ordering::is_le)
}

fn with_bounds<T>(old: &ValueStatistics<T>, bounds: Option<(T, T)>) -> ValueStatistics<T> {
    let (min, max) = bounds.unzip();
    ValueStatistics::new(min, max, None, old.null_count_opt(), false)
}

fn without_bounds(statistics: &Statistics) -> Statistics {
    use Statistics as S;
    match statistics {
        S::Boolean(old) => S::Boolean(with_bounds(old, None)),
        S::Int32(old) => S::Int32(with_bounds(old, None)),
        S::Int64(old) => S::Int64(with_bounds(old, None)),
        S::Int96(old) => S::Int96(with_bounds(old, None)),
        S::Float(old) => S::Float(with_bounds(old, None)),
        S::Double(old) => S::Double(with_bounds(old, None)),
        S::ByteArray(old) => S::ByteArray(with_bounds(old, None)),
        S::FixedLenByteArray(old) => S::FixedLenByteArray(with_bounds(old, None)),
    }
}

/// Bounds that hold whichever zero the writer has chosen, and if it has only cut a long greatest string.
fn widened(statistics: &Statistics, column: &ColumnDescriptor) -> Option<Statistics> {
    use Statistics as S;
    Some(match statistics {
        // The sum turns -0 into 0, and leaves all else.
        S::Float(old) => S::Float(with_bounds(
            old,
            Some((-(0.0 - old.min_opt()?), old.max_opt()? + 0.0)),
        )),
        S::Double(old) => S::Double(with_bounds(
            old,
            Some((-(0.0 - old.min_opt()?), old.max_opt()? + 0.0)),
        )),
        S::ByteArray(old) if !old.max_is_exact() && column.sort_order() == SortOrder::UNSIGNED => {
            let last: &[u8] = match column.converted_type() {
                ConvertedType::NONE | ConvertedType::BSON => &[0xff; 4],
                _ => "\u{10ffff}".as_bytes(),
            };
            let max = ByteArray::from([old.max_bytes_opt()?, last].concat());
            let wide = with_bounds(old, Some((old.min_opt()?.clone(), max)));
            S::ByteArray((wide.with_max_is_exact(false)).with_min_is_exact(old.min_is_exact()))
        }
        _ => return None,
    })
}

/// `chunk` without the statistics that may be false.
pub(super) fn mend(
    chunk: ColumnChunkMetaData,
    column: usize,
    about: &FileMetaData,
) -> Result<ColumnChunkMetaData> {
    let Some(old) = chunk.statistics() else {
        return Ok(chunk);
    };
    let own = chunk.column_descr();
    let bounds = old.min_bytes_opt().zip(old.max_bytes_opt());
    let is_count_sound = match old.null_count_opt() {
        Some(nulls) if own.max_def_level() == 0 => nulls == 0,
        Some(nulls) => nulls + u64::from(bounds.is_some()) <= chunk.num_values() as u64,
        // DataFusion takes a missing count for zero, which only parquet-rs means by it.
        None => {
            own.max_def_level() == 0
                || (about.created_by()).is_some_and(|by| by.starts_with("parquet-rs"))
        }
    };
    if !is_count_sound {
        return Ok(chunk.into_builder().clear_statistics().build()?);
    }
    let are_sound = has_known_order(about, column, old.is_min_max_deprecated())
        && bounds.is_some_and(|(min, max)| are_in_order(own, min, max));
    let mended = match are_sound {
        true => widened(old, own),
        false => Some(without_bounds(old)),
    };
    Ok(match mended {
        Some(mended) => chunk.into_builder().set_statistics(mended).build()?,
        None => chunk,
    })
}

/// Those of a whole file. DataFusion takes the bounds of the row groups that have any for the bounds of all.
pub(super) fn of_file(metadata: &ParquetMetaData, schema: &SchemaRef) -> Result<TableStatistics> {
    let mut all = DFParquetMetadata::statistics_from_parquet_metadata(metadata, schema)?;
    let about = metadata.file_metadata();
    let stored = super::types::arrow_schema(about)?;
    for (column, field) in all.column_statistics.iter_mut().zip(schema.fields()) {
        let is_text = is_text(field.data_type());
        let is_bound = |bound: Option<&[u8]>| {
            bound.is_some_and(|bound| !is_text || str::from_utf8(bound).is_ok())
        };
        let is_covered = |chunk: &ColumnChunkMetaData| {
            chunk.statistics().is_some_and(|own| {
                own.null_count_opt() == Some(chunk.num_values() as u64)
                    || is_bound(own.min_bytes_opt()) && is_bound(own.max_bytes_opt())
            })
        };
        let leaf = parquet_column(about.schema_descr(), &stored, field.name());
        let mut groups = metadata.row_groups().iter();
        if !leaf.is_some_and(|(leaf, _)| groups.all(|group| is_covered(group.column(leaf)))) {
            (column.min_value, column.max_value) = (Precision::Absent, Precision::Absent);
        }
        // Writers estimate it, or count a dictionary's unused entries.
        column.distinct_count = column.distinct_count.to_inexact();
    }
    Ok(all)
}
