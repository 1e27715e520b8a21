//! The operations that the math functions are written in, and their meaning on `f64`.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Shl, Shr, Sub};

/// One or more `f64` values that are computed in step.
///
/// Every operation is IEEE 754's, rounded once to nearest. That is why all implementations give
/// the same bits.
pub trait Lanes:
    Copy
    + Operand<Self>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    /// The same lanes as 64-bit integers.
    type Bits: Bits;
    /// One truth value per lane.
    type Mask: Copy
        + BitAnd<Output = Self::Mask>
        + BitOr<Output = Self::Mask>
        + Not<Output = Self::Mask>;

    /// `value` in every lane. Takes `self` so that a tracing lane can reach its builder.
    fn constant(self, value: f64) -> Self;
    /// Clears the sign bit.
    fn abs(self) -> Self;
    /// The square root; NaN below zero.
    fn sqrt(self) -> Self;
    /// Rounds towards zero.
    fn trunc(self) -> Self;
    /// `self * factor + addend`, rounded once.
    fn fma(self, factor: impl Operand<Self>, addend: impl Operand<Self>) -> Self;
    /// `self < other`; false if either is NaN.
    fn less(self, other: impl Operand<Self>) -> Self::Mask;
    /// `self == other`; false if either is NaN.
    fn equal(self, other: impl Operand<Self>) -> Self::Mask;
    /// `then` where `mask` is set, and `otherwise` elsewhere.
    fn select(mask: Self::Mask, then: Self, otherwise: Self) -> Self;
    /// Reinterprets floats as integers.
    fn to_bits(self) -> Self::Bits;
    /// Reinterprets integers as floats.
    fn from_bits(bits: Self::Bits) -> Self;
    /// Whether bit 63 is set.
    fn top_bit(bits: Self::Bits) -> Self::Mask;
}

/// Unsigned 64-bit lanes. Shifts are logical, and by less than 64.
pub trait Bits:
    Copy
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + Shl<u32, Output = Self>
    + Shr<u32, Output = Self>
{
    /// `value` in every lane.
    fn constant(self, value: u64) -> Self;
    /// The sum modulo 2^64.
    fn wrapping_add(self, other: Self) -> Self;
    /// The difference modulo 2^64.
    fn wrapping_sub(self, other: Self) -> Self;
}

/// Lanes, or an `f64` that stands for the same constant in each.
pub trait Operand<L>: Copy {
    /// This operand as lanes of the same kind as `like`.
    fn lanes(self, like: L) -> L;
}

impl<L: Lanes> Operand<L> for f64 {
    #[inline(always)]
    fn lanes(self, like: L) -> L {
        like.constant(self)
    }
}

impl Lanes for f64 {
    type Bits = u64;
    type Mask = bool;

    #[inline(always)]
    fn constant(self, value: f64) -> f64 {
        value
    }

    #[inline(always)]
    fn abs(self) -> f64 {
        f64::abs(self)
    }

    #[inline(always)]
    fn sqrt(self) -> f64 {
        f64::sqrt(self)
    }

    #[inline(always)]
    fn trunc(self) -> f64 {
        f64::trunc(self)
    }

    #[inline(always)]
    fn fma(self, factor: impl Operand<f64>, addend: impl Operand<f64>) -> f64 {
        self.mul_add(factor.lanes(self), addend.lanes(self))
    }

    #[inline(always)]
    fn less(self, other: impl Operand<f64>) -> bool {
        self < other.lanes(self)
    }

    #[inline(always)]
    fn equal(self, other: impl Operand<f64>) -> bool {
        self == other.lanes(self)
    }

    #[inline(always)]
    fn select(mask: bool, then: f64, otherwise: f64) -> f64 {
        std::hint::select_unpredictable(mask, then, otherwise)
    }

    #[inline(always)]
    fn to_bits(self) -> u64 {
        f64::to_bits(self)
    }

    #[inline(always)]
    fn from_bits(bits: u64) -> f64 {
        f64::from_bits(bits)
    }

    #[inline(always)]
    fn top_bit(bits: u64) -> bool {
        (bits as i64) < 0
    }
}

impl Bits for u64 {
    #[inline(always)]
    fn constant(self, value: u64) -> u64 {
        value
    }

    #[inline(always)]
    fn wrapping_add(self, other: u64) -> u64 {
        u64::wrapping_add(self, other)
    }

    #[inline(always)]
    fn wrapping_sub(self, other: u64) -> u64 {
        u64::wrapping_sub(self, other)
    }
}
