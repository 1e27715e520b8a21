//! A planned query, and its rows as Arrow data.

use std::sync::Mutex;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use pyo3::prelude::*;
use pyo3_arrow::{PyRecordBatch, PySchema, PyTable};

use crate::error::UsageError;
use crate::runtime::RuntimeBound;

#[pyclass(frozen, module = "manylane._native")]
pub struct Query(pub RuntimeBound<manylane::Query>);

impl Query {
    pub fn run<T, F>(&self, py: Python<'_>, work: impl FnOnce(manylane::Query) -> F) -> PyResult<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.0.runtime().run(py, work(self.0.get()?.clone()))
    }
}

/// The text of each value, by rows.
fn cells(batches: &[RecordBatch]) -> Result<Vec<Vec<String>>> {
    let (options, mut rows) = (FormatOptions::new().with_null("NULL"), Vec::new());
    for batch in batches {
        let columns = batch
            .columns()
            .iter()
            .map(|column| ArrayFormatter::try_new(column, &options));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        let row = |row| {
            columns
                .iter()
                .map(|column| column.value(row).to_string())
                .collect()
        };
        rows.extend((0..batch.num_rows()).map(row));
    }
    Ok(rows)
}

#[pymethods]
impl Query {
    fn schema(&self) -> PyResult<PySchema> {
        Ok(PySchema::new(self.0.get()?.schema().clone()))
    }

    /// The name and the SQL type of each column.
    fn columns(&self) -> PyResult<Vec<(String, String)>> {
        let fields = self.0.get()?.schema().fields().iter();
        Ok(fields
            .map(|field| (field.name().clone(), manylane::sql_type(field.data_type())))
            .collect())
    }

    fn collect(&self, py: Python<'_>) -> PyResult<PyTable> {
        let (schema, batches) = self.run(py, |query| async move { query.collect().await })?;
        PyTable::try_new(batches, schema)
    }

    fn stream(&self, py: Python<'_>) -> PyResult<(PySchema, RowIterator)> {
        let (schema, rows): (SchemaRef, _) =
            self.run(py, |query| async move { query.stream().await })?;
        Ok((
            PySchema::new(schema),
            RowIterator(PrefetchStream::new(RuntimeBound::new(
                self.0.runtime(),
                rows,
            ))),
        ))
    }

    fn head(&self, py: Python<'_>, rows: usize) -> PyResult<Vec<Vec<String>>> {
        self.run(py, |query| async move {
            cells(&query.limit(rows)?.collect().await?.1)
        })
    }

    fn explain(&self, py: Python<'_>, analyzes: bool) -> PyResult<Vec<Vec<String>>> {
        self.run(py, |query| async move {
            cells(
                &query
                    .explain(analyzes)
                    .await?
                    .try_collect::<Vec<_>>()
                    .await?,
            )
        })
    }

    fn write_parquet(&self, py: Python<'_>, path: String, compression: String) -> PyResult<()> {
        self.run(py, |query| async move {
            query.write_parquet(&path, &compression).await
        })
    }
}

/// A stream whose items a connection's threads prefetch.
pub struct PrefetchStream<T>(Mutex<RuntimeBound<BoxStream<'static, Result<T>>>>);

impl<T: Send> PrefetchStream<T> {
    pub fn new(items: RuntimeBound<BoxStream<'static, Result<T>>>) -> Self {
        Self(Mutex::new(items))
    }

    /// After Ctrl-C it can be asked again.
    pub fn next(&self, py: Python<'_>) -> PyResult<Option<T>> {
        let in_use = |_| UsageError::new_err("another thread is waiting for this iterator");
        let mut bound = self.0.try_lock().map_err(in_use)?;
        let (runtime, items) = bound.get_mut()?;
        runtime.unwrap(py, runtime.wait(py, items.next())?.transpose())
    }
}

#[pyclass(frozen, name = "Rows", module = "manylane._native")]
pub struct RowIterator(PrefetchStream<RecordBatch>);

#[pymethods]
impl RowIterator {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<PyRecordBatch>> {
        Ok(self.0.next(py)?.map(PyRecordBatch::new))
    }
}
