//! Folds the chosen rows of a tile into a running result.

use manylane_kernel::{ReduceOp, Type};

use crate::Isa;
use crate::layout::BLOCK_ROWS;
use crate::loops::{Block, BlockSource, blend};
use crate::number::{Number, with_type};

/// The partial results of a float sum: four vectors of f64, which hides the latency of an addition.
/// Other folds are on integers and need only one, since the compiler may reorder those itself.
const FLOAT_SUM_LANES: usize = 16;

type ReduceFn = dyn Fn(u64, BlockSource, &[u64]) -> u64 + Send;

/// One reduction, compiled for its type.
pub(crate) struct Reducer(Box<ReduceFn>);

impl Reducer {
    pub fn new(isa: Isa, op: ReduceOp, ty: Type) -> Self {
        let identity = op.identity(ty).bits();
        Self(match (op, ty) {
            (ReduceOp::Count, _) => Box::new(move |count, _, chosen: &[u64]| {
                count + crate::bits::count(isa, chosen) as u64
            }),
            (ReduceOp::Sum, Type::F64) => {
                fold::<FLOAT_SUM_LANES, _, _>(isa, identity, |x: f64| x, |a, b| a + b, |x| x)
            }
            (ReduceOp::Sum, _) => {
                fold::<1, _, _>(isa, identity, |x: u64| x, u64::wrapping_add, |x| x)
            }
            (ReduceOp::Min, _) => {
                with_type!(ty, T: Number, fold::<1, _, _>(isa, identity, T::key, Ord::min, T::from_key))
            }
            (ReduceOp::Max, _) => {
                with_type!(ty, T: Number, fold::<1, _, _>(isa, identity, T::key, Ord::max, T::from_key))
            }
        })
    }

    /// The bits of the result once the `values` whose bit is set in `chosen` have joined `result`.
    ///
    /// # Safety
    /// `values` holds a block of this reducer's type for each word of `chosen`.
    pub unsafe fn apply(&self, result: u64, values: BlockSource, chosen: &[u64]) -> u64 {
        self.0(result, values, chosen)
    }
}

fn fold<const LANES: usize, T: Number, K: Number>(
    isa: Isa,
    identity: u64,
    enter: impl Fn(T) -> K + Copy + Send + 'static,
    merge: impl Fn(K, K) -> K + Copy + Send + 'static,
    leave: impl Fn(K) -> T + Copy + Send + 'static,
) -> Box<ReduceFn> {
    Box::new(move |result, values: BlockSource, chosen: &[u64]| {
        isa.run(
            #[inline(always)]
            move || {
                let identity = enter(T::from_word(identity));
                let mut lanes = [identity; LANES];
                for (index, &word) in chosen.iter().enumerate() {
                    // SAFETY: `Reducer::apply`'s caller vouches for the type and the length.
                    let block: &Block<T> = unsafe { values.block(index) };
                    for group in 0..BLOCK_ROWS / LANES {
                        for (lane, partial) in lanes.iter_mut().enumerate() {
                            let row = group * LANES + lane;
                            let value = blend(word, row, enter(block[row]), identity);
                            *partial = merge(*partial, value);
                        }
                    }
                }
                for level in (0..LANES.ilog2()).rev() {
                    for lane in 0..1 << level {
                        lanes[lane] = merge(lanes[lane], lanes[lane + (1 << level)]);
                    }
                }
                leave(merge(enter(T::from_word(result)), lanes[0])).to_word()
            },
        )
    })
}
