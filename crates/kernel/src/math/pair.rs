//! Two sets of lanes as one.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Shl, Shr, Sub};

use super::{Bits, Lanes, Operand};

/// Does each operation on both halves.
///
/// A polynomial is one long chain of dependent operations. Interleaving two chains fills the
/// cycles that one would spend waiting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pair<L>(pub L, pub L);

impl<L: Lanes> Lanes for Pair<L> {
    type Bits = Pair<L::Bits>;
    type Mask = Pair<L::Mask>;

    #[inline(always)]
    fn constant(self, value: f64) -> Self {
        Pair(self.0.constant(value), self.1.constant(value))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Pair(self.0.abs(), self.1.abs())
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Pair(self.0.sqrt(), self.1.sqrt())
    }

    #[inline(always)]
    fn trunc(self) -> Self {
        Pair(self.0.trunc(), self.1.trunc())
    }

    #[inline(always)]
    fn fma(self, factor: impl Operand<Self>, addend: impl Operand<Self>) -> Self {
        let (factor, addend) = (factor.lanes(self), addend.lanes(self));
        Pair(
            self.0.fma(factor.0, addend.0),
            self.1.fma(factor.1, addend.1),
        )
    }

    #[inline(always)]
    fn less(self, other: impl Operand<Self>) -> Self::Mask {
        let other = other.lanes(self);
        Pair(self.0.less(other.0), self.1.less(other.1))
    }

    #[inline(always)]
    fn equal(self, other: impl Operand<Self>) -> Self::Mask {
        let other = other.lanes(self);
        Pair(self.0.equal(other.0), self.1.equal(other.1))
    }

    #[inline(always)]
    fn select(mask: Self::Mask, then: Self, otherwise: Self) -> Self {
        Pair(
            L::select(mask.0, then.0, otherwise.0),
            L::select(mask.1, then.1, otherwise.1),
        )
    }

    #[inline(always)]
    fn to_bits(self) -> Self::Bits {
        Pair(self.0.to_bits(), self.1.to_bits())
    }

    #[inline(always)]
    fn from_bits(bits: Self::Bits) -> Self {
        Pair(L::from_bits(bits.0), L::from_bits(bits.1))
    }

    #[inline(always)]
    fn top_bit(bits: Self::Bits) -> Self::Mask {
        Pair(L::top_bit(bits.0), L::top_bit(bits.1))
    }
}

impl<B: Bits> Bits for Pair<B> {
    #[inline(always)]
    fn constant(self, value: u64) -> Self {
        Pair(self.0.constant(value), self.1.constant(value))
    }

    #[inline(always)]
    fn wrapping_add(self, other: Self) -> Self {
        Pair(self.0.wrapping_add(other.0), self.1.wrapping_add(other.1))
    }

    #[inline(always)]
    fn wrapping_sub(self, other: Self) -> Self {
        Pair(self.0.wrapping_sub(other.0), self.1.wrapping_sub(other.1))
    }
}

impl<L: Lanes> Operand<Self> for Pair<L> {
    #[inline(always)]
    fn lanes(self, _: Self) -> Self {
        self
    }
}

macro_rules! unary {
    ($($operator:ident $method:ident),*) => {$(
        impl<T: $operator<Output = T>> $operator for Pair<T> {
            type Output = Self;

            #[inline(always)]
            fn $method(self) -> Self {
                Pair(self.0.$method(), self.1.$method())
            }
        }
    )*};
}

macro_rules! binary {
    ($($operator:ident $method:ident),*) => {$(
        impl<T: $operator<Output = T>> $operator for Pair<T> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Pair(self.0.$method(other.0), self.1.$method(other.1))
            }
        }
    )*};
}

macro_rules! shift {
    ($($operator:ident $method:ident),*) => {$(
        impl<T: $operator<u32, Output = T>> $operator<u32> for Pair<T> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, count: u32) -> Self {
                Pair(self.0.$method(count), self.1.$method(count))
            }
        }
    )*};
}

unary!(Neg neg, Not not);
binary!(Add add, Sub sub, Mul mul, Div div, BitAnd bitand, BitOr bitor, BitXor bitxor);
shift!(Shl shl, Shr shr);
