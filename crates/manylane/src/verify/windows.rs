//! Makes plain DataFusion's windows follow manylane's: ties stay in the input's order, and a sliding frame of
//! floats owes nothing to the rows that have left it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::arrow::array::{ArrayRef, AsArray, Float64Array, UInt64Array};
use datafusion::arrow::datatypes::{DataType, Field, Float64Type};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, ColumnarValue, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::projection::ProjectionExpr;
use datafusion::physical_expr::{PhysicalSortExpr, ScalarFunctionExpr};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use manylane_common::Plan;

/// `plan`, with each sort that has no `LIMIT` breaking ties by arrival.
pub(super) fn with_stable_sorts(plan: Plan) -> Result<Plan> {
    let stabilise = |node: Plan| {
        let Some(sort) = node
            .downcast_ref::<SortExec>()
            .filter(|sort| sort.fetch().is_none())
        else {
            return Ok(Transformed::no(node));
        };
        let schema = node.schema();
        let columns = schema.fields().iter().enumerate().map(|(index, field)| {
            ProjectionExpr::new(Arc::new(Column::new(field.name(), index)), field.name())
        });
        let numbered =
            ProjectionExec::try_new(columns.clone().chain([arrival()]), sort.input().clone())?;
        let mut keys = sort.expr().clone();
        keys.push(PhysicalSortExpr::new_default(Arc::new(Column::new(
            "arrival",
            schema.fields().len(),
        ))));
        let stable = SortExec::new(keys, Arc::new(numbered))
            .with_preserve_partitioning(sort.preserve_partitioning());
        Ok(Transformed::yes(
            Arc::new(ProjectionExec::try_new(columns, Arc::new(stable))?) as Plan,
        ))
    };
    plan.transform_up(stabilise).data()
}

fn arrival() -> ProjectionExpr {
    let function = Arc::new(ScalarUDF::new_from_impl(ArrivalOrder(Signature::nullary(
        Volatility::Volatile,
    ))));
    let field = Arc::new(Field::new("arrival", DataType::UInt64, false));
    let call = ScalarFunctionExpr::new("arrival", function, Vec::new(), field, Arc::default());
    ProjectionExpr::new(Arc::new(call), "arrival")
}

/// A number that is higher for each row that it is asked for.
#[derive(Debug, PartialEq, Eq, Hash)]
struct ArrivalOrder(Signature);

impl ScalarUDFImpl for ArrivalOrder {
    fn name(&self) -> &str {
        "arrival"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::UInt64)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let rows = call.number_rows as u64;
        let first = NEXT.fetch_add(rows, Ordering::Relaxed);
        Ok(ColumnarValue::Array(Arc::new(
            UInt64Array::from_iter_values(first..first + rows),
        )))
    }
}

/// An aggregate from one `DOUBLE` to another, which is computed afresh for each sliding frame.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Recomputed(pub Arc<AggregateUDF>);

impl AggregateUDFImpl for Recomputed {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.0.return_type(arguments)
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.0.accumulator(arguments)
    }

    fn create_sliding_accumulator(
        &self,
        arguments: AccumulatorArgs,
    ) -> Result<Box<dyn Accumulator>> {
        let call = AggregateExprBuilder::new(self.0.clone(), arguments.exprs.to_vec());
        let call = call
            .schema(Arc::new(arguments.schema.clone()))
            .alias(arguments.name);
        Ok(Box::new(FrameAccumulator(call.build()?, VecDeque::new())))
    }
}

#[derive(Debug)]
struct FrameAccumulator(AggregateFunctionExpr, VecDeque<Option<f64>>);

impl Accumulator for FrameAccumulator {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.1.extend(values[0].as_primitive::<Float64Type>());
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.1.drain(..values[0].len());
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let mut whole = self.0.create_accumulator()?;
        whole.update_batch(&[Arc::new(self.1.iter().collect::<Float64Array>())])?;
        whole.evaluate()
    }

    fn size(&self) -> usize {
        size_of_val(self) + 16 * self.1.capacity()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        internal_err!("a window has no partial state")
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        internal_err!("a window has no partial state")
    }
}
