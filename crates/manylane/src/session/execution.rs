//! A statement that has started: its rows, and what it cost.

use std::collections::BTreeSet;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_plan::ExecutionPlan;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use manylane_common::Plan;
use manylane_engine::{FusedExec, Usage, all_operators, is_unfused, usage_of};

use crate::remote::REMOTE_DEVICE;
use crate::verify::Agreement;

/// A stream of a statement's rows. Dropping it cancels the statement.
pub struct Execution {
    pub(super) schema: Option<SchemaRef>,
    pub(super) rows: BoxStream<'static, Result<RecordBatch>>,
    pub(super) plan: Option<Plan>,
    pub(super) agreement: Option<Agreement>,
    pub(super) written_rows: Option<u64>,
}

impl Execution {
    /// A statement that has ended and has no result.
    pub(super) fn finished(plan: Option<Plan>, agreement: Option<Agreement>) -> Self {
        Self {
            schema: None,
            rows: futures::stream::empty().boxed(),
            plan,
            agreement,
            written_rows: None,
        }
    }

    /// A statement that has ended, with these rows.
    pub(super) fn of_rows(
        schema: SchemaRef,
        batches: Vec<RecordBatch>,
        plan: Option<Plan>,
        agreement: Option<Agreement>,
    ) -> Self {
        Self {
            schema: Some(schema),
            rows: futures::stream::iter(batches).map(Ok).boxed(),
            plan,
            agreement,
            written_rows: None,
        }
    }

    /// The columns of the result. A statement such as `COPY` or `SET` has none, and has already ended.
    pub fn schema(&self) -> Option<&SchemaRef> {
        self.schema.as_ref()
    }

    /// The plan that runs, if the statement needs one.
    pub fn plan(&self) -> Option<&Arc<dyn ExecutionPlan>> {
        self.plan.as_ref()
    }

    /// If the statement changes a table, a function or a file, the rows that it wrote or removed, or zero.
    pub fn written_rows(&self) -> Option<u64> {
        self.written_rows
    }

    pub(super) fn having_written(self, written_rows: Option<u64>) -> Self {
        Self {
            written_rows,
            ..self
        }
    }

    /// What [`Session::verify`](crate::Session::verify) found, if the statement has a query.
    pub fn agreement(&self) -> Option<Agreement> {
        self.agreement
    }

    /// The fused pipelines of the plan.
    pub fn pipelines(&self) -> impl Iterator<Item = &FusedExec> {
        self.nodes().filter_map(|node| node.downcast_ref())
    }

    /// What the devices have done so far, over all pipelines, sorts and windows.
    pub fn usage(&self) -> Usage {
        let mut total = Usage::default();
        (self.nodes().filter_map(usage_of)).for_each(|usage| total.add(&usage));
        total
    }

    /// The devices of other machines that have run kernels for it.
    #[doc(hidden)]
    pub fn remote_devices(&self) -> BTreeSet<String> {
        let sets: Vec<_> = self.nodes().filter_map(|node| node.metrics()).collect();
        let labels = sets
            .iter()
            .flat_map(|set| set.iter())
            .flat_map(|metric| metric.labels());
        let devices = labels.filter(|label| label.name() == REMOTE_DEVICE);
        devices.map(|label| label.value().to_owned()).collect()
    }

    /// The name of the operator that has taken longest outside kernels, with its time summed over
    /// threads. A scan of files counts, for its decoding.
    pub fn costliest_unfused(&self) -> Option<(&str, Duration)> {
        let costs = self
            .nodes()
            .filter(|node| is_unfused(node))
            .filter_map(|node| {
                let metrics = node.metrics()?;
                let decoding = metrics
                    .sum_by_name("time_elapsed_processing")
                    .map(|time| time.as_usize());
                let nanos = metrics.elapsed_compute().max(decoding)?;
                Some((node.name(), Duration::from_nanos(nanos as u64)))
            });
        costs
            .filter(|(_, time)| *time >= Duration::from_micros(1))
            .max_by_key(|&(_, time)| time)
    }

    fn nodes(&self) -> impl Iterator<Item = &Plan> {
        self.plan.iter().flat_map(all_operators)
    }
}

impl Stream for Execution {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.rows.poll_next_unpin(context)
    }
}

impl std::fmt::Debug for Execution {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Execution")
            .field("schema", &self.schema)
            .finish_non_exhaustive()
    }
}
