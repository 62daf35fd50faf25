# Every allocation of state is counted in a `Usage`. Output is appended to a `Spool`, which uses Arrow's memory.
from libc.stdint cimport int64_t

from engine._kernels.base.arithmetic cimport unlikely


cdef struct Usage:
    int64_t bytes


# Reallocates an array and zeroes the new items. On failure it raises MemoryError and leaves `block` valid.
cdef void* resize(Usage* usage, void* block, size_t old_count, size_t count, size_t item) except NULL nogil
# Allocates uninitialized memory.
cdef void* allocate(Usage* usage, size_t size) except NULL nogil
cdef void* duplicate(Usage* usage, const void* source, size_t size) except NULL nogil
cdef void release(Usage* usage, void* block, size_t size) noexcept nogil

# Raises ValueError from code that does not hold the GIL, for a corrupt snapshot or an exceeded hard limit.
cdef int refuse(const char* reason) except -1 with gil


cdef class Spool:
    cdef object buffer
    cdef char* data
    cdef Py_ssize_t size
    cdef Py_ssize_t capacity
    cdef Py_ssize_t last_size   # the size last taken; the next is likely similar, and regrowing would copy it

    cdef int grow(self, Py_ssize_t extra) except -1 nogil

    cdef inline char* claim(self, Py_ssize_t size) except NULL nogil:
        """Append `size` bytes and return them for the caller to fill. It may also overwrite the next 16 bytes."""
        if unlikely(self.size + size + 16 > self.capacity):
            self.grow(size + 16)
        self.size += size
        return self.data + self.size - size

    cdef inline int repeat(self, int64_t word, Py_ssize_t count) except -1 nogil:
        cdef int64_t* words = <int64_t*>self.claim(8 * count)
        cdef Py_ssize_t i
        for i in range(count):
            words[i] = word

    cdef object take(self)
