//! The tests that a scan can apply before it decodes the other columns, and which of them are worth it.
//!
//! The filter above applies them again. So a test need only keep every row that the filter would, and must not fail.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, new_null_array};
use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::functions::math::nans::IsNanFunc;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, Column, DynamicFilterPhysicalExpr, InListExpr, IsNotNullExpr, IsNullExpr, Literal,
    NotExpr,
};
use datafusion::physical_expr::utils::{collect_columns, reassign_expr_columns};
use datafusion::physical_expr::{ScalarFunctionExpr, split_conjunction};
use manylane_common::ExprRef;
use manylane_lower::{Fallibility, fallibility, is_derived};

use super::condition::Condition;
use super::file::OpenFile;
use crate::join::key_filter::Backoff;
use crate::join::key_set::InKeySetExpr;
use crate::plan::is_number;

/// What a test costs for a row beside unpacking its columns, in bytes that take as long to unpack.
const QUICK_TEST_BYTES: f64 = 0.5;
const SLOW_TEST_BYTES: f64 = 16.0;

/// One conjunct of the scan's predicate.
pub(super) struct Test {
    /// Among those that the scan reads.
    pub columns: Vec<usize>,
    pub condition: Condition,
    /// Whether it looks for single values, which a dictionary is likely not to have.
    pub is_lookup: bool,
    /// Whether it takes about as long as the decoding that it could save.
    pub is_slow: bool,
    is_dynamic: bool,
    /// Of the rows that it has lately seen. Before any, a guess.
    pub passing_share: f64,
    pub backoff: Backoff,
}

/// A partition's tests. The first drops the most rows for its cost.
#[derive(Default)]
pub(super) struct ScanFilter {
    /// What they were made from: a file, and the state of its predicate's dynamic filters.
    made_for: Option<(Arc<OpenFile>, u64)>,
    pub tests: Vec<Test>,
}

impl ScanFilter {
    /// Brings the tests up to date, for a row group of `file` whose columns take these bytes for each row.
    pub(super) fn update(
        &mut self,
        file: &Arc<OpenFile>,
        row_bytes: impl Fn(usize) -> f64,
    ) -> Result<()> {
        self.renew(file)?;
        let rank = |test: &Test| {
            let own = if test.is_slow {
                SLOW_TEST_BYTES
            } else {
                QUICK_TEST_BYTES
            };
            (own + test.columns.iter().map(|&it| row_bytes(it)).sum::<f64>())
                / (1.01 - test.passing_share)
        };
        self.tests.sort_by(|a, b| rank(a).total_cmp(&rank(b)));
        Ok(())
    }

    fn renew(&mut self, file: &Arc<OpenFile>) -> Result<()> {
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
                    let mut parts = split_conjunction(&current);
                    // The bounds beside a set are for pruning.
                    if let Some(&set) = parts.iter().find(|part| part.is::<InKeySetExpr>()) {
                        parts = vec![set];
                    }
                    self.tests.extend(
                        parts
                            .into_iter()
                            .filter_map(|part| Test::new(part, file, true)),
                    );
                }
                None if known.is_none() => self.tests.extend(Test::new(conjunct, file, false)),
                _ => {}
            }
        }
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
        let schema = &file.read_schema;
        let expr = reassign_expr_columns(expr.clone(), schema).ok()?;
        let condition = Condition::new(&expr, schema);
        // SQL's order of floats takes DataFusion longer than the decoding that it could save.
        let tests_null = expr.is::<IsNullExpr>() || expr.is::<IsNotNullExpr>();
        if !condition.is_of_floats()
            && !tests_null
            && columns
                .iter()
                .any(|&it| schema.field(it).data_type().is_floating())
        {
            return None;
        }
        let is_equality = (expr.downcast_ref::<BinaryExpr>())
            .is_some_and(|it| *it.op() == Operator::Eq)
            || (expr.downcast_ref::<InListExpr>()).is_some_and(|it| !it.negated());
        Some(Self {
            is_lookup: is_equality && columns.len() == 1,
            is_slow: !expr.is::<InKeySetExpr>()
                && is_derived(&expr, schema)
                && fallibility(&expr, schema) != Fallibility::None,
            columns,
            condition,
            is_dynamic,
            // The bound of a top-k soon passes so few rows that whole pages of the other columns are skipped.
            passing_share: if is_dynamic { 0.0 } else { 0.5 },
            backoff: Backoff::default(),
        })
    }

    /// Whether no row can pass, if its one column has only these `entries` and NULLs.
    pub(super) fn rejects_all(&mut self, entries: &ArrayRef) -> Result<bool> {
        let null = new_null_array(entries.data_type(), 1);
        Ok(self
            .condition
            .passes(entries.len(), &|_| entries.clone())?
            .count_set_bits()
            == 0
            && self
                .condition
                .passes(1, &|_| null.clone())?
                .count_set_bits()
                == 0)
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
                || expr.is::<InKeySetExpr>()
                || expr.is::<NotExpr>()
                || expr.is::<IsNullExpr>()
                || expr.is::<IsNotNullExpr>()
                || ScalarFunctionExpr::try_downcast_func::<IsNanFunc>(expr.as_ref()).is_some()
        }
    };
    is_known && children.into_iter().all(|child| is_simple(child, schema))
        || is_derived(expr, schema) && fallibility(expr, schema) != Fallibility::Fails
}
