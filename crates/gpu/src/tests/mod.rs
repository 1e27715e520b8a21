//! Tests of the whole crate, and what they share. [`testing`](crate::testing) says what is left out
//! on a machine without drivers, and how to insist on it.

mod capabilities;
mod cuda_driver;
mod disk_cache;
mod fake_cuda;
mod loading;
mod memory;
mod morsels;
mod nvrtc;
mod oclgrind;
mod ordered;
mod programs;
mod source;
mod suite;
mod vectors;

use std::sync::{Arc, LazyLock};

use manylane_kernel::suite::{Case, Rng, cases};
use manylane_kernel::{
    BinaryOp, Builder, Column, ColumnBuf, CompareOp, Device, Kernel, Morsel, Outcome, RunStats,
    Scalar, Sink, Type, reference,
};

use crate::testing::present;
use crate::{Accelerator, Api, Capabilities, DiskCache};

static CASES: LazyLock<Vec<Case>> = LazyLock::new(cases);

/// The suite's case of this name.
fn case(name: &str) -> &'static Case {
    let found = CASES.iter().find(|case| case.name == name);
    found.unwrap_or_else(|| panic!("the suite has no case `{name}`"))
}

#[track_caller]
fn check(case: &Case, device: &dyn Device) {
    if let Err(error) = case.check(device) {
        panic!("{} on {device:?}: {error}", case.name);
    }
}

/// Runs a kernel without arguments, and checks its outcome against the reference.
#[track_caller]
fn run(device: &dyn Device, kernel: &Kernel, morsel: &Morsel<'_>) -> (Outcome, RunStats) {
    let mut runner = device.compile(kernel).unwrap().start(&[]).unwrap();
    let mut stats = RunStats::default();
    let outcome = runner.run(morsel, &mut stats).unwrap();
    // `assert_eq!` would print millions of rows.
    assert!(
        outcome == reference::run(kernel, &[], morsel),
        "{device:?} is wrong on\n{kernel}"
    );
    (outcome, stats)
}

/// The first OpenCL device, opened afresh and with less than it has.
fn lesser_device(reduce: impl FnOnce(&mut Capabilities)) -> Option<Arc<dyn Accelerator>> {
    let opened = crate::open_without_self_test(Api::OpenCl, 0, &DiskCache::usual(), reduce);
    present("opencl", opened)
}

/// A kernel that emits its one column.
fn identity(ty: Type) -> Kernel {
    let mut b = Builder::new();
    let x = b.column(ty);
    b.finish(Sink::Emit(vec![x])).unwrap()
}

fn morsel_of(values: &[i32]) -> Morsel<'_> {
    Morsel::single(values.len(), vec![Column::of(values)])
}

/// A kernel of at least this many instructions. They form one chain, which is what drives a
/// compiler's recursion deepest.
fn long_case(instructions: usize) -> Case {
    const ROWS: usize = 600;
    let (mut b, mut rng) = (Builder::new(), Rng(1));
    let (mut int, mut float) = (b.column(Type::I64), b.column(Type::F64));
    let (x, y) = (int, float);
    while b.instructions() < instructions {
        int = b.binary_with(BinaryOp::Mul, int, (rng.bits() | 1).into());
        int = b.binary(rng.pick(&[BinaryOp::Add, BinaryOp::Xor]), int, x);
        let term = b.convert(int, Type::F64);
        let sum = b.fma(float, y, term);
        let smaller = b.compare(CompareOp::Lt, sum, float);
        float = b.select(smaller, term, sum);
        let next = b.binary(BinaryOp::Sub, int, x);
        int = b.select(smaller, int, next);
    }
    let columns = [Type::I64, Type::F64].map(|ty| {
        let values: Vec<Scalar> = (0..ROWS).map(|_| rng.scalar(ty)).collect();
        ColumnBuf::from_scalars(ty, &values)
    });
    Case {
        name: format!("a chain of {instructions} instructions"),
        kernel: b.finish(Sink::Emit(vec![int, float])).unwrap(),
        arguments: Vec::new(),
        tables: Vec::new(),
        columns: columns.to_vec(),
        lists: Vec::new(),
        rows: ROWS,
    }
}
