//! Liveness analysis of a kernel's values, for the planner and the JIT.

use manylane_kernel::{Instruction, Kernel, Op, Type, Value};

/// For each value, the earlier one with the same bits, or itself. And for each such original, the position
/// of its last reader. The sink comes after all code.
pub(crate) fn lifetimes(kernel: &Kernel) -> (Vec<Value>, Vec<usize>) {
    let len = kernel.code().len();
    let mut original: Vec<Value> = Vec::with_capacity(len);
    let mut last_use = vec![0; len];
    for (value, Instruction { op, ty }) in kernel.code() {
        let relabels =
            |from: Type| from.is_integer() && ty.is_integer() && from.bits() == ty.bits();
        original.push(match op {
            Op::Bitcast(a) => original[a.index()],
            Op::Convert(a) if relabels(kernel.ty(a)) => original[a.index()],
            _ => value,
        });
        op.operands()
            .for_each(|a| last_use[original[a.index()].index()] = value.index());
    }
    for operand in kernel.sink().operands() {
        last_use[original[operand.index()].index()] = len;
    }
    (original, last_use)
}
