//! A Python function over Arrow arrays, as a function of SQL.

use std::fmt;
use std::hash::{Hash, Hasher};

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, Result};
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility,
};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3_arrow::PyArray;

#[derive(Debug)]
pub struct PythonFunction {
    name: String,
    /// It checks the length and the type of its result.
    call: Py<PyAny>,
    signature: Signature,
    returns: DataType,
}

/// What a function raised.
#[derive(Debug)]
pub struct PythonException {
    message: String,
    pub exception: PyErr,
}

impl fmt::Display for PythonException {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for PythonException {}

impl PythonFunction {
    pub fn new(
        name: String,
        call: Py<PyAny>,
        arguments: Vec<DataType>,
        returns: DataType,
        is_volatile: bool,
    ) -> Self {
        let volatility = if is_volatile {
            Volatility::Volatile
        } else {
            Volatility::Immutable
        };
        Self {
            name,
            call,
            signature: Signature::exact(arguments, volatility),
            returns,
        }
    }

    fn call(&self, py: Python<'_>, arguments: Vec<ArrayRef>) -> PyResult<ArrayRef> {
        let arguments = PyTuple::new(py, arguments.into_iter().map(PyArray::from_array_ref))?;
        let result: PyArray = self.call.bind(py).call1(arguments)?.extract()?;
        Ok(result.into_inner().0)
    }
}

impl PartialEq for PythonFunction {
    fn eq(&self, other: &Self) -> bool {
        self.call.is(&other.call)
    }
}

impl Eq for PythonFunction {}

impl Hash for PythonFunction {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for PythonFunction {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.returns.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arguments = call
            .args
            .into_iter()
            .map(|value| value.into_array(call.number_rows));
        let arguments = arguments.collect::<Result<_>>()?;
        let run = |py: Python<'_>| {
            self.call(py, arguments).map_err(|exception| {
                let message = format!("the function {} raised {exception}", self.name);
                DataFusionError::External(Box::new(PythonException { message, exception }))
            })
        };
        // Other work moves off this thread while it waits for the GIL, or for a query that the function runs.
        let result = tokio::task::block_in_place(|| Python::try_attach(run));
        let ending = || Err(DataFusionError::Execution("Python is ending".to_owned()));
        result.unwrap_or_else(ending).map(ColumnarValue::Array)
    }
}
