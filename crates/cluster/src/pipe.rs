//! Serves the Python package on standard input and output, so that its wheel needs none of Ballista.
//!
//! Each message is a line of JSON. If it has `bytes`, so many follow it, and they are a stream in Arrow's format.
//! A request has `sql`, and its parameters as one row. The answers are `rows` and `warning`, and last `done` or
//! `error`. There is one such answer at the start too. The end of the input cancels what is running.

use std::io::{self, BufRead, Read, Write};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::common::{Result, ScalarValue};
use futures::TryStreamExt;
use manylane::{Parameters, Session};
use manylane_shell::{self as shell, EngineArguments, Failure};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::operators::{compact, to_ipc};
use crate::report::RemoteError;
use crate::scheduler_client::{Address, SchedulerClient, VERSION};

#[derive(Deserialize)]
struct PipeRequest {
    sql: String,
    bytes: u64,
    #[serde(skip)]
    parameters: Vec<u8>,
}

pub fn run(
    engine: &EngineArguments,
    scheduler: &Address,
    attach: &dyn Fn(Session) -> Result<Session, Failure>,
) -> Result<(), Failure> {
    let (sender, mut requests) = mpsc::channel(1);
    std::thread::Builder::new().spawn(move || {
        while let Ok(request) = read(&mut io::stdin().lock())
            && sender.blocking_send(request).is_ok()
        {}
    })?;
    shell::block_on(
        engine,
        Box::pin(async {
            let warn = |warning: &str| drop(send(&json!({"warning": warning}), &[]));
            let options = engine
                .options(engine.device.clone())
                .with_warning_handler(warn);
            let session = match Session::new(options) {
                Ok(session) => attach(session)?,
                Err(error) => return finish(Err(error)),
            };
            finish(
                SchedulerClient::new(scheduler)
                    .cluster_info()
                    .await
                    .map(drop),
            )?;
            while let Some(request) = requests.recv().await {
                tokio::select! {
                    ended = answer(&session, request) => finish(ended)?,
                    _ = requests.recv() => break,
                }
            }
            Ok(())
        }),
    )
}

fn read(input: &mut impl BufRead) -> io::Result<PipeRequest> {
    let mut line = String::new();
    input.read_line(&mut line)?;
    let mut request: PipeRequest = serde_json::from_str(&line)?;
    input
        .take(request.bytes)
        .read_to_end(&mut request.parameters)?;
    Ok(request)
}

fn send(message: &Value, bytes: &[u8]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    writeln!(out, "{message}")?;
    out.write_all(bytes)?;
    out.flush()
}

fn send_rows(batch: &RecordBatch) -> Result<()> {
    let bytes = to_ipc(&compact(batch)?)?;
    Ok(send(
        &json!({"rows": batch.num_rows(), "bytes": bytes.len()}),
        &bytes,
    )?)
}

fn finish(ended: Result<()>) -> Result<(), Failure> {
    let message = match ended {
        Ok(()) => json!({"done": VERSION}),
        Err(error) => json!({"error": RemoteError::of(&error)}),
    };
    Ok(send(&message, &[])?)
}

/// Sends the rows of the last statement.
async fn answer(session: &Session, request: PipeRequest) -> Result<()> {
    let mut values = Vec::new();
    for row in StreamReader::try_new(&*request.parameters, None)? {
        let (names, columns, _) = row?.into_parts();
        for (field, column) in names.fields().iter().zip(columns) {
            values.push((
                field.name().clone(),
                ScalarValue::try_from_array(&column, 0)?,
            ));
        }
    }
    let last = session
        .lead_up(&request.sql, Parameters::from_iter(values))
        .await?;
    let mut rows = session.execute(last).await?;
    if let Some(schema) = rows.schema().cloned() {
        send_rows(&RecordBatch::new_empty(schema))?;
    }
    while let Some(batch) = rows.try_next().await? {
        send_rows(&batch)?;
    }
    Ok(())
}
