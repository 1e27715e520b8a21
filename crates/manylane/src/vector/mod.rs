//! The tables that `nearest` and `matmul` name, from their syntax to their operators.

mod planner;
mod tables;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::FunctionRegistry;
use datafusion::prelude::SessionContext;
use manylane_engine::run_on_cpu;
use manylane_lower::vector_functions;

use planner::VectorTablePlanner;

/// Adds the functions and the table functions of vectors.
pub(crate) fn register(context: &SessionContext) -> Result<()> {
    let shared = context.state_ref();
    let mut state = shared.write();
    state.register_relation_planner(Arc::new(VectorTablePlanner))?;
    vector_functions(run_on_cpu)
        .into_iter()
        .try_for_each(|function| state.register_udf(Arc::new(function)).map(drop))
}
