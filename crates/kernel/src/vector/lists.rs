//! How vectors lie in memory: their numbers in one array, as Arrow has them, and a *span* for each row.

use std::ops::Range;

use bytemuck::Pod;
use half::f16;

use crate::opcodes::opcodes;

/// A span has the place of a vector's first number in so many low bits, and its length above them.
pub const START_BITS: u32 = 36;

/// The most numbers in a vector.
pub const MAX_LEN: usize = (1 << (64 - START_BITS)) - 1;

/// The span of `len` numbers, at most [`MAX_LEN`], from the one at `start` on.
pub const fn span(start: usize, len: usize) -> u64 {
    start as u64 | (len as u64) << START_BITS
}

opcodes! {
    /// The type of a vector's numbers.
    Element {
        F16 = "f16",
        F32 = "f32",
        F64 = "f64",
    }
}

impl Element {
    /// The size of one.
    pub const fn len_bytes(self) -> usize {
        2 << self as usize
    }

    /// What products and transforms compute in, and give.
    pub const fn precision(self) -> Self {
        match self {
            Self::F64 => Self::F64,
            _ => Self::F32,
        }
    }
}

/// The Rust type of an [`Element`].
pub trait Number: Pod {
    /// Which it is.
    const ELEMENT: Element;

    /// The same number.
    fn to_f64(self) -> f64;

    /// The nearest `f32`.
    fn to_f32(self) -> f32;
}

macro_rules! number {
    ($ty:ty, $element:ident, |$x:ident| $narrow:expr, $wide:expr) => {
        impl Number for $ty {
            const ELEMENT: Element = Element::$element;

            #[inline(always)]
            fn to_f64(self) -> f64 {
                let $x = self;
                $wide
            }

            #[inline(always)]
            fn to_f32(self) -> f32 {
                let $x = self;
                $narrow
            }
        }
    };
}

number!(f16, F16, |x| widen(x), widen(x).into());
number!(f32, F32, |x| x, x.into());
number!(f64, F64, |x| x as f32, x);

/// Unlike `half`'s, this has no branch and asks nothing of the processor, so a loop of it vectorises.
#[inline(always)]
fn widen(half: f16) -> f32 {
    let bits = u32::from(half.to_bits());
    let size = bits & 0x7fff;
    let bias = if size < 0x7c00 { 112 << 23 } else { 224 << 23 };
    let subnormal = (size as i32 as f32 / (1 << 24) as f32).to_bits();
    let positive = if size < 0x400 {
        subnormal
    } else {
        (size << 13) + bias
    };
    f32::from_bits(positive | (bits & 0x8000) << 16)
}

/// Evaluates `$body` with `$name` as the [`Number`] of an [`Element`].
#[macro_export]
macro_rules! with_number {
    ($element:expr, $name:ident => $body:expr) => {
        match $element {
            $crate::vector::Element::F16 => {
                type $name = $crate::f16;
                $body
            }
            $crate::vector::Element::F32 => {
                type $name = f32;
                $body
            }
            $crate::vector::Element::F64 => {
                type $name = f64;
                $body
            }
        }
    };
}

/// What a kernel knows of a column of vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListType {
    /// The type of their numbers.
    pub element: Element,
    /// The length that its [cost](crate::Kernel::cost) assumes. Vectors may have any.
    pub usual_len: u32,
}

impl ListType {
    /// The size of a vector of the usual length.
    pub fn usual_bytes(self) -> f64 {
        f64::from(self.usual_len) * self.element.len_bytes() as f64
    }
}

/// One vector.
#[derive(Clone, Copy, Debug)]
pub struct List<'a> {
    /// The type of its numbers.
    pub element: Element,
    /// The numbers, aligned to their size.
    pub bytes: &'a [u8],
}

impl<'a> List<'a> {
    /// The vector of these numbers.
    pub fn of<T: Number>(numbers: &'a [T]) -> Self {
        Self {
            element: T::ELEMENT,
            bytes: bytemuck::cast_slice(numbers),
        }
    }

    /// The count of its numbers.
    #[inline]
    pub fn len(self) -> usize {
        self.bytes.len() >> (1 + self.element as usize)
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self.bytes.is_empty()
    }

    /// The numbers, which have the type `T`.
    #[inline]
    pub fn numbers<T: Number>(self) -> &'a [T] {
        assert!(
            T::ELEMENT == self.element,
            "a vector is read as its own type"
        );
        match self.bytes {
            [] => &[],
            bytes => bytemuck::cast_slice(bytes),
        }
    }

    /// The number at `place`.
    #[inline]
    pub fn get(self, place: usize) -> f64 {
        with_number!(self.element, T => Number::to_f64(self.numbers::<T>()[place]))
    }

    /// The numbers, one by one.
    pub fn iter(self) -> impl ExactSizeIterator<Item = f64> + 'a {
        (0..self.len()).map(move |place| self.get(place))
    }
}

/// A vector for each row. Several rows may share one.
#[derive(Clone, Copy, Debug)]
pub struct Lists<'a> {
    /// One for each row. Reading a row whose span is not within `numbers` panics.
    pub spans: &'a [u64],
    /// All that the spans refer to.
    pub numbers: List<'a>,
}

impl<'a> Lists<'a> {
    /// The number of rows.
    pub fn rows(self) -> usize {
        self.spans.len()
    }

    /// The type of the numbers.
    pub fn element(self) -> Element {
        self.numbers.element
    }

    /// Where among the numbers the vector of `row` lies.
    #[inline]
    pub fn range(self, row: usize) -> Range<usize> {
        let span = self.spans[row];
        let start = (span & ((1 << START_BITS) - 1)) as usize;
        start..start + (span >> START_BITS) as usize
    }

    /// The vector of `row`.
    #[inline]
    pub fn get(self, row: usize) -> List<'a> {
        let (range, size) = (self.range(row), self.element().len_bytes());
        List {
            bytes: &self.numbers.bytes[range.start * size..range.end * size],
            ..self.numbers
        }
    }

    /// The vectors, one by one.
    pub fn iter(self) -> impl ExactSizeIterator<Item = List<'a>> {
        (0..self.rows()).map(move |row| self.get(row))
    }

    /// Only these `rows`.
    pub fn slice(self, rows: Range<usize>) -> Self {
        Self {
            spans: &self.spans[rows],
            ..self
        }
    }

    /// The length of the longest vector.
    pub fn longest(self) -> usize {
        self.spans
            .iter()
            .max()
            .map_or(0, |span| (span >> START_BITS) as usize)
    }

    /// The numbers of all rows, if each vector starts where the last one ends.
    pub fn contiguous(self) -> Option<List<'a>> {
        let last = self.rows().checked_sub(1)?;
        let follows = |row| self.range(row).end == self.range(row + 1).start;
        let (start, end, size) = (
            self.range(0).start,
            self.range(last).end,
            self.element().len_bytes(),
        );
        (0..last).all(follows).then(|| List {
            bytes: &self.numbers.bytes[start * size..end * size],
            ..self.numbers
        })
    }
}

/// [`Lists`] with their memory.
#[derive(Clone, Debug)]
pub struct ListsBuf {
    element: Element,
    spans: Vec<u64>,
    words: Vec<u64>,
}

impl ListsBuf {
    /// These vectors, rounded to `element`.
    pub fn new(element: Element, vectors: &[Vec<f64>]) -> Self {
        let (mut spans, mut bytes) = (Vec::new(), Vec::new());
        for vector in vectors {
            spans.push(span(bytes.len() / element.len_bytes(), vector.len()));
            for &number in vector {
                match element {
                    Element::F16 => bytes.extend(f16::from_f64(number).to_le_bytes()),
                    Element::F32 => bytes.extend((number as f32).to_le_bytes()),
                    Element::F64 => bytes.extend(number.to_le_bytes()),
                }
            }
        }
        let mut words = vec![0; bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(&bytes);
        Self {
            element,
            spans,
            words,
        }
    }

    /// All rows.
    pub fn lists(&self) -> Lists<'_> {
        Lists {
            spans: &self.spans,
            numbers: List {
                element: self.element,
                bytes: bytemuck::cast_slice(&self.words),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_half_is_widened_exactly() {
        for half in (0..=u16::MAX).map(f16::from_bits) {
            let (got, want) = (widen(half), half.to_f32());
            assert!(
                got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(),
                "{half}"
            );
        }
    }
}
