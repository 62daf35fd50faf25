/* The few processor and system operations that Cython cannot spell. Little-endian, 64-bit targets. */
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

static inline void fm_prefer_huge_pages(void *block, size_t size) {
#ifdef MADV_HUGEPAGE
    uintptr_t page = (uintptr_t)block & ~(uintptr_t)4095;
    madvise((void *)page, size + ((uintptr_t)block - page), MADV_HUGEPAGE);
#endif
}

#endif
