"""Allocates memory for state and for output."""
import pyarrow as pa

from libc.stdint cimport SIZE_MAX, uintptr_t
from libc.stdlib cimport malloc
from libc.string cimport memcpy


cdef extern from "large_blocks.h" nogil:
    void* resize_block "fm_resize"(void* block, size_t old_size, size_t size)
    void free_block "fm_free"(void* block)

cdef object NO_BYTES = pa.allocate_buffer(0)


cdef int out_of_memory() except -1 with gil:
    raise MemoryError()


cdef int refuse(const char* reason) except -1 with gil:
    raise ValueError(reason.decode())


cdef void* resize(Usage* usage, void* block, size_t old_count, size_t count, size_t item) except NULL nogil:
    cdef void* moved = NULL
    if count < SIZE_MAX // 2 // item:
        moved = resize_block(block, old_count * item, count * item)
    if moved == NULL:
        out_of_memory()
    usage.bytes += <int64_t>(count * item) - <int64_t>(old_count * item)
    return moved


cdef void* allocate(Usage* usage, size_t size) except NULL nogil:
    cdef void* block = malloc(size + (size == 0))
    if block == NULL:
        out_of_memory()
    usage.bytes += size
    return block


cdef void* duplicate(Usage* usage, const void* source, size_t size) except NULL nogil:
    return memcpy(allocate(usage, size), source, size)


cdef void release(Usage* usage, void* block, size_t size) noexcept nogil:
    if block != NULL:
        free_block(block)
        usage.bytes -= size


cdef class Spool:
    """A growable byte buffer that becomes an Arrow buffer without a copy."""

    cdef int grow(self, Py_ssize_t extra) except -1 nogil:
        cdef Py_ssize_t capacity = max(self.size + extra, 2 * self.capacity, 512)
        if 64 * capacity > self.last_size:
            capacity = max(capacity, self.last_size + self.last_size // 16)
        with gil:
            if self.buffer is None:
                self.buffer = pa.allocate_buffer(capacity, resizable=True)
            else:
                self.buffer.resize(capacity)
            self.data = <char*><uintptr_t>self.buffer.address
        self.capacity = capacity

    cdef object take(self):
        """Return the contents as an Arrow buffer, and leave the spool empty."""
        if self.size == 0:
            return NO_BYTES
        taken = self.buffer
        taken.resize(self.size, shrink_to_fit=self.capacity - self.size > self.size // 4)
        self.last_size = self.size
        self.buffer, self.data, self.size, self.capacity = None, NULL, 0, 0
        return taken
