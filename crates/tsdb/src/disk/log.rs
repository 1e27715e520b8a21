//! The write-ahead log: numbered files of records, of which only the last file grows.
//!
//! A power cut may spoil any of the records that had not been synced, and not only the last. So each record says how
//! much of its file had been synced when it was written. A bad record is a torn tail, unless a later one confirms that it was synced.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use super::{LOGS, StoreFolder, sync_folder};
use crate::point::PointRow;
use crate::{Error, Result, Value, at, damaged, lock};

/// The body's length and checksum, the length that had been synced, and the checksum of those.
const HEADER_BYTES: usize = 20;
const ROW_BYTES: usize = 20;

/// New series with their ids, and points.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct LogRecord {
    pub series: Vec<(i32, Arc<str>)>,
    pub rows: Vec<PointRow>,
}

impl LogRecord {
    fn encode(&self, synced: u64) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(HEADER_BYTES + 4 + ROW_BYTES * self.rows.len());
        bytes.resize(HEADER_BYTES, 0);
        bytes.extend((self.series.len() as u32).to_le_bytes());
        for (id, key) in &self.series {
            bytes.extend(id.to_le_bytes());
            bytes.extend((key.len() as u32).to_le_bytes());
            bytes.extend(key.as_bytes());
        }
        for row in &self.rows {
            let (is_integer, value) = match row.value {
                Value::Integer(integer) => (1, integer.to_le_bytes()),
                Value::Float(float) => (0, float.to_le_bytes()),
            };
            bytes.extend_from_slice(&row.series.to_le_bytes());
            bytes.extend_from_slice(&(row.time << 1 | is_integer).to_le_bytes());
            bytes.extend_from_slice(&value);
        }
        let (header, body) = bytes.split_at_mut(HEADER_BYTES);
        header[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
        header[4..8].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
        header[8..16].copy_from_slice(&synced.to_le_bytes());
        let sum = crc32fast::hash(&header[..16]);
        header[16..].copy_from_slice(&sum.to_le_bytes());
        bytes
    }

    fn decode(mut body: &[u8]) -> Option<Self> {
        let (body, mut record) = (&mut body, Self::default());
        for _ in 0..u32::from_le_bytes(take(body)?) {
            let (id, len) = (
                i32::from_le_bytes(take(body)?),
                u32::from_le_bytes(take(body)?),
            );
            record.series.push((
                id,
                str::from_utf8(body.split_off(..len as usize)?).ok()?.into(),
            ));
        }
        while !body.is_empty() {
            let (series, time, value) = (
                i32::from_le_bytes(take(body)?),
                i64::from_le_bytes(take(body)?),
                take(body)?,
            );
            let value = match time & 1 {
                1 => Value::Integer(i64::from_le_bytes(value)),
                _ => Value::Float(f64::from_le_bytes(value)),
            };
            record.rows.push(PointRow {
                series,
                time: time >> 1,
                value,
            });
        }
        Some(record)
    }
}

fn take<const LEN: usize>(bytes: &mut &[u8]) -> Option<[u8; LEN]> {
    bytes.split_off(..LEN)?.try_into().ok()
}

/// The body of the record that `bytes` start with, if it is sound, and the synced length that it confirms.
fn unwrap(bytes: &[u8]) -> Option<(&[u8], u64)> {
    let rest = &mut &*bytes;
    let (len, sum) = (
        u32::from_le_bytes(take(rest)?),
        u32::from_le_bytes(take(rest)?),
    );
    let (synced, header_sum) = (
        u64::from_le_bytes(take(rest)?),
        u32::from_le_bytes(take(rest)?),
    );
    let body = rest.get(..len as usize)?;
    (crc32fast::hash(&bytes[..16]) == header_sum && crc32fast::hash(body) == sum)
        .then_some((body, synced))
}

/// One file. One thread at a time appends, and any may sync.
#[derive(Debug)]
pub(crate) struct Log {
    pub number: u64,
    path: PathBuf,
    file: File,
    len: AtomicU64,
    synced: AtomicU64,
    /// The end of the last points, until a record confirms that they were synced.
    unconfirmed: AtomicU64,
    syncing: Mutex<()>,
    /// Once the system has failed to store some of it, nobody knows what the file holds.
    failure: OnceLock<String>,
}

impl Log {
    pub fn create(folder: &StoreFolder, number: u64) -> Result<Self> {
        let path = folder.log(number);
        at("write", &path, File::create(&path))?;
        // The last file must be the one that grows.
        let log =
            sync_folder(&folder.path(LOGS)).and_then(|()| Self::open(path.clone(), number, 0));
        log.inspect_err(|_| drop(fs::remove_file(&path)))
    }

    /// Cuts the file to `len`.
    fn open(path: PathBuf, number: u64, len: u64) -> Result<Self> {
        let file = at("write", &path, File::options().write(true).open(&path))?;
        at(
            "write",
            &path,
            file.set_len(len).and_then(|()| file.sync_all()),
        )?;
        Ok(Self {
            number,
            path,
            file,
            len: len.into(),
            synced: len.into(),
            unconfirmed: len.into(),
            syncing: Mutex::default(),
            failure: OnceLock::new(),
        })
    }

    fn check(&self) -> Result<()> {
        let refuse = |failure| {
            Err(Error::Storage(format!(
                "{failure}; no more is written until the server starts again"
            )))
        };
        self.failure.get().map_or(Ok(()), refuse)
    }

    fn or_give_up(&self, result: std::io::Result<()>) -> Result<()> {
        at("write", &self.path, result)
            .inspect_err(|error| drop(self.failure.set(error.to_string())))
    }

    /// Hands all of `record` to the system, or none of it.
    pub fn append(&self, record: &LogRecord) -> Result<()> {
        self.check()?;
        let (len, bytes) = (
            self.len.load(Ordering::Acquire),
            record.encode(self.synced.load(Ordering::Acquire)),
        );
        if let Err(error) = self.file.write_all_at(&bytes, len) {
            self.or_give_up(self.file.set_len(len))?;
            return at("write", &self.path, Err(error));
        }
        let len = len + bytes.len() as u64;
        self.len.store(len, Ordering::Release);
        self.unconfirmed.store(
            if record.rows.is_empty() { 0 } else { len },
            Ordering::Release,
        );
        Ok(())
    }

    /// Appends a record without points, if the last ones have been synced and none says so.
    pub fn confirm_sync(&self) -> Result<()> {
        match (1..=self.synced.load(Ordering::Acquire))
            .contains(&self.unconfirmed.load(Ordering::Acquire))
        {
            true => self.append(&LogRecord::default()),
            false => Ok(()),
        }
    }

    /// Waits until all that has been appended is on the disk. Those that wait together share one sync.
    pub fn sync(&self) -> Result<()> {
        let wanted = self.len.load(Ordering::Acquire);
        let _turn = lock(&self.syncing);
        if self.synced.load(Ordering::Acquire) < wanted {
            self.check()?;
            let len = self.len.load(Ordering::Acquire);
            self.or_give_up(self.file.sync_data())?;
            self.synced.store(len, Ordering::Release);
        }
        Ok(())
    }
}

/// Gives `apply` the records of the logs from `first` on, and returns the last log. `apply` says whether a record
/// made sense.
pub(crate) fn replay(
    folder: &StoreFolder,
    first: u64,
    mut apply: impl FnMut(LogRecord) -> bool,
) -> Result<Log> {
    let last = folder.logs()?.last().map_or(first, |&last| last.max(first));
    for number in first..last {
        read(&folder.log(number), false, &mut apply)?;
    }
    let len = read(&folder.log(last), true, &mut apply)?;
    Log::open(folder.log(last), last, len)
}

/// Returns the length of the sound records.
fn read(path: &Path, may_be_torn: bool, apply: &mut impl FnMut(LogRecord) -> bool) -> Result<u64> {
    let (bytes, mut len) = (at("read", path, fs::read(path))?, 0);
    while let Some((body, _)) = unwrap(&bytes[len..]) {
        if !LogRecord::decode(body).is_some_and(&mut *apply) {
            return Err(damaged(
                path,
                format!("the record at byte {len} makes no sense"),
            ));
        }
        len += HEADER_BYTES + body.len();
    }
    if len < bytes.len() {
        let mut later = (len + 1..bytes.len()).filter_map(|start| unwrap(&bytes[start..]));
        if !may_be_torn || later.any(|(_, synced)| synced > len as u64) {
            return Err(damaged(
                path,
                format!("the record at byte {len} is not what was written"),
            ));
        }
        tracing::warn!(file = %path.display(), bytes = bytes.len() - len, "cut off a torn tail");
    }
    Ok(len as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(number: i32) -> LogRecord {
        let row = |time, value| PointRow {
            series: number,
            time,
            value,
        };
        LogRecord {
            series: vec![(number, "m é=ü".into())],
            rows: vec![
                row(1, Value::Integer(i64::MIN)),
                row(crate::MAX_TIME, Value::Float(0.1)),
            ],
        }
    }

    /// Writes four records, of which two are synced, and replays what `spoil` makes of them.
    fn replayed(spoil: impl FnOnce(&mut Vec<u8>)) -> Result<Vec<LogRecord>> {
        let root = tempfile::tempdir().unwrap();
        let (folder, _) = StoreFolder::open(root.path()).unwrap();
        let log = replay(&folder, 0, |_| false).unwrap();
        for number in 0..4 {
            log.append(&record(number)).unwrap();
            if number == 1 {
                log.sync().unwrap();
            }
        }
        let (mut bytes, mut records) = (fs::read(folder.log(0)).unwrap(), Vec::new());
        spoil(&mut bytes);
        fs::write(folder.log(0), bytes).unwrap();
        replay(&folder, 0, |record| {
            records.push(record);
            true
        })?;
        assert_eq!(
            fs::read(folder.log(0)).unwrap().len(),
            records.len() * record(0).encode(0).len()
        );
        Ok(records)
    }

    #[test]
    fn a_power_cut_loses_only_what_was_not_synced_and_other_damage_is_refused() {
        let len = record(0).encode(0).len();
        let first = |count: usize| (0..count as i32).map(record).collect::<Vec<_>>();
        for place in (0..4 * len).step_by(7) {
            assert_eq!(
                replayed(|bytes| bytes.truncate(place)).unwrap(),
                first(place / len)
            );
            match replayed(|bytes| bytes[place] ^= 0x10) {
                Ok(records) => assert!(place >= 2 * len && records == first(place / len)),
                Err(error) => assert!(
                    place < 2 * len && error.to_string().contains("000000000000' is damaged")
                ),
            }
        }
        assert_eq!(
            replayed(|bytes| bytes[2 * len..3 * len].fill(0)).unwrap(),
            first(2)
        );
        assert_eq!(replayed(|bytes| bytes.extend([0; 4096])).unwrap(), first(4));
    }
}
