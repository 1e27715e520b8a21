//! Loops over slices with the widest instructions that the processor has, for work that is in no kernel.

use std::sync::LazyLock;

use manylane_kernel::MathFunction;
use manylane_kernel::math::{self, Function};

use crate::Isa;

static BEST: LazyLock<Isa> = LazyLock::new(Isa::best);

/// Runs `body`, whose loops are vectorised if it is marked `#[inline(always)]`.
#[inline(always)]
pub fn run<R>(body: impl FnOnce() -> R) -> R {
    BEST.run(body)
}

/// `f` of each of `a`.
pub fn map<A: Copy, T>(a: &[A], f: impl Fn(A) -> T) -> Vec<T> {
    zip(a, a, |a, _| f(a))
}

/// `f` of each pair from `a` and `b`, for as long as both last.
pub fn zip<A: Copy, B: Copy, T>(a: &[A], b: &[B], f: impl Fn(A, B) -> T) -> Vec<T> {
    let len = a.len().min(b.len());
    let mut results = Vec::with_capacity(len);
    BEST.run_into(
        results.spare_capacity_mut(),
        #[inline(always)]
        |results| {
            for ((result, &a), &b) in results.iter_mut().zip(a).zip(b) {
                result.write(f(a, b));
            }
        },
    );
    // SAFETY: there was room for `len` results, and the loop has written so many.
    unsafe { results.set_len(len) };
    results
}

/// A math `function` of each pair from `x` and `y`, with the bits that a kernel gives. One of one argument ignores `y`.
pub fn math(function: MathFunction, x: &[f64], y: &[f64]) -> Vec<f64> {
    fn values<F: Function>(x: &[f64], y: &[f64]) -> Vec<f64> {
        let mut values = zip(
            x,
            y,
            #[inline(always)]
            |x, y| F::common(x, y),
        );
        for ((value, &x), &y) in values.iter_mut().zip(x).zip(y) {
            if F::HAS_RARE && F::is_rare(x, y) {
                *value = F::rare(x, y);
            }
        }
        values
    }
    match function {
        MathFunction::Exp => values::<math::Exp>(x, y),
        MathFunction::Ln => values::<math::Ln>(x, y),
        MathFunction::Log2 => values::<math::Log2>(x, y),
        MathFunction::Log10 => values::<math::Log10>(x, y),
        MathFunction::Power => values::<math::Power>(x, y),
        MathFunction::Sin => values::<math::Sin>(x, y),
        MathFunction::Cos => values::<math::Cos>(x, y),
        MathFunction::Tan => values::<math::Tan>(x, y),
        MathFunction::Asin => values::<math::Asin>(x, y),
        MathFunction::Acos => values::<math::Acos>(x, y),
        MathFunction::Atan => values::<math::Atan>(x, y),
        MathFunction::Atan2 => values::<math::Atan2>(x, y),
        MathFunction::Tanh => values::<math::Tanh>(x, y),
    }
}

/// Replaces each of `values` with `f` of it.
pub fn update<T: Copy>(values: &mut [T], f: impl Fn(T) -> T) {
    BEST.run_into(
        values,
        #[inline(always)]
        |values| {
            for value in values {
                *value = f(*value);
            }
        },
    );
}

/// The least and the greatest of `words`, or else `u64::MAX` and zero.
pub fn span(words: &[u64]) -> (u64, u64) {
    BEST.run(
        #[inline(always)]
        || {
            let (mut least, mut most) = (u64::MAX, 0);
            for &word in words {
                (least, most) = (least.min(word), most.max(word));
            }
            (least, most)
        },
    )
}

/// Whether `test` holds of all `values`. It does not stop early.
pub fn all<T: Copy>(values: &[T], test: impl Fn(T) -> bool) -> bool {
    BEST.run(
        #[inline(always)]
        || {
            let mut holds = true;
            for &value in values {
                holds &= test(value);
            }
            holds
        },
    )
}
