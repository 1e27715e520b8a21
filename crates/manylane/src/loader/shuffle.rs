//! Takes rows from a few pieces in turn, and shuffles each window of them.
//!
//! A turn is a fixed number of rows, so the order does not depend on how fast a piece runs or how its rows are batched.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::common::Result;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::LoaderState;
use super::layout::RowBlock;
use super::prefetch::RowRange;

/// The pieces that are mixed, and the rows of a turn. Both are part of the order.
const MIXED_PIECES: usize = 4;
const TURN_ROWS: usize = 256;

/// Those that run, and those that are started before they are needed.
const RUNNING_PIECES: usize = MIXED_PIECES + 1;

/// SplitMix64. A crate's generator may give other numbers in its next version.
pub(super) struct Random(u64);

impl Random {
    pub(super) fn new(keys: &[u64]) -> Self {
        keys.iter()
            .fold(Self(0), |mut random, key| Self(random.next() ^ key))
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let word = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        word ^ word >> 31
    }

    pub(super) fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            let pick = (u128::from(self.next()) * (last as u128 + 1)) >> 64;
            items.swap(last, pick as usize);
        }
    }
}

/// Rows for whole batches, but for the last of an epoch.
#[derive(Default)]
pub(super) struct ShuffleWindow {
    pub slabs: Vec<Arc<RowBlock>>,
    /// For each row, its slab and its place there.
    pub picks: Vec<(u32, u32)>,
}

struct OpenSplit {
    stretch: RowRange,
    slabs: Option<BoxStream<'static, Result<Arc<RowBlock>>>>,
    /// The slab that is being taken from, and its next row.
    current: Option<(Arc<RowBlock>, usize)>,
}

impl OpenSplit {
    /// Passes over at most `rows`, before it has started. Returns how many.
    fn skip(&mut self, rows: usize) -> usize {
        let rows = rows.min(self.stretch.rows.unwrap_or(usize::MAX));
        self.stretch.skip += rows;
        self.stretch.rows = self.stretch.rows.map(|left| left - rows);
        rows
    }

    fn start(
        &mut self,
        shared: &Arc<LoaderState>,
    ) -> &mut BoxStream<'static, Result<Arc<RowBlock>>> {
        self.slabs
            .get_or_insert_with(|| self.stretch.start(shared.clone()))
    }

    /// Adds at most `rows` to `window`. Returns how many, which is none only at its end.
    async fn give(
        &mut self,
        rows: usize,
        window: &mut ShuffleWindow,
        shared: &Arc<LoaderState>,
    ) -> Result<usize> {
        if self
            .current
            .as_ref()
            .is_none_or(|(slab, next)| *next == slab.rows)
        {
            self.current = self.start(shared).try_next().await?.map(|slab| (slab, 0));
        }
        let Some((slab, next)) = &mut self.current else {
            return Ok(0);
        };
        let mut recent = window.slabs.iter().rev().take(MIXED_PIECES);
        let place = match recent.position(|known| Arc::ptr_eq(known, slab)) {
            Some(back) => window.slabs.len() - 1 - back,
            None => {
                window.slabs.push(slab.clone());
                window.slabs.len() - 1
            }
        };
        let taken = *next..slab.rows.min(*next + rows);
        window
            .picks
            .extend(taken.clone().map(|row| (place as u32, row as u32)));
        *next = taken.end;
        Ok(taken.len())
    }
}

pub(super) struct Shuffler {
    shared: Arc<LoaderState>,
    /// The first has its turn.
    mixed: VecDeque<OpenSplit>,
    waiting: VecDeque<OpenSplit>,
    turn_left: usize,
}

impl Shuffler {
    pub(super) fn new(shared: Arc<LoaderState>, stretches: Vec<RowRange>) -> Self {
        let lane = |stretch| OpenSplit {
            stretch,
            slabs: None,
            current: None,
        };
        let mut waiting: VecDeque<OpenSplit> = stretches.into_iter().map(lane).collect();
        let count = if shared.batching.shuffle_rows > 0 {
            MIXED_PIECES
        } else {
            1
        };
        Self {
            mixed: waiting.drain(..count.min(waiting.len())).collect(),
            waiting,
            shared,
            turn_left: TURN_ROWS,
        }
    }

    /// Notes that the first lane gave so many rows. If none, the next piece takes its place and its turn.
    fn advance(&mut self, rows: usize) {
        self.turn_left -= rows;
        if rows == 0 {
            self.mixed.pop_front();
            self.waiting
                .pop_front()
                .into_iter()
                .for_each(|next| self.mixed.push_front(next));
        } else if self.turn_left == 0 {
            self.mixed.rotate_left(1);
            self.turn_left = TURN_ROWS;
        }
    }

    fn skip(&mut self, mut rows: usize) {
        while rows > 0 && !self.mixed.is_empty() {
            let turn = if self.mixed.len() == 1 && self.waiting.is_empty() {
                rows
            } else {
                self.turn_left
            };
            let skipped = self.mixed[0].skip(rows.min(turn));
            rows -= skipped;
            self.advance(skipped.min(self.turn_left));
        }
    }

    async fn fill(&mut self, rows: usize) -> Result<ShuffleWindow> {
        let mut window = ShuffleWindow::default();
        while window.picks.len() < rows && !self.mixed.is_empty() {
            for lane in self
                .mixed
                .iter_mut()
                .chain(&mut self.waiting)
                .take(RUNNING_PIECES)
            {
                lane.start(&self.shared);
            }
            let wanted = self.turn_left.min(rows - window.picks.len());
            let given = self.mixed[0]
                .give(wanted, &mut window, &self.shared)
                .await?;
            self.advance(given);
        }
        Ok(window)
    }

    /// The epoch's windows, each of so many `rows`, without the `passed` rows at the start.
    pub(super) fn windows(
        mut self,
        epoch: u64,
        rows: usize,
        passed: usize,
    ) -> BoxStream<'static, Result<Arc<ShuffleWindow>>> {
        self.skip(passed / rows * rows);
        let next = move |(mut shuffler, index): (Self, usize)| async move {
            let (mut window, shared) = (shuffler.fill(rows).await?, shuffler.shared.clone());
            let (batching, picks) = (&shared.batching, &mut window.picks);
            if picks.is_empty() {
                return Ok(None);
            }
            if batching.shuffle_rows > 0 {
                let keys = [batching.seed, epoch, batching.shard.0 as u64, index as u64];
                shared.time(
                    |work| &mut work.shuffle,
                    || Random::new(&keys).shuffle(picks),
                );
            }
            if batching.drops_last {
                picks.truncate(picks.len() / batching.rows * batching.rows);
            }
            picks.drain(..passed.saturating_sub(index * rows).min(picks.len()));
            Ok(Some((Arc::new(window), (shuffler, index + 1))))
        };
        futures::stream::try_unfold((self, passed / rows), next).boxed()
    }
}
