//! The C that a sink adds around a kernel's code.

use manylane_kernel::{BinaryOp, Kernel, ReduceOp, Reduction, Sink, Type, UnaryOp, Value};

use super::indent;
use super::literal::literal;
use super::operation::{Operations, from_bits, to_bits};
use crate::layout::{Layout, result_type};

/// A sink's statements, by where they go.
#[derive(Debug, Default)]
pub struct SinkCode {
    pub before_rows: Vec<String>,
    /// For every row, before its code.
    pub row_start: Vec<String>,
    /// For every row that is kept, after its code.
    pub row_end: Vec<String>,
    /// Indented already. Every lane reaches it, so it may hold barriers.
    pub after_rows: String,
}

pub fn print(kernel: &Kernel, layout: &Layout, operations: &mut Operations) -> SinkCode {
    match kernel.sink() {
        Sink::Group { keys, folds } => super::group::print(keys, folds, layout, operations),
        Sink::Emit(values) if kernel.repeats() => emit_repeated(values, layout, operations),
        Sink::Emit(values) => emit(kernel, values, layout, operations),
        Sink::Reduce(reductions) if reductions.is_empty() => SinkCode::default(),
        Sink::Reduce(reductions) => reduce(kernel, reductions, operations),
    }
}

/// Writes each row in its input position. The launcher moves the kept ones together.
fn emit(kernel: &Kernel, values: &[Value], layout: &Layout, ops: &mut Operations) -> SinkCode {
    let mut code = SinkCode::default();
    if kernel.filters() {
        let kept = format!("OUTPUT(u8, {})", layout.output_bytes);
        code.row_start
            .push(format!("{kept} = 0; // not kept so far"));
        code.row_end.push(format!("{kept} = 1;"));
    }
    for (&value, output) in values.iter().zip(&layout.outputs) {
        let (ty, value) = stored(output.ty, value, ops);
        code.row_end
            .push(format!("OUTPUT({ty}, {}) = {value};", output.before_bytes));
    }
    code
}

/// Counts each row's iterations if there is no room, and otherwise writes those that fit. The parameters
/// are the room, the stride of `out`, and the position of each row's first iteration.
fn emit_repeated(values: &[Value], layout: &Layout, ops: &mut Operations) -> SinkCode {
    let [room, stride, positions] = [0, 1, 2].map(|place| layout.sink_parameter + place);
    let count = "((GLOBAL u64*)out)[row]";
    let mut row_end = vec![
        format!("if (room == 0) {count}++;"),
        "if (position++ >= room) continue;".to_owned(),
    ];
    for (&value, output) in values.iter().zip(&layout.outputs) {
        let (ty, value) = stored(output.ty, value, ops);
        let column = format!("(GLOBAL {ty}*)(out + out_stride * {})", output.before_bytes);
        row_end.push(format!("({column})[position - 1] = {value};"));
    }
    SinkCode {
        before_rows: vec![format!(
            "const u64 room = PARAMETER({room}), out_stride = PARAMETER({stride});"
        )],
        row_start: vec![
            "u64 position = 0;".to_owned(),
            format!("if (room == 0) {count} = 0; else position = PARAMETER({positions} + row);"),
        ],
        row_end,
        after_rows: String::new(),
    }
}

/// The type and the expression that stand for `value` in `out`.
fn stored(ty: Type, value: Value, ops: &mut Operations) -> (Type, String) {
    match (ty, value.to_string()) {
        (Type::Bool, value) => (Type::U8, value),
        (ty, value) if ty.is_float() => (ty, ops.unary(UnaryOp::Canonical, ty, &value)),
        other => other,
    }
}

/// Folds each lane's rows, then each work-group's lanes. The launcher merges the work-groups, and
/// makes NaN canonical as it does so.
fn reduce(kernel: &Kernel, reductions: &[Reduction], ops: &mut Operations) -> SinkCode {
    let mut code = SinkCode::default();
    let mut after_rows = vec![
        format!("enum {{ REDUCTIONS = {} }};", reductions.len()),
        "u64 partial[REDUCTIONS];".into(),
    ];
    for (index, reduction @ &Reduction { op, value, mask }) in reductions.iter().enumerate() {
        let (total, ty) = (format!("total{index}"), result_type(kernel, reduction));
        let term = if op == ReduceOp::Count {
            "1".to_owned()
        } else {
            value.to_string()
        };
        let merged = ops.binary(op.merger(), ty, &total, &term);
        code.before_rows
            .push(format!("{ty} {total} = {};", literal(op.identity(ty))));
        code.row_end
            .push(format!("if ({mask}) {total} = {merged};"));
        after_rows.push(format!("partial[{index}] = {};", to_bits(ty, &total)));
    }
    define_merge(kernel, reductions, ops);
    code.after_rows = indent(1, &after_rows) + include_str!("c/fold.h");
    code
}

/// One function that merges the bits of any reduction's partial results. With it the fold is a
/// loop, and the number of barriers in the source, which compilers are slow with, stays fixed.
fn define_merge(kernel: &Kernel, reductions: &[Reduction], ops: &mut Operations) {
    let mut kinds: Vec<((BinaryOp, Type), String)> = Vec::new();
    for (index, reduction) in reductions.iter().enumerate() {
        let kind = (reduction.op.merger(), result_type(kernel, reduction));
        match kinds.iter_mut().find(|(known, _)| *known == kind) {
            Some((_, labels)) => *labels += &format!(" case {index}:"),
            None => kinds.push((kind, format!("case {index}:"))),
        }
    }
    let mut body = vec!["switch (reduction) {".to_owned()];
    for ((op, ty), labels) in kinds {
        let merged = ops.binary(op, ty, &from_bits(ty, "a"), &from_bits(ty, "b"));
        body.extend([labels, format!("    return {};", to_bits(ty, merged))]);
    }
    body.extend(["}".to_owned(), "return 0;".to_owned()]);
    ops.define(
        "INLINE u64",
        "merge",
        "u32 reduction, u64 a, u64 b",
        &indent(1, &body),
    );
}
