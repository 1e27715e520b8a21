//! A pipeline's kernel with a little of its input: all that it takes to get a GPU ready for it, away
//! from the query and even after its end.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use manylane_gpu::Accelerator;
use manylane_kernel::{Chunk, Cost, DeviceError, Morsel, RunStats};
use manylane_lower::{ColumnPart, KernelInput, ObservedProperties, Source};

use super::runner::runner;
use super::worker::BoundKernel;
use crate::batch::kernel_columns::KernelColumn;
use crate::device::column_cache::keepable;

/// The most rows that are run, and that may reach the sink.
const ROWS: usize = 1 << 15;

pub(super) struct KernelSample {
    bound: Arc<BoundKernel>,
    rows: usize,
    columns: Vec<KernelColumn>,
    pub shape: Arc<KernelShape>,
}

impl KernelSample {
    /// `columns` are the kernel's, for the input's `batch`.
    pub(super) fn new(
        bound: Arc<BoundKernel>,
        observed: HashMap<Source, ObservedProperties>,
        (batch, columns): (&RecordBatch, Vec<KernelColumn>),
    ) -> Self {
        let (lowering, tables) = &*bound;
        let keepable = |(index, input): (usize, &KernelInput)| {
            keepable(index, input, batch.columns().get(input.source.column()?)?)
        };
        let size = |(index, input): (usize, &KernelInput)| {
            let list = lowering
                .kernel
                .lists()
                .iter()
                .find(|(column, _)| *column == index);
            let numbers = list.map_or(0.0, |(_, ty)| ty.usual_bytes());
            keepable((index, input)).map(|(_, part)| f64::from(part.ty().bits()) / 8.0 + numbers)
        };
        let shape = KernelShape {
            keepable_bytes: lowering.inputs.iter().enumerate().filter_map(size).sum(),
            cost: lowering.kernel.cost(),
            observed,
            keepable: lowering
                .inputs
                .iter()
                .enumerate()
                .filter_map(keepable)
                .collect(),
            table_bytes: tables.iter().map(|table| table.bytes().len()).sum(),
        };
        Self {
            rows: batch.num_rows().min(ROWS),
            columns,
            shape: Arc::new(shape),
            bound,
        }
    }

    /// Compiles the kernel and runs it, since some drivers finish compiling at the first launch. The
    /// result counts for nothing.
    pub(super) fn warm_up(
        &self,
        gpu: &dyn Accelerator,
        limit_bytes: u64,
    ) -> Result<(), DeviceError> {
        let chunk = Chunk {
            rows: self.rows,
            columns: self.columns.iter().map(KernelColumn::column).collect(),
        };
        let morsel = Morsel {
            room: ROWS,
            ..Morsel::new(0, vec![chunk])
        };
        let mut runner = runner(gpu, &self.bound)?;
        runner.limit_memory(limit_bytes);
        runner.run(&morsel, &mut RunStats::default()).map(drop)
    }
}

/// The variant of the kernel that the data called for.
#[derive(Debug)]
pub(super) struct KernelShape {
    pub cost: Cost,
    /// What was seen in the input. A worker that starts from it needs no other kernel.
    pub observed: HashMap<Source, ObservedProperties>,
    /// The inputs that a GPU could keep, as the column and its part.
    pub keepable: Vec<(usize, ColumnPart)>,
    /// The size of a row in those.
    pub keepable_bytes: f64,
    pub table_bytes: usize,
}
