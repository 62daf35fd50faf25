# An interner gives each distinct string a dense id that stays the same from batch to batch. Its strings form an Arrow
# dictionary that is only appended to, so a column of ids is an ordinary dictionary array.
#
# The dictionary is a slice that hides one entry before its first: a mark of this process, and the interner's own
# number, its *generation*. That is how a kernel recognises such a column, wherever the array has been in between.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

from engine._kernels.base.arithmetic cimport load_word
from engine._kernels.base.columns cimport OFFSETS, Buffers, Column
from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.cells cimport Cell, process_salt
from engine._kernels.keys.table cimport Table


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_rwlock_t:
        pass


cdef enum:
    HIDDEN_BYTES = 16


# Each string is a *slice* of `base`: a word with its offset in the high half and its length in the low half.
cdef struct Strings:
    const uint8_t* base
    size_t size                 # the bytes at `base` that may be read
    const uint64_t* slices
    Py_ssize_t count


cdef class Interner:
    cdef pthread_rwlock_t lock  # A thread that holds the GIL never waits for it, since growing needs the GIL.
    cdef Usage usage
    cdef Table table            # from a string to its id + 1, which is its place counting the hidden entry
    cdef Cell* keys             # by that place; long cells point into `data`
    cdef object type, offsets_buffer, data_buffer
    cdef bint has_large_offsets
    cdef uint8_t* offsets
    cdef uint8_t* data
    cdef size_t capacity
    cdef readonly size_t size
    cdef public int64_t rows    # how many rows have used it, which the caller counts

    # Writes each string's id, and returns a length of the dictionary that covers them all. Any thread may call it.
    cdef Py_ssize_t intern(self, Strings strings, uint32_t* ids) except -1 nogil
    cdef Py_ssize_t find_known(self, Strings strings, uint32_t* places) noexcept nogil
    cdef int add_unknown(self, Strings strings, uint32_t* places) except -1 nogil
    cdef uint32_t add(self, Cell key, uint32_t hashed) except 0 nogil
    cdef int grow_entries(self) except -1 nogil
    cdef int grow_data(self, size_t extra) except -1 nogil
    cdef int64_t offset(self, size_t place) noexcept nogil
    cdef void end_entry(self, size_t place) noexcept nogil
    # Returns the first `count` strings as an Arrow array.
    cdef object dictionary(self, Py_ssize_t count)


cdef inline uint64_t as_ascii(uint64_t word) noexcept nogil:
    """Keep the hidden entry valid text, since another library may check a whole buffer."""
    return word & 0x7F7F7F7F7F7F7F7FULL


cdef inline uint64_t generation_of(Column column) noexcept nogil:
    """Return the generation of a column of interned ids, or 0 for any other column."""
    cdef const Buffers* text = &column.values
    cdef int64_t start, stop
    if not column.encoded or text.layout != OFFSETS or text.offset != 1 or text.validity != NULL or text.all_null:
        return 0
    if text.width == 4:
        start, stop = (<const int32_t*>text.values)[0], (<const int32_t*>text.values)[1]
    else:
        start, stop = (<const int64_t*>text.values)[0], (<const int64_t*>text.values)[1]
    if start != 0 or stop != HIDDEN_BYTES or load_word(text.data[0]) != as_ascii(process_salt()):
        return 0
    return load_word(text.data[0] + 8)
