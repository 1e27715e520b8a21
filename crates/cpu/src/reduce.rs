//! Folds the chosen rows of a tile into a running result.

use manylane_kernel::{ReduceOp, Type};

use crate::loops::{Block, Source, bit_for};
use crate::number::{Number, with_type};
use crate::{BLOCK_ROWS, Isa};

/// Independent partial results: four vectors of f64, which hides the latency of an addition.
const LANES: usize = 16;

type Fold = dyn Fn(u64, Source, &[u64]) -> u64 + Send;

/// One reduction, compiled for its type.
pub(crate) struct Reducer(Box<Fold>);

impl Reducer {
    pub fn new(isa: Isa, op: ReduceOp, ty: Type) -> Self {
        let identity = op.identity(ty).bits();
        Self(match (op, ty) {
            (ReduceOp::Count, _) => Box::new(move |count, _, chosen: &[u64]| {
                count + crate::bits::count(isa, chosen) as u64
            }),
            (ReduceOp::Sum, Type::F64) => fold(isa, identity, |x: f64| x, |a, b| a + b, |x| x),
            (ReduceOp::Sum, _) => fold(isa, identity, |x: u64| x, u64::wrapping_add, |x| x),
            (ReduceOp::Min, _) => {
                with_type!(ty, T: Number, fold(isa, identity, T::key, Ord::min, T::from_key))
            }
            (ReduceOp::Max, _) => {
                with_type!(ty, T: Number, fold(isa, identity, T::key, Ord::max, T::from_key))
            }
        })
    }

    /// The bits of the result once the `values` whose bit is set in `chosen` have joined `result`.
    ///
    /// # Safety
    /// `values` holds a block of this reducer's type for each word of `chosen`.
    pub unsafe fn apply(&self, result: u64, values: Source, chosen: &[u64]) -> u64 {
        self.0(result, values, chosen)
    }
}

fn fold<T: Number, K: Number>(
    isa: Isa,
    identity: u64,
    enter: impl Fn(T) -> K + Copy + Send + 'static,
    merge: impl Fn(K, K) -> K + Copy + Send + 'static,
    leave: impl Fn(K) -> T + Copy + Send + 'static,
) -> Box<Fold> {
    Box::new(move |result, values: Source, chosen: &[u64]| {
        isa.run(
            #[inline(always)]
            move || {
                let identity = enter(T::from_word(identity));
                let mut lanes = [identity; LANES];
                let all_chosen = chosen.iter().all(|&word| word == u64::MAX);
                for (index, &word) in chosen.iter().enumerate() {
                    // SAFETY: `Reducer::apply`'s caller vouches for the type and the length.
                    let block: &Block<T> = unsafe { values.block(index) };
                    for start in (0..BLOCK_ROWS).step_by(LANES) {
                        if all_chosen {
                            for lane in 0..LANES {
                                lanes[lane] = merge(lanes[lane], enter(block[start + lane]));
                            }
                        } else {
                            for lane in 0..LANES {
                                let value = enter(block[start + lane]);
                                let is_chosen = bit_for::<T>(word >> start, lane);
                                let value = if is_chosen { value } else { identity };
                                lanes[lane] = merge(lanes[lane], value);
                            }
                        }
                    }
                }
                let tile = lanes.into_iter().fold(identity, merge);
                leave(merge(enter(T::from_word(result)), tile)).to_word()
            },
        )
    })
}
