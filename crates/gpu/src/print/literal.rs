//! Constants as C, exact to the bit.

use manylane_kernel::{Scalar, Type};

/// An expression that gives `value` when it is converted to the value's type.
pub fn literal(value: Scalar) -> String {
    let ty = value.ty();
    match ty {
        Type::Bool => value.to_string(),
        Type::F32 | Type::F64 => float(value),
        // C has no negative literals, and the magnitude of the least integer does not fit its type.
        Type::I32 | Type::I64 if value.as_int() == ty.range().0 => {
            format!("({} - 1)", value.as_int() + 1)
        }
        Type::U32 | Type::U64 => format!("{value}U"),
        Type::I8 | Type::I16 | Type::I32 | Type::I64 | Type::U8 | Type::U16 => value.to_string(),
    }
}

/// Hexadecimal, because C lets a compiler round a decimal literal either way.
fn float(value: Scalar) -> String {
    let (ty, number) = (value.ty(), value.as_float());
    let (suffix, is_normal) = match ty {
        Type::F32 => ("f", (number as f32).is_normal()),
        _ => ("", number.is_normal()),
    };
    if number.fract() == 0.0 && number.abs() < 1e7 {
        return format!("{number:?}{suffix}");
    }
    if !is_normal {
        return format!("{ty}_from_bits({:#x}U)", value.bits());
    }
    let bits = number.to_bits();
    let sign = if number < 0.0 { "-" } else { "" };
    let exponent = (bits >> 52 & 0x7ff) as i32 - 1023;
    let fraction = format!(".{:013x}", bits & ((1 << 52) - 1));
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    format!("{sign}0x1{fraction}p{exponent:+}{suffix}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prints_extremes_exactly() {
        let cases: [(Scalar, &str); 9] = [
            (i64::MIN.into(), "(-9223372036854775807 - 1)"),
            (u64::MAX.into(), "18446744073709551615U"),
            ((-0.0_f64).into(), "-0.0"),
            (15.0_f32.into(), "15.0f"),
            (0.5_f64.into(), "0x1p-1"),
            ((-0.1_f32).into(), "-0x1.99999ap-4f"),
            (f64::MAX.into(), "0x1.fffffffffffffp+1023"),
            (f32::from_bits(1).into(), "f32_from_bits(0x1U)"),
            (f64::INFINITY.into(), "f64_from_bits(0x7ff0000000000000U)"),
        ];
        for (value, text) in cases {
            assert_eq!(literal(value), text);
        }
    }
}
