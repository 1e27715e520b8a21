//! Random groups, joins and top-k sorts over the table of edge values.

use manylane_common::join;
use manylane_kernel::suite::Rng;

use crate::expressions::Generator;

/// Keys with few values, so that rows meet, and with many.
fn key(g: &mut Generator, table: &str) -> String {
    let column = g.rng.pick(&[
        "bool", "i8", "u8", "i16", "i32", "i64", "u64", "f32", "f64", "day", "time", "dec", "big",
        "str", "str", "dict",
    ]);
    format!("{table}{column}_{}", g.rng.pick(&["a", "b", "c"]))
}

/// Terms that are as long as they can be without their sum overflowing. `#` stands for a column's letter.
pub const LONG_TERMS: [&str; 3] = [
    "i64_# / 2048",
    "u64_# / 2048",
    "TRY_CAST(big_# AS DECIMAL(34, 6))",
];

fn aggregate(g: &mut Generator) -> String {
    let side = g.rng.pick(&["a", "b", "c"]);
    let call = match g.rng.below(8) {
        0 => "count(*)".to_owned(),
        1 => format!(
            "count({}{})",
            g.rng.pick(&["", "DISTINCT "]),
            key(g, "").replace('f', "i")
        ),
        2 => format!("bool_{}({})", g.rng.pick(&["and", "or"]), g.condition(1)),
        3 => {
            let function = g.rng.pick(&["sum(", "avg(", "sum(DISTINCT "]);
            format!("{function}{}_{side})", g.rng.pick(&["i16", "u8", "dec"]))
        }
        4 => format!("sum({})", g.rng.pick(&LONG_TERMS).replace('#', side)),
        _ => {
            let ty = g.any_type();
            format!("{}({})", g.rng.pick(&["min", "max"]), g.expr(&ty, 1))
        }
    };
    format!(
        "{call}{}",
        g.rng
            .pick(&["", "", " FILTER (WHERE bool_b)", " FILTER (WHERE id < 700)"])
    )
}

pub fn groups(g: &mut Generator) -> String {
    let keys: Vec<String> = (0..g.rng.below(4))
        .map(|_| match g.rng.below(5) {
            0 => g.text(),
            1 => {
                let ty = g.any_type();
                g.expr(&ty, 1)
            }
            _ => key(g, ""),
        })
        .collect();
    let calls: Vec<String> = (0..1 + g.rng.below(4)).map(|_| aggregate(g)).collect();
    let items = keys.iter().chain(&calls).enumerate();
    let items = join(items.map(|(n, item)| format!("{item} AS c{n}")), ", ");
    let by = if keys.is_empty() { "" } else { "GROUP BY" };
    format!(
        "SELECT {items} FROM t WHERE id % 7 > 0 {by} {}",
        join(1..=keys.len(), ", ")
    )
}

/// Some rows of the table. Either side of a join may be the smaller, or be empty.
fn side(rng: &mut Rng) -> String {
    let (modulus, limit) = (
        rng.pick(&[3, 5, 11]),
        rng.pick(&[0, 2, 200, 1500, 1500, 1500]),
    );
    let source = rng.pick(&["t", "t", "(SELECT * FROM t LIMIT 600)"]);
    format!("(SELECT * FROM {source} WHERE id % {modulus} = 1 AND id - id / 2 * 2 + id < {limit})")
}

/// Equal keys of `l` and `r`, and perhaps a residual condition.
fn condition(g: &mut Generator, l: &str, r: &str) -> String {
    let equal = g.rng.pick(&["=", "=", "=", "IS NOT DISTINCT FROM"]);
    let mut terms: Vec<String> = (0..1 + g.rng.below(5) / 3)
        .map(|_| match g.rng.below(3) {
            0 => format!("({l}.id % 40 {equal} {r}.i8_b)"),
            _ => {
                let key = key(g, "");
                let other = format!("{}{}", &key[..key.len() - 1], g.rng.pick(&["a", "b", "c"]));
                format!("({l}.{key} {equal} {r}.{})", g.rng.pick(&[&key, &other]))
            }
        })
        .collect();
    let residuals = [
        format!("{l}.i16_b < {r}.i16_c"),
        format!("({l}.bool_b OR {r}.str_b LIKE '%a%')"),
        format!("{l}.dec_a + {r}.dec_b > 0"),
    ];
    terms.extend(residuals.get(g.rng.below(6)).cloned());
    join(terms, " AND ")
}

pub fn joins(g: &mut Generator) -> String {
    let (l, r, on) = (side(&mut g.rng), side(&mut g.rng), condition(g, "l", "r"));
    let (kept, not) = (key(g, "l."), g.rng.pick(&["", "NOT "]));
    let exists = format!("{not}EXISTS (SELECT 1 FROM {r} r WHERE {on})");
    let kinds = ["", "", "LEFT", "RIGHT", "FULL"];
    let from = format!("{l} l {} JOIN {r} r ON {on}", g.rng.pick(&kinds));
    match g.rng.below(9) {
        0 | 1 => format!("SELECT l.id, {kept} FROM {l} l WHERE {exists}"),
        2 => format!("SELECT l.id, {kept} FROM {l} l WHERE l.bool_c OR {exists}"),
        3 => {
            let key = key(g, "");
            format!("SELECT l.id FROM {l} l WHERE {key} {not}IN (SELECT {key} FROM {r} r)")
        }
        4 => {
            let (kind, third, on) = (g.rng.pick(&kinds), side(&mut g.rng), condition(g, "r", "s"));
            let third = format!("{kind} JOIN {third} s ON {on} AND r.id % 9 = s.id % 9");
            format!("SELECT l.id AS a, r.id AS b, s.id AS c, s.str_c FROM {from} {third}")
        }
        5 => format!(
            "SELECT {kept} AS a, {} AS b, count(*), sum(r.dec_b), max(l.id) FROM {from} GROUP BY 1, 2",
            key(g, "r.")
        ),
        _ => format!(
            "SELECT l.id AS a, r.id AS b, {kept} AS c, {} AS d, l.i32_b::BIGINT + r.i32_c AS e, \
             coalesce(r.str_b, 'none') < 'b' AS f FROM {from}",
            key(g, "r.")
        ),
    }
}

pub fn top(g: &mut Generator) -> String {
    let key = key(g, "").replace("str", "dec").replace("dict", "big");
    let order = g.rng.pick(&["", "DESC", "NULLS FIRST", "DESC NULLS LAST"]);
    let (limit, offset) = (
        g.rng.pick(&[1, 3, 40, 400, 2000]),
        g.rng.pick(&[0, 0, 5, 1499]),
    );
    format!(
        "SELECT id, {key}, str_b FROM t ORDER BY {key} {order}, id LIMIT {limit} OFFSET {offset}"
    )
}
