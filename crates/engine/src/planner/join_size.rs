//! The rows that any set of a [graph](super::join_graph)'s relations gives, in whatever order they are joined.

use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use manylane_common::ExprRef;

use super::estimate::Estimate;
use super::estimator::{Estimator, rows_per_left, share};
use super::join_graph::{JoinGraph, Key, RelationSet, members};
use super::selectivity::{JoinKeys, correlation};

/// The classes of keys that two relations have in common.
struct Edge {
    ends: [usize; 2],
    /// Each with its own selectivity.
    classes: Vec<(usize, f64)>,
    /// That of all together.
    selectivity: f64,
}

pub(super) struct JoinSizes {
    pub relations: Vec<Estimate>,
    /// For each relation, the factor by which it multiplies the rows of a set, and for a dependent one the pairs
    /// that its keys match for each of those rows.
    factors: Vec<(f64, f64)>,
    /// For each relation, its columns that the output reads.
    widths: Vec<usize>,
    /// Composite keys first, and then the least selective.
    edges: Vec<Edge>,
    conditions: Vec<(RelationSet, f64)>,
    /// Sets of three relations that give more rows than their edges say, by these factors.
    correlations: Vec<(RelationSet, f64)>,
    classes: usize,
    /// For each relation, those that it has a key with.
    pub neighbours: Vec<RelationSet>,
}

impl JoinSizes {
    pub(super) fn new(graph: &JoinGraph, output: &[ExprRef], estimator: &mut Estimator) -> Self {
        let relations = Vec::from_iter(graph.relations.iter().map(|it| estimator.of(&it.plan)));
        let mut all = Estimate::opaque(f64::INFINITY, 0.0, graph.fields.len());
        for (relation, estimate) in graph.relations.iter().zip(&relations) {
            all.columns[relation.first_column..][..estimate.columns.len()]
                .clone_from_slice(&estimate.columns);
        }
        let keys = |keys: &[&Key]| JoinKeys {
            rows: relations[keys[0].relation].rows,
            keys: keys.iter().map(|key| all.of_expr(&key.expr)).collect(),
        };
        let (mut edges, mut neighbours) = (Vec::new(), vec![0; relations.len()]);
        let mut link = |a: usize, b: usize| {
            neighbours[a] |= 1 << b;
            neighbours[b] |= 1 << a;
        };
        for (a, b) in (0..relations.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let common = graph
                .classes
                .iter()
                .enumerate()
                .filter_map(|(class, keys)| {
                    let [a, b] = [a, b].map(|end| keys.iter().find(|key| key.relation == end));
                    Some((class, (a?, b?)))
                });
            let (classes, (of_a, of_b)): (Vec<_>, (Vec<_>, Vec<_>)) = common.collect();
            if !classes.is_empty() {
                let alone = of_a
                    .iter()
                    .zip(&of_b)
                    .map(|(a, b)| keys(&[a]).selectivity(&keys(&[b])));
                let classes = Vec::from_iter(classes.into_iter().zip(alone));
                let selectivity = match classes[..] {
                    [(_, only)] => only,
                    _ => keys(&of_a).selectivity(&keys(&of_b)),
                };
                edges.push(Edge {
                    ends: [a, b],
                    classes,
                    selectivity,
                });
                link(a, b);
            }
        }
        edges.sort_by(|a, b| {
            (b.classes.len().cmp(&a.classes.len())).then(b.selectivity.total_cmp(&a.selectivity))
        });

        let mut padded = all.columns.clone();
        for (relation, own) in graph
            .relations
            .iter()
            .zip(&relations)
            .filter(|it| it.0.dependence.is_some())
        {
            padded[relation.first_column..][..own.columns.len()]
                .iter_mut()
                .for_each(|it| *it = it.clone().padded());
        }
        let mut conditions = Vec::from_iter(
            (graph.conditions.iter()).map(|it| (it.relations, share(padded.clone(), &it.expr))),
        );
        for [a, b] in &graph.equalities {
            conditions.push((
                1 << a.relation | 1 << b.relation,
                keys(&[a]).selectivity(&keys(&[b])),
            ));
            link(a.relation, b.relation);
        }
        let mut correlations = Vec::new();
        let pairs = || {
            graph.classes.iter().flat_map(|class| {
                class
                    .iter()
                    .flat_map(move |a| class.iter().map(move |b| (a, b)))
            })
        };
        for (own, target) in pairs().filter(|(a, b)| a.relation != b.relation) {
            let others = pairs().filter(|(a, b)| {
                a.relation == own.relation
                    && *a.expr != *own.expr
                    && ![own.relation, target.relation].contains(&b.relation)
            });
            let others =
                others.map(|(a, b)| (b.relation, [&a.expr, &b.expr].map(|it| all.of_expr(it))));
            if let Some((third, factor)) = correlation(&keys(&[own]), &keys(&[target]), others) {
                correlations.push((
                    1 << own.relation | 1 << target.relation | 1 << third,
                    factor,
                ));
            }
        }
        let factors = graph
            .relations
            .iter()
            .zip(&relations)
            .map(|(relation, own)| {
                let Some(join) = &relation.dependence else {
                    return (own.rows, 0.0);
                };
                let rows = members(join.required)
                    .map(|it| relations[it].rows)
                    .fold(1.0, f64::max);
                let kept = JoinKeys {
                    rows,
                    ..JoinKeys::of(&all, join.on.iter().map(|key| &key.0))
                };
                let other = JoinKeys {
                    rows: own.rows,
                    ..JoinKeys::of(&all, join.on.iter().map(|key| &key.1))
                };
                let pairs = own.rows * kept.selectivity(&other);
                let matches = pairs
                    * join
                        .residual
                        .as_ref()
                        .map_or(1.0, |it| share(all.columns.clone(), it));
                (
                    rows_per_left(join.kind, matches, kept.matched_share(&other).min(matches)),
                    pairs,
                )
            });
        let factors = factors.collect();
        let mut widths = vec![0; relations.len()];
        let read = output
            .iter()
            .chain(graph.conditions.iter().map(|it| &it.expr))
            .flat_map(collect_columns);
        for column in std::collections::HashSet::<Column>::from_iter(read) {
            widths[graph
                .relations
                .partition_point(|it| it.first_column <= column.index())
                - 1] += 1;
        }
        Self {
            relations,
            factors,
            widths,
            edges,
            conditions,
            correlations,
            classes: graph.classes.len(),
            neighbours,
        }
    }

    /// The columns that a table of `set` holds, with one for its key.
    pub(super) fn width(&self, set: RelationSet) -> usize {
        1 + members(set).map(|it| self.widths[it]).sum::<usize>()
    }

    /// The pairs that the keys of a dependent `relation` match, for each row of the other side.
    pub(super) fn pairs(&self, relation: usize) -> f64 {
        self.factors[relation].1
    }

    /// The share of rows that pass the conditions which `set` has, and neither of its `parts`.
    pub(super) fn passing(&self, set: RelationSet, parts: [RelationSet; 2]) -> f64 {
        let is_new =
            |read: RelationSet| read & !set == 0 && parts.iter().all(|part| read & !part != 0);
        (self.conditions.iter().filter(|it| is_new(it.0)))
            .map(|it| it.1)
            .product()
    }

    /// Of the equalities in a class, only those of a spanning tree count, since the others follow from them.
    pub(super) fn rows(&self, set: RelationSet) -> f64 {
        // As a logarithm, since the product of 64 tables passes any float.
        let mut rows: f64 = members(set)
            .map(|it| self.factors[it].0.max(1e-9).ln())
            .sum();
        // For each class, the sets of relations that are joined on it so far.
        let mut joined = vec![Vec::<RelationSet>::new(); self.classes];
        for edge in &self.edges {
            let ends = 1 << edge.ends[0] | 1 << edge.ends[1];
            if ends & !set != 0 {
                continue;
            }
            let (mut selectivity, mut count) = (1.0, 0);
            for &(class, own) in &edge.classes {
                if !joined[class].iter().any(|part| ends & !part == 0) {
                    let united = (joined[class].extract_if(.., |part| *part & ends != 0))
                        .fold(ends, |all, part| all | part);
                    joined[class].push(united);
                    (selectivity, count) = (selectivity * own, count + 1);
                }
            }
            rows += match count == edge.classes.len() {
                true => edge.selectivity.ln(),
                false => f64::max(selectivity, edge.selectivity).ln(),
            };
        }
        rows += (self.correlations.iter().filter(|it| it.0 & !set == 0))
            .map(|it| it.1.ln())
            .fold(0.0, f64::max);
        (rows + self.passing(set, [0, 0]).ln())
            .exp()
            .clamp(0.5, 1e30)
    }
}
