//! The threshold of a kernel's top-k filter, which tightens with each morsel.

use datafusion::arrow::buffer::BooleanBuffer;

/// The earliest places in the order that one partition has seen.
pub(crate) struct TopKThreshold {
    rows: usize,
    places: Vec<u64>,
    /// A row with a later place has at least `rows` others before it.
    pub threshold: u64,
}

impl TopKThreshold {
    pub(crate) fn new(rows: usize) -> Self {
        Self {
            rows: rows.max(1),
            places: Vec::new(),
            threshold: u64::MAX,
        }
    }

    /// Takes in the places of more rows, and says which of them may still lead.
    pub(crate) fn admit(&mut self, places: &[u64]) -> BooleanBuffer {
        self.places.extend(places);
        if self.places.len() >= 2 * self.rows {
            self.threshold = *self.places.select_nth_unstable(self.rows - 1).1;
            self.places.truncate(self.rows);
        }
        BooleanBuffer::collect_bool(places.len(), |row| places[row] <= self.threshold)
    }
}
