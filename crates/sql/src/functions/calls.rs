//! What the functions on text and arrays share: the types of their parameters, and a loop over their rows.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::common::Result;
use datafusion::logical_expr::{ColumnarValue, ScalarUDF};

use super::is_textual;

/// A function that rules and planners put into plans.
pub(crate) type Shared = LazyLock<Arc<ScalarUDF>>;

/// The type of the values of `ty`, if it is a dictionary.
pub(crate) fn decoded(ty: &DataType) -> &DataType {
    match ty {
        DataType::Dictionary(_, values) => decoded(values),
        _ => ty,
    }
}

/// The type of text that a function of a `ty` gives.
pub(crate) fn text_type(ty: &DataType) -> DataType {
    let own = Some(decoded(ty)).filter(|ty| ty.is_string());
    own.cloned().unwrap_or(DataType::Utf8)
}

/// The parameters of the first of `shapes` that `types` fit. A shape has a letter for each: `t` for text, `i` for an
/// integer, `b` for bytes and `f` for a boolean.
pub(crate) fn parameters(types: &[DataType], shapes: &[&str]) -> Option<Vec<DataType>> {
    let parameter = |(ty, letter): (&DataType, char)| match (decoded(ty), letter) {
        (ty, 't') if is_textual(ty) => Some(DataType::Utf8View),
        (ty, 'i') if ty.is_integer() || ty.is_null() => Some(DataType::Int64),
        (ty, 'b') if ty.is_binary() || ty.is_null() => Some(DataType::BinaryView),
        (DataType::Boolean, 'f') => Some(DataType::Boolean),
        _ => None,
    };
    let mut candidates = shapes.iter().filter(|shape| shape.len() == types.len());
    candidates.find_map(|shape| types.iter().zip(shape.chars()).map(parameter).collect())
}

/// `values` as arrays of one length, with text and bytes as views.
pub(crate) fn columns(values: &[ColumnarValue]) -> Result<Vec<ArrayRef>> {
    let view = |array: ArrayRef| match decoded(array.data_type()) {
        ty if ty.is_string() => cast(&array, &DataType::Utf8View),
        ty if ty.is_binary() => cast(&array, &DataType::BinaryView),
        _ => Ok(array),
    };
    let arrays = ColumnarValue::values_to_arrays(values)?;
    Ok(arrays.into_iter().map(view).collect::<Result<_, _>>()?)
}

/// One row of a call's [`columns`], in which none is NULL.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    columns: &'a [ArrayRef],
    index: usize,
}

impl<'a> Row<'a> {
    pub(crate) fn text(self, place: usize) -> &'a str {
        self.columns[place].as_string_view().value(self.index)
    }

    pub(crate) fn bytes(self, place: usize) -> &'a [u8] {
        self.columns[place].as_binary_view().value(self.index)
    }

    pub(crate) fn integer(self, place: usize) -> i64 {
        (self.columns[place].as_primitive::<Int64Type>()).value(self.index)
    }

    pub(crate) fn flag(self, place: usize) -> bool {
        self.columns[place].as_boolean().value(self.index)
    }
}

/// The rows of `columns`, or `None` for each that has a NULL.
pub(crate) fn rows(columns: &[ArrayRef]) -> impl Iterator<Item = Option<Row<'_>>> {
    let nulls: Vec<_> = columns
        .iter()
        .filter_map(|one| one.logical_nulls())
        .collect();
    (0..columns[0].len()).map(move |index| {
        let is_valid = nulls.iter().all(|nulls| nulls.is_valid(index));
        is_valid.then_some(Row { columns, index })
    })
}

/// An `A` of what `compute` gives for each row, and NULL for a row that has one.
pub(crate) fn map_rows<'a, A, T>(
    columns: &'a [ArrayRef],
    mut compute: impl FnMut(Row<'a>) -> Result<Option<T>>,
) -> Result<ColumnarValue>
where
    A: Array + FromIterator<Option<T>> + 'static,
{
    let values = rows(columns).map(|row| row.map_or(Ok(None), &mut compute));
    let values = values.collect::<Result<Vec<_>>>()?;
    Ok(ColumnarValue::Array(Arc::new(A::from_iter(values))))
}
