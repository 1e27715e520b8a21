//! One suite for every device. Each helper asserts that kernels ran where they were meant to.

mod accelerate;
mod auto;
mod cost_model;
mod datafusion_suite;
mod expressions;
mod faults;
mod groups;
mod layers;
mod limits;
mod lossless_text;
mod morsels;
mod names;
mod ordering;
mod parquet;
mod planner;
mod plans;
mod property;
mod reading;
mod relations;
mod residency;
mod scripts;
mod semi_joins;
mod shapes;
mod sharing;
mod streams;
mod sweeps;
mod tables;
mod vectors;
mod verification;
mod windows;

use std::collections::HashSet;
use std::sync::{Arc, LazyLock, Mutex};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result;
use datafusion::physical_plan::ExecutionPlan;
use futures::TryStreamExt;
use manylane::{DeviceName, Devices, Execution, Options, STACK_BYTES, Session, statements};
use manylane_engine::Settings;
use manylane_gpu::{Accelerator, Api, DiskCache, Profile, testing};
use manylane_placement::DeviceRegistry;

/// The CPU, then each GPU that is present.
fn devices() -> Vec<DeviceName> {
    let gpus = testing::test_devices()
        .into_iter()
        .map(|device| device.name().parse().unwrap());
    std::iter::once(DeviceName::CPU).chain(gpus).collect()
}

/// Three threads, so that results do not depend on the machine.
fn options(device: DeviceName) -> Options {
    Options::default()
        .with_devices(Devices::Named(vec![device]))
        .with_threads(3.try_into().unwrap())
}

/// Its batches are small, so that a small table has several, and the CPU generates code however few the rows.
fn session(device: DeviceName) -> Session {
    let session = Session::new(options(device)).unwrap();
    let state = session.context().state_ref();
    for (key, value) in [
        ("datafusion.execution.batch_size", "8192"),
        ("manylane.machine_code", "always"),
    ] {
        state
            .write()
            .config_mut()
            .options_mut()
            .set(key, value)
            .unwrap();
    }
    session
}

/// The warnings that a session has given.
type WarningLog = Arc<Mutex<Vec<String>>>;

fn session_with_warnings(devices: &str) -> (Session, WarningLog) {
    let warnings = WarningLog::default();
    let logged = warnings.clone();
    let options = options(DeviceName::CPU)
        .with_devices(devices.parse().unwrap())
        .with_warning_handler(move |warning| logged.lock().unwrap().push(warning.to_owned()));
    (Session::new(options).unwrap(), warnings)
}

/// Makes `gpu` the only one that `session` can reach, as `opencl:0`.
fn set_only_gpu(session: &Session, gpu: &Arc<dyn Accelerator>, profile: Profile) {
    let state = session.context().state_ref();
    let mut state = state.write();
    let settings = state
        .config_mut()
        .options_mut()
        .extensions
        .get_mut::<Settings>();
    settings.unwrap().registry =
        DeviceRegistry::of(&[(gpu.clone(), profile)], DiskCache::default());
}

/// Runs `test` with the stacks that the program has.
fn block_on<T: Send>(test: impl AsyncFnOnce() -> T + Send) -> T {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if std::env::var_os("OCLGRIND_LOG").is_some() {
        // Oclgrind runs one kernel at a time, and aborts if it is given two.
        runtime.max_blocking_threads(1);
    }
    let runtime = runtime
        .worker_threads(2)
        .enable_all()
        .thread_stack_size(STACK_BYTES)
        .build()
        .unwrap();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
        let thread = thread
            .spawn_scoped(scope, || runtime.block_on(test()))
            .unwrap();
        thread
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn cells(batches: &[RecordBatch]) -> Vec<Vec<String>> {
    let options = FormatOptions::new().with_null("NULL");
    let rows = batches
        .iter()
        .flat_map(|batch| (0..batch.num_rows()).map(move |row| (batch, row)));
    rows.map(|(batch, row)| {
        let cell = |column| {
            ArrayFormatter::try_new(column, &options)
                .unwrap()
                .value(row)
                .to_string()
        };
        batch
            .columns()
            .iter()
            .map(|column| cell(column.as_ref()))
            .collect()
    })
    .collect()
}

/// The rows of `execution`, each as its cells with spaces between.
async fn lines(execution: &mut Execution) -> Result<Vec<String>> {
    let batches: Vec<RecordBatch> = execution.try_collect().await?;
    Ok(cells(&batches).iter().map(|row| row.join(" ")).collect())
}

/// The text of the last statement's rows.
async fn text(session: &Session, sql: &str) -> String {
    lines(&mut session.sql(sql).await.unwrap())
        .await
        .unwrap()
        .join("\n")
}

async fn verify(session: &Session, sql: &str) -> Result<Execution> {
    session.verify(statements(sql).next().unwrap()?).await
}

/// The rows of a query that agrees with DataFusion and ran on `device`.
async fn checked(session: &Session, device: DeviceName, sql: &str) -> Vec<String> {
    let mut execution = verify(session, sql)
        .await
        .unwrap_or_else(|error| panic!("{sql}: {error}"));
    assert_ran(&execution, device, sql);
    lines(&mut execution).await.unwrap()
}

/// The rows that the scans of an `execution` that has ended have read, and not skipped by statistics.
fn rows_scanned(execution: &Execution) -> usize {
    fn of(plan: &Arc<dyn ExecutionPlan>) -> usize {
        let metrics = plan
            .metrics()
            .filter(|_| plan.children().is_empty())
            .unwrap_or_default();
        let dropped = metrics
            .sum_by_name("pushdown_rows_pruned")
            .map_or(0, |rows| rows.as_usize());
        dropped
            + metrics.output_rows().unwrap_or(0)
            + plan.children().into_iter().map(of).sum::<usize>()
    }
    execution.plan().map_or(0, of)
}

#[track_caller]
fn assert_ran(execution: &Execution, device: DeviceName, sql: &str) {
    let used: Vec<DeviceName> = execution.usage().rows.into_keys().collect();
    assert_eq!(used, [device], "the devices that ran a kernel of: {sql}");
}

/// Compiles each kernel of `execution` for an H100, once.
fn compile_for_cuda(execution: &Execution) {
    static COMPILED: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);
    if testing::test_nvrtc() {
        for kernel in execution
            .pipelines()
            .flat_map(|pipeline| pipeline.kernels().unwrap())
        {
            if COMPILED
                .lock()
                .unwrap()
                .insert(manylane_gpu::source(&kernel, Api::Cuda))
            {
                manylane_gpu::compile_for_cuda(&kernel, 90).unwrap();
            }
        }
    }
}
