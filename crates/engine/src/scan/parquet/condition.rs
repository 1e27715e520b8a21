//! Evaluates a scan's test on columns as they are decoded: integers in place, and strings once for each entry of their
//! dictionary.

use std::ops::RangeInclusive;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::{ArrowNativeType, DataType, SchemaRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions::math::nans::IsNanFunc;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, Literal};
use datafusion::physical_expr::utils::collect_columns;
use manylane_common::ExprRef;
use manylane_common::batch::bytes;
use manylane_common::types::is_text;
use manylane_cpu::wide;
use manylane_lower::Source;

use crate::batch::kernel_columns::{SourceEvaluator, pack};
use crate::join::key_set::{InKeySetExpr, KeySet};
use crate::plan::map_columns;

/// Gives the rows for which it is true, so that NULL counts as false.
pub(super) enum Condition {
    And(Box<[Condition; 2]>),
    Or(Box<[Condition; 2]>),
    Leaf(Box<Leaf>),
}

pub(super) struct Leaf {
    source: Source,
    evaluator: SourceEvaluator,
    shortcut: Option<Shortcut>,
}

/// A test of one column that needs no general evaluation.
enum Shortcut {
    /// The integers, dates or decimals that pass, or with `false` those that fail.
    Range(RangeInclusive<i128>, bool),
    /// The least and the greatest float that pass. So does NaN.
    Floats(f64, f64),
    Keys(Arc<KeySet>),
}

impl Condition {
    /// `expr` reads the columns of `schema`.
    pub(super) fn new(expr: &ExprRef, schema: &SchemaRef) -> Self {
        let columns = Vec::from_iter(collect_columns(expr).iter().map(Column::index));
        let is_of_text = matches!(columns[..], [only] if is_text(schema.field(only).data_type()));
        let keys = || {
            expr.downcast_ref::<InKeySetExpr>()
                .filter(|it| it.value.is::<Column>() && !is_of_text)
        };
        let shortcut = (as_range(expr).map(|(range, passes)| Shortcut::Range(range, passes)))
            .or_else(|| as_float_range(expr).map(|(low, high)| Shortcut::Floats(low, high)))
            .or_else(|| keys().map(|it| Shortcut::Keys(it.set.clone())));
        if let Some(binary) = expr
            .downcast_ref::<BinaryExpr>()
            .filter(|_| shortcut.is_none() && !is_of_text)
        {
            let sides =
                || Box::new([binary.left(), binary.right()].map(|side| Self::new(side, schema)));
            match binary.op() {
                Operator::And => return Self::And(sides()),
                Operator::Or => return Self::Or(sides()),
                _ => {}
            }
        }
        let place = |own: &Column| {
            Arc::new(Column::new(
                own.name(),
                columns
                    .iter()
                    .position(|&it| it == own.index())
                    .unwrap_or(0),
            )) as ExprRef
        };
        let source = Source {
            relation: 0,
            expr: Some(map_columns(expr, place)),
            columns,
            ty: DataType::Boolean,
        };
        Self::Leaf(Box::new(Leaf {
            source,
            evaluator: SourceEvaluator::new(schema.clone()),
            shortcut,
        }))
    }

    /// Whether it is a comparison of floats with a number.
    pub(super) fn is_of_floats(&self) -> bool {
        matches!(self, Self::Leaf(leaf) if matches!(leaf.shortcut, Some(Shortcut::Floats(..))))
    }

    /// Which of so many `rows` pass. `column` gives each of its columns.
    pub(super) fn passes(
        &mut self,
        rows: usize,
        column: &dyn Fn(usize) -> ArrayRef,
    ) -> Result<BooleanBuffer> {
        let leaf = match self {
            Self::And(sides) => {
                return Ok(&sides[0].passes(rows, column)? & &sides[1].passes(rows, column)?);
            }
            Self::Or(sides) => {
                return Ok(&sides[0].passes(rows, column)? | &sides[1].passes(rows, column)?);
            }
            Self::Leaf(leaf) => leaf,
        };
        let first = leaf.source.columns.first().map(|&index| column(index));
        let quick = match leaf.shortcut.as_ref().zip(first.as_ref()) {
            Some((Shortcut::Range(range, passes), values)) => in_range(values, (range, passes)),
            Some((&Shortcut::Floats(low, high), values)) => in_float_range(values, (low, high)),
            Some((Shortcut::Keys(set), values)) => Some(set.contains(values)?),
            None => None,
        };
        let (passes, nulls) = match quick.zip(first) {
            Some((passes, values)) => (passes, values.nulls().cloned()),
            None => (leaf
                .evaluator
                .get(&leaf.source, rows, |index| Ok(column(index)))?
                .as_boolean()
                .clone())
            .into_parts(),
        };
        Ok(nulls.map_or(passes.clone(), |nulls| &passes & nulls.inner()))
    }
}

fn as_range(expr: &ExprRef) -> Option<(RangeInclusive<i128>, bool)> {
    use ScalarValue as S;
    let test = expr.downcast_ref::<BinaryExpr>()?;
    if *test.op() == Operator::And {
        let ((a, true), (b, true)) = (as_range(test.left())?, as_range(test.right())?) else {
            return None;
        };
        let both = *a.start().max(b.start())..=*a.end().min(b.end());
        return (collect_columns(expr).len() == 1).then_some((both, true));
    }
    test.left().downcast_ref::<Column>()?;
    let value: i128 = match *test.right().downcast_ref::<Literal>()?.value() {
        S::Int8(value) => value?.into(),
        S::Int16(value) => value?.into(),
        S::Int32(value) | S::Date32(value) => value?.into(),
        S::Int64(value) | S::TimestampMillisecond(value, _) => value?.into(),
        S::TimestampMicrosecond(value, _) | S::TimestampNanosecond(value, _) => value?.into(),
        S::Decimal128(value, ..) => value?,
        _ => return None,
    };
    let (up_to, from) = (i128::MIN..=value, value..=i128::MAX);
    Some(match test.op() {
        Operator::Eq => (value..=value, true),
        Operator::NotEq => (value..=value, false),
        Operator::LtEq => (up_to, true),
        Operator::Gt => (up_to, false),
        Operator::GtEq => (from, true),
        Operator::Lt => (from, false),
        _ => return None,
    })
}

/// The fusion rule has added `OR isnan(x)` to most such tests.
fn as_float_range(expr: &ExprRef) -> Option<(f64, f64)> {
    let test = expr.downcast_ref::<BinaryExpr>()?;
    if *test.op() == Operator::Or {
        let is_nan = ScalarFunctionExpr::try_downcast_func::<IsNanFunc>(test.right().as_ref())?;
        let is_alike = test.left().children().first() == is_nan.args().first().as_ref();
        return as_float_range(test.left()).filter(|_| is_alike);
    }
    let value = match *test.right().downcast_ref::<Literal>()?.value() {
        ScalarValue::Float32(value) => value?.into(),
        ScalarValue::Float64(value) => value?,
        _ => return None,
    };
    // An infinity is kept even where it is the strict bound.
    let range = match test.op() {
        Operator::Eq => (value, value),
        Operator::Lt => (f64::NEG_INFINITY, value.next_down()),
        Operator::LtEq => (f64::NEG_INFINITY, value),
        Operator::Gt => (value.next_up(), f64::INFINITY),
        Operator::GtEq => (value, f64::INFINITY),
        _ => return None,
    };
    (test.left().is::<Column>() && !value.is_nan()).then_some(range)
}

fn in_float_range(array: &ArrayRef, (low, high): (f64, f64)) -> Option<BooleanBuffer> {
    let passes = move |value: f64| !((value < low) | (value > high));
    let values = bytes(array)?;
    Some(pack(&match array.data_type() {
        DataType::Float32 => wide::map(values.typed_data(), move |value: f32| passes(value.into())),
        DataType::Float64 => wide::map(values.typed_data(), passes),
        _ => return None,
    }))
}

/// Absent unless `array` has signed integers of at most 64 bits, of which some could be in `range`.
fn in_range(
    array: &ArrayRef,
    (range, passes): (&RangeInclusive<i128>, &bool),
) -> Option<BooleanBuffer> {
    fn of<T: ArrowNativeType + TryFrom<i128>>(
        values: &[T],
        range: &RangeInclusive<i128>,
        passes: bool,
    ) -> Option<BooleanBuffer> {
        let most = (1 << (8 * size_of::<T>() - 1)) - 1;
        let [low, high] =
            [*range.start().max(&!most), *range.end().min(&most)].map(|it| T::try_from(it).ok());
        let (low, high) = (low?, high?);
        Some(pack(&wide::map(values, move |value| {
            ((low <= value) & (value <= high)) == passes
        })))
    }
    let values = bytes(array)?;
    match array.data_type().primitive_width()? {
        1 => of::<i8>(values.typed_data(), range, *passes),
        2 => of::<i16>(values.typed_data(), range, *passes),
        4 => of::<i32>(values.typed_data(), range, *passes),
        8 => of::<i64>(values.typed_data(), range, *passes),
        _ => None,
    }
}
