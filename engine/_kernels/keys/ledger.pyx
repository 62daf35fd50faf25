"""Maps cells to words, and uses that map to number distinct rows."""
import numpy as np

cimport cython
from libc.stdint cimport INT32_MAX, int32_t
from libc.string cimport memmove, memset

from engine._kernels.base.arithmetic cimport CHUNK, LOOKAHEAD
from engine._kernels.base.columns cimport Column, Selection, consecutive, next_chunk
from engine._kernels.base.memory cimport allocate, duplicate, refuse, release, resize
from engine._kernels.keys.cells cimport KeyEncoder, process_salt, slot_hash
from engine._kernels.keys.table cimport free_table, grow_table, larger_table, prefetch_slot, table_bytes


@cython.final
cdef class KeyMap:
    def __cinit__(self):
        self.salt, self.highest_survivor = process_salt(), UNSET
        self.make_room(1)

    def __dealloc__(self):
        release(&self.usage, self.text, 0)
        release(&self.usage, self.keys, 0)
        release(&self.usage, self.words, 0)
        free_table(&self.usage, &self.table)

    cdef int move_text(self, size_t capacity) except -1 nogil:
        cdef uint8_t* moved = <uint8_t*>allocate(&self.usage, capacity)
        cdef Py_ssize_t i
        if self.text_size:
            memcpy(moved, self.text, self.text_size)
        for i in range(1, self.table.count + 1):
            self.keys[i].low += <uint64_t>moved - <uint64_t>self.text if is_long(&self.keys[i]) else 0
        release(&self.usage, self.text, self.text_capacity)
        self.text, self.text_capacity = moved, capacity

    cdef int make_room(self, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t capacity
        if count > INT32_MAX // 2:
            refuse("one thread holds more than a billion keys")
        while self.table.room < count:
            capacity = larger_table(&self.table).room + 1
            if capacity > self.capacity:
                self.keys = <Cell*>resize(&self.usage, self.keys, self.capacity, capacity, sizeof(Cell))
                self.words = <int64_t*>resize(&self.usage, self.words, self.capacity, capacity, 8)
                self.capacity = capacity
            grow_table(&self.usage, &self.table)

    cdef int remove_up_to(self, int64_t word) except -1 nogil:
        cdef uint32_t[CHUNK] hashes
        cdef Py_ssize_t i, first, count, kept = 0
        cdef uint64_t* slot
        cdef Cell* key
        self.highest_survivor, self.text_size = UNSET, 0
        for i in range(1, self.table.count + 1):
            if self.words[i] > word:
                kept += 1
                self.keys[kept], self.words[kept] = self.keys[i], self.words[i]
                self.highest_survivor, key = max(self.highest_survivor, self.words[i]), &self.keys[kept]
                if is_long(key):
                    key.low = <uint64_t>memmove(self.text + self.text_size, bytes_of(key), length_of(key))
                    self.text_size += length_of(key)
        self.survivors = kept
        if kept == self.table.count:
            return 0
        if self.table.room > 8 * kept + 64:
            self.shrink(kept)
        else:
            memset(self.table.slots, 0, table_bytes(&self.table))
            self.table.count = 0
        for first from 1 <= first <= kept by CHUNK:
            count = min(CHUNK, kept + 1 - first)
            for i in range(count):
                hashes[i] = slot_hash(&self.keys[first + i], self.salt)
            for i in range(count):
                prefetch_slot(&self.table, hashes[min(i + LOOKAHEAD, count - 1)])
                slot = find_slot(&self.table, self.keys, &self.keys[first + i], hashes[i])
                fill_slot(&self.table, slot, hashes[i], first + i)
        return self.move_text(2 * self.text_size) if self.text_capacity > 8 * self.text_size else 0

    cdef int shrink(self, Py_ssize_t kept) except -1 nogil:
        """Shrink the arrays to their first `kept` keys, and replace the hash table with a smaller, empty one."""
        cdef Py_ssize_t capacity = kept + 1
        cdef Cell* keys = self.keys
        cdef int64_t* words = self.words
        self.table.count = 0
        self.keys = <Cell*>duplicate(&self.usage, keys, capacity * sizeof(Cell))
        release(&self.usage, keys, self.capacity * sizeof(Cell))
        self.words = <int64_t*>duplicate(&self.usage, words, capacity * 8)
        release(&self.usage, words, self.capacity * 8)
        self.capacity = capacity
        free_table(&self.usage, &self.table)
        return self.make_room(2 * kept + 1)

    cdef int remove_lazily(self, int64_t word) except -1 nogil:
        if self.table.count and (word >= self.highest_survivor or self.table.count > 2 * self.survivors + 64):
            self.remove_up_to(word)

    cdef object write(self, CellWriter keys, int64_t word):
        self.remove_up_to(word)
        cdef Py_ssize_t i, count = self.table.count
        cdef int64_t[::1] words = np.empty(count, np.int64)
        for i in range(count):
            words[i] = self.words[i + 1]
        for i in range(0, count, CHUNK):
            keys.write(self.keys + 1 + i, NULL, min(CHUNK, count - i))
        return np.asarray(words)


def number_rows(columns):
    """Return a number for each row, from 0 in order of first appearance. Equal rows get the same number."""
    cdef Py_ssize_t i, total = len(columns[0])
    cdef int32_t[::1] numbers = np.empty(total, np.int32)
    cdef KeyMap key_map = KeyMap()
    cdef KeyEncoder encoder = KeyEncoder(len(columns))
    cdef Selection rows = Selection(0, consecutive(), 0)
    cdef Cell[CHUNK] cells
    encoder.bind(tuple([Column(column) for column in columns]))
    with nogil:
        while next_chunk(&rows, total):
            encoder.encode(rows, cells)
            for i in range(rows.count):
                numbers[rows.base + i] = key_map.intern_key(&cells[i], slot_hash(&cells[i], key_map.salt)) - 1
    return np.asarray(numbers)
