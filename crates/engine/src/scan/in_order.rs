//! [`InOrderExec`], which gives the rows of one partition after another while all threads work.
//!
//! Its input's partitions are [morsels](super::morsels), numbered by their place. Each thread takes the next that nobody has,
//! and puts its batches into a reorder buffer. That is bounded in bytes, except that the morsel whose turn it is never waits for
//! room that later ones have taken.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};
use futures::{FutureExt, StreamExt};
use manylane_common::batch::{Batches, batch_bytes};
use manylane_common::memory::share_of_limit;
use manylane_common::task::spawn;
use manylane_common::{ExprRef, Plan, lock};
use tokio::sync::Notify;

use super::OpenInput;

/// The size of the reorder buffer, for each thread. Under a limit on memory, all of it is an eighth at most.
const BYTES_PER_THREAD: usize = 32 << 20;

/// The batches that the morsel whose turn it is may hold in a full buffer.
const OWN_BATCHES: usize = 2;

/// Runs partitions on all threads, and gives the rows of one after another.
#[derive(Debug)]
pub(crate) struct InOrderExec {
    pub(crate) input: Plan,
    /// Other partitions all start at once, since one of them may wait for the rest.
    has_morsels: bool,
    properties: Arc<PlanProperties>,
}

impl InOrderExec {
    pub(crate) fn of_morsels(input: Plan) -> Self {
        Self {
            has_morsels: true,
            ..Self::new(input)
        }
    }

    pub(crate) fn new(input: Plan) -> Self {
        Self {
            properties: CoalescePartitionsExec::new(input.clone())
                .properties()
                .clone(),
            input,
            has_morsels: false,
        }
    }

    /// Its rows, from partitions that `open` starts.
    pub(crate) fn open(&self, open: OpenInput, context: &Arc<TaskContext>) -> Batches {
        let (input, count) = (
            self.input.clone(),
            self.input.output_partitioning().partition_count(),
        );
        let threads = match self.has_morsels {
            true => context.session_config().target_partitions().min(count),
            false => count,
        };
        let most_bytes = share_of_limit(context, 8).min(threads * BYTES_PER_THREAD);
        let context = context.clone();
        in_order(count, threads, most_bytes, move |morsel| {
            open(&input, morsel, &context)
        })
    }
}

#[derive(Default)]
struct MorselOutput {
    batches: VecDeque<(Result<RecordBatch>, usize)>,
    has_ended: bool,
}

#[derive(Default)]
struct BufferState {
    /// The morsels that have been taken and not yet given, and the number of the first.
    morsels: VecDeque<MorselOutput>,
    first: usize,
    /// The number of all morsels, or of those up to one that has failed.
    count: usize,
    len_bytes: usize,
}

#[derive(Default)]
struct ReorderBuffer {
    state: Mutex<BufferState>,
    most_bytes: usize,
    has_output: Notify,
    has_room: Notify,
}

impl ReorderBuffer {
    /// Waits until `step` gives something. `change` tells when it may.
    async fn wait<T>(&self, change: &Notify, step: impl Fn(&mut BufferState) -> Option<T>) -> T {
        loop {
            let changed = change.notified();
            if let Some(result) = step(&mut lock(&self.state)) {
                return result;
            }
            changed.await;
        }
    }

    fn take_morsel(&self) -> Option<usize> {
        let mut state = lock(&self.state);
        let number = Some(state.first + state.morsels.len()).filter(|&next| next < state.count)?;
        state.morsels.push_back(MorselOutput::default());
        Some(number)
    }

    /// Runs morsels until there are no more.
    async fn work(&self, open: &(impl Fn(usize) -> Result<Batches> + Sync)) {
        while let Some(number) = self.take_morsel() {
            let may_go_on = |state: &mut BufferState| {
                let is_due = number == state.first && state.morsels[0].batches.len() < OWN_BATCHES;
                (is_due || state.len_bytes < self.most_bytes).then_some(())
            };
            self.wait(&self.has_room, may_go_on).await;
            let mut batches =
                open(number).unwrap_or_else(|error| futures::stream::iter([Err(error)]).boxed());
            while self.put(number, batches.next().await) {
                // The tasks that take the batch from here find it in the cache.
                tokio::task::yield_now().await;
                self.wait(&self.has_room, may_go_on).await;
            }
        }
    }

    /// Adds what the morsel with this `number` has given. Returns whether it may give more.
    fn put(&self, number: usize, batch: Option<Result<RecordBatch>>) -> bool {
        let len_bytes = batch.iter().flatten().map(batch_bytes).sum();
        let (has_more, state) = (matches!(batch, Some(Ok(_))), &mut *lock(&self.state));
        if matches!(batch, Some(Err(_))) {
            state.count = state.count.min(number + 1);
        }
        state.len_bytes += len_bytes;
        let output = &mut state.morsels[number - state.first];
        output.batches.extend(batch.map(|batch| (batch, len_bytes)));
        output.has_ended = !has_more;
        if number == state.first {
            self.has_output.notify_waiters();
        }
        has_more
    }

    async fn next(&self) -> Option<Result<RecordBatch>> {
        let take = |state: &mut BufferState| {
            let is_given =
                |output: &mut MorselOutput| output.has_ended && output.batches.is_empty();
            while state.first < state.count && state.morsels.pop_front_if(is_given).is_some() {
                state.first += 1;
            }
            self.has_room.notify_waiters();
            if state.first == state.count {
                return Some(None);
            }
            let (batch, len_bytes) = state.morsels.front_mut()?.batches.pop_front()?;
            state.len_bytes -= len_bytes;
            Some(Some(batch))
        };
        self.wait(&self.has_output, take).await
    }
}

/// The batches of `count` morsels, which so many `threads` `open`. They end with the first error.
fn in_order(
    count: usize,
    threads: usize,
    most_bytes: usize,
    open: impl Fn(usize) -> Result<Batches> + Send + Sync + 'static,
) -> Batches {
    let buffer = Arc::new(ReorderBuffer {
        state: Mutex::new(BufferState {
            count,
            ..BufferState::default()
        }),
        most_bytes,
        ..ReorderBuffer::default()
    });
    let open = Arc::new(open);
    let start = |_| {
        let (buffer, open) = (buffer.clone(), open.clone());
        spawn(async move { buffer.work(&*open).map(Ok).await }).boxed()
    };
    let workers: futures::stream::FuturesUnordered<_> = (0..threads).map(start).collect();
    // The workers end when this is dropped. One that panics is noticed here.
    let next = |(buffer, mut workers): (
        Arc<ReorderBuffer>,
        futures::stream::FuturesUnordered<_>,
    )| async move {
        let batch = loop {
            tokio::select! {
                biased;
                batch = buffer.next() => break batch?,
                Some(ended) = workers.next() => if let Err(error) = ended {
                    break Err(error);
                },
            }
        };
        Some((batch, (buffer, workers)))
    };
    futures::stream::unfold((buffer, workers), next)
        .fuse()
        .boxed()
}

impl DisplayAs for InOrderExec {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for InOrderExec {
    fn name(&self) -> &str {
        "InOrderExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        let input = children
            .pop()
            .ok_or_else(|| internal_datafusion_err!("InOrderExec has input"))?;
        Ok(Arc::new(Self {
            has_morsels: self.has_morsels,
            ..Self::new(input)
        }))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let execute: OpenInput =
            |plan, partition, context| Ok(plan.execute(partition, context.clone())?.boxed());
        let rows = self.open(execute, &context);
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use datafusion::arrow::array::{ArrayRef, AsArray, UInt64Array};
    use datafusion::arrow::datatypes::UInt64Type;
    use datafusion::common::exec_err;
    use futures::TryStreamExt;
    use tokio::sync::Semaphore;

    use super::*;

    /// Batches of 8 kB, each with its number, that count themselves in `made`.
    fn batches(numbers: std::ops::Range<usize>, made: &Arc<AtomicUsize>) -> Batches {
        let made = made.clone();
        let batch = move |number| {
            made.fetch_add(1, SeqCst);
            let column: ArrayRef = Arc::new(UInt64Array::from(vec![number as u64; 1000]));
            Ok(RecordBatch::try_from_iter([("n", column)])?)
        };
        futures::stream::iter(numbers).map(batch).boxed()
    }

    fn number(batch: RecordBatch) -> usize {
        batch.column(0).as_primitive::<UInt64Type>().value(0) as usize
    }

    #[tokio::test]
    async fn of_sixteen_partitions_none_waits_for_the_first_to_end() {
        let (made, ended) = (Arc::default(), Arc::new(Semaphore::new(0)));
        let open = move |morsel: usize| {
            let (own, ended) = (
                batches(100 * morsel..100 * morsel + 100, &made),
                ended.clone(),
            );
            // The first gives nothing until all others have given everything.
            let others = async move {
                match morsel {
                    0 => ended.acquire_many(15).await.unwrap().forget(),
                    _ => ended.add_permits(1),
                }
                futures::stream::empty()
            };
            Ok(match morsel {
                0 => others.flatten_stream().chain(own).boxed(),
                _ => own.chain(others.flatten_stream()).boxed(),
            })
        };
        let rows = in_order(16, 16, 16 * BYTES_PER_THREAD, open).map_ok(number);
        assert_eq!(
            rows.try_collect::<Vec<_>>().await.unwrap(),
            Vec::from_iter(0..1600)
        );
    }

    #[tokio::test]
    async fn threads_run_ahead_of_a_slow_reader_only_by_the_buffer() {
        let made = Arc::<AtomicUsize>::default();
        let counted = made.clone();
        let mut rows = in_order(50, 4, 80_000, move |it| {
            Ok(batches(20 * it..20 * it + 20, &counted))
        });
        for taken in 0..1000 {
            for _ in 0..20 {
                tokio::task::yield_now().await;
            }
            assert!(made.load(SeqCst) <= taken + 10 + 4 + OWN_BATCHES);
            assert_eq!(number(rows.try_next().await.unwrap().unwrap()), taken);
        }
        assert!(rows.next().await.is_none());
    }

    #[tokio::test]
    async fn an_error_comes_after_the_rows_before_it_and_is_the_end() {
        let made = Arc::default();
        let open = move |morsel| match morsel {
            2 | 3 => exec_err!("morsel {morsel} fails"),
            _ => Ok(batches(5 * morsel..5 * morsel + 5, &made)),
        };
        let mut given: Vec<_> = in_order(9, 4, 1 << 20, open).map_ok(number).collect().await;
        assert!(
            given
                .pop()
                .unwrap()
                .unwrap_err()
                .to_string()
                .contains("morsel 2")
        );
        assert_eq!(
            Vec::from_iter(given.into_iter().flatten()),
            Vec::from_iter(0..10)
        );
    }
}
