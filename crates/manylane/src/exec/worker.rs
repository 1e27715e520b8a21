//! Takes one partition's morsels through the pipeline's kernel.
//!
//! The kernel follows the data. It is lowered when the first morsel arrives, and again whenever one
//! has NULLs or long decimals where those before had none.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::buffer::Buffer;
use datafusion::common::{Result, internal_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use manylane_kernel::{Chunk, Groups, Morsel, Outcome, Rest, Sink, Table};

use super::build::Builds;
use super::feed::{Held, Sources, facts};
use super::grouping::Grouping;
use super::rows::Rows;
use super::seats::{Bound, Seats};
use super::top::{Leaders, TopExec};
use super::totals::Totals;
use super::{FusedExec, groups, relower};
use crate::Plan;
use crate::encoding::PerDictionary;
use crate::lower::{Finish, Input, Lowering, Part, Source, TableInput, Variant, marks_build};

/// The rows that an aggregate takes in one run, after which its memory is checked and its query can
/// be cancelled.
const AGGREGATE_ROOM: usize = 1 << 20;

/// A run that takes up a row again first goes over the turns that it has given. So the room grows
/// with those, up to this many times its usual size.
const MAX_ROOM_GROWTH: usize = 64;

/// A morsel, and how far it has been taken.
#[derive(Debug, Default)]
pub(super) struct Work {
    /// For a series, these have no columns.
    pub batches: Vec<RecordBatch>,
    /// For a series, the position of the first row in it.
    pub first_row: u64,
    /// The first row that is known to fail. The rows before it still count, since a `LIMIT` above
    /// may be satisfied with them.
    pub failed_row: Option<usize>,
    is_done: bool,
    rest: Rest,
    /// The kernel's columns for each batch, from the first run on.
    columns: Vec<Vec<Held>>,
}

impl Work {
    pub(super) fn new(first_row: u64) -> Self {
        Self {
            first_row,
            ..Self::default()
        }
    }

    pub(super) fn rows(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }
}

pub(super) struct Worker {
    steps: Vec<Plan>,
    pub builds: Builds,
    variant: Variant,
    current: Option<Arc<(Lowering, Vec<Table>)>>,
    pub seats: Seats,
    /// The codes in a join's keys of each dictionary that probes it.
    key_codes: HashMap<Input, PerDictionary<Vec<u32>>>,
    rows: Rows,
    totals: Totals,
    grouping: Grouping,
    max_groups: usize,
}

impl Worker {
    pub(super) fn new(fused: &FusedExec, partition: usize, context: &Arc<TaskContext>) -> Self {
        let top = fused.top().downcast_ref::<TopExec>();
        let relations = fused.children().into_iter();
        let max_groups = fused.placement.max_groups;
        Self {
            steps: fused.steps.clone(),
            builds: Builds::default(),
            variant: Variant {
                is_running: true,
                ..fused.plain_variant()
            },
            current: None,
            seats: Seats::new(&fused.placement, &fused.ledger, partition),
            key_codes: HashMap::new(),
            rows: Rows {
                schema: fused.schema(),
                sources: relations.map(|plan| Sources::new(plan.schema())).collect(),
                matches: Default::default(),
                leaders: top.map(|top| Leaders::new(top.rows)),
                batch_rows: context.session_config().batch_size(),
                pending: None,
            },
            totals: Totals::default(),
            grouping: Grouping::new(max_groups, fused.rows_to_group(), context),
            max_groups,
        }
    }

    pub(super) fn bind(&mut self, builds: Builds) {
        self.variant.joins = builds.iter().map(|side| side.keys.clone()).collect();
        self.builds = builds;
    }

    /// Whether `work` has given all of its output.
    pub(super) fn has_done(&self, work: &Work) -> bool {
        work.is_done && self.rows.pending.is_none()
    }

    /// Gives the next of `work`'s output, after a run if the last one's has all been given.
    pub(super) fn run(&mut self, work: &mut Work) -> Result<Vec<RecordBatch>> {
        let mut output = Vec::new();
        if work.columns.is_empty() {
            work.columns = self.prepare(&work.batches, &mut output)?;
        }
        let Some(current) = self.current.clone() else {
            return internal_err!("a morsel was prepared for no kernel");
        };
        let (lowering, tables) = &*current;
        if let Finish::Rows(layout) = &lowering.finish
            && let Some(batch) = self.rows.next(layout, &self.builds)?
        {
            return Ok(vec![batch]);
        }
        let chunks = work.batches.iter().zip(&work.columns);
        let chunks = chunks.map(|(batch, columns)| Chunk {
            rows: batch.num_rows(),
            columns: columns.iter().map(Held::column).collect(),
        });
        let (start, end) = (work.rest, work.failed_row.unwrap_or(work.rows()));
        let room = match lowering.finish {
            Finish::Rows(_) => self.rows.batch_rows.max(work.rows()),
            Finish::Groups(_) => self.max_groups.min(AGGREGATE_ROOM),
            Finish::Totals(_) => AGGREGATE_ROOM,
        };
        let whole = Morsel {
            threshold: (self.rows.leaders.as_ref()).map_or(u64::MAX, |leaders| leaders.threshold),
            room: (start.skip as usize).clamp(room, room.saturating_mul(MAX_ROOM_GROWTH)),
            ..Morsel::new(work.first_row, chunks.collect())
        };
        let bound = Bound {
            kernel: &lowering.kernel,
            arguments: &lowering.arguments,
            tables,
        };
        let mut outcome = self
            .seats
            .run(&bound, &whole.part(lowering.kernel.columns(), start, end))?;
        work.rest.row = end;
        if let Outcome::Stopped(piece, Rest { row, skip }) = outcome {
            let row = start.row + row;
            (outcome, work.rest) = (*piece, Rest { row, skip });
        }
        work.is_done = work.rest.row == end;
        match (outcome, &lowering.finish, lowering.kernel.sink()) {
            (Outcome::Failed { row }, finish, _) => {
                (work.failed_row, work.rest) = (Some(start.row + row), start);
                work.is_done = row == 0 || !matches!(finish, Finish::Rows(_));
            }
            (Outcome::Emitted(emitted), Finish::Rows(layout), _) => {
                let inputs = (&work.batches[..], start.row..end);
                self.rows.accept(layout, &self.builds, inputs, emitted)?;
                output.extend(self.rows.next(layout, &self.builds)?);
            }
            (Outcome::Reduced(results), Finish::Totals(totals), Sink::Reduce(reductions)) => {
                self.totals.add(totals, reductions, &results);
            }
            (Outcome::Grouped(groups), ..) => {
                self.hand_on(&groups, &mut output)?;
                if self
                    .grouping
                    .is_full(work.rest.row - start.row, self.seats.held())
                {
                    self.flush(&mut output)?;
                    if work.is_done {
                        self.grouping.reset();
                    }
                }
            }
            (outcome, ..) => return internal_err!("a kernel gave {outcome:?} out of turn"),
        }
        Ok(output)
    }

    /// What comes out once the input has ended.
    pub(super) fn finish(mut self) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let mut output = Vec::from_iter(self.totals.batch(&self.rows.schema)?);
        self.flush(&mut output)?;
        let marks = self
            .builds
            .last()
            .is_some_and(|side| marks_build(&side.join));
        let unmatched = marks.then(|| self.rows.matches.finish(self.builds, self.rows.batch_rows));
        Ok(output
            .into_iter()
            .map(Ok)
            .chain(unmatched.flatten().into_iter().flatten()))
    }

    fn flush(&mut self, output: &mut Vec<RecordBatch>) -> Result<()> {
        let held = self.seats.flush();
        held.iter()
            .try_for_each(|groups| self.hand_on(groups, output))
    }

    fn hand_on(&self, groups: &Groups, output: &mut Vec<RecordBatch>) -> Result<()> {
        if let Some(Finish::Groups(layout)) = self.current.as_ref().map(|current| &current.0.finish)
        {
            let strings =
                |source: &Source, codes| self.grouping.decode(&self.builds, source, codes);
            output.extend(groups::batches(
                &self.rows.schema,
                layout,
                groups,
                &strings,
            )?);
        }
        Ok(())
    }

    /// Moves to a kernel that fits `batches`, and gives its columns for each of them.
    fn prepare(
        &mut self,
        batches: &[RecordBatch],
        output: &mut Vec<RecordBatch>,
    ) -> Result<Vec<Vec<Held>>> {
        let mut arrays: HashMap<Source, Vec<ArrayRef>> = HashMap::new();
        let mut newer = None;
        if self.current.is_none() {
            newer = Some(relower(&self.steps, &self.variant)?);
        }
        let current = self.current.clone();
        while let Some(lowering) = newer
            .as_ref()
            .or(current.as_ref().map(|current| &current.0))
            && self.observe(&lowering.sources, batches, &mut arrays)?
        {
            newer = Some(relower(&self.steps, &self.variant)?);
        }
        if let Some(lowering) = newer {
            if current.is_none_or(|current| current.0.kernel != lowering.kernel) {
                self.flush(output)?;
                self.seats.clear();
            }
            let tables = lowering.tables.iter().map(|table| match table {
                TableInput::Known(table) => Ok(table.clone()),
                TableInput::Built(input) => {
                    self.builds[input.source.relation - 1].table(input, &self.builds)
                }
            });
            let tables = tables.collect::<Result<_>>()?;
            self.current = Some(Arc::new((lowering, tables)));
        }
        let current = self.current.clone();
        let inputs = current
            .as_ref()
            .map_or(&[][..], |current| &current.0.inputs);
        let columns = (0..batches.len()).map(|batch| {
            let part = |input: &Input| self.part(input, &arrays[&input.source][batch]);
            inputs.iter().map(part).collect()
        });
        columns.collect()
    }

    /// Computes those of `sources` that are not in `arrays`. Returns whether any holds more than the
    /// variant allows for.
    fn observe(
        &mut self,
        sources: &[Source],
        batches: &[RecordBatch],
        arrays: &mut HashMap<Source, Vec<ArrayRef>>,
    ) -> Result<bool> {
        let mut has_grown = false;
        for source in sources {
            let known = self.variant.facts.get(source).copied();
            let mut seen = known.unwrap_or_default();
            if let Some(join) = source.relation.checked_sub(1).filter(|_| known.is_none()) {
                seen = self.builds[join].source(source)?.1;
            } else if source.relation == 0 && !arrays.contains_key(source) {
                let of_batch = |batch: &RecordBatch| {
                    let column = |index| Ok(batch.column(index).clone());
                    self.rows.sources[0].get(source, batch.num_rows(), column)
                };
                let computed = batches.iter().map(of_batch).collect::<Result<Vec<_>>>()?;
                seen = computed
                    .iter()
                    .fold(seen, |seen, array| seen.or(facts(array)));
                arrays.insert(source.clone(), computed);
            }
            has_grown |= seen != known.unwrap_or_default();
            if known != Some(seen) {
                self.variant.facts.insert(source.clone(), seen);
            }
        }
        Ok(has_grown)
    }

    fn part(&mut self, input: &Input, array: &ArrayRef) -> Result<Held> {
        let codes = match input.part {
            Part::Codes => self.grouping.encode(&input.source, array)?,
            Part::KeyCodes { relation, key } => {
                let known = self.key_codes.entry(input.clone()).or_default();
                self.builds[relation - 1].strings[key].find(array, known)?
            }
            part => return Held::new(array, part),
        };
        Ok(Held::Values(Buffer::from_vec(codes)))
    }
}
