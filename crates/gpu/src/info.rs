//! What is known of a device before it is opened, and which kernels that rules out.

use manylane_kernel::vector::Element;
use manylane_kernel::{BinaryOp, DeviceError, Kernel, Op, Sink, Type, UnaryOp};

/// For each maker of cards, what to install.
pub const DRIVER_ADVICE: &[(&str, &str)] = &[
    (
        "NVIDIA",
        "NVIDIA's driver (Debian: nvidia-driver and nvidia-opencl-icd; Ubuntu: `ubuntu-drivers \
         install`), and for CUDA also NVRTC (`pip install nvidia-cuda-nvrtc`)",
    ),
    (
        "AMD",
        "ROCm's OpenCL runtime (Debian and Ubuntu: rocm-opencl-icd; AMD's own repository: \
         rocm-opencl-runtime)",
    ),
    (
        "Intel",
        "Intel's compute runtime (Debian and Ubuntu: intel-opencl-icd)",
    ),
];

/// A way to reach GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Api {
    /// NVIDIA's driver, with NVRTC to compile.
    Cuda,
    /// Any driver for OpenCL 1.2 or later.
    OpenCl,
}

impl Api {
    /// Every API, the preferred one first.
    pub const ALL: [Self; 2] = [Self::Cuda, Self::OpenCl];

    /// The first part of its devices' names: `cuda` or `opencl`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::OpenCl => "opencl",
        }
    }
}

/// A device, as its driver describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// The name that users give to `--device`, such as `opencl:0`.
    pub name: String,
    /// The product's name.
    pub model: String,
    /// Its maker.
    pub vendor: String,
    /// The driver and its version.
    pub driver: String,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// Whether it runs on the CPU, as PoCL's device and Oclgrind do.
    pub is_software: bool,
    /// What it can do.
    pub capabilities: Capabilities,
}

/// What devices differ in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Whether it has 64-bit floats.
    pub f64: bool,
    /// Whether it has atomic operations on 64-bit integers.
    pub atomics64: bool,
    /// Whether it keeps subnormal 32-bit floats instead of flushing them to zero.
    pub f32_subnormals: bool,
    /// Whether it rounds the quotients and square roots of 32-bit floats correctly.
    pub f32_exact_divide_sqrt: bool,
    /// Whether its buffers are host memory, which is then written and read in place. A software device
    /// counts as having its own, so that tests on it cover what a discrete card runs.
    pub shares_memory: bool,
    /// The size of its largest buffer.
    pub max_buffer_bytes: u64,
}

impl Capabilities {
    pub(crate) const ALL: Self = Self {
        f64: true,
        atomics64: true,
        f32_subnormals: true,
        f32_exact_divide_sqrt: true,
        shares_memory: false,
        max_buffer_bytes: u64::MAX,
    };

    /// These capabilities, less those in a list with commas between.
    #[cfg(any(test, debug_assertions))]
    pub(crate) fn without(mut self, names: &str) -> Result<Self, DeviceError> {
        for name in names
            .split(',')
            .map(str::trim)
            .filter(|name| !name.is_empty())
        {
            match name {
                "f64" => self.f64 = false,
                "atomics64" => self.atomics64 = false,
                "f32_subnormals" => self.f32_subnormals = false,
                "f32_exact_divide_sqrt" => self.f32_exact_divide_sqrt = false,
                _ => {
                    return Err(DeviceError::Unavailable(format!(
                        "MANYLANE_GPU_WITHOUT names `{name}`; choose from f64, atomics64, \
                         f32_subnormals and f32_exact_divide_sqrt"
                    )));
                }
            }
        }
        Ok(self)
    }

    /// Whether `kernel` must divide or take roots in `f64` to get the right `f32`.
    pub(crate) fn widens_f32(self, kernel: &Kernel) -> bool {
        let inexact = |op| {
            matches!(
                op,
                Op::Binary(BinaryOp::Div, ..) | Op::Unary(UnaryOp::Sqrt, _)
            )
        };
        !self.f32_exact_divide_sqrt
            && kernel
                .code()
                .any(|(_, i)| i.ty == Type::F32 && inexact(i.op))
    }
}

impl DeviceInfo {
    /// Declines a kernel to which this device would give other bits than the reference.
    pub(crate) fn accept(&self, kernel: &Kernel) -> Result<(), DeviceError> {
        let has = self.capabilities;
        let lacking = if !has.f64 && kernel.uses(Type::F64) {
            "f64 (64-bit floats)"
        } else if !has.f64 && has.widens_f32(kernel) {
            "correctly rounded f32 division and sqrt"
        } else if !has.f32_subnormals && computes_with_f32(kernel) {
            "subnormal f32 values"
        } else if !has.atomics64 && matches!(kernel.sink(), Sink::Group { .. }) {
            "atomic operations on 64-bit integers"
        } else {
            return Ok(());
        };
        Err(self.lacks(lacking))
    }

    pub(crate) fn lacks(&self, what: &str) -> DeviceError {
        DeviceError::Declined(format!(
            "{} ({}) has no {what}, which this query needs",
            self.name, self.model
        ))
    }
}

/// Whether any `f32` is treated as a number, rather than moved as bits.
fn computes_with_f32(kernel: &Kernel) -> bool {
    let is_f32 = |value| kernel.ty(value) == Type::F32;
    let in_code = kernel
        .code()
        .any(|(value, instruction)| match instruction.op {
            Op::Select(..) | Op::Bitcast(_) | Op::Unary(UnaryOp::Canonical, _) => false,
            Op::Convert(a) => is_f32(a) || (is_f32(value) && kernel.ty(a).is_float()),
            Op::Measure(..) => (instruction.op.operands()).any(|a| {
                kernel
                    .list(a)
                    .is_some_and(|(_, ty)| ty.element == Element::F32)
            }),
            op => op.operands().any(is_f32),
        });
    in_code || matches!(kernel.sink(), Sink::Reduce(all) if all.iter().any(|r| is_f32(r.value)))
}
