//! Replaces DataFusion's windows with a kernel for their arguments and keys, a sort, and a [`FusedWindowExec`].

use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, FieldRef, Schema};
use datafusion::physical_expr::expressions::{CastExpr, Column, Literal};
use datafusion::physical_expr::projection::ProjectionExpr;
use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::projection::ProjectionExec;
use manylane_common::{ExprRef, Plan};
use manylane_lower::{Lowered, NotFused};
use manylane_placement::Placement;

use super::isolate::ComputedColumns;
use super::required::RequiredProperties;
use super::{fuse_operator, is_one_row};
use crate::batch::ranks::has_order;
use crate::operators;
use crate::sort::{FusedSortExec, SortKey, SortKeys, SortScope};
use crate::upstream::float_order::plain_key;
use crate::window::call::WindowCall;
use crate::window::{FusedWindowExec, WindowSpec};

/// An input, and the expressions that are to follow its columns.
pub(super) struct OperandProjection {
    input: Plan,
    computed: ComputedColumns,
}

impl OperandProjection {
    pub(super) fn new(input: &Plan) -> Self {
        Self {
            input: input.clone(),
            computed: ComputedColumns::new(input.schema().fields().len(), "__operand"),
        }
    }

    /// The column that will hold `expr`.
    fn column(&mut self, expr: &ExprRef) -> (usize, ExprRef) {
        let expr = plain_key(expr);
        let column = if expr.is::<Column>() {
            expr.clone()
        } else {
            self.computed.column(expr)
        };
        let index = column.downcast_ref().map(Column::index);
        (index.expect("it is a column"), column)
    }

    /// `exprs` as keys, without those that are the same in all rows.
    pub(super) fn keys<'a>(
        &mut self,
        exprs: impl Iterator<Item = (&'a ExprRef, SortOptions)>,
    ) -> Lowered<Vec<SortKey>> {
        let schema = self.input.schema();
        let key = |(expr, options): (&ExprRef, _)| match expr.data_type(&schema)? {
            ty if has_order(&ty) => Ok(SortKey {
                column: self.column(without_widening(expr, &schema)).0,
                options,
            }),
            ty => Err(NotFused::no_form(format_args!("a key of the type {ty}"))),
        };
        exprs
            .filter(|(expr, _)| !expr.is::<Literal>())
            .map(key)
            .collect()
    }

    /// The input with those expressions, which are fused as far as they can be.
    pub(super) fn finish(self, placement: &Placement, partitions: usize) -> Lowered<Plan> {
        if self.computed.exprs.is_empty() {
            return Ok(self.input);
        }
        let schema = self.input.schema();
        let kept = schema.fields().iter().enumerate().map(|(index, field)| {
            ProjectionExpr::new(Arc::new(Column::new(field.name(), index)), field.name())
        });
        let projection: Plan = Arc::new(ProjectionExec::try_new(
            kept.chain(self.computed.items()),
            self.input,
        )?);
        Ok(fuse_operator(&projection, placement, partitions).unwrap_or(projection))
    }
}

/// The integer in `key`, if it has been widened for the bounds of a `RANGE`. Ours are computed in 128 bits anyway.
fn without_widening<'a>(key: &'a ExprRef, schema: &Schema) -> &'a ExprRef {
    let widens = |cast: &&CastExpr| {
        *cast.cast_type() == DataType::Decimal128(38, 0)
            && (cast.expr().data_type(schema)).is_ok_and(|ty| ty.is_integer())
    };
    (key.downcast_ref().filter(widens)).map_or(key, CastExpr::expr)
}

/// Refuses an input that is better left to DataFusion's sorts and windows.
pub(super) fn check_input(input: &Plan) -> Lowered<()> {
    // The dictionaries of several batches, joined, may have more values than such keys can count.
    let is_narrow = |field: &FieldRef| match field.data_type() {
        DataType::Dictionary(keys, _) => keys.primitive_width() < Some(4),
        _ => false,
    };
    match input {
        _ if input.schema().fields().iter().any(is_narrow) => {
            Err(NotFused::no_form("a dictionary with short keys"))
        }
        _ if input.boundedness().is_unbounded() => Err(NotFused("its input has no end".to_owned())),
        _ if is_one_row(input) => Err(NotFused("its input is a single row".to_owned())),
        _ => Ok(()),
    }
}

/// `node`, which has these `functions`, for so many `threads`.
pub(super) fn fuse_window(
    node: &Plan,
    functions: &[Arc<dyn WindowExpr>],
    required: &RequiredProperties,
    placement: &Placement,
    threads: usize,
    scope: SortScope,
) -> Lowered<Plan> {
    let input = node.children()[0];
    check_input(input)?;
    let (mut operands, schema) = (OperandProjection::new(input), input.schema());
    let mut all_keys = Vec::new();
    for function in functions {
        let order = operands.keys(
            function
                .order_by()
                .iter()
                .map(|key| (&key.expr, key.options)),
        )?;
        // As in DataFusion, partitions are in the direction that the order gives their key, or else rising.
        let options = |expr: &ExprRef| {
            let own = function.order_by().iter().find(|key| key.expr.eq(expr));
            own.map_or(SortOptions::new(false, false), |key| key.options)
        };
        let partition = operands.keys(
            function
                .partition_by()
                .iter()
                .map(|expr| (expr, options(expr))),
        )?;
        all_keys.push(SortKeys { partition, order });
    }
    let keys = all_keys.swap_remove(0);
    if all_keys.iter().any(|other| *other != keys) {
        return Err(NotFused("its functions have different keys".to_owned()));
    }
    let call = |function: &Arc<dyn WindowExpr>| {
        WindowCall::of(&**function, &schema, |expr| operands.column(expr))
    };
    let mut window = WindowSpec {
        calls: functions.iter().map(call).collect::<Lowered<_>>()?,
        keys,
        schema: node.schema(),
        input_order: None,
    };
    // Without keys the rows stream through in one partition, so a LIMIT stops them early.
    let streams = !window.has_keys() && required.is_limited;
    let mut plan = operands.finish(placement, if streams { 1 } else { threads })?;
    if window.has_keys() {
        let (input, keys) = (required.prune_input(plan, &window), window.keys.clone());
        plan = Arc::new(FusedSortExec::for_windows(
            input,
            operators::open,
            keys,
            threads,
            scope,
            placement.clone(),
        ));
    } else {
        window.input_order = input.output_ordering().cloned();
    }
    Ok(Arc::new(FusedWindowExec::new(
        plan,
        operators::open,
        Arc::new(window),
        placement.clone(),
    )))
}
