//! Plans the table functions that stand for `nearest` and for the matrix of `matmul`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::{Result, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::LogicalPlanBuilder;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::sql::sqlparser::ast::{Expr, FunctionArg, TableFactor};
use manylane_kernel::vector::Metric;
use manylane_sql::{
    MATRIX_FUNCTION, NEAREST_FUNCTION, is_function_name, positional_argument, text_argument,
};

use super::tables::{MatrixTable, NearestTable, VectorQuery};

const NEAREST_USAGE: &str =
    "nearest takes ('queries', 'items', 'column', k[, 'cosine' | 'l2' | 'dot'])";

/// Plans the two table functions, once their tables have been spelled out.
#[derive(Debug)]
pub(crate) struct VectorTablePlanner;

impl RelationPlanner for VectorTablePlanner {
    fn plan_relation(
        &self,
        factor: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let (name, arguments, alias) = match &factor {
            TableFactor::Table {
                name,
                args: Some(call),
                alias,
                ..
            } if let Some(name) = [NEAREST_FUNCTION, MATRIX_FUNCTION]
                .into_iter()
                .find(|word| is_function_name(name, word)) =>
            {
                (name, &call.args[..], alias.clone())
            }
            _ => return Ok(RelationPlanning::Original(Box::new(factor))),
        };
        let mut input = |table: &FunctionArg, column: &FunctionArg, role| match (
            positional_argument(table),
            text_argument(column),
        ) {
            (Some(Expr::Subquery(query)), Some(column)) => {
                let (lateral, subquery, alias, sample) = (false, query.clone(), None, None);
                VectorQuery::new(
                    context.plan(TableFactor::Derived {
                        lateral,
                        subquery,
                        alias,
                        sample,
                    })?,
                    column,
                    role,
                )
            }
            _ if name == NEAREST_FUNCTION => plan_err!("{NEAREST_USAGE}"),
            _ => plan_err!("matmul takes (vector, 'table', 'column'[, 'transposed'])"),
        };
        // DataFusion takes two scans of one name for the same.
        let mut hasher = DefaultHasher::new();
        let table: Arc<dyn TableProvider> = match (name, arguments) {
            (MATRIX_FUNCTION, [table, column]) => {
                let matrix = MatrixTable::new(input(table, column, "the matrix of matmul")?);
                matrix.hash(&mut hasher);
                Arc::new(matrix)
            }
            (NEAREST_FUNCTION, [queries, items, column, k, metric @ ..]) if metric.len() < 2 => {
                let sides = [
                    input(queries, column, "the queries of nearest")?,
                    input(items, column, "the items of nearest")?,
                ];
                let nearest = NearestTable::new(
                    sides,
                    count(k)?,
                    metric.first().map_or(Ok(Metric::Cosine), named_metric)?,
                );
                nearest.hash(&mut hasher);
                Arc::new(nearest)
            }
            _ => return plan_err!("{NEAREST_USAGE}"),
        };
        let name = format!("{name}_{:016x}", hasher.finish());
        let plan = LogicalPlanBuilder::scan(name, provider_as_source(table), None)?.build()?;
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(
            plan, alias,
        ))))
    }
}

fn count(k: &FunctionArg) -> Result<usize> {
    match k.to_string().parse() {
        Ok(k @ 1..) => Ok(k),
        _ => plan_err!("the k of nearest must be a whole number from 1 on, not {k}"),
    }
}

fn named_metric(name: &FunctionArg) -> Result<Metric> {
    let is_named = |metric: &Metric| {
        text_argument(name).is_some_and(|name| name.eq_ignore_ascii_case(metric.name()))
    };
    match Metric::ALL.into_iter().find(is_named) {
        Some(metric) => Ok(metric),
        None => plan_err!("the metric of nearest must be 'cosine', 'l2' or 'dot', not {name}"),
    }
}
