//! A partition's input, which is gathered into morsels.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlanProperties;
use futures::StreamExt;
use manylane_common::Plan;
use manylane_common::batch::{Batches, batch_bytes, record_batch};

use super::worker::MorselWork;
use crate::join::key_filter::BatchFilter;
use crate::scan::OpenInput;
use crate::scan::parquet::{SharedQueues, open_parquet};
use crate::scan::series::{self, RUN_ROWS, SeriesExec};
use crate::table::cursor::{Cursor, WorkStealing};
use crate::table::scan::TableScan;
use crate::table::segment::Segment;

/// How the partitions of a pipeline share out a table in memory, and a scan of Parquet.
#[derive(Clone, Debug, Default)]
pub(super) struct Stealing(Arc<WorkStealing>, Arc<SharedQueues>);

pub(super) struct MorselSource {
    /// Absent once it has ended.
    input: Option<SourceKind>,
    series: Option<SeriesExec>,
    /// What it ended with.
    pub error: Option<DataFusionError>,
    /// Whether a batch may wait for others. On an endless input, they might never come.
    pub gathers: bool,
    /// The keys of joins above, which the CPU applies to its batches.
    pub filter: BatchFilter,
}

enum SourceKind {
    Batches(Batches),
    Stored(Cursor),
    Series {
        rows: Range<u64>,
        batch_rows: u64,
        no_columns: SchemaRef,
    },
}

/// How large a morsel is to be. It has at least one batch.
#[derive(Clone, Copy, Debug)]
pub(super) struct MorselSize {
    pub rows: usize,
    /// The most input to hold on to, columns that pass through included.
    pub len_bytes: usize,
}

impl MorselSize {
    pub(super) const BATCH: Self = Self {
        rows: 1,
        len_bytes: 0,
    };
}

impl MorselSource {
    pub(super) fn empty() -> Self {
        Self {
            input: None,
            series: None,
            error: None,
            gathers: true,
            filter: BatchFilter::default(),
        }
    }

    /// A pipeline that reduces uses work `stealing`, since its rows may come in any order and any number at
    /// once.
    pub(super) fn open(
        plan: &Plan,
        open_input: OpenInput,
        partition: usize,
        stealing: Option<&Stealing>,
        context: &Arc<TaskContext>,
    ) -> Result<Self> {
        let series = plan.downcast_ref::<SeriesExec>();
        let input = if let Some(series) = series {
            SourceKind::Series {
                rows: series.range(partition),
                batch_rows: match stealing.is_some() {
                    true => RUN_ROWS,
                    false => context.session_config().batch_size() as u64,
                },
                no_columns: Arc::new(Schema::empty()),
            }
        } else if let Some(table) = TableScan::of(plan) {
            let mut cursor = table.stored(partition);
            stealing
                .iter()
                .for_each(|stealing| cursor.join(&stealing.0, context));
            SourceKind::Stored(cursor)
        } else if let Some(batches) =
            stealing.and_then(|it| open_parquet(plan, partition, Some(&it.1), context))
        {
            SourceKind::Batches(batches)
        } else {
            SourceKind::Batches(open_input(plan, partition, context)?)
        };
        Ok(Self {
            input: Some(input),
            series: series.cloned(),
            error: None,
            gathers: !plan.boundedness().is_unbounded(),
            filter: BatchFilter::default(),
        })
    }

    pub(super) fn has_more(&self) -> bool {
        self.input.is_some()
    }

    /// Reads no more.
    pub(super) fn close(&mut self) {
        self.input = None;
    }

    /// For a table in memory, the segment of the next row, and its position there.
    pub(super) fn location(&self) -> Option<(&Segment, usize)> {
        match &self.input {
            Some(SourceKind::Stored(cursor)) => cursor.location(),
            _ => None,
        }
    }

    /// The next morsel, which may have no batches. It keeps to one segment.
    pub(super) async fn gather(&mut self, size: MorselSize, is_for_gpu: bool) -> MorselWork {
        let location = self.location().filter(|_| is_for_gpu);
        let mut wanted = if self.gathers { size.rows } else { 1 };
        wanted = location.map_or(wanted, |(segment, row)| wanted.min(segment.rows() - row));
        let first_row = match &self.input {
            Some(SourceKind::Series { rows, .. }) => rows.start,
            _ => 0,
        };
        let mut work = MorselWork::new(
            first_row,
            location.map(|(segment, row)| (segment.clone(), row)),
        );
        let (mut rows, mut len_bytes) = (0, 0);
        while let Some(input) = &mut self.input {
            // A GPU may have its own copy of the rows, and a series has none.
            let filters = !is_for_gpu && self.series.is_none();
            let next = input.next(wanted).await;
            let batch = match next.map(|batch| {
                if filters {
                    self.filter.apply(batch?)
                } else {
                    batch
                }
            }) {
                Some(Ok(batch)) if batch.num_rows() == 0 => continue,
                Some(Ok(batch)) => batch,
                // Those rows lie elsewhere, so they are for the next morsel.
                None if input.steals() => break,
                end => {
                    (self.error, self.input) = (end.and_then(Result::err), None);
                    break;
                }
            };
            rows += batch.num_rows();
            // A table's batches are in memory anyway.
            if rows < wanted && matches!(input, SourceKind::Batches(_)) {
                len_bytes += batch_bytes(&batch);
            }
            work.batches.push(batch);
            if rows >= wanted || len_bytes >= size.len_bytes {
                break;
            }
        }
        work
    }

    /// The input row at `row` of `work`, with all its columns.
    pub(super) fn row(&self, work: &MorselWork, mut row: usize) -> Result<RecordBatch> {
        if let Some(series) = &self.series {
            let position = work.first_row + row as u64;
            return series.batch(position..position + 1);
        }
        let mut batches = &work.batches[..];
        while row >= batches[0].num_rows() {
            (row, batches) = (row - batches[0].num_rows(), &batches[1..]);
        }
        Ok(batches[0].slice(row, 1))
    }
}

impl SourceKind {
    fn steals(&mut self) -> bool {
        match self {
            Self::Stored(cursor) => cursor.steal(),
            _ => false,
        }
    }

    /// Only a series heeds `wanted`.
    async fn next(&mut self, wanted: usize) -> Option<Result<RecordBatch>> {
        match self {
            Self::Batches(stream) => stream.next().await,
            Self::Stored(batches) => batches.next(),
            Self::Series {
                rows,
                batch_rows,
                no_columns,
            } => {
                let rows = series::take(rows, (wanted as u64).max(*batch_rows))?;
                let len = (rows.end - rows.start) as usize;
                Some(record_batch(no_columns, Vec::new(), len))
            }
        }
    }
}
