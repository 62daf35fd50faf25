"""Finds each key's row in a lookup table."""
import numpy as np

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from engine._kernels.base.arithmetic cimport CHUNK, END, UNSET
from engine._kernels.base.columns cimport SIGNED, UNSIGNED, Column, Selection, consecutive, load_words, next_chunk
from engine._kernels.keys.cells cimport Cell, encode_column, is_null, slot_hash
from engine._kernels.keys.ledger cimport KeyMap
from engine._kernels.keys.table cimport Table, likely_id


cdef enum:
    # A table of up to this many keys is kept sparse, so that nearly all of them are in their home slots.
    SPARSE_UP_TO = 1 << 15
    PLACES_PER_KEY = 8


@cython.final
cdef class KeyIndex:
    """An index from keys to row numbers. The index is immutable, so threads may share it."""
    cdef KeyMap rows
    cdef readonly int64_t repeated      # the first row that repeats an earlier key, or -1
    # For dense integer keys, this array holds the row of each value from `lowest` on, followed by -1.
    cdef int32_t[::1] by_value
    cdef int64_t lowest

    def __cinit__(self, keys):
        cdef Column column = Column(keys)
        cdef Selection rows = Selection(0, consecutive(), 0)
        cdef Cell[CHUNK] cells
        cdef Py_ssize_t i
        cdef uint32_t entry
        self.rows, self.repeated, self.by_value = KeyMap(), -1, None
        with nogil:
            self.rows.make_room(max(column.length, min(3 * column.length, SPARSE_UP_TO)))
            while self.repeated < 0 and next_chunk(&rows, column.length):
                encode_column(column, rows, True, cells)
                for i in range(rows.count):
                    if not is_null(&cells[i]):
                        entry = self.rows.intern_key(&cells[i], slot_hash(&cells[i], self.rows.salt))
                        if self.rows.words[entry] != UNSET and self.repeated < 0:
                            self.repeated = rows.base + i
                        self.rows.words[entry] = rows.base + i
        self.rows.words[0] = -1
        if column.values.layout in (SIGNED, UNSIGNED) and self.rows.table.count:
            self.list_by_value()

    cdef int list_by_value(self) except -1:
        cdef int64_t highest = UNSET
        cdef Py_ssize_t i, count = self.rows.table.count
        self.lowest = END
        for i in range(1, count + 1):
            self.lowest = min(self.lowest, <int64_t>self.rows.keys[i].low)
            highest = max(highest, <int64_t>self.rows.keys[i].low)
        if <uint64_t>highest - <uint64_t>self.lowest < <uint64_t>(PLACES_PER_KEY * count + CHUNK):
            self.by_value = np.full(highest - self.lowest + 2, -1, np.int32)
            for i in range(1, count + 1):
                self.by_value[<int64_t>self.rows.keys[i].low - self.lowest] = self.rows.words[i]

    def find(self, keys):
        """Return each key's row (-1 if missing), and whether any is missing. `keys` must have the table's type."""
        cdef Column column = Column(keys)
        cdef int32_t[::1] found = np.empty(column.length, np.int32)
        cdef Selection rows = Selection(0, consecutive(), 0)
        cdef bint is_listed = self.by_value is not None and not column.nullable
        cdef int32_t signs = 0
        cdef Py_ssize_t i
        with nogil:
            while next_chunk(&rows, column.length):
                if is_listed:
                    self.find_by_value(column, rows, &found[rows.base])
                else:
                    self.find_by_hash(column, rows, &found[rows.base])
                for i in range(rows.base, rows.base + rows.count):
                    signs |= found[i]
        return np.asarray(found), signs < 0

    cdef void find_by_value(self, Column column, Selection rows, int32_t* found) noexcept nogil:
        cdef int32_t[CHUNK] scratch
        cdef uint8_t[CHUNK] valid
        cdef uint64_t[CHUNK] words
        cdef const int32_t* listed = &self.by_value[0]
        cdef uint64_t lowest = self.lowest, beyond = self.by_value.shape[0] - 1
        cdef Py_ssize_t i
        load_words(&column.values, column.locate(rows, scratch, valid), words)
        for i in range(rows.count):
            found[i] = listed[min(words[i] - lowest, beyond)]

    cdef void find_by_hash(self, Column column, Selection rows, int32_t* found) noexcept nogil:
        """Find the keys in their home slots first, without branching, and then probe for the others."""
        cdef Cell[CHUNK] cells
        cdef uint32_t[CHUNK] hashes
        cdef uint32_t[CHUNK] guesses
        cdef uint16_t[CHUNK] others
        cdef Table table = self.rows.table
        cdef const Cell* keys = self.rows.keys
        cdef const int64_t* words = self.rows.words
        cdef uint64_t salt = self.rows.salt
        cdef Py_ssize_t i, count = 0
        encode_column(column, rows, True, cells)
        for i in range(rows.count):
            hashes[i] = slot_hash(&cells[i], salt)
            guesses[i] = likely_id(&table, hashes[i])
        for i in range(rows.count):
            found[i], others[count] = words[guesses[i]], i
            count += ((keys[guesses[i]].low ^ cells[i].low) | (keys[guesses[i]].high ^ cells[i].high)) != 0
        for i in range(count):
            found[others[i]] = words[self.rows.find(&cells[others[i]], hashes[others[i]])]
