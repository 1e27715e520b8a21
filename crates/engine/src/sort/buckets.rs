//! Rows distributed into buckets, each of which is sorted when it is asked for.
//!
//! Distributing only reorders each batch within itself, so a bucket is a range of every batch. A bucket that
//! is already in order, wholly or within each of a window's partitions, is only checked.

use std::cell::LazyCell;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::builder::NullBufferBuilder;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array};
use datafusion::arrow::buffer::MutableBuffer;
use datafusion::arrow::compute::interleave;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, resources_err};
use datafusion::execution::memory_pool::MemoryReservation;
use futures::{StreamExt, TryStreamExt};
use manylane_common::batch::{Batches, bytes};
use manylane_cpu::wide;
use manylane_kernel::ordered::reference::compare;

use super::splitters::Splitters;
use super::unify::{RawColumn, unify};
use super::{SortContext, SortKey};
use crate::batch::arrays::array;
use crate::batch::encoded;
use crate::batch::ranks::normalise;
use crate::device::pool::DeviceLease;

/// With more, a batch's ranges would be too short to copy fast.
const MAX_BUCKETS: usize = 1024;

/// A bucket is a batch on the CPU, and so many on a GPU.
const GPU_BATCHES: usize = 32;

pub(super) struct Buckets {
    batches: Vec<BucketedBatch>,
    /// For each column that the batches have only the keys of.
    dictionaries: Vec<Option<ArrayRef>>,
    /// See [`Splitters::depths`].
    depths: Vec<usize>,
    sort_context: SortContext,
    _reservations: Vec<MemoryReservation>,
}

/// A batch that is in the order of its buckets.
struct BucketedBatch {
    columns: Vec<ArrayRef>,
    /// Where each bucket starts, and where the last ends.
    bounds: Vec<u32>,
}

impl BucketedBatch {
    fn distribute(
        lease: &mut DeviceLease,
        raws: Vec<RawColumn>,
        splitters: Option<&Splitters>,
        count: usize,
    ) -> Result<Self> {
        let mut columns = raws
            .iter()
            .map(RawColumn::finish)
            .collect::<Result<Vec<_>>>()?;
        let buckets = splitters.map(|splitters| splitters.buckets(&columns));
        let Some(buckets) = buckets.transpose()?.flatten() else {
            let bounds = vec![0, columns[0].len() as u32];
            return Ok(Self { columns, bounds });
        };
        let rows = (!buckets.is_sorted())
            .then(|| lease.partition(&buckets))
            .transpose()?;
        let start = |bucket: u16| match &rows {
            Some(rows) => rows.partition_point(|&row| buckets[row as usize] < bucket) as u32,
            None => buckets.partition_point(|&own| own < bucket) as u32,
        };
        let bounds = (0..=count as u16).map(start).collect();
        if let Some(rows) = rows.map(UInt32Array::from) {
            for column in &mut columns {
                *column = lease.gather(column, &rows)?;
            }
        }
        Ok(Self { columns, bounds })
    }

    fn row_range(&self, bucket: usize) -> Range<usize> {
        self.bounds[bucket] as usize..self.bounds[bucket + 1] as usize
    }
}

impl Buckets {
    /// Each of `batches` has rows.
    pub(super) async fn distribute(
        batches: Vec<RecordBatch>,
        sort_context: &SortContext,
        reservations: Vec<MemoryReservation>,
    ) -> Result<Self> {
        let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
        let (mut raws, mut dictionaries) = (vec![Vec::new(); batches.len()], Vec::new());
        for column in (0..sort_context.schema.fields().len()).filter(|_| rows > 0) {
            let arrays = batches.iter().map(|batch| batch.column(column).clone());
            let (parts, dictionary) = unify(arrays.collect(), column, sort_context).await?;
            raws.iter_mut()
                .zip(parts)
                .for_each(|(raws, part)| raws.push(part));
            dictionaries.push(dictionary);
        }
        drop(batches);
        let batch_rows = sort_context.context.session_config().batch_size();
        let bucket_rows = batch_rows
            * if sort_context.pool.has_gpu() {
                GPU_BATCHES
            } else {
                1
            };
        let wanted = rows.div_ceil(bucket_rows).min(MAX_BUCKETS);
        let splitters = (wanted > 1).then(|| Splitters::choose(&raws, rows, wanted, sort_context));
        let splitters = splitters.transpose()?;
        let depths = splitters.as_ref().map_or(vec![0], Splitters::depths);
        let count = depths.len();
        let at_once = if count > 1 {
            4 * sort_context.threads - 3
        } else {
            1
        };
        let distribute = move |lease: &mut _, raws| {
            BucketedBatch::distribute(lease, raws, splitters.as_ref(), count)
        };
        Ok(Self {
            batches: sort_context
                .pool
                .map(raws, at_once, distribute)
                .try_collect()
                .await?,
            dictionaries,
            depths,
            sort_context: sort_context.clone(),
            _reservations: reservations,
        })
    }

    fn rows(&self, bucket: usize) -> usize {
        self.batches
            .iter()
            .map(|batch| batch.row_range(bucket).len())
            .sum()
    }

    /// The sorted rows of one of so many partitions, which get about equally many.
    pub(super) fn share(self: Arc<Self>, (partition, partitions): (usize, usize)) -> Batches {
        let sizes: Vec<usize> = (0..self.depths.len())
            .map(|bucket| self.rows(bucket))
            .collect();
        let total = sizes.iter().sum::<usize>().max(1);
        let (mut own, mut own_rows, mut passed, mut owner) = (Vec::new(), 0, 0, 0);
        for (bucket, (&rows, &depth)) in sizes.iter().zip(&self.depths).enumerate() {
            if depth <= self.sort_context.keys.partition.len() {
                owner = passed * partitions / total;
            }
            if owner == partition && rows > 0 {
                own.push(bucket);
                own_rows += rows;
            }
            passed += rows;
        }
        // A partition with more than a thread's share of the rows has other threads sort ahead.
        let threads = (own_rows * self.sort_context.threads + total / 2) / total;
        let at_once = if threads > 1 { 4 * threads } else { 1 };
        let pool = self.sort_context.pool.clone();
        let sorted = pool.map(own, at_once, move |lease, bucket| self.sort(lease, bucket));
        let batches = sorted.map_ok(|batches| futures::stream::iter(batches).map(Ok));
        batches.try_flatten().boxed()
    }

    fn sort(&self, lease: &mut DeviceLease, bucket: usize) -> Result<Vec<RecordBatch>> {
        let len = self.rows(bucket);
        if u32::try_from(len).is_err() {
            return resources_err!(
                "a sort has {len} rows with about the same keys; set --memory, so that it spills"
            );
        }
        lease.rows = len;
        let ranges = self
            .batches
            .iter()
            .map(|batch| (batch, batch.row_range(bucket)));
        let ranges: Vec<_> = ranges.filter(|(_, rows)| !rows.is_empty()).collect();
        let origins = LazyCell::new(|| {
            let ranges = ranges.iter().enumerate();
            let rows = ranges.flat_map(|(at, (_, rows))| rows.clone().map(move |row| (at, row)));
            rows.collect::<Vec<_>>()
        });
        let columns = (0..self.dictionaries.len()).map(|column| {
            let parts = ranges.iter().map(|(batch, _)| &*batch.columns[column]);
            let parts: Vec<&dyn Array> = parts.collect();
            match parts[0].data_type().primitive_width() {
                Some(width) => join(&parts, ranges.iter().map(|(_, rows)| rows), width, len),
                None => Ok(with_own_text(interleave(&parts, &origins)?)),
            }
        });
        let mut columns = columns.collect::<Result<Vec<_>>>()?;
        let order = self.order(lease, &columns)?.map(UInt32Array::from);
        for (column, dictionary) in columns.iter_mut().zip(&self.dictionaries) {
            if let Some(order) = &order {
                *column = lease.gather(column, order)?;
            }
            if let Some(values) = dictionary {
                *column = encoded::dictionary(column, values)?;
            }
        }
        // A bucket of about the size that was meant stays whole, and so do its partitions.
        let most_rows = 2 * self.sort_context.context.session_config().batch_size();
        Ok(encoded::slices(encoded::batch(columns, len)?, most_rows).collect())
    }

    /// The rows of `columns` in order, unless that is their own.
    fn order(&self, lease: &mut DeviceLease, columns: &[ArrayRef]) -> Result<Option<Vec<u32>>> {
        let words = |keys: &[SortKey]| {
            normalise(keys.iter().map(|key| (&columns[key.column], key.options)))
        };
        let (partition, order) = (
            words(&self.sort_context.keys.partition)?,
            words(&self.sort_context.keys.order)?,
        );
        let all: Vec<&[u64]> = partition
            .iter()
            .chain(&order)
            .map(|(word, _)| &word[..])
            .collect();
        let len = columns[0].len();
        if are_in_order(&all, 0..len) {
            return Ok(None);
        }
        let partitioned = match &partition[..] {
            [] => None,
            [(word, bits)] if 1 << bits.min(&17) <= len.min(1 << 16) => {
                Some(lease.partition(&wide::map(word, |part| part as u16))?)
            }
            _ => Some(lease.sort(&all[..partition.len()])?),
        };
        let is_done = |rows: &Vec<u32>| {
            order.is_empty() || are_in_order(&all, rows.iter().map(|&row| row as usize))
        };
        if let Some(rows) = partitioned.filter(is_done) {
            return Ok(Some(rows));
        }
        self.sort_context.sorted_rows.add(len);
        lease.sort(&all).map(Some)
    }
}

/// Views would otherwise keep the text of all batches alive, and have it counted for each bucket.
fn with_own_text(column: ArrayRef) -> ArrayRef {
    match column.data_type() {
        DataType::Utf8View => Arc::new(column.as_string_view().gc()),
        DataType::BinaryView => Arc::new(column.as_binary_view().gc()),
        _ => column,
    }
}

fn are_in_order(keys: &[&[u64]], rows: impl Iterator<Item = usize>) -> bool {
    match keys {
        [] => true,
        [key] => rows.map(|row| key[row]).is_sorted(),
        [high, low] => rows
            .map(|row| u128::from(high[row]) << 64 | u128::from(low[row]))
            .is_sorted(),
        _ => rows.is_sorted_by(|&a, &b| compare(keys, a as u32, b as u32).is_le()),
    }
}

/// A range of each of `parts`, whose values have this `width`, as one array of `len` rows.
fn join<'a>(
    parts: &[&dyn Array],
    ranges: impl Iterator<Item = &'a Range<usize>>,
    width: usize,
    len: usize,
) -> Result<ArrayRef> {
    let (mut values, mut nulls) = (
        MutableBuffer::with_capacity(len * width),
        NullBufferBuilder::new(len),
    );
    for (part, rows) in parts.iter().zip(ranges) {
        let all = bytes(*part).expect("the values have a fixed width");
        values.extend_from_slice(&all[rows.start * width..rows.end * width]);
        match part.nulls() {
            Some(own) => nulls.append_buffer(&own.slice(rows.start, rows.len())),
            None => nulls.append_n_non_nulls(rows.len()),
        }
    }
    array(parts[0].data_type(), values.into(), nulls.finish(), len)
}
