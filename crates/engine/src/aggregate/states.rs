//! Merges the states of the [duplicates](super::duplicates) of some partial groups into the first with their key.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch};
use datafusion::arrow::compute::{filter_record_batch, interleave};
use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateOutputMode};

use super::duplicates::{Duplicate, HashedBatch, is_key_type};
use crate::batch::encoded;

/// Whether the groups of `aggregate` can be merged here, if their `partial` states have this schema.
pub(super) fn can_merge(aggregate: &AggregateExec, partial: &Schema) -> bool {
    let (keys, states) = partial
        .fields()
        .split_at(aggregate.group_expr().expr().len());
    // A few groups with long lists would all be merged by one thread.
    keys.iter().all(|field| is_key_type(field.data_type()))
        && states.iter().all(|field| !field.data_type().is_nested())
        && aggregate
            .aggr_expr()
            .iter()
            .all(|call| call.groups_accumulator_supported())
}

/// Partial groups whose duplicates are known.
pub(super) struct SearchedGroups {
    pub batches: Arc<Vec<HashedBatch>>,
    /// For each task of the search, and each batch.
    pub duplicates: Vec<Vec<Vec<Duplicate>>>,
}

impl SearchedGroups {
    /// The groups that the batch at `index` has first, if any: their keys, and the state or the result of each call.
    pub(super) fn merge(
        &self,
        index: usize,
        calls: &[Arc<AggregateFunctionExpr>],
        output: AggregateOutputMode,
    ) -> Result<Option<RecordBatch>> {
        let (hashed, batches) = (&self.batches[index], &self.batches);
        let is_first = hashed.first_rows();
        let mut groups = vec![0; is_first.len()];
        is_first
            .set_indices()
            .enumerate()
            .for_each(|(group, row)| groups[row] = group);
        let own = filter_record_batch(&hashed.batch, &BooleanArray::new(is_first, None))?;
        let (len, keys) = (own.num_rows(), hashed.key_count());
        // The batches that have its duplicates, and the place of each among those.
        let (mut sources, mut places) = (Vec::new(), vec![usize::MAX; batches.len()]);
        let others = self
            .duplicates
            .iter()
            .flat_map(|found| &found[index])
            .map(|other| {
                let place = &mut places[other.batch as usize];
                if *place == usize::MAX {
                    *place = sources.len();
                    sources.push(&batches[other.batch as usize].batch);
                }
                (
                    (*place, usize::from(other.row)),
                    groups[usize::from(other.first_row)],
                )
            });
        let (rows, targets): (Vec<_>, Vec<_>) = others.unzip();
        if len == 0 || rows.is_empty() && output == AggregateOutputMode::Partial {
            return Ok((len > 0).then_some(own));
        }
        let (mut columns, in_order, mut state) = (
            own.columns()[..keys].to_vec(),
            Vec::from_iter(0..len),
            keys..keys,
        );
        for call in calls {
            state = state.end..state.end + call.state_fields()?.len();
            let mut accumulator = call.create_groups_accumulator()?;
            accumulator.merge_batch(&own.columns()[state.clone()], &in_order, len)?;
            if !rows.is_empty() {
                let gather = |column: usize| {
                    interleave(
                        &Vec::<&dyn Array>::from_iter(
                            sources.iter().map(|it| &**it.column(column)),
                        ),
                        &rows,
                    )
                };
                let states = state
                    .clone()
                    .map(gather)
                    .collect::<Result<Vec<ArrayRef>, _>>()?;
                accumulator.merge_batch(&states, &targets, len)?;
            }
            match output {
                AggregateOutputMode::Partial => columns.extend(accumulator.state(EmitTo::All)?),
                AggregateOutputMode::Final => columns.push(accumulator.evaluate(EmitTo::All)?),
            }
        }
        encoded::batch(columns, len).map(Some)
    }
}
