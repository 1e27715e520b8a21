//! Feeds a training job: a query's rows as shuffled batches of tensors, computed ahead in bounded memory.
//!
//! ```
//! use futures::TryStreamExt;
//! use manylane::loader::{Batching, Loader};
//!
//! # #[tokio::main]
//! # async fn main() -> datafusion::error::Result<()> {
//! let session = manylane::Session::new(manylane::Options::default())?;
//! let statement = manylane::statements("SELECT sin(value) AS x FROM range(250)").next().unwrap()?;
//! let mut batching = Batching::new(100);
//! batching.shuffle_rows = 1000;
//! let loader = Loader::new(session.query(statement).await?, batching).await?;
//! let blocks: Vec<_> = loader.epoch(0, 0).await?.try_collect().await?;
//! let sizes: Vec<usize> = blocks.iter().flatten().map(|batch| batch[0].rows()).collect();
//! assert_eq!(sizes, [100, 100, 50]);
//! # Ok(())
//! # }
//! ```
//!
//! The order of the rows follows from the data, the [`Batching`] and the epoch alone. Saved positions rely on it, so
//! it must never change.
//!
//! | Module | Job |
//! |---|---|
//! | `splits` | Cuts the query into *splits*: parts that run alone, such as row groups |
//! | `prefetch` | Runs a split ahead of its use, and times it |
//! | `layout` | Turns its columns into chunks of tensor rows |
//! | `shuffle` | Interleaves a few splits, and shuffles their rows in windows |
//! | `tensor` | Gathers batches, and uploads them |

mod layout;
mod prefetch;
mod shuffle;
mod splits;
mod tensor;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, config_err};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use manylane_common::lock;
use manylane_common::task::{ahead, blocking, spawn};
use manylane_engine::{DeviceName, Usage, device_error};
use manylane_gpu::{Api, Uploader};
use tokio::sync::OnceCell;

use crate::session::query::Query;
use layout::TensorLayout;
use prefetch::RowRange;
use shuffle::{Shuffler, SplitMix64};
use splits::Splits;
use tensor::on_host;
pub use tensor::{Element, Tensor};

/// Batches are made and handed over in blocks of about this size, but of no more than so many.
const BLOCK_BYTES: usize = 2 << 20;
const MAX_BLOCK_BATCHES: usize = 64;

/// The blocks that are being gathered, and as many that wait for the consumer.
const BLOCKS_AHEAD: usize = 4;

/// The most rows in a batch or a window.
const MAX_ROWS: usize = 1 << 30;

/// One tensor for each of [`Loader::names`].
pub type Batch = Vec<Tensor>;

/// How rows become batches.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batching {
    /// The rows in a batch.
    pub rows: usize,
    /// Whether a last batch with fewer is left out.
    pub drops_last: bool,
    /// The rows that are shuffled together, which is rounded up to whole batches. With 0 the order is the query's.
    pub shuffle_rows: usize,
    /// It must be the same for all shards.
    pub seed: u64,
    /// Which shard to give, counted from 0, and of how many. Their rows differ in number by at most one.
    pub shard: (usize, usize),
    /// Whether to leave out the rows that would make one shard longer than another.
    pub is_equal: bool,
    /// The name and the columns of each matrix. Any other column is a tensor of its own.
    pub matrices: Vec<(String, Vec<String>)>,
    /// The bits of a matrix's floats: 16, 32 or 64.
    pub float_bits: u8,
    /// What stands for NULL, which is otherwise an error.
    pub fill: Option<f64>,
    /// The same for single columns.
    pub fills: Vec<(String, f64)>,
    /// Where the tensors lie: on the CPU, or on a CUDA device.
    pub device: DeviceName,
}

impl Batching {
    /// Batches of so many rows, in the query's order.
    pub fn new(rows: usize) -> Self {
        Self {
            rows,
            drops_last: false,
            shuffle_rows: 0,
            seed: 0,
            shard: (0, 1),
            is_equal: false,
            matrices: Vec::new(),
            float_bits: 32,
            fill: None,
            fills: Vec::new(),
            device: DeviceName::CPU,
        }
    }

    fn check(&self) -> Result<()> {
        let (shard, shards) = self.shard;
        match self.device.0.gpu() {
            _ if !(1..=MAX_ROWS).contains(&self.rows) => {
                config_err!("a batch has from 1 to {MAX_ROWS} rows")
            }
            _ if self.shuffle_rows > MAX_ROWS => {
                config_err!("a shuffle takes at most {MAX_ROWS} rows")
            }
            _ if shard >= shards => {
                config_err!("there is no shard {shard} of {shards}; they count from 0")
            }
            _ if ![16, 32, 64].contains(&self.float_bits) => {
                config_err!("a matrix has floats of 16, 32 or 64 bits")
            }
            Some((Api::OpenCl, _)) => config_err!(
                "tensors can lie on cpu or cuda[:N], and not on {}",
                self.device
            ),
            _ => Ok(()),
        }
    }
}

/// What a loader's stages have taken so far, summed over threads.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Work {
    /// Reading and decoding.
    pub read: Duration,
    /// The query's operators.
    pub transform: Duration,
    /// Filling NULLs and stacking matrices.
    pub stack: Duration,
    /// Shuffling, and gathering batches.
    pub shuffle: Duration,
    /// Copying to a GPU.
    pub upload: Duration,
    /// What the devices did for the parts of the query that have ended.
    pub usage: Usage,
}

/// A query's rows as batches, for any number of epochs. Its files are listed once, when it is made.
#[derive(Clone)]
pub struct Loader(Arc<LoaderState>);

struct LoaderState {
    batching: Batching,
    splits: Splits,
    layout: TensorLayout,
    /// The rows that each split gives.
    counts: OnceCell<Vec<usize>>,
    uploader: Option<Mutex<Uploader>>,
    reservation: MemoryReservation,
    work: Mutex<Work>,
}

impl LoaderState {
    fn time<T>(&self, stage: fn(&mut Work) -> &mut Duration, work: impl FnOnce() -> T) -> T {
        let (started, result) = (Instant::now(), work());
        *stage(&mut lock(&self.work)) += started.elapsed();
        result
    }
}

impl Loader {
    /// Plans the work, and reads no rows.
    pub fn new(mut query: Query, batching: Batching) -> BoxFuture<'static, Result<Self>> {
        Box::pin(async move {
            batching.check()?;
            let mut layout = TensorLayout::new(query.schema(), &batching)?;
            let doubles = layout.stacked_doubles();
            if batching.float_bits == 32 && !doubles.is_empty() {
                // The kernel then writes half as much.
                query = query.cast(&doubles, &DataType::Float32)?;
                layout = TensorLayout::new(query.schema(), &batching)?;
            }
            let splits = Splits::new(&query).await?;
            if batching.shard.1 > 1 {
                splits.check_repeatable()?;
            }
            let device = batching.device.0.gpu();
            let open = move || {
                device
                    .map(|(_, index)| Uploader::open(index))
                    .transpose()
                    .map_err(device_error)
            };
            let uploader = match device {
                Some(_) => blocking(open).await?.map(Mutex::new),
                None => None,
            };
            let pool = &query.state.runtime_env().memory_pool;
            Ok(Self(Arc::new(LoaderState {
                batching,
                splits,
                layout,
                counts: OnceCell::new(),
                uploader,
                reservation: MemoryConsumer::new("the loader's window").register(pool),
                work: Mutex::default(),
            })))
        })
    }

    /// The names of a batch's tensors: the matrices, and then the other columns.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.layout.outputs.iter().map(|output| &*output.name)
    }

    /// A hash of the sizes of the row groups or other parts that the query is cut into. A position in an epoch means nothing once it has changed.
    pub fn fingerprint(&self) -> u64 {
        self.0.splits.fingerprint()
    }

    /// What it has done so far.
    pub fn work(&self) -> Work {
        lock(&self.0.work).clone()
    }

    async fn counts(&self) -> Result<&Vec<usize>> {
        self.0
            .counts
            .get_or_try_init(|| self.0.splits.count())
            .await
    }

    /// Where this shard lies among `total` rows, as its first row and its length.
    fn share(&self, total: usize) -> (usize, usize) {
        let Batching {
            shard: (shard, shards),
            is_equal,
            ..
        } = self.0.batching;
        let (each, spare) = (total / shards, if is_equal { 0 } else { total % shards });
        (
            shard * each + shard.min(spare),
            each + usize::from(shard < spare),
        )
    }

    /// The batches in an epoch. If the query filters, the first call runs its filters.
    pub fn count(&self) -> BoxFuture<'_, Result<usize>> {
        Box::pin(async move {
            let (_, rows) = self.share(self.counts().await?.iter().sum());
            Ok(match &self.0.batching {
                batching if batching.drops_last => rows / batching.rows,
                batching => rows.div_ceil(batching.rows),
            })
        })
    }

    /// The parts of splits that make up this shard, in the order in which they are begun.
    async fn ranges(&self, epoch: u64, resumes: bool) -> Result<Vec<RowRange>> {
        let LoaderState {
            batching, splits, ..
        } = &*self.0;
        let mut order: Vec<usize> = (0..splits.len()).collect();
        if batching.shuffle_rows > 0 {
            SplitMix64::new(&[batching.seed, epoch]).shuffle(&mut order);
        }
        if resumes {
            splits.check_repeatable()?;
        }
        let needs_counts = match splits.is_divided() {
            true => resumes || batching.shard.1 > 1,
            false => batching.is_equal && batching.shard.1 > 1,
        };
        if !needs_counts {
            return Ok(order.into_iter().map(RowRange::whole).collect());
        }
        let counts = self.counts().await?;
        let (first, mut left) = self.share(counts.iter().sum());
        // A query that is one split deals its rows round robin, so that no shard waits for those before it.
        let mut before = if splits.is_divided() { first } else { 0 };
        let range = |split: usize| {
            let skip = before.min(counts[split]);
            let rows = left.min(counts[split] - skip);
            (before, left) = (before - skip, left - rows);
            // Empty splits keep their places, as they do where they have not been counted.
            (rows > 0 || batching.shard.1 == 1).then_some(RowRange {
                split,
                skip,
                rows: Some(rows),
            })
        };
        Ok(order.into_iter().filter_map(range).collect())
    }

    /// Starts an epoch on the current runtime, from the batch `first` on. The batches come in blocks. Any thread may
    /// poll them, and dropping them ends the work.
    pub fn epoch(
        &self,
        epoch: u64,
        first: usize,
    ) -> BoxFuture<'_, Result<BoxStream<'static, Result<Vec<Batch>>>>> {
        Box::pin(async move {
            let LoaderState {
                batching, layout, ..
            } = &*self.0;
            let batch_bytes = batching.rows.saturating_mul(layout.row_bytes());
            let block_rows =
                batching.rows * (BLOCK_BYTES / batch_bytes).clamp(1, MAX_BLOCK_BATCHES);
            let window_rows = match batching.shuffle_rows {
                0 => block_rows,
                rows => rows.next_multiple_of(batching.rows),
            };
            let shuffler = Shuffler::new(self.0.clone(), self.ranges(epoch, first > 0).await?);
            let windows = shuffler.windows(epoch, window_rows, first.saturating_mul(batching.rows));
            let shared = self.0.clone();
            let blocks = ahead(windows, 1).map_ok(move |window| {
                let (shared, starts) =
                    (shared.clone(), (0..window.picks.len()).step_by(block_rows));
                futures::stream::iter(starts).map(move |start| {
                    let (shared, window) = (shared.clone(), window.clone());
                    let rows = start..window.picks.len().min(start + block_rows);
                    Ok(spawn(async move {
                        let block = shared.time(
                            |work| &mut work.shuffle,
                            || tensor::gather(&shared, &window, rows),
                        );
                        match shared.uploader {
                            Some(_) => blocking(move || tensor::upload(&shared, &block)).await,
                            None => Ok(on_host(&shared, block)),
                        }
                    }))
                })
            });
            Ok(ahead(
                blocks.try_flatten().try_buffered(BLOCKS_AHEAD).boxed(),
                BLOCKS_AHEAD,
            ))
        })
    }
}

impl std::fmt::Debug for Loader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Loader").field(&self.0.batching).finish()
    }
}
