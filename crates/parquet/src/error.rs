//! The errors of a file whose contents are impossible.

use std::io::{Error, ErrorKind, Result};

pub(crate) fn damaged(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidData, cause.into())
}

/// What is wrong with a page, worded to follow "a page of the column c".
pub(crate) type PageFault = &'static str;

pub(crate) const CUT_SHORT: PageFault = "is cut short";
pub(crate) const TOO_LARGE: PageFault = "unpacks to more than there is memory for";

/// Room for so many bytes, or an error where the allocator would abort.
pub(crate) fn reserve(len_bytes: usize) -> Result<Vec<u8>> {
    let mut room = Vec::new();
    room.try_reserve_exact(len_bytes).map_err(|_| {
        let cause = format!("a part of it takes {len_bytes} bytes, unless it is damaged");
        Error::new(ErrorKind::OutOfMemory, cause)
    })?;
    Ok(room)
}
