//! The inputs of pipelines, other than tables in memory.
//!
//! | Module | Job |
//! |---|---|
//! | `parquet` | Reads Parquet in encoded batches, the filter's columns first |
//! | `series` | `range` and `generate_series`, which a kernel computes for itself |
//! | `morsels`, `pieces` | Cuts a source into many small partitions |
//! | `in_order` | Runs those on all threads, and gives their rows in order |
//! | `adapter` | Encoded batches for operators that are not the engine's |

pub(crate) mod adapter;
pub(crate) mod in_order;
pub(crate) mod morsels;
pub(crate) mod parquet;
pub(crate) mod pieces;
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
