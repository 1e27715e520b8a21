//! Sharing devices and programs, between threads and between queries.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;

use manylane_kernel::{
    BinaryOp, Builder, CompareOp, Device, DeviceError, Kernel, RunStats, Sink, Type, reference,
};

use super::{identity, morsel_of};
use crate::driver::opencl::OpenCl;
use crate::driver::{Driver, Pinned, Result, SaveImage};
use crate::launch::{CACHED_PROGRAMS, Gpu};
use crate::testing::{present, test_devices};
use crate::{Api, Capabilities, DeviceInfo, DiskCache, open};

#[test]
fn threads_share_one_device_and_one_program() {
    const THREADS: usize = 6;
    let mut b = Builder::new();
    let (x, divisor) = (b.column(Type::I32), b.argument(Type::I32));
    let remainder = b.binary(BinaryOp::Rem, x, divisor);
    let keep = b.compare_with(CompareOp::Eq, remainder, 1);
    b.filter(keep);
    let quotient = b.binary(BinaryOp::Div, x, divisor);
    let kernel = b.finish(Sink::Emit(vec![quotient])).unwrap();
    let values: Vec<i32> = (0..40_000).collect();

    for device in test_devices() {
        let all_ready = Barrier::new(THREADS);
        // Each thread has its own argument and lengths, so a mix-up changes the result.
        let work = |thread: usize| {
            all_ready.wait();
            let program = device.compile(&kernel).unwrap();
            let arguments = [(thread as i32 + 2).into()];
            let mut runner = program.clone().start(&arguments).unwrap();
            for round in 0..20 {
                let morsel = morsel_of(&values[round..][..1 + (thread + round) * 7_919 % 39_000]);
                let got = runner.run(&morsel, &mut RunStats::default()).unwrap();
                assert!(
                    got == reference::run(&kernel, &arguments, &morsel),
                    "{device:?}"
                );
            }
            program
        };
        let programs = thread::scope(|scope| {
            let threads: [_; THREADS] = std::array::from_fn(|i| scope.spawn(move || work(i)));
            threads.map(|thread| thread.join().unwrap())
        });
        assert!(
            programs
                .iter()
                .all(|program| Arc::ptr_eq(program, &programs[0]))
        );
    }
}

#[test]
fn ever_wider_launches_of_one_kernel_may_come_from_several_threads() {
    const MOST_GROUPS: usize = 100;
    let Some(driver) = present("opencl", open(Api::OpenCl, 0).and_then(|_| OpenCl::open(0))) else {
        return;
    };
    // The first lane is slow, so that launches overlap.
    let source = "__kernel void run(volatile __global int* out) {
        size_t lane = get_global_id(0);
        for (int i = 0; i < (lane ? 1 : 2000000); i++) out[lane] = get_num_groups(0);
    }";
    let next = AtomicUsize::new(1);
    let work = || {
        let (function, _) = driver.compile(source, None).unwrap();
        let queue = driver.queue().unwrap();
        let out = driver.allocate(4 * MOST_GROUPS).unwrap();
        while let groups @ ..=MOST_GROUPS = next.fetch_add(1, Ordering::Relaxed) {
            let mut got = vec![0_i32; groups];
            // SAFETY: `out` has a number for each lane, and `got` outlives the wait.
            unsafe {
                driver
                    .launch(&queue, &function, groups, 1, &[&out])
                    .unwrap();
                let to = bytemuck::cast_slice_mut(&mut got);
                driver.download(&queue, &out, 0, to).unwrap();
            }
            driver.wait(&queue).unwrap();
            assert_eq!(got, vec![groups as i32; groups]);
        }
    };
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(work))));
}

#[test]
fn a_device_is_opened_once() {
    for (first, second) in test_devices().iter().zip(&test_devices()) {
        assert!(Arc::ptr_eq(first, second));
    }
}

#[test]
fn the_cache_is_bounded_and_keeps_what_was_used_last() {
    let driver = Compiler(Arc::default());
    let token = driver.0.clone();
    let device = Gpu::new(driver, Compiler::info(), DiskCache::default());
    let live_programs = || Arc::strong_count(&token) - 2;
    let compile = |number| Arc::downgrade(&device.compile(&numbered(number)).unwrap());

    let (popular, forgotten) = (compile(0), compile(1));
    for number in 2..3 * CACHED_PROGRAMS {
        compile(number);
        assert!(compile(0).ptr_eq(&popular));
        assert_eq!(live_programs(), CACHED_PROGRAMS.min(number + 1));
    }
    assert!(forgotten.upgrade().is_none());

    let declined = device.compile(&identity(Type::F64));
    assert!(matches!(declined, Err(DeviceError::Declined(_))));
    assert_eq!(live_programs(), CACHED_PROGRAMS);
}

fn numbered(number: usize) -> Kernel {
    let mut b = Builder::new();
    let constant = b.constant(number as u64);
    b.finish(Sink::Emit(vec![constant])).unwrap()
}

/// A driver without `f64` that only compiles. Each of its functions holds its token.
struct Compiler(Arc<()>);

impl Compiler {
    fn info() -> DeviceInfo {
        DeviceInfo {
            name: "compiler:0".to_owned(),
            model: String::new(),
            vendor: String::new(),
            driver: String::new(),
            memory_bytes: 0,
            is_software: true,
            capabilities: Capabilities {
                f64: false,
                ..Capabilities::ALL
            },
        }
    }
}

impl Pinned for () {
    fn words(&mut self) -> &mut [u64] {
        &mut []
    }
}

fn cannot_run() -> Result<()> {
    Err(DeviceError::Failed("this driver only compiles".to_owned()))
}

impl Driver for Compiler {
    const API: Api = Api::OpenCl;

    type Function = Arc<()>;
    type Queue = ();
    type Buffer = ();
    type Pinned = ();

    fn identity(&self) -> String {
        String::new()
    }

    fn free_bytes(&self) -> Option<u64> {
        None
    }

    fn compile(&self, _: &str, _: Option<SaveImage<'_>>) -> Result<(Arc<()>, usize)> {
        self.load(&[])
    }

    fn load(&self, _: &[u8]) -> Result<(Arc<()>, usize)> {
        Ok((self.0.clone(), 1))
    }

    fn queue(&self) -> Result<()> {
        cannot_run()
    }

    fn allocate(&self, _: usize) -> Result<()> {
        cannot_run()
    }

    fn allocate_pinned(&self, _: usize) -> Result<()> {
        cannot_run()
    }

    unsafe fn upload(&self, _: &(), _: &[u8], _: &(), _: usize) -> Result<()> {
        cannot_run()
    }

    unsafe fn download(&self, _: &(), _: &(), _: usize, _: &mut [u8]) -> Result<()> {
        cannot_run()
    }

    unsafe fn launch(&self, _: &(), _: &Arc<()>, _: usize, _: usize, _: &[&()]) -> Result<()> {
        cannot_run()
    }

    fn wait(&self, _: &()) -> Result<()> {
        cannot_run()
    }
}
