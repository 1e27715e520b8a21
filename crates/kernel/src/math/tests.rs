//! The functions against mpmath and the platform's libm, and each kind of lane against `f64`.

use std::f64::consts::{FRAC_PI_2, PI};

use super::arithmetic::two_to;
use super::{Function, Pair, evaluate, for_function};
use crate::MathFunction::{self, *};
use crate::suite::Rng;
use crate::{Column, Kernel, Morsel, Outcome, Scalar, reference, trace};

/// Set `MATH_CASES` to a longer file from `scripts/math_cases.py` to measure the worst errors.
#[test]
fn errors_from_the_true_value_are_below_one_ulp() {
    let cases = match std::env::var_os("MATH_CASES") {
        Some(path) => std::fs::read_to_string(path).unwrap(),
        None => include_str!("cases.txt").to_owned(),
    };
    let mut worst = Vec::new();
    for function in MathFunction::ALL {
        let prefix = format!("{} ", function.name());
        let lines = cases.lines().filter(|line| line.starts_with(&prefix));
        let errors = lines.map(|line| (error_ulp(function, &line[prefix.len()..]), line));
        let (error, line) = errors.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        println!("{error:.3} ULP at {line}");
        worst.push(error);
    }
    assert!(worst.iter().all(|&error| error < 1.0));
}

fn error_ulp(function: MathFunction, case: &str) -> f64 {
    let numbers: Vec<f64> = case.split(' ').map(|word| word.parse().unwrap()).collect();
    let [x, .., high, low_ulp] = numbers[..] else {
        panic!("malformed case: {case}");
    };
    // Beside a power of two, the spacing that counts is on the true value's side.
    let neighbour = if low_ulp.is_sign_positive() {
        high.next_up()
    } else {
        high.next_down()
    };
    let value = evaluate(function, x, numbers[function.arity() - 1]);
    ((value - high) / (neighbour - high).abs() - low_ulp).abs()
}

#[test]
fn special_values_match_libm() {
    for function in MathFunction::ALL {
        for (x, y) in special_arguments() {
            assert_close_to_libm(function, x, y);
        }
    }
}

#[test]
fn random_values_match_libm() {
    for function in MathFunction::ALL {
        for (x, y) in random_arguments(300_000) {
            assert_close_to_libm(function, x, y);
        }
    }
}

#[test]
fn logarithms_of_powers_are_exact() {
    assert_same(evaluate(Ln, 1.0, 1.0), 0.0, "ln(1)");
    for (k, x) in powers_of_two() {
        assert_same(evaluate(Log2, x, x), k, "log2");
    }
    for k in 0..=22 {
        let x = 10_u128.pow(k) as f64;
        assert_same(evaluate(Log10, x, x), k.into(), "log10");
    }
}

#[test]
fn representable_powers_are_exact() {
    assert_eq!(evaluate(Exp, 0.0, 0.0), 1.0);
    for (k, x) in powers_of_two() {
        assert_eq!(evaluate(Power, 2.0, k), x);
        assert_eq!(evaluate(Power, 0.5, -k), x);
        assert_eq!(evaluate(Power, x, -1.0), 1.0 / x);
    }
    for base in (-2_000..2_000)
        .map(f64::from)
        .filter(|base| base.abs() > 1.0)
    {
        let (mut exponent, mut power) = (1.0, base);
        // Stops at the first product that rounds.
        while power.mul_add(base, -(power * base)) == 0.0 {
            (exponent, power) = (exponent + 1.0, power * base);
            assert_eq!(evaluate(Power, base, exponent), power, "{base}^{exponent}");
        }
        assert_eq!(evaluate(Power, base * base, 0.5), base.abs());
        assert_eq!(
            evaluate(Power, base * base, 1.5),
            (base * base * base).abs()
        );
    }
    for (x, _) in special_arguments().chain(random_arguments(100_000)) {
        assert_same(evaluate(Power, x, 1.0), x, "x^1");
    }
}

#[test]
fn everyday_values_take_the_common_path() {
    fn check<F: Function>() {
        for x in [0.0, -0.0, -1.0, 1e-300, 1e9, -2e12, f64::NAN] {
            assert!(!F::is_rare(x, x), "{x}");
        }
    }
    for function in MathFunction::ALL {
        for_function!(function, check());
    }
}

#[test]
fn pairs_give_the_scalar_bits() {
    fn check<F: Function>(name: &str) {
        for (a, b) in special_arguments().zip(random_arguments(usize::MAX)) {
            let (x, y) = (Pair(a.0, b.0), Pair(a.1, b.1));
            let (common, rare) = (F::common(x, y), F::rare(x, y));
            assert_same(common.0, F::common(a.0, a.1), name);
            assert_same(common.1, F::common(b.0, b.1), name);
            assert_same(rare.0, F::rare(a.0, a.1), name);
            assert_same(rare.1, F::rare(b.0, b.1), name);
            assert_eq!(
                F::is_rare(x, y),
                Pair(F::is_rare(a.0, a.1), F::is_rare(b.0, b.1))
            );
        }
    }
    for function in MathFunction::ALL {
        for_function!(function, check(function.name()));
    }
}

#[test]
fn traced_kernels_give_the_scalar_bits() {
    let (xs, ys): (Vec<_>, Vec<_>) = special_arguments().chain(random_arguments(2_000)).unzip();
    for function in MathFunction::ALL {
        let columns = [Column::of(&xs), Column::of(&ys)];
        let morsel = Morsel::single(xs.len(), columns[..function.arity()].to_vec());
        let traced = trace(function);
        let common = emitted(&traced.common, &morsel);
        let rare = traced.rare.map(|kernel| emitted(&kernel, &morsel));
        assert_eq!(common.len(), 1 + usize::from(rare.is_some()));
        for (row, (&x, &y)) in xs.iter().zip(&ys).enumerate() {
            let value = match &rare {
                Some(rare) if common[1][row].as_bool() => rare[0][row],
                _ => common[0][row],
            };
            assert_same(value.as_float(), evaluate(function, x, y), function.name());
        }
    }
}

fn emitted(kernel: &Kernel, morsel: &Morsel<'_>) -> Vec<Vec<Scalar>> {
    let Outcome::Emitted(emitted) = reference::run(kernel, &[], morsel) else {
        panic!("a traced kernel emits");
    };
    emitted
        .columns
        .iter()
        .map(|column| column.scalars().collect())
        .collect()
}

#[track_caller]
fn assert_same(value: f64, expected: f64, what: &str) {
    let same = value.to_bits() == expected.to_bits() || value.is_nan() && expected.is_nan();
    assert!(same, "{what}: {value:?} is not {expected:?}");
}

fn assert_close_to_libm(function: MathFunction, x: f64, y: f64) {
    let (value, expected) = (evaluate(function, x, y), libm(function, x, y));
    // glibc's own error in these two exceeds 1 ULP.
    let tolerance_ulp = if matches!(function, Tanh | Log10) {
        2
    } else {
        1
    };
    let close = if expected.is_nan() {
        value.is_nan()
    } else if expected == 0.0 || expected.is_infinite() {
        value.to_bits() == expected.to_bits()
    } else {
        value.to_bits().abs_diff(expected.to_bits()) <= tolerance_ulp
    };
    assert!(
        close,
        "{function:?}({x:?}, {y:?}) is {value:?}, and libm's is {expected:?}"
    );
}

fn libm(function: MathFunction, x: f64, y: f64) -> f64 {
    // libm treats a signalling NaN differently in pow, where all NaNs are one value to us.
    let [x, y] = [x, y].map(|value| if value.is_nan() { f64::NAN } else { value });
    match function {
        Exp => x.exp(),
        Ln => x.ln(),
        Log2 => x.log2(),
        Log10 => x.log10(),
        Power => x.powf(y),
        Sin => x.sin(),
        Cos => x.cos(),
        Tan => x.tan(),
        Asin => x.asin(),
        Acos => x.acos(),
        Atan => x.atan(),
        Atan2 => x.atan2(y),
        Tanh => x.tanh(),
    }
}

/// Every power of two, after its exponent.
fn powers_of_two() -> impl Iterator<Item = (f64, f64)> {
    let powers = std::iter::successors(Some(f64::from_bits(1)), |x| Some(x * 2.0));
    (-1074..=1023).map(f64::from).zip(powers)
}

/// All pairs of the values where a function or its implementation changes behaviour.
fn special_arguments() -> impl Iterator<Item = (f64, f64)> {
    let boundaries = [f64::MIN_POSITIVE, 0.5, 1.0, 2.0, two_to(42), two_to(53)];
    let exp_limits = [709.782712893384, 709.7827128933841, 745.13, 745.14];
    let others = [
        0.0,
        5e-324,
        1e-310,
        1e-200,
        FRAC_PI_2,
        3.0,
        PI,
        19.0,
        1e200,
        f64::MAX,
    ];
    let nans = [0x7ff8 << 48, 0x7ff << 52 | 1, u64::MAX >> 1].map(f64::from_bits);
    let values: Vec<f64> = (boundaries.into_iter())
        .flat_map(|x| [x.next_down(), x, x.next_up()])
        .chain(exp_limits)
        .chain(others)
        .chain([f64::INFINITY])
        .chain(nans)
        .flat_map(|x| [x, -x])
        .collect();
    let count = values.len();
    (0..count * count).map(move |index| (values[index / count], values[index % count]))
}

fn random_arguments(count: usize) -> impl Iterator<Item = (f64, f64)> {
    let mut rng = Rng(1);
    let mut value = move || {
        let unit = rng.bits() as i64 as f64 * two_to(-63);
        match rng.below(6) {
            0 => f64::from_bits(rng.bits()),
            1 => unit * two_to(rng.below(128) as i32 - 64),
            2 => 1.0 + unit * two_to(-(rng.below(53) as i32)),
            3 => (unit * 100.0).round(),
            4 => unit * 800.0,
            _ => unit * 2.0,
        }
    };
    (0..count).map(move |_| (value(), value()))
}
