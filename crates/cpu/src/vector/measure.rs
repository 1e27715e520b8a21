//! Measures pairs of vectors with a pair in each lane, since the terms of one must be added in their order.

use manylane_kernel::vector::{List, Metric, Number, Sums};
use manylane_kernel::with_number;

use crate::Isa;

const LANES: usize = 8;

/// The places of each vector that are transposed into lanes at once. Both sides stay in the L1 cache.
const STEP: usize = 64;

type Transposed = [[f64; LANES]; STEP];

/// Gives `take` the result for each of `pairs`, with its label and in its order. Each side has one type.
pub(crate) fn measure<'a, L: Copy>(
    isa: Isa,
    metric: Metric,
    pairs: impl Iterator<Item = (L, [List<'a>; 2])>,
    mut take: impl FnMut(L, f64),
) {
    let len = |pair: &[List<'_>; 2]| pair[0].len().min(pair[1].len());
    let (mut pairs, mut steps) = (pairs.peekable(), [[[0.0; LANES]; STEP]; 2]);
    while let Some(first) = pairs.next() {
        let (mut group, mut count) = ([first; LANES], 1);
        while count < LANES
            && let Some(next) = pairs.next_if(|next| len(&next.1) == len(&first.1))
        {
            (group[count], count) = (next, count + 1);
        }
        let sides = [0, 1].map(|side| group.map(|(_, pair)| pair[side]));
        let sums = add_up(isa, metric, &sides, len(&first.1), &mut steps);
        for (lane, &(label, _)) in group[..count].iter().enumerate() {
            take(label, metric.finish(sums.map(|sum| sum[lane])));
        }
    }
}

fn add_up(
    isa: Isa,
    metric: Metric,
    sides: &[[List<'_>; LANES]; 2],
    len: usize,
    steps: &mut [Transposed; 2],
) -> [[f64; LANES]; 3] {
    let mut sums = [[0.0; LANES]; 3];
    for start in (0..len).step_by(STEP) {
        let count = STEP.min(len - start);
        for (side, step) in sides.iter().zip(&mut *steps) {
            with_number!(side[0].element, T => {
                transpose(isa, side.map(|list| &list.numbers::<T>()[start..][..count]), step)
            });
        }
        let terms = || steps[0][..count].iter().zip(&steps[1]);
        isa.run_into(
            &mut sums,
            #[inline(always)]
            |sums| match metric {
                Metric::Cosine => add(Metric::Cosine, sums, terms()),
                Metric::L2 => add(Metric::L2, sums, terms()),
                Metric::Dot => add(Metric::Dot, sums, terms()),
            },
        );
    }
    sums
}

#[inline(always)]
fn add<'a>(
    metric: Metric,
    sums: &mut [[f64; LANES]; 3],
    terms: impl Iterator<Item = (&'a [f64; LANES], &'a [f64; LANES])>,
) {
    let [mut first, mut second, mut third] = *sums;
    for (a, b) in terms {
        for lane in 0..LANES {
            let sums: Sums = [first[lane], second[lane], third[lane]];
            [first[lane], second[lane], third[lane]] = metric.add(sums, a[lane], b[lane]);
        }
    }
    *sums = [first, second, third];
}

/// Puts each of `rows`, which have one length, into a lane of `step`.
fn transpose<T: Number>(isa: Isa, rows: [&[T]; LANES], step: &mut Transposed) {
    let len = rows[0].len();
    isa.run_into(
        &mut step[..len],
        #[inline(always)]
        |step| {
            if rows.iter().all(|row| row.as_ptr() == rows[0].as_ptr()) {
                return step
                    .iter_mut()
                    .zip(rows[0])
                    .for_each(|(to, x)| *to = [x.to_f64(); LANES]);
            }
            let mut done = 0;
            #[cfg(target_arch = "x86_64")]
            if isa.has_avx2() {
                done = len / 4 * 4;
                // SAFETY: the processor has AVX2.
                unsafe { transpose_fours(&rows, &mut step[..done]) };
            }
            for (place, to) in step.iter_mut().enumerate().skip(done) {
                *to = rows.map(|row| row[place].to_f64());
            }
        },
    );
}

/// Transposes blocks of four by four, which the compiler would do a number at a time.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
fn transpose_fours<T: Number>(rows: &[&[T]; LANES], step: &mut [[f64; LANES]]) {
    use std::arch::x86_64::{
        __m256d, _mm256_permute2f128_pd, _mm256_unpackhi_pd, _mm256_unpacklo_pd,
    };
    let blocks = step.as_chunks_mut::<4>().0;
    for (half, rows) in rows.as_chunks::<4>().0.iter().enumerate() {
        let rows = rows.map(|row| &row.as_chunks::<4>().0[..blocks.len()]);
        for (at, block) in blocks.iter_mut().enumerate() {
            let load = |row: usize| {
                let [a, b, c, d] = rows[row][at];
                bytemuck::cast::<_, __m256d>([a.to_f64(), b.to_f64(), c.to_f64(), d.to_f64()])
            };
            let (a, b, c, d) = (load(0), load(1), load(2), load(3));
            let (even, odd) = (
                [_mm256_unpacklo_pd(a, b), _mm256_unpacklo_pd(c, d)],
                [_mm256_unpackhi_pd(a, b), _mm256_unpackhi_pd(c, d)],
            );
            let places = [
                _mm256_permute2f128_pd::<0x20>(even[0], even[1]),
                _mm256_permute2f128_pd::<0x20>(odd[0], odd[1]),
                _mm256_permute2f128_pd::<0x31>(even[0], even[1]),
                _mm256_permute2f128_pd::<0x31>(odd[0], odd[1]),
            ];
            for (to, place) in block.iter_mut().zip(places) {
                to.as_chunks_mut::<4>().0[half] = bytemuck::cast(place);
            }
        }
    }
}
