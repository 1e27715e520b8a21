//! The final stage of a `GROUP BY`, grouping sets, and the aggregates that keep or pair values.

use manylane::DeviceName;

use crate::{block_on, checked, devices, session, text};

const TABLE: &str = "
    CREATE TABLE t AS SELECT value AS id, nullif(value % 5, 3) AS a, 'b' || nullif(value % 7, 2) AS b, value % 11 AS c,
        value * 7919 % 30011 * 1000003 AS many, 'a rather long name ' || (value * 31 % 20011) AS name,
        CAST(nullif(value * 37 % 1001, 9) AS DOUBLE) AS x, CAST(value * value % 613 AS DOUBLE) / 4 AS y,
        CAST(value % 2003 / 8.0 AS DECIMAL(12, 3)) AS price
    FROM range(50000)";

/// Checks `queries` on each device. Each one's plan has `operator`, and has nothing that could have been fused.
fn assert_fused(queries: &[&str], operator: &str) {
    block_on(async || {
        for device in devices() {
            let session = session(device);
            session.sql(TABLE).await.unwrap();
            for sql in queries {
                assert!(!checked(&session, device, sql).await.is_empty(), "{sql}");
                let plan = text(&session, &format!("EXPLAIN {sql}")).await;
                assert!(
                    plan.contains(operator) && !plan.contains("mode=Partial"),
                    "{plan}"
                );
            }
        }
    });
}

const MANY_GROUPS: [&str; 4] = [
    "SELECT many, count(*), sum(price), avg(x), min(y) FROM t GROUP BY 1",
    "SELECT name, a, count(x), max(price) FROM t GROUP BY 1, 2",
    "SELECT id, name, b, count(*) FROM t GROUP BY 1, 2, 3",
    "SELECT DISTINCT many % 9001, b FROM t",
];

#[test]
fn the_groups_of_all_threads_are_merged() {
    assert_fused(&MANY_GROUPS, "MergeGroupsExec");
}

#[test]
fn groups_that_do_not_fit_in_memory_are_merged_too() {
    block_on(async || {
        let session = session(DeviceName::CPU);
        let sql = "SET manylane.memory = '24MB'; SELECT count(*), sum(n), max(n) FROM \
                   (SELECT value % 400000 * 1000003, count(*) AS n FROM range(1200000) GROUP BY 1)";
        assert_eq!(text(&session, sql).await, "400000 1200000 3");
    });
}

#[test]
fn grouping_sets_come_from_the_finest_groups() {
    assert_fused(
        &[
            "SELECT a, b, c, grouping(a), grouping(b), count(*), sum(price), avg(x) FROM t GROUP BY ROLLUP (a, b, c)",
            "SELECT a, b, c, min(x), max(y), count(x) FILTER (WHERE id > 9) FROM t GROUP BY CUBE (a, b, c)",
            "SELECT a, name, count(*) FROM t GROUP BY GROUPING SETS ((a), (name), (a), ())",
            "SELECT c, a + 1, median(x), corr(x, y) FROM t GROUP BY c, ROLLUP (a + 1)",
            "SELECT a, count(*), sum(x) FROM t WHERE id % 7 > c + 9 GROUP BY ROLLUP (a)",
        ],
        "GroupingSetsExec",
    );
}

#[test]
fn medians_quantiles_and_correlations_are_fused() {
    assert_fused(
        &[
            "SELECT a, b, median(x), median(price), median(id), stddev(y) FROM t GROUP BY 1, 2",
            "SELECT many, median(y) FILTER (WHERE c > 3), count(*) FROM t GROUP BY 1",
            "SELECT c, percentile_cont(0.9) WITHIN GROUP (ORDER BY x DESC), quantile_cont(y, 0.25) FROM t GROUP BY 1",
            "SELECT median(x), median(y) FILTER (WHERE id < 0) FROM t",
            "SELECT b, corr(x, y), covar_pop(x, y), covar_samp(y, x), regr_slope(x, y), regr_count(x, y) FROM t GROUP BY 1",
            "SELECT corr(x, y), corr(x, c) FILTER (WHERE c = 1) FROM t",
        ],
        "FusedExec",
    );
}

#[test]
fn a_top_k_may_be_led_by_a_string() {
    assert_fused(
        &[
            "SELECT name, id FROM t WHERE c > 0 ORDER BY name, id LIMIT 7",
            "SELECT b, id FROM t WHERE c > 0 ORDER BY b DESC, id LIMIT 7",
            "SELECT b, id FROM t WHERE c > 0 ORDER BY b NULLS FIRST, id DESC LIMIT 7",
            "SELECT id FROM t WHERE c > 0 ORDER BY reverse(name), id LIMIT 7",
        ],
        "top(",
    );
}

#[test]
fn a_cross_join_with_one_row_is_a_step_of_the_pipeline() {
    block_on(async || {
        for device in devices() {
            let session = session(device);
            session.sql(TABLE).await.unwrap();
            for sql in [
                "SELECT sum(x / most), count(*) FROM t, (SELECT max(x) AS most FROM t)",
                "SELECT count(*) FROM t JOIN (SELECT avg(y) AS mean FROM t) ON x > mean",
                "SELECT count(*), count(most) FROM t, (SELECT max(x) AS most FROM t WHERE id % 7 > c + 9)",
            ] {
                checked(&session, device, sql).await;
                let plan = text(&session, &format!("EXPLAIN {sql}")).await;
                assert!(
                    !plan.contains("CrossJoinExec") && !plan.contains("NestedLoopJoinExec"),
                    "{plan}"
                );
            }
        }
    });
}
