//! Arrow's arrays on their way into kernels, out of them, and between operators.

pub(crate) mod arrays;
pub(crate) mod encoded;
pub(crate) mod kernel_columns;
pub(crate) mod ranks;
