//! Each operation as a C expression that has the reference's bits and no undefined behaviour.
//!
//! Operands are names or calls, so they need no parentheses. Signed overflow is undefined in C, and
//! 8- and 16-bit values are promoted to a signed `int`, so whatever can wrap is computed in `u32`
//! or `u64`.

use std::collections::HashSet;
use std::fmt::Display;

use manylane_kernel::table::MIX_FACTORS;
use manylane_kernel::{BinaryOp, CompareOp, Scalar, Type, UnaryOp};

use super::literal::literal;

/// Spells operations, and collects the C functions that they call.
#[derive(Debug, Default)]
pub struct Operations {
    /// Whether `f32` division and `sqrt` go through `f64`, which has over twice the digits, so
    /// that rounding again is exact.
    widens_f32: bool,
    names: HashSet<String>,
    definitions: String,
}

impl Operations {
    pub fn new(widens_f32: bool) -> Self {
        Self {
            widens_f32,
            ..Self::default()
        }
    }

    /// The functions that were called, each after those that it calls.
    pub fn definitions(&self) -> &str {
        &self.definitions
    }

    pub fn is_defined(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// Adds a function, unless it is there already. `prefix` is all that comes before its name.
    pub fn define(&mut self, prefix: &str, name: &str, parameters: &str, body: &str) {
        if self.names.insert(name.to_owned()) {
            self.definitions += &format!("{prefix} {name}({parameters}) {{\n{body}}}\n\n");
        }
    }

    /// Adds `source`, unless something of that name is there already.
    pub fn include(&mut self, name: &str, source: &str) {
        if self.names.insert(name.to_owned()) {
            self.definitions += source;
        }
    }

    /// Adds `mix` and `find`.
    pub fn include_find(&mut self) {
        let [first, second] = MIX_FACTORS;
        let factors =
            format!("#define MIX_FACTOR_0 {first:#x}U\n#define MIX_FACTOR_1 {second:#x}U\n");
        self.include("find", &(factors + include_str!("c/find.h")));
    }

    /// A call of the function that returns `value`, an expression in `a` and `b` of type `ty`.
    fn call(&mut self, name: &str, ty: Type, result: Type, value: &str, with: &[&str]) -> String {
        let name = format!("{name}_{ty}");
        let parameters = ["a", "b"][..with.len()]
            .iter()
            .map(|name| format!("{ty} {name}"));
        let parameters = parameters.collect::<Vec<_>>().join(", ");
        let body = format!("    return {value};\n");
        self.define(&format!("INLINE {result}"), &name, &parameters, &body);
        format!("{name}({})", with.join(", "))
    }

    pub fn unary(&mut self, op: UnaryOp, ty: Type, a: &str) -> String {
        match op {
            UnaryOp::Neg if ty.is_float() => format!("-{a}"),
            UnaryOp::Neg => wrapping(ty, "0", "-", a),
            UnaryOp::Not if ty == Type::Bool => format!("!{a}"),
            UnaryOp::Not => format!("({ty})~{a}"),
            UnaryOp::Abs if ty.is_float() => format!("fabs({a})"),
            UnaryOp::Abs => format!("{a} < 0 ? {} : {a}", wrapping(ty, "0", "-", a)),
            UnaryOp::Sqrt if ty == Type::F32 && self.widens_f32 => {
                // A compiler would narrow a plain root of a widened float back to `f32`.
                let body = "    volatile f64 wide = a;\n    return (f32)sqrt(wide);\n";
                self.define("INLINE f32", "sqrt_f32", "f32 a", body);
                format!("sqrt_f32({a})")
            }
            UnaryOp::Sqrt | UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Trunc | UnaryOp::Round => {
                format!("{}({a})", op.name())
            }
            UnaryOp::CountOnes => format!("popcount_u32({a})"),
            UnaryOp::Canonical => {
                // On integers, because a compiler may take one NaN to be as good as another.
                let magnitude = u64::MAX >> (65 - ty.bits());
                let infinity = Scalar::float(ty, f64::INFINITY).bits();
                let nan = Scalar::nan(ty).bits();
                let value = format!(
                    "{ty}_from_bits(({ty}_to_bits(a) & {magnitude:#x}U) > {infinity:#x}U\n        \
                     ? {nan:#x}U : {ty}_to_bits(a))"
                );
                self.call("canonical", ty, ty, &value, &[a])
            }
        }
    }

    pub fn binary(&mut self, op: BinaryOp, ty: Type, a: &str, b: &str) -> String {
        let widens = ty == Type::F32 && self.widens_f32;
        let mut call = |value: &str| self.call(op.name(), ty, ty, value, &[a, b]);
        // Equal floats differ at most in the sign of a zero.
        let zeros =
            |sign| format!("a == b ? {ty}_from_bits({ty}_to_bits(a) {sign} {ty}_to_bits(b))");
        let (bits, is_float) = (ty.bits(), ty.is_float());
        match op {
            BinaryOp::Add => wrapping(ty, a, "+", b),
            BinaryOp::Sub => wrapping(ty, a, "-", b),
            BinaryOp::Mul => wrapping(ty, a, "*", b),
            BinaryOp::Div if ty.is_signed() => call(&format!(
                "b == 0 ? 0 : b == -1 ? {} : a / b",
                wrapping(ty, "0", "-", "a")
            )),
            BinaryOp::Div if !is_float => call("b == 0 ? 0 : a / b"),
            BinaryOp::Div if widens => {
                // A compiler would narrow a plain quotient of widened floats back to `f32`.
                let body = "    volatile f64 divisor = b;\n    return (f32)(a / divisor);\n";
                self.define("INLINE f32", "div_f32", "f32 a, f32 b", body);
                format!("div_f32({a}, {b})")
            }
            BinaryOp::Div => format!("{a} / {b}"),
            BinaryOp::Rem if is_float => format!("fmod({a}, {b})"),
            BinaryOp::Rem if ty.is_signed() => call("b == 0 || b == -1 ? 0 : a % b"),
            BinaryOp::Rem => call("b == 0 ? 0 : a % b"),
            BinaryOp::MulHigh if bits == 64 => format!("mul_high_{ty}({a}, {b})"),
            BinaryOp::MulHigh => {
                let wide = if ty.is_signed() { Type::I64 } else { Type::U64 };
                format!("({ty})(({wide}){a} * ({wide}){b} >> {bits})")
            }
            BinaryOp::And => format!("{a} & {b}"),
            BinaryOp::Or => format!("{a} | {b}"),
            BinaryOp::Xor => format!("{a} ^ {b}"),
            BinaryOp::Shl => format!("({ty})(({}){a} << ({b} & {}))", wrapper(ty), bits - 1),
            BinaryOp::Shr => format!("{a} >> ({b} & {})", bits - 1),
            BinaryOp::Min if is_float => call(&format!("{} : a < b || b != b ? a : b", zeros('|'))),
            BinaryOp::Max if is_float => call(&format!("{} : a > b || a != a ? a : b", zeros('&'))),
            BinaryOp::Min => call("a < b ? a : b"),
            BinaryOp::Max => call("a > b ? a : b"),
        }
    }

    pub fn compare(&mut self, op: CompareOp, ty: Type, a: &str, b: &str) -> String {
        let mut call = |value| self.call(op.name(), ty, Type::Bool, value, &[a, b]);
        match op {
            CompareOp::Eq if ty.is_float() => call("a == b || (a != a && b != b)"),
            CompareOp::Lt if ty.is_float() => call("a < b || (a == a && b != b)"),
            CompareOp::Le if ty.is_float() => call("a <= b || b != b"),
            CompareOp::Eq | CompareOp::IeeeEq => format!("{a} == {b}"),
            CompareOp::Lt | CompareOp::IeeeLt => format!("{a} < {b}"),
            CompareOp::Le | CompareOp::IeeeLe => format!("{a} <= {b}"),
        }
    }

    pub fn convert(&mut self, from: Type, to: Type, a: &str) -> String {
        if !from.is_float() || to.is_float() {
            return format!("({to}){a}");
        }
        // Both bounds are zero or powers of two, so every float type holds them exactly.
        let (least, greatest) = to.range();
        let [low, high] = [least, greatest + 1].map(|bound| literal(Scalar::int(from, bound)));
        let [least, greatest] = [least, greatest].map(|bound| literal(Scalar::int(to, bound)));
        let value =
            format!("a != a ? 0 : a <= {low} ? {least} : a >= {high} ? {greatest} : ({to})a");
        self.call(&format!("{to}_from"), from, to, &value, &[a])
    }
}

/// `a sign b`, which wraps if `ty` is an integer.
fn wrapping(ty: Type, a: &str, sign: &str, b: &str) -> String {
    match wrapper(ty) {
        wide if ty.is_float() || wide == ty => format!("{a} {sign} {b}"),
        wide => format!("({ty})(({wide}){a} {sign} ({wide}){b})"),
    }
}

/// The unsigned type that C does not promote and that is at least as wide as `ty`.
fn wrapper(ty: Type) -> Type {
    if ty.bits() == 64 {
        Type::U64
    } else {
        Type::U32
    }
}

/// The bits of `value`, as an integer.
pub fn to_bits(ty: Type, value: impl Display) -> String {
    if ty.is_float() {
        format!("{ty}_to_bits({value})")
    } else {
        value.to_string()
    }
}

/// The value of type `ty` whose representation is the low bits of the integer `bits`.
pub fn from_bits(ty: Type, bits: impl Display) -> String {
    if ty.is_float() {
        format!("{ty}_from_bits({bits})")
    } else {
        format!("({ty}){bits}")
    }
}
