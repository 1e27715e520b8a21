//! The native types behind the IR's numbers, and the macros that pick one at run time.

use bytemuck::Pod;

/// A number as it lies in a tile.
pub(crate) trait Number: Pod + PartialOrd + Send + Sync {
    /// A type whose `Ord` is the order of `BinaryOp::Min` and `BinaryOp::Max`.
    type Key: Number + Ord;

    /// This value's place in that order. All NaNs have one key.
    fn key(self) -> Self::Key;

    /// The value with the given key.
    fn from_key(key: Self::Key) -> Self;

    /// The value whose representation is the low bits of `word`.
    #[inline(always)]
    fn from_word(word: u64) -> Self {
        bytemuck::pod_read_unaligned(&word.to_le_bytes()[..size_of::<Self>()])
    }

    /// The representation, zero above the type's width.
    #[inline(always)]
    fn to_word(self) -> u64 {
        let mut bytes = [0; 8];
        bytes[..size_of::<Self>()].copy_from_slice(bytemuck::bytes_of(&self));
        u64::from_le_bytes(bytes)
    }
}

macro_rules! integers {
    ($($native:ty),*) => {$(
        impl Number for $native {
            type Key = Self;

            #[inline(always)]
            fn key(self) -> Self {
                self
            }

            #[inline(always)]
            fn from_key(key: Self) -> Self {
                key
            }
        }
    )*};
}

macro_rules! floats {
    ($($native:ty => $key:ty),*) => {$(
        impl Number for $native {
            type Key = $key;

            /// Negative floats grow downward, so their magnitude bits are flipped.
            #[inline(always)]
            fn key(self) -> $key {
                let bits = self.to_bits() as $key;
                let key = if bits < 0 { bits ^ <$key>::MAX } else { bits };
                if self.is_nan() { <$key>::MAX } else { key }
            }

            #[inline(always)]
            fn from_key(key: $key) -> Self {
                Self::from_bits((if key < 0 { key ^ <$key>::MAX } else { key }) as _)
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, u8, u16, u32, u64);
floats!(f32 => i32, f64 => i64);

/// Evaluates `$body` with `$T` naming the native type of `$ty`, which is one of those listed.
macro_rules! with_type {
    ($ty:expr, $T:ident in [$($($variant:ident)|+ => $native:ty),*], $body:expr) => {
        match $ty {
            $($(manylane_kernel::Type::$variant)|+ => {
                type $T = $native;
                $body
            })*
            other => unreachable!("the verifier allows no {other} here"),
        }
    };
    ($ty:expr, $T:ident: Float, $body:expr) => {
        with_type!($ty, $T in [F32 => f32, F64 => f64], $body)
    };
    ($ty:expr, $T:ident: Signed, $body:expr) => {
        with_type!($ty, $T in [I8 => i8, I16 => i16, I32 => i32, I64 => i64], $body)
    };
    // For operations that care only for the width, which halves the code.
    ($ty:expr, $T:ident: Width, $body:expr) => {
        with_type!($ty, $T in [
            I8 | U8 => u8, I16 | U16 => u16, I32 | U32 | F32 => u32, I64 | U64 | F64 => u64
        ], $body)
    };
    ($ty:expr, $T:ident: Integer, $body:expr) => {
        with_type!($ty, $T in [
            I8 => i8, I16 => i16, I32 => i32, I64 => i64,
            U8 => u8, U16 => u16, U32 => u32, U64 => u64
        ], $body)
    };
    ($ty:expr, $T:ident: Number, $body:expr) => {
        match $ty {
            ty if ty.is_float() => with_type!(ty, $T: Float, $body),
            ty => with_type!(ty, $T: Integer, $body),
        }
    };
}
pub(crate) use with_type;
