//! From SQL text to a logical plan. It knows nothing of physical plans, kernels or stores.
//!
//! | Module | Job |
//! |---|---|
//! | `syntax` | The dialect, the parser and parameters |
//! | `binder` | Resolves the names of columns, in any letter case |
//! | `functions` | The functions that manylane adds, and `CREATE FUNCTION` |
//! | `corrections`, `install` | Put the next rows into a context, so that its answers are PostgreSQL's |
//! | `numbers`, `floats`, `times`, `text` | The types, operators, casts and functions of each kind of value |
//! | `subqueries`, `rewrites` | Decorrelation and set operations, and sound forms of DataFusion's optimizer rules |
//! | [`sharing`] | Makes one table of a CTE, view or subquery that is there several times |
//! | `assignments` | Casts what `INSERT` and `UPDATE` store |
//! | `range_frames` | Exact bounds for `RANGE` |
//! | [`describe`] | `DESCRIBE` and `SUMMARIZE` |
//! | `settings` | `SET` and `RESET` |
//! | `time_zone` | Shows a result's instants in the session's zone |
//! | `rewrite`, `types`, `time_format` | Helpers for logical plans, the names of types, and `%` patterns |
//! | `upstream` | Corrections of DataFusion's faults |
//!
//! This crate is a layer of `manylane`, whose users should use only that one.

mod assignments;
mod binder;
mod corrections;
pub mod describe;
mod floats;
mod functions;
mod install;
mod numbers;
mod range_frames;
mod rewrite;
mod rewrites;
mod settings;
pub mod sharing;
mod subqueries;
mod syntax;
#[cfg(test)]
mod tests;
mod text;
mod time_format;
mod time_zone;
mod times;
mod types;
mod upstream;

pub use binder::bind_names;
pub use functions::{register_functions, user_functions};
pub use install::{install_corrections, plan_statement, rewrite_syntax, unlisted_functions};
pub use manylane_functions::time;
pub use numbers::{settle_numbers, with_exact_columns};
pub use rewrite::{keeping_names, replace_scans};
pub use rewrites::dependencies::drop_false_dependencies;
pub use settings::{PARTITIONS_SETTING, translate_setting};
pub use subqueries::{Materialized, expand_row_tests, view_with_subqueries};
pub use syntax::copy::copy_within;
pub use syntax::dialect::{ManylaneDialect, visit_statement};
pub use syntax::option_value::OptionValue;
pub use syntax::parameters::{Parameters, placeholder_name};
pub use syntax::parse::{MAX_NESTING, ReportKind, STACK_BYTES, Statement, statements};
pub use syntax::vector_tables::{
    MATRIX_FUNCTION, NEAREST_FUNCTION, SIDE_PREFIXES, expand_vector_tables, is_function_name,
    positional_argument, text_argument,
};
pub use time_format::chrono_format;
pub use time_zone::into_time_zone;
pub use times::{intervals_as_durations, settle_view_times};
pub use types::named_type;
pub use upstream::parameter_casts::cast_parameters;
