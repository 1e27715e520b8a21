//! The least and the greatest value of a page or a chunk, as statistics state them.

use std::cmp::Ordering;

use arrow::array::{BinaryViewArray, MAX_INLINE_VIEW_LEN};
use manylane_cpu::wide;
use parquet::basic::Type;
use parquet::data_type::ByteArray;
use parquet::file::statistics::{Statistics, ValueStatistics};

use super::values::{PageValues, Part};

/// How a column's values compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    Signed,
    Unsigned,
    Float,
    Bytes,
    Text,
}

/// Two *keys*, which compare as bytes. That of a number has its bits in order, the highest first. That of a string is its
/// start, of which enough is kept to tell whether a bound must be cut.
#[derive(Clone, Debug)]
pub(super) struct Bounds {
    pub min: Vec<u8>,
    pub max: Vec<u8>,
}

/// A bound as the file has it, and whether it is a value of the column.
pub(super) type Stated = (Vec<u8>, bool);

macro_rules! word_bounds {
    ($name:ident, $word:ty, $signed:ty, $float:ty) => {
        /// NaN is left out. A zero is negative as a minimum and positive as a maximum.
        pub(super) fn $name(page: &PageValues, order: Order) -> Option<Bounds> {
            const SIGN: $word = 1 << (<$word>::BITS - 1);
            let flipped = if order == Order::Unsigned { 0 } else { SIGN };
            let if_negative = if order == Order::Float { !SIGN } else { 0 };
            let infinity = if order == Order::Float {
                <$float>::INFINITY.to_bits()
            } else {
                !SIGN
            };
            let (mut min, mut max) = (<$word>::MAX, 0);
            for words in page.words::<$word>() {
                (min, max) = wide::run(
                    #[inline(always)]
                    move || {
                        for &word in words {
                            let key = word
                                ^ flipped
                                ^ ((word as $signed >> (<$word>::BITS - 1)) as $word & if_negative);
                            let if_nan = if word & !SIGN > infinity {
                                <$word>::MAX
                            } else {
                                0
                            };
                            (min, max) = (min.min(key | if_nan), max.max(key & !if_nan));
                        }
                        (min, max)
                    },
                );
            }
            if order == Order::Float {
                min -= <$word>::from(min == SIGN);
                max += <$word>::from(max == !SIGN);
            }
            (min <= max).then(|| Bounds {
                min: min.to_be_bytes().into(),
                max: max.to_be_bytes().into(),
            })
        }
    };
}

word_bounds!(of_half_words, u32, i32, f32);
word_bounds!(of_words, u64, i64, f64);

/// The bounds of `strings`, with keys of at most `key_bytes`.
pub(super) fn of_strings<'a>(
    strings: impl Iterator<Item = &'a [u8]>,
    key_bytes: usize,
) -> Option<Bounds> {
    let both = strings
        .map(|it| (it, it))
        .reduce(|(min, max), (it, _)| (min.min(it), max.max(it)));
    let key = |string: &[u8]| string[..string.len().min(key_bytes)].to_vec();
    both.map(|(min, max)| Bounds {
        min: key(min),
        max: key(max),
    })
}

/// The same for a page. Most strings are told from both bounds by the four bytes in their view.
pub(super) fn of_views(page: &PageValues, key_bytes: usize) -> Option<Bounds> {
    fn extremes(
        strings: &BinaryViewArray,
        mut rows: impl Iterator<Item = usize>,
    ) -> Option<[&[u8]; 2]> {
        let views = &strings.views()[..];
        let prefix = |row: usize| ((views[row] >> 32) as u32).swap_bytes();
        let compare = |a: usize, b: usize| match (views[a] as u32).max(views[b] as u32) {
            _ if views[a] == views[b] => Ordering::Equal,
            ..=MAX_INLINE_VIEW_LEN => BinaryViewArray::inline_key_fast(views[a])
                .cmp(&BinaryViewArray::inline_key_fast(views[b])),
            _ => strings.value(a).cmp(strings.value(b)),
        };
        let first = rows.next()?;
        let (mut min, mut max, mut low, mut high) = (first, first, prefix(first), prefix(first));
        for row in rows {
            let own = prefix(row);
            if own <= low && compare(row, min).is_lt() {
                (min, low) = (row, own);
            } else if own >= high && compare(row, max).is_gt() {
                (max, high) = (row, own);
            }
        }
        Some([strings.value(min), strings.value(max)])
    }
    let each = page.parts.iter().filter_map(|part| match part {
        Part::Strings(strings) => extremes(strings, 0..strings.views().len()),
        Part::Coded(keys, entries) => extremes(entries, keys.iter().map(|&key| key as usize)),
        Part::Words(_) => None,
    });
    of_strings(each.flatten(), key_bytes)
}

impl Bounds {
    pub(super) fn or(self, other: Self) -> Self {
        Self {
            min: self.min.min(other.min),
            max: self.max.max(other.max),
        }
    }

    /// Both bounds, with strings of at most `most_bytes`. Absent if no such string is great enough.
    pub(super) fn stated(&self, order: Order, most_bytes: usize) -> Option<[Stated; 2]> {
        let number = |key: &[u8]| {
            let mut bytes = key.to_vec();
            match order {
                Order::Float if bytes[0] < 0x80 => bytes.iter_mut().for_each(|byte| *byte = !*byte),
                Order::Float | Order::Signed => bytes[0] ^= 0x80,
                _ => {}
            }
            bytes.reverse();
            (bytes, true)
        };
        let start = |key: &[u8]| {
            let start = &key[..key.len().min(most_bytes)];
            match order {
                Order::Text => start
                    .utf8_chunks()
                    .next()
                    .map_or("", |it| it.valid())
                    .into(),
                _ => start.to_vec(),
            }
        };
        if !matches!(order, Order::Bytes | Order::Text) {
            return Some([number(&self.min), number(&self.max)]);
        }
        let max = match self.max.len() <= most_bytes {
            true => (self.max.clone(), true),
            false => (successor(start(&self.max), order)?, false),
        };
        Some([(start(&self.min), self.min.len() <= most_bytes), max])
    }
}

/// A string that is no longer than `start`, and greater than any that starts with it.
fn successor(mut start: Vec<u8>, order: Order) -> Option<Vec<u8>> {
    if order == Order::Bytes {
        while start.pop_if(|last| *last == u8::MAX).is_some() {}
        *start.last_mut()? += 1;
        return Some(start);
    }
    let mut text = String::from_utf8(start).ok()?;
    loop {
        let last = text.pop()?;
        if let Some(next) = (last..=char::MAX)
            .nth(1)
            .filter(|it| it.len_utf8() == last.len_utf8())
        {
            text.push(next);
            return Some(text.into());
        }
    }
}

/// The statistics of a chunk of the `physical` type.
pub(super) fn statistics(
    physical: Type,
    order: Order,
    bounds: Option<[Stated; 2]>,
    nulls: usize,
) -> Statistics {
    fn typed<T>(
        bounds: &Option<[Stated; 2]>,
        (nulls, order): (usize, Order),
        value: fn(&[u8]) -> T,
    ) -> ValueStatistics<T> {
        let [min, max] = [0, 1].map(|at| bounds.as_ref().map(|both| value(&both[at].0)));
        let is_exact = |at: usize| bounds.as_ref().is_some_and(|both| both[at].1);
        ValueStatistics::new(min, max, None, Some(nulls as u64), false)
            .with_min_is_exact(is_exact(0))
            .with_max_is_exact(is_exact(1))
            .with_backwards_compatible_min_max(matches!(order, Order::Signed | Order::Float))
    }
    use bytemuck::pod_read_unaligned as number;
    let rest = (nulls, order);
    match physical {
        Type::INT32 => Statistics::Int32(typed(&bounds, rest, number)),
        Type::INT64 => Statistics::Int64(typed(&bounds, rest, number)),
        Type::FLOAT => Statistics::Float(typed(&bounds, rest, number)),
        Type::DOUBLE => Statistics::Double(typed(&bounds, rest, number)),
        _ => Statistics::ByteArray(typed(&bounds, rest, |bytes| {
            ByteArray::from(bytes.to_vec())
        })),
    }
}
