//! A store's own work: syncing the log, sealing the head into files, dropping old ones, and holding the newest in memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use foldhash::HashMap;

use super::{Store, StoreState};
use crate::block::{BATCH_ROWS, PointBlock, batches};
use crate::disk::{Log, Manifest, SealedFile, write_points, write_series};
use crate::head::Head;
use crate::point::PointRow;
use crate::{DAY, Error, Result, Series, lock};

/// Half of the time in which an unacknowledged point is promised to reach the disk.
const SYNC_EVERY: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(2);
const SEAL_AFTER: Duration = Duration::from_secs(3600);

/// The files of a day are merged up to this size.
const MERGED_ROWS: usize = 1 << 22;
/// The engine's least segment, which repays a launch on a GPU.
const BLOCK_ROWS: usize = 1 << 20;

/// A head that takes no more points, and what else a seal must store.
#[derive(Debug)]
pub(crate) struct FrozenHead {
    pub head: Head,
    /// With those that expire, to which the next log may yet add.
    series: Vec<Series>,
    next_series: i32,
    /// The first log with later points.
    log: u64,
    /// The start of the first day that is kept.
    start: i64,
}

/// A staged file, and its blocks if they are at hand.
type StagedFile = (Arc<SealedFile>, Option<Vec<Arc<PointBlock>>>);

impl Store {
    pub(crate) fn start(self: &Arc<Self>) -> Result<()> {
        for (name, work) in [
            ("tsdb-sync", Self::keep_syncing as fn(&Self)),
            ("tsdb-seal", Self::keep_sealing),
        ] {
            let store = self.clone();
            let thread = std::thread::Builder::new()
                .name(name.to_owned())
                .spawn(move || work(&store));
            lock(&self.threads).push(
                thread
                    .map_err(|error| Error::Storage(format!("cannot start a thread: {error}")))?,
            );
        }
        Ok(())
    }

    /// Refuses further writes, and seals what has been written.
    ///
    /// # Errors
    /// If that fails. The points are then still in the log.
    pub fn close(&self) -> Result<()> {
        lock(&self.state).is_closed = true;
        self.changed.notify_all();
        lock(&self.threads)
            .drain(..)
            .for_each(|thread| drop(thread.join()));
        let log = lock(&self.state).log.clone();
        log.sync()?;
        let has_points = |state: &StoreState| state.frozen.is_some() || state.head.written > 0;
        while has_points(&lock(&self.state)) {
            self.seal()?;
        }
        Ok(())
    }

    /// Returns whether the store is still open.
    fn wait(&self, most: Duration, is_due: impl Fn(&StoreState) -> bool) -> bool {
        let waited = self
            .changed
            .wait_timeout_while(lock(&self.state), most, |state| {
                !state.is_closed && !is_due(state)
            });
        !waited.unwrap_or_else(PoisonError::into_inner).0.is_closed
    }

    fn keep_syncing(&self) {
        let mut has_failed = false;
        while self.wait(SYNC_EVERY, |_| false) {
            let log = lock(&self.state).log.clone();
            let synced = log
                .sync()
                .and_then(|()| lock(&self.state).log.confirm_sync());
            if let (Err(error), false) = (&synced, has_failed) {
                tracing::error!(%error, "cannot sync the log");
            }
            has_failed = synced.is_err();
        }
    }

    fn keep_sealing(&self) {
        let is_full = |state: &StoreState| state.head.written >= self.options.seal_points;
        // One file at a time, so that a seal need not wait for all.
        let mut is_loading = true;
        while self.wait(
            if is_loading {
                Duration::ZERO
            } else {
                RETRY_AFTER
            },
            is_full,
        ) {
            let (state, start) = (lock(&self.state), self.first_day());
            let is_due = is_full(&state)
                || state.frozen.is_some()
                || state
                    .head
                    .since
                    .is_some_and(|since| since.elapsed() > SEAL_AFTER)
                || state.files.iter().any(|file| file.entry.times[1] < start);
            drop(state);
            if is_due && let Err(error) = self.seal() {
                if lock(&self.state)
                    .failure
                    .replace(error.to_string())
                    .is_none()
                {
                    tracing::error!(%error, "cannot seal");
                }
                self.changed.notify_all();
                self.free_disk_space(start);
                self.wait(RETRY_AFTER, |_| false);
            }
            is_loading = (is_loading || is_due) && self.load_one();
        }
    }

    /// Empties the files of the days before `start`, since a full disk has no space for a manifest without them.
    fn free_disk_space(&self, start: i64) {
        let files = lock(&self.state).files.clone();
        for file in files.iter().filter(|file| file.entry.times[1] < start) {
            if self.folder.expire(&file.entry.file.name).is_ok() {
                lock(&self.state)
                    .files
                    .retain(|other| !Arc::ptr_eq(other, file));
            }
        }
    }

    fn first_day(&self) -> i64 {
        self.cutoff() / DAY * DAY
    }

    fn freeze(&self) -> Result<Arc<FrozenHead>> {
        // Most of it is synced before writers have to wait.
        let log = lock(&self.state).log.clone();
        log.sync()?;
        let mut state = lock(&self.state);
        if let Some(frozen) = &state.frozen {
            return Ok(frozen.clone());
        }
        log.sync()?;
        state.log = Arc::new(Log::create(&self.folder, log.number + 1)?);
        state.head.close();
        let frozen = Arc::new(FrozenHead {
            head: std::mem::take(&mut state.head),
            series: state.index.all().cloned().collect(),
            next_series: state.index.next_id,
            log: state.log.number,
            start: self.first_day(),
        });
        state.frozen = Some(frozen.clone());
        self.changed.notify_all();
        Ok(frozen)
    }

    fn seal(&self) -> Result<()> {
        let frozen = self.freeze()?;
        let old = lock(&self.state).files.clone();
        let mut series = frozen.series.clone();
        series.sort_unstable_by(|a, b| (a.metric(), a.id).cmp(&(b.metric(), b.id)));
        let staged = SealAttempt::new(self, &frozen, &series).files(&old)?;
        let manifest = Manifest {
            log: frozen.log,
            next_series: frozen.next_series,
            series: Some(write_series(&self.folder, frozen.log, &series)?),
            points: staged.iter().map(|(file, _)| file.entry.clone()).collect(),
        };
        self.folder.commit(&manifest)?;
        let files: Vec<_> = staged.iter().map(|(file, _)| file.clone()).collect();
        let kept: foldhash::HashSet<_> = files.iter().map(Arc::as_ptr).collect();
        for file in old.iter().filter(|file| !kept.contains(&Arc::as_ptr(file))) {
            file.retire();
            file.hold(None);
        }
        let wanted = self.wanted_in_memory(&files);
        for (file, blocks) in staged {
            if let Some(blocks) =
                blocks.filter(|_| wanted.iter().any(|wanted| Arc::ptr_eq(wanted, &file)))
            {
                self.hold(&file, blocks);
            }
        }
        let mut state = lock(&self.state);
        (state.files, state.frozen, state.failure) = (files, None, None);
        state.index.expire(frozen.start);
        drop(state);
        tracing::info!(
            points = frozen.head.written,
            files = manifest.points.len(),
            "sealed"
        );
        self.folder.forget_expired()?;
        self.folder.tidy(&manifest)
    }

    /// The newest of `files` that fit. The others leave memory.
    fn wanted_in_memory(&self, files: &[Arc<SealedFile>]) -> Vec<Arc<SealedFile>> {
        const ROW_BYTES: usize = 21;
        let (mut files, mut total) = (files.to_vec(), 0);
        files.sort_by_key(|file| Reverse(file.entry.times[1]));
        files.retain(|file| {
            total += file.held_bytes().max(ROW_BYTES * file.entry.rows);
            if total > self.options.memory_bytes {
                file.hold(None);
            }
            total <= self.options.memory_bytes
        });
        files
    }

    /// Returns whether the memory pool had space.
    fn hold(&self, file: &SealedFile, blocks: Vec<Arc<PointBlock>>) -> bool {
        let reservation = self.memory.new_empty();
        let is_reserved = reservation
            .try_grow(blocks.iter().map(|block| block.len_bytes()).sum())
            .is_ok();
        file.hold(is_reserved.then_some((blocks, reservation)));
        is_reserved
    }

    /// Reads the newest file that should be in memory and is not. Returns whether it did.
    fn load_one(&self) -> bool {
        let files = lock(&self.state).files.clone();
        let missing = self
            .wanted_in_memory(&files)
            .into_iter()
            .find(|file| file.held_bytes() == 0);
        missing.is_some_and(|file| {
            let blocks = file
                .blocks()
                .inspect_err(|error| tracing::error!(%error, "cannot load"));
            blocks.is_ok_and(|blocks| self.hold(&file, blocks))
        })
    }
}

/// One attempt to seal a frozen head. A file that it has staged is removed if it is dropped before the commit.
struct SealAttempt<'a> {
    store: &'a Store,
    frozen: &'a FrozenHead,
    by_id: HashMap<i32, &'a Series>,
    /// The place of each series in the order of a file.
    ranks: HashMap<i32, u32>,
    staged: Vec<StagedFile>,
}

impl<'a> SealAttempt<'a> {
    /// `series` are in the order of a file.
    fn new(store: &'a Store, frozen: &'a FrozenHead, series: &'a [Series]) -> Self {
        Self {
            store,
            frozen,
            by_id: series.iter().map(|series| (series.id, series)).collect(),
            ranks: series.iter().map(|series| series.id).zip(0..).collect(),
            staged: Vec::new(),
        }
    }

    /// The files that there will be, in the place of `old`.
    fn files(mut self, old: &[Arc<SealedFile>]) -> Result<Vec<StagedFile>> {
        let (head, start) = (&self.frozen.head, self.frozen.start);
        let mut days: BTreeMap<i64, (Vec<PointRow>, Vec<&Arc<SealedFile>>)> = BTreeMap::new();
        for row in head.rows().filter(|row| row.time >= start) {
            days.entry(row.time / DAY).or_default().0.push(row);
        }
        for file in old.iter().filter(|file| file.entry.times[1] >= start) {
            days.entry(file.entry.times[0] / DAY)
                .or_default()
                .1
                .push(file);
        }
        let mut late: Vec<i64> = head.late.keys().map(|&(_, time)| time).collect();
        late.sort_unstable();
        let is_kept = |row: &PointRow| !head.late.contains_key(&(row.series, row.time));
        for (mut rows, mut files) in days.into_values() {
            files.sort_by_key(|file| file.entry.rows);
            for file in files {
                let (len, [first, last]) = (file.entry.rows, file.entry.times);
                // A file at least half as large again each time, so that no row is rewritten often.
                let is_merged = len <= 2 * rows.len() && len + rows.len() <= MERGED_ROWS;
                let may_be_hidden = late
                    .get(late.partition_point(|&time| time < first))
                    .is_some_and(|&time| time <= last);
                let blocks = if is_merged || may_be_hidden {
                    file.blocks()?
                } else {
                    Vec::new()
                };
                let all = || blocks.iter().flat_map(|block| block.rows());
                if is_merged {
                    rows.extend(all().filter(is_kept));
                } else if all().all(|row| is_kept(&row)) {
                    self.staged.push((file.clone(), None));
                } else {
                    self.write(all().filter(is_kept).collect())?;
                }
            }
            self.write(rows)?;
        }
        Ok(self.staged)
    }

    /// Stages a file of `rows`, which are of one day.
    fn write(&mut self, rows: Vec<PointRow>) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let (store, blocks) = (self.store, self.blocks(&self.sorted(rows)));
        let label = format!("{}.{}", self.frozen.log, self.staged.len());
        let file = SealedFile::new(
            write_points(&store.folder, &label, &blocks, &self.by_id)?,
            &store.folder,
        );
        // A seal of late points may rewrite more than memory holds.
        let at_hand: usize = self
            .staged
            .iter()
            .filter(|staged| staged.1.is_some())
            .map(|staged| staged.0.entry.rows)
            .sum();
        self.staged
            .push((Arc::new(file), (at_hand < MERGED_ROWS).then_some(blocks)));
        Ok(())
    }

    fn sorted(&self, mut rows: Vec<PointRow>) -> Vec<PointRow> {
        if rows.len() < self.ranks.len() / 16 {
            rows.sort_unstable_by_key(|row| (self.ranks[&row.series], row.time));
            return rows;
        }
        let ranks: Vec<u32> = rows.iter().map(|row| self.ranks[&row.series]).collect();
        let mut places = vec![0; self.ranks.len()];
        ranks.iter().for_each(|&rank| places[rank as usize] += 1);
        places
            .iter_mut()
            .fold(0, |start, place| start + std::mem::replace(place, start));
        let mut sorted = rows.clone();
        for (row, rank) in rows.into_iter().zip(ranks) {
            sorted[places[rank as usize]] = row;
            places[rank as usize] += 1;
        }
        sorted
            .chunk_by_mut(|a, b| a.series == b.series)
            .for_each(|run| run.sort_by_key(|row| row.time));
        sorted
    }

    /// A metric with many points has blocks of its own, which a query can take whole.
    fn blocks(&self, rows: &[PointRow]) -> Vec<Arc<PointBlock>> {
        let metric = |row: &PointRow| self.by_id[&row.series].metric();
        let (mut parts, mut start, mut end) = (Vec::new(), 0, 0);
        for run in rows.chunk_by(|a, b| a.series == b.series || metric(a) == metric(b)) {
            if run.len().max(end - start) >= 2 * BATCH_ROWS {
                parts.push(&rows[std::mem::replace(&mut start, end)..end]);
            }
            end += run.len();
        }
        parts.push(&rows[start..]);
        let block = |rows: &[PointRow]| {
            let metrics = [&rows[0], &rows[rows.len() - 1]].map(|row| metric(row).into());
            Arc::new(PointBlock::new(batches(rows), Some(metrics)))
        };
        parts
            .into_iter()
            .flat_map(|part| part.chunks(BLOCK_ROWS))
            .map(block)
            .collect()
    }
}
