//! Reads a column of lists of any layout, and compares their elements as SQL does.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, Decimal128Array, DynComparator, ListArray, UInt64Array,
    make_comparator,
};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::{SortOptions, cast, take};
use datafusion::arrow::datatypes::{
    DataType, Field, Float64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit,
};
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::logical_expr::ColumnarValue;

/// The type of the elements, if `ty` is a list.
pub(crate) fn element_type(ty: &DataType) -> Option<&DataType> {
    use DataType as T;
    match ty {
        T::List(field) | T::LargeList(field) | T::FixedSizeList(field, _) => {
            Some(field.data_type())
        }
        T::ListView(field) | T::LargeListView(field) => Some(field.data_type()),
        _ => None,
    }
}

/// The type of the elements within all levels of `ty`, which is `ty` if it is no list.
pub(super) fn leaf_type(ty: &DataType) -> &DataType {
    element_type(ty).map_or(ty, leaf_type)
}

/// An argument's values. A constant is held once, since it may be a long list.
pub(super) struct Argument {
    pub values: ArrayRef,
    is_constant: bool,
}

impl Argument {
    pub(super) fn new(value: &ColumnarValue) -> Result<Self> {
        let (values, is_constant) = match value {
            ColumnarValue::Array(array) => (array.clone(), false),
            ColumnarValue::Scalar(scalar) => (scalar.to_array()?, true),
        };
        Ok(Self {
            values,
            is_constant,
        })
    }

    /// The place in `values` of the value for `row`.
    pub(super) fn at(&self, row: usize) -> usize {
        if self.is_constant { 0 } else { row }
    }
}

/// An argument that is a list.
pub(super) struct Lists {
    list: ListArray,
    is_constant: bool,
}

impl Lists {
    pub(super) fn new(value: &ColumnarValue) -> Result<Self> {
        let argument = Argument::new(value)?;
        let element = element_type(argument.values.data_type()).unwrap_or(&DataType::Null);
        let list = cast(&argument.values, &DataType::new_list(element.clone(), true))?;
        Ok(Self {
            list: list.as_list().clone(),
            is_constant: argument.is_constant,
        })
    }

    /// Like [`Self::new`], without the elements that lie outside all rows, which might fail a cast.
    pub(super) fn compact(array: &ArrayRef) -> Result<Self> {
        let all = Self::new(&ColumnarValue::Array(array.clone()))?;
        let rows = (0..array.len()).map(|row| all.range(row));
        Self::new(&ColumnarValue::Array(gather(all.elements(), rows)?))
    }

    pub(super) fn elements(&self) -> &ArrayRef {
        self.list.values()
    }

    /// The places among the elements of those of `row`, unless its list is NULL.
    pub(super) fn range(&self, row: usize) -> Option<Range<usize>> {
        let row = if self.is_constant { 0 } else { row };
        let offsets = self.list.value_offsets();
        (self.list.is_valid(row)).then(|| offsets[row] as usize..offsets[row + 1] as usize)
    }

    /// The same lists, of other `elements`.
    pub(super) fn with_elements(&self, elements: ArrayRef) -> Result<ArrayRef> {
        list_of(
            elements,
            self.list.offsets().clone(),
            self.list.nulls().cloned(),
        )
    }
}

fn list_of(
    elements: ArrayRef,
    offsets: OffsetBuffer<i32>,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    let field = Arc::new(Field::new_list_field(elements.data_type().clone(), true));
    Ok(Arc::new(ListArray::try_new(
        field, offsets, elements, nulls,
    )?))
}

/// A list for each of `rows`, of the `elements` at its places.
pub(super) fn gather(
    elements: &ArrayRef,
    rows: impl IntoIterator<Item = Option<impl Iterator<Item = usize>>>,
) -> Result<ArrayRef> {
    let (mut places, mut offsets, mut validity) = (Vec::new(), vec![0], Vec::new());
    for row in rows {
        validity.push(row.is_some());
        places.extend(row.into_iter().flatten().map(|place| place as u64));
        let end = i32::try_from(places.len());
        offsets.push(end.map_err(|_| exec_datafusion_err!("the arrays have too many elements"))?);
    }
    let elements = take(elements, &UInt64Array::from(places), None)?;
    list_of(
        elements,
        OffsetBuffer::new(offsets.into()),
        Some(validity.into()),
    )
}

/// Values that Arrow orders as SQL orders `values`: with one zero, one NaN, and an interval as its length.
pub(super) fn comparable(values: &ArrayRef) -> Result<ArrayRef> {
    Ok(match values.data_type() {
        ty if ty.is_floating() => {
            let doubles = cast(values, &DataType::Float64)?;
            let canonical = |x: f64| if x.is_nan() { f64::NAN } else { x + 0.0 };
            Arc::new((doubles.as_primitive::<Float64Type>()).unary::<_, Float64Type>(canonical))
        }
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            let length = |own: IntervalMonthDayNano| {
                let days = i128::from(own.months) * 30 + i128::from(own.days);
                days * 86_400_000_000_000 + i128::from(own.nanoseconds)
            };
            let lengths: Decimal128Array =
                (values.as_primitive::<IntervalMonthDayNanoType>()).unary(length);
            Arc::new(lengths)
        }
        ty if element_type(ty).is_some() => {
            let lists = Lists::new(&ColumnarValue::Array(values.clone()))?;
            lists.with_elements(comparable(lists.elements())?)?
        }
        _ => values.clone(),
    })
}

/// Compares a value of `left` with one of `right`. NULL equals NULL and is above all else, as within an array.
pub(super) fn comparator(left: &ArrayRef, right: &ArrayRef) -> Result<DynComparator> {
    if left.data_type().is_null() && right.data_type().is_null() {
        return Ok(Box::new(|_, _| std::cmp::Ordering::Equal));
    }
    let right = comparable(&cast(right, left.data_type())?)?;
    Ok(make_comparator(
        &comparable(left)?,
        &right,
        SortOptions::new(false, false),
    )?)
}

/// The number of rows to compute for `arguments`, which is one if all are constants.
pub(super) fn row_count(arguments: &[ColumnarValue]) -> usize {
    let length = |one: &ColumnarValue| match one {
        ColumnarValue::Array(array) => Some(array.len()),
        ColumnarValue::Scalar(_) => None,
    };
    arguments.iter().find_map(length).unwrap_or(1)
}
