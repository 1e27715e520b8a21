//! Chooses the order of a [graph](super::join_graph)'s joins, and the side that each builds on.
//!
//! Dynamic programming over subsets finds the cheapest tree, bushy or not. Above [`MAX_EXACT`] relations, the pair
//! whose join keeps the least share of its rows is joined first, until that many are left.

use std::collections::HashMap;
use std::rc::Rc;

use super::cost::{PAIR_COST, join_cost};
use super::estimate::Estimate;
use super::join_graph::{JoinGraph, RelationSet, members};
use super::join_size::JoinSizes;

/// There are 3ⁿ pairs of subsets, which for this takes about 0.3 ms.
const MAX_EXACT: usize = 11;

/// The share of its cost that a scan has even if a join's keys filter out all its rows.
const UNAVOIDABLE_SHARE: f64 = 0.3;

/// A filter that keeps more saves a scan nothing.
const MAX_KEPT_SHARE: f64 = 0.2;

#[derive(Clone)]
pub(super) struct JoinTree {
    pub set: RelationSet,
    pub rows: f64,
    /// Its joins without keys. They are made only where there is no other way, whatever the estimates say.
    products: u32,
    cost: f64,
    /// The build side and the probe side, unless it is one relation.
    pub sides: Option<Rc<[JoinTree; 2]>>,
}

struct Search<'a> {
    graph: &'a JoinGraph,
    sizes: &'a JoinSizes,
    dependents: RelationSet,
}

pub(super) fn best_tree(graph: &JoinGraph, sizes: &JoinSizes) -> Option<JoinTree> {
    let dependents = graph
        .relations
        .iter()
        .enumerate()
        .filter(|it| it.1.dependence.is_some());
    let search = Search {
        graph,
        sizes,
        dependents: dependents.fold(0, |set, it| set | 1 << it.0),
    };
    let leaf = |(index, own): (usize, &Estimate)| JoinTree {
        set: 1 << index,
        rows: own.rows,
        products: 0,
        cost: own.cost,
        sides: None,
    };
    let mut trees = Vec::from_iter(sizes.relations.iter().enumerate().map(leaf));
    // So that ties do not fall by the order of the FROM clause.
    trees.sort_by(|a, b| a.rows.total_cmp(&b.rows).then(a.cost.total_cmp(&b.cost)));
    let trees = search.greedily(trees)?;
    search
        .exactly(&trees, false)
        .or_else(|| search.exactly(&trees, true))
}

impl Search<'_> {
    fn greedily(&self, mut trees: Vec<JoinTree>) -> Option<Vec<JoinTree>> {
        let mut known_rows = HashMap::new();
        while trees.len() > MAX_EXACT {
            let pairs = trees.iter().flat_map(|a| trees.iter().map(move |b| (a, b)));
            let joins = pairs
                .filter(|(a, b)| a.set != b.set)
                .filter_map(|(build, probe)| {
                    let has_keys = self.has_keys(build.set, probe.set)?;
                    let set = build.set | probe.set;
                    let rows = *known_rows
                        .entry(set)
                        .or_insert_with(|| self.sizes.rows(set));
                    let growth = if has_keys {
                        rows / build.rows.max(probe.rows)
                    } else {
                        rows
                    };
                    Some((
                        (!has_keys, growth, self.cost(build, probe, rows, has_keys)),
                        build,
                        probe,
                        rows,
                    ))
                });
            let best =
                joins.min_by(|a, b| a.0.partial_cmp(&b.0).unwrap_or(std::cmp::Ordering::Equal))?;
            let ((.., cost), build, probe, rows) = best;
            let tree = join(build, probe, rows, cost);
            trees.retain(|it| it.set & tree.set == 0);
            trees.push(tree);
        }
        Some(trees)
    }

    fn exactly(&self, trees: &[JoinTree], allows_products: bool) -> Option<JoinTree> {
        // By the subset of `trees`.
        let mut best: Vec<Option<JoinTree>> = vec![None; 1 << trees.len()];
        for subset in 1..best.len() {
            if subset.is_power_of_two() {
                best[subset] = Some(trees[subset.ilog2() as usize].clone());
                continue;
            }
            let (mut rows, mut found) = (None, None::<((u32, f64), _, _, _)>);
            let smaller = |part: &usize| Some((part - 1) & subset).filter(|&part| part != 0);
            for part in std::iter::successors(smaller(&subset), smaller) {
                let (Some(build), Some(probe)) = (&best[part], &best[subset ^ part]) else {
                    continue;
                };
                let Some(has_keys) = self
                    .has_keys(build.set, probe.set)
                    .filter(|&it| it || allows_products)
                else {
                    continue;
                };
                let rows = *rows.get_or_insert_with(|| self.sizes.rows(build.set | probe.set));
                let cost = self.cost(build, probe, rows, has_keys);
                if found.is_none_or(|(least, ..)| cost < least) {
                    found = Some((cost, build, probe, rows));
                }
            }
            best[subset] = found.map(|(cost, build, probe, rows)| join(build, probe, rows, cost));
        }
        best.pop()?
    }

    /// The dependent relation that `set` is, if it is one alone.
    fn dependent(&self, set: RelationSet) -> Option<usize> {
        (set.is_power_of_two() && set & self.dependents != 0).then(|| set.ilog2() as usize)
    }

    /// Whether the join of two sets has keys. Absent if they cannot be joined so.
    fn has_keys(&self, build: RelationSet, probe: RelationSet) -> Option<bool> {
        let (relation, kept) = match (self.dependent(build), self.dependent(probe)) {
            (None, None) => {
                return Some(members(build).any(|it| self.sizes.neighbours[it] & probe != 0));
            }
            (Some(relation), None) => (relation, probe),
            (None, Some(relation)) => (relation, build),
            _ => return None,
        };
        let join = self.graph.relations[relation].dependence.as_ref()?;
        // DataFusion's `NOT IN` has no mirror image.
        (join.required & !kept == 0 && (kept == build || !join.is_null_aware))
            .then_some(!join.on.is_empty())
    }

    fn cost(&self, build: &JoinTree, probe: &JoinTree, rows: f64, has_keys: bool) -> (u32, f64) {
        let products = build.products + probe.products + u32::from(!has_keys);
        let pairs = match (self.dependent(build.set), self.dependent(probe.set)) {
            (Some(_), _) => rows,
            (_, Some(relation)) => build.rows * self.sizes.pairs(relation),
            _ => {
                rows / self
                    .sizes
                    .passing(build.set | probe.set, [build.set, probe.set])
                    .max(1e-9)
            }
        };
        let mut own = join_cost((build.rows, self.sizes.width(build.set)), probe.rows, pairs);
        let mut below = probe.cost;
        if !has_keys {
            own += build.rows * probe.rows * PAIR_COST;
        } else if self.dependent(probe.set).is_some() {
            // The host finishes such a join, and another pipeline takes its rows.
            own += build.rows * PAIR_COST;
        }
        let kept = pairs / probe.rows.max(1.0);
        if has_keys && probe.sides.is_none() && kept < MAX_KEPT_SHARE {
            below *= UNAVOIDABLE_SHARE + (1.0 - UNAVOIDABLE_SHARE) * kept;
        }
        (products, build.cost + below + own)
    }
}

fn join(build: &JoinTree, probe: &JoinTree, rows: f64, (products, cost): (u32, f64)) -> JoinTree {
    JoinTree {
        set: build.set | probe.set,
        rows,
        products,
        cost,
        sides: Some(Rc::new([build.clone(), probe.clone()])),
    }
}
