//! Reads the rows to be sorted. A partition that is refused memory sorts what it has, and spills that as a run.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use datafusion::arrow::array::{RecordBatch, UInt64Array};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::SpillManager;
use datafusion::physical_plan::metrics::BaselineMetrics;
use datafusion::physical_plan::sorts::streaming_merge::{SortedSpillFile, StreamingMergeBuilder};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use manylane_common::batch::{Batches, batch_bytes, record_batch};
use manylane_common::encoding::decoded;
use manylane_common::task::spawn;
use manylane_common::{Plan, lock};
use manylane_functions::float::NormalForm;

use super::buckets::Buckets;
use super::{SortContext, SortKey};
use crate::upstream::float_order::normalised;

/// Beside a row and its sorted copy, a sort has these bytes for it and for each of its keys.
const ROW_BYTES: usize = 24;
const KEY_BYTES: usize = 8;

/// A run is written in at least this many batches, so that many runs can be merged at once.
const BATCHES_PER_RUN: usize = 32;

/// All of a sort's input.
pub(super) enum SortInput {
    Held(Arc<Buckets>),
    /// The runs are for the first partition of the output, which takes them.
    Spilled(Mutex<Vec<SortedSpillFile>>, SortContext),
}

/// What one partition of the input has given.
struct PartitionInput {
    partition: usize,
    batches: Vec<RecordBatch>,
    runs: Vec<SortedSpillFile>,
    reservation: MemoryReservation,
}

impl SortContext {
    fn reservation(&self) -> MemoryReservation {
        let consumer = MemoryConsumer::new("a sort").with_can_spill(true);
        consumer.register(self.context.memory_pool())
    }

    /// A run's rows end with its number, by which the merge breaks ties.
    fn run_schema(&self) -> SchemaRef {
        let number = Arc::new(Field::new("run", DataType::UInt64, false));
        let fields = self.schema.fields().iter().cloned().chain([number]);
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    fn spill_manager(&self) -> SpillManager {
        let compression = self.context.session_config().spill_compression();
        SpillManager::new(
            self.context.runtime_env(),
            self.spills.clone(),
            self.run_schema(),
        )
        .with_compression_type(compression)
    }
}

impl PartitionInput {
    async fn fill(mut self, input: Plan, sort_context: SortContext) -> Result<Self> {
        let mut batches = (sort_context.open_input)(&input, self.partition, &sort_context.context)?;
        let row_bytes = ROW_BYTES + KEY_BYTES * sort_context.keys.all().count();
        while let Some(batch) = batches.try_next().await? {
            let len_bytes = 2 * batch_bytes(&batch) + row_bytes * batch.num_rows();
            let is_refused = self.reservation.try_grow(len_bytes).is_err();
            self.batches.extend((batch.num_rows() > 0).then_some(batch));
            if is_refused {
                self = self.spill(sort_context.clone()).await?;
            }
        }
        Ok(self)
    }

    async fn spill(mut self, sort_context: SortContext) -> Result<Self> {
        let rows: usize = self.batches.iter().map(RecordBatch::num_rows).sum();
        if rows == 0 {
            return Ok(self);
        }
        let sort_context = SortContext {
            threads: 1,
            ..sort_context
        };
        let buckets =
            Buckets::distribute(std::mem::take(&mut self.batches), &sort_context, Vec::new());
        let mut sorted = Arc::new(buckets.await?).share((0, 1));
        let mut file = sort_context
            .spill_manager()
            .create_in_progress_file("a sort")?;
        let number = (self.partition << 32 | self.runs.len()) as u64;
        let (schema, most_rows) = (sort_context.run_schema(), rows.div_ceil(BATCHES_PER_RUN));
        let mut most_bytes = 0;
        while let Some(batch) = sorted.try_next().await? {
            for start in (0..batch.num_rows()).step_by(most_rows) {
                let len = most_rows.min(batch.num_rows() - start);
                let (_, mut columns, _) =
                    decoded(&batch.slice(start, len), &sort_context.schema)?.into_parts();
                columns.push(Arc::new(UInt64Array::from_value(number, len)));
                most_bytes =
                    most_bytes.max(file.append_batch(&record_batch(&schema, columns, len)?)?);
            }
        }
        self.runs.extend(file.finish()?.map(|file| SortedSpillFile {
            file,
            max_record_batch_memory: most_bytes,
        }));
        self.reservation.free();
        Ok(self)
    }
}

impl SortInput {
    pub(super) async fn read(
        input: Plan,
        partitions: Range<usize>,
        sort_context: SortContext,
    ) -> Result<Self> {
        // All are registered before any grows, so that their shares are even.
        let partition_input = |partition| PartitionInput {
            partition,
            batches: Vec::new(),
            runs: Vec::new(),
            reservation: sort_context.reservation(),
        };
        let inputs: Vec<PartitionInput> = partitions.map(partition_input).collect();
        let fill = |partition_input: PartitionInput| {
            spawn(partition_input.fill(input.clone(), sort_context.clone()))
        };
        let inputs = try_join_all(inputs.into_iter().map(fill)).await?;
        if inputs
            .iter()
            .all(|partition_input| partition_input.runs.is_empty())
        {
            let parts = inputs
                .into_iter()
                .map(|partition_input| (partition_input.batches, partition_input.reservation));
            let (batches, reservations): (Vec<_>, _) = parts.unzip();
            let buckets = Buckets::distribute(
                batches.into_iter().flatten().collect(),
                &sort_context,
                reservations,
            );
            return Ok(Self::Held(Arc::new(buckets.await?)));
        }
        let spill =
            |partition_input: PartitionInput| spawn(partition_input.spill(sort_context.clone()));
        let inputs = try_join_all(inputs.into_iter().map(spill)).await?;
        let runs = inputs
            .into_iter()
            .flat_map(|partition_input| partition_input.runs);
        Ok(Self::Spilled(Mutex::new(runs.collect()), sort_context))
    }

    /// The sorted rows of one of so many partitions.
    pub(super) fn share(&self, share: (usize, usize)) -> Result<Batches> {
        match self {
            Self::Held(buckets) => Ok(buckets.clone().share(share)),
            Self::Spilled(..) if share.0 > 0 => Ok(futures::stream::empty().boxed()),
            Self::Spilled(runs, sort_context) => {
                merge(std::mem::take(&mut lock(runs)), sort_context)
            }
        }
    }
}

fn merge(runs: Vec<SortedSpillFile>, sort_context: &SortContext) -> Result<Batches> {
    let schema = sort_context.run_schema();
    let number = SortKey {
        column: sort_context.schema.fields().len(),
        options: Default::default(),
    };
    let keys = sort_context.keys.all().chain([&number]).map(|key| {
        let column = normalised(&key.expr(&schema).expr, NormalForm::Key, &schema)?;
        Ok(PhysicalSortExpr::new(column, key.options))
    });
    let keys = keys.collect::<Result<Vec<_>>>()?;
    let keys = LexOrdering::new(keys).expect("the number of the run is a key");
    // The merge takes all of its share of memory. This keeps a share for the operators above it.
    let spared = sort_context.reservation();
    let spilled_rows = sort_context.spills.spilled_rows.value() / runs.len().max(1);
    let batch_rows = sort_context.context.session_config().batch_size();
    let merged = StreamingMergeBuilder::new()
        .with_batch_size((spilled_rows / 4).clamp(1, batch_rows))
        .with_sorted_spill_files(runs)
        .with_spill_manager(sort_context.spill_manager())
        .with_schema(schema)
        .with_expressions(&keys)
        .with_metrics(BaselineMetrics::new(&Default::default(), 0))
        .with_reservation(sort_context.reservation())
        .build()?;
    let keep_share = move |_: &_| {
        let _ = &spared;
    };
    Ok(merged.inspect(keep_share).boxed())
}
