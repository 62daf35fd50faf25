# `KeyMap` maps cells to 64-bit words, in insertion order. Ids count from 1, and `remove_up_to` reassigns them.
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport UNSET, unlikely
from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.cells cimport Cell, CellWriter, bytes_of, is_long, length_of
from engine._kernels.keys.table cimport Table, fill_slot, find_slot


cdef class KeyMap:
    cdef Usage usage
    cdef uint64_t salt
    cdef Table table
    cdef Cell* keys
    cdef int64_t* words
    cdef Py_ssize_t capacity
    cdef uint8_t* text              # the bytes of the long keys, concatenated in id order
    cdef size_t text_size, text_capacity
    # The last `remove_up_to` left this many keys, and this was their highest word.
    cdef Py_ssize_t survivors
    cdef int64_t highest_survivor

    cdef inline uint32_t find(self, const Cell* key, uint32_t hashed) noexcept nogil:
        """Return the key's id, or 0 if it is absent."""
        return <uint32_t>find_slot(&self.table, self.keys, key, hashed)[0]

    cdef inline uint32_t intern_key(self, const Cell* key, uint32_t hashed) except 0 nogil:
        """Return the key's id. A new key is added with the word UNSET."""
        if unlikely(self.table.count == self.table.room):
            self.make_room(self.table.room + 1)
        cdef uint64_t* slot = find_slot(&self.table, self.keys, key, hashed)
        if slot[0] == 0:
            self.keys[self.table.count + 1] = key[0]
            if is_long(key):
                self.keep_text(&self.keys[self.table.count + 1])
            self.words[self.table.count + 1] = UNSET
            fill_slot(&self.table, slot, hashed, self.table.count + 1)
        return <uint32_t>slot[0]

    cdef inline int keep_text(self, Cell* key) except -1 nogil:
        if unlikely(self.text_size + length_of(key) > self.text_capacity):
            self.move_text(2 * (self.text_size + length_of(key)))
        key.low = <uint64_t>memcpy(self.text + self.text_size, bytes_of(key), length_of(key))
        self.text_size += length_of(key)

    cdef int move_text(self, size_t capacity) except -1 nogil
    cdef int make_room(self, Py_ssize_t count) except -1 nogil
    cdef int shrink(self, Py_ssize_t kept) except -1 nogil
    # Removes the keys whose words are at or below `word`.
    cdef int remove_up_to(self, int64_t word) except -1 nogil
    # Calls `remove_up_to` rarely enough to cost O(1) per key, so callers must skip expired keys that remain.
    cdef int remove_lazily(self, int64_t word) except -1 nogil
    # Removes the keys whose words are at or below `word`, writes the other keys, and returns their words.
    cdef object write(self, CellWriter keys, int64_t word)
