//! Rows that are computed on at once, with the bounds of their partitions, peers and frames.

use std::cell::OnceCell;
use std::ops::Range;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::kernels::cmp::distinct;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{WindowFrame, WindowFrameBound, WindowFrameUnits};
use manylane_common::encoding::decode;
use manylane_functions::float::NormalForm;
use manylane_kernel::ordered::Frames;

use super::range::FrameBound;
use crate::sort::{SortKey, SortKeys};

/// Runs of rows: where each starts, and where the last ends.
pub(super) struct Runs(pub Vec<u32>);

impl Runs {
    pub(super) fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        self.0
            .windows(2)
            .map(|run| run[0] as usize..run[1] as usize)
    }

    /// For each row, whether a run starts there.
    pub(super) fn heads(&self) -> Vec<bool> {
        let mut heads = vec![false; self.0[self.0.len() - 1] as usize];
        self.iter().for_each(|run| heads[run.start] = true);
        heads
    }

    /// The number of the run that `row` is in.
    pub(super) fn around(&self, row: usize) -> usize {
        self.0.partition_point(|&start| start as usize <= row) - 1
    }
}

/// It has at least one row.
pub(super) struct WindowChunk<'a> {
    pub batch: RecordBatch,
    schema: &'a SchemaRef,
    keys: &'a SortKeys,
    pub partitions: Runs,
    peers: OnceCell<Runs>,
}

impl<'a> WindowChunk<'a> {
    pub(super) fn new(
        batch: RecordBatch,
        schema: &'a SchemaRef,
        keys: &'a SortKeys,
    ) -> Result<Self> {
        Ok(Self {
            partitions: runs(&batch, schema, keys.partition.iter())?,
            batch,
            schema,
            keys,
            peers: OnceCell::new(),
        })
    }

    pub(super) fn len(&self) -> usize {
        self.batch.num_rows()
    }

    /// Cuts off the last partition and gives its rows, unless it is the only one.
    pub(super) fn split_off_last(&mut self) -> Option<RecordBatch> {
        let &[_, .., start, end] = &self.partitions.0[..] else {
            return None;
        };
        let last = self.batch.slice(start as usize, (end - start) as usize);
        self.partitions.0.pop();
        (self.batch, self.peers) = (self.batch.slice(0, start as usize), OnceCell::new());
        Some(last)
    }

    /// A column in its declared type.
    pub(super) fn column(&self, index: usize) -> Result<ArrayRef> {
        decode(
            self.batch.column(index),
            self.schema.field(index).data_type(),
        )
    }

    /// The runs of rows that have all keys in common.
    pub(super) fn peers(&self) -> Result<&Runs> {
        if let Some(peers) = self.peers.get() {
            return Ok(peers);
        }
        let peers = runs(&self.batch, self.schema, self.keys.all())?;
        Ok(self.peers.get_or_init(|| peers))
    }

    pub(super) fn frames(&self, frame: &WindowFrame) -> Result<Frames> {
        let starts = self.bounds(frame.units, &frame.start_bound, false)?;
        Ok(Frames::new(
            starts,
            self.bounds(frame.units, &frame.end_bound, true)?,
        ))
    }

    /// For each row, the first row of its frame, or the one after its last.
    fn bounds(
        &self,
        units: WindowFrameUnits,
        bound: &WindowFrameBound,
        is_end: bool,
    ) -> Result<Vec<u32>> {
        let (distance, is_ahead) = match bound {
            WindowFrameBound::Preceding(distance) => (distance, false),
            WindowFrameBound::Following(distance) => (distance, true),
            WindowFrameBound::CurrentRow => (&ScalarValue::UInt64(Some(0)), true),
        };
        let mut bounds = Vec::with_capacity(self.len());
        if distance.is_null() {
            for rows in self.partitions.iter() {
                bounds.resize(
                    rows.end,
                    if is_ahead { rows.end } else { rows.start } as u32,
                );
            }
            return Ok(bounds);
        }
        if units == WindowFrameUnits::Range && *bound != WindowFrameBound::CurrentRow {
            let key = self.keys.order[0];
            let edge = FrameBound {
                distance,
                is_ahead,
                is_end,
                options: key.options,
            };
            return edge.search(&self.column(key.column)?, &self.partitions);
        }
        let steps = u64::try_from(distance.clone())?.min(u32::MAX.into()) as i64;
        let steps = if is_ahead { steps } else { -steps } + i64::from(is_end);
        let step = |at: usize, within: &Range<usize>| {
            (at as i64 + steps)
                .max(within.start as i64)
                .min(within.end as i64) as usize
        };
        if units == WindowFrameUnits::Rows {
            for rows in self.partitions.iter() {
                // The bound waits at the partition's start, moves with the rows, and waits at its end.
                let (first, last) = (step(rows.start, &rows), step(rows.end - 1, &rows));
                let waiting = ((-steps).max(0) as usize).min(rows.len() - 1);
                bounds.resize(rows.start + waiting, first as u32);
                bounds.extend(first as u32..last as u32);
                bounds.resize(rows.end, last as u32);
            }
            return Ok(bounds);
        }
        let (peers, mut groups) = (&self.peers()?.0, 0..0);
        for rows in self.partitions.iter() {
            let later = peers[groups.end..]
                .iter()
                .take_while(|&&start| (start as usize) < rows.end);
            groups = groups.end..groups.end + later.count();
            for group in groups.clone() {
                bounds.resize(peers[group + 1] as usize, peers[step(group, &groups)]);
            }
        }
        Ok(bounds)
    }
}

/// The runs of rows that agree on `keys`.
fn runs<'a>(
    batch: &RecordBatch,
    schema: &SchemaRef,
    keys: impl Iterator<Item = &'a SortKey>,
) -> Result<Runs> {
    let pairs = batch.num_rows() - 1;
    let mut differs = BooleanBuffer::new_unset(pairs);
    for key in keys {
        let column = &NormalForm::Key.apply(batch.column(key.column))?;
        // A key's compact dictionary is the sort's, whose values are distinct.
        let is_compact = column.data_type() != schema.field(key.column).data_type();
        let codes = column.as_any_dictionary_opt().filter(|_| is_compact);
        let column = codes.map_or(&**column, |codes| codes.keys());
        differs = &differs | distinct(&column.slice(0, pairs), &column.slice(1, pairs))?.values();
    }
    let starts = differs.set_indices_u32().map(|pair| pair + 1);
    Ok(Runs(
        [0].into_iter()
            .chain(starts)
            .chain([pairs as u32 + 1])
            .collect(),
    ))
}
