//! A join's index from keys to rows: how the host builds it, and the code that searches it.
//!
//! A key is one or more words. They are packed into one by their ranges, and where those are too
//! wide, by their numbers in a hash table. The packed key gives its number among the distinct keys:
//! directly, by its rank in a bitmap, or from a hash table. That number gives the rows.

mod build;

use std::convert::Infallible;

use crate::BinaryOp::{Add, And, Mul, Shl, Shr, Sub};
use crate::parallel::map_values;
use crate::{Builder, CompareOp, NOT_FOUND, Scalar, Table, Type, UnaryOp, Value};
use build::{arrange, number, pack, rank};

/// The most rows of an index. Its tables are addressed by `U32`s, with two words to a hash slot.
pub const MAX_INDEX_ROWS: usize = 1 << 30;

/// A bitmap with ranks takes a quarter of a byte for each possible key. With this many of them for
/// each row, it is no larger than a hash table.
const BITMAP_KEYS_PER_ROW: u128 = 128;

/// A bitmap of this many keys stays in the caches, and is used for far sparser keys.
const CACHED_BITMAP_KEYS: u128 = 1 << 23;
const CACHED_BITMAP_KEYS_PER_ROW: u128 = 1 << 14;

/// The arguments and tables of the code that an index writes, in the order of their declaration.
pub trait Bind {
    /// The kernel being written.
    fn builder(&mut self) -> &mut Builder;
    /// Declares an argument that will have this value.
    fn argument(&mut self, value: Scalar) -> Value;
    /// Declares a table that will be this one.
    fn table(&mut self, table: &Table) -> usize;
}

/// Grants so many more bytes, or says why not.
type Reserve<'a, E> = &'a dyn Fn(usize) -> Result<(), E>;

/// How one word joins the packed key.
#[derive(Debug)]
struct Digit {
    /// Numbers the key so far, to make room.
    renumber_key: Option<Table>,
    /// Numbers the word, to make it fit.
    renumber_word: Option<Table>,
    least: u64,
    /// The greatest word, less the least.
    reach: u64,
}

/// How the packed key gives its number.
#[derive(Debug)]
enum Numbering {
    /// Every key in the range is there.
    Direct,
    /// A word for every 32 keys: which are there, and in its high half how many come before them.
    Ranks(Table),
    Hash(Table),
}

/// The rows of a join's build side, by key.
#[derive(Debug)]
pub struct Index {
    digits: Vec<Digit>,
    numbering: Numbering,
    /// Where each number's rows begin in `rows`, unless each has one.
    starts: Option<Table>,
    /// The rows in the order of their numbers, unless that is their own order.
    rows: Option<Table>,
}

/// A key that has been looked for.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    /// Whether any row has it.
    pub found: Value,
    /// Its number, or for [`Numbering::Ranks`] its bit.
    place: Value,
    ranks: Option<Value>,
}

/// One of the rows of a key.
#[derive(Clone, Copy, Debug)]
pub struct Match {
    /// The row, as a `U32`. It is arbitrary if the key was not found.
    pub row: Value,
    /// Whether no other follows.
    pub is_last: Value,
}

impl Index {
    /// Indexes at most [`MAX_INDEX_ROWS`] rows. `words` has a column for each word of the key, and
    /// at least one. `rows` names the row of each key, if that is not its position.
    pub fn new(words: Vec<Vec<u64>>, rows: Option<Vec<u32>>) -> Self {
        let Ok(index) = Self::within(words, rows, 1, &|_| Ok::<(), Infallible>(()));
        index
    }

    /// Like [`new`](Self::new), but on so many `threads`, and it first asks `reserve` for the bytes of each large allocation.
    pub fn within<E>(
        words: Vec<Vec<u64>>,
        rows: Option<Vec<u32>>,
        threads: usize,
        reserve: Reserve<'_, E>,
    ) -> Result<Self, E> {
        // The keys' numbers. Their rows take the place of the keys themselves.
        reserve(4 * words[0].len())?;
        let (digits, keys, range) = pack(words, threads, reserve)?;
        let count = keys.len() as u128;
        let bitmap_keys = (count * BITMAP_KEYS_PER_ROW)
            .max((count * CACHED_BITMAP_KEYS_PER_ROW).min(CACHED_BITMAP_KEYS))
            .min(1 << 32);
        let (numbering, numbers, distinct) = if range <= bitmap_keys {
            reserve(range as usize / 4)?;
            rank(&keys, range as usize, threads)
        } else {
            let (table, numbers, distinct) = number(&keys, threads, reserve)?;
            (Numbering::Hash(table), numbers, distinct)
        };
        drop(keys);
        let (starts, mut order) = arrange(&numbers, distinct, threads);
        if let Some(rows) = rows {
            order = Some(match order {
                Some(order) => map_values(&order, threads, |at| rows[at as usize]),
                None => rows,
            });
        }
        Ok(Self {
            digits,
            numbering,
            starts: starts.map(|starts| Table::new(Type::U32, starts)),
            rows: order.map(|order| Table::new(Type::U32, order)),
        })
    }

    /// The size of its tables.
    pub fn len_bytes(&self) -> usize {
        let numbering = match &self.numbering {
            Numbering::Direct => None,
            Numbering::Ranks(table) | Numbering::Hash(table) => Some(table),
        };
        let digits = self.digits.iter();
        let digits = digits.flat_map(|digit| [&digit.renumber_key, &digit.renumber_word]);
        let tables = digits.chain([&self.starts, &self.rows]).flatten();
        tables.chain(numbering).map(|t| t.bytes().len()).sum()
    }

    /// Writes the code that looks for the key whose words, as `U64`s, are `words`.
    pub fn probe(&self, bind: &mut impl Bind, words: &[Value]) -> Probe {
        let mut found = bind.builder().constant(true);
        let mut key = bind.builder().constant(0_u64);
        let find = |bind: &mut _, table: &Table, word, found: &mut Value| {
            let table = Bind::table(bind, table);
            let b: &mut Builder = Bind::builder(bind);
            let number = b.find(table, word);
            let is_there = b.compare_with(CompareOp::Lt, number, NOT_FOUND.into());
            *found = b.and(*found, is_there);
            b.convert(number, Type::U64)
        };
        for (digit, &word) in self.digits.iter().zip(words) {
            if let Some(table) = &digit.renumber_key {
                key = find(bind, table, key, &mut found);
            }
            let word = match &digit.renumber_word {
                Some(table) => find(bind, table, word, &mut found),
                None => word,
            };
            let [least, reach] = [digit.least, digit.reach].map(|n| bind.argument(n.into()));
            let b = bind.builder();
            let offset = b.binary(Sub, word, least);
            let in_range = b.compare(CompareOp::Le, offset, reach);
            found = b.and(found, in_range);
            let radix = b.binary_with(Add, reach, 1);
            let shifted = b.binary(Mul, key, radix);
            key = b.binary(Add, shifted, offset);
        }
        let mut ranks = None;
        let mut place = bind.builder().convert(key, Type::U32);
        match &self.numbering {
            Numbering::Direct => {}
            Numbering::Hash(table) => {
                let number = find(bind, table, key, &mut found);
                place = bind.builder().convert(number, Type::U32);
            }
            Numbering::Ranks(table) => {
                let table = bind.table(table);
                let b = bind.builder();
                let position = b.binary_with(Shr, place, 5);
                let word = *ranks.insert(b.lookup(table, position));
                let (one, present) = (b.constant(1_u32), b.convert(word, Type::U32));
                place = b.binary(Shl, one, place);
                let bit = b.and(present, place);
                let is_there = b.compare(CompareOp::Eq, bit, place);
                found = b.and(found, is_there);
            }
        }
        Probe {
            found,
            place,
            ranks,
        }
    }

    /// Writes the code that repeats the row for each match of `probe`. It is taken once where
    /// `probe.found` is false, which the caller may have narrowed.
    pub fn matches(&self, bind: &mut impl Bind, probe: Probe) -> Match {
        self.rows_of(bind, probe, true)
    }

    /// Writes the code that gives only the first match of `probe`.
    pub fn first_match(&self, bind: &mut impl Bind, probe: Probe) -> Match {
        self.rows_of(bind, probe, false)
    }

    /// Calls `f` with the first row of each key, and each of its other rows.
    pub fn for_each_duplicate(&self, mut f: impl FnMut(usize, usize)) {
        let [starts, rows] = [&self.starts, &self.rows].map(|table| {
            table
                .as_ref()
                .map(|t| bytemuck::cast_slice::<u8, u32>(t.bytes()))
        });
        let row = |at: u32| rows.map_or(at, |rows| rows[at as usize]) as usize;
        for range in starts.unwrap_or_default().windows(2) {
            (range[0] + 1..range[1]).for_each(|at| f(row(range[0]), row(at)));
        }
    }

    fn rows_of(&self, bind: &mut impl Bind, probe: Probe, repeats: bool) -> Match {
        let b = bind.builder();
        let mut position = probe.place;
        if let Some(word) = probe.ranks {
            let lower = b.binary_with(Sub, probe.place, 1);
            let present = b.convert(word, Type::U32);
            let lower = b.binary(And, present, lower);
            let within = b.unary(UnaryOp::CountOnes, lower);
            let before = b.binary_with(Shr, word, 32);
            let before = b.convert(before, Type::U32);
            position = b.binary(Add, before, within);
        }
        let mut is_last = b.constant(true);
        if let Some(starts) = &self.starts {
            let starts = bind.table(starts);
            let b = bind.builder();
            let next = b.binary_with(Add, position, 1);
            let [start, end] = [position, next].map(|at| b.lookup(starts, at));
            position = start;
            if repeats {
                let (count, one) = (b.binary(Sub, end, start), b.constant(1_u32));
                let count = b.select(probe.found, count, one);
                let iteration = b.each(count);
                let taken = b.binary(Add, iteration, one);
                is_last = b.compare(CompareOp::Eq, taken, count);
                position = b.binary(Add, start, iteration);
            }
        }
        if let Some(rows) = &self.rows {
            let rows = bind.table(rows);
            position = bind.builder().lookup(rows, position);
        }
        Match {
            row: position,
            is_last,
        }
    }
}
