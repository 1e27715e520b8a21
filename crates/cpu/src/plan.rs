//! Turns a kernel into steps over registers.
//!
//! A register holds one value for a tile of rows. Computed values share as few registers as their
//! lifetimes allow, to stay in the L1 cache; a step's output is never one of its inputs. Each
//! column and each constant has a register of its own.

use manylane_kernel::vector::{ListType, Metric};
use manylane_kernel::{
    Emitted, Groups, Instruction, Kernel, Op, Other, ReduceOp, Scalar, Sink, Table, Type, Value,
};

use crate::group::GroupTable;
use crate::jit::CompiledRegion;
use crate::jit_step::JitStep;
use crate::liveness::lifetimes;
use crate::loops::Loop;
use crate::reduce::Reducer;
use crate::sink::{self, SinkKind, Total};
use crate::tile::{Live, Register, Role};
use crate::{Isa, ops};

pub(crate) enum Step {
    /// Inputs that the operation lacks repeat its first.
    Compute {
        run: Loop,
        output: Register,
        inputs: [Register; 3],
    },
    RowIndex {
        output: Register,
    },
    Threshold {
        output: Register,
    },
    /// It reads the chunk's vectors at the rows' origins.
    Measure {
        metric: Metric,
        /// The index of a column, and that of another or else a table.
        vectors: (usize, Result<usize, Table>),
        output: Register,
    },
    Each {
        count: Register,
        output: Register,
        live: Live,
    },
    /// Compacting pays if the share of rows left is below `compact_below`.
    Filter {
        keep: Register,
        live: Live,
        compact_below: f32,
    },
    Fail {
        condition: Register,
    },
    /// The JIT region with this number.
    Region(usize),
}

pub(crate) struct Plan {
    pub columns: Vec<Type>,
    pub lists: Vec<(usize, ListType)>,
    pub roles: Vec<Role>,
    pub steps: Vec<Step>,
    /// Binding the arguments may have left it with no filter, and it must still report.
    pub reports_kept: bool,
}

impl Plan {
    /// Plans a kernel that reads no arguments, and takes these tables. `routines` do parts of it, in order.
    pub fn new(
        kernel: &Kernel,
        tables: &[Table],
        reports_kept: bool,
        isa: Isa,
        routines: Vec<CompiledRegion>,
    ) -> (Self, sink::Sink, Vec<JitStep>) {
        let mut planner = Planner::new(kernel, tables);
        let mut steps = Vec::new();
        let mut cost_ahead: f32 = kernel.code().map(|(value, _)| planner.cost(value)).sum();
        cost_ahead += planner.sink_cost();
        let (mut routines, mut jit_steps, mut covered) =
            (routines.into_iter().peekable(), Vec::new(), 0);
        for (position, next) in kernel.code().map(Some).chain([None]).enumerate() {
            if let Some(compiled) = routines.next_if(|(region, _)| region.range.start == position) {
                let region = &compiled.0;
                let inputs = region
                    .inputs
                    .iter()
                    .map(|&input| planner.register(input))
                    .collect();
                let outputs = region
                    .outputs
                    .iter()
                    .map(|&output| planner.define(output))
                    .collect();
                covered = region.range.end;
                steps.push(Step::Region(jit_steps.len()));
                jit_steps.push(JitStep::new(compiled, inputs, outputs));
            }
            if let Some((value, instruction)) = next {
                cost_ahead -= planner.cost(value);
                if position >= covered {
                    steps.extend(planner.step(isa, value, instruction, cost_ahead));
                }
                planner.release_operands(value);
            }
        }
        let sink = planner.sink(
            isa,
            reports_kept,
            jit_steps.last().is_some_and(JitStep::is_sink),
        );
        let plan = Self {
            columns: kernel.columns().to_vec(),
            lists: kernel.lists().to_vec(),
            roles: planner.roles,
            steps,
            reports_kept,
        };
        (plan, sink, jit_steps)
    }

    /// The steps before the first that repeats rows, which take each tile once.
    pub fn steps_on_all_rows(&self) -> usize {
        let steps = self.steps.iter();
        steps
            .take_while(|s| !matches!(s, Step::Each { .. }))
            .count()
    }
}

struct Planner<'a> {
    kernel: &'a Kernel,
    tables: &'a [Table],
    /// See [`lifetimes`].
    original: Vec<Value>,
    last_use: Vec<usize>,
    registers: Vec<Option<Register>>,
    roles: Vec<Role>,
    free: Vec<Register>,
}

impl<'a> Planner<'a> {
    fn new(kernel: &'a Kernel, tables: &'a [Table]) -> Self {
        let len = kernel.code().len();
        let (original, last_use) = lifetimes(kernel);
        let mut planner = Self {
            kernel,
            tables,
            original,
            last_use,
            registers: vec![None; len],
            roles: Vec::new(),
            free: Vec::new(),
        };
        // Columns are all loaded before the first step, so a filter must move even those read later.
        for (value, Instruction { op, .. }) in kernel.code() {
            planner.registers[value.index()] = match op {
                Op::Column(index) => Some(planner.add(Role::Column(index))),
                Op::Constant(constant) => Some(planner.add(Role::Constant(constant))),
                _ => None,
            };
        }
        planner
    }

    fn add(&mut self, role: Role) -> Register {
        self.roles.push(role);
        Register(self.roles.len() - 1)
    }

    fn register(&self, value: Value) -> Register {
        self.registers[self.original[value.index()].index()].expect("operands are live")
    }

    /// Takes the register freed last, which is the likeliest to be in cache.
    fn define(&mut self, value: Value) -> Register {
        let register = self.free.pop().unwrap_or_else(|| self.add(Role::Computed));
        self.registers[value.index()] = Some(register);
        register
    }

    fn release_operands(&mut self, user: Value) {
        for operand in self.kernel.op(user).operands() {
            let index = self.original[operand.index()].index();
            if self.last_use[index] == user.index()
                && let Some(register) = self.registers[index].take()
                && matches!(self.roles[register.0], Role::Computed)
            {
                self.free.push(register);
            }
        }
    }

    fn live_after(&self, position: usize) -> Live {
        let live = self
            .kernel
            .code()
            .filter_map(|(value, Instruction { ty, .. })| {
                let register = self.registers[value.index()]?;
                let moves = !matches!(self.roles[register.0], Role::Constant(_));
                (moves && self.last_use[value.index()] > position).then_some((register, ty))
            });
        live.collect()
    }

    fn is_computed(&self, value: Value) -> bool {
        let is_input = matches!(self.kernel.op(value), Op::Column(_) | Op::Constant(_));
        !is_input && self.original[value.index()] == value
    }

    fn cost(&self, value: Value) -> f32 {
        match self.is_computed(value) {
            true => ops::cost(self.kernel.op(value), self.kernel.ty(value)),
            false => 0.0,
        }
    }

    fn sink_cost(&self) -> f32 {
        match self.kernel.sink() {
            Sink::Emit(_) => 0.0,
            Sink::Reduce(all) => {
                0.5 * all.iter().filter(|r| r.op != ReduceOp::Count).count() as f32
            }
            Sink::Group { keys, folds } => (1 + keys.len() + folds.len()) as f32,
        }
    }

    fn step(
        &mut self,
        isa: Isa,
        value: Value,
        instruction: Instruction,
        cost_ahead: f32,
    ) -> Option<Step> {
        let Instruction { op, ty } = instruction;
        if !self.is_computed(value) {
            return None;
        }
        Some(match op {
            Op::RowIndex => Step::RowIndex {
                output: self.define(value),
            },
            Op::Threshold => Step::Threshold {
                output: self.define(value),
            },
            Op::Measure(metric, vector, other) => {
                let column = |value| self.kernel.list(value).expect("it was verified").0;
                let other = match other {
                    Other::Column(other) => Ok(column(other)),
                    Other::Table(table) => Err(self.tables[table].clone()),
                };
                Step::Measure {
                    metric,
                    vectors: (column(vector), other),
                    output: self.define(value),
                }
            }
            Op::Each(count) => Step::Each {
                count: self.register(count),
                live: self.live_after(value.index()),
                output: self.define(value),
            },
            Op::Fail(condition) => Step::Fail {
                condition: self.register(condition),
            },
            Op::Filter(keep) => {
                let live = self.live_after(value.index());
                // Listing the rows costs about half a cycle each, kept or not, and moving a kept
                // one about a cycle for each register. The saving is the work ahead on the others.
                let compact_below = (cost_ahead - 0.5) / (cost_ahead + 1.0 + live.len() as f32);
                Step::Filter {
                    keep: self.register(keep),
                    live,
                    compact_below,
                }
            }
            Op::Convert(a) if self.kernel.ty(a) == Type::Bool => {
                let [one, zero] = [1, 0].map(|n| self.add(Role::Constant(Scalar::int(ty, n))));
                let run = ops::compile(
                    isa,
                    self.kernel,
                    self.tables,
                    Op::Select(a, value, value),
                    ty,
                );
                Step::Compute {
                    run,
                    inputs: [self.register(a), one, zero],
                    output: self.define(value),
                }
            }
            _ => {
                let registers: Vec<_> = op.operands().map(|a| self.register(a)).collect();
                let inputs = [0, 1, 2].map(|n| *registers.get(n).unwrap_or(&registers[0]));
                let run = ops::compile(isa, self.kernel, self.tables, op, ty);
                Step::Compute {
                    run,
                    inputs,
                    output: self.define(value),
                }
            }
        })
    }

    /// If a JIT region does its work, it reads no register.
    fn sink(&self, isa: Isa, reports_kept: bool, is_done: bool) -> sink::Sink {
        let ty = |value| self.kernel.ty(value);
        let operands = self
            .kernel
            .sink()
            .operands()
            .into_iter()
            .filter(|_| !is_done);
        let kind = match self.kernel.sink() {
            Sink::Emit(values) => SinkKind::Emit {
                types: values.iter().map(|&value| ty(value)).collect(),
                outputs: operands.map(|value| self.register(value)).collect(),
                reports_kept,
                emitted: Emitted::default(),
            },
            Sink::Reduce(reductions) => {
                let totals = reductions
                    .iter()
                    .filter(|_| !is_done)
                    .map(|reduction| Total {
                        reducer: Reducer::new(isa, reduction.op, ty(reduction.value)),
                        identity: reduction.op.identity(ty(reduction.value)),
                        value: self.register(reduction.value),
                        mask: self.register(reduction.mask),
                        bits: 0,
                    });
                SinkKind::Reduce(totals.collect())
            }
            Sink::Group { keys, folds } => SinkKind::Group {
                operands: operands.map(|value| self.register(value)).collect(),
                table: GroupTable::new(isa, keys.len(), folds),
                none: Groups::new(keys.len(), folds),
            },
        };
        sink::Sink {
            isa,
            live: self.live_after(self.last_use.len().saturating_sub(1)),
            kind,
        }
    }
}
