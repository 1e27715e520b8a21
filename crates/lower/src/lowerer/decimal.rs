//! Lowers `Decimal128`, exactly and by Arrow's rules.
//!
//! Range analysis removes most of the cost. Before each morsel the host notes how many bits its
//! decimals need, and lowering carries that bound through every operation. A value that fits 62 bits is
//! one `I64` and needs no check. Any other is [`WideInt`], and is checked for overflow where its bound
//! allows one.

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;
use manylane_common::encoding::decimals::bits_of;
use manylane_functions::number::Rounding;
use manylane_functions::number::decimal::{Digits, MAX_DIGITS};
use manylane_kernel::{BinaryOp, CompareOp, Type, UnaryOp, Value};

use super::wide::WideInt;
use super::{Lowerer, SqlValue};
use crate::not_fused::{Lowered, NotFused};
use crate::types::kernel_type;

/// The largest [`SqlValue::bits`] of a value that is one word, and of one that cannot overflow two.
pub(super) const NARROW_BITS: u32 = 62;
pub(super) const WIDE_BITS: u32 = 126;

/// The precision and the scale.
pub(super) fn digits(ty: &DataType) -> Option<(u32, u32)> {
    match *ty {
        DataType::Decimal128(precision, scale @ 0..=38) => Some((precision.into(), scale as u32)),
        _ => None,
    }
}

impl Lowerer {
    /// `a` in two words.
    pub(super) fn wide(&mut self, a: &SqlValue) -> WideInt {
        let high = a
            .high
            .unwrap_or_else(|| self.b.binary_with(BinaryOp::Shr, a.value, 63));
        WideInt {
            low: self.b.bitcast(a.value, Type::U64),
            high: self.b.bitcast(high, Type::U64),
        }
    }

    /// `like` with the value `wide`, which is within `bits`.
    pub(super) fn sized(&mut self, like: &SqlValue, wide: WideInt, bits: u32) -> SqlValue {
        SqlValue {
            value: self.b.bitcast(wide.low, Type::I64),
            high: (bits > NARROW_BITS).then(|| self.b.bitcast(wide.high, Type::I64)),
            bits: bits.min(WIDE_BITS + 1),
            ..like.clone()
        }
    }

    fn whole(&mut self, like: &SqlValue, value: i128) -> SqlValue {
        let wide = WideInt::constant(&mut self.b, value);
        self.sized(like, wide, bits_of(value))
    }

    /// Whether `a` fits its low word.
    pub(super) fn is_narrow(&mut self, a: &SqlValue) -> Value {
        a.high.map_or(self.always, |high| {
            let sign = self.b.binary_with(BinaryOp::Shr, a.value, 63);
            self.b.compare(CompareOp::Eq, high, sign)
        })
    }

    /// `a op b` as integers, and whether it overflows or divides by zero.
    fn exact(&mut self, op: BinaryOp, a: &SqlValue, b: &SqlValue) -> (SqlValue, Value) {
        use BinaryOp::{Add, Div, Mul, Rem, Sub};
        let bits = match op {
            Add | Sub => a.bits.max(b.bits) + 1,
            Mul => a.bits + b.bits,
            Div => a.bits,
            _ => a.bits.min(b.bits),
        };
        let mut fails = self.never;
        if matches!(op, Div | Rem) {
            let zero = self.whole(b, 0);
            fails = self.compare(CompareOp::Eq, b, &zero);
        }
        if bits.max(a.bits).max(b.bits) <= NARROW_BITS {
            let value = self.b.binary(op, a.value, b.value);
            return (
                SqlValue {
                    bits,
                    ..a.with_value(value)
                },
                fails,
            );
        }
        let (x, y, builder) = (self.wide(a), self.wide(b), &mut self.b);
        let result = match op {
            Add => x.add(builder, y),
            Sub => x.sub(builder, y),
            Mul => x.mul(builder, y),
            Div => x.div_rem(builder, y).0,
            _ => x.div_rem(builder, y).1,
        };
        if bits.max(a.bits) > WIDE_BITS {
            let overflows = match op {
                Mul => x.mul_overflows(builder, y),
                Div | Rem => {
                    let [least, minus_one] = [i128::MIN, -1].map(|n| WideInt::constant(builder, n));
                    let (x, y) = (x.equals(builder, least), y.equals(builder, minus_one));
                    builder.and(x, y)
                }
                _ => {
                    let differ = x.differs_in_sign(builder, y);
                    let grows = if op == Add {
                        builder.not(differ)
                    } else {
                        differ
                    };
                    let flipped = x.differs_in_sign(builder, result);
                    builder.and(grows, flipped)
                }
            };
            fails = self.or(fails, overflows);
        }
        (self.sized(a, result, bits), fails)
    }

    /// `a` times ten to the `power`, and whether it overflows.
    fn scale_up(&mut self, a: &SqlValue, power: u32) -> Option<(SqlValue, Value)> {
        if power == 0 {
            return Some((a.clone(), self.never));
        }
        let factor = self.whole(a, 10_i128.checked_pow(power)?);
        Some(self.exact(BinaryOp::Mul, a, &factor))
    }

    /// `a` over ten to the `power`, rounded toward zero.
    fn scale_down(&mut self, a: &SqlValue, power: u32) -> SqlValue {
        let divisor = self.whole(a, 10_i128.pow(power));
        let quotient = self.exact(BinaryOp::Div, a, &divisor).0;
        let wide = self.wide(&quotient);
        self.sized(a, wide, a.bits.saturating_sub(divisor.bits - 1))
    }

    /// Whether `a` lies between two bounds, both included.
    fn spans(&mut self, a: &SqlValue, (least, greatest): (i128, i128)) -> Value {
        if a.bits <= WIDE_BITS && least <= -(1 << a.bits) && 1 << a.bits <= greatest {
            return self.always;
        }
        let [least, greatest] = [least, greatest].map(|bound| self.whole(a, bound));
        let above = self.compare(CompareOp::Le, &least, a);
        let below = self.compare(CompareOp::Le, a, &greatest);
        self.and(above, below)
    }

    /// Arithmetic on two decimals, whose result DataFusion gives the type `ty`.
    pub(super) fn decimal_arithmetic(
        &mut self,
        op: Operator,
        [a, b]: [&SqlValue; 2],
        ty: DataType,
        mask: Value,
    ) -> Option<SqlValue> {
        let [left, right, scale] = [digits(&a.ty)?.1, digits(&b.ty)?.1, digits(&ty)?.1];
        let aligned = || Some([scale.checked_sub(left)?, scale.checked_sub(right)?]);
        let (op, powers) = match op {
            Operator::Plus => (BinaryOp::Add, aligned()?),
            Operator::Minus => (BinaryOp::Sub, aligned()?),
            Operator::Modulo => (BinaryOp::Rem, aligned()?),
            Operator::Multiply if scale == left + right => (BinaryOp::Mul, [0, 0]),
            _ => return None,
        };
        let (x, x_fails) = self.scale_up(a, powers[0])?;
        let (y, y_fails) = self.scale_up(b, powers[1])?;
        let (result, fails) = self.exact(op, &x, &y);
        let (valid, either_fails) = (self.and(a.valid, b.valid), self.or(x_fails, y_fails));
        let fails = self.or(either_fails, fails);
        self.fail(mask, valid, fails);
        Some(SqlValue {
            valid,
            ty,
            ..result
        })
    }

    /// The same where the result may outgrow its precision, and division, which rounds.
    pub(super) fn checked_decimals(
        &mut self,
        op: Operator,
        [a, b]: [&SqlValue; 2],
        ty: &DataType,
        mask: Value,
    ) -> Option<SqlValue> {
        let (precision, scale) = digits(ty)?;
        let result = if op == Operator::Divide {
            // Otherwise the scaled dividend might need more than 128 bits, although the quotient does not.
            let room = Digits::of(&a.ty)?.after(op, Digits::of(&b.ty)?).precision();
            let power = (scale + digits(&b.ty)?.1).checked_sub(digits(&a.ty)?.1);
            let dividend = self.scale_up(a, power.filter(|_| room <= MAX_DIGITS)?)?.0;
            let (quotient, fails) = self.divide(Rounding::Nearest, &dividend, b);
            let (valid, ty) = (self.and(a.valid, b.valid), ty.clone());
            self.fail(mask, valid, fails);
            SqlValue {
                valid,
                ty,
                ..quotient
            }
        } else {
            self.decimal_arithmetic(op, [a, b], ty.clone(), mask)?
        };
        let (result, fits) = self.limit(&result, self.never, precision);
        Some(self.fitted(result, fits, false, mask))
    }

    /// `a / b` as integers of at most 38 digits, rounded, and whether `b` is zero.
    fn divide(&mut self, rounding: Rounding, a: &SqlValue, b: &SqlValue) -> (SqlValue, Value) {
        let (quotient, fails) = self.exact(BinaryOp::Div, a, b);
        if rounding == Rounding::TowardZero {
            return (quotient, fails);
        }
        let taken = self.exact(BinaryOp::Mul, &quotient, b).0;
        let rest = self.exact(BinaryOp::Sub, a, &taken).0;
        let wide = self.wide(&rest);
        let rest = self.sized(a, wide, a.bits.min(b.bits));
        let [zero, up, down] = [0, 1, -1].map(|n| self.whole(a, n));
        let [rest_is_negative, b_is_negative] =
            [&rest, b].map(|own| self.compare(CompareOp::Lt, own, &zero));
        let goes_down = self
            .b
            .binary(BinaryOp::Xor, rest_is_negative, b_is_negative);
        let moves = if rounding == Rounding::Nearest {
            let [rest, b] = [&rest, b].map(|own| self.decimal_sign(own, true, self.never));
            let missing = self.exact(BinaryOp::Sub, &b, &rest).0;
            self.compare(CompareOp::Le, &missing, &rest)
        } else {
            let is_whole = self.compare(CompareOp::Eq, &rest, &zero);
            let is_its_way = if rounding == Rounding::Down {
                goes_down
            } else {
                self.not(goes_down)
            };
            self.and_not(is_its_way, is_whole)
        };
        let step = self.choose(goes_down, &down, &up);
        let step = self.choose(moves, &step, &zero);
        (self.exact(BinaryOp::Add, &quotient, &step).0, fails)
    }

    /// `a` with `kept` decimals, in the type `ty`.
    pub(super) fn round_decimal(
        &mut self,
        rounding: Rounding,
        a: &SqlValue,
        kept: i128,
        ty: &DataType,
        mask: Value,
    ) -> Option<SqlValue> {
        let power = u32::try_from(i128::from(digits(&a.ty)?.1) - kept).ok()?;
        let unit = self.whole(a, 10_i128.checked_pow(power)?);
        let quotient = self.divide(rounding, a, &unit).0;
        let wide = self.wide(&quotient);
        let quotient = self.sized(a, wide, a.bits.saturating_sub(unit.bits - 1) + 1);
        let (result, overflows) = self.scale_up(&quotient, (-kept).max(0) as u32)?;
        let (result, fits) = self.limit(&result, overflows, digits(ty)?.0);
        let ty = ty.clone();
        Some(self.fitted(SqlValue { ty, ..result }, fits, false, mask))
    }

    /// `-a`, or `|a|` if `absolute`. Only `abs` fails on the least number.
    pub(super) fn decimal_sign(&mut self, a: &SqlValue, absolute: bool, mask: Value) -> SqlValue {
        let zero = self.whole(a, 0);
        let (negated, fails) = self.exact(BinaryOp::Sub, &zero, a);
        if !absolute {
            return negated;
        }
        self.fail(mask, a.valid, fails);
        let is_negative = self.compare(CompareOp::Lt, a, &zero);
        self.choose(is_negative, &negated, a)
    }

    /// A cast from or to a decimal, and whether the value fits.
    pub(super) fn decimal_cast(
        &mut self,
        a: &SqlValue,
        to: &DataType,
    ) -> Lowered<(SqlValue, Value)> {
        let no_form = || NotFused::no_form(format_args!("casting {} to {to}", a.ty));
        let (result, fits) = match (digits(&a.ty), digits(to)) {
            (Some(from), Some(to)) => self.rescale(a, from, to).ok_or_else(no_form)?,
            (Some((_, scale)), None) if to.is_floating() => {
                let float = match a.high {
                    Some(_) => self.wide(a).to_float(&mut self.b),
                    None => self.b.convert(a.value, Type::F64),
                };
                let divisor = self.b.constant(10_f64.powi(scale as i32));
                let value = self.b.binary(BinaryOp::Div, float, divisor);
                let value = self.b.convert(value, kernel_type(to)?);
                (SqlValue::new(value, a.valid, to.clone()), self.always)
            }
            (Some((_, scale)), None) if to.is_integer() => {
                let (whole, target) = (self.scale_down(a, scale), kernel_type(to)?);
                let value = self.b.convert(whole.value, target);
                let fits = self.spans(&whole, target.range());
                (SqlValue::new(value, a.valid, to.clone()), fits)
            }
            (None, Some((precision, scale))) if a.ty.is_floating() => {
                self.decimal_of_float(a, precision, scale)
            }
            (None, Some((precision, scale))) if a.ty.is_integer() => {
                let ty = self.b.ty(a.value);
                let word = a.with_value(self.b.convert(a.value, Type::I64));
                let mut wide = self.wide(&word);
                if !ty.is_signed() {
                    wide.high = self.b.constant(0_u64);
                }
                let (least, greatest) = self.bounds(a.value);
                let whole = self.sized(a, wide, bits_of(least).max(bits_of(greatest)));
                let (scaled, overflows) = self.scale_up(&whole, scale).ok_or_else(no_form)?;
                self.limit(&scaled, overflows, precision)
            }
            _ => return Err(no_form()),
        };
        let ty = to.clone();
        Ok((SqlValue { ty, ..result }, fits))
    }

    /// `a` as a decimal of `precision` digits, and whether it is one and has not overflowed.
    fn limit(&mut self, a: &SqlValue, overflows: Value, precision: u32) -> (SqlValue, Value) {
        let most = 10_i128.pow(precision) - 1;
        let (spans, wide) = (self.spans(a, (-most, most)), self.wide(a));
        let limited = self.sized(a, wide, a.bits.min(bits_of(most)));
        (limited, self.and_not(spans, overflows))
    }

    /// Arrow checks the result only if the two types leave room for it not to fit.
    fn rescale(
        &mut self,
        a: &SqlValue,
        from: (u32, u32),
        to: (u32, u32),
    ) -> Option<(SqlValue, Value)> {
        let (result, overflows, is_checked) = if let Some(power) = to.1.checked_sub(from.1) {
            let (result, overflows) = self.scale_up(a, power)?;
            (result, overflows, from.0 + power > to.0)
        } else {
            // Halves round away from zero, which the first digit that is dropped tells.
            let power = from.1 - to.1;
            let tenths = self.scale_down(a, power - 1);
            let [zero, up, down] = [0, 5, -5].map(|n| self.whole(a, n));
            let is_negative = self.compare(CompareOp::Lt, a, &zero);
            let half = self.choose(is_negative, &down, &up);
            let (biased, overflows) = self.exact(BinaryOp::Add, &tenths, &half);
            (
                self.scale_down(&biased, 1),
                overflows,
                from.0 >= to.0 + power,
            )
        };
        Some(match is_checked {
            true => self.limit(&result, overflows, to.0),
            false => (result, self.always),
        })
    }

    fn decimal_of_float(&mut self, a: &SqlValue, precision: u32, scale: u32) -> (SqlValue, Value) {
        let b = &mut self.b;
        let (float, factor) = (
            b.convert(a.value, Type::F64),
            b.constant(10_f64.powi(scale as i32)),
        );
        let scaled = b.binary(BinaryOp::Mul, factor, float);
        let whole = b.unary(UnaryOp::Round, scaled);
        let size = b.unary(UnaryOp::Abs, whole);
        // The greatest float below ten to the precision.
        let bound = 10_i128.pow(precision);
        let most = match bound as f64 {
            nearest if (nearest as i128) < bound => nearest,
            nearest => nearest.next_down(),
        };
        let most = b.constant(most);
        let fits = b.compare(CompareOp::IeeeLe, size, most);
        let wide = if bits_of(bound) <= NARROW_BITS {
            let word = a.with_value(b.convert(whole, Type::I64));
            self.wide(&word)
        } else {
            let is_negative = b.compare_with(CompareOp::IeeeLt, whole, 0);
            WideInt::truncate(b, size).negate_if(b, is_negative)
        };
        (self.sized(a, wide, bits_of(bound)), fits)
    }
}
