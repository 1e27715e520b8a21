//! Puts a file or another object in a bucket. It appears only once its last part has arrived.

use std::sync::Arc;

use datafusion::common::{Result, exec_err};
use futures::TryStreamExt;
use futures::stream::FuturesUnordered;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt};

use super::cancel::Cancelled;
use crate::stores::pinned::PinnedFile;

/// A larger file goes in parts, which have this size unless there would be too many.
const MIN_PART_BYTES: u64 = 16 << 20;

/// S3's limits: the parts of an object, and the size of a part or of an object that it copies.
const MAX_PARTS: u64 = 10_000;
pub(super) const MAX_REQUEST_BYTES: u64 = 5 << 30;

/// The parts on their way take at most so much memory, unless one alone is larger.
const BYTES_AT_ONCE: u64 = 64 << 20;

fn part_bytes(len_bytes: u64) -> Result<u64> {
    match len_bytes.div_ceil(MAX_PARTS).max(MIN_PART_BYTES) {
        part_bytes @ ..=MAX_REQUEST_BYTES => Ok(part_bytes),
        _ => exec_err!("a file of {len_bytes} bytes is too large for S3; use PARTITION_BY"),
    }
}

/// An upload that fails or is cancelled is aborted, since a bucket would keep its parts and charge for them.
pub(super) async fn upload(
    source: &PinnedFile,
    store: &Arc<dyn ObjectStore>,
    key: &Key,
    cancelled: &Cancelled,
) -> Result<()> {
    let (len_bytes, part_bytes) = (source.meta.size, part_bytes(source.meta.size)?);
    cancelled.check()?;
    // A request is never dropped, since it might then land after the removal of its object.
    if len_bytes <= part_bytes {
        let whole = source.range(0..len_bytes).await?;
        return Ok(store.put(key, whole.into()).await.map(drop)?);
    }
    let mut upload = store.put_multipart(key).await?;
    let send = async {
        let mut sent = FuturesUnordered::new();
        for start in (0..len_bytes).step_by(part_bytes as usize) {
            while sent.len() as u64 * part_bytes >= BYTES_AT_ONCE {
                sent.try_next().await?;
            }
            let part = source.range(start..len_bytes.min(start + part_bytes));
            let part = upload.put_part(part.await?.into());
            sent.push(manylane_common::task::spawn(async { Ok(part.await?) }));
        }
        sent.try_collect::<()>().await
    };
    let uploaded = match cancelled.or(send).await {
        Ok(()) => upload.complete().await.map(drop).map_err(Into::into),
        failed => failed,
    };
    if uploaded.is_err() {
        let _ = upload.abort().await;
    }
    uploaded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_grow_so_that_s3_takes_them_all() {
        assert_eq!(part_bytes(100 << 30).unwrap(), MIN_PART_BYTES);
        for len_bytes in [MAX_PARTS * MIN_PART_BYTES + 1, 5 << 40] {
            assert_eq!(
                len_bytes.div_ceil(part_bytes(len_bytes).unwrap()),
                MAX_PARTS
            );
        }
        assert!(part_bytes(MAX_PARTS * MAX_REQUEST_BYTES + 1).is_err());
    }
}
