//! Chooses the regions of a kernel that the JIT compiles.
//!
//! A region ends at an operation that the generator lacks, and at a filter with so much work after it
//! that the tile may be worth compacting. Any other filter is only a mask within the loop.

use std::ops::Range;
use std::sync::Arc;

use manylane_kernel::{Kernel, Op, Sink, Type, Value};

use super::x86::{Routine, RoutineSpec, supports};
use super::{CompiledRegion, JitRegion};
use crate::isa::Width;
use crate::liveness::lifetimes;
use crate::{Cpu, JitMode, ops};

/// The [cost](ops::cost) after a filter from which it ends a region.
const COMPACTING_COST: f32 = 4.0;

/// One operation alone has no loads or stores to save.
const MIN_OPERATIONS: usize = 2;

/// Each region with its code, in order. There is no result if the system refuses generated code.
pub(crate) fn routines(kernel: &Arc<Kernel>, cpu: Cpu) -> Option<Vec<CompiledRegion>> {
    let (width, (original, last_use)) = (cpu.isa.width()?, lifetimes(kernel));
    let is_computed =
        |value: Value| !is_input(kernel.op(value)) && original[value.index()] == value;
    let cost = |value: Value| {
        f32::from(is_computed(value)) * ops::cost(kernel.op(value), kernel.ty(value))
    };
    let total_cost: f32 = kernel.code().map(|(value, _)| cost(value)).sum();
    let (mut ranges, mut start, mut cost_ahead) = (Vec::new(), 0, total_cost);
    for (value, instruction) in kernel.code() {
        cost_ahead -= cost(value);
        let compacts = matches!(instruction.op, Op::Filter(_)) && cost_ahead >= COMPACTING_COST;
        if compacts || !supports(width, kernel, instruction) {
            ranges.push(std::mem::replace(&mut start, value.index() + 1)..value.index());
        }
    }
    ranges.push(start..kernel.code().len());

    let least = if cpu.jit_mode == JitMode::Always {
        1
    } else {
        MIN_OPERATIONS
    };
    let first_each = kernel
        .code()
        .position(|(_, it)| matches!(it.op, Op::Each(_)));
    let mut routines = Vec::new();
    for range in ranges {
        let mut region = region(kernel, width, range);
        let computed: Vec<Value> = region
            .code()
            .map(|(v, _)| v)
            .filter(|&v| is_computed(v))
            .collect();
        if computed.len() + region.emitted.len() + region.totals.len() < least {
            continue;
        }
        let is_read_later = |value: &Value| last_use[value.index()] >= region.range.end;
        if !region.is_sink() {
            region.outputs = computed.iter().copied().filter(is_read_later).collect();
        }
        // The region that takes most of the time keeps memory busy meanwhile.
        let own_cost: f32 = computed.iter().map(|&value| cost(value)).sum();
        if 2.0 * own_cost > total_cost && first_each.is_none_or(|each| region.range.end <= each) {
            let columns = kernel
                .code()
                .filter(|(_, it)| matches!(it.op, Op::Column(_)));
            region.prefetches = columns
                .filter(|(_, it)| it.ty != Type::Bool)
                .map(|(value, _)| value)
                .collect();
        }
        let routine = Routine::get(&RoutineSpec::Region(region.clone()))?;
        routines.push((region, routine));
    }
    Some(routines)
}

fn is_input(op: Op) -> bool {
    matches!(op, Op::Column(_) | Op::Constant(_))
}

/// The instructions in `range`, and the sink if they are the last and it can be in their loop.
fn region(kernel: &Arc<Kernel>, width: Width, range: Range<usize>) -> JitRegion {
    let operands = kernel.sink().operands();
    let has = |ty| operands.iter().any(|&operand| kernel.ty(operand) == ty);
    let reaches_sink = range.end == kernel.code().len() && !kernel.repeats() && !has(Type::F32);
    let (emitted, totals) = match kernel.sink().clone() {
        Sink::Emit(values) if reaches_sink && !kernel.filters() && !has(Type::Bool) => {
            (values, Vec::new())
        }
        Sink::Reduce(reductions) if reaches_sink => (Vec::new(), reductions),
        _ => Default::default(),
    };
    let mut region = JitRegion {
        width,
        kernel: kernel.clone(),
        range,
        inputs: Vec::new(),
        outputs: Vec::new(),
        prefetches: Vec::new(),
        emitted,
        totals,
    };
    let read = region
        .code()
        .flat_map(|(_, instruction)| instruction.op.operands());
    let read = read.chain(operands.into_iter().filter(|_| region.is_sink()));
    let is_outside = |value: &Value| match kernel.op(*value) {
        Op::Column(_) => true,
        op => !is_input(op) && value.index() < region.range.start,
    };
    let mut inputs: Vec<Value> = read.filter(is_outside).collect();
    inputs.sort();
    inputs.dedup();
    region.inputs = inputs;
    region
}
