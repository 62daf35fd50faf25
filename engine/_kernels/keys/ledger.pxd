# A map from cells to words, in the order of their coming. Ids count from 1, and last until the next `forget_up_to`.
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport UNSET, unlikely
from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.cells cimport Cell, CellWriter, bytes_of, is_long, length_of
from engine._kernels.keys.table cimport Table, fill_slot, find_slot


cdef class Ledger:
    cdef Usage usage
    cdef uint64_t salt
    cdef Table table
    cdef Cell* keys
    cdef int64_t* words
    cdef Py_ssize_t capacity
    cdef uint8_t* text              # the bytes of the long keys, end to end in their order
    cdef size_t text_size, text_capacity
    # What the last sweep left.
    cdef Py_ssize_t survivors
    cdef int64_t highest_survivor

    cdef inline uint32_t find(self, const Cell* key, uint32_t hashed) noexcept nogil:
        """0 for a key that is not there."""
        return <uint32_t>find_slot(&self.table, self.keys, key, hashed)[0]

    cdef inline uint32_t enter(self, const Cell* key, uint32_t hashed) except 0 nogil:
        """A key that is new has the word UNSET."""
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
        return 0

    cdef int move_text(self, size_t capacity) except -1 nogil
    cdef int make_room(self, Py_ssize_t count) except -1 nogil
    cdef int shrink(self, Py_ssize_t kept) except -1 nogil
    cdef int forget_up_to(self, int64_t word) except -1 nogil
    # `forget_up_to`, only so often that it costs a constant for each key. Callers pass over what it has left.
    cdef int tidy(self, int64_t word) except -1 nogil
    # Writes the keys whose words are above this one, and gives their words.
    cdef object write(self, CellWriter keys, int64_t word)
