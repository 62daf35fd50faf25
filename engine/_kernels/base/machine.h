/* Processor and system operations that Cython cannot express. The target must be 64-bit and little-endian. */
#ifndef FLOODMARK_MACHINE_H
#define FLOODMARK_MACHINE_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Floodmark needs a little-endian processor"
#endif

#define fm_likely(x) __builtin_expect(!!(x), 1)
#define fm_unlikely(x) __builtin_expect(!!(x), 0)

/* GCC takes a function that only prefetches to have no effect, and drops the calls to it. */
static inline void fm_prefetch(const void *address) {
    __builtin_prefetch(address);
    __asm__ volatile("");
}

/* Kernels index raw pointers, which Cython's own bounds checks do not see. */
#if FLOODMARK_CHECKED
#define fm_ensure(x) ((x) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #x), abort()))
#else
#define fm_ensure(x) ((void)0)
#endif

#define FM_BYTES(n) ((1ULL << 8 * (n)) - 1)
#define FM_UNDER_EIGHT FM_BYTES(0), FM_BYTES(1), FM_BYTES(2), FM_BYTES(3), FM_BYTES(4), FM_BYTES(5), FM_BYTES(6), FM_BYTES(7)
static const uint64_t fm_low_masks[16] = {FM_UNDER_EIGHT, ~0ULL, ~0ULL, ~0ULL, ~0ULL, ~0ULL, ~0ULL, ~0ULL, ~0ULL};
static const uint64_t fm_high_masks[16] = {0, 0, 0, 0, 0, 0, 0, 0, FM_UNDER_EIGHT};

static inline uint64_t fm_fold(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline uint64_t fm_high_product(uint64_t a, uint64_t b) {
    return (__uint128_t)a * b >> 64;
}

/* These functions are compiled for several instruction sets, and the loader picks the best one available. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !FLOODMARK_CHECKED
#define FM_VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FM_VECTORIZED
#endif

/* Hardware prefetching stops at the end of each page, so the first pass over a column prefetches this far ahead. */
#define FM_BYTES_AHEAD 2048

FM_VECTORIZED static void fm_widen_extent(const int64_t *values, int64_t count, int64_t *lowest, int64_t *highest) {
    int64_t low = *lowest, high = *highest;
    for (int64_t first = 0; first < count; first += 128) {
        int64_t stop = count < first + 128 ? count : first + 128;
        for (int line = 0; line < 16; line++)
            __builtin_prefetch((const char *)(values + first) + 2 * FM_BYTES_AHEAD + 64 * line);
        for (int64_t i = first; i < stop; i++) {
            low = values[i] < low ? values[i] : low;
            high = values[i] > high ? values[i] : high;
        }
    }
    *lowest = low, *highest = high;
}

/* Sets out[i] to values[i] - amount, saturating. `amount` must not be negative. */
FM_VECTORIZED static void fm_subtract(const int64_t *values, int64_t count, int64_t amount, int64_t *out) {
    int64_t least = INT64_MIN + amount;
    for (int64_t i = 0; i < count; i++)
        out[i] = (values[i] > least ? values[i] : least) - amount;
}

/* Sets squares[i] to factor * sqrt(squares[i]) / divisors[i]. */
FM_VECTORIZED static void fm_roots_over(double *squares, const double *divisors, int64_t count, double factor) {
    for (int64_t i = 0; i < count; i++)
        squares[i] = factor * __builtin_sqrt(squares[i]) / divisors[i];
}

FM_VECTORIZED static int fm_is_ordered(const int64_t *values, int64_t count) {
    int64_t falls = 0;
    for (int64_t i = 1; i < count; i++)
        falls |= values[i] < values[i - 1];
    return !falls;
}

/* Compares 64 values with `floor`, and returns a mask in which bit i is set if values[i] >= floor. */
FM_VECTORIZED static uint64_t fm_at_least(const int64_t *values, int64_t floor) {
    uint64_t bits = 0;
    for (uint64_t i = 0; i < 64; i++)
        bits |= (uint64_t)(values[i] >= floor) << i;
    for (int line = 0; line < 8; line++)
        __builtin_prefetch((const char *)values + 2 * FM_BYTES_AHEAD + 64 * line);
    return bits;
}

/* Returns whether all `count` strings have the same length. */
FM_VECTORIZED static int fm_same_lengths(const int32_t *offsets, int64_t count) {
    int32_t length = offsets[1] - offsets[0], differs = 0;
    for (int64_t i = 1; i < count; i++)
        differs |= (offsets[i + 1] - offsets[i]) ^ length;
    return !differs;
}

typedef struct {
    int64_t start;
    uint64_t length;
} fm_span;

/* Sets out[i] to codes[i] if times[i] is in the first span, to codes[i] + stride if in the second, and else to 0. */
FM_VECTORIZED static void fm_code_by_span(
    const int64_t *times, const uint16_t *codes, int64_t count, const fm_span *spans, uint32_t stride, uint32_t *out
) {
    fm_span first = spans[0], second = spans[1];
    for (int64_t i = 0; i < count; i++) {
        uint32_t in_first = (uint64_t)(times[i] - first.start) < first.length;
        uint32_t in_second = (uint64_t)(times[i] - second.start) < second.length;
        out[i] = (codes[i] + (-in_second & stride)) & -(in_first | in_second);
    }
}

static inline void fm_prefer_huge_pages(void *block, size_t size) {
#ifdef MADV_HUGEPAGE
    uintptr_t page = (uintptr_t)block & ~(uintptr_t)4095;
    madvise((void *)page, size + ((uintptr_t)block - page), MADV_HUGEPAGE);
#endif
}

#endif
