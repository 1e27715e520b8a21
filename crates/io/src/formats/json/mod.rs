//! JSON whose rows are objects: one after another, or in one array.
//!
//! | Module | Job |
//! |---|---|
//! | `inference` | The type of each key, at every depth |
//! | `build` | Builds arrays of those types |
//! | `write` | Writes JSON Lines |

mod build;
mod inference;
pub(crate) mod write;

use std::sync::Arc;

use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use futures::{StreamExt, TryStreamExt};
use jiter::{Jiter, JiterError, Peek};
use manylane_common::batch::{Batches, record_batch};
use manylane_common::task::blocking;
use memchr::{memchr2, memrchr};
use serde::{Deserialize, Serialize};

use super::cells::column::CellFormat;
use super::chunks::{TextChunk, TextReader};
use super::input::InputFile;
use super::options::ReadOptions;
use super::{MAX_COLUMNS, excerpt};
use build::ObjectBuilder;
use inference::{JsonMembers, JsonType};

/// The deepest that a row may nest, itself included.
const MAX_JSON_DEPTH: usize = 64;

/// The most white space before the first row.
const HEAD_BYTES: usize = 1 << 16;

/// A batch has at most so many values, counting the NULLs of keys that a row lacks.
const BATCH_VALUES: usize = 1 << 22;

/// What is wrong, so many bytes into a row.
struct RowError(usize, String);

impl RowError {
    fn at(json: &Jiter<'_>, cause: String) -> Self {
        Self(json.current_index(), cause)
    }
}

impl From<JiterError> for RowError {
    fn from(error: JiterError) -> Self {
        Self(
            error.index,
            format!("this is not valid JSON: {}", error.error_type),
        )
    }
}

/// The length of the whole rows at the start of `bytes`, if there are any.
fn cut(bytes: &[u8]) -> Option<usize> {
    let (mut at, mut depth, mut cut) = (0, 0_usize, None);
    while at < bytes.len() {
        match bytes[at] {
            b'{' | b'[' => depth += 1,
            b'}' | b']' => {
                depth = depth.saturating_sub(1);
                cut = if depth == 0 { Some(at + 1) } else { cut };
            }
            b'"' => loop {
                let Some(found) = bytes
                    .get(at + 1..)
                    .and_then(|rest| memchr2(b'"', b'\\', rest))
                else {
                    return cut;
                };
                at += 1 + found;
                match bytes[at] {
                    b'"' => break,
                    _ => at += 1,
                }
            },
            _ => {}
        }
        at += 1;
    }
    cut
}

/// Has `take` read each row of `chunk`. Returns the rows before the array's end, and whether that came.
fn each_row(
    chunk: &TextChunk,
    is_array: bool,
    mut take: impl FnMut(&mut Jiter<'_>) -> Result<(), RowError>,
) -> Result<(u64, bool)> {
    let text = chunk.text()?;
    let (bytes, mut at, mut rows, mut has_ended) = (text.as_bytes(), 0, 0, false);
    let fail = |at: usize, cause: &str| {
        let at = at.min(bytes.len());
        let line_start = memrchr(b'\n', &bytes[..at]).map(|end| end + 1);
        let column = line_start.map(|start| format!(", byte {}", at - start + 1));
        exec_datafusion_err!(
            "line {}{}: {cause}",
            chunk.line(at),
            column.unwrap_or_default()
        )
    };
    while let Some(&byte) = bytes.get(at) {
        at += match byte {
            b' ' | b'\t' | b'\r' | b'\n' | b',' => 1,
            b']' if is_array && !has_ended => {
                has_ended = true;
                1
            }
            b'{' if !has_ended => {
                let mut json = Jiter::new(&bytes[at..]).with_allow_inf_nan();
                let taken = json
                    .peek()
                    .map_err(RowError::from)
                    .and_then(|_: Peek| take(&mut json));
                taken.map_err(|RowError(within, cause)| fail(at + within, &cause))?;
                rows += 1;
                json.current_index()
            }
            _ => {
                let found = excerpt(text[at..].lines().next().unwrap_or_default());
                let wanted = if has_ended {
                    "nothing may follow the array"
                } else {
                    "a row must be a JSON object"
                };
                return Err(fail(at, &format!("{wanted}, but there is {found}")));
            }
        };
    }
    Ok((rows, has_ended))
}

/// The text from its first row on, and whether the rows are in an array.
async fn open(input: &InputFile) -> Result<(TextReader, bool)> {
    let mut text = TextReader::open(input).await?;
    blocking(move || {
        let head = text.peek(HEAD_BYTES)?.0;
        let start = head.len() - head.trim_ascii_start().len();
        let is_array = head.get(start) == Some(&b'[');
        text.skip(start + usize::from(is_array))?;
        Ok((text, is_array))
    })
    .await
}

/// What schema inference has found in a JSON file.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct JsonSchema {
    /// A scan does not need them.
    #[serde(skip)]
    members: JsonMembers,
    pub rows: u64,
    pub is_whole: bool,
    has_long_numbers: bool,
}

fn check_count(members: &JsonMembers) -> Result<()> {
    match members.count() > MAX_COLUMNS {
        true => exec_err!("the rows have more than the limit of {MAX_COLUMNS} keys"),
        false => Ok(()),
    }
}

impl JsonSchema {
    /// Absent if the file has no rows.
    pub(super) async fn of(input: &InputFile) -> Result<Option<Self>> {
        let (text, is_array) = open(input).await?;
        let mut parts = text.map(Box::new(cut), input.threads, move |chunk| {
            let mut members = JsonMembers::default();
            let (rows, has_ended) = each_row(chunk, is_array, |json| members.add(json, 1))?;
            Ok((members, rows, has_ended))
        });
        let (mut members, mut rows, mut has_ended, mut is_whole) =
            (JsonMembers::default(), 0, false, true);
        while is_whole && let Some((later, count, ends)) = parts.try_next().await? {
            if has_ended && (count > 0 || ends) {
                return exec_err!("nothing may follow the array, but rows do after row {rows}");
            }
            members.merge(later);
            check_count(&members)?;
            input.progress.add_rows(count);
            (rows, has_ended) = (rows + count, has_ended || ends);
            is_whole = input.options.sample_rows.is_none_or(|most| rows < most);
        }
        if is_whole && is_array && !has_ended {
            return exec_err!("its array is not closed after row {rows}, so it may be cut short");
        }
        let mixed = members.keys.names.iter().zip(&members.types);
        let mixed = mixed
            .filter(|(name, _)| input.options.type_of(name).is_none())
            .filter_map(|(name, ty)| Some((name, ty.surprise()?)));
        for (name, why) in mixed.take(5) {
            input.warn(format_args!("{name} is read as {why}; read_json has types"));
        }
        Ok((rows > 0).then_some(Self {
            has_long_numbers: members.types.iter().any(JsonType::has_long_numbers),
            members,
            rows,
            is_whole,
        }))
    }

    pub(super) fn unite(schemas: &[&Self], options: &ReadOptions) -> Result<Schema> {
        let mut members = JsonMembers::default();
        for inferred in schemas {
            members.merge(inferred.members.clone());
            check_count(&members)?;
        }
        options.check_types(members.keys.names.iter())?;
        let given = |field: &Arc<Field>| match options.type_of(field.name()) {
            Some(ty) => Field::new(field.name(), ty, true),
            None => Field::clone(field),
        };
        Ok(Schema::new(
            members.fields().iter().map(given).collect::<Vec<_>>(),
        ))
    }

    /// The rows of `input`, with the columns of `schema`.
    pub(super) async fn read(
        &self,
        input: &InputFile,
        schema: SchemaRef,
        batch_rows: usize,
    ) -> Result<Batches> {
        let (text, is_array) = open(input).await?;
        let is_given = !input.options.types.is_empty();
        let cell_format = CellFormat {
            day_first: input.options.day_first,
            date_formats: input.options.date_formats.clone(),
            is_given,
            checks_doubles: !is_given && (self.has_long_numbers || !self.is_whole),
            ..CellFormat::default()
        };
        let batch_rows = batch_rows
            .min(BATCH_VALUES / schema.flattened_fields().len().max(1))
            .max(1);
        let parts = text.map(Box::new(cut), input.threads, move |chunk| {
            let (mut object, mut batches) = (
                ObjectBuilder::new(schema.fields(), &cell_format)?,
                Vec::new(),
            );
            let finish = |object: &mut ObjectBuilder| {
                let len = object.len;
                record_batch(&schema, object.finish()?, len)
            };
            each_row(chunk, is_array, |json| {
                object.push(json)?;
                batches.extend((object.len == batch_rows).then(|| finish(&mut object)));
                Ok(())
            })?;
            batches.extend((object.len > 0).then(|| finish(&mut object)));
            Ok(futures::stream::iter(batches))
        });
        Ok(parts.try_flatten().boxed())
    }
}
