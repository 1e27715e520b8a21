//! The state of one tile: its registers, and which of its rows are still there.
//!
//! A filter only clears bits in `alive`. If few rows are left and much work lies ahead, the tile is
//! compacted: the surviving rows move to the front, and `origins` remembers where they came from.

use std::slice;

use manylane_kernel::{Column, Scalar, Type};

use crate::layout::{BLOCK_ROWS, CacheLine, MAX_TILE_ROWS, Mask};
use crate::loops::{BlockSource, Loop, Operands};
use crate::number::{Number, with_type};
use crate::{Isa, bits};

/// The index of a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Register(pub usize);

/// What a register is for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    /// The input column with this index.
    Column(usize),
    Constant(Scalar),
    Computed,
}

/// The registers whose values are still needed at some point, which compacting a tile must move.
pub(crate) type Live = Vec<(Register, Type)>;

/// A tile's live registers, saved while an `Each` reuses the tile for its rows' iterations.
#[derive(Default)]
pub(crate) struct SavedRegisters {
    /// The iterations of each row: none for one that was dropped.
    pub counts: Vec<u32>,
    origins: Vec<u16>,
    /// A tile of words for each register.
    words: Vec<u64>,
}

pub(crate) struct Tile {
    isa: Isa,
    /// The memory behind `homes`, which is reached only through them.
    _memory: Vec<CacheLine>,
    /// Each register's own memory: a tile of the widest type. Loops read one block of a constant.
    homes: Vec<*mut u8>,
    /// Where each register's value is: at home, or for a column in the caller's chunk.
    sources: Vec<BlockSource>,
    rows: usize,
    alive: Mask,
    is_compacted: bool,
    origins: [u16; MAX_TILE_ROWS],
}

// SAFETY: `homes` point into `_memory`, which the tile owns. The `sources` that point elsewhere
// are set by `load` and used only while its chunk is borrowed, on that thread.
unsafe impl Send for Tile {}

impl Tile {
    pub fn new(isa: Isa, roles: &[Role]) -> Self {
        // The odd line keeps the same row of different registers out of the same cache set.
        let lines = MAX_TILE_ROWS / 8 + 1;
        let mut memory = vec![CacheLine([0; 8]); lines * roles.len()];
        let mut next = memory.as_mut_ptr();
        let (mut homes, mut sources) = (Vec::new(), Vec::new());
        for role in roles {
            let home = next.cast::<u8>();
            next = next.wrapping_add(lines);
            let mut index_mask = usize::MAX;
            if let Role::Constant(constant) = role {
                index_mask = 0;
                let lane = u64::MAX >> (64 - constant.ty().bits());
                let repeated = constant.bits() * (u64::MAX / lane);
                // SAFETY: a home is aligned and holds a tile of words.
                unsafe {
                    home.cast::<[u64; MAX_TILE_ROWS]>()
                        .write([repeated; MAX_TILE_ROWS])
                };
            }
            homes.push(home);
            sources.push(BlockSource {
                start: home,
                index_mask,
            });
        }
        Self {
            isa,
            _memory: memory,
            homes,
            sources,
            rows: 0,
            alive: Mask::default(),
            is_compacted: false,
            origins: [0; MAX_TILE_ROWS],
        }
    }

    /// Starts on `rows` new rows, at most [`MAX_TILE_ROWS`]. Each column must then be loaded.
    pub fn reset(&mut self, rows: usize) {
        assert!(rows <= MAX_TILE_ROWS);
        self.rows = rows;
        self.is_compacted = false;
        match rows {
            MAX_TILE_ROWS => self.alive.fill(u64::MAX),
            _ => bits::fill(&mut self.alive, rows),
        }
    }

    /// The rows that steps work on, dropped ones among them.
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn blocks(&self) -> usize {
        self.rows.div_ceil(BLOCK_ROWS)
    }

    pub fn source(&self, register: Register) -> BlockSource {
        self.sources[register.0]
    }

    /// Points a column's register at the tile's rows, which begin at row `start` of `column`.
    ///
    /// # Safety
    /// `register` is a column's, `column` is aligned for `ty`, and it outlives the work on this tile.
    pub unsafe fn load(&mut self, register: Register, ty: Type, column: Column<'_>, start: usize) {
        let home = self.homes[register.0];
        self.sources[register.0].start = home;
        // SAFETY: a column's home is aligned and holds a whole tile of any type.
        let words = unsafe { &mut *home.cast::<Mask>() };
        match column {
            Column::AllTrue => words.fill(u64::MAX),
            Column::Bits { bytes, offset } => bits::load(words, bytes, offset + start),
            // SAFETY: the caller's promise.
            Column::Lists(lists) => unsafe {
                self.load(register, ty, Column::of(lists.spans), start)
            },
            Column::Values(bytes) => {
                let bytes = &bytes[ty.len_bytes(start)..ty.len_bytes(start + self.rows)];
                if self.rows.is_multiple_of(BLOCK_ROWS) {
                    self.sources[register.0].start = bytes.as_ptr();
                } else {
                    // SAFETY: as above. Loops read whole blocks, which the column may not have.
                    unsafe { home.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
                }
            }
        }
    }

    /// # Safety
    /// The inputs hold values of the types that `run` takes, and `output` is a computed register
    /// that is not among them.
    #[inline(always)]
    pub unsafe fn compute(&mut self, run: &Loop, output: Register, inputs: [Register; 3]) {
        let inputs = inputs.map(|register| self.source(register));
        // SAFETY: the caller's promise, and every source covers the tile's blocks.
        run(&unsafe { Operands::new(self.homes[output.0], inputs, self.blocks()) });
    }

    /// A register's value in each row.
    ///
    /// # Safety
    /// `register` holds numbers as wide as `T`.
    pub unsafe fn values<T: Number>(&self, register: Register) -> &[T] {
        // SAFETY: the caller's promise, and every source covers the tile's rows.
        unsafe { slice::from_raw_parts(self.source(register).start.cast(), self.rows) }
    }

    /// A register's place for each row.
    ///
    /// # Safety
    /// `register` is a computed one.
    pub unsafe fn output<T: Number>(&mut self, register: Register) -> &mut [T] {
        // SAFETY: its home is aligned and initialised, and holds a whole tile of any type.
        unsafe { slice::from_raw_parts_mut(self.homes[register.0].cast(), self.rows) }
    }

    /// Copies the `live` registers to `saved`.
    ///
    /// # Safety
    /// `count` holds `U32`s, and each of `live` values of the type given with it.
    pub unsafe fn save(&self, count: Register, live: &Live, saved: &mut SavedRegisters) {
        // SAFETY: the caller's promise.
        let counts = unsafe { self.values::<u32>(count) }.iter().enumerate();
        let is_alive = |row: usize| (self.alive[row / 64] >> (row % 64)) as u32 & 1;
        saved.counts.clear();
        (saved.counts).extend(counts.map(|(row, count)| count * is_alive(row)));
        saved.origins.clear();
        (saved.origins).extend((0..self.rows).map(|row| self.origin(row) as u16));
        (saved.words).resize(saved.words.len().max(live.len() * MAX_TILE_ROWS), 0);
        for (&(register, ty), to) in live.iter().zip(saved.words.chunks_mut(MAX_TILE_ROWS)) {
            let len_bytes = ty.len_bytes(self.rows);
            // SAFETY: the caller vouches for the type.
            let from = unsafe { slice::from_raw_parts(self.source(register).start, len_bytes) };
            bytemuck::cast_slice_mut(to)[..len_bytes].copy_from_slice(from);
        }
    }

    /// Starts on the given `rows` of `saved`.
    ///
    /// # Safety
    /// `saved` was made from `live`, none of which is a constant, and it has these rows.
    pub unsafe fn restore(&mut self, live: &Live, saved: &SavedRegisters, rows: &[u16]) {
        self.reset(rows.len());
        self.is_compacted = true;
        for (origin, &row) in self.origins.iter_mut().zip(rows) {
            *origin = saved.origins[usize::from(row)];
        }
        for (&(register, ty), from) in live.iter().zip(saved.words.chunks(MAX_TILE_ROWS)) {
            self.sources[register.0].start = from.as_ptr().cast();
            // SAFETY: the caller's promise.
            unsafe { self.gather(register, ty, rows) };
        }
    }

    /// Brings the values at `positions` of a register's source home.
    ///
    /// # Safety
    /// The source has these positions, of the type `ty`. If it is the home, they ascend.
    unsafe fn gather(&mut self, register: Register, ty: Type, positions: &[u16]) {
        let (from, home) = (self.sources[register.0].start, self.homes[register.0]);
        // SAFETY: the caller's promise, and a home holds a whole tile of any type.
        unsafe {
            match ty {
                Type::Bool => {
                    bits::gather(&from.cast::<Mask>().read(), &mut *home.cast(), positions)
                }
                _ => with_type!(ty, T: Width, gather::<T>(from.cast(), home.cast(), positions)),
            }
        }
        self.sources[register.0].start = home;
    }

    /// Numbers the rows, counting from `first` by their places before any compaction.
    ///
    /// # Safety
    /// `output` is a computed register.
    pub unsafe fn number_rows(&mut self, output: Register, first: u64) {
        // SAFETY: a computed register's home is aligned and holds a whole tile of any type.
        let indices = unsafe { &mut *self.homes[output.0].cast::<[u64; MAX_TILE_ROWS]>() };
        self.isa.run_into(
            &mut indices[..self.rows],
            #[inline(always)]
            |indices| {
                for (row, index) in indices.iter_mut().enumerate() {
                    *index = first.wrapping_add(self.origin(row) as u64);
                }
            },
        );
    }

    /// Where each row was before the tile was compacted, if it was.
    pub fn origins(&self) -> Option<&[u16; MAX_TILE_ROWS]> {
        self.is_compacted.then_some(&self.origins)
    }

    /// Where `row` was before any compaction.
    #[inline(always)]
    pub fn origin(&self, row: usize) -> usize {
        if self.is_compacted {
            usize::from(self.origins[row])
        } else {
            row
        }
    }

    /// The rows that are alive and for which `condition` is true.
    ///
    /// # Safety
    /// `condition` holds booleans.
    #[inline(always)]
    pub unsafe fn rows_where(&self, condition: Register) -> Mask {
        let source = self.source(condition);
        // SAFETY: booleans are always at home, which holds at least a whole mask.
        let words: &Mask = unsafe { source.block(0) };
        std::array::from_fn(|index| self.alive[index] & words[index])
    }

    /// Drops all rows but those in `mask`.
    pub fn keep(&mut self, mask: Mask) {
        self.alive = mask;
    }

    pub fn alive(&self) -> &Mask {
        &self.alive
    }

    /// The rows that are alive, at their places before any compaction.
    pub fn survivors(&self) -> Mask {
        if !self.is_compacted {
            return self.alive;
        }
        let mut mask = Mask::default();
        for (row, &origin) in self.origins[..self.rows].iter().enumerate() {
            let is_alive = self.alive[row / 64] >> (row % 64) & 1;
            mask[usize::from(origin / 64)] |= is_alive << (origin % 64);
        }
        mask
    }

    /// Moves the rows that are alive to the front of the `live` registers, and forgets the others.
    ///
    /// # Safety
    /// Each of `live` holds values of the type given with it, and none is a constant.
    pub unsafe fn compact(&mut self, live: &Live) {
        let mut positions = [0; MAX_TILE_ROWS];
        let rows = bits::list(self.isa, &self.alive, &mut positions);
        let kept = &positions[..rows];
        for &(register, ty) in live {
            // SAFETY: the caller vouches for the type; the positions are rows of this tile.
            unsafe { self.gather(register, ty, kept) };
        }
        if self.is_compacted {
            for (row, &position) in kept.iter().enumerate() {
                self.origins[row] = self.origins[usize::from(position)];
            }
        } else {
            self.origins = positions;
        }
        self.reset(rows);
        self.is_compacted = true;
    }
}

pub(crate) fn first_set(mask: &[u64]) -> Option<usize> {
    let index = mask.iter().position(|&word| word != 0)?;
    Some(index * 64 + mask[index].trailing_zeros() as usize)
}

/// # Safety
/// `from` holds every position, and `to` as many values. They may be one and the same, if the
/// positions ascend.
unsafe fn gather<T: Number>(from: *const T, to: *mut T, positions: &[u16]) {
    for (row, &position) in positions.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { to.add(row).write(from.add(usize::from(position)).read()) };
    }
}
