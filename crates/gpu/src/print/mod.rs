//! Prints a kernel as C. The APIs differ only in their preludes, which are in the folder `c`.
//!
//! Values keep the names that they have in the printed IR. Every source has one entry point,
//! [`ENTRY`], which takes the buffers that [`layout`](crate::layout) describes.

mod group;
mod literal;
mod operation;
mod sink;
mod vector;

use std::ffi::CStr;

use manylane_kernel::{Kernel, MathFunction, Op, Other, Type, Value, trace};

use crate::layout::{Input, Layout, MAX_LANES, RESIDENT_COLUMNS};
use crate::{Api, Capabilities};
use literal::literal;
use operation::{Operations, from_bits, to_bits};
pub use vector::VectorProgram;

/// The name of every source's entry point.
pub const ENTRY: &CStr = c"run";

/// With more calls than this, math functions stay out of line. Each is up to a few hundred
/// operations, and a compiler's time grows faster than the code.
const MAX_INLINE_MATH_CALLS: usize = 16;

/// The source of `kernel`, for a device that [accepts](crate::DeviceInfo::accept) it.
pub fn kernel(kernel: &Kernel, api: Api, capabilities: Capabilities) -> String {
    let widens_f32 = capabilities.widens_f32(kernel);
    let math_calls = kernel
        .code()
        .filter(|(_, i)| matches!(i.op, Op::Math(..)))
        .count();
    let mut printer = Printer {
        operations: Operations::new(widens_f32),
        inlines_math: math_calls <= MAX_INLINE_MATH_CALLS,
    };
    let entry = printer.entry(kernel);
    let prelude = prelude(api, widens_f32 || kernel.uses(Type::F64));
    format!("{prelude}\n{}{entry}", printer.operations.definitions())
}

/// The source of the kernel that moves kept rows together. It serves every emitting kernel.
pub fn compactor(api: Api) -> String {
    format!("{}\n{}", prelude(api, false), include_str!("c/compact.h"))
}

/// The source of the kernel that clears and collects a table. It serves every grouping kernel.
pub fn sweeper(api: Api) -> String {
    format!("{}\n{}", prelude(api, false), include_str!("c/sweep.h"))
}

/// The source of the kernel that sorts and gathers.
pub fn sorter(api: Api) -> String {
    format!("{}\n{}", prelude(api, false), include_str!("c/sort.h"))
}

/// The source of the kernel that makes segmented scans.
pub fn scanner(api: Api, with_f64: bool) -> String {
    format!("{}\n{}", prelude(api, with_f64), include_str!("c/scan.h"))
}

/// The source of the kernel that times a device.
pub fn measurer(api: Api, with_f64: bool) -> String {
    format!(
        "{}\n{}",
        prelude(api, with_f64),
        include_str!("c/measure.h")
    )
}

fn prelude(api: Api, with_f64: bool) -> String {
    let (base, f64) = match api {
        Api::Cuda => (include_str!("c/cuda.h"), include_str!("c/cuda_f64.h")),
        Api::OpenCl => (include_str!("c/opencl.h"), include_str!("c/opencl_f64.h")),
    };
    let f64 = if with_f64 { f64 } else { "" };
    format!(
        "{base}{f64}#define MAX_LANES {MAX_LANES}\n{}",
        include_str!("c/common.h")
    )
}

fn indent(depth: usize, lines: &[String]) -> String {
    lines
        .iter()
        .map(|line| format!("{}{line}\n", "    ".repeat(depth)))
        .collect()
}

struct Printer {
    operations: Operations,
    inlines_math: bool,
}

impl Printer {
    fn entry(&mut self, kernel: &Kernel) -> String {
        let layout = Layout::of(kernel);
        let sink = sink::print(kernel, &layout, &mut self.operations);
        let (mut buffers, mut before_rows, mut loads) = (String::new(), Vec::new(), Vec::new());
        for (index, &Input { column, ty }) in layout.inputs.iter().enumerate() {
            let bit = format!("PARAMETER({})", layout.input_parameter + index);
            let mut place = format!("in, {bit}");
            if column < RESIDENT_COLUMNS {
                buffers += &format!(", INPUT in{index}");
                before_rows.push(format!("const u64 bit{index} = {bit};"));
                place = format!("in{index}, bit{index}");
            }
            if kernel.lists().iter().any(|&(list, _)| list == column) {
                let buffer = place.split(',').next().unwrap_or_default();
                before_rows.push(format!("const GLOBAL u8* lists{column} = {buffer};"));
            }
            loads.push(match ty {
                Type::Bool => format!("LOAD_BIT({place})"),
                _ => format!("LOAD({ty}, {place})"),
            });
        }
        let mut loads = loads.into_iter();
        let mut load = |_| {
            loads
                .next()
                .expect("the layout has every column that is read")
        };
        // The prelude may lack the type of a table that the code no longer reads.
        let is_read = |&(index, _): &(usize, &Type)| {
            kernel.code().any(|(_, i)| matches!(i.op, Op::Lookup(n, _) | Op::Find(n, _) | Op::Measure(.., Other::Table(n)) if n == index))
        };
        for (index, ty) in kernel.tables().iter().enumerate().filter(is_read) {
            let [start, last] = [0, 1].map(|n| layout.table_parameter + 2 * index + n);
            let table = format!("(const GLOBAL {ty}*)(tables + PARAMETER({start}))");
            before_rows.push(format!("const GLOBAL {ty}* table{index} = {table};"));
            before_rows.push(format!("const u32 last{index} = (u32)PARAMETER({last});"));
        }
        let (mut each_row, mut depth) = (indent(2, &sink.row_start), 2);
        for (value, instruction) in kernel.code() {
            let statement = self.statement(kernel, value, &mut load);
            match instruction.op {
                Op::Argument(_) => before_rows.push(statement),
                _ => each_row += &indent(depth, &[statement]),
            }
            depth += usize::from(matches!(instruction.op, Op::Each(_)));
        }
        before_rows.extend(sink.before_rows);
        each_row += &indent(depth, &sink.row_end);
        each_row.extend(
            (2..depth)
                .rev()
                .map(|depth| indent(depth, &["}".to_owned()])),
        );
        format!(
            "KERNEL run(BUFFERS{buffers}) {{\n    READ_HEADER();\n{}    FOR_EACH_ROW {{\n{}    }}\n{}}}\n",
            indent(1, &before_rows),
            each_row,
            sink.after_rows
        )
    }

    /// The statement that defines `value`. `column` gives the expression that reads a column.
    fn statement(
        &mut self,
        kernel: &Kernel,
        value: Value,
        column: &mut impl FnMut(usize) -> String,
    ) -> String {
        let (op, ty) = (kernel.op(value), kernel.ty(value));
        let name = |value: Value| value.to_string();
        let expression = match op {
            Op::Filter(keep) => return format!("if (!{keep}) continue;"),
            // The lane goes on, since every operation is total and the run's output is dropped. With many exits from a
            // join's loop, PoCL 3's optimiser loses all rows of a grouping kernel.
            Op::Fail(fails) => return format!("if ({fails}) FAIL();"),
            Op::Column(index) => column(index),
            Op::Argument(index) => from_bits(ty, format!("PARAMETER({index})")),
            Op::Constant(constant) => match literal(constant) {
                text if text.contains("0x") => {
                    return format!("const {ty} {value} = {text}; // {constant}");
                }
                text => text,
            },
            Op::RowIndex => "first_row + row".to_owned(),
            Op::Threshold => "threshold".to_owned(),
            Op::Each(count) => {
                return format!("for (u32 {value} = 0; {value} < {count}; {value}++) {{");
            }
            Op::Lookup(table, at) => format!("table{table}[min({at}, last{table})]"),
            Op::Find(table, key) => {
                self.operations.include_find();
                format!("find(table{table}, last{table}, {key})")
            }
            Op::Measure(metric, a, other) => {
                self.operations.include("measure", &vector::measure());
                let of_column = |value| {
                    let (column, ty) = kernel.list(value).expect("it was verified");
                    format!("lists{column}, {}, {value}", ty.element as u8)
                };
                let other = match other {
                    Other::Column(b) => of_column(b),
                    Other::Table(n) => {
                        format!("(const GLOBAL u8*)table{n}, 2, ((u64)last{n} + 1) << START_BITS")
                    }
                };
                format!("measure({}, {}, {other})", metric as u8, of_column(a))
            }
            Op::Unary(op, a) => self.operations.unary(op, ty, &name(a)),
            Op::Binary(op, a, b) => self.operations.binary(op, ty, &name(a), &name(b)),
            Op::Compare(op, a, b) => self
                .operations
                .compare(op, kernel.ty(a), &name(a), &name(b)),
            Op::Fma(a, b, c) => format!("fma({a}, {b}, {c})"),
            Op::Select(condition, a, b) => format!("{condition} ? {a} : {b}"),
            Op::Convert(a) => self.operations.convert(kernel.ty(a), ty, &name(a)),
            Op::Bitcast(a) => from_bits(ty, to_bits(kernel.ty(a), a)),
            Op::Math(function, a, b) => {
                let operands = [name(a), name(b)][..function.arity()].join(", ");
                format!("{}({operands})", self.math(function))
            }
        };
        format!("const {ty} {value} = {expression};")
    }

    /// Defines a math function, once, and gives its name.
    fn math(&mut self, function: MathFunction) -> String {
        let name = format!("math_{}", function.name());
        if self.operations.is_defined(&name) {
            return name;
        }
        let operands = &["x", "y"][..function.arity()];
        let parameters = ["f64 x", "f64 y"][..function.arity()].join(", ");
        let traced = trace(function);
        let (mut body, results) = self.math_body(&traced.common, operands);
        if let Some(rare) = &traced.rare {
            let rare_name = format!("{name}_rare");
            let (mut rare_body, rare_results) = self.math_body(rare, operands);
            rare_body.push(format!("return {};", rare_results[0]));
            let rare_body = indent(1, &rare_body);
            self.operations
                .define("OUT_OF_LINE f64", &rare_name, &parameters, &rare_body);
            body.push(format!(
                "if ({}) return {rare_name}({});",
                results[1],
                operands.join(", ")
            ));
        }
        body.push(format!("return {};", results[0]));
        let prefix = if self.inlines_math {
            "INLINE f64"
        } else {
            "OUT_OF_LINE f64"
        };
        self.operations
            .define(prefix, &name, &parameters, &indent(1, &body));
        name
    }

    /// The statements of one path of a math function, and the values that it emits.
    fn math_body(&mut self, path: &Kernel, operands: &[&str]) -> (Vec<String>, Vec<Value>) {
        let mut operand = |index: usize| operands[index].to_owned();
        let statements = path
            .code()
            .map(|(value, _)| self.statement(path, value, &mut operand));
        (statements.collect(), path.sink().operands())
    }
}
