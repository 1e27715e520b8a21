//! When a partition hands its groups on, and the strings that they have as keys until then.
//!
//! A table is flushed at eight million groups, or when the memory pool refuses it more. If its rows hardly
//! merge, it is flushed after every morsel from then on, which keeps it in cache.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, UInt32Array};
use datafusion::arrow::compute::{concat, take};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use manylane_common::encoding::strings::StringDictionary;
use manylane_common::encoding::{PerDictionary, decode};
use manylane_kernel::HeldGroups;
use manylane_lower::{MAX_HELD_ROWS, Source};

use crate::join::build::BuildSide;

/// The groups from which a table leaves the cache, and has seen enough rows to be judged.
const JUDGED_GROUPS: usize = 1 << 16;

/// With more groups than this for each row, a large table costs more than it saves the final stage.
/// On Zen 5, TPC-H's Q20 lies near it, and takes the same time either way.
const MAX_GROUPS_PER_ROW: f64 = 0.7;

/// What the codes of one source stand for.
enum StringCodes {
    Strings(StringDictionary, PerDictionary<Vec<u32>>),
    /// For strings that hardly repeat: the rows of the morsel's arrays, which spares hashing them.
    Rows(Vec<ArrayRef>),
}

impl Default for StringCodes {
    fn default() -> Self {
        Self::Strings(StringDictionary::default(), PerDictionary::default())
    }
}

pub(crate) struct GroupFlusher {
    codes: HashMap<Source, StringCodes>,
    reservation: MemoryReservation,
    max_groups: usize,
    flushes_always: bool,
    /// The partition's input rows: about how many are still to come, and those since the last flush.
    rows_ahead: Option<usize>,
    rows_behind: usize,
}

impl GroupFlusher {
    pub(crate) fn new(max_groups: usize, rows: Option<usize>, context: &Arc<TaskContext>) -> Self {
        let consumer = MemoryConsumer::new("a table of groups").with_can_spill(true);
        Self {
            codes: HashMap::new(),
            reservation: consumer.register(context.memory_pool()),
            max_groups,
            flushes_always: false,
            rows_ahead: rows,
            rows_behind: 0,
        }
    }

    /// The codes of an array of `source`, which is the input's.
    pub(crate) fn encode(&mut self, source: &Source, array: &ArrayRef) -> Result<Vec<u32>> {
        match self.codes.entry(source.clone()).or_default() {
            StringCodes::Strings(strings, known) => strings.insert(array, known),
            StringCodes::Rows(arrays) => {
                let start: usize = arrays.iter().map(|array| array.len()).sum();
                arrays.push(decode(array, &DataType::Utf8View)?);
                Ok((start as u32..(start + array.len()) as u32).collect())
            }
        }
    }

    /// Whether each row's code is one more than its key into `dictionary`, as in a GPU's copy.
    pub(crate) fn follows(&mut self, source: &Source, dictionary: &ArrayRef) -> Result<bool> {
        match self.codes.entry(source.clone()).or_default() {
            StringCodes::Strings(strings, known) => strings.follows(dictionary, known),
            StringCodes::Rows(_) => Ok(false),
        }
    }

    pub(crate) fn decode(
        &self,
        builds: &[BuildSide],
        source: &Source,
        codes: Vec<u32>,
    ) -> Result<ArrayRef> {
        let strings = match source.relation.checked_sub(1) {
            Some(join) => builds[join].source(source)?.0,
            None => match &self.codes[source] {
                StringCodes::Strings(strings, _) => return Ok(strings.array(&codes)),
                StringCodes::Rows(arrays) => {
                    concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())?
                }
            },
        };
        Ok(take(&strings, &UInt32Array::from(codes), None)?)
    }

    /// Notes that `rows` more input rows have led to `held`. Returns whether that must be flushed.
    pub(crate) fn is_full(&mut self, rows: usize, held: HeldGroups) -> bool {
        self.rows_behind += rows;
        self.rows_ahead = self.rows_ahead.and_then(|ahead| ahead.checked_sub(rows));
        self.flushes_always |= held.groups >= JUDGED_GROUPS && self.hardly_merges(held);
        let (mut most, mut len_bytes) = (held.groups, held.len_bytes);
        for codes in self.codes.values() {
            if let StringCodes::Strings(strings, _) = codes {
                (most, len_bytes) = (most.max(strings.len()), len_bytes + strings.len_bytes());
            }
        }
        // The table may double in the next run, and its batches are as large again.
        self.reservation.try_resize(2 * len_bytes).is_err()
            || most >= self.max_groups
            || held.rows as u64 >= MAX_HELD_ROWS
            || self.flushes_always
    }

    /// Whether the table will have too many groups for its rows when it is full or the input ends.
    /// The repeats so far tell how many keys there are, if all are about as common.
    fn hardly_merges(&self, held: HeldGroups) -> bool {
        let (groups, rows) = (held.groups as f64, held.rows as f64);
        let keys = rows * rows / (2.0 * (rows - groups).max(1.0));
        let ahead = self.rows_ahead.map_or(f64::INFINITY, |ahead| ahead as f64);
        let at_end = rows * (1.0 + ahead / self.rows_behind as f64);
        let when_full = -keys * (-(self.max_groups as f64 / keys).min(1.0)).ln_1p();
        let load = at_end.min(when_full) / keys;
        (groups / rows).min(-(-load).exp_m1() / load) > MAX_GROUPS_PER_ROW && load.is_finite()
    }

    /// Forgets strings, once no group or prepared morsel has their codes.
    pub(crate) fn reset(&mut self) {
        for codes in self.codes.values_mut() {
            match codes {
                _ if !self.flushes_always => *codes = StringCodes::default(),
                // These repeat, and are worth keeping.
                StringCodes::Strings(strings, _) if 2 * strings.len() < JUDGED_GROUPS => {}
                _ => *codes = StringCodes::Rows(Vec::new()),
            }
        }
        self.reservation.free();
        self.rows_behind = 0;
    }
}
