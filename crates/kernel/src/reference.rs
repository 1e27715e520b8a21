//! What a kernel means: an interpreter that takes one row and one operation at a time.

use crate::table::{find, home_slot};
use crate::{
    Chunk, ColumnBuf, Emitted, Groups, Instruction, Kernel, Morsel, Op, Other, Outcome, ReduceOp,
    Scalar, Sink, Table, Type, Value,
};

/// [`run_with`] for a kernel that reads no table.
pub fn run(kernel: &Kernel, arguments: &[Scalar], morsel: &Morsel<'_>) -> Outcome {
    run_with(kernel, arguments, &[], morsel)
}

/// Runs `kernel` on all of `morsel`. Every device gives this result, bit for bit, except that it
/// may give it in pieces, add the terms of a float sum in another order, and give groups in any
/// form that [normalises](Groups::normalized) to this one.
///
/// # Panics
/// If the arguments, the tables or the columns do not fit the kernel.
pub fn run_with(
    kernel: &Kernel,
    arguments: &[Scalar],
    tables: &[Table],
    morsel: &Morsel<'_>,
) -> Outcome {
    let mut interpreter = Interpreter {
        kernel,
        arguments,
        tables,
        morsel,
        operands: kernel.sink().operands(),
        values: Vec::new(),
        rows: Vec::new(),
    };
    let mut kept = Vec::new();
    for chunk in &morsel.chunks {
        for row in 0..chunk.rows {
            let before = interpreter.rows.len();
            interpreter.values.clear();
            if interpreter.fails(chunk, row, kept.len()) {
                return Outcome::Failed { row: kept.len() };
            }
            kept.push(Scalar::from(interpreter.rows.len() > before));
        }
    }
    let rows = &interpreter.rows[interpreter.rows.len().min(morsel.skip as usize)..];
    let place = |value: Value| {
        interpreter
            .operands
            .iter()
            .position(|&known| known == value)
    };
    let place = |value| place(value).expect("the sink reads it");
    let column = |value| -> Vec<Scalar> {
        let place = place(value);
        rows.iter().map(|row| row[place]).collect()
    };
    match kernel.sink() {
        Sink::Emit(values) => Outcome::Emitted(Emitted {
            rows: rows.len(),
            kept: (kernel.reports_kept()).then(|| ColumnBuf::from_scalars(Type::Bool, &kept)),
            columns: (values.iter())
                .map(|&value| ColumnBuf::from_scalars(kernel.ty(value), &column(value)))
                .collect(),
        }),
        Sink::Reduce(reductions) => {
            let results = reductions
                .iter()
                .map(|r| reduce(r.op, kernel.ty(r.value), &column(r.value), &column(r.mask)));
            Outcome::Reduced(results.collect())
        }
        Sink::Group { keys, folds } => {
            let mut groups = Groups::new(keys.len(), folds);
            for (count, row) in (1..).zip(rows) {
                let operand = |value| row[place(value)];
                (groups.words).extend(keys.iter().map(|&key| operand(key).bits()));
                (groups.words).extend(folds.iter().flat_map(|fold| fold.of_row(operand)));
                groups.words.resize(count * groups.stride, 0);
            }
            Outcome::Grouped(groups.normalized(keys.len(), folds))
        }
    }
}

struct Interpreter<'a> {
    kernel: &'a Kernel,
    arguments: &'a [Scalar],
    tables: &'a [Table],
    morsel: &'a Morsel<'a>,
    /// What the sink reads.
    operands: Vec<Value>,
    /// The results of the instructions that the current row has been through.
    values: Vec<Scalar>,
    /// The operands of each row that has reached the sink.
    rows: Vec<Vec<Scalar>>,
}

impl Interpreter<'_> {
    /// Takes `row` of `chunk`, which is at `position` in the morsel, through the rest of the code.
    fn fails(&mut self, chunk: &Chunk<'_>, row: usize, position: usize) -> bool {
        for (value, Instruction { op, ty }) in self.kernel.code().skip(self.values.len()) {
            let of = |operand: Value| self.values[operand.index()];
            let result = match op {
                Op::Column(index) => chunk.columns[index].get(ty, row),
                Op::Argument(index) => self.arguments[index],
                Op::RowIndex => self.morsel.first_row.wrapping_add(position as u64).into(),
                Op::Threshold => self.morsel.threshold.into(),
                Op::Lookup(table, at) => self.tables[table].get(of(at).bits() as u32),
                Op::Find(table, key) => {
                    let key = of(key).bits();
                    find(self.tables[table].slots(), home_slot(key), key).into()
                }
                Op::Measure(metric, a, other) => {
                    let vector = |value| {
                        let (column, _) = self.kernel.list(value).expect("it was verified");
                        chunk.lists(column).get(row)
                    };
                    let other = match other {
                        Other::Column(b) => vector(b),
                        Other::Table(table) => self.tables[table].list(),
                    };
                    metric.measure(vector(a), other).into()
                }
                Op::Each(count) => {
                    return (0..of(count).bits() as u32).any(|iteration| {
                        self.values.truncate(value.index());
                        self.values.push(iteration.into());
                        self.fails(chunk, row, position)
                    });
                }
                Op::Filter(keep) if !of(keep).as_bool() => return false,
                Op::Fail(condition) if of(condition).as_bool() => return true,
                Op::Filter(_) | Op::Fail(_) => false.into(),
                op => (op.evaluate(ty, |operand| Some(of(operand))))
                    .expect("every other operation computes a value"),
            };
            self.values.push(result);
        }
        let operands = self.operands.iter();
        let operands = operands.map(|operand| self.values[operand.index()].canonical());
        self.rows.push(operands.collect());
        false
    }
}

fn reduce(op: ReduceOp, ty: Type, values: &[Scalar], mask: &[Scalar]) -> Scalar {
    let chosen = values.iter().zip(mask).filter(|(_, mask)| mask.as_bool());
    chosen.fold(op.identity(ty), |result, (&value, _)| match op {
        ReduceOp::Count => op.merge(result, Scalar::from(1_i64)),
        _ => op.merge(result, value),
    })
}
