//! Each operation of the IR as machine operations, with the bits of its scalar reference.

use std::sync::OnceLock;

use manylane_kernel::{
    BinaryOp, CompareOp, Instruction, Kernel, MathFunction, Op, ReduceOp, Reduction, Scalar, Type,
    UnaryOp, Value, trace,
};

use super::Width;
use super::body::*;
use crate::jit::region::{ALIVE, FAILING, FIRST_ROW, JitRegion, ORIGINS, STREAMS, THRESHOLD};

/// Whether code can be generated for an instruction of `kernel`. The tile executor is as fast or faster
/// on the rest: it has twice the lanes for `F32`, and a table's reads wait for memory either way.
pub(crate) fn supports(width: Width, kernel: &Kernel, Instruction { op, ty }: Instruction) -> bool {
    let is_f32 = ty == Type::F32 || op.operands().any(|a| kernel.ty(a) == Type::F32);
    match op {
        Op::Column(_) | Op::Constant(_) => true,
        Op::Argument(_) | Op::Lookup(..) | Op::Find(..) | Op::Each(_) | Op::Measure(..) => false,
        Op::Binary(BinaryOp::Rem, ..) => false,
        Op::Binary(BinaryOp::Div, ..) => ty == Type::F64,
        Op::Convert(a) if kernel.ty(a) == Type::F64 && ty.bits() == 64 => width == Width::Avx512,
        _ => !is_f32,
    }
}

pub(super) fn select(region: &JitRegion) -> Body {
    let mut body = Body::new(region.width);
    let mut slots = STREAMS..;
    let mut values = Values::new(&region.kernel);
    for (&input, slot) in region.inputs.iter().zip(&mut slots) {
        values.slots[input.index()] = slot;
    }
    let outputs: Vec<_> = region.outputs.iter().zip(&mut slots).collect();
    let mut prefetches = region
        .prefetches
        .iter()
        .zip(&mut slots)
        .enumerate()
        .peekable();
    let (mut alive, mut failing) = (None, None);
    for (step, (value, Instruction { op, .. })) in region.code().enumerate() {
        // Spread out, so that memory is always busy and never swamped.
        let is_due =
            |&(n, _): &(usize, _)| n * region.range.len() <= step * region.prefetches.len();
        while let Some((_, (&column, slot))) = prefetches.next_if(is_due) {
            body.push(Node::Prefetch(slot, region.kernel.ty(column)), false);
        }
        match op {
            Op::Column(_) | Op::Constant(_) => continue,
            Op::Filter(condition) | Op::Fail(condition) => {
                let condition = values.get(&mut body, condition);
                let before =
                    alive.unwrap_or_else(|| body.push(Node::Load(ALIVE, Type::Bool), true));
                let rows = body.both(before, condition);
                match (op, failing) {
                    (Op::Filter(_), _) => alive = Some(rows),
                    (_, None) => failing = Some(rows),
                    (_, Some(earlier)) => failing = Some(body.test(EITHER, earlier, rows, None)),
                }
            }
            _ => values.define(&mut body, value),
        }
        for (_, slot) in outputs.iter().filter(|(output, _)| **output == value) {
            let result = values.get(&mut body, value);
            body.push(Node::Store(*slot, region.kernel.ty(value), result), false);
        }
    }
    for (_, (&column, slot)) in prefetches {
        body.push(Node::Prefetch(slot, region.kernel.ty(column)), false);
    }
    for (&value, slot) in region.emitted.iter().zip(&mut slots) {
        let (mut result, ty) = (values.get(&mut body, value), region.kernel.ty(value));
        if ty == Type::F64 {
            result = unary(&mut body, UnaryOp::Canonical, ty, result);
        }
        body.push(Node::Store(slot, ty, result), false);
    }
    for (number, reduction) in region.totals.iter().enumerate() {
        let rows = alive.unwrap_or_else(|| body.push(Node::Load(ALIVE, Type::Bool), true));
        reduce(&mut body, &mut values, rows, number, reduction);
    }
    for (slot, rows) in [(ALIVE, alive), (FAILING, failing)] {
        rows.map(|rows| body.push(Node::Store(slot, Type::Bool, rows), false));
    }
    body
}

/// The registers of a kernel's values. One that the region does not define is loaded at its first use.
struct Values<'a> {
    kernel: &'a Kernel,
    registers: Vec<Option<Virtual>>,
    slots: Vec<usize>,
}

impl<'a> Values<'a> {
    fn new(kernel: &'a Kernel) -> Self {
        Self {
            kernel,
            registers: vec![None; kernel.code().len()],
            slots: vec![usize::MAX; kernel.code().len()],
        }
    }

    fn get(&mut self, body: &mut Body, value: Value) -> Virtual {
        let ty = self.kernel.ty(value);
        self.registers[value.index()].unwrap_or_else(|| match self.kernel.op(value) {
            Op::Constant(constant) if ty == Type::Bool => body.boolean(constant.as_bool()),
            Op::Constant(constant) => body.constant(lane(constant)),
            _ => body.push(Node::Load(self.slots[value.index()], ty), ty == Type::Bool),
        })
    }

    fn define(&mut self, b: &mut Body, value: Value) {
        let (op, ty) = (self.kernel.op(value), self.kernel.ty(value));
        let mut operands = [Virtual(0); 3];
        for (register, operand) in operands.iter_mut().zip(op.operands()) {
            *register = self.get(b, operand);
        }
        let [x, y, z] = operands;
        self.registers[value.index()] = Some(match op {
            Op::RowIndex => {
                let origin = b.push(Node::Load(ORIGINS, Type::U16), false);
                let first = b.push(Node::Scalar(FIRST_ROW), false);
                b.binary(ADD, origin, first)
            }
            Op::Threshold => b.push(Node::Scalar(THRESHOLD), false),
            Op::Unary(op, _) => unary(b, op, ty, x),
            Op::Binary(op, ..) if ty == Type::Bool => boolean(b, op, x, y),
            Op::Binary(op, ..) if ty == Type::F64 => float(b, op, x, y),
            Op::Binary(op, ..) => integer(b, op, ty, x, y),
            Op::Compare(op, a, _) => compare(b, op, self.kernel.ty(a), x, y),
            Op::Fma(..) => b.fma(operands),
            Op::Select(..) if ty == Type::Bool => {
                let (then, otherwise) = (b.both(x, y), b.test(ONLY_SECOND, x, z, None));
                b.test(EITHER, then, otherwise, None)
            }
            Op::Select(..) => b.select(x, y, z),
            Op::Convert(a) => convert(b, self.kernel.ty(a), ty, x),
            Op::Bitcast(_) => wrap(b, ty, x),
            Op::Math(function, ..) => math_function(b, function, [x, y]),
            _ => unreachable!("no code is generated for {op}"),
        });
    }
}

/// A number as it lies in a lane.
fn lane(value: Scalar) -> u64 {
    match value.ty().is_signed() {
        true => value.as_int() as u64,
        false => value.bits(),
    }
}

/// Extends the low bits of `x` as an integer of the type `ty`.
fn wrap(b: &mut Body, ty: Type, x: Virtual) -> Virtual {
    let unused = u64::from(64 - ty.bits());
    if unused == 0 {
        x
    } else if ty.is_signed() && b.is_wide() {
        let (raised, count) = (b.with(SHL, x, unused), b.constant(unused));
        b.shift_signed(raised, count)
    } else if ty.is_signed() {
        let low = b.with(AND, x, u64::MAX >> unused);
        let flipped = b.with(XOR, low, SIGN >> unused);
        b.with(SUB, flipped, SIGN >> unused)
    } else {
        b.with(AND, x, u64::MAX >> unused)
    }
}

fn is_nan(b: &mut Body, x: Virtual) -> Virtual {
    b.test(FLOAT_TEST, x, x, Some(IS_UNORDERED))
}

/// The signed integer whose order is that of `BinaryOp::Min`, as in `Number::key`.
fn key(b: &mut Body, x: Virtual) -> Virtual {
    let sign = b.sign(x);
    let magnitude = b.with(SHR, sign, 1);
    let (key, nan, greatest) = (b.binary(XOR, x, magnitude), is_nan(b, x), b.constant(!SIGN));
    b.select(nan, greatest, key)
}

fn unary(b: &mut Body, op: UnaryOp, ty: Type, x: Virtual) -> Virtual {
    match op {
        UnaryOp::Neg if ty == Type::F64 => b.with(XOR, x, SIGN),
        UnaryOp::Abs if ty == Type::F64 => b.with(AND, x, !SIGN),
        UnaryOp::Neg => {
            let zero = b.constant(0);
            integer(b, BinaryOp::Sub, ty, zero, x)
        }
        UnaryOp::Abs => {
            let sign = b.sign(x);
            let flipped = b.binary(XOR, x, sign);
            integer(b, BinaryOp::Sub, ty, flipped, sign)
        }
        UnaryOp::Not if ty == Type::Bool => b.not(x),
        UnaryOp::Not => b.with(XOR, x, lane(Scalar::int(ty, -1))),
        UnaryOp::Sqrt => b.unary(SQRT, x, None),
        UnaryOp::Floor => b.unary(ROUND, x, Some(DOWN)),
        UnaryOp::Ceil => b.unary(ROUND, x, Some(UP)),
        UnaryOp::Trunc => b.unary(ROUND, x, Some(TOWARDS_ZERO)),
        UnaryOp::Round => {
            // Adding a whole half would carry the float just below one half up to one.
            let sign = b.with(AND, x, SIGN);
            let nudge = b.with(OR, sign, 0.5_f64.next_down().to_bits());
            let nudged = b.binary(FLOAT_ADD, x, nudge);
            b.unary(ROUND, nudged, Some(TOWARDS_ZERO))
        }
        UnaryOp::Canonical => {
            let (nan, canonical) = (is_nan(b, x), b.constant(Scalar::nan(ty).bits()));
            b.select(nan, canonical, x)
        }
        UnaryOp::CountOnes => {
            let fields = [(1, 0x5555_5555), (2, 0x3333_3333), (4, 0x0f0f_0f0f)];
            let bytes = fields.into_iter().fold(x, |x, (bits, mask)| {
                let shifted = b.with(SHR, x, bits);
                let [low, high] = [x, shifted].map(|half| b.with(AND, half, mask));
                b.binary(ADD, low, high)
            });
            let sums = b.with(MUL_U32, bytes, 0x0101_0101);
            let sum = b.with(SHR, sums, 24);
            b.with(AND, sum, 0xff)
        }
    }
}

fn boolean(b: &mut Body, op: BinaryOp, x: Virtual, y: Virtual) -> Virtual {
    match op {
        BinaryOp::And => b.both(x, y),
        BinaryOp::Or => b.test(EITHER, x, y, None),
        _ => b.test(DIFFER, x, y, None),
    }
}

fn float(b: &mut Body, op: BinaryOp, x: Virtual, y: Virtual) -> Virtual {
    match op {
        BinaryOp::Add => b.symmetric(FLOAT_ADD, x, y),
        BinaryOp::Sub => b.binary(FLOAT_SUB, x, y),
        BinaryOp::Mul => b.symmetric(FLOAT_MUL, x, y),
        BinaryOp::Div => b.binary(FLOAT_DIV, x, y),
        BinaryOp::Min | BinaryOp::Max => {
            let [x_key, y_key] = [x, y].map(|value| key(b, value));
            let is_less = b.less(x_key, y_key, true);
            if op == BinaryOp::Min {
                b.select(is_less, x, y)
            } else {
                b.select(is_less, y, x)
            }
        }
        _ => unreachable!("no code is generated for {op:?} of floats"),
    }
}

/// In its lane, only a `U64` can have the top bit and not be negative.
fn is_signed_lane(ty: Type) -> bool {
    ty != Type::U64
}

fn integer(b: &mut Body, op: BinaryOp, ty: Type, x: Virtual, y: Virtual) -> Virtual {
    let bits = u64::from(ty.bits());
    let count = |b: &mut Body| match b.as_constant(y) {
        Some(count) => b.constant(count & (bits - 1)),
        None => b.with(AND, y, bits - 1),
    };
    let shift_right = |b: &mut Body, x, count| match ty.is_signed() {
        true => b.shift_signed(x, count),
        false => b.binary(SHR, x, count),
    };
    let unwrapped = match op {
        BinaryOp::Add => b.symmetric(ADD, x, y),
        BinaryOp::Sub => b.binary(SUB, x, y),
        BinaryOp::Mul if bits == 64 => b.multiply(x, y),
        BinaryOp::Mul => b.symmetric(MUL_U32, x, y),
        BinaryOp::Shl => {
            let count = count(b);
            b.binary(SHL, x, count)
        }
        BinaryOp::Shr => {
            let count = count(b);
            return shift_right(b, x, count);
        }
        BinaryOp::MulHigh if bits == 64 => return multiply_high(b, ty, x, y),
        BinaryOp::MulHigh => {
            let product = b.symmetric(if ty.is_signed() { MUL_I32 } else { MUL_U32 }, x, y);
            let count = b.constant(bits);
            return shift_right(b, product, count);
        }
        BinaryOp::And => return b.symmetric(AND, x, y),
        BinaryOp::Or => return b.symmetric(OR, x, y),
        BinaryOp::Xor => return b.symmetric(XOR, x, y),
        BinaryOp::Min | BinaryOp::Max => {
            return b.extreme(x, y, is_signed_lane(ty), op == BinaryOp::Min);
        }
        BinaryOp::Div | BinaryOp::Rem => unreachable!("no vector unit divides integers"),
    };
    wrap(b, ty, unwrapped)
}

/// Long multiplication with 32-bit digits, in which no sum can carry.
fn multiply_high(b: &mut Body, ty: Type, x: Virtual, y: Virtual) -> Virtual {
    let [x_high, y_high] = [x, y].map(|value| b.upper(value));
    let [low, left, right, high] = [(x, y), (x_high, y), (x, y_high), (x_high, y_high)]
        .map(|(x, y)| b.symmetric(MUL_U32, x, y));
    let carry = b.upper(low);
    let left = b.binary(ADD, left, carry);
    let left_low = b.with(AND, left, 0xffff_ffff);
    let right = b.binary(ADD, right, left_low);
    let mut sum = [left, right].into_iter().fold(high, |sum, cross| {
        let carry = b.upper(cross);
        b.binary(ADD, sum, carry)
    });
    // Read as unsigned, a negative factor is 2^64 too large.
    for (factor, other) in [(x, y), (y, x)].into_iter().filter(|_| ty.is_signed()) {
        let excess = match b.as_constant(factor) {
            Some(..SIGN) => continue,
            Some(_) => other,
            None => {
                let sign = b.sign(factor);
                b.binary(AND, sign, other)
            }
        };
        sum = b.binary(SUB, sum, excess);
    }
    sum
}

fn compare(b: &mut Body, op: CompareOp, ty: Type, x: Virtual, y: Virtual) -> Virtual {
    let ieee = |b: &mut Body, predicate| b.test(FLOAT_TEST, x, y, Some(predicate));
    match op {
        CompareOp::IeeeEq => ieee(b, IS_EQUAL),
        CompareOp::IeeeLt => ieee(b, IS_LESS),
        CompareOp::IeeeLe => ieee(b, IS_AT_MOST),
        CompareOp::Eq if ty == Type::F64 => {
            let [x_nan, y_nan] = [x, y].map(|value| is_nan(b, value));
            let (equal, nans) = (ieee(b, IS_EQUAL), b.both(x_nan, y_nan));
            b.test(EITHER, equal, nans, None)
        }
        CompareOp::Le if ty == Type::F64 => {
            let (at_most, nan) = (ieee(b, IS_AT_MOST), is_nan(b, y));
            b.test(EITHER, at_most, nan, None)
        }
        CompareOp::Lt if ty != Type::F64 => b.less(x, y, is_signed_lane(ty)),
        CompareOp::Eq => b.test(EQUAL, x, y, None),
        CompareOp::Lt | CompareOp::Le => {
            let reverse = if op == CompareOp::Lt {
                CompareOp::Le
            } else {
                CompareOp::Lt
            };
            let reversed = compare(b, reverse, ty, y, x);
            b.not(reversed)
        }
    }
}

fn convert(b: &mut Body, from: Type, to: Type, x: Virtual) -> Virtual {
    let (least, greatest) = to.range();
    match (from, to) {
        (Type::Bool, _) => {
            let [one, zero] = [1, 0].map(|n| b.constant(lane(Scalar::int(to, n))));
            b.select(x, one, zero)
        }
        (Type::F64, Type::F64) => x,
        (_, Type::F64) => b.float_of(x, is_signed_lane(from)),
        (Type::F64, _) => {
            let [zero, low, high] = [0, least, greatest].map(|n| b.constant((n as f64).to_bits()));
            let nan = is_nan(b, x);
            let number = b.select(nan, zero, x);
            let raised = b.binary(FIRST_IF_GREATER, number, low);
            let clamped = b.binary(FIRST_IF_LESS, raised, high);
            let whole = b.integer_of(clamped, is_signed_lane(to));
            if to != Type::I64 {
                return whole;
            }
            // The greatest `I64` rounds up to a float that is out of range.
            let (fits, greatest) = (
                b.test(FLOAT_TEST, clamped, high, Some(IS_LESS)),
                b.constant(!SIGN),
            );
            b.select(fits, whole, greatest)
        }
        _ if least <= from.range().0 && from.range().1 <= greatest => x,
        _ => wrap(b, to, x),
    }
}

fn math_function(b: &mut Body, function: MathFunction, arguments: [Virtual; 2]) -> Virtual {
    static TRACED: [OnceLock<Kernel>; MathFunction::ALL.len()] =
        [const { OnceLock::new() }; MathFunction::ALL.len()];
    let kernel = TRACED[function as usize].get_or_init(|| trace(function).common);
    let mut values = Values::new(kernel);
    for (value, Instruction { op, .. }) in kernel.code() {
        match op {
            Op::Column(index) => values.registers[value.index()] = Some(arguments[index]),
            Op::Constant(_) => {}
            _ => values.define(b, value),
        }
    }
    let results: Vec<_> = kernel
        .sink()
        .operands()
        .into_iter()
        .map(|v| values.get(b, v))
        .collect();
    match results[..] {
        [common, is_rare] => b.push(Node::Rare(function, [common, arguments[0], is_rare]), false),
        _ => results[0],
    }
}

/// Folds the chosen of `rows` into a partial result, which for a float's extreme is its [`key`].
fn reduce(
    b: &mut Body,
    values: &mut Values<'_>,
    rows: Virtual,
    number: usize,
    reduction: &Reduction,
) {
    let (mask, ty) = (
        values.get(b, reduction.mask),
        values.kernel.ty(reduction.value),
    );
    let (chosen, x) = (b.both(rows, mask), values.get(b, reduction.value));
    let total = b.push(Node::Total(number), false);
    let next = match (reduction.op, ty) {
        (ReduceOp::Count, _) => b.with(ADD, total, 1),
        (ReduceOp::Sum, Type::F64) => b.binary(FLOAT_ADD, total, x),
        (ReduceOp::Sum, _) => b.binary(ADD, total, x),
        (op, _) => {
            let x = if ty == Type::F64 { key(b, x) } else { x };
            b.extreme(total, x, is_signed_lane(ty), op == ReduceOp::Min)
        }
    };
    let next = b.select(chosen, next, total);
    b.push(Node::SetTotal(number, next), false);
}
