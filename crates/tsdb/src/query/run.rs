//! Runs the statements of a query, and keeps the tables that they pass on.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, AsArray, Float64Array, Int32Array, Int64Array, RecordBatch,
};
use datafusion::arrow::datatypes::{Float64Type, Int64Type};
use datafusion::catalog::TableProvider;
use datafusion::common::DataFusionError;
use datafusion::execution::memory_pool::MemoryReservation;
use foldhash::HashMap;
use futures::TryStreamExt;
use manylane::{Piece, Pieces};

use super::{
    Aggregator, Fill, Group, GroupMember, Interpolation, Query, QueryContext, Rate, TimeBuckets,
    sql, too_many, too_many_points,
};
use crate::block::BATCH_ROWS;
use crate::{Result, Series, Value, tags_of};

/// A query under way.
pub(super) struct QueryRun<'a> {
    pub query: &'a Query,
    pub context: &'a mut QueryContext,
    pub times: [i64; 2],
    pub tables: Vec<(&'static str, Arc<dyn TableProvider>)>,
    /// The statement that gives each series' points, as they are so far.
    pub input: String,
    pub has_integers: bool,
    pub memory: MemoryReservation,
}

impl QueryRun<'_> {
    async fn each(
        &mut self,
        sql: &str,
        mut take: impl FnMut(RecordBatch, &MemoryReservation) -> Result<()>,
    ) -> Result<()> {
        let mut rows = self.context.session.sql_on(sql, &self.tables).await?;
        let ended = async {
            while let Some(batch) = rows.try_next().await? {
                take(batch, &self.memory)?;
            }
            Ok(())
        };
        let ended = ended.await;
        self.context.usage.add(&rows.usage());
        ended
    }

    fn put(&mut self, name: &'static str, batches: Vec<RecordBatch>) {
        self.tables.retain(|table| table.0 != name);
        self.tables.push((
            name,
            Arc::new(Pieces::new(batches[0].schema(), [&Piece::new(batches)])),
        ));
    }

    fn put_columns(
        &mut self,
        name: &'static str,
        columns: impl IntoIterator<Item = (&'static str, ArrayRef)>,
    ) -> Result<()> {
        let batch = RecordBatch::try_from_iter(columns).map_err(DataFusionError::from)?;
        self.memory.try_grow(batch.get_array_memory_size())?;
        let (starts, len) = (
            (0..batch.num_rows().max(1)).step_by(BATCH_ROWS),
            batch.num_rows(),
        );
        self.put(
            name,
            starts
                .map(|start| batch.slice(start, BATCH_ROWS.min(len - start)))
                .collect(),
        );
        Ok(())
    }

    /// Makes the rows of `sql`, which has no integers, the table `name` and the input.
    async fn keep(&mut self, name: &'static str, sql: &str) -> Result<()> {
        let mut batches = Vec::new();
        let keep = |batch: RecordBatch, memory: &MemoryReservation| {
            memory.try_grow(24 * batch.num_rows())?;
            batches.push(batch);
            Ok(())
        };
        self.each(sql, keep).await?;
        (self.input, self.has_integers) = (format!("SELECT * FROM {name}"), false);
        if batches.is_empty() {
            let values = Arc::new(Float64Array::new_null(0));
            return self.put_columns(
                name,
                [
                    ("series", Arc::new(Int32Array::new_null(0)) as _),
                    ("t", numbers([])),
                    ("v", values as _),
                ],
            );
        }
        self.put(name, batches);
        Ok(())
    }

    pub async fn downsample(
        &mut self,
        aggregator: Aggregator,
        buckets: &TimeBuckets,
    ) -> Result<()> {
        let (width, slots) = buckets.slots()?;
        let sql = sql::downsample(
            &self.input,
            aggregator,
            buckets.times()[0],
            width,
            slots.is_some(),
        );
        if let Some(slots) = slots {
            self.put_columns(
                "calendar",
                [
                    ("slot", numbers(0..slots.len() as i64)),
                    ("t", numbers(slots)),
                ],
            )?;
        }
        self.keep("sampled", &sql).await
    }

    /// The filled rows may be far more than the answer's, so they are made again for each statement and never kept.
    pub async fn fill(&mut self, grid: &[i64], series: &[Series]) -> Result<()> {
        let (query, members) = (self.query, self.members(series).await?);
        let ids = Int32Array::from_iter_values(members.iter().map(|member| member.series.id));
        let len = grid.len().saturating_sub(query.rate.is_some().into());
        if query.groups(members.into_iter()).len() * len > self.context.points_left {
            return Err(too_many_points());
        }
        if query.fill() == Fill::Zero || query.rate.is_some() {
            self.put_columns("present", [("series", Arc::new(ids) as _)])?;
            self.put_columns("grid", [("t", numbers(grid.iter().copied()))])?;
            self.input = sql::fill(if query.fill() == Fill::Zero {
                "0"
            } else {
                "NULL"
            });
        }
        Ok(())
    }

    pub async fn rate(&mut self, rate: &Rate) -> Result<()> {
        self.keep("rates", &sql::rate(&self.input, rate, self.has_integers))
            .await
    }

    /// Those of `series` whose spans reach into the times that are wanted.
    pub async fn members<'a>(&mut self, series: &'a [Series]) -> Result<Vec<GroupMember<'a>>> {
        let by_id: HashMap<i64, &Series> = series
            .iter()
            .map(|series| (series.id.into(), series))
            .collect();
        let (mut members, times) = (Vec::new(), self.times);
        let take = |batch: RecordBatch, _: &MemoryReservation| {
            let [ids, firsts, lasts, lens, integers] =
                [0, 1, 2, 3, 4].map(|column| integers_of(&batch, column));
            for row in
                (0..ids.len()).filter(|&row| firsts[row] <= times[1] && times[0] <= lasts[row])
            {
                members.extend(by_id.get(&ids[row]).map(|series| GroupMember {
                    series,
                    span: [firsts[row], lasts[row]],
                    len: lens[row] as usize,
                    has_integers: integers[row] > 0,
                }));
            }
            Ok(())
        };
        self.each(&sql::spans(&self.input, times, self.has_integers), take)
            .await?;
        self.has_integers = members.iter().any(|member| member.has_integers);
        Ok(members)
    }

    /// Steps 3 and 4.
    pub async fn merge(&mut self, groups: &[Vec<GroupMember<'_>>]) -> Result<Vec<Group>> {
        let longest = |members: &[GroupMember<'_>]| {
            members.iter().map(|member| member.len).max().unwrap_or(0)
        };
        let groups: Vec<&[GroupMember<'_>]> = groups
            .iter()
            .map(Vec::as_slice)
            .filter(|members| longest(members) > 0)
            .collect();
        if groups.len() > self.context.series_left {
            return Err(too_many("series", "--max-answer-series"));
        }
        if groups.iter().map(|members| longest(members)).sum::<usize>() > self.context.points_left {
            return Err(too_many_points());
        }
        let mut answer: Vec<Group> = groups.iter().map(|members| described(members)).collect();
        if answer.is_empty() {
            return Ok(answer);
        }
        self.put_members(&groups, &answer)?;
        self.merge_into(&mut answer, &sql::grouped(&self.input, self.times))
            .await?;

        let lacks = |member: &GroupMember<'_>, group: &Group| {
            let before = |time: i64| group.points.partition_point(|point| point.0 < time);
            before(member.span[1] + 1) - before(member.span[0]) - member.len
        };
        let lacking = groups
            .iter()
            .zip(&answer)
            .flat_map(|(members, group)| members.iter().map(|member| lacks(member, group)));
        let (most_lacking, interpolation) =
            (lacking.max().unwrap_or(0), self.query.interpolation());
        if most_lacking > 0 && interpolation != Interpolation::Nothing {
            self.put_members(&groups, &answer)?;
            let times = || {
                (0..).zip(&answer).flat_map(|(number, group)| {
                    group.points.iter().map(move |point| (number, point.0))
                })
            };
            let columns = [
                numbers(times().map(|time| time.0)),
                numbers(times().map(|time| time.1)),
                numbers(0..times().count() as i64),
            ];
            self.put_columns("times", ["grp", "t", "n"].into_iter().zip(columns))?;
            let sizes = 0..=i64::from((most_lacking + 1).next_power_of_two().ilog2());
            let steps = || {
                sizes
                    .clone()
                    .flat_map(|size| (0..1 << size).map(move |step| (size, step)))
            };
            self.put_columns(
                "steps",
                [
                    ("size", numbers(steps().map(|step| step.0))),
                    ("step", numbers(steps().map(|step| step.1))),
                ],
            )?;
            self.merge_into(
                &mut answer,
                &sql::interpolated(&self.input, self.times, interpolation, self.has_integers),
            )
            .await?;
        }
        Ok(answer)
    }

    fn put_members(&mut self, groups: &[&[GroupMember<'_>]], answer: &[Group]) -> Result<()> {
        let (mut rows, mut low) = (Vec::new(), 0);
        for (number, (members, group)) in (0..).zip(groups.iter().zip(answer)) {
            let high = low + group.points.len() as i64;
            rows.extend(
                members
                    .iter()
                    .map(|member| (member.series.id, [number, low, high])),
            );
            low = high;
        }
        let column = |place: usize| numbers(rows.iter().map(|row| row.1[place]));
        let ids = Arc::new(Int32Array::from_iter_values(rows.iter().map(|row| row.0)));
        let columns = [
            ids,
            numbers(0..rows.len() as i64),
            column(0),
            column(1),
            column(2),
        ];
        self.put_columns(
            "members",
            ["series", "place", "grp", "low", "high"]
                .into_iter()
                .zip(columns),
        )
    }

    /// Gives the groups of `answer` the points that the aggregator makes of `rows`.
    async fn merge_into(&mut self, answer: &mut [Group], rows: &str) -> Result<()> {
        answer.iter_mut().for_each(|group| group.points.clear());
        let mut left = self.context.points_left;
        let take = |batch: RecordBatch, _: &MemoryReservation| {
            left = left
                .checked_sub(batch.num_rows())
                .ok_or_else(too_many_points)?;
            let (groups, times) = (integers_of(&batch, 0), integers_of(&batch, 1));
            let mut integers = batch
                .columns()
                .get(3)
                .into_iter()
                .flat_map(|column| column.as_primitive::<Int64Type>());
            for (row, float) in batch
                .column(2)
                .as_primitive::<Float64Type>()
                .iter()
                .enumerate()
            {
                let float = float.unwrap_or(f64::NAN);
                let integer = integers
                    .next()
                    .flatten()
                    .filter(|&integer| (integer as f64 - float).abs() < 9e18);
                answer[groups[row] as usize].points.push((
                    times[row],
                    Some(integer.map_or(Value::Float(float), Value::Integer)),
                ));
            }
            Ok(())
        };
        self.each(
            &self
                .query
                .aggregator
                .merge(rows, "grp, t", self.has_integers),
            take,
        )
        .await?;
        answer
            .iter_mut()
            .for_each(|group| group.points.sort_unstable_by_key(|point| point.0));
        Ok(())
    }
}

fn numbers(numbers: impl IntoIterator<Item = i64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(numbers))
}

fn integers_of(batch: &RecordBatch, column: usize) -> &[i64] {
    batch.column(column).as_primitive::<Int64Type>().values()
}

/// A group without points.
fn described(members: &[GroupMember<'_>]) -> Group {
    let mut values: BTreeMap<&str, Option<&str>> = BTreeMap::new();
    for (tag, value) in members
        .iter()
        .flat_map(|member| tags_of(&member.series.key))
    {
        let only = values.entry(tag).or_insert(Some(value));
        *only = only.filter(|&only| only == value);
    }
    let mut group = Group::default();
    for (tag, value) in values {
        match value {
            Some(value) => drop(group.tags.insert(tag.to_owned(), value.to_owned())),
            None => drop(group.aggregate_tags.insert(tag.to_owned())),
        }
    }
    group
}
