//! One partition's rows that may still be among the first of their groups.

use std::collections::BinaryHeap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::{Decimal128Type, Int64Type, SchemaRef};
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_expr::expressions::Column;
use manylane_common::ExprRef;
use manylane_common::batch::batch_bytes;
use manylane_common::encoding::decoded;

use super::group_ids::GroupIds;
use super::grouped::GroupTopK;
use crate::batch::encoded;
use crate::batch::kernel_columns::pack;
use crate::batch::ranks::{places, saturated_place};
use crate::upstream::unfused::correct_expr;

/// It gives up if, after so many rows, it holds more than one in so many.
const TRIAL_ROWS: usize = 1 << 20;
const LEAST_GAIN: usize = 3;

/// For no more rows than this, a sorted array is quicker than a heap.
const FEW_ROWS: usize = 8;

/// Where a row stands in its group: its key's place, and then its arrival, or zero if ties are kept.
type RowRank = (u64, u64);

const LAST: RowRank = (u64::MAX, u64::MAX);

pub(super) struct GroupCandidates {
    top: Arc<GroupTopK>,
    schema: SchemaRef,
    /// Absent once it has given up.
    numbering: Option<GroupIds>,
    /// For each group, the last rank that may still lead.
    thresholds: Vec<RowRank>,
    /// For each group, if a few rows are wanted, the ranks before its threshold. They descend.
    leaders: Vec<RowRank>,
    /// For each group, if more are wanted, the ranks up to its threshold.
    heaps: Vec<BinaryHeap<RowRank>>,
    held: Vec<HeldBatch>,
    seen_rows: usize,
    /// The rows that are held, and that were after the last pruning.
    held_rows: [usize; 2],
    held_bytes: usize,
    reservation: MemoryReservation,
}

struct HeldBatch {
    batch: RecordBatch,
    rows: Vec<(u32, RowRank)>,
}

impl GroupCandidates {
    pub(super) fn new(
        top: Arc<GroupTopK>,
        schema: SchemaRef,
        context: &TaskContext,
    ) -> Result<Self> {
        let consumer = MemoryConsumer::new("a top-k of groups").with_can_spill(true);
        Ok(Self {
            numbering: Some(GroupIds::new(&top.groups, &schema)?),
            top,
            schema,
            thresholds: Vec::new(),
            leaders: Vec::new(),
            heaps: Vec::new(),
            held: Vec::new(),
            seen_rows: 0,
            held_rows: [0; 2],
            held_bytes: 0,
            reservation: consumer.register(context.memory_pool()),
        })
    }

    /// Takes in a batch, or the end of the input, and gives the rows that go out now, in their order.
    pub(super) fn take(&mut self, batch: Option<RecordBatch>) -> Result<Vec<RecordBatch>> {
        let Some(batch) = batch else {
            return self.release();
        };
        let Some(numbering) = self.numbering.as_mut().filter(|_| batch.num_rows() > 0) else {
            return Ok(vec![batch]);
        };
        let keys = self
            .top
            .groups
            .iter()
            .map(|key| evaluate(key, &batch, &self.schema));
        let groups = numbering.number(keys.collect::<Result<_>>()?, batch.num_rows())?;
        let (count, numbering_bytes) = numbering.size();
        self.thresholds.resize(count, LAST);
        self.admit(batch, &groups)?;
        let is_due = self.held_rows[0] > 2 * self.held_rows[1] + TRIAL_ROWS / 16;
        if is_due {
            self.prune()?;
        }
        let len_bytes = self.held_bytes
            + numbering_bytes
            + 40 * count
            + 16 * self.leaders.len()
            + 64 * self.held_rows[0];
        let is_futile = is_due
            && self.seen_rows > TRIAL_ROWS
            && self.held_rows[1] * LEAST_GAIN > self.seen_rows;
        match is_futile || self.reservation.try_resize(len_bytes).is_err() {
            true => self.release(),
            false => Ok(Vec::new()),
        }
    }

    /// The place of each row's key, and the place that rows with different keys may share.
    fn places(&self, batch: &RecordBatch) -> Result<(Vec<u64>, Option<u64>)> {
        let Some(key) = &self.top.key else {
            return Ok((vec![0; batch.num_rows()], None));
        };
        let mut values = evaluate(&key.expr, batch, &self.schema)?;
        if let Some(wide) = values.as_primitive_opt::<Decimal128Type>() {
            let nearest = |digits: i128| digits.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
            values = Arc::new(wide.unary::<_, Int64Type>(nearest));
        }
        let places = places(&values, key.options).expect("the key has fixed ranks");
        Ok((places, Some(saturated_place(key.options))))
    }

    fn admit(&mut self, batch: RecordBatch, groups: &[u32]) -> Result<()> {
        let (places, saturated) = self.places(&batch)?;
        let (first, keeps_ties) = (self.seen_rows as u64 + 1, self.top.keeps_ties);
        let rank = |row: usize| match places[row] {
            place if keeps_ties || Some(place) == saturated => (place, 0),
            place => (place, first + row as u64),
        };
        let (thresholds, len, wanted) = (&mut self.thresholds[..], groups.len(), self.top.rows);
        match wanted {
            ..=FEW_ROWS => self.leaders.resize(thresholds.len() * (wanted - 1), LAST),
            _ => self.heaps.resize_with(thresholds.len(), BinaryHeap::new),
        }
        // From its better end, few rows of input that is in order pass the threshold.
        let is_rising = places[0] <= places[len - 1];
        let mut passed = Vec::new();
        for step in 0..len {
            let row = if is_rising { step } else { len - 1 - step };
            let group = groups[row] as usize;
            if places[row] > thresholds[group].0 || rank(row) > thresholds[group] {
                continue;
            }
            passed.push(row);
            thresholds[group] = match self.heaps.get_mut(group) {
                Some(heap) => push_bounded(heap, rank(row), wanted),
                None => push_sorted(
                    &mut self.leaders[group * (wanted - 1)..][..wanted - 1],
                    rank(row),
                ),
            };
        }
        self.seen_rows += len;
        passed.retain(|&row| rank(row) <= thresholds[groups[row] as usize]);
        if !is_rising {
            passed.reverse();
        }
        let rows = passed.iter().map(|&row| (groups[row], rank(row))).collect();
        let mut kept = vec![false; len];
        passed.iter().for_each(|&row| kept[row] = true);
        self.hold(&batch, pack(&kept), rows)
    }

    fn hold(
        &mut self,
        batch: &RecordBatch,
        kept: BooleanBuffer,
        rows: Vec<(u32, RowRank)>,
    ) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let is_sparse = 2 * rows.len() < batch.num_rows();
        let (_, columns, len) =
            filter_record_batch(batch, &BooleanArray::new(kept, None))?.into_parts();
        // A few views would keep all the text of their batch.
        let own = |column: ArrayRef| match column.as_string_view_opt().filter(|_| is_sparse) {
            Some(views) => Arc::new(views.gc()),
            None => column,
        };
        let batch = encoded::batch(columns.into_iter().map(own).collect(), len)?;
        self.held_rows[0] += len;
        self.held_bytes += batch_bytes(&batch);
        self.held.push(HeldBatch { batch, rows });
        Ok(())
    }

    /// Drops the rows that later ones have passed.
    fn prune(&mut self) -> Result<()> {
        (self.held_rows[0], self.held_bytes) = (0, 0);
        for HeldBatch { batch, mut rows } in std::mem::take(&mut self.held) {
            let leads = |&(group, rank): &(u32, RowRank)| rank <= self.thresholds[group as usize];
            let kept = BooleanBuffer::collect_bool(rows.len(), |row| leads(&rows[row]));
            rows.retain(leads);
            rows.shrink_to_fit();
            self.hold(&batch, kept, rows)?;
        }
        self.held_rows[1] = self.held_rows[0];
        Ok(())
    }

    /// Gives up all that it holds. Later rows pass straight through.
    fn release(&mut self) -> Result<Vec<RecordBatch>> {
        self.prune()?;
        (self.numbering, self.thresholds, self.leaders, self.heaps) = Default::default();
        self.reservation.free();
        Ok(self.held.drain(..).map(|held| held.batch).collect())
    }
}

/// Adds `rank` to the best of a group, and gives the group's threshold.
fn push_bounded(heap: &mut BinaryHeap<RowRank>, rank: RowRank, wanted: usize) -> RowRank {
    if heap.len() < wanted {
        heap.push(rank);
    } else if let Some(mut last) = heap.peek_mut() {
        *last = rank;
    }
    heap.peek()
        .copied()
        .filter(|_| heap.len() == wanted)
        .unwrap_or(LAST)
}

/// Adds `rank` to the descending `leaders` of a group, and gives the last of them all, which no longer fits.
fn push_sorted(leaders: &mut [RowRank], mut rank: RowRank) -> RowRank {
    for leader in leaders.iter_mut().rev() {
        (*leader, rank) = (rank.min(*leader), rank.max(*leader));
    }
    rank
}

/// The value of `expr` for each row. That of a bare column may be compact.
fn evaluate(expr: &ExprRef, batch: &RecordBatch, schema: &SchemaRef) -> Result<ArrayRef> {
    match expr.downcast_ref::<Column>() {
        Some(column) => Ok(batch.column(column.index()).clone()),
        None => correct_expr(expr, schema)?
            .evaluate(&decoded(batch, schema)?)?
            .into_array(batch.num_rows()),
    }
}
