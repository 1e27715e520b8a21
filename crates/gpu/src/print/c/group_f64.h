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

// The first to come sets the origin, and the others measure their sums from it.
INLINE void fold_moments_@(SPACE u64* state, const u64* other) {
    if (other[0] == 0) return;
    u64 origin = PEEK(state + 1);
    if (origin == 0) origin = atomic_swap_if_u64(state + 1, 0, other[1]);
    if (origin == 0) origin = other[1];
    const f64 shift = f64_from_bits(~other[1]) - f64_from_bits(~origin);
    const f64 sum = f64_from_bits(other[2]) + (f64)other[0] * shift;
    atomic_add_u64(state, other[0]);
    add_f64_@(state + 2, sum);
    add_f64_@(state + 3, f64_from_bits(other[3]) + shift * (f64_from_bits(other[2]) + sum));
}

