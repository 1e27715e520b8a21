//! Turns the math functions into IR, by running them on lanes that record each operation.

use std::cell::RefCell;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Shl, Shr, Sub};

use crate::math::{Bits, Function, Lanes, Operand, for_function};
use crate::{
    BinaryOp, Builder, CompareOp, Kernel, MathFunction, Scalar, Sink, Type, UnaryOp, Value,
};

/// A math function as kernels. Each reads one `F64` column per argument and has an emit sink.
#[derive(Clone, Debug)]
pub struct Traced {
    /// Emits the value. If there is a rare path, also emits whether this row needs it instead.
    pub common: Kernel,
    /// Emits the value for the rows that need it.
    pub rare: Option<Kernel>,
}

/// `function` as optimised kernels, which give the bits of [`evaluate`](crate::math::evaluate).
pub fn trace(function: MathFunction) -> Traced {
    for_function!(function, trace_paths(function.arity()))
}

fn trace_paths<F: Function>(arity: usize) -> Traced {
    let common = record(arity, |x, y| {
        let mut outputs = vec![F::common(x, y).value];
        outputs.extend(F::HAS_RARE.then(|| F::is_rare(x, y).value));
        outputs
    });
    let rare = F::HAS_RARE.then(|| record(arity, |x, y| vec![F::rare(x, y).value]));
    Traced { common, rare }
}

fn record(arity: usize, body: impl for<'a> Fn(Node<'a>, Node<'a>) -> Vec<Value>) -> Kernel {
    let builder = RefCell::new(Builder::new());
    let column = || {
        let value = builder.borrow_mut().column(Type::F64);
        Node {
            builder: &builder,
            value,
        }
    };
    let x = column();
    let outputs = body(x, if arity == 2 { column() } else { x });
    let kernel = builder.into_inner().finish(Sink::Emit(outputs));
    kernel.expect("lane code is well typed").optimize()
}

/// A value in the kernel being written. It serves as floats, bits and masks alike: the generic
/// code keeps those apart, and the verifier checks the result.
#[derive(Clone, Copy)]
struct Node<'a> {
    builder: &'a RefCell<Builder>,
    value: Value,
}

impl Node<'_> {
    fn then(self, write: impl FnOnce(&mut Builder) -> Value) -> Self {
        let value = write(&mut self.builder.borrow_mut());
        Node { value, ..self }
    }

    fn literal(self, value: impl Into<Scalar>) -> Self {
        self.then(|b| b.constant(value))
    }

    fn unary(self, op: UnaryOp) -> Self {
        self.then(|b| b.unary(op, self.value))
    }

    fn binary(self, op: BinaryOp, other: Self) -> Self {
        self.then(|b| b.binary(op, self.value, other.value))
    }

    fn compare(self, op: CompareOp, other: Self) -> Self {
        self.then(|b| b.compare(op, self.value, other.value))
    }

    fn bitcast(self, ty: Type) -> Self {
        self.then(|b| b.bitcast(self.value, ty))
    }
}

impl Lanes for Node<'_> {
    type Bits = Self;
    type Mask = Self;

    fn constant(self, value: f64) -> Self {
        self.literal(value)
    }

    fn abs(self) -> Self {
        self.unary(UnaryOp::Abs)
    }

    fn sqrt(self) -> Self {
        self.unary(UnaryOp::Sqrt)
    }

    fn trunc(self) -> Self {
        self.unary(UnaryOp::Trunc)
    }

    fn fma(self, factor: impl Operand<Self>, addend: impl Operand<Self>) -> Self {
        let (factor, addend) = (factor.lanes(self), addend.lanes(self));
        self.then(|b| b.fma(self.value, factor.value, addend.value))
    }

    fn less(self, other: impl Operand<Self>) -> Self {
        self.compare(CompareOp::IeeeLt, other.lanes(self))
    }

    fn equal(self, other: impl Operand<Self>) -> Self {
        self.compare(CompareOp::IeeeEq, other.lanes(self))
    }

    fn select(mask: Self, then: Self, otherwise: Self) -> Self {
        mask.then(|b| b.select(mask.value, then.value, otherwise.value))
    }

    // Needs no `Canonical`: a NaN's bits reach only results that are NaN anyway, or are discarded.
    fn to_bits(self) -> Self {
        self.bitcast(Type::U64)
    }

    fn from_bits(bits: Self) -> Self {
        bits.bitcast(Type::F64)
    }

    fn top_bit(bits: Self) -> Self {
        bits.bitcast(Type::I64)
            .compare(CompareOp::Lt, bits.literal(0_i64))
    }
}

impl Bits for Node<'_> {
    fn constant(self, value: u64) -> Self {
        self.literal(value)
    }

    fn wrapping_add(self, other: Self) -> Self {
        self + other
    }

    fn wrapping_sub(self, other: Self) -> Self {
        self - other
    }
}

impl Operand<Self> for Node<'_> {
    fn lanes(self, _: Self) -> Self {
        self
    }
}

macro_rules! unary {
    ($($operator:ident $method:ident),*) => {$(
        impl $operator for Node<'_> {
            type Output = Self;

            fn $method(self) -> Self {
                self.unary(UnaryOp::$operator)
            }
        }
    )*};
}

macro_rules! binary {
    ($($operator:ident $method:ident $opcode:ident),*) => {$(
        impl $operator for Node<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(BinaryOp::$opcode, other)
            }
        }
    )*};
}

macro_rules! shift {
    ($($operator:ident $method:ident),*) => {$(
        impl $operator<u32> for Node<'_> {
            type Output = Self;

            fn $method(self, count: u32) -> Self {
                self.binary(BinaryOp::$operator, self.literal(u64::from(count)))
            }
        }
    )*};
}

unary!(Neg neg, Not not);
binary!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div);
binary!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);
shift!(Shl shl, Shr shr);
