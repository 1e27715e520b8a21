use manylane_kernel::suite::{Case, cases, random_case};
use manylane_kernel::{Builder, Column, Device, DeviceError, Morsel, RunStats, Sink, Type};

use crate::{BLOCK_ROWS, Cpu, Isa, MAX_TILE_ROWS};

fn check_everywhere(case: &Case) {
    for isa in Isa::available() {
        for tile_rows in [BLOCK_ROWS, MAX_TILE_ROWS] {
            if let Err(error) = case.check(&Cpu { isa, tile_rows }) {
                let (name, kernel, isa) = (&case.name, &case.kernel, isa.name());
                panic!("{name} with {isa} and tiles of {tile_rows}: {error}\n{kernel}");
            }
        }
    }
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
