//! Semi-join reduction: a join's keys as a filter on an aggregate below it.

use manylane::DeviceName;

use crate::{block_on, checked, devices, session, text};

const TABLES: &str = "
    CREATE TABLE sales AS SELECT nullif(value % 3000, 7) AS item, 'shop ' || (value % 5) AS shop,
        value % 97 AS amount FROM range(40000);
    CREATE TABLE wanted AS SELECT nullif(value % 20 * 7, 14) AS item, 'shop ' || (value % 7) AS shop,
        value AS least FROM range(60)";

const TOTALS: &str = "(SELECT item, shop, sum(amount) AS total FROM sales GROUP BY 1, 2) AS s";

#[test]
fn an_aggregate_makes_only_the_groups_that_a_join_keeps() {
    block_on(async || {
        for device in devices() {
            let session = session(device);
            session.sql(TABLES).await.unwrap();
            let join =
                |kind, on| format!("SELECT least, total FROM wanted AS w {kind} {TOTALS} ON {on}");
            let correlated = "SELECT least FROM wanted AS w \
                              WHERE least < (SELECT avg(amount) FROM sales WHERE item = w.item)";
            for (sql, is_reduced) in [
                (correlated.to_owned(), true),
                (join("JOIN", "w.item = s.item AND w.shop = s.shop"), true),
                (join("LEFT JOIN", "w.item = s.item"), true),
                (
                    join("JOIN", "w.item = s.item AND least % 2 = total % 2"),
                    true,
                ),
                (join("JOIN", "least + 600 = total"), false),
                (join("RIGHT JOIN", "w.item = s.item"), false),
                (join("FULL JOIN", "w.item = s.item"), false),
                (join("JOIN", "w.item IS NOT DISTINCT FROM s.item"), false),
            ] {
                assert!(!checked(&session, device, &sql).await.is_empty(), "{sql}");
                let plan = text(&session, &format!("EXPLAIN {sql}")).await;
                assert_eq!(plan.contains(" JoinKeysExec"), is_reduced, "{plan}");
            }
        }
    });
}

#[test]
fn no_reduction_takes_much_of_a_memory_limit() {
    block_on(async || {
        let session = session(DeviceName::CPU);
        session.sql(TABLES).await.unwrap();
        let many = "CREATE TABLE many AS SELECT value AS item FROM range(2000)";
        session.sql(many).await.unwrap();
        for (limit, is_reduced) in [("3MB", false), ("64MB", true)] {
            let sql = format!(
                "SET manylane.memory = '{limit}'; EXPLAIN SELECT total FROM many JOIN {TOTALS} USING (item)"
            );
            let plan = text(&session, &sql).await;
            assert_eq!(plan.contains(" JoinKeysExec"), is_reduced, "{plan}");
        }
    });
}
