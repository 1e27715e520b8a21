//! Plans each [table](SharedTable) that a statement reads several times: once for all readers if that is cheaper or
//! the answer needs it, and otherwise in the place of each.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan, TableType};
use datafusion::optimizer::{Optimizer, OptimizerRule};
use futures::FutureExt;
use manylane_common::Plan;
use manylane_common::memory::share_of_limit;
use manylane_engine::{SharedRows, is_worth_sharing, partitioned_plan, physical_plan};
use manylane_sql::sharing::{Readers, ShareSubplans, SharedTable, find_readers, inline};

/// Rows that need not be shared are stored only if they fit this part of a limit on memory, and these bytes.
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

/// The optimised plan of all that the readers of a table need.
struct Definition {
    plan: LogicalPlan,
    columns: Vec<usize>,
    readers: Vec<TableScan>,
}

fn table_of(reader: &TableScan) -> &SharedTable {
    SharedTable::of(reader).expect("it has been found as one")
}

fn optimize(plan: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    match plan {
        LogicalPlan::Explain(mut explain) => {
            explain.plan = Arc::new(optimize((*explain.plan).clone(), state)?);
            Ok(LogicalPlan::Explain(explain))
        }
        plan => Optimizer::with_rules(other_rules(state)).optimize(plan, state, |_, _| {}),
    }
}

/// The optimised `plan` with a provider for each shared table, if it has any.
pub(crate) async fn plan_shared(
    plan: &LogicalPlan,
    state: &SessionState,
) -> Result<Option<LogicalPlan>> {
    let mut pending = BTreeMap::new();
    find_readers(plan, &mut pending)?;
    if pending.is_empty() {
        return Ok(None);
    }
    let state = Arc::new(state.clone());
    let (mut plan, mut inlined) = (plan.clone(), HashSet::new());
    // Each round ends the planning, or inlines more tables. That changes what the readers of the others need.
    loop {
        let known = inlined.len();
        let definitions = define(pending, &mut inlined, &state)?;
        if inlined.len() == known {
            let providers = provide(definitions, &mut inlined, &state).await?;
            if inlined.len() == known {
                return with_providers(plan, &providers).map(Some);
            }
        }
        let copied = inline(plan, |number| inlined.contains(&number))?;
        plan = match copied.transformed {
            true => optimize(copied.data, &state)?,
            false => copied.data,
        };
        pending = BTreeMap::new();
        find_readers(&plan, &mut pending)?;
    }
}

/// The definitions of the `pending` tables and of those that they read, outer ones first. A table that its readers
/// should not share joins the `inlined` ones.
fn define(
    mut pending: BTreeMap<usize, Readers>,
    inlined: &mut HashSet<usize>,
    state: &SessionState,
) -> Result<Vec<Definition>> {
    // The readers of what an inlined table reads are not known until the next round.
    let (mut definitions, mut undecided) = (Vec::new(), HashSet::<usize>::new());
    while let Some((number, readers)) = pending.pop_last() {
        if undecided.contains(&number) {
            continue;
        }
        let table = table_of(&readers.scans[0]);
        let Some((united, columns)) = table.plan_for(&readers)? else {
            inlined.insert(number);
            undecided.extend(table.inner.keys());
            continue;
        };
        let plan = optimize(
            inline(united, |number| inlined.contains(&number))?.data,
            state,
        )?;
        find_readers(&plan, &mut pending)?;
        definitions.push(Definition {
            plan,
            columns,
            readers: readers.scans,
        });
    }
    Ok(definitions)
}

/// The providers of `definitions`, by their numbers. A table that costs too much to store joins the `inlined` ones.
async fn provide(
    definitions: Vec<Definition>,
    inlined: &mut HashSet<usize>,
    state: &Arc<SessionState>,
) -> Result<HashMap<usize, Arc<SharedProvider>>> {
    let most_bytes = share_of_limit(&state.task_ctx(), PARTS_OF_LIMIT).min(MAX_BYTES);
    let (mut providers, mut refused) = (HashMap::new(), HashSet::new());
    for Definition {
        plan,
        columns,
        readers,
    } in definitions.into_iter().rev()
    {
        let table = table_of(&readers[0]);
        if table.inner.keys().any(|number| refused.contains(number)) {
            continue;
        }
        let physical = partitioned_plan(state, &with_providers(plan, &providers)?).await?;
        if !table.is_required && !is_worth_sharing(&physical, readers.len(), most_bytes) {
            refused.insert(table.number);
            continue;
        }
        let name = readers[0].table_name.to_string();
        let provider = SharedProvider {
            reader: readers[0].clone(),
            columns,
            rows: SharedRows::new(name, physical, (!table.is_required).then_some(most_bytes)),
            state: state.clone(),
        };
        providers.insert(table.number, Arc::new(provider));
    }
    inlined.extend(refused);
    Ok(providers)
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
    /// Any one.
    reader: TableScan,
    /// Those of the table that are computed. They ascend.
    columns: Vec<usize>,
    rows: Arc<SharedRows>,
    state: Arc<SessionState>,
}

#[async_trait]
impl TableProvider for SharedProvider {
    fn schema(&self) -> SchemaRef {
        self.reader.source.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let columns = projection.unwrap_or(&self.columns);
        let place = |column: &usize| self.columns.partition_point(|other| other < column);
        let own = Arc::new((
            self.reader.clone(),
            columns.clone(),
            filters.to_vec(),
            self.state.clone(),
        ));
        let fallback = move || {
            let own = own.clone();
            async move {
                let (reader, columns, filters, state) = &*own;
                let plan = table_of(reader).plan_for_one(columns, filters)?;
                physical_plan(state, &optimize(plan, state)?).await
            }
            .boxed()
        };
        self.rows
            .scan(columns.iter().map(place).collect(), Arc::new(fallback))
    }
}
