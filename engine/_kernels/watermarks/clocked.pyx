"""`lag_stddev` and `by_rate`: the estimates that look back over a period of the clock."""
cimport cython
from libc.math cimport sqrt
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport END, UNSET, earlier, next_multiple, unlikely
from engine._kernels.base.memory cimport Spool, refuse, release, resize
from engine._kernels.watermarks.estimator cimport Estimator, distance, whole_ticks
from engine._kernels.watermarks.generators cimport Observation


cdef enum:
    MOST_SLICES = 8
    HISTORY_WORDS = 8    # those of a LagHistory before its pointer


cdef struct LagSums:
    double count, total, squares


cdef struct LagHistory:
    int64_t highest
    int64_t slice_end   # the clock at which the newest slice ends
    LagSums newest
    LagSums older       # the sum of `slices`
    LagSums* slices     # those before the newest, latest first; NULL until one has had rows


cdef inline bint is_possible(const LagSums* moments) noexcept:
    return 0 <= moments.count < 1e19 and 0 <= moments.total < 1e39 and 0 <= moments.squares < 1e58


@cython.final
cdef class LagStddevGenerator(Estimator):
    """The period is cut into at most eight slices, on a grid, and moves a slice at a time."""
    cdef double k
    cdef int64_t width
    cdef Py_ssize_t kept    # slices before the newest

    def __cinit__(self, double k, int64_t over):
        if not k >= 0 or over < 1:
            raise ValueError("lag_stddev needs a k that is not negative, and a period")
        self.k, self.width, self.record_size = k, (over - 1) // MOST_SLICES + 1, sizeof(LagHistory)
        self.kept = over // self.width - 1

    def __dealloc__(self):
        cdef Py_ssize_t number
        for number in range(self.capacity):
            release(&self.usage, (<LagHistory*>self.records)[number].slices, 0)

    cdef int roll(self, LagHistory* history, int64_t clock) except -1 nogil:
        cdef Py_ssize_t i, passed = min(distance(clock, history.slice_end) // self.width, self.kept) + 1
        cdef LagSums* slices = history.slices
        cdef LagSums nothing = LagSums(0, 0, 0)
        if slices == NULL and passed <= self.kept:
            slices = history.slices = <LagSums*>resize(&self.usage, NULL, 0, self.kept, sizeof(LagSums))
        history.older = nothing
        for i in reversed(range(0 if slices == NULL else self.kept)):
            slices[i] = slices[i - passed] if i >= passed else history.newest if i == passed - 1 else nothing
            history.older.count += slices[i].count
            history.older.total += slices[i].total
            history.older.squares += slices[i].squares
        history.newest, history.slice_end = nothing, next_multiple(clock, self.width)
        return 0

    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        cdef LagHistory* history
        cdef int64_t time, highest
        cdef double lag, count, total, squares, k = self.k
        cdef Py_ssize_t i
        for i in range(observation.count):
            history, time = <LagHistory*>self.records + observation.partitions[i], observation.times[i]
            if unlikely(time == UNSET):
                proposals[i] = UNSET
                continue
            if unlikely(history.newest.count == 0):
                history.highest, history.slice_end = time, next_multiple(observation.clocks[i], self.width)
            elif unlikely(observation.clocks[i] >= history.slice_end):
                self.roll(history, observation.clocks[i])
            history.highest = highest = max(history.highest, time)
            lag = distance(highest, time)
            history.newest.count += 1
            history.newest.total += lag
            history.newest.squares += lag * lag
            count, total = history.newest.count + history.older.count, history.newest.total + history.older.total
            squares = count * (history.newest.squares + history.older.squares) - total * total
            proposals[i] = earlier(highest, whole_ticks(k * sqrt(squares if squares > 0 else 0) / count + 0.5))
        return 0

    cdef int write(self, const void* record, Spool words) except -1:
        cdef const LagHistory* history = <const LagHistory*>record
        memcpy(words.claim(8 * HISTORY_WORDS), record, 8 * HISTORY_WORDS)
        if history.slices != NULL:
            memcpy(words.claim(self.kept * sizeof(LagSums)), history.slices, self.kept * sizeof(LagSums))
        return 0

    cdef int read(self, void* record, const int64_t* words, Py_ssize_t count) except -1:
        cdef LagHistory* history = <LagHistory*>record
        cdef Py_ssize_t i
        if count != HISTORY_WORDS and count != HISTORY_WORDS + 3 * self.kept:
            refuse("a partition's lags do not cover the period")
        for i in range(2, count, 3):
            if not is_possible(<const LagSums*>(words + i)):
                refuse("a partition's sums of lags are out of range")
        memcpy(record, words, 8 * HISTORY_WORDS)
        if count > HISTORY_WORDS:
            history.slices = <LagSums*>resize(
                &self.usage, history.slices, 0 if history.slices == NULL else self.kept, self.kept, sizeof(LagSums)
            )
            memcpy(history.slices, words + HISTORY_WORDS, self.kept * sizeof(LagSums))
        return 0


cdef struct Rate:
    int64_t highest
    int64_t period_end
    int64_t rows, rows_before   # in this period so far, and in the one before it


@cython.final
cdef class ByRateGenerator(Estimator):
    """A partition is busy while this period of the clock, or the one before it, has more than `most` rows."""
    cdef int64_t period, most, busy, quiet

    def __cinit__(self, int64_t period, int64_t most, int64_t busy, int64_t quiet):
        if period < 1 or min(most, busy, quiet) < 0:
            raise ValueError("by_rate needs a period, and nothing negative")
        self.period, self.most, self.busy, self.quiet, self.record_size = period, most, busy, quiet, sizeof(Rate)

    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        cdef Rate* rate
        cdef int64_t time, clock
        cdef Py_ssize_t i
        for i in range(observation.count):
            rate = <Rate*>self.records + observation.partitions[i]
            time, clock = observation.times[i], observation.clocks[i]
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
