//! A session, and the tables and functions that Python gives it.

use std::num::NonZeroUsize;
use std::sync::Mutex;

use datafusion::common::{Result, ScalarValue};
use manylane::{Options, Parameters, Session, parse_size};
use pyo3::prelude::*;
use pyo3_arrow::{PyArray, PyDataType, PyTable};

use crate::activity::detached;
use crate::error::UsageError;
use crate::function::PythonFunction;
use crate::query::Query;
use crate::runtime::{ConnectionRuntime, RuntimeBound, lock};

/// The session is absent once it is closed, which frees its tables.
#[pyclass(frozen, module = "manylane._native")]
pub struct Connection(RuntimeBound<Mutex<Option<Session>>>);

impl Connection {
    fn run<T, F>(&self, py: Python<'_>, work: impl FnOnce(Session) -> F) -> PyResult<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let session = lock(self.0.get()?).clone();
        let session = session.ok_or_else(|| UsageError::new_err("the connection is closed"))?;
        self.0.runtime().run(py, work(session))
    }
}

#[pymethods]
impl Connection {
    #[new]
    fn new(
        py: Python<'_>,
        device: Option<String>,
        threads: Option<NonZeroUsize>,
        memory: Option<String>,
        gpu_memory: Option<String>,
    ) -> PyResult<Self> {
        let runtime = ConnectionRuntime::start(threads)?;
        let warnings = runtime.warnings.clone();
        let open = async move {
            let mut options = Options::default()
                .with_warning_handler(move |warning| lock(&warnings).push(warning.to_owned()));
            if let Some(device) = device {
                options = options.with_devices(device.parse()?);
            }
            if let Some(threads) = threads {
                options = options.with_threads(threads);
            }
            if let Some(size) = memory {
                options = options.with_memory(parse_size(&size)?);
            }
            if let Some(size) = gpu_memory {
                options = options.with_gpu_memory(parse_size(&size)?);
            }
            Session::new(options)
        };
        let session = runtime.run(py, open)?;
        Ok(Self(RuntimeBound::new(&runtime, Mutex::new(Some(session)))))
    }

    /// Each parameter is an array of one value.
    fn sql(
        &self,
        py: Python<'_>,
        script: String,
        parameters: Vec<(String, PyArray)>,
    ) -> PyResult<Query> {
        let query = self.run(py, |session| async move {
            let value = |(name, array): (String, PyArray)| {
                Ok((name, ScalarValue::try_from_array(array.array(), 0)?))
            };
            let parameters: Result<Parameters> = parameters.into_iter().map(value).collect();
            let last = session.lead_up(&script, parameters?).await?;
            session.query(last).await
        })?;
        Ok(Query(RuntimeBound::new(self.0.runtime(), query)))
    }

    fn register_table(&self, py: Python<'_>, name: String, table: PyTable) -> PyResult<()> {
        let (batches, schema) = table.into_inner();
        self.run(py, |session| async move {
            session.register_batches(&name, schema, batches)
        })
    }

    fn register_files(&self, py: Python<'_>, name: String, path: String) -> PyResult<()> {
        self.run(py, |session| async move {
            session.register_files(&name, &path).await
        })
    }

    fn unregister(&self, py: Python<'_>, name: String) -> PyResult<bool> {
        self.run(py, |session| async move { session.unregister(&name) })
    }

    fn register_function(
        &self,
        py: Python<'_>,
        name: String,
        call: Py<PyAny>,
        arguments: Vec<PyDataType>,
        returns: PyDataType,
        is_volatile: bool,
    ) -> PyResult<()> {
        let arguments = arguments.into_iter().map(PyDataType::into_inner).collect();
        let function =
            PythonFunction::new(name, call, arguments, returns.into_inner(), is_volatile);
        self.run(py, |session| async move {
            session.context().register_udf(function.into());
            Ok(())
        })
    }

    fn close(&self, py: Python<'_>) {
        if let Ok(session) = self.0.get() {
            let session = lock(session).take();
            detached(py, || {
                self.0.runtime().close();
                drop(session);
            });
        }
    }
}
