//! The other columns of the items that a similarity join has found. They are copied out of the input, so that
//! it can be larger than memory, and those that have been displaced are dropped from time to time.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use datafusion::arrow::compute::{interleave, take};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use manylane_common::memory::MemoryCounter;

use super::best::BestItems;

/// The rows of a batch after a sweep.
const BATCH_ROWS: usize = 8192;

/// A sweep is due when the payload has doubled and is larger than this, or has as many bytes for each item found.
const LEAST_BYTES: usize = 4 << 20;
const BYTES_PER_ITEM: usize = 16;

#[derive(Default)]
pub(super) struct Payload {
    batches: Vec<Vec<ArrayRef>>,
    counter: MemoryCounter,
    len_bytes: usize,
    swept_bytes: usize,
}

impl Payload {
    pub(super) fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    pub(super) fn next_batch(&self) -> u32 {
        self.batches.len() as u32
    }

    /// Keeps `rows` of `columns` as the next batch.
    pub(super) fn add(
        &mut self,
        columns: &[ArrayRef],
        rows: Vec<u32>,
        best: &mut BestItems,
    ) -> Result<()> {
        if columns.is_empty() || rows.is_empty() {
            return Ok(());
        }
        let rows = UInt32Array::from(rows);
        self.push(columns.iter().map(|column| Ok(take(column, &rows, None)?)))?;
        if self.len_bytes
            > (2 * self.swept_bytes)
                .max(LEAST_BYTES)
                .max(BYTES_PER_ITEM * best.len)
        {
            self.sweep(best)?;
        }
        Ok(())
    }

    fn push(&mut self, columns: impl Iterator<Item = Result<ArrayRef>>) -> Result<()> {
        let columns = columns
            .map(|column| Ok(detached(column?)))
            .collect::<Result<Vec<_>>>()?;
        self.len_bytes += self.counter.add(&columns) + columns.len() * size_of::<UInt32Array>();
        self.batches.push(columns);
        Ok(())
    }

    fn sweep(&mut self, best: &mut BestItems) -> Result<()> {
        let (mut numbers, mut places) = (HashMap::new(), Vec::new());
        best.move_all(|item| {
            let number = *numbers.entry(item.position).or_insert_with(|| {
                places.push(item.place());
                places.len() - 1
            });
            item.slot = [number / BATCH_ROWS, number % BATCH_ROWS].map(|part| part as u32);
        });
        let old = std::mem::take(self);
        for places in places.chunks(BATCH_ROWS) {
            self.push(
                (0..old.batches[0].len()).map(|column| old.fetch(column, places.iter().copied())),
            )?;
        }
        self.swept_bytes = self.len_bytes;
        Ok(())
    }

    pub(super) fn fetch(
        &self,
        column: usize,
        places: impl Iterator<Item = (usize, usize)>,
    ) -> Result<ArrayRef> {
        fetch(|batch| &self.batches[batch][column], places)
    }
}

/// The values at `places`, each of which is a batch and a row. It looks at no other batch.
pub(super) fn fetch<'a>(
    array: impl Fn(usize) -> &'a ArrayRef,
    places: impl Iterator<Item = (usize, usize)>,
) -> Result<ArrayRef> {
    let (mut numbers, mut arrays) = (HashMap::new(), Vec::<&dyn Array>::new());
    let places = places.map(|(batch, row)| {
        let number = *numbers.entry(batch).or_insert_with(|| {
            arrays.push(array(batch));
            arrays.len() - 1
        });
        (number, row)
    });
    let places: Vec<_> = places.collect();
    Ok(interleave(&arrays, &places)?)
}

/// `array` without the text of the rows that it was taken from.
fn detached(array: ArrayRef) -> ArrayRef {
    match array.data_type() {
        DataType::Utf8View => Arc::new(array.as_string_view().gc()),
        DataType::BinaryView => Arc::new(array.as_binary_view().gc()),
        _ => array,
    }
}
