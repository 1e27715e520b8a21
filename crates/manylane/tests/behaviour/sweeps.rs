//! Dates and decimals over ranges in which nothing fails, so that every row is compared.

use manylane_common::join;

use crate::{block_on, checked, devices, session, text};

/// Runs `items` as one projection of the view `t`, on every device.
fn check(view: &str, items: &[String]) {
    let items = items.iter().enumerate();
    let items = join(items.map(|(n, item)| format!("{item} AS c{n}")), ", ");
    block_on(async || {
        for device in devices() {
            let session = session(device);
            session
                .sql(&format!("CREATE TABLE t AS {view}"))
                .await
                .unwrap();
            let sql = format!("SELECT {items} FROM t");
            let plan = text(&session, &format!("EXPLAIN {sql}")).await;
            assert!(!plan.contains("not fused"), "{plan}");
            checked(&session, device, &sql).await;
        }
    });
}

/// From 1699 to 2241, at times that wander through the day, the month and the year.
#[test]
fn calendars_agree_with_datafusion() {
    for (unit, zone, per_second) in [
        ("Second", "None", 1),
        ("Microsecond", "Some(\"-03:30\")", 1_000_003),
    ] {
        let view = format!(
            "SELECT arrow_cast(value * 4275007 * {per_second}, 'Timestamp({unit}, {zone})') AS x,
             (value * 49)::INT::DATE AS day FROM range(-2000, 2000)"
        );
        let parts = "year isoyear quarter month week day doy dow isodow hour second epoch";
        let parts = parts
            .split(' ')
            .map(|part| format!("date_part('{part}', x)"));
        let starts = "minute hour day week month quarter year".split(' ');
        let spans = [
            "'13 months'",
            "'1 month -40 days 90 minutes'",
            "'1500 milliseconds'",
        ];
        let sums = spans.iter().flat_map(|span| {
            [
                format!("x + INTERVAL {span}"),
                format!("day - INTERVAL {span}"),
            ]
        });
        let bins = ["'7 hours'", "'5 months'"]
            .map(|span| format!("date_bin(INTERVAL {span}, x, TIMESTAMP '2001-01-30T12:00:00')"));
        let starts = starts.map(|field| format!("date_trunc('{field}', x)"));
        check(
            &view,
            &parts
                .chain(starts)
                .chain(sums)
                .chain(bins)
                .collect::<Vec<_>>(),
        );
    }
}

/// Every length of dividend meets every length of divisor, with both signs.
#[test]
fn long_decimals_agree_with_datafusion() {
    let digits = |length: &str, seed: &str| {
        let text = format!("translate(md5(({seed})::VARCHAR), 'abcdef0', '9999551')");
        format!("(left({text}, 1 + {length}) || '.5')::DECIMAL(38, 1)")
    };
    let view = format!(
        "SELECT {} * (value % 3 - 1) AS x, {} * (value % 2 * 2 - 1) AS y FROM range(3072)",
        digits("value / 96", "value"),
        digits("value / 3 % 32", "-value")
    );
    let items = [
        "TRY_CAST(x AS DECIMAL(18, 1)) / y",
        "round(x)",
        "floor(x)",
        "ceil(y)",
        "round(x, -7)",
        "x % y",
        "x::DOUBLE",
        "TRY_CAST(x AS DECIMAL(25, 0))",
        "TRY_CAST(y::DOUBLE AS DECIMAL(30, 3))",
        "x - y",
        "x < y",
    ];
    check(&view, &items.map(str::to_owned));
}
