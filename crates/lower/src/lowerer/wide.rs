//! 128-bit integers as pairs of `U64`s.

use manylane_kernel::BinaryOp::{Add, And, Div, Min, Mul, MulHigh, Or, Shl, Shr, Sub, Xor};
use manylane_kernel::{Builder, CompareOp, Type, UnaryOp, Value};

const TWO_TO_THE_64: f64 = (1_u128 << 64) as f64;

/// An integer in two's complement. Operations wrap, and say whether they read it as signed.
#[derive(Clone, Copy, Debug)]
pub(super) struct WideInt {
    pub low: Value,
    pub high: Value,
}

impl WideInt {
    pub fn constant(b: &mut Builder, value: i128) -> Self {
        Self {
            low: b.constant(value as u64),
            high: b.constant((value >> 64) as u64),
        }
    }

    pub fn add(self, b: &mut Builder, other: Self) -> Self {
        let low = b.binary(Add, self.low, other.low);
        let carry = b.compare(CompareOp::Lt, low, self.low);
        let carry = b.convert(carry, Type::U64);
        let high = b.binary(Add, self.high, other.high);
        let high = b.binary(Add, high, carry);
        Self { low, high }
    }

    pub fn sub(self, b: &mut Builder, other: Self) -> Self {
        let low = b.binary(Sub, self.low, other.low);
        let borrow = b.compare(CompareOp::Lt, self.low, other.low);
        let borrow = b.convert(borrow, Type::U64);
        let high = b.binary(Sub, self.high, other.high);
        let high = b.binary(Sub, high, borrow);
        Self { low, high }
    }

    pub fn mul(self, b: &mut Builder, other: Self) -> Self {
        let low = b.binary(Mul, self.low, other.low);
        let mut high = b.binary(MulHigh, self.low, other.low);
        for (x, y) in [(self.low, other.high), (self.high, other.low)] {
            let cross = b.binary(Mul, x, y);
            high = b.binary(Add, high, cross);
        }
        Self { low, high }
    }

    /// Whether the signed product does not fit.
    pub fn mul_overflows(self, b: &mut Builder, other: Self) -> Value {
        let [x, y] = [self, other].map(|factor| factor.magnitude(b));
        let [x_is_long, y_is_long] = [x, y].map(|factor| b.convert(factor.high, Type::Bool));
        let mut overflows = b.and(x_is_long, y_is_long);
        for (x, y) in [(x.low, y.high), (x.high, y.low)] {
            let lost = b.binary(MulHigh, x, y);
            let lost = b.convert(lost, Type::Bool);
            overflows = b.or(overflows, lost);
        }
        let (size, least_high) = (x.mul(b, y), b.binary(MulHigh, x.low, y.low));
        let carried = b.compare(CompareOp::Lt, size.high, least_high);
        overflows = b.or(overflows, carried);
        let is_negative = self.differs_in_sign(b, other);
        let [most, least] = [i128::MAX, i128::MIN].map(|bound| Self::constant(b, bound));
        let limit = Self::select(b, is_negative, least, most);
        let is_past = limit.is_below(b, size, Type::U64);
        b.or(overflows, is_past)
    }

    /// The signed quotient, rounded toward zero, and the remainder.
    ///
    /// Each round takes off a float's estimate of what is left of the quotient, made a little too
    /// small. It gains 49 bits, so after three at most one divisor remains.
    pub fn div_rem(self, b: &mut Builder, divisor: Self) -> (Self, Self) {
        let (mut rest, size) = (self.magnitude(b), divisor.magnitude(b));
        let (mut quotient, rough_size) = (Self::constant(b, 0), size.roughly(b));
        let shrink = b.constant(1.0 - 4.0 * f64::EPSILON);
        for _ in 0..3 {
            let estimate = rest.roughly(b);
            let estimate = b.binary(Div, estimate, rough_size);
            let estimate = b.binary(Mul, estimate, shrink);
            let part = Self::truncate(b, estimate);
            let taken = part.mul(b, size);
            (quotient, rest) = (quotient.add(b, part), rest.sub(b, taken));
        }
        let is_done = rest.is_below(b, size, Type::U64);
        let one = Self::constant(b, 1);
        let (more, less) = (quotient.add(b, one), rest.sub(b, size));
        let quotient = Self::select(b, is_done, quotient, more);
        let rest = Self::select(b, is_done, rest, less);
        let (flips, is_negative) = (self.differs_in_sign(b, divisor), self.is_negative(b));
        (quotient.negate_if(b, flips), rest.negate_if(b, is_negative))
    }

    pub fn select(b: &mut Builder, condition: Value, then: Self, otherwise: Self) -> Self {
        Self {
            low: b.select(condition, then.low, otherwise.low),
            high: b.select(condition, then.high, otherwise.high),
        }
    }

    pub fn equals(self, b: &mut Builder, other: Self) -> Value {
        let low = b.compare(CompareOp::Eq, self.low, other.low);
        let high = b.compare(CompareOp::Eq, self.high, other.high);
        b.and(low, high)
    }

    /// Compares as signed numbers if `high` is `I64`, and as unsigned ones if it is `U64`.
    pub fn is_below(self, b: &mut Builder, other: Self, high: Type) -> Value {
        let [x, y] = [self, other].map(|number| b.bitcast(number.high, high));
        let is_tied = b.compare(CompareOp::Eq, x, y);
        let by_low = b.compare(CompareOp::Lt, self.low, other.low);
        let by_high = b.compare(CompareOp::Lt, x, y);
        b.select(is_tied, by_low, by_high)
    }

    pub fn is_negative(self, b: &mut Builder) -> Value {
        let high = b.bitcast(self.high, Type::I64);
        b.compare_with(CompareOp::Lt, high, 0)
    }

    pub fn differs_in_sign(self, b: &mut Builder, other: Self) -> Value {
        let [x, y] = [self, other].map(|number| number.is_negative(b));
        b.binary(Xor, x, y)
    }

    pub fn negate_if(self, b: &mut Builder, condition: Value) -> Self {
        let negated = Self::constant(b, 0).sub(b, self);
        Self::select(b, condition, negated, self)
    }

    /// The size of a signed number, as an unsigned one.
    pub fn magnitude(self, b: &mut Builder) -> Self {
        let is_negative = self.is_negative(b);
        self.negate_if(b, is_negative)
    }

    /// An unsigned number as an `F64`, rounded twice.
    fn roughly(self, b: &mut Builder) -> Value {
        let [low, high] = [self.low, self.high].map(|word| b.convert(word, Type::F64));
        let unit = b.constant(TWO_TO_THE_64);
        b.fma(high, unit, low)
    }

    /// The nearest `F64` to a signed number. It is cut into two parts that floats hold exactly, so
    /// only their sum rounds. Where 104 bits are too few, the lowest stands for all below it.
    pub fn to_float(self, b: &mut Builder) -> Value {
        const DIGITS: i128 = (1 << 52) - 1;
        let size = self.magnitude(b);
        let bits_from = |b: &mut Builder, from: i128| {
            let low = b.binary_with(Shr, size.low, from);
            let high = b.binary_with(Shl, size.high, 64 - from);
            b.binary(Or, low, high)
        };
        let short = [bits_from(b, 52), size.low];
        let lost = b.binary_with(And, size.low, (1 << 24) - 1);
        let sticky = b.binary_with(Min, lost, 1);
        let middle = bits_from(b, 24);
        let long = [
            b.binary_with(Shr, size.high, 12),
            b.binary(Or, middle, sticky),
        ];
        let is_short = b.compare_with(CompareOp::Lt, size.high, 1 << 40);
        let [upper, lower] = [0, 1].map(|part| b.select(is_short, short[part], long[part]));
        let lower = b.binary_with(And, lower, DIGITS);
        let [upper, lower] = [upper, lower].map(|part| b.convert(part, Type::F64));
        let [radix, one, unit] = [1_u64 << 52, 1, 1 << 24].map(|n| b.constant(n as f64));
        let (sum, unit) = (b.fma(upper, radix, lower), b.select(is_short, one, unit));
        let size = b.binary(Mul, sum, unit);
        let (is_negative, negated) = (self.is_negative(b), b.unary(UnaryOp::Neg, size));
        b.select(is_negative, negated, size)
    }

    /// The whole part of an `F64` that is not negative.
    pub fn truncate(b: &mut Builder, float: Value) -> Self {
        let unit = b.constant(TWO_TO_THE_64);
        let high = b.binary(Div, float, unit);
        let high = b.unary(UnaryOp::Trunc, high);
        let taken = b.binary(Mul, high, unit);
        let low = b.binary(Sub, float, taken);
        Self {
            low: b.convert(low, Type::U64),
            high: b.convert(high, Type::U64),
        }
    }
}
