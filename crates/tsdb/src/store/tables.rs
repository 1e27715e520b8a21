//! `tsdb.series` and `tsdb.points`, which read what there is when a statement starts.
//!
//! The points are a join of the two, in which the conditions on the metric and the tags have already picked the
//! series, and those on the time the blocks and files.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{MemorySchemaProvider, SchemaProvider, Session, TableProvider};
use datafusion::common::{
    DFSchema, JoinType, NullEquality, Result, ScalarValue, exec_datafusion_err,
};
use datafusion::functions::core::expr_fn::least;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{
    Expr, Operator, TableProviderFilterPushDown, TableType, cast, col, lit,
};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::expressions::Column;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::projection::ProjectionExec;
use manylane::{Piece, Pieces};

use super::Store;
use crate::block::BATCH_ROWS;
use crate::disk::{SERIES, series_batch};
use crate::point::MAX_BASE;
use crate::{MAX_TIME, Series};

type Plan = Arc<dyn ExecutionPlan>;

pub(crate) fn register(store: &Arc<Store>, session: &manylane::Session) -> Result<()> {
    let tables = MemorySchemaProvider::new();
    tables.register_table(
        "series".to_owned(),
        Arc::new(StoreTable {
            store: Arc::downgrade(store),
            has_points: false,
        }),
    )?;
    tables.register_table(
        "points".to_owned(),
        Arc::new(StoreTable {
            store: Arc::downgrade(store),
            has_points: true,
        }),
    )?;
    if let Some(catalog) = session.context().catalog("datafusion") {
        catalog.register_schema("tsdb", Arc::new(ReadOnlySchema(tables)))?;
    }
    Ok(())
}

/// A schema whose tables cannot be dropped or added to.
#[derive(Debug)]
struct ReadOnlySchema(MemorySchemaProvider);

#[async_trait]
impl SchemaProvider for ReadOnlySchema {
    fn table_names(&self) -> Vec<String> {
        self.0.table_names()
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        self.0.table(name).await
    }

    fn table_exist(&self, name: &str) -> bool {
        self.0.table_exist(name)
    }
}

#[derive(Debug)]
struct StoreTable {
    store: Weak<Store>,
    has_points: bool,
}

#[async_trait]
impl TableProvider for StoreTable {
    fn schema(&self) -> SchemaRef {
        if !self.has_points {
            return SERIES.clone();
        }
        let own = [
            SERIES.field(3).clone().with_name("time"),
            Field::new("value", DataType::Float64, false),
            Field::new("integer", DataType::Int64, true),
        ];
        Arc::new(Schema::new(
            [&SERIES.fields()[..3], &own.map(Arc::new)].concat(),
        ))
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| match self.has_points && is_on_series(filter) {
            true => TableProviderFilterPushDown::Exact,
            false => TableProviderFilterPushDown::Inexact,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let store = self
            .store
            .upgrade()
            .ok_or_else(|| exec_datafusion_err!("the server is stopping"))?;
        let mut series = store
            .series(filters.iter().find_map(metric_in))
            .unwrap_or_default();
        series.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        let mut batches: Vec<_> = series.chunks(BATCH_ROWS).map(series_batch).collect();
        if !self.has_points {
            return Pieces::new(SERIES.clone(), [&Piece::new(batches)])
                .scan(state, projection, &[], None)
                .await;
        }
        for filter in filters.iter().filter(|filter| is_on_series(filter)) {
            choose(&mut series, &mut batches, filter, state)?;
        }
        let cutoff = store.cutoff();
        let times = filters.iter().fold([cutoff, MAX_TIME], narrow);
        let mut points = store
            .points(&series, times)?
            .scan(state, None, &[], None)
            .await?;
        if cutoff > 0 {
            let is_kept = state.create_physical_expr(
                col("time").gt_eq(lit(cutoff)),
                &DFSchema::try_from(points.schema())?,
            )?;
            points = Arc::new(FilterExec::try_new(is_kept, points)?);
        }
        let series = Pieces::new(SERIES.clone(), [&Piece::new(batches)])
            .scan(state, Some(&vec![0, 1, 2]), &[], None)
            .await?;
        let on = vec![(
            Arc::new(Column::new("series", 2)) as _,
            Arc::new(Column::new("series", 0)) as _,
        )];
        let (columns, nulls) = (
            Some(vec![0, 1, 2, 4, 5, 6]),
            NullEquality::NullEqualsNothing,
        );
        let joined = HashJoinExec::try_new(
            series,
            points,
            on,
            None,
            &JoinType::Inner,
            columns,
            PartitionMode::CollectLeft,
            nulls,
            false,
        )?;
        let (input, schema) = (DFSchema::try_from(joined.schema())?, self.schema());
        let column = |&index: &usize| {
            let field = schema.field(index);
            let expr = match &**field.name() {
                "time" => cast(col("time"), field.data_type().clone()),
                "integer" => {
                    cast(
                        least(vec![integer_or_null(), lit(MAX_BASE)]),
                        DataType::Int64,
                    ) + cast(col("rest"), DataType::Int64)
                }
                name => col(name),
            };
            Ok((
                state.create_physical_expr(expr, &input)?,
                field.name().clone(),
            ))
        };
        let all = (0..schema.fields().len()).collect();
        let columns = projection
            .unwrap_or(&all)
            .iter()
            .map(column)
            .collect::<Result<Vec<_>>>()?;
        Ok(Arc::new(ProjectionExec::try_new(
            columns,
            Arc::new(joined),
        )?))
    }
}

/// A float's value may be too large to cast.
fn integer_or_null() -> Expr {
    Expr::Case(datafusion::logical_expr::Case::new(
        None,
        vec![(Box::new(col("rest").is_not_null()), Box::new(col("value")))],
        None,
    ))
}

fn is_on_series(filter: &Expr) -> bool {
    let columns = filter.column_refs();
    !columns.is_empty()
        && !filter.is_volatile()
        && columns
            .iter()
            .all(|column| ["metric", "tags", "series"].contains(&&*column.name))
}

/// Keeps the `series` that pass `filter`, and their rows of `batches`.
fn choose(
    series: &mut Vec<Series>,
    batches: &mut [RecordBatch],
    filter: &Expr,
    state: &dyn Session,
) -> Result<()> {
    let filter = state.create_physical_expr(
        unnormalize_col(filter.clone()),
        &DFSchema::try_from(SERIES.clone())?,
    )?;
    let mut are_kept = Vec::new();
    for batch in batches {
        let mask = filter.evaluate(batch)?.into_array(batch.num_rows())?;
        are_kept.extend(
            mask.as_boolean()
                .iter()
                .map(|is_kept| is_kept == Some(true)),
        );
        *batch = filter_record_batch(batch, mask.as_boolean())?;
    }
    let mut are_kept = are_kept.into_iter();
    series.retain(|_| are_kept.next() == Some(true));
    Ok(())
}

/// The parts of a condition that compares the column `name` with a constant.
fn comparison<'a>(filter: &'a Expr, name: &str) -> Option<(Operator, &'a ScalarValue)> {
    let Expr::BinaryExpr(binary) = filter else {
        return None;
    };
    let is_column = |mut expr: &Expr| {
        // Another zone or a finer unit leaves the instant as it is.
        while let Expr::Cast(cast) = expr
            && matches!(cast.field.data_type(), DataType::Timestamp(unit, Some(_)) if *unit != datafusion::arrow::datatypes::TimeUnit::Second)
        {
            expr = &cast.expr;
        }
        expr.try_as_col().is_some_and(|column| column.name == name)
    };
    match (binary.left.as_literal(), binary.right.as_literal()) {
        (_, Some(value)) if is_column(&binary.left) => Some((binary.op, value)),
        (Some(value), _) if is_column(&binary.right) => Some((binary.op.swap()?, value)),
        _ => None,
    }
}

fn metric_in(filter: &Expr) -> Option<&str> {
    comparison(filter, "metric")
        .filter(|&(op, _)| op == Operator::Eq)?
        .1
        .try_as_str()?
}

/// Those of `times` that may pass `filter`.
fn narrow([first, last]: [i64; 2], filter: &Expr) -> [i64; 2] {
    let (op, time) = match comparison(filter, "time") {
        Some((op, &ScalarValue::TimestampMillisecond(Some(time), _))) => (op, time),
        Some((op, &ScalarValue::TimestampMicrosecond(Some(time), _))) => {
            (op, time.div_euclid(1000))
        }
        Some((op, &ScalarValue::TimestampNanosecond(Some(time), _))) => {
            (op, time.div_euclid(1_000_000))
        }
        _ => return [first, last],
    };
    match op {
        Operator::Gt | Operator::GtEq => [first.max(time), last],
        Operator::Lt | Operator::LtEq => [first, last.min(time)],
        Operator::Eq => [first.max(time), last.min(time)],
        _ => [first, last],
    }
}
