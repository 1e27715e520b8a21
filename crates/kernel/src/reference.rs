//! What a kernel means: an interpreter that takes one row and one operation at a time.

use crate::{ColumnBuf, Emitted, Kernel, Morsel, Op, Outcome, ReduceOp, Scalar, Sink, Type};

/// Runs `kernel` on `morsel`. Every device gives this result, bit for bit, except that it may add
/// the terms of a float sum in another order.
///
/// # Panics
/// If the arguments or the columns do not fit the kernel.
pub fn run(kernel: &Kernel, arguments: &[Scalar], morsel: &Morsel<'_>) -> Outcome {
    let operands = kernel.sink().operands();
    let mut kept = Vec::new();
    let mut columns = vec![Vec::new(); operands.len()];
    let mut values: Vec<Scalar> = Vec::new();
    for chunk in &morsel.chunks {
        for row in 0..chunk.rows {
            let position = kept.len();
            let mut keep = true;
            values.clear();
            for (_, instruction) in kernel.code() {
                let value = match instruction.op {
                    Op::Column(index) => chunk.columns[index].get(instruction.ty, row),
                    Op::Argument(index) => arguments[index],
                    Op::RowIndex => morsel.first_row.wrapping_add(position as u64).into(),
                    Op::Filter(condition) => {
                        keep &= values[condition.index()].as_bool();
                        keep.into()
                    }
                    Op::Fail(condition) if keep && values[condition.index()].as_bool() => {
                        return Outcome::Failed { row: position };
                    }
                    Op::Fail(_) => false.into(),
                    op => op
                        .evaluate(instruction.ty, |operand| Some(values[operand.index()]))
                        .expect("every other operation computes a value"),
                };
                values.push(value);
            }
            kept.push(Scalar::from(keep));
            if keep {
                for (column, operand) in columns.iter_mut().zip(&operands) {
                    column.push(values[operand.index()].canonical());
                }
            }
        }
    }
    match kernel.sink() {
        Sink::Emit(_) => Outcome::Emitted(Emitted {
            rows: kept.iter().filter(|keep| keep.as_bool()).count(),
            kept: kernel
                .filters()
                .then(|| ColumnBuf::from_scalars(Type::Bool, &kept)),
            columns: (operands.iter().zip(&columns))
                .map(|(&operand, column)| ColumnBuf::from_scalars(kernel.ty(operand), column))
                .collect(),
        }),
        Sink::Reduce(reductions) => {
            let results = reductions
                .iter()
                .zip(columns.chunks(2))
                .map(|(reduction, pair)| {
                    reduce(reduction.op, kernel.ty(reduction.value), &pair[0], &pair[1])
                });
            Outcome::Reduced(results.collect())
        }
    }
}

fn reduce(op: ReduceOp, ty: Type, values: &[Scalar], mask: &[Scalar]) -> Scalar {
    let chosen = values.iter().zip(mask).filter(|(_, mask)| mask.as_bool());
    chosen.fold(op.identity(ty), |result, (&value, _)| match op {
        ReduceOp::Count => op.merge(result, Scalar::from(1_i64)),
        _ => op.merge(result, value),
    })
}
