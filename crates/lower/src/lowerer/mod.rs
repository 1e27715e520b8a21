//! Turns a chain of DataFusion operators into a kernel.
//!
//! Back ends know nothing of NULL or of errors, so both become values here. A value's validity is a
//! boolean of its own. Every operation is total, and one that SQL can fail on is preceded by a `fail`
//! instruction, masked by validity and by the `CASE` arm that it stands in.
//!
//! [`lower`](pipeline::lower) makes a pipeline's kernel. [`check_node`] asks whether one node of an
//! expression has a kernel form, by lowering that node alone, so the two cannot disagree.
//!
//! | Module | Job |
//! |---|---|
//! | `pipeline` | Filters and projections, the order of the steps, and the sink |
//! | `source` | Input columns and build sides, and the [`Variant`] that a kernel is specialised for |
//! | `join`, `aggregate`, `group` | Probes, reductions and grouped aggregates |
//! | `expr`, `cast`, `function` | Operators, casts and scalar functions |
//! | `number`, `integer` | Arithmetic that may fail, and the bounds of integers that spare it checks |
//! | `float` | Math functions, and the rounding of floats |
//! | `decimal`, `wide`, `half` | Decimals, 128-bit integers and 16-bit floats |
//! | `time`, `calendar` | Functions of dates and times |
//! | `text`, `vector` | Expressions on strings, which the host computes, and distances of vectors |
//! | `logic`, `word` | Booleans, and values as keys and sort ranks |

pub(crate) mod aggregate;
mod calendar;
mod cast;
mod decimal;
mod expr;
mod float;
pub(crate) mod function;
pub(crate) mod group;
mod half;
mod integer;
pub(crate) mod join;
mod logic;
mod number;
pub(crate) mod pipeline;
pub(crate) mod source;
pub(crate) mod text;
mod time;
mod time_arithmetic;
mod vector;
mod wide;
pub(crate) mod word;

use std::collections::HashMap;

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::ScalarValue;
use manylane_common::ExprRef;
use manylane_kernel::{Builder, Kernel, Scalar, Value};

use crate::not_fused::Lowered;
use aggregate::TotalColumn;
use group::GroupLayout;
use join::JoinEnding;
use source::{KernelInput, Source, TableInput, Variant};

/// Where one of the pipeline's output columns comes from.
#[derive(Clone, Debug)]
pub enum OutputColumn {
    /// It bypasses the kernel: the host selects the rows that come out.
    Source(Source),
    /// The same value in every row.
    Literal(ScalarValue),
    /// Columns that the kernel emits, by their indices in the sink.
    Emitted {
        /// The values, or the low words of a decimal.
        values: usize,
        /// The high words of a decimal that needs two.
        high: Option<usize>,
        /// Absent if no value can be NULL.
        validity: Option<usize>,
    },
}

/// How emitted columns become batches.
#[derive(Debug)]
pub struct RowLayout {
    /// One for each column of the pipeline's schema.
    pub outputs: Vec<OutputColumn>,
    /// For each relation, the index in the sink of its row number. That is left out if no output needs
    /// it, and for the input if the kernel gives each row at most once.
    pub rows: Vec<Option<usize>>,
    /// What is left to the host, if a join ends the pipeline.
    pub ending: Option<JoinEnding>,
    /// For a top-k, the index in the sink of each row's sort rank.
    pub order: Option<usize>,
}

/// How the sink's result becomes the pipeline's output.
#[derive(Debug)]
pub enum Finish {
    /// The sink emits rows.
    Rows(RowLayout),
    /// It reduces all rows to one partial state, with these columns.
    Totals(Vec<TotalColumn>),
    /// It gives a partial state for each group.
    Groups(GroupLayout),
}

/// A kernel, and how it connects to DataFusion's batches.
#[derive(Debug)]
pub struct Lowering {
    /// Verified, and optimised unless this is a dry run.
    pub kernel: Kernel,
    /// What to bind to each of its columns.
    pub inputs: Vec<KernelInput>,
    /// What to bind to each of its tables.
    pub tables: Vec<TableInput>,
    /// The value of each of its arguments.
    pub arguments: Vec<Scalar>,
    /// All that the kernel reads, or whose [observed properties](source::ObservedProperties) it relies on.
    pub sources: Vec<Source>,
    /// How to read its sink's result.
    pub finish: Finish,
}

/// Whether the root of `expr`, which is no [leaf](crate::is_leaf), has a kernel form if its children
/// arrive as columns.
pub fn check_node(expr: &ExprRef, schema: &SchemaRef) -> Lowered<()> {
    let mut lowerer = Lowerer::shallow(schema);
    lowerer.node(expr, lowerer.always).map(drop)
}

/// A value and its validity. Where `valid` is false, `value` is arbitrary.
#[derive(Clone, Debug)]
struct SqlValue {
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
enum ColumnSlot {
    Source(Source),
    Literal(ScalarValue),
    Computed(SqlValue),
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
    slots: Vec<ColumnSlot>,
    relations: Vec<Relation>,
    /// Whether any row may have been dropped so far, and whether before the current step.
    has_dropped: bool,
    had_dropped: bool,
    /// The values of a [`JoinEnding`].
    ending: Option<(Option<Value>, Option<[Value; 2]>)>,
    inputs: Vec<KernelInput>,
    tables: Vec<TableInput>,
    arguments: Vec<Scalar>,
    sources: Vec<Source>,
    read: HashMap<KernelInput, Value>,
    bound: Vec<(ExprRef, SqlValue)>,
    /// For a truncated time, the number of its bucket and the ticks in one.
    buckets: HashMap<Value, (Value, u64)>,
    /// The bounds that some integers are known to have.
    bounds: HashMap<Value, integer::Bounds>,
    /// Whether an expression's children are taken as given, as [`check_node`] wants.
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
            bounds: HashMap::new(),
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

/// The index of `item` in `items`, to which it is appended if it is new.
fn intern<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    let known = items.iter().position(|known| *known == item);
    known.unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}
