//! Marks a plan whose rows are computed once for several readers.
//!
//! A plan is a tree, so a CTE that is read twice is there twice. So is the outer query of a subquery that needs a
//! domain. The two must agree, even if they call `random()`, have a `LIMIT` among ties or sum floats.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::{DFSchemaRef, Result, not_impl_err};
use datafusion::logical_expr::{
    Expr, Extension, LogicalPlan, SubqueryAlias, UserDefinedLogicalNodeCore,
};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{CteAsMaterialized, Query, VisitorMut};

use super::properties::{is_repeatable, is_volatile, reads_work_table};
use super::references::is_correlated;
use crate::syntax::dialect::visit_statement;

/// The alias over rows that each reader is to compute for itself.
pub(crate) const NOT_MATERIALIZED: &str = "__not_materialized";

/// A node of a logical plan. The physical planner must run the input of one copy, and give its rows to all.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub struct Materialized {
    /// The same in all copies.
    pub id: u64,
    /// What gives the rows.
    pub input: Arc<LogicalPlan>,
}

impl Materialized {
    /// `node`, if it is one.
    pub fn of(node: &LogicalPlan) -> Option<&Self> {
        match node {
            LogicalPlan::Extension(own) => own.node.as_any().downcast_ref(),
            _ => None,
        }
    }

    fn new_id() -> u64 {
        // Plans that were made apart can meet in one statement.
        static COUNT: AtomicU64 = AtomicU64::new(1);
        COUNT.fetch_add(1, Ordering::Relaxed)
    }

    fn plan(id: u64, input: Arc<LogicalPlan>) -> LogicalPlan {
        let node = Arc::new(Self { id, input });
        LogicalPlan::Extension(Extension { node })
    }
}

impl UserDefinedLogicalNodeCore for Materialized {
    fn name(&self) -> &str {
        "Materialized"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.input.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Materialized: id={}", self.id)
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        let input = Arc::new(inputs.swap_remove(0));
        Ok(Self { id: self.id, input })
    }

    /// Another reader may need the columns that this one does not.
    fn necessary_children_exprs(&self, _: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![(0..self.schema().fields().len()).collect()])
    }
}

/// A plan with the rows of `plan`, all of whose copies give the same rows.
pub(super) fn materialize(plan: LogicalPlan) -> Result<LogicalPlan> {
    if reads_work_table(&plan) {
        return not_impl_err!(
            "a subquery in a recursive query must read rows twice that could differ each time"
        );
    }
    Ok(Materialized::plan(Materialized::new_id(), Arc::new(plan)))
}

/// The names of a statement's CTEs in lower case, each with whether all of that name are `NOT MATERIALIZED`.
#[derive(Default)]
pub(crate) struct Ctes(HashMap<String, bool>);

impl VisitorMut for Ctes {
    type Break = ();

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<()> {
        for cte in query.with.iter().flat_map(|with| &with.cte_tables) {
            let name = cte.alias.name.value.to_lowercase();
            *self.0.entry(name).or_insert(true) &=
                cte.materialized == Some(CteAsMaterialized::NotMaterialized);
        }
        ControlFlow::Continue(())
    }
}

impl Ctes {
    pub fn of(statement: &mut Statement) -> Self {
        let mut ctes = Self::default();
        let _ = visit_statement(statement, &mut ctes);
        ctes
    }

    /// Marks each CTE that `plan` reads more than once, if its rows could differ between the readings.
    ///
    /// `plan` must be as DataFusion's planner made it. There all readers of a CTE, and only they, share one schema.
    pub fn materialize(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        if self.0.is_empty() {
            return Ok(plan);
        }
        let (mut seen, mut ids, mut inlined) = (HashSet::new(), HashMap::new(), HashSet::new());
        plan.apply_with_subqueries(|node| {
            let LogicalPlan::SubqueryAlias(cte) = node else {
                return Ok(TreeNodeRecursion::Continue);
            };
            let (name, rows) = (cte.alias.table(), &cte.input);
            let is_inlined = self.0.get(&name.to_lowercase());
            let address = Arc::as_ptr(&cte.schema);
            let Some(&is_inlined) = is_inlined.filter(|_| !seen.insert(address)) else {
                return Ok(TreeNodeRecursion::Continue);
            };
            if is_correlated(rows) || reads_work_table(rows) {
                if is_volatile(rows) {
                    return not_impl_err!(
                        "{name} calls a volatile function, reads an outer query, and is read twice"
                    );
                }
            } else if is_volatile(rows) || !is_inlined && !is_repeatable(rows) {
                ids.insert(address, Materialized::new_id());
            } else if is_inlined {
                inlined.insert(address);
            }
            Ok(TreeNodeRecursion::Jump)
        })?;
        if ids.is_empty() && inlined.is_empty() {
            return Ok(plan);
        }
        let marked = plan.transform_down_with_subqueries(|node| match node {
            LogicalPlan::SubqueryAlias(mut cte)
                if let Some(&id) = ids.get(&Arc::as_ptr(&cte.schema)) =>
            {
                cte.input = Arc::new(Materialized::plan(id, cte.input));
                Ok(Transformed::yes(LogicalPlan::SubqueryAlias(cte)))
            }
            LogicalPlan::SubqueryAlias(mut cte) if inlined.contains(&Arc::as_ptr(&cte.schema)) => {
                let marked = SubqueryAlias::try_new(cte.input, NOT_MATERIALIZED)?;
                cte.input = Arc::new(LogicalPlan::SubqueryAlias(marked));
                Ok(Transformed::yes(LogicalPlan::SubqueryAlias(cte)))
            }
            node => Ok(Transformed::no(node)),
        });
        Ok(marked?.data)
    }
}
