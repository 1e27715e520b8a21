//! The choice of vector instructions, made at run time.
//!
//! Loops are written once, as plain Rust over fixed-size arrays. [`Isa::run`] inlines one into a
//! function for each instruction set, and the compiler vectorises it there.

/// A set of vector instructions that this processor is known to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    /// What every processor of the architecture has: NEON on AArch64, SSE2 on x86-64.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// Declares a function that runs a closure with `features`, and one that detects them.
#[cfg(target_arch = "x86_64")]
macro_rules! level {
    ($run:ident, $detect:ident, $($feature:tt),*) => {
        #[inline(never)]
        $(#[target_feature(enable = $feature)])*
        fn $run<O: ?Sized, R>(output: &mut O, body: impl FnOnce(&mut O) -> R) -> R {
            body(output)
        }

        fn $detect() -> bool {
            $(is_x86_feature_detected!($feature))&&*
        }
    };
}

#[cfg(target_arch = "x86_64")]
level!(with_avx2, has_avx2, "avx2", "fma", "bmi1", "bmi2", "popcnt");
#[cfg(target_arch = "x86_64")]
level!(
    with_avx512,
    has_avx512,
    "avx512f",
    "avx512dq",
    "avx512bw",
    "avx512vl",
    "bmi1",
    "bmi2",
    "popcnt"
);

#[inline(never)]
fn with_baseline<O: ?Sized, R>(output: &mut O, body: impl FnOnce(&mut O) -> R) -> R {
    body(output)
}

impl Isa {
    /// Every set that this processor has, the widest last.
    pub fn available() -> Vec<Self> {
        let levels = [
            (Level::Baseline, true),
            #[cfg(target_arch = "x86_64")]
            (Level::Avx2, has_avx2()),
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512, has_avx512()),
        ];
        levels
            .into_iter()
            .filter_map(|(level, present)| present.then_some(Self(level)))
            .collect()
    }

    /// The widest set that this processor has.
    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self(Level::Baseline))
    }

    /// The set's usual name.
    pub fn name(self) -> &'static str {
        match self.0 {
            Level::Baseline if cfg!(target_arch = "aarch64") => "NEON",
            Level::Baseline if cfg!(target_arch = "x86_64") => "SSE2",
            Level::Baseline => "scalar",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "AVX-512",
        }
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn has_avx2(self) -> bool {
        self.0 != Level::Baseline
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn has_avx512(self) -> bool {
        self.0 == Level::Avx512
    }

    /// What to generate code in, if that can be done here.
    pub(crate) fn width(self) -> Option<Width> {
        match self.0 {
            #[cfg(all(target_arch = "x86_64", unix))]
            Level::Avx2 => Some(Width::Avx2),
            #[cfg(all(target_arch = "x86_64", unix))]
            Level::Avx512 => Some(Width::Avx512),
            _ => None,
        }
    }

    /// Runs `body` with these instructions. Only code inlined into it gains them, so mark it and
    /// all that it calls `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn run<R>(self, body: impl FnOnce() -> R) -> R {
        self.run_into(
            &mut (),
            #[inline(always)]
            |()| body(),
        )
    }

    /// Like [`Self::run`]. As a parameter of a function that is never inlined, `output` is known to
    /// alias nothing else, so a loop that fills it vectorises with no check for overlap.
    #[inline(always)]
    pub(crate) fn run_into<O: ?Sized, R>(
        self,
        output: &mut O,
        body: impl FnOnce(&mut O) -> R,
    ) -> R {
        match self.0 {
            Level::Baseline => with_baseline(output, body),
            // SAFETY: only `available` makes this level, after it has detected the features.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { with_avx2(output, body) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { with_avx512(output, body) },
        }
    }
}

/// An instruction set that this processor has and that code is generated for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Width {
    Avx2,
    Avx512,
}

impl Width {
    pub fn lanes(self) -> usize {
        match self {
            Self::Avx2 => 4,
            Self::Avx512 => 8,
        }
    }
}
