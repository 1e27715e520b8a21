//! Keeps DataFusion's rules from losing a projection, or from failing on one that they have built.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, FunctionalDependencies, Result};
use datafusion::logical_expr::{
    Distinct, Expr, FetchType, Limit, LogicalPlan, LogicalPlanBuilder, Projection, SkipType,
};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::Rewritten;
use super::dependencies::drop_false_dependencies;

/// Version 55 takes two equal projections for one, although `x + 1 AS x` twice adds 2. So a projection that changes a
/// column under its own name is made unlike any other, by an alias within its alias.
///
/// It also looks a group key up by its name, which for a cast is that of its operand, and drops the keys that this column
/// would determine.
pub(super) fn optimize(
    rule: &dyn OptimizerRule,
    plan: LogicalPlan,
    config: &dyn OptimizerConfig,
) -> Rewritten {
    let prepare = |mut node: LogicalPlan| {
        let LogicalPlan::Projection(outer) = &mut node else {
            return without_keys_under_casts(node);
        };
        let LogicalPlan::Projection(inner) = &*outer.input else {
            return Ok(Transformed::no(node));
        };
        let Some(place) = inner
            .expr
            .iter()
            .position(|expr| redefines(expr, &inner.schema))
        else {
            return Ok(Transformed::no(node));
        };
        let mut inner = inner.clone();
        if let Expr::Alias(alias) = &mut inner.expr[place] {
            let unique = config.alias_generator().next("__projection");
            *alias.expr = std::mem::take(&mut *alias.expr).unalias().alias(unique);
        }
        outer.input = Arc::new(LogicalPlan::Projection(inner));
        Ok(Transformed::yes(node))
    };
    drop_false_dependencies(plan)?
        .transform_data(|plan| plan.transform_down_with_subqueries(prepare))?
        .transform_data(|plan| rule.rewrite(plan, config))?
        .transform_data(|plan| plan.transform_up_with_subqueries(without_empty_sort))
}

/// Rows without columns have no order, and DataFusion's top-k fails on them.
fn without_empty_sort(node: LogicalPlan) -> Rewritten {
    match node {
        LogicalPlan::Sort(sort) if sort.input.schema().fields().is_empty() => {
            let rows = LogicalPlanBuilder::from(sort.input).limit(0, sort.fetch)?;
            rows.build().map(Transformed::yes)
        }
        node => Ok(Transformed::no(node)),
    }
}

/// Whether `expr` would give another value if it read the `output` of its own projection.
fn redefines(expr: &Expr, output: &DFSchema) -> bool {
    let Expr::Alias(alias) = expr else {
        return false;
    };
    let is_unchanged = (alias.expr.try_as_col()).is_some_and(|column| column.name == alias.name);
    let mut columns = expr.column_refs().into_iter();
    !is_unchanged && columns.all(|read| output.has_column(read)) && expr.any_column_refs()
}

fn without_keys_under_casts(mut node: LogicalPlan) -> Rewritten {
    let LogicalPlan::Aggregate(aggregate) = &mut node else {
        return Ok(Transformed::no(node));
    };
    let schema = aggregate.input.schema();
    let is_mistaken = |key: &Expr| {
        key.try_as_col().is_none()
            && schema
                .field_names()
                .contains(&key.schema_name().to_string())
    };
    if schema.functional_dependencies().is_empty() || !aggregate.group_expr.iter().any(is_mistaken)
    {
        return Ok(Transformed::no(node));
    }
    let schema = (**schema)
        .clone()
        .with_functional_dependencies(FunctionalDependencies::empty())?;
    let input = Projection::new_from_schema(aggregate.input.clone(), Arc::new(schema));
    aggregate.input = Arc::new(LogicalPlan::Projection(input));
    Ok(Transformed::yes(node))
}

/// Moves an `OFFSET` down to its sort. Where a projection hides the sort's keys, DataFusion takes the rows
/// for unsorted, and drops the sort. It comes after all rules that add projections.
#[derive(Debug)]
pub(super) struct PushDownOffset;

impl OptimizerRule for PushDownOffset {
    fn name(&self) -> &str {
        "manylane_push_down_offset"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(&self, node: LogicalPlan, _: &dyn OptimizerConfig) -> Rewritten {
        let LogicalPlan::Limit(limit) = &node else {
            return Ok(Transformed::no(node));
        };
        let hides_keys = matches!(
            *limit.input,
            LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_)
        );
        // A sort that has been given the limit stays.
        let is_top_k = matches!(limit.get_skip_type(), Ok(SkipType::Literal(0)))
            && matches!(limit.get_fetch_type(), Ok(FetchType::Literal(_)));
        if !hides_keys || is_top_k {
            return Ok(Transformed::no(node));
        }
        (*limit.input).clone().map_children(|input| {
            let input = Arc::new(input);
            Ok(Transformed::yes(LogicalPlan::Limit(Limit {
                input,
                ..limit.clone()
            })))
        })
    }
}

/// `input` with the names of `schema`.
fn renamed(input: &Arc<LogicalPlan>, schema: &DFSchema) -> Result<LogicalPlan> {
    let columns = input.schema().columns().into_iter().zip(schema.columns());
    let columns = columns.map(|(own, name)| match own == name {
        true => Expr::Column(own),
        false => Expr::Column(own).alias_qualified(name.relation, name.name),
    });
    Projection::try_new(columns.collect(), input.clone()).map(LogicalPlan::Projection)
}

/// DataFusion copies the projection of a nested union to each of its inputs, where the names may be those of other columns.
pub(super) fn flatten_unions(
    rule: &dyn OptimizerRule,
    node: LogicalPlan,
    config: &dyn OptimizerConfig,
) -> Rewritten {
    fn name_inputs(node: LogicalPlan, is_projected: bool) -> Rewritten {
        match node {
            LogicalPlan::Union(mut union) if is_projected => {
                let mut has_changed = false;
                for input in &mut union.inputs {
                    let mut pairs = input.schema().fields().iter().zip(union.schema.fields());
                    if pairs.any(|(own, field)| own.name() != field.name()) {
                        (*input, has_changed) = (Arc::new(renamed(input, &union.schema)?), true);
                    }
                }
                Ok(Transformed::new_transformed(
                    LogicalPlan::Union(union),
                    has_changed,
                ))
            }
            LogicalPlan::Union(_) | LogicalPlan::Distinct(Distinct::All(_)) if !is_projected => {
                node.map_children(|input| match input {
                    LogicalPlan::Projection(_) => {
                        input.map_children(|rows| name_inputs(rows, true))
                    }
                    _ => name_inputs(input, false),
                })
            }
            _ => Ok(Transformed::no(node)),
        }
    }
    name_inputs(node, false)?.transform_data(|node| rule.rewrite(node, config))
}

/// When one input of a union remains, DataFusion looks for the union's names in it.
pub(super) fn propagate_empty(
    rule: &dyn OptimizerRule,
    node: LogicalPlan,
    config: &dyn OptimizerConfig,
) -> Rewritten {
    if let LogicalPlan::Union(union) = &node {
        let is_empty = |input: &LogicalPlan| matches!(input, LogicalPlan::EmptyRelation(empty) if !empty.produce_one_row);
        let mut rest = union.inputs.iter().filter(|input| !is_empty(input));
        if let (Some(input), None) = (rest.next(), rest.next()) {
            return renamed(input, &union.schema).map(Transformed::yes);
        }
    }
    rule.rewrite(node, config)
}

/// Keeps an aggregate as it is if the rule cannot rebuild it with the same columns, as when two of its names print alike
/// or a sum of sums has a wider type. The rule only saves time.
pub(super) fn try_on_aggregate(
    rule: &dyn OptimizerRule,
    node: LogicalPlan,
    config: &dyn OptimizerConfig,
) -> Rewritten {
    if !matches!(node, LogicalPlan::Aggregate(_)) {
        return Ok(Transformed::no(node));
    }
    let is_alike = |new: &DFSchema| {
        let mut fields = new.fields().iter().zip(node.schema().fields());
        new.columns() == node.schema().columns()
            && fields.all(|(new, old)| new.data_type() == old.data_type())
    };
    match rule.rewrite(node.clone(), config) {
        Ok(new) if new.transformed && is_alike(new.data.schema()) => Ok(new),
        _ => Ok(Transformed::no(node)),
    }
}
