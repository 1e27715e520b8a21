//! Random kernels, which find what the fixed cases cannot: faults in how operations combine.

use super::Case;
use super::cases::CaseBuilder;
use crate::{BinaryOp, CompareOp, MathFunction, ReduceOp, Reduction, Sink, Type, UnaryOp, Value};

/// A kernel of about sixty random instructions over three random types, with its data.
pub fn random_case(seed: u64) -> Case {
    let mut case = CaseBuilder::new(seed);
    let types = [
        Type::Bool,
        case.rng.pick(&Type::ALL),
        case.rng.pick(&Type::ALL[1..]),
    ];
    let mut values: Vec<Value> = types.iter().map(|&ty| case.random(ty)).collect();
    for _ in 0..60 {
        let ty = case.rng.pick(&types);
        let [x, y, z] = [(); 3].map(|()| operand(&mut case, &values, ty));
        let condition = operand(&mut case, &values, Type::Bool);
        let CaseBuilder { b, rng, .. } = &mut case;
        let (unary, binary) = (rng.pick(&UnaryOp::ALL), rng.pick(&BinaryOp::ALL));
        let (compare, function) = (rng.pick(&CompareOp::ALL), rng.pick(&MathFunction::ALL));
        values.push(match rng.below(40) {
            0..6 if unary.accepts(ty) => b.unary(unary, x),
            6..20 if binary.accepts(ty) => b.binary(binary, x, y),
            20..26 if compare.accepts(ty) => b.compare(compare, x, y),
            26..30 => b.convert(x, rng.pick(&types)),
            30..32 if ty.is_float() => b.fma(x, y, z),
            32..35 if ty.is_float() && function.arity() == 1 => b.math(function, x, x),
            35 if b.as_constant(condition).is_none() => {
                b.filter(condition);
                continue;
            }
            36 => {
                let row = b.row_index();
                let row = b.binary_with(BinaryOp::Rem, row, 1_000);
                let unlucky = b.compare_with(CompareOp::Eq, row, rng.below(4_000) as i128);
                let fails = b.and(unlucky, condition);
                b.fail(fails);
                continue;
            }
            _ => b.select(condition, x, y),
        });
    }
    let results = &values[values.len() - 12..];
    let sink = if seed.is_multiple_of(3) {
        let reductions = results.iter().map(|&value| {
            let op = case
                .rng
                .pick(&[ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max]);
            let mask = operand(&mut case, &values, Type::Bool);
            match case.b.ty(value) {
                Type::Bool => Reduction::count(value),
                ty if op.accepts(ty) && (op != ReduceOp::Sum || ty.is_integer()) => {
                    Reduction { op, value, mask }
                }
                _ => Reduction::count(mask),
            }
        });
        Sink::Reduce(reductions.collect())
    } else {
        Sink::Emit(results.to_vec())
    };
    case.finish(format!("random kernel {seed}"), sink)
}

fn operand(case: &mut CaseBuilder, values: &[Value], ty: Type) -> Value {
    let scalar = case.rng.scalar(ty);
    match case.rng.below(10) {
        0 | 1 => case.b.constant(scalar),
        2 => case.argument(scalar),
        _ => {
            let recent = values
                .iter()
                .rev()
                .filter(|&&value| case.b.ty(value) == ty)
                .take(6);
            case.rng.pick(&recent.copied().collect::<Vec<_>>())
        }
    }
}
