//! `min` and `max` of a group's floats, in the order that kernels use: NaN is the greatest.
//!
//! DataFusion 55's grouped accumulators start from the least or greatest finite number, and compare by
//! `partial_cmp`. So `max` of `-inf` is finite, and NaN and the sign of zero depend on the order of the
//! rows. They would undo in the final stage what a kernel has found. See
//! <https://github.com/apache/datafusion/issues/24432>.
//!
//! The test `datafusion_still_loses_infinity_and_nan` says when this module can go. Unlike a plain
//! total order, it also takes a negative NaN for a positive one.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array};
use datafusion::arrow::compute::{cast, not, nullif, prep_null_mask_filter};
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature, Volatility,
};
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_plan::aggregates::AggregateExec;
use manylane_common::Plan;

/// The replacement for DataFusion's `min` or `max`, under the same name.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct FloatExtreme {
    is_max: bool,
    signature: Signature,
}

impl FloatExtreme {
    pub(crate) fn udaf(is_max: bool) -> Arc<AggregateUDF> {
        static BOTH: LazyLock<[Arc<AggregateUDF>; 2]> = LazyLock::new(|| {
            [false, true].map(|is_max| {
                let signature = Signature::any(1, Volatility::Immutable);
                Arc::new(AggregateUDF::new_from_impl(FloatExtreme {
                    is_max,
                    signature,
                }))
            })
        });
        BOTH[usize::from(is_max)].clone()
    }

    /// What stands in for `function` where its result has the type `ty`.
    pub fn replacing(function: &AggregateUDF, ty: &DataType) -> Option<Arc<AggregateUDF>> {
        let is_max = *function == *max_udaf();
        let is_float = matches!(ty, DataType::Float32 | DataType::Float64);
        (is_float && (is_max || *function == *min_udaf())).then(|| Self::udaf(is_max))
    }

    fn extremes(&self, arguments: &AccumulatorArgs) -> Extremes {
        Extremes {
            is_max: self.is_max,
            ty: arguments.return_type().clone(),
            values: Vec::new(),
        }
    }
}

/// `node` with these in place of DataFusion's, if it is an aggregate of groups that has any.
pub fn replace(node: &Plan) -> Result<Option<Plan>> {
    let Some(aggregate) = node.downcast_ref::<AggregateExec>() else {
        return Ok(None);
    };
    let ours = |call: &AggregateFunctionExpr| {
        FloatExtreme::replacing(call.fun(), call.field().data_type())
    };
    let calls = aggregate.aggr_expr();
    if aggregate.group_expr().is_true_no_grouping() || calls.iter().all(|call| ours(call).is_none())
    {
        return Ok(None);
    }
    let calls = calls.iter().map(|call| match ours(call) {
        Some(function) => AggregateExprBuilder::new(function, call.expressions())
            .schema(aggregate.input_schema())
            .alias(call.name())
            .build()
            .map(Arc::new),
        None => Ok(call.clone()),
    });
    let calls = calls.collect::<Result<Vec<_>>>()?;
    Ok(Some(Arc::new(aggregate.with_new_aggr_exprs(calls))))
}

impl AggregateUDFImpl for FloatExtreme {
    fn name(&self) -> &str {
        if self.is_max { "max" } else { "min" }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(self.extremes(&arguments)))
    }

    fn groups_accumulator_supported(&self, _arguments: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(
        &self,
        arguments: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(self.extremes(&arguments)))
    }
}

#[derive(Debug)]
struct Extremes {
    is_max: bool,
    ty: DataType,
    values: Vec<Option<f64>>,
}

/// `values`, with NULL in the rows that `filter` does not take.
fn filtered(values: &ArrayRef, filter: Option<&BooleanArray>) -> Result<ArrayRef> {
    Ok(match filter {
        Some(filter) if filter.null_count() > 0 => {
            nullif(values, &not(&prep_null_mask_filter(filter))?)?
        }
        Some(filter) => nullif(values, &not(filter)?)?,
        None => values.clone(),
    })
}

impl GroupsAccumulator for Extremes {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> Result<()> {
        self.values.resize(group_count, None);
        let values = cast(&filtered(&values[0], filter)?, &DataType::Float64)?;
        for (value, &group) in values.as_primitive::<Float64Type>().iter().zip(groups) {
            let value = value.map(|value| if value.is_nan() { f64::NAN } else { value });
            let held = &mut self.values[group];
            let beats = |(value, held): (f64, f64)| value.total_cmp(&held).is_gt() == self.is_max;
            if held.is_none() || value.zip(*held).is_some_and(beats) {
                *held = value;
            }
        }
        Ok(())
    }

    fn merge_batch(
        &mut self,
        states: &[ArrayRef],
        groups: &[usize],
        group_count: usize,
    ) -> Result<()> {
        GroupsAccumulator::update_batch(self, states, groups, None, group_count)
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        let values = Float64Array::from(emit_to.take_needed(&mut self.values));
        Ok(cast(&values, &self.ty)?)
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![GroupsAccumulator::evaluate(self, emit_to)?])
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        Ok(vec![filtered(&values[0], filter)?])
    }

    fn size(&self) -> usize {
        self.values.capacity() * size_of::<Option<f64>>()
    }
}

/// As the only group, for the stages of an aggregate that take them one at a time.
impl Accumulator for Extremes {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        GroupsAccumulator::update_batch(self, values, &vec![0; values[0].len()], None, 1)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        Accumulator::update_batch(self, states)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::Float64(self.values.first().copied().flatten()).cast_to(&self.ty)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![Accumulator::evaluate(self)?])
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::datatypes::{Field, Schema};
    use datafusion::physical_expr::expressions::col;

    use super::*;

    /// The results for the groups `[-inf]` and `[NaN, 1]`.
    fn maxima(function: Arc<AggregateUDF>) -> Vec<String> {
        let schema = Arc::new(Schema::new(vec![Field::new("x", DataType::Float64, true)]));
        let call = AggregateExprBuilder::new(function, vec![col("x", &schema).unwrap()]);
        let call = call.schema(schema).alias("max").build().unwrap();
        let values: ArrayRef = Arc::new(Float64Array::from(vec![f64::NEG_INFINITY, f64::NAN, 1.0]));
        let mut groups = call.create_groups_accumulator().unwrap();
        groups.update_batch(&[values], &[0, 1, 1], None, 2).unwrap();
        let maxima = groups.evaluate(EmitTo::All).unwrap();
        let maxima = maxima.as_primitive::<Float64Type>().values();
        maxima.iter().map(f64::to_string).collect()
    }

    #[test]
    fn datafusion_still_loses_infinity_and_nan() {
        let right = ["-inf", "NaN"];
        assert_eq!(maxima(FloatExtreme::udaf(true)), right);
        assert_ne!(
            maxima(max_udaf()),
            right,
            "DataFusion has mended this: remove this module"
        );
    }
}
