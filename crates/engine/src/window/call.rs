//! Reads one of DataFusion's window expressions as a function that is computed here.

use std::fmt::Debug;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::functions_window::{cume_dist, lead_lag, nth_value, ntile, rank, row_number};
use datafusion::logical_expr::{WindowFrame, WindowFrameBound, WindowFrameUnits, WindowUDF};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_expr::window::{
    PlainAggregateWindowExpr, SlidingAggregateWindowExpr, StandardWindowExpr, WindowExpr,
};
use datafusion::physical_plan::windows::WindowUDFExpr;
use manylane_common::{ExprRef, join};
use manylane_lower::{AggregateKind, Lowered, NotFused};

use super::aggregate::WindowAggregate;
use super::range;
use super::ranking::Ranking;
use super::value::ValueFunction;
use crate::batch::ranks::has_order;
use crate::plan::has_filter;

#[derive(Debug)]
pub(crate) struct WindowCall {
    pub(super) function: WindowFunction,
    /// The column that it reads, if any.
    pub(super) argument: Option<usize>,
    /// For a ranking, which has none, the current row.
    pub(super) frame: Arc<WindowFrame>,
    /// What `EXPLAIN` shows.
    pub(super) label: String,
}

#[derive(Debug)]
pub(super) enum WindowFunction {
    Ranking(Ranking),
    Value(ValueFunction),
    Aggregate(WindowAggregate),
}

impl WindowCall {
    /// `column` gives the column that will hold an expression on the input, which has this `schema`.
    pub(crate) fn of(
        expr: &dyn WindowExpr,
        schema: &SchemaRef,
        mut column: impl FnMut(&ExprRef) -> (usize, ExprRef),
    ) -> Lowered<Self> {
        let (any, mut frame) = (expr.as_any(), expr.get_window_frame().clone());
        let plain = any
            .downcast_ref()
            .map(PlainAggregateWindowExpr::get_aggregate_expr);
        let sliding = any
            .downcast_ref()
            .map(SlidingAggregateWindowExpr::get_aggregate_expr);
        let standard = any
            .downcast_ref()
            .map(StandardWindowExpr::get_standard_func_expr);
        let standard =
            standard.and_then(|function| function.as_any().downcast_ref::<WindowUDFExpr>());
        let (name, function, mut shown) = match (plain.or(sliding), standard) {
            (Some(_), _) if has_filter(expr) => {
                return Err(NotFused::no_form("FILTER on a window"));
            }
            (Some(call), _) => (
                call.fun().name(),
                aggregate(call, schema)?,
                call.expressions(),
            ),
            (_, Some(call)) => {
                let function = standard_function(call, expr.field()?.data_type(), &mut frame)?;
                (call.fun().name(), function, call.args().to_vec())
            }
            _ => return Err(NotFused::no_form("this window function")),
        };
        if range::offsets(&frame).next().is_some() {
            range::check(&frame, expr.order_by(), schema)?;
        }
        let is_constant = |expr: &ExprRef| literal(expr).is_some_and(|value| !value.is_null());
        let argument = match &function {
            WindowFunction::Ranking(_) => None,
            WindowFunction::Aggregate(WindowAggregate::Count) if is_constant(&shown[0]) => None,
            _ => Some(column(&expr.expressions()[0])),
        };
        if let Some((_, column)) = &argument {
            shown[0] = column.clone();
        }
        let mut label = format!("{name}({})", join(shown, ", "));
        if matches!(
            function,
            WindowFunction::Value(ValueFunction {
                ignores_nulls: true,
                ..
            })
        ) {
            label += " IGNORE NULLS";
        }
        if Arc::ptr_eq(&frame, expr.get_window_frame()) {
            label += &format!(" {frame}");
        }
        Ok(Self {
            function,
            argument: argument.map(|(index, _)| index),
            frame,
            label,
        })
    }

    /// The most rows after a row and its peers that its result depends on, if there is a most.
    pub(crate) fn rows_ahead(&self) -> Option<usize> {
        let WindowFrameBound::Following(end) = &self.frame.end_bound else {
            return (!self.waits_for_end()).then_some(0);
        };
        match (&self.function, &self.frame.start_bound, end) {
            _ if self.uses_peers() => None,
            (_, _, ScalarValue::UInt64(Some(rows))) => usize::try_from(*rows).ok(),
            (
                WindowFunction::Value(value_function),
                WindowFrameBound::Following(ScalarValue::UInt64(Some(1))),
                _,
            ) => usize::try_from(value_function.nth)
                .ok()
                .filter(|_| !value_function.ignores_nulls),
            _ => None,
        }
    }

    /// Whether it depends on which rows are peers.
    pub(crate) fn uses_peers(&self) -> bool {
        match self.function {
            WindowFunction::Ranking(ranking) => ranking.uses_peers(),
            _ => self.frame.units != WindowFrameUnits::Rows,
        }
    }

    /// So many first rows of a partition, with any peers that it uses, are all whose result is at most `bound`.
    pub(crate) fn leading_rows(&self, bound: usize) -> Option<usize> {
        match self.function {
            WindowFunction::Ranking(Ranking::RowNumber | Ranking::Rank) => Some(bound),
            WindowFunction::Ranking(Ranking::DenseRank) => (bound <= 1).then_some(1),
            _ => None,
        }
    }

    /// Whether no result is known before the partition has ended.
    pub(super) fn waits_for_end(&self) -> bool {
        match &self.function {
            WindowFunction::Ranking(ranking) => ranking.needs_size(),
            WindowFunction::Value(value_function) if value_function.nth > 0 => false,
            _ => self.frame.end_bound.is_unbounded(),
        }
    }
}

/// Whether the last field of `value` is as in `text`. DataFusion has no other way to read some of its fields.
fn ends_with(value: &dyn Debug, text: &str) -> bool {
    format!("{value:?}").ends_with(&format!(" {text} }}"))
}

fn literal(expr: &ExprRef) -> Option<&ScalarValue> {
    expr.downcast_ref().map(Literal::value)
}

fn aggregate(call: &AggregateFunctionExpr, schema: &SchemaRef) -> Lowered<WindowFunction> {
    use {AggregateKind as K, DataType as T};
    let (kind, name) = (AggregateKind::of(call)?, call.fun().name());
    let ([argument], false) = (&call.expressions()[..], call.is_distinct()) else {
        return Err(NotFused::no_form(format_args!(
            "{name} of DISTINCT or several values in a window"
        )));
    };
    let (ty, result) = (
        argument.data_type(schema)?,
        call.field().data_type().clone(),
    );
    Ok(WindowFunction::Aggregate(match (kind, &ty) {
        (K::Count, _) => WindowAggregate::Count,
        (K::Sum, T::Int32 | T::Int64 | T::UInt64 | T::Float64 | T::Decimal128(_, 0..)) => {
            WindowAggregate::Sum
        }
        (K::Average, T::Int64 | T::Float64 | T::Decimal128(_, 0..)) => WindowAggregate::Average,
        (K::Min | K::Max, _) if has_order(&ty) && ty == result => WindowAggregate::Extreme {
            is_max: kind == K::Max,
        },
        (K::Variance, T::Float64) => WindowAggregate::Spread {
            is_sample: !name.ends_with("_pop"),
            is_root: name.starts_with("stddev"),
        },
        _ => {
            return Err(NotFused::no_form(format_args!(
                "{name} of {ty} in a window"
            )));
        }
    }))
}

/// Sets `frame` for a function that takes no notice of the one it is given.
fn standard_function(
    call: &WindowUDFExpr,
    ty: &DataType,
    frame: &mut Arc<WindowFrame>,
) -> Lowered<WindowFunction> {
    use WindowFrameBound::{CurrentRow, Following, Preceding};
    let is = |known: Arc<WindowUDF>| known == *call.fun();
    let no_form = || NotFused::no_form(format_args!("the window function {}", call.fun().name()));
    let constant = |position: usize| {
        call.args()
            .get(position)
            .map(|arg| literal(arg).ok_or_else(no_form))
    };
    let number = |position: usize| -> Lowered<i64> {
        let Some(value) = constant(position).transpose()? else {
            return Ok(1);
        };
        match value.cast_to(&DataType::Int64)? {
            ScalarValue::Int64(Some(number)) if number > i64::MIN => Ok(number),
            _ => Err(no_form()),
        }
    };
    let rows = |start, end| Arc::new(WindowFrame::new_bounds(WindowFrameUnits::Rows, start, end));
    let rankings = [
        (row_number::row_number_udwf(), Ranking::RowNumber),
        (rank::rank_udwf(), Ranking::Rank),
        (rank::dense_rank_udwf(), Ranking::DenseRank),
        (rank::percent_rank_udwf(), Ranking::PercentRank),
        (cume_dist::cume_dist_udwf(), Ranking::CumeDist),
    ];
    let mut ranking = rankings
        .into_iter()
        .find_map(|(known, ranking)| is(known).then_some(ranking));
    if is(ntile::ntile_udwf()) {
        ranking = Some(Ranking::Ntile(number(0)? as u64));
    }
    if let Some(ranking) = ranking {
        *frame = rows(CurrentRow, CurrentRow);
        return Ok(WindowFunction::Ranking(ranking));
    }
    let mut value_function = ValueFunction {
        nth: 1,
        ignores_nulls: !ends_with(call, "ignore_nulls: false"),
        default: None,
    };
    if is(lead_lag::lag_udwf()) || is(lead_lag::lead_udwf()) {
        // A row so far ahead is the one so far into the frame of all later rows.
        value_function.nth = number(1)? * if is(lead_lag::lag_udwf()) { -1 } else { 1 };
        let default = constant(2).transpose()?.filter(|value| !value.is_null());
        value_function.default = default.map(|value| value.cast_to(ty)).transpose()?;
        let (one, all) = (ScalarValue::UInt64(Some(1)), ScalarValue::UInt64(None));
        *frame = match value_function.nth {
            1.. => rows(Following(one), Following(all)),
            ..0 => rows(Preceding(all), Preceding(one)),
            0 => {
                (value_function.nth, value_function.default) = (1, None);
                rows(CurrentRow, CurrentRow)
            }
        };
    } else if is(nth_value::last_value_udwf()) {
        value_function.nth = -1;
    } else if is(nth_value::nth_value_udwf()) {
        value_function.nth = number(1)?;
    } else if !is(nth_value::first_value_udwf()) {
        return Err(no_form());
    }
    match value_function.nth == 0
        || ty.is_null()
        || matches!(ty, DataType::Union(..) | DataType::RunEndEncoded(..))
    {
        true => Err(no_form()),
        false => Ok(WindowFunction::Value(value_function)),
    }
}
