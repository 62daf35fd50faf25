"""Accumulators that put values in order: exact quantiles, and the value beside the lowest or highest of another."""
import numpy as np

cimport cython
from libc.math cimport isfinite
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from engine._kernels.aggregates.accumulate cimport Feed
from engine._kernels.aggregates.bags cimport Bag, BagAccumulator, BagItem, compare_decimals, compare_text, items_of
from engine._kernels.base.arithmetic cimport as_bits, as_real, rank_to_real, real_to_rank, unlikely
from engine._kernels.base.memory cimport Spool, refuse
from engine._kernels.keys.cells cimport Cell, CellWriter, disown, length_of, null_cell, own, scramble, word_cell


cpdef enum Ordering:
    AS_SIGNED
    AS_UNSIGNED
    AS_REAL
    AS_DECIMAL
    AS_TEXT


cdef inline uint64_t* ranks_of(const Bag* bag) noexcept nogil:
    """A bag that counts no items holds words in their place: first how many, and then these."""
    return <uint64_t*>items_of(bag) + 1


cdef inline uint64_t count_of(const Bag* bag) noexcept nogil:
    return 0 if bag == NULL else (<uint64_t*>items_of(bag))[0]


cdef inline uint64_t* claim(Bag* bag, uint64_t more) noexcept nogil:
    """Places at the end, in a bag that has room for them."""
    cdef uint64_t* count = <uint64_t*>items_of(bag)
    count[0] += more
    return ranks_of(bag) + count[0] - more


cdef inline size_t put_first(uint64_t* words, size_t count, uint64_t bound) noexcept nogil:
    """Moves the words below `bound` to the front, with no branch to mispredict, and gives their number."""
    cdef size_t i, below = 0
    cdef uint64_t word
    for i in range(count):
        word, words[i] = words[i], words[below]
        words[below] = word
        below += word < bound
    return below


cdef void select(uint64_t* words, size_t count, size_t wanted, uint64_t seed) noexcept nogil:
    """Puts one word where sorting would, with none higher before it and none lower after it."""
    cdef uint64_t a, b, c, pivot
    cdef size_t below
    while count > 1:
        seed = scramble(seed + count)
        a, b = words[(seed & 0xFFFFFFFFULL) * count >> 32], words[(seed >> 32) * count >> 32]
        c = words[count // 2]
        pivot = max(min(a, b), min(max(a, b), c))
        below = put_first(words, count, pivot)
        if wanted < below:
            count = below
            continue
        if below == 0:
            # No rank is the highest word, so this sets apart those that equal the pivot.
            below = put_first(words, count, pivot + 1)
            if wanted < below:
                return
        words, count, wanted = words + below, count - below, wanted - below


cdef inline double between(double low, double high, double share) noexcept nogil:
    cdef double value = low + share * (high - low)
    return value if isfinite(value) else low if low == high else low * (1 - share) + high * share


@cython.final
cdef class ExactQuantiles(BagAccumulator):
    """Every value, in 8 bytes. A group's result is a word for each of `shares`, which rise."""
    cdef const double[::1] shares

    def __init__(self, shares):
        BagAccumulator.__init__(self, 8)
        self.shares = np.array(shares, np.float64)

    cdef int expect(self, Bag** place, uint64_t more) except -1 nogil:
        cdef Bag* old = place[0]
        cdef uint64_t count = count_of(old)
        if old == NULL or count + more >= 3 * <uint64_t>old.capacity:
            place[0] = self.new_bag(max(count + more, 2 * count) // 3 + 1)
            if old != NULL:
                memcpy(items_of(place[0]), items_of(old), 8 * (count + 1))
                self.free_bag(&old)
        return 0

    cdef inline int append(self, Bag** place, uint64_t bits) except -1 nogil:
        if unlikely(place[0] == NULL or count_of(place[0]) + 1 >= 3 * <uint64_t>place[0].capacity):
            self.expect(place, 1)
        claim(place[0], 1)[0] = real_to_rank(bits)
        return 0

    cdef int add(self, Bag** place, const Cell* cell, int64_t word) except -1 nogil:
        return self.append(place, cell.low)

    cdef int update(self, const Feed* feed) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(feed.count):
            if feed.groups[i]:
                self.append(self.place(feed.groups[i]), feed.words[i])
        return 0

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef Bag* source
        cdef int64_t effort = 0
        cdef Py_ssize_t i
        for i in range(count):
            source = self.place(sources[i])[0]
            if count_of(source):
                self.expect(self.place(targets[i]), count_of(source))
                memcpy(claim(self.place(targets[i])[0], count_of(source)), ranks_of(source), 8 * count_of(source))
                effort += 8 * count_of(source)
        return effort

    cdef int write_state(self, Bag* bag) except -1 nogil:
        cdef Cell value
        cdef uint64_t i
        for i in range(count_of(bag)):
            value = word_cell(rank_to_real(ranks_of(bag)[i]))
            self.write_item(&value, 0)
        return (<Spool>self.borrowed[0]).repeat(count_of(bag), 1)

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        cdef uint64_t above, count = count_of(bag)
        cdef size_t at, i, settled = 0
        cdef Py_ssize_t number
        cdef double position, value = 0
        for number in range(self.shares.shape[0]):
            if count:
                position = self.shares[number] * (count - 1)
                at = <size_t>position
                select(ranks_of(bag) + settled, count - settled, at - settled, self.salt)
                settled, value, above = at, as_real(rank_to_real(ranks_of(bag)[at])), ~0ULL
                if position > at:
                    for i in range(at + 1, count):
                        above = min(above, ranks_of(bag)[i])
                    value = between(value, as_real(rank_to_real(above)), position - at)
            self.words.repeat(as_bits(value), 1)
        return 8 * count


@cython.final
cdef class ChosenBy(BagAccumulator):
    """Two items, each with the row's time: the lane's lowest or highest value, and its partner's in that row.

    Values of `by_size` and `size` bytes are saved as bytes of any length.
    """
    cdef bint highest
    cdef Ordering ordering
    cdef Py_ssize_t sizes[2]
    cdef CellWriter results

    def __init__(self, Py_ssize_t by_size, Py_ssize_t size, Ordering ordering, bint highest):
        BagAccumulator.__init__(self, -1)
        self.sizes[0], self.sizes[1], self.ordering, self.highest = by_size, size, ordering, highest
        self.results = CellWriter([size])

    cdef inline int compare(self, const Cell* a, const Cell* b) noexcept nogil:
        if self.ordering >= AS_DECIMAL:
            return compare_decimals(a, b) if self.ordering == AS_DECIMAL else compare_text(a, b)
        if self.ordering == AS_SIGNED:
            return (<int64_t>a.low > <int64_t>b.low) - (<int64_t>a.low < <int64_t>b.low)
        if self.ordering == AS_UNSIGNED:
            return (a.low > b.low) - (a.low < b.low)
        return (real_to_rank(a.low) > real_to_rank(b.low)) - (real_to_rank(a.low) < real_to_rank(b.low))

    cdef int offer(self, Bag** place, const Cell* by, const Cell* value, int64_t time) except -1 nogil:
        cdef BagItem* items
        cdef int order
        if place[0] != NULL and place[0].count == 2:
            items = items_of(place[0])
            order = self.compare(by, &items.cell)
            if time >= items.word if order == 0 else (order > 0) != self.highest:
                return 0
        if place[0] != NULL:
            disown(&self.usage, &items_of(place[0])[0].cell)
            disown(&self.usage, &items_of(place[0])[1].cell)
            place[0].count = 0
        self.add(place, by, time)
        return self.add(place, value, time)

    cdef int add(self, Bag** place, const Cell* cell, int64_t word) except -1 nogil:
        if place[0] == NULL:
            place[0] = self.new_bag(2)
        cdef uint32_t count = place[0].count
        if count == 2 or self.sizes[count] >= 0 and length_of(cell) != <size_t>self.sizes[count]:
            refuse("a chosen row does not have the job's types")
        own(&self.usage, &items_of(place[0])[count].cell, cell)
        items_of(place[0])[count].word = word
        place[0].count += 1
        return 0

    cdef int update(self, const Feed* feed) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(feed.count):
            if feed.groups[i]:
                self.offer(self.place(feed.groups[i]), &feed.cells[i], &feed.partners[i], feed.times[i])
        return 0

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef Bag* source
        cdef Py_ssize_t i
        for i in range(count):
            source = self.place(sources[i])[0]
            if source != NULL and source.count == 2:
                self.offer(
                    self.place(targets[i]), &items_of(source)[0].cell, &items_of(source)[1].cell, items_of(source).word
                )
        return 2 * count * sizeof(BagItem)

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        cdef Cell value = items_of(bag)[1].cell if bag != NULL and bag.count == 2 else null_cell()
        self.results.write(&value, NULL, 1)
        return length_of(&value)

    cdef object take(self):
        return [*BagAccumulator.take(self), self.results.take()[0]]
