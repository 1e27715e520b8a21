//! One task: some partitions of a stage, fused for this executor's devices.

use std::fmt;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use ballista_core::JobId;
use ballista_core::execution_plans::{ShuffleReaderExec, ShuffleWriterExec, SortShuffleWriterExec};
use ballista_core::serde::protobuf::ShuffleWritePartition;
use ballista_executor::execution_engine::{
    DefaultQueryStageExec, ExecutionEngine, QueryStageExecutor, ShuffleWriterVariant,
};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, internal_err};
use datafusion::execution::{SessionState, TaskContext};
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::physical_plan::metrics::{MetricType, MetricsSet};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, Partitioning};
use datafusion::prelude::SessionConfig;
use manylane::cluster as engine;

use crate::common::{Plan, lock};
use crate::operators::{self, TaskOutputExec};
use crate::report::{RemoteError, TaskReport};
use crate::scheduler_client::SchedulerClient;
use crate::settings::TaskOptions;
use crate::upstream::doubled_attempts::{self, ValidFiles};
use crate::upstream::private_connection_pool::ConnectionPool;

/// A task keeps no more warnings than these.
const MAX_WARNINGS: usize = 20;

#[derive(Clone)]
pub struct StageEngine {
    address: String,
    scheduler: SchedulerClient,
    state: Arc<SessionState>,
    connections: Arc<ConnectionPool>,
}

impl StageEngine {
    pub fn new(address: String, scheduler: SchedulerClient, state: SessionState) -> Self {
        Self {
            address,
            scheduler,
            state: Arc::new(state),
            connections: Arc::default(),
        }
    }
}

impl ExecutionEngine for StageEngine {
    fn create_query_stage_exec(
        &self,
        job: JobId,
        stage: usize,
        id: usize,
        outputs: Vec<usize>,
        plan: Plan,
        work_dir: &str,
        _: &SessionConfig,
    ) -> Result<Arc<dyn QueryStageExecutor>> {
        Ok(Arc::new(StageTask {
            engine: self.clone(),
            job,
            stage,
            id,
            outputs,
            plan,
            work_dir: work_dir.to_owned(),
            report: Mutex::default(),
        }))
    }
}

struct StageTask {
    engine: StageEngine,
    job: JobId,
    stage: usize,
    id: usize,
    /// The numbers that its output's partitions have in the stage.
    outputs: Vec<usize>,
    /// A writer of a shuffle, above the stage as the client planned it.
    plan: Plan,
    work_dir: String,
    report: Mutex<TaskReport>,
}

impl StageTask {
    async fn run(&self, context: &TaskContext) -> Result<Vec<ShuffleWritePartition>> {
        let (mut state, mut config) = (
            SessionState::clone(&self.engine.state),
            context.session_config().clone(),
        );
        let options = config.options_mut();
        let task_options = options
            .extensions
            .get::<TaskOptions>()
            .copied()
            .unwrap_or_default();
        let input = self.plan.children()[0].clone();
        // Ballista gives a task one thread for each of its partitions.
        options.execution.target_partitions = input.output_partitioning().partition_count().max(1);
        options.set("datafusion.execution.minimum_parallel_output_files", "1")?;
        let warnings = Arc::new(Mutex::new(Vec::new()));
        let kept = warnings.clone();
        engine::fit_to_task(options, task_options.fuses, move |warning| {
            log::warn!("{warning}");
            let mut kept = lock(&kept);
            kept.push(warning.to_owned());
            kept.truncate(MAX_WARNINGS);
        });
        *state.config_mut() = config;
        let plan = operators::make_runnable(self.connect(input).await?, &state)?;
        let (id, alive) = (doubled_attempts::file_id(self.id, context)?, Arc::new(()));
        let writer = DefaultQueryStageExec::new(self.writer(plan.clone(), id, &alive)?);
        let written = writer.execute_query_stage(id, state.task_ctx()).await?;
        let rows = engine::usage(&plan).rows;
        let mut report = TaskReport {
            stage: self.stage,
            executor: self.engine.address.clone(),
            rows: rows
                .iter()
                .map(|(device, &rows)| (device.to_string(), rows))
                .collect(),
            written_rows: written.iter().map(|part| part.num_rows).sum(),
            written_bytes: written.iter().map(|part| part.num_bytes).sum(),
            warnings: std::mem::take(&mut lock(&warnings)),
            ..TaskReport::default()
        };
        if task_options.explains {
            let shown = DisplayableExecutionPlan::with_metrics(&*plan)
                .set_metric_types(vec![MetricType::Summary]);
            report.plan = shown.indent(false).to_string();
            report.reasons = operators::reasons(&plan, state.config_options());
        }
        *lock(&self.report) = report;
        Ok(written)
    }

    /// `plan`, able to read the rows of earlier stages.
    async fn connect(&self, plan: Plan) -> Result<Plan> {
        let current = ValidFiles::of(&plan, &self.job, &self.engine.scheduler).await?;
        let connect = |node: Plan| match node.downcast_ref::<ShuffleReaderExec>() {
            Some(reader) => {
                let mut reader = reader.with_work_dir(self.work_dir.clone());
                current.drop_others(&mut reader);
                let reader = reader.with_client_pool(self.engine.connections.clone());
                Ok(Transformed::yes(Arc::new(reader) as Plan))
            }
            // It would repartition only this task's rows, and each task would give some of every key.
            None if node.is::<RepartitionExec>()
                && matches!(node.output_partitioning(), Partitioning::Hash(..)) =>
            {
                internal_err!("a stage has an exchange within it")
            }
            None => Ok(Transformed::no(node)),
        };
        Ok(plan.transform_up(connect)?.data)
    }

    fn writer(&self, input: Plan, id: usize, alive: &Arc<()>) -> Result<ShuffleWriterVariant> {
        let input = Arc::new(TaskOutputExec {
            input,
            executor: self.engine.address.clone(),
            compacts: !self.plan.is::<SortShuffleWriterExec>(),
            task: Arc::downgrade(alive),
        });
        let (job, folder, outputs) = (
            self.job.clone(),
            self.work_dir.clone(),
            self.outputs.clone(),
        );
        if let Some(planned) = self.plan.downcast_ref::<SortShuffleWriterExec>() {
            let (keys, config) = (
                planned.shuffle_output_partitioning().clone(),
                planned.config().clone(),
            );
            let writer =
                SortShuffleWriterExec::try_new(job, self.stage, input, folder, keys, config)?;
            Ok(ShuffleWriterVariant::Sort(
                writer
                    .with_task_id(id)
                    .with_global_output_partition_ids(outputs),
            ))
        } else if self.plan.is::<ShuffleWriterExec>() {
            let writer = ShuffleWriterExec::try_new(job, self.stage, input, folder)?;
            Ok(ShuffleWriterVariant::Passthrough(
                writer
                    .with_task_id(id)
                    .with_global_output_partition_ids(outputs),
            ))
        } else {
            internal_err!("a stage cannot end in {}", self.plan.name())
        }
    }
}

#[async_trait]
impl QueryStageExecutor for StageTask {
    async fn execute_query_stage(
        &self,
        _: usize,
        context: Arc<TaskContext>,
    ) -> Result<Vec<ShuffleWritePartition>> {
        (self.run(&context).await).map_err(|error| RemoteError::wrap(error, &self.engine.address))
    }

    fn collect_plan_metrics(&self) -> Vec<MetricsSet> {
        vec![lock(&self.report).to_metrics()]
    }
}

impl fmt::Display for StageTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "task {} of stage {} of job {}",
            self.id, self.stage, self.job
        )
    }
}

impl fmt::Debug for StageTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
