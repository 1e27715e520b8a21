//! Arrow's arrays on their way into kernels, out of them, and between operators.
//!
//! | Module | Job |
//! |---|---|
//! | `kernel_columns` | From arrays to a kernel's columns |
//! | `like`, `in_list` | `LIKE` and `IN` on many strings at once |
//! | `arrays` | From a kernel's columns to arrays |
//! | `encoded` | Batches whose columns stay in compact forms |
//! | `ranks` | Normalised keys, for sorts, windows and top-k |

pub(crate) mod arrays;
pub(crate) mod encoded;
mod in_list;
pub(crate) mod kernel_columns;
mod like;
pub(crate) mod ranks;
