//! Casts the timestamps that a plan scans to a connection's time zone.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, Result};
use datafusion::logical_expr::{
    DdlStatement, Expr, LogicalPlan, LogicalPlanBuilder, TableScan, cast,
};

use crate::rewrite::replace_scans;

/// `plan`, with each scanned `TIMESTAMPTZ` in `zone`. Arrow takes the day or the hour of a time in its column's zone,
/// and PostgreSQL in the connection's.
pub fn into_time_zone(plan: LogicalPlan, zone: &str) -> Result<LogicalPlan> {
    if matches!(
        plan,
        LogicalPlan::Dml(_)
            | LogicalPlan::Statement(_)
            | LogicalPlan::Ddl(DdlStatement::CreateView(_))
    ) {
        return Ok(plan);
    }
    let moved = |field: &FieldRef| match field.data_type() {
        DataType::Timestamp(unit, Some(own))
            if **own != *zone && (&**own, zone) != ("+00:00", "UTC") =>
        {
            Some(DataType::Timestamp(*unit, Some(zone.into())))
        }
        _ => None,
    };
    let with_casts = |scan: &TableScan| {
        if scan
            .projected_schema
            .fields()
            .iter()
            .all(|field| moved(field).is_none())
        {
            return Ok(None);
        }
        let columns = scan.projected_schema.iter().map(|(table, field)| {
            let column = Expr::Column(Column::from((table, field)));
            match moved(field) {
                Some(ty) => cast(column, ty).alias_qualified(table.cloned(), field.name()),
                None => column,
            }
        });
        LogicalPlanBuilder::from(LogicalPlan::TableScan(scan.clone()))
            .project(columns)?
            .build()
            .map(Some)
    };
    let plan = replace_scans(plan, with_casts)?;
    if !plan.transformed {
        return Ok(plan.data);
    }
    // A subquery keeps its own copy of the type of an outer column.
    let retype = |expr| {
        Ok(match expr {
            Expr::OuterReferenceColumn(field, column) if let Some(ty) = moved(&field) => {
                Transformed::yes(Expr::OuterReferenceColumn(
                    Arc::new((*field).clone().with_data_type(ty)),
                    column,
                ))
            }
            expr => Transformed::no(expr),
        })
    };
    let plan = plan.data.transform_up_with_subqueries(|node| {
        node.map_expressions(|expr| expr.transform_up(retype))
    })?;
    Ok(plan.data)
}
