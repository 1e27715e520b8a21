#define MOVE_COLUMNS(type, count) \
    for (u32 column = 0; column < (u32)count; column++) { \
        ((GLOBAL type*)to)[position] = ((const GLOBAL type*)from)[row]; \
        from += stride * sizeof(type); \
        to += kept_stride * sizeof(type); \
    }

// Moves the kept rows of every column together, in order. After the header come the stride of
// `out`, the numbers of columns of each width, and a word for every 32 rows: its low half says
// which of them are kept, and its high half how many were kept before them.
KERNEL run(BUFFERS) {
    READ_HEADER();
    const u64 kept_stride = PARAMETER(0);
    FOR_EACH_ROW {
        const u64 word = PARAMETER(5 + row / 32);
        const u32 bit = 1U << (row % 32);
        if (((u32)word & bit) == 0) continue;
        const u32 position = (u32)(word >> 32) + popcount_u32((u32)word & (bit - 1));
        const GLOBAL u8* from = in;
        GLOBAL u8* to = out;
        MOVE_COLUMNS(u64, PARAMETER(1))
        MOVE_COLUMNS(u32, PARAMETER(2))
        MOVE_COLUMNS(u16, PARAMETER(3))
        MOVE_COLUMNS(u8, PARAMETER(4))
    }
}
