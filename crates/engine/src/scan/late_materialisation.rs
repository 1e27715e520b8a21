//! Late materialisation: where a filter keeps very few rows, the Parquet scan applies it, and decodes the
//! other columns only for those rows.
//!
//! That costs more than it saves unless whole runs of rows go, so the first batch decides. If plain
//! comparisons on at most half of the columns keep fewer than one of its rows in 256, the file is opened
//! again with the filter inside the scan. The kernel still applies the filter, and the scan need only keep
//! every row that the kernel would.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::physical_plan::{FileSource, ParquetSource};
use datafusion::functions::math::nans::IsNanFunc;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{
    BinaryExpr, Column, DynamicFilterPhysicalExpr, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr,
    Literal, NotExpr,
};
use datafusion::physical_expr::utils::collect_columns;
use manylane_common::ExprRef;
use manylane_common::batch::record_batch;
use manylane_common::encoding::decode;

use crate::plan::is_number;

/// A smaller batch says too little about the rest.
const MIN_SAMPLE_ROWS: usize = 8192;

/// The filter must keep fewer than one row in so many. On all of TPC-H's `lineitem` it breaks even at 100.
const ROWS_PER_MATCH: usize = 256;

pub(super) struct LateMaterialisation {
    /// The scan's predicate over `inputs`, which are the columns at `positions` in the scan's output.
    predicate: ExprRef,
    inputs: SchemaRef,
    positions: Vec<usize>,
}

impl LateMaterialisation {
    /// There is none unless the scan can apply all of its predicate, and that leaves out half of its columns.
    pub(super) fn of(source: &ParquetSource, output: &Schema) -> Option<Self> {
        let is_filtered = source.table_parquet_options().global.pushdown_filters;
        let table = source.table_schema().table_schema();
        let predicate = (source.filter()).filter(|it| !is_filtered && is_simple(it, table))?;
        let (projection, columns) = (source.projection()?, collect_columns(&predicate));
        let columns = Vec::from_iter(columns);
        let position = |column: &Column| {
            let mut items = projection.iter();
            items.position(|item| item.expr.downcast_ref() == Some(column))
        };
        let positions = columns.iter().map(position).collect::<Option<Vec<_>>>()?;
        if positions.is_empty() || 2 * positions.len() > output.fields().len() {
            return None;
        }
        let renumber = |expr: ExprRef| {
            let found = |own| columns.iter().position(|column| column == own);
            Ok(match expr.downcast_ref::<Column>().and_then(found) {
                Some(index) => {
                    Transformed::yes(Arc::new(Column::new(columns[index].name(), index)) as ExprRef)
                }
                None => Transformed::no(expr),
            })
        };
        Some(Self {
            predicate: predicate.transform_up(renumber).data().ok()?,
            inputs: Arc::new(output.project(&positions).ok()?),
            positions,
        })
    }

    /// Whether few enough rows of `batch` pass. Its columns may be compact.
    pub(super) fn is_rare_in(&self, batch: &RecordBatch) -> bool {
        let rows = batch.num_rows();
        let matches = || {
            let columns = self.positions.iter().zip(self.inputs.fields());
            let columns = columns.map(|(&at, field)| decode(batch.column(at), field.data_type()));
            let columns = columns.collect::<Result<_, _>>().ok()?;
            let sample = record_batch(&self.inputs, columns, rows).ok()?;
            let passes = self.predicate.evaluate(&sample).ok()?;
            Some(passes.into_array(rows).ok()?.as_boolean_opt()?.true_count())
        };
        rows >= MIN_SAMPLE_ROWS && matches().is_some_and(|matches| matches < rows / ROWS_PER_MATCH)
    }
}

/// Whether `expr` cannot fail, and DataFusion keeps every row by it that a kernel would. The two differ on
/// NaN, which the fusion rule has already let pass wherever it matters, and on zeros in a list.
fn is_simple(expr: &ExprRef, table: &Schema) -> bool {
    use Operator::{And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or};
    let is_float = |expr: &ExprRef| expr.data_type(table).is_ok_and(|ty| ty.is_floating());
    let children = expr.children();
    let is_known = match expr.downcast_ref::<BinaryExpr>().map(BinaryExpr::op) {
        Some(And | Or | Eq | NotEq | Lt | LtEq | Gt | GtEq) => {
            !is_float(children[0]) || is_number(children[1])
        }
        Some(_) => false,
        None if expr.is::<InListExpr>() || expr.is::<DynamicFilterPhysicalExpr>() => {
            !children.iter().copied().any(is_float)
        }
        None if expr.is::<LikeExpr>() => children[1].is::<Literal>(),
        None if expr.is::<Column>() => expr.data_type(table).is_ok_and(|ty| !ty.is_nested()),
        None => {
            expr.is::<Literal>()
                || expr.is::<NotExpr>()
                || expr.is::<IsNullExpr>()
                || expr.is::<IsNotNullExpr>()
                || ScalarFunctionExpr::try_downcast_func::<IsNanFunc>(expr.as_ref()).is_some()
        }
    };
    is_known && children.into_iter().all(|child| is_simple(child, table))
}
