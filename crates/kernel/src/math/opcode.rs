//! The opcode of each math function.

use crate::opcodes::opcodes;

opcodes! {
    /// A function of this module, within 1 ULP and with the same bits on every device.
    MathFunction {
        Exp = "exp",
        Ln = "ln",
        Log2 = "log2",
        Log10 = "log10",
        /// Takes the base, then the exponent.
        Power = "power",
        Sin = "sin",
        Cos = "cos",
        Tan = "tan",
        Asin = "asin",
        Acos = "acos",
        Atan = "atan",
        /// Takes y, then x.
        Atan2 = "atan2",
        Tanh = "tanh",
    }
}

impl MathFunction {
    /// The number of operands: one or two.
    pub const fn arity(self) -> usize {
        match self {
            Self::Power | Self::Atan2 => 2,
            _ => 1,
        }
    }
}
