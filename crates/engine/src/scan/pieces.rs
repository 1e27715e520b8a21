//! [`PiecesExec`], which deals one stream out to partitions of consecutive rows.
//!
//! A text file has no place where a second reader could start. Its chunks are decoded on all threads and come as one stream. As
//! morsels, they go through the operators above on all threads too.

use std::fmt;
use std::sync::{Arc, Mutex};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use futures::stream::Fuse;
use futures::{FutureExt, StreamExt};
use manylane_common::batch::batch_bytes;
use manylane_common::memory::share_of_limit;
use manylane_common::{ExprRef, Plan, lock};
use tokio::sync::oneshot;

/// A partition reads so many bytes ahead of the operators above it, so that the next can start. Under a limit on memory,
/// all threads together read an eighth of that.
const AHEAD_BYTES: usize = 16 << 20;

/// The input, and the rows that have been read of it.
type Rest = (Fuse<SendableRecordBatchStream>, usize);

/// Where a partition gets the rest of the input from, and where it leaves that. The first and the last lack one.
type Links = (
    Option<oneshot::Receiver<Rest>>,
    Option<oneshot::Sender<Rest>>,
);

/// Each of its partitions waits until the one before has read its rows. If that is dropped first, as by an error or a
/// limit, those after it have none.
pub(crate) struct PiecesExec {
    input: Plan,
    piece_rows: usize,
    properties: Arc<PlanProperties>,
    links: Mutex<Vec<Option<Links>>>,
}

impl PiecesExec {
    /// The one partition of `input` in `count` pieces of about `piece_rows`. The last has all that is left.
    pub(crate) fn new(input: Plan, count: usize, piece_rows: usize) -> Self {
        let mut earlier = None;
        let links = (1..=count).map(|number| {
            let (next, later) = (number < count).then(oneshot::channel).unzip();
            Some((std::mem::replace(&mut earlier, later), next))
        });
        let properties = PlanProperties::clone(input.properties());
        Self {
            properties: Arc::new(
                properties.with_partitioning(Partitioning::UnknownPartitioning(count)),
            ),
            links: Mutex::new(links.collect()),
            input,
            piece_rows,
        }
    }
}

struct Piece {
    /// Absent once it has been handed on.
    rest: Option<Rest>,
    next: Option<oneshot::Sender<Rest>>,
    /// The rows of the input up to its end.
    end: usize,
    ahead_bytes: usize,
}

impl Piece {
    /// Its next batches.
    async fn read(&mut self) -> Option<Vec<Result<RecordBatch>>> {
        let ((mut input, mut rows), mut batches, mut len_bytes) =
            (self.rest.take()?, Vec::new(), 0);
        while (rows < self.end || self.next.is_none())
            && let Some(batch) = input.next().await
        {
            let size = batch
                .as_ref()
                .ok()
                .map(|it| (it.num_rows(), batch_bytes(it)));
            batches.push(batch);
            let Some(size) = size else {
                return Some(batches);
            };
            (rows, len_bytes) = (rows + size.0, len_bytes + size.1);
            if len_bytes >= self.ahead_bytes {
                self.rest = Some((input, rows));
                return Some(batches);
            }
        }
        // The next may have been dropped.
        let _ = self.next.take().map(|next| next.send((input, rows)));
        Some(batches)
    }
}

impl fmt::Debug for PiecesExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl DisplayAs for PiecesExec {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PiecesExec: rows={}", self.piece_rows)
    }
}

impl ExecutionPlan for PiecesExec {
    fn name(&self) -> &str {
        "PiecesExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        let count = self.properties.partitioning.partition_count();
        Ok(Arc::new(Self::new(
            children.swap_remove(0),
            count,
            self.piece_rows,
        )))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let links = lock(&self.links)[partition].take();
        let (earlier, next) =
            links.ok_or_else(|| internal_datafusion_err!("a piece is read once"))?;
        let ahead_bytes =
            share_of_limit(&context, 8 * context.session_config().target_partitions())
                .min(AHEAD_BYTES);
        let rest = match earlier {
            Some(earlier) => earlier.map(Result::ok).boxed(),
            None => {
                futures::future::ready(Some((self.input.execute(0, context)?.fuse(), 0))).boxed()
            }
        };
        let end = (partition + 1) * self.piece_rows;
        let read =
            |mut piece: Piece| async { Some((futures::stream::iter(piece.read().await?), piece)) };
        let batches = rest.map(move |rest| {
            futures::stream::unfold(
                Piece {
                    rest,
                    next,
                    end,
                    ahead_bytes,
                },
                read,
            )
            .flatten()
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches.flatten_stream(),
        )))
    }
}
