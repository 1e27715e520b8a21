//! The cost of one row, counted from a kernel's code.

use std::sync::OnceLock;

use crate::{BinaryOp, Kernel, MathFunction, Op, Sink, Type, UnaryOp, trace};

/// A division or a square root takes about as long as this many additions, on CPUs and GPUs alike.
const DIVISION: f64 = 8.0;

/// The work of one row, if no filter drops it and it has one match in each join.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// The size of its columns.
    pub input_bytes: f64,
    /// The size of what it emits, with the flag that says if it was kept.
    pub output_bytes: f64,
    /// Arithmetic on `F64`s, in additions.
    pub f64: f64,
    /// All other operations, in additions.
    pub simple: f64,
    /// Words read or changed at places that the data decides.
    pub scattered: f64,
}

impl Cost {
    /// All of its arithmetic, in additions.
    pub fn operations(&self) -> f64 {
        self.f64 + self.simple
    }

    /// This with so many `times` the `other`.
    pub fn plus(self, other: Self, times: f64) -> Self {
        Self {
            input_bytes: self.input_bytes + times * other.input_bytes,
            output_bytes: self.output_bytes + times * other.output_bytes,
            f64: self.f64 + times * other.f64,
            simple: self.simple + times * other.simple,
            scattered: self.scattered + times * other.scattered,
        }
    }
}

impl Kernel {
    /// What each row costs.
    pub fn cost(&self) -> Cost {
        let mut cost = Cost::default();
        for (value, instruction) in self.code() {
            let is_f64 = instruction.ty == Type::F64
                || (instruction.op.operands()).any(|value| self.ty(value) == Type::F64);
            let arithmetic = match is_f64 {
                true => &mut cost.f64,
                false => &mut cost.simple,
            };
            match instruction.op {
                Op::Argument(_) | Op::Constant(_) | Op::Threshold | Op::Bitcast(_) => {}
                Op::Column(_) => {
                    let numbers = self.list(value).map_or(0.0, |(_, ty)| ty.usual_bytes());
                    cost.input_bytes += f64::from(instruction.ty.bits()) / 8.0 + numbers;
                }
                Op::Measure(metric, vector, _) => {
                    let len = self.list(vector).map_or(0, |(_, ty)| ty.usual_len);
                    cost.f64 += metric.operations() * f64::from(len);
                }
                Op::Lookup(..) => cost.scattered += 1.0,
                Op::Find(..) => cost.scattered += 2.0,
                Op::Select(..) => cost.simple += 1.0,
                Op::Math(function, ..) => {
                    cost.f64 += of_math(function).f64;
                    cost.simple += of_math(function).simple;
                }
                Op::Binary(BinaryOp::Div | BinaryOp::Rem, ..) | Op::Unary(UnaryOp::Sqrt, _) => {
                    *arithmetic += DIVISION;
                }
                _ => *arithmetic += 1.0,
            }
        }
        match self.sink() {
            Sink::Emit(values) => {
                let bytes: usize = values.iter().map(|&v| self.ty(v).len_bytes(1)).sum();
                cost.output_bytes = (bytes + usize::from(self.filters())) as f64;
            }
            Sink::Reduce(reductions) => cost.simple += reductions.len() as f64,
            Sink::Group { keys, folds } => cost.scattered += (keys.len() + folds.len()) as f64,
        }
        cost
    }
}

fn of_math(function: MathFunction) -> &'static Cost {
    static COSTS: [OnceLock<Cost>; MathFunction::ALL.len()] =
        [const { OnceLock::new() }; MathFunction::ALL.len()];
    COSTS[function as usize].get_or_init(|| trace(function).common.cost())
}

#[cfg(test)]
mod tests {
    use crate::{BinaryOp, Builder, CompareOp, Cost, Sink, Type};

    #[test]
    fn bytes_and_operations_are_counted_by_kind() {
        let mut b = Builder::new();
        let (x, n) = (b.column(Type::F64), b.column(Type::I16));
        let keep = b.compare_with(CompareOp::Lt, n, 5);
        b.filter(keep);
        let limit = b.argument(Type::F64);
        let quotient = b.binary(BinaryOp::Div, x, limit);
        let want = Cost {
            input_bytes: 10.0,
            output_bytes: 9.0,
            f64: 8.0,
            simple: 2.0,
            scattered: 0.0,
        };
        assert_eq!(b.finish(Sink::Emit(vec![quotient])).unwrap().cost(), want);
    }
}
