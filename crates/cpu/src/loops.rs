//! The shapes of loop over a tile. Each turns a scalar closure into a vectorised [`Loop`].
//!
//! A tile is a whole number of blocks of [`BLOCK_ROWS`] rows. A block of numbers is an array, and a
//! block of booleans is one word. Rows past the end of the data hold stale values, which is
//! harmless because every operation is total.

use std::slice;

use manylane_kernel::math::{Function, Pair};
use manylane_kernel::{Table, table};

use crate::Isa;
use crate::layout::BLOCK_ROWS;
use crate::number::Number;

/// The rows of one block.
pub(crate) type Block<T> = [T; BLOCK_ROWS];

/// Where a value's blocks are.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockSource {
    /// The first block.
    pub start: *const u8,
    /// All ones, or zero for a constant, whose one block serves for every row.
    pub index_mask: usize,
}

impl BlockSource {
    /// # Safety
    /// The source holds at least `index + 1` initialised, aligned `B`s, or one if it is a constant,
    /// and nothing writes to them while the result is in use.
    #[inline(always)]
    pub unsafe fn block<'a, B>(self, index: usize) -> &'a B {
        // SAFETY: the caller's promise.
        unsafe { &*self.start.cast::<B>().add(index & self.index_mask) }
    }
}

/// What one call of a [`Loop`] works on.
pub(crate) struct Operands {
    output: *mut u8,
    inputs: [BlockSource; 3],
    blocks: usize,
}

impl Operands {
    /// # Safety
    /// `output` and the inputs hold `blocks` blocks of the types that the loop was made for,
    /// initialised and aligned, and `output` overlaps no input.
    #[inline(always)]
    pub unsafe fn new(output: *mut u8, inputs: [BlockSource; 3], blocks: usize) -> Self {
        Self {
            output,
            inputs,
            blocks,
        }
    }
}

/// One operation, compiled for its types.
pub(crate) type Loop = Box<dyn Fn(&Operands) + Send>;

/// The loop that calls `body` on each block. An operation with fewer inputs takes `()` for the rest.
#[inline(always)]
fn for_blocks<R, A, B, C>(
    isa: Isa,
    body: impl Fn(&mut R, &A, &B, &C) + Copy + Send + 'static,
) -> Loop {
    Box::new(move |operands: &Operands| run_blocks(isa, operands, body))
}

#[inline(always)]
fn run_blocks<R, A, B, C>(isa: Isa, operands: &Operands, body: impl Fn(&mut R, &A, &B, &C)) {
    // SAFETY: `Operands::new`'s caller vouches for the type, the size and the lack of overlap.
    let output = unsafe { slice::from_raw_parts_mut(operands.output.cast::<R>(), operands.blocks) };
    isa.run_into(
        output,
        #[inline(always)]
        move |output| {
            let [a, b, c] = operands.inputs;
            for (index, output) in output.iter_mut().enumerate() {
                // SAFETY: as above.
                unsafe { body(output, a.block(index), b.block(index), c.block(index)) };
            }
        },
    );
}

/// The number at each position of a table.
pub(crate) fn lookup<T: Number>(isa: Isa, table: &Table) -> Loop {
    let (table, last) = (table.clone(), table.last());
    Box::new(move |operands: &Operands| {
        let values: &[T] =
            bytemuck::cast_slice(&table.bytes()[..size_of::<T>() * (last as usize + 1)]);
        run_blocks(
            isa,
            operands,
            #[inline(always)]
            move |output: &mut Block<T>, positions: &Block<u32>, (): &(), (): &()| {
                for row in 0..BLOCK_ROWS {
                    // SAFETY: `values` was cut just after `last`.
                    output[row] =
                        unsafe { *values.get_unchecked(positions[row].min(last) as usize) };
                }
            },
        );
    })
}

/// The number of each key in a hash table. A block's slots are all asked for before one is read.
pub(crate) fn find(isa: Isa, table: &Table) -> Loop {
    let table = table.clone();
    Box::new(move |operands: &Operands| {
        let slots = table.slots();
        run_blocks(
            isa,
            operands,
            #[inline(always)]
            move |output: &mut Block<u32>, keys: &Block<u64>, (): &(), (): &()| {
                for row in 0..BLOCK_ROWS {
                    output[row] =
                        (table::home_slot(keys[row]) & slots.len().wrapping_sub(1)) as u32;
                }
                for &home in &*output {
                    table::prefetch(slots.as_ptr().addr() + 16 * home as usize);
                }
                for row in 0..BLOCK_ROWS {
                    output[row] = table::find(slots, output[row] as usize, keys[row]);
                }
            },
        );
    })
}

/// `f` of one number.
pub(crate) fn map1<A: Number, R: Number>(
    isa: Isa,
    f: impl Fn(A) -> R + Copy + Send + 'static,
) -> Loop {
    for_blocks(
        isa,
        #[inline(always)]
        move |output: &mut Block<R>, a: &Block<A>, (): &(), (): &()| {
            for row in 0..BLOCK_ROWS {
                output[row] = f(a[row]);
            }
        },
    )
}

/// `f` of two numbers.
pub(crate) fn map2<T: Number>(isa: Isa, f: impl Fn(T, T) -> T + Copy + Send + 'static) -> Loop {
    for_blocks(
        isa,
        #[inline(always)]
        move |output: &mut Block<T>, a: &Block<T>, b: &Block<T>, (): &()| {
            for row in 0..BLOCK_ROWS {
                output[row] = f(a[row], b[row]);
            }
        },
    )
}

/// `f` of three numbers.
pub(crate) fn map3<T: Number>(isa: Isa, f: impl Fn(T, T, T) -> T + Copy + Send + 'static) -> Loop {
    for_blocks(
        isa,
        #[inline(always)]
        move |output: &mut Block<T>, a: &Block<T>, b: &Block<T>, c: &Block<T>| {
            for row in 0..BLOCK_ROWS {
                output[row] = f(a[row], b[row], c[row]);
            }
        },
    )
}

/// `f` of up to three booleans, a word at a time.
pub(crate) fn logic(isa: Isa, f: impl Fn(u64, u64, u64) -> u64 + Copy + Send + 'static) -> Loop {
    for_blocks(
        isa,
        #[inline(always)]
        move |output: &mut u64, &a: &u64, &b: &u64, &c: &u64| *output = f(a, b, c),
    )
}

/// A test of two numbers.
pub(crate) fn test<T: Number>(isa: Isa, f: impl Fn(T, T) -> bool + Copy + Send + 'static) -> Loop {
    for_blocks(
        isa,
        #[inline(always)]
        move |output: &mut u64, a: &Block<T>, b: &Block<T>, (): &()| {
            let mut word = 0;
            for row in 0..BLOCK_ROWS {
                word |= u64::from(f(a[row], b[row])) << row;
            }
            *output = word;
        },
    )
}

/// `a` if bit `row` of `word` is set, else `b`.
#[inline(always)]
pub(crate) fn blend<T: Number>(word: u64, row: usize, a: T, b: T) -> T {
    // The bit is tested in a lane as wide as `T`, so that the test vectorises beside `T`s.
    let is_set = match size_of::<T>() {
        8 => word & 1 << row != 0,
        _ => (word >> (row & 32)) as u32 & 1 << (row & 31) != 0,
    };
    // An `if` would become a choice between two addresses, and then a branch or a gather.
    let (a, b) = (a.to_word(), b.to_word());
    T::from_word(b ^ (a ^ b) & u64::from(is_set).wrapping_neg())
}

/// One of two numbers, by a boolean.
pub(crate) fn select<T: Number>(isa: Isa) -> Loop {
    for_blocks(
        isa,
        #[inline(always)]
        |output: &mut Block<T>, &word: &u64, a: &Block<T>, b: &Block<T>| {
            for row in 0..BLOCK_ROWS {
                output[row] = blend(word, row, a[row], b[row]);
            }
        },
    )
}

/// A math function. The halves of a block go through it side by side, which keeps the units busy
/// while each waits on its polynomial.
pub(crate) fn math<F: Function + 'static>(isa: Isa) -> Loop {
    const HALF: usize = BLOCK_ROWS / 2;
    for_blocks(
        isa,
        #[inline(always)]
        |output: &mut Block<f64>, x: &Block<f64>, y: &Block<f64>, (): &()| {
            for row in 0..HALF {
                let pair = |values: &Block<f64>| Pair(values[row], values[row + HALF]);
                Pair(output[row], output[row + HALF]) = F::common(pair(x), pair(y));
            }
            let mut any_rare = false;
            for row in 0..if F::HAS_RARE { BLOCK_ROWS } else { 0 } {
                any_rare |= F::is_rare(x[row], y[row]);
            }
            if any_rare {
                for row in 0..BLOCK_ROWS {
                    let (rare, common) = (F::rare(x[row], y[row]), output[row]);
                    output[row] = if F::is_rare(x[row], y[row]) {
                        rare
                    } else {
                        common
                    };
                }
            }
        },
    )
}
