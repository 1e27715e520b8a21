use insta::assert_snapshot;

use crate::suite::{Rng, cases, edge_values, random_case};
use crate::{
    BinaryOp, Builder, ColumnBuf, CompareOp, MathFunction, Morsel, Op, Outcome, Scalar, Sink, Type,
    UnaryOp, reference,
};

#[test]
fn passes_keep_every_result() {
    for case in cases().into_iter().chain((0..300).map(random_case)) {
        let morsel = case.morsel(
            0,
            &[if case.name.starts_with("random") {
                300
            } else {
                2000
            }],
        );
        let want = reference::run_with(&case.kernel, &case.arguments, &case.tables, &morsel);
        for kernel in [case.kernel.optimize(), case.kernel.bind(&case.arguments)] {
            let mut got = reference::run_with(&kernel, &case.arguments, &case.tables, &morsel);
            // A kernel whose filters all fell away no longer reports the rows kept.
            if let (Outcome::Emitted(got), Outcome::Emitted(want)) = (&mut got, &want) {
                got.kept = got.kept.take().or(want.kept.clone());
            }
            assert!(
                got == want,
                "{}\n{}\nbecame\n{kernel}",
                case.name,
                case.kernel
            );
        }
    }
}

#[test]
fn division_by_any_constant_is_exact_and_divides_nothing() {
    let mut rng = Rng(1);
    for ty in Type::ALL.into_iter().filter(|ty| ty.is_integer()) {
        let mut values = edge_values(ty);
        values.extend((-128..128).map(|n| Scalar::int(ty, n)));
        if ty.bits() > 8 {
            values.extend((0..100).map(|_| Scalar::from_bits(ty, rng.bits() >> rng.below(64))));
        }
        let column = ColumnBuf::from_scalars(ty, &values);
        let morsel = Morsel::single(values.len(), vec![column.starting_at(0)]);
        for &divisor in values.iter().filter(|divisor| divisor.bits() != 0) {
            let mut b = Builder::new();
            let (x, y) = (b.column(ty), b.constant(divisor));
            let outputs = [BinaryOp::Div, BinaryOp::Rem].map(|op| b.binary(op, x, y));
            let kernel = b.finish(Sink::Emit(outputs.to_vec())).unwrap();
            let reduced = kernel.optimize();
            let divides = |op| matches!(op, Op::Binary(BinaryOp::Div | BinaryOp::Rem, ..));
            assert!(!reduced.code().any(|(_, i)| divides(i.op)), "{reduced}");
            let [got, want] = [&reduced, &kernel].map(|k| reference::run(k, &[], &morsel));
            assert!(got == want, "dividing by {divisor:?}:\n{reduced}");
        }
    }
}

#[test]
fn squares_are_multiplied_shared_and_known_not_to_be_negative() {
    let mut b = Builder::new();
    let x = b.column(Type::F64);
    let squares = [(); 2].map(|()| {
        let two = b.constant(2.0);
        b.math(MathFunction::Power, x, two)
    });
    let sum = b.binary(BinaryOp::Add, squares[0], squares[1]);
    let negative = b.compare_with(CompareOp::Lt, sum, 0);
    b.fail(negative);
    let root = b.unary(UnaryOp::Sqrt, sum);
    let _unused = b.math(MathFunction::Sin, root, root);
    assert_snapshot!(b.finish(Sink::Emit(vec![root])).unwrap().optimize(), @"
    v0: f64 = column 0
    v1: f64 = mul v0, v0
    v2: f64 = add v1, v1
    v3: f64 = sqrt v2
    emit v3
    ");
}

#[test]
fn a_root_compared_with_a_constant_is_never_taken() {
    let mut rng = Rng(2);
    for ty in [Type::F32, Type::F64] {
        let mut bounds = edge_values(ty);
        bounds.extend((0..200).map(|_| Scalar::from_bits(ty, rng.bits())));
        for bound in bounds {
            let square = Scalar::float(ty, bound.as_float().powi(2)).bits();
            let near = (-4..=4).map(|step| Scalar::from_bits(ty, square.wrapping_add_signed(step)));
            let values: Vec<_> = near.chain(edge_values(ty)).collect();
            let column = ColumnBuf::from_scalars(ty, &values);
            let morsel = Morsel::single(values.len(), vec![column.starting_at(0)]);

            let mut b = Builder::new();
            let (x, c) = (b.column(ty), b.constant(bound));
            let size = b.unary(UnaryOp::Abs, x);
            let root = b.unary(UnaryOp::Sqrt, size);
            let tests = [CompareOp::Lt, CompareOp::Le]
                .map(|op| [b.compare(op, root, c), b.compare(op, c, root)]);
            let kernel = b.finish(Sink::Emit(tests.concat())).unwrap();
            let reduced = kernel.optimize();
            let [got, want] = [&reduced, &kernel].map(|k| reference::run(k, &[], &morsel));
            assert!(got == want, "comparing with {bound:?}:\n{reduced}");
            let is_root = |op| matches!(op, Op::Unary(UnaryOp::Sqrt, _));
            let takes_root = reduced.code().any(|(_, i)| is_root(i.op));
            assert!(!takes_root || !bound.as_float().is_finite(), "{reduced}");
        }
    }
}

#[test]
fn binding_folds_arguments_and_keeps_the_signature() {
    let mut b = Builder::new();
    let (x, factor, keep) = (
        b.column(Type::I32),
        b.argument(Type::I32),
        b.argument(Type::Bool),
    );
    b.filter(keep);
    let product = b.binary(BinaryOp::Mul, factor, x);
    let bound = b
        .finish(Sink::Emit(vec![product]))
        .unwrap()
        .bind(&[8_i32.into(), true.into()]);
    assert_eq!(bound.arguments(), [Type::I32, Type::Bool]);
    assert_snapshot!(bound, @"
    v0: i32 = column 0
    v1: i32 = 3
    v2: i32 = shl v0, v1
    emit v2
    ");
}
