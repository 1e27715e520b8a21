//! The ways to make one state of two.

use crate::opcodes::opcodes;

opcodes! {
    /// How a scan combines states. Each is commutative, and associative apart from rounding. Words of zero
    /// are the state of no rows.
    Combine {
        /// One word, which wraps.
        AddInt = "add_int",
        /// The low and the high word of a number, which wraps.
        AddWide = "add_wide",
        /// The greater word.
        Max = "max",
        /// The bits of an `f64`. A NaN may be any NaN.
        AddFloat = "add_float",
        /// Three `f64`s: a count, a mean, and the sum of squared distances from it.
        Moments = "moments",
    }
}

/// Evaluates `$body` with `$merge` as the function on arrays of words that `$combine` stands for. So a loop
/// in it is compiled once for each.
#[macro_export]
macro_rules! with_merge {
    ($combine:expr, $merge:ident => $body:expr) => {
        $crate::with_merge!($combine, $merge => $body; AddInt add_int, AddWide add_wide, Max greater,
            AddFloat add_float, Moments moments)
    };
    ($combine:expr, $merge:ident => $body:expr; $($variant:ident $function:ident),*) => {
        match $combine {
            $($crate::ordered::Combine::$variant => {
                let $merge = $crate::ordered::Combine::$function;
                $body
            })*
        }
    };
}

#[allow(missing_docs)]
impl Combine {
    /// The words in a state.
    pub const fn words(self) -> usize {
        match self {
            Self::AddInt | Self::Max | Self::AddFloat => 1,
            Self::AddWide => 2,
            Self::Moments => 3,
        }
    }

    /// Whether a state's words are floats.
    pub const fn has_floats(self) -> bool {
        matches!(self, Self::AddFloat | Self::Moments)
    }

    /// Makes `state` the combination of `earlier` and itself.
    pub fn absorb(self, earlier: &[u64], state: &mut [u64]) {
        with_merge!(self, merge => {
            let state = &mut state.as_chunks_mut().0[0];
            *state = merge(earlier.as_chunks().0[0], *state);
        });
    }

    #[inline(always)]
    pub fn add_int([a]: [u64; 1], [b]: [u64; 1]) -> [u64; 1] {
        [a.wrapping_add(b)]
    }

    #[inline(always)]
    pub fn add_wide(a: [u64; 2], b: [u64; 2]) -> [u64; 2] {
        let (low, carry) = a[0].overflowing_add(b[0]);
        [low, a[1].wrapping_add(b[1]).wrapping_add(carry.into())]
    }

    #[inline(always)]
    pub fn greater([a]: [u64; 1], [b]: [u64; 1]) -> [u64; 1] {
        [a.max(b)]
    }

    #[inline(always)]
    pub fn add_float([a]: [u64; 1], [b]: [u64; 1]) -> [u64; 1] {
        [(f64::from_bits(a) + f64::from_bits(b)).to_bits()]
    }

    /// Chan's formula.
    #[inline(always)]
    pub fn moments(a: [u64; 3], b: [u64; 3]) -> [u64; 3] {
        if a[0] == 0 || b[0] == 0 {
            return if a[0] == 0 { b } else { a };
        }
        let (a, b) = (a.map(f64::from_bits), b.map(f64::from_bits));
        let (count, distance) = (a[0] + b[0], b[1] - a[1]);
        let step = distance * (b[0] / count);
        [count, a[1] + step, a[2] + b[2] + distance * step * a[0]].map(f64::to_bits)
    }
}
