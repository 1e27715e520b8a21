//! The operations: for each, the types that it accepts and its scalar reference.
//!
//! Every operation is total. Integers wrap, and floats follow IEEE 754 with rounding to nearest,
//! subnormals and no contraction. Which NaN an operation returns is left to the device, and no
//! other result depends on it: see [`UnaryOp::Canonical`].

use std::cmp::Ordering;

use crate::opcodes::opcodes;
use crate::vector::Metric;
use crate::{MathFunction, Scalar, Type, Value, math};

/// What an instruction does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// This row of the input column with the given index.
    Column(usize),
    /// The argument with the given index, which is the same for all rows.
    Argument(usize),
    /// A value known when the kernel is compiled.
    Constant(Scalar),
    /// The morsel's `first_row` plus this row's position in the morsel, as a `U64`.
    RowIndex,
    /// The morsel's `threshold`, a `U64`.
    Threshold,
    /// The number at a `U32` position in the table with the given index, or its last if the position
    /// is past its end.
    Lookup(usize, Value),
    /// The number, as a `U32`, of a `U64` key in the [slots](crate::Table::slots) of the table with
    /// the given index, or [`NOT_FOUND`](crate::NOT_FOUND).
    Find(usize, Value),
    /// What a metric [gives](Metric::measure) for two vectors, as an `F64`. The first operand reads a
    /// [column of vectors](crate::Builder::lists).
    Measure(Metric, Value, Other),
    /// Takes the row through the rest of the code as many times as a `U32` says, and gives the
    /// number of each iteration, from zero.
    Each(Value),
    /// An operation whose operand has the type of its result.
    Unary(UnaryOp, Value),
    /// An operation whose operands have the type of its result.
    Binary(BinaryOp, Value, Value),
    /// A comparison of two numbers of one type.
    Compare(CompareOp, Value, Value),
    /// `a * b + c` on floats, rounded once.
    Fma(Value, Value, Value),
    /// The second operand if the first is true, otherwise the third.
    Select(Value, Value, Value),
    /// A number or boolean as another numeric type, as Rust's `as` gives it: integers wrap, and a
    /// float is truncated and saturated, with NaN giving zero.
    Convert(Value),
    /// The same bits as another numeric type of the same width.
    Bitcast(Value),
    /// A function of `F64`s from [`math`]. A function of one operand names it twice.
    Math(MathFunction, Value, Value),
    /// Drops the row unless the operand is true: later `Fail`s and the sink do not see it.
    /// No instruction may use a `Filter` as its operand.
    Filter(Value),
    /// Fails the run at this row if the operand is true and the row has not been dropped.
    /// No instruction may use a `Fail` as its operand.
    Fail(Value),
}

/// The second vector of an [`Op::Measure`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Other {
    /// A value like its first.
    Column(Value),
    /// All of the table of `F64`s with the given index.
    Table(usize),
}

impl Op {
    /// This operation with each operand replaced, in order.
    pub fn map_operands(self, mut f: impl FnMut(Value) -> Value) -> Self {
        match self {
            Self::Column(_) | Self::Argument(_) | Self::Constant(_) | Self::RowIndex => self,
            Self::Threshold => self,
            Self::Lookup(table, a) => Self::Lookup(table, f(a)),
            Self::Find(table, a) => Self::Find(table, f(a)),
            Self::Measure(metric, a, Other::Column(b)) => {
                Self::Measure(metric, f(a), Other::Column(f(b)))
            }
            Self::Measure(metric, a, table) => Self::Measure(metric, f(a), table),
            Self::Each(a) => Self::Each(f(a)),
            Self::Unary(op, a) => Self::Unary(op, f(a)),
            Self::Binary(op, a, b) => Self::Binary(op, f(a), f(b)),
            Self::Compare(op, a, b) => Self::Compare(op, f(a), f(b)),
            Self::Fma(a, b, c) => Self::Fma(f(a), f(b), f(c)),
            Self::Select(a, b, c) => Self::Select(f(a), f(b), f(c)),
            Self::Convert(a) => Self::Convert(f(a)),
            Self::Bitcast(a) => Self::Bitcast(f(a)),
            Self::Math(function, a, b) => Self::Math(function, f(a), f(b)),
            Self::Filter(a) => Self::Filter(f(a)),
            Self::Fail(a) => Self::Fail(f(a)),
        }
    }

    /// The values that this operation reads, in order.
    pub fn operands(self) -> impl Iterator<Item = Value> {
        let (mut operands, mut count) = ([None; 3], 0);
        self.map_operands(|value| {
            operands[count] = Some(value);
            count += 1;
            value
        });
        operands.into_iter().flatten()
    }

    /// Whether this acts on the row instead of giving a value.
    pub fn is_effect(self) -> bool {
        matches!(self, Self::Filter(_) | Self::Fail(_))
    }

    /// The result of type `ty`, if this operation computes one and `operand` knows all it reads.
    pub fn evaluate(self, ty: Type, operand: impl Fn(Value) -> Option<Scalar>) -> Option<Scalar> {
        Some(match self {
            Self::Column(_) | Self::Argument(_) | Self::RowIndex => return None,
            Self::Threshold | Self::Lookup(..) | Self::Find(..) | Self::Measure(..) => return None,
            Self::Each(_) | Self::Filter(_) | Self::Fail(_) => return None,
            Self::Constant(value) => value,
            Self::Unary(op, a) => op.evaluate(operand(a)?),
            Self::Binary(op, a, b) => op.evaluate(operand(a)?, operand(b)?),
            Self::Compare(op, a, b) => op.evaluate(operand(a)?, operand(b)?).into(),
            Self::Fma(a, b, c) => {
                let [a, b, c] = [operand(a)?, operand(b)?, operand(c)?].map(Scalar::as_float);
                match ty {
                    Type::F32 => (a as f32).mul_add(b as f32, c as f32).into(),
                    _ => a.mul_add(b, c).into(),
                }
            }
            Self::Select(condition, a, b) => {
                operand(if operand(condition)?.as_bool() { a } else { b })?
            }
            Self::Convert(a) => match operand(a)? {
                a if a.ty().is_float() => Scalar::float(ty, a.as_float()),
                a => Scalar::int(ty, a.as_int()),
            },
            Self::Bitcast(a) => Scalar::from_bits(ty, operand(a)?.bits()),
            Self::Math(function, a, b) => {
                math::evaluate(function, operand(a)?.as_float(), operand(b)?.as_float()).into()
            }
        })
    }
}

opcodes! {
    /// An operation on one value.
    UnaryOp {
        Neg = "neg",
        /// Logical on booleans, bitwise on integers.
        Not = "not",
        /// The least signed integer stays itself.
        Abs = "abs",
        Sqrt = "sqrt",
        Floor = "floor",
        Ceil = "ceil",
        Trunc = "trunc",
        /// To the nearest integer, halves away from zero.
        Round = "round",
        /// Replaces any NaN by [`Scalar::nan`]. A float must pass through this before its bits
        /// are looked at, unless it cannot be NaN. Sinks do it themselves.
        Canonical = "canonical",
        /// The number of bits that are set in a `U32`.
        CountOnes = "count_ones",
    }
}

impl UnaryOp {
    /// Whether the operation is defined on `ty`.
    pub const fn accepts(self, ty: Type) -> bool {
        match self {
            Self::Neg | Self::Abs => ty.is_float() || ty.is_signed(),
            Self::Not => !ty.is_float(),
            Self::CountOnes => matches!(ty, Type::U32),
            Self::Sqrt | Self::Floor | Self::Ceil | Self::Trunc | Self::Round | Self::Canonical => {
                ty.is_float()
            }
        }
    }

    /// The scalar reference.
    pub fn evaluate(self, a: Scalar) -> Scalar {
        let ty = a.ty();
        let float = |f: fn(f64) -> f64| Scalar::float(ty, f(a.as_float()));
        match self {
            Self::Neg if ty.is_float() => float(|a| -a),
            Self::Neg => Scalar::int(ty, -a.as_int()),
            Self::Not => Scalar::from_bits(ty, !a.bits()),
            Self::Abs if ty.is_float() => float(f64::abs),
            Self::Abs => Scalar::int(ty, a.as_int().abs()),
            Self::Sqrt => float(f64::sqrt),
            Self::Floor => float(f64::floor),
            Self::Ceil => float(f64::ceil),
            Self::Trunc => float(f64::trunc),
            Self::Round => float(f64::round),
            Self::Canonical => a.canonical(),
            Self::CountOnes => a.bits().count_ones().into(),
        }
    }
}

opcodes! {
    /// An operation on two values of one type.
    BinaryOp {
        Add = "add",
        Sub = "sub",
        Mul = "mul",
        /// Integers truncate toward zero, and a zero divisor gives zero.
        Div = "div",
        /// Exact, with the sign of the dividend. A zero integer divisor gives zero.
        Rem = "rem",
        /// The upper half of the double-width product.
        MulHigh = "mul_high",
        And = "and",
        Or = "or",
        Xor = "xor",
        /// The count is taken modulo the type's width.
        Shl = "shl",
        /// Arithmetic on signed types. The count is taken modulo the type's width.
        Shr = "shr",
        /// Among floats `-0.0` is below `0.0`, and NaN is above all else.
        Min = "min",
        /// Among floats `-0.0` is below `0.0`, and NaN is above all else.
        Max = "max",
    }
}

impl BinaryOp {
    /// Whether the operation is defined on `ty`.
    pub const fn accepts(self, ty: Type) -> bool {
        match self {
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Rem | Self::Min | Self::Max => {
                !matches!(ty, Type::Bool)
            }
            Self::MulHigh | Self::Shl | Self::Shr => ty.is_integer(),
            Self::And | Self::Or | Self::Xor => !ty.is_float(),
        }
    }

    /// Whether swapping the operands leaves the result alone.
    pub const fn is_commutative(self) -> bool {
        !matches!(
            self,
            Self::Sub | Self::Div | Self::Rem | Self::Shl | Self::Shr
        )
    }

    /// The scalar reference.
    pub fn evaluate(self, a: Scalar, b: Scalar) -> Scalar {
        let ty = a.ty();
        let (i, j) = (a.as_int(), b.as_int());
        // An f64 has over twice an f32's digits, so rounding its result again is exact for f32.
        let (x, y) = (a.as_float(), b.as_float());
        let either = |int: i128, float: f64| match ty.is_float() {
            true => Scalar::float(ty, float),
            false => Scalar::int(ty, int),
        };
        let count = b.bits() % u64::from(ty.bits());
        let order = || match ty.is_float() {
            true => (a.canonical().as_float()).total_cmp(&b.canonical().as_float()),
            false => i.cmp(&j),
        };
        match self {
            Self::Add => either(i + j, x + y),
            Self::Sub => either(i - j, x - y),
            Self::Mul => either(i.wrapping_mul(j), x * y),
            Self::Div => either(i.checked_div(j).unwrap_or(0), x / y),
            Self::Rem => either(i.checked_rem(j).unwrap_or(0), x % y),
            Self::MulHigh => Scalar::int(ty, i.wrapping_mul(j) >> ty.bits()),
            Self::And => Scalar::int(ty, i & j),
            Self::Or => Scalar::int(ty, i | j),
            Self::Xor => Scalar::int(ty, i ^ j),
            Self::Shl => Scalar::int(ty, i << count),
            Self::Shr => Scalar::int(ty, i >> count),
            Self::Min if order().is_le() => a,
            Self::Max if order().is_ge() => a,
            Self::Min | Self::Max => b,
        }
    }
}

opcodes! {
    /// A comparison. `-0.0` equals `0.0`. In the plain forms NaN equals itself and is above all
    /// else, as in PostgreSQL; in the IEEE forms, which take floats only, NaN makes them false.
    CompareOp {
        Eq = "eq",
        Lt = "lt",
        Le = "le",
        IeeeEq = "ieee_eq",
        IeeeLt = "ieee_lt",
        IeeeLe = "ieee_le",
    }
}

impl CompareOp {
    /// Whether the comparison is defined on operands of `ty`.
    pub const fn accepts(self, ty: Type) -> bool {
        match self {
            Self::Eq | Self::Lt | Self::Le => !matches!(ty, Type::Bool),
            Self::IeeeEq | Self::IeeeLt | Self::IeeeLe => ty.is_float(),
        }
    }

    /// The scalar reference.
    pub fn evaluate(self, a: Scalar, b: Scalar) -> bool {
        let ieee = match a.ty().is_float() {
            true => a.as_float().partial_cmp(&b.as_float()),
            false => Some(a.as_int().cmp(&b.as_int())),
        };
        let total = ieee.unwrap_or(a.is_nan().cmp(&b.is_nan()));
        match self {
            Self::Eq => total.is_eq(),
            Self::Lt => total.is_lt(),
            Self::Le => total.is_le(),
            Self::IeeeEq => ieee.is_some_and(Ordering::is_eq),
            Self::IeeeLt => ieee.is_some_and(Ordering::is_lt),
            Self::IeeeLe => ieee.is_some_and(Ordering::is_le),
        }
    }
}
