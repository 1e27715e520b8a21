//! Work that all partitions of an operator wait for, and that is done once.

use std::sync::{Arc, Mutex};

use datafusion::common::{DataFusionError, Result};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use manylane_common::lock;

type SharedResult<T> = Shared<BoxFuture<'static, Result<T, Arc<DataFusionError>>>>;

/// Once every partition has joined, only they hold the result, and another execution starts afresh.
pub(crate) struct Rendezvous<T>(Mutex<Option<(SharedResult<T>, usize)>>);

impl<T> Default for Rendezvous<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> std::fmt::Debug for Rendezvous<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Rendezvous")
    }
}

impl<T: Clone + Send + Sync + 'static> Rendezvous<T> {
    /// The result of the first partition's `work`, which starts when one of the `partitions` waits.
    pub(crate) fn join(
        &self,
        partitions: usize,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> BoxFuture<'static, Result<T>> {
        let mut state = lock(&self.0);
        let (pending, left) = state.take().unwrap_or_else(|| {
            let work = work.map(|result| result.map_err(Arc::new));
            (work.boxed().shared(), partitions)
        });
        *state = (left > 1).then(|| (pending.clone(), left - 1));
        pending
            .map(|result| result.map_err(DataFusionError::Shared))
            .boxed()
    }
}
