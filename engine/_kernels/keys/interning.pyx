"""Interns strings for all the threads of a run. They look up together, and take turns only to add new strings."""
import os

import pyarrow as pa

cimport cython
from libc.stdint cimport INT32_MAX, uintptr_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport likely, prefetch, prefetch_both_ends
from engine._kernels.base.memory cimport release, resize
from engine._kernels.keys.cells cimport bytes_of, is_long, length_of, long_cell, short_cell, slot_hash, text_cell
from engine._kernels.keys.table cimport (
    fill_slot, find_slot, free_table, grow_table, larger_table, likelier_id, prefetch_slots,
)


cdef extern from "<pthread.h>" nogil:
    int pthread_rwlock_init(pthread_rwlock_t* lock, const void* attributes)
    int pthread_rwlock_destroy(pthread_rwlock_t* lock)
    int pthread_rwlock_rdlock(pthread_rwlock_t* lock)
    int pthread_rwlock_wrlock(pthread_rwlock_t* lock)
    int pthread_rwlock_unlock(pthread_rwlock_t* lock)


cdef enum:
    # A lookup reads a slot, a cell and a string. Each is prefetched for this many strings before any is used.
    BLOCK = 128


cdef inline Cell cell_of(const Strings* strings, Py_ssize_t i, uint64_t salt) noexcept nogil:
    cdef size_t start = strings.slices[i] >> 32, length = <uint32_t>strings.slices[i]
    if length > 15:
        return long_cell(strings.base + start, length, salt)
    if likely(start + 16 <= strings.size):
        return short_cell(strings.base + start, length)
    return text_cell(strings.base + start, length)


cdef object larger_copy(const uint8_t* block, size_t used, size_t capacity):
    """Return a new buffer that starts with these bytes. The old one lives on in the dictionaries that were taken."""
    buffer = pa.allocate_buffer(capacity)
    if used:
        memcpy(<void*><uintptr_t>buffer.address, block, used)
    return buffer


@cython.final
cdef class Interner:
    """Interns values of `type`, which is string or binary, with offsets of either size."""

    def __cinit__(self, type):
        cdef uint64_t[2] hidden = [as_ascii(process_salt()), as_ascii(int.from_bytes(os.urandom(8), "little") | 1)]
        pthread_rwlock_init(&self.lock, NULL)
        self.type, self.has_large_offsets = type, type in (pa.large_string(), pa.large_binary())
        self.grow_entries()
        self.grow_data(HIDDEN_BYTES)
        memcpy(self.data, hidden, HIDDEN_BYTES)
        (<int64_t*>self.offsets)[0], self.size = 0, HIDDEN_BYTES
        self.end_entry(0)

    def __dealloc__(self):
        pthread_rwlock_destroy(&self.lock)
        free_table(&self.usage, &self.table)
        release(&self.usage, self.keys, 0)

    @property
    def count(self):
        return self.table.count

    cdef Py_ssize_t intern(self, Strings strings, uint32_t* ids) except -1 nogil:
        cdef Py_ssize_t i, count, unknown
        pthread_rwlock_rdlock(&self.lock)
        unknown, count = self.find_known(strings, ids), self.table.count
        pthread_rwlock_unlock(&self.lock)
        if unknown:
            pthread_rwlock_wrlock(&self.lock)
            try:
                self.add_unknown(strings, ids)
                count = self.table.count
            finally:
                pthread_rwlock_unlock(&self.lock)
        for i in range(strings.count):
            ids[i] -= 1
        return count

    cdef Py_ssize_t find_known(self, Strings strings, uint32_t* places) noexcept nogil:
        """Write each string's place, or 0 if it is new, and return how many are new."""
        cdef Cell[BLOCK] cells
        cdef uint32_t[BLOCK] hashes
        cdef uint64_t salt = process_salt()
        cdef Py_ssize_t i, first, count, unknown = 0
        for first from 0 <= first < strings.count by BLOCK:
            count = min(BLOCK, strings.count - first)
            for i in range(count):
                cells[i] = cell_of(&strings, first + i, salt)
                hashes[i] = slot_hash(&cells[i], salt)
                prefetch_slots(&self.table, hashes[i])
            for i in range(count):
                places[i] = likelier_id(&self.table, hashes[i])
                prefetch(&self.keys[places[i]])
            for i in range(count):
                if is_long(&self.keys[places[i]]):
                    prefetch_both_ends(bytes_of(&self.keys[places[i]]), length_of(&self.keys[places[i]]))
            for i in range(count):
                places[i] = <uint32_t>find_slot(&self.table, self.keys, &cells[i], hashes[i])[0]
                unknown += places[i] == 0
            places += count
        return unknown

    cdef int add_unknown(self, Strings strings, uint32_t* places) except -1 nogil:
        cdef uint64_t salt = process_salt()
        cdef Py_ssize_t i
        cdef Cell key
        for i in range(strings.count):
            if places[i] == 0:
                key = cell_of(&strings, i, salt)
                places[i] = self.add(key, slot_hash(&key, salt))

    cdef uint32_t add(self, Cell key, uint32_t hashed) except 0 nogil:
        """Return the string's place. It may have been added since `find_known`, by this thread or another."""
        cdef size_t length = length_of(&key)
        if self.table.count == self.table.room:
            self.grow_entries()
        cdef uint64_t* slot = find_slot(&self.table, self.keys, &key, hashed)
        if slot[0]:
            return <uint32_t>slot[0]
        if self.size + length > self.capacity:
            self.grow_data(length)
        cdef uint32_t place = self.table.count + 1
        memcpy(self.data + self.size, bytes_of(&key), length)
        if is_long(&key):
            key.low = <uintptr_t>(self.data + self.size)
        self.keys[place], self.size = key, self.size + length
        self.end_entry(place)
        fill_slot(&self.table, slot, hashed, place)
        return place

    cdef int grow_entries(self) except -1 nogil:
        cdef size_t width = 8 if self.has_large_offsets else 4, room = larger_table(&self.table).room
        cdef size_t used = 0 if self.keys == NULL else self.table.count + 1
        self.keys = <Cell*>resize(&self.usage, self.keys, used, room + 1, sizeof(Cell))
        with gil:
            self.offsets_buffer = larger_copy(self.offsets, width * (used + 1) if used else 0, width * (room + 2))
            self.offsets = <uint8_t*><uintptr_t>self.offsets_buffer.address
        grow_table(&self.usage, &self.table)

    cdef int grow_data(self, size_t extra) except -1 nogil:
        cdef size_t place, capacity = max(2 * (self.size + extra), <size_t>4096)
        with gil:
            if not self.has_large_offsets:
                capacity = min(capacity, <size_t>INT32_MAX)
                if self.size + extra > capacity:
                    raise pa.ArrowCapacityError("the distinct values of one batch take over 2 GiB")
            self.data_buffer = larger_copy(self.data, self.size, capacity)
            self.data, self.capacity = <uint8_t*><uintptr_t>self.data_buffer.address, capacity
        for place in range(1, self.table.count + 1):
            if is_long(&self.keys[place]):
                self.keys[place].low = <uintptr_t>(self.data + self.offset(place))

    cdef int64_t offset(self, size_t place) noexcept nogil:
        return (<int64_t*>self.offsets)[place] if self.has_large_offsets else (<int32_t*>self.offsets)[place]

    cdef void end_entry(self, size_t place) noexcept nogil:
        if self.has_large_offsets:
            (<int64_t*>self.offsets)[place + 1] = self.size
        else:
            (<int32_t*>self.offsets)[place + 1] = self.size

    cdef object dictionary(self, Py_ssize_t count):
        # This needs no lock: entries never change, and a buffer is replaced by its copy only under the GIL.
        offsets = self.offsets_buffer.slice(0, (8 if self.has_large_offsets else 4) * (count + 2))
        data = self.data_buffer.slice(0, self.offset(count + 1))
        return pa.Array.from_buffers(self.type, count, [None, offsets, data], 0, 1)
