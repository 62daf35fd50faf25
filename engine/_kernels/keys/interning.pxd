# An interner gives each distinct string a dense id that stays the same from batch to batch. Its strings form an Arrow
# dictionary that is only appended to, so a column of ids is an ordinary dictionary array.
#
# The dictionary is a slice that hides one entry before its first: a mark of this process, and the interner's own
# number, its *generation*. That is how a kernel recognises such a column, wherever the array has been in between.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from engine._kernels.base.arithmetic cimport load_word, prefetch_both_ends
from engine._kernels.base.columns cimport OFFSETS, Buffers, Column
from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.cells cimport process_salt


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
    # The hash table has 2**bits slots, and at most half are used. A string's home is the high `bits` of its hash. Its
    # slot has the other bits of the hash above its *place*, which is its id + 1. Lookups wait for memory, so the table
    # is a quarter of the size of a `Table` with its cells.
    cdef uint32_t* slots
    cdef uint32_t bits
    cdef readonly uint32_t count
    cdef object type, offsets_buffer, data_buffer
    cdef bint has_large_offsets
    cdef uint8_t* offsets
    cdef uint8_t* data
    cdef size_t capacity
    cdef readonly size_t size
    cdef public int64_t rows    # how many rows have used it, which the caller counts

    # Writes each string's id, and returns a length of the dictionary that covers them all. Any thread may call it.
    cdef Py_ssize_t intern(self, Strings strings, uint32_t* ids) except -1 nogil
    # Returns the first `count` strings as an Arrow array.
    cdef object dictionary(self, Py_ssize_t count)


# Writes the high `bits` of each row's `stable_hash`, for a column that has a generation. It hashes each entry once.
cdef int hash_interned(Column column, int bits, uint16_t* out) except -1 nogil


cdef inline uint64_t as_ascii(uint64_t word) noexcept nogil:
    """Keep the hidden entry valid text, since another library may check a whole buffer."""
    return word & 0x7F7F7F7F7F7F7F7FULL


cdef inline int64_t offset_in(const uint8_t* offsets, bint are_large, size_t place) noexcept nogil:
    return (<const int64_t*>offsets)[place] if are_large else (<const int32_t*>offsets)[place]


cdef inline void prefetch_entry(Column column, size_t place) noexcept nogil:
    """Prefetch the string at a place of the dictionary of a column that has a generation."""
    cdef const Buffers* text = &column.values
    cdef int64_t start = offset_in(text.values, text.width == 8, place)
    prefetch_both_ends(text.data[0] + start, offset_in(text.values, text.width == 8, place + 1) - start)


cdef inline uint64_t generation_of(Column column) noexcept nogil:
    """Return the generation of a column of interned ids, or 0 for any other column."""
    cdef const Buffers* text = &column.values
    if not column.encoded or text.layout != OFFSETS or text.offset != 1 or text.validity != NULL or text.all_null:
        return 0
    if offset_in(text.values, text.width == 8, 0) != 0 or offset_in(text.values, text.width == 8, 1) != HIDDEN_BYTES:
        return 0
    return load_word(text.data[0] + 8) if load_word(text.data[0]) == as_ascii(process_salt()) else 0
