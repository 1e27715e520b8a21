//! Prints a statement's rows as they arrive.

use std::io::{self, IsTerminal, Write};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::util::display::FormatOptions;
use datafusion::arrow::util::pretty::pretty_format_batches_with_options;
use futures::TryStreamExt;
use manylane::{CsvWriter, Execution, json_lines};

use crate::arguments::{Format, ScriptOptions};
use crate::failure::Failure;
use crate::progress::ProgressGuard;
use crate::terminal_table::TerminalTable;

/// The rows that one table aligns. A longer result goes on in another, so that memory stays bounded.
const TABLE_ROWS: usize = 10_000;

/// For a terminal that does not report its width.
const DEFAULT_WIDTH: usize = 80;

/// The progress bar is removed before anything goes to a terminal.
pub async fn print(
    execution: &mut Execution,
    options: &ScriptOptions,
    mut progress: Option<ProgressGuard>,
) -> Result<(), Failure> {
    let Some(schema) = execution.schema().cloned() else {
        return Ok(());
    };
    let (mut out, is_terminal) = (io::stdout(), io::stdout().is_terminal());
    // A plan's lines are to be read whole.
    let is_plan = schema
        .fields()
        .iter()
        .map(|field| field.name())
        .eq(["plan_type", "plan"]);
    if is_terminal && options.format == Format::Table && !is_plan {
        let mut table = TerminalTable::new(schema, options.max_rows);
        while let Some(batch) = execution.try_next().await? {
            table.add(&batch)?;
        }
        drop(progress);
        let width =
            terminal_size::terminal_size().map_or(DEFAULT_WIDTH, |(width, _)| width.0.into());
        return Ok(out.write_all(table.draw(width).as_bytes())?);
    }
    let mut printer = ResultPrinter {
        format: options.format,
        csv: CsvWriter::default().with_escaped_formulas(options.escapes_formulas),
        schema,
        pending: Vec::new(),
        started: false,
    };
    while let Some(batch) = execution.try_next().await? {
        if batch.num_rows() > 0 {
            progress.take_if(|_| is_terminal);
            out.write_all(&printer.batch(batch)?)?;
        }
    }
    drop(progress);
    out.write_all(&printer.finish()?)?;
    Ok(out.flush()?)
}

struct ResultPrinter {
    format: Format,
    csv: CsvWriter,
    schema: SchemaRef,
    /// The rows of a table that is not yet printed.
    pending: Vec<RecordBatch>,
    started: bool,
}

impl ResultPrinter {
    fn batch(&mut self, batch: RecordBatch) -> Result<Vec<u8>, ArrowError> {
        let first = !std::mem::replace(&mut self.started, true);
        match self.format {
            Format::Table => {
                self.pending.push(batch);
                let rows: usize = self.pending.iter().map(RecordBatch::num_rows).sum();
                if rows < TABLE_ROWS {
                    Ok(Vec::new())
                } else {
                    self.table()
                }
            }
            Format::Csv => Ok(self.csv.write(&batch, first)?.into_bytes()),
            Format::Ndjson => json_lines(&batch),
            Format::Json => {
                let (lines, mut text) = (json_lines(&batch)?, Vec::new());
                for line in lines
                    .split(|&byte| byte == b'\n')
                    .filter(|line| !line.is_empty())
                {
                    text.extend(if first && text.is_empty() {
                        b"[\n"
                    } else {
                        b",\n"
                    });
                    text.extend(line);
                }
                Ok(text)
            }
        }
    }

    fn finish(mut self) -> Result<Vec<u8>, ArrowError> {
        let no_rows = RecordBatch::new_empty(self.schema.clone());
        match (self.format, self.started) {
            (Format::Table, false) => {
                self.pending.push(no_rows);
                self.table()
            }
            (Format::Table, true) if !self.pending.is_empty() => self.table(),
            (Format::Csv, false) => self.batch(no_rows),
            (Format::Json, false) => Ok(b"[]\n".to_vec()),
            (Format::Json, true) => Ok(b"\n]\n".to_vec()),
            _ => Ok(Vec::new()),
        }
    }

    fn table(&mut self) -> Result<Vec<u8>, ArrowError> {
        let pending = std::mem::take(&mut self.pending);
        let table =
            pretty_format_batches_with_options(&pending, &FormatOptions::new().with_null("NULL"))?;
        Ok(format!("{table}\n").into_bytes())
    }
}
