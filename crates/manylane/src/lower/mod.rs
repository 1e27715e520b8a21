//! Turns a chain of DataFusion operators into a kernel.
//!
//! NULL and errors end here. A value's validity becomes a boolean of its own, and an operation that
//! can fail raises a flag that is masked by validity and by the `CASE` arm that it stands in.
//!
//! [`lower`] makes a pipeline's kernel. [`check`] asks whether one node of an expression has a
//! kernel form, by lowering that node alone, so the two cannot disagree.

mod aggregate;
mod cast;
mod expr;
mod function;
mod logic;
mod pipeline;
mod types;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::physical_expr::PhysicalExpr;
use manylane_kernel::{Builder, Kernel, Value};

pub(crate) use aggregate::check_aggregate;
pub(crate) use expr::is_leaf;
pub(crate) use function::Builtin;
pub(crate) use pipeline::{lower, passthrough};
pub(crate) use types::{kernel_scalar, kernel_type};

pub(crate) type Expr = Arc<dyn PhysicalExpr>;

/// Why something stays with DataFusion: the words that follow `not fused:` in `EXPLAIN`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct NotFused(pub String);

impl NotFused {
    pub(crate) fn no_form(what: impl fmt::Display) -> Self {
        Self(format!("{what} has no kernel form"))
    }
}

impl From<DataFusionError> for NotFused {
    fn from(error: DataFusionError) -> Self {
        Self(error.strip_backtrace())
    }
}

pub(crate) type Lowered<T> = Result<T, NotFused>;

/// What is known of the input. Each variant of a pipeline is a kernel of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Variant {
    /// The input columns that may hold NULLs. The others cost no validity logic.
    pub nullable: BTreeSet<usize>,
    /// The start and step of the integer series that is the input, if it is one.
    pub series: Option<(i64, i64)>,
}

/// Where one of the kernel's columns comes from, by the index of a column in the input batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Input {
    Values(usize),
    Validity(usize),
}

/// Where one of the kernel's arguments comes from: a literal or a scalar subquery.
#[derive(Clone, Debug)]
pub(crate) enum Argument {
    Value(Expr),
    Validity(Expr),
}

/// Where one of the pipeline's output columns comes from.
#[derive(Clone, Debug)]
pub(crate) enum Output {
    /// An input column that goes round the kernel.
    Input(usize),
    /// The same value in every row.
    Literal(ScalarValue),
    /// Emitted columns, by their place in the sink.
    Emitted {
        values: usize,
        validity: Option<usize>,
    },
    /// A reduction, by its place in the sink. It is NULL if the count at `rows` is zero.
    Reduced { value: usize, rows: Option<usize> },
}

/// A kernel, and how it connects to DataFusion's batches.
#[derive(Debug)]
pub(crate) struct Lowering {
    pub kernel: Kernel,
    pub inputs: Vec<Input>,
    pub arguments: Vec<Argument>,
    pub outputs: Vec<Output>,
    /// The input columns whose NULLs matter to the kernel.
    pub reads: BTreeSet<usize>,
}

/// A SQL value. Where `valid` is false, `value` is arbitrary.
#[derive(Clone, Debug)]
struct Operand {
    value: Value,
    valid: Value,
    ty: DataType,
}

/// A column between two steps.
#[derive(Clone, Debug)]
enum Slot {
    Input(usize),
    Literal(ScalarValue),
    Computed(Operand),
}

struct Lowerer {
    b: Builder,
    always: Value,
    never: Value,
    variant: Variant,
    /// The schema that the current step reads, and what each of its columns is.
    schema: SchemaRef,
    slots: Vec<Slot>,
    inputs: Vec<(Input, Value)>,
    arguments: Vec<Argument>,
    bound: Vec<(Expr, Operand)>,
    reads: BTreeSet<usize>,
    /// Whether an expression's children are taken as given, as [`check`] wants.
    shallow: bool,
}

impl Lowerer {
    fn new(schema: SchemaRef, variant: Variant) -> Self {
        let mut b = Builder::new();
        Self {
            always: b.constant(true),
            never: b.constant(false),
            b,
            variant,
            slots: Vec::new(),
            schema,
            inputs: Vec::new(),
            arguments: Vec::new(),
            bound: Vec::new(),
            reads: BTreeSet::new(),
            shallow: false,
        }
    }

    fn shallow(schema: &SchemaRef) -> Self {
        Self {
            shallow: true,
            ..Self::new(schema.clone(), Variant::default())
        }
    }
}

/// Whether the root of `expr`, which is no [leaf](is_leaf), has a kernel form if its children
/// arrive as columns.
pub(crate) fn check(expr: &Expr, schema: &SchemaRef) -> Lowered<()> {
    let mut lowerer = Lowerer::shallow(schema);
    lowerer.node(expr, lowerer.always).map(drop)
}
