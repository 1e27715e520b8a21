//! Lets `sum` and `avg` be planned on intervals too, which DataFusion's `avg` refuses.
//!
//! Until the type of its terms is settled, each call has a stand-in for its function.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::{DataType, IntervalUnit};
use datafusion::common::{Result, internal_err};
use datafusion::functions_aggregate::average::avg_udaf;
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::planner::{
    ExprPlanner, PlannerResult, RawAggregateExpr, RawWindowExpr,
};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility, WindowFunctionDefinition,
};
use manylane_common::types::refuse;
use manylane_functions::number::Total;
use manylane_functions::time::is_interval;

#[derive(Debug, PartialEq, Eq, Hash)]
struct AnyTotal(Total);

fn builtin(total: Total) -> Arc<AggregateUDF> {
    match total {
        Total::Sum => sum_udaf(),
        Total::Average => avg_udaf(),
    }
}

/// What `function` computes, if it is DataFusion's `sum` or `avg`, ours, or a stand-in.
fn total_of(function: &AggregateUDF) -> Option<Total> {
    let stand_in = function
        .inner()
        .downcast_ref()
        .map(|AnyTotal(total)| *total);
    let mut totals = [Total::Sum, Total::Average].into_iter();
    (stand_in.or(Total::of(function)))
        .or_else(|| totals.find(|total| *builtin(*total) == *function))
}

/// The form of `function` for `terms`, if it is a `sum` or an `avg` of numbers.
pub(super) fn for_terms(function: &AggregateUDF, terms: &DataType) -> Option<Arc<AggregateUDF>> {
    let total = total_of(function).filter(|_| !is_interval(terms))?;
    Some(if total.takes(terms) {
        total.udaf()
    } else {
        builtin(total)
    })
}

impl AggregateUDFImpl for AnyTotal {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        static ONE: LazyLock<Signature> =
            LazyLock::new(|| Signature::any(1, Volatility::Immutable));
        &ONE
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        match &types[0] {
            DataType::Dictionary(_, values) => self.return_type(&[(**values).clone()]),
            ty if is_interval(ty) => Ok(DataType::Interval(IntervalUnit::MonthDayNano)),
            ty if self.0.takes(ty) => self.0.return_type(types),
            ty if ty.is_numeric() || ty.is_null() => Ok(DataType::Float64),
            _ => refuse(self.name(), "a number or an interval", types),
        }
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        internal_err!("this {} has not been analysed", self.name())
    }
}

/// Puts in the stand-ins.
#[derive(Debug)]
pub(super) struct PlanTotals;

fn stand_in(function: &mut Arc<AggregateUDF>) {
    if let Some(total) = total_of(function) {
        *function = Arc::new(AnyTotal(total).into());
    }
}

impl ExprPlanner for PlanTotals {
    fn plan_aggregate(
        &self,
        mut call: RawAggregateExpr,
    ) -> Result<PlannerResult<RawAggregateExpr>> {
        stand_in(&mut call.func);
        Ok(PlannerResult::Original(call))
    }

    fn plan_window(&self, mut call: RawWindowExpr) -> Result<PlannerResult<RawWindowExpr>> {
        if let WindowFunctionDefinition::AggregateUDF(function) = &mut call.func_def {
            stand_in(function);
        }
        Ok(PlannerResult::Original(call))
    }
}
