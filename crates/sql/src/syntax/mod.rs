//! From text to a statement, and the rewrites of its tree that need no catalog of columns.
//!
//! | Module | Job |
//! |---|---|
//! | `parse` | Splits a script, parses its statements and limits their nesting |
//! | `dialect` | What the dialect adds to PostgreSQL's |
//! | `precedence` | The operators that `sqlparser` binds otherwise than PostgreSQL |
//! | `parentheses`, `expansions`, `negation` | Forms that `sqlparser` or DataFusion would refuse |
//! | `planning`, `namesakes`, `sort_keys` | Plans a statement whose names DataFusion would confuse |
//! | `enclosing` | Keeps a query from taking names or types from its surroundings |
//! | `copy`, `option_value` | The options of `COPY`, and the values of any options |
//! | `parameters` | `$1` and `$name` |
//! | `vector_tables` | The tables that `nearest` and `matmul` name |
//! | `ast` | Builds small parts of a tree |

pub(crate) mod ast;
pub(crate) mod copy;
pub(crate) mod dialect;
mod enclosing;
mod expansions;
mod namesakes;
pub(crate) mod negation;
pub(crate) mod option_value;
pub(crate) mod parameters;
mod parentheses;
pub(crate) mod parse;
pub(crate) mod planning;
mod precedence;
pub(crate) mod sort_keys;
pub(crate) mod vector_tables;
