//! Makes DataFusion's sorts keep ties in the order of their input, as those of kernels do.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::arrow::array::UInt64Array;
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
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
