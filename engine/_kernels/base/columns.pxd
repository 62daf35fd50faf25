# Reads Arrow arrays in place through the C data interface.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from engine._kernels.base.arithmetic cimport CHUNK


cdef enum Layout:
    SIGNED
    UNSIGNED
    REAL
    BITS
    # The layouts above are read as 64-bit words, and those below as byte strings.
    FIXED
    OFFSETS
    VIEWS
    # Only the validity of this layout can be read.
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


# A selection is up to CHUNK rows of a batch. Its row i is at position `base + rows[i]`.
cdef struct Selection:
    int64_t base
    const int32_t* rows
    Py_ssize_t count


# Returns the shared array 0, 1, 2... A selection whose `rows` is this array is a contiguous range.
cdef const int32_t* consecutive() noexcept nogil


cdef inline bint next_chunk(Selection* rows, int64_t stop) noexcept nogil:
    """Move a contiguous selection to the next rows before `stop`, at most CHUNK. Return False if none are left."""
    rows.base += rows.count
    rows.count = min(CHUNK, stop - rows.base)
    return rows.count > 0


cdef inline Selection part_of(Selection whole, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    if whole.rows == consecutive():
        whole.base += start
    else:
        whole.rows += start
    whole.count = stop - start
    return whole


cdef class Column:
    cdef object owner           # keeps every pointer below alive
    cdef Buffers values         # the dictionary's buffers, if the column is encoded
    cdef Buffers codes
    cdef bint encoded
    cdef bint nullable
    cdef readonly int64_t length

    # Returns the rows' positions in `values`, using `scratch` for dictionary codes. Fills `valid` if nullable.
    cdef Selection locate(self, Selection rows, int32_t* scratch, uint8_t* valid) noexcept nogil


cdef inline const int64_t* ticks_of(Column column) noexcept nogil:
    """Return the values of an int64 column that has no nulls and no dictionary."""
    return <const int64_t*>column.values.values + column.values.offset


# Loads each value as 64 bits. Integers are widened, and floats become the bits of a double.
cdef void load_words(const Buffers* buffers, Selection positions, uint64_t* words) noexcept nogil
