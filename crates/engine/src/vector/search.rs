//! One run of a similarity join.
//!
//! The queries are cut into blocks of up to 1,024, and the items into pieces. A task takes one of each. A
//! device runs the candidate [`Prefilter`]: it gives one bit for each pair that could beat the query's `k`th
//! best so far, allowing for the worst rounding. The host measures those pairs exactly. Pieces start small
//! and grow with the items seen, so each query has about `k` pairs measured whenever those double.

use std::sync::Arc;

use datafusion::arrow::array::{Float64Array, Int64Array, RecordBatch};
use datafusion::common::{Result, exec_err};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_plan::ExecutionPlanProperties;
use futures::stream::{BoxStream, FuturesUnordered, select_all};
use futures::{StreamExt, TryStreamExt};
use manylane_common::Plan;
use manylane_common::batch::record_batch;
use manylane_common::memory::hold_all;
use manylane_common::task::ahead;
use manylane_cpu::Cpu;
use manylane_kernel::Cost;
use manylane_kernel::vector::{List, Metric, NO_ANGLE, Prefilter, VectorRows};
use manylane_lower::VectorColumn;
use manylane_placement::Placement;

use super::best::{BestItems, ScoredPair, prune};
use super::nearest::{ColumnOrigin, SimilarityJoin};
use super::payload::{Payload, fetch};
use super::scheduler::{VectorScheduler, WorkDone};
use super::{InputRows, read_partition};
use crate::device::pool::{DeviceLease, DevicePool};
use crate::metrics::DeviceMetrics;
use crate::plan::estimated_rows;

/// The most queries in a block, and the most numbers.
const BLOCK_QUERIES: usize = 1024;
const BLOCK_NUMBERS: usize = 1 << 20;

/// The most multiplications in a task, which one core does in about 50 ms, and the most pairs.
const TASK_PRODUCTS: usize = 1 << 32;
const TASK_PAIRS: usize = 1 << 24;

/// The fewest items in a piece.
const FIRST_ITEMS: usize = 16;

/// An item's position has its partition above so many bits.
const PARTITION_BITS: u32 = 44;

pub(super) struct Search {
    pub join: Arc<SimilarityJoin>,
    pub inputs: [Plan; 2],
    pub placement: Placement,
    pub device_metrics: Arc<DeviceMetrics>,
    pub pool: DevicePool,
}

/// The queries that have a vector, in their order.
struct Queries {
    batches: Vec<RecordBatch>,
    vectors: Vec<VectorColumn>,
    /// The batch and the row of each.
    places: Vec<(usize, usize)>,
    /// Of every vector.
    len: usize,
}

/// Consecutive queries, as the prefilter takes them.
struct QueryBlock {
    first: usize,
    numbers: Vec<f32>,
    squares: Vec<f64>,
}

fn vectors_of(batch: &RecordBatch) -> Result<VectorColumn> {
    Ok(VectorColumn::new(batch.column(batch.num_columns() - 1))?.only_complete())
}

impl Queries {
    fn new(batches: Vec<RecordBatch>) -> Result<Self> {
        let vectors = batches.iter().map(vectors_of).collect::<Result<Vec<_>>>()?;
        let of_batch = |(batch, all): (usize, &VectorColumn)| {
            Vec::from_iter(
                (0..all.lists().rows())
                    .filter(|&row| !all.is_null(row))
                    .map(|row| (batch, row)),
            )
        };
        let places: Vec<_> = vectors.iter().enumerate().flat_map(of_batch).collect();
        let mut lens = places
            .iter()
            .map(|&(batch, row)| vectors[batch].len_of(row));
        let len = lens.next().unwrap_or(1);
        match lens.find(|&other| other != len) {
            Some(other) => exec_err!(
                "nearest needs vectors of one length, and its queries have {len} and {other} numbers"
            ),
            None if len == 0 => {
                exec_err!("nearest needs vectors with numbers, and its queries are empty lists")
            }
            None => Ok(Self {
                batches,
                vectors,
                places,
                len,
            }),
        }
    }

    fn vector(&self, query: usize) -> List<'_> {
        let (batch, row) = self.places[query];
        self.vectors[batch].lists().get(row)
    }

    fn query_block(&self, metric: Metric, queries: std::ops::Range<usize>) -> QueryBlock {
        let mut numbers = Vec::with_capacity(queries.len() * self.len);
        QueryBlock {
            first: queries.start,
            squares: queries
                .map(|query| Prefilter::prepare(metric, self.vector(query), &mut numbers))
                .collect(),
            numbers,
        }
    }
}

/// One block of queries and one piece of the items.
struct SearchTask {
    join: Arc<SimilarityJoin>,
    cpu: Cpu,
    queries: Arc<Queries>,
    query_block: Arc<QueryBlock>,
    limits: Vec<f64>,
    items: InputRows,
}

impl SearchTask {
    /// The pairs that may be among the best, with at most `k` for each query.
    fn run(mut self, lease: &mut DeviceLease, work_done: &mut WorkDone) -> Result<Vec<ScoredPair>> {
        let (SimilarityJoin { k, metric, .. }, len, vectors) = (
            &*self.join,
            self.queries.len,
            vectors_of(&self.items.batch)?,
        );
        let (lists, count, column) = (
            vectors.lists(),
            self.limits.len(),
            self.items.batch.num_columns() - 1,
        );
        if let Some(row) =
            (0..lists.rows()).find(|&row| !vectors.is_null(row) && vectors.len_of(row) != len)
        {
            let other = vectors.len_of(row);
            return exec_err!(
                "nearest needs vectors of one length, and has a query of {len} numbers and an item of {other}"
            );
        }
        let prefilter = Prefilter {
            metric: *metric,
            queries: &self.query_block.numbers,
            squares: &self.query_block.squares,
            limits: &self.limits,
        };
        let (rows, item_bytes) = (lists.rows() as f64, prefilter.item_bytes());
        let cost = Cost {
            input_bytes: rows * (len * lists.element().len_bytes()) as f64,
            output_bytes: rows * item_bytes as f64,
            simple: rows * (len * count) as f64,
            ..Cost::default()
        };
        let stored = self.items.stored(column, lists.element());
        let kept = work_done.call(lease, cost, stored, |device, copy, stats| {
            device.prefilter(VectorRows { lists, len, copy }, prefilter, stats)
        })?;

        // A query or an item that has no score with anything is not measured.
        let has_scores =
            |squares: f64| !(squares.is_nan() || *metric == Metric::Cosine && squares == 0.0);
        let is_live = |row: usize| {
            !vectors.is_null(row)
                && (*metric != Metric::Cosine || lists.get(row).iter().any(|x| x * x != 0.0))
        };
        let (mut found, mut due) = (Vec::new(), 1 << 16);
        for (block, kept) in kept.chunks(item_bytes * FIRST_ITEMS).enumerate() {
            let rows = (block * FIRST_ITEMS..).zip(kept.chunks(item_bytes));
            let rows = rows.filter(|&(row, bits)| {
                bits.iter().fold(0, |any, byte| any | byte) != 0 && is_live(row)
            });
            let pairs =
                rows.flat_map(|(row, bits)| set_bits(bits, count).map(move |query| (query, row)));
            let pairs = pairs.filter(|&(query, _)| has_scores(self.query_block.squares[query]));
            let pairs = pairs.map(|(query, row)| {
                (
                    (query, row),
                    [
                        self.queries.vector(self.query_block.first + query),
                        lists.get(row),
                    ],
                )
            });
            self.cpu.measure(*metric, pairs, |(query, row), score| {
                let cost = metric.cost(score);
                if cost <= self.limits[query] && (*metric != Metric::Cosine || score != NO_ANGLE) {
                    found.push(ScoredPair {
                        query: query as u32,
                        row: row as u32,
                        cost,
                    });
                }
            });
            if found.len() > due {
                prune(&mut found, *k, &mut self.limits);
                due = due.max(2 * found.len());
            }
        }
        prune(&mut found, *k, &mut self.limits);
        Ok(found)
    }
}

fn set_bits(bits: &[u8], count: usize) -> impl Iterator<Item = usize> {
    datafusion::arrow::util::bit_iterator::BitIndexIterator::new(bits, 0, count)
}

impl Search {
    pub(super) async fn run(self) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send> {
        let (join, context) = (&self.join, &self.join.context);
        let threads = context.session_config().target_partitions();
        let held =
            Arc::new(MemoryConsumer::new("the queries of nearest").register(context.memory_pool()));
        let queries = Arc::new(Queries::new(
            hold_all(&self.inputs[0], context, &held).await?,
        )?);
        let count = queries.places.len();
        held.try_grow(count * (4 * queries.len + 64))?;
        let block_queries = count
            .div_ceil(
                count
                    .div_ceil((BLOCK_NUMBERS / queries.len).clamp(1, BLOCK_QUERIES))
                    .max(1),
            )
            .max(1);
        let (own, metric) = (queries.clone(), join.metric);
        let query_blocks = self.pool.on_cpu().map(
            (0..count).step_by(block_queries).collect(),
            threads,
            move |_, first| {
                Ok(Arc::new(own.query_block(
                    metric,
                    first..count.min(first + block_queries),
                )))
            },
        );
        let query_blocks: Vec<Arc<QueryBlock>> = query_blocks.try_collect().await?;

        let found = MemoryConsumer::new("the matches of nearest").register(context.memory_pool());
        let (mut best, mut payload) = (BestItems::new(count, join.k), Payload::default());
        let all_rows = estimated_rows(&self.inputs[1]).map(|rows| rows * query_blocks.len());
        let scheduler =
            VectorScheduler::new(&self.placement, &self.device_metrics, threads, all_rows);
        let most_items = (TASK_PRODUCTS / queries.len).min(TASK_PAIRS) / block_queries;
        let (mut items, mut tasks, mut seen) = (self.items(count > 0)?, FuturesUnordered::new(), 0);
        let mut settle = |best: &mut BestItems,
                          (first, position, piece, pairs): (
            usize,
            u64,
            InputRows,
            Vec<ScoredPair>,
        )| {
            let columns = piece.batch.columns();
            let rows = best.admit(first, position, &pairs, payload.next_batch());
            payload.add(&columns[..columns.len() - 1], rows, best)?;
            found
                .try_resize(best.len_bytes() + payload.len_bytes())
                .map(|()| piece.batch.num_rows())
        };
        while let Some((position, whole)) = items.try_next().await? {
            let (rows, mut start) = (whole.batch.num_rows(), 0);
            while start < rows {
                let end =
                    rows.min(start + (seen / query_blocks.len()).min(most_items).max(FIRST_ITEMS));
                for query_block in &query_blocks {
                    while tasks.len() >= 2 * threads
                        && let Some(ended) = tasks.try_next().await?
                    {
                        seen += settle(&mut best, ended)?;
                    }
                    let (piece, first, position) = (
                        whole.slice(start..end),
                        query_block.first,
                        position + start as u64,
                    );
                    let task = SearchTask {
                        join: join.clone(),
                        cpu: self.placement.cpu,
                        queries: queries.clone(),
                        query_block: query_block.clone(),
                        limits: best.limits(first..first + query_block.squares.len()),
                        items: piece.clone(),
                    };
                    tasks.push(scheduler.start(
                        &self.pool,
                        end - start,
                        move |lease, work_done| {
                            // An item counts once, however many blocks of queries there are.
                            lease.rows *= usize::from(first == 0);
                            Ok((first, position, piece, task.run(lease, work_done)?))
                        },
                    ));
                }
                start = end;
            }
        }
        while let Some(ended) = tasks.try_next().await? {
            settle(&mut best, ended)?;
        }
        Ok(results(
            join.clone(),
            queries,
            best,
            payload,
            [held, Arc::new(found)],
        ))
    }

    /// The items as they come from all partitions, each batch with the position of its first row.
    fn items(&self, are_wanted: bool) -> Result<BoxStream<'static, Result<(u64, InputRows)>>> {
        let plan = &self.inputs[1];
        let partitions = (0..plan.output_partitioning().partition_count()).filter(|_| are_wanted);
        let streams = partitions.map(|partition| {
            let mut next = (partition as u64) << PARTITION_BITS;
            let numbered =
                read_partition(plan, partition, &self.join.context)?.map_ok(move |piece| {
                    let position = next;
                    next += piece.batch.num_rows() as u64;
                    (position, piece)
                });
            Ok(ahead(numbered.boxed(), 1))
        });
        Ok(select_all(streams.collect::<Result<Vec<_>>>()?).boxed())
    }
}

/// Query after query, and for each from the best item on.
fn results(
    join: Arc<SimilarityJoin>,
    queries: Arc<Queries>,
    best: BestItems,
    payload: Payload,
    reservations: [Arc<MemoryReservation>; 2],
) -> impl Iterator<Item = Result<RecordBatch>> + Send {
    let (mut matches, batch_rows) = (
        best.into_matches(),
        join.context.session_config().batch_size(),
    );
    std::iter::from_fn(move || {
        let _held = &reservations;
        let some: Vec<_> = matches.by_ref().take(batch_rows).collect();
        let column = |origin: &ColumnOrigin| match *origin {
            ColumnOrigin::Side(0, column) => {
                let places = some.iter().map(|(query, ..)| queries.places[*query]);
                fetch(|batch| queries.batches[batch].column(column), places)
            }
            ColumnOrigin::Side(_, column) => {
                payload.fetch(column, some.iter().map(|(.., item)| item.place()))
            }
            ColumnOrigin::Score => Ok(Arc::new(Float64Array::from_iter_values(
                some.iter().map(|(.., item)| join.metric.cost(item.cost)),
            )) as _),
            ColumnOrigin::Rank => Ok(Arc::new(Int64Array::from_iter_values(
                some.iter().map(|&(_, rank, _)| rank),
            )) as _),
        };
        (!some.is_empty()).then(|| {
            record_batch(
                &join.schema,
                join.origins.iter().map(column).collect::<Result<_>>()?,
                some.len(),
            )
        })
    })
}
