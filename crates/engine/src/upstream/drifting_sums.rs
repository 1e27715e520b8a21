//! Keeps an unfused sliding `sum` or `avg` of floats from drifting.
//!
//! DataFusion 55 subtracts the rows that leave the frame, so a large one leaves its rounding behind, and an infinity
//! leaves NaN. This module can go when the test `datafusion_subtracts_from_a_sliding_sum` fails.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::Result;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::window::{SlidingAggregateWindowExpr, WindowExpr};
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use manylane_common::Plan;
use manylane_functions::float::SlidingTotal;
use manylane_lower::AggregateKind;

use crate::plan::{has_filter, window_functions};

/// `node` with sums that subtract nothing, if it is a window that has others.
pub(super) fn without_drift(node: &Plan) -> Result<Option<Plan>> {
    let Some(calls) = window_functions(node) else {
        return Ok(None);
    };
    let input = node.children()[0].clone();
    let replaced = calls
        .iter()
        .map(|call| replacement(&**call, input.schema()));
    let replaced = replaced.collect::<Result<Vec<_>>>()?;
    if replaced.iter().all(Option::is_none) {
        return Ok(None);
    }
    let calls = (replaced.into_iter().zip(calls)).map(|(new, old)| new.unwrap_or(old.clone()));
    let bounded = node.downcast_ref::<BoundedWindowAggExec>();
    let keys = (bounded.map(BoundedWindowAggExec::partition_keys))
        .or_else(|| node.downcast_ref().map(WindowAggExec::partition_keys));
    let (calls, is_split) = (calls.collect(), keys.is_some_and(|keys| !keys.is_empty()));
    Ok(Some(match bounded {
        Some(window) => {
            let mode = window.input_order_mode.clone();
            Arc::new(BoundedWindowAggExec::try_new(calls, input, mode, is_split)?)
        }
        None => Arc::new(WindowAggExec::try_new(calls, input, is_split)?),
    }))
}

/// The logical plan has made the `FILTER` of such a call part of its argument.
fn replacement(call: &dyn WindowExpr, schema: SchemaRef) -> Result<Option<Arc<dyn WindowExpr>>> {
    let Some(aggregate) = (call.as_any().downcast_ref())
        .map(SlidingAggregateWindowExpr::get_aggregate_expr)
        .filter(|aggregate| !aggregate.is_distinct())
    else {
        return Ok(None);
    };
    let total = match AggregateKind::of(aggregate) {
        Ok(AggregateKind::Sum) => SlidingTotal::Sum,
        Ok(AggregateKind::Average) => SlidingTotal::Average,
        _ => return Ok(None),
    };
    let terms = aggregate.expressions();
    if terms[0].data_type(&schema)? != DataType::Float64 || has_filter(call) {
        return Ok(None);
    }
    let ours = AggregateExprBuilder::new(Arc::new(total.into()), terms);
    Ok(Some(Arc::new(SlidingAggregateWindowExpr::new(
        Arc::new(ours.schema(schema).alias(aggregate.name()).build()?),
        call.partition_by(),
        call.order_by(),
        call.get_window_frame().clone(),
        None,
    ))))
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
}
