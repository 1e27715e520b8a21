//! Cuts a piece of a column into the values of its pages, in the forms that the encoders take.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryViewArray, BooleanArray, BooleanBufferBuilder,
    downcast_primitive_array,
};
use arrow::buffer::{BooleanBuffer, Buffer, ScalarBuffer};
use arrow::compute::{cast, filter};
use arrow::datatypes::{DataType, Decimal128Type, Int32Type};
use manylane_cpu::wide;
use parquet::errors::{ParquetError, Result};

/// Values of one array, without its NULLs.
#[derive(Clone, Debug)]
pub(super) enum Part {
    /// As `PLAIN` has them.
    Words(Buffer),
    Strings(BinaryViewArray),
    /// Keys into these entries.
    Coded(ScalarBuffer<i32>, BinaryViewArray),
}

/// What becomes one page.
#[derive(Debug)]
pub(super) struct PageValues {
    pub rows: usize,
    /// Absent without NULLs.
    pub validity: Option<BooleanBuffer>,
    pub parts: Vec<Part>,
}

impl PageValues {
    pub(super) fn words<T: bytemuck::Pod>(&self) -> impl Iterator<Item = &[T]> {
        self.parts.iter().filter_map(|part| match part {
            Part::Words(words) if !words.is_empty() => Some(bytemuck::cast_slice(words)),
            _ => None,
        })
    }

    pub(super) fn null_count(&self) -> usize {
        self.rows
            - self
                .validity
                .as_ref()
                .map_or(self.rows, BooleanBuffer::count_set_bits)
    }
}

/// About the bytes that the values of `array` take, whatever it shares with others.
pub fn plain_bytes(array: &dyn Array) -> usize {
    let of_views = |views: &[u128]| views.iter().map(|&view| 4 + view as u32 as usize).sum();
    match array.data_type() {
        DataType::Utf8View => of_views(array.as_string_view().views()),
        DataType::BinaryView => of_views(array.as_binary_view().views()),
        DataType::Dictionary(..) => {
            // Spread over the entries, of which there may be far more than rows.
            let entries = array.as_any_dictionary().values();
            let sample = entries.slice(0, entries.len().min(1024));
            plain_bytes(&sample).div_ceil(sample.len().max(1)) * array.len()
        }
        _ => array.to_data().get_slice_memory_size().unwrap_or(0),
    }
}

fn as_views(array: &ArrayRef) -> Result<BinaryViewArray> {
    Ok(match array.data_type() {
        DataType::BinaryView => array.as_binary_view().clone(),
        DataType::Utf8View => array.as_string_view().clone().to_binary_view(),
        DataType::Utf8 | DataType::LargeUtf8 => as_views(&cast(array, &DataType::Utf8View)?)?,
        _ => as_views(&cast(array, &DataType::BinaryView)?)?,
    })
}

/// `array`, which has no NULLs, as words of `width` bytes.
fn as_words(array: &ArrayRef, width: usize) -> Result<Buffer> {
    let own = array.as_ref();
    let bytes = downcast_primitive_array!(
        own => own.values().inner(),
        other => return Err(ParquetError::General(format!("{other} is no number")))
    );
    Ok(match (array.data_type(), width) {
        (ty, _) if ty.primitive_width() == Some(width) => bytes.clone(),
        (DataType::Decimal128(..), _) => {
            let values = array.as_primitive::<Decimal128Type>().values();
            match width {
                4 => Buffer::from_vec(wide::map(values, |it| it as i32)),
                _ => Buffer::from_vec(wide::map(values, |it| it as i64)),
            }
        }
        (DataType::Decimal64(..), _) => {
            Buffer::from_vec(wide::map(bytes.typed_data(), |it: i64| it as i32))
        }
        (DataType::Decimal32(..), _) => {
            Buffer::from_vec(wide::map(bytes.typed_data(), |it: i32| i64::from(it)))
        }
        _ => as_words(&cast(array, &DataType::Int32)?, width)?,
    })
}

fn part(array: &ArrayRef, valid: Option<&BooleanBuffer>, width: Option<usize>) -> Result<Part> {
    let dense = match valid {
        Some(valid) => &filter(array, &BooleanArray::new(valid.clone(), None))?,
        None => array,
    };
    Ok(match (width, dense.as_any_dictionary_opt()) {
        (Some(width), _) => Part::Words(as_words(dense, width)?),
        (None, Some(coded)) => {
            let keys = cast(coded.keys(), &DataType::Int32)?;
            Part::Coded(
                keys.as_primitive::<Int32Type>().values().clone(),
                as_views(coded.values())?,
            )
        }
        (None, None) => Part::Strings(as_views(dense)?),
    })
}

/// `arrays` in even pages of at most about `most_rows` and `most_bytes`. A value takes `width` bytes, unless it is a string.
pub(super) fn cut(
    arrays: &[ArrayRef],
    width: Option<usize>,
    (most_rows, most_bytes): (usize, usize),
) -> Result<Vec<PageValues>> {
    let rows: usize = arrays.iter().map(|array| array.len()).sum();
    let len_bytes = width.map_or_else(
        || arrays.iter().map(|it| plain_bytes(it)).sum(),
        |it| it * rows,
    );
    let count = rows
        .div_ceil(most_rows.max(1))
        .max(len_bytes.div_ceil(most_bytes.max(1)));
    let page_rows = rows.div_ceil(count.max(1));
    let (mut pages, mut slices, mut held) = (Vec::new(), Vec::new(), 0);
    for array in arrays {
        // Once for the array, since entries of another type would become new views for each slice.
        let array = match array.as_any_dictionary_opt() {
            Some(coded) => coded.with_values(Arc::new(as_views(coded.values())?)),
            None => array.clone(),
        };
        let mut start = 0;
        while start < array.len() {
            let len = (array.len() - start).min(page_rows - held);
            slices.push(array.slice(start, len));
            (start, held) = (start + len, held + len);
            if held == page_rows {
                pages.push(page(
                    &std::mem::take(&mut slices),
                    std::mem::take(&mut held),
                    width,
                )?);
            }
        }
    }
    if held > 0 {
        pages.push(page(&slices, held, width)?);
    }
    Ok(pages)
}

fn page(slices: &[ArrayRef], rows: usize, width: Option<usize>) -> Result<PageValues> {
    let valid = |slice: &ArrayRef| {
        Some(
            slice
                .logical_nulls()
                .filter(|it| it.null_count() > 0)?
                .into_inner(),
        )
    };
    let valid: Vec<_> = slices.iter().map(valid).collect();
    let validity = valid.iter().any(Option::is_some).then(|| {
        let mut all = BooleanBufferBuilder::new(rows);
        for (slice, valid) in slices.iter().zip(&valid) {
            match valid {
                Some(valid) => all.append_buffer(valid),
                None => all.append_n(slice.len(), true),
            }
        }
        all.finish()
    });
    let parts = slices
        .iter()
        .zip(&valid)
        .map(|(slice, valid)| part(slice, valid.as_ref(), width));
    Ok(PageValues {
        rows,
        validity,
        parts: parts.collect::<Result<_>>()?,
    })
}
