//! The prefilter in 16-bit integers, of which x86-64 multiplies twice as many as of `f32`s.
//!
//! Each vector is scaled to the length [`SIZE`] and rounded. By Cauchy's inequality no sum then overflows, and
//! the rounding adds `√len / SIZE` to the slack. A tile of products is compared in the registers.

use std::arch::x86_64::*;
use std::mem::transmute;

use manylane_kernel::vector::{
    MAX_PREFILTER_SQUARES, MIN_PREFILTER_SQUARES, Prefilter, VectorRows,
};

use super::dense;
use super::prefilter::squares;
use crate::Isa;

const SIZE: f32 = 32_000.0;

/// A shorter vector gains little, and loses by the wider slack. A longer one's length is known too roughly.
const LENS: std::ops::RangeInclusive<usize> = 32..=8192;

/// Fewer queries do not repay the rounding of each item.
const MIN_QUERIES: usize = 16;

/// A tile has two registers of queries for each of so many items, which leaves four of AVX2's registers free.
const TILE_ITEMS: usize = 6;

/// A block of items stays in the L2 cache while all queries pass it.
const BLOCK_BYTES: usize = 96 << 10;

/// Two neighbouring numbers of a vector, as one lane holds them.
type I16x2 = i32;

/// Rounded items, tile after tile.
struct ItemBlock {
    /// For each tile and each place, the pair of each item.
    pairs: Vec<[I16x2; TILE_ITEMS]>,
    /// Each item's scale, with the unit of its integers in it, and its shift.
    terms: Vec<[f32; 2]>,
}

/// Gives nothing where `f32` is the better choice.
pub(super) fn prefilter(
    isa: Isa,
    items: VectorRows<'_>,
    prefilter: Prefilter<'_>,
) -> Option<Vec<u8>> {
    if !(isa.has_avx2() && LENS.contains(&items.len) && prefilter.count() >= MIN_QUERIES) {
        return None;
    }
    Some(
        match isa.has_avx512() && is_x86_feature_detected!("avx512vnni") {
            // SAFETY: the processor has these instructions.
            true => prefilter_by(isa, items, prefilter, |tile| unsafe { tile_avx512(tile) }),
            // SAFETY: and so it has these.
            false => prefilter_by(isa, items, prefilter, |tile| unsafe { tile_avx2(tile) }),
        },
    )
}

/// Rounds `vector` into `to`. Gives its sum of squares and what a one in `to` stands for.
#[inline(always)]
fn round(vector: &[f32], to: &mut [I16x2]) -> (f32, f32) {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let (squares, to) = (squares(vector), bytemuck::cast_slice_mut::<_, i16>(to));
    if !(MIN_PREFILTER_SQUARES..=MAX_PREFILTER_SQUARES).contains(&squares) {
        to.fill(0);
        return (squares, 0.0);
    }
    let factor = SIZE / squares.sqrt();
    to.iter_mut()
        .zip(vector)
        .for_each(|(to, x)| *to = (x * factor + ROUNDER).to_bits() as i16);
    (squares, factor.recip())
}

/// `WIDTH` queries and [`TILE_ITEMS`] items.
#[derive(Clone, Copy)]
struct ProductTile<'a, const WIDTH: usize> {
    queries: &'a [[I16x2; WIDTH]],
    units: &'a [f32; WIDTH],
    cutoffs: &'a [f32; WIDTH],
    items: &'a [[I16x2; TILE_ITEMS]],
    terms: &'a [[f32; 2]; TILE_ITEMS],
}

/// `tile` gives for each item the bits of the queries that keep it.
fn prefilter_by<const WIDTH: usize>(
    isa: Isa,
    items: VectorRows<'_>,
    prefilter: Prefilter<'_>,
    tile: impl Fn(ProductTile<'_, WIDTH>) -> [u32; TILE_ITEMS],
) -> Vec<u8> {
    let (len, depth, padded) = (
        items.len,
        items.len.div_ceil(2),
        prefilter.count().next_multiple_of(WIDTH),
    );
    let slack = Prefilter::slack(len) + 1.05 * (len as f32).sqrt() / SIZE;
    let (mut cutoffs, mut units, mut rounded) =
        (prefilter.cutoffs(slack), vec![0.0; padded], vec![0; depth]);
    cutoffs.resize(padded, 0.0);
    let mut queries = vec![[0; WIDTH]; padded / WIDTH * depth];
    isa.run(
        #[inline(always)]
        || {
            for (place, query) in prefilter.queries.chunks_exact(len).enumerate() {
                units[place] = round(query, &mut rounded).1;
                let panel = queries[place / WIDTH * depth..].iter_mut();
                panel
                    .zip(&rounded)
                    .for_each(|(to, &pair)| to[place % WIDTH] = pair);
            }
        },
    );

    let (count, item_bytes) = (items.lists.rows(), prefilter.item_bytes());
    let block_items = (BLOCK_BYTES / (4 * depth)).next_multiple_of(TILE_ITEMS);
    let mut block = ItemBlock {
        pairs: vec![[0; TILE_ITEMS]; block_items / TILE_ITEMS * depth],
        terms: vec![[0.0; 2]; block_items],
    };
    let (mut kept, mut scratch, mut is_in) = (
        vec![0; count * item_bytes],
        Vec::new(),
        vec![false; block_items],
    );
    for start in (0..count).step_by(block_items) {
        let lists = items.lists.slice(start..count.min(start + block_items));
        let numbers = dense(isa, lists, len, &mut scratch);
        is_in.fill(false);
        isa.run(
            #[inline(always)]
            || {
                for (row, item) in numbers.chunks_exact(len).enumerate() {
                    let (squares, unit) = round(item, &mut rounded);
                    let [scale, shift] = prefilter.terms(squares, slack);
                    block.terms[row] = [scale * unit, shift];
                    is_in[row] = !(squares.is_nan() || lists.range(row).is_empty());
                    let tile = block.pairs[row / TILE_ITEMS * depth..].iter_mut();
                    tile.zip(&rounded)
                        .for_each(|(to, &pair)| to[row % TILE_ITEMS] = pair);
                }
            },
        );
        for (panel, queries) in queries.chunks_exact(depth).enumerate() {
            let (units, cutoffs) = (&units.as_chunks().0[panel], &cutoffs.as_chunks().0[panel]);
            let present = u32::MAX >> (32 - WIDTH.min(prefilter.count() - panel * WIDTH));
            let tiles = block
                .pairs
                .chunks_exact(depth)
                .zip(block.terms.as_chunks().0);
            for (first, (items, terms)) in (0..lists.rows()).step_by(TILE_ITEMS).zip(tiles) {
                let masks = tile(ProductTile {
                    queries,
                    units,
                    cutoffs,
                    items,
                    terms,
                });
                for (row, mask) in (first..)
                    .zip(masks)
                    .filter(|&(row, mask)| mask != 0 && is_in[row])
                {
                    let to = &mut kept[(start + row) * item_bytes..][panel * WIDTH / 8..item_bytes];
                    to.iter_mut()
                        .zip((mask & present).to_le_bytes())
                        .for_each(|(to, byte)| *to |= byte);
                }
            }
        }
    }
    kept
}

/// Declares the function of a tile for one set of instructions.
macro_rules! tile {
    ($name:ident, $features:literal, $lanes:literal, $integers:ty, $floats:ty, $splat:ident, $add_pairs:expr, $keeps:expr) => {
        #[target_feature(enable = $features)]
        fn $name(tile: ProductTile<'_, { 2 * $lanes }>) -> [u32; TILE_ITEMS] {
            let mut sums = [[$splat(0); 2]; TILE_ITEMS];
            for (queries, items) in tile.queries.iter().zip(tile.items) {
                // SAFETY: any bits are valid in a register and in an array of numbers.
                let queries = unsafe { transmute::<[I16x2; 2 * $lanes], [$integers; 2]>(*queries) };
                for item in 0..TILE_ITEMS {
                    let pair = $splat(items[item]);
                    sums[item] = [
                        $add_pairs(sums[item][0], queries[0], pair),
                        $add_pairs(sums[item][1], queries[1], pair),
                    ];
                }
            }
            let [units, cutoffs]: [[[f32; $lanes]; 2]; 2] =
                bytemuck::cast([*tile.units, *tile.cutoffs]);
            let mut masks = [0; TILE_ITEMS];
            for item in 0..TILE_ITEMS {
                let [scale, shift] = tile.terms[item];
                for half in 0..2 {
                    // SAFETY: as above.
                    let sums = unsafe { transmute::<$integers, [i32; $lanes]>(sums[item][half]) };
                    let mut sides = [0.0_f32; $lanes];
                    for lane in 0..$lanes {
                        sides[lane] = sums[lane] as f32 * units[half][lane] * scale + shift;
                    }
                    // SAFETY: as above.
                    let [sides, cutoffs] = unsafe {
                        transmute::<[[f32; $lanes]; 2], [$floats; 2]>([sides, cutoffs[half]])
                    };
                    let mask = $keeps(sides, cutoffs);
                    masks[item] |= (mask as u32) << (half * $lanes);
                }
            }
            masks
        }
    };
}

tile!(
    tile_avx2,
    "avx2",
    8,
    __m256i,
    __m256,
    _mm256_set1_epi32,
    |sum, a, b| _mm256_add_epi32(sum, _mm256_madd_epi16(a, b)),
    |sides, cutoffs| _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_NLT_UQ>(sides, cutoffs))
);
tile!(
    tile_avx512,
    "avx512f,avx512vnni",
    16,
    __m512i,
    __m512,
    _mm512_set1_epi32,
    _mm512_dpwssd_epi32,
    _mm512_cmp_ps_mask::<_CMP_NLT_UQ>
);
