"""Implements `percentile`: the highest event time minus a percentile of recent lags, in O(1) per row.

A lag is stored as the code of its histogram bin. Bins are one tick wide up to 128 ticks, and under 1/64 of the lag
beyond that. A bin represents its highest lag. A cursor tracks the percentile's bin as the counts change.
"""
cimport cython
from libc.math cimport ceil
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t

from engine._kernels.base.arithmetic cimport UNSET, earlier, leading_zeros, likely, unlikely
from engine._kernels.base.memory cimport Spool, refuse, release, resize
from engine._kernels.watermarks.estimator cimport Estimator, distance
from engine._kernels.watermarks.generators cimport Observation


cdef enum:
    BINS_PER_OCTAVE = 64
    BINS = 58 * BINS_PER_OCTAVE
    # The histogram takes kilobytes, so a partition has none for its first rows.
    ROWS_WITHOUT_COUNTS = 32


cdef struct Lags:
    int64_t highest
    uint16_t* ring      # the codes of the last `size` lags; once it is full, the oldest is at `next`
    int32_t* counts     # by code, or NULL
    int32_t size, room, next, bins
    int32_t uncounted   # rows seen while `counts` was NULL
    int32_t cursor      # the code of the percentile
    int32_t above       # how many codes are higher
    int32_t allowed     # how many codes may be higher


cdef inline int32_t code_of(int64_t lag) noexcept nogil:
    cdef int shift = 57 - leading_zeros(lag | BINS_PER_OCTAVE)
    return shift * BINS_PER_OCTAVE + (lag >> shift)


cdef inline int64_t lag_of(int32_t code) noexcept nogil:
    cdef int shift = max(code // BINS_PER_OCTAVE - 1, 0)
    return (<uint64_t>(code - shift * BINS_PER_OCTAVE + 1) << shift) - 1


cdef inline void move_cursor(Lags* lags) noexcept nogil:
    while lags.above > lags.allowed:
        lags.cursor += 1
        lags.above -= lags.counts[lags.cursor]
    while lags.above + lags.counts[lags.cursor] <= lags.allowed:
        lags.above += lags.counts[lags.cursor]
        lags.cursor -= 1


cdef void search(Lags* lags) noexcept nogil:
    """Set the cursor by binary search over the ring, for a partition that has no histogram yet."""
    cdef int32_t _bit, i, above, trial, step = 4096
    lags.cursor = 0
    for _bit in range(12):
        step //= 2
        trial, above = lags.cursor + step, 0
        for i in range(lags.size):
            above += lags.ring[i] >= trial
        if above > lags.allowed:
            lags.cursor = trial


@cython.final
cdef class PercentileGenerator(Estimator):
    cdef double share
    cdef int32_t rows

    def __cinit__(self, double share, int32_t rows):
        if not 0 <= share <= 1 or rows < 1:
            raise ValueError("percentile needs a share from 0 to 1, and at least one row")
        self.share, self.rows, self.record_size = share, rows, sizeof(Lags)

    def __dealloc__(self):
        cdef Py_ssize_t number
        for number in range(self.capacity):
            release(&self.usage, (<Lags*>self.records)[number].ring, 0)
            release(&self.usage, (<Lags*>self.records)[number].counts, 0)

    cdef int count(self, Lags* lags, int32_t code) except -1 nogil:
        cdef int32_t bins = (code // BINS_PER_OCTAVE + 1) * BINS_PER_OCTAVE
        if bins > lags.bins:
            lags.counts = <int32_t*>resize(&self.usage, lags.counts, lags.bins, bins, 4)
            lags.bins = bins
        lags.counts[code] += 1
        lags.above += code > lags.cursor

    cdef int add(self, Lags* lags, int32_t code) except -1 nogil:
        """Add a lag by the slow path, which can grow the ring and the histogram."""
        cdef int32_t i, room = min(max(2 * lags.room, 8), self.rows)
        if lags.size < self.rows:
            if lags.size == lags.room:
                lags.ring = <uint16_t*>resize(&self.usage, lags.ring, lags.room, room, 2)
                lags.room = room
            lags.size += 1
            # This is the nearest-rank method. The margin stops 7 % of 100 from rounding up to 8.
            lags.allowed = lags.size - max(<int32_t>ceil(self.share * lags.size - 1e-9), 1)
        elif lags.counts != NULL:
            lags.counts[lags.ring[lags.next]] -= 1
            lags.above -= lags.ring[lags.next] > lags.cursor
        lags.ring[lags.next] = code
        lags.next = (lags.next + 1) % self.rows
        if lags.counts != NULL:
            self.count(lags, code)
            move_cursor(lags)
            return 0
        search(lags)
        lags.uncounted += 1
        if lags.uncounted == ROWS_WITHOUT_COUNTS:
            for i in range(lags.size):
                self.count(lags, lags.ring[i])

    cdef inline int64_t take(self, Lags* lags, Lags* record, int64_t time, int32_t rows) except? -1 nogil:
        """Add one row's lag, and return the proposal. `lags` is `record` or a copy of it."""
        if unlikely(time == UNSET):
            return UNSET
        lags.highest = max(lags.highest, time) if likely(lags.size) else time
        cdef int32_t oldest, code = code_of(distance(lags.highest, time))
        if unlikely(lags.size < rows or code >= lags.bins):
            record[0] = lags[0]
            self.add(record, code)
            lags[0] = record[0]
        else:
            oldest, lags.ring[lags.next] = lags.ring[lags.next], code
            lags.next = 0 if lags.next + 1 == rows else lags.next + 1
            lags.above += (code > lags.cursor) - (oldest > lags.cursor)
            lags.counts[oldest] -= 1
            lags.counts[code] += 1
            if unlikely(<uint32_t>(lags.allowed - lags.above) >= <uint32_t>lags.counts[lags.cursor]):
                move_cursor(lags)
        return earlier(lags.highest, lag_of(lags.cursor))

    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        cdef Lags* records = <Lags*>self.records
        cdef const int64_t* times = observation.times
        cdef const uint32_t* numbers = observation.partitions
        cdef int32_t rows = self.rows
        cdef Py_ssize_t i
        cdef Lags only
        if self.is_alone():
            only = records[0]
            for i in range(observation.count):
                proposals[i] = self.take(&only, records, times[i], rows)
            records[0] = only
            return 0
        for i in range(observation.count):
            proposals[i] = self.take(records + numbers[i], records + numbers[i], times[i], rows)

    cdef int write(self, const void* record, Spool words) except -1:
        """Write the highest event time, followed by the lags' codes from oldest to newest."""
        cdef const Lags* lags = <const Lags*>record
        cdef int32_t i
        words.repeat(lags.highest, 1)
        for i in range(lags.size):
            words.repeat(lags.ring[(lags.next + i) % lags.size], 1)

    cdef int read(self, void* record, const int64_t* words, Py_ssize_t count) except -1:
        cdef Py_ssize_t i
        if not 1 <= count <= self.rows + 1:
            refuse("a partition has too many recent lags, or no highest time")
        (<Lags*>record).highest = words[0]
        for i in range(1, count):
            if not 0 <= words[i] < BINS:
                refuse("a recent lag is out of range")
            self.add(<Lags*>record, words[i])
