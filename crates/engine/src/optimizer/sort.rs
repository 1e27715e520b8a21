//! The rule for sorts. It runs last, when DataFusion has placed its own and removed all that it can.
//!
//! It replaces those that have no `LIMIT`, and removes a window's sort if its rows are in that order already.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::SchedulingType;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use manylane_common::Plan;
use manylane_lower::{Lowered, NotFused};
use manylane_placement::Placement;

use super::scan_order::merge_in_order;
use super::window::{OperandProjection, check_input};
use crate::batch::ranks::has_fixed_ranks;
use crate::operators::{self, placement_in};
use crate::pipeline::FusedExec;
use crate::plan::with_input;
use crate::settings::Settings;
use crate::sort::{FusedSortExec, SortKey, SortKeys, SortScope};
use crate::upstream::float_order::plain_key;
use crate::vector::nearest::NearestExec;
use crate::window::FusedWindowExec;

/// Replaces DataFusion's sorts with ones that run on devices. It is the last rule.
#[derive(Debug)]
pub struct SortRule;

impl PhysicalOptimizerRule for SortRule {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let Some(settings) = Settings::active(config) else {
            return NearestExec::reveal_all(plan);
        };
        let placement =
            placement_in(&plan).map_or_else(|| settings.placement(config), Clone::clone);
        let threads = config.execution.target_partitions;
        let replace = |node: Plan| {
            let replaced = match node.downcast_ref::<FusedWindowExec>() {
                Some(window) => {
                    better_input(window, node.children()[0]).map(|input| with_input(&node, input))
                }
                None => fuse_sort(&node, &placement, threads).ok().map(Ok),
            };
            Ok(replaced
                .transpose()?
                .map_or(Transformed::no(node), Transformed::yes))
        };
        NearestExec::reveal_all(plan.transform_down(replace)?.data)
    }

    fn name(&self) -> &str {
        "manylane_sorting"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// One sort in place of `node`, which is DataFusion's, or the merge of its partitions.
pub(crate) fn fuse_sort(node: &Plan, placement: &Placement, threads: usize) -> Lowered<Plan> {
    let merge = node.downcast_ref::<SortPreservingMergeExec>();
    let sort = merge
        .map_or(node, |merge| merge.input())
        .downcast_ref::<SortExec>();
    let sort = sort.filter(|sort| merge.is_none_or(|merge| merge.expr() == sort.expr()));
    let Some(sort) = sort.filter(|sort| sort.fetch().is_none() && node.fetch().is_none()) else {
        return Err(NotFused::no_form("this operator"));
    };
    check_input(sort.input())?;
    let (mut input, mut scope) = (sort.input(), SortScope::Whole);
    if node.output_partitioning().partition_count() > 1 {
        // A merge above would compute such a key a second time.
        if !(sort.expr().iter()).all(|key| plain_key(&key.expr).is::<Column>()) {
            return Err(NotFused::no_form(
                "a sort of each partition by an expression",
            ));
        }
        scope = SortScope::Each;
    } else if input.is::<CoalescePartitionsExec>() && input.fetch().is_none() {
        input = input.children()[0];
    }
    let mut operands = OperandProjection::new(input);
    let keys = SortKeys {
        partition: Vec::new(),
        order: operands.keys(sort.expr().iter().map(|key| (&key.expr, key.options)))?,
    };
    if keys.order.is_empty() {
        return Err(NotFused("its keys are constants".to_owned()));
    }
    let input = operands.finish(
        placement,
        if scope == SortScope::Whole {
            threads
        } else {
            1
        },
    )?;
    let properties = (**node.properties())
        .clone()
        .with_scheduling_type(SchedulingType::Cooperative);
    Ok(Arc::new(FusedSortExec::new(
        input,
        operators::open,
        keys,
        scope,
        Arc::new(properties),
        placement.clone(),
    )))
}

/// What `window` should read instead of `input`, if anything.
fn better_input(window: &FusedWindowExec, input: &Plan) -> Option<Plan> {
    if !window.window.has_keys() {
        return merge_in_order(input);
    }
    let below = input
        .downcast_ref::<FusedSortExec>()
        .map(|_| input.children()[0])?;
    let (keys, partitions) = (
        &window.window.keys,
        below.output_partitioning().partition_count(),
    );
    let is_ready =
        partitions == 1 && is_declared_in_order(below, keys) || keeps_order_of(below, keys.clone());
    (is_ready && partitions == input.output_partitioning().partition_count()).then(|| below.clone())
}

/// Floats and strings are left out, since a declared order may tell the zeros apart, and a sort gives strings one dictionary.
fn is_declared_in_order(plan: &Plan, keys: &SortKeys) -> bool {
    let schema = plan.schema();
    let mut types = keys.all().map(|key| schema.field(key.column).data_type());
    let order = keys.all().map(|key| key.expr(&schema));
    types.all(|ty| has_fixed_ranks(ty) && !ty.is_floating())
        && plan
            .equivalence_properties()
            .ordering_satisfy(order)
            .unwrap_or(false)
}

/// Whether the rows of `plan` come straight from a window that is partitioned as `keys` say, and ordered so at least.
fn keeps_order_of(mut plan: &Plan, mut keys: SortKeys) -> bool {
    loop {
        if let Some(FusedWindowExec { window, .. }) = plan.downcast_ref() {
            let below = &window.keys;
            let is_among = |keys: &[SortKey], key: &SortKey| {
                keys.iter().any(|other| other.column == key.column)
            };
            return keys
                .partition
                .iter()
                .all(|key| is_among(&below.partition, key))
                && below
                    .partition
                    .iter()
                    .all(|key| is_among(&keys.partition, key))
                && below.order.starts_with(&keys.order)
                && keys.all().all(|key| key.column < window.passed_columns());
        }
        for key in keys.partition.iter_mut().chain(&mut keys.order) {
            match source_column(plan, key.column) {
                Some(column) => key.column = column,
                None => return false,
            }
        }
        plan = plan.children()[0];
    }
}

/// The column of its input that `column` of `plan` is a copy of, if it keeps each partition's rows in their order.
pub(super) fn source_column(plan: &Plan, column: usize) -> Option<usize> {
    if let Some(fused) = plan.downcast_ref::<FusedExec>() {
        fused.source_column(column)
    } else if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        projection.expr()[column]
            .expr
            .downcast_ref()
            .map(Column::index)
    } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        Some(
            filter
                .projection()
                .as_ref()
                .map_or(column, |columns| columns[column]),
        )
    } else {
        plan.is::<CooperativeExec>().then_some(column)
    }
}
