//! Turns what a kernel has emitted into batches, fetching the columns that went round it.

use std::ops::Range;

use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use datafusion::arrow::compute::{FilterBuilder, FilterPredicate, filter_record_batch, take};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{JoinType, Result};
use manylane_kernel::Emitted;

use super::batch::{array, decimal_array, record_batch};
use super::build::BuildSide;
use super::feed::Sources;
use super::outer::Matches;
use super::top::Leaders;
use crate::encoding::decode;
use crate::lower::{Output, RowLayout, gives_only_build};

/// What a partition keeps from one run's rows to the next.
pub(super) struct Rows {
    pub schema: SchemaRef,
    /// For each relation.
    pub sources: Vec<Sources>,
    pub matches: Matches,
    pub leaders: Option<Leaders>,
}

/// Some of a relation's rows.
enum Choice {
    All,
    Kept(FilterPredicate),
    Listed(UInt32Array),
}

impl Choice {
    fn of(&self, column: &ArrayRef) -> Result<ArrayRef> {
        Ok(match self {
            Self::All => column.clone(),
            Self::Kept(filter) => filter.filter(column)?,
            Self::Listed(rows) => take(column, rows, None)?,
        })
    }
}

/// The columns of a sink, of so many rows.
struct Sunk(Vec<Buffer>, usize);

impl Sunk {
    fn bits(&self, place: usize) -> BooleanBuffer {
        BooleanBuffer::new(self.0[place].clone(), 0, self.1)
    }

    fn rows(&self, place: usize) -> ScalarBuffer<u32> {
        ScalarBuffer::new(self.0[place].clone(), 0, self.1)
    }

    fn words(&self, place: usize) -> &[u64] {
        &self.0[place].typed_data()[..self.1]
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

impl Rows {
    /// The batches of `emitted`, which came from the rows in `range` of `inputs`.
    pub(super) fn batches(
        &mut self,
        layout: &RowLayout,
        builds: &[BuildSide],
        (inputs, range): (&[RecordBatch], Range<usize>),
        emitted: Emitted,
    ) -> Result<Vec<RecordBatch>> {
        let columns = emitted
            .columns
            .into_iter()
            .map(|c| Buffer::from_vec(c.words));
        let mut sunk = Sunk(columns.collect(), emitted.rows);
        let mut comes_out = None;
        if let (Some(ending), Some(side)) = (layout.ending, builds.last()) {
            if let Some([passes, is_last]) = ending.pairs.map(|pairs| pairs.map(|at| sunk.bits(at)))
            {
                let kind = *side.join.join_type();
                comes_out = Some(self.matches.settle(kind, &passes, &is_last));
                let row_places = [ending.marks, layout.rows[builds.len()]];
                let is_outer = matches!(kind, JoinType::Right | JoinType::Full);
                if let Some(place) = row_places.into_iter().flatten().find(|_| is_outer) {
                    let rows = sunk.rows(place);
                    let rows = rows.iter().zip(&passes);
                    let rows = rows.map(|(&row, passes)| if passes { row } else { side.keys.rows });
                    sunk.0[place] = rows.collect();
                }
            }
            if let Some(place) = ending.marks {
                self.matches.mark(side, &sunk.rows(place));
            }
            if gives_only_build(&side.join) {
                return Ok(Vec::new());
            }
        }
        if let (Some(place), Some(leaders)) = (layout.order, &mut self.leaders) {
            comes_out = Some(leaders.admit(sunk.words(place)));
        }
        if sunk.1 == 0 {
            return Ok(Vec::new());
        }

        let computed = layout.outputs.iter().zip(self.schema.fields());
        let computed = computed.map(|(output, field)| match *output {
            Output::Emitted {
                values,
                high,
                validity,
            } => sunk
                .array(field.data_type(), [Some(values), high, validity])
                .map(Some),
            _ => Ok(None),
        });
        let computed = computed.collect::<Result<Vec<_>>>()?;
        let kept = emitted
            .kept
            .map(|kept| BooleanBuffer::new(Buffer::from_vec(kept.words), 0, kept.rows));
        let (mut batches, mut written) = (Vec::new(), 0);
        for (input, choice, rows) in pieces(layout, inputs, range, kept, &sunk) {
            let of_build = |place: &Option<usize>| {
                place.map_or(Choice::All, |at| {
                    Choice::Listed(UInt32Array::new(sunk.rows(at).slice(written, rows), None))
                })
            };
            let choices: Vec<Choice> = [choice]
                .into_iter()
                .chain(layout.rows[1..].iter().map(of_build))
                .collect();
            let outputs = layout.outputs.iter().zip(&computed);
            let columns = outputs.map(|(output, computed)| match (output, computed) {
                (Output::Source(source), _) => {
                    let relation = source.relation;
                    let columns = relation
                        .checked_sub(1)
                        .map_or(input.columns(), |at| &builds[at].columns);
                    let column = |index: usize| choices[relation].of(&columns[index]);
                    decode(
                        &self.sources[relation].get(source, rows, column)?,
                        &source.ty,
                    )
                }
                (Output::Literal(value), _) => value.to_array_of_size(rows),
                (_, computed) => Ok(computed
                    .as_ref()
                    .expect("it was made above")
                    .slice(written, rows)),
            });
            let mut batch = record_batch(&self.schema, columns.collect::<Result<_>>()?, rows)?;
            if let Some(comes_out) = &comes_out {
                batch = filter_record_batch(
                    &batch,
                    &BooleanArray::new(comes_out.slice(written, rows), None),
                )?;
            }
            batches.extend((batch.num_rows() > 0).then_some(batch));
            written += rows;
        }
        Ok(batches)
    }
}

/// Each input batch that has given rows, with which they are and how many.
fn pieces(
    layout: &RowLayout,
    inputs: &[RecordBatch],
    range: Range<usize>,
    kept: Option<BooleanBuffer>,
    sunk: &Sunk,
) -> Vec<(RecordBatch, Choice, usize)> {
    let passing = layout.outputs.iter();
    let passing = passing.filter(|o| matches!(o, Output::Source(source) if source.relation == 0));
    let (passing, listed) = (
        passing.count(),
        layout.rows[0].map(|place| sunk.rows(place)),
    );
    if passing == 0 {
        return vec![(inputs[0].clone(), Choice::All, sunk.1)];
    }
    let (mut pieces, mut start) = (Vec::new(), 0);
    for input in inputs {
        let end = start + input.num_rows();
        let (from, to) = (
            start.clamp(range.start, range.end),
            end.clamp(range.start, range.end),
        );
        if let Some(listed) = &listed {
            let [first, last] =
                [start, end].map(|bound| listed.partition_point(|&row| (row as usize) < bound));
            let rows = listed[first..last].iter().map(|row| row - start as u32);
            pieces.push((
                input.clone(),
                Choice::Listed(UInt32Array::from_iter_values(rows)),
                last - first,
            ));
        } else if from < to {
            let input = if to - from < end - start {
                input.slice(from - start, to - from)
            } else {
                input.clone()
            };
            pieces.push(match &kept {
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
                    (input, Choice::Kept(filter), rows)
                }
                None => (input, Choice::All, to - from),
            });
        }
        start = end;
    }
    pieces.retain(|&(.., rows)| rows > 0);
    pieces
}
