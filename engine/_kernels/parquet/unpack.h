/* Unpacks integers of a fixed number of bits, the lowest bit first, as Parquet packs them. */
#ifndef FLOODMARK_UNPACK_H
#define FLOODMARK_UNPACK_H

#include <stdint.h>
#include <string.h>

/* Loads the eight bytes at `at`, or as many as lie before `end`. */
static inline uint64_t fm_load_up_to_word(const uint8_t *at, const uint8_t *end) {
    uint64_t word = 0;
    if (end - at >= 8)
        memcpy(&word, at, 8);
    else
        memcpy(&word, at, end - at);
    return word;
}

/* Returns value number `index`, of 0 to 64 bits. All its bits must lie before `end`, and no byte from there is read. */
static inline uint64_t fm_unpack_one(const uint8_t *packed, const uint8_t *end, int width, int64_t index) {
    const uint8_t *at = packed + (index * width >> 3);
    int shift = index * width & 7;
    uint64_t word = fm_load_up_to_word(at, end) >> shift;
    if (shift + width > 64)
        word |= (uint64_t)at[8] << (64 - shift);
    return width == 64 ? word : word & ((1ULL << width) - 1);
}

/* Eight values take `width` whole bytes, so with a constant width and item size every offset and shift is constant. */
static inline __attribute__((always_inline)) int fm_look_up_groups(
    const uint8_t *packed, const int width, int64_t groups, const char *entries, uint64_t size, const int item, char *out
) {
    for (; groups > 0; groups--, packed += width, out += 8 * item) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            uint32_t word;
            memcpy(&word, packed + i * width / 8, 4);
            uint64_t index = word >> i * width % 8 & ((1U << width) - 1);
            if (__builtin_expect(index >= size, 0))
                return 0;
            memcpy(out + i * item, entries + index * item, item);
        }
    }
    return 1;
}

#define FM_WIDEST_GROUP 20
#define FM_WIDTH(w)                                                              \
    case w:                                                                      \
        return item == 4 ? fm_look_up_groups(packed, w, groups, entries, size, 4, out) \
                         : fm_look_up_groups(packed, w, groups, entries, size, 8, out);
#define FM_FOUR_WIDTHS(w) FM_WIDTH(w) FM_WIDTH(w + 1) FM_WIDTH(w + 2) FM_WIDTH(w + 3)

/* Looks up `groups` times eight indices of 1 to FM_WIDEST_GROUP bits in a dictionary of `size` entries, each of `item`
 * bytes, which is 4 or 8. It reads up to four bytes past the last group. It returns 0 if an index is out of range. */
static inline int fm_look_up(
    const uint8_t *packed, int width, int64_t groups, const void *entries, uint64_t size, int item, void *out
) {
    switch (width) {
        FM_FOUR_WIDTHS(1) FM_FOUR_WIDTHS(5) FM_FOUR_WIDTHS(9) FM_FOUR_WIDTHS(13) FM_FOUR_WIDTHS(17)
    }
    return 0;
}

#endif
