//! Checks a query's answer against that of the same plan without kernels (differential testing).
//!
//! The query runs once, as it would unchecked, and those rows are the ones that are judged and given. Only the reference
//! is run again. Where SQL allows several answers, a rule says whether this is one of them. Where no rule can, and the
//! data really leaves the answer open, a warning says that it was not verified.
//!
//! | Module | Job |
//! |---|---|
//! | `compare` | The first row in which two answers differ, and the tolerance for floats |
//! | `stable_sorts` | Has the reference keep ties in the order of its input, as kernels do |
//! | `limit` | Accepts any choice among ties by the last `ORDER BY` and `LIMIT` |
//! | `sums` | Bounds what the order of a float sum can change |
//! | `ties` | Finds the other steps whose result depends on the order of their rows |

mod compare;
mod limit;
mod stable_sorts;
mod sums;
mod ties;

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result, exec_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_plan::collect;
use manylane_common::Plan;
use manylane_common::options::Warnings;
use manylane_engine::{Devices, Settings, physical_plan};
use manylane_kernel::DeviceError;

use crate::error::message;
use crate::remote::Here;
use crate::share::without_sharing;
use compare::{FloatTolerance, RELATIVE_TOLERANCE, difference, within_perturbation};
use limit::Slice;
use stable_sorts::with_stable_sorts;

/// How closely an answer matched the one without kernels, which `--device off` gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Agreement {
    /// Every value is the same.
    Exact,
    /// It differs only in a choice that SQL leaves open. Every value is the same once ties keep the order of the input.
    /// Or the last `ORDER BY` has put ties in another order, or the last `LIMIT` has taken others of them.
    WithExceptions,
    /// Floats differ by less than one part in 10⁹ (10⁵ for 32 bits), or by less than 10⁻¹², as sums
    /// do when added in another order. For a sum that cancels, the part is of its terms' sizes.
    WithinTolerance,
    /// It was not verified, and a warning has said why. The query calls a function such as `random()`. Or the answers
    /// differ, and may: a step such as a window or an inner `LIMIT` met ties, or rows hang on the last bits of a sum.
    NotComparable,
}

/// An answer that verification has not refused.
pub struct Verified {
    /// The plan that gave it.
    pub plan: Plan,
    /// All its rows.
    pub batches: Vec<RecordBatch>,
    /// How closely the one without kernels matched.
    pub agreement: Agreement,
}

enum Verdict {
    Agrees(Agreement),
    /// Why the answers may differ.
    Open(String),
    /// How they differ.
    Differs(String),
}

/// Runs `query`, and fails if it has another answer without kernels.
pub async fn run(state: &SessionState, query: &LogicalPlan) -> Result<Verified> {
    let reference = Reference::new(state);
    let optimized = reference.0.optimize(query)?;
    let is_volatile = |node: &LogicalPlan| node.expressions().iter().any(Expr::is_volatile);
    let is_random = has(&optimized, is_volatile);
    let answer = async {
        let plan = physical_plan(state, &state.optimize(query)?).await?;
        let batches = collect(plan.clone(), state.task_ctx()).await?;
        Result::<_>::Ok((plan, batches))
    };
    let (plan, batches) = match answer.await {
        Ok(answer) => answer,
        Err(error) if is_random => return Err(error),
        Err(error) => return Err(reference.confirm_failure(&optimized, error).await),
    };
    let verdict = match is_random {
        true => Verdict::Open("its answer is random".to_owned()),
        false => reference.judge(query, &optimized, &batches).await?,
    };
    let agreement = match verdict {
        Verdict::Agrees(agreement) => agreement,
        Verdict::Open(why) => {
            if Settings::active(state.config_options()).is_some() {
                let warning = format!("the query was not verified, since {why}");
                Warnings::of(state.config_options()).send(&warning);
            }
            Agreement::NotComparable
        }
        Verdict::Differs(difference) => return exec_err!("verification failed: {difference}"),
    };
    Ok(Verified {
        plan,
        batches,
        agreement,
    })
}

/// Runs queries without kernels.
struct Reference(SessionState);

impl Reference {
    fn new(state: &SessionState) -> Self {
        let mut state = without_sharing(state.clone());
        state.config_mut().set_extension(Arc::new(Here));
        let extensions = &mut state.config_mut().options_mut().extensions;
        if let Some(settings) = extensions.get_mut::<Settings>() {
            settings.devices = Devices::Off;
        }
        Self(with_current_settings(state))
    }

    async fn answer(&self, optimized: &LogicalPlan) -> Result<Vec<RecordBatch>> {
        collect(physical_plan(&self.0, optimized).await?, self.0.task_ctx()).await
    }

    /// The answer in which ties keep the order of the input.
    async fn stable_answer(&self, optimized: &LogicalPlan) -> Result<Vec<RecordBatch>> {
        let mut alone = self.0.clone();
        alone.config_mut().options_mut().execution.target_partitions = 1;
        let alone = with_current_settings(alone);
        let plan = with_stable_sorts(physical_plan(&alone, optimized).await?)?;
        collect(plan, alone.task_ctx()).await
    }

    /// `error`, if the query fails without kernels as well.
    async fn confirm_failure(
        &self,
        query: &LogicalPlan,
        error: DataFusionError,
    ) -> DataFusionError {
        let of_device =
            matches!(error.find_root(), DataFusionError::External(e) if e.is::<DeviceError>());
        match of_device || self.answer(query).await.is_err() {
            true => error,
            false => error.context("verification failed: the query fails only with kernels"),
        }
    }

    async fn judge(
        &self,
        query: &LogicalPlan,
        optimized: &LogicalPlan,
        ours: &[RecordBatch],
    ) -> Result<Verdict> {
        use {Agreement as A, FloatTolerance as F};
        let keys = ordered_columns(query);
        let differs = |theirs: &Result<Vec<RecordBatch>>, floats| match theirs {
            Ok(theirs) => difference(ours, theirs, &keys, floats),
            Err(error) => Ok(Some(format!(
                "without kernels it fails: {}",
                message(error)
            ))),
        };
        let mut theirs = self.answer(optimized).await;
        if differs(&theirs, F::Exact)?.is_none() {
            return Ok(Verdict::Agrees(A::Exact));
        }
        let is_close = differs(&theirs, F::Close)?.is_none();
        let mut has_ordered_step = false;
        ties::for_each_step(query, |_| has_ordered_step = true)?;
        if has_ordered_step {
            theirs = self.stable_answer(optimized).await;
            if differs(&theirs, F::Exact)?.is_none() {
                return Ok(Verdict::Agrees(A::WithExceptions));
            }
        }
        let Some(difference) = differs(&theirs, F::Close)?.filter(|_| !is_close) else {
            return Ok(Verdict::Agrees(A::WithinTolerance));
        };
        let Ok(theirs) = theirs else {
            return Ok(
                match has(query, |node| matches!(node, LogicalPlan::Limit(_))) {
                    true => {
                        Verdict::Open(format!("its LIMIT may have stopped early: {difference}"))
                    }
                    false => Verdict::Differs(difference),
                },
            );
        };
        let (adds_floats, mut unjudged) = (sums::adds_floats(optimized), query.clone());
        if let Some(slice) = Slice::of(query)
            && let Ok(whole) = self.stable_answer(&self.0.optimize(&slice.whole)?).await
        {
            let ties = if adds_floats { F::Close } else { F::Exact };
            for (floats, agreement) in [
                (F::Exact, A::WithExceptions),
                (F::Close, A::WithinTolerance),
            ] {
                if slice.allows(ours, &whole, ties, floats)? {
                    return Ok(Verdict::Agrees(agreement));
                }
            }
            unjudged = slice.whole;
        }
        if adds_floats && let Some(verdict) = self.by_sums(optimized, ours, &theirs, &keys).await? {
            return Ok(verdict);
        }
        Ok(match self.step_with_ties(&unjudged).await? {
            Some(step) => Verdict::Open(format!(
                "{step} may take tied rows in any order, and the answers differ; more keys in its ORDER BY \
                 would settle that"
            )),
            None => Verdict::Differs(difference),
        })
    }

    /// The verdict, if the order of addition can explain the difference.
    async fn by_sums(
        &self,
        optimized: &LogicalPlan,
        ours: &[RecordBatch],
        theirs: &[RecordBatch],
        keys: &[usize],
    ) -> Result<Option<Verdict>> {
        let mut perturbed = Vec::new();
        for share in [RELATIVE_TOLERANCE, -RELATIVE_TOLERANCE] {
            perturbed.extend(self.stable_answer(&sums::perturb(optimized, share)?).await);
        }
        if within_perturbation(ours, theirs, &perturbed, keys)? {
            return Ok(Some(Verdict::Agrees(Agreement::WithinTolerance)));
        }
        let mut is_open = sums::matches_sums(optimized);
        for perturbed in &perturbed {
            is_open |= difference(perturbed, theirs, keys, FloatTolerance::Any)?.is_some();
        }
        let why = "its rows depend on the last bits of a sum of floats, and the answers differ";
        Ok(is_open.then(|| Verdict::Open(why.to_owned())))
    }

    /// A step of `query` that meets ties which matter to it, or for which that cannot be found out.
    async fn step_with_ties(&self, query: &LogicalPlan) -> Result<Option<&'static str>> {
        let mut searches = Vec::new();
        ties::for_each_step(query, |step| {
            searches.push((step.name, step.search_for_ties()))
        })?;
        for (name, search) in searches {
            let found = async { self.answer(&self.0.optimize(&search?)?).await };
            if !(found.await).is_ok_and(|ties| ties.iter().all(|batch| batch.num_rows() == 0)) {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }
}

/// `state`, whose functions see its settings as they now are, and not as they were when the statement began.
fn with_current_settings(mut state: SessionState) -> SessionState {
    state.execution_props_mut().config_options = Some(state.config_options().clone());
    state
}

fn has(plan: &LogicalPlan, test: impl Fn(&LogicalPlan) -> bool) -> bool {
    let search = |node: &LogicalPlan| {
        Ok(if test(node) {
            TreeNodeRecursion::Stop
        } else {
            TreeNodeRecursion::Continue
        })
    };
    matches!(
        plan.apply_with_subqueries(search),
        Ok(TreeNodeRecursion::Stop)
    )
}

/// The output columns that must be the same row by row: the keys of the query's `ORDER BY`, or all if it does not give
/// each of those.
fn ordered_columns(query: &LogicalPlan) -> Vec<usize> {
    let mut columns = Vec::new();
    let _ = query.apply(|node| {
        if let LogicalPlan::Sort(sort) = node {
            let schema = query.schema();
            let index = |key: &Expr| schema.maybe_index_of_column(key.try_as_col()?);
            let keys: Option<Vec<_>> = sort.expr.iter().map(|key| index(&key.expr)).collect();
            columns = keys.unwrap_or_else(|| (0..schema.fields().len()).collect());
        }
        Ok(match node {
            LogicalPlan::Limit(_) | LogicalPlan::Projection(_) => TreeNodeRecursion::Continue,
            _ => TreeNodeRecursion::Stop,
        })
    });
    columns
}
