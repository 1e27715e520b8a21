//! Lets a join be cancelled, and other statements run, while it compares pairs of rows.
//!
//! - **Fault:** DataFusion 55's joins yield their thread only between batches, and one batch may make billions of
//!   pairs. See <https://github.com/apache/datafusion/issues/19358>.
//! - **Correction:** a join's condition is evaluated all the while, so it is wrapped in an expression that checks for
//!   cancellation, and that hands the thread's other tasks to another thread every few milliseconds.
//! - **Tests:** `test_a_query_ends_beside_endless_ones` and `test_a_join_that_pauses_for_a_cancel_loses_no_row` in
//!   `python/tests/server/test_operation.py`.
//! - **It can go** when those pass without [`CancellableJoins`].

use std::cell::Cell;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{FieldRef, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, exec_err};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{
    HashJoinExec, NestedLoopJoinExec, NestedLoopJoinExecBuilder,
};
use datafusion::physical_plan::{ExecutionPlan, PhysicalExpr};

/// How long a join keeps other tasks from its thread's queue.
const TIME_SLICE: Duration = Duration::from_millis(20);

/// Enough for another thread to wake and take the queue.
const HANDOVER: Duration = Duration::from_micros(200);

tokio::task_local! {
    /// The cancellation token of the statement that this task plans. It dangles once the statement is dropped.
    pub(crate) static STATEMENT_ALIVE: Weak<()>;
}

thread_local! {
    static LAST_HANDOVER: Cell<Instant> = Cell::new(Instant::now());
}

#[derive(Debug)]
pub(crate) struct CancellableJoins;

impl PhysicalOptimizerRule for CancellableJoins {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let Ok(alive) = STATEMENT_ALIVE.try_get() else {
            return Ok(plan);
        };
        let checked = |filter: &JoinFilter| {
            let condition = Arc::new(CancellationCheck(
                filter.expression().clone(),
                alive.clone(),
            ));
            Some(JoinFilter::new(
                condition,
                filter.column_indices().to_vec(),
                filter.schema().clone(),
            ))
        };
        let wrap = |node: Arc<dyn ExecutionPlan>| {
            Ok(
                if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>()
                    && let Some(filter) = join.filter()
                {
                    Transformed::yes(Arc::new(
                        NestedLoopJoinExecBuilder::from(join)
                            .with_filter(checked(filter))
                            .build()?,
                    ) as _)
                } else if let Some(join) = node.downcast_ref::<HashJoinExec>()
                    && let Some(filter) = join.filter()
                {
                    Transformed::yes(join.builder().with_filter(checked(filter)).build_exec()?)
                } else {
                    Transformed::no(node)
                },
            )
        };
        Ok(plan.transform_up(wrap)?.data)
    }

    fn name(&self) -> &str {
        "cancellable_joins"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct CancellationCheck(Arc<dyn PhysicalExpr>, Weak<()>);

impl PhysicalExpr for CancellationCheck {
    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        if self.1.strong_count() == 0 {
            return exec_err!("the statement was cancelled");
        }
        if LAST_HANDOVER.get().elapsed() > TIME_SLICE {
            tokio::task::block_in_place(|| std::thread::sleep(HANDOVER));
            LAST_HANDOVER.set(Instant::now());
        }
        self.0.evaluate(batch)
    }

    fn return_field(&self, schema: &Schema) -> Result<FieldRef> {
        self.0.return_field(schema)
    }

    fn children(&self) -> Vec<&Arc<dyn PhysicalExpr>> {
        vec![&self.0]
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn PhysicalExpr>>,
    ) -> Result<Arc<dyn PhysicalExpr>> {
        Ok(Arc::new(Self(children[0].clone(), self.1.clone())))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt_sql(f)
    }
}

impl fmt::Display for CancellationCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl PartialEq for CancellationCheck {
    fn eq(&self, other: &Self) -> bool {
        self.0.eq(&other.0)
    }
}

impl Eq for CancellationCheck {}

impl Hash for CancellationCheck {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}
