# Constants and arithmetic that every kernel shares. Times are int64 ticks of the job's unit.
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy


cdef extern from "machine.h" nogil:
    # UNSET is the watermark or clock before it has a value. END is the watermark at the end of input.
    const int64_t UNSET "INT64_MIN"
    const int64_t END "INT64_MAX"

    bint likely "fm_likely"(bint condition)
    bint unlikely "fm_unlikely"(bint condition)
    void ensure "fm_ensure"(bint condition)
    void prefetch "fm_prefetch"(const void* address)
    int leading_zeros "__builtin_clzll"(uint64_t nonzero)
    int trailing_zeros "__builtin_ctzll"(uint64_t nonzero)
    bint add_overflows "__builtin_add_overflow"(int64_t a, int64_t b, int64_t* total)
    bint subtract_overflows "__builtin_sub_overflow"(int64_t a, int64_t b, int64_t* difference)
    uint64_t fold "fm_fold"(uint64_t a, uint64_t b)
    uint64_t high_product "fm_high_product"(uint64_t a, uint64_t b)
    const size_t BYTES_AHEAD "FM_BYTES_AHEAD"
    void widen_extent "fm_widen_extent"(const int64_t* values, int64_t count, int64_t* lowest, int64_t* highest)
    void subtract_each "fm_subtract"(const int64_t* values, int64_t count, int64_t amount, int64_t* out)
    void roots_over "fm_roots_over"(double* squares, const double* divisors, int64_t count, double factor)
    bint is_ordered "fm_is_ordered"(const int64_t* values, int64_t count)
    uint64_t at_least "fm_at_least"(const int64_t* values, int64_t floor)
    bint same_lengths "fm_same_lengths"(const int32_t* offsets, int64_t count)

    ctypedef struct Span "fm_span":
        int64_t start
        uint64_t length
    void code_by_span "fm_code_by_span"(
        const int64_t* times, const uint16_t* codes, int64_t count, const Span* spans, uint32_t stride, uint32_t* out
    )

    void prefer_huge_pages "fm_prefer_huge_pages"(void* block, size_t size)


cdef enum:
    # Kernels process this many rows at a time, so that scratch arrays stay in the first-level caches.
    CHUNK = 1024
    # Loops prefetch this many rows ahead. A prefetch that another one depends on goes twice as far.
    LOOKAHEAD = 16


cdef inline void prefetch_both_ends(const void* record, size_t size) noexcept nogil:
    """Prefetch a record's first and last bytes, since it may span two cache lines."""
    prefetch(record)
    prefetch(<const char*>record + size - 1)


cdef inline int64_t later(int64_t time, int64_t span) noexcept nogil:
    """Return time + span, saturating at END. `span` must not be negative."""
    cdef int64_t total = 0
    return END if add_overflows(time, span, &total) else total


cdef inline int64_t earlier(int64_t time, int64_t span) noexcept nogil:
    """Return time - span, saturating at UNSET. `span` must not be negative."""
    cdef int64_t difference = 0
    return UNSET if subtract_overflows(time, span, &difference) else difference


cdef inline int64_t floor_divide(int64_t value, int64_t positive) noexcept nogil:
    """Divide, rounding down. C rounds towards zero, which is wrong for times before 1970."""
    return value // positive - (value % positive < 0)


cdef inline int64_t remainder(int64_t value, int64_t positive) noexcept nogil:
    return value % positive + (positive if value % positive < 0 else 0)


cdef inline int64_t next_multiple(int64_t time, int64_t period) noexcept nogil:
    """Return the lowest multiple of `period` above `time`, saturating at END."""
    return later(time, period - remainder(time, period))


cdef inline int64_t line_above(int64_t time, int64_t period, int64_t phase) noexcept nogil:
    """Return the lowest k * period + phase above `time`, saturating at END. `phase` must be below `period`."""
    return later(time, period - remainder(remainder(time, period) - phase, period))


cdef inline uint64_t load_word(const void* unaligned) noexcept nogil:
    cdef uint64_t word = 0
    memcpy(&word, unaligned, 8)
    return word


cdef inline double as_real(uint64_t bits) noexcept nogil:
    cdef double real = 0
    memcpy(&real, &bits, 8)
    return real


cdef inline uint64_t as_bits(double real) noexcept nogil:
    return load_word(&real)


cdef inline uint64_t real_to_rank(uint64_t bits) noexcept nogil:
    """Map a double's bits to an unsigned integer with the same order. NaN sorts above every number."""
    if bits << 1 > 0xFFE0000000000000ULL:
        bits = 0x7FF8000000000000ULL
    return bits ^ (<uint64_t>(<int64_t>bits >> 63) | 1ULL << 63)


cdef inline uint64_t rank_to_real(uint64_t rank) noexcept nogil:
    return rank ^ (<uint64_t>(<int64_t>~rank >> 63) | 1ULL << 63)
