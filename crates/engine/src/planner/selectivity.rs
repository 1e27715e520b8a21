//! The share of rows that a condition keeps, and of pairs that a join's keys match.

use std::rc::Rc;

use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, Literal, NotExpr,
};
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_expr::utils::collect_columns;
use manylane_common::ExprRef;

use super::estimate::{ColumnEstimate, Estimate, by_table, distinct, domain};
use super::table::{FilteredTable, Span, steps};

/// For a condition of which nothing is known.
const GUESS: f64 = 0.25;

/// A deeper or longer condition gets the guess, since each of its parts would be tried on a sample.
const MAX_DEPTH: usize = 8;
const MAX_CONJUNCTS: usize = 64;

/// The rows of `input` for which `predicate` holds.
pub(super) fn filter(mut input: Estimate, predicate: &ExprRef) -> Estimate {
    let (mut share, mut tables) = (1.0, Vec::<(Rc<FilteredTable>, Vec<_>)>::new());
    let mut spans = Vec::<(usize, Span, Span)>::new();
    for conjunct in split_conjunction(predicate).into_iter().take(MAX_CONJUNCTS) {
        let test = on_sample(&input, conjunct);
        // Two bounds on one column are far from independent.
        let bound = as_bound(&input, conjunct).filter(|(column, ..)| {
            let origin = input.columns[*column].origin.as_ref();
            test.is_none() || origin.is_some_and(|(table, own)| table.base.is_clustered(*own))
        });
        if let Some((column, all, kept)) = bound {
            match spans.iter_mut().find(|known| known.0 == column) {
                Some(known) => known.2 = known.2.intersect(kept),
                None => spans.push((column, all, kept)),
            }
        } else if let Some((table, passes)) = test {
            match tables.iter_mut().find(|known| Rc::ptr_eq(&known.0, &table)) {
                Some(known) => known.1.push(passes),
                None => tables.push((table, vec![passes])),
            }
        } else {
            share *= selectivity(&input, conjunct, 0);
        }
    }
    for (column, all, kept) in spans {
        share *= kept.len().max(1.0) / all.len().max(1.0);
        let most = &mut input.columns[column].most_distinct;
        *most = most.min(kept.len().max(1.0));
    }
    for (old, mut tests) in tables {
        tests.sort_by_cached_key(|passes| passes.count_set_bits());
        let (mut passing, mut is_unseen, mut own) = (old.passing.clone(), old.is_unseen, 1.0);
        for passes in tests {
            let (alone, len) = (passes.count_set_bits() as f64, passes.len() as f64);
            let before = passing
                .as_ref()
                .map_or(len, |it| it.count_set_bits() as f64);
            let both = passing.as_ref().map_or(passes.clone(), |it| it & &passes);
            match both.count_set_bits() {
                0 => {
                    own *= (alone.max(0.5) / len).min(0.5 / before);
                    is_unseen |= passing.is_none();
                }
                count => (own, passing) = (own * count as f64 / before, Some(both)),
            }
        }
        let new = Rc::new(FilteredTable {
            base: old.base.clone(),
            rows: old.rows * own,
            passing,
            is_unseen,
        });
        let origins = input.columns.iter_mut().filter_map(|it| it.origin.as_mut());
        origins
            .filter(|it| Rc::ptr_eq(&it.0, &old))
            .for_each(|it| it.0 = new.clone());
        share *= own;
    }
    let rows = input.rows * share;
    input.with_rows(rows)
}

/// The one table that `condition` reads, and the rows of its sample that pass.
fn on_sample(input: &Estimate, condition: &ExprRef) -> Option<(Rc<FilteredTable>, BooleanBuffer)> {
    let origin = |index: usize| {
        input
            .columns
            .get(index)
            .filter(|it| !it.is_altered)?
            .origin
            .as_ref()
    };
    let read = collect_columns(condition);
    let origins: Vec<_> = read
        .iter()
        .map(|it| origin(it.index()))
        .collect::<Option<_>>()?;
    let table = &origins.first()?.0;
    origins
        .iter()
        .all(|it| Rc::ptr_eq(&it.0, table))
        .then_some(())?;
    let passes = table
        .base
        .test(condition, |own| origin(own).map_or(0, |it| it.1))?;
    Some((table.clone(), passes))
}

/// If `condition` compares a column with a constant: that column, its values, and those that pass.
fn as_bound(input: &Estimate, condition: &ExprRef) -> Option<(usize, Span, Span)> {
    let test = condition.downcast_ref::<BinaryExpr>()?;
    let column = test.left().downcast_ref::<Column>()?.index();
    let value = steps(test.right().downcast_ref::<Literal>()?.value())?;
    let (least, greatest) = match test.op() {
        Operator::Lt => (f64::NEG_INFINITY, value - 1.0),
        Operator::LtEq => (f64::NEG_INFINITY, value),
        Operator::Gt => (value + 1.0, f64::INFINITY),
        Operator::GtEq => (value, f64::INFINITY),
        _ => return None,
    };
    let (table, own) = input
        .columns
        .get(column)
        .filter(|it| !it.is_altered)?
        .origin
        .as_ref()?;
    let all = table.base.span(*own)?;
    Some((column, all, all.intersect(Span { least, greatest })))
}

fn selectivity(input: &Estimate, condition: &ExprRef, depth: usize) -> f64 {
    let part = |expr: &ExprRef| match on_sample(input, expr) {
        _ if depth >= MAX_DEPTH => GUESS,
        Some((table, passes)) => {
            let of = table
                .passing
                .as_ref()
                .map_or(passes.len(), |it| it.count_set_bits());
            let both = table
                .passing
                .as_ref()
                .map_or(passes.clone(), |it| it & &passes);
            (both.count_set_bits() as f64).max(0.5) / of as f64
        }
        None => selectivity(input, expr, depth + 1),
    };
    // Without a sample a column counts as a key, but one that is compared with a constant seldom is.
    let one_value = |expr: &ExprRef| 1.0 / distinct(&[&input.of_expr(expr)], input.rows).min(200.0);
    if let Some(binary) = condition.downcast_ref::<BinaryExpr>() {
        let (left, right) = (binary.left(), binary.right());
        match binary.op() {
            Operator::And => part(left) * part(right),
            Operator::Or => 1.0 - (1.0 - part(left)) * (1.0 - part(right)),
            Operator::Eq | Operator::IsNotDistinctFrom => {
                one_value(left).min(one_value(right)).min(0.5)
            }
            Operator::NotEq | Operator::IsDistinctFrom => 0.9,
            _ => as_bound(input, condition).map_or(GUESS, |(_, all, kept)| {
                kept.len().max(1.0) / all.len().max(1.0)
            }),
        }
    } else if let Some(list) = condition.downcast_ref::<InListExpr>() {
        let share = (list.len() as f64 * one_value(list.expr())).min(0.5);
        if list.negated() { 1.0 - share } else { share }
    } else if let Some(not) = condition.downcast_ref::<NotExpr>() {
        (1.0 - part(not.arg())).max(0.01)
    } else if condition.is::<IsNotNullExpr>() {
        0.9
    } else if condition.is::<IsNullExpr>() || condition.is::<Column>() {
        0.5
    } else {
        GUESS
    }
}

/// One side of a join.
pub(super) struct JoinKeys {
    pub rows: f64,
    pub keys: Vec<ColumnEstimate>,
}

impl JoinKeys {
    pub(super) fn of<'a>(side: &Estimate, keys: impl Iterator<Item = &'a ExprRef>) -> Self {
        Self {
            rows: side.rows,
            keys: keys.map(|key| side.of_expr(key)).collect(),
        }
    }

    /// The share of all pairs of rows whose keys are equal.
    pub(super) fn selectivity(&self, other: &Self) -> f64 {
        let alone = || {
            self.keys
                .iter()
                .zip(&other.keys)
                .map(|(a, b)| equality((a, self.rows), (b, other.rows)))
        };
        let least = alone().fold(1.0, f64::min);
        if self.keys.len() <= 1 {
            return least;
        }
        // The columns of a composite key are far from independent.
        let combinations = |side: &Self| {
            let keys = Vec::from_iter(&side.keys);
            match by_table(&keys).len() {
                1 => domain(&keys),
                _ => domain(&keys).min(self.rows.max(other.rows)),
            }
        };
        (1.0 / combinations(self).max(combinations(other)))
            .clamp(alone().product::<f64>().min(least), least)
    }

    /// The share of its rows that have a match in `other`.
    pub(super) fn matched_share(&self, other: &Self) -> f64 {
        (self.selectivity(other) * distinct(&Vec::from_iter(&other.keys), other.rows)).min(1.0)
    }
}

/// The chance that two columns are equal. Each comes with its number of rows.
fn equality((a, rows_a): (&ColumnEstimate, f64), (b, rows_b): (&ColumnEstimate, f64)) -> f64 {
    let valid = ((1.0 - a.null_share()) * (1.0 - b.null_share())).max(0.01);
    let (Some(span_a), Some(span_b)) = (a.span(), b.span()) else {
        // Each value of the column with fewer is taken to be in the other.
        return valid / distinct(&[a], rows_a).max(distinct(&[b], rows_b));
    };
    let is_unseen =
        |column: &ColumnEstimate| column.origin.as_ref().is_some_and(|it| it.0.is_unseen);
    if is_unseen(a) || is_unseen(b) {
        return valid / domain(&[a]).min(domain(&[b]));
    }
    // Only the rows within both spans can match, as a year of a calendar does among the days of some sales.
    let common = span_a.intersect(span_b).len().max(1.0);
    let values = |column: &ColumnEstimate| {
        let all = column
            .origin
            .as_ref()
            .and_then(|(table, own)| table.base.span(*own));
        domain(&[column]) * common / all.map_or(common, Span::len).max(1.0)
    };
    let share = |span: Span| (common / span.len().max(1.0)).min(1.0);
    valid * share(span_a) * share(span_b) / values(a).max(values(b)).max(1.0)
}

/// A key may reach far beyond its `target`, as a calendar's days do beyond those of some sales. A join on another
/// column of its table may then keep just the rows that match, as one on the weeks of a year would. Of the `others`, each
/// with that column and what it is joined to, this gives the first that does, and by what factor the matches grow.
pub(super) fn correlation<T>(
    own: &JoinKeys,
    target: &JoinKeys,
    mut others: impl Iterator<Item = (T, [ColumnEstimate; 2])>,
) -> Option<(T, f64)> {
    let (key, (table, column)) = (&own.keys[0], own.keys[0].origin.as_ref()?);
    (key.span()?.len() > 4.0 * target.keys[0].span()?.len()).then_some(())?;
    others.find_map(|(name, [other, third])| {
        let narrowed = Rc::new(table.within(
            other.origin.filter(|it| Rc::ptr_eq(&it.0, table))?.1,
            third.span()?,
        )?);
        let keys = vec![ColumnEstimate {
            origin: Some((narrowed, *column)),
            ..key.clone()
        }];
        let factor = JoinKeys {
            rows: own.rows,
            keys,
        }
        .selectivity(target)
            / own.selectivity(target);
        (factor > 2.0).then_some((name, factor))
    })
}
