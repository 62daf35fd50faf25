"""Follows each key's attempts at a sequence of steps.

Attempts are numbered from 1 in the order in which they start, which is also the order of their deadlines. A key's
attempts form a chain from its newest back. An older attempt has always met at least as many steps as a newer one, so
those that wait for one step are a stretch of that chain, and a row touches only the attempts that it moves or ends.

Only the attempts before the oldest open one are ever removed, and no keys. The operator replaces the kernel by one
with just the open attempts once those are a small part of it.
"""
import numpy as np

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memmove, memset

from engine._kernels.base.arithmetic cimport CHUNK, END, UNSET, earlier, ensure, leading_zeros
from engine._kernels.base.columns cimport BITS, Buffers, Column, Selection, consecutive, next_chunk
from engine._kernels.base.memory cimport Spool, Usage, refuse, release, resize
from engine._kernels.keys.records cimport KeyRecords


cpdef enum Ending:
    OPEN
    COMPLETE
    UNLESS
    EXPIRED     # by its deadline, or by the end of the input


cdef struct Attempt:
    int64_t time
    uint32_t earlier        # the key's attempt before this one, or 0
    uint8_t reached
    uint8_t ending
    # A pick of the row that met each step follows, as for `Picks`. It is 0 for a step that has not been met.


cdef inline int64_t* picks_of(Attempt* attempt) noexcept nogil:
    return <int64_t*>(attempt + 1)


cdef inline uint64_t bits_at(const uint8_t* bits, int64_t position) noexcept nogil:
    return bits[position >> 3] >> (position & 7) & 1


@cython.final
cdef class Attempts:
    """The attempts of all keys. Rows must come in order of time. A `within` of END means no deadline.

    A key's record has a 32-bit number for each step: that of its newest attempt which has met the step, or has ended.
    """
    cdef Usage usage
    cdef KeyRecords keys
    cdef Py_ssize_t steps, stride
    cdef int64_t within
    cdef bint overlaps
    cdef uint64_t* words                # the attempts from number `first` on
    cdef Py_ssize_t first, capacity
    cdef readonly Py_ssize_t count      # the attempts so far
    cdef readonly Py_ssize_t open
    cdef uint32_t oldest                # every attempt before this one has ended
    cdef Spool ended                    # the numbers of the attempts that have ended since `take_ended`

    def __cinit__(self, key_sizes, Py_ssize_t steps, int64_t within, bint overlaps):
        if not 1 <= steps < 64:
            raise ValueError("a sequence has from 1 to 63 steps")
        self.steps, self.stride, self.within, self.overlaps = steps, sizeof(Attempt) // 8 + steps, within, overlaps
        self.keys, self.ended = KeyRecords(key_sizes, (steps + 1) // 2), Spool()
        self.first = self.oldest = 1

    def __dealloc__(self):
        release(&self.usage, self.words, 0)

    @property
    def state_bytes(self):
        return self.usage.bytes + self.keys.bytes()

    @property
    def key_count(self):
        return self.keys.count()

    @property
    def earliest(self):
        """The time of the oldest open attempt, or END."""
        while self.oldest <= self.count and self.at(self.oldest).ending != OPEN:
            self.oldest += 1
        return self.at(self.oldest).time if self.oldest <= self.count else END

    cdef inline Attempt* at(self, uint32_t number) noexcept nogil:
        ensure(self.first <= number <= self.count)
        return <Attempt*>(self.words + (number - self.first) * self.stride)

    cdef inline int64_t lowest_open(self, int64_t time) noexcept nogil:
        """Return the earliest start of an attempt that can take a row of this time."""
        return UNSET if self.within == END else earlier(time, self.within)

    cdef int reserve(self, Py_ssize_t more) except -1 nogil:
        cdef Py_ssize_t capacity = self.count + 1 - self.first + more
        if self.count + more >= INT32_MAX:
            refuse("more than a billion attempts of a sequence are open on one thread")
        if capacity > self.capacity:
            capacity = max(capacity, self.capacity + self.capacity // 2)
            self.words = <uint64_t*>resize(&self.usage, self.words, self.capacity, capacity, 8 * self.stride)
            self.capacity = capacity

    cdef inline Attempt* start(self, uint32_t* newest, int64_t time) noexcept nogil:
        self.count += 1
        self.open += 1
        cdef Attempt* attempt = self.at(self.count)
        cdef Py_ssize_t step
        attempt.time, attempt.earlier, attempt.ending, newest[0] = time, newest[0], OPEN, self.count
        for step in range(1, self.steps):
            picks_of(attempt)[step] = 0
        return attempt

    cdef inline int finish(self, uint32_t number, Ending ending) except -1 nogil:
        self.at(number).ending = ending
        self.open -= 1
        (<uint32_t*>self.ended.claim(4))[0] = number

    cdef int expire_before(self, int64_t time) except -1 nogil:
        """End the open attempts that started before this time."""
        while self.oldest <= self.count and self.at(self.oldest).time < time:
            if self.at(self.oldest).ending == OPEN:
                self.finish(self.oldest, EXPIRED)
            self.oldest += 1

    cdef inline int take_row(self, uint32_t* newest, uint64_t met, int64_t time, int64_t pick) except -1 nogil:
        """Take a row that meets the steps whose bits are set in `met`. The bit after those is that of `unless`."""
        cdef Py_ssize_t step, last = self.steps - 1
        cdef int64_t lowest = self.lowest_open(time)
        cdef uint64_t later = met >> 1
        cdef uint32_t number, floor
        cdef Attempt* attempt
        if met >> self.steps:
            number, floor, later = newest[0], max(newest[last], self.oldest - 1), 0
            while number > floor and self.at(number).time >= lowest:
                self.finish(number, UNLESS)
                number = self.at(number).earlier
            for step in range(1, self.steps):
                newest[step] = newest[0]
        while later:
            # The last step comes first, so that no attempt moves twice.
            step = 64 - leading_zeros(later)
            later ^= 1ULL << (step - 1)
            number, floor = newest[step - 1], max(newest[step], self.oldest - 1)
            while number > floor and self.at(number).time >= lowest:
                attempt = self.at(number)
                attempt.reached, picks_of(attempt)[step] = step + 1, pick
                if step == last:
                    self.finish(number, COMPLETE)
                number = attempt.earlier
            newest[step] = newest[step - 1]
        if met & 1:
            number = newest[0]
            if self.overlaps or number <= max(newest[last], self.oldest - 1) or self.at(number).time < lowest:
                attempt = self.start(newest, time)
                attempt.reached, picks_of(attempt)[0] = 1, pick
                if last == 0:
                    self.finish(self.count, COMPLETE)

    def take_rows(self, tuple keys, const int64_t[::1] times not None, conditions, int64_t batch):
        """Take the rows of the batch with this number. `conditions` are boolean arrays with no nulls.

        There is one for each step, and then one for `unless` if that is set.
        """
        cdef Selection rows = Selection(0, consecutive(), 0)
        cdef uint64_t[CHUNK] met
        cdef int32_t[CHUNK] chosen
        cdef uint32_t[CHUNK] ids
        cdef const Buffers* tests[64]
        cdef Py_ssize_t i, step, row, count, width = len(conditions), total = times.shape[0]
        cdef Column column
        columns = [Column(each) for each in conditions]
        if not self.steps <= width <= self.steps + 1 or any([column.length != total for column in (*keys, *columns)]):
            raise ValueError("a batch needs a condition for each step, and columns of one length")
        for step, column in enumerate(columns):
            if column.values.layout != BITS or column.nullable or column.encoded:
                raise ValueError("a condition must be true or false")
            tests[step] = &column.values
        self.keys.encoder.bind(keys)
        with nogil:
            while next_chunk(&rows, total):
                memset(met, 0, 8 * rows.count)
                for step in range(width):
                    for i in range(rows.count):
                        met[i] |= bits_at(tests[step].values, tests[step].offset + rows.base + i) << step
                count = 0
                for i in range(rows.count):
                    chosen[count] = i
                    count += met[i] != 0
                self.keys.find(Selection(rows.base, &chosen[0], count), ids)
                self.reserve(count)
                self.expire_before(self.lowest_open(times[rows.base]))
                for i in range(count):
                    row = rows.base + chosen[i]
                    self.take_row(<uint32_t*>self.keys.record(ids[i]), met[chosen[i]], times[row], batch << 32 | row)
        self.keys.encoder.bind(None)

    def advance(self, int64_t watermark):
        """End the attempts whose deadlines lie before the watermark. END ends all."""
        with nogil:
            self.expire_before(END if watermark == END else self.lowest_open(watermark))

    def drop_ended(self):
        """Free the attempts before the oldest open one, if they are half of all. They cannot be described again."""
        cdef Py_ssize_t kept = self.count + 1 - self.oldest
        if self.oldest - self.first > kept:
            memmove(self.words, self.words + (self.oldest - self.first) * self.stride, 8 * self.stride * kept)
            self.first = self.oldest

    def take_ended(self):
        """Return the numbers of the attempts that have ended since the last call."""
        return np.frombuffer(self.ended.take(), np.uint32)

    def open_numbers(self):
        cdef uint32_t[::1] numbers = np.empty(self.open + 1, np.uint32)
        cdef Py_ssize_t number, found = 0
        for number in range(self.oldest, self.count + 1):
            numbers[found] = number
            found += self.at(number).ending == OPEN
        return np.asarray(numbers)[:found]

    def describe(self, const uint32_t[::1] numbers not None, int64_t dropped):
        """Return, for these attempts, the steps that each has met, its `Ending`, and a row of picks for each step.

        The picks count the batches from the one after the first `dropped`.
        """
        cdef Py_ssize_t i, step, count = numbers.shape[0]
        cdef int64_t[:, ::1] words = np.empty((self.steps + 2, count), np.int64)
        cdef Attempt* attempt
        for i in range(count):
            if not self.first <= numbers[i] <= self.count:
                raise IndexError(numbers[i])
        with nogil:
            for i in range(count):
                attempt = self.at(numbers[i])
                words[0, i], words[1, i] = attempt.reached, attempt.ending
                for step in range(self.steps):
                    words[2 + step, i] = max(picks_of(attempt)[step] - (dropped << 32), 0)
        found = np.asarray(words)
        return found[0], found[1], found[2:]

    def load(self, tuple keys, const int64_t[::1] times not None, const int64_t[::1] reached not None, int64_t batch):
        """Add open attempts in the order of their starts. Each one's rows are at its own position in the batch."""
        cdef Selection rows = Selection(0, consecutive(), 0)
        cdef uint32_t[CHUNK] ids
        cdef uint32_t* newest
        cdef Attempt* attempt
        cdef Py_ssize_t i, step, row, most
        if any([(<Column?>column).length != times.shape[0] for column in keys]) or reached.shape[0] != times.shape[0]:
            raise ValueError("the columns of a batch must be of one length")
        self.keys.encoder.bind(keys)
        with nogil:
            self.reserve(times.shape[0])
            while next_chunk(&rows, times.shape[0]):
                self.keys.find(rows, ids)
                for i in range(rows.count):
                    row, newest = rows.base + i, <uint32_t*>self.keys.record(ids[i])
                    most = self.at(newest[0]).reached if newest[0] else self.steps - 1
                    if not 0 < reached[row] <= most:
                        refuse("an open attempt of a sequence has met an impossible number of steps")
                    attempt = self.start(newest, times[row])
                    attempt.reached = reached[row]
                    for step in range(reached[row]):
                        newest[step], picks_of(attempt)[step] = self.count, batch << 32 | row
        self.keys.encoder.bind(None)
