//! What operators cost, in nanoseconds of one core. Only the ratios matter. They are roughly TPC-H's on Zen 5.

/// For a group that is merged and given.
pub(super) const GROUP_COST: f64 = 30.0;

/// For a row of a sort or a window.
pub(super) const SORT_COST: f64 = 40.0;

/// For a value that is stored, and read again.
pub(super) const STORE_COST: f64 = 3.0;

/// For a pair of rows of a join without keys.
pub(super) const PAIR_COST: f64 = 4.0;

/// For a row that is indexed.
const INDEX_COST: f64 = 6.0;

/// An index of more rows leaves the cache.
const CACHED_ROWS: f64 = 200_000.0;

/// A hash join that builds on so many rows and columns, probes with `probed` rows, and gives `rows`.
pub(super) fn join_cost((built, width): (f64, usize), probed: f64, rows: f64) -> f64 {
    let misses = 3.0 * built / (built + CACHED_ROWS);
    built * (INDEX_COST + misses + STORE_COST * width as f64)
        + probed * (1.0 + misses)
        + rows * (1.0 + misses)
}
