//! The rule that sends the keys of each fused join to the scans whose rows it would drop (sideways information passing).
//!
//! A filter follows its column down through projections, unions, joins and the keys of aggregates, and crosses to the
//! columns that an inner or semi join makes equal to it. Nothing waits for it, since a pipeline starts its input only
//! once its joins are built. The exception is a large build side that the keys of a small one can filter.
//!
//! It never goes to a side that an outer join pads with NULLs, nor below a limit or a window. A scan may apply it to
//! some rows only, so an aggregate that it passes applies it again, and no group with a part of its rows goes on.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::config::ConfigOptions;
use datafusion::datasource::physical_plan::FileSource;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::conjunction;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::union::UnionExec;
use manylane_common::scan::{file_scan, parquet_source, set_source};
use manylane_common::{ExprRef, Plan};

use super::estimator::Estimator;
use super::selectivity::JoinKeys;
use crate::aggregate::merge::MergeGroupsExec;
use crate::join::key_filter::{ColumnFilter, JoinFilters, KeyFilter, PipelineFilters};
use crate::pipeline::FusedExec;
use crate::plan::cannot_fail;

/// A build side waits for the keys of another if it costs more than this, and they keep at most this share of it.
const MIN_WAITING_COST: f64 = 50_000.0;
const MAX_WAITING_SHARE: f64 = 0.4;

/// It runs last, when scans and pipelines no longer change.
#[derive(Debug)]
pub(crate) struct KeyFilterRule;

impl PhysicalOptimizerRule for KeyFilterRule {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let joins = |node: &Plan| {
            Ok(node
                .downcast_ref::<FusedExec>()
                .is_some_and(|it| it.joins().next().is_some()))
        };
        match config.optimizer.enable_join_dynamic_filter_pushdown && plan.exists(joins)? {
            true => attach(&plan, Vec::new(), &mut Estimator::default()),
            false => Ok(plan),
        }
    }

    fn name(&self) -> &str {
        "manylane_key_filters"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// A child of a pipeline, and a column of that.
type Origin = (usize, usize);

/// The column that `expr` is, perhaps as a wider signed integer.
fn copied_column(expr: &ExprRef, input: &Plan) -> Option<usize> {
    let widens = |cast: &&CastExpr| {
        let from = cast.expr().data_type(&input.schema());
        cast.cast_type().is_signed_integer()
            && from.is_ok_and(|it| it.is_signed_integer())
            && cannot_fail(expr, &input.schema())
    };
    let value = expr
        .downcast_ref()
        .filter(widens)
        .map_or(expr, CastExpr::expr);
    value.downcast_ref().map(Column::index)
}

/// The column of its one input that `column` of `node` is a copy of, if dropping a row there drops only that row here.
fn column_below(node: &Plan, column: usize) -> Option<usize> {
    if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        copied_column(&projection.expr()[column].expr, projection.input())
    } else if let Some(filter) = node.downcast_ref::<FilterExec>() {
        Some(
            filter
                .projection()
                .as_ref()
                .map_or(column, |all| all[column]),
        )
    } else {
        let moves_rows = node.is::<CoalescePartitionsExec>()
            || node.is::<RepartitionExec>()
            || node.is::<CooperativeExec>();
        (moves_rows || node.is::<UnionExec>()).then_some(column)
    }
}

/// `plan`, whose rows are not needed unless they pass `filters`, with those and its own joins' attached below.
fn attach(plan: &Plan, mut filters: Vec<ColumnFilter>, estimator: &mut Estimator) -> Result<Plan> {
    filters.retain(|_| plan.fetch().is_none());
    if let Some(fused) = plan.downcast_ref::<FusedExec>() {
        return attach_in_pipeline(plan, fused, filters, estimator);
    }
    if plan.children().is_empty() {
        return Ok(attach_to_parquet(plan, &filters, estimator).unwrap_or_else(|| plan.clone()));
    }
    let mut plan = plan.clone();
    if let Some(merge) = plan.downcast_ref::<MergeGroupsExec>() {
        filters.retain(|it| it.column < merge.aggregate().group_expr().expr().len());
        plan = Arc::new(merge.with_filters(filters.clone()));
    } else {
        filters.retain_mut(|it| {
            column_below(&plan, it.column)
                .map(|below| it.column = below)
                .is_some()
        });
    }
    let children = plan
        .children()
        .into_iter()
        .map(|child| attach(child, filters.clone(), estimator));
    replace_children_if_necessary(plan.clone(), children.collect::<Result<_>>()?)
}

fn attach_to_parquet(
    plan: &Plan,
    filters: &[ColumnFilter],
    estimator: &mut Estimator,
) -> Option<Plan> {
    let mut scan = file_scan(plan).filter(|_| !filters.is_empty())?.clone();
    let source = parquet_source(&scan)?;
    let (items, rows) = (source.projection()?.as_ref(), estimator.of(plan).rows);
    let conditions = filters
        .iter()
        .filter_map(|ColumnFilter { filter, column }| {
            let stored = Some(&items[*column].expr).filter(|it| it.is::<Column>())?;
            filter.reach(rows);
            Some(filter.condition(
                stored.clone(),
                plan.schema().field(*column).data_type().clone(),
            ))
        });
    let source = source.with_predicate(conjunction(source.filter().into_iter().chain(conditions)));
    set_source(&mut scan, Arc::new(source));
    Some(Arc::new(
        plan.downcast_ref::<DataSourceExec>()?
            .clone()
            .with_data_source(Arc::new(scan)),
    ))
}

/// Whether `plan` is a source that takes no filter, so that its reader must apply them.
fn is_plain_source(plan: &Plan) -> bool {
    match plan.children()[..] {
        [] => file_scan(plan).and_then(parquet_source).is_none(),
        [input] => {
            (plan.is::<RepartitionExec>() || plan.is::<CooperativeExec>()) && is_plain_source(input)
        }
        _ => false,
    }
}

/// One equality of one of a pipeline's joins.
struct JoinKey {
    /// The join's build side among the children, and the key's place among the join's.
    child: usize,
    place: usize,
    kind: JoinType,
    built: ExprRef,
    build_column: Option<Origin>,
    probe_column: Origin,
}

impl JoinKey {
    fn drops_probe_rows(&self) -> bool {
        !matches!(
            self.kind,
            JoinType::Right | JoinType::Full | JoinType::RightAnti | JoinType::RightMark
        )
    }

    fn drops_build_rows(&self) -> bool {
        !matches!(
            self.kind,
            JoinType::Left | JoinType::Full | JoinType::LeftAnti | JoinType::LeftMark
        )
    }
}

/// The keys of the pipeline's joins, and the origin of each of its columns that a filter may follow.
fn trace(fused: &FusedExec) -> (Vec<JoinKey>, Vec<Option<Origin>>) {
    use JoinType as J;
    let columns_of = |child: usize, plan: &Plan| {
        Vec::from_iter((0..plan.schema().fields().len()).map(|it| Some((child, it))))
    };
    let (mut keys, mut origins, mut child) = (Vec::new(), columns_of(0, fused.input()), 0);
    for step in fused.steps() {
        let width = step.schema().fields().len();
        if let Some(join) = step.downcast_ref::<HashJoinExec>() {
            child += 1;
            let is_plain =
                join.null_equality() == NullEquality::NullEqualsNothing && !join.null_aware;
            keys.extend(
                join.on()
                    .iter()
                    .enumerate()
                    .filter_map(|(place, (built, probed))| {
                        let (ty, other) = (
                            built.data_type(&join.left().schema()).ok()?,
                            probed.data_type(&join.right().schema()).ok()?,
                        );
                        let is_alike = ty == other || ty.is_string() && other.is_string();
                        (is_plain && is_alike && KeyFilter::takes(&ty)).then_some(JoinKey {
                            child,
                            place,
                            kind: *join.join_type(),
                            built: built.clone(),
                            build_column: copied_column(built, join.left()).map(|it| (child, it)),
                            probe_column: origins[copied_column(probed, join.right())?]?,
                        })
                    }),
            );
            let (built, padded) = (columns_of(child, join.left()), |side: &[_]| {
                vec![None; side.len()]
            });
            let all = match join.join_type() {
                J::Inner => [built, origins].concat(),
                J::Left => [&built[..], &padded(&origins)].concat(),
                J::Right => [padded(&built), origins].concat(),
                J::Full => Vec::new(),
                J::LeftSemi | J::LeftAnti | J::LeftMark => built,
                J::RightSemi | J::RightAnti | J::RightMark => origins,
            };
            let source = |column: usize| join.projection.as_ref().map_or(column, |all| all[column]);
            origins = (0..width).map(|column| *all.get(source(column))?).collect();
        } else if let Some(aggregate) = step.downcast_ref::<AggregateExec>() {
            let key = |column: usize| {
                copied_column(
                    &aggregate.group_expr().expr().get(column)?.0,
                    aggregate.input(),
                )
            };
            origins = (0..width).map(|column| origins[key(column)?]).collect();
        } else {
            origins = (0..width)
                .map(|column| origins[column_below(step, column)?])
                .collect();
        }
    }
    (keys, origins)
}

/// `start`, and the columns that equal it in every row that comes out.
fn equal_columns(start: Origin, keys: &[JoinKey]) -> Vec<Origin> {
    let (mut all, mut done) = (vec![start], 0);
    while let Some(&column) = all.get(done) {
        for key in keys
            .iter()
            .filter(|key| key.drops_probe_rows() && key.drops_build_rows())
        {
            let pair = key
                .build_column
                .map(|built| [built, key.probe_column])
                .filter(|pair| pair.contains(&column));
            let new = Vec::from_iter(pair.into_iter().flatten().filter(|it| !all.contains(it)));
            all.extend(new);
        }
        done += 1;
    }
    all
}

fn attach_in_pipeline(
    plan: &Plan,
    fused: &FusedExec,
    incoming: Vec<ColumnFilter>,
    estimator: &mut Estimator,
) -> Result<Plan> {
    let ((keys, origins), children) = (trace(fused), plan.children());
    let mut below = vec![Vec::new(); children.len()];
    for ColumnFilter { filter, column } in incoming {
        for (child, column) in origins[column]
            .iter()
            .flat_map(|&it| equal_columns(it, &keys))
        {
            below[child].push(ColumnFilter {
                filter: filter.clone(),
                column,
            });
        }
    }
    // The kernel itself tests the keys of its own joins.
    let foreign = below[0].len();
    let mut joins = vec![JoinFilters::default(); children.len() - 1];
    let mut senders = Vec::from_iter(keys.iter().filter(|key| key.drops_probe_rows()));
    if joins.len() > 1 {
        let estimates = Vec::from_iter(children.iter().map(|child| estimator.of(child)));
        senders.sort_by(|a, b| estimates[a.child].cost.total_cmp(&estimates[b.child].cost));
    }
    let mut is_awaited = vec![false; children.len()];
    for key in senders {
        let (filter, mut targets) = (
            KeyFilter::new(key.place),
            equal_columns(key.probe_column, &keys),
        );
        // A later join sees only rows that this one has matched, whatever it does with the others.
        let later = keys
            .iter()
            .filter(|it| it.child > key.child && it.drops_build_rows() && !it.drops_probe_rows());
        let later = Vec::from_iter(
            later
                .filter(|it| it.probe_column == key.probe_column)
                .filter_map(|it| it.build_column),
        );
        targets.extend(later);
        for (child, column) in targets.into_iter().filter(|it| it.0 != key.child) {
            if child > 0 {
                let (own, other) = (
                    estimator.of(children[key.child]),
                    estimator.of(children[child]),
                );
                let target = JoinKeys {
                    rows: other.rows,
                    keys: vec![other.columns[column].clone()],
                };
                let pays = other.cost > MIN_WAITING_COST
                    && target.matched_share(&JoinKeys::of(&own, [&key.built].into_iter()))
                        <= MAX_WAITING_SHARE;
                if !pays || is_awaited[child] || joins[key.child - 1].waits {
                    continue;
                }
                (is_awaited[key.child], joins[child - 1].waits) = (true, true);
            }
            below[child].push(ColumnFilter {
                filter: filter.clone(),
                column,
            });
        }
        joins[key.child - 1].published.push(filter);
    }
    let (mut input, mut attached) = (Vec::new(), Vec::new());
    for (index, (child, mut filters)) in children.into_iter().zip(below).enumerate() {
        if is_plain_source(child) {
            filters.truncate(if index == 0 { foreign } else { usize::MAX });
            filters
                .iter()
                .for_each(|it| it.filter.reach(estimator.of(child).rows));
            *index
                .checked_sub(1)
                .map_or(&mut input, |join| &mut joins[join].applied) = std::mem::take(&mut filters);
        }
        let child = attach(child, filters, estimator)?;
        let build = child
            .downcast_ref::<FusedExec>()
            .filter(|_| index > 0)
            .map(FusedExec::in_any_order);
        attached.push(build.unwrap_or(child));
    }
    fused.with_filters(&attached, PipelineFilters { input, joins })
}
