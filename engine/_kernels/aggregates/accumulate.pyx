"""Implements the accumulators whose state is a fixed number of words."""
cimport cython

from engine._kernels.aggregates.numbers cimport Welford, add_to_moments, add_wide, merge_moments
from engine._kernels.aggregates.one_group cimport is_one_group
from engine._kernels.base.arithmetic cimport (
    CHUNK, END, UNSET, as_real, ensure, likely, load_word, prefetch, rank_to_real, real_to_rank, unlikely, widen_extent,
)
from engine._kernels.base.memory cimport Spool, release, resize
from engine._kernels.keys.cells cimport bytes_of


cdef uint64_t SIGN = 1ULL << 63


cdef class Accumulator:
    """The base class of accumulators. By default, each word of the state is emitted and loaded as a column."""

    def __init__(self, Py_ssize_t width):
        self.width = self.stride = width
        self.spools = tuple([Spool() for _ in range(width)])
        for word in range(width):
            self.borrowed[word] = <void*>self.spools[word]

    def __dealloc__(self):
        if not self.shares_rows:
            release(&self.usage, self.states, 0)

    @property
    def state_bytes(self):
        return self.usage.bytes

    cdef int reserve(self, Py_ssize_t capacity) except -1 nogil:
        self.states = <uint64_t*>resize(&self.usage, self.states, self.capacity, capacity, 8 * self.width)
        self.capacity = capacity

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        raise NotImplementedError

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        raise NotImplementedError

    cdef int64_t copy_result(self, uint32_t target, uint32_t source) except -1 nogil:
        return self.merge(&target, &source, 1)

    cdef void clear(self, const uint32_t* groups, Py_ssize_t count) noexcept nogil:
        cdef uint64_t* states = self.states
        cdef Py_ssize_t i, word, width = self.width, stride = self.stride
        for word in range(width):
            for i in range(count):
                states[groups[i] * stride + word] = 0

    cdef int64_t emit(self, const uint32_t* groups, Py_ssize_t count, bint whole) except -1 nogil:
        cdef uint64_t* states = self.states
        cdef uint64_t* out
        cdef Py_ssize_t i, word, width = self.width, stride = self.stride
        for word in range(width):
            out = <uint64_t*>(<Spool>self.borrowed[word]).claim(8 * count)
            for i in range(count):
                ensure(0 < groups[i] < self.capacity)
                out[i] = states[groups[i] * stride + word]
            self.to_logical(word, out, count)
        return 8 * width * count

    cdef object take(self):
        return [(<Spool>spool).take() for spool in self.spools]

    cdef int load(self, const uint32_t* groups, Py_ssize_t count, object saved, Py_ssize_t first) except -1:
        cdef uint64_t[CHUNK] words
        cdef const uint64_t[::1] column
        cdef Py_ssize_t i, word
        for word in range(self.width):
            column = saved[word]
            if first + count > column.shape[0]:
                raise ValueError("a state column is too short")
            for i in range(count):
                words[i] = column[first + i]
            self.to_stored(word, words, count)
            for i in range(count):
                self.states[groups[i] * self.stride + word] = words[i]

    cdef void to_stored(self, Py_ssize_t word, uint64_t* values, Py_ssize_t count) noexcept nogil:
        pass

    cdef void to_logical(self, Py_ssize_t word, uint64_t* values, Py_ssize_t count) noexcept nogil:
        pass


cdef inline bint has_hot_group(const ValueChunk* chunk) noexcept nogil:
    """Guess from a sample whether one group gets nearly all rows, and so should be updated in a register."""
    cdef Py_ssize_t sample, stride = chunk.count // 16
    for sample in range(1, 16):
        if stride == 0 or chunk.groups[sample * stride] != chunk.groups[0]:
            return False
    return True


cdef class RowCount(Accumulator):
    """Counts the rows of each group."""

    def __init__(self):
        Accumulator.__init__(self, 1)

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef uint64_t* counts = self.states
        cdef size_t stride = self.stride
        cdef const uint32_t* groups = chunk.groups
        cdef Py_ssize_t i, hot_rows = 0
        cdef uint32_t hot
        if has_hot_group(chunk):
            hot = groups[0]
            for i in range(chunk.count):
                ensure(groups[i] < self.capacity)
                if likely(groups[i] == hot):
                    hot_rows += 1
                else:
                    counts[groups[i] * stride] += 1
            counts[hot * stride] += hot_rows
            return 0
        for i in range(chunk.count):
            ensure(groups[i] < self.capacity)
            counts[groups[i] * stride] += 1

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef uint64_t* counts = self.states
        cdef size_t stride = self.stride
        cdef Py_ssize_t i
        for i in range(count):
            ensure(0 < targets[i] < self.capacity and 0 < sources[i] < self.capacity)
            counts[targets[i] * stride] += counts[sources[i] * stride]
        return 0


@cython.final
cdef class RealSum(Accumulator):
    def __init__(self):
        Accumulator.__init__(self, 1)

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef double* sums = <double*>self.states
        cdef size_t stride = self.stride
        cdef const double* values = <const double*>chunk.words
        cdef const uint32_t* groups = chunk.groups
        cdef Py_ssize_t i
        cdef uint32_t hot
        cdef double hot_sum
        if has_hot_group(chunk):
            hot, hot_sum = groups[0], sums[groups[0] * stride]
            for i in range(chunk.count):
                prefetch(values + i + CHUNK)
                if likely(groups[i] == hot):
                    hot_sum += values[i]
                else:
                    sums[groups[i] * stride] += values[i]
            sums[hot * stride] = hot_sum
            return 0
        for i in range(chunk.count):
            prefetch(values + i + CHUNK)
            sums[groups[i] * stride] += values[i]

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef double* sums = <double*>self.states
        cdef size_t stride = self.stride
        cdef Py_ssize_t i
        for i in range(count):
            sums[targets[i] * stride] += sums[sources[i] * stride]
        return 0


@cython.final
cdef class ExactSum(Accumulator):
    """Sums integers in little-endian two's complement, one word wider than the values so that it cannot overflow."""
    cdef bint signed

    def __init__(self, Py_ssize_t value_words, bint signed):
        Accumulator.__init__(self, value_words + 1)
        self.signed = signed

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef uint64_t[5] term
        cdef uint64_t* total
        cdef uint64_t* states = self.states
        cdef size_t stride = self.stride
        cdef uint64_t value, signed = self.signed
        cdef Py_ssize_t i, word, top = self.width - 1
        if top == 1:
            for i in range(chunk.count):
                total, value = states + stride * chunk.groups[i], chunk.words[i]
                total[0] += value
                total[1] += <uint64_t>(total[0] < value) - (value >> 63 & signed)
            return 0
        for i in range(chunk.count):
            for word in range(top):
                term[word] = load_word(bytes_of(&chunk.cells[i]) + 8 * word)
            term[top] = -(term[top - 1] >> 63)
            add_wide(states + chunk.groups[i] * stride, term, self.width)

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(count):
            add_wide(self.states + targets[i] * self.stride, self.states + sources[i] * self.stride, self.width)
        return 0


cdef inline bint keep_higher(uint64_t* best, uint64_t rank, bint may_branch) noexcept nogil:
    """Store the maximum, and return whether it is `rank`. A branch is the faster way only if that is rare."""
    cdef bint wins = rank > best[0]
    if not may_branch:
        best[0] ^= (best[0] ^ rank) & -<uint64_t>wins
    elif unlikely(wins):
        best[0] = rank
    return wins


cdef inline Py_ssize_t keep_highest(
    uint64_t* best, size_t stride, const ValueChunk* chunk, uint64_t flip, bint real, bint may_branch
) noexcept nogil:
    """Update each group's maximum, and return how many rows raised one. Callers give the two flags as constants."""
    cdef const uint32_t* groups = chunk.groups
    cdef const uint64_t* words = chunk.words
    cdef Py_ssize_t i, wins = 0
    cdef uint64_t rank
    for i in range(chunk.count):
        rank = (real_to_rank(words[i]) if real else words[i]) ^ flip
        wins += keep_higher(best + groups[i] * stride, rank, may_branch)
    return wins


@cython.final
cdef class Extreme(Accumulator):
    """Keeps the minimum or maximum, encoded as an unsigned rank in which the highest wins and 0 is empty."""
    cdef bint real, signed
    cdef uint64_t flip
    cdef bint wins_are_rare     # few rows of the last chunk were a new extreme of their group

    def __init__(self, bint highest, bint real, bint signed):
        Accumulator.__init__(self, 1)
        self.real, self.signed = real, signed and not real
        self.flip = (SIGN if self.signed else 0) ^ (0 if highest else ~0ULL)

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef bint may_branch = self.wins_are_rare or has_hot_group(chunk)
        cdef int64_t[2] extremes = [END, UNSET]
        cdef ValueChunk two = ValueChunk(2, chunk.groups, NULL, <const uint64_t*>&extremes[0], NULL, NULL)
        cdef Py_ssize_t wins
        if self.signed and is_one_group(chunk.groups, chunk.count):
            widen_extent(<const int64_t*>chunk.words, chunk.count, &extremes[0], &extremes[1])
            chunk = &two
        if self.real and may_branch:
            wins = keep_highest(self.states, self.stride, chunk, self.flip, True, True)
        elif self.real:
            wins = keep_highest(self.states, self.stride, chunk, self.flip, True, False)
        elif may_branch:
            wins = keep_highest(self.states, self.stride, chunk, self.flip, False, True)
        else:
            wins = keep_highest(self.states, self.stride, chunk, self.flip, False, False)
        self.wins_are_rare = 32 * wins < chunk.count

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef uint64_t* best = self.states
        cdef size_t stride = self.stride
        cdef Py_ssize_t i
        for i in range(count):
            keep_higher(best + targets[i] * stride, best[sources[i] * stride], False)
        return 0

    cdef void to_stored(self, Py_ssize_t word, uint64_t* values, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(count):
            # `real_to_rank` would change NaNs, and the empty state is saved as a NaN whose bits must survive.
            if self.real:
                values[i] ^= <uint64_t>(<int64_t>values[i] >> 63) | SIGN
            values[i] ^= self.flip

    cdef void to_logical(self, Py_ssize_t word, uint64_t* values, Py_ssize_t count) noexcept nogil:
        cdef uint64_t flip = self.flip
        cdef bint real = self.real
        cdef Py_ssize_t i
        for i in range(count):
            values[i] = rank_to_real(values[i] ^ flip) if real else values[i] ^ flip


@cython.final
cdef class Edge(Accumulator):
    """Keeps the first or last value by event time, then by arrival. Its words are the value and the time's rank."""
    cdef bint last
    cdef uint64_t flip

    def __init__(self, bint last):
        Accumulator.__init__(self, 2)
        self.last = last
        self.flip = SIGN if last else ~SIGN

    cdef inline void offer(self, size_t group, uint64_t value, uint64_t rank) noexcept nogil:
        cdef uint64_t* state = self.states + self.stride * group
        if rank > state[1] or (self.last and rank == state[1]):
            state[0], state[1] = value, rank

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(chunk.count):
            self.offer(chunk.groups[i], chunk.words[i], <uint64_t>chunk.times[i] ^ self.flip)

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(count):
            self.offer(targets[i], self.states[self.stride * sources[i]], self.states[self.stride * sources[i] + 1])
        return 0

    cdef void to_stored(self, Py_ssize_t word, uint64_t* values, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t i
        if word == 1:
            for i in range(count):
                values[i] ^= self.flip

    cdef void to_logical(self, Py_ssize_t word, uint64_t* values, Py_ssize_t count) noexcept nogil:
        self.to_stored(word, values, count)


@cython.final
cdef class Moments(Accumulator):
    """Tracks variance by Welford's update and Chan's merge, which stay accurate when the mean is large."""

    def __init__(self):
        Accumulator.__init__(self, 3)

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(chunk.count):
            add_to_moments(<Welford*>(self.states + self.stride * chunk.groups[i]), as_real(chunk.words[i]))

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(count):
            merge_moments(
                <Welford*>(self.states + self.stride * targets[i]), <Welford*>(self.states + self.stride * sources[i])
            )
        return 0
