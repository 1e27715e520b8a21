//! Removes the functional dependencies that DataFusion derives although they do not hold.
//!
//! In version 55, a key of an aggregate's input determines all its output, whatever else it groups by. A key is still one
//! after `unnest` has repeated its rows, and a `UNIQUE` column is one although NULL may repeat
//! (<https://github.com/apache/datafusion/issues/23634>). Rules then drop a `DISTINCT`, a join, or keys of a sort or
//! of a group. The dependencies come back whenever a schema is computed again, so this runs before each such rule.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{
    DFSchemaRef, Dependency, FunctionalDependence, FunctionalDependencies, Result,
};
use datafusion::logical_expr::{Aggregate, Distinct, Expr, LogicalPlan};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use super::{Rewritten, distinct_on};

/// `plan`, with only true functional dependencies in its schemas.
pub fn drop_false_dependencies(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let mut has_changed = false;
    plan.transform_up_with_subqueries(|mut node| {
        if node.schema().functional_dependencies().is_empty() {
            return Ok(Transformed::no(node));
        }
        if has_changed {
            node = node.recompute_schema()?;
        }
        let (schema, sound) = match &mut node {
            LogicalPlan::Aggregate(aggregate) => {
                let sound = group_key(aggregate);
                (&mut aggregate.schema, sound)
            }
            LogicalPlan::TableScan(scan) => {
                let claimed = scan.projected_schema.functional_dependencies().iter();
                let sound = claimed.filter(|key| !key.nullable).cloned().collect();
                (&mut scan.projected_schema, sound)
            }
            LogicalPlan::Unnest(unnest) => (&mut unnest.schema, Vec::new()),
            LogicalPlan::Union(union) => (&mut union.schema, Vec::new()),
            LogicalPlan::RecursiveQuery(query) => (&mut query.schema, Vec::new()),
            _ => return Ok(Transformed::new_transformed(node, has_changed)),
        };
        has_changed |= replace(schema, sound)?;
        Ok(Transformed::new_transformed(node, has_changed))
    })
}

/// All of an aggregate's keys together tell its rows apart.
fn group_key(aggregate: &Aggregate) -> Vec<FunctionalDependence> {
    let (keys, fields) = (&aggregate.group_expr, aggregate.schema.fields());
    let count = fields.len() - aggregate.aggr_expr.len();
    if keys.is_empty() || keys.iter().any(|key| matches!(key, Expr::GroupingSet(_))) {
        return Vec::new();
    }
    let nullable = fields[..count].iter().any(|field| field.is_nullable());
    let key =
        FunctionalDependence::new((0..count).collect(), (0..fields.len()).collect(), nullable);
    vec![key.with_mode(Dependency::Single)]
}

/// Returns whether `schema` had others.
fn replace(schema: &mut DFSchemaRef, dependencies: Vec<FunctionalDependence>) -> Result<bool> {
    let differs = schema.functional_dependencies()[..] != dependencies[..];
    if differs {
        let dependencies = FunctionalDependencies::new(dependencies);
        *schema = Arc::new(
            (**schema)
                .clone()
                .with_functional_dependencies(dependencies)?,
        );
    }
    Ok(differs)
}

pub(super) fn replace_distinct(
    rule: &dyn OptimizerRule,
    node: LogicalPlan,
    config: &dyn OptimizerConfig,
) -> Rewritten {
    match node {
        LogicalPlan::Distinct(Distinct::All(_)) => on_sound_plan(rule, node, config),
        LogicalPlan::Distinct(Distinct::On(node)) => distinct_on::replace(node, config),
        _ => rule.rewrite(node, config),
    }
}

pub(super) fn shorten_sort(
    rule: &dyn OptimizerRule,
    node: LogicalPlan,
    config: &dyn OptimizerConfig,
) -> Rewritten {
    let LogicalPlan::Sort(sort) = &node else {
        return rule.rewrite(node, config);
    };
    // DataFusion looks a key up by its name, which for a cast is that of its operand.
    let is_cast = |key: &Expr| matches!(key, Expr::Cast(_) | Expr::TryCast(_) | Expr::Alias(_));
    match sort.expr.iter().any(|key| is_cast(&key.expr)) {
        true => Ok(Transformed::no(node)),
        false => on_sound_plan(rule, node, config),
    }
}

fn on_sound_plan(
    rule: &dyn OptimizerRule,
    node: LogicalPlan,
    config: &dyn OptimizerConfig,
) -> Rewritten {
    drop_false_dependencies(node)?.transform_data(|node| rule.rewrite(node, config))
}
