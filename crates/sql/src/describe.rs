//! `DESCRIBE` and `SUMMARIZE`, which give a row for each column of a table, a file or a query.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch, StringArray,
};
use datafusion::arrow::compute::cast as cast_array;
use datafusion::arrow::datatypes::{DataType, FieldRef, Float64Type, Int64Type};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::{Column, DFSchema, Result};
use datafusion::functions::math::expr_fn::isnan;
use datafusion::functions_aggregate::expr_fn::{
    approx_distinct, approx_percentile_cont, avg, count, max, min, stddev,
};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast, lit, when};
use manylane_common::types::sql_type;

use crate::functions::hash::hash;

fn names_and_types(fields: &[FieldRef]) -> Vec<(&'static str, ArrayRef)> {
    let fields = || fields.iter();
    let types = fields().map(|field| sql_type(field.data_type()));
    vec![
        (
            "column_name",
            Arc::new(StringArray::from_iter_values(
                fields().map(|field| field.name()),
            )),
        ),
        (
            "column_type",
            Arc::new(StringArray::from_iter_values(types)),
        ),
    ]
}

/// The result of `DESCRIBE`: each column's name, its type and whether it may be NULL.
pub fn describe(schema: &DFSchema) -> Result<RecordBatch> {
    let nulls = schema
        .fields()
        .iter()
        .map(|field| if field.is_nullable() { "YES" } else { "NO" });
    let mut columns = names_and_types(schema.fields());
    columns.push(("null", Arc::new(StringArray::from_iter_values(nulls))));
    Ok(RecordBatch::try_from_iter(columns)?)
}

/// One row with the measures of every column of `query`, for [`summary`].
pub fn measure(query: LogicalPlan) -> Result<LogicalPlan> {
    let mut measures = vec![count(lit(1)).alias("rows")];
    for (index, (table, field)) in query.schema().iter().enumerate() {
        let (mut value, mut ty) = (
            Expr::Column(Column::from((table, field))),
            field.data_type(),
        );
        if let DataType::Dictionary(_, values) = ty {
            (value, ty) = (cast(value, *values.clone()), values);
        }
        let mut own = vec![("values", count(value.clone()))];
        if ty.is_numeric() || ty.is_temporal() || ty.is_string() || *ty == DataType::Boolean {
            let hashed = when(
                value.clone().is_not_null(),
                hash().call(vec![value.clone()]),
            )
            .end()?;
            own.extend([
                ("min", min(value.clone())),
                ("max", max(value.clone())),
                ("approx_unique", approx_distinct(hashed)),
            ]);
        }
        if ty.is_numeric() {
            let number = cast(value, DataType::Float64);
            let ranked = when(!isnan(number.clone() - number.clone()), number.clone()).end()?;
            let quantile = |share: f64| {
                approx_percentile_cont(ranked.clone().sort(true, false), lit(share), None)
            };
            own.extend([("avg", avg(number.clone())), ("std", stddev(number))]);
            own.extend([
                ("q25", quantile(0.25)),
                ("q50", quantile(0.5)),
                ("q75", quantile(0.75)),
            ]);
        }
        measures.extend(
            own.into_iter()
                .map(|(name, measure)| measure.alias(format!("{name} {index}"))),
        );
    }
    LogicalPlanBuilder::from(query)
        .aggregate(Vec::<Expr>::new(), measures)?
        .build()
}

/// The result of `SUMMARIZE`, from the row that [`measure`] gave for a query with these `fields`.
pub fn summary(fields: &[FieldRef], measures: &RecordBatch) -> Result<RecordBatch> {
    let by_name: HashMap<_, _> = (measures
        .schema_ref()
        .fields()
        .iter()
        .map(|field| field.name()))
    .zip(measures.columns())
    .collect();
    let each = |name: &str| {
        let found = (0..fields.len()).map(|index| by_name.get(&format!("{name} {index}")).copied());
        found
            .map(|value| value.filter(|value| value.logical_null_count() == 0))
            .collect::<Vec<_>>()
    };
    let numbers = |name: &str| {
        let number = |value: &ArrayRef| {
            Ok(cast_array(value, &DataType::Float64)?
                .as_primitive::<Float64Type>()
                .value(0))
        };
        each(name)
            .into_iter()
            .map(|value| value.map(number).transpose())
            .collect::<Result<Float64Array>>()
    };
    let mut columns = names_and_types(fields);
    for name in ["min", "max"] {
        let texts = each(name).into_iter().map(|value| {
            value
                .map(|value| array_value_to_string(value, 0))
                .transpose()
        });
        columns.push((name, Arc::new(texts.collect::<Result<StringArray, _>>()?)));
    }
    columns.push((
        "approx_unique",
        cast_array(&numbers("approx_unique")?, &DataType::Int64)?,
    ));
    for name in ["avg", "std", "q25", "q50", "q75"] {
        columns.push((name, Arc::new(numbers(name)?)));
    }
    let rows = measures.column(0).as_primitive::<Int64Type>().value(0);
    let values = numbers("values")?;
    let share = |values: Option<f64>| {
        Some((1e4 * (1.0 - values? / rows as f64)).round() / 100.0).filter(|_| rows > 0)
    };
    columns.push((
        "count",
        Arc::new(Int64Array::from_value(rows, values.len())),
    ));
    columns.push((
        "null_percentage",
        Arc::new(values.iter().map(share).collect::<Float64Array>()),
    ));
    let nullable = columns
        .into_iter()
        .map(|(name, values)| (name, values, true));
    Ok(RecordBatch::try_from_iter_with_nullable(nullable)?)
}
