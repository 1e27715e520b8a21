//! The sizes of blocks and tiles, and the types that follow from them.

/// The rows that a loop takes in one pass of its body: one word of a boolean value.
pub(crate) const BLOCK_ROWS: usize = 64;

/// The most rows in a tile. On Zen 5, `disc` and `features` are slower with 256, and with 1,024.
pub(crate) const MAX_TILE_ROWS: usize = 512;

/// One bit for each row of a tile.
pub(crate) type Mask = [u64; MAX_TILE_ROWS / 64];

#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct CacheLine(pub [u64; 8]);
