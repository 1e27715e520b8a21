//! Sorts and windows at size: what they skip, what they share, and how they keep within limits.

use manylane::{Agreement, DeviceName, Session, message};

use crate::{assert_ran, block_on, checked, devices, lines, session, text, verify};

/// Each host's readings are in the order of `ts`, and `v` is in no order.
const METRICS: &str = "
    CREATE TABLE metrics AS SELECT value AS id, 'host ' || (value % 50) AS host, value / 50 AS ts,
        value * 7919 % 100003 AS v FROM range(200000)";

async fn metrics(device: DeviceName) -> Session {
    let session = session(device);
    session.sql(METRICS).await.unwrap();
    session
}

/// The sum of a metric over the operators of `sql`'s plan, and that plan.
async fn measured(session: &Session, sql: &str, metric: &str) -> (usize, String) {
    let mut execution = session.sql(sql).await.unwrap();
    lines(&mut execution).await.unwrap();
    let (mut pending, mut total) = (vec![execution.plan().unwrap()], 0);
    while let Some(node) = pending.pop() {
        let metrics = node.metrics().unwrap_or_default();
        let own = metrics.iter().filter(|own| own.value().name() == metric);
        total += own.map(|own| own.value().as_usize()).sum::<usize>();
        pending.extend(node.children());
    }
    (total, text(session, &format!("EXPLAIN {sql}")).await)
}

#[test]
fn rows_that_are_in_order_within_each_partition_are_not_sorted() {
    block_on(async || {
        for device in devices() {
            let session = metrics(device).await;
            for (key, sorted_rows) in [("ts", 0), ("v", 200_000)] {
                let sql = format!(
                    "SELECT sum(id * d) FROM (SELECT id, v - lag(v) OVER (PARTITION BY host ORDER BY {key}) AS d FROM metrics)"
                );
                checked(&session, device, &sql).await;
                assert_eq!(
                    measured(&session, &sql, "sorted_rows").await.0,
                    sorted_rows,
                    "{sql}"
                );
            }
        }
    });
}

#[test]
fn windows_over_the_same_keys_share_one_sort() {
    block_on(async || {
        let session = metrics(DeviceName::CPU).await;
        let cases = [
            ("PARTITION BY host ORDER BY ts", 1),
            ("PARTITION BY host", 1),
            ("PARTITION BY host ORDER BY ts DESC", 2),
            ("PARTITION BY jump ORDER BY ts", 2),
            ("ORDER BY ts", 2),
        ];
        for (keys, sorts) in cases {
            let sql = format!(
                "SELECT sum(episode * ts) FROM (SELECT ts, sum(jump) OVER ({keys}) AS episode FROM (
                   SELECT host, ts, (v - lag(v) OVER (PARTITION BY host ORDER BY ts) > 0)::INT AS jump FROM metrics)
                 WHERE jump IS NOT NULL)"
            );
            checked(&session, DeviceName::CPU, &sql).await;
            let plan = text(&session, &format!("EXPLAIN {sql}")).await;
            let count = |step| plan.matches(step).count();
            assert_eq!(
                count("steps=[partition(") + count("steps=[sort("),
                sorts,
                "{plan}"
            );
        }
    });
}

#[test]
fn the_first_rows_of_groups_need_no_sort_of_the_others() {
    let queries = [
        "SELECT id FROM (SELECT id, row_number() OVER (PARTITION BY host ORDER BY v DESC) AS n FROM metrics) WHERE n = 1",
        "SELECT id FROM metrics QUALIFY rank() OVER (PARTITION BY host, id % 2 ORDER BY ts DESC) <= 3",
        "SELECT host FROM metrics QUALIFY row_number() OVER (PARTITION BY host) = 1",
        "SELECT DISTINCT ON (host) id FROM metrics ORDER BY host, v",
        "SELECT id, lead(id, 2) OVER (ORDER BY v, id) FROM metrics LIMIT 5 OFFSET 2",
    ];
    block_on(async || {
        for device in devices() {
            let session = metrics(device).await;
            for sql in queries {
                checked(&session, device, sql).await;
                let (sorted_rows, plan) = measured(&session, sql, "sorted_rows").await;
                assert!(
                    sorted_rows < 1000 && plan.contains("GroupTopKExec"),
                    "{sorted_rows}\n{plan}"
                );
            }
        }
    });
}

#[test]
fn a_million_partitions_of_one_row_and_one_of_a_million() {
    let all = "SELECT count(*), sum(n), sum(s), count(p) FROM (
        SELECT row_number() OVER w AS n, sum(value) OVER w AS s, lag(value) OVER w AS p
        FROM range(1000000) WINDOW w AS (KEYS ORDER BY -value ROWS 2 PRECEDING))";
    let firsts = "SELECT count(*) FROM (
        SELECT 1 FROM range(4500000) QUALIFY row_number() OVER (PARTITION BY value / 2 ORDER BY value) = 1)";
    block_on(async || {
        for device in devices() {
            let session = session(device);
            for (keys, want) in [
                (
                    "PARTITION BY value * 7919 % 1000003",
                    "1000000 1000000 499999500000 0",
                ),
                ("", "1000000 500000500000 1499998499999 999999"),
            ] {
                let sql = all.replace("KEYS", keys);
                let mut execution = session.sql(&sql).await.unwrap();
                assert_eq!(lines(&mut execution).await.unwrap(), [want]);
                assert_ran(&execution, device, &sql);
            }
        }
        // So many groups that the top-k gives up.
        assert_eq!(text(&session(DeviceName::CPU), firsts).await, "2250000");
    });
}

#[test]
fn a_sliding_sum_does_not_drift() {
    let sql = "SELECT count(*) FROM (
        SELECT value, sum(CASE WHEN value % 1000 = 0 THEN 1e17 / 3 ELSE 0.25 END) OVER (ORDER BY value ROWS 9 PRECEDING) AS s
        FROM range(50000)) WHERE value % 1000 >= 10 AND s = 2.5";
    block_on(async || {
        for device in devices() {
            assert_eq!(checked(&session(device), device, sql).await, ["49500"]);
        }
    });
}

#[test]
fn sorts_and_windows_spill_and_keep_the_order_of_ties() {
    let rows = "(SELECT value AS id, 'host ' || (value % 50) AS host, value * 7919 % 1009 AS v FROM range(300000))";
    let digest =
        |inner: String| format!("SELECT sum(id * n % 1000000007), count(*) FROM ({inner})");
    let queries = [
        format!("SELECT id, host FROM {rows} ORDER BY host DESC, v"),
        digest(format!(
            "SELECT id, row_number() OVER (PARTITION BY host ORDER BY v)::BIGINT AS n FROM {rows}"
        )),
        digest(format!(
            "SELECT id, sum(id) OVER (ORDER BY v) AS n FROM {rows}"
        )),
    ];
    block_on(async || {
        for device in devices() {
            let (free, tight) = (session(device), session(device));
            tight
                .sql("SET manylane.memory = '6MB'; SET manylane.gpu_memory = '1MB'")
                .await
                .unwrap();
            for sql in &queries {
                assert!(measured(&tight, sql, "spill_count").await.0 > 3, "{sql}");
                assert!(text(&tight, sql).await == text(&free, sql).await, "{sql}");
            }
            let whole = "SELECT max(n) FROM (SELECT sum(value) OVER () AS n FROM range(1000000))";
            let error = message(
                &lines(&mut tight.sql(whole).await.unwrap())
                    .await
                    .unwrap_err(),
            );
            assert!(
                error.contains("a window's partition") && error.contains("--memory"),
                "{error}"
            );
            assert_eq!(tight.context().runtime_env().memory_pool.reserved(), 0);
        }
    });
}

#[test]
fn many_distinct_strings_and_one_heavy_key_are_sorted() {
    let queries = [
        "SELECT id FROM metrics ORDER BY 'a long common prefix ' || nullif(v, 5)::VARCHAR DESC, id",
        "SELECT id, coalesce(nullif(id % 9 > 0, false)::VARCHAR, id::VARCHAR) AS k FROM metrics ORDER BY k, v, id",
        "SELECT id FROM metrics ORDER BY nullif(id % 10 = 0, false), host, -v, id",
        "SELECT id FROM metrics ORDER BY 9223372036854775807 - id % 3, v, id",
    ];
    block_on(async || {
        for device in devices() {
            let session = metrics(device).await;
            session
                .sql("SET datafusion.execution.batch_size = 2000")
                .await
                .unwrap();
            for sql in queries {
                let ours = checked(&session, device, sql).await.join("\n");
                let plain = text(&session, &format!("SET manylane.device = 'off'; {sql}")).await;
                session
                    .sql(&format!("SET manylane.device = '{device}'"))
                    .await
                    .unwrap();
                assert!(ours == plain, "{sql}");
            }
        }
    });
}

#[test]
fn a_window_that_is_not_fused_says_why_and_still_has_our_sort() {
    block_on(async || {
        let session = metrics(DeviceName::CPU).await;
        let sql = "SELECT id, median(v) OVER (PARTITION BY host) FROM metrics WHERE id < 900";
        verify(&session, sql).await.unwrap();
        let plan = text(&session, &format!("EXPLAIN {sql}")).await;
        assert!(
            plan.contains("not fused: median of Float64 in a window has no kernel form"),
            "{plan}"
        );
        assert!(plan.contains("steps=[sort(host@"), "{plan}");
    });
}

#[test]
fn a_limit_without_an_order_may_take_other_rows_than_datafusion() {
    block_on(async || {
        let sql = "SELECT v, sum(id) OVER (ORDER BY v, id), sum(id) OVER (ORDER BY v DESC, id DESC) \
                   FROM metrics WHERE id < 500 LIMIT 5";
        let verified = verify(&metrics(DeviceName::CPU).await, sql).await.unwrap();
        assert_eq!(verified.agreement(), Some(Agreement::WithExceptions));
    });
}

#[test]
fn text_from_a_file_counts_once_and_categories_do_not_overflow() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("t.parquet").display().to_string();
    let script = format!(
        "SET datafusion.execution.batch_size = 500;
        COPY (SELECT value * 7919 % 40009 AS id, repeat('x', 60) || value AS long,
            arrow_cast('c' || (value % 120), 'Dictionary(Int8, Utf8)') AS kind FROM range(40000))
        TO '{file}' (ROW_GROUP_SIZE 1000);
        SET manylane.memory = '40MB'"
    );
    let sql = format!(
        "SELECT max(n), max(length(long)), count(DISTINCT before) FROM (
        SELECT long, ntile(4) OVER w AS n, lag(kind) OVER w AS before FROM '{file}' WINDOW w AS (ORDER BY id))"
    );
    block_on(async || {
        let session = session(DeviceName::CPU);
        session.sql(&script).await.unwrap();
        assert_eq!(text(&session, &sql).await, "4 65 120");
        let plan = text(&session, &format!("EXPLAIN {sql}")).await;
        assert!(plan.contains("steps=[window("), "{plan}");
    });
}
