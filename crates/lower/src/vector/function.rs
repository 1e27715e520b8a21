//! The functions that give vectors: their NULLs, their errors, and the calls to a device that do their work.
//!
//! These are not kernel code. Rows are grouped by length, and each group is one call to a device's [`Vectors`].

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanBufferBuilder, Float32Array, Float64Array, GenericListArray,
    OffsetSizeTrait,
};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, FieldRef, Int64Type};
use datafusion::common::{Result, exec_datafusion_err, exec_err, internal_err};
use datafusion::logical_expr::ColumnarValue;
use manylane_kernel::vector::{
    Element, Floats, Lists, Map, Matrix, Transform, VectorRows, Vectors, gpus_transform,
};
use manylane_kernel::{Cost, DeviceError, Resident, RunStats};

use super::column::{VectorColumn, list_of};

/// A SQL function whose result is a vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum VectorFunction {
    /// One that keeps the length, such as `array_add` or `array_normalize`.
    Map(Map),
    /// The product with one matrix that all rows share.
    Matmul,
    /// The Fourier transform of real numbers.
    Rfft,
    /// Its inverse.
    Irfft,
}

/// Some rows of one length, and what a device is to do with them.
pub struct VectorCall<'a> {
    work: VectorWork<'a>,
    lists: Lists<'a>,
    len: usize,
    result_len: usize,
    /// Whether they are all rows of the function's first argument.
    pub is_whole: bool,
}

#[derive(Clone, Copy)]
enum VectorWork<'a> {
    Map(Map, Lists<'a>),
    Product(Matrix<'a>),
    Transform(Transform),
}

impl VectorCall<'_> {
    /// The results, one after another. `copy` is the column as `device` already holds it, if it does.
    pub fn run(
        &self,
        device: &dyn Vectors,
        copy: Option<(&Resident, usize)>,
        stats: &mut RunStats,
    ) -> Result<Floats, DeviceError> {
        let rows = VectorRows {
            lists: self.lists,
            len: self.len,
            copy,
        };
        match self.work {
            VectorWork::Map(map, others) => device.map(map, rows, others, stats),
            VectorWork::Product(matrix) => device.product(rows, matrix, stats),
            VectorWork::Transform(transform) => device.transform(transform, rows, stats),
        }
    }

    /// The number of vectors.
    pub fn rows(&self) -> usize {
        self.lists.rows()
    }

    /// The type of their numbers.
    pub fn element(&self) -> Element {
        self.lists.element()
    }

    /// False for a transform whose length is no power of two.
    pub fn suits_gpus(&self) -> bool {
        !matches!(self.work, VectorWork::Transform(how) if !gpus_transform(how.lengths(self.len).0))
    }

    /// The work of all its rows.
    pub fn cost(&self) -> Cost {
        let (rows, len, result_len) = (self.rows() as f64, self.len as f64, self.result_len as f64);
        let (operations, precision, side_bytes) = match self.work {
            VectorWork::Map(_, others) => (len, Element::F64, others.numbers.bytes.len()),
            VectorWork::Product(matrix) => (
                len * result_len,
                matrix.numbers.element,
                matrix.numbers.bytes.len(),
            ),
            VectorWork::Transform(_) => (2.0 * len * len.log2(), self.element().precision(), 0),
        };
        let is_f64 = f64::from(precision == Element::F64);
        Cost {
            input_bytes: rows * len * self.element().len_bytes() as f64 + side_bytes as f64,
            output_bytes: rows * result_len * precision.len_bytes() as f64,
            f64: is_f64 * rows * operations,
            simple: (1.0 - is_f64) * rows * operations,
            scattered: 0.0,
        }
    }
}

/// What follows a function's vector.
enum OtherArguments {
    Nothing,
    Vectors(VectorColumn),
    /// Its rows, and whether it is to be transposed.
    Matrix(VectorColumn, bool),
    Lengths(ArrayRef),
}

impl VectorFunction {
    /// What SQL calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Map(Map::Add) => "array_add",
            Self::Map(Map::Subtract) => "array_subtract",
            Self::Map(Map::Scale) => "array_scale",
            Self::Map(Map::Normalize) => "array_normalize",
            Self::Map(Map::Relu) => "array_relu",
            Self::Matmul => "matmul",
            Self::Rfft => "rfft",
            Self::Irfft => "irfft",
        }
    }

    /// The result for `rows` rows, as a list of the type `ty`. `run` chooses a device for each call.
    pub fn evaluate(
        self,
        arguments: &[ColumnarValue],
        rows: usize,
        ty: &DataType,
        run: &mut dyn FnMut(&VectorCall<'_>) -> Result<Floats>,
    ) -> Result<ArrayRef> {
        let mut vectors = VectorColumn::of_value(&arguments[0], rows)?;
        if !matches!(self, Self::Map(map) if map != Map::Normalize) {
            vectors = vectors.only_complete();
        }
        let element = match self {
            Self::Map(_) => Element::F64,
            _ => vectors.lists().element().precision(),
        };
        let rest = match (self, &arguments[1..]) {
            (_, []) => OtherArguments::Nothing,
            (Self::Matmul, [matrix, form @ ..]) => {
                OtherArguments::Matrix(matrix_rows(matrix, element)?, is_transposed(form)?)
            }
            (Self::Irfft, [lengths]) => OtherArguments::Lengths(lengths.to_array(rows)?),
            (_, [others, ..]) => OtherArguments::Vectors(VectorColumn::of_value(others, rows)?),
        };
        let lens = (0..rows).map(|row| self.result_len(&vectors, &rest, row));
        let lens = lens.collect::<Result<Vec<_>>>()?;
        let (mut groups, mut starts) = (BTreeMap::<_, Vec<usize>>::new(), vec![0]);
        for (row, len) in lens.iter().map(|len| len.unwrap_or(0)).enumerate() {
            starts.push(starts[row] + len);
            if len > 0 {
                groups
                    .entry((vectors.len_of(row), len))
                    .or_default()
                    .push(row);
            }
        }
        if matches!(ty, DataType::List(_)) && i32::try_from(starts[rows]).is_err() {
            return exec_err!(
                "{} gives too many numbers for one batch; lower datafusion.execution.batch_size",
                self.name()
            );
        }
        let mut all = Floats::zeroed(element, if groups.len() > 1 { starts[rows] } else { 0 });
        for (&(len, result_len), members) in &groups {
            let others = if let OtherArguments::Vectors(others) = &rest {
                others
            } else {
                &vectors
            };
            let spans = [&vectors, others]
                .map(|all| Vec::from_iter(members.iter().map(|&row| all.lists().spans[row])));
            let work = match (self, &rest) {
                (Self::Map(map), _) => VectorWork::Map(
                    map,
                    Lists {
                        spans: &spans[1],
                        ..others.lists()
                    },
                ),
                (_, &OtherArguments::Matrix(ref matrix, is_transposed)) => {
                    VectorWork::Product(Matrix {
                        numbers: matrix.lists().numbers,
                        columns: result_len,
                        is_transposed,
                    })
                }
                (Self::Irfft, _) => VectorWork::Transform(Transform::Inverse(result_len)),
                _ => VectorWork::Transform(Transform::Forward),
            };
            let results = run(&VectorCall {
                work,
                lists: Lists {
                    spans: &spans[0],
                    ..vectors.lists()
                },
                len,
                result_len,
                is_whole: members.len() == rows,
            })?;
            if groups.len() == 1 {
                all = results;
                break;
            }
            let size = element.len_bytes();
            for (&row, result) in members
                .iter()
                .zip(results.list().bytes.chunks_exact(result_len * size))
            {
                all.bytes_mut()[starts[row] * size..][..result.len()].copy_from_slice(result);
            }
        }
        let number_nulls = self.number_nulls(&vectors, &rest, &lens);
        let numbers: ArrayRef = match all {
            Floats::F32(numbers) => Arc::new(Float32Array::new(numbers.into(), number_nulls)),
            Floats::F64(numbers) => Arc::new(Float64Array::new(numbers.into(), number_nulls)),
        };
        match ty {
            DataType::List(item) => list::<i32>(item, numbers, &lens),
            DataType::LargeList(item) => list::<i64>(item, numbers, &lens),
            _ => internal_err!("{} cannot give {ty}", self.name()),
        }
    }

    /// The length of the result in `row`, unless that is NULL.
    fn result_len(
        self,
        vectors: &VectorColumn,
        rest: &OtherArguments,
        row: usize,
    ) -> Result<Option<usize>> {
        let (len, name) = (vectors.len_of(row), self.name());
        Ok(Some(match (self, rest) {
            _ if vectors.is_null(row) => return Ok(None),
            (_, OtherArguments::Vectors(others)) if others.is_null(row) => return Ok(None),
            (_, OtherArguments::Lengths(lengths)) if lengths.is_null(row) => return Ok(None),
            (Self::Map(Map::Add | Map::Subtract), OtherArguments::Vectors(others))
                if others.len_of(row) != len =>
            {
                let other = others.len_of(row);
                return exec_err!(
                    "{name} requires both list inputs to have the same length, got {len} and {other}"
                );
            }
            (Self::Map(Map::Normalize), _)
                if len > 0 && vectors.lists().get(row).iter().all(|x| x * x == 0.0) =>
            {
                return Ok(None);
            }
            (Self::Map(_), _) => len,
            (_, &OtherArguments::Matrix(ref matrix, is_transposed)) => {
                product_len(len, matrix.lists(), is_transposed)?
            }
            (Self::Irfft, OtherArguments::Lengths(lengths)) => {
                real_len(len, Some(lengths.as_primitive::<Int64Type>().value(row)))?
            }
            (Self::Irfft, _) => real_len(len, None)?,
            _ if len == 0 => 0,
            _ => Transform::Forward.lengths(len).1,
        }))
    }

    /// A NULL among the numbers that are added or scaled gives one.
    fn number_nulls(
        self,
        vectors: &VectorColumn,
        rest: &OtherArguments,
        lens: &[Option<usize>],
    ) -> Option<NullBuffer> {
        let mut sides = vec![vectors];
        if let (Self::Map(Map::Add | Map::Subtract), OtherArguments::Vectors(others)) = (self, rest)
        {
            sides.push(others);
        }
        sides.retain(|side| side.has_null_numbers());
        let mut valid = BooleanBufferBuilder::new(0);
        for row in (0..lens.len()).filter(|&row| lens[row].is_some()) {
            let of_sides = sides.iter().flat_map(|side| side.number_validity(row));
            valid.append_buffer(&of_sides.reduce(|a, b| &a & &b)?);
        }
        Some(NullBuffer::new(valid.finish()))
    }
}

fn list<O: OffsetSizeTrait>(
    item: &FieldRef,
    numbers: ArrayRef,
    lens: &[Option<usize>],
) -> Result<ArrayRef> {
    let offsets = OffsetBuffer::<O>::from_lengths(lens.iter().map(|len| len.unwrap_or(0)));
    let nulls = lens
        .contains(&None)
        .then(|| lens.iter().map(Option::is_some).collect());
    Ok(Arc::new(GenericListArray::try_new(
        item.clone(),
        offsets,
        numbers,
        nulls,
    )?))
}

/// The rows of `matrix`, which have one length and are all of its numbers.
fn matrix_rows(matrix: &ColumnarValue, element: Element) -> Result<VectorColumn> {
    let ColumnarValue::Scalar(matrix) = matrix else {
        return exec_err!(
            "matmul takes one matrix for all rows; name the table and the column that have it"
        );
    };
    let matrix = cast(
        &matrix.to_array()?,
        &DataType::new_list(list_of(element), true),
    )?;
    if matrix.is_null(0) || matrix.as_list::<i32>().value_length(0) == 0 {
        return exec_err!("the matrix of matmul has no rows");
    }
    let rows = VectorColumn::new(&matrix.as_list::<i32>().value(0))?;
    for row in 0..rows.lists().rows() {
        let (number, len, first) = (row + 1, rows.len_of(row), rows.len_of(0));
        if !rows.is_complete(row) {
            return exec_err!("row {number} of the matrix of matmul is NULL, or has a NULL");
        } else if len != first {
            return exec_err!(
                "the rows of the matrix of matmul differ in length: row 1 has {first} numbers, and row {number} has {len}"
            );
        }
    }
    match rows.len_of(0) {
        0 => exec_err!("the rows of the matrix of matmul have no numbers"),
        _ => Ok(rows),
    }
}

fn is_transposed(form: &[ColumnarValue]) -> Result<bool> {
    match form {
        [] => Ok(false),
        [ColumnarValue::Scalar(word)] if word.try_as_str() == Some(Some("transposed")) => Ok(true),
        _ => exec_err!("only 'transposed' can follow the matrix of matmul"),
    }
}

fn product_len(len: usize, matrix: Lists<'_>, is_transposed: bool) -> Result<usize> {
    let (rows, width) = (matrix.rows(), matrix.range(0).len());
    let (wanted, result_len, has, advice) = match is_transposed {
        false => (
            rows,
            width,
            "one for each row",
            "for the inner product with each row, add the argument 'transposed'",
        ),
        true => (
            width,
            rows,
            "as many as a row has",
            "to take one number for each row, leave out 'transposed'",
        ),
    };
    let advice = if len == result_len {
        format!("; {advice}")
    } else {
        String::new()
    };
    (len == wanted).then_some(result_len).ok_or_else(|| {
        exec_datafusion_err!(
            "matmul has a vector of {len} numbers, and its matrix of {rows} rows of {width} needs {wanted}, {has}{advice}"
        )
    })
}

/// The count of real numbers for a spectrum of `len`.
fn real_len(len: usize, given: Option<i64>) -> Result<usize> {
    match given.map(usize::try_from) {
        _ if len % 2 == 1 => exec_err!(
            "irfft takes a real and an imaginary part for each frequency, and {len} numbers are an odd count"
        ),
        None | Some(Ok(0)) if len == 0 => Ok(0),
        None => Ok((len - 2).max(1)),
        Some(Ok(reals @ 1..)) => match Transform::Forward.lengths(reals).1 {
            wanted if wanted == len => Ok(reals),
            wanted => exec_err!(
                "irfft to the length {reals} takes {wanted} numbers, and this vector has {len}"
            ),
        },
        Some(_) => exec_err!("irfft cannot give the length {}", given.unwrap_or(0)),
    }
}
