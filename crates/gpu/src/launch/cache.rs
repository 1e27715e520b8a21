//! A bounded cache that drops what was used least recently.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use crate::driver::Result;
use crate::sync::lock;

struct CacheCell<V> {
    value: OnceLock<V>,
    initializing: Mutex<()>,
}

pub struct Cache<K, V> {
    capacity: usize,
    /// The most recently used first. There are few, and unequal keys differ early.
    entries: Mutex<VecDeque<(K, Arc<CacheCell<V>>)>>,
}

impl<K: Clone + Eq, V: Clone> Cache<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            entries: Mutex::default(),
        }
    }

    /// The value for `key`. While one thread makes it, only those that want the same key wait.
    pub fn get(&self, key: &K, make: impl FnOnce() -> Result<V>) -> Result<V> {
        let mut entries = lock(&self.entries);
        let found = entries.iter().position(|(known, _)| known == key);
        let entry = found.and_then(|index| entries.remove(index));
        let entry = entry.unwrap_or_else(|| {
            let (value, initializing) = Default::default();
            (
                key.clone(),
                Arc::new(CacheCell {
                    value,
                    initializing,
                }),
            )
        });
        let slot = entry.1.clone();
        entries.push_front(entry);
        let evicted = (entries.len() > self.capacity).then(|| entries.pop_back());
        // Releasing a program can wait for the device, so it happens outside the lock.
        drop(entries);
        drop(evicted);
        let _initializing = lock(&slot.initializing);
        match slot.value.get() {
            Some(value) => Ok(value.clone()),
            None => make().map(|value| slot.value.get_or_init(|| value).clone()),
        }
    }

    /// Whether the value for `key` is made. This waits for no thread that is making one.
    pub fn has(&self, key: &K) -> bool {
        let entries = lock(&self.entries);
        let found = entries.iter().find(|(known, _)| known == key);
        found.is_some_and(|(_, slot)| slot.value.get().is_some())
    }
}

#[cfg(test)]
mod tests {
    use manylane_kernel::DeviceError;

    use super::*;

    #[test]
    fn keeps_the_most_recent_successes() {
        let cache = Cache::new(2);
        let get = |key, value| cache.get(&key, || Ok(value)).unwrap();
        assert!(
            cache
                .get(&'a', || Err(DeviceError::Failed("no".into())))
                .is_err()
        );
        assert_eq!(
            [get('a', 1), get('b', 2), get('a', 3), get('c', 4)],
            [1, 2, 1, 4]
        );
        assert_eq!([get('a', 5), get('b', 6)], [1, 6]);
    }
}
