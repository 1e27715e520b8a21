//! The rule that removes subqueries: it finds those of each node, and hands them to [`Outer`].
//!
//! A node's input is rewritten first. Then each subquery is flattened, and only then are the subqueries within it
//! rewritten. By that time they refer to columns of their own parents alone, whatever their depth.

use std::cell::RefCell;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::{AggregateUDF, Distinct, Expr, LogicalPlan, Union};
use datafusion::optimizer::AnalyzerRule;

use super::growth::GrowthLimit;
use super::outer::{Need, Outer, rewrite_join};
use super::plans::{Names, first_rows, one_row, with_columns};
use super::references::{any_expr, free_in, has_subquery, is_lateral};
use crate::corrections::ExprRule;
use crate::rewrite::keeping_names;

#[derive(Debug)]
pub(super) struct Decorrelate {
    /// They have been applied to the plan, and correct the comparisons that `IN`, `ANY` and `ALL` become.
    pub expr_rules: Vec<ExprRule>,
    pub min: Arc<AggregateUDF>,
    pub max: Arc<AggregateUDF>,
}

impl AnalyzerRule for Decorrelate {
    fn name(&self) -> &str {
        "manylane_decorrelate"
    }

    fn analyze(&self, plan: LogicalPlan, config: &ConfigOptions) -> Result<LogicalPlan> {
        if let Some(column) = free_in(&plan).first() {
            return plan_err!(
                "a subquery reads {column}, which is not in the GROUP BY clause of its query or one of that query's aggregates"
            );
        }
        let rewriter = Rewriter {
            rule: self,
            config,
            names: Names::new("__"),
            limit: GrowthLimit::of(&plan)?,
        };
        Ok(rewriter.rewrite(plan)?.data)
    }
}

/// One run of the rule.
pub(super) struct Rewriter<'a> {
    pub rule: &'a Decorrelate,
    pub config: &'a ConfigOptions,
    pub names: Names,
    pub limit: GrowthLimit,
}

impl Rewriter<'_> {
    /// Rewrites a plan without free references. It keeps its columns.
    pub fn rewrite(&self, plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
        let plan = match plan {
            LogicalPlan::Subquery(node) => {
                let plan = self.rewrite(Arc::unwrap_or_clone(node.subquery))?;
                return Ok(Transformed::yes(plan.data));
            }
            LogicalPlan::Join(join) if is_lateral(&join) => {
                return rewrite_join(self, join).map(Transformed::yes);
            }
            plan if any_expr(&plan, has_subquery) => plan,
            plan => {
                let plan = plan.map_children(|input| self.rewrite(input))?;
                return match plan.transformed {
                    true => refreshed(plan.data).map(Transformed::yes),
                    false => Ok(plan),
                };
            }
        };
        let columns = plan.schema().columns();
        let plan = match plan {
            LogicalPlan::Join(join) => rewrite_join(self, join)?,
            LogicalPlan::Distinct(Distinct::On(node)) => {
                self.rewrite(first_rows(node, &self.names)?)?.data
            }
            LogicalPlan::Filter(node) => {
                let input = self.rewrite(Arc::unwrap_or_clone(node.input))?.data;
                Outer::new(self, input).filter(node.predicate)?
            }
            node => self.rewrite_exprs(node)?,
        };
        with_columns(plan, &columns).map(Transformed::yes)
    }

    /// Rewrites a node that evaluates its expressions on each row of its one input, or on none.
    fn rewrite_exprs(&self, node: LogicalPlan) -> Result<LogicalPlan> {
        let input = match node.inputs()[..] {
            [input] => self.rewrite(input.clone())?.data,
            _ => one_row(),
        };
        let outer = RefCell::new(Outer::new(self, input));
        let node = keeping_names(node, |expr: Expr| {
            let expr = outer.borrow_mut().rewrite(expr, None, Need::Value);
            expr.map(Transformed::yes)
        })?;
        let input = outer.into_inner().into_plan();
        let node = node
            .data
            .map_children(|_| Ok(Transformed::yes(input.clone())))?;
        node.data.recompute_schema()
    }
}

/// `node` with the schema that its new inputs give it. A column may have become nullable.
fn refreshed(node: LogicalPlan) -> Result<LogicalPlan> {
    let LogicalPlan::Union(Union { inputs, schema }) = node else {
        return node.recompute_schema();
    };
    let fields = schema.iter().enumerate().map(|(place, (relation, field))| {
        let is_nullable = (inputs.iter()).any(|input| input.schema().field(place).is_nullable());
        let field = field.as_ref().clone().with_nullable(is_nullable);
        (relation.cloned(), Arc::new(field))
    });
    let schema = DFSchema::new_with_metadata(fields.collect(), schema.metadata().clone())?;
    let schema = Arc::new(schema);
    Ok(LogicalPlan::Union(Union { inputs, schema }))
}
