//! OpenTSDB's aggregators, as SQL.
//!
//! Each row has a float `v`, and may have an integer `i`, which is NULL unless the value is one. Where order matters,
//! it has a `place`. The result has the same `v` and `i`.

use std::sync::LazyLock;

use crate::{Error, Result};

/// What merges the values of a bucket, or those that several series have at one time.
#[derive(Clone, Copy, Debug)]
pub struct Aggregator {
    /// OpenTSDB's.
    pub name: &'static str,
    pub(super) kind: AggregatorKind,
    pub(super) interpolation: Interpolation,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum AggregatorKind {
    /// It merges nothing.
    None,
    Sum,
    Average,
    Least,
    Greatest,
    Count,
    Deviation,
    Squares,
    Product,
    First,
    Last,
    Difference,
    Median,
    /// In thousandths, with the method for integers as Hyndman and Fan number them. Floats always have method 6.
    Percentile(u32, u32),
}

/// What a series gives between two of its points.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Interpolation {
    Linear,
    Zero,
    Previous,
    Nothing,
}

static ALL: LazyLock<Vec<Aggregator>> = LazyLock::new(|| {
    use {AggregatorKind as K, Interpolation as I};
    // An interpolated zero would add nothing to a sum.
    let plain = [
        ("none", K::None, I::Nothing),
        ("sum", K::Sum, I::Linear),
        ("zimsum", K::Sum, I::Nothing),
        ("pfsum", K::Sum, I::Previous),
        ("avg", K::Average, I::Linear),
        ("min", K::Least, I::Linear),
        ("mimmin", K::Least, I::Nothing),
        ("max", K::Greatest, I::Linear),
        ("mimmax", K::Greatest, I::Nothing),
        ("count", K::Count, I::Zero),
        ("dev", K::Deviation, I::Linear),
        ("squareSum", K::Squares, I::Nothing),
        ("mult", K::Product, I::Linear),
        ("first", K::First, I::Zero),
        ("last", K::Last, I::Zero),
        ("diff", K::Difference, I::Linear),
        ("median", K::Median, I::Linear),
    ];
    let percentiles = [
        (50, 500),
        (75, 750),
        (90, 900),
        (95, 950),
        (99, 990),
        (999, 999),
    ]
    .into_iter()
    .flat_map(|(digits, share)| {
        let names = [
            (format!("p{digits}"), 6),
            (format!("ep{digits}r3"), 3),
            (format!("ep{digits}r7"), 7),
        ];
        names.map(|(name, method)| (&*name.leak(), K::Percentile(share, method), I::Linear))
    });
    plain
        .into_iter()
        .chain(percentiles)
        .map(|(name, kind, interpolation)| Aggregator {
            name,
            kind,
            interpolation,
        })
        .collect()
});

impl Aggregator {
    /// Every one.
    pub fn all() -> &'static [Self] {
        &ALL
    }

    /// # Errors
    /// If none has that name.
    pub fn named(name: &str) -> Result<Self> {
        let found = ALL.iter().find(|aggregator| aggregator.name == name);
        found
            .copied()
            .ok_or_else(|| Error::Invalid(format!("No such aggregation function: {name}")))
    }

    /// A query of `keys`, `v`, and `i` if `has_integers`, with one row for those of `input` that have the same keys.
    ///
    /// Where an integer is too large, `i` is NULL or lacks that term. So the reader must take `v` where the two disagree.
    pub(super) fn merge(self, input: &str, keys: &str, has_integers: bool) -> String {
        let values = &["v", "i"][..1 + usize::from(has_integers)];
        let numbered = |order: Option<&str>| {
            let window = |value| format!("PARTITION BY {keys} ORDER BY {}", order.unwrap_or(value));
            let number = |value: &&'static str| {
                format!(
                    "CAST(row_number() OVER ({}) AS BIGINT) AS {value}_nth, ",
                    window(value)
                )
            };
            format!(
                "SELECT *, {}count(*) OVER ({} ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING) AS total FROM ({input})",
                values.iter().map(number).collect::<String>(),
                window("v")
            )
        };
        let input = match self.kind {
            AggregatorKind::First | AggregatorKind::Last | AggregatorKind::Difference => {
                numbered(Some("place"))
            }
            // Interpolated integers are cut short, which may change their order.
            AggregatorKind::Median | AggregatorKind::Percentile(..) => numbered(None),
            _ => input.to_owned(),
        };
        let integer = match has_integers {
            true => format!(
                ", CASE WHEN count(i) = count(*) THEN {} END AS i",
                self.of_integers()
            ),
            false => String::new(),
        };
        format!(
            "SELECT {keys}, {} AS v{integer} FROM ({input}) GROUP BY {keys}",
            self.of_floats()
        )
    }

    fn of_floats(self) -> String {
        match self.kind {
            AggregatorKind::Average => "avg(v)".to_owned(),
            AggregatorKind::Sum => "sum(v)".to_owned(),
            AggregatorKind::Squares => "sum(v * v)".to_owned(),
            AggregatorKind::Difference => format!("{} - {}", nth("v", "total"), nth("v", "1")),
            AggregatorKind::Count => "CAST(count(*) AS DOUBLE)".to_owned(),
            AggregatorKind::Deviation => "stddev_pop(v)".to_owned(),
            AggregatorKind::Product => "array_product(array_agg(v))".to_owned(),
            AggregatorKind::Percentile(share, _) => {
                let [low, high] = neighbours("v", share, 6);
                format!("{low} + {} * ({high} - {low})", fraction(share, 6))
            }
            _ => self.of_either("v"),
        }
    }

    fn of_integers(self) -> String {
        let sum = |terms| format!("TRY_CAST(sum(CAST({terms} AS DECIMAL(19, 0))) AS BIGINT)");
        match self.kind {
            AggregatorKind::Sum => sum("i"),
            AggregatorKind::Average => format!("{} / count(*)", sum("i")),
            AggregatorKind::Squares => {
                sum("CASE WHEN i BETWEEN -3037000499 AND 3037000499 THEN i * i END")
            }
            AggregatorKind::Difference => {
                let (last, first) = (nth("i", "total"), nth("i", "1"));
                format!("TRY_CAST(CAST({last} AS DECIMAL(19, 0)) - {first} AS BIGINT)")
            }
            AggregatorKind::Count => "count(*)".to_owned(),
            // A whole deviation may have been computed a little short.
            AggregatorKind::Deviation => {
                "TRY_CAST(trunc(stddev_pop(CAST(i AS DOUBLE)) * 1.000000000000004) AS BIGINT)"
                    .to_owned()
            }
            AggregatorKind::Product => {
                let product = "array_product(array_agg(CAST(i AS DOUBLE)))";
                format!(
                    "CASE WHEN count(*) = 1 THEN max(i) WHEN abs({product}) < 9007199254740992 THEN TRY_CAST({product} AS BIGINT) END"
                )
            }
            AggregatorKind::Percentile(share, method) => {
                let ([low, high], fraction) =
                    (neighbours("i", share, method), fraction(share, method));
                let estimate = format!(
                    "TRY_CAST(trunc({low} + {fraction} * (CAST({high} AS DOUBLE) - {low})) AS BIGINT)"
                );
                format!("CASE WHEN {fraction} = 0 OR {low} = {high} THEN {low} ELSE {estimate} END")
            }
            _ => self.of_either("i"),
        }
    }

    fn of_either(self, value: &str) -> String {
        match self.kind {
            AggregatorKind::Least => format!("min({value})"),
            AggregatorKind::First => nth(value, "1"),
            AggregatorKind::Last => nth(value, "total"),
            AggregatorKind::Median => nth(value, "total / 2 + 1"),
            _ => format!("max({value})"),
        }
    }
}

fn nth(value: &str, position: &str) -> String {
    format!("max(CASE WHEN {value}_nth = {position} THEN {value} END)")
}

/// Where a percentile lies among `total` values, in thousandths, with the first at 1,000.
fn position(share: u32, method: u32) -> String {
    let position = match method {
        // The nearest, and of two the even one.
        3 => format!("({share} * total + 499 + {share} * total / 1000 % 2) / 1000 * 1000"),
        7 => format!("1000 + {share} * (total - 1)"),
        _ => format!("{share} * (total + 1)"),
    };
    format!("least(greatest({position}, 1000), 1000 * total)")
}

fn neighbours(value: &str, share: u32, method: u32) -> [String; 2] {
    [0, 999].map(|up| {
        nth(
            value,
            &format!("({} + {up}) / 1000", position(share, method)),
        )
    })
}

fn fraction(share: u32, method: u32) -> String {
    format!("(max({} % 1000) / 1e3)", position(share, method))
}
