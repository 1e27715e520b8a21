//! Carries the keys of a join's build side to a pipeline below its probe side.
//!
//! A fused join starts its probe side only once it has read all of its build side. So the keys are whole by
//! the time that they are asked for, and nothing waits.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, internal_datafusion_err, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::memory::MemoryStream;
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties, apply_expression_roots,
};
use futures::TryStreamExt;
use manylane_common::batch::record_batch;
use manylane_common::{ExprRef, Plan, join, lock};

/// Gives the keys that a [`CollectJoinKeysExec`] has seen.
#[derive(Debug)]
struct JoinKeysExec {
    properties: Arc<PlanProperties>,
    collected: Mutex<CollectedKeys>,
}

#[derive(Debug, Default)]
struct CollectedKeys {
    /// Of the build side, once it has started.
    partitions: Option<usize>,
    /// For each of those that has ended.
    keys: BTreeMap<usize, Vec<RecordBatch>>,
}

/// Passes a build side on, and keeps its keys.
#[derive(Clone, Debug)]
struct CollectJoinKeysExec {
    input: Plan,
    keys: Vec<ExprRef>,
    to: Arc<JoinKeysExec>,
}

/// What to put in the place of `build`, and a plan that then gives its `keys`.
pub(crate) fn collect_join_keys(build: Plan, keys: Vec<ExprRef>) -> Result<(Plan, Plan)> {
    let field = |(position, key): (usize, &ExprRef)| {
        Ok(Field::new(
            format!("key{position}"),
            key.data_type(&build.schema())?,
            true,
        ))
    };
    let fields = keys
        .iter()
        .enumerate()
        .map(field)
        .collect::<Result<Vec<_>>>()?;
    let properties = PlanProperties::new(
        EquivalenceProperties::new(Arc::new(Schema::new(fields))),
        Partitioning::UnknownPartitioning(1),
        EmissionType::Incremental,
        Boundedness::Bounded,
    );
    let to = Arc::new(JoinKeysExec {
        properties: Arc::new(properties),
        collected: Mutex::default(),
    });
    let collector = CollectJoinKeysExec {
        input: build,
        keys,
        to: to.clone(),
    };
    Ok((Arc::new(collector), to))
}

impl DisplayAs for CollectJoinKeysExec {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: keys=[{}]", self.name(), join(&self.keys, ", "))
    }
}

impl ExecutionPlan for CollectJoinKeysExec {
    fn name(&self) -> &str {
        "CollectJoinKeysExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(self.keys.clone(), f)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        let input = children.pop();
        Ok(Arc::new(Self {
            input: input
                .ok_or_else(|| internal_datafusion_err!("CollectJoinKeysExec has input"))?,
            ..Self::clone(&self)
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        lock(&self.to.collected).partitions =
            Some(self.input.output_partitioning().partition_count());
        let start = (
            self.clone(),
            self.input.execute(partition, context)?,
            Vec::new(),
        );
        let batches = futures::stream::try_unfold(
            start,
            move |(this, mut input, mut collected)| async move {
                let Some(batch) = input.try_next().await? else {
                    lock(&this.to.collected).keys.insert(partition, collected);
                    return Ok(None);
                };
                let rows = batch.num_rows();
                let keys = this
                    .keys
                    .iter()
                    .map(|key| key.evaluate(&batch)?.into_array(rows));
                collected.push(record_batch(
                    &this.to.schema(),
                    keys.collect::<Result<_>>()?,
                    rows,
                )?);
                Ok(Some((batch, (this, input, collected))))
            },
        );
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    fn statistics_from_inputs(
        &self,
        input: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        Ok(input[0].clone())
    }
}

impl DisplayAs for JoinKeysExec {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for JoinKeysExec {
    fn name(&self) -> &str {
        "JoinKeysExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let CollectedKeys { partitions, keys } = &*lock(&self.collected);
        if *partitions != Some(keys.len()) {
            return internal_err!("the keys of a join were asked for before it was built");
        }
        let batches = keys.values().flatten().cloned().collect();
        Ok(Box::pin(MemoryStream::try_new(
            batches,
            self.schema(),
            None,
        )?))
    }
}
