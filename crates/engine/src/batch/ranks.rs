//! Normalises values: gives each a word, its *rank*, that compares as it does.
//!
//! A *normalised key* adds the direction and the position of NULLs to that, so that a device only ever
//! compares words. A string's rank is its index among the sorted distinct values.

use datafusion::arrow::array::{Array, ArrayRef, AsArray, StringViewArray, make_comparator};
use datafusion::arrow::compute::{SortOptions, sort_to_indices};
use datafusion::arrow::datatypes::{ArrowNativeType, DataType};
use datafusion::common::Result;
use manylane_common::batch::bytes;
use manylane_cpu::wide;

const SIGN: u64 = 1 << 63;

/// Whether values of the type `ty` can be keys.
pub(crate) fn has_order(ty: &DataType) -> bool {
    match ty {
        DataType::Dictionary(_, values) => has_order(values),
        DataType::Boolean | DataType::FixedSizeBinary(_) => true,
        _ => ty.is_primitive() || ty.is_string() || ty.is_binary(),
    }
}

/// Whether a value of the type `ty` has the same rank in every array.
pub(crate) fn has_fixed_ranks(ty: &DataType) -> bool {
    use DataType as T;
    match ty {
        T::Boolean | T::Float32 | T::Float64 | T::Decimal32(..) | T::Decimal64(..) => true,
        T::Interval(_) => false,
        _ => ty.is_integer() || ty.is_temporal(),
    }
}

/// `finish` of each value's rank, if the type [has fixed ones](has_fixed_ranks). An integer's does not depend
/// on its width. All NaNs have one, above the others, and a NULL has any.
/// `-0.0` is below `0.0`, so that a rank gives its value back.
#[inline(always)]
pub(crate) fn fixed_ranks(column: &dyn Array, finish: impl Fn(u64) -> u64) -> Option<Vec<u64>> {
    ranks_with_zero(column, -0.0, finish)
}

/// The same for a key, in which the zeros tie.
#[inline(always)]
pub(crate) fn key_ranks(column: &dyn Array, finish: impl Fn(u64) -> u64) -> Option<Vec<u64>> {
    ranks_with_zero(column, 0.0, finish)
}

/// `zero` is added to each float. `0.0` changes only `-0.0`, and `-0.0` nothing.
#[inline(always)]
fn ranks_with_zero(column: &dyn Array, zero: f64, finish: impl Fn(u64) -> u64) -> Option<Vec<u64>> {
    #[inline(always)]
    fn each<T: ArrowNativeType>(column: &dyn Array, rank: impl Fn(T) -> u64) -> Option<Vec<u64>> {
        Some(wide::map(bytes(column)?.typed_data(), rank))
    }
    let signed = |value: i64| finish(value as u64 ^ SIGN);
    let float = |x: f64| {
        let bits = if x.is_nan() { f64::NAN } else { x + zero }.to_bits();
        finish(bits ^ ((bits as i64 >> 63) as u64 | SIGN))
    };
    match column.data_type() {
        ty if !has_fixed_ranks(ty) => None,
        DataType::Boolean => {
            let truths = column.as_boolean().values().iter();
            Some(truths.map(|truth| finish(truth.into())).collect())
        }
        DataType::Float32 => each(column, |x: f32| float(x.into())),
        DataType::Float64 => each(column, float),
        DataType::UInt8 => each(column, |value: u8| finish(value.into())),
        DataType::UInt16 => each(column, |value: u16| finish(value.into())),
        DataType::UInt32 => each(column, |value: u32| finish(value.into())),
        DataType::UInt64 => each(column, &finish),
        ty => match ty.primitive_width()? {
            1 => each(column, |value: i8| signed(value.into())),
            2 => each(column, |value: i16| signed(value.into())),
            4 => each(column, |value: i32| signed(value.into())),
            _ => each(column, signed),
        },
    }
}

/// The values of the type `ty` that have these fixed ranks, in the low bits of words.
pub(crate) fn unrank(ty: &DataType, ranks: &mut [u64]) {
    let float = |rank: u64| rank ^ (!(rank as i64 >> 63) as u64 | SIGN);
    let single = |rank: u64| (f64::from_bits(float(rank)) as f32).to_bits().into();
    match ty {
        DataType::Float64 => wide::update(ranks, float),
        DataType::Float32 => wide::update(ranks, single),
        ty if ty.is_unsigned_integer() || *ty == DataType::Boolean => {}
        _ => wide::update(ranks, |rank| rank ^ SIGN),
    }
}

/// For each row, the number of distinct values below its own. And for each such number, a row that has it.
pub(crate) fn dense_ranks(column: &dyn Array) -> Result<(Vec<u32>, Vec<u32>)> {
    if let Some(texts) = column.as_string_view_opt() {
        return Ok(dense_ranks_of_text(texts));
    }
    let compare = make_comparator(column, column, SortOptions::default())?;
    let order = sort_to_indices(column, None, None)?;
    Ok(number_runs(
        order.values(),
        |row| row,
        |a, b| compare(a as usize, b as usize).is_eq(),
    ))
}

/// Sorts by the eight bytes after those that all have in common, so that few strings are fetched twice.
fn dense_ranks_of_text(texts: &StringViewArray) -> (Vec<u32>, Vec<u32>) {
    let text =
        |row: u32| (texts.is_valid(row as usize)).then(|| texts.value(row as usize).as_bytes());
    let rows = || (0..texts.len() as u32).map(|row| (text(row), row));
    let common = rows().filter_map(|(text, _)| text).reduce(|common, text| {
        &common[..common.iter().zip(text).take_while(|(a, b)| a == b).count()]
    });
    let start = |text: &[u8]| {
        let (rest, mut bytes) = (&text[common.map_or(0, <[u8]>::len)..], [0; 8]);
        bytes
            .iter_mut()
            .zip(rest)
            .for_each(|(to, &byte)| *to = byte);
        u64::from_be_bytes(bytes)
    };
    let mut items: Vec<(u64, u32)> = rows()
        .map(|(text, row)| (text.map_or(0, start), row))
        .collect();
    let compare =
        |a: &(u64, u32), b: &(u64, u32)| a.0.cmp(&b.0).then_with(|| text(a.1).cmp(&text(b.1)));
    items.sort_unstable_by(compare);
    number_runs(&items, |item| item.1, |a, b| compare(&a, &b).is_eq())
}

/// [`dense_ranks`] from an item for each row, in order.
fn number_runs<T: Copy>(
    items: &[T],
    row: impl Fn(T) -> u32,
    are_equal: impl Fn(T, T) -> bool,
) -> (Vec<u32>, Vec<u32>) {
    let (mut ranks, mut firsts) = (vec![0; items.len()], Vec::new());
    for run in items.chunk_by(|&a, &b| are_equal(a, b)) {
        run.iter()
            .for_each(|&item| ranks[row(item) as usize] = firsts.len() as u32);
        firsts.push(row(run[0]));
    }
    (ranks, firsts)
}

/// Ranks of any column, which may hold only within it.
pub(super) fn ranks(column: &dyn Array) -> Result<Vec<u64>> {
    match key_ranks(column, |rank| rank) {
        Some(ranks) => Ok(ranks),
        None => Ok(dense_ranks(column)?.0.into_iter().map(u64::from).collect()),
    }
}

/// Gives each NULL of `column` this `word`.
pub(crate) fn fill_nulls(column: &dyn Array, words: &mut [u64], word: u64) {
    if let Some(nulls) = column.logical_nulls().filter(|n| n.null_count() > 0) {
        (!nulls.inner())
            .set_indices()
            .for_each(|row| words[row] = word);
    }
}

/// Each row's *place* in the order of `options`, NULL included, if the type has fixed ranks. Different values
/// have different places, apart from the last few, which share the [`saturated_place`].
pub(crate) fn places(column: &dyn Array, options: SortOptions) -> Option<Vec<u64>> {
    let flip = if options.descending { u64::MAX } else { 0 };
    let mut places = key_ranks(column, |rank| (rank.min(u64::MAX - 2) + 1) ^ flip)?;
    fill_nulls(
        column,
        &mut places,
        if options.nulls_first { 0 } else { u64::MAX },
    );
    Some(places)
}

pub(crate) fn saturated_place(options: SortOptions) -> u64 {
    if options.descending { 1 } else { u64::MAX - 1 }
}

/// Keys of so many bits share a word. The sort takes longer ones in turn, and so sees when one is in order.
const SHARED_BITS: u32 = 32;

/// Words that compare as rows do by `keys`, each with the bits that it needs. A key that is the same in all
/// rows gives none.
pub(crate) fn normalise<'a>(
    keys: impl Iterator<Item = (&'a ArrayRef, SortOptions)>,
) -> Result<Vec<(Vec<u64>, u32)>> {
    let mut words: Vec<(Vec<u64>, u32)> = Vec::new();
    let mut append = |field: Vec<u64>, bits: u32| match words.last_mut() {
        _ if bits == 0 => {}
        Some((word, used)) if *used + bits <= SHARED_BITS => {
            (word.iter_mut().zip(field)).for_each(|(word, field)| *word = *word << bits | field);
            *used += bits;
        }
        _ => words.push((field, bits)),
    };
    for (column, options) in keys {
        let mut ranks = ranks(column)?;
        if let Some(nulls) = column.logical_nulls().filter(|n| n.null_count() > 0) {
            let Some(valid) = nulls.valid_indices().next() else {
                continue;
            };
            let is_later = |is_valid: bool| u64::from(is_valid == options.nulls_first);
            append(nulls.iter().map(is_later).collect(), 1);
            let any = ranks[valid];
            fill_nulls(column, &mut ranks, any);
        }
        let (least, most) = wide::span(&ranks);
        match options.descending {
            true => wide::update(&mut ranks, move |rank| most - rank),
            false => wide::update(&mut ranks, move |rank| rank - least),
        }
        append(
            ranks,
            u64::BITS - most.saturating_sub(least).leading_zeros(),
        );
    }
    Ok(words)
}
