//! Estimates each operator of a physical plan from those of its inputs.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::{JoinSide, JoinType};
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};
use manylane_common::{ExprRef, Plan};

use super::cost::{GROUP_COST, SORT_COST, join_cost};
use super::estimate::{ColumnEstimate, Estimate, SCAN_COST, distinct};
use super::selectivity::{JoinKeys, filter};
use crate::aggregate::grouping_sets::GroupingSetsExec;
use crate::aggregate::merge::MergeGroupsExec;
use crate::pipeline::FusedExec;
use crate::plan::window_functions;
use crate::shared::SharedScanExec;

/// An anti join is taken to keep at least this share of its rows, since few keys are matched as fully as it seems.
const MIN_UNMATCHED: f64 = 0.1;

/// Remembers each operator by its address, and keeps it alive for that.
#[derive(Default)]
pub(super) struct Estimator(HashMap<usize, (Plan, Estimate)>);

/// The rows of a join of the type `kind`, for each of its `left` side, if it has so many `matches` for each and this
/// share has any. The right side's unmatched rows come on top.
pub(super) fn rows_per_left(kind: JoinType, matches: f64, matched: f64) -> f64 {
    match kind {
        JoinType::Inner => matches,
        JoinType::LeftSemi => matched,
        JoinType::LeftAnti => (1.0 - matched).max(MIN_UNMATCHED),
        JoinType::LeftMark => 1.0,
        _ => (matches + 1.0 - matched).max(1.0),
    }
}

impl Estimator {
    pub(super) fn of(&mut self, plan: &Plan) -> Estimate {
        let address = Arc::as_ptr(plan).cast::<()>().addr();
        if let Some((_, known)) = self.0.get(&address) {
            return known.clone();
        }
        let mut estimate = self.compute(plan);
        if let Some(fetch) = plan.fetch().filter(|&fetch| (fetch as f64) < estimate.rows) {
            estimate = estimate.with_rows(fetch as f64);
        }
        self.0.insert(address, (plan.clone(), estimate.clone()));
        estimate
    }

    fn compute(&mut self, plan: &Plan) -> Estimate {
        let (children, width) = (plan.children(), plan.schema().fields().len());
        if let Some(fused) = plan.downcast_ref::<FusedExec>() {
            self.of(fused.top())
        } else if let Some(shared) = plan.downcast_ref::<SharedScanExec>() {
            let rows = self.of(shared.definition()).project(Some(shared.columns()));
            Estimate {
                cost: rows.rows * SCAN_COST,
                ..rows
            }
        } else if children.is_empty() {
            Estimate::of_scan(plan)
        } else if let Some(own) = plan.downcast_ref::<FilterExec>() {
            filter(self.of(own.input()), own.predicate()).project(own.projection().as_deref())
        } else if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
            let input = self.of(projection.input());
            let columns = projection
                .expr()
                .iter()
                .map(|item| input.of_expr(&item.expr))
                .collect();
            Estimate { columns, ..input }
        } else if let Some(aggregate) = plan.downcast_ref::<AggregateExec>() {
            self.aggregate(aggregate, children[0], width)
        } else if let Some(merge) = plan.downcast_ref::<MergeGroupsExec>() {
            self.aggregate(merge.aggregate(), children[0], width)
        } else if let Some(sets) = plan.downcast_ref::<GroupingSetsExec>() {
            let input = self.of(children[0]);
            Estimate::opaque(
                grouping_set_rows(&input.columns, input.rows, sets.sets()),
                input.cost,
                width,
            )
        } else if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
            let joined = self.join(&children, *join.join_type(), join.on(), join.filter());
            joined.project(join.projection.as_deref())
        } else if let Some(join) = plan.downcast_ref::<NestedLoopJoinExec>() {
            let joined = self.join(&children, *join.join_type(), &[], join.filter());
            joined.project(join.projection().as_deref())
        } else if plan.is::<CrossJoinExec>() {
            self.join(&children, JoinType::Inner, &[], None)
        } else if plan.is::<UnionExec>() || plan.is::<InterleaveExec>() {
            let mut parts = Vec::from_iter(children.iter().map(|child| self.of(child)));
            let (rows, cost) = (
                parts.iter().map(|it| it.rows).sum(),
                parts.iter().map(|it| it.cost).sum(),
            );
            // The largest part stands for all.
            parts.sort_by(|a, b| b.rows.total_cmp(&a.rows));
            let mut columns = parts[0].columns.clone();
            for (index, column) in columns.iter_mut().enumerate() {
                column.most_distinct = parts.iter().map(|it| it.columns[index].most_distinct).sum();
            }
            Estimate {
                rows,
                cost,
                columns,
            }
        } else {
            let mut input = self.of(children[0]);
            input.cost += children[1..]
                .iter()
                .map(|child| self.of(child).cost)
                .sum::<f64>();
            let schema = children[0].schema();
            if !plan.schema().fields().starts_with(schema.fields()) {
                return Estimate::opaque(input.rows, input.cost, width);
            }
            // As a window does, or all that only moves rows.
            input
                .columns
                .resize(width, ColumnEstimate::computed(input.rows));
            if width > schema.fields().len() || window_functions(plan).is_some() {
                input.cost += input.rows * SORT_COST;
            }
            input
        }
    }

    fn aggregate(&mut self, aggregate: &AggregateExec, input: &Plan, width: usize) -> Estimate {
        let (input, keys) = (self.of(input), aggregate.group_expr());
        let mut columns = Vec::from_iter(keys.expr().iter().map(|(key, _)| input.of_expr(key)));
        let (rows, cost) = match aggregate.mode().input_mode() {
            AggregateInputMode::Partial => (input.rows, input.rows * GROUP_COST),
            _ if keys.has_grouping_set() => (
                grouping_set_rows(&columns, input.rows, keys.groups()),
                input.rows * GROUP_COST,
            ),
            _ => (
                groups(&Vec::from_iter(&columns), input.rows),
                input.rows * SCAN_COST * width as f64,
            ),
        };
        columns.resize(width, ColumnEstimate::computed(rows));
        Estimate {
            rows,
            cost: input.cost + cost,
            columns,
        }
        .with_rows(rows)
    }

    fn join(
        &mut self,
        sides: &[&Plan],
        kind: JoinType,
        on: &[(ExprRef, ExprRef)],
        residual: Option<&JoinFilter>,
    ) -> Estimate {
        use JoinType as J;
        let (left, right) = (self.of(sides[0]), self.of(sides[1]));
        let built = JoinKeys::of(&left, on.iter().map(|key| &key.0));
        let probed = JoinKeys::of(&right, on.iter().map(|key| &key.1));
        let passing = residual.map_or(1.0, |residual| residual_share(residual, &left, &right));
        let pairs = left.rows * right.rows * built.selectivity(&probed) * passing;
        let of_side = |kind, own: &JoinKeys, other: &JoinKeys| {
            let matches = pairs / own.rows.max(0.5);
            own.rows * rows_per_left(kind, matches, own.matched_share(other).min(matches))
        };
        let rows = match kind {
            J::Inner => pairs,
            J::Left | J::LeftSemi | J::LeftAnti | J::LeftMark => of_side(kind, &built, &probed),
            J::Full => of_side(J::Left, &built, &probed) + of_side(J::LeftAnti, &probed, &built),
            _ => of_side(kind.swap(), &probed, &built),
        };
        let cost =
            left.cost + right.cost + join_cost((left.rows, left.columns.len()), right.rows, rows);
        let mark = vec![ColumnEstimate::computed(2.0)];
        let padded =
            |columns: Vec<_>| Vec::from_iter(columns.into_iter().map(ColumnEstimate::padded));
        let columns = match kind {
            J::LeftSemi | J::LeftAnti => left.columns,
            J::RightSemi | J::RightAnti => right.columns,
            J::LeftMark => [left.columns, mark].concat(),
            J::RightMark => [right.columns, mark].concat(),
            J::Inner => [left.columns, right.columns].concat(),
            J::Left => [left.columns, padded(right.columns)].concat(),
            J::Right => [padded(left.columns), right.columns].concat(),
            J::Full => padded([left.columns, right.columns].concat()),
        };
        Estimate {
            rows,
            cost,
            columns,
        }
        .with_rows(rows)
    }
}

/// The share of the pairs of `left` and `right` that pass `residual`.
fn residual_share(residual: &JoinFilter, left: &Estimate, right: &Estimate) -> f64 {
    let columns = residual
        .column_indices()
        .iter()
        .map(|column| match column.side {
            JoinSide::Left => left.columns[column.index].clone(),
            _ => right.columns[column.index].clone(),
        });
    share(columns.collect(), residual.expression())
}

/// The share of rows with these `columns` that pass `condition`.
pub(super) fn share(columns: Vec<ColumnEstimate>, condition: &ExprRef) -> f64 {
    const MANY: f64 = 1e12;
    filter(
        Estimate {
            rows: MANY,
            cost: 0.0,
            columns,
        },
        condition,
    )
    .rows
        / MANY
}

/// The groups that so many `rows` make, if each takes any combination of the `keys`.
fn groups(keys: &[&ColumnEstimate], rows: f64) -> f64 {
    match distinct(keys, f64::INFINITY) {
        _ if keys.is_empty() => 1.0,
        all if all >= rows * 0.99 && all <= rows * 1.01 => rows,
        all => -all * (-rows / all).exp_m1(),
    }
}

/// Each of `sets` says which of `keys` it leaves out.
fn grouping_set_rows(keys: &[ColumnEstimate], rows: f64, sets: &[Vec<bool>]) -> f64 {
    /// A cube has thousands, so these first stand for all.
    const COUNTED_SETS: usize = 16;
    let of_set = |set: &Vec<bool>| {
        let kept = keys
            .iter()
            .zip(set)
            .filter(|(_, is_left_out)| !**is_left_out);
        groups(&Vec::from_iter(kept.map(|(key, _)| key)), rows)
    };
    sets.iter().take(COUNTED_SETS).map(of_set).sum::<f64>()
        * sets.len().div_ceil(COUNTED_SETS) as f64
}
