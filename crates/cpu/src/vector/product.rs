//! Matrix products, by `gemm`.

use manylane_kernel::vector::{Matrix, VectorRows};

use super::{Real, dense};
use crate::Isa;

/// The rows of one call. They repay its packing of the matrix, and need little room if they must be converted.
const BLOCK_ROWS: usize = 1024;

pub(super) fn product<T: Real>(isa: Isa, rows: VectorRows<'_>, matrix: Matrix<'_>) -> Vec<T> {
    let (count, mut scratch) = (rows.lists.rows(), Vec::new());
    let mut all = vec![T::zero(); count * matrix.columns];
    for (block, to) in all.chunks_mut(BLOCK_ROWS * matrix.columns).enumerate() {
        let lists = rows
            .lists
            .slice(block * BLOCK_ROWS..count.min((block + 1) * BLOCK_ROWS));
        multiply(dense(isa, lists, rows.len, &mut scratch), matrix, to);
    }
    all
}

/// Fills `to` with `left` times `right`, row after row.
pub(super) fn multiply<T: Real>(left: &[T], right: Matrix<'_>, to: &mut [T]) {
    let (numbers, columns) = (right.numbers.numbers::<T>(), right.columns);
    let (rows, depth) = (to.len() / columns, numbers.len() / columns);
    assert_eq!(left.len(), rows * depth, "the sides of a product fit");
    let [down, across] = right.strides().map(|stride| stride as isize);
    // SAFETY: with these strides, the three slices hold matrices of `rows` by `columns`, `rows` by `depth`, and
    // `depth` by `columns`.
    unsafe {
        gemm::gemm(
            rows,
            columns,
            depth,
            to.as_mut_ptr(),
            1,
            columns as isize,
            false,
            left.as_ptr(),
            1,
            depth as isize,
            numbers.as_ptr(),
            across,
            down,
            T::zero(),
            T::one(),
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}
