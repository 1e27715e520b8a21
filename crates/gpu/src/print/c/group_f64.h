INLINE void add_f64_@(SPACE u64* state, f64 term) {
#ifdef atomic_add_f64
    atomic_add_f64(state, term);
#else
    for (u64 held = 0; term != 0;) {
        const u64 was = atomic_swap_if_u64(state, held, f64_to_bits(f64_from_bits(held) + term));
        if (was == held) break;
        held = was;
    }
#endif
}

INLINE void fold_float_sum_@(SPACE u64* state, const u64* other) {
    add_f64_@(state, f64_from_bits(other[0]));
}

// Adds the origin, the sum and the squares of `count` values. The first to come sets the origin, and the others
// measure their sums from it. Returns how far those of `other` were moved.
INLINE f64 add_distances_@(SPACE u64* state, const u64* other, u64 count) {
    u64 origin = PEEK(state);
    if (origin == 0) origin = atomic_swap_if_u64(state, 0, other[0]);
    if (origin == 0) origin = other[0];
    const f64 shift = f64_from_bits(~other[0]) - f64_from_bits(~origin);
    const f64 sum = f64_from_bits(other[1]) + (f64)count * shift;
    add_f64_@(state + 1, sum);
    add_f64_@(state + 2, f64_from_bits(other[2]) + shift * (f64_from_bits(other[1]) + sum));
    return shift;
}

INLINE void fold_moments_@(SPACE u64* state, const u64* other) {
    if (other[0] == 0) return;
    atomic_add_u64(state, other[0]);
    add_distances_@(state + 1, other + 1, other[0]);
}

INLINE void fold_pair_moments_@(SPACE u64* state, const u64* other) {
    if (other[0] == 0) return;
    atomic_add_u64(state, other[0]);
    const f64 shift_x = add_distances_@(state + 1, other + 1, other[0]);
    const f64 shift_y = add_distances_@(state + 4, other + 4, other[0]);
    const f64 sum_y = f64_from_bits(other[5]) + (f64)other[0] * shift_y;
    add_f64_@(state + 7, f64_from_bits(other[7]) + shift_x * sum_y + shift_y * f64_from_bits(other[2]));
}

