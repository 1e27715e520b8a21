//! The exceptions of `manylane.errors`, and which of them an error is.

use datafusion::common::DataFusionError;
use manylane::Cause;
use pyo3::import_exception;
use pyo3::prelude::*;

use crate::function::PythonException;

import_exception!(manylane.errors, Error);
import_exception!(manylane.errors, DataError);
import_exception!(manylane.errors, DeviceError);
import_exception!(manylane.errors, EngineWarning);
import_exception!(manylane.errors, FileError);
import_exception!(manylane.errors, FunctionError);
import_exception!(manylane.errors, OutOfMemoryError);
import_exception!(manylane.errors, SQLError);
import_exception!(manylane.errors, UsageError);

pub fn exception(py: Python<'_>, error: &DataFusionError) -> PyErr {
    let message = manylane::message(error);
    if let DataFusionError::External(root) = error.find_root()
        && let Some(raised) = root.downcast_ref::<PythonException>()
    {
        let exception = FunctionError::new_err(raised.to_string());
        exception.set_cause(py, Some(raised.exception.clone_ref(py)));
        return exception;
    }
    match Cause::of(error) {
        Cause::Sql => SQLError::new_err(message),
        Cause::Option => UsageError::new_err(message),
        Cause::File => FileError::new_err(message),
        Cause::Data => DataError::new_err(message),
        Cause::Device => DeviceError::new_err(message),
        Cause::Memory => OutOfMemoryError::new_err(message),
        _ => Error::new_err(message),
    }
}
