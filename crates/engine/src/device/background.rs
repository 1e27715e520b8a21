//! Work on GPUs that no row waits for.

use manylane_placement::Placement;

/// Returns whether `work` will run. Dropping the runtime waits for it, as a driver needs before exit handlers run.
pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> bool {
    let runtime = tokio::runtime::Handle::try_current();
    runtime.map(|runtime| runtime.spawn_blocking(work)).is_ok()
}

/// Asks the drivers which GPUs there are.
pub(crate) fn list(placement: Placement) {
    if placement.registry.start_listing() {
        spawn(move || {
            if let Err(error) = placement.registry.list() {
                placement.warn(&error.to_string());
            }
        });
    }
}
