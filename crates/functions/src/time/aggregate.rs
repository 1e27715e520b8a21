//! `min`, `max`, `sum` and `avg` of intervals.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Int64Type, IntervalMonthDayNano};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility,
};

use super::INTERVAL;
use super::arithmetic::{interval_span, scaled};
use super::values::{interval, intervals, parts};

/// An aggregate of intervals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum IntervalAggregate {
    /// The shortest.
    Min,
    /// The longest.
    Max,
    /// The sums of the months, of the days and of the times.
    Sum,
    /// That over the count.
    Avg,
}

impl IntervalAggregate {
    /// Each of them.
    pub const ALL: [Self; 4] = [Self::Min, Self::Max, Self::Sum, Self::Avg];

    /// As DataFusion takes it.
    pub fn udaf(self) -> Arc<AggregateUDF> {
        Arc::new(self.into())
    }
}

impl AggregateUDFImpl for IntervalAggregate {
    fn name(&self) -> &str {
        match self {
            Self::Min => "interval_min",
            Self::Max => "interval_max",
            Self::Sum => "interval_sum",
            Self::Avg => "interval_avg",
        }
    }

    fn signature(&self) -> &Signature {
        static ONE: LazyLock<Signature> =
            LazyLock::new(|| Signature::exact(vec![INTERVAL], Volatility::Immutable));
        &ONE
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(INTERVAL)
    }

    fn state_fields(&self, state: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        let field = |part, ty| Arc::new(Field::new(format!("{}[{part}]", state.name), ty, true));
        Ok(match self {
            Self::Min | Self::Max => vec![field("value", INTERVAL)],
            _ if state.is_distinct => vec![field("values", DataType::new_list(INTERVAL, true))],
            _ => vec![field("sum", INTERVAL), field("count", DataType::Int64)],
        })
    }

    fn accumulator(&self, call: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        let total = Total {
            is_mean: *self == Self::Avg,
            ..Total::default()
        };
        Ok(match self {
            Self::Min | Self::Max => Box::new(Extreme::new(*self, false)),
            _ if call.is_distinct => Box::new(DistinctTotal(total, Default::default())),
            _ => Box::new(total),
        })
    }

    fn create_sliding_accumulator(
        &self,
        call: AccumulatorArgs<'_>,
    ) -> Result<Box<dyn Accumulator>> {
        match self {
            Self::Min | Self::Max => Ok(Box::new(Extreme::new(*self, true))),
            _ => self.accumulator(call),
        }
    }
}

#[derive(Debug)]
struct Extreme {
    /// 1 for the longest, and -1 for the shortest.
    sign: i128,
    slides: bool,
    /// The best first. In a frame that slides, those follow that would be the best once it has left.
    candidates: VecDeque<IntervalMonthDayNano>,
}

impl Extreme {
    fn new(kind: IntervalAggregate, slides: bool) -> Self {
        Self {
            sign: if kind == IntervalAggregate::Max {
                1
            } else {
                -1
            },
            slides,
            candidates: VecDeque::new(),
        }
    }
}

impl Accumulator for Extreme {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        // The parts decide between equal intervals, so that the order of the rows does not.
        let rank = |value| (self.sign * interval_span(value), value);
        for value in intervals(&columns[0])?.iter().flatten() {
            while (self.candidates.back()).is_some_and(|&last| rank(last) < rank(value)) {
                self.candidates.pop_back();
            }
            if self.slides || self.candidates.is_empty() {
                self.candidates.push_back(value);
            }
        }
        Ok(())
    }

    fn retract_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        for value in intervals(&columns[0])?.iter().flatten() {
            if self.candidates.front() == Some(&value) {
                self.candidates.pop_front();
            }
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        self.slides
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(ScalarValue::IntervalMonthDayNano(
            self.candidates.front().copied(),
        ))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.candidates.capacity() * size_of::<IntervalMonthDayNano>()
    }
}

#[derive(Debug, Default)]
struct Total {
    is_mean: bool,
    sums: [i128; 3],
    count: i64,
}

impl Total {
    fn add(&mut self, value: IntervalMonthDayNano, sign: i64) {
        for (sum, part) in self.sums.iter_mut().zip(parts(value)) {
            *sum += i128::from(sign) * part;
        }
        self.count += sign;
    }

    fn add_all(&mut self, column: &ArrayRef, sign: i64) -> Result<()> {
        (intervals(column)?.iter().flatten()).for_each(|value| self.add(value, sign));
        Ok(())
    }

    fn sum(&self) -> Result<IntervalMonthDayNano> {
        interval(self.sums[0], self.sums[1], self.sums[2])
    }
}

impl Accumulator for Total {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        self.add_all(&columns[0], 1)
    }

    fn retract_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        self.add_all(&columns[0], -1)
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(ScalarValue::IntervalMonthDayNano(match self.count {
            0 => None,
            count if self.is_mean => Some(scaled(self.sums, |part| part / count as f64)?),
            _ => Some(self.sum()?),
        }))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let sum = ScalarValue::IntervalMonthDayNano(Some(self.sum()?));
        Ok(vec![sum, self.count.into()])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let more: i64 = states[1].as_primitive::<Int64Type>().iter().flatten().sum();
        let count = self.count + more;
        self.add_all(&states[0], 1)?;
        self.count = count;
        Ok(())
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}

/// A total of the first interval of each length.
#[derive(Debug)]
struct DistinctTotal(Total, HashMap<i128, IntervalMonthDayNano>);

impl Accumulator for DistinctTotal {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        for value in intervals(&columns[0])?.iter().flatten() {
            if let Entry::Vacant(entry) = self.1.entry(interval_span(value)) {
                self.0.add(*entry.insert(value), 1);
            }
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.0.evaluate()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let scalar = |value: &_| ScalarValue::IntervalMonthDayNano(Some(*value));
        let values: Vec<_> = self.1.values().map(scalar).collect();
        Ok(vec![ScalarValue::List(ScalarValue::new_list_nullable(
            &values, &INTERVAL,
        ))])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let mut lists = states[0].as_list::<i32>().iter().flatten();
        lists.try_for_each(|values| self.update_batch(&[values]))
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.1.capacity() * size_of::<(i128, IntervalMonthDayNano)>()
    }
}
