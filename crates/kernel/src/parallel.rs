//! Splits a step of a few milliseconds among threads, where the caller cannot await tasks.

use std::sync::{Mutex, PoisonError};

/// Fewer rows take less time than a thread takes to start.
const MIN_PART_LEN: usize = 1 << 16;

/// The length of the parts into which so many `threads` should cut `len` rows.
pub fn part_len(len: usize, threads: usize) -> usize {
    len.div_ceil((len / MIN_PART_LEN).clamp(1, threads.max(1)))
        .max(1)
}

/// `f` of each of `items`, with a thread for each. The caller's takes those for which none can be started.
pub fn map<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    f: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    let items = Vec::from_iter(items);
    if items.len() <= 1 {
        return items.into_iter().map(f).collect();
    }
    let (count, pending) = (items.len(), Mutex::new(items.into_iter().enumerate()));
    let next = || {
        pending
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .next()
    };
    let work = || Vec::from_iter(std::iter::from_fn(next).map(|(place, item)| (place, f(item))));
    let mut results = std::thread::scope(|scope| {
        let others = Vec::from_iter(
            (1..count).flat_map(|_| std::thread::Builder::new().spawn_scoped(scope, work)),
        );
        let mut results = work();
        for other in others {
            results.extend(
                other
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            );
        }
        results
    });
    results.sort_by_key(|result| result.0);
    results.into_iter().map(|result| result.1).collect()
}

/// `f` of each of `values`, on up to so many `threads`.
pub fn map_values<A: Copy + Sync, T: Copy + Default + Send>(
    values: &[A],
    threads: usize,
    f: impl Fn(A) -> T + Sync,
) -> Vec<T> {
    let len = part_len(values.len(), threads);
    if len >= values.len() {
        return values.iter().map(|&value| f(value)).collect();
    }
    let mut results = vec![T::default(); values.len()];
    map(
        results.chunks_mut(len).zip(values.chunks(len)),
        |(results, values)| {
            (results.iter_mut().zip(values)).for_each(|(result, &value)| *result = f(value));
        },
    );
    results
}
