//! [`Estimate`]: about how many rows a plan gives, and what is known of its columns.

use std::rc::Rc;

use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_expr::utils::collect_columns;
use manylane_common::{ExprRef, Plan};

use super::table::{BaseTable, FilteredTable, Span};

/// Costs are in nanoseconds of one core, roughly as TPC-H measures on Zen 5. This is for one value of a scan.
pub(super) const SCAN_COST: f64 = 1.5;

#[derive(Clone)]
pub(super) struct Estimate {
    pub rows: f64,
    /// Of computing them.
    pub cost: f64,
    pub columns: Vec<ColumnEstimate>,
}

#[derive(Clone)]
pub(super) struct ColumnEstimate {
    /// The column of a table that it is a copy of.
    pub origin: Option<(Rc<FilteredTable>, usize)>,
    /// Whether it has been cast or padded with NULLs since, so that no condition on it fits that table's sample.
    pub is_altered: bool,
    /// It has no more distinct values.
    pub most_distinct: f64,
}

impl ColumnEstimate {
    pub(super) fn computed(most_distinct: f64) -> Self {
        Self {
            origin: None,
            is_altered: false,
            most_distinct,
        }
    }

    /// The same column on the side of an outer join that may have no match.
    pub(super) fn padded(self) -> Self {
        Self {
            is_altered: true,
            ..self
        }
    }

    pub(super) fn span(&self) -> Option<Span> {
        self.origin
            .as_ref()
            .and_then(|(table, column)| table.span(*column))
    }

    pub(super) fn null_share(&self) -> f64 {
        (self.origin.as_ref()).map_or(0.0, |(table, column)| table.base.null_share(*column))
    }
}

impl Estimate {
    pub(super) fn of_scan(scan: &Plan) -> Self {
        let base = Rc::new(BaseTable::new(scan));
        let (rows, width) = (base.rows, scan.schema().fields().len());
        let table = Rc::new(FilteredTable {
            base,
            rows,
            passing: None,
            is_unseen: false,
        });
        let column = |index| ColumnEstimate {
            origin: Some((table.clone(), index)),
            is_altered: false,
            most_distinct: rows,
        };
        Self {
            rows: (scan.fetch()).map_or(rows, |fetch| rows.min(fetch as f64)),
            cost: rows * width as f64 * SCAN_COST,
            columns: (0..width).map(column).collect(),
        }
    }

    /// So many `rows` of `width` columns, of which nothing else is known.
    pub(super) fn opaque(rows: f64, cost: f64, width: usize) -> Self {
        Self {
            rows,
            cost,
            columns: vec![ColumnEstimate::computed(rows); width],
        }
    }

    /// The same with another number of rows, which for no column makes more values.
    pub(super) fn with_rows(mut self, rows: f64) -> Self {
        // An estimate of no rows would make all above it look free, and one of infinity would compare with nothing.
        self.rows = rows.clamp(0.5, 1e30);
        for column in &mut self.columns {
            column.most_distinct = column.most_distinct.min(self.rows);
        }
        self
    }

    pub(super) fn project(mut self, columns: Option<&[usize]>) -> Self {
        if let Some(columns) = columns {
            self.columns = columns.iter().map(|&it| self.columns[it].clone()).collect();
        }
        self
    }

    /// What is known of the values of `expr`. A cast is taken to keep them.
    pub(super) fn of_expr(&self, expr: &ExprRef) -> ColumnEstimate {
        if let Some(cast) = expr.downcast_ref::<CastExpr>() {
            return ColumnEstimate {
                is_altered: true,
                ..self.of_expr(cast.expr())
            };
        }
        if let Some(column) = expr.downcast_ref::<Column>() {
            return self.columns[column.index()].clone();
        }
        // A lambda's variables come after the columns.
        let read = collect_columns(expr)
            .into_iter()
            .filter_map(|it| self.columns.get(it.index()));
        let most = read.map(|column| match &column.origin {
            Some((table, index)) => table
                .base
                .span(*index)
                .map_or(column.most_distinct, Span::len),
            None => column.most_distinct,
        });
        ColumnEstimate::computed(most.product::<f64>().min(self.rows))
    }
}

/// The tables that `columns` come from, each with the positions of its own among them. A computed one stands alone.
pub(super) fn by_table(columns: &[&ColumnEstimate]) -> Vec<Vec<usize>> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for (position, column) in columns.iter().enumerate() {
        let is_alike = |group: &&mut Vec<usize>| {
            let both = columns[group[0]]
                .origin
                .as_ref()
                .zip(column.origin.as_ref());
            both.is_some_and(|(a, b)| Rc::ptr_eq(&a.0, &b.0))
        };
        match groups.iter_mut().find(is_alike) {
            Some(group) => group.push(position),
            None => groups.push(vec![position]),
        }
    }
    groups
}

/// The distinct combinations of `columns`, which `count` gives for those of one table.
fn combinations(
    columns: &[&ColumnEstimate],
    count: impl Fn(&FilteredTable, &[usize], f64) -> f64,
) -> f64 {
    let of_group = |group: Vec<usize>| {
        let most: f64 = group
            .iter()
            .map(|&it| columns[it].most_distinct.max(1.0))
            .product();
        let own = Vec::from_iter(
            group
                .iter()
                .filter_map(|&it| Some(columns[it].origin.as_ref()?.1)),
        );
        (columns[group[0]].origin.as_ref()).map_or(most, |(table, _)| count(table, &own, most))
    };
    by_table(columns)
        .into_iter()
        .map(of_group)
        .product::<f64>()
        .min(1e30)
}

/// The distinct combinations of `columns` in so many `rows`.
pub(super) fn distinct(columns: &[&ColumnEstimate], rows: f64) -> f64 {
    combinations(columns, |table, own, most| table.distinct(own).min(most))
        .min(rows)
        .max(1.0)
}

/// The same in their tables, before any filter.
pub(super) fn domain(columns: &[&ColumnEstimate]) -> f64 {
    combinations(columns, |table, own, _| table.base.distinct(own))
}
