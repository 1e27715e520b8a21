//! The IR as text, for `EXPLAIN VERBOSE`, error messages and snapshots.

use std::fmt::{Display, Formatter, Result};

use crate::{Fold, Kernel, Op, Other, ReduceOp, Reduction, Sink, Value};

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "v{}", self.0)
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let name = match *self {
            Op::Column(index) => return write!(f, "column {index}"),
            Op::Argument(index) => return write!(f, "argument {index}"),
            Op::Constant(value) => return write!(f, "{value}"),
            Op::Math(function, a, _) if function.arity() == 1 => {
                return write!(f, "{} {a}", function.name());
            }
            Op::Lookup(table, at) => return write!(f, "lookup table {table}, {at}"),
            Op::Find(table, key) => return write!(f, "find table {table}, {key}"),
            Op::Measure(metric, a, Other::Table(table)) => {
                return write!(f, "{} {a}, table {table}", metric.name());
            }
            Op::Measure(metric, ..) => metric.name(),
            Op::RowIndex => "row_index",
            Op::Threshold => "threshold",
            Op::Each(_) => "each",
            Op::Unary(op, _) => op.name(),
            Op::Binary(op, ..) => op.name(),
            Op::Compare(op, ..) => op.name(),
            Op::Fma(..) => "fma",
            Op::Select(..) => "select",
            Op::Convert(_) => "convert",
            Op::Bitcast(_) => "bitcast",
            Op::Math(function, ..) => function.name(),
            Op::Filter(_) => "filter",
            Op::Fail(_) => "fail",
        };
        write_call(f, name, self.operands())
    }
}

impl Display for Reduction {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self.op {
            ReduceOp::Count => write!(f, "count where {}", self.mask),
            op => write!(f, "{} {} where {}", op.name(), self.value, self.mask),
        }
    }
}

impl Display for Fold {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match *self {
            Self::Moments(value, counts) => write!(f, "moments {value} where {counts}"),
            Self::PairMoments(x, y, counts) => write!(f, "pair_moments {x}, {y} where {counts}"),
            fold => write!(f, "{} {}", fold.name(), fold.operands()[0].0),
        }
    }
}

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        for (value, instruction) in self.code() {
            if !instruction.op.is_effect() {
                write!(f, "{value}: {} = ", instruction.ty)?;
            }
            writeln!(f, "{}", instruction.op)?;
        }
        match &self.sink {
            Sink::Emit(values) => write_call(f, "emit", values),
            Sink::Reduce(reductions) => write_call(f, "reduce", reductions),
            Sink::Group { keys, folds } => {
                write_call(f, "group by", keys)?;
                write_call(f, " fold", folds)
            }
        }
    }
}

fn write_call(
    f: &mut Formatter<'_>,
    name: &str,
    operands: impl IntoIterator<Item: Display>,
) -> Result {
    f.write_str(name)?;
    for (index, operand) in operands.into_iter().enumerate() {
        write!(f, "{} {operand}", if index == 0 { "" } else { "," })?;
    }
    Ok(())
}
