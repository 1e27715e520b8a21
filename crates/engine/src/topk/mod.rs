//! Drops the rows that cannot be among the first k, of a whole sort or of each group.

mod candidates;
pub(crate) mod grouped;
pub(crate) mod threshold;
