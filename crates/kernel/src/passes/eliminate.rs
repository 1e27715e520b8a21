//! Removes instructions that repeat an earlier one, or whose result is never used.

use std::collections::HashMap;

use super::rewrite;
use crate::{Instruction, Kernel, Op, Value};

/// Effects are shared too: a row that passed a `Filter` or a `Fail` once passes it again.
pub(super) fn common_subexpressions(kernel: &Kernel) -> Kernel {
    let mut seen = HashMap::with_capacity(kernel.code.len());
    rewrite(kernel, |b, Instruction { op, ty }| {
        let key = match op {
            Op::Each(_) => return None,
            Op::Binary(op, x, y) if op.is_commutative() => Op::Binary(op, x.min(y), x.max(y)),
            _ => op,
        };
        Some(*seen.entry((key, ty)).or_insert_with(|| b.push(op, ty)))
    })
}

pub(super) fn dead_code(kernel: &Kernel) -> Kernel {
    let mut live = vec![false; kernel.code.len()];
    for operand in kernel.sink.operands() {
        live[operand.index()] = true;
    }
    for (value, Instruction { op, .. }) in kernel.code().rev() {
        if op.is_effect() || matches!(op, Op::Each(_)) || live[value.index()] {
            live[value.index()] = true;
            op.operands()
                .for_each(|operand| live[operand.index()] = true);
        }
    }
    let mut live = live.into_iter();
    // Only dead code refers to a dead value, so any stand-in will do.
    rewrite(kernel, |_, _| {
        (live.next() == Some(false)).then_some(Value(u32::MAX))
    })
}
