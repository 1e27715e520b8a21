//! Fourier transforms of any length, by `rustfft` and `realfft`.

use std::any::Any;
use std::cell::Cell;
use std::f64::consts::TAU;
use std::sync::Arc;

use manylane_kernel::vector::{Transform, VectorRows};
use realfft::num_complex::Complex;
use realfft::{FftError, RealFftPlanner};
use rustfft::{Fft, FftPlanner};

use super::{Real, convert};
use crate::Isa;

thread_local! {
    /// The last plan and its length. For long vectors, planning costs more than one piece of the rows.
    static LAST: Cell<Option<(usize, Box<dyn Any>)>> = const { Cell::new(None) };
}

fn planned<P: Clone + 'static>(len: usize, make: impl FnOnce() -> P) -> P {
    let last = LAST.take().filter(|(last_len, _)| *last_len == len);
    let plan = last.and_then(|(_, plan)| plan.downcast().ok());
    let plan: P = plan.map_or_else(make, |plan| *plan);
    LAST.set(Some((len, Box::new(plan.clone()))));
    plan
}

pub(super) fn transform<T: Real>(
    isa: Isa,
    how: Transform,
    rows: VectorRows<'_>,
) -> Result<Vec<T>, FftError> {
    let (reals, result_len) = how.lengths(rows.len);
    if how == Transform::Forward && reals.is_multiple_of(2) {
        return Ok(forward_even(isa, rows));
    }
    let (mut all, mut input) = (
        vec![T::zero(); rows.lists.rows() * result_len],
        vec![T::zero(); rows.len],
    );
    let pairs = rows.lists.iter().zip(all.chunks_exact_mut(result_len));
    if how == Transform::Forward {
        let plan = planned(reals, || RealFftPlanner::new().plan_fft_forward(reals));
        let mut scratch = plan.make_scratch_vec();
        for (row, to) in pairs {
            convert(isa, row, &mut input);
            plan.process_with_scratch(&mut input, complex(to), &mut scratch)?;
        }
        return Ok(all);
    }
    let plan = planned(reals, || RealFftPlanner::new().plan_fft_inverse(reals));
    let (mut scratch, scale) = (plan.make_scratch_vec(), T::from_number(1.0 / reals as f64));
    for (row, to) in pairs {
        convert(isa, row, &mut input);
        isa.run_into(
            &mut input[..],
            #[inline(always)]
            |all| all.iter_mut().for_each(|x| *x = *x * scale),
        );
        input[1] = T::zero();
        if reals.is_multiple_of(2) {
            input[reals + 1] = T::zero();
        }
        plan.process_with_scratch(complex(&mut input), to, &mut scratch)?;
    }
    Ok(all)
}

/// A transform of the even and the odd items as one complex signal, and the twiddle factors for the
/// odd items' part of bin `k`.
struct Halved<T> {
    plan: Arc<dyn Fft<T>>,
    /// Half the cosine and half the sine of `2πk/n`, for `k` from 1.
    twiddles: [Vec<T>; 2],
}

/// As `realfft` does it, but with the last step in vectors, and no pass to clear the result.
fn forward_even<T: Real>(isa: Isa, rows: VectorRows<'_>) -> Vec<T> {
    let (len, half) = (rows.len, rows.len / 2);
    let halved = planned(len, || {
        let twiddle = |part: fn(f64) -> f64| {
            let angles = (1..half).map(|k| TAU * k as f64 / len as f64);
            angles
                .map(|angle| T::from_number(0.5 * part(angle)))
                .collect()
        };
        Arc::new(Halved {
            plan: FftPlanner::<T>::new().plan_fft_forward(half),
            twiddles: [f64::cos, f64::sin].map(twiddle),
        })
    });
    let mut scratch = vec![Complex::from(T::zero()); halved.plan.get_inplace_scratch_len()];
    let mut all = Vec::with_capacity(rows.lists.rows() * (half + 1));
    let (mut signal, one_half) = (vec![T::zero(); len], T::from_number(0.5f64));
    for row in rows.lists.iter() {
        convert(isa, row, &mut signal);
        let mixed = complex(&mut signal);
        halved.plan.process_with_scratch(mixed, &mut scratch);
        let (first, rest, [cosines, sines]) = (mixed[0], &mixed[1..], &halved.twiddles);
        all.push([first.re + first.im, T::zero()]);
        isa.run_into(
            &mut all.spare_capacity_mut()[..half - 1],
            #[inline(always)]
            |bins| {
                let count = bins.len();
                let (rest, cosines, sines) = (&rest[..count], &cosines[..count], &sines[..count]);
                for k in 0..count {
                    let (bin, mirror) = (rest[k], rest[count - 1 - k]);
                    let (odd_re, odd_im) = (bin.im + mirror.im, mirror.re - bin.re);
                    bins[k].write([
                        (bin.re + mirror.re) * one_half + (cosines[k] * odd_re + sines[k] * odd_im),
                        (bin.im - mirror.im) * one_half + (cosines[k] * odd_im - sines[k] * odd_re),
                    ]);
                }
            },
        );
        // SAFETY: the loop above wrote each of these items.
        unsafe { all.set_len(all.len() + half - 1) };
        all.push([first.re - first.im, T::zero()]);
    }
    all.into_flattened()
}

fn complex<T>(parts: &mut [T]) -> &mut [Complex<T>] {
    // SAFETY: `Complex` is documented to have the layout of an array of its two parts.
    unsafe { std::slice::from_raw_parts_mut(parts.as_mut_ptr().cast(), parts.len() / 2) }
}
