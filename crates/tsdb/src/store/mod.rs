//! An open folder: its state in memory, and the write path.
//!
//! | Module | Job |
//! |---|---|
//! | `seal` | The background threads, which sync the log and move points from it to files |
//! | `scan` | The points of selected series, as a table for the engine |
//! | `tables` | `tsdb.points` and `tsdb.series` |

mod scan;
mod seal;
mod tables;

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use foldhash::HashMap;
use manylane::Session;

use crate::disk::{self, Log, LogRecord, SealedFile, StoreFolder};
use crate::head::Head;
use crate::index::SeriesIndex;
use crate::point::PointRow;
use crate::{Batch, Error, Names, Options, Result, Series, lock, now};
use seal::FrozenHead;

/// The series of one folder, which is locked while this lives. Any thread may use it, and its functions that are not
/// `async` may block.
#[derive(Debug)]
pub struct Store {
    pub(crate) options: Options,
    pub(crate) folder: Arc<StoreFolder>,
    pub(crate) state: Mutex<StoreState>,
    /// Tells of a head that is full, a seal that has ended, and the end of the store.
    pub(crate) changed: Condvar,
    /// What the reservations of files in memory are made from.
    pub(crate) memory: MemoryReservation,
    pub(crate) threads: Mutex<Vec<std::thread::JoinHandle<()>>>,
}

#[derive(Debug)]
pub(crate) struct StoreState {
    pub index: SeriesIndex,
    pub log: Arc<Log>,
    pub head: Head,
    /// The head before that one, until it has been sealed.
    pub frozen: Option<Arc<FrozenHead>>,
    /// Why the last seal failed, if it did.
    pub failure: Option<String>,
    pub files: Vec<Arc<SealedFile>>,
    pub is_closed: bool,
    points_written: u64,
}

/// How much a [`Store`] has.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Counts {
    /// The series.
    pub series: u64,
    /// The points written since it was opened.
    pub points_written: u64,
    /// The points that are only in the log.
    pub recent_points: u64,
    /// The points in files.
    pub sealed_points: u64,
    /// The size of those files.
    pub sealed_bytes: u64,
    /// Those of their points that are in memory too.
    pub held_points: u64,
    /// What those take there.
    pub held_bytes: u64,
}

impl Store {
    /// Opens the folder, replays its log, and gives `session` the schema `tsdb`. [`close`](Self::close) ends the
    /// threads that it starts.
    ///
    /// # Errors
    /// If the folder is in use, has a later format, or has a damaged file.
    pub fn open(options: Options, session: &Session) -> Result<Arc<Self>> {
        let (folder, manifest) = StoreFolder::open(&options.folder)?;
        let series = manifest
            .series
            .as_ref()
            .map(|file| disk::read_series(&folder, file))
            .transpose()?;
        let (mut index, mut head) = (
            SeriesIndex::new(series.unwrap_or_default(), manifest.next_series),
            Head::default(),
        );
        let log = disk::replay(&folder, manifest.log, |record| {
            apply(&mut index, &mut head, record)
        })?;
        folder.tidy(&manifest)?;
        folder.clear_spare()?;
        let folder = Arc::new(folder);
        let state = StoreState {
            files: manifest
                .points
                .into_iter()
                .map(|entry| Arc::new(SealedFile::new(entry, &folder)))
                .collect(),
            log: Arc::new(log),
            frozen: None,
            failure: None,
            is_closed: false,
            points_written: 0,
            index,
            head,
        };
        let store = Arc::new(Self {
            memory: MemoryConsumer::new("time series")
                .register(&session.context().runtime_env().memory_pool),
            state: Mutex::new(state),
            changed: Condvar::new(),
            threads: Mutex::default(),
            options,
            folder,
        });
        tables::register(&store, session)?;
        store.start()?;
        Ok(store)
    }

    /// A batch without points.
    pub fn batch(&self) -> Batch {
        Batch::new(self.options.max_tags)
    }

    /// The earliest time that is kept.
    pub(crate) fn cutoff(&self) -> i64 {
        let age = self
            .options
            .retention
            .map(|age| age.as_millis().try_into().unwrap_or(i64::MAX));
        age.map_or(0, |age| now().saturating_sub(age).max(0))
    }

    /// Stores the points of `batch`, and returns the places of those that it refuses, with the reasons. Queries see
    /// the others at once. They outlast the process, and within a second a power cut too, or at once if `is_durable`.
    ///
    /// # Errors
    /// If the disk is full or fails.
    pub fn write(&self, batch: &Batch, is_durable: bool) -> Result<Vec<(usize, String)>> {
        let mut state = self.wait_for_head_space()?;
        let StoreState {
            index,
            head,
            log,
            points_written,
            ..
        } = &mut *state;
        let (cutoff, mut refused, mut new) = (self.cutoff(), Vec::new(), HashMap::default());
        let mut record = LogRecord {
            series: Vec::new(),
            rows: Vec::with_capacity(batch.len()),
        };
        for (place, (key, time, value)) in batch.iter().enumerate() {
            let next = index.next_id + new.len() as i32;
            let series = match index.id(key).or_else(|| new.get(key).copied()) {
                _ if time < cutoff => Err("The point is older than --retention".to_owned()),
                Some(id) => Ok(id),
                None if index.len() + new.len() >= self.options.max_series => Err(format!(
                    "Too many series: --max-series is {}",
                    self.options.max_series
                )),
                None if next == i32::MAX => {
                    Err(format!("Too many series: the folder has had {next}"))
                }
                None => {
                    new.insert(key, next);
                    record.series.push((next, key.into()));
                    Ok(next)
                }
            };
            match series {
                Ok(series) => record.rows.push(PointRow {
                    series,
                    time,
                    value,
                }),
                Err(why) => refused.push((place, why)),
            }
        }
        if record.rows.is_empty() {
            return Ok(refused);
        }
        log.append(&record)?;
        *points_written += record.rows.len() as u64;
        apply(index, head, record);
        if head.written >= self.options.seal_points {
            self.changed.notify_all();
        }
        let log = log.clone();
        drop(state);
        if is_durable {
            log.sync()?;
        }
        Ok(refused)
    }

    /// Waits for the seal while the head is full.
    fn wait_for_head_space(&self) -> Result<MutexGuard<'_, StoreState>> {
        let is_full = |state: &StoreState| state.head.written >= self.options.seal_points;
        let state = self.changed.wait_while(lock(&self.state), |state| {
            is_full(state) && state.failure.is_none() && !state.is_closed
        });
        let state = state.unwrap_or_else(PoisonError::into_inner);
        match &state.failure {
            _ if state.is_closed => Err(Error::Storage("the server is stopping".to_owned())),
            Some(failure) if is_full(&state) => Err(Error::Storage(failure.clone())),
            _ => Ok(state),
        }
    }

    /// At `most` so many names that start with `prefix`, in order.
    pub fn suggest(&self, kind: Names, prefix: &str, most: usize) -> Vec<Arc<str>> {
        lock(&self.state).index.suggest(kind, prefix, most)
    }

    /// # Errors
    /// If no series has `name`.
    pub fn check(&self, kind: Names, name: &str) -> Result<()> {
        lock(&self.state).index.check(kind, name)
    }

    /// The series of one metric or of all, in no order.
    ///
    /// # Errors
    /// If no series has that metric.
    pub fn series(&self, metric: Option<&str>) -> Result<Vec<Series>> {
        let index = &lock(&self.state).index;
        metric.map_or_else(
            || Ok(index.all().cloned().collect()),
            |metric| index.candidates(metric, &[]),
        )
    }

    /// How much it has now.
    pub fn counts(&self) -> Counts {
        let state = lock(&self.state);
        let sum = |of: fn(&SealedFile) -> u64| state.files.iter().map(|file| of(file)).sum();
        Counts {
            series: state.index.len() as u64,
            points_written: state.points_written,
            recent_points: (state.head.written
                + state
                    .frozen
                    .as_ref()
                    .map_or(0, |frozen| frozen.head.written)) as u64,
            sealed_points: sum(|file| file.entry.rows as u64),
            sealed_bytes: sum(|file| file.entry.file.bytes),
            held_points: sum(|file| {
                if file.held_bytes() > 0 {
                    file.entry.rows as u64
                } else {
                    0
                }
            }),
            held_bytes: sum(|file| file.held_bytes() as u64),
        }
    }
}

/// Returns whether each point's series is known.
fn apply(index: &mut SeriesIndex, head: &mut Head, record: LogRecord) -> bool {
    record
        .series
        .into_iter()
        .for_each(|(id, key)| index.add(Series::new(id, key)));
    record.rows.into_iter().all(|row| {
        index
            .note(row.series, row.time)
            .map(|is_late| head.push(row, is_late))
            .is_some()
    })
}
