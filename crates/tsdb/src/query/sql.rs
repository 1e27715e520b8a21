//! The steps of a query, as SQL. Nothing but numbers is written into it.
//!
//! Each step reads and gives rows of a `series`, a time `t`, a float `v` and perhaps an integer `i`.

use super::aggregator::Interpolation;
use super::{Aggregator, Rate};
use crate::point::MAX_BASE;

/// The rows of the table `points`, within `times` if there are any.
pub(super) fn points(times: Option<[i64; 2]>) -> String {
    let filter = times.map_or_else(String::new, |[first, last]| {
        format!("WHERE time >= {first} AND time <= {last}")
    });
    format!(
        "SELECT series, time AS t, value AS v,
         CASE WHEN rest IS NOT NULL THEN CAST(least(value, {MAX_BASE:e}) AS BIGINT) + rest END AS i
         FROM points {filter}"
    )
}

/// With `is_uneven`, the table `calendar` has the bucket `t` of each `slot`.
pub(super) fn downsample(
    input: &str,
    aggregator: Aggregator,
    first: i64,
    width: i64,
    is_uneven: bool,
) -> String {
    // Small numbers, by which the engine finds a group in an array.
    let mut slotted =
        format!("SELECT series, t AS place, v, (t - ({first})) / {width} AS slot FROM ({input})");
    if is_uneven {
        slotted = format!(
            "SELECT series, place, v, (calendar.t - ({first})) / {width} AS slot FROM ({slotted}) AS p JOIN calendar ON p.slot = calendar.slot"
        );
    }
    format!(
        "SELECT series, {first} + slot * {width} AS t, v FROM ({})",
        aggregator.merge(&slotted, "series, slot", false)
    )
}

/// Gives each series of the table `present` every time of `grid`, with `value` where `sampled` has none.
pub(super) fn fill(value: &str) -> String {
    format!(
        "SELECT s.series, grid.t, coalesce(sampled.v, {value}) AS v
         FROM present AS s CROSS JOIN grid
         LEFT JOIN sampled ON sampled.series = s.series AND sampled.t = grid.t"
    )
}

pub(super) fn rate(input: &str, rate: &Rate, has_integers: bool) -> String {
    let earlier =
        |name: &str| format!(", lag({name}) OVER (PARTITION BY series ORDER BY t) AS {name}0");
    let earlier: String = ["t", "v", "i"][..2 + usize::from(has_integers)]
        .iter()
        .map(|name| earlier(name))
        .collect();
    // Integers are subtracted as such, unless that would overflow.
    let exactly = |floats: String, integers: String| match has_integers {
        true => format!(
            "coalesce(CASE WHEN abs({floats}) < 9e18 THEN CAST({integers} AS DOUBLE) END, {floats})"
        ),
        false => floats,
    };
    let rise = exactly("v - v0".to_owned(), "i - i0".to_owned());
    let wrapped = exactly(
        format!("{:e} - v0 + v", rate.counter_max as f64),
        format!("CAST({} AS DECIMAL(19, 0)) - i0 + i", rate.counter_max),
    );
    let (plain, wrapped) = ("rise / seconds", format!("({wrapped}) / seconds"));
    let value = match (rate.is_counter && !rate.drops_resets, rate.reset_value > 0) {
        (false, _) => plain.to_owned(),
        (true, false) => format!("CASE WHEN rise >= 0 THEN {plain} ELSE {wrapped} END"),
        (true, true) => format!(
            "CASE WHEN rise >= 0 THEN {plain} WHEN {wrapped} > {} THEN 0 ELSE {wrapped} END",
            rate.reset_value
        ),
    };
    let is_kept = if rate.is_counter && rate.drops_resets {
        "rise >= 0"
    } else {
        "rise IS NOT NULL"
    };
    format!(
        "SELECT series, t, {value} AS v
         FROM (SELECT *, {rise} AS rise, (t - t0) / 1e3 AS seconds FROM (SELECT *{earlier} FROM ({input})))
         WHERE {is_kept}"
    )
}

/// For each series: its first time and its last, its points within `times`, and its integers.
pub(super) fn spans(input: &str, [first, last]: [i64; 2], has_integers: bool) -> String {
    format!(
        "SELECT CAST(series AS BIGINT) AS id, min(t), max(t), count(*) FILTER (WHERE t >= {first} AND t <= {last}), {}
         FROM ({input}) GROUP BY series",
        if has_integers { "count(i)" } else { "0" }
    )
}

/// The points within `times`, each with its `grp` and its `place` from the table `members`.
pub(super) fn grouped(input: &str, [first, last]: [i64; 2]) -> String {
    format!(
        "SELECT * FROM ({input}) AS p JOIN members USING (series) WHERE t >= {first} AND t <= {last}"
    )
}

/// The same, with each series' interpolated values at its group's other times.
///
/// The table `times` numbers those as `n`, and `members` has the range of each group's, from `low` to before `high`.
/// A point stands for the `gap` times from its own to the next point's. So it is joined to that many rows of `steps`,
/// which has the numbers `step` below two to the power of each `size`. That takes no more than twice the iterations that
/// are needed, and the kernel that makes a row merges it at once.
pub(super) fn interpolated(
    input: &str,
    [first, last]: [i64; 2],
    interpolation: Interpolation,
    has_integers: bool,
) -> String {
    let next = |name: &str| format!("lead({name}) OVER (PARTITION BY place ORDER BY t)");
    let (t1, v1, i1, n1) = (next("t"), next("v"), next("i"), next("n"));
    let (value, integer) = match interpolation {
        Interpolation::Linear => {
            // In two parts, so that only times and remainders are multiplied.
            let (rise, run, passed) = ("(i1 - i0)", "(t1 - t0)", "(t - t0)");
            let integer =
                format!("i0 + {rise} / {run} * {passed} + {rise} % {run} * {passed} / {run}");
            let is_safe =
                format!("abs(v1 - v0) < 9e18 AND least(abs(v1 - v0), {run}) * {run} < 9e18");
            (
                format!("v0 + {passed} * (v1 - v0) / {run}"),
                format!("CASE WHEN {is_safe} THEN {integer} END"),
            )
        }
        Interpolation::Zero => (
            "0".to_owned(),
            "CASE WHEN i0 IS NOT NULL THEN 0 END".to_owned(),
        ),
        Interpolation::Previous | Interpolation::Nothing => ("v0".to_owned(), "i0".to_owned()),
    };
    let [own, ends, integer] = match has_integers {
        true => [
            ", i".to_owned(),
            format!(", i AS i0, {i1} AS i1"),
            format!(", CASE WHEN t = t0 THEN i0 ELSE {integer} END AS i"),
        ],
        false => Default::default(),
    };
    format!(
        "WITH numbered AS (
           SELECT place, p.t, v{own}, CASE WHEN p.t < {first} THEN low WHEN p.t > {last} THEN high ELSE n END AS n
           FROM ({input}) AS p JOIN members USING (series) LEFT JOIN times ON times.grp = members.grp AND times.t = p.t
         ), segments AS (
           SELECT place, n AS n0, t AS t0, v AS v0, {t1} AS t1, {v1} AS v1{ends},
             coalesce({n1} - n, CASE WHEN t >= {first} AND t <= {last} THEN 1 ELSE 0 END) AS gap
           FROM numbered
         )
         SELECT grp, t, place, CASE WHEN t = t0 THEN v0 ELSE {value} END AS v{integer}
         FROM steps JOIN segments ON size = CAST(ceil(log2(greatest(gap, 1) - 0.25)) AS BIGINT) AND step < gap
         JOIN times ON n = n0 + step"
    )
}
