# State is allocated against a Usage, so that its size is known. Output is spooled into Arrow's memory.
from libc.stdint cimport int64_t

from engine._kernels.base.arithmetic cimport unlikely


cdef struct Usage:
    int64_t bytes


# Raises MemoryError and leaves `block` valid on failure. New items are zero.
cdef void* resize(Usage* usage, void* block, size_t old_count, size_t count, size_t item) except NULL nogil
# Unlike `resize`, it leaves the bytes as they are.
cdef void* allocate(Usage* usage, size_t size) except NULL nogil
cdef void* duplicate(Usage* usage, const void* source, size_t size) except NULL nogil
cdef void release(Usage* usage, void* block, size_t size) noexcept nogil

# Raises ValueError: a snapshot holds something that no run can have left.
cdef int refuse(const char* reason) except -1 nogil


cdef class Spool:
    cdef object buffer
    cdef char* data
    cdef Py_ssize_t size
    cdef Py_ssize_t capacity
    cdef Py_ssize_t last_size   # the next run is likely as long, and growing in steps would copy it

    cdef int grow(self, Py_ssize_t extra) except -1 nogil

    cdef inline char* claim(self, Py_ssize_t size) except NULL nogil:
        """Append `size` bytes for the caller to fill. The 16 bytes after them may be scribbled on."""
        if unlikely(self.size + size + 16 > self.capacity):
            self.grow(size + 16)
        self.size += size
        return self.data + self.size - size

    cdef inline int repeat(self, int64_t word, Py_ssize_t count) except -1 nogil:
        cdef int64_t* words = <int64_t*>self.claim(8 * count)
        cdef Py_ssize_t i
        for i in range(count):
            words[i] = word
        return 0

    cdef object take(self)
