//! Turns what a kernel has grouped or reduced into DataFusion's partial state.
//!
//! The final stage merges those states, so any mix of devices can share a query.
//!
//! For the same reason a table may be flushed at any time and never loses a row, and its key may be finer
//! than the query's. That is how `DISTINCT` works: its argument joins the key.
//!
//! | Module | Job |
//! |---|---|
//! | `totals` | The state of an aggregate without groups |
//! | `groups` | Turns a table of groups into batches |
//! | `flush` | When a table is flushed, and the strings among its keys |
//! | `collect` | Groups the rows of a median, and keeps their values |
//! | `grouping_sets` | `ROLLUP` and its kin, from the finest groups |
//! | `merge`, `duplicates`, `states` | The final stage of a `GROUP BY` |

pub(crate) mod collect;
mod duplicates;
pub(crate) mod flush;
pub(crate) mod grouping_sets;
pub(crate) mod groups;
pub(crate) mod merge;
mod states;
pub(crate) mod totals;
