//! The engine's loader, and the blocks of batches that an epoch gives.

use std::collections::BTreeMap;

use manylane::loader::{Batch, Batching};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::query::{PrefetchStream, Query};
use crate::runtime::RuntimeBound;
use crate::tensor::Tensor;

/// A dict with the fields of [`Batching`].
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct LoaderSettings {
    rows: usize,
    drops_last: bool,
    shuffle_rows: usize,
    seed: u64,
    shard: (usize, usize),
    is_equal: bool,
    matrices: Vec<(String, Vec<String>)>,
    float_bits: u8,
    fill: Option<f64>,
    fills: Vec<(String, f64)>,
    device: String,
}

#[pyclass(frozen, module = "manylane._native")]
pub struct Loader(RuntimeBound<manylane::loader::Loader>);

#[pymethods]
impl Loader {
    #[new]
    fn new(py: Python<'_>, query: &Query, settings: LoaderSettings) -> PyResult<Self> {
        let loader = query.run(py, |query| async move {
            let mut batching = Batching::new(settings.rows);
            batching.drops_last = settings.drops_last;
            batching.shuffle_rows = settings.shuffle_rows;
            batching.seed = settings.seed;
            batching.shard = settings.shard;
            batching.is_equal = settings.is_equal;
            batching.matrices = settings.matrices;
            batching.float_bits = settings.float_bits;
            batching.fill = settings.fill;
            batching.fills = settings.fills;
            batching.device = settings.device.parse()?;
            manylane::loader::Loader::new(query, batching).await
        })?;
        Ok(Self(RuntimeBound::new(query.0.runtime(), loader)))
    }

    fn fingerprint(&self) -> PyResult<u64> {
        Ok(self.0.get()?.fingerprint())
    }

    fn count(&self, py: Python<'_>) -> PyResult<usize> {
        let loader = self.0.get()?.clone();
        self.0
            .runtime()
            .run(py, async move { loader.count().await })
    }

    fn epoch(&self, py: Python<'_>, epoch: u64, first: usize) -> PyResult<Epoch> {
        let (loader, runtime) = (self.0.get()?.clone(), self.0.runtime());
        let names = loader
            .names()
            .map(|name| PyString::intern(py, name).unbind())
            .collect();
        let blocks = runtime.run(py, async move { loader.epoch(epoch, first).await })?;
        Ok(Epoch {
            names,
            blocks: PrefetchStream::new(RuntimeBound::new(runtime, blocks)),
        })
    }

    /// The seconds that each stage has taken.
    fn stages(&self) -> PyResult<[(&'static str, f64); 5]> {
        let work = self.0.peek()?.work();
        let stages = [
            ("read", work.read),
            ("transform", work.transform),
            ("stack", work.stack),
            ("shuffle", work.shuffle),
            ("upload", work.upload),
        ];
        Ok(stages.map(|(name, time)| (name, time.as_secs_f64())))
    }

    /// The rows that each device's kernels have taken.
    fn devices(&self) -> PyResult<BTreeMap<String, u64>> {
        let rows = self.0.peek()?.work().usage.rows.into_iter();
        Ok(rows
            .map(|(device, rows)| (device.to_string(), rows))
            .collect())
    }
}

#[pyclass(frozen, module = "manylane._native")]
pub struct Epoch {
    names: Vec<Py<PyString>>,
    blocks: PrefetchStream<Vec<Batch>>,
}

#[pymethods]
impl Epoch {
    /// The next few batches, or `None` at the end.
    fn block<'py>(&self, py: Python<'py>) -> PyResult<Option<Vec<Bound<'py, PyDict>>>> {
        let dict = |batch: Batch| {
            let dict = PyDict::new(py);
            for (name, tensor) in self.names.iter().zip(batch) {
                dict.set_item(name, Tensor(tensor))?;
            }
            Ok(dict)
        };
        let block = self.blocks.next(py)?;
        block
            .map(|block| block.into_iter().map(dict).collect())
            .transpose()
    }
}
