INLINE u64 mix(u64 word) {
    const u64 product = word * MIX_FACTOR_0;
    return (product ^ product >> 32) * MIX_FACTOR_1;
}

// Each slot is a key, and one more than its number or zero if it is free.
INLINE u32 find(const GLOBAL u64* words, u32 last, u64 key) {
    const u32 pairs = last / 2 + last % 2;
    const u32 slots = pairs == 0 ? 0 : 0x80000000U >> leading_zeros_u32(pairs);
    const u32 home = (u32)(mix(key) >> 32);
    for (u32 step = 0; step < slots; step++) {
        const GLOBAL u64* slot = words + 2 * (u64)((home + step) & (slots - 1));
        if (slot[0] == key || slot[1] == 0) return (u32)slot[1] - 1;
    }
    return 0xffffffffU;
}

