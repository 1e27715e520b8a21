//! The tests that a scan can apply before it decodes the other columns, and which of them are worth it.
//!
//! The filter above applies them again. So a test need only keep every row that the filter would, and must not fail.

use std::ops::RangeInclusive;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, new_null_array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::{ArrowNativeType, DataType, Schema, SchemaRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions::math::nans::IsNanFunc;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, Column, DynamicFilterPhysicalExpr, InListExpr, IsNotNullExpr, IsNullExpr, Literal,
    NotExpr,
};
use datafusion::physical_expr::utils::{collect_columns, reassign_expr_columns};
use datafusion::physical_expr::{ScalarFunctionExpr, split_conjunction};
use manylane_common::ExprRef;
use manylane_common::batch::bytes;
use manylane_cpu::wide;
use manylane_lower::{Fallibility, Source, fallibility, is_derived};

use super::file::OpenFile;
use crate::batch::kernel_columns::{SourceEvaluator, pack};
use crate::plan::is_number;

/// A test that has not paid is left out of twice as many batches each time, up to so many.
const MAX_PAUSE: usize = 32;

/// One conjunct of the scan's predicate.
pub(super) struct Test {
    /// Its columns are among those that the scan reads.
    pub source: Source,
    evaluator: SourceEvaluator,
    /// For a comparison of integers, dates or decimals with a constant: the integers that pass, or with `false` those that fail.
    range: Option<(RangeInclusive<i128>, bool)>,
    /// For a comparison of floats with a constant: the least and the greatest that pass. So does NaN.
    floats: Option<(f64, f64)>,
    /// Whether it takes about as long as the decoding that it could save.
    pub is_slow: bool,
    is_dynamic: bool,
    /// The batches that it was last left out of, and those of them that are still to come.
    pause: usize,
    paused_for: usize,
}

/// A partition's tests, the cheapest first.
#[derive(Default)]
pub(super) struct ScanFilter {
    /// What they were made from: a file, and the state of its predicate's dynamic filters.
    made_for: Option<(Arc<OpenFile>, u64)>,
    pub tests: Vec<Test>,
}

impl ScanFilter {
    /// Brings the tests up to date, for a row group of `file` whose columns take these bytes.
    pub(super) fn update(
        &mut self,
        file: &Arc<OpenFile>,
        len_bytes: impl Fn(usize) -> i64,
    ) -> Result<()> {
        let generation = file.generation();
        let known = (self.made_for.replace((file.clone(), generation)))
            .filter(|it| Arc::ptr_eq(&it.0, file));
        if known.as_ref().is_some_and(|known| known.1 == generation) {
            return Ok(());
        }
        self.tests
            .retain(|test| known.is_some() && !test.is_dynamic);
        for conjunct in file.predicate.iter().flat_map(split_conjunction) {
            match conjunct.downcast_ref::<DynamicFilterPhysicalExpr>() {
                Some(dynamic) if is_simple(conjunct, &file.schema) => {
                    let current = dynamic.current()?;
                    let parts = split_conjunction(&current).into_iter();
                    self.tests
                        .extend(parts.filter_map(|part| Test::new(part, file, true)));
                }
                None if known.is_none() => self.tests.extend(Test::new(conjunct, file, false)),
                _ => {}
            }
        }
        self.tests.sort_by_key(|test| {
            let len_bytes: i64 = test
                .source
                .columns
                .iter()
                .map(|&it| len_bytes(it))
                .fold(0, i64::saturating_add);
            // The bound of a top-k soon passes so few rows that whole pages of the other columns are skipped.
            (len_bytes >> u8::from(test.is_dynamic), test.is_slow)
        });
        Ok(())
    }
}

impl Test {
    fn new(expr: &ExprRef, file: &OpenFile, is_dynamic: bool) -> Option<Self> {
        let read = |column: Column| {
            file.columns
                .binary_search_by_key(&column.index(), |it| it.root)
                .ok()
        };
        let columns = collect_columns(expr)
            .into_iter()
            .map(read)
            .collect::<Option<Vec<_>>>()?;
        if columns.is_empty() || !is_simple(expr, &file.schema) {
            return None;
        }
        let own: SchemaRef = Arc::new(file.read_schema.project(&columns).ok()?);
        let expr = reassign_expr_columns(expr.clone(), &own).ok()?;
        let floats = as_float_range(&expr);
        // SQL's order of floats takes DataFusion longer than the decoding that it could save.
        let tests_null = expr.is::<IsNullExpr>() || expr.is::<IsNotNullExpr>();
        if floats.is_none()
            && !tests_null
            && own.fields().iter().any(|it| it.data_type().is_floating())
        {
            return None;
        }
        Some(Self {
            floats,
            range: as_range(&expr),
            is_slow: is_derived(&expr, &own) && fallibility(&expr, &own) != Fallibility::None,
            source: Source {
                relation: 0,
                columns,
                expr: Some(expr),
                ty: DataType::Boolean,
            },
            evaluator: SourceEvaluator::new(file.read_schema.clone()),
            is_dynamic,
            pause: 0,
            paused_for: 0,
        })
    }

    /// Whether it is to be left out of this batch.
    pub(super) fn sits_out(&mut self) -> bool {
        let sits_out = self.paused_for > 0;
        self.paused_for -= usize::from(sits_out);
        sits_out
    }

    pub(super) fn has_paid(&mut self, has_paid: bool) {
        self.pause = if has_paid {
            0
        } else {
            (2 * self.pause).clamp(1, MAX_PAUSE)
        };
        self.paused_for = self.pause;
    }

    /// Which of so many `rows` pass. `column` gives each of its columns.
    pub(super) fn passes(
        &mut self,
        rows: usize,
        column: impl Fn(usize) -> ArrayRef,
    ) -> Result<BooleanBuffer> {
        let first = column(self.source.columns[0]);
        let quick = (self.range.as_ref()).and_then(|range| in_range(&first, range));
        let (passes, nulls) = match quick.or_else(|| in_float_range(&first, self.floats?)) {
            Some(passes) => (passes, first.nulls().cloned()),
            None => {
                let truths = self
                    .evaluator
                    .get(&self.source, rows, |index| Ok(column(index)))?;
                truths.as_boolean().clone().into_parts()
            }
        };
        Ok(nulls.map_or(passes.clone(), |nulls| &passes & nulls.inner()))
    }

    /// Whether no row can pass, if its one column has only these `entries` and NULLs.
    pub(super) fn rejects_all(&mut self, entries: &ArrayRef) -> Result<bool> {
        let null = new_null_array(entries.data_type(), 1);
        Ok(self
            .passes(entries.len(), |_| entries.clone())?
            .count_set_bits()
            == 0
            && self.passes(1, |_| null.clone())?.count_set_bits() == 0)
    }

    /// Whether it looks for single values, which a dictionary is likely not to have.
    pub(super) fn is_lookup(&self) -> bool {
        let is_equality = |expr: &ExprRef| {
            (expr.downcast_ref::<BinaryExpr>()).is_some_and(|it| *it.op() == Operator::Eq)
                || (expr.downcast_ref::<InListExpr>()).is_some_and(|it| !it.negated())
        };
        self.source.columns.len() == 1 && self.source.expr.as_ref().is_some_and(is_equality)
    }
}

fn as_range(expr: &ExprRef) -> Option<(RangeInclusive<i128>, bool)> {
    use ScalarValue as S;
    let test = expr
        .downcast_ref::<BinaryExpr>()
        .filter(|it| it.left().is::<Column>())?;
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
    (range, passes): &(RangeInclusive<i128>, bool),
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

/// Whether `expr` cannot fail, and keeps every row that a kernel would. The two could differ on NaN, which the fusion rule has
/// already let pass wherever it matters, and on zeros in a list.
fn is_simple(expr: &ExprRef, schema: &Schema) -> bool {
    use Operator::{And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or};
    let is_float = |expr: &ExprRef| expr.data_type(schema).is_ok_and(|ty| ty.is_floating());
    let children = expr.children();
    let is_known = match expr.downcast_ref::<BinaryExpr>().map(BinaryExpr::op) {
        Some(And | Or | Eq | NotEq | Lt | LtEq | Gt | GtEq) => {
            !is_float(children[0]) || is_number(children[1])
        }
        Some(_) => false,
        None if expr.is::<InListExpr>() || expr.is::<DynamicFilterPhysicalExpr>() => {
            !children.iter().copied().any(is_float)
        }
        None if expr.is::<Column>() => expr.data_type(schema).is_ok_and(|ty| !ty.is_nested()),
        None => {
            expr.is::<Literal>()
                || expr.is::<NotExpr>()
                || expr.is::<IsNullExpr>()
                || expr.is::<IsNotNullExpr>()
                || ScalarFunctionExpr::try_downcast_func::<IsNanFunc>(expr.as_ref()).is_some()
        }
    };
    is_known && children.into_iter().all(|child| is_simple(child, schema))
        || is_derived(expr, schema) && fallibility(expr, schema) != Fallibility::Fails
}
