//! Lists of numbers as vectors: how a device reads them, and the functions that give them.

pub(crate) mod column;
pub(crate) mod function;
pub(crate) mod udf;
