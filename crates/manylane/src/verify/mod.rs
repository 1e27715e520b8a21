//! Checks a query's answer against plain DataFusion's (differential testing).
//!
//! Where the two differ, DataFusion is asked again with the documented exceptions written into
//! the query, so that an exception excuses exactly the rows that it explains.
//!
//! | Module | Job |
//! |---|---|
//! | `compare` | The first row in which two answers differ, and the tolerance for floats |
//! | `exceptions`, `windows` | Write the exceptions into DataFusion's plan |
//! | `limit` | Accepts any rows for a `LIMIT` without `ORDER BY` |
//! | `sums` | Bounds the rounding of a float sum that cancels |

mod compare;
mod exceptions;
mod limit;
mod sums;
mod windows;

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result, exec_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan};
use datafusion::physical_plan::collect;
use manylane_common::Plan;
use manylane_common::options::Warnings;
use manylane_engine::{Devices, Settings, physical_plan};
use manylane_kernel::DeviceError;

use crate::error::message;
use crate::remote::Here;
use compare::{FloatTolerance, difference, within_perturbation};
use limit::are_among;
use windows::with_stable_sorts;

/// How closely an answer matched plain DataFusion's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Agreement {
    /// Every value is the same.
    Exact,
    /// Every value is the same once DataFusion is given manylane's math functions (where they are
    /// within 2 ULP of its own), its single NaN, its masking of errors by `AND` and `OR`, its order of
    /// ties, and its sliding sums. Or a `LIMIT` without `ORDER BY` has taken other rows of the same answer.
    WithExceptions,
    /// Floats differ by less than one part in 10⁹ (10⁵ for 32 bits), or by less than 10⁻¹², as sums
    /// do when added in another order. For a sum that cancels, the part is of its terms' sizes.
    WithinTolerance,
    /// Nothing was compared: the query calls a function such as `random()`.
    NotComparable,
}

/// An answer that has passed verification.
pub struct Verified {
    /// The plan that gave it.
    pub plan: Plan,
    /// All its rows.
    pub batches: Vec<RecordBatch>,
    /// How closely DataFusion's matched.
    pub agreement: Agreement,
}

/// Runs `query`, and fails if plain DataFusion's answer is another.
pub async fn run(state: &SessionState, query: &LogicalPlan) -> Result<Verified> {
    let optimized = state.optimize(query)?;
    let mut plan = match physical_plan(state, &optimized).await {
        Ok(plan) => plan,
        Err(error) => return Err(confirm_failure(state, &optimized, error).await),
    };
    let answer = collect(plan.clone(), state.task_ctx()).await;
    let is_volatile = |node: &LogicalPlan| node.expressions().iter().any(Expr::is_volatile);
    if has(&optimized, is_volatile)? {
        if Settings::active(state.config_options()).is_some() {
            Warnings::of(state.config_options())
                .send("the query was not verified, since its answer is random");
        }
        return Ok(Verified {
            plan,
            batches: answer?,
            agreement: Agreement::NotComparable,
        });
    }
    let mut batches = match answer {
        Ok(batches) => batches,
        Err(error) => return Err(confirm_failure(state, &optimized, error).await),
    };
    let keys = sort_keys(query);
    let mut verdict = compare_answers(state, &optimized, &batches, &keys).await?;
    // Which rows a LIMIT takes, and how ties fall, is settled only on one thread. The answer given
    // is then that run's, since the first has not been verified.
    if verdict.is_err() && has(query, depends_on_arrival)? {
        let mut alone = state.clone();
        alone.config_mut().options_mut().execution.target_partitions = 1;
        plan = physical_plan(&alone, &optimized).await?;
        batches = collect(plan.clone(), alone.task_ctx()).await?;
        verdict = compare_answers(&alone, &optimized, &batches, &keys).await?;
    }
    if let Some(whole) = limit::without_limit(query).filter(|_| verdict.is_err()) {
        let plain = without_fusion(state);
        let count =
            |batches: &[RecordBatch]| batches.iter().map(RecordBatch::num_rows).sum::<usize>();
        if count(&batches) == count(&answer_of(&plain, &optimized).await?)
            && are_among(&batches, &answer_of(&plain, &plain.optimize(whole)?).await?)?
        {
            verdict = Ok(Agreement::WithExceptions);
        }
    }
    match verdict {
        Ok(agreement) => Ok(Verified {
            plan,
            batches,
            agreement,
        }),
        Err(difference) => exec_err!("verification failed: {difference}"),
    }
}

/// How `ours` agrees with DataFusion's answer, or how it differs.
async fn compare_answers(
    state: &SessionState,
    query: &LogicalPlan,
    ours: &[RecordBatch],
    keys: &[usize],
) -> Result<Result<Agreement, String>> {
    let differs = |theirs: &Result<Vec<RecordBatch>>, floats| match theirs {
        Ok(theirs) => difference(ours, theirs, keys, floats),
        Err(error) => Ok(Some(format!("DataFusion fails: {}", message(error)))),
    };
    let state = without_fusion(state);
    let plain = answer_of(&state, query).await;
    if differs(&plain, FloatTolerance::Exact)?.is_none() {
        return Ok(Ok(Agreement::Exact));
    }
    let query = exceptions::apply(query)?;
    let stable = async {
        let plan = with_stable_sorts(physical_plan(&state, &query).await?)?;
        collect(plan, state.task_ctx()).await
    };
    let excepted = stable.await;
    if differs(&excepted, FloatTolerance::Exact)?.is_none() {
        return Ok(Ok(Agreement::WithExceptions));
    }
    let (Some(difference), Some(_)) = (
        differs(&plain, FloatTolerance::Close)?,
        differs(&excepted, FloatTolerance::Close)?,
    ) else {
        return Ok(Ok(Agreement::WithinTolerance));
    };
    Ok(
        match (excepted, answer_of(&state, &sums::perturb(&query)?).await) {
            (Ok(theirs), Ok(perturbed)) if within_perturbation(ours, &theirs, &perturbed)? => {
                Ok(Agreement::WithinTolerance)
            }
            _ => Err(difference),
        },
    )
}

/// `error`, if DataFusion fails as well.
async fn confirm_failure(
    state: &SessionState,
    query: &LogicalPlan,
    error: DataFusionError,
) -> DataFusionError {
    let of_device =
        matches!(error.find_root(), DataFusionError::External(e) if e.is::<DeviceError>());
    let state = without_fusion(state);
    let both_answer = async {
        answer_of(&state, query).await?;
        answer_of(&state, &exceptions::apply(query)?).await
    };
    match of_device || both_answer.await.is_err() {
        true => error,
        false => error.context("verification failed: DataFusion has an answer, but manylane fails"),
    }
}

async fn answer_of(state: &SessionState, query: &LogicalPlan) -> Result<Vec<RecordBatch>> {
    collect(physical_plan(state, query).await?, state.task_ctx()).await
}

fn without_fusion(state: &SessionState) -> SessionState {
    let mut state = state.clone();
    state.config_mut().set_extension(Arc::new(Here));
    let options = state.config_mut().options_mut();
    // With it, DataFusion skips row groups of Parquet that hold NaN.
    options.optimizer.enable_topk_dynamic_filter_pushdown = false;
    if let Some(settings) = options.extensions.get_mut::<Settings>() {
        settings.devices = Devices::Off;
    }
    state
}

fn has(plan: &LogicalPlan, test: impl Fn(&LogicalPlan) -> bool) -> Result<bool> {
    let search = |node: &LogicalPlan| {
        Ok(if test(node) {
            TreeNodeRecursion::Stop
        } else {
            TreeNodeRecursion::Continue
        })
    };
    Ok(plan.apply_with_subqueries(search)? == TreeNodeRecursion::Stop)
}

/// Whether the order in which rows reach `node` can change its answer.
fn depends_on_arrival(node: &LogicalPlan) -> bool {
    let is_orderless = |expr: &Expr| match expr.clone().unalias_nested().data {
        Expr::AggregateFunction(call) => {
            ["count", "sum", "avg", "min", "max"].contains(&call.func.name())
        }
        _ => false,
    };
    match node {
        LogicalPlan::Limit(_) | LogicalPlan::Window(_) | LogicalPlan::Distinct(Distinct::On(_)) => {
            true
        }
        LogicalPlan::Aggregate(aggregate) => {
            // DataFusion merges the float sums of a group as they come.
            let has_floats = aggregate
                .schema
                .fields()
                .iter()
                .any(|f| f.data_type().is_floating());
            !aggregate.aggr_expr.iter().all(is_orderless)
                || has_floats && !aggregate.group_expr.is_empty()
        }
        _ => false,
    }
}

/// The output columns that lead the query's `ORDER BY`.
fn sort_keys(query: &LogicalPlan) -> Vec<usize> {
    let mut keys = Vec::new();
    let _ = query.apply(|node| {
        if let LogicalPlan::Sort(sort) = node {
            let columns = sort.expr.iter().map_while(|key| key.expr.try_as_col());
            keys.extend(columns.map_while(|column| query.schema().maybe_index_of_column(column)));
        }
        Ok(match node {
            LogicalPlan::Limit(_) | LogicalPlan::Projection(_) => TreeNodeRecursion::Continue,
            _ => TreeNodeRecursion::Stop,
        })
    });
    keys
}
