//! What manylane changes in DataFusion's planning, so that its answers are PostgreSQL's.
//!
//! Each area's module adds its rules and functions to [`Corrections`]. A plan may be analysed more than once, so every
//! rule leaves its own output alone. In order, a statement meets:
//!
//! 1. the rewrites of the syntax tree, only in manylane's own dialect;
//! 2. the planners of expressions;
//! 3. the analyzer: its rules up to type coercion, the [`ExprRule`]s, and then the rest;
//! 4. the optimizer.

use std::sync::{Arc, OnceLock};

use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result};
use datafusion::config::ConfigOptions;
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::ExprPlanner;
use datafusion::logical_expr::{AggregateUDF, Expr, ScalarUDF};
use datafusion::optimizer::{AnalyzerRule, OptimizerRule};
use datafusion::sql::parser::Statement;

/// Rewrites one node of an expression, whose types have been coerced and whose children have been rewritten. It keeps
/// the node's type.
pub(crate) type ExprRule = fn(Expr, &DFSchema, &ConfigOptions) -> Result<Transformed<Expr>>;

/// The parts of a context's planning that are being corrected.
#[derive(Default)]
pub(crate) struct Corrections {
    /// They run before the context's own.
    pub expr_planners: Vec<Arc<dyn ExprPlanner>>,
    /// They run before the context's own analyzer rules, and so before type coercion.
    pub before_coercion: Vec<Arc<dyn AnalyzerRule + Send + Sync>>,
    pub expr_rules: Vec<ExprRule>,
    /// They run after the [`ExprRule`]s.
    pub after_coercion: Vec<Arc<dyn AnalyzerRule + Send + Sync>>,
    /// All of the context's, in their order.
    pub optimizer: Vec<Arc<dyn OptimizerRule + Send + Sync>>,
    /// Each takes its name, unless the context has a function of the user's by that name.
    pub functions: Vec<Arc<ScalarUDF>>,
    /// Likewise.
    pub aggregates: Vec<Arc<AggregateUDF>>,
    /// Functions that plans call and SQL cannot name. A cluster's processes look them up by name.
    pub unlisted: Vec<Arc<ScalarUDF>>,
}

/// All areas together. Some functions need them for expressions of their own, such as the cast of an array's elements.
pub(crate) struct Installer {
    pub install: fn(&mut SessionState) -> Result<()>,
    pub rewrite_syntax: fn(&mut Statement, &SessionState) -> Result<()>,
}

/// It is set before any context has those functions.
pub(crate) static INSTALLER: OnceLock<Installer> = OnceLock::new();
