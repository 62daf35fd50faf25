"""Dictionary-encodes the keys of a batch. Equal keys always get one code.

A key of several columns is not put together for each row. Each column gets codes of its own, those codes are combined,
and only the first row of each combination is encoded as a cell.
"""
cimport cython
from libc.string cimport memcpy, memset

from engine._kernels.base.arithmetic cimport (
    BYTES_AHEAD, CHUNK, END, UNSET, fold, likely, load_word, prefetch, same_lengths, unlikely, widen_extent,
)
from engine._kernels.base.columns cimport OFFSETS, UNSIGNED, Selection, consecutive, load_words, next_chunk, part_of
from engine._kernels.base.memory cimport allocate, release, resize
from engine._kernels.keys.cells cimport (
    HIGH_MASKS, LOW_MASKS, KeyEncoder, bytes_of, encode_column, is_long, length_of, long_cell, null_cell, process_salt,
    same, short_cell, text_cell, word_cell,
)


cdef enum:
    # The table is so sparse that nearly every key is in its home slot, which makes the branch predictable.
    SLOT_BITS = 15
    SLOTS = 1 << SLOT_BITS


cdef inline size_t home_of(uint64_t low, uint64_t high, uint64_t salt) noexcept nogil:
    return fold(low ^ salt, high ^ 0x2D358DCCAA6C78A5ULL) * 0x9E3779B97F4A7C15ULL >> (64 - SLOT_BITS)


cdef inline uint32_t guess(const Cell* cells, const uint16_t* slots, Cell key, uint64_t salt) noexcept nogil:
    """Return the code of a short key if it is in its home slot, and otherwise 0."""
    cdef uint32_t code = slots[home_of(key.low, key.high, salt)]
    return code if likely(cells[code].low == key.low and cells[code].high == key.high) else 0


@cython.final
cdef class Codebook:
    def __dealloc__(self):
        release(&self.usage, self.text, 0)
        release(&self.usage, self.codes, 0)
        release(&self.usage, self.cells, 0)

    cdef uint32_t add(self, const Cell* cell) noexcept nogil:
        """Give the key a new code and return it, or return 0 if the codebook is full."""
        if self.count == self.most:
            return 0
        self.cells[self.count] = cell[0]
        self.count += 1
        return self.count - 1

    cdef uint32_t find(self, const Cell* key, uint16_t* slots, uint64_t salt) noexcept nogil:
        cdef size_t at = home_of(0 if is_long(key) else key.low, key.high, salt)
        while slots[at] and not same(&self.cells[slots[at]], key):
            at = (at + 1) & (SLOTS - 1)
        if slots[at] == 0:
            slots[at] = self.add(key)
        return slots[at]

    cdef bint number_by_hash(self, Column column, uint16_t* slots) noexcept nogil:
        cdef Cell[CHUNK] keys
        cdef Selection chunk = Selection(0, consecutive(), 0)
        cdef const Cell* cells = self.cells
        cdef uint16_t* codes = self.codes
        cdef uint64_t salt = process_salt()
        cdef Py_ssize_t i
        while next_chunk(&chunk, column.length):
            encode_column(column, chunk, True, keys)
            for i in range(chunk.count):
                codes[i] = guess(cells, slots, keys[i], salt)
                if unlikely(codes[i] == 0):
                    codes[i] = self.find(&keys[i], slots, salt)
                    if codes[i] == 0:
                        return False
            codes += CHUNK
        return True

    cdef bint number_strings(self, const Buffers* text, uint16_t* slots) noexcept nogil:
        """Assign codes to plain strings with no nulls, the most common key type, without writing cells to memory."""
        cdef const int32_t* offsets = <const int32_t*>text.values + text.offset
        cdef const uint8_t* data = text.data[0]
        cdef Py_ssize_t i = 0, stop, rows = text.length
        cdef int64_t last_wide_read = offsets[rows] - 16
        cdef uint64_t salt = process_salt()
        cdef bint is_uniform
        cdef Cell key
        while i < rows:
            stop = min(i + CHUNK, rows)
            is_uniform = offsets[stop - 1] <= last_wide_read and offsets[i + 1] - offsets[i] <= 15
            is_uniform = is_uniform and same_lengths(offsets + i, stop - i)
            while i < stop:
                if is_uniform:
                    i = self.guess_same_length(offsets, data, i, stop, slots, salt)
                elif offsets[i + 1] - offsets[i] > 15:
                    i = self.guess_long(offsets, data, i, stop, slots, salt)
                else:
                    i = self.guess_short(offsets, data, i, stop, slots, salt, last_wide_read)
                if i < stop:
                    key = text_cell(data + offsets[i], offsets[i + 1] - offsets[i])
                    self.codes[i] = self.find(&key, slots, salt)
                    if self.codes[i] == 0:
                        return False
                    i += 1
        return True

    cdef Py_ssize_t guess_same_length(
        self, const int32_t* offsets, const uint8_t* data, Py_ssize_t i, Py_ssize_t stop, const uint16_t* slots,
        uint64_t salt,
    ) noexcept nogil:
        """Assign codes to short strings of one length, and return the first row for which `guess` fails."""
        cdef size_t length = offsets[i + 1] - offsets[i]
        cdef uint64_t low_mask = LOW_MASKS[length], high_mask = HIGH_MASKS[length], tag = (length + 1) << 56
        cdef const Cell* cells = self.cells
        cdef uint16_t* codes = self.codes
        cdef uint32_t code
        data += offsets[i]
        while i < stop:
            prefetch(data + BYTES_AHEAD)
            prefetch(offsets + i + 2 * CHUNK)
            code = guess(cells, slots, Cell(load_word(data) & low_mask, load_word(data + 8) & high_mask | tag), salt)
            if unlikely(code == 0):
                break
            codes[i] = code
            data += length
            i += 1
        return i

    cdef Py_ssize_t guess_short(
        self, const int32_t* offsets, const uint8_t* data, Py_ssize_t i, Py_ssize_t stop, const uint16_t* slots,
        uint64_t salt, int64_t last_wide_read,
    ) noexcept nogil:
        cdef const Cell* cells = self.cells
        cdef uint16_t* codes = self.codes
        cdef uint32_t code, length
        while i < stop:
            prefetch(data + offsets[i] + BYTES_AHEAD)
            prefetch(offsets + i + 2 * CHUNK)
            length = offsets[i + 1] - offsets[i]
            if unlikely(length > 15 or offsets[i] > last_wide_read):
                break
            code = guess(cells, slots, short_cell(data + offsets[i], length), salt)
            if unlikely(code == 0):
                break
            codes[i] = code
            i += 1
        return i

    cdef Py_ssize_t guess_long(
        self, const int32_t* offsets, const uint8_t* data, Py_ssize_t i, Py_ssize_t stop, const uint16_t* slots,
        uint64_t salt,
    ) noexcept nogil:
        cdef uint32_t code, length
        cdef Cell key
        while i < stop:
            length = offsets[i + 1] - offsets[i]
            if unlikely(length <= 15):
                break
            prefetch(data + offsets[i] + 2 * BYTES_AHEAD)
            prefetch(data + offsets[i] + 2 * BYTES_AHEAD + 64)
            key = long_cell(data + offsets[i], length, salt)
            code = slots[home_of(0, key.high, salt)]
            if unlikely(not same(&self.cells[code], &key)):
                break
            self.codes[i] = code
            i += 1
        return i

    cdef bint number_by_position(self, Column column, uint16_t* slots) noexcept nogil:
        """Assign codes by indexing with the low bits of dictionary indices or integers, if those lie close together."""
        cdef uint64_t[CHUNK] positions
        cdef int32_t[CHUNK] scratch
        cdef uint8_t[CHUNK] valid
        cdef Selection chunk = Selection(0, consecutive(), 0)
        cdef uint16_t* codes = self.codes
        cdef int64_t lowest = END, highest = UNSET
        cdef uint16_t null_code = 0
        cdef uint16_t* slot
        cdef bint nullable = column.nullable
        cdef Cell cell
        cdef Py_ssize_t i
        while next_chunk(&chunk, column.length):
            load_words(&column.codes if column.encoded else &column.values, chunk, positions)
            if nullable:
                column.locate(chunk, scratch, valid)
                for i in range(chunk.count):
                    if valid[i]:
                        lowest, highest = min(lowest, <int64_t>positions[i]), max(highest, <int64_t>positions[i])
            else:
                widen_extent(<const int64_t*>positions, chunk.count, &lowest, &highest)
            if lowest <= highest and <uint64_t>highest - <uint64_t>lowest >= SLOTS:
                return False
            for i in range(chunk.count):
                slot = &null_code if nullable and not valid[i] else slots + (positions[i] & (SLOTS - 1))
                if unlikely(slot[0] == 0):
                    encode_column(column, part_of(chunk, i, i + 1), True, &cell)
                    slot[0] = self.add(&cell)
                    if slot[0] == 0:
                        return False
                codes[i] = slot[0]
            codes += CHUNK
        return True

    cdef bint number_by_int32(self, Column column, const Buffers* numbers, uint16_t* slots) noexcept nogil:
        """Do `number_by_position` in place for small 32-bit values with no nulls, which is what Parquet gives."""
        cdef const uint32_t* positions = <const uint32_t*>numbers.values + numbers.offset
        cdef uint16_t* codes = self.codes
        cdef Py_ssize_t i, rows = column.length
        cdef Cell cell
        for i in range(rows):
            if unlikely(positions[i] >= SLOTS):
                return False
            if unlikely(slots[positions[i]] == 0):
                encode_column(column, Selection(i, consecutive(), 1), True, &cell)
                slots[positions[i]] = self.add(&cell)
                if slots[positions[i]] == 0:
                    return False
            codes[i] = slots[positions[i]]
        return True

    cdef bint number(self, Column column, uint16_t* slots) noexcept nogil:
        cdef const Buffers* numbers = &column.codes if column.encoded else &column.values
        cdef bint complete = False
        restart(self, slots)
        if numbers.layout == OFFSETS and numbers.width == 4 and not column.nullable:
            return self.number_strings(numbers, slots)
        if numbers.layout <= UNSIGNED:
            if numbers.width == 4 and not column.nullable:
                complete = self.number_by_int32(column, numbers, slots)
            if not complete and self.count < self.most:
                restart(self, slots)
                complete = self.number_by_position(column, slots)
            if complete and not (column.encoded and has_repeats(self, slots)):
                return True
            if not complete and self.count == self.most:
                return False
            restart(self, slots)
        return self.number_by_hash(column, slots)


cdef inline void restart(Codebook book, uint16_t* slots) noexcept nogil:
    book.count = 1
    memset(slots, 0, 2 * SLOTS)


cdef bint has_repeats(Codebook book, uint16_t* slots) noexcept nogil:
    """Return whether a key has two codes, as it does if a dictionary repeats a value. If so, the cells are spoilt."""
    cdef Py_ssize_t code, count = book.count
    cdef uint64_t salt = process_salt()
    restart(book, slots)
    for code in range(1, count):
        if book.find(&book.cells[code], slots, salt) != code:
            return True
    return False


cdef bint combine(Codebook book, Codebook other, Py_ssize_t rows, uint16_t* slots, int32_t* first_rows) noexcept nogil:
    """Give `book` a code for each pair of its own code and the other's, and record each new code's first row.

    Return False if there are too many pairs. The cells of `book` are left meaningless.
    """
    cdef uint16_t* codes = book.codes
    cdef const uint16_t* others = other.codes
    cdef uint64_t stride = other.count, salt = process_salt()
    cdef bint fits_slots = book.count * other.count <= SLOTS
    cdef Py_ssize_t i, known
    cdef uint32_t code
    cdef Cell pair
    restart(book, slots)
    for i in range(rows):
        pair = word_cell(codes[i] * stride + others[i])
        code = slots[pair.low] if fits_slots else guess(book.cells, slots, pair, salt)
        if unlikely(code == 0):
            known = book.count
            if fits_slots:
                slots[pair.low] = code = book.add(&pair)
            else:
                code = book.find(&pair, slots, salt)
            if code == 0:
                return False
            if code == known:
                first_rows[code] = i
        codes[i] = code
    return True


cdef int encode_first_rows(Codebook book, KeyEncoder encoder, const int32_t* first_rows) except -1 nogil:
    """Set each code's cell to the key of its first row."""
    cdef Py_ssize_t first, code, count
    cdef size_t size = 0, grown
    cdef Cell* cells = book.cells
    for first from 1 <= first < book.count by CHUNK:
        count, grown = min(CHUNK, book.count - first), size
        encoder.encode(Selection(0, first_rows + first, count), cells + first)
        for code in range(first, first + count):
            grown += length_of(&cells[code]) if is_long(&cells[code]) else 0
        book.text = <uint8_t*>resize(&book.usage, book.text, size, grown, 1)
        # The text may yet move, so a long cell holds its offset until all of the text is there.
        for code in range(first, first + count):
            if is_long(&cells[code]):
                memcpy(book.text + size, bytes_of(&cells[code]), length_of(&cells[code]))
                cells[code].low = size
                size += length_of(&cells[code])
    for code in range(1, book.count):
        if is_long(&cells[code]):
            cells[code].low += <uint64_t>book.text


cdef bint number_combinations(Codebook book, Py_ssize_t rows, uint16_t* slots) except -1:
    cdef int32_t[MOST_CODES] first_rows
    cdef Codebook other = empty_codebook(book.columns, rows)
    cdef KeyEncoder encoder = KeyEncoder(len(book.columns))
    cdef Py_ssize_t i
    encoder.bind(book.columns)
    with nogil:
        if not book.number(<Column>encoder.borrowed[0], slots):
            return False
        for i in range(1, encoder.width):
            if not (other.number(<Column>encoder.borrowed[i], slots) and combine(book, other, rows, slots, first_rows)):
                return False
        encode_first_rows(book, encoder, first_rows)
    return True


cdef Codebook empty_codebook(tuple columns, Py_ssize_t rows):
    cdef Codebook book = Codebook()
    book.columns, book.most = columns, min(MOST_CODES, rows // 8 + 16)
    book.codes = <uint16_t*>allocate(&book.usage, 2 * rows)
    book.cells = <Cell*>allocate(&book.usage, book.most * sizeof(Cell))
    book.cells[0], book.count = Cell(0, 0), 1
    return book


cdef void give_one_code(Codebook book, Py_ssize_t rows) noexcept nogil:
    """Number the rows of a job that has no key."""
    cdef uint16_t* codes = book.codes
    cdef Py_ssize_t i
    book.cells[1], book.count = null_cell(), 1 + (rows > 0)
    for i in range(rows):
        codes[i] = 1


cdef Codebook make_codebook(tuple columns, Py_ssize_t rows):
    cdef Codebook book = empty_codebook(columns, rows)
    cdef Column only
    cdef bint complete
    if not columns:
        give_one_code(book, rows)
        return book
    cdef uint16_t* slots = <uint16_t*>allocate(&book.usage, 2 * SLOTS)
    try:
        if len(columns) == 1:
            only = columns[0]
            with nogil:
                complete = book.number(only, slots)
        else:
            complete = number_combinations(book, rows, slots)
    finally:
        release(&book.usage, slots, 2 * SLOTS)
    return book if complete else None
