//! The work on vectors, on every device.

use std::sync::Arc;
use std::time::Instant;

use manylane_kernel::suite::{CaseError, VECTOR_SHAPES, VectorCase};
use manylane_kernel::vector::{Element, ListsBuf, Map, VectorRows};
use manylane_kernel::{Chunk, Column, DeviceError, Morsel, ResumePoint, RunStats, Type, reference};

use super::{case, check, lesser_device};
use crate::driver::cuda::Nvrtc;
use crate::print::VectorProgram;
use crate::testing::{oclgrind_log, test_devices, test_nvrtc};
use crate::{Accelerator, Api, CacheRequest, open};

fn check_all(device: &dyn Accelerator, limit_bytes: u64, shapes: &[[usize; 3]]) {
    let vectors = device.vectors(limit_bytes).unwrap();
    for case in VectorCase::all() {
        assert_eq!(
            case.check(&*vectors, shapes),
            Ok(()),
            "{} on {}",
            case.name(),
            device.name()
        );
    }
}

#[test]
fn each_gives_the_references_result() {
    for device in test_devices() {
        check_all(&*device, 1 << 30, &VECTOR_SHAPES);
        check_all(&*device, 1 << 30, &[[20_000, 4, 2], [2, 4096, 1]]);
    }
}

#[test]
fn rows_and_matrices_larger_than_the_device_go_in_pieces() {
    for shares_memory in [false, true] {
        let Some(device) = lesser_device(|has| has.shares_memory = shares_memory) else {
            return;
        };
        check_all(&*device, 256 << 10, &[[131, 64, 77]]);
        assert!(device.memory_usage().peak_bytes <= 256 << 10);
        let too_long = VectorCase::Transforms(Element::F32)
            .check(&*device.vectors(256 << 10).unwrap(), &[[1, 4096, 1]]);
        assert!(too_long.unwrap_err().to_string().contains("at least 513KB"));
    }
}

#[test]
fn a_device_without_f64_still_multiplies_and_transforms_f32() {
    let Some(device) = lesser_device(|has| has.f64 = false) else {
        return;
    };
    let vectors = device.vectors(1 << 30).unwrap();
    for case in VectorCase::all() {
        let is_declined = matches!(case, VectorCase::Maps(_)) || case.name().ends_with("f64");
        match case.check(&*vectors, &[[9, 8, 9]]) {
            Err(CaseError::Device(DeviceError::Declined(_))) if is_declined => {}
            verdict => assert!(
                verdict.is_ok() && !is_declined,
                "{}: {verdict:?}",
                case.name()
            ),
        }
    }
}

#[test]
fn resident_vectors_are_read_from_any_row() {
    let Some(gpu) = lesser_device(|_| {}) else {
        return;
    };
    let cache_column = |morsel: &Morsel<'_>, column: usize| {
        let chunks = morsel.chunks.iter().map(|chunk| Chunk {
            rows: chunk.rows,
            columns: vec![chunk.columns[column]],
        });
        let request = CacheRequest {
            column: &Morsel::new(0, chunks.collect()),
            ty: Type::U64,
            limit_bytes: 1 << 22,
            since: Instant::now(),
        };
        gpu.cache_column(&Arc::default(), &request, &mut RunStats::default())
            .unwrap()
    };
    let case = case("distances between vectors");
    let whole = case.morsel(0, &[700, 1, case.rows]);
    let kept = Morsel {
        resident: vec![cache_column(&whole, 0), None, cache_column(&whole, 2)],
        ..whole.clone()
    };
    let [kept, whole] = [kept, whole].map(|m| {
        m.part(
            case.kernel.columns(),
            ResumePoint { row: 13, skip: 0 },
            case.rows,
        )
    });
    let (program, mut stats) = (gpu.compile(&case.kernel).unwrap(), RunStats::default());
    let got = program
        .start_with(&[], &case.tables)
        .unwrap()
        .run(&kept, &mut stats)
        .unwrap();
    assert!(got == reference::run_with(&case.kernel, &[], &case.tables, &whole));
    assert!(stats.bytes_resident > 0);

    let all = ListsBuf::new(Element::F16, &[vec![1.0, -2.0], vec![-3.0, 4.0]]);
    let copy = cache_column(&Morsel::single(2, vec![Column::Lists(all.lists())]), 0).unwrap();
    let (lists, mut stats) = (all.lists().slice(1..2), RunStats::default());
    let rows = VectorRows {
        lists,
        len: 2,
        copy: Some((&copy, 1)),
    };
    let got = gpu
        .vectors(1 << 22)
        .unwrap()
        .map(Map::Relu, rows, lists, &mut stats)
        .unwrap();
    assert_eq!(
        (Vec::from_iter(got.list().iter()), stats.bytes_uploaded),
        (vec![0.0, 4.0], 0)
    );
}

#[test]
fn they_compile_for_sm_90() {
    let precise = [Element::F32, Element::F64].into_iter();
    let programs =
        precise.flat_map(|real| [VectorProgram::Product(real), VectorProgram::Transform(real)]);
    for program in programs
        .chain([VectorProgram::Map, VectorProgram::Prefilter])
        .filter(|_| test_nvrtc())
    {
        let cubin = Nvrtc::get()
            .unwrap()
            .compile(&program.source(Api::Cuda, true), 90)
            .unwrap();
        assert!(cubin.starts_with(b"\x7fELF"));
    }
}

#[test]
fn they_are_clean_under_oclgrind() {
    let options = ["--build-options", "-cl-opt-disable", "--max-wgsize", "32"];
    let log = oclgrind_log(&options, || {
        let device = open(Api::OpenCl, 0).unwrap();
        check_all(&*device, 1 << 24, &[[17, 2, 130], [2, 256, 1], [3, 9, 5]]);
        let mut measures = case("distances between vectors").clone();
        measures.rows = 20;
        check(&measures, &*device);
    });
    assert_eq!(log.unwrap_or_default(), "");
}
