//! `sum` of integers and decimals, and `avg` of decimals and `BIGINT`s.
//!
//! DataFusion's sums wrap, and its mean is cut four digits after the terms'. Here a partial sum is wider than the
//! result, so whether a sum overflows does not depend on how its rows were split.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, Decimal256Array, Float64Array, Int64Array, UInt64Array,
};
use datafusion::arrow::datatypes::{
    DataType, Decimal128Type, Decimal256Type, Field, FieldRef, Int64Type, UInt64Type, i256,
};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, ReversedUDAF, Signature,
    Volatility,
};
use manylane_common::types::{refuse, sql_type};

use super::arithmetic::{long_digits, with_type};
use super::decimal::{Digits, MAX_DIGITS, divide, is_long, power_of_ten};
use super::totals::{GroupTotals, OneTotal, Shape};

/// The digits that a sum has beyond its terms'.
const SUM_DIGITS: u8 = 10;

/// An exact aggregate. Its state is a count if it is a mean, and then a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Total {
    /// Of integers, a `BIGINT`. Of decimals, one with ten more digits.
    Sum,
    /// Of decimals, with the digits of a [quotient](Digits::quotient). Of `BIGINT`s, which floats would round, a `DOUBLE`.
    Average,
}

/// The error for a sum or a mean that is too large for its type `ty`.
pub fn sum_overflow(ty: &DataType) -> DataFusionError {
    exec_datafusion_err!(
        "overflow: a sum or a mean does not fit {}; cast its terms to a wider DECIMAL or to DOUBLE",
        sql_type(ty)
    )
}

impl Total {
    /// What `function` computes, if it is one of these.
    pub fn of(function: &AggregateUDF) -> Option<Self> {
        function.inner().downcast_ref().copied()
    }

    /// As a function for a plan.
    pub fn udaf(self) -> Arc<AggregateUDF> {
        Arc::new(self.into())
    }

    /// Whether it takes terms of the type `ty`.
    pub fn takes(self, ty: &DataType) -> bool {
        Digits::of(ty).is_some() && (self == Self::Sum || ty.is_decimal() || *ty == DataType::Int64)
    }

    /// The results, of the type `ty`, for `sums` of `counts` terms each. Only a mean needs the counts.
    pub fn finish(self, sums: ArrayRef, counts: &[u64], ty: &DataType) -> Result<ArrayRef> {
        let overflow = || sum_overflow(ty);
        if *sums.data_type() == DataType::Int64 {
            return Ok(sums);
        }
        if *ty == DataType::Float64 {
            let sums = sums.as_primitive::<Decimal128Type>();
            let mean = |(&sum, &count): (&i128, &u64)| {
                // The conversion of 128 bits is a slow call.
                i64::try_from(sum).map_or_else(|_| sum as f64, |sum| sum as f64)
                    / count.max(1) as f64
            };
            let means = sums.values().iter().zip(counts).map(mean).collect();
            return Ok(Arc::new(Float64Array::new(means, sums.nulls().cloned())));
        }
        if self == Self::Sum
            && let Some(short) = sums.as_primitive_opt::<Decimal128Type>()
        {
            return Ok(match *ty {
                DataType::Decimal128(digits, _) => {
                    (short.validate_decimal_precision(digits)).map_err(|_| overflow())?;
                    Arc::new(short.clone().with_data_type(ty.clone()))
                }
                DataType::Int64 => {
                    let sums = short.try_unary::<_, Int64Type, _>(i64::try_from);
                    Arc::<Int64Array>::new(sums.map_err(|_| overflow())?)
                }
                _ => {
                    let sums = short.try_unary::<_, UInt64Type, _>(u64::try_from);
                    Arc::<UInt64Array>::new(sums.map_err(|_| overflow())?)
                }
            });
        }
        let mut digits = long_digits(&sums);
        if self == Self::Average {
            let scale = |ty| Digits::of(ty).map_or(0, |digits| digits.scale);
            let factor = power_of_ten(scale(ty) - scale(sums.data_type())).ok_or_else(overflow)?;
            let mean = |(&sum, &count): (&i256, &u64)| {
                divide(sum, factor, i256::from_i128(count.max(1).into())).ok_or_else(overflow)
            };
            let means = digits.values().iter().zip(counts).map(mean);
            let means = means.collect::<Result<Vec<_>>>()?;
            digits = Decimal256Array::new(means.into(), sums.nulls().cloned());
        }
        with_type(digits, ty).map_err(|_| overflow())
    }

    fn shape(self, call: &AccumulatorArgs) -> Shape {
        let terms = call.expr_fields[0].data_type();
        Shape {
            total: self,
            terms: terms.clone(),
            state: state_type(terms),
            result: call.return_type().clone(),
        }
    }
}

/// The type of a partial sum of `terms`. It holds billions of the largest.
fn state_type(terms: &DataType) -> DataType {
    let digits = Digits::of(terms).filter(|_| *terms != DataType::Int32);
    digits.map_or(DataType::Int64, |digits| {
        let whole = 2 * MAX_DIGITS;
        let is_long = is_long(terms) || digits.precision() + SUM_DIGITS > MAX_DIGITS;
        Digits { whole, ..digits }.data_type(is_long)
    })
}

impl AggregateUDFImpl for Total {
    fn name(&self) -> &str {
        match self {
            Self::Sum => "sum",
            Self::Average => "avg",
        }
    }

    fn signature(&self) -> &Signature {
        static OWN: LazyLock<Signature> =
            LazyLock::new(|| Signature::user_defined(Volatility::Immutable));
        &OWN
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        use DataType as T;
        Ok(vec![match types {
            [ty] if self.takes(ty) => match *ty {
                T::Int8 | T::Int16 => T::Int32,
                T::UInt8 | T::UInt16 | T::UInt32 => T::UInt64,
                T::Decimal32(digits, scale) | T::Decimal64(digits, scale) => {
                    T::Decimal128(digits, scale)
                }
                _ => ty.clone(),
            },
            _ => return refuse(self.name(), "an integer or a decimal", types),
        }])
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        let ty = self.coerce_types(types)?.remove(0);
        Ok(match (self, Digits::of(&ty).filter(|_| ty.is_decimal())) {
            (Self::Average, Some(digits)) => digits.quotient(0).data_type(is_long(&ty)),
            (Self::Sum, Some(digits)) => {
                let whole = digits.whole + SUM_DIGITS;
                Digits { whole, ..digits }.data_type(is_long(&ty))
            }
            (Self::Average, None) => DataType::Float64,
            _ if ty == DataType::UInt64 => ty,
            _ => DataType::Int64,
        })
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let field = |part, ty| Arc::new(Field::new(format_state_name(call.name, part), ty, true));
        let terms = call.input_fields[0].data_type();
        let sum = field("sum", state_type(terms));
        Ok(match self {
            _ if call.is_distinct => vec![field("terms", DataType::new_list(terms.clone(), true))],
            Self::Sum => vec![sum],
            Self::Average => vec![field("count", DataType::UInt64), sum],
        })
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let (shape, is_distinct) = (self.shape(&call), call.is_distinct);
        Ok(match shape.state {
            DataType::Int64 => Box::new(OneTotal::<Int64Type>::new(shape, is_distinct)),
            DataType::Decimal128(..) => {
                Box::new(OneTotal::<Decimal128Type>::new(shape, is_distinct))
            }
            _ => Box::new(OneTotal::<Decimal256Type>::new(shape, is_distinct)),
        })
    }

    fn groups_accumulator_supported(&self, call: AccumulatorArgs) -> bool {
        !call.is_distinct
    }

    fn create_groups_accumulator(
        &self,
        call: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        let shape = self.shape(&call);
        Ok(match shape.state {
            DataType::Int64 => Box::new(GroupTotals::<Int64Type>::new(shape)),
            DataType::Decimal128(..) => Box::new(GroupTotals::<Decimal128Type>::new(shape)),
            _ => Box::new(GroupTotals::<Decimal256Type>::new(shape)),
        })
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }
}
