//! A column of lists, seen as vectors without a copy of their numbers.
//!
//! A device gets Arrow's array of numbers, and a *span* for each row with its start and length. So no
//! number is copied on the CPU, lengths may vary, and one compiled kernel serves them all.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, OffsetSizeTrait};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, exec_err, internal_err};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::expressions::CastExpr;
use manylane_common::ExprRef;
use manylane_common::batch::bytes;
use manylane_kernel::vector::{Element, List, Lists, MAX_LEN, span};

use crate::leaf::is_leaf;

/// The type of the items of `ty`, if it is a list.
pub(super) fn item_of(ty: &DataType) -> Option<&DataType> {
    match ty {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            Some(item.data_type())
        }
        _ => None,
    }
}

fn element(ty: &DataType) -> Option<Element> {
    match ty {
        DataType::Float16 => Some(Element::F16),
        DataType::Float32 => Some(Element::F32),
        DataType::Float64 => Some(Element::F64),
        _ => None,
    }
}

/// The type of the numbers, if `ty` is a list of floats.
pub fn element_of(ty: &DataType) -> Option<Element> {
    element(item_of(ty)?)
}

/// Whether `expr` is the cast that DataFusion's functions put around a vector. It changes no value, so devices
/// read what is inside.
fn widens(expr: &ExprRef, schema: &Schema) -> bool {
    expr.downcast_ref::<CastExpr>().is_some_and(|cast| {
        !matches!(cast.cast_type(), DataType::FixedSizeList(..))
            && element_of(cast.cast_type()) == Some(Element::F64)
            && cast
                .expr()
                .data_type(schema)
                .is_ok_and(|from| element_of(&from).is_some())
    })
}

/// `expr` without the casts to `DOUBLE[]` that DataFusion's functions put around a vector.
pub fn without_widening<'a>(mut expr: &'a ExprRef, schema: &Schema) -> &'a ExprRef {
    while widens(expr, schema) {
        expr = expr.children()[0];
    }
    expr
}

/// Whether `expr` is such a cast of a [leaf](is_leaf).
pub(crate) fn is_widening(expr: &ExprRef, schema: &Schema) -> bool {
    !is_leaf(expr) && is_leaf(without_widening(expr, schema))
}

/// An Arrow column of lists in the form that devices read, with its two levels of NULLs.
#[derive(Clone, Debug)]
pub struct VectorColumn {
    element: Element,
    /// Empty for NULL.
    spans: ScalarBuffer<u64>,
    numbers: Buffer,
    nulls: Option<NullBuffer>,
    number_nulls: Option<NullBuffer>,
}

impl VectorColumn {
    /// Numbers other than floats are copied, as `DOUBLE`s. A column of bare numbers gives vectors of one.
    pub fn new(array: &ArrayRef) -> Result<Self> {
        fn bounds<O: OffsetSizeTrait>(offsets: &[O]) -> Vec<usize> {
            offsets.iter().map(|offset| offset.as_usize()).collect()
        }
        let every = |len: usize| (0..=array.len()).map(|row| row * len).collect();
        let (numbers, bounds): (_, Vec<usize>) = match array.data_type() {
            DataType::List(_) => (
                array.as_list::<i32>().values(),
                bounds(array.as_list::<i32>().offsets()),
            ),
            DataType::LargeList(_) => (
                array.as_list::<i64>().values(),
                bounds(array.as_list::<i64>().offsets()),
            ),
            DataType::FixedSizeList(_, len) => {
                (array.as_fixed_size_list().values(), every(*len as usize))
            }
            _ => (array, every(1)),
        };
        // A slice of a list has the numbers of all rows.
        let mut numbers = numbers.slice(bounds[0], bounds[array.len()] - bounds[0]);
        if element(numbers.data_type()).is_none() {
            numbers = cast(&numbers, &DataType::Float64)?;
        }
        let (Some(element), nulls) = (element(numbers.data_type()), array.logical_nulls()) else {
            return internal_err!("a cast gave another type");
        };
        let span = |(row, bound): (usize, &[usize])| match bound[1] - bound[0] {
            _ if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) => Ok(0),
            len @ ..=MAX_LEN => Ok(span(bound[0] - bounds[0], len)),
            len => exec_err!("a vector has {len} numbers, and can have at most {MAX_LEN}"),
        };
        Ok(Self {
            element,
            spans: bounds
                .windows(2)
                .enumerate()
                .map(span)
                .collect::<Result<Vec<_>>>()?
                .into(),
            numbers: (bytes(&numbers).cloned()).unwrap_or_default(),
            number_nulls: numbers
                .nulls()
                .filter(|nulls| nulls.null_count() > 0)
                .cloned(),
            nulls,
        })
    }

    /// All `rows` share the numbers of a scalar.
    pub(crate) fn of_value(value: &ColumnarValue, rows: usize) -> Result<Self> {
        let ColumnarValue::Scalar(scalar) = value else {
            return Self::new(&value.to_array(rows)?);
        };
        let one = Self::new(&scalar.to_array()?)?;
        Ok(Self {
            spans: vec![one.spans[0]; rows].into(),
            nulls: one.is_null(0).then(|| NullBuffer::new_null(rows)),
            ..one
        })
    }

    /// The spans and numbers, to hand to a device.
    #[inline]
    pub fn lists(&self) -> Lists<'_> {
        Lists {
            spans: &self.spans,
            numbers: List {
                element: self.element,
                bytes: &self.numbers,
            },
        }
    }

    /// The numbers in `row`, of which NULL has none.
    #[inline]
    pub fn len_of(&self, row: usize) -> usize {
        self.lists().range(row).len()
    }

    /// Whether the whole vector in `row` is NULL.
    #[inline]
    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    /// Whether any vector has a NULL in it.
    #[inline]
    pub fn has_null_numbers(&self) -> bool {
        self.number_nulls.is_some()
    }

    /// Which numbers of `row` are not NULL, or `None` if no vector has a NULL in it.
    #[inline]
    pub fn number_validity(&self, row: usize) -> Option<BooleanBuffer> {
        let range = self.lists().range(row);
        Some(
            self.number_nulls
                .as_ref()?
                .inner()
                .slice(range.start, range.len()),
        )
    }

    /// Whether `row` has a vector, with no NULL in it.
    #[inline]
    pub fn is_complete(&self, row: usize) -> bool {
        !self.is_null(row)
            && self
                .number_validity(row)
                .is_none_or(|valid| valid.count_set_bits() == valid.len())
    }

    /// The same column with NULL for each vector that is not complete.
    pub fn only_complete(self) -> Self {
        if !self.has_null_numbers() {
            return self;
        }
        let complete = BooleanBuffer::collect_bool(self.spans.len(), |row| self.is_complete(row));
        let spans = self
            .spans
            .iter()
            .zip(&complete)
            .map(|(&span, is_complete)| span * u64::from(is_complete));
        Self {
            spans: spans.collect(),
            nulls: Some(NullBuffer::new(complete)),
            number_nulls: None,
            ..self
        }
    }
}

/// The type of list that products and transforms give for vectors of `element`.
pub(super) fn list_of(element: Element) -> DataType {
    let number = if element == Element::F64 {
        DataType::Float64
    } else {
        DataType::Float32
    };
    DataType::List(Arc::new(Field::new_list_field(number, true)))
}
