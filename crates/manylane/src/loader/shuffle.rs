//! A shuffle buffer: interleaves a few splits round robin, and shuffles each window of their rows.
//!
//! A split's turn is a fixed number of rows, so the order does not depend on how fast it runs or how its rows are batched.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::common::Result;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::LoaderState;
use super::layout::RowChunk;
use super::prefetch::RowRange;

/// The splits that are mixed, and the rows of a turn. Both are part of the order.
const MIXED_SPLITS: usize = 4;
const TURN_ROWS: usize = 256;

/// Those that run, and those that are started before they are needed.
const RUNNING_SPLITS: usize = MIXED_SPLITS + 1;

/// A generator of our own, since a crate's may give other numbers in its next version.
pub(super) struct SplitMix64(u64);

impl SplitMix64 {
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
    pub chunks: Vec<Arc<RowChunk>>,
    /// For each row, its chunk and its index there.
    pub picks: Vec<(u32, u32)>,
}

struct OpenSplit {
    range: RowRange,
    chunks: Option<BoxStream<'static, Result<Arc<RowChunk>>>>,
    /// The chunk that is being taken from, and its next row.
    current: Option<(Arc<RowChunk>, usize)>,
}

impl OpenSplit {
    /// Passes over at most `rows`, before it has started. Returns how many.
    fn skip(&mut self, rows: usize) -> usize {
        let rows = rows.min(self.range.rows.unwrap_or(usize::MAX));
        self.range.skip += rows;
        self.range.rows = self.range.rows.map(|left| left - rows);
        rows
    }

    fn start(
        &mut self,
        shared: &Arc<LoaderState>,
    ) -> &mut BoxStream<'static, Result<Arc<RowChunk>>> {
        self.chunks
            .get_or_insert_with(|| self.range.start(shared.clone()))
    }

    /// Adds at most `rows` to `window`. Returns how many, which is none only at its end.
    async fn append_to(
        &mut self,
        rows: usize,
        window: &mut ShuffleWindow,
        shared: &Arc<LoaderState>,
    ) -> Result<usize> {
        if self
            .current
            .as_ref()
            .is_none_or(|(chunk, next)| *next == chunk.rows)
        {
            self.current = self.start(shared).try_next().await?.map(|chunk| (chunk, 0));
        }
        let Some((chunk, next)) = &mut self.current else {
            return Ok(0);
        };
        let mut recent = window.chunks.iter().rev().take(MIXED_SPLITS);
        let index = match recent.position(|known| Arc::ptr_eq(known, chunk)) {
            Some(back) => window.chunks.len() - 1 - back,
            None => {
                window.chunks.push(chunk.clone());
                window.chunks.len() - 1
            }
        };
        let taken = *next..chunk.rows.min(*next + rows);
        window
            .picks
            .extend(taken.clone().map(|row| (index as u32, row as u32)));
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
    pub(super) fn new(shared: Arc<LoaderState>, ranges: Vec<RowRange>) -> Self {
        let split = |range| OpenSplit {
            range,
            chunks: None,
            current: None,
        };
        let mut waiting: VecDeque<OpenSplit> = ranges.into_iter().map(split).collect();
        let count = if shared.batching.shuffle_rows > 0 {
            MIXED_SPLITS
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

    /// Notes that the first split gave so many rows. If none, the next split takes its place and its turn.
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
            for split in self
                .mixed
                .iter_mut()
                .chain(&mut self.waiting)
                .take(RUNNING_SPLITS)
            {
                split.start(&self.shared);
            }
            let wanted = self.turn_left.min(rows - window.picks.len());
            let given = self.mixed[0]
                .append_to(wanted, &mut window, &self.shared)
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
                    || SplitMix64::new(&keys).shuffle(picks),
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
