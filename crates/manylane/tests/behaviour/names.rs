//! Columns match in any letter case, a join by names merges its keys, and an unknown column gets a suggestion.

use crate::reading::{assert_has, outcome};

const TABLES: &str = r#"
    CREATE TABLE t AS FROM (VALUES (1, 2.5, 'x'), (2, 4.0, 'y')) AS v("ID", "Fare", "Größe");
    CREATE TABLE u AS FROM (VALUES (2, 7), (3, 8)) AS v("Id", n);
    CREATE TABLE low AS SELECT value AS id FROM range(4);
    CREATE TABLE twins AS SELECT 1 AS "Ab", 2 AS "aB", 3 AS c, 4 AS "C", {'firstName': 'Al'} AS "User";"#;

#[test]
fn a_name_without_quotes_matches_in_any_case() {
    for (sql, want) in [
        ("SELECT id, FARE, GRÖßE FROM t WHERE t.fare > 3", "2|4.0|y"),
        (
            "SELECT -fare AS fare FROM t WHERE fare > 0 ORDER BY fare",
            "-4.0\n-2.5",
        ),
        ("SELECT a.id, n FROM t a JOIN u b ON a.id = b.id", "2|7"),
        ("SELECT count(*) FROM t a JOIN t b USING (id)", "2"),
        // The inner `id` is the inner table's, although only the outer one has it in lower case.
        (
            "SELECT id FROM low WHERE id IN (SELECT id FROM u) ORDER BY id",
            "2\n3",
        ),
        (
            "SELECT id FROM t WHERE EXISTS (SELECT 1 FROM low WHERE id > fare)",
            "1",
        ),
        (
            "WITH t AS (SELECT id, fare AS \"Paid\" FROM t) SELECT max(paid) FROM (FROM t) GROUP BY id HAVING id = 1",
            "2.5",
        ),
        (
            "WITH RECURSIVE r AS (SELECT id FROM t UNION SELECT id + 1 FROM r WHERE id < 3) SELECT max(id) FROM r",
            "3",
        ),
        (
            "SELECT * EXCLUDE (größe) REPLACE (id * 10 AS id) FROM t ORDER BY fare LIMIT 1",
            "10|2.5",
        ),
        (
            "SELECT id FROM t UNION ALL SELECT id FROM u ORDER BY id DESC LIMIT 1",
            "3",
        ),
        (
            "SELECT sum(fare) OVER (PARTITION BY id) AS \"S\" FROM t QUALIFY s > 3",
            "4.0",
        ),
        ("SELECT t.id, FROM t ANTI JOIN u ON t.id = u.id", "1"),
        (
            "CREATE TEMP TABLE w AS FROM u; INSERT INTO w FROM u WHERE n = 7; SELECT sum(n) FROM w",
            "22",
        ),
        (
            "SHOW TABLES",
            "low|BASE TABLE\nt|BASE TABLE\ntwins|BASE TABLE\nu|BASE TABLE",
        ),
        ("SELECT C, \"C\", twins.user.firstname FROM twins", "3|4|Al"),
        (
            "INSERT INTO u (id, n) VALUES (5, 0); UPDATE u SET id = id + 1 WHERE id = 5; DELETE FROM u WHERE id < 6; FROM u",
            "6|0",
        ),
        (
            "CREATE VIEW v AS SELECT fare FROM t; SELECT min(fare) FROM v",
            "2.5",
        ),
    ] {
        let table = outcome(&[], &format!("{TABLES} {sql}")).0;
        assert_eq!(
            table
                .as_deref()
                .map(|table| table.split_once('\n').unwrap().1),
            Ok(want),
            "{sql}"
        );
    }
}

#[test]
fn the_key_of_a_join_by_names_is_one_column() {
    const SIDES: &str = "
        CREATE TABLE z AS FROM (VALUES (1, 'z1'), (2, 'z2')) AS v(k, p);
        CREATE TABLE a AS FROM (VALUES (2, 'a2'), (3, 'a3')) AS v(k, q);";
    for (sql, want) in [
        ("FROM z JOIN a USING (k) WHERE k > 0", "2|z2|a2"),
        (
            "FROM (SELECT DISTINCT(k), q FROM a) NATURAL JOIN (SELECT 3 k, 'a3' q)",
            "3|a3",
        ),
        (
            "FROM (FROM z UNION ALL FROM a) x NATURAL JOIN a WHERE k = 3",
            "3|a3|a3",
        ),
        (
            "FROM (SELECT k, count(*) FROM z GROUP BY k) NATURAL JOIN (SELECT k, max(q) FROM a GROUP BY k)",
            "2|1|a2",
        ),
        (
            "SELECT p, max(k) AS k FROM z LEFT JOIN a USING (k) GROUP BY p HAVING k > 1",
            "z2|2",
        ),
        ("FROM z LEFT JOIN a USING (k) WHERE k = 1", "1|z1|NULL"),
        ("FROM z NATURAL RIGHT JOIN a WHERE k = 3", "3|NULL|a3"),
        ("SELECT k FROM z RIGHT JOIN a USING (k) ORDER BY k", "2\n3"),
        (
            "SELECT k FROM z LEFT JOIN a USING (k) WHERE a.k IS NULL",
            "1",
        ),
        (
            "SELECT k, count(q) FROM z FULL JOIN a USING (k) GROUP BY k ORDER BY k",
            "1|0\n2|1\n3|1",
        ),
        (
            "SELECT * EXCLUDE (p) FROM (FROM z) FULL JOIN (FROM a) USING (k) ORDER BY k",
            "1|NULL\n2|a2\n3|a3",
        ),
        (
            "SELECT * EXCLUDE (k) REPLACE (k AS q) FROM z JOIN a USING (k)",
            "z2|2",
        ),
        (
            "SELECT k, b.q FROM z FULL JOIN a USING (k) JOIN a AS b USING (k) ORDER BY k",
            "2|a2\n3|a3",
        ),
        (
            "FROM z LEFT JOIN a USING (k) ANTI JOIN a AS b USING (k)",
            "1|z1|NULL",
        ),
        (
            "SELECT q FROM z RIGHT JOIN a USING (k) WHERE k IN (SELECT k + 2 FROM z)",
            "a3",
        ),
        (
            "SELECT q FROM z RIGHT JOIN a USING (k) WHERE EXISTS (FROM low WHERE id = k AND id > 2)",
            "a3",
        ),
    ] {
        let table = outcome(&[], &format!("{TABLES} {SIDES} {sql}")).0.unwrap();
        assert_eq!(table.split_once('\n').unwrap().1, want, "{sql}");
    }
}

#[test]
fn a_wrong_name_gets_a_suggestion() {
    for (sql, part) in [
        (
            "SELECT fares FROM t",
            "there is no column fares; did you mean \"Fare\"?",
        ),
        ("SELECT \"fare\" FROM t", "did you mean \"Fare\"?"),
        ("SELECT weight FROM t", "the columns are ID, Fare, Größe"),
        ("FROM t NATURAL JOIN low", "select \"id\" AS \"ID\""),
        ("FROM t UNION ALL BY NAME FROM u", "has \"ID\" and \"Id\""),
        (
            "SELECT id FROM t JOIN low ON t.id = low.id",
            "could be t.id or low.id",
        ),
        (
            "SELECT id FROM low JOIN low b USING (id), low c",
            "could be low.id or c.id",
        ),
        ("FROM low JOIN low b USING (weight)", "there is no column"),
        (
            "FROM (low FULL JOIN low b USING (id)) j",
            "write (SELECT * FROM ...) AS j",
        ),
        (
            "CREATE SCHEMA s; CREATE TABLE s.low AS FROM low; FROM s.low JOIN low USING (id)",
            "give one of them an alias",
        ),
        ("FROM t TABLESAMPLE (0 PERCENT)", "there is no TABLESAMPLE"),
        ("FROM t POSITIONAL JOIN u", "there is no POSITIONAL JOIN"),
        ("SELECT ab FROM twins", "ab could be \"Ab\" or \"aB\""),
    ] {
        assert_has(
            &outcome(&[], &format!("{TABLES} {sql}")).0.unwrap_err(),
            &[part],
        );
    }
}
