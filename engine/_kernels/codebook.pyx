"""Numbers the distinct keys of a batch."""
cimport cython
from libc.stdint cimport int32_t, uint8_t, uint64_t
from libc.string cimport memset

from engine._kernels.base cimport CHUNK, ensure, fold, likely, unlikely
from engine._kernels.cells cimport disown, encode_column, is_long, own, process_salt, same
from engine._kernels.columns cimport Selection, consecutive, part_of
from engine._kernels.memory cimport allocate, release


cdef enum:
    # So sparse that nearly every key is in its home slot, which the processor can predict.
    SLOT_BITS = 15
    SLOTS = 1 << SLOT_BITS


@cython.final
cdef class Codebook:
    def __dealloc__(self):
        cdef Py_ssize_t code
        for code in range(1, self.count):
            disown(&self.ledger, &self.cells[code])
        release(&self.ledger, self.codes, 0)
        release(&self.ledger, self.cells, 0)

    cdef uint32_t add(self, const Cell* cell) except? 0 nogil:
        """Gives the new code, or 0 when there is no room."""
        if self.count == self.most:
            return 0
        own(&self.ledger, &self.cells[self.count], cell)
        self.count += 1
        return self.count - 1

    cdef bint number_by_hash(self, KeyEncoder encoder, Py_ssize_t rows, uint16_t* slots) except -1 nogil:
        cdef Cell[CHUNK] keys
        cdef Selection chunk = Selection(0, consecutive(), 0)
        cdef const Cell* cells = self.cells
        cdef uint16_t* codes = self.codes
        cdef uint64_t salt = process_salt(), at, low
        cdef Py_ssize_t i
        while chunk.base < rows:
            chunk.count = min(CHUNK, rows - chunk.base)
            encoder.encode(chunk, keys)
            for i in range(chunk.count):
                low = 0 if unlikely(is_long(&keys[i])) else keys[i].low
                at = fold(low ^ salt, keys[i].high ^ 0x2D358DCCAA6C78A5ULL) * 0x9E3779B97F4A7C15ULL >> (64 - SLOT_BITS)
                while not likely(same(&cells[slots[at]], &keys[i])):
                    if slots[at]:
                        at = (at + 1) & (SLOTS - 1)
                        continue
                    slots[at] = self.add(&keys[i])
                    if slots[at] == 0:
                        return False
                codes[i] = slots[at]
            codes += CHUNK
            chunk.base += CHUNK
        return True

    cdef bint number_by_position(self, Column column, uint16_t* slots) except -1 nogil:
        """For a dictionary column. Equal values at two positions get two codes, which does no harm."""
        cdef int32_t[CHUNK] positions
        cdef uint8_t[CHUNK] valid
        cdef Selection chunk = Selection(0, consecutive(), 0)
        cdef uint16_t* codes = self.codes
        cdef Cell cell
        cdef Py_ssize_t i
        while chunk.base < column.length:
            chunk.count = min(CHUNK, column.length - chunk.base)
            column.locate(chunk, positions, valid)
            for i in range(chunk.count if column.nullable else 0):
                positions[i] = positions[i] if valid[i] else SLOTS - 1
            for i in range(chunk.count):
                ensure(0 <= positions[i] < SLOTS)
                if unlikely(slots[positions[i]] == 0):
                    encode_column(column, part_of(chunk, i, i + 1), True, &cell)
                    slots[positions[i]] = self.add(&cell)
                    if slots[positions[i]] == 0:
                        return False
                codes[i] = slots[positions[i]]
            codes += CHUNK
            chunk.base += CHUNK
        return True


cdef Codebook make_codebook(tuple columns, Py_ssize_t rows):
    cdef Codebook book = Codebook()
    cdef KeyEncoder encoder = KeyEncoder(len(columns))
    cdef Column only = columns[0] if len(columns) == 1 else None
    cdef bint by_position = only is not None and only.encoded and not only.values.all_null
    cdef bint complete
    book.most = min(MOST_CODES, rows // 8 + 2)
    book.codes = <uint16_t*>allocate(&book.ledger, 2 * rows)
    book.cells = <Cell*>allocate(&book.ledger, book.most * sizeof(Cell))
    book.cells[0], book.count = Cell(0, 0), 1
    encoder.bind(columns)
    cdef uint16_t* slots = <uint16_t*>allocate(&book.ledger, 2 * SLOTS)
    try:
        with nogil:
            memset(slots, 0, 2 * SLOTS)
            if by_position and only.values.length < SLOTS:
                complete = book.number_by_position(only, slots)
            else:
                complete = book.number_by_hash(encoder, rows, slots)
    finally:
        release(&book.ledger, slots, 2 * SLOTS)
    return book if complete else None
