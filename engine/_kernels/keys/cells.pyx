"""Converts Arrow values to cells, and back.

In a composite key, each value is a length byte followed by its bytes. Length 254 means that a four-byte length follows,
and 255 means null. Numbers drop their high zero bytes, so that most pairs of integers fit in a short cell.
"""
import os

cimport cython
from libc.stdint cimport INT32_MAX
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport as_real, ensure, leading_zeros
from engine._kernels.base.columns cimport BITS, FIXED, OFFSETS, REAL, Buffers, consecutive, load_words
from engine._kernels.base.memory cimport Spool, refuse, resize


ctypedef fused Offset:
    int32_t
    int64_t


cdef enum:
    LONG_PART = 254
    NULL_PART = 255

cdef uint64_t SALT = int.from_bytes(os.urandom(8), "little")


cdef uint64_t process_salt() noexcept nogil:
    return SALT


cdef inline Cell bytes_cell(const uint8_t* data, size_t length, bint may_overread) noexcept nogil:
    """Make a cell from bytes. `may_overread` says that 16 bytes at `data` are readable, which is faster."""
    return short_cell(data, length) if likely(length <= 15 and may_overread) else text_cell(data, length)


cdef Cell text_cell(const uint8_t* data, size_t length) noexcept nogil:
    cdef Cell cell = Cell(0, 0)
    if length > 15:
        return long_cell(data, length, SALT)
    if length:
        memcpy(&cell, data, length)
    cell.high |= <uint64_t>(length + 1) << 56
    return cell


cdef inline void encode_offsets(const Offset* offsets, const Buffers* text, Selection at, Cell* cells) noexcept nogil:
    cdef const uint8_t* data = text.data[0]
    cdef int64_t last_wide_read = offsets[text.offset + text.length] - 16
    cdef int64_t start
    cdef Py_ssize_t i
    offsets += text.offset + at.base
    for i in range(at.count):
        start = offsets[at.rows[i]]
        cells[i] = bytes_cell(data + start, offsets[at.rows[i] + 1] - start, start <= last_wide_read)


cdef void encode_views(const Buffers* text, Selection at, const uint8_t* valid, Cell* cells) noexcept nogil:
    cdef const int32_t* view
    cdef Py_ssize_t i
    for i in range(at.count):
        view = <const int32_t*>text.values + 4 * (text.offset + at.base + at.rows[i])
        if valid != NULL and not valid[i]:
            continue  # the view under a null may be anything
        if view[0] <= 12:
            cells[i].low = load_word(view + 1) & LOW_MASKS[view[0]]
            cells[i].high = <uint32_t>view[3] & HIGH_MASKS[view[0]] | <uint64_t>(view[0] + 1) << 56
        elif view[0] <= 15:
            cells[i].low = load_word(text.data[view[2]] + view[3])
            cells[i].high = load_word(text.data[view[2]] + view[3] + view[0] - 8) >> 8 * (16 - view[0])
            cells[i].high |= <uint64_t>(view[0] + 1) << 56
        else:
            cells[i] = bytes_cell(text.data[view[2]] + view[3], view[0], False)


cdef void encode_words(const Buffers* values, Selection at, bint canonical, Cell* cells) noexcept nogil:
    cdef uint64_t[CHUNK] words
    cdef double real
    cdef Py_ssize_t i
    load_words(values, at, words)
    if canonical and values.layout == REAL:
        for i in range(at.count):
            real = as_real(words[i])
            words[i] = 0x7FF8000000000000ULL if real != real else 0 if real == 0 else words[i]
    for i in range(at.count):
        cells[i] = word_cell(words[i])


cdef void encode_column(Column column, Selection rows, bint canonical, Cell* cells) noexcept nogil:
    cdef int32_t[CHUNK] scratch
    cdef uint8_t[CHUNK] valid
    cdef Selection at = column.locate(rows, scratch, valid)
    cdef const Buffers* values = &column.values
    cdef Py_ssize_t i
    if values.all_null:
        pass
    elif values.layout <= BITS:
        encode_words(values, at, canonical, cells)
    elif values.layout == FIXED:
        for i in range(at.count):
            cells[i] = bytes_cell(
                values.values + (values.offset + at.base + at.rows[i]) * values.width, values.width, False
            )
    elif values.layout == OFFSETS and values.width == 4:
        encode_offsets(<const int32_t*>values.values, values, at, cells)
    elif values.layout == OFFSETS:
        encode_offsets(<const int64_t*>values.values, values, at, cells)
    else:
        encode_views(values, at, &valid[0] if column.nullable else NULL, cells)
    if column.nullable:
        for i in range(at.count):
            if not valid[i]:
                cells[i] = null_cell()


cdef void append_words(const Cell* parts, Py_ssize_t count, uint8_t** cursors) noexcept nogil:
    """Append a number or a null to each composite key. Each key must have room for 9 bytes."""
    cdef uint8_t* cursor
    cdef size_t length
    cdef Py_ssize_t i
    for i in range(count):
        cursor, length = cursors[i], 0 if is_null(&parts[i]) else (71 - leading_zeros(parts[i].low | 1)) >> 3
        cursor[0] = length if length else <size_t>NULL_PART
        memcpy(cursor + 1, &parts[i].low, 8)
        cursors[i] = cursor + 1 + length


cdef void append_bytes(const Cell* parts, Py_ssize_t count, uint8_t** cursors) noexcept nogil:
    """Append bytes or a null to each composite key. Each key must have room for 17 bytes, plus those of a long part."""
    cdef uint8_t* cursor
    cdef uint32_t length
    cdef Py_ssize_t i
    for i in range(count):
        cursor, length = cursors[i], 0 if is_null(&parts[i]) else length_of(&parts[i])
        cursor[0] = <uint32_t>NULL_PART if is_null(&parts[i]) else min(length, <uint32_t>LONG_PART)
        if length >= LONG_PART:
            memcpy(cursor + 1, &length, 4)
            cursor += 4
        if is_long(&parts[i]):
            memcpy(cursor + 1, bytes_of(&parts[i]), length)
        else:
            memcpy(cursor + 1, &parts[i], 16)
        cursors[i] = cursor + 1 + length


@cython.final
cdef class KeyEncoder:
    """Encodes each row of `width` columns as one cell."""

    def __cinit__(self, Py_ssize_t width):
        self.width = width
        self.borrowed = <void**>resize(&self.usage, NULL, 0, width, sizeof(void*))
        if width > 1:
            self.parts = <Cell*>resize(&self.usage, NULL, 0, width * CHUNK, sizeof(Cell))

    def __dealloc__(self):
        release(&self.usage, self.borrowed, 0)
        release(&self.usage, self.parts, 0)
        release(&self.usage, self.joined, 0)

    cdef int bind(self, tuple columns) except -1:
        self.columns = columns
        if columns is not None:
            for i in range(self.width):
                self.borrowed[i] = <void*><Column?>columns[i]

    cdef int encode(self, Selection rows, Cell* cells) except -1 nogil:
        cdef Py_ssize_t i
        if self.width == 0:
            for i in range(rows.count):
                cells[i] = null_cell()
        elif self.width == 1:
            encode_column(<Column>self.borrowed[0], rows, True, cells)
        else:
            for i in range(self.width):
                encode_column(<Column>self.borrowed[i], rows, True, self.parts + i * CHUNK)
            self.join(rows.count, cells)

    cdef int join(self, Py_ssize_t count, Cell* cells) except -1 nogil:
        """Put the parts together column by column, with room after each key for the writes that overshoot."""
        cdef size_t[CHUNK + 1] starts
        cdef uint8_t* cursors[CHUNK]
        cdef const Cell* parts
        cdef size_t length, room = 0
        cdef Py_ssize_t i, c
        memset(starts, 0, 8 * (count + 1))
        for c in range(self.width):
            if (<Column>self.borrowed[c]).values.layout <= BITS:
                room += 9
                continue
            room, parts = room + 17, self.parts + c * CHUNK
            for i in range(count):
                starts[i + 1] += length_of(&parts[i]) if is_long(&parts[i]) else 0
        length = 0
        for i in range(count):
            length += starts[i + 1] + room
            starts[i + 1] = length
        if length > self.joined_capacity:
            self.joined = <uint8_t*>resize(&self.usage, self.joined, self.joined_capacity, length + length // 2, 1)
            self.joined_capacity = length + length // 2
        for i in range(count):
            cursors[i] = self.joined + starts[i]
        for c in range(self.width):
            if (<Column>self.borrowed[c]).values.layout <= BITS:
                append_words(self.parts + c * CHUNK, count, cursors)
            else:
                append_bytes(self.parts + c * CHUNK, count, cursors)
        for i in range(count):
            length = cursors[i] - (self.joined + starts[i])
            ensure(starts[i] + max(length, <size_t>16) <= starts[i + 1])
            if length > INT32_MAX:
                refuse("a key is longer than 2 GiB")
            cells[i] = bytes_cell(self.joined + starts[i], length, True)


cdef struct KeyReader:
    const uint8_t* start    # the bytes of a composite key, of which at least 16 are readable
    size_t taken            # how many of them belong to the columns that have been read


@cython.final
cdef class ColumnBuilder:
    """Builds the buffers of one output column. Each value has `size` bytes, or any length if `size` is -1."""
    cdef Py_ssize_t size
    cdef Py_ssize_t nulls
    cdef Spool valid, values, ends

    def __cinit__(self, Py_ssize_t size):
        self.size = size
        self.valid, self.values, self.ends = Spool(), Spool(), Spool()

    cdef inline int append(self, const uint8_t* data, Py_ssize_t length) except -1 nogil:
        """Append one value, or a null if `data` is NULL."""
        cdef Py_ssize_t size = length if self.size < 0 else self.size
        cdef char* target
        ensure(length <= size)
        if self.size < 0:
            if self.ends.size == 0:
                self.ends.repeat(0, 1)
            self.ends.repeat(self.values.size + length, 1)
        target = self.values.claim(size)
        if length < size:
            memset(target, 0, size)
        if length:
            memcpy(target, data, length)
        self.valid.claim(1)[0] = data != NULL
        self.nulls += data == NULL

    cdef int append_cells(self, const Cell* cells, const uint32_t* picks, Py_ssize_t count) except -1 nogil:
        cdef uint64_t* words
        cdef char* valid
        cdef Py_ssize_t i, nulls = 0
        if self.size == 8:
            words, valid = <uint64_t*>self.values.claim(8 * count), self.valid.claim(count)
            for i in range(count):
                words[i] = cells[picks[i]].low
                valid[i] = not is_null(&cells[picks[i]])
                nulls += not valid[i]
            self.nulls += nulls
            return 0
        for i in range(count):
            if is_null(&cells[picks[i]]):
                self.append(NULL, 0)
            else:
                self.append(bytes_of(&cells[picks[i]]), length_of(&cells[picks[i]]))

    cdef int append_next_parts(self, KeyReader* keys, Py_ssize_t count) except -1 nogil:
        """Append the next part of each composite key."""
        cdef const uint8_t* cursor
        cdef uint32_t length
        cdef Py_ssize_t i
        if self.size == 8:
            return self.append_next_words(keys, count)
        for i in range(count):
            cursor = keys[i].start + keys[i].taken + 1
            length = cursor[-1]
            if length == NULL_PART:
                self.append(NULL, 0)
                keys[i].taken += 1
                continue
            if length == LONG_PART:
                memcpy(&length, cursor, 4)
                cursor += 4
            self.append(cursor, length)
            keys[i].taken = cursor + length - keys[i].start

    cdef int append_next_words(self, KeyReader* keys, Py_ssize_t count) except -1 nogil:
        cdef uint64_t* words = <uint64_t*>self.values.claim(8 * count)
        cdef char* valid = self.valid.claim(count)
        cdef size_t first, length, loaded
        cdef Py_ssize_t i, nulls = 0
        for i in range(count):
            first, length = keys[i].taken + 1, keys[i].start[keys[i].taken]
            valid[i], nulls = length != NULL_PART, nulls + (length == NULL_PART)
            length = 0 if length == NULL_PART else length
            ensure(length <= 8)
            # The key may end with this part, so the load takes the eight bytes that end there.
            loaded = max(first + length, <size_t>8) - 8
            words[i] = load_word(keys[i].start + loaded) >> (8 * (first - loaded) & 63) & LOW_MASKS[length]
            keys[i].taken = first + length
        self.nulls += nulls

    cdef tuple take(self):
        nulls, self.nulls = self.nulls, 0
        return self.valid.take(), nulls, self.values.take(), self.ends.take()


@cython.final
cdef class CellWriter:
    """Decodes cells into columns. `sizes` gives each column's bytes per value, or -1 for text."""

    def __cinit__(self, sizes):
        self.builders = tuple([ColumnBuilder(size) for size in sizes])
        self.width = len(self.builders)
        self.borrowed = <void**>resize(&self.usage, NULL, 0, self.width, sizeof(void*))
        for i in range(self.width):
            self.borrowed[i] = <void*>self.builders[i]

    def __dealloc__(self):
        release(&self.usage, self.borrowed, 0)

    cdef int write(self, const Cell* cells, const uint32_t* picks, Py_ssize_t count) except -1 nogil:
        cdef KeyReader[CHUNK] keys
        cdef Py_ssize_t i, c
        if picks == NULL:
            picks = <const uint32_t*>consecutive()
        if self.width == 1:
            return (<ColumnBuilder>self.borrowed[0]).append_cells(cells, picks, count)
        if self.width == 0:
            return 0
        for i in range(count):
            keys[i] = KeyReader(bytes_of(&cells[picks[i]]), 0)
        for c in range(self.width):
            (<ColumnBuilder>self.borrowed[c]).append_next_parts(keys, count)

    cdef int64_t size(self) noexcept nogil:
        """Return the size in bytes of the values that have been written and not yet taken."""
        cdef int64_t total = 0
        cdef Py_ssize_t c
        for c in range(self.width):
            total += (<ColumnBuilder>self.borrowed[c]).values.size
        return total

    cdef list take(self):
        """Return and reset each column's validity bytes, null count, values and (for text) offsets."""
        return [(<ColumnBuilder>builder).take() for builder in self.builders]
