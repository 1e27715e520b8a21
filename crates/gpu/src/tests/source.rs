//! Snapshots of the printed source, one for each sink. Between them they show both preludes.

use manylane_kernel::{BinaryOp, Builder, CompareOp, ReduceOp, Reduction, Sink, Type, UnaryOp};

use crate::{Api, source};

#[test]
fn an_emitting_kernel_in_opencl() {
    let mut b = Builder::new();
    let (price, quantity, valid) = (
        b.column(Type::F32),
        b.column(Type::I32),
        b.column(Type::Bool),
    );
    let (limit, per_box) = (b.argument(Type::F32), b.argument(Type::I32));
    let cheap = b.compare(CompareOp::Lt, price, limit);
    let keep = b.and(valid, cheap);
    b.filter(keep);
    let by_zero = b.compare_with(CompareOp::Eq, per_box, 0);
    b.fail(by_zero);
    let boxes = b.binary(BinaryOp::Div, quantity, per_box);
    let rate = b.constant(0.1_f32);
    let tax = b.binary(BinaryOp::Mul, price, rate);
    let kernel = b.finish(Sink::Emit(vec![cheap, boxes, tax])).unwrap();
    insta::assert_snapshot!(source(&kernel, Api::OpenCl));
}

#[test]
fn a_reducing_kernel_in_cuda() {
    let mut b = Builder::new();
    let (x, id, mask) = (
        b.column(Type::F64),
        b.column(Type::I16),
        b.column(Type::Bool),
    );
    let square = b.binary(BinaryOp::Mul, x, x);
    let reductions = vec![
        Reduction::count(mask),
        Reduction {
            op: ReduceOp::Sum,
            value: square,
            mask,
        },
        Reduction {
            op: ReduceOp::Max,
            value: b.unary(UnaryOp::Abs, x),
            mask,
        },
        Reduction {
            op: ReduceOp::Min,
            value: id,
            mask,
        },
    ];
    let kernel = b.finish(Sink::Reduce(reductions)).unwrap();
    insta::assert_snapshot!(source(&kernel, Api::Cuda));
}
