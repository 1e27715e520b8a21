//! Normalises the floats by which DataFusion's operators sort, partition and match rows.
//!
//! The engine corrects the expressions of an unfused projection, but cannot reach those of a window or a key. So one that
//! compares floats, or evaluates an operand on some rows only, moves to a projection below.

use std::mem::take;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::alias::AliasGenerator;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::expr::{AggregateFunction, WindowFunction};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, Operator, Projection, WindowFunctionDefinition, ident, when,
};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use manylane_functions::float::{NormalForm, Statistic, has_floats};

use super::operands::{compared, is_normalised};

/// It runs last, so that other rules see plain keys first.
#[derive(Debug)]
pub(super) struct FloatKeys;

impl OptimizerRule for FloatKeys {
    fn name(&self) -> &str {
        "manylane_float_keys"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(
        &self,
        mut node: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let (schema, names) = (node.schema().clone(), NamePreserver::new(&node));
        let mut keys = Keys {
            aliases: config.alias_generator(),
            is_changed: false,
            is_widened: false,
        };
        match &mut node {
            LogicalPlan::Sort(sort) => keys.over(&mut sort.input, |input| {
                (sort.expr.iter_mut()).try_for_each(|key| input.key(&mut key.expr))
            })?,
            LogicalPlan::Join(join) => {
                keys.over(&mut join.left, |input| {
                    join.on.iter_mut().try_for_each(|(key, _)| input.key(key))
                })?;
                keys.over(&mut join.right, |input| {
                    join.on.iter_mut().try_for_each(|(_, key)| input.key(key))
                })?;
            }
            LogicalPlan::Window(window) => keys.over(&mut window.input, |input| {
                input.calls(&mut window.window_expr, &names)
            })?,
            LogicalPlan::Aggregate(aggregate) => keys.over(&mut aggregate.input, |input| {
                input.calls(&mut aggregate.aggr_expr, &names)
            })?,
            _ => {}
        }
        if keys.is_widened {
            let wider = Arc::new(node.recompute_schema()?);
            node = LogicalPlan::Projection(Projection::new_from_schema(wider, schema));
        }
        Ok(Transformed::new_transformed(node, keys.is_changed))
    }
}

/// The work on one node.
struct Keys<'a> {
    aliases: &'a AliasGenerator,
    is_changed: bool,
    /// Whether an input has got more columns.
    is_widened: bool,
}

impl Keys<'_> {
    /// Has `rewrite` change the expressions that read `plan`, and then gives that the columns which they need.
    fn over(
        &mut self,
        plan: &mut Arc<LogicalPlan>,
        rewrite: impl FnOnce(&mut Input<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut input = Input {
            plan,
            aliases: self.aliases,
            moved: Vec::new(),
            is_changed: false,
        };
        rewrite(&mut input)?;
        let Input {
            moved, is_changed, ..
        } = input;
        self.is_changed |= is_changed;
        if !moved.is_empty() {
            let kept = plan.schema().columns().into_iter().map(Expr::Column);
            let items = kept.chain(moved.into_iter().map(|(expr, name)| expr.alias(name)));
            let projection = Projection::try_new(items.collect(), plan.clone())?;
            (*plan, self.is_widened) = (Arc::new(LogicalPlan::Projection(projection)), true);
        }
        Ok(())
    }
}

/// An input of the node, with the expressions that are to follow its columns.
struct Input<'a> {
    plan: &'a LogicalPlan,
    aliases: &'a AliasGenerator,
    moved: Vec<(Expr, String)>,
    is_changed: bool,
}

impl Input<'_> {
    fn has_floats(&self, expr: &Expr) -> bool {
        (expr.get_type(self.plan.schema())).is_ok_and(|ty| has_floats(&ty))
    }

    fn key(&mut self, expr: &mut Expr) -> Result<()> {
        self.operand(expr, Some(NormalForm::Key))
    }

    /// Moves `expr` below if it needs a projection, and gives its floats a `form`.
    fn operand(&mut self, expr: &mut Expr, form: Option<NormalForm>) -> Result<()> {
        let is_plain = is_normalised(expr) || matches!(expr, Expr::Literal(..));
        let form = form.filter(|_| !is_plain && self.has_floats(expr));
        if expr.exists(|node| Ok(self.needs_projection(node)))? {
            let moved = take(expr).unalias();
            let known = self.moved.iter().find(|(known, _)| *known == moved);
            let name = known.map(|(_, name)| name.clone()).unwrap_or_else(|| {
                let name = self.aliases.next("__key");
                self.moved.push((moved, name.clone()));
                name
            });
            (*expr, self.is_changed) = (ident(name), true);
        }
        if let Some(form) = form {
            (*expr, self.is_changed) = (form.call(take(expr).unalias()), true);
        }
        Ok(())
    }

    fn needs_projection(&self, node: &Expr) -> bool {
        let is_lazy = match node {
            Expr::BinaryExpr(binary) => matches!(binary.op, Operator::And | Operator::Or),
            Expr::InList(list) => list.list.iter().any(|item| item.as_literal().is_none()),
            _ => false,
        };
        is_lazy || (compared(node).first()).is_some_and(|(_, operand, _)| self.has_floats(operand))
    }

    fn calls(&mut self, calls: &mut [Expr], names: &NamePreserver) -> Result<()> {
        for expr in calls {
            let (name, mut call) = (names.save(expr), &mut *expr);
            while let Expr::Alias(alias) = call {
                call = &mut alias.expr;
            }
            match call {
                Expr::WindowFunction(call) => self.window(call)?,
                Expr::AggregateFunction(call) => self.aggregate(call)?,
                _ => {}
            }
            if self.is_changed {
                *expr = name.restore(take(expr));
            }
        }
        Ok(())
    }

    fn aggregate(&mut self, call: &mut AggregateFunction) -> Result<()> {
        let params = &mut call.params;
        if params.distinct {
            let mut arguments = params.args.iter_mut();
            arguments.try_for_each(|argument| match self.has_floats(argument) {
                true => self.key(argument),
                false => Ok(()),
            })?;
        }
        // An ordered set's key is its argument, and the keys of a `DISTINCT` must stay equal to its arguments.
        for key in &mut params.order_by {
            let is_argument = params.distinct && !self.has_floats(&key.expr);
            if !(is_argument || call.func.supports_within_group_clause()) {
                self.key(&mut key.expr)?;
            }
        }
        Ok(())
    }

    fn window(&mut self, call: &mut WindowFunction) -> Result<()> {
        let (params, mut form) = (&mut call.params, None);
        if let WindowFunctionDefinition::AggregateUDF(function) = &call.fun {
            let adds = ["sum", "avg"].contains(&function.name());
            let only_counts = function.name() == "count" || Statistic::of(function).is_some();
            form = match params.distinct {
                true => Some(NormalForm::Key),
                false => (!adds && !only_counts).then_some(NormalForm::OneNan),
            };
            // The engine corrects these functions, and cannot read a window's `FILTER`. They skip NULLs.
            let skips_nulls = adds || ["count", "min", "max"].contains(&function.name());
            if let ([term], true) = (&mut params.args[..], skips_nulls)
                && let Some(filter) = params.filter.take()
            {
                (*term, self.is_changed) = (when(*filter, take(term)).end()?, true);
            }
        }
        (params.args.iter_mut()).try_for_each(|argument| self.operand(argument, form))?;
        (params.filter.iter_mut()).try_for_each(|filter| self.operand(filter, None))?;
        (params.partition_by.iter_mut()).try_for_each(|key| self.key(key))?;
        (params.order_by.iter_mut()).try_for_each(|key| self.key(&mut key.expr))
    }
}
