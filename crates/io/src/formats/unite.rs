//! Unites the columns of files by name.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use datafusion::common::{ColumnStatistics, Result, ScalarValue, plan_err};
use datafusion::logical_expr::type_coercion::binary::binary_numeric_coercion;
use manylane_common::types::sql_type;

/// The type that holds the values of both, if they are of one kind.
pub(crate) fn widen(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType as T;
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (T::Null, other) | (other, T::Null) => other.clone(),
        (T::Dictionary(_, values), other) | (other, T::Dictionary(_, values)) => {
            widen(values, other)?
        }
        _ if a.is_string() && b.is_string() => T::Utf8View,
        _ if a.is_binary() && b.is_binary() => T::BinaryView,
        _ if !a.is_numeric() || !b.is_numeric() => return widen_other(a, b),
        _ if a.is_floating() || b.is_floating() => T::Float64,
        _ => binary_numeric_coercion(a, b)?,
    })
}

fn widen_other(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType as T;
    let item = |a: &Field, b: &Field| {
        let ty = widen(a.data_type(), b.data_type())?;
        Some(Arc::new(Field::new(a.name(), ty, true)))
    };
    Some(match (a, b) {
        (T::Timestamp(a, zone), T::Timestamp(b, other)) if zone.is_some() == other.is_some() => {
            T::Timestamp(*a.max(b), zone.clone())
        }
        (T::Date32, time @ T::Timestamp(_, None)) | (time @ T::Timestamp(_, None), T::Date32) => {
            time.clone()
        }
        (T::List(a), T::List(b)) => T::List(item(a, b)?),
        (T::List(a) | T::LargeList(a), T::List(b) | T::LargeList(b)) => T::LargeList(item(a, b)?),
        (T::Struct(a), T::Struct(b)) => T::Struct(fields([("", a), ("", b)].into_iter()).ok()?),
        _ => return None,
    })
}

/// Refuses the column `own` of a file if its table has it as `DOUBLE`, and that would change a value within `bounds`.
pub(crate) fn check_digits(own: &Field, table: &Schema, bounds: &ColumnStatistics) -> Result<()> {
    let is_double =
        (table.field_with_name(own.name())).is_ok_and(|it| *it.data_type() == DataType::Float64);
    let is_long = |bound: &ScalarValue| match *bound {
        ScalarValue::Int64(Some(value)) => value.unsigned_abs() > 1 << 53,
        ScalarValue::UInt64(Some(value)) => value > 1 << 53,
        ScalarValue::Decimal64(Some(value), ..) => value.unsigned_abs() >= 10_u64.pow(15),
        ScalarValue::Decimal128(Some(value), ..) => value.unsigned_abs() >= 10_u128.pow(15),
        _ => false,
    };
    let mut bounds = [&bounds.min_value, &bounds.max_value]
        .into_iter()
        .flat_map(|it| it.get_value());
    match bounds.find(|bound| is_double && is_long(bound)) {
        Some(bound) => plan_err!(
            "{} has {bound}, and is DOUBLE in another file, which has fewer digits; read them apart, CAST one, \
             and join them with UNION ALL BY NAME",
            own.name()
        ),
        None => Ok(()),
    }
}

/// The columns of files, which come with their names.
pub(crate) fn schemas(files: &[(&str, SchemaRef)]) -> Result<SchemaRef> {
    let schema = match files {
        [(_, first), rest @ ..] if rest.iter().all(|(_, other)| other == first) => {
            Schema::clone(first)
        }
        _ => Schema::new(fields(
            files.iter().map(|(name, schema)| (*name, schema.fields())),
        )?),
    };
    // pandas gives a categorical the shortest keys that will do. They overflow where batches are joined.
    let lengthen = |field: &Arc<Field>| match field.data_type() {
        DataType::Dictionary(keys, values) if keys.primitive_width() < Some(4) => {
            Arc::new(Field::clone(field).with_data_type(DataType::Dictionary(
                Box::new(DataType::Int32),
                values.clone(),
            )))
        }
        _ => field.clone(),
    };
    let fields: Fields = schema.fields().iter().map(lengthen).collect();
    Ok(Arc::new(Schema::new_with_metadata(fields, schema.metadata)))
}

fn fields<'a>(files: impl Iterator<Item = (&'a str, &'a Fields)>) -> Result<Fields> {
    let (mut united, mut places) = (Vec::<(&str, Field)>::new(), HashMap::new());
    let mut spellings = HashMap::new();
    for (file, fields) in files {
        for field in fields {
            let name = field.name();
            let (first, spelling) = *spellings.entry(name.to_lowercase()).or_insert((file, name));
            if spelling != name && fields.find(spelling).is_none() {
                return plan_err!(
                    "'{first}' has {spelling} where '{file}' has {name}; read them apart, rename one, and \
                     join them with UNION ALL BY NAME"
                );
            }
            let place = *places.entry(name).or_insert(united.len());
            let Some((first, known)) = united.get_mut(place) else {
                united.push((file, Field::clone(field).with_nullable(true)));
                continue;
            };
            let Some(wide) = widen(known.data_type(), field.data_type()) else {
                return plan_err!(
                    "{name} is {} in '{first}' and {} in '{file}'; read them apart, CAST one, and join \
                     them with UNION ALL BY NAME",
                    sql_type(known.data_type()),
                    sql_type(field.data_type())
                );
            };
            known.set_data_type(wide);
        }
    }
    Ok(united.into_iter().map(|(_, field)| field).collect())
}
