//! Lists of numbers as vectors: how a device reads them, and the functions that give them.
//!
//! | Module | Job |
//! |---|---|
//! | `column` | An Arrow column of lists as spans and numbers |
//! | `function` | Evaluates `matmul`, `rfft` and their like, as calls to a device |
//! | `udf` | Registers those functions with DataFusion, and recognises its own |

pub(crate) mod column;
pub(crate) mod function;
pub(crate) mod udf;
