//! Keeps a filter from being pushed to another column of the same name.
//!
//! A physical plan's columns have no tables in their names. DataFusion 55 finds a filter's columns in the operator below by
//! name, so that after a join `a.v = b.v` becomes `b.v = b.v`. The dynamic filters of joins and of top-k go the same way.
//! While it pushes filters, each operator that has a misleading name is put under one that stops the filters on that name.
//! So is a projection that computes a column, which a filter below it would compute a second time. That is wrong for a
//! volatile expression, and through a chain of projections the filter would grow exponentially.
//!
//! A `min` or `max` without groups also filters its input, for rows that could change it. With several of them, that filter
//! leaves out those that have no value yet or are not of a plain column, and so drops rows that they need. It is turned off.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result};
use datafusion::config::ConfigOptions;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::{CastExpr, Column, Literal};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::filter_pushdown::{
    ChildFilterDescription, FilterDescription, FilterPushdownPhase,
};
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use manylane_common::{ExprRef, Plan};

/// Runs a rule that pushes filters, with a barrier at each misleading name.
pub(super) fn push_down(
    rule: &dyn PhysicalOptimizerRule,
    plan: Plan,
    config: &ConfigOptions,
) -> Result<Plan> {
    let mut config = Cow::Borrowed(config);
    if plan.exists(|node| Ok(has_several_totals(node)))? {
        config
            .to_mut()
            .optimizer
            .enable_aggregate_dynamic_filter_pushdown = false;
    }
    let fenced = plan.transform_up(|input| {
        let names = misleading_names(&input);
        Ok(match names.is_empty() {
            true => Transformed::no(input),
            false => Transformed::yes(Arc::new(NameBarrierExec { input, names }) as Plan),
        })
    })?;
    let plan = rule.optimize(fenced.data, &config)?;
    let plan = plan.transform_up(|node| match node.downcast_ref::<NameBarrierExec>() {
        Some(barrier) => Ok(Transformed::yes(barrier.input.clone())),
        None => Ok(Transformed::no(node)),
    });
    Ok(plan?.data)
}

fn has_several_totals(node: &Plan) -> bool {
    (node.downcast_ref::<AggregateExec>())
        .is_some_and(|own| own.group_expr().is_empty() && own.aggr_expr().len() > 1)
}

fn is_copy(expr: &ExprRef) -> bool {
    let value = expr.downcast_ref().map_or(expr, CastExpr::expr);
    value.is::<Column>() || value.is::<Literal>()
}

/// The names in the output of `node` that DataFusion could take for another column, or that it would compute again.
fn misleading_names(node: &Plan) -> HashSet<String> {
    let (schema, mut seen) = (node.schema(), HashSet::new());
    let all = schema.fields().iter().map(|field| field.name());
    let mut names: HashSet<String> = all.filter(|name| !seen.insert(*name)).cloned().collect();
    let name_of = |expr: &ExprRef| Some(expr.downcast_ref::<Column>()?.name().to_owned());
    // Each is a name, the expression that it stands for in an input, and that input.
    let mut renamed: Vec<(String, &ExprRef, &Plan)> = Vec::new();
    if let Some(aggregate) = node.downcast_ref::<AggregateExec>() {
        let keys = aggregate.group_expr().expr().iter();
        renamed.extend(keys.map(|(key, name)| (name.clone(), key, aggregate.input())));
    } else if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        let computed = projection.expr().iter().filter(|own| !is_copy(&own.expr));
        names.extend(computed.map(|own| own.alias.clone()));
    } else if let Some(join) = node.downcast_ref::<HashJoinExec>() {
        // A filter on a semi join's key goes to both sides.
        renamed.extend(
            join.on()
                .iter()
                .filter_map(|(left, right)| match join.join_type() {
                    JoinType::LeftSemi => Some((name_of(left)?, right, join.right())),
                    JoinType::RightSemi => Some((name_of(right)?, left, join.left())),
                    _ => None,
                }),
        );
    }
    for (name, expr, input) in renamed {
        if name_of(expr).as_ref() != Some(&name) && input.schema().index_of(&name).is_ok() {
            names.insert(name);
        }
    }
    names
}

#[derive(Debug)]
struct NameBarrierExec {
    input: Plan,
    names: HashSet<String>,
}

impl DisplayAs for NameBarrierExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for NameBarrierExec {
    fn name(&self) -> &str {
        "NameBarrierExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self {
            input: children.swap_remove(0),
            names: self.names.clone(),
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.input.execute(partition, context)
    }

    fn gather_filters_for_pushdown(
        &self,
        _: FilterPushdownPhase,
        filters: Vec<ExprRef>,
        _: &ConfigOptions,
    ) -> Result<FilterDescription> {
        let schema = self.input.schema();
        let is_clear = |&place: &usize| !self.names.contains(schema.field(place).name());
        let clear = (0..schema.fields().len()).filter(is_clear).collect();
        let child =
            ChildFilterDescription::from_child_with_allowed_indices(&filters, clear, &self.input)?;
        Ok(FilterDescription::new().with_child(child))
    }
}

#[cfg(test)]
mod tests {
    use crate::upstream::stock::assert_corrected;

    #[tokio::test]
    async fn datafusion_pushes_a_filter_to_a_namesake() {
        let script = "CREATE TABLE a (id INT, v INT) AS VALUES (1, 10), (2, 20), (3, 30), (5, 1);
            CREATE TABLE b (id INT, v INT, w INT) AS VALUES (1, 10, 0), (2, 25, 0), (4, 40, 0);
            SELECT b.id FROM a RIGHT JOIN b ON a.id = b.id WHERE b.w = 1 OR (a.v = b.v AND b.v > 5)";
        assert_corrected(script, "1").await;
    }

    #[tokio::test]
    async fn datafusion_evaluates_a_volatile_column_again() {
        let script = "SELECT max(v) < 0.5 FROM (
            SELECT random() AS v FROM (SELECT * FROM range(200) UNION ALL SELECT * FROM range(300))) WHERE v < 0.5";
        assert_corrected(script, "true").await;
    }
}
