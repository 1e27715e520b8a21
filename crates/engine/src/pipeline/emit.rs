//! Turns what a kernel has emitted into batches, fetching the columns that went round it.

use std::collections::VecDeque;
use std::ops::Range;

use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use datafusion::arrow::compute::{FilterBuilder, FilterPredicate, filter_record_batch, take};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{JoinType, Result};
use manylane_common::batch::record_batch;
use manylane_common::encoding::decode;
use manylane_kernel::Emitted;
use manylane_lower::{OutputColumn, RowLayout, gives_only_build};

use crate::batch::arrays::{array, decimal_array};
use crate::batch::encoded;
use crate::batch::kernel_columns::SourceEvaluator;
use crate::join::build::BuildSide;
use crate::join::outer::Matches;
use crate::topk::threshold::TopKThreshold;

/// What a partition keeps from one run's rows to the next.
pub(super) struct RowEmitter {
    pub schema: SchemaRef,
    /// Whether a column that goes round the kernel stays in the form that it came in.
    pub keeps_compact: bool,
    /// For each relation.
    pub sources: Vec<SourceEvaluator>,
    pub matches: Matches,
    pub top_k: Option<TopKThreshold>,
    pub batch_rows: usize,
    pub pending: Option<PendingRows>,
}

/// An input batch, which of its rows come out, and how many.
type KeptRows = (RecordBatch, RowSelection, usize);

/// One run's rows, while some have not been made into batches.
pub(super) struct PendingRows {
    pieces: VecDeque<KeptRows>,
    written: usize,
    sink: SinkColumns,
    /// For each output that was emitted.
    computed: Vec<Option<ArrayRef>>,
    comes_out: Option<BooleanBuffer>,
}

/// Some of a relation's rows.
enum RowSelection {
    All,
    Kept(FilterPredicate),
    Listed(UInt32Array),
}

impl RowSelection {
    fn of(&self, column: &ArrayRef) -> Result<ArrayRef> {
        Ok(match self {
            Self::All => column.clone(),
            Self::Kept(filter) => filter.filter(column)?,
            Self::Listed(rows) => take(column, rows, None)?,
        })
    }
}

/// The columns of a sink, of so many rows.
struct SinkColumns(Vec<Buffer>, usize);

impl SinkColumns {
    fn bits(&self, position: usize) -> BooleanBuffer {
        BooleanBuffer::new(self.0[position].clone(), 0, self.1)
    }

    fn rows(&self, position: usize) -> ScalarBuffer<u32> {
        ScalarBuffer::new(self.0[position].clone(), 0, self.1)
    }

    fn words(&self, position: usize) -> &[u64] {
        &self.0[position].typed_data()[..self.1]
    }

    fn array(
        &self,
        ty: &DataType,
        [values, high, validity]: [Option<usize>; 3],
    ) -> Result<ArrayRef> {
        let (values, nulls) = (
            values.unwrap_or(0),
            validity.map(|at| NullBuffer::new(self.bits(at))),
        );
        if !ty.is_decimal() {
            return array(ty, self.0[values].clone(), nulls, self.1);
        }
        let low = self.words(values).iter();
        Ok(match high.map(|high| self.words(high)) {
            Some(high) => {
                let both = low
                    .zip(high)
                    .map(|(&low, &high)| manylane_kernel::group::wide(&[low, high]));
                decimal_array(ty, both, nulls)
            }
            None => decimal_array(ty, low.map(|&low| (low as i64).into()), nulls),
        })
    }
}

impl RowEmitter {
    /// Takes in `emitted`, which came from the rows in `range` of `inputs`.
    pub(super) fn accept(
        &mut self,
        layout: &RowLayout,
        builds: &[BuildSide],
        (inputs, range): (&[RecordBatch], Range<usize>),
        emitted: Emitted,
    ) -> Result<()> {
        let columns = emitted
            .columns
            .into_iter()
            .map(|c| Buffer::from_vec(c.words));
        let mut sink = SinkColumns(columns.collect(), emitted.rows);
        let mut comes_out = None;
        if let (Some(ending), Some(side)) = (layout.ending, builds.last()) {
            if let Some([passes, is_last]) = ending.pairs.map(|pairs| pairs.map(|at| sink.bits(at)))
            {
                let kind = *side.join.join_type();
                comes_out = Some(self.matches.settle(kind, &passes, &is_last));
                let row_places = [ending.marks, layout.rows[builds.len()]];
                let is_outer = matches!(kind, JoinType::Right | JoinType::Full);
                if let Some(position) = row_places.into_iter().flatten().find(|_| is_outer) {
                    let rows = sink.rows(position);
                    let rows = rows.iter().zip(&passes);
                    let rows = rows.map(|(&row, passes)| if passes { row } else { side.keys.rows });
                    sink.0[position] = rows.collect();
                }
            }
            if let Some(position) = ending.marks {
                self.matches.mark(side, &sink.rows(position));
            }
            if gives_only_build(&side.join) {
                return Ok(());
            }
        }
        if let (Some(position), Some(top_k)) = (layout.order, &mut self.top_k) {
            comes_out = Some(top_k.admit(sink.words(position)));
        }
        if sink.1 == 0 {
            return Ok(());
        }

        let computed = layout.outputs.iter().zip(self.schema.fields());
        let computed = computed.map(|(output, field)| match *output {
            OutputColumn::Emitted {
                values,
                high,
                validity,
            } => sink
                .array(field.data_type(), [Some(values), high, validity])
                .map(Some),
            _ => Ok(None),
        });
        let computed = computed.collect::<Result<Vec<_>>>()?;
        let kept = emitted
            .kept
            .map(|kept| BooleanBuffer::new(Buffer::from_vec(kept.words), 0, kept.rows));
        self.pending = Some(PendingRows {
            pieces: pieces(layout, inputs, range, kept, &sink, self.batch_rows),
            written: 0,
            sink,
            computed,
            comes_out,
        });
        Ok(())
    }

    /// The next batch of what was accepted. Its columns are fetched only now, since a join may repeat
    /// a long string in every row.
    pub(super) fn next(
        &mut self,
        layout: &RowLayout,
        builds: &[BuildSide],
    ) -> Result<Option<RecordBatch>> {
        let Some(mut pending) = self.pending.take() else {
            return Ok(None);
        };
        let Some((input, selection, rows)) = pending.pieces.pop_front() else {
            return Ok(None);
        };
        let start = pending.written;
        let of_build = layout.rows[1..].iter().map(|position| {
            let listed = position.map(|at| pending.sink.rows(at).slice(start, rows));
            listed.map_or(RowSelection::All, |rows| {
                RowSelection::Listed(UInt32Array::new(rows, None))
            })
        });
        let selections: Vec<RowSelection> = [selection].into_iter().chain(of_build).collect();
        let outputs = layout.outputs.iter().zip(&pending.computed);
        let columns = outputs.map(|(output, computed)| match (output, computed) {
            (OutputColumn::Source(source), _) => {
                let relation = source.relation;
                let column = |index: usize| {
                    selections[relation].of(match relation.checked_sub(1) {
                        None => input.column(index),
                        // Where few rows match, encoding all of the build side would cost more than it saves.
                        Some(join) if self.keeps_compact && rows >= self.batch_rows / 2 => {
                            builds[join].encoded_column(index)
                        }
                        Some(join) => &builds[join].columns[index],
                    })
                };
                let values = self.sources[relation].get(source, rows, column)?;
                match self.keeps_compact && source.expr.is_none() {
                    true => Ok(values),
                    false => decode(&values, &source.ty),
                }
            }
            (OutputColumn::Literal(value), _) => value.to_array_of_size(rows),
            (_, computed) => Ok(computed
                .as_ref()
                .expect("it was accepted")
                .slice(start, rows)),
        });
        let columns: Vec<ArrayRef> = columns.collect::<Result<_>>()?;
        let mut batch = match self.keeps_compact {
            true => encoded::batch(columns, rows),
            false => record_batch(&self.schema, columns, rows),
        }?;
        if let Some(comes_out) = &pending.comes_out {
            batch = filter_record_batch(
                &batch,
                &BooleanArray::new(comes_out.slice(start, rows), None),
            )?;
        }
        pending.written += rows;
        self.pending = (!pending.pieces.is_empty()).then_some(pending);
        Ok(Some(batch))
    }
}

/// Cuts the emitted rows by the input batch that they came from, and to a batch's length.
fn pieces(
    layout: &RowLayout,
    inputs: &[RecordBatch],
    range: Range<usize>,
    kept: Option<BooleanBuffer>,
    sink: &SinkColumns,
    batch_rows: usize,
) -> VecDeque<KeptRows> {
    let passing = layout.outputs.iter();
    let passing =
        passing.filter(|o| matches!(o, OutputColumn::Source(source) if source.relation == 0));
    let (passing, listed) = (
        passing.count(),
        layout.rows[0].map(|position| sink.rows(position)),
    );
    if passing == 0 {
        let lengths = (0..sink.1)
            .step_by(batch_rows)
            .map(|start| batch_rows.min(sink.1 - start));
        return lengths
            .map(|rows| (inputs[0].clone(), RowSelection::All, rows))
            .collect();
    }
    let (mut pieces, mut start) = (VecDeque::new(), 0);
    for input in inputs {
        let end = start + input.num_rows();
        let (from, to) = (
            start.clamp(range.start, range.end),
            end.clamp(range.start, range.end),
        );
        if let Some(listed) = &listed {
            let [first, last] =
                [start, end].map(|bound| listed.partition_point(|&row| (row as usize) < bound));
            pieces.extend(listed[first..last].chunks(batch_rows).map(|rows| {
                let listed =
                    UInt32Array::from_iter_values(rows.iter().map(|row| row - start as u32));
                (input.clone(), RowSelection::Listed(listed), rows.len())
            }));
        } else if from < to {
            let input = if to - from < end - start {
                input.slice(from - start, to - from)
            } else {
                input.clone()
            };
            pieces.push_back(match &kept {
                Some(kept) if has_short_runs(&kept.slice(from - range.start, to - from)) => {
                    let listed = kept.slice(from - range.start, to - from);
                    let mut rows = Vec::with_capacity(listed.len());
                    rows.extend(listed.set_indices_u32());
                    let len = rows.len();
                    (input, RowSelection::Listed(rows.into()), len)
                }
                Some(kept) => {
                    let kept = BooleanArray::new(kept.slice(from - range.start, to - from), None);
                    let filter = FilterBuilder::new(&kept);
                    let filter = if passing > 1 {
                        filter.optimize()
                    } else {
                        filter
                    }
                    .build();
                    let rows = filter.count();
                    (input, RowSelection::Kept(filter), rows)
                }
                None => (input, RowSelection::All, to - from),
            });
        }
        start = end;
    }
    pieces.retain(|&(.., rows)| rows > 0);
    pieces
}

/// Whether Arrow's filter would copy runs of rows, as it does if it keeps over four fifths, that are too short to repay a call.
fn has_short_runs(kept: &BooleanBuffer) -> bool {
    const SHORT_RUN_ROWS: usize = 32;
    let starts = kept
        .bit_chunks()
        .iter()
        .map(|word| (word & !(word << 1)).count_ones() as usize);
    5 * kept.count_set_bits() > 4 * kept.len()
        && starts.sum::<usize>() * SHORT_RUN_ROWS > kept.len()
}
