"""Buffers the rows of one side of a join."""
import numpy as np

cimport cython
from libc.stdint cimport INT32_MAX, int32_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport END, LOOKAHEAD, likely, prefetch, unlikely
from engine._kernels.base.heap cimport free_heap, precedes, push
from engine._kernels.base.memory cimport allocate, refuse, release, resize


cdef enum:
    MOST_SHIFTS = 32

cdef int64_t DISORDERED = 1LL << 31


cdef void merge_entries(Entry* entries, size_t half, size_t count, Entry* spare) noexcept nogil:
    """Merge the sorted runs before and after `half`, from the back, so that entries already in place cost nothing."""
    cdef size_t left = half, right = count - half
    cdef bint from_left
    if half == 0 or precedes(entries[half - 1], entries[half]):
        return
    memcpy(spare, entries + half, right * sizeof(Entry))
    while left and right:
        from_left = precedes(spare[right - 1], entries[left - 1])
        entries[left + right - 1] = (entries + left - 1 if from_left else spare + right - 1)[0]
        left, right = left - from_left, right - (not from_left)
    memcpy(entries, spare, right * sizeof(Entry))


cdef void sort_entries(Entry* entries, size_t count, Entry* spare) noexcept nogil:
    if count > 1:
        sort_entries(entries, count // 2, spare)
        sort_entries(entries + count // 2, count - count // 2, spare)
        merge_entries(entries, count // 2, count, spare)


@cython.final
cdef class Held:
    def __cinit__(self):
        self.keys = KeyMap()

    def __dealloc__(self):
        release(&self.usage, self.rows, 0)
        release(&self.usage, self.entries, 0)
        free_heap(&self.usage, &self.disordered)

    cdef int reserve(self, Py_ssize_t more) except -1 nogil:
        cdef Py_ssize_t wanted = self.count + more
        if wanted > INT32_MAX // 8:
            refuse("one side of a join holds over 250 million rows on one thread")
        if wanted > self.capacity or 8 * wanted < self.capacity and not more:
            self.rows = <HeldRow*>resize(&self.usage, self.rows, self.capacity, 2 * wanted, sizeof(HeldRow))
            self.capacity = 2 * wanted

    cdef int add_to_lists(self, Py_ssize_t first) except -1 nogil:
        """Add the rows from `first` on to their keys' lists."""
        cdef Py_ssize_t i
        for i in range(first, self.count):
            prefetch(&self.keys.words[self.rows[min(i + LOOKAHEAD, self.count - 1)].key])
            if self.rows[i].key:
                self.append(self.rows[i].key, Entry(self.rows[i].time, i))
        for i in range(self.disordered.count):
            self.put_in_order(self.disordered.entries[i].item, self.disordered.entries[i].time)
        self.disordered.count = 0

    cdef inline int append(self, uint32_t key, Entry entry) except -1 nogil:
        cdef int64_t word = max(self.keys.words[key], 0)
        cdef Py_ssize_t room, count = word & 0x7FFFFFFF, at = count
        if count & (count - 1) == 0:
            room = max(2 * count, 1)
            if unlikely(self.entries_used + room > self.entries_capacity):
                self.entries = <Entry*>resize(
                    &self.usage, self.entries, self.entries_capacity, 2 * (self.entries_used + room), sizeof(Entry)
                )
                self.entries_capacity = 2 * (self.entries_used + room)
            if count:
                memcpy(self.entries + self.entries_used, self.entries + (word >> 32), count * sizeof(Entry))
            word = self.entries_used << 32 | word & 0xFFFFFFFFLL
            self.entries_used += room
        cdef Entry* entries = self.entries + (word >> 32)
        if likely(not word & DISORDERED):
            if unlikely(count > MOST_SHIFTS and entry.time < entries[count - MOST_SHIFTS].time):
                push(&self.usage, &self.disordered, count, key)
                word |= DISORDERED
            else:
                while at and entry.time < entries[at - 1].time:
                    entries[at] = entries[at - 1]
                    at -= 1
        entries[at] = entry
        self.keys.words[key] = word + 1

    cdef int put_in_order(self, uint32_t key, Py_ssize_t ordered) except -1 nogil:
        self.keys.words[key] = self.keys.words[key] & ~DISORDERED
        cdef KeyList listing = self.listing(key)
        cdef size_t size = (listing.count - ordered) * sizeof(Entry)
        cdef Entry* spare = <Entry*>allocate(&self.usage, size)
        sort_entries(<Entry*>listing.entries + ordered, listing.count - ordered, spare)
        merge_entries(<Entry*>listing.entries, ordered, listing.count, spare)
        release(&self.usage, spare, size)

    cdef int sweep(self) except -1 nogil:
        """Remove the finished rows, and the keys left with no rows. The caller must then rebuild the keys' lists."""
        cdef Py_ssize_t i, kept = 0, keys = self.keys.table.count
        cdef uint32_t* renamed = <uint32_t*>resize(&self.usage, NULL, 0, keys + 1, 4)
        for i in range(self.count):
            self.rows[kept] = self.rows[i]
            renamed[self.rows[i].key] |= not self.rows[i].done
            kept += not self.rows[i].done
        self.count, self.done, self.entries_used, renamed[0], kept = kept, 0, 0, 0, 0
        for i in range(1, keys + 1):
            self.keys.words[i] = <int64_t>renamed[i] - 1
            kept += renamed[i]
            renamed[i] = kept
        for i in range(self.count):
            self.rows[i].key = renamed[self.rows[i].key]
        release(&self.usage, renamed, 4 * (keys + 1))
        if self.entries_capacity > 32 * self.count:
            release(&self.usage, self.entries, self.entries_capacity * sizeof(Entry))
            self.entries, self.entries_capacity = NULL, 0
        self.keys.remove_up_to(-1)
        return self.reserve(0)

    @property
    def state_bytes(self):
        return self.usage.bytes + self.keys.usage.bytes

    def earliest(self):
        """Return the lowest time of an unfinished row, or END."""
        cdef int64_t time = END
        cdef Py_ssize_t i
        with nogil:
            for i in range(self.count):
                time = min(time, END if self.rows[i].done else self.rows[i].time)
        return time

    def counts_by_chunk(self, Py_ssize_t chunks):
        cdef int64_t[::1] counts = np.zeros(chunks, np.int64)
        cdef Py_ssize_t i
        with nogil:
            for i in range(self.count):
                counts[self.rows[i].chunk] += 1
        return np.asarray(counts)

    def move(self, Py_ssize_t first, Py_ssize_t stop, uint32_t chunk, uint32_t offset):
        """Record that these rows' columns are now in `chunk`, with their positions shifted by `offset`."""
        cdef Py_ssize_t i
        with nogil:
            for i in range(first, stop):
                self.rows[i].chunk, self.rows[i].position = chunk, self.rows[i].position + offset

    def pack(self, Py_ssize_t first, Py_ssize_t stop):
        """Return the positions that these rows of one chunk use, and renumber the rows for a chunk of only those."""
        cdef int64_t[::1] used = np.empty(stop - first, np.int64)
        cdef Py_ssize_t i, count = 0
        with nogil:
            for i in range(first, stop):
                if count == 0 or used[count - 1] != self.rows[i].position:
                    used[count] = self.rows[i].position
                    count += 1
                self.rows[i].position = count - 1
        return np.asarray(used)[:count]

    def describe(self):
        """Return the chunk, position, time and matched flag of each unfinished row."""
        cdef int64_t[:, ::1] table = np.empty((4, self.count - self.done), np.int64)
        cdef Py_ssize_t i, at = 0
        with nogil:
            for i in range(self.count):
                if not self.rows[i].done:
                    table[0, at], table[1, at] = self.rows[i].chunk, self.rows[i].position
                    table[2, at], table[3, at] = self.rows[i].time, self.rows[i].matched
                    at += 1
        return np.asarray(table)

    def look_up(self, const int32_t[::1] numbers not None):
        """Return the positions and the times of these rows."""
        cdef int64_t[:, ::1] table = np.empty((2, numbers.shape[0]), np.int64)
        cdef Py_ssize_t i
        with nogil:
            for i in range(numbers.shape[0]):
                table[0, i], table[1, i] = self.rows[numbers[i]].position, self.rows[numbers[i]].time
        return np.asarray(table)

    def by_chunk(self, const int32_t[:, ::1] pairs not None, int side, Py_ssize_t chunks):
        """Sort the pairs stably by the chunk of this side's row, and return them with each chunk's start.

        Pairs that have -1 for this side's row come first.
        """
        cdef Py_ssize_t i, chunk, total = pairs.shape[1]
        cdef int64_t[::1] starts = np.zeros(chunks + 3, np.int64)
        cdef int32_t[::1] places = np.empty(total, np.int32)
        cdef int32_t[:, ::1] ordered = np.empty((2, total), np.int32)
        cdef const int32_t* numbers = &pairs[side, 0]
        cdef int32_t* lefts = &ordered[0, 0]
        cdef int32_t* rights = &ordered[1, 0]
        cdef int64_t at = 0, run = 0
        cdef int32_t place = 0
        # Adjacent pairs mostly share a chunk, so the loops keep the current chunk's count in a register.
        with nogil:
            for i in range(total):
                places[i] = 0 if numbers[i] < 0 else self.rows[numbers[i]].chunk + 1
            for i in range(total):
                if unlikely(places[i] != place):
                    starts[place + 2] += run
                    place, run = places[i], 0
                run += 1
            starts[place + 2] += run
            for chunk in range(chunks + 2):
                starts[chunk + 1] += starts[chunk]
            at = starts[place + 1]
            for i in range(total):
                if unlikely(places[i] != place):
                    starts[place + 1], place = at, places[i]
                    at = starts[place + 1]
                lefts[at], rights[at] = pairs[0, i], pairs[1, i]
                at += 1
            starts[place + 1] = at
        return np.asarray(ordered), np.asarray(starts)[:chunks + 2]
