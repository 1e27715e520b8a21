//! One of OpenTSDB's sub-queries, as a few statements on the engine.
//!
//! 1. The index picks the series, and sorts them into groups.
//! 2. Each series is downsampled, filled and turned into rates. That result is kept as a table.
//! 3. The points that a group has at each time are merged.
//! 4. If that shows that some series lacks a time within its span, they are merged again with interpolated values.
//!
//! | Step | Runs as |
//! |---|---|
//! | Downsample | `GROUP BY` series and bucket |
//! | Rate | A window's `lag` |
//! | Merge | A join with the series' groups, and `GROUP BY` group and time. Percentiles, `first` and `last` take a window before it. Only `mult` ends outside kernels. |
//! | Interpolate | A window's `lead`, and a join that repeats each point for the times up to the next, in the kernel that merges them |

mod aggregator;
mod buckets;
mod run;
mod sql;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use chrono_tz::Tz;
use futures::future::BoxFuture;
use manylane::{Session, Usage};
use tokio::task::yield_now;

use crate::filter::CompiledFilter;
use crate::{Error, Filter, HOUR, MAX_TIME, Result, Series, Store, Value, lock, tags_of};
pub use aggregator::Aggregator;
use aggregator::{AggregatorKind, Interpolation};
use buckets::TimeBuckets;
pub use buckets::{Interval, Unit};
use run::QueryRun;

/// What is asked of one metric.
#[derive(Clone, Debug)]
pub struct Query {
    /// Its name.
    pub metric: String,
    /// What merges the series of a group.
    pub aggregator: Aggregator,
    /// A series must pass all.
    pub filters: Vec<Filter>,
    /// Whether a series may have no tags but those that are filtered.
    pub has_explicit_tags: bool,
    /// What is first done to each series.
    pub downsample: Option<Downsample>,
    /// What is done next.
    pub rate: Option<Rate>,
}

/// Makes one point of those in each bucket of time.
#[derive(Clone, Copy, Debug)]
pub struct Downsample {
    /// The buckets.
    pub interval: Interval,
    /// It cannot be `none`.
    pub aggregator: Aggregator,
    /// What an empty bucket has.
    pub fill: Fill,
}

/// What an empty bucket has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fill {
    /// No point.
    None,
    /// Zero.
    Zero,
    /// A point that aggregators skip. It is NaN if a whole group has no other.
    Nan,
    /// The same, and no value then.
    Null,
}

/// The change in a second, from each point to the next.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    /// Whether a fall means that a counter has wrapped or been reset.
    pub is_counter: bool,
    /// Where it wraps.
    pub counter_max: i64,
    /// If positive, a greater rate at a fall is taken for a reset, and becomes zero.
    pub reset_value: i64,
    /// Whether a counter's fall gives no point.
    pub drops_resets: bool,
}

/// One series of an answer.
#[derive(Clone, Debug, Default)]
pub struct Group {
    /// The tags that have one value among its members.
    pub tags: BTreeMap<String, String>,
    /// The names of those that have several.
    pub aggregate_tags: BTreeSet<String>,
    /// In the order of their times, in milliseconds.
    pub points: Vec<(i64, Option<Value>)>,
}

/// What the queries of one request share.
#[derive(Debug)]
pub struct QueryContext {
    /// Where their statements run.
    pub session: Session,
    /// The first time that is wanted and the last, in milliseconds.
    pub times: [i64; 2],
    /// The calendar's.
    pub zone: Tz,
    /// The most series that their answers may still have.
    pub series_left: usize,
    /// The most points.
    pub points_left: usize,
    /// What the devices have done for them.
    pub usage: Usage,
}

fn too_many(what: &str, flag: &str) -> Error {
    Error::Limit(format!(
        "The answer would have more {what} than {flag} allows; ask for less, or downsample"
    ))
}

fn too_many_points() -> Error {
    too_many("points", "--max-answer-points")
}

impl Query {
    fn picks(&self, series: &Series, tests: &[(&str, CompiledFilter)]) -> bool {
        let is_filtered = |(name, _)| tests.iter().any(|(tag, _)| *tag == name);
        tests
            .iter()
            .all(|(tag, test)| test.keeps(tag_of(series, tag)))
            && (!self.has_explicit_tags || tags_of(&series.key).all(is_filtered))
    }

    /// The groups of `series`, in the order of their values. The members of each are in the order of their tags.
    fn groups<'a>(
        &self,
        series: impl Iterator<Item = GroupMember<'a>>,
    ) -> Vec<Vec<GroupMember<'a>>> {
        let tags: BTreeSet<&str> = self
            .filters
            .iter()
            .filter(|filter| filter.groups)
            .map(|filter| &*filter.tag)
            .collect();
        let mut groups: BTreeMap<Vec<Option<&str>>, Vec<GroupMember<'a>>> = BTreeMap::new();
        for member in series {
            let values = match self.aggregator.kind {
                AggregatorKind::None => vec![Some(&*member.series.key)],
                _ => tags.iter().map(|tag| tag_of(member.series, tag)).collect(),
            };
            groups.entry(values).or_default().push(member);
        }
        groups
            .values_mut()
            .for_each(|members| members.sort_unstable_by_key(|member| &member.series.key));
        groups.into_values().collect()
    }

    fn fill(&self) -> Fill {
        self.downsample
            .map_or(Fill::None, |downsample| downsample.fill)
    }

    fn interpolation(&self) -> Interpolation {
        match self.fill() {
            Fill::Nan | Fill::Null => Interpolation::Nothing,
            _ if self.rate.is_some() => Interpolation::Previous,
            _ => self.aggregator.interpolation,
        }
    }
}

fn tag_of<'a>(series: &'a Series, name: &str) -> Option<&'a str> {
    tags_of(&series.key)
        .find(|&(tag, _)| tag == name)
        .map(|(_, value)| value)
}

/// A series that takes part, as it is after step 2.
#[derive(Clone, Copy)]
struct GroupMember<'a> {
    series: &'a Series,
    /// Its first time and its last.
    span: [i64; 2],
    /// Its points within the times that are wanted.
    len: usize,
    has_integers: bool,
}

impl Store {
    /// The answer to `query`, which counts against the limits in `context`. It computes on the calling task too.
    ///
    /// # Errors
    /// If the metric is unknown, or the answer too large.
    pub async fn query(&self, query: &Query, context: &mut QueryContext) -> Result<Vec<Group>> {
        self.boxed_query(query, context).await
    }

    /// Boxed, so that the query's code is compiled in this crate and not in each caller's.
    fn boxed_query<'a>(
        &'a self,
        query: &'a Query,
        context: &'a mut QueryContext,
    ) -> BoxFuture<'a, Result<Vec<Group>>> {
        Box::pin(self.run_query(query, context))
    }

    async fn run_query(&self, query: &Query, context: &mut QueryContext) -> Result<Vec<Group>> {
        if query
            .downsample
            .is_some_and(|downsample| downsample.aggregator.kind == AggregatorKind::None)
        {
            return Err(Error::Invalid(
                "cannot use the NONE aggregator for downsampling".to_owned(),
            ));
        }
        let mut tests = Vec::new();
        for filter in &query.filters {
            tests.push((&*filter.tag, filter.test()?));
            yield_now().await;
        }
        let mut series = lock(&self.state).index.candidates(&query.metric, &tests)?;
        let times = context.times.map(|time| time.clamp(0, MAX_TIME + 1));
        // Points in the same hours as the ends feed interpolation and rates.
        let covered = match query.fill() {
            Fill::None => [times[0] / HOUR * HOUR, times[1] / HOUR * HOUR + HOUR - 1],
            _ => times,
        };
        let buckets = query
            .downsample
            .map(|downsample| TimeBuckets::new(downsample.interval, times, covered, context.zone))
            .transpose()?;
        let grid = buckets.as_ref().filter(|_| query.fill() != Fill::None);
        let grid = grid
            .map(|buckets| {
                buckets
                    .labels_from(times[0], context.points_left)
                    .ok_or_else(too_many_points)
            })
            .transpose()?;
        let [first, last] = buckets.as_ref().map_or(covered, TimeBuckets::times);
        let read = [first.max(self.cutoff()), last];
        series.retain(|series| {
            series.first <= read[1] && read[0] <= series.last && query.picks(series, &tests)
        });
        yield_now().await;
        if series.is_empty() || read[0] > read[1] {
            return Ok(Vec::new());
        }
        let points = self.points(&series, read)?;
        let mut run = QueryRun {
            input: sql::points(points.has_other_times.then_some(read)),
            tables: vec![("points", Arc::new(points))],
            has_integers: true,
            memory: self.memory.new_empty(),
            times,
            query,
            context,
        };
        if let Some((downsample, buckets)) = query.downsample.zip(buckets) {
            run.downsample(downsample.aggregator, &buckets).await?;
        }
        if let Some(grid) = &grid {
            run.fill(grid, &series).await?;
        }
        if let Some(rate) = &query.rate {
            run.rate(rate).await?;
        }
        let groups = query.groups(run.members(&series).await?.into_iter());
        let mut answer = run.merge(&groups).await?;
        if let Some(grid) = grid.filter(|_| matches!(query.fill(), Fill::Nan | Fill::Null)) {
            let grid = grid
                .get(usize::from(query.rate.is_some())..)
                .unwrap_or_default();

            let missing = (query.fill() == Fill::Nan).then_some(Value::Float(f64::NAN));
            for group in &mut answer {
                let mut own = std::mem::take(&mut group.points).into_iter().peekable();
                group.points = grid
                    .iter()
                    .map(|&time| {
                        own.next_if(|point| point.0 == time)
                            .unwrap_or((time, missing))
                    })
                    .collect();
            }
        }
        context.series_left -= answer.len();
        context.points_left -= answer.iter().map(|group| group.points.len()).sum::<usize>();
        Ok(answer)
    }
}
