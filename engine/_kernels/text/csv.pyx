"""Finds where CSV rows end, and picks the wanted fields out of whole ones.

Arrow's reader copies every field, wanted or not, and calls into Python for each row of the wrong width.
The quoting is RFC 4180's; a quote inside a field that does not start with one is an ordinary character.
"""

import numpy as np

from libc.stdint cimport int32_t, uint8_t, uint64_t
from libc.string cimport memchr, memcpy

cdef extern from *:
    """
    #if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    #define FIRST_BYTE_LOWEST(word) __builtin_bswap64(word)
    #else
    #define FIRST_BYTE_LOWEST(word) (word)
    #endif
    """
    uint64_t first_byte_lowest "FIRST_BYTE_LOWEST"(uint64_t) noexcept nogil
    int trailing_zeros "__builtin_ctzll"(uint64_t) noexcept nogil
    const uint64_t EACH_BYTE "0x0101010101010101ULL"

cdef enum:
    COPY_STEP = 32


cdef inline bint is_line_end(uint8_t character) noexcept nogil:
    return (character == c'\n') | (character == c'\r')


cdef inline uint64_t first_match(uint64_t word, uint8_t character) noexcept nogil:
    """A word whose lowest set bit lies in the first byte that equals `character`, or 0."""
    word ^= EACH_BYTE * character
    return (word - EACH_BYTE) & ~word & (EACH_BYTE << 7)


cdef inline Py_ssize_t find(
    const uint8_t* text, Py_ssize_t at, Py_ssize_t end, uint8_t one, uint8_t two, uint8_t three
) noexcept nogil:
    """The position of the next of three characters, or `end`. It tests eight bytes at a time."""
    cdef uint64_t word, found
    while at + 8 <= end:
        memcpy(&word, text + at, 8)
        word = first_byte_lowest(word)
        found = first_match(word, one) | first_match(word, two) | first_match(word, three)
        if found:
            return at + (trailing_zeros(found) >> 3)
        at += 8
    while at < end and text[at] != one and text[at] != two and text[at] != three:
        at += 1
    return at


cdef inline Py_ssize_t field_end(const uint8_t* text, Py_ssize_t at, Py_ssize_t end, uint8_t delimiter) noexcept nogil:
    # A doubled quote closes one quoted stretch and opens the next.
    while at < end and text[at] == c'"':
        at = min(find(text, at + 1, end, c'"', c'"', c'"') + 1, end)
    return find(text, at, end, delimiter, c'\n', c'\r')


cdef inline Py_ssize_t skip_blank_rows(
    const uint8_t* text, Py_ssize_t at, Py_ssize_t end, uint8_t delimiter
) noexcept nogil:
    """Passes lines of nothing but delimiters, spaces and empty quotes: a spreadsheet's empty rows."""
    cdef Py_ssize_t start = at, row = at
    while at < end:
        if is_line_end(text[at]):
            row = at + 1
        elif text[at] == c'"' and at + 1 < end and text[at + 1] == c'"' and (at == start or text[at - 1] != c'"'):
            at += 1
        elif text[at] != delimiter and text[at] != c' ' and text[at] != c'\t' and text[at] != 0x1A:
            return row
        at += 1
    return end


cdef Py_ssize_t most_rows(const uint8_t* text, Py_ssize_t end) noexcept nogil:
    cdef Py_ssize_t start, at, rows = 1
    cdef uint8_t few  # A one-byte sum lets the compiler count a vector's worth at once.
    for start in range(0, end, 224):
        few = 0
        for at in range(start, min(start + 224, end)):
            few += is_line_end(text[at])
        rows += few
    return rows


def find_fields(const uint8_t[::1] text, uint8_t delimiter, const int32_t[::1] slots):
    """Where the wanted fields start and end, as [slot, row, 2]; and the rows that have the wrong number of fields.

    `slots` gives each of a row's fields a slot from 0 up, or -1 if it is not wanted. A row of the wrong width
    has empty fields, and is listed as its number, its width, its start and its end. Blank rows are left out.
    """
    cdef Py_ssize_t end = text.shape[0], width = slots.shape[0], wanted = np.max(slots, initial=-1) + 1
    if not 0 < end < 1 << 30:
        raise ValueError("A block must hold from 1 byte to 1 GiB.")
    cdef const uint8_t* bytes_ = &text[0]
    cdef Py_ssize_t at = 0, rows = 0, misfit_rows = 0, capacity, start, row_start, field, slot
    with nogil:
        capacity = most_rows(bytes_, end)
    all_spans, all_misfits = np.empty((wanted, capacity, 2), np.int32), np.empty((capacity, 4), np.int32)
    cdef int32_t[:, :, ::1] spans = all_spans
    cdef int32_t[:, ::1] misfits = all_misfits
    with nogil:
        while True:
            at = row_start = skip_blank_rows(bytes_, at, end, delimiter)
            if at == end:
                break
            field = 0
            while True:
                start = at
                at = field_end(bytes_, at, end, delimiter)
                if field < width and slots[field] >= 0:
                    spans[slots[field], rows, 0] = start
                    spans[slots[field], rows, 1] = at
                field += 1
                if at == end or bytes_[at] != delimiter:
                    break
                at += 1
            if field != width:
                for slot in range(wanted):
                    spans[slot, rows, 0] = spans[slot, rows, 1] = 0
                misfits[misfit_rows, 0], misfits[misfit_rows, 1] = rows, field
                misfits[misfit_rows, 2], misfits[misfit_rows, 3] = row_start, at
                misfit_rows += 1
            rows += 1
    return all_spans[:, :rows], all_misfits[:misfit_rows]


cdef inline Py_ssize_t unquote(const uint8_t* text, Py_ssize_t at, Py_ssize_t end, uint8_t* out) noexcept nogil:
    """Copies a field that starts with a quote, and returns its new length."""
    cdef Py_ssize_t length = 0, quote
    while True:
        quote = find(text, at + 1, end, c'"', c'"', c'"')
        memcpy(out + length, text + at + 1, quote - at - 1)
        length += quote - at - 1
        at = min(quote + 1, end)
        if at == end or text[at] != c'"':
            memcpy(out + length, text + at, end - at)
            return length + end - at
        out[length] = c'"'
        length += 1


def gather_fields(const uint8_t[::1] text, const int32_t[:, ::1] spans):
    """One slot's fields as the offsets and bytes of an Arrow string array, and whether all of them are ASCII."""
    cdef Py_ssize_t rows = spans.shape[0], row, start, length, total = 0
    cdef uint8_t bits = 0
    with nogil:
        for row in range(rows):
            total += spans[row, 1] - spans[row, 0]
    all_offsets, all_bytes = np.empty(rows + 1, np.int32), np.empty(total + COPY_STEP, np.uint8)
    cdef int32_t[::1] offsets = all_offsets
    cdef uint8_t[::1] out = all_bytes
    cdef uint8_t* copied = &out[0]
    with nogil:
        total = offsets[0] = 0
        for row in range(rows):
            start, length = spans[row, 0], spans[row, 1] - spans[row, 0]
            if length and text[start] == c'"':
                length = unquote(&text[0], start, start + length, copied + total)
            elif length <= COPY_STEP and start + COPY_STEP <= text.shape[0]:
                memcpy(copied + total, &text[start], COPY_STEP)  # A fixed size compiles to two moves.
            elif length:
                memcpy(copied + total, &text[start], length)
            total += length
            offsets[row + 1] = total
        for start in range(total):
            bits |= copied[start]
    return all_offsets, all_bytes[:total], bits < 128


cdef inline bint ends_line(char character) noexcept nogil:
    return character == c'\n' or character == c'\r'


cdef inline const char* find_quote(const char* at, const char* end) noexcept nogil:
    cdef const char* found = <const char*>memchr(at, c'"', end - at)
    return end if found == NULL else found


cdef inline const char* after_last_line(const char* start, const char* end) noexcept nogil:
    while end > start and not ends_line((end - 1)[0]):
        end -= 1
    return end


cdef const char* scan_rows(const char* start, const char* end, char delimiter, bint* damaged) noexcept nogil:
    cdef const char* rows_end = start
    cdef const char* at = start
    cdef const char* quote
    cdef const char* line
    while True:
        quote = find_quote(at, end)
        line = after_last_line(at, quote)
        if line > at:
            rows_end = line
        if quote == end:
            return rows_end
        at = quote + 1
        if quote > rows_end and (quote - 1)[0] != delimiter:
            continue  # Only at the start of a field does a quote open anything.
        while True:
            at = find_quote(at, end)
            if end - at < 2:
                return rows_end
            at += 1
            if at[0] != c'"':
                break
            at += 1
        if at[0] != delimiter and not ends_line(at[0]) and after_last_line(quote, at) > quote:
            damaged[0] = True
            return rows_end


def whole_rows(bytes text not None, Py_ssize_t start, char delimiter):
    """Where the last whole row after `start` ends, and whether the row after it is damaged.

    A damaged row opens a quote that runs over its line's end, and stops in the middle of a later
    field. Read as it stands, it would swallow the rows in between.
    """
    cdef const char* first = text
    cdef Py_ssize_t length = len(text)
    cdef const char* end
    cdef bint damaged = False
    if not 0 <= start <= length:
        raise ValueError("The start lies outside the text.")
    with nogil:
        end = scan_rows(first + start, first + length, delimiter, &damaged)
    return end - first, damaged
