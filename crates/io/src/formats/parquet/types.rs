//! Settles the types that a footer leaves open, and writes them into it, so that every reader of the footer agrees.
//!
//! An INT96 has a day and its nanoseconds, and no 64-bit timestamp holds all of them: nanoseconds reach only from 1677 to
//! 2262. So the unit comes from the writer, or else from the first pages, and then each page is checked as it is read.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::datatypes::{DataType, FieldRef, Fields, Schema, TimeUnit};
use datafusion::common::{Result, config_err, exec_err};
use datafusion::config::ParquetOptions;
use datafusion::parquet::arrow::{
    ARROW_SCHEMA_META_KEY, encode_arrow_schema, parquet_to_arrow_schema,
};
use datafusion::parquet::basic::{ConvertedType, Encoding, LogicalType, Type as Physical};
use datafusion::parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, KeyValue, RowGroupMetaData,
};
use datafusion::parquet::schema::types::{SchemaDescPtr, SchemaDescriptor, Type, TypePtr};
use manylane_common::types::is_text;

use super::footer::Tail;
use super::pages;

/// So much of an INT96 column decides its unit. It holds a dictionary and a page of the usual sizes.
const SAMPLE_BYTES: u64 = 4 << 20;

/// Spark has only microseconds.
const SPARK_KEY: &str = "org.apache.spark.sql.parquet.row.metadata";

const JULIAN_DAY_OF_1970: i128 = 2_440_588;
const NANOS_PER_DAY: i128 = 86_400_000_000_000;

/// What the user says of types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TypeOptions {
    binary_as_string: bool,
    int96_unit: Option<TimeUnit>,
}

impl TypeOptions {
    pub(super) fn of(options: &ParquetOptions) -> Result<Self> {
        let unit = options.coerce_int96.as_deref().map(str::to_lowercase);
        Ok(Self {
            binary_as_string: options.binary_as_string,
            int96_unit: match unit.as_deref() {
                None => None,
                Some("s") => Some(TimeUnit::Second),
                Some("ms") => Some(TimeUnit::Millisecond),
                Some("us") => Some(TimeUnit::Microsecond),
                Some("ns") => Some(TimeUnit::Nanosecond),
                Some(_) => return config_err!("int96_unit must be 'ns', 'us', 'ms' or 's'"),
            },
        })
    }
}

/// What each value of an INT96 column must be, for its unit to hold it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Int96Check {
    WholeMicros,
    NearDates,
}

impl Int96Check {
    /// Whether all values in these pages of `chunk` pass.
    fn holds(self, bytes: &Bytes, chunk: &ColumnChunkMetaData) -> Result<bool> {
        let passes = |value: &[u8; 12]| {
            let [nanos @ .., a, b, c, d] = *value;
            let day = i128::from(i32::from_le_bytes([a, b, c, d])) - JULIAN_DAY_OF_1970;
            let nanos = i64::from_le_bytes(nanos);
            match self {
                Self::WholeMicros => nanos % 1000 == 0,
                Self::NearDates => i64::try_from(day * NANOS_PER_DAY + i128::from(nanos)).is_ok(),
            }
        };
        let mut all_pass = true;
        pages::each_page(bytes, chunk, |page, values| {
            if page.is_dictionary_page() || page.encoding() == Encoding::PLAIN {
                all_pass &= values.as_chunks().0.iter().all(passes);
            }
            Ok(())
        })?;
        Ok(all_pass)
    }

    pub(super) fn check(self, bytes: &Bytes, chunk: &ColumnChunkMetaData) -> Result<()> {
        let name = chunk.column_path();
        match self {
            _ if self.holds(bytes, chunk)? => Ok(()),
            Self::WholeMicros => exec_err!(
                "the INT96 column {name} has digits below a microsecond; read_parquet(..., int96_unit => 'ns') \
                 keeps them for the years 1678 to 2261, and 'us' cuts them for any year"
            ),
            Self::NearDates => exec_err!(
                "the INT96 column {name} has a date outside the years 1678 to 2261, which nanoseconds cannot \
                 hold; read_parquet(..., int96_unit => 'us') reads it, and cuts the digits below a microsecond"
            ),
        }
    }
}

pub(super) struct SettledTypes {
    pub schema: SchemaDescPtr,
    pub key_values: Option<Vec<KeyValue>>,
    /// For each column.
    pub int96_checks: Vec<Option<Int96Check>>,
}

pub(super) fn arrow_schema(about: &FileMetaData) -> Result<Schema> {
    let key_values = about.key_value_metadata();
    Ok(parquet_to_arrow_schema(about.schema_descr(), key_values)?)
}

pub(super) async fn settle(
    about: &FileMetaData,
    groups: &[RowGroupMetaData],
    tail: &Tail<'_>,
    options: TypeOptions,
) -> Result<SettledTypes> {
    let (stored, columns) = (arrow_schema(about)?, about.schema_descr().columns());
    crate::formats::stated_types::check(&stored)?;
    let mut key_values = about.key_value_metadata().cloned();
    let has_key = |key: &str| key_values.iter().flatten().any(|pair| pair.key == key);
    let (is_from_arrow, is_from_spark) = (has_key(ARROW_SCHEMA_META_KEY), has_key(SPARK_KEY));
    let (mut units, mut int96_checks) = (Vec::new(), Vec::new());
    for (place, column) in columns.iter().enumerate() {
        let (unit, check) = match options.int96_unit {
            _ if column.physical_type() != Physical::INT96 => (None, None),
            Some(TimeUnit::Nanosecond) => (options.int96_unit, Some(Int96Check::NearDates)),
            Some(unit) => (Some(unit), None),
            None if is_from_arrow => (None, None),
            None if is_from_spark => (Some(TimeUnit::Microsecond), None),
            None if starts_with_whole_micros(groups, place, tail).await? => {
                (Some(TimeUnit::Microsecond), Some(Int96Check::WholeMicros))
            }
            None => (Some(TimeUnit::Nanosecond), Some(Int96Check::NearDates)),
        };
        units.push(unit);
        int96_checks.push(check);
    }
    let (mut leaves, mut unchecked_text) = (columns.iter().zip(units), Vec::new());
    let mut settle_leaf = |ty: &DataType| {
        let Some((column, unit)) = leaves.next() else {
            return ty.clone();
        };
        let is_plain_bytes = column.physical_type() == Physical::BYTE_ARRAY
            && matches!(
                column.converted_type(),
                ConvertedType::NONE | ConvertedType::ENUM
            )
            && matches!(column.logical_type_ref(), None | Some(LogicalType::Enum));
        // The parquet crate has no reader of INT96 into a dictionary.
        let ty = match ty {
            DataType::Dictionary(_, values) if column.physical_type() == Physical::INT96 => values,
            ty => ty,
        };
        let ty = match (ty, unit) {
            (DataType::Timestamp(_, zone), Some(unit)) => DataType::Timestamp(unit, zone.clone()),
            _ if is_plain_bytes && options.binary_as_string => DataType::Utf8,
            _ => ty.clone(),
        };
        unchecked_text.push(is_text(&ty) && column.converted_type() != ConvertedType::UTF8);
        ty
    };
    let fields = stored.fields().iter();
    let fields: Fields = fields.map(|it| map_leaves(it, &mut settle_leaf)).collect();
    if fields != *stored.fields() {
        let pairs = key_values.get_or_insert_default();
        pairs.retain(|pair| pair.key != ARROW_SCHEMA_META_KEY);
        let hint = encode_arrow_schema(&Schema::new(fields));
        pairs.push(KeyValue::new(ARROW_SCHEMA_META_KEY.to_owned(), hint));
    }
    let mut schema = about.schema_descr_ptr();
    if unchecked_text.contains(&true) {
        let root = annotate(&schema.root_schema_ptr(), &mut unchecked_text.into_iter())?;
        schema = Arc::new(SchemaDescriptor::new(root));
    }
    Ok(SettledTypes {
        schema,
        key_values,
        int96_checks,
    })
}

async fn starts_with_whole_micros(
    groups: &[RowGroupMetaData],
    column: usize,
    tail: &Tail<'_>,
) -> Result<bool> {
    let mut left_bytes = SAMPLE_BYTES;
    for chunk in groups.iter().take(16).map(|group| group.column(column)) {
        let (start, len) = chunk.byte_range();
        let mut bytes = tail.range(start..start + len.min(left_bytes)).await?;
        left_bytes -= bytes.len() as u64;
        bytes.truncate(pages::whole_len(&bytes));
        pages::check(&bytes, chunk)?;
        if !Int96Check::WholeMicros.holds(&bytes, chunk)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// `field` with the type that `leaf` gives for each of its leaves, in their order.
pub(crate) fn map_leaves(
    field: &FieldRef,
    leaf: &mut impl FnMut(&DataType) -> DataType,
) -> FieldRef {
    use DataType as T;
    let ty = match field.data_type() {
        T::List(item) => T::List(map_leaves(item, leaf)),
        T::LargeList(item) => T::LargeList(map_leaves(item, leaf)),
        T::ListView(item) => T::ListView(map_leaves(item, leaf)),
        T::LargeListView(item) => T::LargeListView(map_leaves(item, leaf)),
        T::FixedSizeList(item, len) => T::FixedSizeList(map_leaves(item, leaf), *len),
        T::Map(entry, is_sorted) => T::Map(map_leaves(entry, leaf), *is_sorted),
        T::Struct(fields) => T::Struct(fields.iter().map(|it| map_leaves(it, leaf)).collect()),
        ty => leaf(ty),
    };
    match ty == *field.data_type() {
        true => field.clone(),
        false => Arc::new(field.as_ref().clone().with_data_type(ty)),
    }
}

/// `node` with the chosen leaves marked as strings. The parquet crate checks that text is UTF-8 only in those.
fn annotate(node: &TypePtr, chosen: &mut impl Iterator<Item = bool>) -> Result<TypePtr> {
    let info = node.get_basic_info();
    let annotated = match &**node {
        Type::GroupType { fields, .. } => Type::GroupType {
            basic_info: info.clone(),
            fields: (fields.iter().map(|it| annotate(it, chosen))).collect::<Result<_>>()?,
        },
        _ if chosen.next() != Some(true) => return Ok(node.clone()),
        _ => Type::primitive_type_builder(info.name(), node.get_physical_type())
            .with_repetition(info.repetition())
            .with_logical_type(Some(LogicalType::String))
            .with_id(info.has_id().then(|| info.id()))
            .build()?,
    };
    Ok(Arc::new(annotated))
}
