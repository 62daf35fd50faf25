"""Implements `count_distinct` for values of eight bytes, such as numbers and times.

Each group has an open-addressing table of bare words, which is a third of the size of a table of items. A value that
is found moves to its home slot, so that a loop without branches can pass over most rows that repeat a recent value.
"""
cimport cython
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from engine._kernels.aggregates.accumulate cimport ValueChunk
from engine._kernels.aggregates.bags cimport Bag, BagAccumulator
from engine._kernels.base.arithmetic cimport CHUNK, fold, leading_zeros, prefetch, unlikely
from engine._kernels.base.memory cimport Spool, refuse, release, resize
from engine._kernels.keys.cells cimport Cell, word_cell


# The slots follow this header. A slot holds a value XOR the salt, or 0 if it is empty.
cdef struct WordSet:
    uint32_t count
    uint32_t shift      # 64 - log2 of the number of slots
    uint32_t has_zero   # whether the set has the one value that no slot can hold
    uint32_t result     # if this is not 0, the set's only value stands for this many: see `copy_result`


cdef struct SmallestSet:
    WordSet header
    uint64_t slots[2]


cdef SmallestSet NO_VALUES
NO_VALUES.header.shift = 63


cdef inline uint64_t* slots_of(const WordSet* values) noexcept nogil:
    return <uint64_t*>(values + 1)


cdef inline size_t capacity_of(const WordSet* values) noexcept nogil:
    return <size_t>1 << (64 - values.shift)


cdef inline size_t set_bytes(size_t capacity) noexcept nogil:
    return sizeof(WordSet) + 8 * capacity


cdef inline uint64_t hash_of(uint64_t word) noexcept nogil:
    return fold(word, 0x2D358DCCAA6C78A5ULL) * 0x9E3779B97F4A7C15ULL


cdef inline uint64_t* probe(const WordSet* values, uint64_t word, uint64_t hashed) noexcept nogil:
    """Return the word's slot, or the empty slot where it would go."""
    cdef uint64_t* slots = slots_of(values)
    cdef size_t at = hashed >> values.shift, mask = capacity_of(values) - 1
    while (slots[at] != 0) & (slots[at] != word):
        at = (at + 1) & mask
    return slots + at


@cython.final
cdef class DistinctWordCount(BagAccumulator):
    """Counts distinct words. It saves the same state as `DistinctCount`, but each of its bags is a `WordSet`."""

    def __init__(self):
        BagAccumulator.__init__(self, 8)

    def __dealloc__(self):
        cdef Py_ssize_t group
        for group in range(self.capacity):
            DistinctWordCount.free_bag(self, <Bag**>self.states + group)

    cdef void free_bag(self, Bag** slot) noexcept nogil:
        if slot[0] != NULL:
            release(&self.usage, slot[0], set_bytes(capacity_of(<WordSet*>slot[0])))
            slot[0] = NULL

    cdef int make_room(self, Bag** slot, uint64_t more) except -1 nogil:
        """Grow a set so that, with `more` further values, it is at most three quarters full."""
        cdef WordSet* old = <WordSet*>slot[0] if slot[0] != NULL else &NO_VALUES.header
        cdef size_t i, capacity = capacity_of(old)
        while 4 * (old.count + more) > 3 * capacity:
            capacity *= 4 if capacity < 32 else 2
        if slot[0] != NULL and capacity == capacity_of(old):
            return 0
        if capacity > 1ULL << 31:
            refuse("one window holds more than a billion values")
        cdef WordSet* grown = <WordSet*>resize(&self.usage, NULL, 0, set_bytes(capacity), 1)
        grown[0] = old[0]
        grown.shift = leading_zeros(capacity) + 1
        # The values are first packed without branching, since whether a slot is empty is unpredictable.
        cdef uint64_t* words = slots_of(old)
        cdef size_t count = 0
        if old.count:
            for i in range(capacity_of(old)):
                words[count] = words[i]
                count += words[i] != 0
        for i in range(count):
            probe(grown, words[i], hash_of(words[i]))[0] = words[i]
        self.free_bag(slot)
        slot[0] = <Bag*>grown

    cdef inline int insert(self, Bag** slot, uint64_t word) except -1 nogil:
        """Add a value that has been salted, or move it to its home slot if the set has it already."""
        cdef WordSet* values = <WordSet*>slot[0]
        if unlikely(values == NULL or 4 * (<size_t>values.count + 1) > 3 * capacity_of(values)):
            self.make_room(slot, 1)
            values = <WordSet*>slot[0]
        if unlikely(word == 0):
            values.count, values.has_zero = values.count + 1 - values.has_zero, 1
            return 0
        cdef uint64_t hashed = hash_of(word)
        cdef uint64_t* home = slots_of(values) + (hashed >> values.shift)
        cdef uint64_t* found = probe(values, word, hashed)
        values.count += found[0] == 0
        # No slot between the two is empty, so a probe still finds the value that moves away.
        found[0] = home[0]
        home[0] = word

    cdef int add(self, Bag** slot, const Cell* cell, int64_t word) except -1 nogil:
        self.insert(slot, cell.low ^ self.salt)
        (<WordSet*>slot[0]).result = word

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef const uint64_t* homes[CHUNK]
        cdef uint16_t[CHUNK] others
        cdef WordSet** sets = <WordSet**>self.states
        cdef const uint32_t* groups = chunk.groups
        cdef const Cell* cells = chunk.cells
        cdef const WordSet* values
        cdef uint64_t word, salt = self.salt
        cdef Py_ssize_t i, count = 0
        if self.capacity > CHUNK:
            for i in range(chunk.count):
                prefetch(sets[groups[i]])
        for i in range(chunk.count):
            values = sets[groups[i]] if sets[groups[i]] != NULL else &NO_VALUES.header
            homes[i] = slots_of(values) + (hash_of(cells[i].low ^ salt) >> values.shift)
            prefetch(homes[i])
        for i in range(chunk.count):
            word, others[count] = cells[i].low ^ salt, i
            count += ((homes[i][0] != word) | (word == 0)) & (groups[i] != 0)
        for i in range(count):
            self.insert(self.bag_at(groups[others[i]]), cells[others[i]].low ^ salt)

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef const WordSet* source
        cdef Bag** target
        cdef int64_t effort = 0
        cdef Py_ssize_t i
        cdef size_t at
        for i in range(count):
            source, target = <WordSet*>self.bag_at(sources[i])[0], self.bag_at(targets[i])
            if source == NULL:
                continue
            effort += set_bytes(capacity_of(source))
            # Growing first matters, since values that arrive in slot order would cluster in a smaller table.
            self.make_room(target, source.count)
            for at in range(capacity_of(source)):
                if slots_of(source)[at]:
                    self.insert(target, slots_of(source)[at])
            if source.has_zero:
                self.insert(target, 0)
            (<WordSet*>target[0]).result = source.result
        return effort

    cdef int64_t copy_result(self, uint32_t target, uint32_t source) except -1 nogil:
        """Store one value together with the count, and not the whole set."""
        cdef const WordSet* values = <WordSet*>self.bag_at(source)[0]
        cdef size_t at = 0
        if values == NULL:
            return 0
        while at + 1 < capacity_of(values) and slots_of(values)[at] == 0:
            at += 1
        cdef Cell value = word_cell(slots_of(values)[at] ^ self.salt)
        return self.add(self.bag_at(target), &value, values.count)

    cdef int write_state(self, Bag* bag) except -1 nogil:
        cdef const WordSet* values = <WordSet*>bag if bag != NULL else &NO_VALUES.header
        cdef Cell value
        cdef size_t at
        for at in range(capacity_of(values)):
            if slots_of(values)[at]:
                value = word_cell(slots_of(values)[at] ^ self.salt)
                self.write_item(&value, values.result)
        if values.has_zero:
            value = word_cell(self.salt)
            self.write_item(&value, values.result)
        return (<Spool>self.borrowed[0]).repeat(values.count, 1)

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        cdef const WordSet* values = <WordSet*>bag if bag != NULL else &NO_VALUES.header
        cdef uint32_t count = values.result if values.count == 1 and values.result else values.count
        return (<Spool>self.borrowed[0]).repeat(count, 1)
