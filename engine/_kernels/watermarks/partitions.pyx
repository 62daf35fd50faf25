"""Numbers partitions by name, and saves and loads their state."""
import numpy as np

cimport cython
from libc.stdint cimport INT32_MAX, uint64_t
from libc.string cimport memcpy, memset

from engine._kernels.base.arithmetic cimport CHUNK, LOOKAHEAD, prefetch, prefetch_both_ends, unlikely
from engine._kernels.base.columns cimport Column, consecutive, next_chunk
from engine._kernels.base.heap cimport free_heap
from engine._kernels.base.memory cimport duplicate, refuse, release, resize
from engine._kernels.keys.cells cimport copy_cell, free_cell, is_long, process_salt, slot_hash
from engine._kernels.keys.table cimport (
    CACHED_SLOTS, fill_slot, find_slot, free_table, grow_table, likelier_id, prefetch_slots, rename_slots, table_bytes,
)


@cython.final
cdef class Partitions:
    """A log's partitions. `name_sizes` has each name column's width (-1 for text), or is None for one partition."""

    def __cinit__(self, name_sizes, int64_t idle_after):
        self.idle_after = idle_after
        self.highest = self.first_clock = UNSET
        self.reserve(1)
        push(&self.usage, &self.active, UNSET, 0)  # the scan reads the top even of an empty heap
        self.active.count = 0
        if name_sizes is None:
            self.count = 1
            self.activate(0)
        else:
            self.encoder, self.writer = KeyEncoder(len(name_sizes)), CellWriter(name_sizes)
            grow_table(&self.usage, &self.numbers)

    def __dealloc__(self):
        cdef Py_ssize_t number
        for number in range(self.capacity):
            free_cell(&self.usage, &self.names[number + 1])
        release(&self.usage, self.names, 0)
        release(&self.usage, self.all, 0)
        free_table(&self.usage, &self.numbers)
        free_heap(&self.usage, &self.active)

    cdef int reserve(self, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t number, capacity = count + count // 2
        if capacity > INT32_MAX:
            refuse("there are more than a billion partitions")
        self.all = <Partition*>resize(&self.usage, self.all, self.capacity, capacity, sizeof(Partition))
        self.names = <Cell*>resize(
            &self.usage, self.names, self.capacity + (self.names != NULL), capacity + 1, sizeof(Cell)
        )
        for number in range(self.capacity, capacity):
            self.all[number] = Partition(UNSET, 0, UNSET, False, False)
        self.capacity = capacity

    cdef int identify(self, Selection rows, uint32_t* numbers) except -1 nogil:
        cdef Cell[CHUNK] cells
        self.encoder.encode(rows, cells)
        return self.number(cells, rows.count, numbers)

    cdef int identify_codes(self, Codebook codebook, uint32_t* numbers) except -1 nogil:
        cdef Py_ssize_t first
        for first from 1 <= first < codebook.count by CHUNK:
            self.number(codebook.cells + first, min(CHUNK, codebook.count - first), numbers + first)

    cdef int number(self, const Cell* cells, Py_ssize_t count, uint32_t* numbers) except -1 nogil:
        cdef uint32_t[CHUNK + 2 * LOOKAHEAD] hashes
        cdef bint is_large = self.numbers.mask >= CACHED_SLOTS
        cdef uint32_t guess
        cdef uint64_t salt = process_salt()
        cdef uint64_t* slot
        cdef Py_ssize_t i
        for i in range(count):
            hashes[i] = slot_hash(&cells[i], salt)
        memset(&hashes[count], 0, 4 * 2 * LOOKAHEAD)
        if is_large:
            for i in range(2 * LOOKAHEAD):
                prefetch_slots(&self.numbers, hashes[i])
        for i in range(count):
            if is_large:
                prefetch_slots(&self.numbers, hashes[i + 2 * LOOKAHEAD])
                guess = likelier_id(&self.numbers, hashes[i + LOOKAHEAD])
                prefetch(&self.names[guess])
                prefetch_both_ends(self.all + guess - 1, sizeof(Partition))
            slot = find_slot(&self.numbers, self.names, &cells[i], hashes[i])
            if unlikely(slot[0] == 0):
                if self.count == self.capacity:
                    self.reserve(self.count + 1)
                if self.numbers.count == self.numbers.room:
                    grow_table(&self.usage, &self.numbers)
                    slot = find_slot(&self.numbers, self.names, &cells[i], hashes[i])
                copy_cell(&self.usage, &self.names[self.count + 1], &cells[i])
                self.count += 1
                fill_slot(&self.numbers, slot, hashes[i], self.count)
            numbers[i] = <uint32_t>slot[0] - 1

    def declare(self, tuple names not None):
        """Number these partitions and activate the new ones, so that they hold the watermark back."""
        cdef uint32_t[CHUNK] numbers
        cdef Selection rows = Selection(0, consecutive(), 0)
        cdef Py_ssize_t number, known = self.count, total = min([(<Column?>each).length for each in names])
        self.encoder.bind(names)
        while next_chunk(&rows, total):
            self.identify(rows, numbers)
        self.encoder.bind(None)
        for number in range(known, self.count):
            self.activate(number)

    def newer_than(self, int64_t clock, int64_t proposal):
        """Return the partitions that had a row at or after `clock`, or whose proposal is above `proposal`."""
        cdef int64_t[::1] found = np.empty(self.count + 1, np.int64)
        cdef Py_ssize_t number, count = 0
        with nogil:
            for number in range(self.count):
                found[count] = number
                count += (self.all[number].last_clock >= clock) | (self.all[number].proposal > proposal)
        return np.asarray(found)[:count]

    cdef int keep(self, const int64_t[::1] kept) except -1:
        cdef uint32_t[::1] renamed = np.zeros(self.count + 1, np.uint32)
        cdef Py_ssize_t number, count = kept.shape[0]
        with nogil:
            for number in range(count):
                renamed[kept[number] + 1] = number + 1
            rename_slots(&self.usage, &self.numbers, &renamed[0], count)
            for number in range(self.count):
                if unlikely(is_long(&self.names[number + 1])) and not renamed[number + 1]:
                    free_cell(&self.usage, &self.names[number + 1])
            for number in range(count):
                self.names[number + 1], self.all[number] = self.names[kept[number] + 1], self.all[kept[number]]
                self.all[number].waiting = False
            for number in range(count, self.count):
                self.names[number + 1].high, self.all[number] = 0, Partition(UNSET, 0, UNSET, False, False)
            self.count, self.active.count = count, 0
            return self.reserve(count + 1) if 4 * count < self.capacity else 0

    cdef Partitions copy(self):
        cdef Partitions twin = Partitions.__new__(Partitions, None, self.idle_after)
        cdef Py_ssize_t number
        cdef uint64_t* slots
        if self.encoder is not None:
            twin.encoder = KeyEncoder(self.encoder.width)
            twin.reserve(self.count + 1)
            slots = <uint64_t*>duplicate(&twin.usage, self.numbers.slots, table_bytes(&self.numbers))
            twin.numbers = self.numbers
            twin.numbers.slots = slots
            for number in range(1, self.count + 1):
                copy_cell(&twin.usage, &twin.names[number], &self.names[number])
        twin.count, twin.highest, twin.first_clock = self.count, self.highest, self.first_clock
        twin.all[0].waiting = False  # a new object has one active partition, and this one may have none
        memcpy(twin.all, self.all, self.count * sizeof(Partition))
        twin.copy_active(self)
        return twin

    cdef int copy_active(self, Partitions other) except -1:
        cdef Py_ssize_t at
        self.active.count = 0
        for at in range(other.active.count):
            push(&self.usage, &self.active, other.active.entries[at].time, other.active.entries[at].item)

    def take_names(self, Py_ssize_t start, Py_ssize_t stop):
        """Return the names of a range of partitions, in the form of `CellWriter.take`."""
        cdef Py_ssize_t first
        for first in range(max(start, 0), min(stop, self.count), CHUNK):
            self.writer.write(self.names + 1 + first, NULL, min(CHUNK, min(stop, self.count) - first))
        return self.writer.take()

    def save(self):
        """Return each partition's highest proposal, row count, clock at its last row, and 1 if it is retired."""
        cdef int64_t[:, ::1] saved = np.empty((self.count, 4), np.int64)
        cdef Py_ssize_t number
        for number in range(self.count):
            saved[number, 0], saved[number, 1] = self.all[number].proposal, self.all[number].rows
            saved[number, 2], saved[number, 3] = self.all[number].last_clock, self.all[number].retired
        return np.asarray(saved)

    def load(self, const int64_t[:, ::1] saved):
        """Restore what `save` returned, after `declare`. All start active, and idleness is detected again."""
        cdef Py_ssize_t number
        if saved.shape[0] != self.count or saved.shape[1] != 4:
            raise ValueError("the partitions' states do not match their names")
        self.active.count = 0
        for number in range(self.count):
            self.all[number] = Partition(
                saved[number, 0], saved[number, 1], saved[number, 2], False, saved[number, 3] != 0
            )
            self.highest = max(self.highest, saved[number, 0])
            self.activate(number)
