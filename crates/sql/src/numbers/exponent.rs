//! Spells out the exponent of a number in text, which Arrow's cast to a decimal cannot read.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{AsArray, StringViewArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

/// A function of text. What is no number with an exponent stays as it is.
pub(super) fn without_exponent() -> Arc<ScalarUDF> {
    Arc::new(WithoutExponent.into())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct WithoutExponent;

fn spelled_out(text: &str) -> Option<String> {
    let (mantissa, exponent) = text.trim().split_once(['e', 'E'])?;
    let exponent = exponent
        .parse::<i16>()
        .ok()
        .filter(|power| power.unsigned_abs() <= 400)?;
    let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
    let sign = &mantissa[..mantissa.len() - unsigned.len()];
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = format!("{whole}{fraction}");
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let zeros = "0".repeat(exponent.unsigned_abs().into());
    let padded = format!("{zeros}{digits}{zeros}");
    let point = (zeros.len() + whole.len()).checked_add_signed(exponent.into())?;
    Some(format!("{sign}0{}.{}0", &padded[..point], &padded[point..]))
}

impl ScalarUDFImpl for WithoutExponent {
    fn name(&self) -> &str {
        "without_exponent"
    }

    fn signature(&self) -> &Signature {
        static ONE: LazyLock<Signature> =
            LazyLock::new(|| Signature::any(1, Volatility::Immutable));
        &ONE
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Utf8View)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let texts = cast(
            &call.args[0].to_array(call.number_rows)?,
            &DataType::Utf8View,
        )?;
        let plain = |text| spelled_out(text).map_or(Cow::Borrowed(text), Cow::Owned);
        let texts = texts.as_string_view().iter().map(|text| text.map(plain));
        Ok(ColumnarValue::Array(Arc::new(
            texts.collect::<StringViewArray>(),
        )))
    }
}
