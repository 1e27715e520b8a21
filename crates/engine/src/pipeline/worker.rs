//! Takes the morsels that one device gets of a partition through the pipeline's kernel.
//!
//! The kernel follows the data. It is lowered when the first morsel arrives, and again whenever one
//! has NULLs or long decimals where those before had none.
//!
//! A probe is resumable: when the output buffer fills, the kernel returns the row and the match that it
//! reached, and the next run starts there.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_err};
use datafusion::execution::TaskContext;
use manylane_common::Plan;
use manylane_common::encoding::PerDictionary;
use manylane_kernel::{
    Chunk, Groups, HeldGroups, Morsel, Outcome, Resident, ResumePoint, RunStats, Sink, Table,
};
use manylane_lower::{
    ColumnPart, Finish, KernelInput, Lowering, ObservedProperties, Source, TableInput, Variant,
    marks_build,
};
use manylane_placement::DeviceId;

use super::emit::RowEmitter;
use super::relower;
use super::runner::{DeviceRunner, FallbackReason, PartitionContext};
use super::sample::KernelSample;
use crate::aggregate::collect::{Collector, GroupedValues};
use crate::aggregate::flush::GroupFlusher;
use crate::aggregate::groups;
use crate::aggregate::totals::Totals;
use crate::batch::kernel_columns::{KernelColumn, SourceEvaluator, observed_properties};
use crate::device::column_cache::{dictionary, keepable};
use crate::join::build::Builds;
use crate::join::outer::Matches;
use crate::table::segment::Segment;
use crate::topk::threshold::TopKThreshold;

/// The rows that an aggregate takes in one run, after which its memory is checked and its query can
/// be cancelled.
const AGGREGATE_ROOM: usize = 1 << 20;

/// A probe that resumes within a row first skips the matches that it has given. So the output buffer grows
/// with those, up to this many times its usual size.
const MAX_ROOM_GROWTH: usize = 64;

/// A morsel, and how far it has been taken.
#[derive(Debug, Default)]
pub(super) struct MorselWork {
    /// For a series, these have no columns.
    pub batches: Vec<RecordBatch>,
    /// For a series, the position of the first row in it.
    pub first_row: u64,
    /// For a GPU's rows of a table in memory, their segment and the position there of the first.
    location: Option<(Segment, usize)>,
    /// The first row that is known to fail. The rows before it still count, since a `LIMIT` above
    /// may be satisfied with them.
    pub failed_row: Option<usize>,
    is_done: bool,
    rest: ResumePoint,
    /// The kernel's columns for each batch, from the first run on.
    columns: Vec<Vec<KernelColumn>>,
    /// The GPU's copies, for which `columns` holds only a stand-in.
    resident: Vec<Option<Resident>>,
}

impl MorselWork {
    pub(super) fn new(first_row: u64, location: Option<(Segment, usize)>) -> Self {
        Self {
            first_row,
            location,
            ..Self::default()
        }
    }

    pub(super) fn rows(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }
}

/// What all workers of a partition share.
pub(super) struct PipelineSpec {
    pub steps: Vec<Plan>,
    pub builds: Builds,
    pub variant: Variant,
    /// Of each relation.
    pub schemas: Vec<SchemaRef>,
    pub schema: SchemaRef,
    pub keeps_compact: bool,
    pub top_rows: Option<usize>,
    pub rows_to_group: Option<usize>,
    pub partition_context: PartitionContext,
    pub context: Arc<TaskContext>,
}

/// A lowering with its tables.
pub(super) type BoundKernel = (Lowering, Vec<Table>);

pub(super) struct Worker {
    spec: Arc<PipelineSpec>,
    variant: Variant,
    /// The lowering of `variant`, before the first morsel.
    first: Option<Lowering>,
    current: Option<Arc<BoundKernel>>,
    pub runner: DeviceRunner,
    /// The codes in a join's keys of each dictionary that probes it.
    key_codes: HashMap<KernelInput, PerDictionary<Vec<u32>>>,
    rows: RowEmitter,
    totals: Totals,
    grouping: GroupFlusher,
    /// The groups of a kernel that emits its rows for a median.
    collector: Option<Collector>,
}

impl Worker {
    /// It assumes that the input has at least the `observed` properties.
    pub(super) fn new(
        spec: &Arc<PipelineSpec>,
        device: DeviceId,
        observed: HashMap<Source, ObservedProperties>,
    ) -> Self {
        let max_groups = spec.partition_context.placement.max_groups;
        Self {
            spec: spec.clone(),
            variant: Variant {
                observed,
                ..spec.variant.clone()
            },
            first: None,
            current: None,
            runner: DeviceRunner::new(device, &spec.partition_context),
            key_codes: HashMap::new(),
            rows: RowEmitter {
                schema: spec.schema.clone(),
                sources: spec
                    .schemas
                    .iter()
                    .cloned()
                    .map(SourceEvaluator::new)
                    .collect(),
                keeps_compact: spec.keeps_compact,
                matches: Default::default(),
                top_k: spec.top_rows.map(TopKThreshold::new),
                batch_rows: spec.context.session_config().batch_size(),
                pending: None,
            },
            totals: Totals::default(),
            collector: None,
            grouping: GroupFlusher::new(max_groups, spec.rows_to_group, &spec.context),
        }
    }

    /// The lowering that it starts from. Asking costs nothing if it goes on to take a morsel.
    pub(super) fn first_lowering(&mut self) -> Result<&Lowering> {
        Ok(self.first.insert(relower(&self.spec.steps, &self.variant)?))
    }

    /// The kernel that has run on `work`, and a little of that to try it on.
    pub(super) fn sample(&self, work: &MorselWork) -> Option<KernelSample> {
        let of_input = self
            .variant
            .observed
            .iter()
            .filter(|(source, _)| source.relation == 0);
        let observed = of_input.map(|(source, &observed)| (source.clone(), observed));
        let first = (work.batches.first()?, work.columns.first()?.clone());
        Some(KernelSample::new(
            self.current.clone()?,
            observed.collect(),
            first,
        ))
    }

    /// Whether `work` has given all of its output.
    pub(super) fn has_done(&self, work: &MorselWork) -> bool {
        work.is_done && self.rows.pending.is_none()
    }

    /// Gives the next of `work`'s output, after a run if the last one's has all been given.
    pub(super) fn run(&mut self, work: &mut MorselWork) -> Result<Vec<RecordBatch>> {
        let mut output = Vec::new();
        if work.columns.is_empty() {
            self.prepare(work, &mut output)?;
        }
        let Some(current) = self.current.clone() else {
            return internal_err!("a morsel was prepared for no kernel");
        };
        let lowering = &current.0;
        if let Finish::Rows(layout) = &lowering.finish
            && let Some(batch) = self.rows.next(layout, &self.spec.builds)?
        {
            return Ok(vec![batch]);
        }
        let (start, end) = (work.rest, work.failed_row.unwrap_or(work.rows()));
        let mut outcome = self.launch(&current, work, end)?;
        work.rest.row = end;
        if let Outcome::Stopped(piece, ResumePoint { row, skip }) = outcome {
            let row = start.row + row;
            (outcome, work.rest) = (*piece, ResumePoint { row, skip });
        }
        work.is_done = work.rest.row == end;
        match (outcome, &lowering.finish, lowering.kernel.sink()) {
            (Outcome::Failed { row }, finish, _) => {
                (work.failed_row, work.rest) = (Some(start.row + row), start);
                work.is_done = row == 0 || !matches!(finish, Finish::Rows(_));
            }
            (Outcome::Emitted(emitted), Finish::Rows(layout), _) => {
                let inputs = (&work.batches[..], start.row..end);
                self.rows
                    .accept(layout, &self.spec.builds, inputs, emitted)?;
                output.extend(self.rows.next(layout, &self.spec.builds)?);
            }
            (Outcome::Reduced(results), Finish::Totals(totals), Sink::Reduce(reductions)) => {
                self.totals.add(totals, reductions, &results);
            }
            (Outcome::Grouped(groups), ..) => {
                self.emit_groups((&groups, &[]), &mut output)?;
                self.flush_if_full(work, start.row, self.runner.held(), &mut output)?;
            }
            (Outcome::Emitted(emitted), Finish::Groups(layout), _) => {
                let collector = self.collector.get_or_insert_with(|| Collector::new(layout));
                collector.add(&emitted);
                let held = collector.held();
                self.flush_if_full(work, start.row, held, &mut output)?;
            }
            (outcome, ..) => return internal_err!("a kernel gave {outcome:?} out of turn"),
        }
        Ok(output)
    }

    /// Runs the kernel from `work.rest` up to the row `end`. If a GPU fails, the CPU may take over.
    fn launch(
        &mut self,
        bound: &BoundKernel,
        work: &mut MorselWork,
        end: usize,
    ) -> Result<Outcome> {
        let lowering = &bound.0;
        let room = match lowering.finish {
            _ if matches!(lowering.kernel.sink(), Sink::Emit(_)) => {
                self.rows.batch_rows.max(work.rows())
            }
            Finish::Groups(_) => {
                (self.spec.partition_context.placement.max_groups).min(AGGREGATE_ROOM)
            }
            _ => AGGREGATE_ROOM,
        };
        loop {
            let chunks = work.batches.iter().zip(&work.columns);
            let chunks = chunks.map(|(batch, columns)| Chunk {
                rows: batch.num_rows(),
                columns: columns.iter().map(KernelColumn::column).collect(),
            });
            let whole = Morsel {
                threshold: (self.rows.top_k.as_ref()).map_or(u64::MAX, |top_k| top_k.threshold),
                room: (work.rest.skip as usize).clamp(room, room.saturating_mul(MAX_ROOM_GROWTH)),
                resident: work.resident.clone(),
                resident_row: work.location.as_ref().map_or(0, |location| location.1),
                ..Morsel::new(work.first_row, chunks.collect())
            };
            let morsel = whole.part(lowering.kernel.columns(), work.rest, end);
            match self.runner.run(bound, &morsel) {
                Ok(outcome) => return Ok(outcome),
                Err(error) => self.runner.fall_back(FallbackReason::Error(error))?,
            }
            let resident = std::mem::take(&mut work.resident);
            for (index, input) in lowering.inputs.iter().enumerate() {
                let column = input.source.column();
                if let Some(column) =
                    column.filter(|_| matches!(resident.get(index), Some(Some(_))))
                {
                    for (batch, columns) in work.batches.iter().zip(&mut work.columns) {
                        columns[index] = self.part(input, batch.column(column))?;
                    }
                }
            }
        }
    }

    /// What comes out once the input has ended, from all `workers` of a partition.
    pub(super) fn finish(
        workers: Vec<Self>,
        spec: &PipelineSpec,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let (mut output, mut matches) = (Vec::new(), Matches::default());
        for mut worker in workers {
            output.extend(worker.totals.batch(&spec.schema)?);
            worker.flush(&mut output)?;
            matches.absorb(worker.rows.matches);
        }
        let (builds, batch_rows) = (&spec.builds, spec.context.session_config().batch_size());
        let marks = builds.last().is_some_and(|side| marks_build(&side.join));
        let unmatched = marks.then(|| matches.finish(builds.clone(), batch_rows));
        Ok(output
            .into_iter()
            .map(Ok)
            .chain(unmatched.flatten().into_iter().flatten()))
    }

    /// After a run of `work` from the row `start`, which has led to `held`.
    fn flush_if_full(
        &mut self,
        work: &MorselWork,
        start: usize,
        held: HeldGroups,
        output: &mut Vec<RecordBatch>,
    ) -> Result<()> {
        if self.grouping.is_full(work.rest.row - start, held)
            || self.collector.as_ref().is_some_and(Collector::is_full)
        {
            self.flush(output)?;
            if work.is_done {
                self.grouping.reset();
            }
        }
        Ok(())
    }

    fn flush(&mut self, output: &mut Vec<RecordBatch>) -> Result<()> {
        let held = self.runner.flush().map(|groups| (groups, Vec::new()));
        let held = held.or(self.collector.take().map(Collector::finish));
        (held.iter()).try_for_each(|(groups, values)| self.emit_groups((groups, values), output))
    }

    fn emit_groups(
        &self,
        groups: (&Groups, &[GroupedValues]),
        output: &mut Vec<RecordBatch>,
    ) -> Result<()> {
        if let Some(Finish::Groups(layout)) = self.current.as_ref().map(|current| &current.0.finish)
        {
            let strings =
                |source: &Source, codes| self.grouping.decode(&self.spec.builds, source, codes);
            output.extend(groups::batches(
                &self.rows.schema,
                layout,
                groups,
                &strings,
            )?);
        }
        Ok(())
    }

    /// Moves to a kernel that fits `work`, and gives that its columns.
    fn prepare(&mut self, work: &mut MorselWork, output: &mut Vec<RecordBatch>) -> Result<()> {
        let batches = &work.batches[..];
        let mut arrays: HashMap<Source, Vec<ArrayRef>> = HashMap::new();
        let mut newer = self.first.take();
        if self.current.is_none() && newer.is_none() {
            newer = Some(relower(&self.spec.steps, &self.variant)?);
        }
        let current = self.current.clone();
        while let Some(lowering) = newer
            .as_ref()
            .or(current.as_ref().map(|current| &current.0))
            && self.observe(&lowering.sources, batches, &mut arrays)?
        {
            newer = Some(relower(&self.spec.steps, &self.variant)?);
        }
        if let Some(lowering) = newer {
            if current.is_none_or(|current| current.0.kernel != lowering.kernel) {
                self.flush(output)?;
                self.runner.clear();
            }
            let tables = lowering.tables.iter().map(|table| match table {
                TableInput::Known(table) => Ok(table.clone()),
                TableInput::Built(input) => {
                    self.spec.builds[input.source.relation - 1].table(input, &self.spec.builds)
                }
            });
            let tables = tables.collect::<Result<_>>()?;
            self.current = Some(Arc::new((lowering, tables)));
        }
        let Some(current) = self.current.clone() else {
            return internal_err!("a pipeline was lowered to no kernel");
        };
        let inputs = &current.0.inputs;
        self.runner.start(&current)?;
        let resident = self.copies(inputs, work.location.as_ref(), &arrays)?;
        let columns = (0..batches.len()).map(|batch| {
            let part = |(index, input): (usize, &KernelInput)| match resident.get(index) {
                Some(Some(_)) => Ok(KernelColumn::AllTrue),
                _ => self.part(input, &arrays[&input.source][batch]),
            };
            inputs.iter().enumerate().map(part).collect()
        });
        work.columns = columns.collect::<Result<_>>()?;
        work.resident = resident;
        Ok(())
    }

    /// The GPU's own copy of each of `inputs`, where it has one or should make one.
    fn copies(
        &mut self,
        inputs: &[KernelInput],
        location: Option<&(Segment, usize)>,
        arrays: &HashMap<Source, Vec<ArrayRef>>,
    ) -> Result<Vec<Option<Resident>>> {
        let mut copies = Vec::new();
        for (index, input) in inputs.iter().enumerate() {
            let (Some((segment, _)), Some(cache)) = (location, self.runner.cache()) else {
                break;
            };
            let arrays = &arrays[&input.source];
            let mut part = keepable(index, input, &arrays[0]);
            if input.part == ColumnPart::Codes {
                let mut dictionaries: Vec<_> = arrays.iter().map(dictionary).collect();
                dictionaries.dedup_by_key(|values| values.map(Arc::as_ptr));
                for values in dictionaries {
                    let follows = |values| self.grouping.follows(&input.source, values);
                    if part.is_some() && !values.map_or(Ok(false), follows)? {
                        part = None;
                    }
                }
            }
            let mut stats = RunStats::default();
            let copy = part.map(|part| cache.copy(segment, part, &mut stats));
            self.runner.count(0, &stats);
            match copy.transpose() {
                Ok(copy) => copies.push(copy.flatten()),
                Err(error) => {
                    return self
                        .runner
                        .fall_back(FallbackReason::Error(error))
                        .map(|()| Vec::new());
                }
            }
        }
        Ok(copies)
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
            let known = self.variant.observed.get(source).copied();
            let mut seen = known.unwrap_or_default();
            if let Some(join) = source.relation.checked_sub(1).filter(|_| known.is_none()) {
                seen = self.spec.builds[join].source(source)?.1;
            } else if source.relation == 0 && !arrays.contains_key(source) {
                let of_batch = |batch: &RecordBatch| {
                    let column = |index| Ok(batch.column(index).clone());
                    self.rows.sources[0].get(source, batch.num_rows(), column)
                };
                let computed = batches.iter().map(of_batch).collect::<Result<Vec<_>>>()?;
                seen = computed
                    .iter()
                    .fold(seen, |seen, array| seen.or(observed_properties(array)));
                arrays.insert(source.clone(), computed);
            }
            has_grown |= seen != known.unwrap_or_default();
            if known != Some(seen) {
                self.variant.observed.insert(source.clone(), seen);
            }
        }
        Ok(has_grown)
    }

    fn part(&mut self, input: &KernelInput, array: &ArrayRef) -> Result<KernelColumn> {
        let codes = match input.part {
            ColumnPart::Codes => self.grouping.encode(&input.source, array)?,
            ColumnPart::KeyCodes { relation, key } => {
                let known = self.key_codes.entry(input.clone()).or_default();
                self.spec.builds[relation - 1].strings[key].find(array, known)?
            }
            part => return KernelColumn::new(array, part),
        };
        Ok(KernelColumn::Values(Buffer::from_vec(codes)))
    }
}
