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

from engine._kernels.base.arithmetic cimport (
    CHUNK, END, LOOKAHEAD, UNSET, earlier, ensure, prefetch_both_ends,
)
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
    uint32_t ending
    # A pick of the row that met each step follows, as for `Picks`. It is 0 for a step that has not been met.


# A walk goes down a key's chain from `number` to just above `floor`, and stops at an attempt that started before
# `lowest`. Each attempt on the way meets `step` with the row `pick`. The step 0 stands for `unless`, which ends it.
cdef struct Walk:
    int64_t lowest, pick
    uint32_t number, floor
    int step


cdef enum:
    MOST_STEPS = 63
    MOST_WALKS = 128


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
        if not 1 <= steps <= MOST_STEPS:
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

    cdef inline Py_ssize_t steps_met(self, Attempt* attempt) noexcept nogil:
        cdef Py_ssize_t step, count = 0
        for step in range(self.steps):
            count += picks_of(attempt)[step] != 0
        return count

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

    cdef inline Attempt* draft(self, const uint32_t* newest, int64_t time, int64_t pick) noexcept nogil:
        """Write the attempt that a row would start. It counts only once `count` has been raised."""
        cdef Attempt* attempt = <Attempt*>(self.words + (self.count + 1 - self.first) * self.stride)
        cdef Py_ssize_t step
        attempt.time, attempt.earlier, attempt.ending, picks_of(attempt)[0] = time, newest[0], OPEN, pick
        for step in range(1, self.steps):
            picks_of(attempt)[step] = 0
        return attempt

    cdef inline Walk* take_row(
        self, uint32_t* newest, uint64_t met, int64_t time, int64_t pick, Walk* walk
    ) except NULL nogil:
        """Take a row that meets the steps whose bits are set in `met`. The bit after those is that of `unless`.

        It writes the walks that are due from `walk` on, and returns their end. Which steps a row meets is hard to
        predict, so the common cases take no branch.
        """
        cdef Py_ssize_t step, last = self.steps - 1
        cdef int64_t lowest = self.lowest_open(time)
        cdef uint32_t floor, moves, starts = met & 1, ended = self.oldest - 1
        if met >> self.steps:
            walk[0] = Walk(lowest, 0, newest[0], max(newest[last], ended), 0)
            walk += walk.number > walk.floor
            for step in range(1, self.steps):
                newest[step] = newest[0]
        # The last step comes first, so that no attempt moves twice.
        for step in range(last, 0, -1):
            moves, floor = -<uint32_t>(met >> step & 1), max(newest[step], ended)
            walk[0] = Walk(lowest, pick, newest[step - 1] & moves, floor, step)
            self.prefetch_next(walk)
            walk += walk.number > floor
            newest[step] ^= (newest[step] ^ newest[step - 1]) & moves
        if not self.overlaps and starts and newest[0] > max(newest[last], ended):
            starts = self.at(newest[0]).time < lowest
        self.draft(newest, time, pick)
        self.count += starts
        self.open += starts
        newest[0] ^= (newest[0] ^ self.count) & -starts
        if last == 0 and starts:
            self.finish(self.count, COMPLETE)
        return walk

    cdef inline void prefetch_next(self, const Walk* walk) noexcept nogil:
        prefetch_both_ends(self.words + (max(walk.number, walk.floor + 1) - self.first) * self.stride, 8 * self.stride)

    cdef Walk* follow(self, Walk* walks, const Walk* stop) except NULL nogil:
        """Take each walk one attempt further, and return the end of those that go on.

        The walks go side by side, so that none waits for its next attempt to be fetched from memory.
        """
        cdef Py_ssize_t i, last = self.steps - 1
        cdef uint32_t* ended = <uint32_t*>self.ended.claim(4 * (stop - walks))
        cdef uint32_t* first_ended = ended
        cdef uint32_t ends
        cdef Walk* kept = walks
        cdef Attempt* attempt
        cdef Walk walk
        for i in range(stop - walks):
            walk = walks[i]
            attempt = self.at(walk.number)
            if attempt.time < walk.lowest:
                continue
            ends = (walk.step == last) | (walk.step == 0)
            if walk.step:
                picks_of(attempt)[walk.step] = walk.pick
            attempt.ending |= (COMPLETE if walk.step else UNLESS) & -ends
            ended[0], walk.number = walk.number, attempt.earlier
            ended += ends
            kept[0] = walk
            self.prefetch_next(&walk)
            kept += walk.number > walk.floor
        self.ended.size = <char*>ended - self.ended.data
        self.open -= ended - first_ended
        return kept

    def take_rows(self, tuple keys, const int64_t[::1] times not None, conditions, int64_t batch):
        """Take the rows of the batch with this number. `conditions` are boolean arrays with no nulls.

        There is one for each step, and then one for `unless` if that is set.
        """
        cdef Selection rows = Selection(0, consecutive(), 0)
        cdef uint64_t[CHUNK] met
        cdef int32_t[CHUNK] chosen
        cdef uint32_t[CHUNK] ids
        cdef const Buffers* tests[MOST_STEPS + 1]
        cdef Walk[MOST_WALKS + MOST_STEPS + 1] walks
        cdef Walk* walk = walks
        cdef Py_ssize_t i, step, row, count, width = len(conditions), total = times.shape[0]
        cdef uint32_t* newest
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
                self.keys.find(Selection(rows.base, &chosen[0], count), ids, True)
                self.reserve(count)
                for i in range(count):
                    row, newest = rows.base + chosen[i], <uint32_t*>self.keys.record(ids[i])
                    walk = self.take_row(newest, met[chosen[i]], times[row], batch << 32 | row, walk)
                    while walk - walks >= MOST_WALKS:
                        walk = self.follow(walks, walk)
            while walk != walks:
                walk = self.follow(walks, walk)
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
        """Return the numbers of the attempts that have ended since the last call, in the order of their starts."""
        return np.sort(np.frombuffer(self.ended.take(), np.uint32))

    def open_numbers(self):
        cdef uint32_t[::1] numbers = np.empty(self.open + 1, np.uint32)
        cdef Py_ssize_t number, found = 0
        for number in range(self.oldest, self.count + 1):
            numbers[found] = number
            found += self.at(number).ending == OPEN
        return np.asarray(numbers)[:found]

    def describe(self, const uint32_t[::1] numbers not None, int64_t dropped):
        """Return, for these attempts, their times, the steps that each has met, their endings, and rows of picks.

        There is a row for each step, and then one for the last step that each has met. The picks count the batches
        from the one after the first `dropped`.
        """
        cdef Py_ssize_t i, step, count = numbers.shape[0]
        cdef int64_t[:, ::1] words = np.empty((self.steps + 4, count), np.int64)
        cdef Attempt* attempt
        for i in range(count):
            if not self.first <= numbers[i] <= self.count:
                raise IndexError(numbers[i])
        with nogil:
            for i in range(count):
                attempt = self.at(numbers[i])
                prefetch_both_ends(self.at(numbers[min(i + 2 * LOOKAHEAD, count - 1)]), 8 * self.stride)
                words[0, i], words[1, i], words[2, i] = attempt.time, self.steps_met(attempt), attempt.ending
                for step in range(self.steps):
                    words[3 + step, i] = max(picks_of(attempt)[step] - (dropped << 32), 0)
                words[3 + self.steps, i] = words[2 + words[1, i], i]
        found = np.asarray(words)
        return found[0], found[1], found[2], found[3:]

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
                self.keys.find(rows, ids, True)
                for i in range(rows.count):
                    row, newest = rows.base + i, <uint32_t*>self.keys.record(ids[i])
                    most = self.steps_met(self.at(newest[0])) if newest[0] else self.steps - 1
                    if not 0 < reached[row] <= most:
                        refuse("an open attempt of a sequence has met an impossible number of steps")
                    attempt = self.draft(newest, times[row], 0)
                    self.count += 1
                    self.open += 1
                    for step in range(reached[row]):
                        newest[step], picks_of(attempt)[step] = self.count, batch << 32 | row
        self.keys.encoder.bind(None)
