"""Implements `count_distinct` for numbers and times.

Counters of one source, such as a column under several conditions, share one hash table for each group. The table maps
a value to the counters that have seen it, so a row costs one lookup however many of them take it. A value that is
found moves to its home slot, which lets a loop without branches pass over most rows that repeat a recent value.

Each counter saves and loads its own values, in the form that `DistinctCount` uses.
"""
cimport cython
from libc.stdint cimport int64_t, uint16_t
from libc.string cimport memset

from engine._kernels.aggregates.bags cimport Bag
from engine._kernels.base.arithmetic cimport as_real, ensure, fold, prefetch_both_ends, unlikely
from engine._kernels.base.columns cimport REAL, load_words
from engine._kernels.base.memory cimport Spool, refuse, release, resize
from engine._kernels.keys.cells cimport Cell, word_cell


cdef enum:
    MOST_COUNTERS = 8
    # Each set may lie in a page of its own, and the processor remembers the addresses of only so many pages.
    ROWS_AT_ONCE = 64

cdef WordSlot NO_SLOT = WordSlot(0, 0)


cdef inline WordSet* set_of(DistinctWordCount counter, size_t group) noexcept nogil:
    ensure(group < <size_t>(<DistinctWordCount>counter.owner).set_count)
    return <WordSet*>((<DistinctWordCount>counter.owner).sets + group * (<DistinctWordCount>counter.owner).set_size)


cdef inline uint32_t* counts_of(const WordSet* values) noexcept nogil:
    return <uint32_t*>(values + 1)


cdef inline size_t home_of(const WordSet* values, uint64_t word, uint64_t salt) noexcept nogil:
    return (fold(word ^ salt, 0x2D358DCCAA6C78A5ULL) * 0x9E3779B97F4A7C15ULL >> 32) * values.capacity >> 32


cdef inline WordSlot* probe(const WordSet* values, uint64_t word, size_t at) noexcept nogil:
    """Return the word's slot, or the empty slot where it would go, given its home."""
    while (values.slots[at].counters != 0) & (values.slots[at].word != word):
        at = (at + 1) & (values.capacity - 1)
    return values.slots + at


cdef inline int insert(DistinctWordCount owner, WordSet* values, uint64_t word, uint8_t counters) except -1 nogil:
    """Record that some counters have seen a word, and move the word to its home slot."""
    if unlikely(4 * (<size_t>values.filled + 1) > 3 * <size_t>values.capacity):
        owner.grow(values, 1)
    cdef size_t home = home_of(values, word, owner.salt)
    cdef WordSlot* found = probe(values, word, home)
    cdef uint8_t before = found.counters
    cdef Py_ssize_t number
    # No slot between the two is empty, so a probe still finds the word that moves away.
    found[0] = values.slots[home]
    values.slots[home].word, values.slots[home].counters = word, before | counters
    values.filled += before == 0
    for number in range(owner.counters):
        counts_of(values)[number] += (counters & ~before) >> number & 1


@cython.final
cdef class DistinctWordCount(BagAccumulator):
    """Counts distinct words. Counters with an equal `source` must read equal values from any row that both take.

    A counter has no bags. Its `states` point to the owner's sets, so that `Groups` prefetches those.
    """

    def __init__(self, source):
        BagAccumulator.__init__(self, 8)
        self.source, self.owner, self.counters = source, <void*>self, 1

    def __dealloc__(self):
        cdef Py_ssize_t group
        for group in range(self.set_count):
            release(&self.usage, (<WordSet*>(self.sets + group * self.set_size)).slots, 0)
        release(&self.usage, self.sets, 0)
        self.states = NULL

    cdef bint link(self, DistinctWordCount other) noexcept:
        if self.counters == MOST_COUNTERS:
            return False
        other.owner, other.number = <void*>self, self.counters
        self.counters += 1
        return True

    cdef int reserve(self, Py_ssize_t capacity) except -1 nogil:
        """Make room for more groups. The owner must be called before the counters that are linked to it."""
        if self.number == 0:
            self.set_size = sizeof(WordSet) + (self.counters + 1) // 2 * 8
            self.sets = <char*>resize(&self.usage, self.sets, self.set_count, capacity, self.set_size)
            self.set_count = capacity
        self.states = <uint64_t*>(<DistinctWordCount>self.owner).sets
        self.stride = (<DistinctWordCount>self.owner).set_size // 8

    cdef int grow(self, WordSet* values, size_t more) except -1 nogil:
        """Grow a set so that, with `more` further words, it is at most three quarters full."""
        cdef WordSet old = values[0]
        cdef size_t i, count = 0, capacity = max(old.capacity, 2)
        while 4 * (old.filled + more) > 3 * capacity:
            capacity *= 4 if capacity < 128 else 2
        if capacity == old.capacity:
            return 0
        if capacity > 1ULL << 31:
            refuse("one window holds more than a billion values")
        values.slots, values.capacity = <WordSlot*>resize(&self.usage, NULL, 0, capacity, sizeof(WordSlot)), capacity
        # The words are first packed without branching, since whether a slot is empty is unpredictable.
        for i in range(old.capacity):
            old.slots[count] = old.slots[i]
            count += old.slots[i].counters != 0
        for i in range(count):
            probe(values, old.slots[i].word, home_of(values, old.slots[i].word, self.salt))[0] = old.slots[i]
        release(&self.usage, old.slots, old.capacity * sizeof(WordSlot))

    cdef int take_rows(
        self, Column column, Selection positions, const uint8_t* valid, const uint32_t* groups
    ) except -1 nogil:
        cdef uint64_t[CHUNK] own_words
        cdef uint64_t* words = (<DistinctWordCount>self.owner).row_words
        cdef uint8_t* counters = (<DistinctWordCount>self.owner).row_counters
        cdef uint8_t bit = 1 << self.number
        cdef Py_ssize_t i, count = positions.count
        cdef double real
        if self.number == 0:
            memset(counters, 0, count)
            self.has_all_words = False
        if valid == NULL:
            for i in range(count):
                counters[i] |= bit
        else:
            for i in range(count):
                counters[i] |= -valid[i] & bit
        if not (<DistinctWordCount>self.owner).has_all_words:
            load_words(&column.values, positions, own_words)
            if column.values.layout == REAL:  # All NaNs are one value, as are 0.0 and -0.0.
                for i in range(count):
                    real = as_real(own_words[i])
                    own_words[i] = 0x7FF8000000000000ULL if real != real else 0 if real == 0 else own_words[i]
            for i in range(count):
                words[i] ^= (words[i] ^ own_words[i]) & -<uint64_t>((counters[i] & bit) != 0)
            (<DistinctWordCount>self.owner).has_all_words = valid == NULL
        if self.number + 1 == (<DistinctWordCount>self.owner).counters:
            (<DistinctWordCount>self.owner).count_rows(groups, count)

    cdef int count_rows(self, const uint32_t* groups, Py_ssize_t count) except -1 nogil:
        cdef const WordSlot* homes[ROWS_AT_ONCE]
        cdef uint16_t[ROWS_AT_ONCE] others
        cdef const uint64_t* words = self.row_words
        cdef const uint8_t* counters = self.row_counters
        cdef const char* sets = self.sets
        cdef const WordSet* values
        cdef const WordSlot* home
        cdef uint64_t salt = self.salt, set_size = self.set_size
        cdef Py_ssize_t i, first, stop, left
        for first from 0 <= first < count by ROWS_AT_ONCE:
            stop, left = min(first + ROWS_AT_ONCE, count), 0
            for i in range(first, stop):
                values = <const WordSet*>(sets + groups[i] * set_size)
                homes[i - first] = values.slots + home_of(values, words[i], salt) if values.capacity else &NO_SLOT
                prefetch_both_ends(homes[i - first], 3 * sizeof(WordSlot))
            for i in range(first, stop):
                home, others[left] = homes[i - first], i
                left += (groups[i] != 0) & ((counters[i] & ~(home.counters & -(home.word == words[i]))) != 0)
            for i in range(left):
                insert(self, set_of(self, groups[others[i]]), words[others[i]], counters[others[i]])

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        """Merge the sets. Linked counters are always merged together, so the owner does it for all."""
        cdef const WordSet* source
        cdef WordSet* target
        cdef int64_t effort = 0
        cdef Py_ssize_t i, at
        if self.number:
            return 0
        for i in range(count):
            source, target = set_of(self, sources[i]), set_of(self, targets[i])
            if source.filled:
                # Growing first matters, since words that arrive in slot order would cluster in a smaller table.
                self.grow(target, source.filled)
                effort += source.capacity * sizeof(WordSlot)
            for at in range(source.capacity):
                if source.slots[at].counters:
                    insert(self, target, source.slots[at].word, source.slots[at].counters)
        return effort

    cdef int64_t copy_result(self, uint32_t target, uint32_t source) except -1 nogil:
        """Copy the count without the values."""
        counts_of(set_of(self, target))[self.number] = counts_of(set_of(self, source))[self.number]
        return 0

    cdef void clear(self, const uint32_t* groups, Py_ssize_t count) noexcept nogil:
        cdef WordSet* values
        cdef Py_ssize_t i
        if self.number == 0:
            for i in range(count):
                values = set_of(self, groups[i])
                release(&self.usage, values.slots, values.capacity * sizeof(WordSlot))
                memset(values, 0, self.set_size)

    cdef int64_t emit(self, const uint32_t* groups, Py_ssize_t count, bint whole) except -1 nogil:
        cdef int64_t effort = 8 * count - 2 * self.words.size
        cdef Py_ssize_t i
        for i in range(count):
            if whole or self.gives_states:
                self.write_values(groups[i])
            else:
                (<Spool>self.borrowed[0]).repeat(counts_of(set_of(self, groups[i]))[self.number], 1)
        return effort + 2 * self.words.size

    cdef int write_values(self, uint32_t group) except -1 nogil:
        """Write a group's state. A count that has no values is written as the word of a stand-in value."""
        cdef const WordSet* values = set_of(self, group)
        cdef uint32_t count = counts_of(values)[self.number]
        cdef Cell value = word_cell(0)
        cdef Py_ssize_t at, written = 0
        for at in range(values.capacity):
            if values.slots[at].counters >> self.number & 1:
                value.low, written = values.slots[at].word, written + 1
                self.write_item(&value, 0)
        if count and not written:
            written = 1
            self.write_item(&value, count)
        return (<Spool>self.borrowed[0]).repeat(written, 1)

    # The base class loads a group through the next two methods. It names the group by the address of its bag.

    cdef int make_room(self, Bag** slot, uint64_t more) except -1 nogil:
        return (<DistinctWordCount>self.owner).grow(set_of(self, slot - <Bag**>self.states), more)

    cdef int add(self, Bag** slot, const Cell* cell, int64_t word) except -1 nogil:
        cdef WordSet* values = set_of(self, slot - <Bag**>self.states)
        if word == 0:
            return insert(<DistinctWordCount>self.owner, values, cell.low, 1 << self.number)
        counts_of(values)[self.number] = word
