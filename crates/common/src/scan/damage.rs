//! Arrow's and Parquet's decoders index and assert on what a file states, so damage makes them panic. Here such a panic
//! becomes an error, and is not printed.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::panic::{self, AssertUnwindSafe};
use std::pin::pin;
use std::sync::Once;
use std::task::Poll;

use datafusion::common::{DataFusionError, Result};

thread_local! {
    static IS_DECODING: Cell<bool> = const { Cell::new(false) };
}

/// The error for a file whose contents are impossible.
pub fn damaged(cause: impl Into<String>) -> DataFusionError {
    io::Error::new(ErrorKind::InvalidData, cause.into()).into()
}

/// `error` with the name of its file. `Cause::of` knows such an error by these words.
pub fn cannot_read(error: DataFusionError, name: impl Display) -> DataFusionError {
    error.context(format!("cannot read '{name}'"))
}

/// Whether `error` is how a decompressor or a decoder fails.
pub fn is_corruption(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::InvalidData
    )
}

/// The result of `decode`, or an error if it panics. What it was changing must not be used after that.
pub fn contain<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_DECODING.get() {
                earlier(panic);
            }
        }));
    });
    let was_decoding = IS_DECODING.replace(true);
    let decoded = panic::catch_unwind(AssertUnwindSafe(decode));
    IS_DECODING.set(was_decoding);
    decoded.unwrap_or_else(|payload| {
        let cause = (payload.downcast_ref::<String>().map(String::as_str))
            .or_else(|| payload.downcast_ref::<&str>().copied());
        let cause = cause.and_then(|cause| cause.lines().next());
        let cause = cause.unwrap_or_default();
        Err(damaged(format!(
            "it cannot be decoded ({})",
            &cause[..cause.floor_char_boundary(100)]
        )))
    })
}

/// The same for a future.
pub async fn contain_future<T>(decode: impl Future<Output = Result<T>>) -> Result<T> {
    let mut decode = pin!(decode);
    std::future::poll_fn(|context| {
        contain(|| Ok(decode.as_mut().poll(context))).unwrap_or_else(|e| Poll::Ready(Err(e)))
    })
    .await
}
