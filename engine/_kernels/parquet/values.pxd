# Decodes the values of a data page, which leave out the nulls. Each call decodes at most CHUNK of them.
#
# A number is a word of 4 or 8 bytes, and a boolean is the word 0 or 1. A byte array is a slice, as in `Strings`.
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.interning cimport Strings
from engine._kernels.parquet.encodings cimport Deltas, Runs
from engine._kernels.parquet.pages cimport Page
from engine._kernels.parquet.thrift cimport Bytes


cdef class ValueDecoder:
    cdef int64_t physical_type
    cdef size_t item            # the bytes of a word
    cdef Usage usage
    cdef bint has_dictionary
    cdef Strings dictionary     # for numbers, `base` is the array of words, and there are no slices
    cdef int64_t encoding       # RLE_DICTIONARY for either name of that encoding, and RLE for any booleans
    cdef Bytes source
    cdef const uint8_t* base    # the start of the page's values
    cdef Runs runs
    cdef Deltas deltas, prefixes
    cdef size_t stream_size     # BYTE_STREAM_SPLIT has a stream for each byte of a word
    cdef uint8_t* joined        # the values that DELTA_BYTE_ARRAY last gave
    cdef size_t joined_capacity
    cdef uint64_t previous      # the last of them

    cdef void forget_dictionary(self) noexcept nogil
    cdef int set_dictionary(self, const Page* page) except -1 nogil
    cdef int begin(self, const Page* page) except -1 nogil
    cdef int read_numbers(self, void* out, Py_ssize_t count) except -1 nogil
    # Fills `slices` and describes them in `strings`, which is valid until the next call.
    cdef int read_strings(self, uint64_t* slices, Py_ssize_t count, Strings* strings) except -1 nogil
    # Writes `ids[index]` for each value of a page of dictionary indices.
    cdef int read_ids(self, const uint32_t* ids, uint32_t* out, Py_ssize_t count) except -1 nogil

    cdef int join_prefixes(self, uint64_t* slices, Strings* strings) except -1 nogil
