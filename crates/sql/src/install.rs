//! Gathers the [`Corrections`] of all areas, and puts them into a context.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::logical_expr::{LogicalPlan, ScalarUDF};
use datafusion::optimizer::{Analyzer, AnalyzerRule, OptimizerRule};
use datafusion::sql::parser::Statement;

use crate::assignments::CastAssignments;
use crate::corrections::{Corrections, ExprRule, INSTALLER, Installer};
use crate::range_frames::RangeKeys;
use crate::rewrite::{input_schema, keeping_names};
use crate::syntax::negation::PlanNegation;
use crate::syntax::planning::plan_tree;
use crate::upstream::inner_values::InnerValues;
use crate::{floats, functions, numbers, rewrites, subqueries, text, times};

fn gather(optimizer: Vec<Arc<dyn OptimizerRule + Send + Sync>>) -> Corrections {
    INSTALLER.get_or_init(|| Installer {
        install: install_corrections,
        rewrite_syntax,
    });
    let mut corrections = Corrections {
        optimizer,
        ..Corrections::default()
    };
    corrections.expr_planners.push(Arc::new(PlanNegation));
    times::install(&mut corrections);
    numbers::install(&mut corrections);
    floats::install(&mut corrections);
    corrections.after_coercion.push(Arc::new(RangeKeys));
    text::install(&mut corrections);
    functions::install(&mut corrections);
    subqueries::install(&mut corrections);
    rewrites::install(&mut corrections);
    corrections
}

/// The functions that corrected plans call, although SQL cannot name them.
pub fn unlisted_functions() -> Vec<Arc<ScalarUDF>> {
    gather(Vec::new()).unlisted
}

/// Gives `state` every correction that needs no change of dialect, unless it has them.
pub fn install_corrections(state: &mut SessionState) -> Result<()> {
    let is_ours = |rule: &Arc<dyn AnalyzerRule + Send + Sync>| rule.name() == ExprRules::NAME;
    if state.analyzer().rules.iter().any(is_ours) {
        return Ok(());
    }
    let mut ours = gather(state.optimizers().to_vec());
    let mut rules = ours.before_coercion;
    rules.extend(state.analyzer().rules.iter().cloned());
    rules.push(Arc::new(CastAssignments));
    rules.push(Arc::new(ExprRules(ours.expr_rules)));
    rules.extend(ours.after_coercion);
    ours.expr_planners
        .extend(state.expr_planners().iter().cloned());
    let mut relation_planners = state.relation_planners().to_vec();
    relation_planners.push(Arc::new(InnerValues));
    let mut builder = SessionStateBuilder::new_from_existing(state.clone())
        .with_session_id(state.session_id().to_owned())
        .with_expr_planners(ours.expr_planners)
        .with_relation_planners(relation_planners)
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

/// The plan of a statement whose syntax has been [rewritten](rewrite_syntax).
pub async fn plan_statement(mut statement: Statement, state: &SessionState) -> Result<LogicalPlan> {
    let ctes = subqueries::Ctes::of(&mut statement);
    ctes.materialize(plan_tree(statement, state).await?)
}
