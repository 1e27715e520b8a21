//! A join's build side: read once, indexed, and shared by all partitions and devices.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, new_empty_array, new_null_array};
use datafusion::arrow::buffer::{Buffer, NullBuffer};
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{JoinType, NullEquality, Result, resources_err};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_plan::joins::HashJoinExec;
use futures::FutureExt;
use futures::future::try_join_all;
use manylane_common::batch::record_batch;
use manylane_common::encoding::strings::StringDictionary;
use manylane_common::encoding::{PerDictionary, decimals, decode};
use manylane_common::lock;
use manylane_common::memory::{MemoryCounter, hold_all};
use manylane_common::task::spawn;
use manylane_common::types::is_text;
use manylane_kernel::{Index, MAX_INDEX_ROWS, Scalar, Table, Type};
use manylane_lower::{ColumnPart, JoinKeys, KernelInput, ObservedProperties, Source};

use super::key_range::KeyRangeFilter;
use crate::batch::arrays::stored_type;
use crate::batch::encoded::unite_arrays;
use crate::batch::kernel_columns::{KernelColumn, SourceEvaluator, observed_properties};
use crate::plan::build_input;
use crate::table::compact::compact;

/// The first rows of a column tell whether its strings repeat enough to be worth comparing.
const SAMPLE_ROWS: usize = 4096;

const PIECE_ROWS: usize = 8192;

pub(crate) struct BuildSide {
    pub join: Arc<HashJoinExec>,
    /// If the probe's rows come out without a match, each ends in a NULL for them.
    pub columns: Vec<ArrayRef>,
    pub keys: Arc<JoinKeys>,
    /// The strings of each key that has any.
    pub strings: Vec<StringDictionary>,
    /// Each of `columns` as a dictionary, once that has been asked for and if its strings repeat.
    encoded: Vec<OnceLock<Option<ArrayRef>>>,
    /// The rows whose keys are not NULL, if any is.
    pub has_key: Option<NullBuffer>,
    /// A bit for each row that finished partitions have matched.
    pub marks: Mutex<Vec<u64>>,
    /// The partitions that have not finished.
    running: AtomicUsize,
    derived: Mutex<DerivedTables>,
    reservation: Arc<MemoryReservation>,
}

/// What kernels have asked for.
struct DerivedTables {
    sources: SourceEvaluator,
    arrays: HashMap<Source, (ArrayRef, ObservedProperties)>,
    tables: HashMap<KernelInput, Table>,
}

pub(crate) type Builds = Arc<[BuildSide]>;

/// Reads the build sides of `joins`, which come with their dynamic filters, for so many `partitions`.
pub(crate) async fn read_all(
    joins: Vec<(Arc<HashJoinExec>, Option<KeyRangeFilter>)>,
    partitions: usize,
    context: Arc<TaskContext>,
) -> Result<Builds> {
    let read = |(join, filter)| spawn(BuildSide::read(join, filter, partitions, context.clone()));
    try_join_all(joins.into_iter().map(read))
        .await
        .map(Builds::from)
}

impl BuildSide {
    async fn read(
        join: Arc<HashJoinExec>,
        filter: Option<KeyRangeFilter>,
        partitions: usize,
        context: Arc<TaskContext>,
    ) -> Result<Self> {
        let reservation =
            MemoryConsumer::new("the table of a join").register(context.memory_pool());
        let (reservation, schema) = (Arc::new(reservation), join.left().schema());
        let batches = hold_all(build_input(&join), &context, &reservation).await?;
        let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
        if rows > MAX_INDEX_ROWS {
            return resources_err!(
                "the smaller side of a join may have at most {MAX_INDEX_ROWS} rows"
            );
        }
        let ends_in_null = matches!(join.join_type(), JoinType::Right | JoinType::Full);
        let columns = unite(&schema, batches, ends_in_null, &reservation).await?;
        let held_bytes = MemoryCounter::default().add(&columns);
        reservation.try_resize(held_bytes + 8 * rows * join.on().len())?;

        let batch = without_null_row(&schema, &columns, rows)?;
        let keys = join
            .on()
            .iter()
            .map(|(key, _)| key.evaluate(&batch)?.into_array(rows));
        let keys = keys.collect::<Result<Vec<_>>>()?;
        if let Some(filter) = filter {
            filter.publish(&keys)?;
        }
        let nulls_match = join.null_equality() == NullEquality::NullEqualsNull;
        let (mut words, mut strings, mut is_wide) = (Vec::new(), Vec::new(), Vec::new());
        for key in &keys {
            strings.push(StringDictionary::default());
            is_wide.push(decimals::bits(key) > 63);
            let last = strings.len() - 1;
            words.extend(key_words(
                key,
                &mut strings[last],
                is_wide[last],
                nulls_match,
            )?);
        }
        let nulls = keys.iter().map(|key| key.logical_nulls());
        let has_key = nulls.fold(None, |all, nulls| {
            NullBuffer::union(all.as_ref(), nulls.as_ref())
        });
        let has_key = has_key.filter(|nulls| nulls.null_count() > 0);
        let indexed = has_key.as_ref().filter(|_| !nulls_match).map(|has_key| {
            let rows: Vec<u32> = has_key.inner().set_indices_u32().collect();
            for column in &mut words {
                *column = rows.iter().map(|&row| column[row as usize]).collect();
            }
            rows
        });
        let of_strings: usize = strings.iter().map(StringDictionary::len_bytes).sum();
        reservation.try_grow(of_strings)?;
        let index = Index::within(words, indexed, &|len_bytes| reservation.try_grow(len_bytes))?;
        reservation.try_resize(held_bytes + index.len_bytes() + of_strings)?;
        Ok(Self {
            join,
            encoded: columns.iter().map(|_| OnceLock::new()).collect(),
            columns,
            keys: Arc::new(JoinKeys {
                index,
                is_wide,
                rows: rows as u32,
            }),
            strings,
            has_key,
            marks: Mutex::default(),
            running: partitions.into(),
            derived: Mutex::new(DerivedTables {
                sources: SourceEvaluator::new(schema),
                arrays: HashMap::new(),
                tables: HashMap::new(),
            }),
            reservation,
        })
    }

    pub(crate) fn rows(&self) -> usize {
        self.keys.rows as usize
    }

    /// One of `columns`, for an output that may be encoded. A code is quicker to fetch than a string, and to write.
    pub(crate) fn encoded_column(&self, index: usize) -> &ArrayRef {
        let plain = &self.columns[index];
        let encode = || {
            let ty = Some(plain.data_type()).filter(|ty| ty.is_string())?;
            let starts = (0..plain.len()).step_by(PIECE_ROWS);
            let mut pieces =
                Vec::from_iter(starts.map(|at| plain.slice(at, PIECE_ROWS.min(plain.len() - at))));
            compact(&mut pieces, ty)
                .ok()
                .filter(|&has_shrunk| has_shrunk)?;
            self.reservation.try_grow(2 * plain.len()).ok()?;
            unite_arrays(&Vec::from_iter(&pieces), ty).ok()
        };
        self.encoded[index]
            .get_or_init(encode)
            .as_ref()
            .unwrap_or(plain)
    }

    /// The rows as they were read.
    pub(crate) fn batch(&self) -> Result<RecordBatch> {
        without_null_row(&self.join.left().schema(), &self.columns, self.rows())
    }

    /// Notes that a partition has finished. Returns whether it was the last.
    pub(super) fn finish(&self) -> bool {
        self.running.fetch_sub(1, Ordering::AcqRel) == 1
    }

    pub(crate) fn source(&self, source: &Source) -> Result<(ArrayRef, ObservedProperties)> {
        let DerivedTables {
            sources, arrays, ..
        } = &mut *lock(&self.derived);
        if let Some(known) = arrays.get(source) {
            return Ok(known.clone());
        }
        let array = match source.column() {
            Some(index) => self.columns[index].clone(),
            // A piece at a time, since an expression's inner strings may be long.
            None => {
                let (len, mut counter) = (self.columns[0].len(), MemoryCounter::default());
                let pieces = (0..len.max(1)).step_by(PIECE_ROWS).map(|start| {
                    let rows = PIECE_ROWS.min(len - start);
                    let column = |index: usize| Ok(self.columns[index].slice(start, rows));
                    let piece = sources.get(source, rows, column)?;
                    self.reservation
                        .try_grow(counter.add(std::slice::from_ref(&piece)))?;
                    decode(
                        &piece,
                        if is_text(&source.ty) {
                            &DataType::Utf8View
                        } else {
                            &source.ty
                        },
                    )
                });
                let pieces = pieces.collect::<Result<Vec<_>>>()?;
                concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>())?
            }
        };
        let observed = observed_properties(&array);
        arrays.insert(source.clone(), (array.clone(), observed));
        Ok((array, observed))
    }

    /// The table of `input`, which is one of this side's. `all` are the pipeline's build sides.
    pub(crate) fn table(&self, input: &KernelInput, all: &[Self]) -> Result<Table> {
        let array = self.source(&input.source)?.0;
        let tables = &mut lock(&self.derived).tables;
        if let Some(known) = tables.get(input) {
            return Ok(known.clone());
        }
        let ty = input.part.ty();
        self.reservation.try_grow(ty.len_bytes(1) * array.len())?;
        let table = match input.part {
            ColumnPart::Codes => Table::new(ty, first_rows(&array)?),
            ColumnPart::KeyCodes { relation, key } => {
                let strings = &all[relation - 1].strings[key];
                Table::new(ty, strings.find(&array, &mut PerDictionary::default())?)
            }
            part => match KernelColumn::new(&array, part)? {
                KernelColumn::Values(bytes) => Table::new::<u8>(ty, Bytes(bytes)),
                KernelColumn::Bits(bits) => {
                    Table::new(Type::U8, bits.iter().map(u8::from).collect::<Vec<_>>())
                }
                KernelColumn::AllTrue => Table::new(Type::U8, [1_u8]),
                KernelColumn::Lists(_) => {
                    return datafusion::common::internal_err!("a table holds no vectors");
                }
            },
        };
        tables.insert(input.clone(), table.clone());
        Ok(table)
    }
}

struct Bytes(Buffer);

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn without_null_row(schema: &SchemaRef, columns: &[ArrayRef], rows: usize) -> Result<RecordBatch> {
    record_batch(
        schema,
        columns.iter().map(|c| c.slice(0, rows)).collect(),
        rows,
    )
}

/// Each column of `batches` as one array.
async fn unite(
    schema: &SchemaRef,
    batches: Vec<RecordBatch>,
    ends_in_null: bool,
    reservation: &MemoryReservation,
) -> Result<Vec<ArrayRef>> {
    /// Fewer rows are copied in less time than a task takes to start.
    const PARALLEL_ROWS: usize = 1 << 16;
    let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
    if batches.len() + usize::from(ends_in_null) > 1 {
        // The text of views is shared, not copied.
        let arrays = batches.iter().flat_map(RecordBatch::columns);
        let copied = arrays.map(|array| match array.data_type() {
            DataType::Utf8View | DataType::BinaryView => Ok(16 * array.len()),
            _ => array.to_data().get_slice_memory_size(),
        });
        reservation.try_grow(copied.sum::<Result<_, _>>()?)?;
    }
    let tasks = schema.fields().iter().enumerate().map(|(index, field)| {
        let mut arrays: Vec<_> = batches.iter().map(|b| b.column(index).clone()).collect();
        arrays.extend(ends_in_null.then(|| new_null_array(field.data_type(), 1)));
        let empty = new_empty_array(field.data_type());
        let work = async move {
            Ok(match &arrays[..] {
                [] => empty,
                [only] => only.clone(),
                _ => concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())?,
            })
        };
        if rows < PARALLEL_ROWS {
            work.boxed()
        } else {
            spawn(work).boxed()
        }
    });
    let tasks: Vec<_> = tasks.collect();
    drop(batches);
    try_join_all(tasks).await
}

/// The words of one key, as [`JoinKeys::index`] has them.
fn key_words(
    key: &ArrayRef,
    strings: &mut StringDictionary,
    is_wide: bool,
    nulls_match: bool,
) -> Result<Vec<Vec<u64>>> {
    if is_text(key.data_type()) {
        let codes = strings.insert(key, &mut PerDictionary::default())?;
        return Ok(vec![codes.into_iter().map(u64::from).collect()]);
    }
    let parts = [
        ColumnPart::Values(stored_type(key.data_type())?),
        ColumnPart::High,
    ];
    let words = |&part: &ColumnPart| {
        let (held, ty) = (KernelColumn::new(key, part)?, part.ty());
        Ok(match (&held, ty) {
            (KernelColumn::Values(bytes), Type::I64 | Type::U64) => bytes.typed_data().to_vec(),
            (KernelColumn::Values(bytes), Type::I32) => {
                bytes.typed_data().iter().map(|&n: &i32| n as u64).collect()
            }
            _ => (0..key.len())
                .map(|row| key_word(held.column().get(ty, row)))
                .collect(),
        })
    };
    let words = parts[..1 + usize::from(is_wide)].iter().map(words);
    let mut words: Vec<Vec<u64>> = words.collect::<Result<_>>()?;
    if nulls_match {
        words.insert(0, vec![1; key.len()]);
        for row in (0..key.len()).filter(|&row| key.is_null(row)) {
            words.iter_mut().for_each(|column| column[row] = 0);
        }
    }
    Ok(words)
}

/// As a kernel makes it: an integer extended by its sign, or a float's bits with one zero and NaN.
fn key_word(value: Scalar) -> u64 {
    match value.ty().is_float() {
        true => Scalar::float(value.ty(), value.as_float() + 0.0)
            .canonical()
            .bits(),
        false => value.as_int() as u64,
    }
}

/// For each row, the first that has its string. If strings seldom repeat, each row stands for itself
/// instead, and the final stage of the aggregate finds those that do.
fn first_rows(array: &ArrayRef) -> Result<Vec<u32>> {
    let mut strings = StringDictionary::default();
    if array.len() > SAMPLE_ROWS {
        strings.insert(&array.slice(0, SAMPLE_ROWS), &mut PerDictionary::default())?;
        if 4 * strings.len() > 3 * SAMPLE_ROWS {
            return Ok((0..array.len() as u32).collect());
        }
    }
    let mut codes = strings.insert(array, &mut PerDictionary::default())?;
    let mut firsts = vec![None; strings.len() + 1];
    for (row, code) in (0..).zip(&mut codes) {
        *code = *firsts[*code as usize].get_or_insert(row);
    }
    Ok(codes)
}
