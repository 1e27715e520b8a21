//! Keeps a column of a recursive query exact if it starts as a weak decimal, as in `SELECT 0.0 UNION ALL SELECT x + 0.1`.
//!
//! The column needs one type for all steps. It is a decimal if some number of decimals holds the result of a step that
//! reads as many, and otherwise a `DOUBLE`.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef, Schema};
use datafusion::catalog::cte_worktable::CteWorkTable;
use datafusion::common::Result;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, Projection, RecursiveQuery, TableScan,
};
use manylane_functions::number::decimal::Digits;

use super::plans::{Settled, Settler};

/// The digits before the point.
const WHOLE_DIGITS: u8 = 20;

/// How often the decimals may grow before they are taken to do so at every step.
const MAX_WIDENINGS: usize = 2;

/// The columns by which a recursive query reads its last step.
#[derive(Clone, PartialEq)]
pub(super) struct WorkTable {
    name: String,
    types: Vec<DataType>,
    is_weak: Vec<bool>,
}

fn decimal(scale: u8) -> DataType {
    let whole = WHOLE_DIGITS;
    Digits { whole, scale }.data_type(false)
}

impl Settler {
    pub(super) fn recursive(&mut self, query: RecursiveQuery) -> Result<Settled> {
        let written = query.static_term.schema().clone();
        let start = self.plan(Arc::unwrap_or_clone(query.static_term))?;
        let starts_weak: Vec<_> = start.columns().iter().map(|own| own.is_weak).collect();
        let first_type = |(at, field): (usize, &FieldRef)| match Digits::of(
            start.plan.schema().field(at).data_type(),
        ) {
            Some(digits) if starts_weak[at] && digits.whole <= WHOLE_DIGITS => {
                decimal(digits.scale)
            }
            _ => field.data_type().clone(),
        };
        let types: Vec<_> = written
            .fields()
            .iter()
            .enumerate()
            .map(first_type)
            .collect();
        let is_weak = (types.iter().zip(&starts_weak)).map(|(ty, &weak)| weak && ty.is_decimal());
        let mut table = WorkTable {
            name: query.name.clone(),
            is_weak: is_weak.collect(),
            types,
        };
        let term = without_coercion(Arc::unwrap_or_clone(query.recursive_term), &starts_weak)?;
        let mut widenings = 0;
        let step = loop {
            self.work_tables.push(table.clone());
            let step = self.plan(term.clone())?;
            let tried = self.work_tables.pop();
            for (at, column) in step.columns().iter().enumerate() {
                let Some(own) = Digits::of(&table.types[at]).filter(|_| starts_weak[at]) else {
                    continue;
                };
                let ty = step.plan.schema().field(at).data_type();
                table.types[at] = match Digits::of(ty) {
                    Some(next) if next.scale <= own.scale => decimal(own.scale),
                    Some(next) if widenings < MAX_WIDENINGS && next.scale <= 18 => {
                        decimal(next.scale)
                    }
                    _ => DataType::Float64,
                };
                table.is_weak[at] &=
                    table.types[at].is_decimal() && (column.is_weak || ty.is_integer());
            }
            if tried.as_ref() == Some(&table) {
                break step;
            }
            widenings += 1;
        };
        let types: Vec<_> = table.types.into_iter().map(Some).collect();
        let (start, step) = (start.convert(&types)?, step.convert(&types)?);
        let query =
            RecursiveQuery::try_new(query.name, start.into(), step.into(), query.is_distinct)?;
        Ok(Settled::by_position(
            LogicalPlan::RecursiveQuery(query),
            table.is_weak,
        ))
    }

    /// `scan` with the types that are being tried, if it reads the last step of a recursive query.
    pub(super) fn work_table(&self, scan: &TableScan) -> Result<Option<Settled>> {
        let mut tables = self.work_tables.iter();
        let Some(table) = tables.rfind(|own| own.name == scan.table_name.table()) else {
            return Ok(None);
        };
        if !source_as_provider(&scan.source).is_ok_and(|own| own.is::<CteWorkTable>()) {
            return Ok(None);
        }
        let schema = scan.source.schema();
        let fields = (schema.fields().iter().zip(&table.types))
            .map(|(field, ty)| (**field).clone().with_data_type(ty.clone()));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let source = provider_as_source(Arc::new(CteWorkTable::new(&table.name, schema)));
        if source.schema().fields() == scan.source.schema().fields() {
            return Ok(None);
        }
        let plan = LogicalPlanBuilder::scan(scan.table_name.clone(), source, None)?.build()?;
        Ok(Some(Settled::by_position(plan, table.is_weak.clone())))
    }
}

/// `term` without the casts to `DOUBLE` that DataFusion has put on these `columns`.
fn without_coercion(term: LogicalPlan, columns: &[bool]) -> Result<LogicalPlan> {
    let LogicalPlan::Projection(select) = term else {
        return Ok(term);
    };
    let names = select.schema.columns();
    let uncast = |(at, expr): (usize, Expr)| match expr.clone().unalias() {
        Expr::Cast(cast) if columns[at] && *cast.field.data_type() == DataType::Float64 => {
            (cast.expr).alias_qualified(names[at].relation.clone(), &names[at].name)
        }
        _ => expr,
    };
    let exprs = select.expr.into_iter().enumerate().map(uncast).collect();
    Projection::try_new(exprs, select.input).map(LogicalPlan::Projection)
}
