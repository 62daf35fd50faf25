"""Implements `lag_stddev` and `by_rate`, the strategies that look back over a period of the clock."""
cimport cython
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport CHUNK, END, UNSET, earlier, ensure, next_multiple, roots_over, unlikely
from engine._kernels.base.memory cimport Spool, refuse, release, resize
from engine._kernels.watermarks.estimator cimport Estimator, distance, whole_ticks
from engine._kernels.watermarks.generators cimport Observation


cdef enum:
    MOST_SLICES = 8
    HISTORY_WORDS = 8   # the words of a LagHistory before its pointer


cdef struct LagSums:
    double count, total, squares


cdef struct LagHistory:
    int64_t highest
    int64_t slice_end   # the clock at which the newest slice ends
    LagSums newest
    LagSums older       # the sum of `slices`
    LagSums* slices     # the slices before the newest, latest first; NULL until they are needed


# This struct holds the statistics after each row of a chunk, so that the square roots can be vectorized.
cdef struct Spreads:
    int64_t highest[CHUNK]
    double squares[CHUNK]   # the variance, times the square of the count
    double counts[CHUNK]


cdef inline bint is_possible(const LagSums* moments) noexcept:
    return 0 <= moments.count < 1e19 and 0 <= moments.total < 1e39 and 0 <= moments.squares < 1e58


@cython.final
cdef class LagStddevGenerator(Estimator):
    """Delays by k standard deviations of recent lags. The period has at most eight slices, and slides by one."""
    cdef double k
    cdef int64_t width
    cdef Py_ssize_t kept    # slices before the newest

    def __cinit__(self, double k, int64_t over):
        if not k >= 0 or over < 1:
            raise ValueError("lag_stddev needs a k that is not negative, and a positive period")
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
        if slices != NULL:
            for i in reversed(range(self.kept)):
                slices[i] = slices[i - passed] if i >= passed else history.newest if i == passed - 1 else nothing
                history.older.count += slices[i].count
                history.older.total += slices[i].total
                history.older.squares += slices[i].squares
        history.newest, history.slice_end = nothing, next_multiple(clock, self.width)

    cdef inline int take(
        self, LagHistory* history, LagHistory* record, int64_t time, int64_t clock, Spreads* spreads, Py_ssize_t i
    ) except -1 nogil:
        """Add one row's lag, and store the statistics at `spreads[i]`. `history` is `record` or a copy of it."""
        if unlikely(time == UNSET):
            spreads.highest[i], spreads.squares[i], spreads.counts[i] = UNSET, 0, 1
            return 0
        if unlikely(history.newest.count == 0):
            history.highest, history.slice_end = time, next_multiple(clock, self.width)
        elif unlikely(clock >= history.slice_end):
            record[0] = history[0]
            self.roll(record, clock)
            history[0] = record[0]
        history.highest = max(history.highest, time)
        cdef double lag = distance(history.highest, time)
        history.newest.count += 1
        history.newest.total += lag
        history.newest.squares += lag * lag
        cdef double count = history.newest.count + history.older.count
        cdef double total = history.newest.total + history.older.total
        cdef double squares = count * (history.newest.squares + history.older.squares) - total * total
        spreads.highest[i], spreads.squares[i], spreads.counts[i] = history.highest, max(0.0, squares), count

    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        cdef LagHistory* records = <LagHistory*>self.records
        cdef const int64_t* times = observation.times
        cdef const int64_t* clocks = observation.clocks
        cdef const uint32_t* numbers = observation.partitions
        cdef Py_ssize_t i, count = observation.count
        cdef LagHistory only
        cdef Spreads spreads
        ensure(count <= CHUNK)
        if self.is_alone():
            only = records[0]
            for i in range(count):
                self.take(&only, records, times[i], clocks[i], &spreads, i)
            records[0] = only
        else:
            for i in range(count):
                self.take(records + numbers[i], records + numbers[i], times[i], clocks[i], &spreads, i)
        roots_over(spreads.squares, spreads.counts, count, self.k)
        for i in range(count):
            proposals[i] = earlier(spreads.highest[i], whole_ticks(spreads.squares[i] + 0.5))

    cdef int write(self, const void* record, Spool words) except -1:
        cdef const LagHistory* history = <const LagHistory*>record
        memcpy(words.claim(8 * HISTORY_WORDS), record, 8 * HISTORY_WORDS)
        if history.slices != NULL:
            memcpy(words.claim(self.kept * sizeof(LagSums)), history.slices, self.kept * sizeof(LagSums))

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


cdef struct Rate:
    int64_t highest
    int64_t period_end
    int64_t rows, rows_before   # in this period so far, and in the one before it


@cython.final
cdef class ByRateGenerator(Estimator):
    """Delays by `busy` if this clock period or the previous one has over `most` rows, and otherwise by `quiet`."""
    cdef int64_t period, most, busy, quiet

    def __cinit__(self, int64_t period, int64_t most, int64_t busy, int64_t quiet):
        if period < 1 or min(most, busy, quiet) < 0:
            raise ValueError("by_rate needs a positive period, and no negative row count or delay")
        self.period, self.most, self.busy, self.quiet, self.record_size = period, most, busy, quiet, sizeof(Rate)

    cdef inline int64_t take(self, Rate* rate, int64_t time, int64_t clock) noexcept nogil:
        if unlikely(time == UNSET):
            return UNSET
        if unlikely(rate.rows == 0 or clock >= rate.period_end):
            if rate.rows == 0:
                rate.highest = time
            rate.rows_before = rate.rows if distance(clock, rate.period_end) < self.period else 0
            rate.rows, rate.period_end = 0, next_multiple(clock, self.period)
        rate.rows += 1
        rate.highest = max(rate.highest, time)
        return earlier(rate.highest, self.busy if max(rate.rows, rate.rows_before) > self.most else self.quiet)

    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        cdef Rate* records = <Rate*>self.records
        cdef const int64_t* times = observation.times
        cdef const int64_t* clocks = observation.clocks
        cdef const uint32_t* numbers = observation.partitions
        cdef Py_ssize_t i
        cdef Rate only
        if self.is_alone():
            only = records[0]
            for i in range(observation.count):
                proposals[i] = self.take(&only, times[i], clocks[i])
            records[0] = only
            return 0
        for i in range(observation.count):
            proposals[i] = self.take(records + numbers[i], times[i], clocks[i])

    cdef bint check(self, const void* record) noexcept:
        cdef const Rate* rate = <const Rate*>record
        return 0 <= rate.rows < END // 2 and 0 <= rate.rows_before < END // 2
