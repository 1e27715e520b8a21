//! Finds the partial groups that have the same key, on all threads.
//!
//! Only hashes move. Each batch sorts its own by their top bits, so one thread can take a range of those from all
//! batches into a table that stays in its cache. Keys are read only where two hashes are equal.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringViewArray};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use manylane_common::batch::bytes;
use manylane_common::encoding::decode;
use manylane_common::types::is_text;
use manylane_kernel::table::mix;

/// An entry is the high bits of a hash, and below them a row of its batch.
const ROW_BITS: u32 = 16;
pub(super) const MAX_BATCH_ROWS: usize = 1 << ROW_BITS;

/// By the top byte of a hash.
pub(super) const BUCKETS: usize = 256;

/// Neighbouring buckets share a table up to so many rows.
const TABLE_ROWS: usize = 1 << 13;

/// Whether keys of this type can be compared here. A float must have been normalised, as the logical plan does.
pub(super) fn is_key_type(ty: &DataType) -> bool {
    ty.is_primitive() || is_text(ty) || *ty == DataType::Boolean
}

/// About the memory of `batch`. Its strings count by their length, since many batches share those of a join's table.
pub(super) fn slice_bytes(batch: &RecordBatch) -> usize {
    let of_column = |column: &ArrayRef| {
        let text = column
            .as_string_view_opt()
            .map_or(0, |it| it.total_buffer_bytes_used());
        text + column.to_data().get_slice_memory_size().unwrap_or(0)
    };
    batch.columns().iter().map(of_column).sum()
}

enum KeyValues {
    Fixed(Buffer, usize),
    Bits(BooleanBuffer),
    Text(StringViewArray),
}

struct KeyColumn {
    values: KeyValues,
    nulls: Option<NullBuffer>,
}

impl KeyColumn {
    fn new(array: &ArrayRef) -> Self {
        let values = match (bytes(array), array.data_type().primitive_width()) {
            (Some(bytes), Some(width)) => KeyValues::Fixed(bytes.clone(), width),
            _ if let Some(bits) = array.as_boolean_opt() => KeyValues::Bits(bits.values().clone()),
            _ => KeyValues::Text(array.as_string_view().clone()),
        };
        Self {
            values,
            nulls: array.nulls().filter(|it| it.null_count() > 0).cloned(),
        }
    }

    #[inline]
    fn is_equal(&self, row: usize, other: &Self, theirs: usize) -> bool {
        #[inline(always)]
        fn fixed<const WIDTH: usize>(values: &Buffer, row: usize) -> [u8; WIDTH] {
            values.as_chunks().0[row]
        }
        let is_null = |column: &Self, row| column.nulls.as_ref().is_some_and(|it| it.is_null(row));
        match (
            is_null(self, row),
            is_null(other, theirs),
            &self.values,
            &other.values,
        ) {
            (true, is_null, ..) => is_null,
            (_, true, ..) => false,
            (.., KeyValues::Fixed(a, width), KeyValues::Fixed(b, _)) => match *width {
                1 => a[row] == b[theirs],
                4 => fixed::<4>(a, row) == fixed(b, theirs),
                8 => fixed::<8>(a, row) == fixed(b, theirs),
                width => a[row * width..][..width] == b[theirs * width..][..width],
            },
            (.., KeyValues::Bits(a), KeyValues::Bits(b)) => a.value(row) == b.value(theirs),
            (.., KeyValues::Text(a), KeyValues::Text(b)) => match a.views()[row] {
                short if short as u32 <= 12 => short == b.views()[theirs],
                _ => a.value(row) == b.value(theirs),
            },
            _ => false,
        }
    }
}

/// A batch of partial groups.
pub(super) struct HashedBatch {
    pub batch: RecordBatch,
    keys: Vec<KeyColumn>,
    /// In the order of their buckets.
    entries: Vec<u64>,
    /// Where each bucket starts in `entries`, and the last ends.
    starts: Vec<u32>,
    /// For each row, whether an earlier one has its key.
    is_duplicate: Vec<AtomicBool>,
}

/// A row whose key an earlier one has.
#[derive(Clone, Copy)]
pub(super) struct Duplicate {
    pub batch: u32,
    pub row: u16,
    /// The first with that key, within its own batch.
    pub first_row: u16,
}

impl HashedBatch {
    /// `batch` starts with so many `keys`, and has at most [`MAX_BATCH_ROWS`].
    pub(super) fn new(batch: RecordBatch, keys: usize) -> Result<Self> {
        let plain = |array: &ArrayRef| match is_text(array.data_type()) {
            true => decode(array, &DataType::Utf8View),
            false => Ok(array.clone()),
        };
        let keys = batch.columns()[..keys]
            .iter()
            .map(plain)
            .collect::<Result<Vec<_>>>()?;
        let (mut hashes, mut starts) = (vec![0; batch.num_rows()], vec![0_u32; BUCKETS + 1]);
        create_hashes(&keys, &RandomState::with_seed(0), &mut hashes)?;
        for hash in &mut hashes {
            *hash = mix(*hash);
            starts[(*hash >> 56) as usize] += 1;
        }
        (1..=BUCKETS).for_each(|bucket| starts[bucket] += starts[bucket - 1]);
        let mut entries = vec![0; hashes.len()];
        for (row, hash) in hashes.iter().enumerate().rev() {
            let start = &mut starts[(hash >> 56) as usize];
            *start -= 1;
            entries[*start as usize] = hash >> ROW_BITS << ROW_BITS | row as u64;
        }
        Ok(Self {
            keys: keys.iter().map(KeyColumn::new).collect(),
            is_duplicate: hashes.iter().map(|_| AtomicBool::default()).collect(),
            entries,
            starts,
            batch,
        })
    }

    pub(super) fn key_count(&self) -> usize {
        self.keys.len()
    }

    fn entries(&self, buckets: Range<usize>) -> &[u64] {
        &self.entries[self.starts[buckets.start] as usize..self.starts[buckets.end] as usize]
    }

    /// The hashes of about one key in 4,096, which are the same keys in every batch.
    pub(super) fn sampled_hashes(&self) -> impl Iterator<Item = u64> {
        (self.entries(0..1).iter().map(|entry| entry >> ROW_BITS)).filter(|hash| hash >> 36 == 0)
    }

    /// The rows that are the first with their key, once all duplicates have been found.
    pub(super) fn first_rows(&self) -> BooleanBuffer {
        BooleanBuffer::collect_bool(self.entries.len(), |row| {
            !self.is_duplicate[row].load(Ordering::Relaxed)
        })
    }
}

/// Marks the duplicates among the rows in `buckets`. Gives them by the batch that has the first row of their key.
pub(super) fn find(batches: &[HashedBatch], buckets: Range<usize>) -> Vec<Vec<Duplicate>> {
    let rows_in = |buckets: Range<usize>| {
        batches
            .iter()
            .map(|it| it.entries(buckets.clone()).len())
            .sum::<usize>()
    };
    let step = (buckets.len() * TABLE_ROWS / rows_in(buckets.clone()).max(1)).clamp(1, BUCKETS);
    // A slot has a position in `firsts`, whose first element stands for none.
    let (mut slots, mut firsts) = (Vec::<u32>::new(), Vec::<(u64, u32)>::new());
    let (mut found, mut candidates) = (vec![Vec::new(); batches.len()], Vec::new());
    for start in buckets.clone().step_by(step) {
        let part = start..buckets.end.min(start + step);
        let len = (4 * rows_in(part.clone())).next_power_of_two();
        slots.clear();
        slots.resize(len, 0);
        firsts.clear();
        firsts.push((0, 0));
        // Gives the first row that `is_match` says has the key of `entry`, or else makes that the first.
        let mut look_up = |entry: u64, batch: u32, is_match: &dyn Fn((u64, u32)) -> bool| {
            let mut at = (entry >> 24) as usize;
            loop {
                at &= len - 1;
                let first = firsts[slots[at] as usize];
                if slots[at] == 0 {
                    slots[at] = firsts.len() as u32;
                    firsts.push((entry, batch));
                    return None;
                }
                if (first.0 ^ entry) >> ROW_BITS == 0 && is_match(first) {
                    return Some(first);
                }
                at += 1;
            }
        };
        for (index, batch) in (0..).zip(batches) {
            for &entry in batch.entries(part.clone()) {
                candidates
                    .extend(look_up(entry, index, &|_| true).map(|first| (entry, index, first)));
            }
        }
        // In a loop of their own, the cache misses of many keys overlap.
        for (entry, batch, mut first) in candidates.drain(..) {
            let own = &batches[batch as usize];
            let has_key = |(other, of): (u64, u32)| {
                let mut pairs = own.keys.iter().zip(&batches[of as usize].keys);
                pairs.all(|(own, theirs)| {
                    own.is_equal(entry as u16 as usize, theirs, other as u16 as usize)
                })
            };
            if !has_key(first) {
                let Some(other) = look_up(entry, batch, &has_key) else {
                    continue;
                };
                first = other;
            }
            own.is_duplicate[entry as u16 as usize].store(true, Ordering::Relaxed);
            found[first.1 as usize].push(Duplicate {
                batch,
                row: entry as u16,
                first_row: first.0 as u16,
            });
        }
    }
    found
}
