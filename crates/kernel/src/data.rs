//! What goes into a run and what comes out. The layouts are Arrow's, so neither needs a copy.

use bytemuck::Pod;

use crate::vector::{ListType, Lists};
use crate::{Groups, Resident, Scalar, Type};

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
    /// Vectors. As values, these are their `U64` spans.
    Lists(Lists<'a>),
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
            Self::Lists(lists) => lists.spans[row].into(),
        }
    }

    pub(crate) fn holds(self, ty: Type, rows: usize) -> bool {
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
            Self::Lists(lists) => ty == Type::U64 && lists.rows() >= rows,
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

impl<'a> Chunk<'a> {
    /// The vectors in `column`.
    ///
    /// # Panics
    /// If it [has none](Morsel::has_lists).
    pub fn lists(&self, column: usize) -> Lists<'a> {
        match self.columns[column] {
            Column::Lists(lists) => lists,
            _ => panic!("column {column} holds no vectors"),
        }
    }
}

/// The rows of one run: those of its chunks, one after another.
#[derive(Clone, Debug)]
pub struct Morsel<'a> {
    /// What [`Op::RowIndex`](crate::Op::RowIndex) gives for the first row.
    pub first_row: u64,
    /// The data.
    pub chunks: Vec<Chunk<'a>>,
    /// What [`Op::Threshold`](crate::Op::Threshold) gives.
    pub threshold: u64,
    /// The times that the first row has reached the sink in earlier runs, which are left out of this
    /// one. It is zero, or comes from a [`ResumePoint`].
    pub skip: u64,
    /// The rows that may reach the sink before a run [stops](Outcome::Stopped). At least one.
    pub room: usize,
    /// Empty, or for each column a copy that the device is to read instead of the chunks.
    pub resident: Vec<Option<Resident>>,
    /// The position of the first row in those copies.
    pub resident_row: usize,
}

/// Where the next run resumes a morsel whose run stopped early.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ResumePoint {
    /// The position in the morsel of the first row that is not done.
    pub row: usize,
    /// That run's [`Morsel::skip`]. Unless the sink emits rows, only the device that gave this can
    /// take any but zero.
    pub skip: u64,
}

impl<'a> Morsel<'a> {
    /// A morsel that is to be run from its start to its end.
    pub fn new(first_row: u64, chunks: Vec<Chunk<'a>>) -> Self {
        Self {
            first_row,
            chunks,
            threshold: u64::MAX,
            skip: 0,
            room: usize::MAX,
            resident: Vec::new(),
            resident_row: 0,
        }
    }

    /// What is left of this morsel from `rest` up to the row `end`. Its columns have these `types`.
    pub fn part(&self, types: &[Type], rest: ResumePoint, end: usize) -> Self {
        let mut passed = 0;
        let chunks = self.chunks.iter().filter_map(|chunk| {
            let [from, to] = [rest.row, end].map(|row| row.saturating_sub(passed).min(chunk.rows));
            passed += chunk.rows;
            let columns = chunk.columns.iter().zip(types);
            let columns = columns.map(|(&column, ty)| match column {
                Column::Values(bytes) => Column::Values(&bytes[ty.len_bytes(from)..]),
                Column::Bits { bytes, offset } => Column::Bits {
                    bytes,
                    offset: offset + from,
                },
                Column::AllTrue => Column::AllTrue,
                Column::Lists(lists) => Column::Lists(lists.slice(from..lists.rows())),
            });
            (from < to).then(|| Chunk {
                rows: to - from,
                columns: columns.collect(),
            })
        });
        Self {
            first_row: self.first_row.wrapping_add(rest.row as u64),
            chunks: chunks.collect(),
            skip: rest.skip,
            resident: self.resident.clone(),
            resident_row: self.resident_row + rest.row,
            ..*self
        }
    }

    /// A morsel of one chunk, whose rows are numbered from zero.
    pub fn single(rows: usize, columns: Vec<Column<'a>>) -> Self {
        Self::new(0, vec![Chunk { rows, columns }])
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.rows).sum()
    }

    /// Whether each chunk has columns of these types, long enough and aligned. A back end checks
    /// this before it reads through raw pointers.
    pub fn fits(&self, types: &[Type]) -> bool {
        self.resident.iter().all(Option::is_none) && self.fits_unless_resident(types)
    }

    /// Like [`fits`](Self::fits), for a device that checks the resident columns itself.
    pub fn fits_unless_resident(&self, types: &[Type]) -> bool {
        self.chunks.iter().all(|Chunk { rows, columns }| {
            let is_there = |index: usize| {
                self.copy(index).is_some() || columns[index].holds(types[index], *rows)
            };
            columns.len() == types.len() && (0..types.len()).all(is_there)
        })
    }

    /// Whether a morsel that fits a kernel also has its [`lists`](crate::Kernel::lists), unless they are resident.
    pub fn has_lists(&self, lists: &[(usize, ListType)]) -> bool {
        let mut uploaded = lists
            .iter()
            .filter(|(column, _)| self.copy(*column).is_none());
        uploaded.all(|&(column, ty)| {
            let mut parts = self.chunks.iter().map(|chunk| chunk.columns[column]);
            parts.all(|part| matches!(part, Column::Lists(lists) if lists.element() == ty.element))
        })
    }

    /// The device's copy of a column.
    pub fn copy(&self, column: usize) -> Option<&Resident> {
        self.resident.get(column)?.as_ref()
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
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Emitted {
    /// The number of rows kept.
    pub rows: usize,
    /// For a kernel that [reports it](crate::Kernel::reports_kept), whether each input row was kept.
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
    /// The groups that the runner does not [hold](crate::Runner::held).
    Grouped(Groups),
    /// The result of the rows up to some point, after which the morsel had no more room or had run long.
    /// Only a kernel that [repeats](crate::Kernel::repeats) rows or groups them stops.
    Stopped(Box<Outcome>, ResumePoint),
    /// A row raised [`Op::Fail`](crate::Op::Fail), and the morsel gives nothing. Groups that the
    /// runner holds are then of no use.
    Failed {
        /// The position in the morsel of the first such row.
        row: usize,
    },
}
