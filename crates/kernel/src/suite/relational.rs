//! The cases for what joins and groups are made of: tables, repeated rows and the grouping sink.

use super::Case;
use super::cases::CaseBuilder;
use crate::{
    BinaryOp, Bind, ColumnBuf, CompareOp, Fold, Index, ReduceOp, Reduction, Scalar, Sink, Table,
    Type, Value,
};

pub(super) fn quick_cases() -> [Case; 2] {
    [probes(), few_groups()]
}

fn few_groups() -> Case {
    let keys = [(3, 1), (2, 1 << 63)];
    groups("few groups, with sums of f64", &keys, true)
}

pub(super) fn cases() -> Vec<Case> {
    vec![
        lookups(),
        probes(),
        repeated("repeated rows", |case, values| {
            let is_even = case.b.binary_with(BinaryOp::And, values[1], 1);
            let is_even = case.b.convert(is_even, Type::Bool);
            Sink::Emit([values, &[is_even]].concat())
        }),
        repeated("repeated rows, reduced", |case, values| {
            let mask = case.b.constant(true);
            let op = ReduceOp::Sum;
            let sums = values.iter().map(|&value| Reduction { op, value, mask });
            Sink::Reduce(sums.chain([Reduction::count(mask)]).collect())
        }),
        repeated("repeated rows, grouped", |_, values| Sink::Group {
            keys: values[1..].to_vec(),
            folds: vec![Fold::Sum(values[0])],
        }),
        failing_iteration(),
        groups("one group", &[], false),
        few_groups(),
        groups("groups in a dense range", &[(1500, 1)], false),
        groups(
            "many groups, with sums of f64",
            &[(40, u64::MAX / 39), (2, 1 << 63), (9, 3 << 40), (2, 1)],
            true,
        ),
        runs(),
    ]
}

fn lookups() -> Case {
    let mut case = CaseBuilder::new(10);
    let position = case.column(Type::U32, |rng, row| match row % 9 {
        0 => rng.scalar(Type::U32),
        _ => (rng.below(77) as u32).into(),
    });
    let mut outputs = vec![case.b.threshold()];
    for ty in Type::ALL[1..10].iter().copied() {
        let values: Vec<_> = (0..72).map(|_| case.rng.scalar(ty)).collect();
        let table = case.table(&Table::new(ty, ColumnBuf::from_scalars(ty, &values).words));
        outputs.push(case.b.lookup(table, position));
    }
    case.finish("lookups", Sink::Emit(outputs))
}

/// An index of each kind. Every row of one is told by its key, so the kernel checks the index too.
fn probes() -> Case {
    let mut case = CaseBuilder::new(11);
    let mut outputs = Vec::new();
    let wide = u64::MAX / 61;
    for factors in [
        &[1][..],
        &[u64::MAX - 6],
        &[wide],
        &[3, 5],
        &[wide, 7, wide],
    ] {
        let build = |factor: &u64| {
            (0..60)
                .map(|row| factor.wrapping_mul(row * 7 % 60))
                .collect()
        };
        let words: Vec<Vec<u64>> = factors.iter().map(build).collect();
        let index = Index::new(words.clone(), None);
        let seed = case.column(Type::U64, |rng, _| (rng.below(70) as u64).into());
        let key = |&factor: &u64| case.b.binary_with(BinaryOp::Mul, seed, factor.into());
        let keys: Vec<Value> = factors.iter().map(key).collect();
        let probe = index.probe(&mut case, &keys);
        let row = index.matches(&mut case, probe).row;
        let first_words = case.table(&Table::new(Type::U64, words[0].clone()));
        let b = &mut case.b;
        let held = b.lookup(first_words, row);
        let is_right = b.compare(CompareOp::Eq, held, keys[0]);
        let is_right = b.and(is_right, probe.found);
        let is_there = b.compare_with(CompareOp::Lt, seed, 60);
        outputs.extend([probe.found, b.binary(BinaryOp::Xor, is_right, is_there)]);
    }
    case.finish("probes", Sink::Emit(outputs))
}

/// Two loops with a filter between them. One row has more iterations than a tile has rows.
fn repeated(name: &str, sink: impl FnOnce(&mut CaseBuilder, &[Value]) -> Sink) -> Case {
    let mut case = CaseBuilder::new(12);
    let outer = case.column(Type::U32, |rng, row| match row {
        7 => 700_u32.into(),
        _ => (rng.below(3) as u32).into(),
    });
    let (keep, flag) = (case.one_in(2), case.one_in(3));
    let b = &mut case.b;
    let first = b.each(outer);
    let late = b.compare_with(CompareOp::Lt, first, 1);
    let late = b.not(late);
    let keep = b.or(keep, late);
    b.filter(keep);
    let inner = b.binary_with(BinaryOp::Rem, first, 3);
    let extra = b.convert(flag, Type::U32);
    let inner = b.binary(BinaryOp::Add, inner, extra);
    let second = b.each(inner);
    let values = [b.row_index(), first, second].map(|value| b.convert(value, Type::U64));
    let sink = sink(&mut case, &values);
    case.finish(name, sink)
}

/// A late iteration of an early row fails, and so does a later row before its first iteration.
fn failing_iteration() -> Case {
    let mut case = CaseBuilder::new(13);
    let early = case.column(Type::Bool, |_, row| (row == 400).into());
    let count = case.column(Type::U32, |_, row| {
        if row == 290 { 5_u32 } else { 3 }.into()
    });
    let b = &mut case.b;
    b.fail(early);
    let iteration = b.each(count);
    let is_late = b.compare_with(CompareOp::Eq, iteration, 4);
    b.fail(is_late);
    case.finish("a failing turn", Sink::Emit(vec![iteration]))
}

/// Each key word is one of so many multiples of a step.
fn groups(name: &str, keys: &[(usize, u64)], has_floats: bool) -> Case {
    let mut case = CaseBuilder::new(14);
    let key = |&(count, step): &(usize, u64)| {
        // The range widens as the rows go on.
        case.column(Type::U64, |rng, row| {
            let multiple = rng.below(count.min(2 + row)) as u64;
            multiple.wrapping_sub(1).wrapping_mul(step).into()
        })
    };
    let keys = keys.iter().map(key).collect();
    let keep = case.column(Type::Bool, |rng, row| {
        (rng.below(if row < 1200 { 20 } else { 2 }) != 0).into()
    });
    grouped(case, name, keys, keep, has_floats)
}

/// Equal keys lie together, at first many and later few, and dropped rows cut some of their runs.
fn runs() -> Case {
    let mut case = CaseBuilder::new(15);
    let coarse = case.column(Type::U64, |_, row| ((row as u64 / 211 % 3) << 40).into());
    let fine = case.column(Type::U64, |_, row| {
        (row as u64 / if row < 1800 { 97 } else { 5 } % 4).into()
    });
    let keep = case.column(Type::Bool, |_, row| (row % 640 < 570 && row != 64).into());
    let name = "groups in runs, with sums of f64";
    grouped(case, name, vec![coarse, fine], keep, true)
}

fn grouped(
    mut case: CaseBuilder,
    name: &str,
    keys: Vec<Value>,
    keep: Value,
    has_floats: bool,
) -> Case {
    let (unsigned, signed) = (case.random(Type::U64), case.random(Type::I64));
    let mut folds = vec![
        Fold::Sum(case.b.constant(1_u64)),
        Fold::WideSum(signed),
        Fold::Sum(unsigned),
        Fold::Max(unsigned),
    ];
    if has_floats {
        // Small integers, whose sums are exact in any order.
        let float = case.column(Type::F64, |rng, _| Scalar::from(rng.below(9) as f64 - 4.0));
        let counts = case.column(Type::U64, |rng, _| (rng.below(3) as u64).into());
        let other = case.column(Type::F64, |rng, _| Scalar::from(rng.below(7) as f64));
        folds.extend([
            Fold::FloatSum(float),
            Fold::Moments(float, counts),
            Fold::PairMoments(float, other, counts),
        ]);
    }
    case.b.filter(keep);
    case.finish(name, Sink::Group { keys, folds })
}
