//! Caches each file's inferred schema, for as long as the file is unchanged.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use datafusion::common::Result;
use manylane_common::lock;
use object_store::path::Path;

use crate::formats::input::InputFile;
use crate::formats::{FileKind, InferenceProgress, InferredSchema};

/// With more, all are forgotten.
const MAX_FILES: usize = 100_000;

type CachedSchema = (FileKind, InputFile, Arc<InferredSchema>);

#[derive(Debug, Default)]
pub(crate) struct SchemaCache {
    known: Mutex<HashMap<Path, CachedSchema>>,
    pub progress: Arc<InferenceProgress>,
}

impl SchemaCache {
    fn known(&self, kind: FileKind, input: &InputFile) -> Option<Arc<InferredSchema>> {
        let known = lock(&self.known);
        let (was, then, inferred) = known.get(&input.meta.location)?;
        let is_same = *was == kind
            && Arc::ptr_eq(&then.store, &input.store)
            && (&then.meta, &then.options) == (&input.meta, &input.options);
        is_same.then(|| inferred.clone())
    }

    /// Counts `input` towards the work ahead, unless its schema is cached.
    pub(super) fn add_to_progress(&self, kind: FileKind, input: &InputFile) {
        if kind.is_text() && self.known(kind, input).is_none() {
            self.progress
                .total_bytes
                .fetch_add(input.meta.size, Ordering::Relaxed);
        }
    }

    pub(super) async fn get_or_infer(
        &self,
        kind: FileKind,
        input: &InputFile,
    ) -> Result<Arc<InferredSchema>> {
        if let Some(inferred) = self.known(kind, input) {
            return Ok(inferred);
        }
        let inferred = Arc::new(InferredSchema::of(kind, input).await?);
        let mut known = lock(&self.known);
        if known.len() >= MAX_FILES {
            known.clear();
        }
        known.insert(
            input.meta.location.clone(),
            (kind, input.clone(), inferred.clone()),
        );
        Ok(inferred)
    }

    /// Forgets the files at or below `path`.
    pub(crate) fn forget(&self, path: &Path) {
        lock(&self.known).retain(|known, _| !known.prefix_matches(path));
    }
}
