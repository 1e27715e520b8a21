//! Lowers whole-table aggregates to reductions that give DataFusion's partial states.

use datafusion::arrow::datatypes::DataType;
use datafusion::functions_aggregate::{average, count, min_max, sum};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use manylane_kernel::{ReduceOp, Reduction, Type, Value};

use super::{Lowered, Lowerer, NotFused, Output, kernel_type};

/// Whether `aggregate` has a kernel form if its arguments arrive as columns.
pub(crate) fn check_aggregate(aggregate: &AggregateExec) -> Lowered<()> {
    Lowerer::shallow(&aggregate.input().schema())
        .aggregate(aggregate)
        .map(drop)
}

/// The place of `reduction` in the sink, which gets it if it is new.
fn place(sink: &mut Vec<Reduction>, reduction: Reduction) -> usize {
    sink.iter()
        .position(|&known| known == reduction)
        .unwrap_or_else(|| {
            sink.push(reduction);
            sink.len() - 1
        })
}

impl Lowerer {
    pub(super) fn aggregate(
        &mut self,
        aggregate: &AggregateExec,
    ) -> Lowered<(Vec<Reduction>, Vec<Output>)> {
        if !aggregate.group_expr().is_true_no_grouping() {
            return Err(NotFused::no_form("grouping"));
        }
        if *aggregate.mode() != AggregateMode::Partial {
            return Err(NotFused::no_form("the final stage of an aggregate"));
        }
        let (mut sink, mut outputs) = (Vec::new(), Vec::new());
        for (call, filter) in aggregate.aggr_expr().iter().zip(aggregate.filter_expr()) {
            let mut mask = self.always;
            if let Some(filter) = filter {
                let filter = self.condition(filter, mask)?;
                mask = self.is_true(&filter);
            }
            let state = self.state(call, mask, &mut sink)?;
            if state.len() != call.state_fields()?.len() {
                return Err(NotFused::no_form(format_args!(
                    "the state of {}",
                    call.name()
                )));
            }
            outputs.extend(state);
        }
        Ok((sink, outputs))
    }

    fn state(
        &mut self,
        call: &AggregateFunctionExpr,
        mut mask: Value,
        sink: &mut Vec<Reduction>,
    ) -> Lowered<Vec<Output>> {
        let (function, arguments) = (call.fun(), call.expressions());
        let name = function.name();
        if call.is_distinct() {
            return Err(NotFused::no_form(format_args!("{name}(DISTINCT)")));
        }
        if !call.order_bys().is_empty() {
            return Err(NotFused::no_form(format_args!("{name} with ORDER BY")));
        }
        if *function == *count::count_udaf() {
            let evaluated = mask;
            for argument in &arguments {
                let valid = self.validity(argument, evaluated)?;
                mask = self.and(mask, valid);
            }
            let value = place(sink, Reduction::count(mask));
            return Ok(vec![Output::Reduced { value, rows: None }]);
        }
        let is_average = *function == *average::avg_udaf();
        let (op, argument) = match arguments.as_slice() {
            [x] if is_average || *function == *sum::sum_udaf() => (ReduceOp::Sum, x),
            [x] if *function == *min_max::min_udaf() => (ReduceOp::Min, x),
            [x] if *function == *min_max::max_udaf() => (ReduceOp::Max, x),
            _ => return Err(NotFused::no_form(format_args!("the aggregate {name}"))),
        };
        let a = self.operand(argument, mask)?;
        let value = match kernel_type(&a.ty)? {
            Type::Bool => self.b.convert(a.value, Type::U8),
            _ => a.value,
        };
        let keeps_type = *call.field().data_type() == a.ty;
        if !(keeps_type && op.accepts(self.b.ty(value))) || is_average && a.ty != DataType::Float64
        {
            return Err(NotFused::no_form(format_args!("{name} of {}", a.ty)));
        }
        let mask = self.and(mask, a.valid);
        let rows = place(sink, Reduction::count(mask));
        let value = place(sink, Reduction { op, value, mask });
        let result = Output::Reduced {
            value,
            rows: Some(rows),
        };
        Ok(match is_average {
            true => vec![
                Output::Reduced {
                    value: rows,
                    rows: None,
                },
                result,
            ],
            false => vec![result],
        })
    }
}
