//! Keeps a Parquet scan from skipping the rows with NaN that a kernel would keep.
//!
//! A file's minimum and maximum leave NaN out, so `x > 5` may hold for a row group whose maximum is 1.
//!
//! DataFusion 55 prunes that row group: <https://github.com/apache/datafusion/issues/15812>. This module can
//! go when the test `datafusion_prunes_a_row_group_with_nan` fails.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::config::ConfigOptions;
use datafusion::datasource::physical_plan::{FileScanConfig, FileSource, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::functions::math::isnan;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr, Column};
use datafusion::physical_expr::{ScalarFunctionExpr, conjunction, split_conjunction};
use manylane_common::{ExprRef, Plan};

use crate::plan::is_number;

/// `plan` with a predicate that NaN passes, if it is a Parquet scan that could lose one.
pub(crate) fn sparing_nan(plan: &Plan, config: &ConfigOptions) -> Option<Plan> {
    let exec: &DataSourceExec = plan.downcast_ref()?;
    let scan: &FileScanConfig = exec.data_source().downcast_ref()?;
    let source: &ParquetSource = scan.file_source.downcast_ref()?;
    // Then no filter follows, and the predicate must stay exact.
    let is_filtered = source.table_parquet_options().global.pushdown_filters;
    let predicate = source.filter().filter(|_| !is_filtered)?;
    let (table, tests) = (
        source.table_schema().table_schema(),
        split_conjunction(&predicate),
    );
    let bounded: Vec<&Column> = tests.iter().filter_map(|it| bounded_above(it)).collect();
    let (mut widened, mut is_changed) = (Vec::new(), false);
    for test in tests {
        let mut either = test.clone();
        for column in floats(test, table) {
            if !bounded.contains(&column) {
                let (arguments, config) =
                    (vec![Arc::new(column.clone()) as ExprRef], config.clone());
                let is_nan = ScalarFunctionExpr::try_new(isnan(), arguments, table, config.into());
                either = Arc::new(BinaryExpr::new(
                    either,
                    Operator::Or,
                    Arc::new(is_nan.ok()?),
                ));
                is_changed = true;
            }
        }
        widened.push(either);
    }
    is_changed.then(|| {
        let mut scan = scan.clone();
        scan.file_source = Arc::new(source.with_predicate(conjunction(widened)));
        Arc::new(exec.clone().with_data_source(Arc::new(scan))) as Plan
    })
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
