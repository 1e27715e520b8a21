//! From SQL text to a logical plan. It knows nothing of physical plans, kernels or stores.
//!
//! | Module | Job |
//! |---|---|
//! | `syntax` | The dialect, the parser and parameters |
//! | [`binder`] | Resolves the names of columns, in any letter case |
//! | [`functions`] | The functions that manylane adds, and `CREATE FUNCTION` |
//! | `statements` | `DESCRIBE`, `SUMMARIZE`, `SET` and `RESET` |
//! | `time_zone` | Puts a connection's times into its zone |
//! | `rewrite`, `types`, `time_format` | Helpers for logical plans, the names of types, and `%` patterns |
//! | `upstream` | Corrections of DataFusion's faults |
//!
//! This crate is a layer of `manylane`, whose users should use only that one.

pub mod binder;
pub mod functions;
mod rewrite;
mod statements;
mod syntax;
mod time_format;
mod time_zone;
mod types;
mod upstream;

pub use functions::defined;
pub use rewrite::{keeping_names, replace_scans};
pub use statements::variables::PARTITIONS;
pub use statements::{describe, variables};
pub use syntax::ast::alias;
pub use syntax::copy::copy_within;
pub use syntax::dialect::{ManylaneDialect, visit};
pub use syntax::option_value::OptionValue;
pub use syntax::parameters::{Parameters, placeholder};
pub use syntax::parse::{MAX_NESTING, ReportKind, STACK_BYTES, Statement, statements};
pub use syntax::vector_tables::{
    MATRIX, NEAREST, SIDE_PREFIXES, is_named, spell_out_tables, text, unnamed,
};
pub use time_format::chrono_format;
pub use time_zone::into_zone;
pub use types::named_type;
pub use upstream::lost_dml_filters::is_idle;
pub use upstream::negation::ArithmeticNegation;
pub use upstream::table_function_identity::tell_apart;
pub use upstream::{literal_precision, negation};
