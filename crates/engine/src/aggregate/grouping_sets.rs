//! [`GroupingSetsExec`], which makes the partial groups of `ROLLUP`, `CUBE` and `GROUPING SETS` from the finest.
//!
//! A kernel groups each row once, by all keys. Each partition then merges each set from the smallest that it has
//! made which has all of that set's keys. The final stage merges the partitions, with NULL for the keys left out.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, new_null_array};
use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, ScalarValue};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::aggregates::{
    AggregateExec, AggregateOutputMode, PhysicalGroupBy, evaluate_group_by,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use futures::{StreamExt, TryStreamExt};
use manylane_common::batch::{Batches, record_batch};
use manylane_common::memory::share_of_limit;
use manylane_common::{ExprRef, Plan};

use super::duplicates::{self, BUCKETS, HashedBatch, MAX_BATCH_ROWS, slice_bytes};
use super::states::{SearchedGroups, can_merge};
use crate::batch::encoded::{self, slices};
use crate::plan::only_child;

/// The finest groups are taken this much at a time, and together within this part of a limit on memory.
const MAX_CHUNK_BYTES: usize = 256 << 20;
const PARTS_OF_LIMIT: usize = 4;

#[derive(Clone, Debug)]
pub(crate) struct GroupingSetsExec {
    input: Plan,
    /// On the columns of `input`.
    sets: Arc<PhysicalGroupBy>,
    calls: Vec<Arc<AggregateFunctionExpr>>,
    /// If not, each of the finest groups counts as a partial group of every set.
    can_merge: bool,
    properties: Arc<PlanProperties>,
}

impl GroupingSetsExec {
    /// In place of `partial`, given the `finest` groups of its input.
    pub(crate) fn new(partial: &AggregateExec, finest: Plan) -> Self {
        let sets = partial.group_expr();
        let keys = sets.expr().iter().enumerate();
        let keys = keys.map(|(index, (_, name))| {
            (Arc::new(Column::new(name, index)) as ExprRef, name.clone())
        });
        Self {
            sets: Arc::new(PhysicalGroupBy::new(
                keys.collect(),
                sets.null_expr().to_vec(),
                sets.groups().to_vec(),
                true,
            )),
            calls: partial.aggr_expr().to_vec(),
            can_merge: can_merge(partial, &finest.schema()),
            properties: properties(EquivalenceProperties::new(partial.schema()), &finest),
            input: finest,
        }
    }

    /// For each set, which keys it leaves out.
    pub(crate) fn sets(&self) -> &[Vec<bool>] {
        self.sets.groups()
    }

    /// For each set, the number that tells it from the others in the final stage, as one row.
    fn ids(&self) -> Result<Vec<ScalarValue>> {
        let schema = self.input.schema();
        let row = encoded::batch(
            schema
                .fields()
                .iter()
                .map(|it| new_null_array(it.data_type(), 1))
                .collect(),
            1,
        )?;
        let id = |keys: Vec<ArrayRef>| ScalarValue::try_from_array(&keys[keys.len() - 1], 0);
        evaluate_group_by(&self.sets, &row)?
            .into_iter()
            .map(id)
            .collect()
    }

    /// `groups` as the final stage takes them. They have only the keys of the `set` with this `id`.
    fn padded(&self, groups: &RecordBatch, set: &[bool], id: &ScalarValue) -> Result<RecordBatch> {
        let (schema, rows, mut own) = (
            self.schema(),
            groups.num_rows(),
            groups.columns().iter().cloned(),
        );
        let key = |(is_left_out, field): (&bool, &FieldRef)| match is_left_out {
            true => Some(new_null_array(field.data_type(), rows)),
            false => own.next(),
        };
        let mut columns = Vec::from_iter(set.iter().zip(schema.fields()).filter_map(key));
        columns.push(id.to_array_of_size(rows)?);
        columns.extend(own);
        record_batch(&schema, columns, rows)
    }

    /// The groups of `set`, from `groups` that have only the keys of the `finer` set.
    fn coarsen(
        &self,
        groups: &[RecordBatch],
        finer: &[bool],
        set: &[bool],
    ) -> Result<Vec<RecordBatch>> {
        let keys = finer
            .iter()
            .zip(set)
            .filter(|(is_left_out, _)| !**is_left_out);
        let is_dropped = Vec::from_iter(keys.map(|(_, is_left_out)| *is_left_out));
        let project = |batch: &RecordBatch| {
            let kept = (0..batch.num_columns()).filter(|&it| is_dropped.get(it) != Some(&true));
            Ok(batch.project(&Vec::from_iter(kept))?)
        };
        if finer == set || !self.can_merge {
            return groups.iter().map(project).collect();
        }
        let count = set.iter().filter(|is_left_out| !**is_left_out).count();
        let batches = Arc::new(
            groups
                .iter()
                .map(|it| HashedBatch::new(project(it)?, count))
                .collect::<Result<Vec<_>>>()?,
        );
        let searched = SearchedGroups {
            duplicates: vec![duplicates::find(&batches, 0..BUCKETS)],
            batches,
        };
        let merged = (0..groups.len())
            .map(|index| searched.merge(index, &self.calls, AggregateOutputMode::Partial));
        merged.filter_map(Result::transpose).collect()
    }

    /// The partial groups of each set in turn, from some of the `finest`.
    fn expand(
        self,
        finest: Vec<RecordBatch>,
    ) -> Result<impl Iterator<Item = Result<Vec<RecordBatch>>>> {
        let mut sets = Vec::from_iter(self.sets().iter().cloned().zip(self.ids()?));
        // Each then follows a set that has its keys, and as a rule the one with the fewest others.
        sets.sort_by(|a, b| a.0.cmp(&b.0));
        // Each of these has the keys of the next.
        let mut finer = vec![(vec![false; self.sets.expr().len()], finest)];
        Ok(sets.into_iter().map(move |(set, id)| {
            while finer
                .pop_if(|(own, _)| own.iter().zip(&set).any(|(own, other)| own > other))
                .is_some()
            {}
            let (from, groups) = &finer[finer.len() - 1];
            let groups = self.coarsen(groups, from, &set)?;
            let padded = groups.iter().map(|it| self.padded(it, &set, &id)).collect();
            finer.push((set, groups));
            padded
        }))
    }

    /// A state of no rows for each set without keys, which has its group even if there are none.
    fn empty_totals(&self) -> Result<Vec<RecordBatch>> {
        let (schema, mut columns) = (self.input.schema(), Vec::new());
        for call in &self.calls {
            for value in call.create_accumulator()?.state()? {
                let ty = schema
                    .field(self.sets.expr().len() + columns.len())
                    .data_type();
                columns.push(value.cast_to(ty)?.to_array()?);
            }
        }
        let (row, sets) = (
            encoded::batch(columns, 1)?,
            self.sets().iter().zip(self.ids()?),
        );
        (sets.filter(|(set, _)| !set.contains(&false)))
            .map(|(set, id)| self.padded(&row, set, &id))
            .collect()
    }
}

fn properties(equivalences: EquivalenceProperties, input: &Plan) -> Arc<PlanProperties> {
    let partitioning =
        Partitioning::UnknownPartitioning(input.output_partitioning().partition_count());
    Arc::new(PlanProperties::new(
        equivalences,
        partitioning,
        input.pipeline_behavior(),
        input.boundedness(),
    ))
}

impl DisplayAs for GroupingSetsExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if format != DisplayFormatType::TreeRender {
            write!(f, "{}: ", self.name())?;
        }
        write!(f, "sets={}", self.sets().len())
    }
}

impl ExecutionPlan for GroupingSetsExec {
    fn name(&self) -> &str {
        "GroupingSetsExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let input = only_child(children)?;
        Ok(Arc::new(Self {
            properties: properties(self.properties.eq_properties.clone(), &input),
            input,
            ..Self::clone(&self)
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (this, totals) = (self.clone(), (partition == 0).then(|| self.empty_totals()));
        // At most one set for each key is held beside the finest.
        let room = share_of_limit(
            &context,
            PARTS_OF_LIMIT
                * (1 + self.sets.expr().len())
                * self.input.output_partitioning().partition_count(),
        );
        let finest = self
            .input
            .execute(partition, context)?
            .map_ok(|it| futures::stream::iter(slices(it, MAX_BATCH_ROWS)).map(Ok));
        let chunks = futures::stream::try_unfold(
            finest.try_flatten().fuse().boxed() as Batches,
            move |mut finest| async move {
                let (mut chunk, mut len_bytes) = (Vec::new(), 0);
                while len_bytes < room.min(MAX_CHUNK_BYTES)
                    && let Some(batch) = finest.try_next().await?
                {
                    len_bytes += slice_bytes(&batch);
                    chunk.push(batch);
                }
                Result::<_>::Ok((!chunk.is_empty()).then_some((chunk, finest)))
            },
        );
        let sets = chunks
            .map(move |chunk| this.clone().expand(chunk?).map(futures::stream::iter))
            .try_flatten();
        let batches = sets
            .chain(futures::stream::iter(totals))
            .map_ok(|all| futures::stream::iter(all).map(Ok));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches.try_flatten(),
        )))
    }
}
