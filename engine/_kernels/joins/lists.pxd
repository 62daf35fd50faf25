# `KeyLists` lists each key's rows in order of time, for the joins in which a walk along a key's rows would take too
# long. Entries are never removed one by one: the owner clears the lists, and fills them again.
from libc.stdint cimport int64_t, uint32_t

from engine._kernels.base.arithmetic cimport ensure
from engine._kernels.base.heap cimport Entry, Heap
from engine._kernels.base.memory cimport Usage


cdef struct KeyList:
    const Entry* entries
    Py_ssize_t count


cdef class KeyLists:
    cdef Usage usage
    # A key's word packs its list's start in `entries` (high half) and length. A full list moves to twice the space.
    cdef int64_t* words
    cdef Py_ssize_t word_capacity
    cdef Entry* entries
    cdef Py_ssize_t entries_used, entries_capacity
    cdef Py_ssize_t count   # the entries of all keys
    cdef Heap disordered    # keys whose lists are only partly sorted, with the length of the sorted part

    cdef inline KeyList listing(self, uint32_t key) noexcept nogil:
        ensure(key < self.word_capacity)
        return KeyList(self.entries + (self.words[key] >> 32), self.words[key] & 0x7FFFFFFF)

    # Makes room for the keys from 0 to this one.
    cdef int reserve(self, Py_ssize_t last_key) except -1 nogil
    # Adds an entry to each of these keys' lists. Call `put_in_order` before the lists are read again.
    cdef int add(self, const uint32_t* keys, const Entry* entries, Py_ssize_t count) except -1 nogil
    cdef int append(self, uint32_t key, Entry entry) except -1 nogil
    cdef int put_in_order(self) except -1 nogil
    cdef void clear(self) noexcept nogil


cdef inline Py_ssize_t first_from(KeyList listing, int64_t time) noexcept nogil:
    """Return the index of the first entry at or after `time`, by branchless binary search."""
    cdef const Entry* low = listing.entries
    cdef Py_ssize_t half, count = listing.count
    if count == 0:
        return 0
    while count > 1:
        half = count >> 1
        low += half & -<Py_ssize_t>(low[half - 1].time < time)
        count -= half
    return low - listing.entries + (low.time < time)
