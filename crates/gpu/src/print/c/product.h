// The rows times the matrix in `tables`. A work-group takes a tile of the result, and brings DEPTH numbers of both
// sides at a time to local memory. Each lane keeps 8 by 8 sums in registers.
//
// With PREFILTERS, the matrix ends with a row of cutoffs, and a lane writes only a byte for each of its rows.
#define DEPTH 8
#define TILE 128
#define ACROSS (TILE / 8)
#define EIGHT(n) _Pragma("unroll") for (u32 n = 0; n < 8; n++)

#if PREFILTERS
// As `Prefilter::terms` gives them.
INLINE f32 scale_of(u32 metric, f32 squares) {
    return metric == 0 && squares >= MIN_SQUARES && squares <= MAX_SQUARES ? 1 / sqrt(squares) : 1;
}

INLINE f32 shift_of(u32 metric, f32 squares, f32 slack, f32 underflow) {
    if (squares > MAX_SQUARES || (metric == 0 && squares < MIN_SQUARES)) return f32_from_bits(0x7f800000);
    return metric == 0 ? slack : metric == 2 ? slack * sqrt(squares) + underflow : underflow - (1 - slack) * squares / 2;
}
#endif

KERNEL run(BUFFERS, INPUT lists) {
    // The spare numbers put the places of one row in different banks.
    LOCAL real left[DEPTH][TILE + 4], right[DEPTH][TILE];
    READ_ROWS();
    const u32 columns = (u32)OWN_PARAMETER(0), tiles_across = (columns + TILE - 1) / TILE;
    const u32 x = LANE % ACROSS, y = LANE / ACROSS, tile_rows = LANES / ACROSS * 8;
    const GLOBAL real* matrix = (const GLOBAL real*)tables;
    for (u32 tile = start; tile < end; tile++) {
        const u32 top = tile / tiles_across * tile_rows, edge = tile % tiles_across * TILE;
        real sums[8][8], squares[8];
        EIGHT(i) {
            squares[i] = 0;
            EIGHT(j) sums[i][j] = 0;
        }
        for (u32 done = 0; done < len; done += DEPTH) {
            for (u32 n = LANE; n < tile_rows * DEPTH; n += LANES) {
                const u32 row = top + n / DEPTH, place = done + n % DEPTH;
                const u64 span = row < rows ? spans[row] : 0;
                left[n % DEPTH][n / DEPTH] = place < SPAN_LEN(span) ? number(lists, element, SPAN_START(span) + place) : 0;
            }
            // A lane's columns are neighbours in the result, and lie ACROSS apart here.
            for (u32 n = LANE; n < TILE * DEPTH; n += LANES) {
                const u32 column = edge + n % TILE, place = done + n / TILE;
                right[n / TILE][n % 8 * ACROSS + n % TILE / 8] =
                    place < len && column < columns ? matrix[place * columns + column] : 0;
            }
            BARRIER();
            for (u32 k = 0; k < DEPTH; k++) {
                real b[8];
                EIGHT(j) b[j] = right[k][j * ACROSS + x];
                EIGHT(i) {
                    const real a = left[k][8 * y + i];
                    if (PREFILTERS) squares[i] = fma(a, a, squares[i]);
                    EIGHT(j) sums[i][j] = fma(a, b[j], sums[i][j]);
                }
            }
            BARRIER();
        }
        const u32 first = edge + 8 * x;
        EIGHT(i) {
            const u32 row = top + 8 * y + i;
            if (row >= rows || first >= columns) continue;
#if PREFILTERS
            const u32 metric = (u32)OWN_PARAMETER(1);
            const f32 scale = scale_of(metric, squares[i]);
            const f32 shift = shift_of(metric, squares[i], f32_from_bits(OWN_PARAMETER(2)), f32_from_bits(OWN_PARAMETER(3)));
            u32 kept = 0;
            EIGHT(j) if (first + j < columns && !(sums[i][j] * scale + shift < matrix[len * columns + first + j])) kept |= 1U << j;
            out[row * ((columns + 7) / 8) + first / 8] = squares[i] == squares[i] && SPAN_LEN(spans[row]) ? kept : 0;
#else
            EIGHT(j) if (first + j < columns) ((GLOBAL real*)out)[row * columns + first + j] = sums[i][j];
#endif
        }
    }
}
