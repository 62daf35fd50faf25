from libc.stdint cimport int64_t, uint8_t

from engine._kernels.base.memory cimport Usage
from engine._kernels.parquet.footer cimport ColumnChunk
from engine._kernels.parquet.thrift cimport Bytes


# A page, decompressed. A dictionary's bytes stay valid for the whole column chunk, and others until the next page.
cdef struct Page:
    bint is_dictionary
    int64_t encoding
    int64_t count       # entries of a dictionary, or rows, nulls included; from 0 to INT32_MAX
    Bytes levels        # a bit for each row that says whether it has a value, if the column is nullable
    Bytes values


cdef class PageReader:
    cdef object file, decompress
    cdef int descriptor         # -1 if the file must be read through Python
    cdef int64_t codec, least_read
    cdef bint nullable
    cdef int64_t position, stop     # in the file: the next byte to take, and the end of the column chunk
    cdef Usage usage
    cdef uint8_t* buffer
    cdef size_t capacity
    cdef Bytes buffered         # the bytes from `position` on that have been read
    cdef object page_owner, dictionary_owner
    cdef uint8_t* dictionary_copy

    cdef int begin(self, file, int descriptor, int64_t least_read, ColumnChunk chunk, decompress) except -1
    # Reads the next dictionary page or data page. The end of the column chunk is an error.
    cdef int next(self, Page* page) except -1 nogil

    cdef int fill(self, int64_t size) except -1 nogil
    cdef int read(self, uint8_t* target, int64_t start, int64_t size) except -1 nogil
    cdef int read_through_python(self, uint8_t* target, int64_t start, int64_t size) except -1 with gil
    cdef Bytes advance(self, size_t size) noexcept nogil
    cdef int expand(self, Bytes* body, int64_t size, bint is_dictionary) except -1 nogil
    cdef int call_codec(self, Bytes* body, int64_t size, bint is_dictionary) except -1 with gil
