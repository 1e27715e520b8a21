//! Turns a chain of DataFusion operators into a kernel.
//!
//! NULL and errors end here. A value's validity becomes a boolean of its own, and an operation that
//! can fail raises a flag that is masked by validity and by the `CASE` arm that it stands in.
//!
//! [`lower`] makes a pipeline's kernel. [`check`] asks whether one node of an expression has a
//! kernel form, by lowering that node alone, so the two cannot disagree.

pub(crate) mod aggregate;
mod calendar;
mod cast;
mod decimal;
pub(crate) mod expr;
pub(crate) mod function;
pub(crate) mod group;
mod half;
pub(crate) mod join;
mod logic;
pub(crate) mod pipeline;
pub(crate) mod source;
pub(crate) mod text;
mod time;
mod vector;
mod wide;
pub(crate) mod word;

use std::collections::HashMap;
use std::fmt;

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{DataFusionError, ScalarValue};
use manylane_common::ExprRef;
use manylane_kernel::{Builder, Kernel, Scalar, Value};

use aggregate::Total;
use group::GroupLayout;
use join::JoinEnding;
use source::{KernelInput, Source, TableInput, Variant};

/// Why something stays with DataFusion: the words that follow `not fused:` in `EXPLAIN`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NotFused(pub String);

impl NotFused {
    pub fn no_form(what: impl fmt::Display) -> Self {
        Self(format!("{what} has no kernel form"))
    }
}

impl From<DataFusionError> for NotFused {
    fn from(error: DataFusionError) -> Self {
        Self(error.strip_backtrace())
    }
}

pub type Lowered<T> = Result<T, NotFused>;

/// Where one of the pipeline's output columns comes from.
#[derive(Clone, Debug)]
pub enum Output {
    /// It goes round the kernel.
    Source(Source),
    /// The same value in every row.
    Literal(ScalarValue),
    /// Emitted columns, by their place in the sink.
    Emitted {
        values: usize,
        high: Option<usize>,
        validity: Option<usize>,
    },
}

/// How emitted columns become batches.
#[derive(Debug)]
pub struct RowLayout {
    pub outputs: Vec<Output>,
    /// For each relation, the place in the sink of its row. That is left out if no output needs it,
    /// and for the input if the kernel gives each row at most once.
    pub rows: Vec<Option<usize>>,
    pub ending: Option<JoinEnding>,
    /// For a top-k, the place in the sink of each row's place in the order.
    pub order: Option<usize>,
}

/// How the sink's result becomes the pipeline's output.
#[derive(Debug)]
pub enum Finish {
    Rows(RowLayout),
    Totals(Vec<Total>),
    Groups(GroupLayout),
}

/// A kernel, and how it connects to DataFusion's batches.
#[derive(Debug)]
pub struct Lowering {
    pub kernel: Kernel,
    pub inputs: Vec<KernelInput>,
    pub tables: Vec<TableInput>,
    pub arguments: Vec<Scalar>,
    /// All that the kernel reads, or relies on the facts of.
    pub sources: Vec<Source>,
    pub finish: Finish,
}

/// A SQL value. Where `valid` is false, `value` is arbitrary.
#[derive(Clone, Debug)]
struct Operand {
    value: Value,
    /// For a decimal that may not fit `value`, its high word.
    high: Option<Value>,
    /// A decimal's digits, as an integer, are at most `2^bits` in size.
    bits: u32,
    valid: Value,
    ty: DataType,
}

/// A column between two steps.
#[derive(Clone, Debug)]
enum Slot {
    Source(Source),
    Literal(ScalarValue),
    Computed(Operand),
}

/// The input, or the build side of a join.
struct Relation {
    schema: SchemaRef,
    /// For a build side, the row that has been matched.
    row: Option<Value>,
}

struct Lowerer {
    b: Builder,
    always: Value,
    never: Value,
    variant: Variant,
    /// The schema that the current step reads, and what each of its columns is.
    schema: SchemaRef,
    slots: Vec<Slot>,
    relations: Vec<Relation>,
    /// Whether any row may have been dropped so far, and whether before the current step.
    has_dropped: bool,
    had_dropped: bool,
    /// The values of an [`JoinEnding`].
    ending: Option<(Option<Value>, Option<[Value; 2]>)>,
    inputs: Vec<KernelInput>,
    tables: Vec<TableInput>,
    arguments: Vec<Scalar>,
    sources: Vec<Source>,
    read: HashMap<KernelInput, Value>,
    bound: Vec<(ExprRef, Operand)>,
    /// For a truncated time, the number of its bucket and the ticks in one.
    buckets: HashMap<Value, (Value, u64)>,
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
            schema,
            slots: Vec::new(),
            relations: Vec::new(),
            has_dropped: false,
            had_dropped: false,
            ending: None,
            inputs: Vec::new(),
            tables: Vec::new(),
            arguments: Vec::new(),
            sources: Vec::new(),
            read: HashMap::new(),
            bound: Vec::new(),
            buckets: HashMap::new(),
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

/// The place of `item` in `items`, which gets it if it is new.
fn place<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    let known = items.iter().position(|known| *known == item);
    known.unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}

/// Whether the root of `expr`, which is no [leaf](is_leaf), has a kernel form if its children
/// arrive as columns.
pub fn check(expr: &ExprRef, schema: &SchemaRef) -> Lowered<()> {
    let mut lowerer = Lowerer::shallow(schema);
    lowerer.node(expr, lowerer.always).map(drop)
}
