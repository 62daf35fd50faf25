"""This kernel measures how far rows are out of order, and finds outliers that lie in the future."""
import numpy as np

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from engine._kernels.base.arithmetic cimport END, UNSET, as_bits, later, unlikely, widen_extent
from engine._kernels.base.memory cimport Usage, Spool, release, resize
from engine._lab.doctor.spans cimport gap


cdef enum:
    # A histogram has 32 buckets for each doubling, so a bucket's top is within 3.2 % of its values.
    BUCKETS = 1920
    # A jump is an outlier once ROWS_BACK rows have come back, and real once over ROWS_STAYING have stayed.
    ROWS_BACK = 8
    ROWS_STAYING = 32
    OUTLIERS_KEPT = 256

# Multiples of this spread evenly over 64 bits, and do not align with any short cycle of keys or partitions.
cdef uint64_t GOLDEN = 0x9E3779B97F4A7C15ULL


# An outlier is a jump in time that the next rows of its partition did not follow.
cdef struct Outlier:
    int64_t excess
    int64_t row
    int64_t time
    int64_t partition
    int64_t rows        # This many rows were as far ahead, the first included.


cdef struct TimeState:
    int64_t rows
    int64_t highest
    int64_t level       # This is the highest time that is not part of a suspect jump.
    int64_t plain_until  # A later time may be a jump. This is UNSET until the second row, or while one is suspect.
    double lag          # This sums the clock minus `highest` over the partition's rows.
    Outlier jump        # A jump is suspect while this has rows.
    int64_t top         # This is the highest time of the rows that stayed with the jump.
    int64_t back        # This many rows came back from the jump.


# The sample keeps these facts about each of its rows.
cdef struct Sampled:
    int64_t position
    uint64_t row_hash
    int64_t behind      # The row is this far behind its partition's `level`.
    int64_t clock


SAMPLED = np.dtype([("position", np.int64), ("row_hash", np.uint64), ("behind", np.int64), ("clock", np.int64)])


cdef inline Py_ssize_t bucket(int64_t value) noexcept nogil:
    """Return a value's bucket: the value itself below 32, and then its exponent and first five bits as a double."""
    return (as_bits(<double>max(value, 32)) >> 47) - 32 * (1023 + 5) + min(value, 32)


# These are a batch's columns, and the sampling hash of its first row.
cdef struct Rows:
    const uint32_t* numbers
    const int64_t* times
    const int64_t* clocks
    uint64_t row_hash


cdef inline void count_row(TimeState* state, int64_t time, int64_t clock, int64_t* lags) noexcept nogil:
    cdef int64_t highest = max(state.highest, time)
    state.rows, state.highest = state.rows + 1, highest
    state.lag += gap(highest, clock)
    lags[bucket(gap(time, highest))] += 1


cdef Py_ssize_t count_plain(
    TimeState* states, Rows rows, Py_ssize_t i, Py_ssize_t stop, uint64_t max_hash, int64_t* lags
) noexcept nogil:
    """Count ordinary rows from i on, and return the position of the first that may jump or is sampled."""
    cdef uint64_t row_hash = rows.row_hash + i * GOLDEN
    cdef TimeState* state
    cdef int64_t time
    while i < stop and row_hash > max_hash:
        state, time = states + rows.numbers[i], rows.times[i]
        if time > state.plain_until:
            break
        state.level = max(state.level, time)
        count_row(state, time, rows.clocks[i], lags)
        i, row_hash = i + 1, row_hash + GOLDEN
    return i


cdef Py_ssize_t count_plain_alone(
    TimeState* state, Rows rows, Py_ssize_t first, Py_ssize_t stop, uint64_t max_hash, int64_t* lags
) noexcept nogil:
    """Do the work of `count_plain` for a single partition whose event times are the clock, and so never lag it."""
    cdef int64_t highest = state.highest, level = state.level, plain_until = state.plain_until
    cdef uint64_t row_hash = rows.row_hash + first * GOLDEN
    cdef Py_ssize_t i = first
    while i < stop and rows.times[i] <= plain_until and row_hash > max_hash:
        highest, level = max(highest, rows.times[i]), max(level, rows.times[i])
        lags[bucket(gap(rows.times[i], highest))] += 1
        i, row_hash = i + 1, row_hash + GOLDEN
    state.rows, state.highest, state.level = state.rows + i - first, highest, level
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
    """Return a value that at least this share of the counted values do not exceed, or 0 if there are none."""
    totals = np.cumsum(histogram)
    if not totals[BUCKETS - 1]:
        return 0
    index = int(np.searchsorted(totals, max(share * totals[BUCKETS - 1], 1)))
    shift = max(index // 32 - 1, 0)
    return min(((index - 32 * shift + 1) << shift) - 1, END)


@cython.final
cdef class Disorder:
    """A row jumps if it is over `jump` past its partition's time, and is early if over `tolerance` past its arrival."""
    cdef Usage usage
    cdef TimeState* states
    cdef Py_ssize_t count, capacity
    cdef int64_t jump, tolerance
    cdef uint64_t row_hash
    cdef Outlier[OUTLIERS_KEPT] outliers
    cdef Py_ssize_t smallest
    cdef int64_t[::1] lag_counts, delay_counts
    cdef readonly object lags, delays

    def __cinit__(self, int64_t jump, int64_t tolerance):
        self.jump, self.tolerance = jump, tolerance
        self.lag_counts = self.lags = new_histogram()
        self.delay_counts = self.delays = new_histogram()
        self.reserve(1)

    def __dealloc__(self):
        release(&self.usage, self.states, 0)

    cdef int reserve(self, Py_ssize_t count) except -1:
        cdef Py_ssize_t number, capacity = count + count // 2
        if count > self.capacity:
            self.states = <TimeState*>resize(&self.usage, self.states, self.capacity, capacity, sizeof(TimeState))
            self.capacity = capacity
        for number in range(self.count, count):
            self.states[number].highest = self.states[number].level = self.states[number].plain_until = UNSET
        self.count = max(self.count, count)
        return 0

    cdef void record_outlier(self, TimeState* state) noexcept nogil:
        cdef Py_ssize_t i
        state.jump.excess = gap(state.level, state.jump.time)
        if state.jump.excess > self.outliers[self.smallest].excess:
            self.outliers[self.smallest] = state.jump
            for i in range(OUTLIERS_KEPT):
                if self.outliers[i].excess < self.outliers[self.smallest].excess:
                    self.smallest = i

    cdef void detect_jump(self, TimeState* state, Outlier row) noexcept nogil:
        """Update a partition's jump detection with one of its first two rows, a jump, or a row after a suspect jump."""
        cdef int64_t time = row.time
        cdef bint jumps = False
        if state.rows == 1:
            state.jump, state.level = row, time
            return
        if state.rows == 2:
            # The first row has no earlier row to jump from, so it is measured against the second.
            if gap(time, state.level) > self.jump:
                state.level, state.top, state.back = time, state.jump.time, 1
                return
            state.jump.rows = 0
        if not state.jump.rows:
            jumps = gap(state.level, time) > self.jump
            if not jumps:
                state.level = max(state.level, time)
        elif gap(state.top, time) // 8 > gap(state.level, state.top) // state.jump.rows:
            # In a sparse log every row jumps. One that jumps much further becomes the new suspect.
            state.level, jumps = state.top, True
        elif gap(state.level, time) < gap(time, state.jump.time):
            state.level, state.back = max(state.level, time), state.back + 1
            if state.back >= max(ROWS_BACK, 2 * state.jump.rows):
                self.record_outlier(state)
                state.jump.rows = 0
        else:
            state.top, state.jump.rows = max(state.top, time), state.jump.rows + 1
            if state.jump.rows > ROWS_STAYING:
                state.level, state.jump.rows = state.top, 0
        if jumps:
            state.jump, state.top, state.back = row, time, 0
        state.plain_until = UNSET if state.jump.rows else later(state.level, self.jump)

    cdef int count_delays(
        self, const int64_t* times, const int64_t* arrivals, Py_ssize_t count, Spool early
    ) except -1 nogil:
        cdef int64_t* delays = &self.delay_counts[0]
        cdef int64_t tolerance = self.tolerance
        cdef Py_ssize_t i
        for i in range(count):
            delays[bucket(gap(times[i], arrivals[i]))] += 1
            if unlikely(times[i] > later(arrivals[i], tolerance)):
                early.repeat(i, 1)
        return 0

    def follow(
        self, const uint32_t[::1] numbers not None, const int64_t[::1] clocks not None,
        const int64_t[::1] times not None, const int64_t[::1] arrivals, int64_t first_row, const int64_t[::1] rows,
        Py_ssize_t partitions, uint64_t max_hash,
    ):
        """Record a batch, whose rows are numbered by `rows`, or else from `first_row`.

        Return the lowest and highest time, the positions of the early rows, and the rows whose sampling hash is at most
        `max_hash`.
        """
        cdef Py_ssize_t i = 0, count = numbers.shape[0]
        cdef Spool early = Spool(), sampled = Spool()
        cdef bint arrives = arrivals is not None, numbered = rows is not None
        cdef int64_t time, lowest = END, highest = UNSET
        cdef Rows batch
        cdef uint64_t row_hash
        cdef TimeState* state
        self.reserve(partitions)
        cdef int64_t* lags = &self.lag_counts[0]
        with nogil:
            if count:
                batch = Rows(&numbers[0], &times[0], &clocks[0], self.row_hash)
                widen_extent(batch.times, count, &lowest, &highest)
                if arrives:
                    self.count_delays(batch.times, &arrivals[0], count, early)
            while i < count:
                if partitions == 1 and not arrives:
                    i = count_plain_alone(self.states, batch, i, count - 1, max_hash, lags)
                else:
                    i = count_plain(self.states, batch, i, count - 1, max_hash, lags)
                state, time, row_hash = &self.states[numbers[i]], times[i], batch.row_hash + i * GOLDEN
                count_row(state, time, clocks[i], lags)
                if time <= state.plain_until:
                    state.level = max(state.level, time)
                elif state.plain_until != UNSET and gap(state.level, time) <= self.jump:
                    state.level, state.plain_until = time, later(time, self.jump)
                else:
                    self.detect_jump(state, Outlier(0, rows[i] if numbered else first_row + i, time, numbers[i], 1))
                if row_hash <= max_hash:
                    (<Sampled*>sampled.claim(sizeof(Sampled)))[0] = Sampled(
                        i, row_hash, gap(time, state.level), clocks[i]
                    )
                i += 1
        self.row_hash += count * GOLDEN
        return lowest, highest, as_array(early, np.int64), as_array(sampled, SAMPLED)

    def finish(self):
        """Return the outliers, furthest first, and each partition's sum of lags behind the clock."""
        cdef Py_ssize_t number
        cdef double[::1] lags = np.empty(self.count)
        for number in range(self.count):
            lags[number] = self.states[number].lag
            if 0 < self.states[number].jump.rows <= self.states[number].back:
                self.record_outlier(&self.states[number])
        outliers = np.sort(np.array(<Outlier[:OUTLIERS_KEPT]>&self.outliers[0]), order="excess")[::-1]
        return outliers[outliers["excess"] > 0], np.asarray(lags)


cdef object as_array(Spool spool, type):
    return np.frombuffer(spool.take(), type) if spool.size else np.empty(0, type)
