//! Adds manylane to a DataFusion context.

use datafusion::common::Result;
use datafusion::prelude::SessionContext;
use manylane_engine::{Options, Settings};

/// Makes `context`, and every clone of it, run its filters, projections, hash joins, aggregates,
/// sorts and windows as fused kernels, and corrects DataFusion's wrong answers.
///
/// Tables, settings, the SQL dialect and your own functions and rules stay as they are. Call this before any
/// `PREPARE`, since DataFusion cannot carry prepared statements over. Calling it again only
/// replaces the options.
///
/// # Errors
/// If a named device is absent, the threads are more than [`MAX_THREADS`](crate::MAX_THREADS), or the context's
/// physical optimiser lacks `EnsureRequirements`.
pub fn accelerate(context: SessionContext, options: Options) -> Result<SessionContext> {
    let is_new = (context
        .copied_config()
        .options()
        .extensions
        .get::<Settings>())
    .is_none();
    let context = manylane_engine::install(context, options)?;
    if is_new {
        crate::materialize::install(&mut context.state_ref().write());
    }
    manylane_sql::install_corrections(&mut context.state_ref().write())?;
    crate::upstream::install(&mut context.state_ref().write());
    Ok(context)
}
