use super::*;
use manylane_kernel::*;
fn n() -> usize { std::env::var("N").unwrap().parse().unwrap() }
fn shape() -> Case {
    let kind = std::env::var("K").unwrap();
    if kind == "mix" { return long_case(n()); }
    let mut c = long_case(1);
    let mut b = Builder::new();
    let (x, y) = (b.column(Type::I64), b.column(Type::F64));
    let (mut i, mut f, mut k) = (x, y, 0);
    let mut m = b.compare_with(CompareOp::Lt, x, 0);
    let mut outs = vec![];
    while b.instructions() < n() {
        k += 1;
        match kind.as_str() {
            "int" => { i = b.binary(BinaryOp::Mul, i, x); i = b.binary(BinaryOp::Add, i, x); }
            "float" => { f = b.binary(BinaryOp::Mul, f, y); f = b.binary(BinaryOp::Add, f, y); }
            "or" => { let e = b.compare_with(CompareOp::Eq, x, k*k); m = b.or(m, e); }
            "case" => { let e = b.compare_with(CompareOp::Lt, y, k); let v = b.binary_with(BinaryOp::Mul, y, k); f = b.select(e, f, v); }
            "math" => { f = b.math(MathFunction::Sin, f, f); f = b.binary(BinaryOp::Add, f, y); }
            "div" => { i = b.binary(BinaryOp::Div, i, x); i = b.binary_with(BinaryOp::Add, i, k); let e = b.compare_with(CompareOp::Eq, i, -k*77777); b.fail(e); }
            _ => { let v = b.binary_with(BinaryOp::Mul, y, k); let e = b.compare_with(CompareOp::Lt, x, k); outs.push(Reduction{op: ReduceOp::Max, value: v, mask: e}); }
        }
    }
    c.kernel = b.finish(if outs.is_empty() { Sink::Emit(vec![i, f, m]) } else { Sink::Reduce(outs) }).unwrap();
    c
}
#[test] fn cl() { check(&shape(), &*crate::open(Api::OpenCl, 0).unwrap()); }
#[test] fn nv() { crate::compile_for_cuda(&shape().kernel, 90).unwrap(); }
#[test] fn random() { let d = crate::open(Api::OpenCl, 0).unwrap(); for s in 32..n() as u64 { let mut c = manylane_kernel::suite::random_case(s); if s%2==0 {c.kernel=c.kernel.optimize()} check(&c, &*d); } }
#[test] fn exit() {
    let nv = std::env::var("K").unwrap() == "nv";
    std::thread::spawn(move || for s in 0.. { let k = manylane_kernel::suite::random_case(s + 1000 * std::process::id() as u64).kernel;
      if nv { crate::compile_for_cuda(&k, 90).unwrap(); } else { crate::open(Api::OpenCl, 0).unwrap().compile(&k).unwrap(); } });
    std::thread::sleep(std::time::Duration::from_millis(n() as u64));
}
