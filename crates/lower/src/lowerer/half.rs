//! 16-bit floats, which go in and out as their bits and are `F32`s in between.
//!
//! Each result is rounded to 16 bits again, as Arrow does it.

use datafusion::arrow::datatypes::DataType;
use manylane_kernel::{BinaryOp, CompareOp, Type, UnaryOp, Value};

use super::{Lowerer, SqlValue};

/// Between the exponents' biases, at the place of an `F32`'s.
const REBIAS: i128 = (127 - 15) << 23;

impl Lowerer {
    /// The `F32` for a `U16`.
    pub(super) fn widen_half(&mut self, bits: Value) -> Value {
        let b = &mut self.b;
        let bits = b.convert(bits, Type::U32);
        let (size, sign) = (
            b.binary_with(BinaryOp::And, bits, 0x7fff),
            b.binary_with(BinaryOp::And, bits, 0x8000),
        );
        let (moved, is_finite) = (
            b.binary_with(BinaryOp::Shl, size, 13),
            b.compare_with(CompareOp::Lt, size, 0x7c00),
        );
        let [normal, special] =
            [REBIAS, 2 * REBIAS].map(|bias| b.binary_with(BinaryOp::Add, moved, bias));
        let (large, count) = (
            b.select(is_finite, normal, special),
            b.convert(size, Type::I32),
        );
        let (count, unit) = (
            b.convert(count, Type::F32),
            b.constant(1.0 / (1 << 24) as f32),
        );
        let small = b.binary(BinaryOp::Mul, count, unit);
        let (small, is_small) = (
            b.bitcast(small, Type::U32),
            b.compare_with(CompareOp::Lt, size, 0x400),
        );
        let (positive, sign) = (
            b.select(is_small, small, large),
            b.binary_with(BinaryOp::Shl, sign, 16),
        );
        let bits = b.binary(BinaryOp::Or, positive, sign);
        b.bitcast(bits, Type::F32)
    }

    /// The `U16` nearest to an `F32`, and of two the even one.
    pub(super) fn narrow_half(&mut self, value: Value) -> Value {
        let bits = self.bits(value);
        let b = &mut self.b;
        let (size, sign) = (
            b.binary_with(BinaryOp::And, bits, 0x7fff_ffff),
            b.binary_with(BinaryOp::Shr, bits, 16),
        );
        let odd = b.binary_with(BinaryOp::Shr, size, 13);
        let (odd, normal) = (
            b.binary_with(BinaryOp::And, odd, 1),
            b.binary_with(BinaryOp::Sub, size, REBIAS - 0xfff),
        );
        let normal = b.binary(BinaryOp::Add, normal, odd);
        let normal = b.binary_with(BinaryOp::Shr, normal, 13);
        let normal = b.binary_with(BinaryOp::Min, normal, 0x7c00);
        // The last place of a number from 0.5 on is that of a subnormal half.
        let (small, half) = (b.unary(UnaryOp::Abs, value), b.constant(0.5_f32));
        let small = b.binary(BinaryOp::Add, small, half);
        let small = b.bitcast(small, Type::U32);
        let small = b.binary_with(BinaryOp::Sub, small, 0.5_f32.to_bits().into());
        let (is_small, is_number) = (
            b.compare_with(CompareOp::Lt, size, 113 << 23),
            b.compare_with(CompareOp::Le, size, 255 << 23),
        );
        let (number, nan) = (b.select(is_small, small, normal), b.constant(0x7e00_u32));
        let (positive, sign) = (
            b.select(is_number, number, nan),
            b.binary_with(BinaryOp::And, sign, 0x8000),
        );
        let bits = b.binary(BinaryOp::Or, positive, sign);
        b.convert(bits, Type::U16)
    }

    /// `a`, rounded if it is a half.
    pub(super) fn round_half(&mut self, a: SqlValue) -> SqlValue {
        if a.ty != DataType::Float16 {
            return a;
        }
        let bits = self.narrow_half(a.value);
        a.with_value(self.widen_half(bits))
    }
}
