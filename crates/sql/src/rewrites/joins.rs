//! Keeps DataFusion's rules on joins from changing which rows match.
//!
//! A join of version 55 has one way to compare NULLs for all its keys. Its rules mix the keys of `=` with those of
//! `IS NOT DISTINCT FROM`, within a join and between the joins that they reorder. Reordering also loses a key such as
//! `a.x + b.y = c.z`, if `c` comes to be joined before `b`, and a key that has been simplified to a constant.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, Join, LogicalPlan, Operator, Projection, binary_expr};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use super::Rewritten;
use super::dependencies::drop_false_dependencies;
use super::filters::has_namesakes;

/// Equalities stay in the filter of a join whose keys match NULL with NULL.
pub(super) fn extract_keys(
    rule: &dyn OptimizerRule,
    mut node: LogicalPlan,
    config: &dyn OptimizerConfig,
) -> Rewritten {
    if let LogicalPlan::Join(join) = &mut node
        && join.null_equality == NullEquality::NullEqualsNull
    {
        if !join.on.is_empty() {
            return Ok(Transformed::no(node));
        }
        join.null_equality = NullEquality::NullEqualsNothing;
    }
    rule.rewrite(node, config)
}

/// Reordering stops at a projection, so one is put on every side of a join that must stay as it is. A later rule
/// removes them.
pub(super) fn reorder(
    rule: &dyn OptimizerRule,
    plan: LogicalPlan,
    config: &dyn OptimizerConfig,
) -> Rewritten {
    let isolate = |node: LogicalPlan| {
        if !matches!(&node, LogicalPlan::Join(join) if is_fixed(join)) {
            return Ok(Transformed::no(node));
        }
        let node = node.map_children(|side| Ok(Transformed::yes(projected(side))))?;
        Ok(node.update_data(projected))
    };
    let plan = plan.transform_up_with_subqueries(|node| {
        constant_keys_as_filter(node).transform_data(isolate)
    })?;
    plan.transform_data(|plan| rule.rewrite(plan, config))
}

fn constant_keys_as_filter(mut node: LogicalPlan) -> Transformed<LogicalPlan> {
    let is_constant =
        |(left, right): &(Expr, Expr)| !left.any_column_refs() || !right.any_column_refs();
    let LogicalPlan::Join(join) = &mut node else {
        return Transformed::no(node);
    };
    if join.join_type != JoinType::Inner || !join.on.iter().any(is_constant) {
        return Transformed::no(node);
    }
    let op = match join.null_equality {
        NullEquality::NullEqualsNothing => Operator::Eq,
        NullEquality::NullEqualsNull => Operator::IsNotDistinctFrom,
    };
    let constants = join.on.extract_if(.., |key| is_constant(key));
    let conditions = constants.map(|(left, right)| binary_expr(left, op, right));
    join.filter = conjunction(conditions.chain(join.filter.take()));
    Transformed::yes(node)
}

fn projected(plan: LogicalPlan) -> LogicalPlan {
    let schema = plan.schema().clone();
    LogicalPlan::Projection(Projection::new_from_schema(Arc::new(plan), schema))
}

fn is_fixed(join: &Join) -> bool {
    let is_split = |(left, right): &(Expr, Expr)| {
        spans_tables(left, &join.left) || spans_tables(right, &join.right)
    };
    join.join_type == JoinType::Inner
        && (join.null_equality == NullEquality::NullEqualsNull || join.on.iter().any(is_split))
}

/// Whether `key` reads more than one of the tables that inner joins bring together in `side`.
fn spans_tables(key: &Expr, side: &LogicalPlan) -> bool {
    let LogicalPlan::Join(
        join @ Join {
            join_type: JoinType::Inner,
            ..
        },
    ) = side
    else {
        return false;
    };
    let columns = key.column_refs();
    let mut sides = [&join.left, &join.right].into_iter();
    let owner = sides.find(|side| {
        columns
            .iter()
            .all(|column| side.schema().has_column(column))
    });
    owner.is_none_or(|owner| spans_tables(key, owner))
}

/// DataFusion drops a join whose only effect is to repeat rows under a `DISTINCT`, although a volatile expression tells
/// those rows apart.
pub(super) fn eliminate(
    rule: &dyn OptimizerRule,
    plan: LogicalPlan,
    config: &dyn OptimizerConfig,
) -> Rewritten {
    let search = plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expr| match expr.is_volatile() {
            true => Ok(TreeNodeRecursion::Stop),
            false => Ok(TreeNodeRecursion::Continue),
        })
    })?;
    match search {
        TreeNodeRecursion::Stop => Ok(Transformed::no(plan)),
        _ => drop_false_dependencies(plan)?.transform_data(|plan| rule.rewrite(plan, config)),
    }
}

/// DataFusion follows a filter's columns through projections by their printed names.
pub(super) fn eliminate_outer(
    rule: &dyn OptimizerRule,
    node: LogicalPlan,
    config: &dyn OptimizerConfig,
) -> Rewritten {
    match &node {
        LogicalPlan::Filter(filter) if projects_namesakes(&filter.input)? => {
            Ok(Transformed::no(node))
        }
        _ => rule.rewrite(node, config),
    }
}

fn projects_namesakes(plan: &LogicalPlan) -> Result<bool> {
    let search = plan.apply(|node| match node {
        LogicalPlan::Projection(own) if has_namesakes(&own.schema) => Ok(TreeNodeRecursion::Stop),
        LogicalPlan::Projection(_) => Ok(TreeNodeRecursion::Continue),
        _ => Ok(TreeNodeRecursion::Jump),
    })?;
    Ok(search == TreeNodeRecursion::Stop)
}
