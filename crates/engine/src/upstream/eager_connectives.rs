//! Keeps an unfused `AND`, `OR` or `IN` from failing on a row that its earlier operands have decided, as kernels do.
//!
//! DataFusion 55 skips those rows only in a batch that has no NULLs and few others, so `d <> 0 AND n / d > 1` fails or
//! not by how the rows fall into batches. This module can go when the test
//! `datafusion_evaluates_the_right_side_on_decided_rows` fails.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, NullArray, RecordBatch};
use datafusion::arrow::compute::{and_kleene, cast, or_kleene};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::logical_expr::{ColumnarValue, Operator};
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, InListExpr, IsNotNullExpr, NotExpr,
};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExpr, split_conjunction};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use manylane_common::ExprRef;
use manylane_common::batch::record_batch;
use manylane_lower::is_leaf;

use crate::plan::cannot_fail;

/// A longer `IN` list is in no kernel either, and a chain of its items could overflow the stack.
const MAX_ITEMS: usize = 64;

/// Which rows the right side sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Connective {
    /// Those where the left is not false.
    And,
    /// Those where it is not true.
    Or,
    /// Those where it is true. It is an `AND` for a filter, which takes NULL for false.
    Filter,
}

/// An `AND` or an `OR` that evaluates its right side only where it must.
#[derive(Debug, Eq)]
pub(crate) struct ShortCircuit {
    left: ExprRef,
    connective: Connective,
    right: ExprRef,
}

impl PartialEq for ShortCircuit {
    fn eq(&self, other: &Self) -> bool {
        self.connective == other.connective && self.children() == other.children()
    }
}

impl Hash for ShortCircuit {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.connective, self.children()).hash(state);
    }
}

impl Connective {
    fn operator(self) -> Operator {
        match self {
            Self::And | Self::Filter => Operator::And,
            Self::Or => Operator::Or,
        }
    }

    fn join(self, left: ExprRef, right: ExprRef, schema: &Schema) -> ExprRef {
        match cannot_fail(&right, schema) {
            true => Arc::new(BinaryExpr::new(left, self.operator(), right)),
            false => Arc::new(ShortCircuit {
                left,
                connective: self,
                right,
            }),
        }
    }
}

/// The root of `expr` as it was written, if it is a [`ShortCircuit`].
pub(super) fn as_written(expr: &ExprRef) -> Option<ExprRef> {
    (expr.downcast_ref()).map(|lazy: &ShortCircuit| Arc::new(lazy.plain()) as ExprRef)
}

/// `expr`, in which no operand that might fail sees a row that is decided.
pub(super) fn short_circuited(expr: &ExprRef, schema: &Schema) -> Result<ExprRef> {
    let rewrite = |node: ExprRef| {
        let replaced = match node.downcast_ref::<InListExpr>() {
            Some(list) => item_by_item(list, schema)?,
            None => node.downcast_ref::<BinaryExpr>().and_then(|binary| {
                let connective = match binary.op() {
                    Operator::And => Connective::And,
                    Operator::Or => Connective::Or,
                    _ => return None,
                };
                let joined = connective.join(binary.left().clone(), binary.right().clone(), schema);
                joined.is::<ShortCircuit>().then_some(joined)
            }),
        };
        Ok(replaced.map_or(Transformed::no(node), Transformed::yes))
    };
    expr.clone().transform_up(rewrite).data()
}

/// The same for the predicate of a filter, where each conjunct sees only the rows that those before it keep.
pub(super) fn short_circuited_filter(predicate: &ExprRef, schema: &Schema) -> Result<ExprRef> {
    let conjuncts = split_conjunction(predicate);
    if conjuncts[1..].iter().all(|test| cannot_fail(test, schema)) {
        return short_circuited(predicate, schema);
    }
    let first = short_circuited(conjuncts[0], schema)?;
    conjuncts[1..].iter().try_fold(first, |left, right| {
        Ok(Connective::Filter.join(left, short_circuited(right, schema)?, schema))
    })
}

/// `list` as comparisons that stop at the first match, if one of its items might fail.
fn item_by_item(list: &InListExpr, schema: &Schema) -> Result<Option<ExprRef>> {
    let (value, items) = (list.expr(), list.list());
    if items.len() > MAX_ITEMS || items.iter().all(is_leaf) || is_volatile(value) {
        return Ok(None);
    }
    let ty = value.data_type(schema)?;
    let is_alike = |item: &ExprRef| item.data_type(schema).is_ok_and(|own| own == ty);
    let tests = (items.iter()).map(|item| {
        Arc::new(BinaryExpr::new(value.clone(), Operator::Eq, item.clone())) as ExprRef
    });
    let any = tests.reduce(|left, right| Connective::Or.join(left, right, schema));
    let Some(mut test) = any.filter(|_| items.iter().all(is_alike)) else {
        return Ok(None);
    };
    if list.negated() {
        test = Arc::new(NotExpr::new(test));
    }
    if value.nullable(schema)? {
        let arm = (Arc::new(IsNotNullExpr::new(value.clone())) as ExprRef, test);
        test = Arc::new(CaseExpr::try_new(None, vec![arm], None)?);
    }
    Ok(Some(test))
}

impl ShortCircuit {
    fn plain(&self) -> BinaryExpr {
        let op = self.connective.operator();
        BinaryExpr::new(self.left.clone(), op, self.right.clone())
    }

    /// `batch` with only what the right side reads, so that selecting its rows copies nothing else.
    fn columns_of_right(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let (rows, width) = (batch.num_rows(), batch.num_columns());
        let unread = Arc::new(Field::new("", DataType::Null, true));
        let mut fields = vec![unread; width];
        let mut columns = vec![Arc::new(NullArray::new(rows)) as ArrayRef; width];
        for index in collect_columns(&self.right).iter().map(|read| read.index()) {
            if let Some(column) = batch.columns().get(index) {
                fields[index] = batch.schema_ref().fields()[index].clone();
                columns[index] = column.clone();
            }
        }
        record_batch(&Arc::new(Schema::new(fields)), columns, rows)
    }
}

impl fmt::Display for ShortCircuit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (op, operands) = (self.connective.operator(), [&self.left, &self.right]);
        let [left, right] = operands.map(|operand| {
            let lazy = operand.downcast_ref::<Self>();
            let own = lazy.map(|lazy| lazy.connective.operator());
            match own.or(operand
                .downcast_ref()
                .map(|binary: &BinaryExpr| *binary.op()))
            {
                Some(own) if own.precedence() < op.precedence() => format!("({operand})"),
                _ => operand.to_string(),
            }
        });
        write!(f, "{left} {op} {right}")
    }
}

impl PhysicalExpr for ShortCircuit {
    fn data_type(&self, _: &Schema) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn nullable(&self, schema: &Schema) -> Result<bool> {
        Ok(self.left.nullable(schema)? || self.right.nullable(schema)?)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let truths = |value: ColumnarValue| -> Result<BooleanArray> {
            let values = value.into_array(batch.num_rows())?;
            Ok(cast(&values, &DataType::Boolean)?.as_boolean().clone())
        };
        let left = truths(self.left.evaluate(batch)?)?;
        let undecided = match (self.connective, left.nulls()) {
            (Connective::Or, None) => !left.values(),
            (_, None) => left.values().clone(),
            (Connective::Or, Some(nulls)) => !&(left.values() & nulls.inner()),
            (Connective::And, Some(nulls)) => left.values() | &!nulls.inner(),
            (Connective::Filter, Some(nulls)) => left.values() & nulls.inner(),
        };
        if undecided.count_set_bits() == 0 {
            return Ok(ColumnarValue::Array(Arc::new(left)));
        }
        let undecided = BooleanArray::new(undecided, None);
        let right = (self.right).evaluate_selection(&self.columns_of_right(batch)?, &undecided)?;
        Ok(ColumnarValue::Array(Arc::new(match self.connective {
            Connective::Or => or_kleene(&left, &truths(right)?)?,
            _ => and_kleene(&left, &truths(right)?)?,
        })))
    }

    fn children(&self) -> Vec<&ExprRef> {
        vec![&self.left, &self.right]
    }

    fn with_new_children(self: Arc<Self>, children: Vec<ExprRef>) -> Result<ExprRef> {
        Ok(Arc::new(Self {
            left: children[0].clone(),
            connective: self.connective,
            right: children[1].clone(),
        }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.plain().fmt_sql(f)
    }
}

#[cfg(test)]
mod tests {
    use crate::upstream::stock::{MENDED, context};

    #[tokio::test]
    async fn datafusion_evaluates_the_right_side_on_decided_rows() {
        let sql = "SELECT d <> 0 AND 6 / d > 1 FROM (VALUES (0), (1), (2)) AS t(d)";
        let rows = context().sql(sql).await.unwrap().collect().await;
        assert!(rows.is_err(), "{MENDED}");
    }
}
