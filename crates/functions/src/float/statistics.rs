//! The aggregates that are functions of [`Moments`], with PostgreSQL's answers for one row, constants and NaN.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::all_default_aggregate_functions;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Documentation, EmitTo, GroupsAccumulator,
    Signature, Volatility,
};

use super::NormalForm;
use super::moments::Moments;
use super::sliding::{SlidingAccumulator, Summarised, Summary};

/// An aggregate of one `DOUBLE` or two. It has the name of DataFusion's, whose place it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "each is named as in SQL")]
pub enum Statistic {
    VarSamp,
    VarPop,
    StddevSamp,
    StddevPop,
    CovarSamp,
    CovarPop,
    Corr,
    RegrCount,
    RegrAvgx,
    RegrAvgy,
    RegrSxx,
    RegrSyy,
    RegrSxy,
    RegrSlope,
    RegrIntercept,
    RegrR2,
}

use Statistic::*;

impl Statistic {
    /// All of them.
    pub const ALL: [Self; 16] = [
        VarSamp,
        VarPop,
        StddevSamp,
        StddevPop,
        CovarSamp,
        CovarPop,
        Corr,
        RegrCount,
        RegrAvgx,
        RegrAvgy,
        RegrSxx,
        RegrSyy,
        RegrSxy,
        RegrSlope,
        RegrIntercept,
        RegrR2,
    ];

    /// Which of these `function` is, if any.
    pub fn of(function: &AggregateUDF) -> Option<Self> {
        function.inner().downcast_ref().copied()
    }

    /// What takes the place of `function`, if that is one of DataFusion's.
    pub fn replacing(function: &AggregateUDF) -> Option<Self> {
        let ours = (Self::ALL.into_iter()).find(|ours| ours.name() == function.name())?;
        (*ours.builtin()? == *function).then_some(ours)
    }

    /// As a function for a plan.
    pub fn udaf(self) -> Arc<AggregateUDF> {
        Arc::new(self.into())
    }

    fn builtin(self) -> Option<&'static AggregateUDF> {
        static BUILTINS: LazyLock<Vec<Arc<AggregateUDF>>> =
            LazyLock::new(all_default_aggregate_functions);
        let mut all = BUILTINS.iter().map(Arc::as_ref);
        all.find(|known| known.name() == self.name())
    }

    /// The number of its arguments.
    pub fn arity(self) -> usize {
        match self {
            VarSamp | VarPop | StddevSamp | StddevPop => 1,
            _ => 2,
        }
    }

    /// How many of the [`Moments::FIELDS`] it keeps.
    fn fields(self) -> usize {
        [2, 5][self.arity() - 1]
    }

    fn value(self, m: Moments) -> Option<f64> {
        let is_sample = matches!(self, VarSamp | StddevSamp | CovarSamp);
        let count = m.count.checked_sub(is_sample.into()).filter(|&n| n > 0)? as f64;
        let xx = if m.mean_x.is_finite() { m.xx } else { f64::NAN };
        // One root is exact where the variables are the same, but the product may overflow.
        let spreads = || match xx * m.yy {
            product if product.is_normal() => product.sqrt(),
            _ => xx.sqrt() * m.yy.sqrt(),
        };
        Some(match self {
            VarSamp | VarPop => xx / count,
            StddevSamp | StddevPop => (xx / count).sqrt(),
            CovarSamp | CovarPop => m.xy / count,
            RegrCount => count,
            RegrAvgx => m.mean_x,
            RegrAvgy => m.mean_y,
            RegrSxx => xx,
            RegrSyy => m.yy,
            RegrSxy => m.xy,
            _ if xx == 0.0 => return None,
            RegrSlope => m.xy / xx,
            RegrIntercept => m.mean_y - m.xy / xx * m.mean_x,
            Corr if m.yy == 0.0 => return None,
            RegrR2 if m.yy == 0.0 => 1.0,
            Corr => (m.xy / spreads()).clamp(-1.0, 1.0),
            RegrR2 => (m.xy / xx * (m.xy / m.yy)).clamp(0.0, 1.0),
        })
    }
}

impl Summarised for Statistic {
    type Summary = Moments;

    fn rows(arguments: &[ArrayRef]) -> impl Iterator<Item = Moments> {
        Moments::of_rows(arguments)
    }

    fn finish(&self, moments: Moments) -> ScalarValue {
        match self {
            RegrCount => ScalarValue::from(moments.count as i64),
            _ => ScalarValue::Float64(self.value(moments)),
        }
    }
}

impl AggregateUDFImpl for Statistic {
    fn name(&self) -> &str {
        match self {
            VarSamp => "var",
            VarPop => "var_pop",
            StddevSamp => "stddev",
            StddevPop => "stddev_pop",
            CovarSamp => "covar_samp",
            CovarPop => "covar_pop",
            Corr => "corr",
            RegrCount => "regr_count",
            RegrAvgx => "regr_avgx",
            RegrAvgy => "regr_avgy",
            RegrSxx => "regr_sxx",
            RegrSyy => "regr_syy",
            RegrSxy => "regr_sxy",
            RegrSlope => "regr_slope",
            RegrIntercept => "regr_intercept",
            RegrR2 => "regr_r2",
        }
    }

    fn aliases(&self) -> &[String] {
        static OF_VARIANCE: LazyLock<[String; 3]> =
            LazyLock::new(|| ["var_sample", "var_samp", "variance"].map(str::to_owned));
        match self {
            VarSamp => &*OF_VARIANCE,
            _ => self.builtin().map_or(&[], AggregateUDF::aliases),
        }
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.builtin()?.documentation()
    }

    fn signature(&self) -> &Signature {
        static BY_ARITY: LazyLock<[Signature; 2]> = LazyLock::new(|| {
            [1, 2].map(|n| Signature::exact(vec![DataType::Float64; n], Volatility::Immutable))
        });
        &BY_ARITY[self.arity() - 1]
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.finish(Moments::default()).data_type())
    }

    fn is_nullable(&self) -> bool {
        *self != RegrCount
    }

    fn default_value(&self, _: &DataType) -> Result<ScalarValue> {
        Ok(self.finish(Moments::default()))
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let field = |name, ty| Arc::new(Field::new(format_state_name(call.name, name), ty, true));
        if call.is_distinct {
            let list = |&name| field(name, DataType::new_list(DataType::Float64, true));
            return Ok(["y", "x"][2 - self.arity()..].iter().map(list).collect());
        }
        let moments = Moments::FIELDS[..self.fields()].iter();
        let moments = moments.map(|name| field(name, DataType::Float64));
        let count = std::iter::once(field("count", DataType::UInt64));
        Ok(count.chain(moments).collect())
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(match call.is_distinct {
            true => Box::new(DistinctRows(*self, BTreeSet::new())),
            false => Box::new(Whole(*self, Moments::default())),
        })
    }

    fn create_sliding_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        match call.is_distinct {
            true => self.accumulator(call),
            false => Ok(SlidingAccumulator::boxed(*self)),
        }
    }

    fn groups_accumulator_supported(&self, call: AccumulatorArgs) -> bool {
        !call.is_distinct
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Groups(*self, Vec::new())))
    }
}

#[derive(Debug)]
struct Whole(Statistic, Moments);

impl Accumulator for Whole {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.1 = Moments::of_rows(values).fold(self.1, Moments::merge);
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.1 = Moments::of_states(states).fold(self.1, Moments::merge);
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.0.finish(self.1))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let columns = Moments::states(&[self.1], self.0.fields()).into_iter();
        (columns.map(|column| ScalarValue::try_from_array(&column, 0))).collect()
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}

struct Groups(Statistic, Vec<Moments>);

impl Groups {
    fn add(&mut self, rows: impl Iterator<Item = Moments>, groups: &[usize], count: usize) {
        self.1.resize(count, Moments::default());
        for (row, &group) in rows.zip(groups) {
            self.1[group] = self.1[group].merge(row);
        }
    }
}

/// The moments of each row, and none for one that `filter` does not take.
fn filtered(values: &[ArrayRef], filter: Option<&BooleanArray>) -> impl Iterator<Item = Moments> {
    let keep = move |(row, moments)| match filter {
        Some(filter) if filter.is_null(row) || !filter.value(row) => Moments::default(),
        _ => moments,
    };
    Moments::of_rows(values).enumerate().map(keep)
}

impl GroupsAccumulator for Groups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.add(filtered(values, filter), groups, count);
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.add(Moments::of_states(states), groups, count);
        Ok(())
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        let all = emit_to.take_needed(&mut self.1).into_iter();
        Ok(match self.0 {
            RegrCount => Arc::new(Int64Array::from_iter_values(all.map(|m| m.count as i64))),
            statistic => Arc::new(Float64Array::from_iter(all.map(|m| statistic.value(m)))),
        })
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        let all = emit_to.take_needed(&mut self.1);
        Ok(Moments::states(&all, self.0.fields()))
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        let all: Vec<_> = filtered(values, filter).collect();
        Ok(Moments::states(&all, self.0.fields()))
    }

    fn size(&self) -> usize {
        self.1.capacity() * size_of::<Moments>()
    }
}

/// The bits of each distinct `y` and `x`. Its partial state is a list for each argument.
#[derive(Debug)]
struct DistinctRows(Statistic, BTreeSet<[u64; 2]>);

impl Accumulator for DistinctRows {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let keys = values.iter().map(|values| NormalForm::Key.apply(values));
        let keys = keys.collect::<Result<Vec<_>>>()?;
        let rows = Moments::of_rows(&keys).filter(|row| row.count > 0);
        (self.1).extend(rows.map(|row| [row.mean_y, row.mean_x].map(f64::to_bits)));
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        for row in (0..states[0].len()).filter(|&row| states[0].is_valid(row)) {
            let lists = states.iter().map(|lists| lists.as_list::<i32>().value(row));
            self.update_batch(&lists.collect::<Vec<_>>())?;
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let rows = self.1.iter().map(|bits| bits.map(f64::from_bits));
        let rows = rows.map(|[y, x]| Moments::of(y, x));
        Ok(self.0.finish(rows.fold(Moments::default(), Moments::merge)))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let list = |at: usize| {
            let values = self.1.iter().map(|bits| f64::from_bits(bits[at]));
            let values = Arc::new(Float64Array::from_iter_values(values));
            SingleRowListArrayBuilder::new(values).build_list_scalar()
        };
        Ok((0..self.0.arity()).map(list).collect())
    }

    fn size(&self) -> usize {
        size_of::<Self>() + 2 * self.1.len() * size_of::<[u64; 2]>()
    }
}
