// Eight chains that do not wait for each other, so that a device's throughput shows.
#define CHAINS(type) { \
    const type x = (type)row, scale = (type)PARAMETER(2) / 4; \
    type a = x, b = x + 1, c = x + 2, d = x + 3, e = x + 4, f = x + 5, g = x + 6, h = x + 7; \
    for (u32 iteration = 0; iteration < iterations; iteration++) { \
        a = fma(a, scale, x); b = fma(b, scale, x); c = fma(c, scale, x); d = fma(d, scale, x); \
        e = fma(e, scale, x); f = fma(f, scale, x); g = fma(g, scale, x); h = fma(h, scale, x); \
    } \
    ((GLOBAL type*)out)[row] = a + b + c + d + e + f + g + h; \
}

// The first parameter chooses the work: 0 copies two words for each row, and 32 or 64 does as many
// iterations of eight multiply-adds as the second says, on floats of that width.
KERNEL run(BUFFERS) {
    READ_HEADER();
    const u32 kind = (u32)PARAMETER(0), iterations = (u32)PARAMETER(1);
    if (kind == 0) FOR_EACH_ROW {
        const u64 first = ((const GLOBAL u64*)in)[row], second = ((const GLOBAL u64*)in)[stride + row];
        ((GLOBAL u64*)out)[row] = first;
        ((GLOBAL u64*)out)[stride + row] = second;
    }
    if (kind == 32) FOR_EACH_ROW CHAINS(f32)
#ifdef f64_to_bits
    if (kind == 64) FOR_EACH_ROW CHAINS(f64)
#endif
}
