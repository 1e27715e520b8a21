//! Keeps a Parquet scan from skipping the rows with NaN that a kernel would keep.
//!
//! A file's minimum and maximum leave NaN out, so `x > 5` may hold for a row group whose maximum is 1.
//!
//! DataFusion 55 prunes that row group: <https://github.com/apache/datafusion/issues/15812>. This module can
//! go when the test `datafusion_prunes_a_row_group_with_nan` fails.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::{Result, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::datasource::physical_plan::{FileScanConfig, FileSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::functions::math::isnan;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr, Column, Literal};
use datafusion::physical_expr::{ScalarFunctionExpr, conjunction, split_conjunction};
use manylane_common::scan::{parquet_source, set_source};
use manylane_common::{ExprRef, Plan};

use crate::plan::{cannot_fail, is_number};

/// `plan` with a predicate that NaN passes, if it is a Parquet scan that could lose one. If the scan is itself the filter,
/// its predicate is also made `exact`.
pub(super) fn sparing_nan(
    plan: &Plan,
    config: &ConfigOptions,
    exact: fn(&ExprRef, &Schema) -> Result<ExprRef>,
) -> Result<Option<Plan>> {
    let parts = plan.downcast_ref().and_then(|exec: &DataSourceExec| {
        let scan: &FileScanConfig = exec.data_source().downcast_ref()?;
        let source = parquet_source(scan)?;
        Some((exec, scan, source, source.filter()?))
    });
    let Some((exec, scan, source, predicate)) = parts else {
        return Ok(None);
    };
    let table = source.table_schema().table_schema();
    let (mut tests, mut all) = (split_conjunction(&predicate), Vec::new());
    if source.table_parquet_options().global.pushdown_filters {
        // Nothing can be pruned by the exact predicate, so the others stay beside it.
        all.push(exact(&predicate, table)?);
        if Arc::ptr_eq(&all[0], &predicate) {
            return Ok(None);
        }
        tests.retain(|test| cannot_fail(test, table) && !is_intricate(test, table));
    }
    let bounded: Vec<&Column> = tests.iter().filter_map(|it| bounded_above(it)).collect();
    for &test in &tests {
        let mut either = as_range_of_zeros(test).unwrap_or_else(|| test.clone());
        for column in floats(test, table) {
            if !bounded.contains(&column) {
                let (arguments, config) =
                    (vec![Arc::new(column.clone()) as ExprRef], config.clone());
                let is_nan = ScalarFunctionExpr::try_new(isnan(), arguments, table, config.into())?;
                either = Arc::new(BinaryExpr::new(either, Operator::Or, Arc::new(is_nan)));
            }
        }
        all.push(either);
    }
    let is_changed = !all.iter().eq(split_conjunction(&predicate));
    Ok(is_changed.then(|| {
        let mut scan = scan.clone();
        set_source(&mut scan, Arc::new(source.with_predicate(conjunction(all))));
        Arc::new(exec.clone().with_data_source(Arc::new(scan))) as Plan
    }))
}

/// Whether `test` does more with floats than compare a column with a number. DataFusion may then drop a row by it
/// that SQL keeps.
fn is_intricate(test: &ExprRef, table: &Schema) -> bool {
    let is_plain = test
        .downcast_ref()
        .is_some_and(|test: &BinaryExpr| test.left().is::<Column>() && is_number(test.right()));
    !is_plain && !floats(test, table).is_empty()
}

/// `x = 0` in a form that no Bloom filter is asked about, since one that has only `-0.0` would deny it.
fn as_range_of_zeros(test: &ExprRef) -> Option<ExprRef> {
    let test: &BinaryExpr = test.downcast_ref()?;
    let is_zero = match test.right().downcast_ref::<Literal>()?.value() {
        ScalarValue::Float32(value) => *value == Some(0.0),
        ScalarValue::Float64(value) => *value == Some(0.0),
        _ => false,
    };
    let bound = |op| {
        Arc::new(BinaryExpr::new(
            test.left().clone(),
            op,
            test.right().clone(),
        )) as _
    };
    (is_zero && *test.op() == Operator::Eq)
        .then(|| conjunction([Operator::GtEq, Operator::LtEq].map(bound)))
}

/// The float columns of `expr` that pruning could use, which it cannot the arguments of a function.
fn floats<'a>(expr: &'a ExprRef, table: &Schema) -> Vec<&'a Column> {
    match expr.downcast_ref::<Column>() {
        Some(column) if expr.data_type(table).is_ok_and(|ty| ty.is_floating()) => vec![column],
        _ if expr.is::<ScalarFunctionExpr>() => Vec::new(),
        _ => {
            let children = expr.children().into_iter();
            let mut columns = Vec::from_iter(children.flat_map(|child| floats(child, table)));
            columns.sort_by_key(|column| column.index());
            columns.dedup();
            columns
        }
    }
}

/// The column that `test` holds to at most some number, so that NaN fails it.
fn bounded_above(test: &ExprRef) -> Option<&Column> {
    let test: &BinaryExpr = test.downcast_ref()?;
    let (value, bound) = match test.op() {
        Operator::Lt | Operator::LtEq | Operator::Eq => (test.left(), test.right()),
        _ => return None,
    };
    let value = value.downcast_ref().map_or(value, CastExpr::expr);
    value.downcast_ref().filter(|_| is_number(bound))
}

#[cfg(test)]
mod tests {
    use crate::upstream::stock::{MENDED, first_column, parquet_with_nan};

    #[tokio::test]
    async fn datafusion_prunes_a_row_group_with_nan() {
        let context = parquet_with_nan().await;
        let rows = first_column(&context, "SELECT x FROM t WHERE x > 5").await;
        assert!(rows.is_empty(), "{MENDED}");
    }
}
