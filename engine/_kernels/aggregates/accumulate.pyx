"""Accumulators whose state is a few words."""
cimport cython

from engine._kernels.base.arithmetic cimport (
    CHUNK, as_real, ensure, likely, load_word, prefetch, rank_to_real, real_to_rank,
)
from engine._kernels.base.memory cimport Spool, release, resize
from engine._kernels.keys.cells cimport bytes_of


cdef uint64_t SIGN = 1ULL << 63


cdef class Accumulator:
    """Emits and loads each word of the state as a column of its own."""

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
        return 0

    cdef int update(self, const Feed* feed) except -1 nogil:
        with gil:
            raise NotImplementedError

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        with gil:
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
        return 0

    cdef void to_stored(self, Py_ssize_t word, uint64_t* values, Py_ssize_t count) noexcept nogil:
        pass

    cdef void to_logical(self, Py_ssize_t word, uint64_t* values, Py_ssize_t count) noexcept nogil:
        pass


cdef inline bint has_hot_group(const Feed* feed) noexcept nogil:
    """Whether nearly all rows seem to go to the first row's group. Each update in memory would wait for the last."""
    cdef Py_ssize_t sample, stride = feed.count // 16
    for sample in range(1, 16):
        if stride == 0 or feed.groups[sample * stride] != feed.groups[0]:
            return False
    return True


cdef class RowCount(Accumulator):
    """How many times a group was fed."""

    def __init__(self):
        Accumulator.__init__(self, 1)

    cdef int update(self, const Feed* feed) except -1 nogil:
        cdef uint64_t* counts = self.states
        cdef size_t stride = self.stride
        cdef const uint32_t* groups = feed.groups
        cdef Py_ssize_t i, hot_rows = 0
        cdef uint32_t hot
        if has_hot_group(feed):
            hot = groups[0]
            for i in range(feed.count):
                ensure(groups[i] < self.capacity)
                if likely(groups[i] == hot):
                    hot_rows += 1
                else:
                    counts[groups[i] * stride] += 1
            counts[hot * stride] += hot_rows
            return 0
        for i in range(feed.count):
            ensure(groups[i] < self.capacity)
            counts[groups[i] * stride] += 1
        return 0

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

    cdef int update(self, const Feed* feed) except -1 nogil:
        cdef double* sums = <double*>self.states
        cdef size_t stride = self.stride
        cdef const double* values = <const double*>feed.words
        cdef const uint32_t* groups = feed.groups
        cdef Py_ssize_t i
        cdef uint32_t hot
        cdef double hot_sum
        if has_hot_group(feed):
            hot, hot_sum = groups[0], sums[groups[0] * stride]
            for i in range(feed.count):
                prefetch(values + i + CHUNK)
                if likely(groups[i] == hot):
                    hot_sum += values[i]
                else:
                    sums[groups[i] * stride] += values[i]
            sums[hot * stride] = hot_sum
            return 0
        for i in range(feed.count):
            prefetch(values + i + CHUNK)
            sums[groups[i] * stride] += values[i]
        return 0

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef double* sums = <double*>self.states
        cdef size_t stride = self.stride
        cdef Py_ssize_t i
        for i in range(count):
            sums[targets[i] * stride] += sums[sources[i] * stride]
        return 0


cdef inline void add_wide(uint64_t* total, const uint64_t* term, Py_ssize_t width) noexcept nogil:
    cdef uint64_t carry = 0, partial
    cdef Py_ssize_t word
    for word in range(width):
        partial = term[word] + carry
        total[word] += partial
        carry = (partial < carry) | (total[word] < partial)


@cython.final
cdef class ExactSum(Accumulator):
    """Two's complement, lowest word first, one word wider than the values: no log is long enough to overflow it."""
    cdef bint signed

    def __init__(self, Py_ssize_t value_words, bint signed):
        Accumulator.__init__(self, value_words + 1)
        self.signed = signed

    cdef int update(self, const Feed* feed) except -1 nogil:
        cdef uint64_t[5] term
        cdef uint64_t* total
        cdef uint64_t* states = self.states
        cdef size_t stride = self.stride
        cdef uint64_t value, signed = self.signed
        cdef Py_ssize_t i, word, top = self.width - 1
        if top == 1:
            for i in range(feed.count):
                total, value = states + stride * feed.groups[i], feed.words[i]
                total[0] += value
                total[1] += <uint64_t>(total[0] < value) - (value >> 63 & signed)
            return 0
        for i in range(feed.count):
            for word in range(top):
                term[word] = load_word(bytes_of(&feed.cells[i]) + 8 * word)
            term[top] = -(term[top - 1] >> 63)
            add_wide(states + feed.groups[i] * stride, term, self.width)
        return 0

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(count):
            add_wide(self.states + targets[i] * self.stride, self.states + sources[i] * self.stride, self.width)
        return 0


cdef inline void keep_higher(uint64_t* best, uint64_t rank) noexcept nogil:
    """With no branch, which would wait for each cache miss in turn."""
    best[0] ^= (best[0] ^ rank) & -<uint64_t>(rank > best[0])


@cython.final
cdef class Extreme(Accumulator):
    """The minimum or maximum, stored as an unsigned rank of which the highest wins, so that 0 is empty."""
    cdef bint real
    cdef uint64_t flip

    def __init__(self, bint highest, bint real, bint signed):
        Accumulator.__init__(self, 1)
        self.real = real
        self.flip = (SIGN if signed and not real else 0) ^ (0 if highest else ~0ULL)

    cdef int update(self, const Feed* feed) except -1 nogil:
        cdef uint64_t* best = self.states
        cdef size_t stride = self.stride
        cdef const uint32_t* groups = feed.groups
        cdef const uint64_t* words = feed.words
        cdef uint64_t flip = self.flip
        cdef Py_ssize_t i
        if self.real:
            for i in range(feed.count):
                keep_higher(best + groups[i] * stride, real_to_rank(words[i]) ^ flip)
        else:
            for i in range(feed.count):
                keep_higher(best + groups[i] * stride, words[i] ^ flip)
        return 0

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef uint64_t* best = self.states
        cdef size_t stride = self.stride
        cdef Py_ssize_t i
        for i in range(count):
            keep_higher(best + targets[i] * stride, best[sources[i] * stride])
        return 0

    cdef void to_stored(self, Py_ssize_t word, uint64_t* values, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(count):
            # Not real_to_rank: the empty state reads as a NaN, whose bits must survive.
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
    """The first or last value by event time, then by arrival. The words are the value and its time's rank."""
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

    cdef int update(self, const Feed* feed) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(feed.count):
            self.offer(feed.groups[i], feed.words[i], <uint64_t>feed.times[i] ^ self.flip)
        return 0

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(count):
            self.offer(targets[i], self.states[self.stride * sources[i]], self.states[self.stride * sources[i] + 1])
        return 0

    cdef void to_stored(self, Py_ssize_t word, uint64_t* values, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(count if word == 1 else 0):
            values[i] ^= self.flip

    cdef void to_logical(self, Py_ssize_t word, uint64_t* values, Py_ssize_t count) noexcept nogil:
        self.to_stored(word, values, count)


cdef struct Welford:
    double count
    double mean
    double squares      # the sum of squared distances from the mean


@cython.final
cdef class Moments(Accumulator):
    """Welford's update and Chan's merge, which stay accurate when the mean dwarfs the spread."""

    def __init__(self):
        Accumulator.__init__(self, 3)

    cdef int update(self, const Feed* feed) except -1 nogil:
        cdef Welford* state
        cdef double value, distance
        cdef Py_ssize_t i
        for i in range(feed.count):
            state, value = <Welford*>(self.states + self.stride * feed.groups[i]), as_real(feed.words[i])
            distance = value - state.mean
            state.count += 1
            state.mean += distance / state.count
            state.squares += distance * (value - state.mean)
        return 0

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef Welford* target
        cdef Welford* source
        cdef double distance, share
        cdef Py_ssize_t i
        for i in range(count):
            target = <Welford*>(self.states + self.stride * targets[i])
            source = <Welford*>(self.states + self.stride * sources[i])
            if target.count == 0:
                target[0] = source[0]
            elif source.count != 0:
                distance, share = source.mean - target.mean, source.count / (target.count + source.count)
                target.squares += source.squares + distance * distance * target.count * share
                target.mean += distance * share
                target.count += source.count
        return 0
