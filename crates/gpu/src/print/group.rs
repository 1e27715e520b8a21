//! The C of a grouping sink.
//!
//! Each work-group has a small table in local memory, which takes the groups that come first. Rows
//! that find no place there go straight to the table in `out`, as do the local groups at the end.
//! So the cost of a row grows by degrees with the number of groups.
//!
//! A slot is claimed one word at a time by compare-and-swap, so no lane waits for another.

use manylane_kernel::{Fold, Type, UnaryOp, Value};

use super::indent;
use super::operation::Operations;
use super::sink::SinkCode;
use crate::layout::{Layout, Slots};

/// Half of what OpenCL promises, so that several work-groups fit a compute unit.
const LOCAL_TABLE_WORDS: usize = 2048;

/// The slots that a key tries in each table. A half-empty one almost never needs more than 64.
const LOCAL_TRIES: usize = 4;
const GLOBAL_TRIES: usize = 64;

pub fn print(keys: &[Value], folds: &[Fold], layout: &Layout, ops: &mut Operations) -> SinkCode {
    let Slots { key_words, words } = Slots::of(keys, folds);
    let local_slots = 1 << (LOCAL_TABLE_WORDS / words).max(1).ilog2();
    ops.include(
        "slots",
        &format!(
            "enum {{ KEY_WORDS = {key_words}, SLOT_WORDS = {words}, LOCAL_SLOTS = {local_slots} }};\n\n"
        ),
    );
    ops.include_find();
    for (name, space, tries) in [
        ("local", "SHARED", LOCAL_TRIES),
        ("global", "GLOBAL", GLOBAL_TRIES),
    ] {
        define_table(name, space, tries, key_words, folds, ops);
    }
    let mut group: Vec<String> = keys.iter().map(|key| format!("{key} | TOP_BIT")).collect();
    let top_bits = keys.iter().enumerate();
    let top_bits = top_bits.map(|(place, key)| format!(" | {key} >> 63 << {place}"));
    group.push(format!("TOP_BIT{}", top_bits.collect::<String>()));
    for fold in folds {
        group.push(match *fold {
            Fold::Sum(a) | Fold::Max(a) => a.to_string(),
            Fold::WideSum(a) => format!("(u64){a}, (u64)({a} >> 63)"),
            Fold::FloatSum(a) => format!("f64_to_bits({a})"),
            Fold::Moments(a, counts) => {
                let a = ops.unary(UnaryOp::Canonical, Type::F64, &a.to_string());
                format!("(u64)({counts} != 0), ~f64_to_bits({a}), 0, 0")
            }
            Fold::PairMoments(x, y, counts) => {
                let [x, y] =
                    [x, y].map(|a| ops.unary(UnaryOp::Canonical, Type::F64, &a.to_string()));
                format!("(u64)({counts} != 0), ~f64_to_bits({x}), 0, 0, ~f64_to_bits({y}), 0, 0, 0")
            }
        });
    }
    let to_global = "!add_global((GLOBAL u64*)out, global_slots, group)";
    let each_word = "for (u32 word = 0; word < SLOT_WORDS; word++)";
    SinkCode {
        before_rows: vec![
            format!(
                "const u32 global_slots = (u32)PARAMETER({});",
                layout.sink_parameter
            ),
            "LOCAL u64 table[LOCAL_SLOTS * SLOT_WORDS];".into(),
            "for (u32 at = LANE; at < LOCAL_SLOTS * SLOT_WORDS; at += LANES) table[at] = 0;".into(),
            "BARRIER();".into(),
            "bool is_full = false;".into(),
        ],
        row_start: Vec::new(),
        row_end: vec![
            format!("const u64 group[SLOT_WORDS] = {{{}}};", group.join(", ")),
            format!("is_full = is_full || (!add_local(table, LOCAL_SLOTS, group) && {to_global});"),
        ],
        after_rows: indent(
            1,
            &[
                "BARRIER();".into(),
                "for (u32 slot = LANE; slot < LOCAL_SLOTS; slot += LANES) {".into(),
                "    u64 group[SLOT_WORDS];".into(),
                format!("    {each_word} group[word] = table[slot * SLOT_WORDS + word];"),
                format!("    is_full = is_full || (group[0] != 0 && {to_global});"),
                "}".into(),
                "if (is_full) atomic_add_u32(COUNTER, 1);".into(),
            ],
        ),
    }
}

/// Defines `add_{name}`, which merges a group into a table unless that has no room for it. OpenCL
/// 1.2 has no pointer that reaches both kinds of memory, so each gets its own functions.
fn define_table(
    name: &str,
    space: &str,
    tries: usize,
    key_words: usize,
    folds: &[Fold],
    ops: &mut Operations,
) {
    let has_floats = |fold: &Fold| {
        matches!(
            fold,
            Fold::FloatSum(_) | Fold::Moments(..) | Fold::PairMoments(..)
        )
    };
    let mut functions = include_str!("c/group.h").to_owned();
    if folds.iter().any(has_floats) {
        functions += include_str!("c/group_f64.h");
    }
    ops.include(name, &functions.replace('@', name).replace("SPACE", space));
    let mut body = vec![
        "u64 hash = 0;".to_owned(),
        "for (u32 word = 0; word < KEY_WORDS; word++) hash = mix(hash ^ group[word]);".to_owned(),
        format!("const u32 slot = claim_{name}(table, slots, {tries}, (u32)(hash >> 32), group);"),
        "if (slot == slots) return false;".to_owned(),
        format!("{space} u64* state = table + (u64)slot * SLOT_WORDS;"),
    ];
    let mut at = key_words;
    for fold in folds {
        body.push(format!(
            "fold_{}_{name}(state + {at}, group + {at});",
            fold.name()
        ));
        at += fold.words();
    }
    body.push("return true;".to_owned());
    let parameters = format!("{space} u64* table, u32 slots, const u64* group");
    ops.define(
        "INLINE bool",
        &format!("add_{name}"),
        &parameters,
        &indent(1, &body),
    );
}
