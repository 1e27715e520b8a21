//! Gives the operators that are left to DataFusion the answers that kernels give.
//!
//! It runs straight after fusion, and with `--device off` in its place. By then scans have their predicates, and no
//! projection has yet moved into one. Keys need nothing here, since the logical plan has normalised them.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{ColumnarValue, Expr, Volatility, create_udf, ident};
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_expr::projection::ProjectionExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode, PhysicalGroupBy};
use datafusion::physical_plan::filter::{FilterExec, FilterExecBuilder};
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{
    HashJoinExec, NestedLoopJoinExec, NestedLoopJoinExecBuilder, SortMergeJoinExec,
};
use datafusion::physical_plan::projection::ProjectionExec;
use manylane_common::{ExprRef, Plan};
use manylane_functions::float::{NormalForm, Statistic};
use manylane_lower::{AggregateKind, float_extremes};

use super::eager_connectives::{self, short_circuited, short_circuited_filter};
use super::float_order::{self, in_sql_order, normalised};
use super::nan_pruning::sparing_nan;
use super::window_aggregates;

/// What an operator does with the value of an expression.
#[derive(Clone, Copy)]
enum Role {
    /// It passes it on, or computes with it.
    Value,
    /// It keeps the rows where that is true.
    Predicate,
    /// It compares it with that of other rows.
    Compared(NormalForm),
}

/// `plan` with all corrections.
pub(crate) fn correct_plan(plan: Plan, config: &ConfigOptions) -> Result<Plan> {
    let correct_node = |node: Plan| {
        let extremes = float_extremes::replace(&node)?;
        let corrected = match rewrite_operator(extremes.as_ref().unwrap_or(&node), correct)? {
            Some(corrected) => Some(corrected),
            None => extremes
                .or(window_aggregates::corrected(&node)?)
                .or(sparing_nan(&node, config, correct_predicate)?),
        };
        Ok(corrected.map_or(Transformed::no(node), Transformed::yes))
    };
    plan.transform_up(correct_node).data()
}

/// `expr` with all corrections.
pub(crate) fn correct_expr(expr: &ExprRef, schema: &Schema) -> Result<ExprRef> {
    in_sql_order(&short_circuited(expr, schema)?, schema)
}

fn correct_predicate(predicate: &ExprRef, schema: &Schema) -> Result<ExprRef> {
    in_sql_order(&short_circuited_filter(predicate, schema)?, schema)
}

/// An expression with the corrected value of `expr`, for DataFusion's `UPDATE` and `DELETE`, which plan their own. It
/// reads the columns of `table`.
pub(crate) fn correct_logical(
    expr: Expr,
    is_predicate: bool,
    table: &SchemaRef,
    state: &SessionState,
) -> Result<Expr> {
    let written = state.create_physical_expr(expr.clone(), &table.clone().try_into()?)?;
    let role = if is_predicate {
        Role::Predicate
    } else {
        Role::Value
    };
    let corrected = correct(&written, role, table)?;
    if Arc::ptr_eq(&corrected, &written) {
        return Ok(expr);
    }
    let (ty, schema) = (corrected.data_type(table)?, table.clone());
    let evaluate = Arc::new(move |columns: &[ColumnarValue]| {
        let columns = ColumnarValue::values_to_arrays(columns)?;
        let batch = RecordBatch::try_new(schema.clone(), columns)?;
        Ok(corrected
            .evaluate(&batch)?
            .into_array(batch.num_rows())?
            .into())
    });
    let columns = table.fields().iter();
    let (types, columns) = columns
        .map(|field| (field.data_type().clone(), ident(field.name())))
        .unzip();
    Ok(create_udf("corrected", types, ty, Volatility::Volatile, evaluate).call(columns))
}

fn correct(expr: &ExprRef, role: Role, schema: &Schema) -> Result<ExprRef> {
    match role {
        Role::Value => correct_expr(expr, schema),
        Role::Predicate => correct_predicate(expr, schema),
        Role::Compared(form) => normalised(&correct_expr(expr, schema)?, form, schema),
    }
}

/// `node` as fusion saw it, to explain why that left it.
pub(crate) fn as_written(node: &Plan) -> Plan {
    let restore = |expr: ExprRef| {
        let written = eager_connectives::as_written(&expr).or(float_order::as_written(&expr));
        Ok(written.map_or(Transformed::no(expr), Transformed::yes))
    };
    let written = rewrite_operator(node, |expr, _, _| expr.clone().transform_up(restore).data());
    let window = || window_aggregates::as_written(node).ok()?;
    (written.ok().flatten().or_else(window)).unwrap_or_else(|| node.clone())
}

/// `node` with `rewrite` applied to its expressions, if that changes any.
fn rewrite_operator(
    node: &Plan,
    rewrite: impl Fn(&ExprRef, Role, &Schema) -> Result<ExprRef>,
) -> Result<Option<Plan>> {
    let mut rewriter = Rewriter {
        rewrite: &rewrite,
        is_changed: false,
    };
    if let Some(filter) = node.downcast_ref::<FilterExec>() {
        let schema = filter.input().schema();
        let predicate = rewriter.expr(filter.predicate(), Role::Predicate, &schema)?;
        rewriter.finish(|| {
            FilterExecBuilder::from(filter)
                .with_predicate(predicate)
                .build()
        })
    } else if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        let input = projection.input();
        let items = projection.expr().iter().map(|item| {
            let expr = rewriter.expr(&item.expr, Role::Value, &input.schema())?;
            Ok(ProjectionExpr::new(expr, &item.alias))
        });
        let items = items.collect::<Result<Vec<_>>>()?;
        rewriter.finish(|| {
            ProjectionExec::try_new_with_schema_metadata(items, input.clone(), &node.schema())
        })
    } else if let Some(aggregate) = node.downcast_ref::<AggregateExec>() {
        rewriter.aggregate(aggregate)
    } else if let Some(join) = node.downcast_ref::<HashJoinExec>() {
        let filter = rewriter.join_filter(join.filter())?;
        rewriter.finish(|| join.builder().with_filter(filter).build())
    } else if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
        let filter = rewriter.join_filter(join.filter())?;
        rewriter.finish(|| {
            NestedLoopJoinExecBuilder::from(join)
                .with_filter(filter)
                .build()
        })
    } else if let Some(join) = node.downcast_ref::<SortMergeJoinExec>() {
        let filter = rewriter.join_filter(join.filter().as_ref())?;
        rewriter.finish(|| {
            SortMergeJoinExec::try_new(
                join.left().clone(),
                join.right().clone(),
                join.on().to_vec(),
                filter,
                join.join_type(),
                join.sort_options().to_vec(),
                join.null_equality(),
            )
        })
    } else {
        Ok(None)
    }
}

struct Rewriter<'a> {
    rewrite: &'a dyn Fn(&ExprRef, Role, &Schema) -> Result<ExprRef>,
    is_changed: bool,
}

impl Rewriter<'_> {
    fn expr(&mut self, expr: &ExprRef, role: Role, schema: &Schema) -> Result<ExprRef> {
        let rewritten = (self.rewrite)(expr, role, schema)?;
        self.is_changed |= !Arc::ptr_eq(&rewritten, expr);
        Ok(rewritten)
    }

    fn finish<T: ExecutionPlan>(self, build: impl FnOnce() -> Result<T>) -> Result<Option<Plan>> {
        let node = self.is_changed.then(build).transpose()?;
        Ok(node.map(|node| Arc::new(node) as Plan))
    }

    fn join_filter(&mut self, filter: Option<&JoinFilter>) -> Result<Option<JoinFilter>> {
        let rewrite = |filter: &JoinFilter| {
            let (columns, schema) = (filter.column_indices().to_vec(), filter.schema().clone());
            let predicate = self.expr(filter.expression(), Role::Predicate, &schema)?;
            Ok(JoinFilter::new(predicate, columns, schema))
        };
        filter.map(rewrite).transpose()
    }

    /// A later stage reads only what the first has given.
    fn aggregate(mut self, aggregate: &AggregateExec) -> Result<Option<Plan>> {
        if aggregate.mode().input_mode() != AggregateInputMode::Raw {
            return Ok(None);
        }
        let (groups, schema) = (aggregate.group_expr(), aggregate.input().schema());
        let keys = groups.expr().iter().map(|(key, name)| {
            let key = self.expr(key, Role::Compared(NormalForm::Key), &schema)?;
            Ok((key, name.clone()))
        });
        let keys = keys.collect::<Result<Vec<_>>>()?;
        let filters = aggregate.filter_expr().iter().map(|filter| {
            let rewrite = |filter| self.expr(filter, Role::Value, &schema);
            filter.as_ref().map(rewrite).transpose()
        });
        let filters = filters.collect::<Result<Vec<_>>>()?;
        let calls = (aggregate.aggr_expr().iter()).map(|call| self.call(call, aggregate));
        let calls = calls.collect::<Result<Vec<_>>>()?;
        self.finish(|| {
            let (nulls, sets) = (groups.null_expr().to_vec(), groups.groups().to_vec());
            let groups = PhysicalGroupBy::new(keys, nulls, sets, groups.has_grouping_set());
            let (mode, input) = (*aggregate.mode(), aggregate.input().clone());
            let rebuilt = AggregateExec::try_new(mode, groups, calls, filters, input, schema)?;
            Ok(rebuilt.with_limit_options(aggregate.limit_options()))
        })
    }

    fn call(
        &mut self,
        call: &Arc<AggregateFunctionExpr>,
        aggregate: &AggregateExec,
    ) -> Result<Arc<AggregateFunctionExpr>> {
        use AggregateKind::{Average, Count, Sum};
        let role = match AggregateKind::of(call) {
            Ok(Count | Sum | Average) => Role::Value,
            _ if Statistic::of(call.fun()).is_some() => Role::Value,
            _ if call.fun().name() == "approx_distinct" => Role::Compared(NormalForm::Key),
            _ => Role::Compared(NormalForm::OneNan),
        };
        let (written, schema) = (call.expressions(), aggregate.input().schema());
        let arguments = (written.iter()).map(|argument| self.expr(argument, role, &schema));
        let arguments = arguments.collect::<Result<Vec<_>>>()?;
        if arguments == written {
            return Ok(call.clone());
        }
        let mut rebuilt = AggregateExprBuilder::new(Arc::new(call.fun().clone()), arguments)
            .schema(schema)
            .alias(call.name())
            .order_by(call.order_bys().to_vec())
            .with_distinct(call.is_distinct())
            .with_ignore_nulls(call.ignore_nulls())
            .with_reversed(call.is_reversed());
        if let Some(shown) = call.human_display() {
            rebuilt = rebuilt.human_display(shown);
        }
        rebuilt.build().map(Arc::new)
    }
}
