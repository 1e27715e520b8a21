//! Evaluates a plan once for several readers.
//!
//! A decorrelated plan may read the outer query twice: for its rows, and for the domain. The two must agree, even if
//! it calls `random()`, has a `LIMIT` among ties or sums floats. DataFusion has no operator with two readers, but it
//! runs equal scalar subqueries only once. So such a plan becomes a scalar subquery that gives its rows as a list.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, Result, UnnestOptions};
use datafusion::functions::core::expr_fn::r#struct;
use datafusion::functions_aggregate::expr_fn::array_agg;
use datafusion::logical_expr::builder::unnest_with_options;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use super::plans::{aggregate, named, one_row, outputs, project, subquery};
use super::references::{any_expr, any_part};

const PREFIX: &str = "__shared_";

/// A plan with the rows of `plan`, all of whose copies give the same rows, unless they are in different scalar
/// subqueries.
pub(super) fn share(plan: LogicalPlan) -> Result<LogicalPlan> {
    // Plans that were analysed apart can meet in one statement.
    static COUNT: AtomicU64 = AtomicU64::new(1);
    let id = COUNT.fetch_add(1, Ordering::Relaxed);
    let name = Column::new_unqualified(format!("{PREFIX}{id}"));
    let columns = plan.schema().columns();
    let list = named(array_agg(r#struct(outputs(&plan))), &name);
    let list = Expr::ScalarSubquery(subquery(aggregate(plan, Vec::new(), vec![list])?));
    let list = project(one_row(), vec![named(list, &name)])?;
    let options = UnnestOptions::new().with_preserve_nulls(false);
    let structs = unnest_with_options(list, vec![name.clone()], options.clone())?;
    let rows = unnest_with_options(structs, vec![name], options)?;
    let exprs = outputs(&rows).into_iter().zip(&columns);
    project(rows, exprs.map(|(expr, name)| named(expr, name)).collect())
}

/// The name that all copies have, if `expr` is the subquery of a shared plan.
pub(super) fn name_of(expr: &Expr) -> Option<&str> {
    let Expr::ScalarSubquery(inner) = expr else {
        return None;
    };
    let name = inner.subquery.schema().fields().first()?.name();
    name.starts_with(PREFIX).then_some(name)
}

pub(super) fn reads_shared(plan: &LogicalPlan) -> Result<bool> {
    let is_shared = |part: &Expr| name_of(part).is_some();
    plan.exists(|node| Ok(any_expr(node, |expr| any_part(expr, is_shared))))
}

/// Makes the copies of a shared plan equal again. The optimizer takes each on its own, and numbers their aliases apart.
#[derive(Debug)]
pub(super) struct UnifyCopies;

impl OptimizerRule for UnifyCopies {
    fn name(&self) -> &str {
        "manylane_unify_shared_plans"
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let mut firsts: HashMap<String, Expr> = HashMap::new();
        plan.transform_up_with_subqueries(|node| {
            if !any_expr(&node, |expr| any_part(expr, |part| name_of(part).is_some())) {
                return Ok(Transformed::no(node));
            }
            node.map_expressions(|expr| {
                expr.transform_up(|part| {
                    let Some(name) = name_of(&part) else {
                        return Ok(Transformed::no(part));
                    };
                    let first = firsts.entry(name.to_owned()).or_insert(part.clone());
                    Ok(Transformed::new_transformed(first.clone(), *first != part))
                })
            })
        })
    }
}
