"""Allocates, saves and loads the per-partition records of estimating strategies."""
import numpy as np
import pyarrow as pa

from libc.string cimport memcpy

from engine._kernels.base.memory cimport refuse, release, resize

cdef object SAVED_TYPE = pa.large_list(pa.int64())


cdef class Estimator(Generator):
    def __dealloc__(self):
        release(&self.usage, self.records, 0)

    cdef int reserve(self, Py_ssize_t partitions) except -1 nogil:
        if partitions > self.capacity:
            self.records = <char*>resize(&self.usage, self.records, self.capacity, partitions, self.record_size)
            self.capacity = partitions

    cdef int write(self, const void* record, Spool words) except -1:
        memcpy(words.claim(self.record_size), record, self.record_size)

    cdef int read(self, void* record, const int64_t* words, Py_ssize_t count) except -1:
        if 8 * count != self.record_size or not self.check(words):
            refuse("a partition's estimate of its delay is damaged")
        memcpy(record, words, self.record_size)

    cdef bint check(self, const void* record) noexcept:
        return False

    def save(self, Py_ssize_t partitions):
        cdef int64_t[::1] offsets = np.zeros(partitions + 1, np.int64)
        cdef Spool words = Spool()
        cdef Py_ssize_t number
        self.reserve(partitions)
        for number in range(partitions):
            self.write(self.records + number * self.record_size, words)
            offsets[number + 1] = words.size // 8
        values = pa.Array.from_buffers(pa.int64(), offsets[partitions], [None, words.take()])
        return pa.LargeListArray.from_arrays(np.asarray(offsets), values)

    def load(self, saved):
        if not isinstance(saved, pa.Array) or saved.type != SAVED_TYPE or saved.null_count or saved.values.null_count:
            raise ValueError("the strategy's state is missing")
        saved.validate(full=True)
        if len(saved) == 0:
            return
        cdef const int64_t[::1] offsets = np.array(saved.offsets)
        cdef const int64_t[::1] words = np.append(saved.values, 0)
        cdef Py_ssize_t number
        self.reserve(len(saved))
        for number in range(len(saved)):
            self.read(
                self.records + number * self.record_size, &words[offsets[number]], offsets[number + 1] - offsets[number]
            )
