//! Lowers aggregates to DataFusion's partial states, which its final stage merges. That is why any mix
//! of devices can share a query.
//!
//! Those of a whole table become reductions, which run on vector units, if each call has one. All
//! others go to a [grouping sink](super::group).

use datafusion::arrow::datatypes::DataType;
use datafusion::functions_aggregate::{average, bool_and_or, count, median, min_max, sum};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode, AggregateMode};
use datafusion::physical_plan::{ExecutionPlanProperties, InputOrderMode};
use manylane_common::ExprRef;
use manylane_functions::float::Statistic;
use manylane_functions::number::{Total, percentile};
use manylane_kernel::{BinaryOp, ReduceOp, Reduction, Sink, Type, Value};

use super::decimal::digits;
use super::{Finish, Lowerer, intern};
use crate::not_fused::{Lowered, NotFused};
use crate::types::kernel_type;
use crate::upstream::float_extremes::FloatExtreme;

/// An aggregate function that has a kernel form, by the state that it keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AggregateKind {
    /// Of rows, or of values that are not NULL.
    Count,
    /// A running total.
    Sum,
    /// A count and a sum.
    Average,
    /// Or `bool_and`.
    Min,
    /// Or `bool_or`.
    Max,
    /// Or a standard deviation.
    Variance,
    /// Or a correlation or a regression.
    Covariance,
    /// Or a percentile. Its state is all values.
    Median,
}

impl AggregateKind {
    /// Goes by the implementation, so that a user's function with a built-in's name is left alone.
    pub fn of(call: &AggregateFunctionExpr) -> Lowered<Self> {
        let name = call.fun().name();
        // The order of a percentile tells only from which end to count.
        if !call.is_distinct()
            && [median::median_udaf(), percentile()]
                .iter()
                .any(|it| **it == *call.fun())
        {
            return Ok(Self::Median);
        }
        // The mean of values with an infinity is not that of their distances.
        let of_pairs = |own: Statistic| {
            own.arity() == 2 && !matches!(own, Statistic::RegrAvgx | Statistic::RegrAvgy)
        };
        if !call.is_distinct() && Statistic::of(call.fun()).is_some_and(of_pairs) {
            return Ok(Self::Covariance);
        }
        if !call.order_bys().is_empty() {
            return Err(NotFused::no_form(format_args!("{name} with ORDER BY")));
        }
        let known = [
            (count::count_udaf(), Self::Count),
            (sum::sum_udaf(), Self::Sum),
            (average::avg_udaf(), Self::Average),
            (Total::Sum.udaf(), Self::Sum),
            (Total::Average.udaf(), Self::Average),
            (min_max::min_udaf(), Self::Min),
            (min_max::max_udaf(), Self::Max),
            (FloatExtreme::udaf(false), Self::Min),
            (FloatExtreme::udaf(true), Self::Max),
            (bool_and_or::bool_and_udaf(), Self::Min),
            (bool_and_or::bool_or_udaf(), Self::Max),
            (Statistic::VarSamp.udaf(), Self::Variance),
            (Statistic::VarPop.udaf(), Self::Variance),
            (Statistic::StddevSamp.udaf(), Self::Variance),
            (Statistic::StddevPop.udaf(), Self::Variance),
        ];
        let found = known.into_iter().find(|(known, _)| **known == *call.fun());
        let found = found.map(|(_, function)| function);
        found
            .filter(|&function| function == Self::Count || call.expressions().len() == 1)
            .ok_or_else(|| NotFused::no_form(format_args!("the aggregate {name}")))
    }
}

/// One column of the partial state of an aggregate without groups.
#[derive(Clone, Copy, Debug)]
pub struct TotalColumn {
    /// The index in the sink of its reduction.
    pub value: usize,
    /// That of a count. The value is NULL if the count is zero.
    pub rows: Option<usize>,
    /// For a sum of integers that may wrap within a run, that of the sum of their upper 32 bits.
    pub upper: Option<usize>,
}

/// Whether `aggregate` has a kernel form if its keys and arguments arrive as columns.
pub fn check_aggregate(aggregate: &AggregateExec) -> Lowered<()> {
    let (input, keys) = (aggregate.input(), aggregate.group_expr());
    let is_streamed = input.equivalence_properties().output_ordering().is_some()
        && *aggregate.input_order_mode() != InputOrderMode::Linear;
    let distinct = aggregate
        .aggr_expr()
        .iter()
        .filter(|call| call.is_distinct());
    let distinct = distinct.map(|call| call.expressions());
    let why = if aggregate.mode().input_mode() == AggregateInputMode::Partial {
        "it merges the partial results of all partitions"
    } else if keys.has_grouping_set() {
        "a kernel makes only the finest of its grouping sets"
    } else if keys.is_true_no_grouping()
        && distinct
            .clone()
            .any(|a| Some(&a) != distinct.clone().next().as_ref())
    {
        "a set for each DISTINCT value is smaller than one of their combinations"
    } else if aggregate.limit_options().is_some() {
        "it stops at the first groups that a LIMIT needs"
    } else if !keys.is_true_no_grouping() && (is_streamed || input.boundedness().is_unbounded()) {
        "its input comes in order, so it needs no table of groups"
    } else {
        Lowerer::shallow(&input.schema()).aggregate(aggregate)?;
        match aggregate.mode() {
            AggregateMode::Partial => return Ok(()),
            _ => "DataFusion has made its two stages one",
        }
    };
    Err(NotFused(why.to_owned()))
}

/// Refuses a call whose state in DataFusion is not the `columns` that we made for it.
pub(super) fn check_state(call: &AggregateFunctionExpr, columns: usize) -> Lowered<()> {
    if columns != call.state_fields()?.len() {
        return Err(NotFused::no_form(format_args!(
            "the state of {}",
            call.name()
        )));
    }
    Ok(())
}

impl Lowerer {
    pub(super) fn aggregate(&mut self, aggregate: &AggregateExec) -> Lowered<(Sink, Finish)> {
        let reduces = |call: &AggregateFunctionExpr| {
            let mut types = call
                .expressions()
                .into_iter()
                .map(|a| a.data_type(&self.schema));
            match AggregateKind::of(call) {
                _ if call.is_distinct() => false,
                Ok(AggregateKind::Count) | Err(_) => true,
                Ok(AggregateKind::Variance | AggregateKind::Covariance | AggregateKind::Median) => {
                    false
                }
                Ok(_) => types.all(|ty| ty.is_ok_and(|ty| digits(&ty).is_none())),
            }
        };
        if !(aggregate.group_expr().is_true_no_grouping()
            && aggregate.aggr_expr().iter().all(|call| reduces(call)))
        {
            let (sink, layout) = self.group(aggregate)?;
            return Ok((sink, Finish::Groups(layout)));
        }
        let (mut sink, mut totals) = (Vec::new(), Vec::new());
        for (call, filter) in aggregate.aggr_expr().iter().zip(aggregate.filter_expr()) {
            let mask = self.call_mask(filter.as_ref())?;
            let state = self.state(call, mask, &mut sink)?;
            check_state(call, state.len())?;
            totals.extend(state);
        }
        Ok((Sink::Reduce(sink), Finish::Totals(totals)))
    }

    /// The rows that a call with this `FILTER` takes.
    pub(super) fn call_mask(&mut self, filter: Option<&ExprRef>) -> Lowered<Value> {
        let Some(filter) = filter else {
            return Ok(self.always);
        };
        let filter = self.condition(filter, self.always)?;
        Ok(self.is_true(&filter))
    }

    /// The rows of `mask` in which none of `arguments` is NULL.
    pub(super) fn all_valid(&mut self, arguments: &[ExprRef], mask: Value) -> Lowered<Value> {
        arguments.iter().try_fold(mask, |counted, argument| {
            let valid = self.validity(argument, mask)?;
            Ok(self.and(counted, valid))
        })
    }

    fn state(
        &mut self,
        call: &AggregateFunctionExpr,
        mask: Value,
        sink: &mut Vec<Reduction>,
    ) -> Lowered<Vec<TotalColumn>> {
        let (function, arguments) = (AggregateKind::of(call)?, call.expressions());
        let count = |value| TotalColumn {
            value,
            rows: None,
            upper: None,
        };
        let op = match function {
            AggregateKind::Count
            | AggregateKind::Variance
            | AggregateKind::Covariance
            | AggregateKind::Median => {
                let counted = self.all_valid(&arguments, mask)?;
                return Ok(vec![count(intern(sink, Reduction::count(counted)))]);
            }
            AggregateKind::Sum | AggregateKind::Average => ReduceOp::Sum,
            AggregateKind::Min => ReduceOp::Min,
            AggregateKind::Max => ReduceOp::Max,
        };
        let a = self.operand(&arguments[0], mask)?;
        let is_exact = Total::of(call.fun()).is_some();
        let value = match kernel_type(&a.ty)? {
            Type::I32 if is_exact => self.b.convert(a.value, Type::I64),
            Type::Bool => self.b.convert(a.value, Type::U8),
            _ => a.value,
        };
        let (is_average, keeps_type) = (
            function == AggregateKind::Average,
            *call.field().data_type() == a.ty || is_exact,
        );
        let can_average = is_exact || a.ty == DataType::Float64;
        if !(keeps_type && op.accepts(self.b.ty(value))) || is_average && !can_average {
            let name = call.fun().name();
            return Err(NotFused::no_form(format_args!("{name} of {}", a.ty)));
        }
        let mask = self.and(mask, a.valid);
        let rows = intern(sink, Reduction::count(mask));
        let upper = (is_exact && !self.fits(value, Type::I32)).then(|| {
            let value = self.b.binary_with(BinaryOp::Shr, value, 32);
            intern(sink, Reduction { op, value, mask })
        });
        let result = TotalColumn {
            upper,
            value: intern(sink, Reduction { op, value, mask }),
            rows: Some(rows),
        };
        Ok(match is_average {
            true => vec![count(rows), result],
            false => vec![result],
        })
    }
}
