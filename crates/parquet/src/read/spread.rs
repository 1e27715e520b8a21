//! Moves a batch's values apart, so that its NULLs have rows between them.

use arrow::buffer::NullBuffer;
use bytemuck::Pod;

/// `values` in the valid rows of `nulls`, and zero in the others.
pub(super) fn spread<T: Pod>(values: Vec<T>, nulls: Option<&NullBuffer>) -> Vec<T> {
    let Some(nulls) = nulls else {
        return values;
    };
    assert_eq!(values.len(), nulls.len() - nulls.null_count());
    #[cfg(target_arch = "x86_64")]
    if matches!(size_of::<T>(), 4 | 8) && is_x86_feature_detected!("avx512f") {
        // SAFETY: the processor has AVX-512, the size fits, and there is a value for each valid row.
        return unsafe { by_avx512(&values, nulls) };
    }
    by_selection(values, nulls)
}

fn by_selection<T: Pod>(mut values: Vec<T>, nulls: &NullBuffer) -> Vec<T> {
    // A row of NULL loads the next value too, so that no branch depends on the data.
    values.push(T::zeroed());
    let (mut rows, mut next) = (Vec::with_capacity(nulls.len() + 64), 0);
    for word in nulls.inner().bit_chunks().iter_padded() {
        match word {
            u64::MAX => rows.extend_from_slice(&values[next..next + 64]),
            0 => rows.extend([T::zeroed(); 64]),
            _ => {
                let mut next = next;
                rows.extend((0..64).map(|bit| {
                    let (value, is_valid) = (values[next], word >> bit & 1);
                    next += is_valid as usize;
                    std::hint::select_unpredictable(is_valid == 1, value, T::zeroed())
                }));
            }
        }
        next += word.count_ones() as usize;
    }
    rows.truncate(nulls.len());
    rows
}

/// # Safety
/// A `T` must have four or eight bytes, and there must be one of `values` for each valid row.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,popcnt")]
unsafe fn by_avx512<T: Pod>(values: &[T], nulls: &NullBuffer) -> Vec<T> {
    use std::arch::x86_64::*;
    let (mut rows, lanes) = (
        Vec::<T>::with_capacity(nulls.len() + 64),
        64 / size_of::<T>(),
    );
    let (mut from, mut to) = (values.as_ptr(), rows.as_mut_ptr());
    // SAFETY: a load reads one value for each set bit, and the padding has none. Each word of bits writes 64 rows, which
    // makes all of them and at most 64 more.
    unsafe {
        for word in nulls.inner().bit_chunks().iter_padded() {
            for start in (0..64).step_by(lanes) {
                let valid = word >> start & ((1 << lanes) - 1);
                let vector = match lanes {
                    8 => _mm512_maskz_expandloadu_epi64(valid as u8, from.cast()),
                    _ => _mm512_maskz_expandloadu_epi32(valid as u16, from.cast()),
                };
                _mm512_storeu_si512(to.cast(), vector);
                (from, to) = (from.add(valid.count_ones() as usize), to.add(lanes));
            }
        }
        rows.set_len(nulls.len());
    }
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_puts_the_values_in_the_valid_rows() {
        for len in [1, 63, 64, 65, 400] {
            let is_valid = |row: u64| row % 3 == 1 || (100..200).contains(&row);
            let nulls = NullBuffer::from_iter((0..len).map(is_valid));
            let values = Vec::from_iter((0..len).filter(|&row| is_valid(row)));
            let want = Vec::from_iter((0..len).map(|row| if is_valid(row) { row } else { 0 }));
            assert_eq!(by_selection(values.clone(), &nulls), want);
            assert_eq!(spread(values, Some(&nulls)), want);
        }
    }
}
