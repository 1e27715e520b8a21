//! Decodes values of a fixed width.

use std::marker::PhantomData;

use arrow::array::{ArrayData, ArrayRef, make_array};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::{ArrowNativeType, DataType};
use bytemuck::Pod;
use manylane_cpu::wide;

use super::spread::spread;
use super::{Pick, PlainValues, ValueDecoder, check_codes};
use crate::error::{CUT_SHORT, PageFault};

/// How the file has a `T`.
pub(super) trait Stored<T>: Send + 'static {
    /// The value in the first `width` of `bytes`, which go on for 16 at least.
    fn load(bytes: &[u8], width: usize) -> T;

    /// The first `count` values in `bytes`, if they can be used where they are.
    fn in_place(_bytes: &[u8], _count: usize) -> Option<&[T]> {
        None
    }

    /// Appends all values in the first `count * width` of `bytes`.
    fn load_all(bytes: &[u8], width: usize, count: usize, to: &mut Vec<T>) {
        to.extend((0..count).map(|index| Self::load(&bytes[index * width..], width)));
    }
}

/// As it is in memory.
pub(super) struct LittleEndian;

impl<T: Pod> Stored<T> for LittleEndian {
    #[inline(always)]
    fn load(bytes: &[u8], _: usize) -> T {
        bytemuck::pod_read_unaligned(&bytes[..size_of::<T>()])
    }

    fn in_place(bytes: &[u8], count: usize) -> Option<&[T]> {
        bytemuck::try_cast_slice(&bytes[..count * size_of::<T>()]).ok()
    }

    fn load_all(bytes: &[u8], _: usize, count: usize, to: &mut Vec<T>) {
        let bytes = &bytes[..count * size_of::<T>()];
        to.reserve(count);
        // SAFETY: there is room for `count` more values, and any bytes are a `Pod`.
        unsafe {
            let end = to.as_mut_ptr().add(to.len());
            std::ptr::copy_nonoverlapping(bytes.as_ptr(), end.cast(), bytes.len());
            to.set_len(to.len() + count);
        }
    }
}

/// A decimal of 1 to 16 bytes.
pub(super) struct BigEndian;

impl Stored<i128> for BigEndian {
    #[inline(always)]
    fn load(bytes: &[u8], width: usize) -> i128 {
        i128::from_be(LittleEndian::load(bytes, 16)) >> (128 - 8 * width)
    }
}

impl Stored<i64> for BigEndian {
    #[inline(always)]
    fn load(bytes: &[u8], width: usize) -> i64 {
        i64::from_be(LittleEndian::load(bytes, 8)) >> (64 - 8 * width)
    }
}

pub(super) struct NumberDecoder<T, S> {
    ty: DataType,
    width: usize,
    /// The dictionary's page, and the count of its entries.
    dictionary: (Buffer, usize),
    /// Those, if they have had to be converted.
    entries: Vec<T>,
    values: Vec<T>,
    stored: PhantomData<S>,
}

impl<T: ArrowNativeType + Pod, S: Stored<T>> NumberDecoder<T, S> {
    /// For values that take `width` bytes in the file. `ty` is as wide as a `T`, or is a narrower integer.
    pub(super) fn boxed(ty: DataType, width: usize) -> Box<dyn ValueDecoder> {
        Box::new(Self {
            ty,
            width,
            dictionary: Default::default(),
            entries: Vec::new(),
            values: Vec::new(),
            stored: PhantomData,
        })
    }

    fn array(&self, values: Vec<T>, nulls: Option<NullBuffer>) -> ArrayRef {
        let len = values.len();
        let buffer = match self.ty.primitive_width() {
            Some(1) => {
                Buffer::from_vec(wide::map(bytemuck::cast_slice(&values), |it: i32| it as i8))
            }
            Some(2) => Buffer::from_vec(wide::map(bytemuck::cast_slice(&values), |it: i32| {
                it as i16
            })),
            _ => Buffer::from_vec(values),
        };
        let data = ArrayData::builder(self.ty.clone())
            .len(len)
            .add_buffer(buffer)
            .nulls(nulls);
        // SAFETY: the buffer has `len` aligned values of the type's width, any bits are one, and `nulls` is as long.
        make_array(unsafe { data.build_unchecked() })
    }
}

impl<T: ArrowNativeType + Pod, S: Stored<T>> ValueDecoder for NumberDecoder<T, S> {
    fn width(&self) -> Option<usize> {
        Some(self.width)
    }

    fn start(&mut self, rows: usize) {
        self.values.reserve_exact(rows);
    }

    fn set_dictionary(&mut self, page: PlainValues, entries: usize) -> Result<(), PageFault> {
        if entries * self.width > page.bytes.len() {
            return Err(CUT_SHORT);
        }
        self.dictionary = (page.page, entries);
        Ok(())
    }

    fn dictionary(&mut self) -> ArrayRef {
        let ((page, len), mut entries) = (&self.dictionary, Vec::new());
        S::load_all(page, self.width, *len, &mut entries);
        self.array(entries, None)
    }

    fn add_codes(&mut self, codes: &[u32]) -> Result<(), PageFault> {
        let ((page, len), width) = (&self.dictionary, self.width);
        check_codes(codes, *len)?;
        let entries = S::in_place(page, *len).unwrap_or_else(|| {
            if self.entries.is_empty() {
                S::load_all(page, width, *len, &mut self.entries);
            }
            &self.entries[..*len]
        });
        // SAFETY: each code is below `len`.
        let load = |&code: &u32| unsafe { *entries.get_unchecked(code as usize) };
        self.values.extend(codes.iter().map(load));
        Ok(())
    }

    fn add_plain(&mut self, page: &mut PlainValues, pick: Pick<'_>) -> Result<(), PageFault> {
        let (bytes, width) = (&page.page[page.bytes.start..], self.width);
        if pick.end() * width > page.bytes.len() {
            return Err(CUT_SHORT);
        }
        match pick {
            Pick::All(all) => S::load_all(
                &bytes[all.start * width..],
                width,
                all.len(),
                &mut self.values,
            ),
            Pick::Some(indices) => {
                let load = |&index: &u32| S::load(&bytes[index as usize * width..], width);
                self.values.extend(indices.iter().map(load));
            }
        }
        Ok(())
    }

    fn finish(&mut self, nulls: Option<NullBuffer>) -> ArrayRef {
        let values = spread(std::mem::take(&mut self.values), nulls.as_ref());
        self.array(values, nulls)
    }
}
