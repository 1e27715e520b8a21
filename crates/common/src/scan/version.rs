//! Tells whether a file is still the one that was listed.

use std::io;

use datafusion::common::Result;
use datafusion::object_store::ObjectMeta;

/// The error for a file that is not.
pub fn changed() -> io::Error {
    io::Error::other("it changed while the query was reading it; run the query again")
}

/// Fails unless `now` is the version that was `listed`.
pub fn check_version(listed: &ObjectMeta, now: &ObjectMeta) -> Result<()> {
    let times = [listed.last_modified, now.last_modified];
    let is_same = match (&listed.e_tag, &now.e_tag) {
        (Some(listed), Some(now)) => listed.trim_matches('"') == now.trim_matches('"'),
        // An HTTP header has whole seconds, where a bucket's listing has milliseconds.
        _ if times[1].timestamp_subsec_nanos() == 0 => times[0].timestamp() == times[1].timestamp(),
        _ => times[0] == times[1],
    };
    match is_same && listed.size == now.size {
        true => Ok(()),
        false => Err(changed().into()),
    }
}
