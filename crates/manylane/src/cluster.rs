//! What `manylane-cluster` needs of the engine. The two are released together, so this is no interface for others,
//! and it may change in any release.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DataFusionError, Result};
use datafusion::config::ConfigOptions;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, ScalarUDF};
use datafusion::physical_optimizer::PhysicalOptimizerRule;

pub use crate::exec::Series;
use crate::exec::usage_of;
pub use crate::formats::PortableScan;
pub use crate::fuse::fuse_stage;
use crate::fuse::{Fusion, Sorting};
use crate::placement::Placement;
pub use crate::session::{PartWriter, Parts};
use crate::settings::Settings;
use crate::{Devices, Options, Plan, Session, Usage, explain, functions, rewrite, session};

/// The label of a metric that names a device of another machine, which has run a kernel.
pub const REMOTE_DEVICE: &str = "remote_device";

/// An extension of the configuration, with which a query must run in this process.
#[derive(Debug)]
pub struct Here;

/// `session`, whose settings as they now are become those that `RESET` goes back to.
pub fn settled(session: Session) -> Session {
    session.settled()
}

/// The size of the files of `table`, if it has any, and other processes could read them.
pub fn shared_bytes(table: &dyn TableProvider) -> Option<u64> {
    session::shared_bytes(table)
}

/// The physical plan of a logical plan that has been optimised, which keeps the order of a scan's rows.
pub async fn physical_plan(state: &SessionState, plan: &LogicalPlan) -> Result<Plan> {
    session::physical_plan(state, plan).await
}

/// Whether `rule` makes manylane's own operators, which cannot be sent anywhere.
pub fn is_fusion(rule: &dyn PhysicalOptimizerRule) -> bool {
    [Fusion.name(), Sorting.name()].contains(&rule.name())
}

/// The functions that plans call, although SQL cannot name them.
pub fn unlisted_functions() -> [Arc<ScalarUDF>; 2] {
    functions::hash_steps()
}

/// `node` with `rewrite` applied to each of its expressions. The nodes above still find its columns.
pub fn keeping_names(
    node: LogicalPlan,
    rewrite: impl Fn(Expr) -> Result<Transformed<Expr>>,
) -> Result<Transformed<LogicalPlan>> {
    rewrite::keeping_names(node, rewrite)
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
    if let Some(settings) = config.extensions.get_mut::<Settings>() {
        settings.warnings = Options::default().with_warning_handler(handler).warnings;
        if !fuses {
            settings.devices = Devices::Off;
        }
    }
}

/// Sends `warning` where `config` has them go.
pub fn warn(config: &ConfigOptions, warning: &str) {
    if let Some(settings) = config.extensions.get::<Settings>() {
        settings.warnings.send(warning);
    }
}

/// What the devices have done for all of `plan`.
pub fn usage(plan: &Plan) -> Usage {
    let mut total = usage_of(plan).unwrap_or_default();
    (plan.children().into_iter()).for_each(|child| total.add(&usage(child)));
    total
}

/// The `not fused:` lines of the operator `node`.
pub fn reasons(node: &Plan, config: &ConfigOptions) -> Vec<String> {
    let reasons = |settings| explain::reasons(node, &Placement::new(settings));
    Settings::active(config).map(reasons).unwrap_or_default()
}

/// `error`, naming the files that `plan` reads if it comes from decoding one.
pub fn blame(error: DataFusionError, plan: &Plan) -> DataFusionError {
    session::blame(error, plan)
}
