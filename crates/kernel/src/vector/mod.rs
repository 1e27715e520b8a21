//! Vectors: what a kernel [measures](crate::Op::Measure) of two of them, and the work on many at once
//! that gives vectors or pairs.
//!
//! Like the rest of this crate, it knows nothing of NULL. The host gives such a row an empty list.

mod lists;
mod measure;
mod prefilter;
pub mod reference;

use std::fmt;

pub use lists::{Element, List, ListType, Lists, ListsBuf, MAX_LEN, Number, START_BITS, span};
pub use measure::{Metric, NO_ANGLE, Sums};
pub use prefilter::{MAX_PREFILTER_SQUARES, MIN_PREFILTER_SQUARES, Prefilter, UNDERFLOWS};

use crate::{DeviceError, Resident, RunStats};

/// Vectors of one length.
#[derive(Clone, Copy)]
pub struct VectorRows<'a> {
    /// Each has `len` numbers. In [`Vectors::prefilter`] one may also have none.
    pub lists: Lists<'a>,
    /// At least one.
    pub len: usize,
    /// A copy that the device may read instead, with the position there of the first row.
    pub copy: Option<(&'a Resident, usize)>,
}

/// An operation on each number of a vector, in `f64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Map {
    /// With the number at the same place in another vector.
    Add,
    /// Likewise.
    Subtract,
    /// By the one number of another vector.
    Scale,
    /// Divides by the root of the vector's [inner product](Metric::Dot) with itself.
    Normalize,
    /// Zero for a number below zero.
    Relu,
}

/// A Fourier transform between `n` real numbers and the `n / 2 + 1` complex ones that NumPy gives for them,
/// with each real part before its imaginary part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transform {
    /// From the real numbers.
    Forward,
    /// To so many. It ignores the imaginary parts that real numbers cannot have.
    Inverse(usize),
}

impl Transform {
    /// The count of the real numbers, and the length of the result, for rows of the length `len`.
    pub fn lengths(self, len: usize) -> (usize, usize) {
        match self {
            Self::Forward => (len, 2 * (len / 2 + 1)),
            Self::Inverse(reals) => (reals, reals),
        }
    }
}

/// Whether GPUs have a transform for so many real numbers.
pub fn gpus_transform(reals: usize) -> bool {
    reals > 1 && reals.is_power_of_two()
}

/// The right side of a product: it has as many rows as the vectors have numbers.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    /// Row after row, in the vectors' [precision](Element::precision).
    pub numbers: List<'a>,
    /// At least one.
    pub columns: usize,
    /// Whether the numbers go column after column instead.
    pub is_transposed: bool,
}

impl Matrix<'_> {
    /// How far apart two rows lie, and two columns.
    pub fn strides(&self) -> [usize; 2] {
        match self.is_transposed {
            true => [1, self.numbers.len() / self.columns],
            false => [self.columns, 1],
        }
    }
}

/// The numbers of vectors of one length, one vector after another.
#[derive(Clone, PartialEq)]
#[allow(missing_docs)]
pub enum Floats {
    F32(Vec<f32>),
    F64(Vec<f64>),
}

impl Floats {
    /// So many zeros, in the [precision](Element::precision) of `element`.
    pub fn zeroed(element: Element, len: usize) -> Self {
        match element {
            Element::F64 => Self::F64(vec![0.0; len]),
            _ => Self::F32(vec![0.0; len]),
        }
    }

    /// All of the numbers.
    pub fn list(&self) -> List<'_> {
        match self {
            Self::F32(numbers) => List::of(numbers),
            Self::F64(numbers) => List::of(numbers),
        }
    }

    /// Their memory.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::F32(numbers) => bytemuck::cast_slice_mut(numbers),
            Self::F64(numbers) => bytemuck::cast_slice_mut(numbers),
        }
    }
}

impl fmt::Debug for Floats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.list().iter()).finish()
    }
}

/// What a device does with many vectors at once. A call that gives an error can be repeated on another.
pub trait Vectors: Send + Sync {
    /// The bits of [`reference::map`]. There is one of `others` for each row, which a map of one vector ignores.
    fn map(
        &self,
        map: Map,
        rows: VectorRows<'_>,
        others: Lists<'_>,
        stats: &mut RunStats,
    ) -> Result<Floats, DeviceError>;

    /// Each row times `matrix`, in the rows' precision. Its terms are added in any order.
    fn product(
        &self,
        rows: VectorRows<'_>,
        matrix: Matrix<'_>,
        stats: &mut RunStats,
    ) -> Result<Floats, DeviceError>;

    /// The transform of each row, in the rows' precision. A GPU declines [some lengths](gpus_transform).
    fn transform(
        &self,
        transform: Transform,
        rows: VectorRows<'_>,
        stats: &mut RunStats,
    ) -> Result<Floats, DeviceError>;

    /// For each item a bitmap of [`Prefilter::item_bytes`], with the queries for which it may score no worse than
    /// their limits. None that does is left out, and few others are in. An item that is empty or has a NaN is in none.
    fn prefilter(
        &self,
        items: VectorRows<'_>,
        prefilter: Prefilter<'_>,
        stats: &mut RunStats,
    ) -> Result<Vec<u8>, DeviceError>;
}
