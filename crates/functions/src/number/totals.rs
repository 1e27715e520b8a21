//! The accumulators of an exact sum or mean: of one group or window frame, and of many groups.

use std::collections::HashMap;
use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, ArrowNativeTypeOp, AsArray, BooleanArray, PrimitiveArray, UInt64Array,
};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::{cast, sum};
use datafusion::arrow::datatypes::{
    ArrowNativeType, ArrowPrimitiveType, DataType, Decimal128Type, Decimal256Type, Int32Type,
    Int64Type, UInt64Type,
};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use datafusion::physical_expr::NullState;

use super::arithmetic::long_digits;
use super::sum::{Total, sum_overflow};

/// An aggregate, and the types that it goes through.
#[derive(Debug)]
pub(super) struct Shape {
    pub total: Total,
    pub terms: DataType,
    pub state: DataType,
    pub result: DataType,
}

/// The type of a partial sum.
pub(super) trait State:
    ArrowPrimitiveType<Native: Hash + Eq> + Debug + Sized + Send + Sync
{
    /// Terms or partial sums, in this type.
    fn widen(values: &ArrayRef) -> PrimitiveArray<Self>;
}

impl State for Int64Type {
    fn widen(values: &ArrayRef) -> PrimitiveArray<Self> {
        match values.as_primitive_opt::<Int32Type>() {
            Some(terms) => terms.unary(i64::from),
            None => values.as_primitive().clone(),
        }
    }
}

impl State for Decimal128Type {
    fn widen(values: &ArrayRef) -> PrimitiveArray<Self> {
        match values.data_type() {
            DataType::Int64 => values.as_primitive::<Int64Type>().unary(i128::from),
            DataType::UInt64 => values.as_primitive::<UInt64Type>().unary(i128::from),
            _ => values.as_primitive().clone(),
        }
    }
}

impl State for Decimal256Type {
    fn widen(values: &ArrayRef) -> PrimitiveArray<Self> {
        long_digits(values)
    }
}

impl Shape {
    fn sums<T: State>(&self, sums: Vec<T::Native>, nulls: Option<NullBuffer>) -> ArrayRef {
        Arc::new(PrimitiveArray::<T>::new(sums.into(), nulls).with_data_type(self.state.clone()))
    }

    fn state(&self, counts: Vec<u64>, sums: ArrayRef) -> Vec<ArrayRef> {
        match self.total {
            Total::Sum => vec![sums],
            Total::Average => vec![Arc::new(UInt64Array::from(counts)), sums],
        }
    }
}

#[derive(Debug)]
pub(super) struct OneTotal<T: State> {
    shape: Shape,
    sum: T::Native,
    count: u64,
    /// Under `DISTINCT`, the rows that have each term.
    rows: Option<HashMap<T::Native, u64>>,
}

impl<T: State> OneTotal<T> {
    pub(super) fn new(shape: Shape, is_distinct: bool) -> Self {
        Self {
            shape,
            sum: T::Native::ZERO,
            count: 0,
            rows: is_distinct.then(HashMap::new),
        }
    }

    fn sums(&self) -> ArrayRef {
        let nulls = NullBuffer::from(vec![self.count > 0]);
        self.shape.sums::<T>(vec![self.sum], Some(nulls))
    }
}

impl<T: State> Accumulator for OneTotal<T> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for term in T::widen(&values[0]).iter().flatten() {
            if let Some(rows) = self.rows.as_mut().map(|all| all.entry(term).or_default()) {
                *rows += 1;
                if *rows > 1 {
                    continue;
                }
            }
            let sum = self.sum.add_checked(term);
            self.sum = sum.map_err(|_| sum_overflow(&self.shape.result))?;
            self.count += 1;
        }
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for term in T::widen(&values[0]).iter().flatten() {
            if let Some(all) = &mut self.rows
                && let Some(rows @ 2..) = all.remove(&term)
            {
                all.insert(term, rows - 1);
                continue;
            }
            let sum = self.sum.sub_checked(term);
            self.sum = sum.map_err(|_| sum_overflow(&self.shape.result))?;
            self.count -= 1;
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        match states {
            [lists] if self.rows.is_some() => (lists.as_list::<i32>().iter().flatten())
                .try_for_each(|terms| self.update_batch(&[terms])),
            [counts, _] => {
                let count = self.count + sum(counts.as_primitive::<UInt64Type>()).unwrap_or(0);
                self.update_batch(&states[1..])?;
                self.count = count;
                Ok(())
            }
            // A sum's count tells only whether it has any term.
            _ => self.update_batch(states),
        }
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        if let Some(rows) = &self.rows {
            let terms = self.shape.sums::<T>(rows.keys().copied().collect(), None);
            let terms = cast(&terms, &self.shape.terms)?;
            return Ok(vec![
                SingleRowListArrayBuilder::new(terms).build_list_scalar(),
            ]);
        }
        let state = self.shape.state(vec![self.count], self.sums());
        (state
            .iter()
            .map(|array| ScalarValue::try_from_array(array, 0)))
        .collect()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let Shape { total, result, .. } = &self.shape;
        ScalarValue::try_from_array(&total.finish(self.sums(), &[self.count], result)?, 0)
    }

    fn size(&self) -> usize {
        let entries = self.rows.as_ref().map_or(0, HashMap::capacity);
        size_of_val(self) + entries * size_of::<(T::Native, u64)>()
    }
}

pub(super) struct GroupTotals<T: State> {
    shape: Shape,
    sums: Vec<T::Native>,
    /// Empty for a sum.
    counts: Vec<u64>,
    seen: NullState,
}

impl<T: State> GroupTotals<T> {
    pub(super) fn new(shape: Shape) -> Self {
        Self {
            shape,
            sums: Vec::new(),
            counts: Vec::new(),
            seen: NullState::new(),
        }
    }

    fn add(
        &mut self,
        values: &ArrayRef,
        groups: &[usize],
        filter: Option<&BooleanArray>,
        len: usize,
    ) -> Result<()> {
        self.sums.resize(len, T::Native::ZERO);
        let (sums, mut has_overflowed) = (&mut self.sums, false);
        let add = |group: usize, term: T::Native| {
            let sum = sums[group].add_wrapping(term);
            has_overflowed |= sum.is_lt(sums[group]) != term.is_lt(T::Native::ZERO);
            sums[group] = sum;
        };
        (self.seen).accumulate(groups, &T::widen(values), filter, len, add);
        match has_overflowed {
            true => Err(sum_overflow(&self.shape.result)),
            false => Ok(()),
        }
    }

    fn take(&mut self, emit_to: EmitTo) -> (Vec<u64>, ArrayRef) {
        let counts = match self.shape.total {
            Total::Sum => Vec::new(),
            Total::Average => emit_to.take_needed(&mut self.counts),
        };
        let (sums, nulls) = (
            emit_to.take_needed(&mut self.sums),
            self.seen.build(emit_to),
        );
        (counts, self.shape.sums::<T>(sums, nulls))
    }
}

/// The rows that have a term and pass `filter`, unless all do.
fn counted(terms: &ArrayRef, filter: Option<&BooleanArray>) -> Option<NullBuffer> {
    let passing = filter.map(|filter| NullBuffer::new(filter.values().clone()));
    let passing = NullBuffer::union(passing.as_ref(), filter.and_then(Array::nulls));
    NullBuffer::union(terms.nulls(), passing.as_ref())
}

impl<T: State> GroupsAccumulator for GroupTotals<T> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        len: usize,
    ) -> Result<()> {
        if self.shape.total == Total::Average {
            self.counts.resize(len, 0);
            let counted = counted(&values[0], filter);
            for (row, &group) in groups.iter().enumerate() {
                self.counts[group] += u64::from(counted.as_ref().is_none_or(|c| c.is_valid(row)));
            }
        }
        self.add(&values[0], groups, filter, len)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], len: usize) -> Result<()> {
        if let [counts, _] = states {
            self.counts.resize(len, 0);
            for (count, &group) in counts.as_primitive::<UInt64Type>().iter().zip(groups) {
                self.counts[group] += count.unwrap_or(0);
            }
        }
        self.add(&states[states.len() - 1], groups, None, len)
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        let (terms, counted) = (T::widen(&values[0]), counted(&values[0], filter));
        let counts = match &counted {
            Some(counted) => counted.iter().map(u64::from).collect(),
            None => vec![1; terms.len()],
        };
        let sums = self.shape.sums::<T>(terms.values().to_vec(), counted);
        Ok(self.shape.state(counts, sums))
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        let (counts, sums) = self.take(emit_to);
        Ok(self.shape.state(counts, sums))
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        let (counts, sums) = self.take(emit_to);
        self.shape.total.finish(sums, &counts, &self.shape.result)
    }

    fn size(&self) -> usize {
        let sums = self.sums.capacity() * T::Native::get_byte_width();
        sums + self.counts.capacity() * size_of::<u64>() + self.seen.size()
    }
}
