//! What manylane changes in DataFusion's planning, so that its answers are PostgreSQL's.
//!
//! Each area's module adds its rules and functions to [`Corrections`]. A plan may be analysed more than once, so every
//! rule leaves its own output alone. In order, a statement meets:
//!
//! 1. the rewrites of [`rewrite_syntax`], only in manylane's own dialect;
//! 2. the planners of expressions, which settle the types that a statement reports;
//! 3. the analyzer: its rules up to type coercion, the [`ExprRule`]s, and then the rest;
//! 4. the optimizer.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::config::ConfigOptions;
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::logical_expr::planner::ExprPlanner;
use datafusion::logical_expr::{AggregateUDF, Expr, LogicalPlan, ScalarUDF};
use datafusion::optimizer::{Analyzer, AnalyzerRule, OptimizerRule};
use datafusion::sql::parser::Statement;

use crate::rewrite::{input_schema, keeping_names};
use crate::{floats, numbers, rewrites, subqueries, text, times};

/// Rewrites one node of an expression, whose types have been coerced and whose children have been rewritten. It keeps
/// the node's type.
pub(crate) type ExprRule = fn(Expr, &DFSchema, &ConfigOptions) -> Result<Transformed<Expr>>;

/// The parts of a context's planning that are being corrected.
pub(crate) struct Corrections {
    /// They run before the context's own.
    pub expr_planners: Vec<Arc<dyn ExprPlanner>>,
    /// They run before the context's own analyzer rules, and so before type coercion.
    pub before_coercion: Vec<Arc<dyn AnalyzerRule + Send + Sync>>,
    pub expr_rules: Vec<ExprRule>,
    /// They run after the [`ExprRule`]s.
    pub after_coercion: Vec<Arc<dyn AnalyzerRule + Send + Sync>>,
    /// All of the context's, in their order.
    pub optimizer: Vec<Arc<dyn OptimizerRule + Send + Sync>>,
    /// Each takes its name, unless the context has a function of the user's by that name.
    pub functions: Vec<Arc<ScalarUDF>>,
    /// Likewise.
    pub aggregates: Vec<Arc<AggregateUDF>>,
    /// Functions that plans call and SQL cannot name. A cluster's processes look them up by name.
    pub unlisted: Vec<Arc<ScalarUDF>>,
}

impl Corrections {
    pub(crate) fn of(optimizer: Vec<Arc<dyn OptimizerRule + Send + Sync>>) -> Self {
        let mut corrections = Self {
            expr_planners: Vec::new(),
            before_coercion: Vec::new(),
            expr_rules: Vec::new(),
            after_coercion: Vec::new(),
            optimizer,
            functions: Vec::new(),
            aggregates: Vec::new(),
            unlisted: Vec::new(),
        };
        times::install(&mut corrections);
        numbers::install(&mut corrections);
        floats::install(&mut corrections);
        corrections
            .after_coercion
            .push(Arc::new(crate::range_frames::RangeKeys));
        text::install(&mut corrections);
        crate::functions::install(&mut corrections);
        subqueries::install(&mut corrections);
        rewrites::install(&mut corrections);
        corrections
    }
}

/// The functions that corrected plans call, although SQL cannot name them.
pub fn unlisted_functions() -> Vec<Arc<ScalarUDF>> {
    Corrections::of(Vec::new()).unlisted
}

/// Gives `state` every correction that needs no change of dialect, unless it has them.
pub fn install_corrections(state: &mut SessionState) -> Result<()> {
    let is_ours = |rule: &Arc<dyn AnalyzerRule + Send + Sync>| rule.name() == ExprRules::NAME;
    if state.analyzer().rules.iter().any(is_ours) {
        return Ok(());
    }
    let mut ours = Corrections::of(state.optimizers().to_vec());
    let mut rules = ours.before_coercion;
    rules.extend(state.analyzer().rules.iter().cloned());
    rules.push(Arc::new(ExprRules(ours.expr_rules)));
    rules.extend(ours.after_coercion);
    ours.expr_planners
        .extend(state.expr_planners().iter().cloned());
    let mut builder = SessionStateBuilder::new_from_existing(state.clone())
        .with_session_id(state.session_id().to_owned())
        .with_expr_planners(ours.expr_planners)
        .with_optimizer_rules(ours.optimizer);
    *builder.analyzer() = Some(Analyzer {
        function_rewrites: state.analyzer().function_rewrites.clone(),
        rules,
    });
    times::install_types(&mut builder);
    *state = builder.build();
    let builtins = datafusion::execution::SessionStateDefaults::default_scalar_functions();
    let kind = |function: &ScalarUDF| std::any::Any::type_id(&**function.inner());
    for function in ours.functions {
        let present = state.udf(function.name()).ok();
        if present.is_none_or(|own| builtins.iter().any(|known| kind(known) == kind(&own))) {
            state.register_udf(function)?;
        }
    }
    let builtins = datafusion::execution::SessionStateDefaults::default_aggregate_functions();
    for function in ours.aggregates {
        let present = state.udaf(function.name()).ok();
        if present.is_none_or(|own| builtins.contains(&own)) {
            state.register_udaf(function)?;
        }
    }
    Ok(())
}

/// Applies the [`ExprRule`]s to each node of each expression, from the leaves up.
#[derive(Debug)]
struct ExprRules(Vec<ExprRule>);

impl ExprRules {
    const NAME: &str = "manylane_expressions";
}

impl AnalyzerRule for ExprRules {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn analyze(&self, plan: LogicalPlan, config: &ConfigOptions) -> Result<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|node| {
            let schema = input_schema(&node)?;
            let rewrite = |expr| {
                (self.0.iter()).try_fold(Transformed::no(expr), |expr, rule| {
                    expr.transform_data(|expr| rule(expr, &schema, config))
                })
            };
            keeping_names(node, |expr| expr.transform_up(rewrite))
        })?;
        Ok(rewritten.data)
    }
}

/// Spells out what DataFusion would misread in a statement whose names have been bound.
pub fn rewrite_syntax(statement: &mut Statement, state: &SessionState) -> Result<()> {
    let rules = [
        times::rewrite_syntax,
        numbers::rewrite_syntax,
        text::rewrite_syntax,
        subqueries::rewrite_syntax,
    ];
    rules.iter().try_for_each(|rule| rule(statement, state))
}
