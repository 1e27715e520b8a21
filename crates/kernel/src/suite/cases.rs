//! The fixed cases: every operation on every type that it accepts, and every sink.

use super::{Case, Rng, edge_values};
use crate::vector::{Element, ListType, ListsBuf};
use crate::{
    BinaryOp, Bind, Builder, ColumnBuf, CompareOp, MathFunction, ReduceOp, Reduction, Scalar, Sink,
    Table, Type, UnaryOp, Value,
};

/// Enough rows for several tiles and work-groups, and no multiple of either.
const ROWS: usize = 2_111;

/// Every fixed case. Only those that name `f64` in their title need it of a device.
pub fn cases() -> Vec<Case> {
    let mut cases: Vec<Case> = Type::ALL.into_iter().map(operations).collect();
    cases.push(conversions_to_f64());
    cases.extend(MathFunction::ALL.chunks(5).map(math));
    cases.extend([
        constant_divisors(),
        filters(),
        failures(),
        row_indices(),
        nothing_kept(),
    ]);
    cases.extend([
        reductions(&Type::ALL[1..10], "numbers"),
        reductions(&[Type::F64], "f64"),
    ]);
    cases.extend(super::relational::cases());
    cases.push(super::vectors::measures());
    cases
}

/// A few cases that between them use floats, integers, math, tables, atomics and each sink. They are a
/// device's self-test before its first use.
pub fn quick_cases() -> Vec<Case> {
    let mut cases = vec![
        filters(),
        operations(Type::F32),
        math(&[MathFunction::Exp, MathFunction::Sin]),
        reductions(&[Type::I64], "i64"),
    ];
    cases.extend(super::relational::quick_cases());
    cases
}

/// A kernel and its data, written side by side.
pub(super) struct CaseBuilder {
    pub b: Builder,
    pub rng: Rng,
    columns: Vec<ColumnBuf>,
    lists: Vec<(usize, ListsBuf)>,
    arguments: Vec<Scalar>,
    tables: Vec<Table>,
}

impl Bind for CaseBuilder {
    fn builder(&mut self) -> &mut Builder {
        &mut self.b
    }

    fn argument(&mut self, value: Scalar) -> Value {
        Self::argument(self, value)
    }

    fn table(&mut self, table: &Table) -> usize {
        self.tables.push(table.clone());
        self.b.table(table.ty())
    }
}

impl CaseBuilder {
    pub fn new(seed: u64) -> Self {
        Self {
            b: Builder::new(),
            rng: Rng(seed),
            columns: Vec::new(),
            lists: Vec::new(),
            arguments: Vec::new(),
            tables: Vec::new(),
        }
    }

    pub fn column(&mut self, ty: Type, mut cell: impl FnMut(&mut Rng, usize) -> Scalar) -> Value {
        let values: Vec<_> = (0..ROWS).map(|row| cell(&mut self.rng, row)).collect();
        self.columns.push(ColumnBuf::from_scalars(ty, &values));
        self.b.column(ty)
    }

    pub fn lists(
        &mut self,
        element: Element,
        mut vector: impl FnMut(&mut Rng) -> Vec<f64>,
    ) -> Value {
        let vectors: Vec<_> = (0..ROWS).map(|_| vector(&mut self.rng)).collect();
        self.lists
            .push((self.columns.len(), ListsBuf::new(element, &vectors)));
        self.columns.push(ColumnBuf::zeroed(Type::U64, ROWS));
        let usual_len = vectors[0].len() as u32;
        self.b.lists(ListType { element, usual_len })
    }

    pub fn random(&mut self, ty: Type) -> Value {
        self.column(ty, |rng, _| rng.scalar(ty))
    }

    /// A boolean column that is true in about one row of `n`.
    pub fn one_in(&mut self, n: usize) -> Value {
        self.column(Type::Bool, |rng, _| (rng.below(n) == 0).into())
    }

    /// Two columns that hold every pair of edge values, then random ones.
    fn pair(&mut self, ty: Type) -> (Value, Value) {
        let edges = edge_values(ty);
        let mut column = |stride: usize| {
            self.column(ty, |rng, row| match row < edges.len() * edges.len() {
                true => edges[row / stride % edges.len()],
                false => rng.scalar(ty),
            })
        };
        (column(1), column(edges.len()))
    }

    pub fn argument(&mut self, value: Scalar) -> Value {
        self.arguments.push(value);
        self.b.argument(value.ty())
    }

    pub fn finish(self, name: impl Into<String>, sink: Sink) -> Case {
        let Self {
            b,
            columns,
            lists,
            arguments,
            tables,
            ..
        } = self;
        let kernel = b.finish(sink).expect("the suite's kernels are valid");
        Case {
            name: name.into(),
            kernel,
            arguments,
            tables,
            columns,
            lists,
            rows: ROWS,
        }
    }
}

fn operations(ty: Type) -> Case {
    let mut case = CaseBuilder::new(1);
    let (x, y) = case.pair(ty);
    let (z, condition) = (case.random(ty), case.one_in(2));
    let argument = case.argument(Scalar::int(ty, -3));
    let b = &mut case.b;
    let constant = b.constant_like(x, 5);
    let mut outputs = vec![x, argument, constant];
    let unary = UnaryOp::ALL.into_iter().filter(|op| op.accepts(ty));
    outputs.extend(unary.map(|op| b.unary(op, x)));
    // A back end may have its own code for an operand that is the same in every row.
    for (x, y) in [(x, y), (x, constant), (argument, y)] {
        let binary = BinaryOp::ALL.into_iter().filter(|op| op.accepts(ty));
        outputs.extend(binary.map(|op| b.binary(op, x, y)));
        let comparisons = CompareOp::ALL.into_iter().filter(|op| op.accepts(ty));
        outputs.extend(comparisons.map(|op| b.compare(op, x, y)));
        outputs.push(b.select(condition, x, y));
    }
    let mut defined_bits = x;
    if ty.is_float() {
        outputs.push(b.fma(x, y, z));
        // A compiler that contracts this into an fma gives other bits.
        let product = b.binary(BinaryOp::Mul, y, z);
        outputs.push(b.binary(BinaryOp::Add, product, x));
        defined_bits = b.unary(UnaryOp::Canonical, x);
    }
    for target in Type::ALL.into_iter().filter(|&target| target != Type::F64) {
        outputs.push(b.convert(x, target));
        if target.bits() == ty.bits() {
            outputs.push(b.bitcast(defined_bits, target));
        }
    }
    case.finish(format!("operations on {ty}"), Sink::Emit(outputs))
}

fn conversions_to_f64() -> Case {
    let mut case = CaseBuilder::new(2);
    let mut outputs = Vec::new();
    for ty in Type::ALL {
        let (x, _) = case.pair(ty);
        outputs.push(case.b.convert(x, Type::F64));
        if ty.bits() == 64 {
            outputs.push(case.b.bitcast(x, Type::F64));
        }
    }
    case.finish("conversions to f64", Sink::Emit(outputs))
}

fn math(functions: &[MathFunction]) -> Case {
    let mut case = CaseBuilder::new(3);
    let edges = case.pair(Type::F64);
    // Whole tiles with no huge angle in them, which a back end may treat apart.
    let mut moderate = || case.column(Type::F64, |rng, _| (rng.below(9999) as f64 / 4e3).into());
    let moderate = (moderate(), moderate());
    let mut outputs = Vec::new();
    for (&function, (x, y)) in functions.iter().flat_map(|f| [(f, edges), (f, moderate)]) {
        outputs.push(
            case.b
                .math(function, x, if function.arity() == 2 { y } else { x }),
        );
    }
    let names: Vec<_> = functions.iter().map(|function| function.name()).collect();
    case.finish(format!("{} of f64", names.join(", ")), Sink::Emit(outputs))
}

fn constant_divisors() -> Case {
    let mut case = CaseBuilder::new(4);
    let mut outputs = Vec::new();
    for ty in Type::ALL.into_iter().filter(|ty| ty.is_integer()) {
        let (x, _) = case.pair(ty);
        for divisor in [2, 7, -16, ty.range().1] {
            let ops = [BinaryOp::Div, BinaryOp::Rem];
            outputs.extend(ops.map(|op| case.b.binary_with(op, x, divisor)));
        }
    }
    let case = case.finish("division by constants", Sink::Emit(outputs));
    Case {
        kernel: case.kernel.optimize(),
        ..case
    }
}

/// Filters that keep most rows, few rows, and none for long runs, with values that cross them.
fn filters() -> Case {
    let mut case = CaseBuilder::new(5);
    let types = [Type::Bool, Type::I8, Type::U16, Type::F32, Type::I64];
    let mut outputs: Vec<_> = types.into_iter().map(|ty| case.random(ty)).collect();
    let first = case.column(Type::Bool, |rng, row| match row / 520 {
        0 => true.into(),
        1 => false.into(),
        _ => (rng.below(5) == 0).into(),
    });
    let second = case.column(Type::Bool, |rng, row| {
        (row < 300 || rng.below(4) != 0).into()
    });
    let late = case.random(Type::I64);
    let b = &mut case.b;
    let early = b.binary(BinaryOp::Add, outputs[4], late);
    b.filter(first);
    let between = b.binary(BinaryOp::Div, early, late);
    b.filter(second);
    outputs.extend([
        between,
        b.row_index(),
        b.binary(BinaryOp::Rem, between, late),
        between,
    ]);
    case.finish("filters", Sink::Emit(outputs))
}

/// The first row to fail does so at the last check, and dropped rows before it must not count.
fn failures() -> Case {
    let mut case = CaseBuilder::new(6);
    let before_filter = case.column(Type::Bool, |_, row| (row == 505 || row == 2000).into());
    let keep = case.column(Type::Bool, |_, row| (row % 10 == 0).into());
    let after_filter = case.column(Type::Bool, |_, row| (row % 10 != 0 || row >= 490).into());
    let x = case.random(Type::I32);
    case.b.fail(before_filter);
    case.b.filter(keep);
    let quotient = case.b.binary(BinaryOp::Div, x, x);
    case.b.fail(after_filter);
    case.finish("failing rows", Sink::Emit(vec![quotient]))
}

fn row_indices() -> Case {
    let mut case = CaseBuilder::new(7);
    let b = &mut case.b;
    let value = b.row_index();
    let remainder = b.binary_with(BinaryOp::Rem, value, 3);
    let keep = b.compare_with(CompareOp::Eq, remainder, 1);
    b.filter(keep);
    let mask = b.constant(true);
    let ops = [ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max];
    let reductions = ops.map(|op| Reduction { op, value, mask });
    case.finish(
        "a kernel without columns",
        Sink::Reduce(reductions.to_vec()),
    )
}

fn nothing_kept() -> Case {
    let mut case = CaseBuilder::new(8);
    let keep = case.argument(false.into());
    case.b.filter(keep);
    case.finish("a kernel without outputs", Sink::Emit(Vec::new()))
}

fn reductions(types: &[Type], title: &str) -> Case {
    let mut case = CaseBuilder::new(9);
    let keep = case.column(Type::Bool, |rng, row| {
        (row < 600 || rng.below(3) != 0).into()
    });
    let masks = [case.b.constant(true), case.one_in(2), case.one_in(400)];
    let mut reductions = masks.map(Reduction::count).to_vec();
    case.b.filter(keep);
    for &ty in types {
        let edgy = case.random(ty);
        // Small integers, and zeros of both signs: their float sum is exact in any order.
        let tame = case.column(ty, |rng, _| Scalar::float(ty, -(rng.below(3) as f64)));
        let zeros = case.column(ty, |rng, _| Scalar::float(ty, rng.pick(&[0.0, -0.0])));
        for (value, mask) in [
            (edgy, masks[0]),
            (edgy, masks[2]),
            (tame, masks[1]),
            (zeros, keep),
        ] {
            let ops = [ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max].into_iter();
            let exact = |&op: &ReduceOp| !(op == ReduceOp::Sum && ty.is_float() && value == edgy);
            let ops = ops.filter(|op| op.accepts(ty)).filter(exact);
            reductions.extend(ops.map(|op| Reduction { op, value, mask }));
        }
    }
    case.finish(format!("reductions of {title}"), Sink::Reduce(reductions))
}
