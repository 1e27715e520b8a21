//! One partition's morsels under way, and the workers that have them.
//!
//! The CPU's morsels run here, a batch at a time. A GPU's morsel is a *GPU task*: it runs on a thread that
//! may block, while this one reads and computes what follows. Output leaves in the order of the input, so
//! what finishes behind a task in flight waits in a reorder buffer of at most `window_bytes`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result, internal_err};
use datafusion::physical_plan::metrics::Time;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use manylane_common::batch::batch_bytes;
use manylane_placement::{DeviceId, Permit};

use super::dispatcher::{Assignment, Dispatcher, MorselReport};
use super::runner::FallbackReason;
use super::source::MorselSource;
use super::worker::{MorselWork, PipelineSpec, Worker};

/// A GPU task returns after this long even if its morsel is not done, so that it can be cancelled.
const MAX_TASK_TIME: Duration = Duration::from_millis(100);

/// What a partition does next.
pub(super) enum DriverStep {
    Rows(Vec<RecordBatch>),
    /// This row of the input fails.
    RowFailed(RecordBatch, Arc<PipelineSpec>),
    InputFailed(DataFusionError),
    Ended,
}

/// A morsel with its worker.
struct MorselTask {
    worker: Box<Worker>,
    work: MorselWork,
    /// The device that was given the morsel, although the CPU may have taken over.
    device: DeviceId,
    /// The time that it has run.
    time: Duration,
}

/// A morsel whose output has not all left.
#[derive(Default)]
struct QueuedMorsel {
    output: Vec<RecordBatch>,
    /// What `output` takes of the reorder buffer.
    len_bytes: usize,
    state: MorselState,
}

#[derive(Default)]
enum MorselState {
    InFlight,
    /// It has more to give.
    Paused(MorselTask),
    Failed(RecordBatch),
    #[default]
    Done,
}

/// A GPU task that has returned: the number of its morsel, the task, its output, and the morsels that shared
/// its GPU.
struct Completion(usize, MorselTask, Result<Vec<RecordBatch>>, usize);

pub(super) struct PipelineDriver {
    spec: Arc<PipelineSpec>,
    source: MorselSource,
    dispatcher: Dispatcher,
    #[expect(
        clippy::vec_box,
        reason = "a worker is large, and moves for each batch"
    )]
    idle: Vec<Box<Worker>>,
    queue: VecDeque<QueuedMorsel>,
    /// The number of the first of `queue`.
    first_number: usize,
    gpu_tasks: FuturesUnordered<SpawnedTask<Completion>>,
    /// The output that waits behind another morsel.
    waiting_bytes: usize,
    compute_time: Time,
}

impl PipelineDriver {
    pub(super) fn new(
        spec: PipelineSpec,
        source: MorselSource,
        mut dispatcher: Dispatcher,
        compute_time: Time,
    ) -> Result<Self> {
        let (spec, mut idle) = (Arc::new(spec), Vec::new());
        if source.has_more() && dispatcher.is_adaptive() {
            let mut worker = Worker::new(&spec, DeviceId::CPU, Default::default());
            dispatcher.begin(worker.first_lowering()?);
            idle.push(Box::new(worker));
        }
        Ok(Self {
            spec,
            source,
            dispatcher,
            idle,
            queue: VecDeque::new(),
            first_number: 0,
            gpu_tasks: FuturesUnordered::new(),
            waiting_bytes: 0,
            compute_time,
        })
    }

    /// Takes up another partition, once its last has ended. Its kernels stay compiled.
    pub(super) fn restart(self, source: MorselSource, compute_time: Time) -> Self {
        Self {
            source,
            compute_time,
            ..self
        }
    }

    /// Hands on the first morsel's output, or does one piece of work, or waits for a GPU task.
    pub(super) async fn step(&mut self) -> Result<DriverStep> {
        while !self.gpu_tasks.is_empty()
            && let Some(Some(completion)) = self.gpu_tasks.next().now_or_never()
        {
            self.complete(completion)?;
        }
        if let Some(queued) = self
            .queue
            .front_mut()
            .filter(|queued| !queued.output.is_empty())
        {
            self.waiting_bytes -= std::mem::take(&mut queued.len_bytes);
            return Ok(DriverStep::Rows(std::mem::take(&mut queued.output)));
        }
        let has_ended = |queued: &mut QueuedMorsel| {
            matches!(queued.state, MorselState::Done | MorselState::Failed(_))
        };
        if let Some(queued) = self.queue.pop_front_if(has_ended) {
            self.first_number += 1;
            return Ok(match queued.state {
                MorselState::Failed(row) => DriverStep::RowFailed(row, self.spec.clone()),
                _ => DriverStep::Rows(Vec::new()),
            });
        }
        let has_room = self.waiting_bytes < self.dispatcher.window_bytes;
        let paused = self
            .queue
            .iter()
            .position(|queued| matches!(queued.state, MorselState::Paused(_)));
        let takes_more = has_room && (self.source.gathers || self.queue.is_empty());
        if let Some(index) = paused.filter(|&index| index == 0 || has_room) {
            if let MorselState::Paused(task) = std::mem::take(&mut self.queue[index].state) {
                let permit = self.dispatcher.resume(task.worker.runner.device);
                self.run(index, task, permit)?;
            }
        } else if self.source.has_more()
            && takes_more
            && let Some(assignment) = self.dispatcher.next(self.source.location())
        {
            self.start(assignment).await?;
        } else {
            let Some(completion) = self.gpu_tasks.next().await else {
                if self.source.has_more() || !self.queue.is_empty() {
                    return internal_err!("no device takes a partition's remaining rows");
                }
                return Ok(self
                    .source
                    .error
                    .take()
                    .map_or(DriverStep::Ended, DriverStep::InputFailed));
            };
            self.complete(completion)?;
        }
        Ok(DriverStep::Rows(Vec::new()))
    }

    /// What comes out once the input has ended.
    pub(super) fn finish(self) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        Worker::finish(
            self.idle.into_iter().map(|worker| *worker).collect(),
            &self.spec,
        )
    }

    async fn start(&mut self, Assignment { device, size }: Assignment) -> Result<()> {
        let work = self.source.gather(size, device != DeviceId::CPU).await;
        let permit = self.dispatcher.submit(device, work.rows());
        if work.batches.is_empty() {
            return Ok(());
        }
        let known = self
            .idle
            .iter()
            .position(|worker| worker.runner.device == device);
        let worker = match known {
            Some(index) => self.idle.remove(index),
            None => Box::new(Worker::new(&self.spec, device, self.dispatcher.observed())),
        };
        let task = MorselTask {
            worker,
            work,
            device,
            time: Duration::ZERO,
        };
        // The CPU's output can follow that of a morsel that is done.
        let last = self.queue.back().filter(|_| device == DeviceId::CPU);
        if !last.is_some_and(|queued| matches!(queued.state, MorselState::Done)) {
            self.queue.push_back(QueuedMorsel::default());
        }
        self.run(self.queue.len() - 1, task, permit)
    }

    /// Takes the morsel at `index` further: as a GPU task if it has a `permit`, and otherwise here.
    fn run(&mut self, index: usize, mut task: MorselTask, permit: Option<Permit>) -> Result<()> {
        let Some(permit) = permit else {
            let output = task.run(&self.compute_time)?;
            return self.record(index, task, output, 1);
        };
        let (number, window_bytes) = (self.first_number + index, self.dispatcher.window_bytes);
        let compute_time = self.compute_time.clone();
        self.queue[index].state = MorselState::InFlight;
        self.gpu_tasks.push(SpawnedTask::spawn_blocking(move || {
            let tasks_in_flight = permit.tasks_in_flight();
            let output = task.run_in_flight(window_bytes, &compute_time);
            Completion(number, task, output, tasks_in_flight)
        }));
        Ok(())
    }

    fn complete(&mut self, completion: Result<Completion, tokio::task::JoinError>) -> Result<()> {
        let Completion(number, task, output, tasks_in_flight) =
            completion.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?;
        self.record(number - self.first_number, task, output?, tasks_in_flight)
    }

    fn record(
        &mut self,
        index: usize,
        mut task: MorselTask,
        mut output: Vec<RecordBatch>,
        tasks_in_flight: usize,
    ) -> Result<()> {
        output.retain(|batch| batch.num_rows() > 0);
        let queued = &mut self.queue[index];
        if index > 0 {
            let len_bytes: usize = output.iter().map(batch_bytes).sum();
            queued.len_bytes += len_bytes;
            self.waiting_bytes += len_bytes;
        }
        queued.output.append(&mut output);
        match task.worker.runner.fallback.take() {
            Some(FallbackReason::Error(error)) => self.dispatcher.fail(task.device, &error),
            Some(FallbackReason::NotCompiled) => self
                .dispatcher
                .postpone(task.device, task.worker.sample(&task.work)),
            None => {}
        }
        if !task.worker.has_done(&task.work) {
            queued.state = MorselState::Paused(task);
            return Ok(());
        }
        queued.state = match task.work.failed_row {
            Some(row) => {
                self.source.close();
                MorselState::Failed(self.source.row(&task.work, row)?)
            }
            None => MorselState::Done,
        };
        let runner = &mut task.worker.runner;
        let report = MorselReport {
            device: task.device,
            is_whole: runner.device == task.device,
            rows: task.work.rows(),
            time: task
                .time
                .saturating_sub(std::mem::take(&mut runner.compile_time)),
            copied_bytes: std::mem::take(&mut runner.copied_bytes),
            tasks_in_flight,
        };
        self.dispatcher
            .complete(&report, || task.worker.sample(&task.work));
        self.idle.push(task.worker);
        Ok(())
    }
}

impl MorselTask {
    fn run(&mut self, compute_time: &Time) -> Result<Vec<RecordBatch>> {
        let started = Instant::now();
        let output = self.worker.run(&mut self.work);
        let elapsed = started.elapsed();
        self.time += elapsed;
        compute_time.add_duration(elapsed);
        output
    }

    /// Runs until the morsel is done, or has given `max_bytes`, or has taken long.
    fn run_in_flight(&mut self, max_bytes: usize, compute_time: &Time) -> Result<Vec<RecordBatch>> {
        let (mut output, mut len_bytes, end) = (Vec::new(), 0, self.time + MAX_TASK_TIME);
        loop {
            let batches = self.run(compute_time)?;
            len_bytes += batches.iter().map(batch_bytes).sum::<usize>();
            output.extend(batches);
            if self.worker.has_done(&self.work) || len_bytes >= max_bytes || self.time >= end {
                return Ok(output);
            }
        }
    }
}
