//! Computes windows a chunk of rows at a time, holding only what their frames need.
//!
//! A chunk is whole partitions where it can be. Of a longer partition, the rows whose results are settled go
//! out. Those that later frames reach back to are kept, and the first of them stands in for all before it. The next
//! chunk is at least twice what was kept, so the work for a row does not depend on the width of a frame.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{Result, resources_err};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use futures::{StreamExt, TryStreamExt};
use manylane_common::batch::{Batches, batch_bytes};
use manylane_common::encoding::decode;
use manylane_kernel::ordered::Frames;

use super::WindowSpec;
use super::aggregate::{AggregateInput, FrameTotals, WindowAggregate, extremes};
use super::call::{WindowCall, WindowFunction};
use super::chunk::WindowChunk;
use super::range::is_steady;
use super::ranking::RankCarry;
use super::value::CountedRows;
use crate::batch::encoded::{self, concat_batches};
use crate::device::pool::{DeviceLease, DevicePool};

/// A chunk for a GPU has so many batches, unless memory is short.
const GPU_BATCHES: usize = 32;

/// Beside its rows and their copy, a chunk has about these bytes for each row and call.
const CALL_BYTES: usize = 32;

pub(super) fn compute(
    input: Batches,
    schema: SchemaRef,
    window: Arc<WindowSpec>,
    pool: DevicePool,
    context: &TaskContext,
) -> Batches {
    let batch_rows = context.session_config().batch_size();
    let reader = ChunkReader {
        input,
        ahead: None,
        has_ended: false,
        least_rows: if pool.has_gpu() {
            GPU_BATCHES * batch_rows
        } else {
            1
        },
        batch_rows,
        reservation: MemoryConsumer::new("a window's partition").register(context.memory_pool()),
    };
    let state = WindowState {
        schema,
        window,
        held: Vec::new(),
        earlier: PartitionCarry::default(),
    };
    let step = move |both: Option<(ChunkReader, WindowState)>| {
        let pool = pool.clone();
        async move {
            let Some((mut reader, mut state)) = both else {
                return Ok(None);
            };
            let is_whole = reader.fill(&mut state).await?;
            let work = move |lease: &mut DeviceLease| Ok((state.advance(lease, is_whole)?, state));
            let (output, state) = pool.run(work).await?;
            let batches = output
                .into_iter()
                .flat_map(move |batch| encoded::slices(batch, 2 * batch_rows));
            let next = (!reader.has_ended).then_some((reader, state));
            Result::<_>::Ok(Some((futures::stream::iter(batches).map(Ok), next)))
        }
    };
    futures::stream::try_unfold(Some((reader, state)), step)
        .try_flatten()
        .boxed()
}

struct ChunkReader {
    input: Batches,
    /// The rest of a batch that has been cut.
    ahead: Option<RecordBatch>,
    has_ended: bool,
    least_rows: usize,
    batch_rows: usize,
    reservation: MemoryReservation,
}

impl ChunkReader {
    /// Reads the rest of the next chunk. Returns whether that is known to end with a partition.
    async fn fill(&mut self, state: &mut WindowState) -> Result<bool> {
        let call_bytes = CALL_BYTES * state.window.calls.len();
        let size = |batch: &RecordBatch| {
            (
                batch.num_rows(),
                2 * batch_bytes(batch) + call_bytes * batch.num_rows(),
            )
        };
        let (mut rows, mut len_bytes) = state.held.first().map_or((0, 0), size);
        while let Some(batch) = self.next().await? {
            // Cutting there spares the CPU a copy of the batch.
            if self.least_rows == 1
                && let Some(cut) = state.boundary(&batch)?
            {
                state.held.extend((cut > 0).then(|| batch.slice(0, cut)));
                self.ahead = Some(batch.slice(cut, batch.num_rows() - cut));
                return Ok(true);
            }
            (rows, len_bytes) = (rows + batch.num_rows(), len_bytes + size(&batch).1);
            state.held.push(batch);
            let kept = state.held[0].num_rows();
            if u32::try_from(rows + 1).is_err() {
                return resources_err!(
                    "a window needs more than 4,000 million rows of a partition at once"
                );
            }
            // Any operator has a few batches in hand.
            let room = self.reservation.try_resize(if rows > 4 * self.batch_rows {
                len_bytes
            } else {
                0
            });
            match room {
                Err(refusal) if 4 * kept > 3 * rows && kept > 4 * self.batch_rows => {
                    return Err(refusal);
                }
                Ok(()) if rows < self.least_rows.max(2 * kept) => {}
                _ => return Ok(false),
            }
        }
        self.has_ended = true;
        Ok(true)
    }

    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        let mut next = self.ahead.take();
        while next.as_ref().is_none_or(|batch| batch.num_rows() == 0) {
            next = self.input.try_next().await?;
            if next.is_none() {
                break;
            }
        }
        Ok(next)
    }
}

struct WindowState {
    /// Of the input.
    schema: SchemaRef,
    window: Arc<WindowSpec>,
    held: Vec<RecordBatch>,
    earlier: PartitionCarry,
}

/// What is known of the first partition that is held, from earlier chunks.
#[derive(Default)]
struct PartitionCarry {
    /// The held rows that have gone out.
    done: usize,
    passed: RankCarry,
    /// Empty, or for each call what stands in for the first row.
    carries: Vec<Option<Carry>>,
}

/// A call's result for a partition's rows up to some row.
enum Carry {
    Value(ArrayRef),
    Totals(FrameTotals),
}

impl WindowState {
    /// A row of `batch` that starts a partition: the first if rows are held, and otherwise the last but for row 0.
    fn boundary(&self, batch: &RecordBatch) -> Result<Option<usize>> {
        let key = |batch: &RecordBatch, row: usize| {
            let columns = self.window.keys.partition.iter().map(|key| key.column);
            let value = |column| {
                decode(
                    &batch.column(column).slice(row, 1),
                    self.schema.field(column).data_type(),
                )
            };
            columns.map(value).collect::<Result<Vec<_>>>()
        };
        let (held, len) = (self.held.last(), batch.num_rows());
        let known = held.unwrap_or(batch);
        let known = key(known, known.num_rows() - 1)?;
        let (mut low, mut high) = (0, len);
        while low < high {
            let middle = (low + high) / 2;
            match (key(batch, middle)? == known) == held.is_some() {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        Ok((low < len && (low > 0 || held.is_some())).then_some(low))
    }

    /// The results that the held rows settle.
    fn advance(&mut self, lease: &mut DeviceLease, is_whole: bool) -> Result<Option<RecordBatch>> {
        let (held, window) = (std::mem::take(&mut self.held), &*self.window);
        if held.is_empty() {
            return Ok(None);
        }
        let batch = concat_batches(held, &self.schema)?;
        let mut chunk = WindowChunk::new(batch, &self.schema, &window.keys)?;
        let open = (!is_whole).then(|| chunk.split_off_last()).flatten();
        let is_whole = is_whole || open.is_some();
        if !is_whole && window.calls.iter().any(WindowCall::waits_for_end) {
            self.held.push(chunk.batch);
            return Ok(None);
        }
        let mut frames = Vec::new();
        for (index, call) in window.calls.iter().enumerate() {
            let same = window.calls[..index]
                .iter()
                .position(|other| other.frame == call.frame);
            frames.push(match same {
                Some(other) => Arc::clone(&frames[other]),
                None => Arc::new(chunk.frames(&call.frame)?),
            });
        }
        let earlier = std::mem::take(&mut self.earlier);
        let mut contexts = Vec::new();
        for (index, (call, frames)) in window.calls.iter().zip(&frames).enumerate() {
            let carry = earlier.carries.get(index).and_then(Option::as_ref);
            let ty = window
                .schema
                .field(window.passed_columns() + index)
                .data_type();
            contexts.push(CallContext::new(lease, call, ty, &chunk, frames, carry)?);
        }
        let mut ready = chunk.len();
        if is_whole {
            self.held.extend(open);
        } else {
            ready = contexts
                .iter()
                .map(CallContext::settled_rows)
                .fold(ready - 1, usize::min)
                .max(earlier.done);
            let key = window
                .keys
                .order
                .first()
                .map(|key| self.schema.field(key.column).data_type());
            let mut first = contexts
                .iter()
                .map(|context| context.first_needed(ready, key))
                .fold(ready, usize::min);
            let mut passed = earlier.passed;
            if window.calls.iter().any(WindowCall::uses_peers) {
                let (peers, before) = (chunk.peers()?, chunk.peers()?.around(first));
                (first, passed.peers) = (peers.0[before] as usize, passed.peers + before as u64);
            }
            passed.rows += first as u64;
            self.held
                .push(chunk.batch.slice(first, chunk.len() - first));
            self.earlier = PartitionCarry {
                done: ready - first,
                passed,
                carries: contexts
                    .iter()
                    .map(|context| context.carry(lease, first))
                    .collect::<Result<_>>()?,
            };
        }
        lease.rows = ready - earlier.done;
        if lease.rows == 0 {
            return Ok(None);
        }
        let mut columns = chunk.batch.columns()[..window.passed_columns()].to_vec();
        for context in &contexts {
            columns.push(match &context.call.function {
                WindowFunction::Ranking(ranking) => {
                    ranking.evaluate(lease, &chunk, earlier.passed)?
                }
                _ => context.evaluate(lease, context.frames)?,
            });
        }
        Ok(Some(
            encoded::batch(columns, chunk.len())?.slice(earlier.done, lease.rows),
        ))
    }
}

/// One call on one chunk.
struct CallContext<'a> {
    call: &'a WindowCall,
    ty: &'a DataType,
    frames: &'a Frames,
    values: Option<ArrayRef>,
    first: Option<&'a FrameTotals>,
    candidates: Option<CountedRows>,
}

impl<'a> CallContext<'a> {
    fn new(
        lease: &mut DeviceLease,
        call: &'a WindowCall,
        ty: &'a DataType,
        chunk: &WindowChunk<'_>,
        frames: &'a Frames,
        carry: Option<&'a Carry>,
    ) -> Result<Self> {
        let mut values = call
            .argument
            .map(|column| chunk.column(column))
            .transpose()?;
        let (mut first, mut candidates) = (None, None);
        match (carry, &mut values) {
            (Some(Carry::Value(value)), Some(values)) => {
                *values = concat(&[value, &values.slice(1, values.len() - 1)])?;
            }
            (Some(Carry::Totals(totals)), _) => first = Some(totals),
            _ => {}
        }
        if let (WindowFunction::Value(value_function), Some(values)) = (&call.function, &values) {
            candidates = Some(value_function.candidates(lease, values)?);
        }
        Ok(Self {
            call,
            ty,
            frames,
            values,
            first,
            candidates,
        })
    }

    fn len(&self) -> usize {
        self.frames.starts().len()
    }

    fn totals(
        &self,
        lease: &mut DeviceLease,
        aggregate: WindowAggregate,
        frames: &Frames,
    ) -> Result<FrameTotals> {
        let input = AggregateInput {
            values: self.values.as_ref(),
            rows: self.len(),
            first: self.first,
        };
        aggregate.totals(lease, &input, frames)
    }

    /// For any call but a ranking.
    fn evaluate(&self, lease: &mut DeviceLease, frames: &Frames) -> Result<ArrayRef> {
        match (&self.call.function, &self.values, &self.candidates) {
            (WindowFunction::Value(value_function), Some(values), Some(candidates)) => {
                value_function.evaluate(lease, values, candidates, frames)
            }
            (WindowFunction::Aggregate(WindowAggregate::Extreme { is_max }), Some(values), _) => {
                extremes(lease, values, *is_max, frames)
            }
            (WindowFunction::Aggregate(aggregate), values, _) => {
                let of = values.as_ref().map(|values| values.data_type());
                aggregate.finish(self.totals(lease, *aggregate, frames)?, of, self.ty)
            }
            _ => unreachable!("a ranking has no frames, and a value function has values"),
        }
    }

    /// The rows at the start of a partition whose results no later row can change.
    fn settled_rows(&self) -> usize {
        let closed = self
            .frames
            .ends()
            .partition_point(|&end| (end as usize) < self.len());
        let is_settled = |frame: &_| {
            self.candidates
                .as_ref()
                .is_some_and(|c| c.is_settled(Clone::clone(frame)))
        };
        closed
            + self
                .frames
                .iter()
                .skip(closed)
                .take_while(is_settled)
                .count()
    }

    /// Whether all frames start with the partition, and one row can stand in for many.
    fn carries(&self) -> bool {
        let is_summed_up = !matches!(&self.call.function, WindowFunction::Value(value_function) if value_function.nth != 1);
        is_summed_up && self.call.frame.start_bound.is_unbounded()
    }

    /// The first row that the results from `row` on depend on. `key` is the type of the first key of the order.
    fn first_needed(&self, row: usize, key: Option<&DataType>) -> usize {
        let frame = self.frames.starts()[row] as usize..self.frames.ends()[row] as usize;
        match (&self.call.function, &self.candidates) {
            _ if key.is_some_and(|key| !is_steady(&self.call.frame, key)) => 0,
            _ if self.carries() => frame.end.saturating_sub(1),
            (WindowFunction::Value(value_function), Some(candidates)) if value_function.nth < 0 => {
                candidates.earliest(frame)
            }
            _ => frame.start,
        }
    }

    /// What is to stand in for `row`, once those before it are dropped.
    fn carry(&self, lease: &mut DeviceLease, row: usize) -> Result<Option<Carry>> {
        let so_far = Frames::new(vec![0], vec![row as u32 + 1]);
        Ok(match self.call.function {
            _ if !self.carries() => None,
            WindowFunction::Value(_)
            | WindowFunction::Aggregate(WindowAggregate::Extreme { .. }) => {
                Some(Carry::Value(self.evaluate(lease, &so_far)?))
            }
            WindowFunction::Aggregate(aggregate) => {
                Some(Carry::Totals(self.totals(lease, aggregate, &so_far)?))
            }
            WindowFunction::Ranking(_) => None,
        })
    }
}
