//! Resident columns, the limit on memory, and memory that is shared with the host.

use std::sync::Arc;
use std::time::Instant;

use manylane_kernel::suite::quick_cases;
use manylane_kernel::{Chunk, Column, Morsel, ResumePoint, RunStats, Type, reference};

use super::{case, check, identity, lesser_device, morsel_of};
use crate::{Accelerator, CacheEntry, CacheRequest, MemoryBudget};

const LIMIT: u64 = 1 << 20;

fn cache_column(
    gpu: &dyn Accelerator,
    entry: &Arc<CacheEntry>,
    values: &[i32],
    since: Instant,
) -> bool {
    let request = CacheRequest {
        column: &morsel_of(values),
        ty: Type::I32,
        limit_bytes: LIMIT,
        since,
    };
    let kept = gpu.cache_column(entry, &request, &mut RunStats::default());
    kept.unwrap().is_some()
}

#[test]
fn any_columns_may_be_resident_from_any_row() {
    for shares_memory in [false, true] {
        let Some(gpu) = lesser_device(|has| has.shares_memory = shares_memory) else {
            return;
        };
        let case = case("filters");
        let (types, whole) = (case.kernel.columns(), case.morsel(0, &[700, 1, case.rows]));
        assert!(types.contains(&Type::Bool) && types.len() > 1);
        let program = gpu.compile(&case.kernel).unwrap();
        let mut runner = program.start(&case.arguments).unwrap();
        for parity in [0, 1] {
            let resident = types.iter().enumerate().map(|(index, &ty)| {
                let chunks = whole.chunks.iter().map(|chunk| Chunk {
                    rows: chunk.rows,
                    columns: vec![chunk.columns[index]],
                });
                // So small a limit makes the upload take several pieces.
                let request = CacheRequest {
                    column: &Morsel::new(0, chunks.collect()),
                    ty,
                    limit_bytes: 1 << 16,
                    since: Instant::now(),
                };
                let kept = || gpu.cache_column(&Arc::default(), &request, &mut RunStats::default());
                (index % 2 == parity).then(|| kept().unwrap().unwrap())
            });
            let mut morsel = whole.clone();
            morsel.resident = resident.collect();
            for chunk in &mut morsel.chunks {
                let columns = chunk.columns.iter_mut().skip(parity).step_by(2);
                columns.for_each(|column| *column = Column::AllTrue);
            }
            for row in [0, 13, 1_000] {
                let [got, want] = [&morsel, &whole]
                    .map(|m| m.part(types, ResumePoint { row, skip: 0 }, case.rows));
                let mut stats = RunStats::default();
                let got = runner.run(&got, &mut stats).unwrap();
                assert!(got == reference::run(&case.kernel, &case.arguments, &want));
                assert!(stats.bytes_resident > 0);
            }
        }
    }
}

#[test]
fn a_copy_that_is_too_short_or_anothers_is_refused() {
    let (Some(gpu), Some(other)) = (lesser_device(|_| {}), lesser_device(|_| {})) else {
        return;
    };
    let entry = Arc::default();
    assert!(cache_column(&*gpu, &entry, &[1, 2, 3], Instant::now()));
    for (gpu, resident_row, runs) in [(&gpu, 1, true), (&gpu, 2, false), (&other, 0, false)] {
        let morsel = Morsel {
            resident: vec![entry.get()],
            resident_row,
            ..Morsel::single(2, vec![Column::AllTrue])
        };
        let mut runner = gpu
            .compile(&identity(Type::I32))
            .unwrap()
            .start(&[])
            .unwrap();
        assert_eq!(runner.run(&morsel, &mut RunStats::default()).is_ok(), runs);
    }
}

#[test]
fn the_column_used_least_recently_is_evicted() {
    let Some(gpu) = lesser_device(|_| {}) else {
        return;
    };
    let third = vec![0; MemoryBudget::of(LIMIT).resident_bytes as usize / 3 / 4];
    let entries: [Arc<CacheEntry>; 5] = Default::default();
    let filled = || entries.each_ref().map(|entry| u8::from(entry.is_filled()));
    let scan = Instant::now();
    let kept = entries
        .each_ref()
        .map(|entry| cache_column(&*gpu, entry, &third, scan));
    assert_eq!(
        kept,
        [true, true, true, false, false],
        "a scan spares its own start"
    );

    entries[0].get();
    assert!(cache_column(&*gpu, &entries[3], &third, Instant::now()));
    assert_eq!(filled(), [1, 0, 1, 1, 0]);

    let in_use = entries[2].get();
    entries[0].get().and(entries[3].get());
    assert!(cache_column(&*gpu, &entries[4], &third, Instant::now()));
    assert_eq!(filled(), [0, 0, 1, 1, 1]);

    drop((in_use, entries));
    assert_eq!(gpu.memory_usage().resident_bytes, 0);
    assert!(gpu.memory_usage().peak_bytes <= LIMIT);
}

#[test]
fn many_threads_stream_within_the_limit() {
    let Some(gpu) = lesser_device(|_| {}) else {
        return;
    };
    let (kernel, values) = (identity(Type::I32), Vec::from_iter(0..LIMIT as i32));
    let want = reference::run(&kernel, &[], &morsel_of(&values));
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                let mut runner = gpu.compile(&kernel).unwrap().start(&[]).unwrap();
                runner.limit_memory(LIMIT);
                assert!(
                    runner
                        .run(&morsel_of(&values), &mut RunStats::default())
                        .unwrap()
                        == want
                );
            });
        }
    });
    assert!(gpu.memory_usage().peak_bytes <= LIMIT / 4);
}

#[test]
fn every_sink_works_in_shared_memory() {
    if let Some(gpu) = lesser_device(|has| has.shares_memory = true) {
        quick_cases().iter().for_each(|case| check(case, &*gpu));
        check(case("repeated rows"), &*gpu);
    }
}
