//! What the operations on vectors mean, in `f64` and by their definitions.

use std::f64::consts::TAU;

use super::{List, Map, Matrix, Metric, Transform};

/// The result for one row.
pub fn map(map: Map, row: List<'_>, other: List<'_>) -> Vec<f64> {
    let size = Metric::Dot.measure(row, row).sqrt();
    let number = |(place, x): (usize, f64)| match map {
        Map::Add => x + other.get(place),
        Map::Subtract => x - other.get(place),
        Map::Scale => x * other.get(0),
        Map::Normalize => x / size,
        Map::Relu if x < 0.0 => 0.0,
        Map::Relu => x,
    };
    row.iter().enumerate().map(number).collect()
}

/// `row` times `matrix`.
pub fn product(row: List<'_>, matrix: Matrix<'_>) -> Vec<f64> {
    let [down, across] = matrix.strides();
    let column = |column: usize| {
        let term = |(place, x)| x * matrix.numbers.get(place * down + column * across);
        row.iter().enumerate().map::<f64, _>(term).sum()
    };
    (0..matrix.columns).map(column).collect()
}

/// The transform of `row`, in quadratic time.
pub fn transform(transform: Transform, row: List<'_>) -> Vec<f64> {
    let (n, _) = transform.lengths(row.len());
    let twiddles: Vec<_> = (0..n)
        .map(|at| (TAU * at as f64 / n as f64).sin_cos())
        .collect();
    let (x, twiddle) = (Vec::from_iter(row.iter()), |j: usize, k: usize| {
        twiddles[j * k % n]
    });
    if transform == Transform::Forward {
        let bin = |k| {
            (0..n).fold([0.0; 2], |[re, im], j| {
                [re + x[j] * twiddle(j, k).1, im - x[j] * twiddle(j, k).0]
            })
        };
        return (0..=n / 2).flat_map(bin).collect();
    }
    let term = |j, k| match k == 0 || 2 * k == n {
        true => x[2 * k] * twiddle(j, k).1,
        false => 2.0 * (x[2 * k] * twiddle(j, k).1 - x[2 * k + 1] * twiddle(j, k).0),
    };
    let real = |j| (0..=n / 2).map(|k| term(j, k)).sum::<f64>() / n as f64;
    (0..n).map(real).collect()
}
