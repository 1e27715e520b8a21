//! Which tensors a batch has, and how columns become their rows.

use std::collections::HashSet;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, RecordBatch, Scalar,
};
use datafusion::arrow::buffer::{Buffer, NullBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::compute::kernels::zip::zip;
use datafusion::arrow::datatypes::{ArrowNativeType, DataType, Float32Type, Float64Type, Schema};
use datafusion::common::{Column, Result, config_datafusion_err, config_err, exec_err};
use datafusion::execution::memory_pool::MemoryReservation;
use half::f16;
use manylane_common::names::find_column;
use manylane_common::types::sql_type;

use super::Batching;
use super::tensor::Element;

/// A matrix is filled so many rows at a time, which stay in the first cache while each column is added.
const TILE_ROWS: usize = 128;

/// From here on, a number rounds to an infinite `f16`.
const F16_LIMIT: f64 = 65_520.0;

pub(super) struct TensorLayout {
    pub outputs: Vec<TensorSpec>,
}

pub(super) struct TensorSpec {
    pub name: String,
    pub element: Element,
    /// The elements in a row, if it has two dimensions.
    pub width: Option<usize>,
    parts: Vec<TensorColumn>,
    is_stacked: bool,
}

struct TensorColumn {
    column: usize,
    name: String,
    /// The type of its numbers, and how many of them a row has if it is a list.
    native: DataType,
    element: Element,
    width: Option<usize>,
    is_double: bool,
    fill: Option<f64>,
}

/// Some rows of each output, one after another.
pub(super) struct RowChunk {
    pub rows: usize,
    pub outputs: Vec<Buffer>,
    _reservation: MemoryReservation,
}

/// The Arrow type in which a tensor holds a value of `ty`.
fn native(ty: &DataType) -> Option<(DataType, Element)> {
    use DataType as T;
    let bits = 8 * ty.primitive_width().unwrap_or(0) as u16;
    Some(match ty {
        T::Boolean => (T::UInt8, Element::Bool),
        T::Dictionary(_, values) => native(values)?,
        _ if ty.is_signed_integer() => (ty.clone(), Element::Signed(bits as u8)),
        _ if ty.is_unsigned_integer() => (ty.clone(), Element::Unsigned(bits as u8)),
        _ if ty.is_floating() => (ty.clone(), Element::Float(bits as u8)),
        _ if ty.is_decimal() || ty.is_null() => (T::Float64, Element::Float(64)),
        _ => return None,
    })
}

impl TensorLayout {
    pub(super) fn new(schema: &Schema, batching: &Batching) -> Result<Self> {
        let fields = schema.fields().iter();
        let all: Vec<_> = fields
            .map(|field| Column::from_name(field.name()))
            .collect();
        let find =
            |name: &str| find_column(name, &all).map_err(|why| config_datafusion_err!("{why}"));
        let mut fills = vec![batching.fill; schema.fields().len()];
        for (name, fill) in &batching.fills {
            fills[find(name)?] = Some(*fill);
        }
        let (mut outputs, mut stacked) = (Vec::new(), HashSet::new());
        for (name, columns) in &batching.matrices {
            let part = |column: &String| TensorColumn::new(schema, find(column)?, &fills);
            let parts = columns.iter().map(part).collect::<Result<Vec<_>>>()?;
            if parts.is_empty() {
                return config_err!("the matrix {name} has no columns");
            }
            stacked.extend(parts.iter().map(|part| part.column));
            outputs.push(TensorSpec {
                name: name.clone(),
                element: Element::Float(batching.float_bits),
                width: Some(parts.iter().map(|part| part.width.unwrap_or(1)).sum()),
                parts,
                is_stacked: true,
            });
        }
        for column in (0..fills.len()).filter(|column| !stacked.contains(column)) {
            let part = TensorColumn::new(schema, column, &fills)?;
            outputs.push(TensorSpec {
                name: part.name.clone(),
                element: part.element,
                width: part.width,
                parts: vec![part],
                is_stacked: false,
            });
        }
        let mut names = HashSet::new();
        match outputs.iter().find(|output| !names.insert(&output.name)) {
            Some(twice) => config_err!("two tensors are named {}; rename one", twice.name),
            None if outputs.is_empty() => {
                config_err!("the statement has no result to make batches of")
            }
            None => Ok(Self { outputs }),
        }
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.outputs.iter().map(TensorSpec::row_bytes).sum()
    }

    /// The columns of matrices that are `DOUBLE`.
    pub(super) fn stacked_doubles(&self) -> Vec<usize> {
        let matrices = self.outputs.iter().filter(|output| output.is_stacked);
        let parts = matrices.flat_map(|matrix| &matrix.parts);
        parts
            .filter(|part| part.is_double)
            .map(|part| part.column)
            .collect()
    }

    pub(super) fn chunk(
        &self,
        batch: &RecordBatch,
        reservation: MemoryReservation,
    ) -> Result<RowChunk> {
        // A window takes 8 bytes more for each row.
        let room = reservation.try_grow(batch.num_rows() * (self.row_bytes() + 8));
        room.map_err(|error| error.context("a smaller shuffle would take less memory"))?;
        let outputs = self.outputs.iter().map(|output| output.rows(batch));
        Ok(RowChunk {
            rows: batch.num_rows(),
            outputs: outputs.collect::<Result<_>>()?,
            _reservation: reservation,
        })
    }
}

impl TensorColumn {
    fn new(schema: &Schema, column: usize, fills: &[Option<f64>]) -> Result<Self> {
        let (name, ty) = (
            schema.field(column).name(),
            schema.field(column).data_type(),
        );
        let (item, width) = match ty {
            DataType::FixedSizeList(item, width @ 1..) => (item.data_type(), Some(*width as usize)),
            _ => (ty, None),
        };
        let Some((native, element)) = native(item) else {
            let advice = match ty {
                DataType::List(_) | DataType::LargeList(_) => {
                    "fix its length with a cast, such as ::REAL[8] for 8 numbers"
                }
                _ if ty.is_temporal() => "make a number of it with epoch or date_part",
                _ => "make a number of it, as with CASE or hash",
            };
            return config_err!(
                "the column {name} is {}, which no tensor holds; leave it out, or {advice}",
                sql_type(ty)
            );
        };
        Ok(Self {
            column,
            name: name.clone(),
            native,
            element,
            width,
            is_double: *ty == DataType::Float64,
            fill: fills[column],
        })
    }

    /// Its numbers in `batch`, as `ty`, which holds such an `element`. None is NULL.
    fn numbers(&self, batch: &RecordBatch, ty: &DataType, element: Element) -> Result<ArrayRef> {
        let (column, name) = (batch.column(self.column), &self.name);
        let (numbers, nulls) = match column.as_fixed_size_list_opt() {
            Some(lists) => {
                let of_lists = lists
                    .nulls()
                    .map(|nulls| nulls.expand(lists.value_length() as usize));
                (
                    lists.values(),
                    NullBuffer::union(of_lists.as_ref(), lists.values().logical_nulls().as_ref()),
                )
            }
            None => (column, column.logical_nulls()),
        };
        let numbers = cast(numbers, ty)?;
        let Some(nulls) = nulls.filter(|nulls| nulls.null_count() > 0) else {
            return Ok(numbers);
        };
        let Some(fill) = self.fill else {
            return exec_err!(
                "the column {name} has a NULL, which no tensor holds; give a fill, or use WHERE or coalesce"
            );
        };
        let filler = cast(&Float64Array::from(vec![fill]), ty)?;
        let fits = match element {
            Element::Float(_) => true,
            Element::Bool => fill == 0.0 || fill == 1.0,
            _ => fill.fract() == 0.0 && filler.is_valid(0),
        };
        if !fits {
            return exec_err!(
                "the column {name} has a NULL, and as {element} it cannot hold the fill {fill}"
            );
        }
        let is_valid = BooleanArray::new(nulls.into_inner(), None);
        Ok(zip(&is_valid, &numbers, &Scalar::new(filler))?)
    }
}

impl TensorSpec {
    pub(super) fn row_bytes(&self) -> usize {
        self.width.unwrap_or(1) * self.element.len_bytes()
    }

    fn rows(&self, batch: &RecordBatch) -> Result<Buffer> {
        if !self.is_stacked {
            let part = &self.parts[0];
            let numbers = part.numbers(batch, &part.native, part.element)?.to_data();
            return Ok(numbers.buffers()[0].slice(numbers.offset() * self.element.len_bytes()));
        }
        let floats = |part: &TensorColumn| {
            let is_single = part.native == DataType::Float32
                && (part.fill.is_none() || self.element == Element::Float(32))
                && self.element != Element::Float(16);
            let ty = if is_single {
                DataType::Float32
            } else {
                DataType::Float64
            };
            let numbers = part.numbers(batch, &ty, self.element)?;
            let doubles = numbers
                .as_primitive_opt::<Float64Type>()
                .filter(|_| self.element == Element::Float(16));
            let is_too_large = |value: &&f64| value.is_finite() && value.abs() >= F16_LIMIT;
            match doubles.and_then(|doubles| doubles.values().iter().find(is_too_large)) {
                Some(value) => exec_err!(
                    "the column {} has {value}, which is too large for float16; scale it",
                    part.name
                ),
                None => Ok(numbers),
            }
        };
        let columns = self.parts.iter().map(floats).collect::<Result<Vec<_>>>()?;
        Ok(match self.element {
            Element::Float(16) => self.stack(&columns, batch.num_rows(), nearest_f16),
            Element::Float(32) => self.stack(&columns, batch.num_rows(), |value| value as f32),
            _ => self.stack(&columns, batch.num_rows(), |value| value),
        })
    }

    fn stack<T: ArrowNativeType>(
        &self,
        columns: &[ArrayRef],
        rows: usize,
        round: impl Fn(f64) -> T,
    ) -> Buffer {
        let (stride, mut matrix) = (self.width.unwrap_or(1), Vec::new());
        matrix.reserve_exact(rows * stride);
        for first in (0..rows).step_by(TILE_ROWS) {
            let (end, mut at) = (rows.min(first + TILE_ROWS), first * stride);
            matrix.resize(end * stride, T::default());
            for (part, column) in self.parts.iter().zip(columns) {
                let width = part.width.unwrap_or(1);
                let (to, from) = (&mut matrix[at..], first * width..end * width);
                match column.as_primitive_opt::<Float32Type>() {
                    Some(singles) => spread(&singles.values()[from], width, to, stride, &round),
                    None => spread(
                        &column.as_primitive::<Float64Type>().values()[from],
                        width,
                        to,
                        stride,
                        &round,
                    ),
                }
                at += width;
            }
        }
        Buffer::from_vec(matrix)
    }
}

/// `half` rounds twice on some processors, and otherwise drops the low 32 bits, which may decide a tie.
fn nearest_f16(value: f64) -> f16 {
    let bits = value.to_bits();
    f16::from_f64_const(f64::from_bits(bits | u64::from(bits as u32 != 0) << 32))
}

/// Puts each `width` numbers of `from` at the start of a row of `to`.
fn spread<S: Copy + Into<f64>, T>(
    from: &[S],
    width: usize,
    to: &mut [T],
    stride: usize,
    round: &impl Fn(f64) -> T,
) {
    if width == 1 {
        for (row, &number) in from.iter().enumerate() {
            to[row * stride] = round(number.into());
        }
        return;
    }
    for (row, numbers) in to.chunks_mut(stride).zip(from.chunks_exact(width)) {
        for (slot, &number) in row.iter_mut().zip(numbers) {
            *slot = round(number.into());
        }
    }
}
