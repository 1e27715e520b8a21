//! Values as the `U64`s that keys and ranks are made of.

use datafusion::physical_expr::PhysicalSortExpr;
use manylane_common::ExprRef;
use manylane_common::types::is_text;
use manylane_kernel::{BinaryOp, CompareOp, Scalar, Type, UnaryOp, Value};

use super::source::ColumnPart;
use super::{Lowerer, SqlValue};
use crate::not_fused::{Lowered, NotFused};

/// The value of the type `ty` that has this rank, in the low bits of a word. A rank is a word that sorts
/// as its value does.
#[inline]
pub fn unrank(ty: Type, rank: u64) -> u64 {
    let sign = 1 << (ty.bits() - 1);
    match ty {
        ty if ty.is_float() && rank & sign == 0 => !rank,
        ty if ty.is_float() || ty.is_signed() => rank ^ sign,
        _ => rank,
    }
}

impl Lowerer {
    /// `value` where `keep` is true, and otherwise zero.
    pub(super) fn or_zero(&mut self, keep: Value, value: Value) -> Value {
        let zero = self.b.constant(Scalar::from_bits(self.b.ty(value), 0));
        self.select(keep, value, zero)
    }

    /// An integer extended by its sign, or the bits of a float.
    pub(super) fn word(&mut self, a: &SqlValue) -> Value {
        let bits = self.bits(a.value);
        self.b.convert(bits, Type::U64)
    }

    /// A [word](Self::word) that is the same for `-0.0` as for `0.0`.
    pub(super) fn key_word(&mut self, a: &SqlValue) -> Value {
        let value = self.unsigned_zero(a.value);
        self.word(&a.with_value(value))
    }

    /// `value`, with `0.0` for `-0.0`.
    pub(super) fn unsigned_zero(&mut self, value: Value) -> Value {
        match self.b.ty(value).is_float() {
            true => self.b.binary_with(BinaryOp::Add, value, 0),
            false => value,
        }
    }

    /// A float as the bits that it has outside a kernel, and anything else as it is.
    pub(super) fn bits(&mut self, value: Value) -> Value {
        let ty = self.b.ty(value);
        if !ty.is_float() {
            return value;
        }
        let value = self.b.unary(UnaryOp::Canonical, value);
        self.b.bitcast(value, ty.unsigned())
    }

    /// A word that grows with `value`, in the order of [`BinaryOp::Max`].
    pub(super) fn rank(&mut self, value: Value) -> Value {
        let (ty, bits) = (self.b.ty(value), self.bits(value));
        let (mut bits, sign) = (self.b.bitcast(bits, ty.unsigned()), 1 << (ty.bits() - 1));
        if ty.is_float() {
            let is_positive = self.b.compare_with(CompareOp::Lt, bits, sign);
            let (above, below) = (
                self.b.binary_with(BinaryOp::Xor, bits, sign),
                self.b.not(bits),
            );
            bits = self.b.select(is_positive, above, below);
        } else if ty.is_signed() {
            bits = self.b.binary_with(BinaryOp::Xor, bits, sign);
        }
        self.b.convert(bits, Type::U64)
    }

    /// A word that never falls as `expr` grows, and whether that is not NULL.
    fn coarse_rank(&mut self, expr: &ExprRef) -> Lowered<(Value, Value)> {
        if is_text(&expr.data_type(&self.schema)?) {
            let source = self.derive(expr)?;
            if source.columns.is_empty() {
                return Err(NotFused::no_form("ordering by a constant string"));
            }
            self.check_fallibility(&source, self.always)?;
            return Ok((
                self.read_part(&source, ColumnPart::Prefix),
                self.read_validity(&source),
            ));
        }
        let a = self.operand(expr, self.always)?;
        let mut value = self.unsigned_zero(a.value);
        if let Some(high) = a.high {
            let sign = self.b.binary_with(BinaryOp::Shr, high, 63);
            let nearest = self.b.binary_with(BinaryOp::Xor, sign, i64::MAX.into());
            let is_narrow = self.is_narrow(&a);
            value = self.select(is_narrow, value, nearest);
        }
        Ok((self.rank(value), a.valid))
    }

    /// Drops the rows that `key` puts after the morsel's threshold, and gives each row's sort rank.
    ///
    /// A row never has a higher rank than one that it comes before, but may tie with it.
    pub(super) fn top_k(&mut self, key: &PhysicalSortExpr) -> Lowered<Value> {
        let (mut rank, valid) = self.coarse_rank(&key.expr)?;
        if key.options.descending {
            rank = self.b.not(rank);
        }
        let of_null = self
            .b
            .constant(if key.options.nulls_first { 0 } else { u64::MAX });
        let (rank, threshold) = (self.select(valid, rank, of_null), self.b.threshold());
        let may_stay = self.b.compare(CompareOp::Le, rank, threshold);
        self.keep(may_stay);
        Ok(rank)
    }
}
