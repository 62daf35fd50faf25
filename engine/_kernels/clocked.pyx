"""`lag_stddev` and `by_rate`: the estimates that look back over a period of the clock."""
cimport cython
from libc.math cimport sqrt
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from engine._kernels.base cimport END, UNSET, earlier, next_multiple, unlikely
from engine._kernels.estimator cimport Estimator, distance, whole_ticks
from engine._kernels.memory cimport Spool, refuse, release, resize
from engine._kernels.strategies cimport Sight


cdef enum:
    MOST_SLICES = 8
    SPREAD_WORDS = 8    # those of a Spread before its pointer


cdef struct Moments:
    double count, total, squares


cdef struct Spread:
    int64_t highest
    int64_t slice_end   # the clock at which the newest slice ends
    Moments newest
    Moments older       # the sum of `slices`
    Moments* slices     # those before the newest, latest first; NULL until one has had rows


cdef inline bint is_possible(const Moments* moments) noexcept:
    return 0 <= moments.count < 1e19 and 0 <= moments.total < 1e39 and 0 <= moments.squares < 1e58


@cython.final
cdef class LagStddev(Estimator):
    """The period is cut into at most eight slices, on a grid, and moves a slice at a time."""
    cdef double k
    cdef int64_t width
    cdef Py_ssize_t kept    # slices before the newest

    def __cinit__(self, double k, int64_t over):
        if not k >= 0 or over < 1:
            raise ValueError("lag_stddev needs a k that is not negative, and a period")
        self.k, self.width, self.record_size = k, (over - 1) // MOST_SLICES + 1, sizeof(Spread)
        self.kept = over // self.width - 1

    def __dealloc__(self):
        cdef Py_ssize_t number
        for number in range(self.capacity):
            release(&self.ledger, (<Spread*>self.records)[number].slices, 0)

    cdef int roll(self, Spread* spread, int64_t clock) except -1 nogil:
        cdef Py_ssize_t i, passed = min(distance(clock, spread.slice_end) // self.width, self.kept) + 1
        cdef Moments* slices = spread.slices
        cdef Moments nothing = Moments(0, 0, 0)
        if slices == NULL and passed <= self.kept:
            slices = spread.slices = <Moments*>resize(&self.ledger, NULL, 0, self.kept, sizeof(Moments))
        spread.older = nothing
        for i in reversed(range(0 if slices == NULL else self.kept)):
            slices[i] = slices[i - passed] if i >= passed else spread.newest if i == passed - 1 else nothing
            spread.older.count += slices[i].count
            spread.older.total += slices[i].total
            spread.older.squares += slices[i].squares
        spread.newest, spread.slice_end = nothing, next_multiple(clock, self.width)
        return 0

    cdef int observe(self, const Sight* sight, int64_t* proposals) except -1 nogil:
        cdef Spread* spread
        cdef int64_t time, highest
        cdef double lag, count, total, squares, k = self.k
        cdef Py_ssize_t i
        for i in range(sight.count):
            spread, time = <Spread*>self.records + sight.partitions[i], sight.times[i]
            if unlikely(time == UNSET):
                proposals[i] = UNSET
                continue
            if unlikely(spread.newest.count == 0):
                spread.highest, spread.slice_end = time, next_multiple(sight.clocks[i], self.width)
            elif unlikely(sight.clocks[i] >= spread.slice_end):
                self.roll(spread, sight.clocks[i])
            spread.highest = highest = max(spread.highest, time)
            lag = distance(highest, time)
            spread.newest.count += 1
            spread.newest.total += lag
            spread.newest.squares += lag * lag
            count, total = spread.newest.count + spread.older.count, spread.newest.total + spread.older.total
            squares = count * (spread.newest.squares + spread.older.squares) - total * total
            proposals[i] = earlier(highest, whole_ticks(k * sqrt(squares if squares > 0 else 0) / count + 0.5))
        return 0

    cdef int write(self, const void* record, Spool words) except -1:
        cdef const Spread* spread = <const Spread*>record
        memcpy(words.claim(8 * SPREAD_WORDS), record, 8 * SPREAD_WORDS)
        if spread.slices != NULL:
            memcpy(words.claim(self.kept * sizeof(Moments)), spread.slices, self.kept * sizeof(Moments))
        return 0

    cdef int read(self, void* record, const int64_t* words, Py_ssize_t count) except -1:
        cdef Spread* spread = <Spread*>record
        cdef Py_ssize_t i
        if count != SPREAD_WORDS and count != SPREAD_WORDS + 3 * self.kept:
            refuse("a partition's lags do not cover the period")
        for i in range(2, count, 3):
            if not is_possible(<const Moments*>(words + i)):
                refuse("a partition's sums of lags are out of range")
        memcpy(record, words, 8 * SPREAD_WORDS)
        if count > SPREAD_WORDS:
            spread.slices = <Moments*>resize(
                &self.ledger, spread.slices, 0 if spread.slices == NULL else self.kept, self.kept, sizeof(Moments)
            )
            memcpy(spread.slices, words + SPREAD_WORDS, self.kept * sizeof(Moments))
        return 0


cdef struct Rate:
    int64_t highest
    int64_t period_end
    int64_t rows, rows_before   # in this period so far, and in the one before it


@cython.final
cdef class ByRate(Estimator):
    """A partition is busy while this period of the clock, or the one before it, has more than `most` rows."""
    cdef int64_t period, most, busy, quiet

    def __cinit__(self, int64_t period, int64_t most, int64_t busy, int64_t quiet):
        if period < 1 or min(most, busy, quiet) < 0:
            raise ValueError("by_rate needs a period, and nothing negative")
        self.period, self.most, self.busy, self.quiet, self.record_size = period, most, busy, quiet, sizeof(Rate)

    cdef int observe(self, const Sight* sight, int64_t* proposals) except -1 nogil:
        cdef Rate* rate
        cdef int64_t time, clock
        cdef Py_ssize_t i
        for i in range(sight.count):
            rate, time, clock = <Rate*>self.records + sight.partitions[i], sight.times[i], sight.clocks[i]
            if unlikely(time == UNSET):
                proposals[i] = UNSET
                continue
            if unlikely((rate.rows == 0) | (clock >= rate.period_end)):
                if rate.rows == 0:
                    rate.highest = time
                rate.rows_before = rate.rows if distance(clock, rate.period_end) < self.period else 0
                rate.rows, rate.period_end = 0, next_multiple(clock, self.period)
            rate.rows += 1
            rate.highest = max(rate.highest, time)
            time = self.busy if max(rate.rows, rate.rows_before) > self.most else self.quiet
            proposals[i] = earlier(rate.highest, time)
        return 0

    cdef bint check(self, const void* record) noexcept:
        cdef const Rate* rate = <const Rate*>record
        return 0 <= rate.rows < END // 2 and 0 <= rate.rows_before < END // 2
