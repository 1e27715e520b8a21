//! Spells out the forms of grouping, frames and limits that PostgreSQL takes and DataFusion refuses.

use std::collections::HashSet;

use datafusion::arrow::compute::kernels::cast_utils::parse_interval_month_day_nano;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, Function, GroupByExpr, Interval, LimitClause, Query, Select, Value,
    WindowFrameBound, WindowFrameUnits, WindowType,
};

use super::ast::{case_when, fill};
use super::namesakes::{item_expr, meaning};

/// The most members of a `CUBE`, as in PostgreSQL.
const MAX_CUBE: usize = 12;

/// A frame's offset, as a number that orders it among others of its kind.
fn distance(expr: &Expr) -> Option<f64> {
    let Expr::Interval(Interval {
        value,
        leading_field: None,
        ..
    }) = expr
    else {
        return number(expr);
    };
    let Expr::Value(text) = &**value else {
        return None;
    };
    let span = parse_interval_month_day_nano(&text.value.clone().into_string()?).ok()?;
    // A month's length varies, so which of two offsets is the longer may depend on the row.
    (span.months == 0).then(|| f64::from(span.days) * 86_400e9 + span.nanoseconds as f64)
}

fn number(expr: &Expr) -> Option<f64> {
    match expr {
        Expr::Value(value) if let Value::Number(digits, _) = &value.value => digits.parse().ok(),
        _ => None,
    }
}

/// `FETCH FIRST n ROWS ONLY` as `LIMIT n`.
pub(super) fn expand_fetch(query: &mut Query) {
    let Some(fetch) = query
        .fetch
        .as_ref()
        .filter(|fetch| !fetch.with_ties && !fetch.percent)
    else {
        return;
    };
    let one = || Expr::value(Value::Number("1".to_owned(), false));
    let none = LimitClause::LimitOffset {
        limit: None,
        offset: None,
        limit_by: Vec::new(),
    };
    if let LimitClause::LimitOffset {
        limit: limit @ None,
        ..
    } = query.limit_clause.get_or_insert(none)
    {
        *limit = Some(fetch.quantity.clone().unwrap_or_else(one));
        query.fetch = None;
    }
}

/// `GROUP BY ()`, and positions or repeated members within `ROLLUP`, `CUBE` and `GROUPING SETS`.
pub(super) fn expand_grouping(select: &mut Select) {
    let GroupByExpr::Expressions(keys, _) = &mut select.group_by else {
        return;
    };
    // After a `*`, positions are not known here.
    let items: Vec<&Expr> = select.projection.iter().map_while(item_expr).collect();
    let is_one_table = matches!(&select.from[..], [table] if table.joins.is_empty());
    let distinct = |members: &[Expr]| -> Vec<Expr> {
        let mut seen = HashSet::new();
        let is_new = |member: &&Expr| seen.insert(meaning(member, is_one_table));
        members.iter().filter(is_new).cloned().collect()
    };
    for key in keys {
        if matches!(key, Expr::Tuple(members) if members.is_empty()) {
            *key = Expr::GroupingSets(vec![Vec::new()]);
        }
        let (Expr::Rollup(parts) | Expr::Cube(parts) | Expr::GroupingSets(parts)) = key else {
            continue;
        };
        for member in parts.iter_mut().flatten() {
            let mut places = items.iter().zip(1..);
            if let Some((&item, _)) =
                places.find(|(_, place)| number(member) == Some(f64::from(*place)))
            {
                *member = item.clone();
            }
        }
        let all = parts.concat();
        let is_plain =
            parts.iter().all(|part| part.len() == 1) && distinct(&all).len() == all.len();
        let sets: Vec<Vec<Expr>> = match &*key {
            Expr::GroupingSets(sets) => sets.clone(),
            Expr::Rollup(parts) if !is_plain => (0..=parts.len())
                .rev()
                .map(|len| parts[..len].concat())
                .collect(),
            Expr::Cube(parts) if !is_plain && parts.len() <= MAX_CUBE => {
                let subset = |bits: usize| {
                    let chosen = (0..parts.len()).filter(|place| bits >> place & 1 == 1);
                    chosen.flat_map(|place| parts[place].clone()).collect()
                };
                (0..1 << parts.len()).rev().map(subset).collect()
            }
            _ => continue,
        };
        *key = Expr::GroupingSets(sets.iter().map(|set| distinct(set)).collect());
    }
}

/// A frame that ends before it starts, such as `BETWEEN 5 FOLLOWING AND 2 FOLLOWING`, has no rows. Only under `RANGE`, that
/// of a key that no offset changes has its peers: a NULL, or a float such as infinity.
pub(super) fn expand_empty_frame(expr: &mut Expr) {
    use WindowFrameBound::{Following, Preceding};
    let Expr::Function(Function {
        name,
        filter,
        over: Some(WindowType::WindowSpec(window)),
        ..
    }) = expr
    else {
        return;
    };
    let Some(frame) = &mut window.window_frame else {
        return;
    };
    let (more, less) = match (&frame.start_bound, &frame.end_bound) {
        (Following(Some(start)), Some(Following(Some(end)))) => (start, end),
        (Preceding(Some(start)), Some(Preceding(Some(end)))) => (end, start),
        _ => return,
    };
    let offsets = distance(more).zip(distance(less));
    let Some((far, near)) = offsets.filter(|(far, near)| far > near) else {
        return;
    };
    let is_number = number(more).is_some();
    let is_kept = match (frame.units, window.order_by.first()) {
        (WindowFrameUnits::Range, Some(key)) => {
            let test = match is_number {
                true => format!("(_0) IS NULL OR (_0) + {far:?} = (_0) + {near:?}"),
                false => "(_0) IS NULL".to_owned(),
            };
            let test = fill(&test, std::slice::from_ref(&key.expr));
            Expr::Nested(Box::new(test.expect("that is an expression")))
        }
        (WindowFrameUnits::Range, None) => return,
        _ => Expr::value(Value::Boolean(false)),
    };
    frame.end_bound = Some(frame.start_bound.clone());
    match &*name.to_string().to_lowercase() {
        "first_value" | "last_value" | "nth_value" => *expr = case_when(is_kept, expr.clone()),
        // These take no notice of the frame.
        "row_number" | "rank" | "dense_rank" | "percent_rank" | "cume_dist" | "ntile" | "lag"
        | "lead" => {}
        _ => {
            let both = |own| Expr::BinaryOp {
                left: Box::new(Expr::Nested(own)),
                op: BinaryOperator::And,
                right: Box::new(is_kept.clone()),
            };
            *filter = Some(Box::new(filter.take().map_or(is_kept.clone(), both)));
        }
    }
}
