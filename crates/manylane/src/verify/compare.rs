//! Finds the first row in which two answers differ.

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, RecordBatch, UInt32Array, make_comparator,
};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::{
    SortColumn, SortOptions, cast, concat_batches, lexsort_to_indices, take_record_batch,
};
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result;
use manylane_functions::float::NormalForm;
use manylane_kernel::vector::{Element, List};
use manylane_lower::{VectorColumn, element_of};

pub(super) const RELATIVE_TOLERANCE: f64 = 1e-9;
const RELATIVE_TOLERANCE_F32: f64 = 1e-5;
const ABSOLUTE_TOLERANCE: f64 = 1e-12;

/// When two floats count as the same. Any NaN is the same as any other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FloatTolerance {
    Exact,
    Close,
    /// Floats are not compared at all.
    Any,
}

/// How `ours` differs from `theirs`. The order of rows matters only in the columns `keys`.
pub(super) fn difference(
    ours: &[RecordBatch],
    theirs: &[RecordBatch],
    keys: &[usize],
    floats: FloatTolerance,
) -> Result<Option<String>> {
    let Some(schema) = ours.iter().chain(theirs).next().map(RecordBatch::schema) else {
        return Ok(None);
    };
    let (ours, theirs) = (
        concat_batches(&schema, ours)?,
        concat_batches(&schema, theirs)?,
    );
    let all: Vec<usize> = (0..schema.fields().len()).collect();
    let Some(in_order) = first_difference(&ours, &theirs, &all, floats)? else {
        return Ok(None);
    };
    if !keys.is_empty() && first_difference(&ours, &theirs, keys, floats)?.is_some() {
        return describe(&ours, &theirs, in_order, "").map(Some);
    }
    let (ours, theirs) = (sorted(&ours)?, sorted(&theirs)?);
    let row = first_difference(&ours, &theirs, &all, floats)?;
    row.map(|row| describe(&ours, &theirs, row, " of the sorted answers"))
        .transpose()
}

/// Whether each value of `ours` is close to that of `theirs`, or is a float no further from it than the one in some
/// `perturbed` answer. With `keys` the rows must be in the same order.
pub(super) fn within_perturbation(
    ours: &[RecordBatch],
    theirs: &[RecordBatch],
    perturbed: &[Vec<RecordBatch>],
    keys: &[usize],
) -> Result<bool> {
    let Some(schema) = ours.first().map(RecordBatch::schema) else {
        return Ok(false);
    };
    let aligned = |all: &[RecordBatch]| match concat_batches(&schema, all)? {
        rows if keys.is_empty() => sorted(&rows),
        rows => Ok(rows),
    };
    let (ours, theirs) = (aligned(ours)?, aligned(theirs)?);
    let perturbed = perturbed.iter().map(|all| aligned(all));
    let mut perturbed = perturbed.collect::<Result<Vec<_>>>()?;
    perturbed.retain(|rows| rows.num_rows() == ours.num_rows());
    let mut within = ours.num_rows() == theirs.num_rows();
    for index in 0..ours.num_columns() {
        let close = sameness(
            ours.column(index),
            theirs.column(index),
            FloatTolerance::Close,
        )?;
        let is_within = |row, perturbed: &RecordBatch| {
            let [ours, theirs, perturbed] = [&ours, &theirs, perturbed].map(|batch| {
                let floats = batch.column(index).as_primitive_opt::<Float64Type>()?;
                floats
                    .is_valid(row)
                    .then(|| floats.value(row))
                    .filter(|x| x.is_finite())
            });
            Some((ours? - theirs?).abs() <= (perturbed? - theirs?).abs())
        };
        let is_explained = |row| {
            close(row, row) || (perturbed.iter()).any(|rows| is_within(row, rows) == Some(true))
        };
        within = within && (0..ours.num_rows()).all(is_explained);
    }
    Ok(within)
}

/// For each of so many `rows`, a number that rises wherever the `keys` are not those of the row before.
pub(super) fn tie_groups(
    keys: &[ArrayRef],
    rows: usize,
    floats: FloatTolerance,
) -> Result<Vec<u64>> {
    let keys = keys.iter().map(|key| {
        let key = NormalForm::Key.apply(key)?;
        sameness(&key, &key, floats)
    });
    let (keys, mut group) = (keys.collect::<Result<Vec<_>>>()?, 0);
    let number = |row: usize| {
        group += u64::from(row > 0 && !keys.iter().all(|same| same(row - 1, row)));
        group
    };
    Ok((0..rows).map(number).collect())
}

/// Whether the columns `all` have each row of the columns `some`, at least as often.
pub(super) fn are_among(
    some: &[ArrayRef],
    all: &[ArrayRef],
    floats: FloatTolerance,
) -> Result<bool> {
    let (some_order, all_order) = (order_of_rows(some)?, order_of_rows(all)?);
    let columns = some.iter().zip(all).map(|(a, b)| sameness(a, b, floats));
    let columns = columns.collect::<Result<Vec<_>>>()?;
    let mut unmatched = all_order.values().iter();
    Ok(some_order.values().iter().all(|&row| {
        unmatched.any(|&other| {
            columns
                .iter()
                .all(|same| same(row as usize, other as usize))
        })
    }))
}

fn first_difference(
    ours: &RecordBatch,
    theirs: &RecordBatch,
    columns: &[usize],
    floats: FloatTolerance,
) -> Result<Option<usize>> {
    let mut same_rows = ours.num_rows().min(theirs.num_rows());
    for &index in columns {
        let same = sameness(ours.column(index), theirs.column(index), floats)?;
        same_rows = (0..same_rows).take_while(|&row| same(row, row)).count();
    }
    Ok((same_rows < ours.num_rows().max(theirs.num_rows())).then_some(same_rows))
}

/// Whether a row of `a` is the same as one of `b`.
fn sameness(
    a: &ArrayRef,
    b: &ArrayRef,
    floats: FloatTolerance,
) -> Result<Box<dyn Fn(usize, usize) -> bool>> {
    if floats == FloatTolerance::Any && a.data_type().is_floating() {
        return Ok(Box::new(|_, _| true));
    }
    let (x, y) = (NormalForm::OneNan.apply(a)?, NormalForm::OneNan.apply(b)?);
    let order = make_comparator(&x, &y, SortOptions::default())?;
    let identical = move |row, other| order(row, other).is_eq();
    if floats != FloatTolerance::Exact && element_of(a.data_type()).is_some() {
        let (a, b) = (VectorColumn::new(a)?, VectorColumn::new(b)?);
        return Ok(Box::new(move |row, other| {
            identical(row, other) || are_close_vectors((&a, row), (&b, other))
        }));
    }
    if floats == FloatTolerance::Exact || !a.data_type().is_floating() {
        return Ok(Box::new(identical));
    }
    let relative = match a.data_type() {
        DataType::Float64 => RELATIVE_TOLERANCE,
        _ => RELATIVE_TOLERANCE_F32,
    };
    let widen = |array| {
        Result::<_>::Ok(
            cast(array, &DataType::Float64)?
                .as_primitive::<Float64Type>()
                .clone(),
        )
    };
    let (a, b) = (widen(a)?, widen(b)?);
    Ok(Box::new(move |row, other| {
        let (x, y) = (a.value(row), b.value(other));
        let allowed = (relative * x.abs().min(y.abs())).max(ABSOLUTE_TOLERANCE);
        let finite = a.is_valid(row) && b.is_valid(other) && x.is_finite() && y.is_finite();
        identical(row, other) || finite && (x - y).abs() <= allowed
    }))
}

/// Each number of a product or a transform is off by a part of the whole vector's size.
fn are_close_vectors(a: (&VectorColumn, usize), b: (&VectorColumn, usize)) -> bool {
    let [x, y] = [a, b].map(|(all, row)| all.lists().get(row));
    let [a_valid, b_valid] = [a, b].map(|(all, row)| all.number_validity(row));
    let number = |list: List<'_>, valid: &Option<BooleanBuffer>, at| {
        valid
            .as_ref()
            .is_none_or(|valid| valid.value(at))
            .then(|| list.get(at))
    };
    let relative = if x.element == Element::F64 {
        RELATIVE_TOLERANCE
    } else {
        RELATIVE_TOLERANCE_F32
    };
    let size = (0..x.len())
        .filter_map(|at| number(x, &a_valid, at))
        .filter(|x| x.is_finite())
        .fold(0.0, f64::hypot);
    let is_close = |at| match (number(x, &a_valid, at), number(y, &b_valid, at)) {
        (Some(x), Some(y)) => {
            x == y
                || x.is_nan() && y.is_nan()
                || (x - y).abs() <= (relative * size).max(ABSOLUTE_TOLERANCE)
        }
        (x, y) => x == y,
    };
    a.0.is_null(a.1) == b.0.is_null(b.1) && x.len() == y.len() && (0..x.len()).all(is_close)
}

fn sorted(batch: &RecordBatch) -> Result<RecordBatch> {
    if batch.num_columns() == 0 {
        return Ok(batch.clone());
    }
    Ok(take_record_batch(batch, &order_of_rows(batch.columns())?)?)
}

/// Floats are the last keys, so that their last bits move few rows.
fn order_of_rows(columns: &[ArrayRef]) -> Result<UInt32Array> {
    let keys = columns.iter().map(|column| {
        Ok(SortColumn {
            values: NormalForm::OneNan.apply(column)?,
            options: None,
        })
    });
    let mut keys = keys.collect::<Result<Vec<_>>>()?;
    keys.sort_by_key(|key| {
        key.values.data_type().is_floating() || element_of(key.values.data_type()).is_some()
    });
    Ok(lexsort_to_indices(&keys, None)?)
}

fn describe(ours: &RecordBatch, theirs: &RecordBatch, row: usize, of: &str) -> Result<String> {
    let options = FormatOptions::new().with_null("NULL");
    let show = |batch: &RecordBatch| -> Result<String> {
        if row >= batch.num_rows() {
            return Ok(format!("no such row; it has {}", batch.num_rows()));
        }
        let cells =
            batch
                .schema_ref()
                .fields()
                .iter()
                .zip(batch.columns())
                .map(|(field, column)| {
                    Ok(format!(
                        "{} = {}",
                        field.name(),
                        ArrayFormatter::try_new(column, &options)?.value(row)
                    ))
                });
        Ok(cells.collect::<Result<Vec<_>>>()?.join(", "))
    };
    Ok(format!(
        "row {}{of} differs\n  with kernels:    {}\n  without kernels: {}",
        row + 1,
        show(ours)?,
        show(theirs)?
    ))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::Float64Array;

    use super::*;

    fn batch(values: &[f64]) -> [RecordBatch; 1] {
        let column: ArrayRef = Arc::new(Float64Array::from(values.to_vec()));
        [RecordBatch::try_from_iter([("x", column)]).unwrap()]
    }

    fn differ(a: &[f64], b: &[f64], keys: &[usize], floats: FloatTolerance) -> Option<String> {
        difference(&batch(a), &batch(b), keys, floats).unwrap()
    }

    #[test]
    fn order_matters_only_in_sort_keys() {
        assert_eq!(
            differ(&[1.0, 2.0], &[2.0, 1.0], &[], FloatTolerance::Exact),
            None
        );
        let shown = differ(&[1.0, 2.0], &[2.0, 1.0], &[0], FloatTolerance::Close).unwrap();
        assert_eq!(
            shown,
            "row 1 differs\n  with kernels:    x = 1.0\n  without kernels: x = 2.0"
        );
    }

    #[test]
    fn a_sum_may_differ_by_its_perturbation_and_no_more() {
        let within = |ours, perturbed| {
            within_perturbation(
                &batch(ours),
                &batch(&[0.0]),
                &[batch(perturbed).into()],
                &[],
            )
            .unwrap()
        };
        assert!(within(&[-0.01], &[0.02]));
        assert!(!within(&[0.03], &[0.02]));
        assert!(!within(&[0.01], &[f64::INFINITY]));
        assert!(!within(&[0.0, 0.0], &[0.02]));
    }

    #[test]
    fn a_missing_row_is_a_difference() {
        let shown = differ(&[1.0], &[1.0, 1.0], &[], FloatTolerance::Close).unwrap();
        assert!(
            shown.starts_with("row 2") && shown.contains("no such row; it has 1"),
            "{shown}"
        );
    }

    #[test]
    fn tolerance_covers_last_bits_and_no_more() {
        let same = |a, b, floats| differ(&[a], &[b], &[], floats).is_none();
        assert!(same(f64::NAN, -f64::NAN, FloatTolerance::Exact));
        assert!(!same(0.0, -0.0, FloatTolerance::Exact));
        assert!(same(1.0, 1.0 + 1e-12, FloatTolerance::Close));
        assert!(!same(1.0, 1.0 + 1e-8, FloatTolerance::Close));
        assert!(!same(f64::MAX, f64::INFINITY, FloatTolerance::Close));
        assert!(!same(
            f64::NEG_INFINITY,
            f64::INFINITY,
            FloatTolerance::Close
        ));
        assert!(!same(f64::NAN, 1.0, FloatTolerance::Close));
    }
}
