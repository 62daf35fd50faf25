"""Implements the approximate aggregates. Their results do not depend on the order of rows or merges."""
cimport cython
from libc.math cimport INFINITY, llround, log, sqrt
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from engine._kernels.aggregates.accumulate cimport ValueChunk
from engine._kernels.aggregates.bags cimport Bag, BagItem, Distinct, items_of, sort_items
from engine._kernels.aggregates.numbers cimport percentile_rank, rounded
from engine._kernels.base.arithmetic cimport fold, leading_zeros, load_word, rank_to_real, real_to_rank
from engine._kernels.base.memory cimport Spool, release, resize
from engine._kernels.keys.cells cimport Cell, bytes_of, is_long, length_of, scramble, stable_hash, word_cell


cdef enum:
    INDEX_BITS = 14
    REGISTERS = 1 << INDEX_BITS
    HIGHEST_RANK = 65 - INDEX_BITS
    # A set of this many hashes takes as much room as the registers.
    EXACT_UP_TO = 384

cdef uint64_t SIGN = 1ULL << 63
# A pinned result's item holds this NaN, which `rounded` never returns, plus the number of values.
cdef uint64_t PINNED = 0xFFF8000000000000ULL


# A histogram follows a sketch's registers. It is kept up to date from the first result on, so that later results need
# not read the registers.
cdef struct Histogram:
    uint16_t is_kept
    uint16_t counts[HIGHEST_RANK + 1]   # the number of registers with each value


cdef inline uint64_t first_release_hash(const Cell* cell) noexcept nogil:
    """Return the hash that version 1 sketches use. Values that contain its constant's eight bytes can collide."""
    cdef const uint8_t* data = bytes_of(cell)
    cdef const uint8_t* last = data + length_of(cell) - 16
    cdef uint64_t state = length_of(cell) * 0x9E3779B97F4A7C15ULL
    if not is_long(cell):
        return scramble(fold(cell.low ^ 0x8BB84B93962EACC9ULL, cell.high ^ 0x2D358DCCAA6C78A5ULL))
    while data < last:
        state += fold(load_word(data) ^ 0x8BB84B93962EACC9ULL, load_word(data + 8) ^ state)
        data += 16
    return scramble(state + fold(load_word(last) ^ 0x8BB84B93962EACC9ULL, load_word(last + 8) ^ state))


cdef inline uint8_t* registers_of(Bag* bag) noexcept nogil:
    """Return the bag's registers, or NULL if it still holds a set of hashes."""
    return <uint8_t*>items_of(bag) if bag != NULL and bag.count == 0 and bag.capacity & 1 else NULL


cdef inline Histogram* histogram_of(uint8_t* registers) noexcept nogil:
    return <Histogram*>(registers + REGISTERS)


cdef inline void raise_register(uint8_t* registers, uint64_t hashed) noexcept nogil:
    cdef uint8_t rank = leading_zeros(hashed << INDEX_BITS | 1ULL << (INDEX_BITS - 1)) + 1
    cdef uint8_t old = registers[hashed >> (64 - INDEX_BITS)]
    cdef Histogram* histogram = histogram_of(registers)
    registers[hashed >> (64 - INDEX_BITS)] = max(old, rank)
    if histogram.is_kept:
        histogram.counts[old] -= 1
        histogram.counts[max(old, rank)] += 1


cdef double empty_register_weight(double share) noexcept nogil:
    cdef double total = share, step = 1, before = -1
    if share == 1:
        return INFINITY
    while total != before:
        share *= share
        before, total = total, total + share * step
        step *= 2
    return total


cdef int64_t estimate(uint8_t* registers) noexcept nogil:
    """Apply Ertl's estimator ("New cardinality estimation algorithms for HyperLogLog sketches", 2017).

    The correction for saturated registers is left out, since 64-bit hashes do not saturate them.
    """
    cdef Histogram* histogram = histogram_of(registers)
    cdef double total = 0
    cdef int i
    if not histogram.is_kept:
        for i in range(HIGHEST_RANK + 1):
            histogram.counts[i] = 0
        for i in range(REGISTERS):
            histogram.counts[registers[i]] += 1
        histogram.is_kept = True
    for i in range(HIGHEST_RANK, 0, -1):
        total = (total + histogram.counts[i]) / 2
    total += REGISTERS * empty_register_weight(<double>histogram.counts[0] / REGISTERS)
    return llround(min(<double>REGISTERS * REGISTERS / (2 * log(2) * total), sqrt(8e37)))


@cython.final
cdef class HyperLogLog(Distinct):
    """Keeps an exact set of hashes while it is small, then 16,384 registers, for a standard error of 0.81 %.

    A register is saved as a hash that would set it, with the word 1.
    """
    cdef int hash_version

    def __init__(self, int hash_version):
        Distinct.__init__(self, 8)
        self.hash_version = hash_version

    cdef uint8_t* densify(self, Bag** slot) except NULL nogil:
        if registers_of(slot[0]) != NULL:
            return registers_of(slot[0])
        # The odd capacity distinguishes this bag from an empty set, whose capacity is a power of two.
        cdef Bag* dense = self.new_bag(((REGISTERS + sizeof(Histogram)) // sizeof(BagItem) + 1) | 1)
        cdef uint32_t i
        if slot[0] != NULL:
            for i in range(slot[0].capacity):
                if items_of(slot[0])[i].cell.high:
                    raise_register(registers_of(dense), items_of(slot[0])[i].cell.low)
        self.free_bag(slot)
        slot[0] = dense
        return registers_of(dense)

    cdef int make_room(self, Bag** slot, uint64_t more) except -1 nogil:
        return 0

    cdef int add(self, Bag** slot, const Cell* cell, int64_t word) except -1 nogil:
        if word or registers_of(slot[0]) != NULL:
            raise_register(self.densify(slot), cell.low)
        else:
            self.find(slot, cell)
            if slot[0].count > EXACT_UP_TO:
                self.densify(slot)

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef const Cell* value
        cdef Cell hashed
        cdef Py_ssize_t i
        for i in range(chunk.count):
            if chunk.groups[i]:
                value = &chunk.cells[i]
                hashed = word_cell(first_release_hash(value) if self.hash_version == 1 else stable_hash(value))
                self.add(self.bag_at(chunk.groups[i]), &hashed, 0)

    cdef int64_t merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil:
        cdef const uint8_t* source
        cdef uint8_t* target
        cdef int64_t effort = 0
        cdef Py_ssize_t i, j
        for i in range(count):
            source = registers_of(self.bag_at(sources[i])[0])
            if source == NULL:
                effort += Distinct.merge(self, targets + i, sources + i, 1)
            else:
                target = self.densify(self.bag_at(targets[i]))
                for j in range(REGISTERS):
                    target[j] = max(target[j], source[j])
                histogram_of(target).is_kept = False
                effort += REGISTERS
        return effort

    cdef int write_state(self, Bag* bag) except -1 nogil:
        cdef const uint8_t* registers = registers_of(bag)
        cdef int64_t written = 0
        cdef uint64_t index
        cdef Cell hashed
        if registers == NULL:
            return Distinct.write_state(self, bag)
        for index in range(REGISTERS):
            if registers[index]:
                hashed = word_cell(index << (64 - INDEX_BITS) | 1ULL << (64 - INDEX_BITS) >> registers[index])
                self.write_item(&hashed, 1)
                written += 1
        return (<Spool>self.borrowed[0]).repeat(written, 1)

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        if registers_of(bag) == NULL:
            return Distinct.write_result(self, bag)
        cdef int64_t effort = sizeof(Histogram) if histogram_of(registers_of(bag)).is_kept else REGISTERS
        (<Spool>self.borrowed[0]).repeat(estimate(registers_of(bag)), 1)
        return effort


@cython.final
cdef class RoundedQuantile(Distinct):
    """Approximates a quantile by counting rounded values, with at most 64 items for each power of two.

    The result is the value at rank ceil(q * n), counted from 1. A restored sketch may also hold a pinned result, which
    is returned until the number of values changes: see `_snapshot/withdrawals.py`.
    """
    cdef double q

    def __init__(self, double q):
        Distinct.__init__(self, 8)
        self.q = q

    cdef int add(self, Bag** slot, const Cell* cell, int64_t word) except -1 nogil:
        self.find(slot, cell).word += word

    cdef int update(self, const ValueChunk* chunk) except -1 nogil:
        cdef Cell value
        cdef Py_ssize_t i
        for i in range(chunk.count):
            if chunk.groups[i]:
                value = word_cell(rounded(chunk.words[i]))
                self.add(self.bag_at(chunk.groups[i]), &value, 1)

    cdef int64_t write_result(self, Bag* bag) except -1 nogil:
        if bag == NULL:
            return (<Spool>self.borrowed[0]).repeat(0, 1)
        # In `ranked`, an item's word is the value's sort key, and its cell holds the count.
        cdef BagItem* ranked = <BagItem*>resize(&self.usage, NULL, 0, 2 * <size_t>bag.count, sizeof(BagItem))
        cdef BagItem* item
        cdef BagItem* pin = NULL
        cdef uint64_t total = 0, passed = 0, result = 0
        cdef uint32_t i, count = 0
        for i in range(bag.capacity):
            item = items_of(bag) + i
            if item.cell.high and item.cell.low >= PINNED:
                pin = item
            elif item.cell.high:
                ranked[count] = BagItem(word_cell(item.word), real_to_rank(item.cell.low) ^ SIGN)
                total += item.word
                count += 1
        sort_items(ranked, ranked + count, count)
        cdef uint64_t wanted = percentile_rank(self.q, total)
        for i in range(count):
            passed += ranked[i].cell.low
            result = rank_to_real(<uint64_t>ranked[i].word ^ SIGN)
            if passed >= wanted:
                break
        if pin != NULL and pin.cell.low == PINNED + total:
            result = pin.word
        release(&self.usage, ranked, 2 * <size_t>bag.count * sizeof(BagItem))
        (<Spool>self.borrowed[0]).repeat(result, 1)
        return bag.capacity * sizeof(BagItem)
