//! The series and times that a scan selects, for pruning files and blocks and for filtering their rows.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::Series;
use crate::block::{PointBlock, PointsView};

/// About so many rows of a block tell whether it is mostly wanted.
const SAMPLE_ROWS: usize = 64;

/// Series and times, without the rows that late points hide.
#[derive(Debug)]
pub(crate) struct Selection {
    metrics: BTreeSet<Box<str>>,
    /// In order.
    ids: Vec<i32>,
    /// One bit for each id from the least on.
    bits: Vec<u64>,
    times: [i64; 2],
    /// The series and times of late points, in order.
    pub hidden: Vec<(i32, i64)>,
}

impl Selection {
    pub fn new(series: &[Series], times: [i64; 2]) -> Self {
        let mut ids: Vec<i32> = series.iter().map(|series| series.id).collect();
        ids.sort_unstable();
        let mut bits = Vec::new();
        for place in ids.iter().map(|id| (id - ids[0]) as usize) {
            bits.resize(place / 64 + 1, 0);
            bits[place / 64] |= 1 << (place % 64);
        }
        let metrics = series
            .chunk_by(|a, b| a.metric() == b.metric())
            .map(|run| run[0].metric().into());
        Self {
            metrics: metrics.collect(),
            ids,
            bits,
            times,
            hidden: Vec::new(),
        }
    }

    pub fn has(&self, id: i32) -> bool {
        let place = id.wrapping_sub(self.ids.first().copied().unwrap_or(0)) as u32 as usize;
        self.bits
            .get(place / 64)
            .is_some_and(|word| word >> (place % 64) & 1 == 1)
    }

    pub fn covers(&self, id: i32, time: i64) -> bool {
        self.has(id) && self.times[0] <= time && time <= self.times[1]
    }

    fn hides(&self, id: i32, time: i64) -> bool {
        self.hidden.binary_search(&(id, time)).is_ok()
    }

    pub fn keeps(&self, id: i32, time: i64) -> bool {
        self.covers(id, time) && !self.hides(id, time)
    }

    pub fn has_metric_within(&self, [first, last]: [&str; 2]) -> bool {
        use std::ops::Bound::Included;
        self.metrics
            .range::<str, _>((Included(first), Included(last)))
            .next()
            .is_some()
    }

    pub fn has_series_within(&self, [least, greatest]: [i32; 2]) -> bool {
        self.ids
            .get(self.ids.partition_point(|&id| id < least))
            .is_some_and(|&id| id <= greatest)
    }

    pub fn has_time_within(&self, [first, last]: [i64; 2]) -> bool {
        first <= self.times[1] && self.times[0] <= last
    }

    pub fn has_all_times(&self, [first, last]: [i64; 2]) -> bool {
        self.times[0] <= first && last <= self.times[1]
    }

    /// Estimated from a sample, since a wrong guess costs only time.
    pub fn covers_most_of(&self, block: &PointBlock) -> bool {
        let votes = block
            .piece
            .batches()
            .iter()
            .map(PointsView::of)
            .flat_map(|view| {
                let rows = view.series.iter().zip(view.times);
                rows.step_by((block.len / SAMPLE_ROWS) | 1)
                    .map(|(&id, &time)| if self.covers(id, time) { 1 } else { -1 })
            });
        votes.sum::<i32>() > 0
    }

    /// For each batch of `block`, the rows that are kept. And whether any is hidden.
    pub fn rows_of(&self, block: &PointBlock) -> (Vec<Vec<Range<usize>>>, bool) {
        let (mut all, mut hides) = (Vec::new(), false);
        let is_within = self.has_all_times(block.times);
        for (place, view) in block.piece.batches().iter().map(PointsView::of).enumerate() {
            let mut kept: Vec<Range<usize>> = Vec::new();
            let mut keep = |rows: Range<usize>| match kept.last_mut() {
                Some(last) if last.end == rows.start => last.end = rows.end,
                _ if rows.is_empty() => {}
                _ => kept.push(rows),
            };
            if let Some(order) = &block.order {
                let mut start = 0;
                for &(id, end) in &order.runs[place] {
                    let mut rows = std::mem::replace(&mut start, end as usize)..end as usize;
                    if !self.has(id) {
                        continue;
                    }
                    let from = |rows: &Range<usize>, time| {
                        rows.start + view.times[rows.clone()].partition_point(|&own| own < time)
                    };
                    if !is_within {
                        rows = from(&rows, self.times[0])..from(&rows, self.times[1] + 1);
                    }
                    let later = &self.hidden[self
                        .hidden
                        .partition_point(|&late| late < (id, block.times[0]))..];
                    for &(_, time) in later
                        .iter()
                        .take_while(|&&late| late <= (id, block.times[1]))
                    {
                        let row = from(&rows, time);
                        if row < rows.end && view.times[row] == time {
                            keep(std::mem::replace(&mut rows.start, row + 1)..row);
                            hides = true;
                        }
                    }
                    keep(rows);
                }
            } else {
                let rows = view.series.iter().zip(view.times).enumerate();
                for (row, (&id, &time)) in rows.filter(|&(_, (&id, &time))| self.covers(id, time)) {
                    match self.hides(id, time) {
                        true => hides = true,
                        false => keep(row..row + 1),
                    }
                }
            }
            all.push(kept);
        }
        (all, hides)
    }
}
