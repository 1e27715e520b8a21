//! Lowers a pipeline's steps, one after another, and ends the kernel with its sink.

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::physical_expr::expressions::{Literal, lit};
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use manylane_common::types::is_text;
use manylane_common::{ExprRef, Plan};
use manylane_kernel::{BinaryOp, Sink, Type, Value};

use super::join::JoinEnding;
use super::source::{Source, Variant};
use super::text::is_derived;
use super::{ColumnSlot, Finish, Lowerer, Lowering, OutputColumn, Relation, RowLayout, intern};
use crate::not_fused::{Lowered, NotFused};
use crate::steps::{TopKFilterExec, step_input};

/// The most instructions in a kernel, before optimisation. A GPU's compiler takes seconds over so
/// many.
const MAX_INSTRUCTIONS: usize = 4096;

/// The most joins in a kernel. Each may nest a loop, and the CPU recurses into those.
const MAX_JOINS: usize = 16;

/// The kernel of `steps`, each of which is the input of the next. Only the last may be an aggregate,
/// a top-k or a join that [ends a pipeline](crate::ends_pipeline).
pub fn lower(steps: &[Plan], variant: &Variant) -> Lowered<Lowering> {
    let (mut lowerer, (sink, finish)) = Lowerer::run(steps, variant)?;
    let kernel = std::mem::take(&mut lowerer.b).finish(sink);
    let kernel = kernel.map_err(|error| NotFused(error.to_string()))?;
    Ok(Lowering {
        kernel: if variant.is_dry_run {
            kernel
        } else {
            kernel.optimize()
        },
        inputs: lowerer.inputs,
        tables: lowerer.tables,
        arguments: lowerer.arguments,
        sources: lowerer.sources,
        finish,
    })
}

/// For each column that `steps` give, the relation and the column that it is a copy of, if any.
pub fn passthrough(steps: &[Plan]) -> Vec<Option<(usize, usize)>> {
    let Ok((_, (_, Finish::Rows(layout)))) = Lowerer::run(steps, &Variant::default()) else {
        return Vec::new();
    };
    let origin = |output: &OutputColumn| match output {
        OutputColumn::Source(source) => Some((source.relation, source.column()?)),
        _ => None,
    };
    layout.outputs.iter().map(origin).collect()
}

impl Lowerer {
    fn run(steps: &[Plan], variant: &Variant) -> Lowered<(Self, (Sink, Finish))> {
        let schema = step_input(&steps[0]).schema();
        let mut lowerer = Self::new(schema.clone(), variant.clone());
        lowerer.slots = lowerer.add_relation(schema.clone(), None);
        if let Some((start, step, len)) = variant.series {
            lowerer.slots = vec![lowerer.series(start, step, len)?; schema.fields().len()];
        }
        let (mut aggregated, mut order) = (None, None);
        for step in steps {
            lowerer.had_dropped = lowerer.has_dropped;
            if let Some(filter) = step.downcast_ref::<FilterExec>() {
                lowerer.filter(filter)?;
            } else if let Some(projection) = step.downcast_ref::<ProjectionExec>() {
                lowerer.project(projection)?;
            } else if let Some(join) = step.downcast_ref::<HashJoinExec>() {
                lowerer.join(join)?;
            } else if let Some(top) = step.downcast_ref::<TopKFilterExec>() {
                order = Some(lowerer.top_k(&top.key)?);
            } else if let Some(aggregate) = step.downcast_ref::<AggregateExec>() {
                aggregated = Some(lowerer.aggregate(aggregate)?);
            } else {
                return Err(NotFused::no_form(step.name()));
            }
            lowerer.schema = step.schema();
            lowerer.check_size()?;
        }
        let end = aggregated.unwrap_or_else(|| lowerer.emit(order));
        Ok((lowerer, end))
    }

    /// Only a dry run is limited: what it has accepted must run.
    fn check_size(&self) -> Lowered<()> {
        let why = match self.variant.is_dry_run {
            true if self.b.instructions() > MAX_INSTRUCTIONS => (MAX_INSTRUCTIONS, "instructions"),
            true if self.relations.len() > 1 + MAX_JOINS => (MAX_JOINS, "joins"),
            _ => return Ok(()),
        };
        Err(NotFused(format!("it needs more than {} {}", why.0, why.1)))
    }

    /// Gives the slots of the relation's columns.
    pub(super) fn add_relation(
        &mut self,
        schema: SchemaRef,
        row: Option<Value>,
    ) -> Vec<ColumnSlot> {
        let slots = schema.fields().iter().enumerate().map(|(index, field)| {
            ColumnSlot::Source(Source {
                relation: self.relations.len(),
                columns: vec![index],
                expr: None,
                ty: field.data_type().clone(),
            })
        });
        let slots = slots.collect();
        self.relations.push(Relation { schema, row });
        slots
    }

    fn series(&mut self, start: i64, step: i64, len: u64) -> Lowered<ColumnSlot> {
        let first = i128::from(start);
        let last = first + i128::from(step) * i128::from(len.saturating_sub(1));
        let start = self.argument(&lit(start))?;
        let index = self.b.row_index();
        let mut offset = self.b.bitcast(index, Type::I64);
        if step != 1 {
            let step = self.argument(&lit(step))?;
            offset = self.b.binary(BinaryOp::Mul, offset, step.value);
        }
        let value = self.b.binary(BinaryOp::Add, start.value, offset);
        self.bounds
            .insert(value, (first.min(last), first.max(last)));
        Ok(ColumnSlot::Computed(start.with_value(value)))
    }

    /// Drops the rows for which `condition` is false.
    pub(super) fn keep(&mut self, condition: Value) {
        self.b.filter(condition);
        self.has_dropped = true;
    }

    pub(super) fn filter_by(&mut self, predicate: &ExprRef) -> Lowered<()> {
        for conjunct in split_conjunction(predicate) {
            let condition = self.condition(conjunct, self.always)?;
            let keep = self.is_true(&condition);
            self.keep(keep);
            self.check_size()?;
        }
        Ok(())
    }

    fn filter(&mut self, filter: &FilterExec) -> Lowered<()> {
        self.filter_by(filter.predicate())?;
        if let Some(columns) = filter.projection() {
            self.slots = columns
                .iter()
                .map(|&index| self.slots[index].clone())
                .collect();
        }
        Ok(())
    }

    fn project(&mut self, projection: &ProjectionExec) -> Lowered<()> {
        let mut slots = Vec::new();
        for expr in projection.expr().iter().map(|projected| &projected.expr) {
            slots.push(if let Some(slot) = self.slot(expr) {
                slot.clone()
            } else if let Some(literal) = expr.downcast_ref::<Literal>() {
                ColumnSlot::Literal(literal.value().clone())
            } else if is_text(&expr.data_type(&self.schema)?) || is_derived(expr, &self.schema) {
                // If it only bypasses the kernel, it is computed for the rows that come out.
                ColumnSlot::Source(self.derive(expr)?)
            } else {
                ColumnSlot::Computed(self.operand_or_half(expr, self.always)?)
            });
            self.check_size()?;
        }
        self.slots = slots;
        Ok(())
    }

    fn emit(&mut self, order: Option<Value>) -> (Sink, Finish) {
        let mut sink: Vec<Value> = Vec::new();
        let mut rows = vec![None; self.relations.len()];
        if self.b.repeats() {
            let row = self.b.row_index();
            self.relations[0].row = Some(self.b.convert(row, Type::U32));
        }
        for index in 0..self.slots.len() {
            if let ColumnSlot::Computed(a) = self.slots[index].clone()
                && a.ty == DataType::Float16
            {
                self.slots[index] = ColumnSlot::Computed(a.with_value(self.narrow_half(a.value)));
            }
        }
        let outputs = self.slots.iter().map(|slot| match slot {
            ColumnSlot::Source(source) => {
                let row = self.relations[source.relation].row;
                rows[source.relation] = row.map(|row| intern(&mut sink, row));
                OutputColumn::Source(source.clone())
            }
            ColumnSlot::Literal(value) => OutputColumn::Literal(value.clone()),
            ColumnSlot::Computed(a) => OutputColumn::Emitted {
                values: intern(&mut sink, a.value),
                high: a.high.map(|high| intern(&mut sink, high)),
                validity: (a.valid != self.always).then(|| intern(&mut sink, a.valid)),
            },
        });
        let layout = RowLayout {
            outputs: outputs.collect(),
            rows,
            ending: self.ending.map(|(marks, pairs)| JoinEnding {
                marks: marks.map(|row| intern(&mut sink, row)),
                pairs: pairs.map(|pairs| pairs.map(|flag| intern(&mut sink, flag))),
            }),
            order: order.map(|order| intern(&mut sink, order)),
        };
        (Sink::Emit(sink), Finish::Rows(layout))
    }
}
