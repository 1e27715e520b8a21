//! The CUDA source, as far as NVRTC can check it without a card.

use manylane_kernel::suite::random_case;
use manylane_kernel::{BinaryOp, Builder, Kernel, Sink, Type, UnaryOp};

use super::loading::assert_unavailable;
use super::{CASES, identity, long_case};
use crate::driver::cuda::Nvrtc;
use crate::testing::test_nvrtc;
use crate::{Api, compile_for_cuda, print};

#[track_caller]
fn assert_compiles(name: &str, source: &str) {
    match Nvrtc::get().unwrap().compile(source, 90) {
        Ok(cubin) => assert!(cubin.starts_with(b"\x7fELF"), "{name} gave no cubin"),
        Err(error) => panic!("{name}: {error}"),
    }
}

/// An architecture that NVRTC does not know gets PTX.
fn ptx(kernel: &Kernel) -> String {
    let mut text = compile_for_cuda(kernel, 9_999).unwrap();
    assert_eq!(text.pop(), Some(0), "the driver reads PTX up to a zero");
    String::from_utf8(text).unwrap()
}

#[test]
fn every_suite_kernel_compiles_for_sm_90() {
    if !test_nvrtc() {
        return;
    }
    assert_compiles("the compactor", &print::compactor(Api::Cuda));
    for case in CASES.iter().cloned().chain((0..12).map(random_case)) {
        assert_compiles(&case.name, &crate::source(&case.kernel, Api::Cuda));
    }
}

#[test]
fn a_kernel_of_4000_instructions_compiles() {
    if test_nvrtc() {
        let case = long_case(4_000);
        assert_compiles(&case.name, &crate::source(&case.kernel, Api::Cuda));
    }
}

#[test]
fn float_arithmetic_is_rounded_as_written() {
    if !test_nvrtc() {
        return;
    }
    for ty in [Type::F32, Type::F64] {
        let mut b = Builder::new();
        let (x, y) = (b.column(ty), b.column(ty));
        let product = b.binary(BinaryOp::Mul, x, y);
        let sum = b.binary(BinaryOp::Add, product, x);
        let quotient = b.binary(BinaryOp::Div, sum, y);
        let root = b.unary(UnaryOp::Sqrt, quotient);
        let ptx = ptx(&b.finish(Sink::Emit(vec![root])).unwrap());
        // The assembler may contract only those that name no rounding mode.
        for operation in ["mul", "add", "div", "sqrt"] {
            assert!(ptx.contains(&format!("{operation}.rn.{ty}")), "{ptx}");
        }
        assert!(
            ["fma.", ".ftz", ".approx"]
                .iter()
                .all(|word| !ptx.contains(word)),
            "{ptx}"
        );
    }
}

/// An `fma` that went through `double` would round twice.
#[test]
fn f32_functions_take_their_f32_overloads() {
    if test_nvrtc() {
        let ptx = ptx(&super::case("operations on f32").kernel);
        assert!(ptx.contains("fma.rn.f32") && !ptx.contains(".f64"), "{ptx}");
    }
}

#[test]
fn a_card_that_is_too_old_gets_a_remedy() {
    if test_nvrtc() {
        let compiled = compile_for_cuda(&identity(Type::I32), 20);
        assert_unavailable(compiled, "no longer compiles for sm_20", "--device opencl");
    }
}

#[test]
fn a_compile_error_carries_the_log() {
    if test_nvrtc() {
        let error = Nvrtc::get()
            .unwrap()
            .compile("no_such_type x;", 90)
            .unwrap_err();
        assert!(error.to_string().contains("no_such_type"), "{error}");
    }
}
