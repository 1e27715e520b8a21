//! The steps of `hash`, whose results are the same on every device and in every release. `docs/functions.md`
//! defines it.
//!
//! The SQL layer expands a call into these functions, and lowering builds a kernel from the same constants.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{Array, AsArray, Int64Array, UInt64Array};
use datafusion::arrow::compute::cast as cast_array;
use datafusion::arrow::datatypes::{DataType, Float64Type, Int64Type, UInt64Type};
use datafusion::common::Result;
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use twox_hash::XxHash64;

/// SplitMix64's increment.
pub const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's rounds: a shift to fold in, then a factor.
pub const MIX_STEPS: [(u32, u64); 3] = [
    (30, 0xbf58_476d_1ce4_e5b9),
    (27, 0x94d0_49bb_1331_11eb),
    (31, 1),
];

/// The word that stands for NULL. It is a NaN that no value has.
pub const NULL_WORD: u64 = 0x7ff4_6e75_6c6c_0000;

/// The function that mixes 64-bit words into a hash. It has a kernel form.
pub fn hash_words() -> Arc<ScalarUDF> {
    static FUNCTION: LazyLock<Arc<ScalarUDF>> =
        LazyLock::new(|| Arc::new(HashStep::new(true).into()));
    FUNCTION.clone()
}

/// The function that makes a word of text or bytes, by XXH64.
pub fn hash_bytes() -> Arc<ScalarUDF> {
    Arc::new(HashStep::new(false).into())
}

/// Both functions that `hash` stands for.
pub fn hash_steps() -> [Arc<ScalarUDF>; 2] {
    [hash_words(), hash_bytes()]
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct HashStep {
    /// Otherwise it makes a word of bytes.
    is_of_words: bool,
    signature: Signature,
}

impl HashStep {
    fn new(is_of_words: bool) -> Self {
        Self {
            is_of_words,
            signature: Signature::variadic_any(Volatility::Immutable),
        }
    }
}

impl ScalarUDFImpl for HashStep {
    fn name(&self) -> &str {
        if self.is_of_words {
            "hash_words"
        } else {
            "xxh64"
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(if self.is_of_words {
            DataType::Int64
        } else {
            DataType::UInt64
        })
    }

    fn invoke_with_args(&self, arguments: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arrays = ColumnarValue::values_to_arrays(&arguments.args)?;
        if !self.is_of_words {
            let ty = if arrays[0].data_type() == &DataType::Utf8View {
                DataType::BinaryView
            } else {
                DataType::LargeBinary
            };
            let (values, word) = (cast_array(&arrays[0], &ty)?, |bytes: Option<&[u8]>| {
                Some(XxHash64::oneshot(0, bytes?))
            });
            return Ok(ColumnarValue::Array(Arc::new(
                match values.as_binary_view_opt() {
                    Some(views) => views.iter().map(word).collect::<UInt64Array>(),
                    None => values.as_binary::<i64>().iter().map(word).collect(),
                },
            )));
        }
        let mut states = vec![0_u64; arrays[0].len()];
        for array in &arrays {
            let bits = |x: f64| if x.is_nan() { f64::NAN } else { x + 0.0 }.to_bits();
            let words: UInt64Array = match array.data_type() {
                DataType::Float64 => array.as_primitive::<Float64Type>().unary(bits),
                DataType::Int64 => array.as_primitive::<Int64Type>().unary(i64::cast_unsigned),
                _ => array.as_primitive::<UInt64Type>().clone(),
            };
            for (state, word) in states.iter_mut().zip(&words) {
                let start = state.wrapping_add(STEP) ^ word.unwrap_or(NULL_WORD);
                *state = MIX_STEPS.iter().fold(start, |x, &(shift, factor)| {
                    (x ^ x >> shift).wrapping_mul(factor)
                });
            }
        }
        let halves = states.into_iter().map(|state| (state >> 1) as i64);
        Ok(ColumnarValue::Array(Arc::new(
            Int64Array::from_iter_values(halves),
        )))
    }
}
