"""Interns strings for all the threads of a run. They look up together, and take turns only to add new strings."""
import os

import pyarrow as pa

cimport cython
from libc.stdint cimport INT32_MAX, uintptr_t
from libc.string cimport memcmp, memcpy

from engine._kernels.base.arithmetic cimport CHUNK, likely, prefetch, prefetch_both_ends
from engine._kernels.base.columns cimport Selection, consecutive, next_chunk
from engine._kernels.base.memory cimport allocate, release, resize
from engine._kernels.keys.cells cimport Cell, long_cell, null_cell, short_cell, slot_hash, stable_hash, text_cell


cdef extern from "<pthread.h>" nogil:
    int pthread_rwlock_init(pthread_rwlock_t* lock, const void* attributes)
    int pthread_rwlock_destroy(pthread_rwlock_t* lock)
    int pthread_rwlock_rdlock(pthread_rwlock_t* lock)
    int pthread_rwlock_wrlock(pthread_rwlock_t* lock)
    int pthread_rwlock_unlock(pthread_rwlock_t* lock)


cdef enum:
    # A lookup reads a slot, an offset and a string. Each is prefetched for this many strings before any is used.
    BLOCK = 64
    FIRST_BITS = 8
    MOST_BITS = 31


cdef inline Cell cell_at(const uint8_t* base, size_t size, size_t start, size_t length, uint64_t salt) noexcept nogil:
    if length > 15:
        return long_cell(base + start, length, salt)
    return short_cell(base + start, length) if likely(start + 16 <= size) else text_cell(base + start, length)


cdef inline uint32_t hash_of(const Strings* strings, Py_ssize_t i, uint64_t salt) noexcept nogil:
    cdef Cell cell = cell_at(strings.base, strings.size, strings.slices[i] >> 32, <uint32_t>strings.slices[i], salt)
    return slot_hash(&cell, salt)


cdef inline bint same_bytes(const uint8_t* first, const uint8_t* second, size_t length) noexcept nogil:
    """Compare inline, since a call to `memcmp` for each string would keep later strings' loads from overlapping."""
    cdef size_t at = 0
    if length < 8:
        return memcmp(first, second, length) == 0
    cdef uint64_t difference = load_word(first + length - 8) ^ load_word(second + length - 8)
    while at + 8 < length:
        difference |= load_word(first + at) ^ load_word(second + at)
        at += 8
    return difference == 0


cdef inline int64_t start_of(Interner interner, size_t place) noexcept nogil:
    return offset_in(interner.offsets, interner.has_large_offsets, place)


cdef inline void end_entry(Interner interner, size_t place) noexcept nogil:
    if interner.has_large_offsets:
        (<int64_t*>interner.offsets)[place + 1] = interner.size
    else:
        (<int32_t*>interner.offsets)[place + 1] = interner.size


cdef inline bint is_entry(Interner interner, uint32_t place, const Strings* strings, Py_ssize_t i) noexcept nogil:
    cdef size_t start = start_of(interner, place), length = start_of(interner, place + 1) - start
    if length != <uint32_t>strings.slices[i]:
        return False
    return same_bytes(interner.data + start, strings.base + (strings.slices[i] >> 32), length)


cdef inline uint32_t next_candidate(const uint32_t* slots, uint32_t bits, uint32_t hashed, uint32_t at) noexcept nogil:
    """Return the first slot from `at` on that is empty or has this hash."""
    while slots[at] and (slots[at] ^ hashed << bits) >> bits:
        at = (at + 1) & ((1U << bits) - 1)
    return at


cdef uint32_t* find_slot(Interner interner, const Strings* strings, Py_ssize_t i, uint32_t hashed) noexcept nogil:
    """Return the string's slot, or the empty slot where it would go."""
    cdef uint32_t bits = interner.bits, mask = (1U << bits) - 1
    cdef uint32_t at = next_candidate(interner.slots, bits, hashed, hashed >> (32 - bits))
    while interner.slots[at] and not is_entry(interner, interner.slots[at] & mask, strings, i):
        at = next_candidate(interner.slots, bits, hashed, (at + 1) & mask)
    return &interner.slots[at]


cdef Py_ssize_t find_known(Interner interner, Strings strings, uint32_t* places) noexcept nogil:
    """Write each string's place, or 0 if it is new, and return how many are new."""
    cdef uint32_t[BLOCK] hashes
    cdef const uint32_t* slots = interner.slots
    cdef uint32_t bits = interner.bits, mask = (1U << bits) - 1
    cdef uint64_t salt = process_salt()
    cdef Py_ssize_t i, first, count, unknown = 0
    for first from 0 <= first < strings.count by BLOCK:
        count = min(BLOCK, strings.count - first)
        for i in range(count):
            hashes[i] = hash_of(&strings, first + i, salt)
            prefetch(&slots[hashes[i] >> (32 - bits)])
        for i in range(count):
            places[i] = slots[next_candidate(slots, bits, hashes[i], hashes[i] >> (32 - bits))] & mask
            prefetch(interner.offsets + (<size_t>places[i] << (2 + interner.has_large_offsets)))
        for i in range(count):
            prefetch_both_ends(interner.data + start_of(interner, places[i]), <uint32_t>strings.slices[first + i])
        for i in range(count):
            if places[i] and not likely(is_entry(interner, places[i], &strings, first + i)):
                places[i] = find_slot(interner, &strings, first + i, hashes[i])[0] & mask
            unknown += places[i] == 0
        places += count
    return unknown


cdef int add_unknown(Interner interner, Strings strings, uint32_t* places) except -1 nogil:
    """Find or add the strings whose place is 0. Another thread, or an earlier string, may have added them by now."""
    cdef uint64_t salt = process_salt()
    cdef uint32_t hashed, length
    cdef uint32_t* slot
    cdef Py_ssize_t i
    for i in range(strings.count):
        if places[i]:
            continue
        if interner.count == 1U << (interner.bits - 1):
            grow_entries(interner, interner.bits + 1)
        hashed, length = hash_of(&strings, i, salt), <uint32_t>strings.slices[i]
        slot = find_slot(interner, &strings, i, hashed)
        if slot[0] == 0:
            if interner.size + length > interner.capacity:
                grow_data(interner, length)
            memcpy(interner.data + interner.size, strings.base + (strings.slices[i] >> 32), length)
            interner.size, interner.count = interner.size + length, interner.count + 1
            end_entry(interner, interner.count)
            slot[0] = hashed << interner.bits | interner.count
        places[i] = slot[0] & ((1U << interner.bits) - 1)


cdef object larger_copy(const uint8_t* block, size_t used, size_t capacity):
    """Return a new buffer that starts with these bytes. The old one lives on in the dictionaries that were taken."""
    buffer = pa.allocate_buffer(capacity)
    if used:
        memcpy(<void*><uintptr_t>buffer.address, block, used)
    return buffer


cdef int grow_offsets(Interner interner, uint32_t bits) except -1 with gil:
    cdef size_t width = 8 if interner.has_large_offsets else 4, used = interner.count + 2 if interner.bits else 0
    if bits > MOST_BITS:
        raise pa.ArrowCapacityError("a dictionary has over a billion values")
    interner.offsets_buffer = larger_copy(interner.offsets, width * used, width * ((1U << (bits - 1)) + 2))
    interner.offsets = <uint8_t*><uintptr_t>interner.offsets_buffer.address


cdef int grow_data(Interner interner, size_t extra) except -1 with gil:
    cdef size_t capacity = max(2 * (interner.size + extra), <size_t>4096)
    if not interner.has_large_offsets:
        capacity = min(capacity, <size_t>INT32_MAX)
        if interner.size + extra > capacity:
            raise pa.ArrowCapacityError("the distinct values of one batch take over 2 GiB")
    interner.data_buffer = larger_copy(interner.data, interner.size, capacity)
    interner.data, interner.capacity = <uint8_t*><uintptr_t>interner.data_buffer.address, capacity


cdef int grow_entries(Interner interner, uint32_t bits) except -1 nogil:
    cdef uint64_t salt = process_salt()
    cdef uint32_t place, hashed, at
    cdef size_t start
    cdef Cell cell
    grow_offsets(interner, bits)
    cdef uint32_t* slots = <uint32_t*>resize(&interner.usage, NULL, 0, <size_t>1 << bits, 4)
    for place in range(1, interner.count + 1):
        start = start_of(interner, place)
        cell = cell_at(interner.data, interner.size, start, start_of(interner, place + 1) - start, salt)
        hashed = slot_hash(&cell, salt)
        at = hashed >> (32 - bits)
        while slots[at]:
            at = (at + 1) & ((1U << bits) - 1)
        slots[at] = hashed << bits | place
    release(&interner.usage, interner.slots, 0)
    interner.slots, interner.bits = slots, bits


@cython.final
cdef class Interner:
    """Interns values of `type`, which is string or binary, with offsets of either size."""

    def __cinit__(self, type):
        cdef uint64_t[2] hidden = [as_ascii(process_salt()), as_ascii(int.from_bytes(os.urandom(8), "little") | 1)]
        pthread_rwlock_init(&self.lock, NULL)
        self.type, self.has_large_offsets = type, type in (pa.large_string(), pa.large_binary())
        grow_entries(self, FIRST_BITS)
        grow_data(self, HIDDEN_BYTES)
        memcpy(self.data, hidden, HIDDEN_BYTES)
        (<int64_t*>self.offsets)[0], self.size = 0, HIDDEN_BYTES
        end_entry(self, 0)

    def __dealloc__(self):
        pthread_rwlock_destroy(&self.lock)
        release(&self.usage, self.slots, 0)

    cdef Py_ssize_t intern(self, Strings strings, uint32_t* ids) except -1 nogil:
        cdef Py_ssize_t i, count, unknown
        pthread_rwlock_rdlock(&self.lock)
        unknown, count = find_known(self, strings, ids), self.count
        pthread_rwlock_unlock(&self.lock)
        if unknown:
            pthread_rwlock_wrlock(&self.lock)
            try:
                add_unknown(self, strings, ids)
                count = self.count
            finally:
                pthread_rwlock_unlock(&self.lock)
        for i in range(strings.count):
            ids[i] -= 1
        return count

    cdef object dictionary(self, Py_ssize_t count):
        # This needs no lock: entries never change, and a buffer is replaced by its copy only under the GIL.
        cdef Py_ssize_t size = start_of(self, count + 1)
        offsets = self.offsets_buffer.slice(0, (8 if self.has_large_offsets else 4) * (count + 2))
        return pa.Array.from_buffers(self.type, count, [None, offsets, self.data_buffer.slice(0, size)], 0, 1)


cdef int hash_interned(Column column, int bits, uint16_t* out) except -1 nogil:
    cdef const Buffers* text = &column.values
    cdef Usage usage = Usage(0)
    cdef uint16_t* by_id = <uint16_t*>allocate(&usage, 2 * text.length)
    cdef int32_t[CHUNK] ids
    cdef uint8_t[CHUNK] valid
    cdef Selection rows = Selection(0, consecutive(), 0)
    cdef size_t start, stop, size = offset_in(text.values, text.width == 8, text.length + 1)
    cdef Cell cell = null_cell()
    cdef uint16_t of_null = stable_hash(&cell) >> (64 - bits)
    cdef Py_ssize_t i
    for i in range(text.length):
        start, stop = offset_in(text.values, text.width == 8, i + 1), offset_in(text.values, text.width == 8, i + 2)
        cell = cell_at(text.data[0], size, start, stop - start, 0)
        by_id[i] = stable_hash(&cell) >> (64 - bits)
    while next_chunk(&rows, column.length):
        column.locate(rows, ids, valid)
        for i in range(rows.count):
            out[rows.base + i] = of_null if column.nullable and not valid[i] else by_id[ids[i]]
    release(&usage, by_id, 0)
