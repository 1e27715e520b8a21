//! [`Vectors`] on the calling thread, and the distances of a kernel.
//!
//! | Module | Job |
//! |---|---|
//! | `measure` | Distances, eight rows at a time |
//! | `product`, `transform` | `gemm` and `rustfft`, on vectors as Arrow has them |
//! | `prefilter`, `quantized` | The candidate prefilter of a similarity join, in `f32` or in 16-bit integers |

mod measure;
mod prefilter;
mod product;
#[cfg(target_arch = "x86_64")]
mod quantized;
mod transform;

use manylane_kernel::vector::{
    Element, Floats, List, Lists, Map, Matrix, Metric, Number, Prefilter, Transform, VectorRows,
    Vectors,
};
use manylane_kernel::{DeviceError, RunStats, with_number};

use crate::ordered::timed;
use crate::{Cpu, Isa};
use measure::measure;

/// What products and transforms compute in.
trait Real: Number + realfft::FftNum {
    fn from_number(number: impl Number) -> Self;
}

impl Real for f32 {
    #[inline(always)]
    fn from_number(number: impl Number) -> Self {
        number.to_f32()
    }
}

impl Real for f64 {
    #[inline(always)]
    fn from_number(number: impl Number) -> Self {
        number.to_f64()
    }
}

/// Writes the numbers of `list` to the start of `to`.
fn convert<T: Real>(isa: Isa, list: List<'_>, to: &mut [T]) {
    with_number!(list.element, N => isa.run_into(to, #[inline(always)] |to| {
        for (to, &number) in to.iter_mut().zip(list.numbers::<N>()) {
            *to = T::from_number(number);
        }
    }));
}

/// The numbers of `lists`, with `len` for each row: in place if they lie so, and otherwise in `scratch`. An
/// empty row has zeros.
fn dense<'a, T: Real>(isa: Isa, lists: Lists<'a>, len: usize, scratch: &'a mut Vec<T>) -> &'a [T] {
    let total = lists.rows() * len;
    if let Some(all) = lists
        .contiguous()
        .filter(|all| all.element == T::ELEMENT && all.len() == total)
    {
        return all.numbers();
    }
    scratch.resize(total, T::zero());
    for (list, to) in lists.iter().zip(scratch.chunks_exact_mut(len)) {
        convert(isa, list, to);
        to[list.len()..].fill(T::zero());
    }
    scratch
}

fn map(isa: Isa, map: Map, rows: VectorRows<'_>, others: Lists<'_>) -> Vec<f64> {
    let (lists, len) = (rows.lists, rows.len);
    let (mut all, mut other, mut squares) =
        (vec![0.0; lists.rows() * len], vec![0.0; len], Vec::new());
    if map == Map::Normalize {
        let pairs = lists.iter().map(|list| ((), [list; 2]));
        measure(isa, Metric::Dot, pairs, |(), sum| squares.push(sum));
    }
    for (row, to) in all.chunks_exact_mut(len).enumerate() {
        convert(isa, lists.get(row), to);
        match map {
            Map::Add | Map::Subtract => convert(isa, others.get(row), &mut other),
            Map::Scale => other.fill(others.get(row).get(0)),
            Map::Normalize => other.fill(squares[row].sqrt()),
            Map::Relu => {}
        }
        isa.run_into(
            to,
            #[inline(always)]
            |to: &mut [f64]| {
                let pairs = to.iter_mut().zip(&other);
                match map {
                    Map::Add => pairs.for_each(|(x, y)| *x += y),
                    Map::Subtract => pairs.for_each(|(x, y)| *x -= y),
                    Map::Scale => pairs.for_each(|(x, y)| *x *= y),
                    Map::Normalize => pairs.for_each(|(x, y)| *x /= y),
                    Map::Relu => pairs.for_each(|(x, _)| *x = if *x < 0.0 { 0.0 } else { *x }),
                }
            },
        );
    }
    all
}

impl Cpu {
    /// Gives `take` what `metric` [gives](Metric::measure) for each of `pairs`, with its label and in its order.
    pub fn measure<'a, L: Copy>(
        &self,
        metric: Metric,
        pairs: impl Iterator<Item = (L, [List<'a>; 2])>,
        take: impl FnMut(L, f64),
    ) {
        measure(self.isa, metric, pairs, take);
    }
}

impl Vectors for Cpu {
    fn map(
        &self,
        how: Map,
        rows: VectorRows<'_>,
        others: Lists<'_>,
        stats: &mut RunStats,
    ) -> Result<Floats, DeviceError> {
        timed(stats, || Floats::F64(map(self.isa, how, rows, others)))
    }

    fn product(
        &self,
        rows: VectorRows<'_>,
        matrix: Matrix<'_>,
        stats: &mut RunStats,
    ) -> Result<Floats, DeviceError> {
        timed(stats, || match rows.lists.element() {
            Element::F64 => Floats::F64(product::product(self.isa, rows, matrix)),
            _ => Floats::F32(product::product(self.isa, rows, matrix)),
        })
    }

    fn transform(
        &self,
        how: Transform,
        rows: VectorRows<'_>,
        stats: &mut RunStats,
    ) -> Result<Floats, DeviceError> {
        let transformed = timed(stats, || match rows.lists.element() {
            Element::F64 => transform::transform(self.isa, how, rows).map(Floats::F64),
            _ => transform::transform(self.isa, how, rows).map(Floats::F32),
        });
        transformed?.map_err(|error| DeviceError::Failed(format!("cpu: {error}")))
    }

    fn prefilter(
        &self,
        items: VectorRows<'_>,
        prefilter: Prefilter<'_>,
        stats: &mut RunStats,
    ) -> Result<Vec<u8>, DeviceError> {
        timed(stats, || {
            #[cfg(target_arch = "x86_64")]
            if let Some(kept) = quantized::prefilter(self.isa, items, prefilter) {
                return kept;
            }
            prefilter::prefilter(self.isa, items, prefilter)
        })
    }
}
