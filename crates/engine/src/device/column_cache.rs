//! The GPU column cache: the columns of a table in memory that stay on a GPU.
//!
//! A copy is of one [`ColumnPart`] of one column of a [`Segment`], whichever kernel reads it. So it holds
//! nothing that depends on a query: a string's code is one more than its key into the table's
//! dictionary, and a worker reads that only while its own codes are the same.

use std::time::Instant;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::buffer::Buffer;
use datafusion::common::Result;
use manylane_common::encoding::by_key;
use manylane_gpu::{Accelerator, CacheRequest, RESIDENT_COLUMNS};
use manylane_kernel::{Chunk, DeviceError, Morsel, Resident, RunStats};
use manylane_lower::{ColumnPart, KernelInput};
use manylane_placement::{DeviceId, KeepOnGpu, Placement};

use crate::batch::kernel_columns::KernelColumn;
use crate::table::segment::Segment;

/// The values of a dictionary array.
pub(crate) fn dictionary(array: &ArrayRef) -> Option<&ArrayRef> {
    Some(array.as_any_dictionary_opt()?.values())
}

/// The column and part to keep for the kernel's input at `index`, if it can be kept. `array` is some of
/// its source.
pub(crate) fn keepable(
    index: usize,
    input: &KernelInput,
    array: &ArrayRef,
) -> Option<(usize, ColumnPart)> {
    let is_possible = match input.part {
        ColumnPart::KeyCodes { .. } => false,
        ColumnPart::Codes => dictionary(array).is_some(),
        _ => true,
    };
    let column = input.source.column()?;
    (is_possible && index < RESIDENT_COLUMNS).then_some((column, input.part))
}

/// Finds and makes one GPU's copies.
pub(crate) struct ColumnCache<'a> {
    pub gpu: &'a dyn Accelerator,
    pub device: DeviceId,
    pub limit_bytes: u64,
    /// No column that has been used since then is evicted.
    pub since: Instant,
    /// When a copy that is missing is made.
    pub uploads: KeepOnGpu,
}

/// Where some rows lie in a table.
#[derive(Clone, Copy)]
pub(crate) struct SegmentRows<'a> {
    pub segment: &'a Segment,
    pub part: (usize, ColumnPart),
    /// The position of the first in the segment.
    pub row: usize,
}

impl<'a> ColumnCache<'a> {
    /// For an operator that started at `since`, unless the settings allow no copies. `gpu` comes with its limit.
    pub(crate) fn of(
        placement: &Placement,
        (gpu, limit_bytes): (&'a dyn Accelerator, u64),
        device: DeviceId,
        since: Instant,
    ) -> Option<Self> {
        (placement.keep_on_gpu != KeepOnGpu::Never).then_some(Self {
            gpu,
            device,
            limit_bytes,
            since,
            // Under `auto` that is done in the background.
            uploads: if placement.is_auto {
                KeepOnGpu::Never
            } else {
                placement.keep_on_gpu
            },
        })
    }

    /// There is none if it is not to be made, or finds no room.
    pub(crate) fn copy(
        &self,
        segment: &Segment,
        (column, part): (usize, ColumnPart),
        stats: &mut RunStats,
    ) -> Result<Option<Resident>, DeviceError> {
        let cache_entry = segment.cache_entry((column, part), self.device);
        let uploads = match self.uploads {
            KeepOnGpu::Reused => segment.is_reused(),
            uploads => uploads == KeepOnGpu::Always,
        };
        let known = cache_entry.get();
        if known.is_some() || !uploads {
            return Ok(known);
        }
        let held = segment
            .arrays(column)
            .map(|array| Ok((array.len(), held(array, part)?)));
        let Ok(held) = held.collect::<Result<Vec<_>>>() else {
            return Ok(None);
        };
        let chunks = held.iter().map(|(rows, held)| Chunk {
            rows: *rows,
            columns: vec![held.column()],
        });
        let request = CacheRequest {
            column: &Morsel::new(0, chunks.collect()),
            ty: part.ty(),
            limit_bytes: self.limit_bytes,
            since: self.since,
        };
        self.gpu.cache_column(&cache_entry, &request, stats)
    }
}

fn held(array: &ArrayRef, part: ColumnPart) -> Result<KernelColumn> {
    let codes = match (part, dictionary(array)) {
        (ColumnPart::Codes, Some(values)) => {
            let codes: Vec<u32> = (1..=values.len() as u32).chain([0]).collect();
            by_key(array, &codes)
        }
        // No morsel with these rows reads the copy.
        (ColumnPart::Codes, None) => vec![0; array.len()],
        _ => return KernelColumn::new(array, part),
    };
    Ok(KernelColumn::Values(Buffer::from_vec(codes)))
}
