# The arithmetic of aggregates, which windows and rolling frames share.
from libc.float cimport DBL_EPSILON
from libc.math cimport ceil, isfinite
from libc.stdint cimport uint64_t

from engine._kernels.base.arithmetic cimport leading_zeros


cdef enum:
    # Rounding to this many significant bits moves a value by at most 1/128 of itself.
    QUANTILE_BITS = 7


cdef inline void add_wide(uint64_t* total, const uint64_t* term, Py_ssize_t width) noexcept nogil:
    cdef uint64_t carry = 0, partial
    cdef Py_ssize_t word
    for word in range(width):
        partial = term[word] + carry
        total[word] += partial
        carry = (partial < carry) | (total[word] < partial)


cdef struct Welford:
    double count
    double mean
    double squares      # the sum of squared distances from the mean


cdef inline void add_to_moments(Welford* state, double value) noexcept nogil:
    cdef double distance = value - state.mean
    state.count += 1
    state.mean += distance / state.count
    state.squares += distance * (value - state.mean)


cdef inline void merge_moments(Welford* target, const Welford* source) noexcept nogil:
    cdef double distance, share
    if target.count == 0:
        target[0] = source[0]
    elif source.count != 0:
        distance, share = source.mean - target.mean, source.count / (target.count + source.count)
        target.squares += source.squares + distance * distance * target.count * share
        target.mean += distance * share
        target.count += source.count


cdef inline double between(double low, double high, double share) noexcept nogil:
    cdef double value = low + share * (high - low)
    return value if isfinite(value) else low if low == high else low * (1 - share) + high * share


cdef inline uint64_t rounded(uint64_t bits) noexcept nogil:
    """Round a double for an approximate quantile. Rounding keeps the order of values, and all NaNs become one."""
    cdef uint64_t sign = 1ULL << 63, infinite = 0x7FF0000000000000ULL
    cdef uint64_t magnitude = bits & ~sign, unit, nearest
    cdef int dropped = min(53, 64 - leading_zeros(magnitude | 1)) - QUANTILE_BITS
    if magnitude > infinite:
        return infinite | 1ULL << 51
    if dropped <= 0:
        return bits if magnitude else 0
    unit = 1ULL << dropped
    nearest = (magnitude + unit // 2) & -unit
    if nearest == infinite and magnitude != infinite:
        nearest = infinite - 1
    return bits & sign | nearest


cdef inline uint64_t percentile_rank(double share, uint64_t count) noexcept nogil:
    """Return ceil(share * count), but at least 1. In floats, 0.07 * 100 is a little over 7."""
    return max(<uint64_t>ceil(share * <double>count * (1 - 2 * DBL_EPSILON)), 1ULL)
