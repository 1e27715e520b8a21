//! Random SQL expressions, and a table of edge values for them to read.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayData, Decimal128Array, RecordBatch, StringArray, make_array};
use datafusion::arrow::buffer::{Buffer, NullBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Decimal128Type, DecimalType, TimeUnit};
use datafusion::datasource::MemTable;
use manylane_common::join;
use manylane_kernel::suite::{Rng, edge_values};
use manylane_kernel::{ColumnBuf, Scalar, Type};
use manylane_lower::kernel_type;

pub const ROWS: usize = 1500;

/// A type, the prefix of its columns' names, and its name in SQL.
pub type SqlType = (DataType, &'static str, &'static str);

const BOOL: SqlType = (DataType::Boolean, "bool", "BOOLEAN");
const I64: SqlType = (DataType::Int64, "i64", "BIGINT");
const F64: SqlType = (DataType::Float64, "f64", "DOUBLE");
const DATE: SqlType = (DataType::Date32, "day", "DATE");
const TIME: SqlType = (
    DataType::Timestamp(TimeUnit::Nanosecond, None),
    "time",
    "TIMESTAMP(9)",
);
const MICROS: SqlType = (
    DataType::Timestamp(TimeUnit::Microsecond, None),
    "micros",
    "TIMESTAMP(6)",
);
const DECIMAL: SqlType = (DataType::Decimal128(12, 2), "dec", "DECIMAL(12, 2)");
const BIG: SqlType = (DataType::Decimal128(38, 6), "big", "DECIMAL(38, 6)");
const TYPES: [SqlType; 16] = [
    BOOL,
    (DataType::Int8, "i8", "TINYINT"),
    (DataType::Int16, "i16", "SMALLINT"),
    (DataType::Int32, "i32", "INT"),
    I64,
    (DataType::UInt8, "u8", "TINYINT UNSIGNED"),
    (DataType::UInt16, "u16", "SMALLINT UNSIGNED"),
    (DataType::UInt32, "u32", "INT UNSIGNED"),
    (DataType::UInt64, "u64", "BIGINT UNSIGNED"),
    (DataType::Float32, "f32", "REAL"),
    F64,
    DECIMAL,
    BIG,
    DATE,
    TIME,
    MICROS,
];

const WORDS: [&str; 8] = [
    "",
    "a",
    "b",
    " Ab ",
    "é%",
    "twelve bytes",
    "thirteen bytes",
    "thirteen bytez",
];

/// The digits of a decimal with at most `precision` of them, and often just so many.
fn digits(rng: &mut Rng, precision: u8) -> i128 {
    let any = 1 + rng.below(precision.into()) as u32;
    let bound = 10_i128.pow(rng.pick(&[1, 3, precision.into(), any]));
    let [low, high] = [(); 2].map(|()| rng.scalar(Type::U64).as_int());
    let size = match rng.below(8) {
        0 => bound - 1,
        1 => ((1 << rng.pick(&[31, 63, 64])) - rng.below(2) as i128) % bound,
        _ => ((high >> 1) << 64 | low) % bound,
    };
    size * rng.pick(&[1, -1])
}

/// An `id`, and three columns of each type. The first holds every edge value, the second NULLs
/// throughout, and the third NULLs only late, so that a pipeline changes its kernel as it runs.
pub fn table(rng: &mut Rng) -> Arc<MemTable> {
    let array = |ty: &DataType, values: &[Scalar], nulls| {
        let words = ColumnBuf::from_scalars(values[0].ty(), values).words;
        let data = ArrayData::builder(ty.clone())
            .len(ROWS)
            .add_buffer(Buffer::from_vec(words));
        make_array(data.nulls(Some(nulls)).build().unwrap())
    };
    let ids: Vec<Scalar> = (0..ROWS as i64).map(Scalar::from).collect();
    let mut columns = vec![(
        "id".to_owned(),
        array(&DataType::Int64, &ids, NullBuffer::new_valid(ROWS)),
    )];
    for (ty, prefix, _) in &TYPES {
        let stored = kernel_type(ty).unwrap();
        for (suffix, nulls_from) in [("a", ROWS), ("b", 0), ("c", ROWS - 300)] {
            let edges = edge_values(stored).into_iter().filter(|_| suffix == "a");
            let values = edges.chain(std::iter::repeat_with(|| rng.scalar(stored)));
            let values: Vec<Scalar> = values.take(ROWS).collect();
            let nulls = (0..ROWS)
                .map(|row| row < nulls_from || rng.below(5) > 0)
                .collect();
            let array = match *ty {
                DataType::Decimal128(precision, _) => {
                    // The third column is short at first, too.
                    let most = |row| {
                        if suffix == "c" && row < 1000 {
                            4
                        } else {
                            precision
                        }
                    };
                    let values = (0..ROWS).map(|row| digits(rng, most(row))).collect();
                    Arc::new(Decimal128Array::new(values, Some(nulls)).with_data_type(ty.clone()))
                }
                _ => array(ty, &values, nulls),
            };
            columns.push((format!("{prefix}_{suffix}"), array));
        }
    }
    let dictionary = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
    for (prefix, ty) in [("str", DataType::Utf8View), ("dict", dictionary)] {
        for (suffix, nulls_from) in [("a", ROWS), ("b", 0), ("c", ROWS - 300)] {
            let word = |row| (row < nulls_from || rng.below(5) > 0).then(|| rng.pick(&WORDS));
            let words: StringArray = (0..ROWS).map(word).collect();
            columns.push((format!("{prefix}_{suffix}"), cast(&words, &ty).unwrap()));
        }
    }
    let whole = RecordBatch::try_from_iter(columns).unwrap();
    let partitions = vec![vec![
        whole.slice(0, 515),
        whole.slice(515, 1),
        whole.slice(516, ROWS - 516),
    ]];
    Arc::new(MemTable::try_new(whole.schema(), partitions).unwrap())
}

pub struct Generator {
    pub rng: Rng,
    /// Whether expressions may fail on some rows. Otherwise they are guarded.
    pub may_fail: bool,
}

impl Generator {
    pub fn any_type(&mut self) -> SqlType {
        match self.rng.below(4) {
            0 => self.rng.pick(&[F64, F64, I64, BOOL]),
            _ => self.rng.pick(&TYPES),
        }
    }

    pub fn condition(&mut self, depth: usize) -> String {
        self.expr(&BOOL, depth)
    }

    pub fn expr(&mut self, ty: &SqlType, depth: usize) -> String {
        if depth == 0 {
            return self.column(ty);
        }
        let template = match self.rng.below(4) {
            0 => self.rng.pick(&[
                "CASE WHEN {p} THEN {x} ELSE {y} END",
                "CASE WHEN {p} THEN {y} WHEN {p} THEN {x} END",
                "CASE {o} WHEN {o} THEN {x} WHEN {k} THEN {y} ELSE {y} END",
                "coalesce({x}, {y}, {y})",
                "nullif({x}, {y})",
                "least({x}, {y})",
                "greatest({x}, {y}, {x})",
            ]),
            _ => self.template(&ty.0),
        };
        let (other, number) = (
            self.any_type(),
            self.rng.pick(&TYPES[usize::from(ty.0.is_decimal())..13]),
        );
        let mut sql = String::from("(");
        for (index, piece) in template.split(['{', '}']).enumerate() {
            let depth = self.rng.below(depth).max(self.rng.below(depth));
            sql += &match piece {
                text if index % 2 == 0 => text.to_owned(),
                "x" => self.expr(ty, depth),
                "y" if self.rng.below(2) == 0 => self.literal(ty),
                "y" => self.expr(ty, depth),
                "p" => self.condition(depth),
                "o" => self.expr(&other, depth),
                "k" => self.literal(&other),
                "n" => self.expr(&number, depth),
                "c" => self.time(ty, depth),
                "d" => self.time(&DATE, depth),
                "t" => {
                    let ty = self.rng.pick(&[TIME, MICROS]);
                    self.time(&ty, depth)
                }
                "m" => self.expr(&DECIMAL, depth),
                "s" => self.text(),
                "w" => format!("'{}'", self.rng.pick(&WORDS)),
                "part" => {
                    let parts = "year quarter month week day doy dow isodow isoyear hour minute \
                                 second millisecond microsecond";
                    format!("'{}'", self.rng.pick(&Vec::from_iter(parts.split(' '))))
                }
                "span" => format!(
                    "INTERVAL '{} {}'",
                    1 + self.rng.below(40),
                    self.rng
                        .pick(&["months", "days", "hours", "nanoseconds", "years"])
                ),
                "0" => format!("CAST(0 AS {})", ty.2),
                "divisor" => format!("CAST({} AS {})", 1 + self.rng.below(100), ty.2),
                "digits" => (self.rng.below(8) as i64 - 3).to_string(),
                "type" => ty.2.to_owned(),
                _ => self
                    .rng
                    .pick(&piece.split('|').collect::<Vec<_>>())
                    .to_owned(),
            };
        }
        sql + ")"
    }

    /// A date or a timestamp, which is within the calendar unless expressions may fail.
    fn time(&mut self, ty: &SqlType, depth: usize) -> String {
        let (time, name) = (self.expr(ty, depth), ty.2);
        match self.may_fail && self.rng.below(3) == 0 {
            true => time,
            false => format!("least(greatest({time}, '1720-01-01'::{name}), '2200-01-01'::{name})"),
        }
    }

    /// In braces: `c` is a [time](Self::time) of the wanted type, `x` and `y` have the wanted type, `p` is a condition, `o` and `k` share another
    /// type, `n` is a number, `m` a short decimal, `d` a date, `t` a timestamp and `s` a string. `y`
    /// may be a literal, and `k` and the string `w` are.
    fn template(&mut self, ty: &DataType) -> &'static str {
        let (safe, risky): (&[&str], &[&str]) = match ty {
            DataType::Boolean => (
                &[
                    "{o} {=|<>|<|<=|>|>=} {o}",
                    "{o} {=|<>|<|<=|>|>=} {k}",
                    "{p} {AND|OR} {p}",
                    "{p} {AND|OR} {y}",
                    "NOT {p}",
                    "{p} IS {TRUE|NOT TRUE|FALSE|NOT FALSE|UNKNOWN}",
                    "{o} IS {NULL|NOT NULL}",
                    "{o} IS {DISTINCT|NOT DISTINCT} FROM {o}",
                    "{o} {BETWEEN|NOT BETWEEN} {k} AND {o}",
                    "{o} {IN|NOT IN} ({k}, {k}, {k}, {k}, {k})",
                    "CAST({n} AS DOUBLE) <> 0",
                    "{s} {=|<>|<|LIKE|NOT LIKE} {w}",
                    "{s} {IN|NOT IN} ({w}, {w}, {w}, {w})",
                ],
                &["{p} {AND|OR} {p}"],
            ),
            DataType::Date32 => (
                &["CAST(TRY_CAST({t} AS TIMESTAMP) AS DATE)"],
                &["CAST({t} AS DATE)", "CAST({x} {+|-} {span} AS DATE)"],
            ),
            DataType::Timestamp(..) => (
                &[
                    "TRY_CAST({d} AS {type})",
                    "date_bin({span}, {c})",
                    "date_bin({span}, {c}, TIMESTAMP '1961-03-31T07:00:00')",
                    "date_trunc('{microsecond|second|hour|day}', {c})",
                ],
                &[
                    "CAST({d} AS {type})",
                    "{x} {+|-} {span}",
                    "date_trunc('{week|month|quarter|year}', {x})",
                ],
            ),
            DataType::Decimal128(..) => (
                &[
                    "TRY_CAST({n} AS {type})",
                    "TRY_CAST({m} {+|-|*} {m} AS {type})",
                    "TRY_CAST({m} * {m} * {m} AS {type})",
                    "TRY_CAST({m} {/|%} nullif({m}, 0) AS {type})",
                    "TRY_CAST({x} % nullif({y}, {0}) AS {type})",
                    "{-|abs}({x})",
                ],
                &["CAST({x} {+|-|*|/|%} {y} AS {type})", "CAST({n} AS {type})"],
            ),
            _ if ty.is_floating() => (
                &[
                    "{x} {+|-|*|%} {y}",
                    "{y} {+|-|*} {x}",
                    "{y} / nullif({x}, CAST(0 AS {type}))",
                    "-{x}",
                    "TRY_CAST({n} AS {type})",
                    "{abs|signum|floor|ceil|round|trunc}({x})",
                    "{round|trunc}({x}, {digits})",
                    // The math functions give DOUBLE, and these arguments are in their domains.
                    "TRY_CAST({radians|degrees|sign|exp|atan|tanh}({x}) AS {type})",
                    "CAST({ln|log2|log10|log}(nullif(abs({x}), 0)) AS {type})",
                    "CAST({sin|cos|tan}(nullif(abs({x}), CAST('inf' AS {type}))) AS {type})",
                    "CAST({asin|acos}(tanh({x})) AS {type})",
                    "CAST(atan2({x}, {y}) AS {type})",
                    "CAST(sqrt(abs({x})) AS {type})",
                    "TRY_CAST(power({x}, 2) AS {type})",
                    "TRY_CAST(power(abs({x}), abs({y})) AS {type})",
                ],
                &[
                    "CAST({sqrt|ln|log|sin|cos|tan|cot|asin|acos}({x}) AS {type})",
                    "CAST({power|log}({x}, {y}) AS {type})",
                    "{x} / {y}",
                    "CAST({n} AS {type})",
                ],
            ),
            _ => (
                &[
                    "{x} / CAST(2 AS {type}) + {y} / CAST(2 AS {type})",
                    "({x} % CAST(11 AS {type})) * ({y} % CAST(11 AS {type}))",
                    "TRY_CAST({x} / 4 - {y} / 4 AS {type})",
                    "{x} {&|#|>>} {y}",
                    "{x} | {y}",
                    "{x} {/|%} {divisor}",
                    "{x} % nullif({y}, {0})",
                    "TRY_CAST({n} AS {type})",
                    "TRY_CAST(date_part({part}, {t}) AS {type})",
                    "TRY_CAST(date_part({part}, {d}) AS {type})",
                ],
                &[
                    "CAST({x} {+|-|*|/|%|<<} {y} AS {type})",
                    "abs({x})",
                    "CAST({n} AS {type})",
                ],
            ),
        };
        let fails = self.may_fail && self.rng.below(3) == 0;
        self.rng.pick(if fails { risky } else { safe })
    }

    /// An expression on one column of strings.
    pub fn text(&mut self) -> String {
        let column = [
            self.rng.pick(&["str_", "dict_"]),
            self.rng.pick(&["a", "b", "c"]),
        ]
        .concat();
        let forms = [
            "#",
            "#",
            "lower(#)",
            "trim(#)",
            "substr(#, 2, 11)",
            "coalesce(#, 'a')",
        ];
        self.rng.pick(&forms).replace('#', &column)
    }

    fn column(&mut self, ty: &SqlType) -> String {
        format!("{}_{}", ty.1, self.rng.pick(&["a", "b", "c"]))
    }

    fn literal(&mut self, ty: &SqlType) -> String {
        let value = self.rng.scalar(kernel_type(&ty.0).unwrap());
        let text = match ty.0 {
            _ if self.rng.below(20) == 0 => "NULL".to_owned(),
            DataType::Boolean => (value.bits() == 1).to_string(),
            DataType::Date32 => (value.as_int() % 100_000).to_string(),
            DataType::Timestamp(..) => format!("'{}-01-01'", 1950 + self.rng.below(40)),
            DataType::Decimal128(precision, scale) => {
                let digits = digits(&mut self.rng, precision);
                format!(
                    "'{}'",
                    Decimal128Type::format_decimal(digits, precision, scale)
                )
            }
            _ if ty.0.is_floating() => format!("'{:e}'", value.as_float()),
            _ => format!("'{}'", value.as_int()),
        };
        format!("CAST({text} AS {})", ty.2)
    }

    /// `count` items for a `SELECT` list, each an expression passed through `wrap`.
    pub fn items(
        &mut self,
        count: usize,
        wrap: fn(&mut Rng, &DataType, String) -> String,
    ) -> String {
        let items = (0..count).map(|index| {
            let ty = self.any_type();
            let expr = self.expr(&ty, 3);
            format!("{} AS c{index}", wrap(&mut self.rng, &ty.0, expr))
        });
        join(items, ", ")
    }
}
