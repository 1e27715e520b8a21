//! The math functions. Each takes and gives `DOUBLE`, and fails outside its domain as PostgreSQL's does.
//!
//! NaN is in every domain. A result that is too large is infinite, as that of a product is.

use std::collections::HashMap;
use std::f64::consts::LN_2;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{AsArray, Float64Array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::common::types::{NativeType, logical_float64};
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::{
    Coercion, ColumnarValue, Documentation, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, TypeSignature, TypeSignatureClass, Volatility,
};
use manylane_kernel::MathFunction;
use manylane_kernel::math::evaluate;

/// Above this, `x² ± 1` rounds to `x²`, which may overflow.
const LARGE: f64 = (1 << 28) as f64;

/// A math function. It has the name of DataFusion's, whose place it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Math {
    /// One that is an operation of kernels.
    Kernel(MathFunction),
    /// To base 10, or to the base that comes first.
    Log,
    /// The reciprocal of the tangent.
    Cot,
    /// The square root.
    Sqrt,
    /// The cube root.
    Cbrt,
    /// From degrees.
    Radians,
    /// From radians.
    Degrees,
    /// -1, 0 or 1. That of NaN is 0.
    Sign,
    /// The hyperbolic sine.
    Sinh,
    /// The hyperbolic cosine.
    Cosh,
    /// The inverse hyperbolic sine.
    Asinh,
    /// The inverse hyperbolic cosine.
    Acosh,
    /// The inverse hyperbolic tangent.
    Atanh,
}

impl Math {
    /// All of them.
    pub fn all() -> impl Iterator<Item = Self> {
        use Math::*;
        let others = [
            Log, Cot, Sqrt, Cbrt, Radians, Degrees, Sign, Sinh, Cosh, Asinh, Acosh, Atanh,
        ];
        MathFunction::ALL.iter().copied().map(Kernel).chain(others)
    }

    /// Which of these `function` is, if any.
    pub fn of(function: &ScalarUDF) -> Option<Self> {
        function.inner().downcast_ref().copied()
    }

    /// What takes the place of `function`, if that is one of DataFusion's.
    pub fn replacing(function: &ScalarUDF) -> Option<Self> {
        let ours = Self::all().find(|ours| ours.name() == function.name())?;
        (*ours.builtin()? == *function).then_some(ours)
    }

    /// As a function for a plan.
    pub fn udf(self) -> Arc<ScalarUDF> {
        Arc::new(self.into())
    }

    fn builtin(self) -> Option<&'static ScalarUDF> {
        static BUILTINS: LazyLock<HashMap<String, Arc<ScalarUDF>>> = LazyLock::new(|| {
            let all = datafusion::functions::math::functions().into_iter();
            all.map(|known| (known.name().to_owned(), known)).collect()
        });
        BUILTINS.get(self.name()).map(Arc::as_ref)
    }

    /// Why the arguments are outside the domain, if they are. A function of one argument has it twice.
    #[inline]
    fn objection(self, x: f64, y: f64) -> Option<&'static str> {
        use MathFunction as F;
        let of_logarithm = |x: f64| match x {
            0.0 => Some("cannot take logarithm of zero"),
            _ => (x < 0.0).then_some("cannot take logarithm of a negative number"),
        };
        let is_outside = match self {
            Self::Kernel(F::Ln | F::Log2 | F::Log10) => return of_logarithm(x),
            Self::Log => {
                let of_base =
                    (x == 1.0).then_some("division by zero: the base of a logarithm is 1");
                return of_logarithm(x).or(of_logarithm(y)).or(of_base);
            }
            Self::Sqrt if x < 0.0 => return Some("cannot take square root of a negative number"),
            Self::Kernel(F::Power) if x == 0.0 && y < 0.0 => {
                return Some("zero raised to a negative power is undefined");
            }
            Self::Kernel(F::Power) if x < 0.0 && y.fract().abs() > 0.0 => {
                return Some(
                    "a negative number raised to a non-integer power yields a complex result",
                );
            }
            Self::Kernel(F::Sin | F::Cos | F::Tan) | Self::Cot => x.is_infinite(),
            Self::Kernel(F::Asin | F::Acos) | Self::Atanh => x.abs() > 1.0,
            Self::Acosh => x < 1.0,
            _ => false,
        };
        is_outside.then_some("input is out of range")
    }

    #[inline]
    fn value(self, x: f64, y: f64) -> f64 {
        let of = |function, x| evaluate(function, x, x);
        match self {
            Self::Kernel(function) => evaluate(function, x, y),
            Self::Log => {
                let quotient = of(MathFunction::Log10, y) / of(MathFunction::Log10, x);
                // The quotient's rounding would make `floor(log(5, 125))` 2.
                match evaluate(MathFunction::Power, x, quotient.round()) == y {
                    true => quotient.round() + 0.0,
                    false => quotient,
                }
            }
            Self::Cot => 1.0 / of(MathFunction::Tan, x),
            Self::Sqrt => x.sqrt(),
            Self::Cbrt => x.cbrt(),
            Self::Radians => x.to_radians(),
            Self::Degrees => x.to_degrees(),
            Self::Sign => f64::from(i8::from(x > 0.0) - i8::from(x < 0.0)),
            Self::Sinh => x.sinh(),
            Self::Cosh => x.cosh(),
            Self::Asinh | Self::Acosh if x.abs() > LARGE => (x.abs().ln() + LN_2).copysign(x),
            Self::Asinh => x.asinh(),
            // These forms lose no digits near 1 and -1.
            Self::Acosh => (x - 1.0 + ((x - 1.0) * (x + 1.0)).sqrt()).ln_1p(),
            Self::Atanh => x.abs().atanh().copysign(x),
        }
    }
}

impl ScalarUDFImpl for Math {
    fn name(&self) -> &str {
        match self {
            Self::Kernel(function) => function.name(),
            Self::Log => "log",
            Self::Cot => "cot",
            Self::Sqrt => "sqrt",
            Self::Cbrt => "cbrt",
            Self::Radians => "radians",
            Self::Degrees => "degrees",
            Self::Sign => "sign",
            Self::Sinh => "sinh",
            Self::Cosh => "cosh",
            Self::Asinh => "asinh",
            Self::Acosh => "acosh",
            Self::Atanh => "atanh",
        }
    }

    fn aliases(&self) -> &[String] {
        self.builtin().map_or(&[], ScalarUDF::aliases)
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.builtin()?.documentation()
    }

    fn signature(&self) -> &Signature {
        static BY_ARITY: LazyLock<[Signature; 3]> = LazyLock::new(|| {
            let double = Coercion::new_implicit(
                TypeSignatureClass::Native(logical_float64()),
                vec![TypeSignatureClass::Numeric],
                NativeType::Float64,
            );
            let [one, two] = [1, 2].map(|n| TypeSignature::Coercible(vec![double.clone(); n]));
            let either = TypeSignature::OneOf(vec![one.clone(), two.clone()]);
            [either, one, two].map(|types| Signature::new(types, Volatility::Immutable))
        });
        match self {
            Self::Log => &BY_ARITY[0],
            Self::Kernel(function) => &BY_ARITY[function.arity()],
            _ => &BY_ARITY[1],
        }
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Float64)
    }

    fn is_strict(&self) -> bool {
        true
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arguments = ColumnarValue::values_to_arrays(&call.args)?;
        let function = match (self, arguments.len()) {
            (Self::Log, 1) => Self::Kernel(MathFunction::Log10),
            _ => *self,
        };
        let [x, y] = [0, arguments.len() - 1].map(|at| cast(&arguments[at], &DataType::Float64));
        let (x, y) = (x?, y?);
        let nulls = NullBuffer::union(x.nulls(), y.nulls());
        let [x, y] = [&x, &y].map(|floats| floats.as_primitive::<Float64Type>().values());
        let pairs = || x.iter().zip(y);
        for (row, (&x, &y)) in pairs().enumerate() {
            if let Some(why) = function.objection(x, y)
                && nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row))
            {
                return match arguments.len() {
                    1 => exec_err!("{why}: {}({x:?})", self.name()),
                    _ => exec_err!("{why}: {}({x:?}, {y:?})", self.name()),
                };
            }
        }
        let values = match function {
            Self::Kernel(function) => manylane_cpu::wide::math(function, x, y).into(),
            _ => pairs().map(|(&x, &y)| function.value(x, y)).collect(),
        };
        Ok(ColumnarValue::Array(Arc::new(Float64Array::new(
            values, nulls,
        ))))
    }
}
