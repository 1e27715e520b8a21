//! Test data: the values at which operations go wrong, and a seeded source of others.

use crate::{Scalar, Type};

/// The SplitMix64 generator. A seed gives the same numbers on every machine and in every release.
#[derive(Clone, Debug)]
pub struct Rng(pub u64);

impl Rng {
    /// 64 random bits.
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    }

    /// A number below `bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        (self.bits() % bound as u64) as usize
    }

    /// One of `choices`.
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// A value of type `ty`: as often as not an everyday one, otherwise an edge or random bits.
    pub fn scalar(&mut self, ty: Type) -> Scalar {
        match self.below(4) {
            0 => self.pick(&edge_values(ty)),
            1 => Scalar::from_bits(ty, self.bits()),
            _ if ty.is_float() => Scalar::float(ty, self.bits() as i64 as f64 * 2f64.powi(-61)),
            _ => Scalar::int(ty, self.below(41) as i128 - 20),
        }
    }
}

/// The extremes of `ty`, its values around zero, and those where a conversion or a rounding tips.
pub fn edge_values(ty: Type) -> Vec<Scalar> {
    if ty == Type::Bool {
        return vec![false.into(), true.into()];
    }
    if ty.is_integer() {
        let (least, greatest) = ty.range();
        let width = i128::from(ty.bits());
        let small = [
            0,
            1,
            -1,
            2,
            -2,
            3,
            7,
            -7,
            10,
            100,
            width - 1,
            width,
            1 << (width / 2),
        ];
        let large = [
            least,
            least + 1,
            greatest,
            greatest - 1,
            greatest / 2 + 1,
            greatest / 3,
        ];
        // Converted to f32 by way of f64, the last of these would round twice.
        let inexact = [(1 << 24) + 1, (1 << 53) + 1, (1 << 60) + (1 << 36) + 1];
        let all = small.into_iter().chain(large).chain(inexact);
        return all.map(|value| Scalar::int(ty, value)).collect();
    }
    let sign = 1 << (ty.bits() - 1);
    let infinity = Scalar::float(ty, f64::INFINITY).bits();
    let half = Scalar::float(ty, 0.5).bits();
    // The least subnormal, the greatest finite value, the float below a half, and two NaNs.
    let by_bits = [
        1,
        infinity - 1,
        half - 1,
        Scalar::nan(ty).bits(),
        infinity + 1,
    ];
    let by_value = [
        0.0,
        0.1,
        0.5,
        1.0,
        2.5,
        3.0,
        128.0,
        255.5,
        710.0,
        1e22,
        f64::INFINITY,
    ];
    let powers = [31, 32, 63, 64].map(|exponent| 2f64.powi(exponent));
    let by_value = by_value
        .into_iter()
        .chain(powers)
        .map(|value| Scalar::float(ty, value).bits());
    let magnitudes = by_bits.into_iter().chain(by_value);
    magnitudes
        .flat_map(|bits| [bits, bits | sign])
        .map(|b| Scalar::from_bits(ty, b))
        .collect()
}
