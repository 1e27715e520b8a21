//! Plans a query for the cluster: unfused, and such that its stages fuse well.

use std::collections::HashSet;
use std::sync::Arc;

use ballista_core::config::{self as keys, BallistaConfig};
use ballista_core::extension::SessionConfigExt;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use manylane::cluster::{self as engine, Series};

use super::semi_join::SemiJoinReduction;
use super::sources::shared_bytes;
use crate::common::Plan;
use crate::operators::{DistributedExec, PartitionedSeriesExec};
use crate::report::RemoteError;
use crate::scheduler_client::{ClusterInfo, SchedulerClient};
use crate::settings::{ClusterSettings, MAX_PARTITIONS};
use crate::upstream::lossy_plan_format::sendable;

/// The most bytes of files in a partition. A partition of a join must fit in memory, and one that is lost is computed again.
const PARTITION_BYTES: u64 = 256 << 20;

/// Tasks apply these after fusion, since they would hide work from it.
const LATER_RULES: [&str; 3] = [
    "ProjectionPushdown",
    "CombinePartialFinalAggregate",
    "EnsureCooperative",
];

/// The plan of an optimised `query`, and the state with the settings that its tasks are to have.
pub async fn plan(
    query: &LogicalPlan,
    state: &SessionState,
    scheduler: &SchedulerClient,
) -> Result<(Plan, SessionState)> {
    let query = &sendable(query.clone())?;
    let mut rules = state.physical_optimizers().to_vec();
    rules.retain(|rule| !engine::is_fusion(&**rule) && !LATER_RULES.contains(&rule.name()));
    let exchanges = rules
        .iter()
        .position(|rule| rule.name() == "EnsureRequirements");
    let (place, fuses) = (
        exchanges.unwrap_or_default(),
        engine::fuses(state.config_options()),
    );
    rules.insert(place, Arc::new(Distribute));
    if fuses {
        rules.insert(place, Arc::new(SemiJoinReduction));
    }
    let mut state = SessionStateBuilder::new_from_existing(state.clone())
        .with_physical_optimizer_rules(rules)
        .build();
    let cluster_info = scheduler.cluster_info().await?;
    let (partitions, ballista) = (
        partitions(query, state.config_options(), &cluster_info, scheduler)?,
        state.config().ballista_config(),
    );
    let options = state.config_mut().options_mut();
    options.execution.target_partitions = partitions;
    options.optimizer.hash_join_single_partition_threshold =
        ballista.broadcast_join_threshold_bytes();
    options.optimizer.hash_join_single_partition_threshold_rows =
        ballista.broadcast_join_threshold_rows();
    // None of these can reach from one task to another.
    options.optimizer.enable_round_robin_repartition = false;
    options.optimizer.prefer_existing_sort = false;
    options.optimizer.prefer_existing_union = true;
    options.execution.enable_file_stream_work_stealing = false;
    options.set(
        "datafusion.optimizer.enable_dynamic_filter_pushdown",
        "false",
    )?;
    choose_compression(options, &cluster_info)?;
    let plan = DefaultPhysicalPlanner::default()
        .create_physical_plan(query, &state)
        .await?;
    let plan = partition_scan(plan, state.config_options())?
        .transform_up(stage_build_side)?
        .data;
    Ok((plan, state))
}

fn partitions(
    query: &LogicalPlan,
    config: &ConfigOptions,
    cluster_info: &ClusterInfo,
    scheduler: &SchedulerClient,
) -> Result<usize> {
    let threads: usize = cluster_info
        .executors
        .iter()
        .map(|executor| executor.threads)
        .sum();
    if threads == 0 {
        return Err(RemoteError::of_cluster(format!(
            "the scheduler has no executors; start one with: manylane-cluster executor --scheduler {}",
            scheduler.address
        )));
    }
    let least = shared_bytes(query)
        .unwrap_or(0)
        .div_ceil(PARTITION_BYTES)
        .max(1) as usize;
    let chosen = config
        .extensions
        .get::<ClusterSettings>()
        .and_then(|settings| settings.partitions);
    Ok(chosen.unwrap_or(least.next_multiple_of(threads).min(MAX_PARTITIONS)))
}

/// Chooses the compression of shuffles, unless a user has. Within one machine it costs TPC-H a tenth of its time, and
/// saves nothing.
fn choose_compression(options: &mut ConfigOptions, cluster_info: &ClusterInfo) -> Result<()> {
    let key = keys::BALLISTA_SHUFFLE_COMPRESSION_CODEC;
    let given = options
        .extensions
        .get::<BallistaConfig>()
        .and_then(|config| config.settings().get(key));
    if given.is_some_and(|codec| codec != "auto") {
        return Ok(());
    }
    let hosts = (cluster_info.executors.iter())
        .filter_map(|executor| Some(executor.address.rsplit_once(':')?.0));
    options.set(
        key,
        if HashSet::<&str>::from_iter(hosts).len() > 1 {
            "lz4"
        } else {
            "none"
        },
    )
}

/// Splits a scan that nothing is done to, which DataFusion would leave to one task.
fn partition_scan(plan: Plan, config: &ConfigOptions) -> Result<Plan> {
    let partitions = config.execution.target_partitions;
    if plan.is::<ProjectionExec>() {
        let input = partition_scan(plan.children()[0].clone(), config)?;
        replace_children_if_necessary(plan, vec![input])
    } else if plan.is::<DataSourceExec>()
        && plan.fetch().is_none()
        && plan.output_ordering().is_none()
        && plan.output_partitioning().partition_count() < partitions
    {
        Ok(plan.repartitioned(partitions, config)?.unwrap_or(plan))
    } else {
        Ok(plan)
    }
}

/// Makes a side that is broadcast a stage of its own. Each task would compute it again, perhaps with other rows.
fn stage_build_side(node: Plan) -> Result<Transformed<Plan>> {
    if !node.downcast_ref().is_some_and(DistributedExec::broadcasts) {
        return Ok(Transformed::no(node));
    }
    let mut sides: Vec<Plan> = node.children().into_iter().cloned().collect();
    if !sides[0].is::<CoalescePartitionsExec>() || sides[0].fetch().is_some() {
        sides[0] = Arc::new(CoalescePartitionsExec::new(sides[0].clone()));
    }
    replace_children_if_necessary(node, sides).map(Transformed::yes)
}

/// Wraps joins and windows, and partitions series, so that DataFusion then places exchanges that are right across
/// machines.
#[derive(Debug)]
struct Distribute;

impl PhysicalOptimizerRule for Distribute {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let distribute = |node: Plan| {
            let replaced = match Series::of(&node) {
                Some(series) => Some(Arc::new(PartitionedSeriesExec::split(
                    series,
                    node.schema(),
                    config.execution.target_partitions,
                )?) as Plan),
                None => {
                    DistributedExec::of(&node)?.map(|distributed| Arc::new(distributed) as Plan)
                }
            };
            Ok(replaced.map_or(Transformed::no(node), Transformed::yes))
        };
        plan.transform_up(distribute).data()
    }

    fn name(&self) -> &str {
        "manylane_distribute"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
