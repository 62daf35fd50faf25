"""Measures how far rows are out of order, and finds those that stray into the future."""
import numpy as np

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from engine._kernels.base.arithmetic cimport END, UNSET, later, leading_zeros, unlikely, widen_extent
from engine._kernels.base.memory cimport Usage, Spool, release, resize
from engine._lab.doctor.spans cimport gap


cdef enum:
    # A histogram has 32 buckets for each doubling, so a bucket's top is within 3.2 % of its values.
    BUCKETS = 1920
    # A leap is a stray once this many rows have come back, and real once that many have stayed.
    ROWS_BACK = 8
    ROWS_STAYING = 32
    STRAYS_KEPT = 256

# Multiples of this spread evenly over 64 bits, and keep step with no short cycle of keys or partitions.
cdef uint64_t GOLDEN = 0x9E3779B97F4A7C15ULL


# A leap in time that the next rows of its partition did not follow.
cdef struct Stray:
    int64_t excess
    int64_t row
    int64_t time
    int64_t partition
    int64_t rows        # that were as far ahead, the first included


cdef struct Track:
    int64_t rows
    int64_t highest
    int64_t level       # the highest time that is believed
    int64_t calm_until  # a row after this is a leap; UNSET before the second row, and while a leap is on trial
    double lag          # the sum, over its rows, of the clock less `highest`
    Stray leap          # on trial, if it has rows
    int64_t top         # of the rows that stayed with the leap
    int64_t back        # how many did not


# A row of the sample.
cdef struct Drawn:
    int64_t position
    uint64_t lot
    int64_t behind      # the believed time of its partition
    int64_t clock


DRAWN = np.dtype([("position", np.int64), ("lot", np.uint64), ("behind", np.int64), ("clock", np.int64)])


cdef inline Py_ssize_t bucket(int64_t value) noexcept nogil:
    cdef int shift = 58 - leading_zeros(value | 32)
    return 32 * shift + (value >> shift)


cdef Py_ssize_t pass_calm(
    Track* track, const int64_t* times, const int64_t* clocks, Py_ssize_t most, uint64_t lot, uint64_t highest_lot,
    int64_t* lags,
) noexcept nogil:
    """Takes rows of one partition, with its track in registers, until one leaps or is drawn. Gives their number."""
    cdef int64_t highest = track.highest, level = track.level, calm_until = track.calm_until
    cdef double lag = track.lag
    cdef Py_ssize_t i = 0
    while i < most and times[i] <= calm_until and lot > highest_lot:
        highest, level = max(highest, times[i]), max(level, times[i])
        lag += gap(highest, clocks[i])
        lags[bucket(gap(times[i], highest))] += 1
        i, lot = i + 1, lot + GOLDEN
    track.rows += i
    track.highest, track.level, track.lag = highest, level, lag
    return i


def new_histogram():
    return np.zeros(BUCKETS, np.int64)


def add_to_histogram(int64_t[::1] histogram not None, const int64_t[::1] values not None):
    cdef Py_ssize_t i
    if histogram.shape[0] != BUCKETS:
        raise ValueError("that is not a histogram")
    for i in range(values.shape[0]):
        histogram[bucket(max(values[i], 0))] += 1


def quantile(histogram, double share):
    """A value that at least this share of those counted do not exceed; 0 if there are none."""
    totals = np.cumsum(histogram)
    if not totals[BUCKETS - 1]:
        return 0
    index = int(np.searchsorted(totals, max(share * totals[BUCKETS - 1], 1)))
    shift = max(index // 32 - 1, 0)
    return ((index - 32 * shift + 1) << shift) - 1


@cython.final
cdef class Disorder:
    """A row leaps when it is more than `leap` past its partition, and is early when `tolerance` past its arrival."""
    cdef Usage usage
    cdef Track* tracks
    cdef Py_ssize_t count, capacity
    cdef int64_t leap, tolerance
    cdef uint64_t lot
    cdef Stray[STRAYS_KEPT] strays
    cdef Py_ssize_t smallest
    cdef int64_t[::1] lag_counts, delay_counts
    cdef readonly object lags, delays

    def __cinit__(self, int64_t leap, int64_t tolerance):
        self.leap, self.tolerance = leap, tolerance
        self.lag_counts = self.lags = new_histogram()
        self.delay_counts = self.delays = new_histogram()
        self.reserve(1)

    def __dealloc__(self):
        release(&self.usage, self.tracks, 0)

    cdef int reserve(self, Py_ssize_t count) except -1:
        cdef Py_ssize_t number
        if count > self.capacity:
            self.tracks = <Track*>resize(&self.usage, self.tracks, self.capacity, count + count // 2, sizeof(Track))
            self.capacity = count + count // 2
        for number in range(self.count, count):
            self.tracks[number].highest = self.tracks[number].level = self.tracks[number].calm_until = UNSET
        self.count = max(self.count, count)
        return 0

    cdef void record_stray(self, Track* track) noexcept nogil:
        cdef Py_ssize_t i
        track.leap.excess = gap(track.level, track.leap.time)
        if track.leap.excess > self.strays[self.smallest].excess:
            self.strays[self.smallest] = track.leap
            for i in range(STRAYS_KEPT):
                if self.strays[i].excess < self.strays[self.smallest].excess:
                    self.smallest = i

    cdef void judge(self, Track* track, Stray row) noexcept nogil:
        """Any row but one that goes calmly on from those before it."""
        cdef int64_t time = row.time
        cdef bint leaps = False
        if track.rows == 1:
            track.leap, track.level = row, time
            return
        if track.rows == 2:
            # The first row has none before it to leap from, so it is measured against the second.
            if gap(time, track.level) > self.leap:
                track.level, track.top, track.back = time, track.leap.time, 1
                return
            track.leap.rows = 0
        if not track.leap.rows:
            leaps = gap(track.level, time) > self.leap
            if not leaps:
                track.level = max(track.level, time)
        elif gap(track.top, time) // 8 > gap(track.level, track.top) // track.leap.rows:
            # In a sparse log every row leaps. One that leaps much further starts the trial again.
            track.level, leaps = track.top, True
        elif gap(track.level, time) < gap(time, track.leap.time):
            track.level, track.back = max(track.level, time), track.back + 1
            if track.back >= max(ROWS_BACK, 2 * track.leap.rows):
                self.record_stray(track)
                track.leap.rows = 0
        else:
            track.top, track.leap.rows = max(track.top, time), track.leap.rows + 1
            if track.leap.rows > ROWS_STAYING:
                track.level, track.leap.rows = track.top, 0
        if leaps:
            track.leap, track.top, track.back = row, time, 0
        track.calm_until = UNSET if track.leap.rows else later(track.level, self.leap)

    def follow(
        self, const uint32_t[::1] numbers not None, const int64_t[::1] clocks not None,
        const int64_t[::1] times not None, const int64_t[::1] arrivals, int64_t first_row, const int64_t[::1] rows,
        Py_ssize_t partitions, uint64_t highest_lot,
    ):
        """Take in a batch. Its rows are numbered by `rows`, or else from `first_row`.

        Gives the lowest and highest time, the positions of the early rows, and the rows whose lot is at most
        `highest_lot`.
        """
        cdef Py_ssize_t calm, i = 0, count = numbers.shape[0]
        cdef Spool early = Spool(), drawn = Spool()
        cdef bint arrives = arrivals is not None, numbered = rows is not None
        cdef int64_t time, lowest = END, highest = UNSET
        cdef uint64_t lot = self.lot
        cdef Track* track
        self.reserve(partitions)
        cdef Track* tracks = self.tracks
        cdef int64_t* lags = &self.lag_counts[0]
        cdef int64_t* delays = &self.delay_counts[0]
        with nogil:
            if count:
                widen_extent(&times[0], count, &lowest, &highest)
            while i < count:
                if partitions == 1 and not arrives:
                    calm = pass_calm(tracks, &times[i], &clocks[i], count - i - 1, lot, highest_lot, lags)
                    i, lot = i + calm, lot + calm * GOLDEN
                track, time = &tracks[numbers[i]], times[i]
                track.rows += 1
                track.highest = max(track.highest, time)
                track.lag += gap(track.highest, clocks[i])
                lags[bucket(gap(time, track.highest))] += 1
                if unlikely(time > track.calm_until):
                    if track.calm_until != UNSET and gap(track.level, time) <= self.leap:
                        track.level, track.calm_until = time, later(time, self.leap)
                    else:
                        self.judge(track, Stray(0, rows[i] if numbered else first_row + i, time, numbers[i], 1))
                else:
                    track.level = max(track.level, time)
                if arrives:
                    delays[bucket(gap(time, arrivals[i]))] += 1
                    if unlikely(gap(arrivals[i], time) > self.tolerance):
                        early.repeat(i, 1)
                if unlikely(lot <= highest_lot):
                    (<Drawn*>drawn.claim(sizeof(Drawn)))[0] = Drawn(i, lot, gap(time, track.level), clocks[i])
                i, lot = i + 1, lot + GOLDEN
        self.lot = lot
        return lowest, highest, as_array(early, np.int64), as_array(drawn, DRAWN)

    def finish(self):
        """The strays from the furthest down, and for each partition the sum of its lags behind the clock."""
        cdef Py_ssize_t number
        cdef double[::1] lags = np.empty(self.count)
        for number in range(self.count):
            lags[number] = self.tracks[number].lag
            if 0 < self.tracks[number].leap.rows <= self.tracks[number].back:
                self.record_stray(&self.tracks[number])
        strays = np.sort(np.array(<Stray[:STRAYS_KEPT]>&self.strays[0]), order="excess")[::-1]
        return strays[strays["excess"] > 0], np.asarray(lags)


cdef object as_array(Spool spool, type):
    return np.frombuffer(spool.take(), type) if spool.size else np.empty(0, type)
