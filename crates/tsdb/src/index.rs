//! The series, by their keys and by their tags.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use foldhash::HashMap;

use crate::filter::CompiledFilter;
use crate::point::{Names, metric_of, tags_of};
use crate::{Error, Result};

/// A metric with one set of tags.
#[derive(Clone, Debug)]
pub struct Series {
    /// No other series of the folder has ever had it.
    pub id: i32,
    /// The metric and the tags, as in `cpu dc=dal host=a`.
    pub key: Arc<str>,
    /// The earliest time that has been written.
    pub first: i64,
    /// The latest.
    pub last: i64,
}

impl Series {
    /// One without points.
    pub(crate) fn new(id: i32, key: Arc<str>) -> Self {
        Self {
            id,
            key,
            first: i64::MAX,
            last: i64::MIN,
        }
    }

    /// The start of its key.
    pub fn metric(&self) -> &str {
        metric_of(&self.key)
    }
}

#[derive(Debug, Default)]
pub(crate) struct SeriesIndex {
    ids: HashMap<Arc<str>, i32>,
    series: HashMap<i32, Series>,
    metrics: HashMap<Arc<str>, Postings>,
    /// For each of [`Names`].
    names: [BTreeSet<Arc<str>>; 3],
    pub next_id: i32,
}

/// The series of one metric: all, and those with each value of each tag.
#[derive(Debug, Default)]
struct Postings {
    all: Vec<i32>,
    tags: BTreeMap<Arc<str>, BTreeMap<Arc<str>, Vec<i32>>>,
}

impl SeriesIndex {
    /// `next_id` is beyond those of all `series`.
    pub fn new(series: Vec<Series>, next_id: i32) -> Self {
        let mut index = Self {
            next_id,
            ..Self::default()
        };
        series.into_iter().for_each(|series| index.add(series));
        index
    }

    pub fn len(&self) -> usize {
        self.ids.len()
    }

    pub fn id(&self, key: &str) -> Option<i32> {
        self.ids.get(key).copied()
    }

    pub fn all(&self) -> impl Iterator<Item = &Series> {
        self.series.values()
    }

    /// It takes the place of any with the same key, which has then expired.
    pub fn add(&mut self, series: Series) {
        if let Some(old) = self.ids.insert(series.key.clone(), series.id) {
            self.series.remove(&old);
        }
        let mut name = |kind: Names, name: &str| {
            let names = &mut self.names[kind as usize];
            names.get(name).cloned().unwrap_or_else(|| {
                let name: Arc<str> = name.into();
                names.insert(name.clone());
                name
            })
        };
        let postings = self
            .metrics
            .entry(name(Names::Metrics, series.metric()))
            .or_default();
        postings.all.push(series.id);
        for (tag, value) in tags_of(&series.key) {
            let values = postings.tags.entry(name(Names::Tags, tag)).or_default();
            values
                .entry(name(Names::Values, value))
                .or_default()
                .push(series.id);
        }
        self.next_id = self.next_id.max(series.id + 1);
        self.series.insert(series.id, series);
    }

    /// Notes a point, and returns whether it is late. There is no answer if there is no such series.
    pub fn note(&mut self, id: i32, time: i64) -> Option<bool> {
        let series = self.series.get_mut(&id)?;
        let is_late = series.first <= time && time <= series.last;
        (series.first, series.last) = (series.first.min(time), series.last.max(time));
        Some(is_late)
    }

    /// Forgets the series whose points are all before `time`.
    pub fn expire(&mut self, time: i64) {
        if self.all().any(|series| series.last < time) {
            *self = Self::new(
                self.all()
                    .filter(|series| series.last >= time)
                    .cloned()
                    .collect(),
                self.next_id,
            );
        }
    }

    /// In their order, from the first that starts with `prefix`.
    pub fn suggest(&self, kind: Names, prefix: &str, most: usize) -> Vec<Arc<str>> {
        let names =
            self.names[kind as usize].range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        names
            .take_while(|name| name.starts_with(prefix))
            .take(most)
            .cloned()
            .collect()
    }

    pub fn check(&self, kind: Names, name: &str) -> Result<()> {
        match self.names[kind as usize].contains(name) {
            true => Ok(()),
            false => Err(Error::Unknown(kind, name.to_owned())),
        }
    }

    /// The series of `metric` that might pass the `tests` of their tags: those of the most selective list of values.
    ///
    /// The caller tests them, since a pattern may take too long to hold up writers for.
    pub fn candidates(
        &self,
        metric: &str,
        tests: &[(&str, CompiledFilter)],
    ) -> Result<Vec<Series>> {
        self.check(Names::Metrics, metric)?;
        let postings = &self.metrics[metric];
        let lists = tests.iter().filter_map(|(tag, test)| {
            let (wanted, values) = (test.values()?, postings.tags.get(*tag));
            Some(
                wanted
                    .iter()
                    .filter_map(|value| values?.get(&**value))
                    .collect::<Vec<_>>(),
            )
        });
        let fewest = lists.min_by_key(|lists| lists.iter().map(|list| list.len()).sum::<usize>());
        let ids = fewest
            .unwrap_or_else(|| vec![&postings.all])
            .into_iter()
            .flatten();
        Ok(ids.filter_map(|id| self.series.get(id)).cloned().collect())
    }
}
