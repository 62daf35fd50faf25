"""Holds the rows of one side of a join."""
import numpy as np

cimport cython
from libc.stdint cimport INT32_MAX, uintptr_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport END, UNSET, at_least, load_word, prefer_huge_pages
from engine._kernels.base.memory cimport allocate, refuse, release


cdef enum:
    CACHE_LINE = 64
    HUGE_RING = 1 << 21

cdef uint64_t ALL_ROWS = ~0ULL


cdef inline uint64_t packed(const uint8_t* flags, Py_ssize_t count) noexcept nogil:
    """Return a bit for each of up to 64 flags. The bits past `count` are arbitrary."""
    cdef uint64_t bits = 0
    cdef Py_ssize_t i
    for i from 0 <= i < count by 8:
        bits |= (load_word(flags + i) & 0x0101010101010101ULL) * 0x0102040810204080ULL >> 56 << i
    return bits


cdef inline int64_t lowest_time(const int64_t* times, uint64_t bits) noexcept nogil:
    cdef RowSet rows = RowSet(0, bits)
    cdef int64_t lowest = END
    while rows.bits:
        lowest = min(lowest, times[pop_row(&rows)])
    return lowest


@cython.final
cdef class Held:
    def __cinit__(self, size_t record_size):
        self.record_size, self.tail, self.head = record_size, FIRST_ROW, FIRST_ROW
        self.ring = self.new_ring(0)

    def __dealloc__(self):
        release(&self.usage, self.ring.memory, 0)

    cdef Ring new_ring(self, Py_ssize_t rows) except * nogil:
        cdef Ring ring
        cdef Py_ssize_t i, capacity = BLOCK_ROWS
        while capacity < rows:
            capacity *= 2
        # The rows may straddle one more group than they fill.
        cdef Py_ssize_t blocks = capacity // BLOCK_ROWS, groups = max(2 * capacity // GROUP_ROWS, 2)
        ring.mask, ring.group_mask = capacity - 1, groups - 1
        ring.size = capacity * (self.record_size + 8) + blocks * (8 + sizeof(Block) + sizeof(RowSet)) + 8 * groups
        ring.size += CACHE_LINE
        ring.memory = allocate(&self.usage, ring.size)
        if ring.size >= HUGE_RING:
            prefer_huge_pages(ring.memory, ring.size)
        ring.records = <char*>ring.memory + (-<uintptr_t>ring.memory & (CACHE_LINE - 1))
        ring.times = <int64_t*>(ring.records + capacity * self.record_size)
        ring.blocks = <Block*>(ring.times + capacity)
        ring.matched = <uint64_t*>(ring.blocks + blocks)
        ring.due = <RowSet*>(ring.matched + blocks)
        ring.soonest = <int64_t*>(ring.due + blocks)
        for i in range(groups):
            ring.soonest[i] = UNSET
        return ring

    cdef bint reserve(self, Py_ssize_t more) except -1 nogil:
        cdef Py_ssize_t row, start = self.tail & -BLOCK_ROWS, wanted = self.head + more - start
        cdef size_t size = self.record_size
        if wanted <= self.ring.mask + 1:
            return False
        if self.live + more > INT32_MAX // 8 or self.head + more > INT32_MAX:
            refuse("one side of a join holds over 250 million rows on one thread")
        cdef Ring old = self.ring, new = self.new_ring(wanted)
        for row from start <= row < self.head by BLOCK_ROWS:
            block_of(&new, row)[0], matched_word(&new, row)[0] = block_of(&old, row)[0], matched_word(&old, row)[0]
            memcpy(new.times + (row & new.mask), old.times + (row & old.mask), 8 * BLOCK_ROWS)
            if self.recorded_rows(row).bits:
                memcpy(new.records + (row & new.mask) * size, old.records + (row & old.mask) * size, size * BLOCK_ROWS)
        self.ring = new
        release(&self.usage, old.memory, old.size)
        return True

    cdef void append(self, const int64_t* times, const uint8_t* may_match, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t offset, some, done = 0
        cdef uint64_t bits
        cdef Block* block
        ensure(self.head + count - (self.tail & -BLOCK_ROWS) <= self.ring.mask + 1)
        while done < count:
            offset, block = self.head % BLOCK_ROWS, block_of(&self.ring, self.head)
            some = min(BLOCK_ROWS - offset, count - done)
            if offset == 0:
                block.live = block.timed = block.spent = matched_word(&self.ring, self.head)[0] = 0
            memcpy(self.ring.times + (self.head & self.ring.mask), times + done, 8 * some)
            bits = ALL_ROWS >> (BLOCK_ROWS - some) << offset
            block.live |= bits
            block.timed |= bits
            block.spent |= bits & ~(packed(may_match + done, some) << offset)
            block.soonest = self.ring.soonest[self.head // GROUP_ROWS & self.ring.group_mask] = UNSET
            self.head += some
            done += some
        self.live += count

    cdef void take_due(self, int64_t before) noexcept nogil:
        cdef Py_ssize_t group, row, start, stop
        cdef int64_t* soonest
        before = max(before, UNSET + 1)
        self.due_sets = self.due_rows = 0
        for group in range(self.tail // GROUP_ROWS, (self.head + GROUP_ROWS - 1) // GROUP_ROWS):
            soonest = &self.ring.soonest[group & self.ring.group_mask]
            if soonest[0] >= before:
                continue
            soonest[0] = END
            start, stop = max(group * GROUP_ROWS, self.tail & -BLOCK_ROWS), min((group + 1) * GROUP_ROWS, self.head)
            for row from start <= row < stop by BLOCK_ROWS:
                if block_of(&self.ring, row).soonest < before:
                    self.fire_block(row, before)
                soonest[0] = min(soonest[0], block_of(&self.ring, row).soonest)

    cdef inline void fire_block(self, Py_ssize_t first, int64_t before) noexcept nogil:
        cdef Block* block = block_of(&self.ring, first)
        cdef const int64_t* times = self.ring.times + (first & self.ring.mask)
        cdef uint64_t due = block.timed
        if due & ~block.spent:
            due &= block.spent | ~at_least(times, before)
        block.timed ^= due
        block.soonest = lowest_time(times, block.timed)
        if due:
            self.ring.due[self.due_sets] = RowSet(first, due)
            self.due_sets += 1
            self.due_rows += count_bits(due)

    cdef void restart_timers(self) noexcept nogil:
        cdef Py_ssize_t row
        for row from self.tail & -BLOCK_ROWS <= row < self.head by BLOCK_ROWS:
            block_of(&self.ring, row).timed = block_of(&self.ring, row).live
            block_of(&self.ring, row).soonest = self.ring.soonest[row // GROUP_ROWS & self.ring.group_mask] = UNSET

    cdef void move_tail(self) noexcept nogil:
        cdef Py_ssize_t row = self.tail & -BLOCK_ROWS
        if not self.live:
            self.tail = self.head
            return
        while not block_of(&self.ring, row).live:
            row += BLOCK_ROWS
        self.tail = row + trailing_zeros(block_of(&self.ring, row).live)

    cdef int keep(self, const int32_t* rows, Py_ssize_t count, Py_ssize_t spare) except -1 nogil:
        cdef Ring old = self.ring, new = self.new_ring(count + spare)
        cdef Py_ssize_t i, row
        cdef size_t size = self.record_size
        cdef uint64_t bit
        cdef Block* block
        for i in range(count):
            row, block, bit = FIRST_ROW + i, block_of(&new, FIRST_ROW + i), bit_of(i)
            if bit == 1:
                block[0], matched_word(&new, row)[0] = Block(0, 0, 0, UNSET), 0
            block.live |= bit
            block.timed |= bit if block_of(&old, rows[i]).timed & bit_of(rows[i]) else 0
            block.spent |= bit if block_of(&old, rows[i]).spent & bit_of(rows[i]) else 0
            matched_word(&new, row)[0] |= bit if self.is_matched(rows[i]) else 0
            new.times[row & new.mask] = self.time_of(rows[i])
            memcpy(new.records + (row & new.mask) * size, old.records + (rows[i] & old.mask) * size, size)
        self.ring, self.tail, self.head = new, FIRST_ROW, FIRST_ROW + count
        release(&self.usage, old.memory, old.size)

    @property
    def capacity(self):
        return self.ring.mask + 1

    def live_rows(self):
        """Return the numbers of the rows that are not finished, in order."""
        numbers = np.empty(self.live, np.int32)
        cdef int32_t[::1] out = numbers
        cdef Py_ssize_t first, count = 0
        cdef RowSet rows
        with nogil:
            for first from self.tail & -BLOCK_ROWS <= first < self.head by BLOCK_ROWS:
                rows = RowSet(first, block_of(&self.ring, first).live)
                while rows.bits:
                    out[count] = pop_row(&rows)
                    count += 1
        return numbers

    def earliest(self):
        """Return the lowest time of a row that is not finished, or END."""
        cdef int64_t time = END
        cdef Py_ssize_t row
        with nogil:
            for row from self.tail & -BLOCK_ROWS <= row < self.head by BLOCK_ROWS:
                time = min(time, lowest_time(self.ring.times + (row & self.ring.mask), block_of(&self.ring, row).live))
        return time

    def times_of(self, const int32_t[::1] rows not None):
        times = np.empty(rows.shape[0], np.int64)
        cdef int64_t[::1] out = times
        cdef Py_ssize_t i
        with nogil:
            for i in range(rows.shape[0]):
                out[i] = self.time_of(rows[i])
        return times

    def are_matched(self, const int32_t[::1] rows not None):
        flags = np.empty(rows.shape[0], np.uint8)
        cdef uint8_t[::1] out = flags
        cdef Py_ssize_t i
        with nogil:
            for i in range(rows.shape[0]):
                out[i] = self.is_matched(rows[i])
        return flags.view(np.bool_)
