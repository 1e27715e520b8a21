//! Placement's cost model on simulated machines, against each fixed choice of devices.
//!
//! The kernels are the real ones of `manylane bench`, and the GPUs have published figures, not measured
//! ones. The simulation shares no formula with the cost model: it follows each morsel through a thread, the
//! link and the card, which each do one thing at a time.

use manylane::{DeviceName, workloads};
use manylane_gpu::Profile;
use manylane_gpu::testing::Folder;
use manylane_kernel::Cost;
use manylane_placement::{GpuState, HOST_COPY, RemainingWork, choose};

use crate::{block_on, lines, session};

/// One thread's nanoseconds for a row, in the kernel and outside it, on Zen 5 with AVX-512.
const ON_THE_CPU: [(&str, f64, f64); 7] = [
    ("vecadd", 1.4, 0.3),
    ("disc", 1.0, 0.1),
    ("leibniz", 1.2, 0.01),
    ("haversine", 12.0, 0.3),
    ("haversine_f32", 12.0, 0.3),
    ("rollup", 7.0, 1.5),
    ("parquet", 10.0, 90.0),
];

const BATCH_ROWS: f64 = 32_768.0;
const QUEUES: usize = 8;

/// What every choice spends on planning the query.
const PLANNING: f64 = 0.0005;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Devices {
    Cpu,
    Gpu,
    Both,
    CostModel,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Start {
    Cold,
    Warm,
    Resident,
}

#[derive(Clone)]
struct Thread {
    clock: f64,
    rows: f64,
    morsel_rows: f64,
    /// When each of its morsels is back from the GPU.
    gpu_tasks: Vec<f64>,
}

fn gpu_state(work: &RemainingWork, profile: Profile, start: Start) -> GpuState {
    GpuState {
        profile,
        queues: QUEUES as f64,
        kept_bytes: work.cost.input_bytes,
        kept_share: f64::from(start == Start::Resident),
        setup: f64::from(start == Start::Cold) * (profile.open + profile.compile),
        slowdown: [1.0; 2],
        has_joined: false,
    }
}

/// The seconds that `work` takes, and the rows that the GPU took.
fn simulate(work: &RemainingWork, mut gpu_state: GpuState, devices: Devices) -> (f64, f64) {
    let (gpu, cost, ready_at) = (gpu_state.profile, work.cost, gpu_state.setup);
    let (up, down) = (
        cost.input_bytes * (1.0 - gpu_state.kept_share),
        cost.output_bytes,
    );
    let link = |bytes: f64, rate: f64| if gpu.shares_memory { 0.0 } else { bytes / rate };
    let memory = (cost.input_bytes + down + 32.0 * cost.scattered) / gpu.memory;
    let kernel = memory.max(cost.f64 / gpu.f64 + cost.simple / gpu.f32);
    let stages = [link(up, gpu.upload), kernel, link(down, gpu.download)];
    let largest = (0.02 / stages.iter().sum::<f64>())
        .min(64e6 / (up + down))
        .min(16e6);
    let share = work.rows / work.threads;
    let thread = Thread {
        clock: 0.0,
        rows: share,
        morsel_rows: if devices == Devices::Both {
            BATCH_ROWS
        } else {
            2e6
        },
        gpu_tasks: Vec::new(),
    };
    let mut threads = vec![thread; work.threads as usize];
    let (mut free_at, mut gpu_rows, mut end) = ([0.0_f64; 3], 0.0, 0.0_f64);
    // A device is only opened if the cost model wants it for the work as a whole.
    let is_wanted = devices != Devices::CostModel || !choose(work, &[gpu_state]).parts.is_empty();
    gpu_state.setup = 0.0;
    loop {
        let left = RemainingWork {
            rows: threads.iter().map(|thread| thread.rows).sum(),
            threads: threads.iter().filter(|thread| thread.rows > 0.0).count() as f64,
            ..*work
        };
        let busy = (0..threads.len()).filter(|&index| threads[index].rows > 0.0);
        let Some(index) = busy.min_by(|&a, &b| threads[a].clock.total_cmp(&threads[b].clock))
        else {
            return (PLANNING + end, gpu_rows);
        };
        let now = threads[index].clock;
        threads
            .iter_mut()
            .for_each(|thread| thread.gpu_tasks.retain(|&back| back > now));
        let gpu_tasks: Vec<f64> = threads.iter().flat_map(|t| t.gpu_tasks.clone()).collect();
        let thread = &mut threads[index];
        // The most rows for the GPU, and whether the CPU takes none.
        let (most, is_sole) = match devices {
            Devices::Gpu => (f64::MAX, true),
            _ if devices == Devices::Cpu || now < ready_at || !is_wanted => (0.0, false),
            Devices::CostModel => match choose(&left, &[gpu_state]).parts[..] {
                [part] => (part.most_rows, part.is_sole),
                _ => (0.0, false),
            },
            _ => (f64::MAX, false),
        };
        let rows;
        if most > 0.0 && gpu_tasks.len() < QUEUES && thread.gpu_tasks.len() < 2 {
            rows = (thread.morsel_rows.min(most).min(largest).max(BATCH_ROWS)).min(thread.rows);
            thread.clock = now.max(ready_at) + rows * (work.other + (up + down) / HOST_COPY);
            let mut time = thread.clock;
            for (free_at, stage) in free_at.iter_mut().zip(stages) {
                *free_at = time.max(*free_at) + rows * stage;
                time = *free_at + gpu.launch;
            }
            thread.gpu_tasks.push(time + 40e-6);
            thread.morsel_rows *= 4.0;
            (end, gpu_rows, gpu_state.has_joined) = (end.max(time + 40e-6), gpu_rows + rows, true);
        } else if is_sole {
            rows = 0.0;
            thread.clock = gpu_tasks.into_iter().fold(f64::MAX, f64::min);
        } else {
            // Longer steps keep a large query's simulation short.
            let next = gpu_tasks
                .into_iter()
                .chain([ready_at])
                .filter(|&time| time > now)
                .fold(f64::MAX, f64::min);
            let undisturbed = (next - now) / (work.kernel + work.other);
            rows = undisturbed
                .min(share / 100.0)
                .max(BATCH_ROWS)
                .min(thread.rows);
            thread.clock += rows * (work.kernel + work.other);
            end = end.max(thread.clock);
        }
        thread.rows -= rows;
    }
}

/// Of the workload's first kernel, which reads its input.
async fn cost(name: &str) -> Cost {
    let (workload, folder) = (workloads::named(name).unwrap(), Folder::new());
    let script = workload.setup(100_000, folder.path()) + &workload.query(100_000, folder.path());
    let mut execution = session(DeviceName::CPU).sql(&script).await.unwrap();
    lines(&mut execution).await.unwrap();
    let first = execution.pipelines().last().unwrap();
    first.kernels().unwrap()[0].cost()
}

#[test]
fn the_cost_model_is_within_a_tenth_of_the_best_fixed_choice() {
    // `auto` leaves a sort on the CPU, and the work on vectors is no kernel: the tests in `auto` place that.
    assert!(
        workloads::ALL
            .iter()
            .map(|w| w.name)
            .filter(|name| !["sort", "matmul", "fft"].contains(name))
            .eq(ON_THE_CPU.map(|w| w.0))
    );
    let (mut misses, mut cases, mut gains) = (Vec::new(), 0, 0);
    for (name, kernel, other) in ON_THE_CPU {
        let cost = block_on(async || cost(name).await);
        let has_table = workloads::named(name).unwrap().table_bytes_per_row > 0;
        let starts = &[Start::Cold, Start::Warm, Start::Resident][..2 + usize::from(has_table)];
        let machines = [2.0, 16.0]
            .into_iter()
            .flat_map(|threads| Profile::PUBLISHED.map(|gpu| (threads, gpu)));
        for (threads, (gpu, profile)) in machines {
            for (&start, power) in starts
                .iter()
                .flat_map(|s| (4..=9).map(move |power| (s, power)))
            {
                let rows = 10_f64.powi(power);
                let work = RemainingWork {
                    rows,
                    threads: (rows / BATCH_ROWS).ceil().min(threads),
                    kernel: kernel * 1e-9,
                    other: other * 1e-9,
                    cost,
                };
                let run = |devices| simulate(&work, gpu_state(&work, profile, start), devices);
                let fixed =
                    [Devices::Cpu, Devices::Gpu, Devices::Both].map(|devices| run(devices).0);
                let (best, (seconds, gpu_rows)) = (
                    fixed.into_iter().fold(f64::MAX, f64::min),
                    run(Devices::CostModel),
                );
                let case = format!("{name}, {rows} rows, {gpu}, {threads} threads, {start:?}");
                assert!(name != "vecadd" || gpu_rows == 0.0, "{case}");
                // In a few milliseconds, which thread gets a queue first decides more than the cost model does.
                assert!(
                    seconds < if best < 0.01 { 1.2 } else { 1.1 } * best,
                    "{case}: {seconds} s against {fixed:?}"
                );
                if seconds > 1.1 * best {
                    misses.push(format!("{case}: {seconds:.5} s against {fixed:.5?}"));
                }
                cases += 1;
                gains += u32::from(seconds < fixed[0] / 2.0);
            }
        }
    }
    assert!(100 * misses.len() < cases, "{}", misses.join("\n"));
    assert!(gains > 50, "the GPUs halve the time in only {gains} cases");
    println!(
        "{} of {cases} cases miss by more than a tenth: {misses:#?}",
        misses.len()
    );
}

#[test]
fn vector_addition_is_never_shipped_however_slow_the_cpu() {
    let cost = block_on(async || cost("vecadd").await);
    for (_, profile) in Profile::PUBLISHED {
        for (kernel, start) in [1e-9, 1e-6]
            .into_iter()
            .flat_map(|k| [(k, Start::Warm), (k, Start::Resident)])
        {
            let work = RemainingWork {
                rows: 1e12,
                threads: 1.0,
                kernel,
                other: 0.0,
                cost,
            };
            assert_eq!(choose(&work, &[gpu_state(&work, profile, start)]).parts, []);
        }
    }
}
