//! `percentile_cont`, which interpolates exactly.
//!
//! DataFusion 55 cuts the weight of the upper value to six digits. Its accumulators still gather the values, and only
//! the last step is done here.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array};
use datafusion::arrow::datatypes::{DataType, FieldRef, Float64Type};
use datafusion::common::{Result, ScalarValue, plan_err};
use datafusion::functions_aggregate::percentile_cont::percentile_cont_udaf;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature, Volatility,
};
use datafusion::physical_expr::expressions::Literal;

/// The aggregate, which takes a `DOUBLE` and a literal fraction.
pub fn percentile() -> Arc<AggregateUDF> {
    Arc::new(Percentile.into())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Percentile;

impl AggregateUDFImpl for Percentile {
    fn name(&self) -> &str {
        "percentile_cont"
    }

    fn signature(&self) -> &Signature {
        static DOUBLES: LazyLock<Signature> =
            LazyLock::new(|| Signature::exact(vec![DataType::Float64; 2], Volatility::Immutable));
        &DOUBLES
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Float64)
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        percentile_cont_udaf().state_fields(call)
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let position = Position::of(&call)?;
        let values = percentile_cont_udaf().accumulator(call)?;
        Ok(Box::new(Interpolating { values, position }))
    }

    fn groups_accumulator_supported(&self, call: AccumulatorArgs) -> bool {
        percentile_cont_udaf().groups_accumulator_supported(call)
    }

    fn create_groups_accumulator(
        &self,
        call: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        let position = Position::of(&call)?;
        let values = percentile_cont_udaf().create_groups_accumulator(call)?;
        Ok(Box::new(Interpolating { values, position }))
    }

    fn supports_within_group_clause(&self) -> bool {
        true
    }
}

/// How far through the sorted values a percentile lies.
#[derive(Clone, Copy, Debug)]
struct Position {
    fraction: f64,
    is_descending: bool,
    /// Whether equal values count once.
    is_distinct: bool,
}

impl Position {
    fn of(call: &AccumulatorArgs) -> Result<Self> {
        let order = call.order_bys.first();
        match call.exprs[1].downcast_ref().map(Literal::value) {
            Some(&ScalarValue::Float64(Some(fraction @ 0.0..=1.0))) => Ok(Self {
                fraction,
                is_distinct: call.is_distinct,
                is_descending: order.is_some_and(|key| key.options.descending),
            }),
            _ => plan_err!("the fraction of percentile_cont must be a constant from 0 to 1"),
        }
    }

    fn value_in(self, values: &[f64]) -> Option<f64> {
        let index = self.fraction * values.len().checked_sub(1)? as f64;
        let one_nan = |&x: &f64| if x.is_nan() { f64::NAN } else { x };
        let mut values: Vec<f64> = values.iter().map(one_nan).collect();
        let order = |a: &f64, b: &f64| match self.is_descending {
            true => b.total_cmp(a),
            false => a.total_cmp(b),
        };
        let (_, &mut first, later) = values.select_nth_unstable_by(index as usize, order);
        Some(match index.fract() {
            0.0 => first,
            weight => first + (later.iter().copied().min_by(order)? - first) * weight,
        })
    }

    /// The percentile of each of `lists`.
    fn values_in(self, lists: &ArrayRef) -> ArrayRef {
        let lists = lists.as_list::<i32>();
        let values = lists.values().as_primitive::<Float64Type>().values();
        let spans = lists.value_offsets().windows(2);
        let each = spans.map(|span| self.value_in(&values[span[0] as usize..span[1] as usize]));
        Arc::new(each.collect::<Float64Array>())
    }
}

/// DataFusion's accumulator, whose state is a list of the values, with our last step.
#[derive(Debug)]
struct Interpolating<T> {
    values: T,
    position: Position,
}

impl Accumulator for Interpolating<Box<dyn Accumulator>> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.values.update_batch(values)
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.values.retract_batch(values)
    }

    fn supports_retract_batch(&self) -> bool {
        self.values.supports_retract_batch()
    }

    /// DataFusion's reads only the first row.
    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        (0..states[0].len()).try_for_each(|row| self.values.merge_batch(&[states[0].slice(row, 1)]))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.values.state()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let list = self.values.state()?[0].to_array()?;
        let result = ScalarValue::try_from_array(&self.position.values_in(&list), 0);
        // Giving its state empties an accumulator, unless it is of distinct values, and a window goes on with it.
        if !self.position.is_distinct {
            self.values.merge_batch(&[list])?;
        }
        result
    }

    fn size(&self) -> usize {
        self.values.size()
    }
}

impl GroupsAccumulator for Interpolating<Box<dyn GroupsAccumulator>> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        len: usize,
    ) -> Result<()> {
        self.values.update_batch(values, groups, filter, len)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], len: usize) -> Result<()> {
        self.values.merge_batch(states, groups, len)
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        self.values.convert_to_state(values, filter)
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        self.values.state(emit_to)
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        Ok(self.position.values_in(&self.values.state(emit_to)?[0]))
    }

    fn size(&self) -> usize {
        self.values.size()
    }
}
