//! The fusion rule: replaces filters, projections, hash joins, aggregates and top-k sorts with [`FusedExec`],
//! and [windows](window) with operators of their own. [`SortRule`](sort::SortRule) is a second rule.
//!
//! It works upwards. Each operator is [split](split()) into the parts that have a kernel form and those that
//! do not, and a part that has one joins the pipeline below it, or starts one. A projection that is left, and
//! makes vectors, becomes a [`VectorProjectionExec`]. What stays DataFusion's is then
//! [corrected](crate::upstream::unfused) to give the same answers.
//!
//! | Module | Job |
//! |---|---|
//! | `split`, `isolate` | Separates what has a kernel form from the rest: in an operator, and in an expression |
//! | `groups` | Replaces grouping sets, and the final stage of a `GROUP BY` |
//! | `window`, `sort` | Replaces windows and sorts |
//! | `required` | Puts a grouped top-k below a window of which only the first rows are needed |
//! | `scan_order` | Keeps a scan's rows in their order |
//! | `stage` | Applies all that to one stage of a cluster's plan |

mod groups;
pub(crate) mod isolate;
mod required;
pub(crate) mod scan_order;
pub(crate) mod sort;
mod split;
pub(crate) mod stage;
mod window;

use std::cell::RefCell;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec};
use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use manylane_common::Plan;
use manylane_lower::{Lowered, NotFused, is_leaf, step_input};
use manylane_placement::Placement;

use crate::operators;
use crate::pipeline::FusedExec;
use crate::plan::{estimated_rows, window_functions, with_input};
use crate::scan::parquet::is_own_scan;
use crate::scan::series::Series;
use crate::settings::Settings;
use crate::sort::SortScope;
use crate::upstream::unfused::correct_plan;
use crate::vector::project::VectorProjectionExec;
use groups::{fuse_grouping_sets, merge_groups};
use required::{RequiredProperties, first_of_groups};
use sort::fuse_sort;
use split::{SplitPart, split};
use window::fuse_window;

/// A smaller file is seldom more than one row group.
const MIN_SPLIT_ROWS: usize = 1 << 17;

/// Fuses pipelines and windows. It runs just before DataFusion's `EnsureRequirements`.
#[derive(Debug)]
pub struct FusionRule;

impl FusionRule {
    pub(crate) const NAME: &str = "manylane_fusion";
}

impl PhysicalOptimizerRule for FusionRule {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        fuse_all(plan, config, SortScope::Whole)
    }

    fn name(&self) -> &str {
        Self::NAME
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// The rule's work. `windows` says which rows are sorted together for a window.
fn fuse_all(plan: Plan, config: &ConfigOptions, windows: SortScope) -> Result<Plan> {
    let Some(settings) = Settings::active(config) else {
        return correct_plan(plan, config);
    };
    let placement = settings.placement(config);
    // What each node on the way down requires of its input.
    let requirements = RefCell::new(Vec::<RequiredProperties>::new());
    let down = |node: Plan| {
        let required = RequiredProperties::by(&node, requirements.borrow().last());
        requirements.borrow_mut().push(required);
        Ok(Transformed::no(node))
    };
    let up = |node: Plan| {
        let (mut requirements, threads) = (
            requirements.borrow_mut(),
            config.execution.target_partitions,
        );
        let is_limited = requirements
            .pop()
            .is_some_and(|required| required.is_limited);
        let partitions = if is_limited { 1 } else { threads };
        let ordered = match window_functions(&node) {
            Some(functions) => {
                let required = requirements.last().cloned().unwrap_or_default();
                fuse_window(&node, functions, &required, &placement, threads, windows).ok()
            }
            None => first_of_groups(&node).or_else(|| {
                fuse_grouping_sets(&node, &placement, partitions, windows == SortScope::Each)?.ok()
            }),
        };
        if let Some(replaced) = ordered {
            return Ok(Transformed::yes(replaced));
        }
        let reduce = |plan: Plan| {
            plan.downcast_ref()
                .and_then(FusedExec::with_semi_join_reduction)
                .unwrap_or(plan)
        };
        Ok(fuse_operator(&node, &placement, partitions)
            .map(reduce)
            .map_or(Transformed::no(node), Transformed::yes))
    };
    let replace = |node: Plan| {
        // A later stage of a cluster's plan relies on which partition a group is in.
        let merge = (windows == SortScope::Whole)
            .then(|| merge_groups(&node, config))
            .flatten();
        let replaced = merge.or_else(|| VectorProjectionExec::of(&node, &placement));
        Ok(replaced.map_or(Transformed::no(node), Transformed::yes))
    };
    let plan = match windows {
        SortScope::Whole => {
            plan.transform_down(|node| split_build_scans(node, config))?
                .data
        }
        SortScope::Each => plan,
    };
    let fused = plan.transform_down_up(down, up)?.data;
    correct_plan(fused, config)?.transform_up(replace).data()
}

/// If `node` is a hash join, shares out among all threads the Parquet that it builds on. DataFusion would do that only
/// if it could also deal out the batches of any other input, which costs a pipeline more than it gains.
fn split_build_scans(node: Plan, config: &ConfigOptions) -> Result<Transformed<Plan>> {
    fn split(plan: &Plan, config: &ConfigOptions) -> Result<Option<Plan>> {
        if plan.fetch().is_some() || plan.output_ordering().is_some() {
            Ok(None)
        } else if plan.is::<FilterExec>() || plan.is::<ProjectionExec>() {
            (split(step_input(plan), config)?.map(|input| with_input(plan, input))).transpose()
        } else if is_own_scan(plan)
            && estimated_rows(plan).is_some_and(|rows| rows >= MIN_SPLIT_ROWS)
        {
            plan.repartitioned(config.execution.target_partitions, config)
        } else {
            Ok(None)
        }
    }
    let is_shared =
        config.execution.target_partitions > 1 && config.optimizer.repartition_file_scans;
    let build = node
        .downcast_ref()
        .filter(|_| is_shared)
        .map(|join: &HashJoinExec| split(join.left(), config));
    match build.transpose()?.flatten() {
        Some(build) => {
            replace_children_if_necessary(node.clone(), vec![build, step_input(&node).clone()])
                .map(Transformed::yes)
        }
        None => Ok(Transformed::no(node)),
    }
}

/// `node`, whose input has been through the rule, with as much fused as can be. A series below it
/// is split into at most `partitions`.
pub fn fuse_operator(node: &Plan, placement: &Placement, partitions: usize) -> Lowered<Plan> {
    let parts = split(node)?;
    let mut plan = step_input(node).clone();
    if is_one_row(&plan) {
        return Err(NotFused("its input is a single row".to_owned()));
    }
    for part in parts {
        plan = match part {
            SplitPart::Host(node) => with_input(&node, plan)?,
            SplitPart::Kernel(step) => add_step(plan, step, placement, partitions)?,
        };
    }
    match plan.schema() == node.schema() {
        true => Ok(plan),
        false => Err(NotFused(
            "splitting it would change the types of its columns".to_owned(),
        )),
    }
}

/// Why `node` of a finished plan was left to DataFusion, if the rules would leave it now.
pub(crate) fn refusal(node: &Plan, placement: &Placement) -> Option<NotFused> {
    match window_functions(node) {
        Some(functions) => fuse_window(
            node,
            functions,
            &RequiredProperties::default(),
            placement,
            1,
            SortScope::Whole,
        )
        .err(),
        None if node.is::<SortExec>() && node.fetch().is_none() => {
            fuse_sort(node, placement, 1).err()
        }
        None => (fuse_grouping_sets(node, placement, 1, false)
            .unwrap_or_else(|| fuse_operator(node, placement, 1)))
        .err(),
    }
}

fn add_step(input: Plan, step: Plan, placement: &Placement, partitions: usize) -> Lowered<Plan> {
    if let Some(Ok(longer)) = input
        .downcast_ref::<FusedExec>()
        .map(|f| f.then(step.clone()))
    {
        return Ok(Arc::new(longer));
    }
    if only_renames(&step) {
        return Ok(with_input(&step, input)?);
    }
    // A kernel takes in the renamings below it, so that it meets a series directly.
    let mut steps = vec![step];
    let mut input = input;
    while only_renames(&input) {
        let below = input.children()[0].clone();
        steps.insert(0, std::mem::replace(&mut input, below));
    }
    if let Some(series) = Series::of(&input) {
        input = series.plan(series.split(partitions), input.properties());
    }
    for step in &mut steps {
        *step = with_input(step, input)?;
        input = step.clone();
    }
    Ok(Arc::new(FusedExec::try_new(
        steps,
        operators::open,
        placement.clone(),
    )?))
}

/// Whether `node` is a projection that computes nothing.
pub(crate) fn only_renames(node: &Plan) -> bool {
    let projection = node.downcast_ref::<ProjectionExec>();
    projection.is_some_and(|projection| projection.expr().iter().all(|item| is_leaf(&item.expr)))
}

pub(super) fn is_one_row(mut plan: &Plan) -> bool {
    while plan.is::<ProjectionExec>() || plan.is::<FilterExec>() {
        plan = plan.children()[0];
    }
    if plan.is::<CrossJoinExec>() {
        return plan.children().into_iter().all(is_one_row);
    }
    let aggregate = plan.downcast_ref::<AggregateExec>();
    plan.is::<PlaceholderRowExec>()
        || aggregate.is_some_and(|aggregate| {
            *aggregate.mode() != AggregateMode::Partial
                && aggregate.group_expr().is_true_no_grouping()
        })
}
