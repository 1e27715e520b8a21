//! Cuts a piece of a column into the values of its pages, in the forms that the encoders take.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryViewArray, BooleanArray, BooleanBufferBuilder,
    downcast_primitive_array,
};
use arrow::buffer::{BooleanBuffer, Buffer, ScalarBuffer};
use arrow::compute::{cast, filter, take};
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
    /// The same with their NULLs.
    slices: Vec<ArrayRef>,
}

impl PageValues {
    pub(super) fn words<T: bytemuck::Pod>(&self) -> impl Iterator<Item = &[T]> {
        self.parts.iter().filter_map(|part| match part {
            Part::Words(words) if !words.is_empty() => Some(bytemuck::cast_slice(words)),
            _ => None,
        })
    }

    /// A page of strings as several, if it would take far more than `most_bytes` without a dictionary.
    pub(super) fn cut_by_bytes(self, most_bytes: usize) -> Result<Vec<Self>> {
        let len = |view: u128| 4 + view as u32 as usize;
        let plain_bytes = |part: &Part| match part {
            Part::Words(_) => 0,
            Part::Strings(strings) => strings.views().iter().map(|&view| len(view)).sum(),
            Part::Coded(keys, entries) => keys
                .iter()
                .map(|&key| len(entries.views()[key as usize]))
                .sum(),
        };
        if self.parts.iter().map(plain_bytes).sum::<usize>() / 3 * 2 <= most_bytes {
            return Ok(vec![self]);
        }
        let (mut pages, mut slices, mut held_bytes) = (Vec::new(), Vec::new(), 0);
        for slice in &self.slices {
            let strings = match slice.as_any_dictionary_opt() {
                Some(coded) => as_views(&take(coded.values(), coded.keys(), None)?)?,
                None => as_views(slice)?,
            };
            let mut start = 0;
            for (row, &view) in strings.views().iter().enumerate() {
                held_bytes += if strings.is_valid(row) { len(view) } else { 0 };
                if held_bytes >= most_bytes {
                    slices.push(Arc::new(strings.slice(start, row + 1 - start)) as ArrayRef);
                    pages.push(page(&std::mem::take(&mut slices), None)?);
                    (start, held_bytes) = (row + 1, 0);
                }
            }
            let rest = strings.slice(start, strings.len() - start);
            slices.extend((!rest.is_empty()).then(|| Arc::new(rest) as ArrayRef));
        }
        pages.extend(
            (!slices.is_empty())
                .then(|| page(&slices, None))
                .transpose()?,
        );
        Ok(pages)
    }

    pub(super) fn null_count(&self) -> usize {
        self.rows
            - self
                .validity
                .as_ref()
                .map_or(self.rows, BooleanBuffer::count_set_bits)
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

/// `arrays` in even pages of at most `most_rows`, and of `most_bytes` if each value takes `width`. Strings have no width.
pub(super) fn cut(
    arrays: &[ArrayRef],
    width: Option<usize>,
    (most_rows, most_bytes): (usize, usize),
) -> Result<Vec<PageValues>> {
    let rows: usize = arrays.iter().map(|array| array.len()).sum();
    let len_bytes = width.unwrap_or(0) * rows;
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
                pages.push(page(&std::mem::take(&mut slices), width)?);
                held = 0;
            }
        }
    }
    if held > 0 {
        pages.push(page(&slices, width)?);
    }
    Ok(pages)
}

fn page(slices: &[ArrayRef], width: Option<usize>) -> Result<PageValues> {
    let rows = slices.iter().map(|slice| slice.len()).sum();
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
        slices: slices.to_vec(),
        parts: parts.collect::<Result<_>>()?,
    })
}
