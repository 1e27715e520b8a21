//! `exp`, `sin` and the rest, written once for every device.
//!
//! Each function is straight-line code over [`Lanes`], with no branches and no table lookups. The
//! CPU instantiates it in a loop that the compiler vectorises, and [`trace`](crate::trace()) turns
//! it into IR for the code generators. It uses only operations that IEEE 754 rounds exactly, so all
//! give the bits of [`evaluate`].
//!
//! Every result is less than 1 ULP from the true value, and special values follow C99. A NaN
//! result may be any NaN, and no other result depends on which NaN came in.
//!
//! ```
//! use manylane_kernel::MathFunction;
//! use manylane_kernel::math::{Function, Log10, Pair, evaluate};
//!
//! assert_eq!(evaluate(MathFunction::Power, -3.0, 5.0), -243.0);
//!
//! let x = Pair(1e3, 1e22);
//! assert_eq!(Log10::common(x, x), Pair(3.0, 22.0));
//! ```

mod angle;
mod arithmetic;
mod coefficients;
mod exp;
mod function;
mod inverse_trig;
mod lanes;
mod log;
mod opcode;
mod pair;
mod power;
#[cfg(test)]
mod tests;
mod trig;

pub use function::{
    Acos, Asin, Atan, Atan2, Cos, Exp, Function, Ln, Log2, Log10, Power, Sin, Tan, Tanh,
};
pub use lanes::{Bits, Lanes, Operand};
pub use opcode::MathFunction;
pub use pair::Pair;

pub(crate) use function::for_function;

/// The scalar reference. A function of one argument ignores `y`.
pub fn evaluate(function: MathFunction, x: f64, y: f64) -> f64 {
    for_function!(function, value(x, y))
}

fn value<F: Function>(x: f64, y: f64) -> f64 {
    if F::HAS_RARE && F::is_rare(x, y) {
        F::rare(x, y)
    } else {
        F::common(x, y)
    }
}
