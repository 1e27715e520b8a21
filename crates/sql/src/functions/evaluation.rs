//! Plans and computes an expression that stands outside any statement, with the corrections that a statement gets.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, internal_datafusion_err, internal_err};
use datafusion::config::ConfigOptions;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::{EmptyRelation, Expr, LogicalPlan, Projection, cast, col};
use datafusion::optimizer::OptimizerContext;
use datafusion::physical_expr::create_physical_expr;
use datafusion::sql::parser::{DFParser, Statement};
use datafusion::sql::sqlparser::ast::{self, ExprWithAlias, SelectItem, SetExpr};

use crate::corrections::{INSTALLER, Installer};
use crate::syntax::negation::spell_negations;

fn installer() -> Result<&'static Installer> {
    (INSTALLER.get()).ok_or_else(|| internal_datafusion_err!("no context has the corrections"))
}

/// `expr` as a statement in manylane's dialect would have it before analysis.
pub(super) fn plan_expr(expr: ast::Expr, schema: &DFSchema, state: &SessionState) -> Result<Expr> {
    fn item(statement: &mut Statement) -> Result<&mut ast::Expr> {
        if let Statement::Statement(statement) = statement
            && let ast::Statement::Query(query) = &mut **statement
            && let SetExpr::Select(select) = &mut *query.body
            && let [SelectItem::ExprWithAlias { expr, .. }] = &mut select.projection[..]
        {
            return Ok(expr);
        }
        internal_err!("a rewrite of syntax changed the shape of a SELECT")
    }
    let statement = &mut DFParser::parse_sql("SELECT NULL AS result")?[0];
    *item(statement)? = expr;
    (installer()?.rewrite_syntax)(statement, state)?;
    spell_negations(statement);
    let expr = item(statement)?.clone();
    state.create_logical_expr_from_sql_expr(ExprWithAlias { expr, alias: None }, schema)
}

/// `expr` after analysis and simplification.
pub(super) fn corrected(
    expr: Expr,
    schema: &DFSchema,
    config: &Arc<ConfigOptions>,
) -> Result<Expr> {
    static STATE: LazyLock<Result<SessionState>> = LazyLock::new(|| {
        let mut state = SessionStateBuilder::new().build();
        (installer()?.install)(&mut state).map(|()| state)
    });
    let state = (STATE.as_ref()).map_err(|error| internal_datafusion_err!("{error}"))?;
    let input = Arc::new(LogicalPlan::EmptyRelation(EmptyRelation {
        produce_one_row: true,
        schema: Arc::new(schema.clone()),
    }));
    let plan = LogicalPlan::Projection(Projection::try_new(vec![expr.alias("result")], input)?);
    let mut plan = (state.analyzer()).execute_and_check(plan, config, |_, _| {})?;
    // Some functions, such as `coalesce` and `now`, cannot run until they are simplified.
    let mut rules = state.optimizers().iter();
    if let Some(rule) = rules.find(|rule| rule.name().contains("simplify_expressions")) {
        let context = OptimizerContext::new_with_config_options(config.clone());
        plan = rule.rewrite(plan, &context)?.data;
    }
    Ok(plan.expressions().swap_remove(0).unalias())
}

/// The values of `expr` on the rows of `batch`.
pub(super) fn evaluate(
    expr: Expr,
    batch: &RecordBatch,
    config: &Arc<ConfigOptions>,
) -> Result<ArrayRef> {
    let schema = DFSchema::try_from(batch.schema())?;
    let mut properties = ExecutionProps::new();
    properties.mark_start_execution(config.clone());
    let expr = corrected(expr, &schema, config)?;
    let physical = create_physical_expr(&expr, &schema, &properties, &Default::default())?;
    physical.evaluate(batch)?.into_array(batch.num_rows())
}

/// What `CAST`, or `TRY_CAST` if `is_lenient`, gives for `values`.
pub(crate) fn cast_values(
    values: &ArrayRef,
    ty: &DataType,
    is_lenient: bool,
    config: &Arc<ConfigOptions>,
) -> Result<ArrayRef> {
    let convert = match is_lenient {
        true => datafusion::logical_expr::try_cast,
        false => cast,
    };
    let batch = RecordBatch::try_from_iter_with_nullable([("value", values.clone(), true)])?;
    evaluate(convert(col("value"), ty.clone()), &batch, config)
}
