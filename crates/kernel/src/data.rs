//! What goes into a run and what comes out. The layouts are Arrow's, so neither needs a copy.

use bytemuck::Pod;

use crate::{Scalar, Type};

/// The values of one input column in one chunk.
#[derive(Clone, Copy, Debug)]
pub enum Column<'a> {
    /// Numbers, packed, in the host's byte order, and aligned to their size.
    Values(&'a [u8]),
    /// Booleans, packed from the least significant bit of each byte.
    Bits {
        /// The bitmap.
        bytes: &'a [u8],
        /// The position in the bitmap of the chunk's first row.
        offset: usize,
    },
    /// Booleans that are all true, such as the validity of a column without NULLs.
    AllTrue,
}

impl<'a> Column<'a> {
    /// A column of numbers.
    pub fn of<T: Pod>(values: &'a [T]) -> Self {
        Self::Values(bytemuck::cast_slice(values))
    }

    /// The value of type `ty` in `row`.
    pub fn get(self, ty: Type, row: usize) -> Scalar {
        match self {
            Self::Values(bytes) => {
                let size = ty.len_bytes(1);
                let mut word = [0; 8];
                word[..size].copy_from_slice(&bytes[row * size..][..size]);
                Scalar::from_bits(ty, u64::from_le_bytes(word))
            }
            Self::Bits { bytes, offset } => {
                let bit = offset + row;
                Scalar::from(bytes[bit / 8] >> (bit % 8) & 1 == 1)
            }
            Self::AllTrue => Scalar::from(true),
        }
    }

    fn holds(self, ty: Type, rows: usize) -> bool {
        match self {
            Self::Values(bytes) => {
                ty != Type::Bool
                    && bytes.len() / ty.len_bytes(1) >= rows
                    && (rows == 0 || bytes.as_ptr().addr().is_multiple_of(ty.len_bytes(1)))
            }
            Self::Bits { bytes, offset } => {
                let end = offset.checked_add(rows);
                ty == Type::Bool && end.is_some_and(|end| bytes.len() >= end.div_ceil(8))
            }
            Self::AllTrue => ty == Type::Bool,
        }
    }
}

const _: () = assert!(
    cfg!(target_endian = "little"),
    "columns are read as little-endian"
);

/// Consecutive rows that lie together in memory: one of DataFusion's batches.
#[derive(Clone, Debug)]
pub struct Chunk<'a> {
    /// The number of rows.
    pub rows: usize,
    /// One for each of the kernel's columns.
    pub columns: Vec<Column<'a>>,
}

/// The rows of one run: those of its chunks, one after another.
#[derive(Clone, Debug)]
pub struct Morsel<'a> {
    /// What [`Op::RowIndex`](crate::Op::RowIndex) gives for the first row.
    pub first_row: u64,
    /// The data.
    pub chunks: Vec<Chunk<'a>>,
}

impl<'a> Morsel<'a> {
    /// A morsel of one chunk, whose rows are numbered from zero.
    pub fn single(rows: usize, columns: Vec<Column<'a>>) -> Self {
        Self {
            first_row: 0,
            chunks: vec![Chunk { rows, columns }],
        }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.rows).sum()
    }

    /// Whether each chunk has columns of these types, long enough and aligned. A back end checks
    /// this before it reads through raw pointers.
    pub fn fits(&self, types: &[Type]) -> bool {
        self.chunks.iter().all(|Chunk { rows, columns }| {
            columns.len() == types.len()
                && columns
                    .iter()
                    .zip(types)
                    .all(|(column, &ty)| column.holds(ty, *rows))
        })
    }
}

/// One output column, laid out as a [`Column`] with no offset.
#[derive(Clone, Debug)]
pub struct ColumnBuf {
    /// The type of the values.
    pub ty: Type,
    /// The number of values.
    pub rows: usize,
    /// The values, in words for the sake of alignment. Bits past the last row mean nothing.
    pub words: Vec<u64>,
}

impl ColumnBuf {
    /// A column of zeros.
    pub fn zeroed(ty: Type, rows: usize) -> Self {
        Self {
            ty,
            rows,
            words: vec![0; ty.len_bytes(rows).div_ceil(8)],
        }
    }

    /// A column of the given values, which have the type `ty`.
    pub fn from_scalars(ty: Type, values: &[Scalar]) -> Self {
        let mut column = Self::zeroed(ty, values.len());
        for (row, value) in values.iter().enumerate() {
            let bit = row * ty.bits() as usize;
            column.words[bit / 64] |= value.bits() << (bit % 64);
        }
        column
    }

    /// The values from `row` on, as an input.
    pub fn starting_at(&self, row: usize) -> Column<'_> {
        let bytes = bytemuck::cast_slice(&self.words);
        match self.ty {
            Type::Bool => Column::Bits { bytes, offset: row },
            ty => Column::Values(&bytes[ty.len_bytes(row)..ty.len_bytes(self.rows)]),
        }
    }

    /// The values, one by one.
    pub fn scalars(&self) -> impl Iterator<Item = Scalar> {
        let column = self.starting_at(0);
        (0..self.rows).map(move |row| column.get(self.ty, row))
    }
}

impl PartialEq for ColumnBuf {
    fn eq(&self, other: &Self) -> bool {
        self.ty == other.ty && self.scalars().eq(other.scalars())
    }
}

/// The result of [`Sink::Emit`](crate::Sink::Emit).
#[derive(Clone, Debug, PartialEq)]
pub struct Emitted {
    /// The number of rows kept.
    pub rows: usize,
    /// For a kernel that [filters](crate::Kernel::filters), whether each input row was kept.
    pub kept: Option<ColumnBuf>,
    /// The sink's values, for the kept rows only.
    pub columns: Vec<ColumnBuf>,
}

/// The result of running a kernel on a morsel.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The rows of an emitting kernel.
    Emitted(Emitted),
    /// One scalar for each reduction, over this morsel alone.
    Reduced(Vec<Scalar>),
    /// A row raised [`Op::Fail`](crate::Op::Fail), and the morsel gives nothing.
    Failed {
        /// The position in the morsel of the first such row.
        row: usize,
    },
}
