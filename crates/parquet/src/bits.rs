//! Bit-packing, low bits first. Eight values of `width` bits are a *group*, which takes `width` bytes.

use std::mem::MaybeUninit;

/// A decoder may load so many bytes past the end of its data, so each page has them.
pub(crate) const PADDING: usize = 32;

/// The value at `index`. `bytes` go on for eight past its start.
#[inline(always)]
pub(crate) fn get(bytes: &[u8], width: usize, index: usize) -> u32 {
    let bit = index * width;
    let word = bytes[bit / 8..].first_chunk().expect("a page is padded");
    (u64::from_le_bytes(*word) >> (bit % 8) & ((1 << width) - 1)) as u32
}

/// Unpacks groups of one width, which is at most 32.
#[derive(Debug)]
pub(crate) struct Unpacker {
    pub width: usize,
    /// For each value of a group, the four bytes that it lies in and its shift. Absent without AVX2, or if four are too few.
    #[cfg(target_arch = "x86_64")]
    lanes: Option<([u32; 8], [u32; 8])>,
}

impl Unpacker {
    pub(crate) fn new(width: usize) -> Self {
        Self {
            width,
            #[cfg(target_arch = "x86_64")]
            lanes: (width <= 25 && is_x86_feature_detected!("avx2")).then(|| {
                // The upper four lanes are loaded from the byte that their first value starts in.
                let first_byte = |lane: usize| lane * width / 8 - lane / 4 * (width / 2);
                (
                    std::array::from_fn(|lane| first_byte(lane) as u32 * 0x0101_0101 + 0x0302_0100),
                    std::array::from_fn(|lane| (lane * width % 8) as u32),
                )
            }),
        }
    }

    /// Fills `groups` from `bytes`, which are [padded](PADDING).
    #[inline(always)]
    pub(crate) fn unpack(&self, bytes: &[u8], groups: &mut [[MaybeUninit<u32>; 8]]) {
        assert!(bytes.len() + self.width >= groups.len() * self.width + PADDING);
        #[cfg(target_arch = "x86_64")]
        if let Some(lanes) = &self.lanes {
            // SAFETY: there are lanes only with AVX2, and the last group starts `PADDING` bytes or more before the end.
            return unsafe { unpack_avx2(bytes, self.width, lanes, groups) };
        }
        for (index, value) in groups.as_flattened_mut().iter_mut().enumerate() {
            value.write(get(bytes, self.width, index));
        }
    }
}

/// # Safety
/// `bytes` must go on for [`PADDING`] from the start of each group.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn unpack_avx2(
    bytes: &[u8],
    width: usize,
    (places, shifts): &([u32; 8], [u32; 8]),
    groups: &mut [[MaybeUninit<u32>; 8]],
) {
    use std::arch::x86_64::*;
    // SAFETY: the loads of a group end at most 12 + 16 bytes after its start, and all else is arrays of 32 bytes.
    unsafe {
        let places = _mm256_loadu_si256(places.as_ptr().cast());
        let shifts = _mm256_loadu_si256(shifts.as_ptr().cast());
        let mask = _mm256_set1_epi32((1 << width) - 1);
        for (index, group) in groups.iter_mut().enumerate() {
            let low = bytes.as_ptr().add(index * width);
            let both = _mm256_loadu2_m128i(low.add(width / 2).cast(), low.cast());
            let values = _mm256_srlv_epi32(_mm256_shuffle_epi8(both, places), shifts);
            _mm256_storeu_si256(group.as_mut_ptr().cast(), _mm256_and_si256(values, mask));
        }
    }
}

/// Appends `values`, each of which fits `width` bits, with zeros to fill the last group.
pub(crate) fn pack(values: &[u32], width: usize, bytes: &mut Vec<u8>) {
    let (groups, rest) = values.as_chunks::<8>();
    let last = [std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0))];
    bytes.reserve((groups.len() + 1) * width + PADDING);
    let mut put = |whole: &[u8], len: usize| {
        // All of `whole` is one store, where a copy of `len` bytes would be a call.
        let end = bytes.len() + len;
        bytes.extend_from_slice(whole);
        bytes.truncate(end);
    };
    let four =
        |values: &[u32]| (0..4).fold(0, |all, at| all | u64::from(values[at]) << (at * width));
    for group in groups.iter().chain(&last[..rest.len().min(1)]) {
        if width <= 8 {
            put(
                &(four(group) | four(&group[4..]) << (4 * width)).to_le_bytes(),
                width,
            );
        } else if width <= 16 {
            let all = u128::from(four(group)) | u128::from(four(&group[4..])) << (4 * width);
            put(&all.to_le_bytes(), width);
        } else {
            let (mut held, mut bits) = (0_u64, 0);
            for &value in group {
                (held, bits) = (held | u64::from(value) << bits, bits + width);
                put(&held.to_le_bytes(), bits / 8);
                (held, bits) = (held >> (bits / 8 * 8), bits % 8);
            }
        }
    }
}
