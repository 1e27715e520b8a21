//! The functions as types, so that a back end can instantiate one loop for each.

use super::angle::{Angle, is_huge};
use super::{Lanes, exp, inverse_trig, log, power, trig};

/// A math function of one or two arguments. Those of one argument ignore `y`.
///
/// Its value is `if HAS_RARE && is_rare(x, y) { rare(x, y) } else { common(x, y) }`. Both paths
/// are straight-line code and accept any input, so a back end can run `common` on every lane and
/// `rare` only when some lane asks for it.
pub trait Function {
    /// Whether any arguments need [`Function::rare`].
    const HAS_RARE: bool = false;

    /// The value, unless the arguments are rare.
    fn common<L: Lanes>(x: L, y: L) -> L;

    /// Whether the arguments need [`Function::rare`]. Only huge angles do.
    #[inline(always)]
    fn is_rare<L: Lanes>(x: L, _y: L) -> L::Mask {
        x.constant(0.0).less(0.0)
    }

    /// The value for rare arguments, which takes many times as long.
    #[inline(always)]
    fn rare<L: Lanes>(x: L, y: L) -> L {
        Self::common(x, y)
    }
}

macro_rules! one_path {
    ($(#[$doc:meta] $name:ident |$x:ident, $y:tt| $value:expr;)*) => {$(
        #[$doc]
        #[derive(Clone, Copy, Debug)]
        pub struct $name;

        impl Function for $name {
            #[inline(always)]
            fn common<L: Lanes>($x: L, $y: L) -> L {
                $value
            }
        }
    )*};
}

macro_rules! circular {
    ($(#[$doc:meta] $name:ident($quarters:literal) |$x:ident, $angle:ident| $value:expr;)*) => {$(
        #[$doc]
        #[derive(Clone, Copy, Debug)]
        pub struct $name;

        impl Function for $name {
            const HAS_RARE: bool = true;

            #[inline(always)]
            fn common<L: Lanes>($x: L, _: L) -> L {
                let $angle = Angle::moderate($x, $quarters);
                $value
            }

            #[inline(always)]
            fn is_rare<L: Lanes>(x: L, _: L) -> L::Mask {
                is_huge(x)
            }

            #[inline(always)]
            fn rare<L: Lanes>($x: L, _: L) -> L {
                let $angle = Angle::huge($x, $quarters);
                $value
            }
        }
    )*};
}

one_path! {
    /// The exponential.
    Exp |x, _| exp::exp(x);
    /// The natural logarithm.
    Ln |x, _| log::ln(x);
    /// The logarithm to base 2. Exact on powers of 2.
    Log2 |x, _| log::log2(x);
    /// The logarithm to base 10. Exact on powers of 10.
    Log10 |x, _| log::log10(x);
    /// The first argument to the power of the second. Exact whenever the result is a float.
    Power |base, exponent| power::power(base, exponent);
    /// The inverse sine.
    Asin |x, _| inverse_trig::asin(x);
    /// The inverse cosine.
    Acos |x, _| inverse_trig::acos(x);
    /// The inverse tangent.
    Atan |x, _| inverse_trig::atan(x);
    /// The angle of a point, given its ordinate first, as in SQL.
    Atan2 |y, x| inverse_trig::atan2(y, x);
    /// The hyperbolic tangent.
    Tanh |x, _| exp::tanh(x);
}

circular! {
    /// The sine. Angles beyond 2^42 are rare.
    Sin(0.0) |x, angle| trig::sin(angle);
    /// The cosine. Angles beyond 2^42 are rare.
    Cos(1.0) |x, angle| trig::sin(angle);
    /// The tangent. Angles beyond 2^42 are rare.
    Tan(0.0) |x, angle| trig::tan(x, angle);
}

/// Calls a generic function with the [`Function`] type that an opcode names.
macro_rules! for_function {
    ($function:expr, $generic:ident $arguments:tt) => {
        match $function {
            $crate::MathFunction::Exp => $generic::<$crate::math::Exp> $arguments,
            $crate::MathFunction::Ln => $generic::<$crate::math::Ln> $arguments,
            $crate::MathFunction::Log2 => $generic::<$crate::math::Log2> $arguments,
            $crate::MathFunction::Log10 => $generic::<$crate::math::Log10> $arguments,
            $crate::MathFunction::Power => $generic::<$crate::math::Power> $arguments,
            $crate::MathFunction::Sin => $generic::<$crate::math::Sin> $arguments,
            $crate::MathFunction::Cos => $generic::<$crate::math::Cos> $arguments,
            $crate::MathFunction::Tan => $generic::<$crate::math::Tan> $arguments,
            $crate::MathFunction::Asin => $generic::<$crate::math::Asin> $arguments,
            $crate::MathFunction::Acos => $generic::<$crate::math::Acos> $arguments,
            $crate::MathFunction::Atan => $generic::<$crate::math::Atan> $arguments,
            $crate::MathFunction::Atan2 => $generic::<$crate::math::Atan2> $arguments,
            $crate::MathFunction::Tanh => $generic::<$crate::math::Tanh> $arguments,
        }
    };
}
pub(crate) use for_function;
