//! Subscripts, and the functions that measure, search and edit an array.
//!
//! An empty array has no dimensions. A search finds NULL too, and an edit changes every match, not only the first.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array, StringArray, UInt64Array};
use datafusion::arrow::compute::{cast, concat};
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::common::{Result, exec_err};
use datafusion::functions_nested::dimension::{array_dims_udf, array_ndims_udf};
use datafusion::functions_nested::extract::{array_element_udf, array_slice_udf};
use datafusion::functions_nested::length::array_length_udf;
use datafusion::functions_nested::position::{array_position_udf, array_positions_udf};
use datafusion::functions_nested::remove::array_remove_udf;
use datafusion::functions_nested::replace::array_replace_udf;
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs};
use manylane_functions::text::{HostFunction, Nulls, call_stock};

use super::lists::{Argument, Lists, comparator, element_type, gather, row_count};
use crate::corrections::Corrections;
use crate::functions::calls::{Shared, columns, rows};

pub(super) fn install(corrections: &mut Corrections) {
    let describes = |types: &[DataType]| {
        let fits = matches!(types, [ty] if element_type(ty).is_some());
        fits.then(|| (types.to_vec(), DataType::Utf8))
    };
    let functions = [
        HostFunction::replacing(array_length_udf(), length),
        HostFunction::replacing(array_ndims_udf(), |call| {
            let count = |sizes: Vec<usize>| Some(sizes.len() as u64).filter(|&count| count > 0);
            Ok(array(
                dimensions(&call)?.map(count).collect::<UInt64Array>(),
            ))
        }),
        HostFunction::replacing(array_dims_udf(), |call| {
            let bounds = |sizes: Vec<usize>| {
                let text: String = sizes.iter().map(|size| format!("[1:{size}]")).collect();
                Some(text).filter(|text| !text.is_empty())
            };
            Ok(array(
                dimensions(&call)?.map(bounds).collect::<StringArray>(),
            ))
        })
        .typed(describes)
        .with_nulls(Nulls::Anywhere),
        HostFunction::replacing(array_position_udf(), position),
        HostFunction::replacing(array_positions_udf(), positions),
        HostFunction::replacing(array_remove_udf(), remove),
        HostFunction::replacing(array_replace_udf(), replace),
    ];
    (corrections.functions).extend(functions.map(HostFunction::build));
    (corrections.unlisted).extend([SUBSCRIPT.clone(), SLICE.clone()]);
}

fn array(values: impl Array + 'static) -> ColumnarValue {
    ColumnarValue::Array(Arc::new(values))
}

/// `array[index]`, which is NULL before the first element.
pub(super) static SUBSCRIPT: Shared = Shared::new(|| {
    let invoke = |mut call: ScalarFunctionArgs| {
        let indices = call.args[1].to_array(row_count(&call.args))?;
        let indices = indices.as_primitive::<Int64Type>().iter();
        let valid = indices.map(|index| index.filter(|&index| index > 0));
        call.args[1] = array(valid.collect::<Int64Array>());
        call_stock(&array_element_udf(), call)
    };
    let function = HostFunction::replacing(array_element_udf(), invoke);
    function.renamed("array_subscript").build()
});

/// `array[first:last:stride]`, whose bounds are moved into the array.
pub(super) static SLICE: Shared = Shared::new(|| {
    let invoke = |call: ScalarFunctionArgs| {
        let (lists, count) = (Lists::new(&call.args[0])?, row_count(&call.args));
        let bounds = call.args[1..]
            .iter()
            .map(|one| one.to_array(count).map(Into::into));
        let bounds = columns(&bounds.collect::<Result<Vec<_>>>()?)?;
        let slices = rows(&bounds).enumerate().map(|(row, bounds)| {
            let (range, bounds) = lists.range(row).zip(bounds)?;
            let at = |index: i64| range.start + index.clamp(0, range.len() as i64) as usize;
            let places = at(bounds.integer(0).saturating_sub(1))..at(bounds.integer(1));
            Some(places.step_by(bounds.integer(2).max(1) as usize))
        });
        gather(lists.elements(), slices).map(ColumnarValue::Array)
    };
    let function = HostFunction::replacing(array_slice_udf(), invoke);
    function.renamed("array_subscripts").build()
});

/// For each row, the lengths of its array and of the first array at each level below, or none if one is empty.
fn dimensions(call: &ScalarFunctionArgs) -> Result<impl Iterator<Item = Vec<usize>> + use<>> {
    let mut levels = vec![Lists::new(&call.args[0])?];
    while let Some(inner) = (levels.last().map(Lists::elements))
        .filter(|inner| element_type(inner.data_type()).is_some())
    {
        levels.push(Lists::new(&inner.clone().into())?);
    }
    Ok((0..row_count(&call.args)).map(move |mut place| {
        let sizes = levels.iter().map(|level| {
            let range = level.range(place).filter(|range| !range.is_empty())?;
            place = range.start;
            Some(range.len())
        });
        sizes.collect::<Option<_>>().unwrap_or_default()
    }))
}

/// Without a dimension it is DuckDB's, which gives 0 for an empty list.
fn length(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let Some(levels) = call.args.get(1) else {
        return call_stock(&array_length_udf(), call);
    };
    let levels = cast(&levels.to_array(row_count(&call.args))?, &DataType::Int64)?;
    let length = |(sizes, level): (Vec<usize>, Option<i64>)| {
        let place = usize::try_from(level?).ok()?.checked_sub(1)?;
        sizes.get(place).map(|&size| size as u64)
    };
    let pairs = dimensions(&call)?.zip(levels.as_primitive::<Int64Type>());
    Ok(array(pairs.map(length).collect::<UInt64Array>()))
}

/// The lists of a call, and whether an element equals the second argument of a row.
fn search(call: &ScalarFunctionArgs) -> Result<(Lists, impl Fn(usize, usize) -> bool + use<>)> {
    let (lists, wanted) = (Lists::new(&call.args[0])?, Argument::new(&call.args[1])?);
    let compare = comparator(lists.elements(), &wanted.values)?;
    Ok((lists, move |place, row| {
        compare(place, wanted.at(row)).is_eq()
    }))
}

fn position(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let ((lists, is_match), count) = (search(&call)?, row_count(&call.args));
    let starts = match call.args.get(2) {
        Some(starts) => cast(&starts.to_array(count)?, &DataType::Int64)?,
        None => Arc::new(Int64Array::from_value(1, count)),
    };
    let first = |(row, start): (usize, Option<i64>)| match (lists.range(row), start) {
        (Some(range), Some(start)) => {
            let mut places = range.zip(1..).skip(start.max(1) as usize - 1);
            Ok(places.find_map(|(place, number)| is_match(place, row).then_some(number)))
        }
        (Some(range), None) if !range.is_empty() => {
            exec_err!("the place where array_position starts cannot be NULL")
        }
        _ => Ok(None),
    };
    let found = starts
        .as_primitive::<Int64Type>()
        .iter()
        .enumerate()
        .map(first);
    Ok(array(found.collect::<Result<UInt64Array>>()?))
}

/// A list for each row, of the `values` at the places that `pick` gives for the row, its range and each place in that.
fn edit(
    lists: &Lists,
    count: usize,
    values: &ArrayRef,
    pick: impl Fn(usize, &Range<usize>, usize) -> Option<usize>,
) -> Result<ColumnarValue> {
    let pick = &pick;
    let rows = (0..count).map(|row| {
        let range = lists.range(row)?;
        Some(
            range
                .clone()
                .filter_map(move |place| pick(row, &range, place)),
        )
    });
    gather(values, rows).map(ColumnarValue::Array)
}

fn positions(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let (lists, is_match) = search(&call)?;
    let numbers = UInt64Array::from_iter_values(1..=lists.elements().len() as u64);
    let numbers: ArrayRef = Arc::new(numbers);
    edit(
        &lists,
        row_count(&call.args),
        &numbers,
        |row, range, place| is_match(place, row).then_some(place - range.start),
    )
}

fn remove(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let (lists, is_match) = search(&call)?;
    edit(
        &lists,
        row_count(&call.args),
        lists.elements(),
        |row, _, place| (!is_match(place, row)).then_some(place),
    )
}

fn replace(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let ((lists, is_match), new) = (search(&call)?, Argument::new(&call.args[2])?);
    let old = lists.elements();
    let values = concat(&[old, &cast(&new.values, old.data_type())?])?;
    edit(&lists, row_count(&call.args), &values, |row, _, place| {
        Some(if is_match(place, row) {
            old.len() + new.at(row)
        } else {
            place
        })
    })
}
