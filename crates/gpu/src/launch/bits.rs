//! Bitmaps, written many bits at a time. Each function needs the bits that it writes to be zero.

/// The most bits that one unaligned 8-byte load is sure to hold.
const STEP: usize = 56;

/// Writes `len` bits from bit `at` on. `next(done)` gives at least [`STEP`] bits from `done` on.
fn write(to: &mut [u64], at: usize, len: usize, next: impl Fn(usize) -> u64) {
    for done in (0..len).step_by(STEP) {
        let count = STEP.min(len - done);
        let bits = next(done) & ((1 << count) - 1);
        let (word, shift) = ((at + done) / 64, (at + done) % 64);
        to[word] |= bits << shift;
        if shift + count > 64 {
            to[word + 1] |= bits >> (64 - shift);
        }
    }
}

/// The first eight bytes, with zeros for those that are missing.
fn load(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(bytes.first_chunk().copied().unwrap_or_else(|| {
        let mut word = [0; 8];
        word[..bytes.len()].copy_from_slice(bytes);
        word
    }))
}

/// Copies `len` bits, from bit `offset` of `from` to bit `at` of `to`.
pub fn copy(to: &mut [u64], at: usize, from: &[u8], offset: usize, len: usize) {
    write(to, at, len, |done| {
        load(&from[(offset + done) / 8..]) >> ((offset + done) % 8)
    });
}

/// Sets `len` bits from bit `at` on.
pub fn set(to: &mut [u64], at: usize, len: usize) {
    write(to, at, len, |_| u64::MAX);
}

/// Writes one bit for each of `flags`, which are 0 or 1, from bit `at` on.
pub fn pack(to: &mut [u64], at: usize, flags: &[u8]) {
    // The product moves the low bit of each byte into the top byte, with no carries.
    let gather = |eight| load(eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    write(to, at, flags.len(), |done| {
        let eights = flags[done..].chunks(8).take(STEP / 8).enumerate();
        eights.fold(0, |bits, (index, eight)| {
            bits | gather(eight) << (8 * index)
        })
    });
}
