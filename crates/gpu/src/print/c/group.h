// Claims the words of a slot one by one. Each is written once and never zero, so lanes with one key
// all stop at the same slot, and no lane waits for another. Gives `slots` if none is free.
INLINE u32 claim_@(SPACE u64* table, u32 slots, u32 tries, u32 hash, const u64* group) {
    for (u32 step = 0; step < tries; step++) {
        const u32 slot = (hash + step) & (slots - 1);
        u32 word = 0;
        for (; word < KEY_WORDS; word++) {
            SPACE u64* at = table + (u64)slot * SLOT_WORDS + word;
            u64 held = PEEK(at);
            if (held == 0) held = atomic_swap_if_u64(at, 0, group[word]);
            if (held != 0 && held != group[word]) break;
        }
        if (word == KEY_WORDS) return slot;
    }
    return slots;
}

INLINE void fold_sum_@(SPACE u64* state, const u64* other) {
    if (other[0] != 0) atomic_add_u64(state, other[0]);
}

INLINE void fold_wide_sum_@(SPACE u64* state, const u64* other) {
    const u64 before = atomic_add_u64(state, other[0]);
    const u64 high = other[1] + (before + other[0] < before);
    if (high != 0) atomic_add_u64(state + 1, high);
}

INLINE void fold_max_@(SPACE u64* state, const u64* other) {
    for (u64 held = PEEK(state); held < other[0];) {
        const u64 was = atomic_swap_if_u64(state, held, other[0]);
        held = was == held ? other[0] : was;
    }
}

