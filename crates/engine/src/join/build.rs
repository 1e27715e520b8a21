//! A join's build side: read once, indexed, and shared by all partitions and devices.

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, RecordBatch, new_empty_array, new_null_array,
};
use datafusion::arrow::buffer::{Buffer, NullBuffer};
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{JoinType, NullEquality, Result, resources_err};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::execute_stream_partitioned;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt, TryFutureExt};
use manylane_common::batch::record_batch;
use manylane_common::encoding::strings::StringDictionary;
use manylane_common::encoding::{PerDictionary, decimals, decode};
use manylane_common::lock;
use manylane_common::memory::{MemoryCounter, hold};
use manylane_common::task::spawn;
use manylane_common::types::is_text;
use manylane_kernel::parallel::{self, map_values, part_len};
use manylane_kernel::{Index, MAX_INDEX_ROWS, Scalar, Table, Type};
use manylane_lower::{ColumnPart, JoinKeys, KernelInput, ObservedProperties, Source};

use super::key_filter::{BatchFilter, JoinFilters};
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
    arrays: Derived<Source, (ArrayRef, ObservedProperties)>,
    tables: Derived<KernelInput, Table>,
    threads: usize,
    reservation: Arc<MemoryReservation>,
}

/// What kernels have asked for. Each is made once, and only those that ask for the same wait for each other.
struct Derived<K, V>(Mutex<HashMap<K, Arc<Mutex<Option<V>>>>>);

impl<K, V> Default for Derived<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash, V: Clone> Derived<K, V> {
    fn get(&self, key: &K, make: impl FnOnce() -> Result<V>) -> Result<V> {
        let entry = lock(&self.0).entry(key.clone()).or_default().clone();
        let mut known = lock(&entry);
        let value = known.take().map_or_else(make, Ok)?;
        Ok(known.insert(value).clone())
    }
}

pub(crate) type Builds = Arc<[BuildSide]>;

/// Reads the build sides of `joins`, which come with their filters, for so many `partitions`.
pub(crate) async fn read_all(
    joins: Vec<(Arc<HashJoinExec>, JoinFilters)>,
    partitions: usize,
    context: Arc<TaskContext>,
) -> Result<Builds> {
    let read = |(place, (join, filters))| {
        spawn(BuildSide::read(join, filters, partitions, context.clone()))
            .map_ok(move |side| (place, side))
    };
    let (later, first): (Vec<_>, Vec<_>) =
        joins.into_iter().enumerate().partition(|it| it.1.1.waits);
    let mut sides: Vec<(usize, _)> = try_join_all(first.into_iter().map(read)).await?;
    sides.extend(try_join_all(later.into_iter().map(read)).await?);
    sides.sort_by_key(|side| side.0);
    Ok(sides.into_iter().map(|side| side.1).collect())
}

impl BuildSide {
    async fn read(
        join: Arc<HashJoinExec>,
        filters: JoinFilters,
        partitions: usize,
        context: Arc<TaskContext>,
    ) -> Result<Self> {
        let reservation =
            MemoryConsumer::new("the table of a join").register(context.memory_pool());
        let (reservation, schema) = (Arc::new(reservation), join.left().schema());
        let streams = execute_stream_partitioned(build_input(&join).clone(), context.clone())?;
        let tasks = streams.into_iter().map(|batches| {
            let (mut filter, reservation) =
                (BatchFilter::new(&filters.applied), reservation.clone());
            let batches = RecordBatchStreamAdapter::new(
                schema.clone(),
                batches.map(move |batch| filter.apply(batch?)),
            );
            spawn(async move { hold(Box::pin(batches), &reservation).await })
        });
        let batches = try_join_all(tasks).await?.concat();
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
        let threads = context.session_config().target_partitions();
        let keys = join
            .on()
            .iter()
            .map(|(key, _)| match key.downcast_ref::<Column>() {
                Some(column) => Ok(batch.column(column.index()).clone()),
                None => in_pieces(rows, threads, |piece| {
                    key.evaluate(&batch.slice(piece.start, piece.len()))?
                        .into_array(piece.len())
                }),
            });
        let keys = keys.collect::<Result<Vec<_>>>()?;
        for filter in &filters.published {
            filter.publish(&keys[filter.key])?;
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
                threads,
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
                *column = map_values(&rows, threads, |row| column[row as usize]);
            }
            rows
        });
        let of_strings: usize = strings.iter().map(StringDictionary::len_bytes).sum();
        reservation.try_grow(of_strings)?;
        let index = Index::within(words, indexed, threads, &|len_bytes| {
            reservation.try_grow(len_bytes)
        })?;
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
            arrays: Derived::default(),
            tables: Derived::default(),
            threads,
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
        let compute = |rows: Range<usize>| {
            let column = |index: usize| Ok(self.columns[index].slice(rows.start, rows.len()));
            let piece =
                SourceEvaluator::new(self.join.left().schema()).get(source, rows.len(), column)?;
            let piece = decode(
                &piece,
                if is_text(&source.ty) {
                    &DataType::Utf8View
                } else {
                    &source.ty
                },
            )?;
            let own = piece
                .as_string_view_opt()
                .map_or(0, |it| it.total_buffer_bytes_used());
            self.reservation
                .try_grow(own + piece.to_data().get_slice_memory_size()?)?;
            Ok(piece)
        };
        self.arrays.get(source, || {
            let array = match source.column() {
                Some(index) => self.columns[index].clone(),
                None => in_pieces(self.columns[0].len(), self.threads, compute)?,
            };
            Ok((array.clone(), observed_properties(&array)))
        })
    }

    /// The table of `input`, which is one of this side's. `all` are the pipeline's build sides.
    pub(crate) fn table(&self, input: &KernelInput, all: &[Self]) -> Result<Table> {
        self.tables.get(input, || self.make_table(input, all))
    }

    fn make_table(&self, input: &KernelInput, all: &[Self]) -> Result<Table> {
        let array = self.source(&input.source)?.0;
        let ty = input.part.ty();
        self.reservation.try_grow(ty.len_bytes(1) * array.len())?;
        Ok(match input.part {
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
        })
    }
}

/// What `compute` gives for so many `rows`, on all `threads`. It gets a piece at a time, since an expression's inner
/// strings may be long.
fn in_pieces(
    rows: usize,
    threads: usize,
    compute: impl Fn(Range<usize>) -> Result<ArrayRef> + Sync,
) -> Result<ArrayRef> {
    let starts = Vec::from_iter((0..rows.max(1)).step_by(PIECE_ROWS));
    let parts = parallel::map(
        starts.chunks(part_len(rows, threads).div_ceil(PIECE_ROWS)),
        |starts| {
            (starts
                .iter()
                .map(|&start| compute(start..rows.min(start + PIECE_ROWS))))
            .collect::<Result<Vec<_>>>()
        },
    );
    let pieces = parts.into_iter().collect::<Result<Vec<_>>>()?.concat();
    Ok(concat(&Vec::from_iter(pieces.iter().map(AsRef::as_ref)))?)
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
    threads: usize,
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
            (KernelColumn::Values(bytes), Type::I64 | Type::U64) => {
                map_values(bytes.typed_data(), threads, |n: u64| n)
            }
            (KernelColumn::Values(bytes), Type::I32) => {
                map_values(bytes.typed_data(), threads, |n: i32| n as u64)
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
