//! The prefilter in `f32`: a product of a block of items, which is compared while it is in the cache.

use manylane_kernel::vector::{List, Matrix, Prefilter, VectorRows};

use super::dense;
use super::product::multiply;
use crate::Isa;

const BLOCK_ITEMS: usize = 256;

pub(super) fn prefilter(isa: Isa, items: VectorRows<'_>, prefilter: Prefilter<'_>) -> Vec<u8> {
    let (count, slack) = (items.lists.rows(), Prefilter::slack(items.len));
    let (cutoffs, mut kept) = (
        prefilter.cutoffs(slack),
        vec![0; count * prefilter.item_bytes()],
    );
    let queries = Matrix {
        numbers: List::of(prefilter.queries),
        columns: prefilter.count(),
        is_transposed: true,
    };
    let (mut scratch, mut products) = (Vec::new(), Vec::new());
    for (block, kept) in kept
        .chunks_mut(BLOCK_ITEMS * prefilter.item_bytes())
        .enumerate()
    {
        let lists = items
            .lists
            .slice(block * BLOCK_ITEMS..count.min((block + 1) * BLOCK_ITEMS));
        let numbers = dense(isa, lists, items.len, &mut scratch);
        products.resize(lists.rows() * prefilter.count(), 0.0);
        multiply(numbers, queries, &mut products);
        isa.run_into(
            kept,
            #[inline(always)]
            |kept| {
                let rows = numbers
                    .chunks_exact(items.len)
                    .zip(products.chunks_exact(prefilter.count()));
                for (row, ((item, products), kept)) in rows
                    .zip(kept.chunks_mut(prefilter.item_bytes()))
                    .enumerate()
                {
                    let squares = squares(item);
                    if !(squares.is_nan() || lists.range(row).is_empty()) {
                        compare(products, prefilter.terms(squares, slack), &cutoffs, kept);
                    }
                }
            },
        );
    }
    kept
}

/// The sum of squares, in any order.
#[inline(always)]
pub(super) fn squares(numbers: &[f32]) -> f32 {
    let ((wholes, rest), mut sums) = (numbers.as_chunks::<32>(), [0.0; 32]);
    for whole in wholes {
        sums.iter_mut()
            .zip(whole)
            .for_each(|(sum, x)| *sum += x * x);
    }
    let [a, b, c, d] = bytemuck::cast::<_, [[f32; 8]; 4]>(sums);
    let sums: [f32; 8] = std::array::from_fn(|at| (a[at] + b[at]) + (c[at] + d[at]));
    sums.iter().sum::<f32>() + rest.iter().map(|x| x * x).sum::<f32>()
}

/// Sets the bits of the products that are not below their cutoffs. There seldom are any.
#[inline(always)]
fn compare(products: &[f32], [scale, shift]: [f32; 2], cutoffs: &[f32], kept: &mut [u8]) {
    let is_out = |(product, &cutoff): (&f32, &f32)| product * scale + shift < cutoff;
    for ((products, cutoffs), kept) in products
        .chunks(64)
        .zip(cutoffs.chunks(64))
        .zip(kept.chunks_mut(8))
    {
        let pairs = || products.iter().zip(cutoffs);
        if !pairs().fold(true, |all, pair| all & is_out(pair)) {
            pairs()
                .enumerate()
                .for_each(|(at, pair)| kept[at / 8] |= u8::from(!is_out(pair)) << (at % 8));
        }
    }
}
