//! A similarity join and a matrix, as tables.
//!
//! Each plans its inputs as queries of their own, afresh for every run. So their rows are in the order in which
//! a user sees them, and no filter from above can reach them.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{Array, ListArray, RecordBatch, new_empty_array};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, internal_datafusion_err, plan_datafusion_err, plan_err};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::{TableType, source_as_provider};
use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use manylane_common::Plan;
use manylane_common::memory::hold_all;
use manylane_common::names::{check_names, find_column};
use manylane_common::types::sql_type;
use manylane_engine::{
    ColumnOrigin, NearestExec, Settings, SimilarityJoin, physical_plan, unordered_plan,
};
use manylane_kernel::vector::Metric;
use manylane_lower::is_vector;
use manylane_sql::SIDE_PREFIXES;

/// The rows of a batch that is read from a file. With 384 numbers each, it and its decoding take about 25 MB.
const BATCH_ROWS: usize = 8192;

/// A query with a column of vectors.
#[derive(Debug, Hash)]
pub(super) struct VectorQuery {
    plan: LogicalPlan,
    column: usize,
}

impl VectorQuery {
    /// `role` is what a message calls it.
    pub(super) fn new(plan: LogicalPlan, column: &str, role: &str) -> Result<Self> {
        let has = |test: fn(&LogicalPlan) -> bool| plan.exists(|node| Ok(test(node)));
        let is_work_table = |node: &LogicalPlan| matches!(node, LogicalPlan::TableScan(scan) if source_as_provider(&scan.source).is_ok_and(|table| table.is::<CteWorkTable>()));
        if !plan.get_parameter_names()?.is_empty() {
            return plan_err!("{role} cannot have a parameter of PREPARE");
        } else if !plan.all_out_ref_exprs().is_empty() {
            return plan_err!("{role} cannot use a column of the query around it");
        } else if has(is_work_table)?
            && !has(|node| matches!(node, LogicalPlan::RecursiveQuery(_)))?
        {
            return plan_err!("{role} cannot be the recursive query that it is in");
        }
        check_names(plan.schema().as_arrow())?;
        let index = find_column(column, &plan.schema().columns());
        let index = index.map_err(|why| plan_datafusion_err!("in {role}, {why}"))?;
        match plan.schema().field(index).data_type() {
            ty if is_vector(ty) => Ok(Self {
                plan,
                column: index,
            }),
            ty => plan_err!(
                "in {role}, the column {column} must hold lists of numbers, not {}",
                sql_type(ty)
            ),
        }
    }

    fn field(&self) -> &Field {
        self.plan.schema().field(self.column)
    }

    /// The other columns, each with its index.
    fn others(&self) -> impl Iterator<Item = (usize, &Field)> {
        let fields = self.plan.schema().fields().iter().map(|field| &**field);
        fields
            .enumerate()
            .filter(|&(index, _)| index != self.column)
    }

    /// The optimised plan of `columns`, and then of the vectors.
    fn select(&self, columns: &[usize], state: &SessionState) -> Result<LogicalPlan> {
        let plan = LogicalPlanBuilder::from(self.plan.clone())
            .select(columns.iter().copied().chain([self.column]))?;
        state.optimize(&plan.build()?)
    }
}

/// The state to plan and run inputs in.
fn own_state(session: &dyn Session) -> Result<SessionState> {
    let state = session.as_any().downcast_ref::<SessionState>();
    let mut state = state
        .ok_or_else(|| internal_datafusion_err!("a session has a state"))?
        .clone();
    let config = state.config_mut();
    *config = config
        .clone()
        .with_batch_size(config.batch_size().min(BATCH_ROWS))
        .with_round_robin_repartition(false);
    Ok(state)
}

#[derive(Debug, Hash)]
pub(super) struct MatrixTable {
    input: VectorQuery,
    schema: SchemaRef,
}

impl MatrixTable {
    pub(super) fn new(input: VectorQuery) -> Self {
        let ty = DataType::new_list(input.field().data_type().clone(), true);
        let schema = Arc::new(Schema::new(vec![Field::new(
            input.field().name(),
            ty,
            true,
        )]));
        Self { input, schema }
    }
}

#[async_trait]
impl TableProvider for MatrixTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    async fn scan(
        &self,
        session: &dyn Session,
        columns: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let (state, ty) = (own_state(session)?, self.input.field().data_type());
        let plan = physical_plan(&state, &self.input.select(&[], &state)?).await?;
        let reservation = Arc::new(
            MemoryConsumer::new("the matrix of matmul").register(&state.runtime_env().memory_pool),
        );
        let (batches, none) = (
            hold_all(&plan, &state.task_ctx(), &reservation).await?,
            new_empty_array(ty),
        );
        let parts: Vec<&dyn Array> = batches
            .iter()
            .map(|batch| &**batch.column(0))
            .chain([&*none])
            .collect();
        let (rows, item) = (
            concat(&parts)?,
            Arc::new(Field::new_list_field(ty.clone(), true)),
        );
        let matrix =
            ListArray::try_new(item, OffsetBuffer::from_lengths([rows.len()]), rows, None)?;
        let batch = RecordBatch::try_new(self.schema(), vec![Arc::new(matrix)])?;
        Ok(MemorySourceConfig::try_new_exec(
            &[vec![batch]],
            self.schema(),
            columns.cloned(),
        )?)
    }
}

#[derive(Debug, Hash)]
pub(super) struct NearestTable {
    sides: [VectorQuery; 2],
    k: usize,
    metric: Metric,
    schema: SchemaRef,
    /// Of each column. A side's are numbered as in its input.
    origins: Vec<ColumnOrigin>,
}

impl NearestTable {
    pub(super) fn new(sides: [VectorQuery; 2], k: usize, metric: Metric) -> Self {
        let of_side = |side: usize| {
            sides[side].others().map(move |(index, field)| {
                let name = format!("{}{}", SIDE_PREFIXES[side], field.name());
                (
                    field.clone().with_name(name),
                    ColumnOrigin::Side(side, index),
                )
            })
        };
        let own = [
            (
                Field::new("score", DataType::Float64, false),
                ColumnOrigin::Score,
            ),
            (
                Field::new("rank", DataType::Int64, false),
                ColumnOrigin::Rank,
            ),
        ];
        let (fields, origins): (Vec<_>, _) = of_side(0).chain(of_side(1)).chain(own).unzip();
        let schema = Arc::new(Schema::new(fields));
        Self {
            sides,
            k,
            metric,
            schema,
            origins,
        }
    }
}

#[async_trait]
impl TableProvider for NearestTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    async fn scan(
        &self,
        session: &dyn Session,
        columns: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let (state, mut projections) = (own_state(session)?, [Vec::new(), Vec::new()]);
        let columns = columns
            .cloned()
            .unwrap_or_else(|| (0..self.origins.len()).collect());
        let origins = columns.iter().map(|&column| match self.origins[column] {
            ColumnOrigin::Side(side, index) => {
                projections[side].push(index);
                ColumnOrigin::Side(side, projections[side].len() - 1)
            }
            own => own,
        });
        let join = SimilarityJoin {
            k: self.k,
            metric: self.metric,
            origins: origins.collect(),
            schema: Arc::new(self.schema.project(&columns)?),
            context: state.task_ctx(),
        };
        let queries =
            unordered_plan(&state, &self.sides[0].select(&projections[0], &state)?).await?;
        let items = unordered_plan(&state, &self.sides[1].select(&projections[1], &state)?).await?;
        let settings = state.config_options().extensions.get::<Settings>();
        let settings =
            settings.ok_or_else(|| internal_datafusion_err!("a session has settings"))?;
        Ok(Arc::new(NearestExec::new(
            join,
            [queries, items],
            settings.placement(state.config_options()),
        )))
    }
}
