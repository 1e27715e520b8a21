//! The operator that stands for a plan on the cluster.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use ballista_core::extension::{SessionConfigExt, SessionConfigHelperExt};
use ballista_core::serde::protobuf::ExecuteQueryParams;
use ballista_core::serde::protobuf::execute_query_params::Query;
use ballista_core::utils::GrpcClientConfig;
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions, UInt64Array};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PhysicalExpr, PlanProperties,
};
use datafusion::prelude::SessionConfig;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use manylane::cluster::{self as engine, Parts, REMOTE_DEVICE};
use uuid::Uuid;

use super::ClusterConnections;
use super::job::CompletedJob;
use super::reports::StatementReports;
use crate::codec;
use crate::common::Plan;
use crate::operators::PartsExec;
use crate::settings::{MAX_MESSAGE_BYTES, TaskOptions};

/// Ballista computes nothing again once a job has succeeded. A result up to this size is therefore fetched whole
/// before any of it is handed on, so that the job can be run again if an executor dies meanwhile.
const MAX_BUFFERED_BYTES: u64 = 256 << 20;

/// The runs of a job that is lost each time, or whose result is.
const ATTEMPTS: usize = 3;

/// The partitions of such a result that are fetched at once.
const FETCHES: usize = 8;

type Batches = BoxStream<'static, Result<RecordBatch>>;

#[derive(Clone)]
pub struct ClusterExec {
    query: Arc<ExecuteQueryParams>,
    config: SessionConfig,
    remote: ClusterConnections,
    statement_reports: Arc<StatementReports>,
    /// Present if the plan writes them. It then gives the number of rows.
    parts: Option<Arc<Parts>>,
    properties: Arc<PlanProperties>,
}

impl ClusterExec {
    pub(super) fn new(
        plan: &Plan,
        config: &SessionConfig,
        remote: ClusterConnections,
        statement_reports: Arc<StatementReports>,
        parts: Option<Arc<Parts>>,
    ) -> Result<Self> {
        let task_options = TaskOptions {
            fuses: engine::fuses(config.options()),
            explains: statement_reports.explains,
        };
        let bytes = codec::encode(plan)?;
        if bytes.len() > MAX_MESSAGE_BYTES {
            return plan_err!(
                "the plan is larger than the limit of {} MB; read fewer files at once",
                MAX_MESSAGE_BYTES >> 20
            );
        }
        let query = ExecuteQueryParams {
            query: Some(Query::PhysicalPlan(bytes)),
            settings: config
                .clone()
                .with_option_extension(task_options)
                .to_key_value_pairs(),
            // An executor keeps a little for each session, and all share its one runtime anyway.
            session_id: "manylane".to_owned(),
            operation_id: Uuid::new_v4().to_string(),
        };
        let count = || {
            Arc::new(Schema::new(vec![Field::new(
                "count",
                DataType::UInt64,
                false,
            )]))
        };
        let properties = PlanProperties::new(
            EquivalenceProperties::new(parts.as_ref().map_or_else(|| plan.schema(), |_| count())),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        Ok(Self {
            query: Arc::new(query),
            config: config.clone(),
            remote,
            statement_reports,
            parts,
            properties: Arc::new(properties),
        })
    }

    async fn rows(&self) -> Result<Batches> {
        let mut attempt = 1;
        loop {
            match self.attempt().await? {
                Ok(rows) => return Ok(rows),
                Err(loss) if attempt == ATTEMPTS => return Err(loss),
                Err(loss) => self.warn(&format!(
                    "{}; the query runs again",
                    manylane::message(&loss)
                )),
            }
            attempt += 1;
        }
    }

    /// The inner error is one that another attempt may not meet.
    async fn attempt(&self) -> Result<Result<Batches>> {
        let job =
            match CompletedJob::run(&self.remote, ExecuteQueryParams::clone(&self.query)).await? {
                Ok(job) => job,
                Err(loss) => return Ok(Err(loss)),
            };
        let reports = job.reports().await?;
        let partitions = job.fetch(&GrpcClientConfig::from(&self.config.ballista_config()));
        let rows = if job.len_bytes() > MAX_BUFFERED_BYTES {
            let release = stream::once(async move { drop(job) }).filter_map(|()| async { None });
            stream::iter(partitions).flatten().chain(release).boxed()
        } else {
            match fetch_all(partitions).await {
                Ok(batches) => stream::iter(batches).map(Ok).boxed(),
                Err(loss) => return Ok(Err(loss)),
            }
        };
        let warnings = reports.iter().flat_map(|report| {
            report
                .warnings
                .iter()
                .map(|warning| (&report.executor, warning))
        });
        for (executor, warning) in BTreeSet::from_iter(warnings) {
            self.warn(&format!("on the executor {executor}: {warning}"));
        }
        self.statement_reports.add(reports);
        Ok(Ok(rows))
    }

    fn warn(&self, warning: &str) {
        engine::warn(self.config.options(), warning);
    }

    async fn output(self) -> Result<Batches> {
        let (rows, schema) = (self.rows().await?, self.schema());
        let Some(parts) = &self.parts else {
            // A task's columns may differ in their metadata, and in whether they admit NULL.
            let relabel = move |batch: Result<RecordBatch>| {
                let (_, columns, rows) = batch?.into_parts();
                let options = RecordBatchOptions::new().with_row_count(Some(rows));
                Ok(RecordBatch::try_new_with_options(
                    schema.clone(),
                    columns,
                    &options,
                )?)
            };
            return Ok(rows.map(relabel).boxed());
        };
        let (batches, mut total) = (rows.try_collect::<Vec<_>>().await?, 0);
        for (attempt, rows) in batches
            .iter()
            .flat_map(PartsExec::attempts)
            .filter(|&(_, rows)| rows > 0)
        {
            parts.choose(attempt);
            total += rows;
        }
        let count = RecordBatch::try_new(schema, vec![Arc::new(UInt64Array::from(vec![total]))])?;
        Ok(stream::iter([Ok(count)]).boxed())
    }
}

async fn fetch_all(partitions: Vec<Batches>) -> Result<Vec<RecordBatch>> {
    let start = |rows: Batches| SpawnedTask::spawn(rows.try_collect::<Vec<_>>()).join_unwind();
    let mut fetches = stream::iter(partitions)
        .map(start)
        .buffered(FETCHES)
        .boxed();
    let mut batches = Vec::new();
    while let Some(fetched) = fetches.next().await {
        batches.extend(fetched.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))??);
    }
    Ok(batches)
}

impl fmt::Debug for ClusterExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl DisplayAs for ClusterExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "ClusterExec: scheduler={}",
            self.remote.scheduler.address
        )
    }
}

impl ExecutionPlan for ClusterExec {
    fn name(&self) -> &str {
        "ClusterExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let rows = self.clone().output().try_flatten_stream();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let metrics = ExecutionPlanMetricsSet::new();
        for (executor, devices) in self.statement_reports.rows_by_executor() {
            for (device, rows) in devices {
                let metric = MetricBuilder::new(&metrics)
                    .with_new_label(REMOTE_DEVICE, format!("{device} at {executor}"));
                metric.global_counter("kernel_rows").add(rows as usize);
            }
        }
        Some(metrics.clone_inner())
    }
}
