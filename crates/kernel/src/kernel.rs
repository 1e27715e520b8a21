//! A verified kernel and its parts.

use crate::opcodes::opcodes;
use crate::vector::ListType;
use crate::{BinaryOp, Fold, Op, Scalar, Type, Value};

/// An operation and the type of its result. Effects have the type `Bool`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Instruction {
    pub op: Op,
    pub ty: Type,
}

opcodes! {
    /// How a reduction folds its rows.
    ReduceOp {
        /// The number of rows, as an `I64`. The reduction's `value` is its `mask`.
        Count = "count",
        /// Of `I64`, `U64` or `F64`. Integers wrap; floats are added in any order.
        Sum = "sum",
        /// Of any number, in the order of [`BinaryOp::Min`].
        Min = "min",
        /// Of any number, in the order of [`BinaryOp::Max`].
        Max = "max",
    }
}

impl ReduceOp {
    /// Whether the reduction is defined on values of `ty`.
    pub const fn accepts(self, ty: Type) -> bool {
        match self {
            Self::Count => matches!(ty, Type::Bool),
            Self::Sum => matches!(ty, Type::I64 | Type::U64 | Type::F64),
            Self::Min | Self::Max => !matches!(ty, Type::Bool),
        }
    }

    /// The result over no rows, for values of `ty`.
    pub fn identity(self, ty: Type) -> Scalar {
        match self {
            Self::Count => Scalar::from(0_i64),
            Self::Sum => Scalar::int(ty, 0),
            Self::Min if ty.is_float() => Scalar::nan(ty),
            Self::Min => Scalar::int(ty, ty.range().1),
            Self::Max => Scalar::float(ty, f64::NEG_INFINITY),
        }
    }

    /// The operation that merges two partial results.
    pub const fn merger(self) -> BinaryOp {
        match self {
            Self::Count | Self::Sum => BinaryOp::Add,
            Self::Min => BinaryOp::Min,
            Self::Max => BinaryOp::Max,
        }
    }

    /// Two partial results as one.
    pub fn merge(self, a: Scalar, b: Scalar) -> Scalar {
        self.merger().evaluate(a, b).canonical()
    }
}

/// A fold of `value` over the rows that are kept and for which `mask` is true.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Reduction {
    pub op: ReduceOp,
    pub value: Value,
    pub mask: Value,
}

impl Reduction {
    /// Counts the rows for which `mask` is true.
    pub const fn count(mask: Value) -> Self {
        Self {
            op: ReduceOp::Count,
            value: mask,
            mask,
        }
    }
}

/// What becomes of the rows that a kernel keeps. A sink writes NaN as [`Scalar::nan`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Sink {
    /// One column for each value, with the rows in their input order.
    Emit(Vec<Value>),
    /// One scalar for each reduction.
    Reduce(Vec<Reduction>),
    /// One state for each distinct key. A NaN in a state may be any NaN.
    Group {
        /// `U64`s, at most [`MAX_KEY_WORDS`](crate::group::MAX_KEY_WORDS).
        keys: Vec<Value>,
        /// The parts of the state.
        folds: Vec<Fold>,
    },
}

impl Sink {
    /// The values that the sink reads.
    pub fn operands(&self) -> Vec<Value> {
        match self {
            Self::Emit(values) => values.clone(),
            Self::Reduce(reductions) => reductions.iter().flat_map(|r| [r.value, r.mask]).collect(),
            Self::Group { keys, folds } => {
                let folded = folds.iter().flat_map(|fold| fold.operands());
                let folded = folded.map(|(value, _)| value);
                keys.iter().copied().chain(folded).collect()
            }
        }
    }

    pub(crate) fn map_operands(&self, f: impl Fn(Value) -> Value) -> Self {
        match self {
            Self::Emit(values) => Self::Emit(values.iter().map(|&value| f(value)).collect()),
            Self::Reduce(reductions) => Self::Reduce(
                reductions
                    .iter()
                    .map(|r| Reduction {
                        op: r.op,
                        value: f(r.value),
                        mask: f(r.mask),
                    })
                    .collect(),
            ),
            Self::Group { keys, folds } => Self::Group {
                keys: keys.iter().map(|&key| f(key)).collect(),
                folds: folds.iter().map(|fold| fold.map_operands(&f)).collect(),
            },
        }
    }
}

/// Code that has passed the verifier: every operand is defined before its use, and every type fits.
///
/// Only [`Builder::finish`](crate::Builder::finish) makes one, so back ends need not check again.
/// Passes keep the columns, the arguments, the tables and the sink's outputs in their places, even when the
/// code no longer reads some of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub(crate) columns: Vec<Type>,
    pub(crate) lists: Vec<(usize, ListType)>,
    pub(crate) arguments: Vec<Type>,
    pub(crate) tables: Vec<Type>,
    pub(crate) code: Vec<Instruction>,
    pub(crate) sink: Sink,
}

impl Kernel {
    /// The types of the input columns.
    pub fn columns(&self) -> &[Type] {
        &self.columns
    }

    /// The columns that hold vectors, each with its index.
    pub fn lists(&self) -> &[(usize, ListType)] {
        &self.lists
    }

    /// The column of vectors that `value` reads, if it reads one.
    pub fn list(&self, value: Value) -> Option<(usize, ListType)> {
        let mut lists = self.lists.iter().copied();
        lists.find(|&(column, _)| self.op(value) == Op::Column(column))
    }

    /// The types of the arguments.
    pub fn arguments(&self) -> &[Type] {
        &self.arguments
    }

    /// The types of the tables.
    pub fn tables(&self) -> &[Type] {
        &self.tables
    }

    /// Whether `arguments` and `tables` have this kernel's types.
    pub fn takes(&self, arguments: &[Scalar], tables: &[crate::Table]) -> bool {
        let (arguments, tables) = (arguments.iter(), tables.iter());
        arguments.map(|a| a.ty()).eq(self.arguments.iter().copied())
            && tables.map(|t| t.ty()).eq(self.tables.iter().copied())
    }

    /// The instructions in order, each with the value that it defines.
    pub fn code(
        &self,
    ) -> impl DoubleEndedIterator<Item = (Value, Instruction)> + ExactSizeIterator {
        let numbered = self.code.iter().enumerate();
        numbered.map(|(index, &instruction)| (Value(index as u32), instruction))
    }

    /// What becomes of the rows that are kept.
    pub fn sink(&self) -> &Sink {
        &self.sink
    }

    /// The operation that defines `value`.
    pub fn op(&self, value: Value) -> Op {
        self.code[value.index()].op
    }

    /// The type of `value`.
    pub fn ty(&self, value: Value) -> Type {
        self.code[value.index()].ty
    }

    /// Whether any row can be dropped.
    pub fn filters(&self) -> bool {
        self.code.iter().any(|i| matches!(i.op, Op::Filter(_)))
    }

    /// Whether a row can reach the sink more than once.
    pub fn repeats(&self) -> bool {
        self.code.iter().any(|i| matches!(i.op, Op::Each(_)))
    }

    /// Whether its emitted rows come with a bitmap of the input rows that were kept.
    pub fn reports_kept(&self) -> bool {
        self.filters() && !self.repeats()
    }

    /// Whether any row can fail.
    pub fn can_fail(&self) -> bool {
        self.code.iter().any(|i| matches!(i.op, Op::Fail(_)))
    }

    /// Whether any value has the type `ty`.
    pub fn uses(&self, ty: Type) -> bool {
        self.code.iter().any(|i| i.ty == ty)
    }
}
