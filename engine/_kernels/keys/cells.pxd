# A cell is any value, or any tuple of key values, in 16 bytes. Equal values give equal cells whatever
# their Arrow layout, so tables compare two words and never look at types.
#
#   short (to 15 bytes)   the bytes, zero-padded; the last byte is their length + 1
#   null                  zeros; the last byte is 17
#   long                  low: a pointer to the bytes; high: bit 63, 31 bits of length, 32 bits of salted hash
#
# A number is its 8 bytes. `high` is never 0, so a zeroed cell means "empty". A long cell borrows its
# bytes from the batch until `copy_cell` copies them.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memset

from engine._kernels.base.arithmetic cimport CHUNK, fold, likely, load_word
from engine._kernels.base.columns cimport Column, Selection
from engine._kernels.base.memory cimport Usage, duplicate, release


cdef extern from "machine.h":
    # For each length up to 15, these masks select the used bytes of the first word and of the second.
    const uint64_t LOW_MASKS "fm_low_masks"[16]
    const uint64_t HIGH_MASKS "fm_high_masks"[16]


cdef struct Cell:
    uint64_t low
    uint64_t high


cdef inline Cell word_cell(uint64_t word) noexcept nogil:
    return Cell(word, 9ULL << 56)


cdef inline Cell short_cell(const uint8_t* data, size_t length) noexcept nogil:
    """Make a cell from up to 15 bytes. 16 bytes at `data` must be readable."""
    return Cell(load_word(data) & LOW_MASKS[length], load_word(data + 8) & HIGH_MASKS[length] | (length + 1) << 56)


cdef Cell text_cell(const uint8_t* data, size_t length) noexcept nogil


cdef inline Cell null_cell() noexcept nogil:
    return Cell(0, 17ULL << 56)


cdef inline bint is_null(const Cell* cell) noexcept nogil:
    return cell.high == 17ULL << 56


cdef inline bint is_long(const Cell* cell) noexcept nogil:
    return cell.high >> 63


cdef inline size_t length_of(const Cell* cell) noexcept nogil:
    return cell.high >> 32 & 0x7FFFFFFFULL if is_long(cell) else (cell.high >> 56) - 1


cdef inline const uint8_t* bytes_of(const Cell* cell) noexcept nogil:
    return <const uint8_t*>cell.low if is_long(cell) else <const uint8_t*>cell


cdef inline bint same(const Cell* a, const Cell* b) noexcept nogil:
    if a.high != b.high:
        return False
    if likely(a.low == b.low):
        return True
    return is_long(a) and memcmp(<const void*>a.low, <const void*>b.low, length_of(a)) == 0


cdef inline uint32_t slot_hash(const Cell* cell, uint64_t salt) noexcept nogil:
    cdef uint64_t low = 0 if is_long(cell) else cell.low
    return fold(low ^ salt, cell.high ^ 0x2D358DCCAA6C78A5ULL) * 0x9E3779B97F4A7C15ULL >> 32


cdef inline uint64_t scramble(uint64_t word) noexcept nogil:
    """Mix a word reversibly, so that every output bit depends on every input bit."""
    word = (word ^ word >> 32) * 0xD6E8FEB86659FD93ULL
    word = (word ^ word >> 32) * 0xD6E8FEB86659FD93ULL
    return word ^ word >> 32


cdef inline uint64_t stable_hash(const Cell* cell) noexcept nogil:
    """Return a 64-bit hash that is the same in every process. Snapshots depend on its values.

    Each step is reversible, so no value of one word can cancel the contribution of the others.
    """
    if not is_long(cell):
        return scramble(cell.low + scramble(cell.high))
    cdef const uint8_t* data = bytes_of(cell)
    cdef const uint8_t* last = data + length_of(cell) - 8
    cdef uint64_t state = scramble(length_of(cell))
    while data < last:
        state = scramble(state + load_word(data))
        data += 8
    return scramble(state + load_word(last))


cdef inline Cell long_cell(const uint8_t* data, size_t length, uint64_t salt) noexcept nogil:
    """Make a cell that points to 16 bytes or more. Every factor is salted, and the products are independent."""
    cdef const uint8_t* at = data
    cdef const uint8_t* last = data + length - 16
    cdef uint64_t total = 0, other = salt * 0xD6E8FEB86659FD93ULL
    while at < last:
        total += fold(load_word(at) ^ salt, load_word(at + 8) ^ other)
        salt, other, at = salt + other, other + 0x9E3779B97F4A7C15ULL, at + 16
    total += fold(load_word(last) ^ salt, load_word(last + 8) ^ other)
    return Cell(<uint64_t>data, 1ULL << 63 | <uint64_t>length << 32 | <uint32_t>(total ^ total >> 32))


cdef inline int copy_cell(Usage* usage, Cell* target, const Cell* borrowed) except -1 nogil:
    cdef Cell cell = borrowed[0]
    if is_long(&cell):
        cell.low = <uint64_t>duplicate(usage, bytes_of(&cell), length_of(&cell))
    target[0] = cell


cdef inline void free_cell(Usage* usage, Cell* cell) noexcept nogil:
    if is_long(cell):
        release(usage, <void*>cell.low, length_of(cell))
    cell.high = 0


cdef uint64_t process_salt() noexcept nogil

# Writes a cell for each row. With `canonical`, all NaNs give one cell, and so do 0.0 and -0.0.
cdef void encode_column(Column column, Selection rows, bint canonical, Cell* cells) noexcept nogil


cdef class KeyEncoder:
    cdef tuple columns
    cdef Py_ssize_t width
    cdef void** borrowed        # the items of `columns`, for use without the GIL
    cdef Cell* parts            # CHUNK cells for each column
    cdef uint8_t* joined        # the bytes of the composite keys that were last encoded
    cdef size_t joined_capacity
    cdef Usage usage

    cdef int bind(self, tuple columns) except -1
    # Writes a cell for each row. Long cells stay valid until the next call.
    cdef int encode(self, Selection rows, Cell* cells) except -1 nogil
    cdef int join(self, Py_ssize_t count, Cell* cells) except -1 nogil

    cdef inline void find_complete(self, Py_ssize_t first, Selection rows, uint8_t* complete) noexcept nogil:
        """Set `complete` to 1 for each row that has no null in the columns from `first` on, and to 0 otherwise."""
        cdef int32_t[CHUNK] scratch
        cdef uint8_t[CHUNK] valid
        cdef Py_ssize_t i, column
        memset(complete, 1, rows.count)
        for column in range(first, self.width):
            if (<Column>self.borrowed[column]).nullable:
                (<Column>self.borrowed[column]).locate(rows, scratch, valid)
                for i in range(rows.count):
                    complete[i] &= valid[i] != 0


cdef class CellWriter:
    cdef tuple builders
    cdef Py_ssize_t width
    cdef void** borrowed
    cdef Usage usage

    # Appends `cells[picks[i]]` for each i below `count`, which is at most CHUNK. If `picks` is NULL, it appends the
    # cells in order.
    cdef int write(self, const Cell* cells, const uint32_t* picks, Py_ssize_t count) except -1 nogil
    cdef int64_t size(self) noexcept nogil
    cdef list take(self)
