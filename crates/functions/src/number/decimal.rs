//! The types of decimal results, and division with rounding.

use datafusion::arrow::datatypes::{DataType, i256};
use datafusion::logical_expr::Operator;

/// The most digits of a `Decimal128`.
pub const MAX_DIGITS: u8 = 38;
/// The most digits of a `Decimal256`.
pub const MAX_LONG_DIGITS: u8 = 76;

/// The digits that an integer or a decimal may have on each side of its point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digits {
    /// Before the point.
    pub whole: u8,
    /// After it.
    pub scale: u8,
}

impl Digits {
    /// Those of an integer type, or of a decimal type whose scale is not negative.
    pub fn of(ty: &DataType) -> Option<Self> {
        use DataType as T;
        let (precision, scale) = match *ty {
            T::Int8 | T::UInt8 => (3, 0),
            T::Int16 | T::UInt16 => (5, 0),
            T::Int32 | T::UInt32 => (10, 0),
            T::Int64 => (19, 0),
            T::UInt64 => (20, 0),
            T::Decimal32(precision, scale)
            | T::Decimal64(precision, scale)
            | T::Decimal128(precision, scale)
            | T::Decimal256(precision, scale) => (precision, u8::try_from(scale).ok()?),
            _ => return None,
        };
        let whole = precision.checked_sub(scale)?;
        Some(Self { whole, scale })
    }

    /// On both sides.
    pub fn precision(self) -> u8 {
        self.whole.saturating_add(self.scale)
    }

    /// Enough for a value of either.
    pub fn union(self, other: Self) -> Self {
        Self {
            whole: self.whole.max(other.whole),
            scale: self.scale.max(other.scale),
        }
    }

    /// Enough for `self op other`. But for a quotient, they are those that Arrow gives it.
    pub fn after(self, op: Operator, other: Self) -> Self {
        let both = self.union(other);
        let (whole, scale) = match op {
            Operator::Multiply => (self.whole + other.whole + 1, self.scale + other.scale),
            Operator::Divide => return self.quotient(other.scale),
            Operator::Modulo => (self.whole.min(other.whole), both.scale),
            _ => (both.whole + 1, both.scale),
        };
        Self { whole, scale }
    }

    /// Those of a quotient, or with no `divisor_scale` of a mean. It has 16 more decimals than the dividend, within
    /// 19 to 24, as far as that leaves room for its whole part. It never has fewer than 18, or than the dividend.
    pub fn quotient(self, divisor_scale: u8) -> Self {
        let whole = self.whole + divisor_scale;
        let room = MAX_DIGITS.saturating_sub(whole).max(18);
        let scale = (self.scale + 16).clamp(19, 24).min(room).max(self.scale);
        Self { whole, scale }
    }

    /// The type with these decimals, and as much of the whole part as it can hold. If `is_long`, it has 256 bits.
    pub fn data_type(self, is_long: bool) -> DataType {
        let (precision, scale) = (self.precision().max(1), self.scale as i8);
        match is_long {
            true => DataType::Decimal256(precision.min(MAX_LONG_DIGITS), scale),
            false => DataType::Decimal128(precision.min(MAX_DIGITS), scale),
        }
    }
}

/// Whether `ty` is a decimal of 256 bits.
pub fn is_long(ty: &DataType) -> bool {
    matches!(ty, DataType::Decimal256(..))
}

/// Ten to the `power`, if it fits.
pub fn power_of_ten(power: u8) -> Option<i256> {
    i256::from_i128(10).checked_pow(power.into())
}

/// `dividend * factor / divisor`, with halves rounded away from zero, unless the product overflows or `divisor` is zero.
#[inline]
pub fn divide(dividend: i256, factor: i256, divisor: i256) -> Option<i256> {
    let short = || {
        let product = dividend.to_i128()?.checked_mul(factor.to_i128()?)?;
        let divisor = divisor.to_i128()?;
        let quotient = product.checked_div(divisor)?;
        let rest = (product - quotient * divisor).unsigned_abs();
        let rounds_away = rest >= divisor.unsigned_abs() - rest;
        Some(quotient + i128::from(rounds_away) * product.signum() * divisor.signum())
    };
    short().map(i256::from_i128).or_else(|| {
        let product = dividend.checked_mul(factor)?;
        let quotient = product.checked_div(divisor)?;
        let rest = (product - quotient * divisor).checked_abs()?;
        Some(match rest >= divisor.checked_abs()? - rest {
            true => quotient + product.signum() * divisor.signum(),
            false => quotient,
        })
    })
}
