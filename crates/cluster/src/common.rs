//! Aliases and helpers that all modules use.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ballista_scheduler::scheduler_server::SchedulerServer;
use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};

pub type Plan = Arc<dyn ExecutionPlan>;

pub type Scheduler = SchedulerServer<LogicalPlanNode, PhysicalPlanNode>;

/// The functions of `node`, if it is a window.
pub fn window_functions(node: &Plan) -> Option<&[Arc<dyn WindowExpr>]> {
    let bounded = node.downcast_ref().map(BoundedWindowAggExec::window_expr);
    bounded.or_else(|| node.downcast_ref().map(WindowAggExec::window_expr))
}

/// What these locks guard is still worth reading after a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
