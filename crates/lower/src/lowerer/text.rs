//! Which expressions on strings the host computes for a kernel, and where it may.
//!
//! A kernel never sees a string. It gets a string's code, or the result of an expression on it. The
//! host computes that for all rows of the input or of a join's build side, and for a dictionary once
//! for each value. So an expression must not fail, or cost much, on rows that the query would drop.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{RecordBatch, StringArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{FieldRef, Schema};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DataFusionError, Result, internal_err};
use datafusion::functions::all_default_functions;
use datafusion::logical_expr::{Operator, ScalarUDF};
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr,
    Literal, NotExpr, lit,
};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use manylane_common::ExprRef;
use manylane_common::types::is_text;
use manylane_functions::text::HostFunction;
use manylane_kernel::Value;

use super::source::Source;
use super::{ColumnSlot, Lowerer, intern};
use crate::leaf::is_leaf;
use crate::not_fused::{Lowered, NotFused};
use crate::types::kernel_type;
use crate::vector::column::is_widening;

/// Functions that fail on no string if they work on one, given the same literals.
const TOTAL_FUNCTIONS: &str = "ascii btrim character_length concat contains ends_with initcap left \
    lower ltrim md5 nullif octet_length regexp_like regexp_replace replace reverse right rtrim \
    split_part starts_with strpos substr upper";

/// An expression takes in a copy of each earlier one that it reads, up to so many nodes. Then the pipeline ends and
/// stores them, or a chain of such expressions would grow exponentially.
const MAX_COPIED_NODES: usize = 64;

/// What it may cost to evaluate an expression speculatively, on rows that the query drops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fallibility {
    /// It is cheap and cannot fail, as a comparison.
    None,
    /// It cannot fail, but is slow, as `LIKE` or `upper`.
    TakesTime,
    /// It may raise an error, as a cast to a number.
    Fails,
}

/// Whether the host computes `expr` whole: it reads only strings, and gives a string or a kernel's
/// type. Logic that joins tests of several columns is left to the kernel. The cast that widens a vector
/// counts too, since a kernel reads through it.
pub fn is_derived(expr: &ExprRef, schema: &Schema) -> bool {
    if is_widening(expr, schema) {
        return true;
    }
    let gives_text = |expr: &ExprRef| expr.data_type(schema).is_ok_and(|ty| is_text(&ty));
    let other_type = |expr: &ExprRef| Ok(expr.is::<Column>() && !gives_text(expr));
    let tests_null = expr.is::<IsNullExpr>() || expr.is::<IsNotNullExpr>();
    if is_leaf(expr)
        || tests_null && is_leaf(expr.children()[0])
        || !matches!(expr.exists(other_type), Ok(false))
    {
        return false;
    }
    let reads_text = match collect_columns(expr).len() {
        0 => false,
        1 => true,
        _ => expr.children().into_iter().any(gives_text),
    };
    let has_type = expr
        .data_type(schema)
        .is_ok_and(|ty| is_text(&ty) || kernel_type(&ty).is_ok());
    reads_text && has_type && !is_volatile(expr)
}

/// How safely a [derived](is_derived) expression can run on rows that do not need it.
pub fn fallibility(expr: &ExprRef, schema: &Schema) -> Fallibility {
    match fallibility_by_kind(expr, schema) {
        // A pattern may be malformed, or a length negative.
        Fallibility::TakesTime if try_on_sample(expr, schema).is_none() => Fallibility::Fails,
        fallibility => fallibility,
    }
}

fn fallibility_by_kind(expr: &ExprRef, schema: &Schema) -> Fallibility {
    use Operator as O;
    let children = expr.children();
    let gives_text = |expr: &ExprRef| expr.data_type(schema).is_ok_and(|ty| ty.is_string());
    let is_fixed = || children.iter().skip(1).all(|child| child.is::<Literal>());
    let own = match expr.downcast_ref::<BinaryExpr>().map(BinaryExpr::op) {
        Some(O::Eq | O::NotEq | O::Lt | O::LtEq | O::Gt | O::GtEq | O::And | O::Or) => {
            Fallibility::None
        }
        Some(O::IsDistinctFrom | O::IsNotDistinctFrom) => Fallibility::None,
        Some(O::StringConcat) => Fallibility::TakesTime,
        Some(O::RegexMatch | O::RegexIMatch | O::RegexNotMatch | O::RegexNotIMatch)
            if is_fixed() =>
        {
            Fallibility::TakesTime
        }
        _ if is_leaf(expr) || expr.is::<InListExpr>() || expr.is::<NotExpr>() => Fallibility::None,
        _ if expr.is::<IsNullExpr>() || expr.is::<IsNotNullExpr>() => Fallibility::None,
        _ if expr.is::<CastExpr>() && gives_text(expr) || is_widening(expr, schema) => {
            Fallibility::None
        }
        _ if expr.is::<CaseExpr>() => Fallibility::None,
        _ if (expr.is::<LikeExpr>() || is_total_call(expr)) && is_fixed() => Fallibility::TakesTime,
        _ => Fallibility::Fails,
    };
    (children.into_iter()).fold(own, |fallibility, child| {
        fallibility.max(fallibility_by_kind(child, schema))
    })
}

fn is_total_call(expr: &ExprRef) -> bool {
    static TOTAL: LazyLock<HashMap<String, Arc<ScalarUDF>>> = LazyLock::new(|| {
        let is_total =
            |f: &Arc<ScalarUDF>| TOTAL_FUNCTIONS.split_whitespace().any(|n| n == f.name());
        let total = all_default_functions().into_iter().filter(is_total);
        total.map(|f| (f.name().to_owned(), f)).collect()
    });
    let call = expr.downcast_ref::<ScalarFunctionExpr>();
    call.is_some_and(|call| {
        let is_ours = call.fun().inner().is::<HostFunction>();
        (TOTAL.get(call.name())).is_some_and(|known| is_ours || **known == *call.fun())
    })
}

/// Evaluates each node of `expr`, since a `CASE` or an `AND` would skip some.
fn try_on_sample(expr: &ExprRef, schema: &Schema) -> Option<()> {
    let mut columns = Vec::new();
    let expr = renumber(expr, &mut columns).ok()?;
    let schema = Arc::new(schema.project(&columns).ok()?);
    let word = |field: &FieldRef| cast(&StringArray::from(vec!["a"]), field.data_type()).ok();
    let words = schema.fields().iter().map(word).collect::<Option<_>>()?;
    let batch = RecordBatch::try_new(schema, words).ok()?;
    let fails = expr.exists(|node| Ok(!is_leaf(node) && node.evaluate(&batch).is_err()));
    (!fails.ok()?).then_some(())
}

/// `expr`, reading its columns by their indices in `columns`, to which new ones are appended.
fn renumber(expr: &ExprRef, columns: &mut Vec<usize>) -> Result<ExprRef> {
    replace_columns(expr, |index| Ok(column(intern(columns, index))))
}

fn count_nodes(expr: &ExprRef) -> usize {
    1 + expr.children().into_iter().map(count_nodes).sum::<usize>()
}

fn column(index: usize) -> ExprRef {
    Arc::new(Column::new("text", index))
}

fn replace_columns(
    expr: &ExprRef,
    mut replace: impl FnMut(usize) -> Result<ExprRef>,
) -> Result<ExprRef> {
    let rewrite = |node: ExprRef| match node.downcast_ref::<Column>() {
        Some(column) => replace(column.index()).map(Transformed::yes),
        None => Ok(Transformed::no(node)),
    };
    expr.clone().transform_up(rewrite).data()
}

impl Lowerer {
    /// The source that gives `expr`, which is a leaf or [derived](is_derived).
    pub(super) fn derive(&self, expr: &ExprRef) -> Lowered<Source> {
        if let Some(ColumnSlot::Source(source)) = self.slot(expr) {
            return Ok(source.clone());
        }
        let (mut relations, mut columns, mut copied) = (Vec::new(), Vec::new(), 0);
        let derived = replace_columns(expr, |index| match &self.slots[index] {
            ColumnSlot::Literal(value) => Ok(lit(value.clone())),
            ColumnSlot::Source(source) => {
                intern(&mut relations, source.relation);
                let own = source.expr.clone().unwrap_or_else(|| column(0));
                copied += count_nodes(&own) - 1;
                replace_columns(&own, |at| {
                    Ok(column(intern(&mut columns, source.columns[at])))
                })
            }
            ColumnSlot::Computed(_) => internal_err!("a kernel computes no string"),
        })?;
        match relations[..] {
            [_, _, ..] => Err(NotFused::no_form(
                "comparing strings from two sides of a join",
            )),
            _ if copied > MAX_COPIED_NODES && self.variant.is_dry_run => Err(NotFused(
                "it would compute a long expression on strings again".to_owned(),
            )),
            _ => Ok(Source {
                relation: relations.pop().unwrap_or(0),
                columns,
                expr: Some(derived),
                ty: expr.data_type(&self.schema)?,
            }),
        }
    }

    /// Refuses a source that could fail or waste time on the rows that are dropped or outside `mask`.
    pub(super) fn check_fallibility(&self, source: &Source, mask: Value) -> Lowered<()> {
        let Some(expr) = source.expr.as_ref().filter(|_| self.variant.is_dry_run) else {
            return Ok(());
        };
        let schema = self.relations[source.relation]
            .schema
            .project(&source.columns);
        let schema = schema.map_err(DataFusionError::from)?;
        let of_input = source.relation == 0;
        let is_dictionary = match source.columns[..] {
            [column] => self.variant.dictionaries.contains(&column),
            _ => false,
        };
        match fallibility(expr, &schema) {
            // New strings for a whole build side could be far larger than it is.
            Fallibility::TakesTime if !of_input && is_text(&source.ty) => Err(NotFused(
                "an expression on strings would run on rows that no probe matches".to_owned(),
            )),
            Fallibility::Fails if self.has_dropped || mask != self.always || !of_input => {
                Err(NotFused(
                    "an expression on strings might fail on rows that the query drops".to_owned(),
                ))
            }
            Fallibility::TakesTime if self.had_dropped && of_input && !is_dictionary => {
                Err(NotFused(
                    "an expression on strings would run on rows that the query drops".to_owned(),
                ))
            }
            _ => Ok(()),
        }
    }
}
