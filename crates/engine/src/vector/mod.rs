//! The operators that give a device's [`Vectors`](manylane_kernel::vector::Vectors) their work.
//!
//! | Module | Job |
//! |---|---|
//! | `project`, `compute` | A projection that makes vectors, and its expressions on one piece of the rows |
//! | `nearest`, `search` | The similarity join, and its pass over the items |
//! | `best`, `payload` | What that has found so far, and the other columns of those items |
//! | `scheduler` | Chooses each piece's device under `auto` |

mod best;
mod compute;
pub(crate) mod nearest;
mod payload;
pub(crate) mod project;
mod scheduler;
mod search;

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use futures::StreamExt;
use futures::stream::BoxStream;
use manylane_common::Plan;
use manylane_common::encoding::decoded;
use manylane_cpu::Cpu;
use manylane_kernel::RunStats;
use manylane_kernel::vector::{Element, Floats};
use manylane_lower::{ColumnPart, VectorCall, element_of};

use crate::device::column_cache::SegmentRows;
use crate::error::device_error;
use crate::metrics::DeviceMetrics;
use crate::table::scan::TableScan;
use crate::table::segment::Segment;
use nearest::NearestExec;
use project::VectorProjectionExec;

/// Rows of an input.
#[derive(Clone)]
struct InputRows {
    batch: RecordBatch,
    /// For a table in memory, their segment and the position there of the first.
    location: Option<(Segment, usize)>,
}

impl InputRows {
    fn slice(&self, rows: Range<usize>) -> Self {
        Self {
            batch: self.batch.slice(rows.start, rows.len()),
            location: (self.location.clone()).map(|(segment, row)| (segment, row + rows.start)),
        }
    }

    /// Where the vectors of `column` lie, if they are a table's and are stored as `element`s.
    fn stored(&self, column: usize, element: Element) -> Option<SegmentRows<'_>> {
        let (segment, row) = self.location.as_ref()?;
        let is_stored = element_of(self.batch.column(column).data_type()) == Some(element);
        is_stored.then_some(SegmentRows {
            segment,
            part: (column, ColumnPart::Lists(element)),
            row: *row,
        })
    }
}

/// A partition of `plan`, a batch at a time.
fn read_partition(
    plan: &Plan,
    partition: usize,
    context: &Arc<TaskContext>,
) -> Result<BoxStream<'static, Result<InputRows>>> {
    let Some(table) = TableScan::of(plan) else {
        let batches = plan.execute(partition, context.clone())?;
        return Ok(batches
            .map(|batch| {
                Ok(InputRows {
                    batch: batch?,
                    location: None,
                })
            })
            .boxed());
    };
    let (mut cursor, schema) = (table.stored(partition), plan.schema());
    let next = move || {
        let location = cursor
            .location()
            .map(|(segment, row)| (segment.clone(), row));
        Some(cursor.next()?.and_then(|batch| {
            Ok(InputRows {
                batch: decoded(&batch, &schema)?,
                location,
            })
        }))
    };
    Ok(futures::stream::iter(std::iter::from_fn(next)).boxed())
}

pub(crate) fn device_metrics_of(node: &Plan) -> Option<&Arc<DeviceMetrics>> {
    let of_projection = node
        .downcast_ref::<VectorProjectionExec>()
        .map(|node| &node.device_metrics);
    of_projection.or_else(|| Some(&node.downcast_ref::<NearestExec>()?.device_metrics))
}

/// Runs a call that stands outside manylane's operators.
pub fn run_vector_call(call: &VectorCall<'_>) -> Result<Floats> {
    (call.run(&Cpu::default(), None, &mut RunStats::default())).map_err(device_error)
}
