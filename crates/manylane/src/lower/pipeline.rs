//! Lowers a pipeline's steps, one after another, and ends the kernel with its sink.

use std::sync::Arc;

use datafusion::physical_expr::expressions::{Column, Literal, lit};
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use manylane_kernel::{BinaryOp, Sink, Type, Value};

use super::{Lowered, Lowerer, Lowering, NotFused, Output, Slot, Variant};

/// The most instructions in a kernel, before optimisation. A GPU's compiler takes seconds over so
/// many.
const MAX_INSTRUCTIONS: usize = 4096;

/// The kernel of `steps`: filters and projections, each the input of the next, and perhaps an
/// aggregate at the end.
pub(crate) fn lower(steps: &[Arc<dyn ExecutionPlan>], variant: &Variant) -> Lowered<Lowering> {
    let schema = steps[0].children()[0].schema();
    let mut lowerer = Lowerer::new(schema.clone(), variant.clone());
    lowerer.slots = match variant.series {
        Some((start, step)) => vec![lowerer.series(start, step)?; schema.fields().len()],
        None => (0..schema.fields().len()).map(Slot::Input).collect(),
    };
    let mut reduced = None;
    for step in steps {
        if let Some(filter) = step.downcast_ref::<FilterExec>() {
            lowerer.filter(filter)?;
        } else if let Some(projection) = step.downcast_ref::<ProjectionExec>() {
            lowerer.project(projection)?;
        } else if let Some(aggregate) = step.downcast_ref::<AggregateExec>() {
            reduced = Some(lowerer.aggregate(aggregate)?);
        } else {
            return Err(NotFused::no_form(step.name()));
        }
        lowerer.schema = step.schema();
        lowerer.check_size()?;
    }
    let (sink, outputs) = match reduced {
        Some((reductions, outputs)) => (Sink::Reduce(reductions), outputs),
        None => lowerer.emit(),
    };
    let kernel = lowerer
        .b
        .finish(sink)
        .map_err(|error| NotFused(error.to_string()))?;
    Ok(Lowering {
        kernel: kernel.optimize(),
        inputs: lowerer.inputs.into_iter().map(|(input, _)| input).collect(),
        arguments: lowerer.arguments,
        outputs,
        reads: lowerer.reads,
    })
}

/// For each column that `steps` give, the input column that it is an unchanged copy of, if any.
pub(crate) fn passthrough(steps: &[Arc<dyn ExecutionPlan>]) -> Vec<Option<usize>> {
    let outputs = lower(steps, &Variant::default()).map(|lowering| lowering.outputs);
    let source = |output| match output {
        Output::Input(index) => Some(index),
        _ => None,
    };
    outputs
        .unwrap_or_default()
        .into_iter()
        .map(source)
        .collect()
}

impl Lowerer {
    fn check_size(&self) -> Lowered<()> {
        match self.b.instructions() > MAX_INSTRUCTIONS {
            true => Err(NotFused(format!(
                "it needs more than {MAX_INSTRUCTIONS} instructions"
            ))),
            false => Ok(()),
        }
    }

    fn series(&mut self, start: i64, step: i64) -> Lowered<Slot> {
        let start = self.argument(&lit(start))?;
        let index = self.b.row_index();
        let mut offset = self.b.bitcast(index, Type::I64);
        if step != 1 {
            let step = self.argument(&lit(step))?;
            offset = self.b.binary(BinaryOp::Mul, offset, step.value);
        }
        let value = self.b.binary(BinaryOp::Add, start.value, offset);
        Ok(Slot::Computed(start.with_value(value)))
    }

    fn filter(&mut self, filter: &FilterExec) -> Lowered<()> {
        for conjunct in split_conjunction(filter.predicate()) {
            let condition = self.condition(conjunct, self.always)?;
            let keep = self.is_true(&condition);
            self.b.filter(keep);
            self.check_size()?;
        }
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
            slots.push(if let Some(column) = expr.downcast_ref::<Column>() {
                self.slots[column.index()].clone()
            } else if let Some(literal) = expr.downcast_ref::<Literal>() {
                Slot::Literal(literal.value().clone())
            } else {
                Slot::Computed(self.operand(expr, self.always)?)
            });
            self.check_size()?;
        }
        self.slots = slots;
        Ok(())
    }

    fn emit(&self) -> (Sink, Vec<Output>) {
        let mut sink: Vec<Value> = Vec::new();
        let mut place = |value| {
            sink.iter()
                .position(|&known| known == value)
                .unwrap_or_else(|| {
                    sink.push(value);
                    sink.len() - 1
                })
        };
        let outputs = self.slots.iter().map(|slot| match slot {
            Slot::Input(index) => Output::Input(*index),
            Slot::Literal(value) => Output::Literal(value.clone()),
            Slot::Computed(operand) => Output::Emitted {
                values: place(operand.value),
                validity: (operand.valid != self.always).then(|| place(operand.valid)),
            },
        });
        let outputs = outputs.collect();
        (Sink::Emit(sink), outputs)
    }
}
