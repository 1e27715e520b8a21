//! Drops the rows that cannot be among the first k, of a whole sort or of each group.
//!
//! Both keep a threshold on the first sort key, which tightens as rows arrive. The operators above order the
//! few rows that are left.
//!
//! | Module | Job |
//! |---|---|
//! | `threshold` | The threshold of a whole sort, against which a kernel filters |
//! | `grouped`, `candidates`, `group_ids` | The operator with a threshold for each group, and its state in one partition |

mod candidates;
mod group_ids;
pub(crate) mod grouped;
pub(crate) mod threshold;
