# Arrow arrays, read in place through the C data interface.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t


cdef enum Layout:
    SIGNED
    UNSIGNED
    REAL
    BITS
    # The layouts above are read as 64-bit words, those below as runs of bytes.
    FIXED
    OFFSETS
    VIEWS
    # Only validity can be read.
    OPAQUE


cdef struct Buffers:
    Layout layout
    int width                   # bytes per value, or per offset
    int64_t offset
    int64_t length
    const uint8_t* validity     # NULL when no value is null
    const uint8_t* values
    const uint8_t** data        # the character buffers of OFFSETS (one) and VIEWS
    bint all_null


# Up to CHUNK rows of a batch: row i is `base + rows[i]`.
cdef struct Selection:
    int64_t base
    const int32_t* rows
    Py_ssize_t count


cdef const int32_t* consecutive() noexcept nogil


cdef inline Selection part_of(Selection whole, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    if whole.rows == consecutive():
        whole.base += start
    else:
        whole.rows += start
    whole.count = stop - start
    return whole


cdef class Column:
    cdef object owner           # keeps every pointer below alive
    cdef Buffers values         # of the dictionary, when there is one
    cdef Buffers codes
    cdef bint encoded
    cdef bint nullable
    cdef readonly int64_t length

    # Gives the rows' positions in `values`, using `scratch` if they must be looked up. Fills `valid` if nullable.
    cdef Selection locate(self, Selection rows, int32_t* scratch, uint8_t* valid) noexcept nogil


# Integers are widened to 64 bits, and floats to the bits of a double.
cdef void load_words(const Buffers* buffers, Selection positions, uint64_t* words) noexcept nogil
