//! What `manylane-cluster` needs of the engine. The two are released together, so this is no interface for others,
//! and it may change in any release.

use std::sync::Arc;

pub use crate::share::without_sharing;
use datafusion::catalog::TableProvider;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{AggregateUDF, Expr, LogicalPlan, ScalarUDF};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use futures::future::BoxFuture;
use manylane_common::Plan;
use manylane_common::hash::hash_steps;
use manylane_common::options::Warnings;
pub use manylane_engine::Series;
use manylane_engine::{BoundedWindows, Devices, FusionRule, Settings, SortRule, Usage, usage_of};
pub use manylane_io::{PartWriter, Parts, PortableScan, listing_table};

pub use crate::remote::{Here, REMOTE_DEVICE};
use crate::session::Session;

/// `session`, whose settings as they now are become those that `RESET` goes back to.
pub fn settled(session: Session) -> Session {
    session.with_reset_point()
}

/// The size of the files of `table`, if it has any, and other processes could read them.
pub fn shared_bytes(table: &dyn TableProvider) -> Option<u64> {
    manylane_io::shared_bytes(table)
}

/// The physical plan of a logical plan that has been optimised, which keeps the order of a scan's rows.
pub fn physical_plan<'a>(
    state: &'a SessionState,
    plan: &'a LogicalPlan,
) -> BoxFuture<'a, Result<Plan>> {
    Box::pin(manylane_engine::physical_plan(state, plan))
}

/// The optimised `plan` with the rows that it reads twice in their places, if it has any. A planner must call it first.
pub fn materialize<'a>(
    plan: &'a LogicalPlan,
    session: &'a dyn datafusion::catalog::Session,
) -> BoxFuture<'a, Result<Option<LogicalPlan>>> {
    Box::pin(crate::materialize::materialize(plan, session))
}

/// Whether `rule` makes manylane's own operators, which cannot be sent anywhere.
pub fn is_fusion(rule: &dyn PhysicalOptimizerRule) -> bool {
    [FusionRule.name(), SortRule.name(), BoundedWindows.name()].contains(&rule.name())
}

/// The functions that plans call, although SQL cannot name them.
pub fn unlisted_functions() -> Vec<Arc<ScalarUDF>> {
    [hash_steps().into(), manylane_sql::unlisted_functions()].concat()
}

/// The aggregates that plans call in place of DataFusion's of the same names.
pub fn exact_aggregates() -> [Arc<AggregateUDF>; 3] {
    manylane_functions::number::aggregates()
}

/// `node` with `rewrite` applied to each of its expressions. The nodes above still find its columns.
pub fn keeping_names(
    node: LogicalPlan,
    rewrite: impl Fn(Expr) -> Result<Transformed<Expr>>,
) -> Result<Transformed<LogicalPlan>> {
    manylane_sql::keeping_names(node, rewrite)
}

/// Whether `config` fuses anything.
pub fn fuses(config: &ConfigOptions) -> bool {
    Settings::active(config).is_some()
}

/// Fits `config` to one task: it fuses nothing unless `fuses`, and its warnings go to `handler`.
pub fn fit_to_task(
    config: &mut ConfigOptions,
    fuses: bool,
    handler: impl Fn(&str) + Send + Sync + 'static,
) {
    config.extensions.insert(Warnings::new(handler));
    if let Some(settings) = config.extensions.get_mut::<Settings>().filter(|_| !fuses) {
        settings.devices = Devices::Off;
    }
}

/// Sends `warning` where `config` has them go.
pub fn warn(config: &ConfigOptions, warning: &str) {
    Warnings::of(config).send(warning);
}

/// What the devices have done for all of `plan`.
pub fn usage(plan: &Plan) -> Usage {
    let mut total = usage_of(plan).unwrap_or_default();
    (plan.children().into_iter()).for_each(|child| total.add(&usage(child)));
    total
}

/// The `not fused:` lines of the operator `node`.
pub fn reasons(node: &Plan, config: &ConfigOptions) -> Vec<String> {
    let reasons =
        |settings: &Settings| manylane_engine::unfused_reasons(node, &settings.placement(config));
    Settings::active(config).map(reasons).unwrap_or_default()
}

/// `plan` with scans that DataFusion can serialise. [`fuse_stage`] takes them up again.
pub fn release_scans(plan: Plan) -> Result<Plan> {
    let release = |node: Plan| {
        Ok(PortableScan::release(&node).map_or(Transformed::no(node), Transformed::yes))
    };
    Ok(plan.transform_up(release)?.data)
}

/// `stage` with what the settings in `state` fuse, and with its scans taken up by this process. It has the same
/// partitions.
pub fn fuse_stage(stage: Plan, state: &SessionState) -> Result<Plan> {
    let adopt = |node: Plan| {
        Ok(PortableScan::adopt(&node, state)?.map_or(Transformed::no(node), Transformed::yes))
    };
    manylane_engine::fuse_stage(stage.transform_up(adopt)?.data, state.config_options())
}
