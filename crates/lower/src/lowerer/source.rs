//! How the host's data enters a kernel: as columns for the input, and as tables for a build side.
//!
//! A kernel is specialised for what its sources have been seen to hold. A partition starts with the
//! [`Variant`] for columns without NULLs, and lowers again at its first NULL or at a longer decimal.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use manylane_common::ExprRef;
use manylane_kernel::vector::Element;
use manylane_kernel::{Bind, Builder, Scalar, Table, Type, Value};

use super::decimal::{NARROW_BITS, WIDE_BITS, digits};
use super::join::JoinKeys;
use super::{Lowerer, SqlValue, intern};
use crate::not_fused::Lowered;
use crate::types::kernel_type;

/// A column that the host has, or an expression on strings that it computes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    /// Zero for the input, and from one on the build side of each join.
    pub relation: usize,
    /// The relation's columns that it reads.
    pub columns: Vec<usize>,
    /// It reads `columns` by their indices in that list. Without it, the source is the one column.
    pub expr: Option<ExprRef>,
    /// The type of its values.
    pub ty: DataType,
}

impl Source {
    /// The column that it is an unchanged copy of.
    pub fn column(&self) -> Option<usize> {
        self.expr.is_none().then(|| self.columns[0])
    }
}

/// DataFusion takes `IN` lists in different orders for equal, but hashes them by their order. This hash ignores the order.
impl Hash for Source {
    fn hash<H: Hasher>(&self, state: &mut H) {
        fn of_leaves(expr: &ExprRef) -> u64 {
            let leaves = expr.children().into_iter().map(of_leaves);
            (leaves.reduce(u64::wrapping_add))
                .unwrap_or_else(|| BuildHasherDefault::<DefaultHasher>::default().hash_one(expr))
        }
        let expr = self.expr.as_ref().map(of_leaves);
        (self.relation, &self.columns, expr, &self.ty).hash(state);
    }
}

/// One array's worth of a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ColumnPart {
    /// For each row, whether it is not NULL.
    Validity,
    /// For a decimal, its low bits.
    Values(Type),
    /// A decimal's high word.
    High,
    /// The spans and numbers of vectors.
    Lists(Element),
    /// For each vector, whether it is there and has no NULL in it.
    Complete,
    /// For each string a `U32`, which the host can turn back into it.
    Codes,
    /// For each string its first eight bytes, as a `U64` that sorts as they do.
    Prefix,
    /// For each string its `U32` among the keys of a join's build side.
    KeyCodes {
        /// The build side, numbered as in [`Source::relation`].
        relation: usize,
        /// Which of the join's keys.
        key: usize,
    },
}

impl ColumnPart {
    /// The type in which a kernel reads it.
    pub fn ty(self) -> Type {
        match self {
            Self::Validity | Self::Complete => Type::Bool,
            Self::Lists(_) | Self::Prefix => Type::U64,
            Self::Values(ty) => ty,
            Self::High => Type::I64,
            Self::Codes | Self::KeyCodes { .. } => Type::U32,
        }
    }
}

/// One array that the host binds to a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelInput {
    /// What it is made from.
    pub source: Source,
    /// Which of the source's arrays it is.
    pub part: ColumnPart,
}

/// Where one of the kernel's tables comes from.
#[derive(Clone, Debug)]
pub enum TableInput {
    /// One that lowering has at hand: part of a join's index, or a constant vector.
    Known(Table),
    /// A column of a build side. Booleans take a byte each.
    Built(KernelInput),
}

/// What a source has been seen to hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ObservedProperties {
    /// A source without NULLs costs no validity logic.
    pub has_nulls: bool,
    /// For a decimal, the most [`bits_of`](manylane_common::encoding::decimals::bits_of) any value.
    pub bits: u32,
    /// For vectors, the length of the first to have any numbers.
    pub len: u32,
}

impl ObservedProperties {
    /// The properties that cover the rows of both.
    pub fn or(self, other: Self) -> Self {
        Self {
            has_nulls: self.has_nulls || other.has_nulls,
            bits: self.bits.max(other.bits),
            len: if self.len > 0 { self.len } else { other.len },
        }
    }
}

/// What is known of the data. Each variant of a pipeline is a kernel of its own.
#[derive(Clone, Debug, Default)]
pub struct Variant {
    /// Whether this only asks if the steps can be fused at all, which assumes the worst of every source.
    pub is_dry_run: bool,
    /// A source that is left out has no NULLs, and decimals of no bits.
    pub observed: HashMap<Source, ObservedProperties>,
    /// The start, step and length of the integer series that is the input, if it is one.
    pub series: Option<(i64, i64, u64)>,
    /// The input's columns that arrive as dictionaries.
    pub dictionaries: BTreeSet<usize>,
    /// Whether the query is running, so that its scalar subqueries have their values.
    pub is_running: bool,
    /// For each join, once its build side has been read.
    pub joins: Vec<Arc<JoinKeys>>,
}

impl Bind for Lowerer {
    fn builder(&mut self) -> &mut Builder {
        &mut self.b
    }

    fn argument(&mut self, value: Scalar) -> Value {
        self.arguments.push(value);
        self.b.argument(value.ty())
    }

    fn table(&mut self, table: &Table) -> usize {
        self.tables.push(TableInput::Known(table.clone()));
        self.b.table(table.ty())
    }
}

impl Lowerer {
    pub(super) fn observed(&mut self, source: &Source) -> ObservedProperties {
        intern(&mut self.sources, source.clone());
        match self.variant.is_dry_run {
            true => ObservedProperties {
                has_nulls: true,
                bits: WIDE_BITS + 1,
                len: 0,
            },
            false => self
                .variant
                .observed
                .get(source)
                .copied()
                .unwrap_or_default(),
        }
    }

    pub(super) fn read_part(&mut self, source: &Source, part: ColumnPart) -> Value {
        intern(&mut self.sources, source.clone());
        let input = KernelInput {
            source: source.clone(),
            part,
        };
        if let Some(&value) = self.read.get(&input) {
            return value;
        }
        let value = match self.relations[source.relation].row {
            None => {
                self.inputs.push(input.clone());
                self.b.column(part.ty())
            }
            Some(row) => {
                self.tables.push(TableInput::Built(input.clone()));
                let is_bool = part.ty() == Type::Bool;
                let table = self.b.table(if is_bool { Type::U8 } else { part.ty() });
                let value = self.b.lookup(table, row);
                self.b.convert(value, part.ty())
            }
        };
        self.read.insert(input, value);
        value
    }

    pub(super) fn read_validity(&mut self, source: &Source) -> Value {
        match self.observed(source).has_nulls {
            true => self.read_part(source, ColumnPart::Validity),
            false => self.always,
        }
    }

    pub(super) fn read(&mut self, source: &Source) -> Lowered<SqlValue> {
        if source.ty == DataType::Float16 {
            let bits = self.read_part(source, ColumnPart::Values(Type::U16));
            return Ok(SqlValue::new(
                self.widen_half(bits),
                self.read_validity(source),
                DataType::Float16,
            ));
        }
        let (ty, bits) = (kernel_type(&source.ty)?, self.observed(source).bits);
        let is_decimal = digits(&source.ty).is_some();
        let stored = if is_decimal && bits < 32 {
            Type::I32
        } else {
            ty
        };
        let value = self.read_part(source, ColumnPart::Values(stored));
        Ok(SqlValue {
            value: self.b.convert(value, ty),
            high: (is_decimal && bits > NARROW_BITS)
                .then(|| self.read_part(source, ColumnPart::High)),
            bits,
            valid: self.read_validity(source),
            ty: source.ty.clone(),
        })
    }
}
