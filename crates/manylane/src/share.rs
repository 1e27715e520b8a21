//! Plans each [table](SharedTable) that a statement reads several times: once for all readers if that is cheaper or
//! the answer needs it, and otherwise in the place of each.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan, TableType};
use datafusion::optimizer::{Optimizer, OptimizerRule};
use manylane_common::Plan;
use manylane_common::memory::share_of_limit;
use manylane_engine::{SharedRows, is_worth_sharing, partitioned_plan};
use manylane_sql::sharing::{ShareSubplans, SharedTable, inline};

/// Rows that need not be shared are stored only if they are likely to fit this part of a limit on memory, and these bytes.
const PARTS_OF_LIMIT: usize = 16;
const MAX_BYTES: usize = 1 << 30;

fn other_rules(state: &SessionState) -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    let others = state
        .optimizers()
        .iter()
        .filter(|rule| rule.name() != ShareSubplans::NAME);
    others.cloned().collect()
}

/// `state`, whose optimizer leaves every copy where it is. Those that must agree are then computed before the rest
/// is planned.
pub fn without_sharing(state: SessionState) -> SessionState {
    let (rules, id) = (other_rules(&state), state.session_id().to_owned());
    let builder = SessionStateBuilder::new_from_existing(state).with_session_id(id);
    builder.with_optimizer_rules(rules).build()
}

/// The scans in `plans` of each shared table, by its number.
fn readers<'a>(
    plans: impl Iterator<Item = &'a LogicalPlan>,
) -> Result<BTreeMap<usize, Vec<TableScan>>> {
    let mut all = BTreeMap::<usize, Vec<TableScan>>::new();
    for plan in plans {
        plan.apply_with_subqueries(|node| {
            if let LogicalPlan::TableScan(scan) = node
                && let Some(table) = SharedTable::of(scan)
            {
                all.entry(table.number).or_default().push(scan.clone());
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    Ok(all)
}

/// The optimised plan of all that the readers of a table need.
struct Definition {
    plan: LogicalPlan,
    columns: Vec<usize>,
    readers: Vec<TableScan>,
    is_required: bool,
}

/// The optimised `plan` with a provider for each shared table, if it has any.
pub(crate) async fn plan_shared(
    plan: &LogicalPlan,
    state: &SessionState,
) -> Result<Option<LogicalPlan>> {
    if readers([plan].into_iter())?.is_empty() {
        return Ok(None);
    }
    let optimizer = Optimizer::with_rules(other_rules(state));
    let optimize = |plan: LogicalPlan| match plan {
        LogicalPlan::Explain(mut explain) => {
            explain.plan =
                Arc::new(optimizer.optimize((*explain.plan).clone(), state, |_, _| {})?);
            Ok(LogicalPlan::Explain(explain))
        }
        plan => optimizer.optimize(plan, state, |_, _| {}),
    };
    let most_bytes = share_of_limit(&state.task_ctx(), PARTS_OF_LIMIT).min(MAX_BYTES);
    let (mut plan, mut inlined) = (plan.clone(), Vec::new());
    // Each round ends the planning, or inlines one more table. That changes what the readers of the others need.
    loop {
        let with_inlined = |mut plan: LogicalPlan, is_optimised: bool| {
            let mut has_changed = !is_optimised;
            for &number in &inlined {
                let copied = inline(plan, number)?;
                (plan, has_changed) = (copied.data, has_changed || copied.transformed);
            }
            if has_changed {
                optimize(plan)
            } else {
                Ok(plan)
            }
        };
        plan = with_inlined(plan, true)?;
        let (mut pending, mut definitions) = (readers([&plan].into_iter())?, Vec::new());
        let mut refused = None;
        while let Some((number, own)) = pending.pop_last() {
            let table = SharedTable::of(&own[0]).expect("it has been found as one");
            let is_required = table.is_required;
            let Some((united, columns)) = table
                .plan_for(&own)?
                .filter(|_| is_required || own.len() > 1)
            else {
                refused = Some(number);
                break;
            };
            let united = with_inlined(united, false)?;
            for (inner, scans) in readers([&united].into_iter())? {
                pending.entry(inner).or_default().extend(scans);
            }
            definitions.push((
                number,
                Definition {
                    plan: united,
                    columns,
                    readers: own,
                    is_required,
                },
            ));
        }
        let mut providers = HashMap::new();
        while let Some((number, definition)) = definitions.pop().filter(|_| refused.is_none()) {
            let physical =
                partitioned_plan(state, &with_providers(definition.plan, &providers)?).await?;
            if !definition.is_required
                && !is_worth_sharing(&physical, definition.readers.len(), most_bytes)
            {
                refused = Some(number);
            }
            let reader = &definition.readers[0];
            let provider = SharedProvider {
                schema: reader.source.schema(),
                columns: definition.columns,
                rows: SharedRows::new(reader.table_name.to_string(), physical),
            };
            providers.insert(number, Arc::new(provider));
        }
        let Some(number) = refused else {
            return with_providers(plan, &providers).map(Some);
        };
        inlined.push(number);
        // A definition brings the scans of lower tables with it.
        inlined.sort_by_key(|&number| std::cmp::Reverse(number));
    }
}

fn with_providers(
    plan: LogicalPlan,
    providers: &HashMap<usize, Arc<SharedProvider>>,
) -> Result<LogicalPlan> {
    let replaced = plan.transform_up_with_subqueries(|node| match node {
        LogicalPlan::TableScan(mut scan)
            if let Some(number) = SharedTable::of(&scan).map(|it| it.number) =>
        {
            scan.source = provider_as_source(providers[&number].clone());
            Ok(Transformed::yes(LogicalPlan::TableScan(scan)))
        }
        node => Ok(Transformed::no(node)),
    });
    Ok(replaced?.data)
}

#[derive(Debug)]
struct SharedProvider {
    schema: SchemaRef,
    /// Those of `schema` that are computed. They ascend.
    columns: Vec<usize>,
    rows: Arc<SharedRows>,
}

#[async_trait]
impl TableProvider for SharedProvider {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let place = |column: &usize| self.columns.partition_point(|other| other < column);
        self.rows.scan(
            projection
                .unwrap_or(&self.columns)
                .iter()
                .map(place)
                .collect(),
        )
    }
}
