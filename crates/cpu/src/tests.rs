use manylane_kernel::suite::{Case, VECTOR_SHAPES, VectorCase, cases, random_case};
use manylane_kernel::{
    BinaryOp, Builder, Column, CompareOp, Device, DeviceError, Fold, Kernel, MathFunction, Morsel,
    Op, Outcome, Reduction, RunStats, Sink, Type,
};

use crate::layout::{BLOCK_ROWS, MAX_TILE_ROWS};
use crate::{Cpu, Isa, JitMode};

fn check_everywhere(case: &Case) {
    for isa in Isa::available() {
        for tile_rows in [BLOCK_ROWS, MAX_TILE_ROWS] {
            for jit_mode in [JitMode::Never, JitMode::Always] {
                let cpu = Cpu {
                    isa,
                    tile_rows,
                    jit_mode,
                };
                let generates = jit_mode == JitMode::Always && isa.width().is_some();
                if !generates || has_arithmetic(case) {
                    assert_eq!(uses_jit(case, cpu), generates, "{}", case.name);
                }
                if let Err(error) = case.check(&cpu) {
                    panic!("{} on {cpu:?}: {error}\n{}", case.name, case.kernel);
                }
            }
        }
    }
}

fn uses_jit(case: &Case, cpu: Cpu) -> bool {
    let program = cpu.compile(&case.kernel).unwrap();
    let mut runner = program.start_with(&case.arguments, &case.tables).unwrap();
    let (morsel, mut stats) = (case.morsel(0, &[case.rows]), RunStats::default());
    runner.run(&morsel, &mut stats).unwrap();
    stats.machine_code_rows > 0
}

/// Whether the case has an operation that code must be generated for.
fn has_arithmetic(case: &Case) -> bool {
    let is_plain = |op| {
        matches!(
            op,
            Op::Binary(BinaryOp::Add | BinaryOp::Mul, ..) | Op::Math(..)
        )
    };
    (case.kernel.bind(&case.arguments).code()).any(|(_, it)| is_plain(it.op) && it.ty != Type::F32)
}

#[test]
fn every_operation_and_sink_matches_the_reference() {
    cases().iter().for_each(check_everywhere);
}

#[test]
fn random_kernels_match_the_reference() {
    (0..120)
        .map(random_case)
        .for_each(|case| check_everywhere(&case));
}

#[test]
fn a_short_or_misaligned_column_is_refused() {
    let mut b = Builder::new();
    let x = b.column(Type::I64);
    let kernel = b.finish(Sink::Emit(vec![x])).unwrap();
    let mut runner = Cpu::default().compile(&kernel).unwrap().start(&[]).unwrap();
    let values = [1_i64; 4];
    let misaligned = Column::Values(&bytemuck::cast_slice(&values)[1..]);
    for (rows, column) in [
        (5, Column::of(&values)),
        (2, misaligned),
        (1, Column::AllTrue),
    ] {
        let result = runner.run(
            &Morsel::single(rows, vec![column]),
            &mut RunStats::default(),
        );
        assert!(matches!(result, Err(DeviceError::Failed(_))), "{result:?}");
    }
}

/// Counts the rows whose index has a sine below `bound`.
fn count_below(bound: f64) -> Kernel {
    let mut b = Builder::new();
    let index = b.row_index();
    let x = b.convert(index, Type::F64);
    let (sine, bound) = (b.math(MathFunction::Sin, x, x), b.constant(bound));
    let is_below = b.compare(CompareOp::Lt, sine, bound);
    b.finish(Sink::Reduce(vec![Reduction::count(is_below)]))
        .unwrap()
}

/// The rows that went through JIT code, of a run that is checked against the tile executor.
fn generated_rows(kernel: &Kernel, rows: usize) -> u64 {
    let [(want, _), (got, stats)] = [JitMode::Never, JitMode::Auto].map(|jit_mode| {
        let program = Cpu::default()
            .with_jit_mode(jit_mode)
            .compile(kernel)
            .unwrap();
        let (morsel, mut stats) = (Morsel::single(rows, Vec::new()), RunStats::default());
        (
            program
                .start(&[])
                .unwrap()
                .run(&morsel, &mut stats)
                .unwrap(),
            stats,
        )
    });
    assert_eq!(got, want);
    stats.machine_code_rows
}

#[test]
fn code_is_generated_only_for_enough_rows() {
    let has_generator = u64::from(Isa::best().width().is_some());
    assert_eq!(generated_rows(&count_below(0.5), 1000), 0);
    assert_eq!(
        generated_rows(&count_below(0.5), 100_000),
        100_000 * has_generator
    );
}

#[test]
fn groups_outlast_the_move_to_the_jit() {
    let mut b = Builder::new();
    let index = b.row_index();
    let key = b.binary_with(BinaryOp::And, index, 1);
    let folds = vec![Fold::Sum(b.binary(BinaryOp::Add, index, index))];
    let kernel = b
        .finish(Sink::Group {
            keys: vec![key],
            folds: folds.clone(),
        })
        .unwrap();
    let mut runner = Cpu::default().compile(&kernel).unwrap().start(&[]).unwrap();
    let mut stats = RunStats::default();
    for _ in 0..3 {
        let outcome = runner.run(&Morsel::single(20_000, Vec::new()), &mut stats);
        assert!(matches!(outcome, Ok(Outcome::Grouped(groups)) if groups.is_empty()));
    }
    assert_eq!(
        stats.machine_code_rows,
        Isa::best().width().map_or(0, |_| 20_000)
    );
    assert_eq!(
        runner.flush().unwrap().normalized(1, &folds).words,
        [0, 599_940_000, 1, 600_000_000]
    );
}

/// A filter on system calls stands in for such a system. It binds only the thread that installs it.
#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn no_page_is_writable_and_executable_and_tiles_serve_where_code_is_forbidden() {
    let refusing = |protection: i32, bound: f64| {
        let thread = std::thread::spawn(move || {
            let step = |code: u32, jt, jf, k| libc::sock_filter {
                code: code as u16,
                jt,
                jf,
                k,
            };
            let (load, is_equal) = (
                libc::BPF_LD | libc::BPF_W | libc::BPF_ABS,
                libc::BPF_JMP | libc::BPF_JEQ,
            );
            let mut steps = [
                step(load, 0, 0, 0),
                step(is_equal, 1, 0, libc::SYS_mmap as u32),
                step(is_equal, 0, 4, libc::SYS_mprotect as u32),
                // The third argument.
                step(load, 0, 0, 32),
                step(libc::BPF_ALU | libc::BPF_AND, 0, 0, protection as u32),
                step(is_equal, 0, 1, protection as u32),
                step(
                    libc::BPF_RET,
                    0,
                    0,
                    libc::SECCOMP_RET_ERRNO | libc::EACCES as u32,
                ),
                step(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ALLOW),
            ];
            let filter = libc::sock_fprog {
                len: steps.len() as u16,
                filter: steps.as_mut_ptr(),
            };
            // SAFETY: these are the arguments that the two requests take, and the filter outlives the call.
            unsafe {
                assert_eq!(
                    libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64),
                    0
                );
                let mode = u64::from(libc::SECCOMP_MODE_FILTER);
                assert_eq!(
                    libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter),
                    0
                );
            }
            generated_rows(&count_below(bound), 100_000)
        });
        thread.join().unwrap()
    };
    let all = Isa::best().width().map_or(0, |_| 100_000);
    assert_eq!(refusing(libc::PROT_WRITE | libc::PROT_EXEC, 0.25), all);
    assert_eq!(refusing(libc::PROT_EXEC, 0.125), 0);
}

#[test]
fn the_primitives_give_the_references_results() {
    use manylane_kernel::suite::{PRIMITIVE_ROWS, PrimitiveCase};
    for case in PrimitiveCase::all() {
        for lengths in [&PRIMITIVE_ROWS[..], &[150_000]] {
            let verdict = case.check(&Cpu::default(), lengths);
            assert_eq!(verdict, Ok(()), "{}", case.name());
        }
    }
}

#[test]
fn the_work_on_vectors_gives_the_references_results() {
    for (isa, case) in Isa::available()
        .into_iter()
        .flat_map(|isa| VectorCase::all().map(move |case| (isa, case)))
    {
        let shapes = [&VECTOR_SHAPES[..], &[[1100, 37, 40], [2, 4097, 16]]].concat();
        assert_eq!(
            case.check(&Cpu::new(isa), &shapes),
            Ok(()),
            "{} on {isa:?}",
            case.name()
        );
    }
}
