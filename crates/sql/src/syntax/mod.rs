//! From text to a statement, and the rewrites of its tree that need no catalog of columns.

pub(crate) mod ast;
pub(crate) mod copy;
pub(crate) mod dialect;
pub(crate) mod option_value;
pub(crate) mod parameters;
pub(crate) mod parse;
pub(crate) mod vector_tables;
