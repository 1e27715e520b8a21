//! Judges the `ORDER BY` and `LIMIT` that end a query. Rows that tie may come in any order, so a limit that cuts through
//! them may take any. Without an order, all rows tie.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use datafusion::arrow::compute::concat_batches;
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, FetchType, LogicalPlan, Projection, SkipType, Sort, ident};

use super::compare::{FloatTolerance, are_among, tie_groups};

/// A query as a slice of a longer answer.
pub(super) struct Slice {
    /// The query without its limit. The keys of its order follow its own columns.
    pub whole: LogicalPlan,
    skip: usize,
    fetch: usize,
}

impl Slice {
    /// There is none if the query has neither clause, or limits rows whose order comes from further down.
    pub(super) fn of(query: &LogicalPlan) -> Option<Self> {
        let LogicalPlan::Limit(limit) = query else {
            return with_keys(query).map(|(whole, _)| Self {
                whole,
                skip: 0,
                fetch: usize::MAX,
            });
        };
        let (Ok(SkipType::Literal(skip)), Ok(FetchType::Literal(fetch))) =
            (limit.get_skip_type(), limit.get_fetch_type())
        else {
            return None;
        };
        let whole = match with_keys(&limit.input) {
            Some((whole, _)) => whole,
            None if order_of(&limit.input).is_some() => return None,
            None => limit.input.as_ref().clone(),
        };
        let fetch = fetch.unwrap_or(usize::MAX);
        Some(Self { whole, skip, fetch })
    }

    /// Whether `ours` is the slice of some right order of `whole`'s rows. Keys tie if they are the same by `keys`.
    pub(super) fn allows(
        &self,
        ours: &[RecordBatch],
        whole: &[RecordBatch],
        keys: FloatTolerance,
        floats: FloatTolerance,
    ) -> Result<bool> {
        let count = |all: &[RecordBatch]| all.iter().map(RecordBatch::num_rows).sum::<usize>();
        let rows = count(whole).saturating_sub(self.skip).min(self.fetch);
        if rows != count(ours) || rows == 0 {
            return Ok(rows == count(ours));
        }
        let [ours, whole] = [ours, whole].map(|all| concat_batches(all[0].schema_ref(), all));
        let (ours, whole) = (ours?, whole?);
        let (own, sort_keys) = whole.columns().split_at(ours.num_columns());
        let groups = tie_groups(sort_keys, whole.num_rows(), keys)?;
        let start = groups.partition_point(|&group| group < groups[self.skip]);
        let end = groups.partition_point(|&group| group <= groups[self.skip + rows - 1]);
        let groups: ArrayRef = Arc::new(UInt64Array::from(groups));
        let theirs = [&groups].into_iter().chain(own);
        let theirs: Vec<_> = theirs.map(|all| all.slice(start, end - start)).collect();
        let ours = [&[groups.slice(self.skip, rows)], ours.columns()].concat();
        are_among(&ours, &theirs, floats)
    }
}

/// The sort whose order the rows of `plan` keep, if any.
pub(super) fn order_of(mut plan: &LogicalPlan) -> Option<&Sort> {
    use LogicalPlan as P;
    loop {
        match plan {
            P::Sort(sort) => return Some(sort),
            P::Projection(_) | P::SubqueryAlias(_) | P::Filter(_) | P::Limit(_) => {
                plan = plan.inputs()[0];
            }
            _ => return None,
        }
    }
}

/// `plan` with the keys of its sort as last columns, and those columns, if only projections lie above a whole sort.
fn with_keys(plan: &LogicalPlan) -> Option<(LogicalPlan, Vec<Expr>)> {
    let (items, input, keys): (Vec<Expr>, _, Vec<Expr>) = match plan {
        LogicalPlan::Projection(projection) => {
            let (input, keys) = with_keys(&projection.input)?;
            ([&projection.expr[..], &keys].concat(), input, keys)
        }
        LogicalPlan::Sort(sort) if sort.fetch.is_none() => {
            let names = (0..sort.expr.len()).map(|index| format!("__sort_key_{index}"));
            let keys = sort.expr.iter().zip(names.clone());
            let keys = keys.map(|(key, name)| key.expr.clone().unalias().alias(name));
            let own = plan.schema().columns().into_iter().map(Expr::Column);
            (
                own.chain(keys).collect(),
                plan.clone(),
                names.map(ident).collect(),
            )
        }
        _ => return None,
    };
    let projection = Projection::try_new(items, Arc::new(input)).ok()?;
    Some((LogicalPlan::Projection(projection), keys))
}
