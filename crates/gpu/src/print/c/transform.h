// The Fourier transform of 2m real numbers, as one of m complex numbers, where m is a power of two. A work-group
// takes whole vectors, and works on them in place in `out`, which so few keep in the cache. `twiddles` has
// exp(-πik / m) for each k below m.
typedef struct { real re, im; } pair;

INLINE pair make(real re, real im) {
    pair z;
    z.re = re;
    z.im = im;
    return z;
}

INLINE pair plus(pair a, pair b) { return make(a.re + b.re, a.im + b.im); }
INLINE pair minus(pair a, pair b) { return make(a.re - b.re, a.im - b.im); }
INLINE pair mirror(pair a) { return make(a.re, -a.im); }
INLINE pair scaled(pair a, real by) { return make(a.re * by, a.im * by); }
INLINE pair times(pair a, pair b) { return make(fma(a.re, b.re, -a.im * b.im), fma(a.re, b.im, a.im * b.re)); }

INLINE pair pair_at(const GLOBAL u8* lists, u32 element, u64 at) {
    return make(number(lists, element, at), number(lists, element, at + 1));
}

INLINE u32 reversed(u32 k, u32 bits) {
    u32 result = 0;
    for (u32 n = 0; n < bits; n++) result |= (k >> n & 1) << (bits - 1 - n);
    return result;
}

// Lanes read what others have written, so `out` must not be `restrict`.
KERNEL run(GLOBAL u64* control, INPUT in, GLOBAL u8* out, INPUT tables, INPUT lists) {
    READ_ROWS();
    const u32 bits = (u32)OWN_PARAMETER(0), m = 1U << bits, batch = (u32)OWN_PARAMETER(1);
    const bool is_inverse = OWN_PARAMETER(2) != 0;
    const u32 width = is_inverse ? m : m + 1;
    const GLOBAL pair* twiddles = (const GLOBAL pair*)tables;
    for (u32 tile = start; tile < end; tile++) {
        const u32 top = tile * batch, count = min(batch, rows - top);
        GLOBAL pair* all = (GLOBAL pair*)out + top * width;
        for (u32 n = LANE; n < count * m; n += LANES) {
            const u32 k = n & (m - 1);
            const u64 first = SPAN_START(spans[top + (n >> bits)]);
            pair z = pair_at(lists, element, first + 2 * k);
            // The inverse is the forward transform between two mirrorings.
            if (is_inverse) {
                pair other = mirror(pair_at(lists, element, first + 2 * (m - k)));
                if (k == 0) z.im = other.im = 0;
                const pair odd = times(minus(z, other), mirror(twiddles[k]));
                z = scaled(mirror(plus(plus(z, other), make(-odd.im, odd.re))), (real)0.5f / (real)m);
            }
            all[(n >> bits) * width + reversed(k, bits)] = z;
        }
        GLOBAL_BARRIER();
        for (u32 level = 0; level < bits; level++) {
            for (u32 n = LANE; n < count * (m / 2); n += LANES) {
                const u32 k = n & (m / 2 - 1), j = k & ((1U << level) - 1);
                GLOBAL pair* low = all + (n >> (bits - 1)) * width + 2 * k - j;
                const pair a = low[0], b = times(low[1U << level], twiddles[j << (bits - level)]);
                low[0] = plus(a, b);
                low[1U << level] = minus(a, b);
            }
            GLOBAL_BARRIER();
        }
        for (u32 n = LANE; n < count * m; n += LANES) {
            const u32 k = n & (m - 1);
            GLOBAL pair* z = all + (n >> bits) * width;
            if (is_inverse) {
                z[k].im = -z[k].im;
            } else if (k == 0) {
                const pair a = z[0];
                z[0] = make(a.re + a.im, 0);
                z[m] = make(a.re - a.im, 0);
            } else if (k <= m / 2) {
                const pair a = z[k], b = mirror(z[m - k]), gap = minus(a, b);
                const pair even = scaled(plus(a, b), 0.5f), odd = times(scaled(make(gap.im, -gap.re), 0.5f), twiddles[k]);
                z[m - k] = mirror(minus(even, odd));
                z[k] = plus(even, odd);
            }
        }
    }
}
