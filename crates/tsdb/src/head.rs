//! The points that no file has yet.

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use crate::Value;
use crate::block::{BATCH_ROWS, PointBlock, PointColumns};
use crate::point::PointRow;

/// Late points, by series and time. Each hides any other row that has both.
pub(crate) type LatePoints = HashMap<(i32, i64), Value>;

#[derive(Debug, Default)]
pub(crate) struct Head {
    /// In the order of their arrival.
    pub blocks: Vec<Arc<PointBlock>>,
    pub open: PointColumns,
    pub late: LatePoints,
    /// The points that have been written, as the log has them.
    pub written: usize,
    pub since: Option<Instant>,
}

impl Head {
    pub fn push(&mut self, row: PointRow, is_late: bool) {
        self.written += 1;
        self.since.get_or_insert_with(Instant::now);
        if is_late {
            self.late.insert((row.series, row.time), row.value);
            return;
        }
        self.open.push(row);
        if self.open.len() == BATCH_ROWS {
            self.close();
        }
    }

    /// Makes a block of the open columns.
    pub fn close(&mut self) {
        let full = std::mem::replace(&mut self.open, PointColumns::with_capacity(BATCH_ROWS));
        self.blocks
            .push(Arc::new(PointBlock::new(vec![full.finish()], None)));
    }

    /// Those that no late one hides, and the late ones. The head must have been closed.
    pub fn rows(&self) -> impl Iterator<Item = PointRow> {
        let rows = self.blocks.iter().flat_map(|block| block.rows());
        let late = self.late.iter().map(|(&(series, time), &value)| PointRow {
            series,
            time,
            value,
        });
        rows.filter(|row| self.late.is_empty() || !self.late.contains_key(&(row.series, row.time)))
            .chain(late)
    }
}
