//! The inputs of pipelines, other than tables in memory.
//!
//! | Module | Job |
//! |---|---|
//! | `parquet`, `late_materialisation` | Has a Parquet scan give compact forms, or filter before it decodes |
//! | `series` | `range` and `generate_series`, which a kernel computes for itself |
//! | `in_order` | Merges a scan's partitions in their order |

pub(crate) mod in_order;
mod late_materialisation;
pub(crate) mod parquet;
pub(crate) mod series;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::TaskContext;
use manylane_common::Plan;
use manylane_common::batch::Batches;

/// Starts a partition of an operator's input, with its columns encoded where the input can give them so.
///
/// That input may be any of the engine's operators. The optimiser hands each of them `operators::open`, so that none
/// need know the others.
pub(crate) type OpenInput = fn(&Plan, usize, &Arc<TaskContext>) -> Result<Batches>;
