//! Corrects two faults of the aggregates in an unfused window, by a wrapper around their functions.
//!
//! DataFusion 55 subtracts the rows that leave a sliding frame, so a large float leaves its rounding behind in a sum, and
//! an infinity leaves NaN. And it takes the results of `min`, `max` and `count` to be in order, although NULLs come before
//! the first value and a sliding frame loses rows, and drops a sort by them. This module can go when both its tests fail.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef, SchemaRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, ReversedUDAF, Signature, WindowFunctionDefinition,
};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::window::{
    PlainAggregateWindowExpr, SlidingAggregateWindowExpr, WindowExpr,
};
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec, create_window_expr};
use manylane_common::Plan;
use manylane_functions::float::SlidingTotal;
use manylane_functions::number::Total;
use manylane_lower::AggregateKind;

use crate::plan::{has_filter, window_functions};

/// `node` with its aggregates wrapped, if it is a window that has any with these faults.
pub(super) fn corrected(node: &Plan) -> Result<Option<Plan>> {
    replace_functions(node, |call| {
        let adds_floats = *call.field().data_type() == DataType::Float64
            && !call.is_distinct()
            && Total::of(call.fun()).is_none();
        let total = match AggregateKind::of(call).ok()? {
            AggregateKind::Sum if adds_floats => Some(SlidingTotal::Sum),
            AggregateKind::Average if adds_floats => Some(SlidingTotal::Average),
            AggregateKind::Sum | AggregateKind::Count | AggregateKind::Min | AggregateKind::Max => {
                None
            }
            AggregateKind::Average
            | AggregateKind::Variance
            | AggregateKind::Covariance
            | AggregateKind::Median => return None,
        };
        let written = call.fun().clone();
        Some(Wrapper { written, total }.into())
    })
}

/// `node` without the wrappers, if it has any.
pub(super) fn as_written(node: &Plan) -> Result<Option<Plan>> {
    replace_functions(node, |call| {
        Some(
            call.fun()
                .inner()
                .downcast_ref::<Wrapper>()?
                .written
                .clone(),
        )
    })
}

fn replace_functions(
    node: &Plan,
    replacement: impl Fn(&AggregateFunctionExpr) -> Option<AggregateUDF>,
) -> Result<Option<Plan>> {
    let Some(written) = window_functions(node) else {
        return Ok(None);
    };
    let (input, mut calls) = (node.children()[0].clone(), written.to_vec());
    for call in &mut calls {
        let any = call.as_any();
        let plain = (any.downcast_ref()).map(PlainAggregateWindowExpr::get_aggregate_expr);
        let sliding = (any.downcast_ref()).map(SlidingAggregateWindowExpr::get_aggregate_expr);
        // The logical plan has made the `FILTER` of these functions part of their argument.
        if let Some(aggregate) = plain.or(sliding)
            && let Some(function) = replacement(aggregate)
            && !has_filter(&**call)
        {
            *call = with_function(&**call, aggregate, function, input.schema())?;
        }
    }
    if (calls.iter().zip(written)).all(|(new, old)| Arc::ptr_eq(new, old)) {
        return Ok(None);
    }
    let bounded = node.downcast_ref::<BoundedWindowAggExec>();
    let keys = (bounded.map(BoundedWindowAggExec::partition_keys))
        .or_else(|| node.downcast_ref().map(WindowAggExec::partition_keys));
    let is_split = keys.is_some_and(|keys| !keys.is_empty());
    Ok(Some(match bounded {
        Some(window) => {
            let mode = window.input_order_mode.clone();
            Arc::new(BoundedWindowAggExec::try_new(calls, input, mode, is_split)?)
        }
        None => Arc::new(WindowAggExec::try_new(calls, input, is_split)?),
    }))
}

fn with_function(
    call: &dyn WindowExpr,
    aggregate: &AggregateFunctionExpr,
    function: AggregateUDF,
    schema: SchemaRef,
) -> Result<Arc<dyn WindowExpr>> {
    create_window_expr(
        &WindowFunctionDefinition::AggregateUDF(Arc::new(function)),
        call.name().to_owned(),
        &aggregate.expressions(),
        call.partition_by(),
        call.order_by(),
        call.get_window_frame().clone(),
        schema,
        aggregate.ignore_nulls(),
        aggregate.is_distinct(),
        None,
    )
}

/// An aggregate that promises no order, and that slides by its `total` if it has one.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Wrapper {
    written: AggregateUDF,
    total: Option<SlidingTotal>,
}

impl AggregateUDFImpl for Wrapper {
    fn name(&self) -> &str {
        self.written.name()
    }

    fn signature(&self) -> &Signature {
        self.written.signature()
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.written.return_type(arguments)
    }

    fn return_field(&self, arguments: &[FieldRef]) -> Result<FieldRef> {
        self.written.return_field(arguments)
    }

    fn is_nullable(&self) -> bool {
        self.written.is_nullable()
    }

    fn default_value(&self, ty: &DataType) -> Result<ScalarValue> {
        self.written.default_value(ty)
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.written.accumulator(call)
    }

    fn create_sliding_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        match self.total {
            Some(total) if *call.expr_fields[0].data_type() == DataType::Float64 => {
                Ok(total.accumulator())
            }
            _ => self.written.create_sliding_accumulator(call),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::upstream::stock::{MENDED, context, first_column};

    #[tokio::test]
    async fn datafusion_subtracts_from_a_sliding_sum() {
        let sql = "SELECT sum(x) OVER (ORDER BY id ROWS 1 PRECEDING)
                   FROM (VALUES (1, 1e20), (2, 1.0), (3, 1.0)) AS t(id, x)";
        assert_ne!(first_column(&context(), sql).await[2], "2.0", "{MENDED}");
    }

    #[tokio::test]
    async fn datafusion_takes_a_running_maximum_for_sorted() {
        let sql =
            "SELECT max(x) OVER (ORDER BY id) AS most FROM (VALUES (1, NULL), (2, 5)) AS t(id, x)
                   ORDER BY most NULLS LAST";
        assert_eq!(first_column(&context(), sql).await, ["", "5"], "{MENDED}");
    }
}
