//! Converts between `Decimal128` and the shorter integers that hold its digits.
//!
//! A short column is a `Decimal32` or a `Decimal64` with no scale, whose precision is that of its
//! largest value. So the bits that it needs are known from its type, without reading it. Lowering carries
//! that bound through every operation, to choose between one 64-bit word and two.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::datatypes::{
    DataType, Decimal32Type, Decimal64Type, Decimal128Type, DecimalType,
};
use manylane_cpu::wide;

/// The least `bits` for which `value` lies from `-2^bits` up to below `2^bits`.
#[inline]
pub fn bits_of(value: i128) -> u32 {
    128 - (value ^ value >> 127).leading_zeros()
}

/// An upper bound on [`bits_of`] the values in `array`, or zero if they are not decimals.
pub fn bits(array: &dyn Array) -> u32 {
    match *array.data_type() {
        DataType::Decimal32(digits, _) | DataType::Decimal64(digits, _) => {
            bits_of(10_i128.pow(digits.into()))
        }
        DataType::Decimal128(..) => {
            let values = array.as_primitive::<Decimal128Type>().values().iter();
            bits_of(values.fold(0, |all, value| all | value ^ value >> 127))
        }
        _ => 0,
    }
}

/// `part` of each of the decimals in `array`.
fn map<T>(array: &dyn Array, part: impl Fn(i128) -> T) -> Vec<T> {
    if let Some(array) = array.as_primitive_opt::<Decimal32Type>() {
        array.values().iter().map(|&v| part(v.into())).collect()
    } else if let Some(array) = array.as_primitive_opt::<Decimal64Type>() {
        array.values().iter().map(|&v| part(v.into())).collect()
    } else {
        let values = array.as_primitive::<Decimal128Type>().values();
        values.iter().map(|&v| part(v)).collect()
    }
}

/// The low 32 bits of each decimal in `array`. A `Decimal32` is not copied.
pub fn low_half_words(array: &dyn Array) -> Buffer {
    match array.as_primitive_opt::<Decimal32Type>() {
        Some(array) => array.values().inner().clone(),
        None => Buffer::from_vec(map(array, |value| value as i32)),
    }
}

/// The low 64 bits of each decimal in `array`. A `Decimal64` is not copied.
pub fn low_words(array: &dyn Array) -> Buffer {
    match array.as_primitive_opt::<Decimal64Type>() {
        Some(array) => array.values().inner().clone(),
        None => Buffer::from_vec(map(array, |value| value as i64)),
    }
}

/// The high 64 bits of each decimal in `array`, taken as a 128-bit integer.
pub fn high_words(array: &dyn Array) -> Buffer {
    Buffer::from_vec(map(array, |value| (value >> 64) as i64))
}

/// `array` as the `Decimal128` type `ty`.
pub(super) fn widen(array: &dyn Array, ty: &DataType) -> ArrayRef {
    let values = map(array, |value| value).into();
    let wide = PrimitiveArray::<Decimal128Type>::new(values, array.nulls().cloned());
    Arc::new(wide.with_data_type(ty.clone()))
}

fn digits_for(bits: u32) -> u8 {
    (1_u64 << bits).ilog10() as u8 + 1
}

/// If `array` has the integers of a `declared` `Decimal128` in 32 or 64 bits: that as a short column, or widened if its values
/// are too long for one.
pub fn fit(array: ArrayRef, declared: &DataType) -> ArrayRef {
    fn retyped<T: DecimalType>(array: &dyn Array, declared: &DataType) -> Option<ArrayRef>
    where
        T::Native: Into<i64>,
    {
        let short = array.as_primitive_opt::<T>()?;
        let all = wide::run(
            #[inline(always)]
            || {
                short
                    .values()
                    .iter()
                    .map(|&it| it.into())
                    .fold(0, |all, it: i64| all | it ^ it >> 63)
            },
        );
        Some(match digits_for(bits_of(all.into())) {
            digits if digits > T::MAX_PRECISION => widen(array, declared),
            digits => Arc::new(short.clone().with_data_type(T::TYPE_CONSTRUCTOR(digits, 0))),
        })
    }
    if array.data_type() == declared {
        return array;
    }
    (retyped::<Decimal32Type>(&array, declared))
        .or_else(|| retyped::<Decimal64Type>(&array, declared))
        .unwrap_or(array)
}

/// The arrays of one column in a shorter form, if they all fit one.
pub fn shorten(arrays: &[ArrayRef]) -> Option<Vec<ArrayRef>> {
    let bits = arrays
        .iter()
        .map(|array| bits(array))
        .max()
        .filter(|&bits| bits < 60)?;
    let digits = digits_for(bits);
    let short = |array: &ArrayRef| -> ArrayRef {
        let nulls = array.nulls().cloned();
        if digits <= 9 {
            let short = PrimitiveArray::<Decimal32Type>::new(low_half_words(array).into(), nulls);
            Arc::new(short.with_data_type(DataType::Decimal32(digits, 0)))
        } else {
            let short = PrimitiveArray::<Decimal64Type>::new(low_words(array).into(), nulls);
            Arc::new(short.with_data_type(DataType::Decimal64(digits, 0)))
        }
    };
    Some(arrays.iter().map(short).collect())
}
