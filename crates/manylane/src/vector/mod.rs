//! The tables that `nearest` and `matmul` name, from their syntax to their operators.
//!
//! `manylane-sql` turns each name into a subquery in the syntax tree. `planner` makes a table of the call, and `tables`
//! plans each subquery as a query of its own.

mod planner;
mod tables;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::FunctionRegistry;
use datafusion::prelude::SessionContext;
use manylane_engine::run_vector_call;
use manylane_lower::vector_functions;

use planner::VectorTablePlanner;

/// Adds the functions and the table functions of vectors.
pub(crate) fn register(context: &SessionContext) -> Result<()> {
    let shared = context.state_ref();
    let mut state = shared.write();
    state.register_relation_planner(Arc::new(VectorTablePlanner))?;
    vector_functions(run_vector_call)
        .into_iter()
        .try_for_each(|function| state.register_udf(Arc::new(function)).map(drop))
}
