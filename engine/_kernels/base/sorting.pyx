"""Sorts rows by time.

Each row becomes one word, with its time above its position. If the times are spread evenly, one counting pass puts each
word next to its place. Otherwise the words are split by their top bits into buckets that fit the first-level cache, and
each bucket is sorted from its lowest digit up. Both ways write almost sequentially if the times are nearly in order.
"""
import numpy as np

from libc.stdint cimport INT32_MAX, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from engine._kernels.base.arithmetic cimport END, UNSET, is_ordered, leading_zeros, widen_extent


cdef enum:
    FEW_WORDS = 24
    BUCKET_BITS = 10        # a split aims at buckets of about 2**BUCKET_BITS words
    MOST_SPLIT_BITS = 11
    MOST_DIGIT_BITS = 9
    MOST_TO_COUNT = 1 << 19     # with more rows in no order, one counting pass would miss the cache too often


cdef inline int bit_length(uint64_t value) noexcept nogil:
    return 64 - leading_zeros(value) if value else 0


cdef void insertion_sort(int64_t* words, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i, at
    cdef int64_t word
    for i in range(1, count):
        word, at = words[i], i
        while at and word < words[at - 1]:
            words[at] = words[at - 1]
            at -= 1
        words[at] = word


cdef inline void distribute(
    const int64_t* words, Py_ssize_t count, int64_t base, int shift, int bits, uint32_t* stops, int64_t* out
) noexcept nogil:
    """Copy the words to `out`, stably ordered by one digit of `word - base`. `stops` gets where each digit ends."""
    cdef int64_t mask = (1 << bits) - 1, word, digit
    cdef uint32_t total = 0, at
    cdef Py_ssize_t i
    memset(stops, 0, 4 << bits)
    for i in range(count):
        stops[(words[i] - base) >> shift & mask] += 1
    for i in range(mask + 1):
        stops[i], total = total, total + stops[i]
    for i in range(count):
        word = words[i]
        digit = (word - base) >> shift & mask
        at = stops[digit]
        stops[digit] = at + 1
        out[at] = word


cdef void sort_words(int64_t* words, int64_t* spare, Py_ssize_t count, int position_bits, int64_t* out) noexcept nogil:
    """Sort words that are not negative into `out`, which is `words` or `spare`. Equal times keep their order."""
    cdef uint32_t[1 << MOST_SPLIT_BITS] stops
    cdef int64_t lowest = END, highest = 0
    cdef Py_ssize_t i, start = 0
    cdef int bits, time_bits, passes
    if count <= FEW_WORDS:
        insertion_sort(words, count)
    else:
        widen_extent(words, count, &lowest, &highest)
        lowest = lowest >> position_bits << position_bits
        time_bits = bit_length((highest - lowest) >> position_bits)
        if time_bits > MOST_DIGIT_BITS and count >> BUCKET_BITS >= 4:
            bits = min(bit_length(count >> BUCKET_BITS), time_bits, <int>MOST_SPLIT_BITS)
            distribute(words, count, lowest, position_bits + time_bits - bits, bits, stops, spare)
            for i in range(1 << bits):
                sort_words(spare + start, words + start, stops[i] - start, position_bits, out + start)
                start = stops[i]
            return
        bits = min(bit_length(count), <int>MOST_DIGIT_BITS)
        passes = (time_bits + bits - 1) // bits
        for i in range(passes):
            bits = (time_bits + passes - 1) // passes
            distribute(words, count, lowest, position_bits + i * bits, bits, stops, spare)
            words, spare = spare, words
    if words != out:
        memcpy(out, words, 8 * count)


cdef bint sort_by_counting(
    const int64_t* times, Py_ssize_t count, int64_t lowest, int64_t span, int position_bits, int64_t* words,
    uint32_t* starts
) noexcept nogil:
    """Write the sorted words, using at most two counters for each row. Give up, with False, if the times crowd."""
    cdef Py_ssize_t i
    cdef int64_t offset
    cdef uint32_t size, at, total = 0, largest = 0
    cdef int shift = 0
    while span >> shift >= 2 * count:
        shift += 1
    memset(starts, 0, 4 * ((span >> shift) + 1))
    for i in range(count):
        starts[(times[i] - lowest) >> shift] += 1
    for i in range((span >> shift) + 1):
        size, starts[i] = starts[i], total
        total, largest = total + size, max(largest, size)
    if shift and largest > FEW_WORDS:
        return False
    for i in range(count):
        offset = times[i] - lowest
        at = starts[offset >> shift]
        starts[offset >> shift], words[at] = at + 1, offset << position_bits | i
    if shift and largest > 1:
        insertion_sort(words, count)
    return True


cdef void order_by_time(const int64_t* times, Py_ssize_t count, int64_t* order, int64_t* spare) noexcept nogil:
    cdef int64_t lowest = END, highest = UNSET, position
    cdef Py_ssize_t i, start = 0, stop
    if is_ordered(times, count):
        for i in range(count):
            order[i] = i
        return
    widen_extent(times, count, &lowest, &highest)
    cdef int position_bits = bit_length(count - 1)
    cdef int64_t position_mask = (1LL << position_bits) - 1
    # The low bits of a time may not fit beside its position. A second sort then orders the rows that agree above them.
    cdef int low_bits = max(bit_length(<uint64_t>(highest - lowest)) + position_bits - 63, 0)
    if low_bits or count > MOST_TO_COUNT or not sort_by_counting(
        times, count, lowest, highest - lowest, position_bits, order, <uint32_t*>spare
    ):
        for i in range(count):
            order[i] = <uint64_t>(times[i] - lowest) >> low_bits << position_bits | i
        sort_words(order, spare, count, position_bits, order)
    while low_bits and start < count:
        stop = start + 1
        while stop < count and order[stop] >> position_bits == order[start] >> position_bits:
            stop += 1
        if stop - start > 1:
            for i in range(start, stop):
                position = order[i] & position_mask
                order[i] = ((times[position] - lowest) & ((1LL << low_bits) - 1)) << position_bits | position
            sort_words(order + start, spare, stop - start, position_bits, order + start)
        start = stop
    for i in range(count):
        order[i] &= position_mask


def time_order(const int64_t[::1] times not None):
    """Return the positions that put `times` in order. Equal times keep their order."""
    cdef Py_ssize_t count = times.shape[0]
    if count > INT32_MAX:
        raise ValueError("one sort takes at most 2**31 - 1 rows")
    positions = np.empty(count, np.int64)
    cdef int64_t[::1] order = positions, spare = np.empty(count, np.int64)
    if count:
        with nogil:
            order_by_time(&times[0], count, &order[0], &spare[0])
    return positions
