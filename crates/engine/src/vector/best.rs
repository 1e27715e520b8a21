//! The best items that each query of a similarity join has found so far. Of two with one score, the earlier is better.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::ops::Range;

/// A measured pair, numbered within its block of queries and its piece.
pub(super) struct ScoredPair {
    pub query: u32,
    pub row: u32,
    pub cost: f64,
}

/// Keeps the `k` best of each query, and lowers the `limits` of those that have so many.
pub(super) fn prune(found: &mut Vec<ScoredPair>, k: usize, limits: &mut [f64]) {
    found.sort_unstable_by(|a, b| {
        a.query
            .cmp(&b.query)
            .then(a.cost.total_cmp(&b.cost))
            .then(a.row.cmp(&b.row))
    });
    let (mut query, mut rank) = (u32::MAX, 0);
    found.retain(|pair| {
        (query, rank) = (pair.query, if pair.query == query { rank + 1 } else { 1 });
        if rank == k {
            limits[query as usize] = pair.cost;
        }
        rank <= k
    });
}

#[derive(Clone, Copy)]
pub(super) struct ScoredItem {
    pub cost: f64,
    /// In the order of the input.
    pub position: u64,
    /// The batch and the row of the payload that have its other columns.
    pub slot: [u32; 2],
}

impl ScoredItem {
    pub(super) fn place(&self) -> (usize, usize) {
        (self.slot[0] as usize, self.slot[1] as usize)
    }
}

impl Ord for ScoredItem {
    fn cmp(&self, other: &Self) -> Ordering {
        self.cost
            .total_cmp(&other.cost)
            .then(self.position.cmp(&other.position))
    }
}

impl PartialOrd for ScoredItem {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ScoredItem {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for ScoredItem {}

pub(super) struct BestItems {
    k: usize,
    /// For each query, with the worst on top.
    heaps: Vec<BinaryHeap<ScoredItem>>,
    /// The items in all of them.
    pub len: usize,
}

impl BestItems {
    pub(super) fn new(queries: usize, k: usize) -> Self {
        Self {
            k,
            heaps: vec![BinaryHeap::new(); queries],
            len: 0,
        }
    }

    /// A heap may have room for twice its items.
    pub(super) fn len_bytes(&self) -> usize {
        2 * self.len * size_of::<ScoredItem>()
    }

    /// The highest cost that can still be among the best of each of `queries`.
    pub(super) fn limits(&self, queries: Range<usize>) -> Vec<f64> {
        let worst = |heap: &BinaryHeap<ScoredItem>| {
            heap.peek()
                .filter(|_| heap.len() == self.k)
                .map(|item| item.cost)
        };
        self.heaps[queries]
            .iter()
            .map(|heap| worst(heap).unwrap_or(f64::INFINITY))
            .collect()
    }

    /// Takes in what the queries from `first` on have found in the items from `position` on. Returns the rows
    /// that it wants as the payload's `batch`.
    pub(super) fn admit(
        &mut self,
        first: usize,
        position: u64,
        pairs: &[ScoredPair],
        batch: u32,
    ) -> Vec<u32> {
        let mut rows = Vec::new();
        let mut slots = vec![
            None;
            pairs
                .iter()
                .map(|pair| pair.row as usize + 1)
                .max()
                .unwrap_or(0)
        ];
        for &ScoredPair { query, row, cost } in pairs {
            let (heap, position) = (
                &mut self.heaps[first + query as usize],
                position + u64::from(row),
            );
            let mut item = ScoredItem {
                cost,
                position,
                slot: [batch, 0],
            };
            if heap.len() == self.k {
                if heap.peek().is_some_and(|worst| *worst < item) {
                    continue;
                }
                heap.pop();
                self.len -= 1;
            }
            item.slot[1] = *slots[row as usize].get_or_insert_with(|| {
                rows.push(row);
                rows.len() as u32 - 1
            });
            heap.push(item);
            self.len += 1;
        }
        rows
    }

    /// Lets `change` give each item another slot.
    pub(super) fn move_all(&mut self, mut change: impl FnMut(&mut ScoredItem)) {
        for heap in &mut self.heaps {
            let mut items = std::mem::take(heap).into_vec();
            items.iter_mut().for_each(&mut change);
            *heap = items.into();
        }
    }

    /// Each query's number with each of its ranks and items, in order.
    pub(super) fn into_matches(self) -> impl Iterator<Item = (usize, i64, ScoredItem)> {
        let ranked = |(query, heap): (usize, BinaryHeap<ScoredItem>)| {
            (1..)
                .zip(heap.into_sorted_vec())
                .map(move |(rank, item)| (query, rank, item))
        };
        self.heaps.into_iter().enumerate().flat_map(ranked)
    }
}
