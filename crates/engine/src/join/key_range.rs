//! The dynamic filter that gives a scan the range of a join's keys.

use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::common::{NullEquality, Result};
use datafusion::functions_aggregate::min_max::{MaxAccumulator, MinAccumulator};
use datafusion::logical_expr::{Accumulator, Operator};
use datafusion::physical_expr::conjunction;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, DynamicFilterPhysicalExpr, lit};
use datafusion::physical_plan::joins::HashJoinExec;
use manylane_common::{ExprRef, Plan};
use manylane_lower::passthrough;

/// A filter on the input that says, once a join has been built, what range its keys have.
#[derive(Clone, Debug)]
pub(crate) struct KeyRangeFilter {
    pub filter: Arc<DynamicFilterPhysicalExpr>,
    /// For each key that is a column of the input, its place among the keys, and that column.
    keys: Vec<(usize, ExprRef)>,
}

impl KeyRangeFilter {
    /// The filter of the join that follows `before`, if it may drop the input's rows early.
    pub(crate) fn new(join: &HashJoinExec, before: &[Plan], input: &Plan) -> Option<Self> {
        let keys = droppable_keys(join, before, input).into_iter();
        let keys = keys.map(|(position, column)| (position, Arc::new(column) as ExprRef));
        let keys: Vec<_> = keys.collect();
        let columns = keys.iter().map(|(_, column)| column.clone()).collect();
        let filter = Arc::new(DynamicFilterPhysicalExpr::new(columns, lit(true)));
        (!keys.is_empty()).then_some(Self { filter, keys })
    }

    /// Gives the filter the ranges of `built`, the build side's keys.
    pub(super) fn publish(&self, built: &[ArrayRef]) -> Result<()> {
        let mut tests = Vec::new();
        for (position, column) in &self.keys {
            let (key, ty) = (&built[*position..=*position], built[*position].data_type());
            let bounds: [(Box<dyn Accumulator>, _); 2] = [
                (Box::new(MinAccumulator::try_new(ty)?), Operator::GtEq),
                (Box::new(MaxAccumulator::try_new(ty)?), Operator::LtEq),
            ];
            for (mut bound, op) in bounds {
                bound.update_batch(key)?;
                let bound = bound.evaluate()?;
                if bound.data_type() == *ty {
                    tests
                        .push(Arc::new(BinaryExpr::new(column.clone(), op, lit(bound))) as ExprRef);
                }
            }
        }
        self.filter.update(conjunction(tests))?;
        self.filter.mark_complete();
        Ok(())
    }
}

/// The keys by which the join that follows `before` may drop the rows of `input` early: the place of each
/// among its keys, and its column there.
pub(crate) fn droppable_keys(
    join: &HashJoinExec,
    before: &[Plan],
    input: &Plan,
) -> Vec<(usize, Column)> {
    let drops_unmatched = join.join_type().on_lr_is_preserved().1 && !join.null_aware;
    if !drops_unmatched || join.null_equality() == NullEquality::NullEqualsNull {
        return Vec::new();
    }
    let (schema, origins) = (
        input.schema(),
        (!before.is_empty()).then(|| passthrough(before)),
    );
    let keys = join
        .on()
        .iter()
        .enumerate()
        .filter_map(|(position, (built, probed))| {
            let index = probed.downcast_ref::<Column>()?.index();
            let (0, index) = origins
                .as_ref()
                .map_or(Some((0, index)), |all| *all.get(index)?)?
            else {
                return None;
            };
            let field = schema.field(index);
            let is_alike = built.data_type(&join.left().schema()).ok()? == *field.data_type();
            // DataFusion orders NaN and zeros by their signs, and finds columns by their names.
            let is_fit =
                is_alike && !field.data_type().is_floating() && is_named_once(input, index);
            is_fit.then(|| (position, Column::new(field.name(), index)))
        });
    keys.collect()
}

/// Whether DataFusion finds the column at `index` by its name, which gives the first of that name.
pub(crate) fn is_named_once(plan: &Plan, index: usize) -> bool {
    let schema = plan.schema();
    schema.index_of(schema.field(index).name()).ok() == Some(index)
}
