"""Keeps a record for each key, for operators that take rows in order of time."""
cimport cython
from libc.string cimport memcpy, memset

from engine._kernels.base.arithmetic cimport CHUNK, UNSET, earlier, likely, prefetch, prefetch_both_ends
from engine._kernels.base.memory cimport release, resize
from engine._kernels.keys.cells cimport Cell, CellWriter, same, slot_hash
from engine._kernels.keys.table cimport likelier_id, prefetch_slots


cdef enum:
    SMALL_BYTES_A_ROW = 256


@cython.final
cdef class KeyRecords:
    def __cinit__(self, sizes, Py_ssize_t stride):
        """`sizes` are those of the key's columns, as for `CellWriter`, and `stride` is the words in a record."""
        self.sizes, self.stride, self.last_check = list(sizes), stride, UNSET
        self.keys, self.encoder = KeyMap(), KeyEncoder(len(self.sizes))
        self.reserve(2)

    def __dealloc__(self):
        release(&self.usage, self.words, 0)

    cdef int reserve(self, Py_ssize_t capacity) except -1 nogil:
        self.words = <uint64_t*>resize(&self.usage, self.words, self.capacity, capacity, 8 * self.stride)
        self.capacity = capacity

    cdef int find(self, Selection rows, uint32_t* ids, bint reads_records) except -1 nogil:
        cdef Cell[CHUNK] cells
        cdef uint32_t[CHUNK] hashes
        cdef uint64_t salt = self.keys.salt
        cdef Py_ssize_t i
        self.encoder.encode(rows, cells)
        self.rows += rows.count
        for i in range(rows.count):
            hashes[i] = slot_hash(&cells[i], salt)
            prefetch_slots(&self.keys.table, hashes[i])
        for i in range(rows.count):
            ids[i] = likelier_id(&self.keys.table, hashes[i])
            prefetch(&self.keys.keys[ids[i]])
            if reads_records:
                prefetch_both_ends(self.record(ids[i]), 8 * self.stride)
        for i in range(rows.count):
            if likely(ids[i] and same(&self.keys.keys[ids[i]], &cells[i])):
                continue
            # The room comes first, so that every key has a record even if memory runs out.
            if self.count() + 1 == self.capacity:
                self.reserve(2 * self.capacity)
            ids[i] = self.keys.intern_key(&cells[i], hashes[i])

    cdef bint is_removal_due(self, int64_t now, int64_t span, int64_t latest, int64_t state_bytes) noexcept nogil:
        # A key that survives has had a row within the last span, so two removals a span cost O(1) for each row.
        if self.count() == 0 or earlier(now, span // 2) <= self.last_check:
            return False
        cdef int64_t rows = self.rows
        self.last_check, self.rows = now, 0
        # A state that is small beside the rows of one period mostly holds keys that would soon be added again.
        return latest < earlier(now, span) or state_bytes > SMALL_BYTES_A_ROW * rows

    cdef int remove_before(self, int64_t time) except -1 nogil:
        cdef Py_ssize_t key, kept = 0, count = self.count()
        for key in range(1, count + 1):
            self.keys.words[key] = <int64_t>self.record(key)[0] >= time
            if self.keys.words[key]:
                kept += 1
                if kept != key:
                    memcpy(self.record(kept), self.record(key), 8 * self.stride)
        memset(self.words + (kept + 1) * self.stride, 0, 8 * self.stride * (count - kept))
        self.keys.remove_up_to(0)
        if self.capacity > 8 * kept + 64:
            self.reserve(2 * kept + 2)

    cdef list written(self, const uint32_t[::1] ids):
        cdef CellWriter writer = CellWriter(self.sizes)
        cdef Py_ssize_t first
        for first in range(0, ids.shape[0], CHUNK):
            writer.write(self.keys.keys, &ids[first], min(CHUNK, ids.shape[0] - first))
        return writer.take()
