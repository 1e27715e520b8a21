//! Finds the CTEs, views and subqueries that a statement has several times, and makes each one table.
//!
//! The optimizer then gives each reader of that table its own columns and filters, and never sees the definition. The
//! physical planner unites those into one plan, and either computes that once or [puts the copies back](inline).

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, Result};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::utils::{conjunction, disjunction};
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, Projection, SubqueryAlias, TableProviderFilterPushDown,
    TableScan, TableSource,
};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use crate::rewrites::effects::can_fail;
use crate::subqueries::properties::{is_volatile, reads_work_table};
use crate::subqueries::{Materialized, NOT_MATERIALIZED};

/// The source of a scan that reads such a table.
#[derive(Debug)]
pub struct SharedTable {
    /// Those of a definition's own tables are lower.
    pub number: usize,
    /// Whether its readers must see the same rows, which two evaluations might not give.
    pub is_required: bool,
    /// The tables that the definition reads, even through others, each with whether it is required.
    pub inner: BTreeMap<usize, bool>,
    /// Not optimised. Its columns have the names that readers know.
    definition: Arc<LogicalPlan>,
}

impl TableSource for SharedTable {
    fn schema(&self) -> SchemaRef {
        self.definition.schema().inner().clone()
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }
}

impl SharedTable {
    /// The table that `scan` reads, if it is one.
    pub fn of(scan: &TableScan) -> Option<&Self> {
        scan.source.downcast_ref()
    }

    /// A plan with all that any of `readers` needs, and the table's columns that it has. Absent if the table need not
    /// be shared, and its readers are better off alone.
    pub fn plan_for(&self, readers: &Readers) -> Result<Option<(LogicalPlan, Vec<usize>)>> {
        let may_be_endless = readers.may_stop_early && !is_blocking(&self.definition);
        let readers = &readers.scans;
        // A reader could not fall back on a copy of a definition that reads a required table.
        let reads_required = self.inner.values().any(|&is_required| is_required);
        if !self.is_required && (readers.len() < 2 || may_be_endless || reads_required) {
            return Ok(None);
        }
        let schema = self.definition.schema();
        let all = || Vec::from_iter(0..schema.fields().len());
        let columns = BTreeSet::from_iter(
            readers
                .iter()
                .flat_map(|it| it.projection.clone().unwrap_or_else(all)),
        );
        let column = |&index: &usize| Column::from(schema.qualified_field(index));
        // A condition on one column can go wherever that column comes from.
        let either = columns.iter().map(column).filter_map(|own| {
            let is_on = |filter: &&Expr| {
                filter.column_refs() == HashSet::from([&own])
                    && !filter.is_volatile()
                    && !can_fail(filter, schema)
            };
            let mut each = Vec::new();
            for reader in readers {
                let condition = conjunction(reader.filters.iter().filter(is_on).cloned())?;
                each.extend((!each.contains(&condition)).then_some(condition));
            }
            disjunction(each)
        });
        let mut plan = LogicalPlanBuilder::from(self.definition.clone());
        match conjunction(either) {
            Some(condition) => plan = plan.filter(condition)?,
            // Each reader has filters, but on no column that all others filter too.
            None if !self.is_required && readers.iter().all(|it| !it.filters.is_empty()) => {
                return Ok(None);
            }
            None => {}
        }
        let items = columns
            .iter()
            .map(|index| Expr::Column(column(index)))
            .collect();
        let plan = Projection::try_new(items, Arc::new(plan.build()?))?;
        Ok(Some((
            LogicalPlan::Projection(plan),
            Vec::from_iter(columns),
        )))
    }

    /// The plan of one reader's `columns`, which reads no shared table. It may have rows that `filters` would drop.
    pub fn plan_for_one(&self, columns: &[usize], filters: &[Expr]) -> Result<LogicalPlan> {
        let definition = inline((*self.definition).clone(), |_| true)?.data;
        let schema = self.definition.schema();
        let items = columns
            .iter()
            .map(|&index| Expr::Column(schema.qualified_field(index).into()));
        let is_plain = |filter: &&Expr| {
            filter
                .exists(|it| Ok(matches!(it, Expr::ScalarSubquery(_))))
                .is_ok_and(|has| !has)
        };
        let mut plan = LogicalPlanBuilder::from(definition);
        if let Some(condition) = conjunction(filters.iter().filter(is_plain).cloned()) {
            plan = plan.filter(condition)?;
        }
        Projection::try_new(items.collect(), Arc::new(plan.build()?)).map(LogicalPlan::Projection)
    }
}

/// Whether `plan` reads all of its input before it gives a row.
fn is_blocking(plan: &LogicalPlan) -> bool {
    use LogicalPlan as P;
    match plan {
        P::Sort(_) => true,
        P::Aggregate(node) => !node.aggr_expr.is_empty(),
        P::Projection(_) | P::SubqueryAlias(_) | P::Filter(_) | P::Window(_) => {
            is_blocking(plan.inputs()[0])
        }
        _ => false,
    }
}

/// The scans of one shared table.
#[derive(Default)]
pub struct Readers {
    /// In the order of the plans.
    pub scans: Vec<TableScan>,
    /// Whether a limit may leave some rows of one unread.
    may_stop_early: bool,
}

/// Adds the scans in `plan` of each shared table to `all`, under its number.
pub fn find_readers(plan: &LogicalPlan, all: &mut BTreeMap<usize, Readers>) -> Result<()> {
    fn find(
        node: &LogicalPlan,
        is_limited: bool,
        all: &mut BTreeMap<usize, Readers>,
    ) -> Result<TreeNodeRecursion> {
        let is_limited = matches!(node, LogicalPlan::Limit(_)) || is_limited && !is_blocking(node);
        if let LogicalPlan::TableScan(scan) = node
            && let Some(table) = SharedTable::of(scan)
        {
            let readers = all.entry(table.number).or_default();
            readers.scans.push(scan.clone());
            readers.may_stop_early |= is_limited;
        }
        node.apply_subqueries(|query| find(query, false, all))?;
        node.apply_children(|input| find(input, is_limited, all))
    }
    find(plan, false, all).map(drop)
}

/// `plan` with its definition in the place of each scan of a table whose number `is_chosen`. It should be optimised again.
pub fn inline(
    plan: LogicalPlan,
    is_chosen: impl Fn(usize) -> bool,
) -> Result<Transformed<LogicalPlan>> {
    plan.transform_down_with_subqueries(|node| match &node {
        LogicalPlan::TableScan(scan)
            if let Some(table) = SharedTable::of(scan).filter(|it| is_chosen(it.number)) =>
        {
            let columns = Projection::new_from_schema(
                table.definition.clone(),
                scan.projected_schema.clone(),
            );
            Ok(Transformed::yes(LogicalPlan::Projection(columns)))
        }
        _ => Ok(Transformed::no(node)),
    })
}

/// The first rule of the optimizer. Only manylane's physical planner takes what it makes.
#[derive(Debug)]
pub struct ShareSubplans;

impl ShareSubplans {
    /// Its name among the rules.
    pub const NAME: &str = "manylane_share_subplans";
}

impl OptimizerRule for ShareSubplans {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let mut finder = Finder::default();
        finder.measure(&plan)?;
        if finder.must_leave || !finder.has_marks && finder.candidates.len() < 2 {
            return Ok(Transformed::no(plan));
        }
        let mut sharer = Sharer {
            classes: finder.classes(),
            ..Sharer::default()
        };
        sharer.count(&plan)?;
        sharer.share(plan)
    }
}

#[derive(Default)]
struct Finder {
    /// The inputs of aliases that are worth a second look, each with its number of nodes.
    candidates: Vec<(usize, Arc<LogicalPlan>)>,
    has_marks: bool,
    /// Whether the plan has been through the rule, or has a part that is computed before the rest is planned.
    must_leave: bool,
}

impl Finder {
    /// The number of nodes in `node`, and whether any does more than pass rows on.
    fn measure(&mut self, node: &LogicalPlan) -> Result<(usize, bool)> {
        use LogicalPlan as P;
        let (mut len, mut is_costly) = (
            1,
            matches!(
                node,
                P::Aggregate(_) | P::Join(_) | P::Window(_) | P::Distinct(_)
            ),
        );
        let earlier = self.candidates.len();
        let mut add = |part: &LogicalPlan| {
            let own = self.measure(part)?;
            (len, is_costly) = (len + own.0, is_costly || own.1);
            Ok(TreeNodeRecursion::Continue)
        };
        node.apply_subqueries(&mut add)?;
        node.apply_children(add)?;
        match node {
            P::SubqueryAlias(alias) if alias.alias.table() == NOT_MATERIALIZED => {
                self.candidates.truncate(earlier);
                is_costly = false;
            }
            P::SubqueryAlias(alias)
                if is_costly && !matches!(*alias.input, P::SubqueryAlias(_)) =>
            {
                self.candidates.push((len, alias.input.clone()));
            }
            P::TableScan(scan) => self.must_leave |= SharedTable::of(scan).is_some(),
            P::Limit(limit) => {
                let has_subquery = |count: &Expr| {
                    count
                        .exists(|it| Ok(matches!(it, Expr::ScalarSubquery(_))))
                        .unwrap_or(true)
                };
                self.must_leave |= limit
                    .skip
                    .iter()
                    .chain(&limit.fetch)
                    .any(|count| has_subquery(count));
            }
            _ => self.has_marks |= Materialized::of(node).is_some(),
        }
        Ok((len, is_costly))
    }

    /// For the address of each candidate that has an equal, the first of those. It keeps the candidate alive.
    fn classes(self) -> HashMap<usize, (usize, Arc<LogicalPlan>)> {
        let mut lens = HashMap::<usize, usize>::new();
        self.candidates
            .iter()
            .for_each(|it| *lens.entry(it.0).or_default() += 1);
        let (mut firsts, mut classes) = (HashMap::new(), HashMap::new());
        for (_, plan) in self.candidates.iter().filter(|it| lens[&it.0] > 1) {
            if let Some(sources) = sources(plan) {
                let class = *firsts.entry((&**plan, sources)).or_insert(address(plan));
                classes.insert(address(plan), (class, plan.clone()));
            }
        }
        classes
    }
}

fn address<T: ?Sized>(value: &Arc<T>) -> usize {
    Arc::as_ptr(value).cast::<()>().addr()
}

/// The tables that `plan` reads, which the equality of plans leaves out. Absent if two copies could give other rows
/// by design.
fn sources(plan: &LogicalPlan) -> Option<Vec<usize>> {
    let mut all = Vec::new();
    let search = plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            all.push(
                source_as_provider(&scan.source).map_or(address(&scan.source), |it| address(&it)),
            );
        }
        Ok(TreeNodeRecursion::Continue)
    });
    (search.is_ok()
        && !is_volatile(plan)
        && !reads_work_table(plan)
        && plan.all_out_ref_exprs().is_empty())
    .then_some(all)
}

/// What makes two nodes copies of each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Identity {
    Marked(u64),
    Equal(usize),
}

#[derive(Default)]
struct Sharer {
    classes: HashMap<usize, (usize, Arc<LogicalPlan>)>,
    /// Without those within a second copy of something else.
    copies: HashMap<Identity, usize>,
    tables: HashMap<Identity, Arc<SharedTable>>,
}

impl Sharer {
    /// What `node` is a copy of, and its rows.
    fn identify<'a>(&self, node: &'a LogicalPlan) -> Option<(Identity, &'a Arc<LogicalPlan>)> {
        match node {
            LogicalPlan::SubqueryAlias(alias) if Materialized::of(&alias.input).is_none() => {
                Some((
                    Identity::Equal(self.classes.get(&address(&alias.input))?.0),
                    &alias.input,
                ))
            }
            _ => Materialized::of(node).map(|mark| (Identity::Marked(mark.id), &mark.input)),
        }
    }

    fn count(&mut self, plan: &LogicalPlan) -> Result<TreeNodeRecursion> {
        plan.apply_with_subqueries(|node| {
            let copies = self
                .identify(node)
                .map(|it| self.copies.entry(it.0).and_modify(|n| *n += 1).or_insert(1));
            Ok(match copies {
                Some(2..) => TreeNodeRecursion::Jump,
                _ => TreeNodeRecursion::Continue,
            })
        })
    }

    fn share(&mut self, plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
        plan.transform_down_with_subqueries(|node| {
            let is_shared = |it: &(Identity, _)| {
                matches!(it.0, Identity::Marked(_)) || self.copies.get(&it.0) > Some(&1)
            };
            let Some((identity, rows)) = self.identify(&node).filter(is_shared) else {
                return Ok(Transformed::no(node));
            };
            if !self.tables.contains_key(&identity) {
                let rows = self.share((**rows).clone())?.data;
                let (mut readers, mut inner) = (BTreeMap::new(), BTreeMap::new());
                find_readers(&rows, &mut readers)?;
                for table in readers
                    .values()
                    .filter_map(|it| SharedTable::of(&it.scans[0]))
                {
                    inner.insert(table.number, table.is_required);
                    inner.extend(&table.inner);
                }
                let table = SharedTable {
                    inner,
                    number: self.tables.len() + 1,
                    is_required: matches!(identity, Identity::Marked(_)),
                    definition: Arc::new(as_table(rows, self.tables.len() + 1)?),
                };
                self.tables.insert(identity, Arc::new(table));
            }
            let table = &self.tables[&identity];
            let scan =
                LogicalPlanBuilder::scan(name(table.number), table.clone(), None)?.build()?;
            let columns = scan
                .schema()
                .columns()
                .into_iter()
                .zip(node.schema().columns());
            let columns = columns
                .map(|(own, name)| Expr::Column(own).alias_qualified(name.relation, name.name));
            let reader =
                LogicalPlan::Projection(Projection::try_new(columns.collect(), Arc::new(scan))?);
            Ok(Transformed::new(reader, true, TreeNodeRecursion::Jump))
        })
    }
}

fn name(number: usize) -> String {
    format!("__shared_{number}")
}

/// `rows` under the name of the table with this `number`. They may be of several tables, and have the same names.
fn as_table(rows: LogicalPlan, number: usize) -> Result<LogicalPlan> {
    let mut taken = HashSet::new();
    let columns = rows.schema().columns().into_iter().map(|column| {
        let mut name = column.name.clone();
        while !taken.insert(name.clone()) {
            name = format!("{name}_{}", taken.len());
        }
        Expr::Column(column).alias(name)
    });
    let renamed = LogicalPlan::Projection(Projection::try_new(columns.collect(), Arc::new(rows))?);
    SubqueryAlias::try_new(Arc::new(renamed), name(number)).map(LogicalPlan::SubqueryAlias)
}
