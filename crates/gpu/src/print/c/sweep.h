// Takes a table's slots as its rows. With no key words it clears `out`. Otherwise it copies the
// taken slots of `in` to `out`, in any order, and counts them in the header.
KERNEL run(BUFFERS) {
    READ_HEADER();
    const u32 slot_words = (u32)PARAMETER(0), key_words = (u32)PARAMETER(1);
    FOR_EACH_ROW {
        const GLOBAL u64* from = (const GLOBAL u64*)in + (u64)row * slot_words;
        if (key_words != 0 && from[0] == 0) continue;
        const u64 place = key_words == 0 ? row : atomic_add_u32(COUNTER, 1);
        for (u32 word = 0; word < slot_words; word++) {
            ((GLOBAL u64*)out)[place * slot_words + word] = key_words == 0 ? 0 : from[word];
        }
    }
}
