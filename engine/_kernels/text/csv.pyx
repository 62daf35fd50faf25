"""Finds where CSV rows end, and picks the wanted fields out of whole ones.

Arrow's reader cannot replace this one: after a quote that is never closed, it silently loses the rows that follow.
The quoting is RFC 4180's; a quote inside a field that does not start with one is an ordinary character.
An escape, where there is one, makes the next quote, delimiter, line end or escape an ordinary character.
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
    FRACTION_LENGTH = 10  # The times in one column may differ in length by this much.

cpdef enum:
    NONE = 256  # This disables a quote, an escape or a comment, since no byte equals it.
    BACKSLASH_QUOTE = -1  # A row with a backslash before a quote reports this as its number of fields.


cdef struct Dialect:
    int delimiter, quote, escape, comment
    # A row has from `fewest` to `most` fields, and those past `width` are empty.
    int fewest, width, most
    bint loose_quotes  # A quote that does not enclose a field is text, as most writers of tabs never quote.
    int time_field  # The position of the time column, or -1.


cdef inline bint is_line_end(uint8_t character) noexcept nogil:
    return (character == c'\n') | (character == c'\r')


cdef inline uint64_t first_match(uint64_t word, uint8_t character) noexcept nogil:
    """Return a word whose lowest set bit lies in the first byte that equals `character`, or 0 if none does."""
    word ^= EACH_BYTE * character
    return (word - EACH_BYTE) & ~word & (EACH_BYTE << 7)


cdef inline Py_ssize_t find(
    const uint8_t* text, Py_ssize_t at, Py_ssize_t end, uint8_t one, uint8_t two, uint8_t three
) noexcept nogil:
    """Return the position of the next of three characters, or `end`. Eight bytes are tested at a time."""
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


cdef inline Py_ssize_t line_end(const uint8_t* text, Py_ssize_t at, Py_ssize_t end) noexcept nogil:
    return find(text, at, end, c'\n', c'\r', c'\r')


cdef inline bint escapes(const Dialect* dialect, const uint8_t* text, Py_ssize_t at, Py_ssize_t end) noexcept nogil:
    return text[at] == dialect.escape and at + 1 < end and (
        text[at + 1] == dialect.quote or text[at + 1] == dialect.escape or text[at + 1] == dialect.delimiter
        or is_line_end(text[at + 1])
    )


cdef inline Py_ssize_t find_unescaped(
    const Dialect* dialect, const uint8_t* text, Py_ssize_t at, Py_ssize_t end, uint8_t one, uint8_t two, uint8_t three
) noexcept nogil:
    if dialect.escape == NONE:
        return find(text, at, end, one, two, three)
    while at < end and text[at] != one and text[at] != two and text[at] != three:
        at += 1 + escapes(dialect, text, at, end)
    return at


cdef inline Py_ssize_t after_quotes(
    const Dialect* dialect, const uint8_t* text, Py_ssize_t at, Py_ssize_t end
) noexcept nogil:
    """Skip the quoted part at a field's start, doubled quotes included. An unclosed quote gives more than `end`."""
    cdef uint8_t quote = dialect.quote
    while at < end and text[at] == dialect.quote:
        at = find_unescaped(dialect, text, at + 1, end, quote, quote, quote) + 1
    return at


cdef inline Py_ssize_t field_end(
    const Dialect* dialect, const uint8_t* text, Py_ssize_t at, Py_ssize_t end
) noexcept nogil:
    return find_unescaped(dialect, text, at, end, dialect.delimiter, c'\n', c'\r')


cdef inline Py_ssize_t skip_blank_rows(
    const Dialect* dialect, const uint8_t* text, Py_ssize_t at, Py_ssize_t end
) noexcept nogil:
    """Skip comments, and a spreadsheet's empty rows, which hold only delimiters, spaces and empty quotes."""
    cdef Py_ssize_t row = at
    cdef int quote = dialect.quote
    while at < end:
        if is_line_end(text[at]):
            row = at + 1
        elif text[at] == quote and at + 1 < end and text[at + 1] == quote and (at == row or text[at - 1] != quote):
            at += 1
        elif text[at] == dialect.comment and at == row:
            at = line_end(text, at, end) - 1
        elif text[at] != dialect.delimiter and text[at] != c' ' and text[at] != c'\t' and text[at] != 0x1A:
            return row
        at += 1
    return end


cdef bint is_whole_line(const Dialect* dialect, const uint8_t* text, Py_ssize_t at, Py_ssize_t end) noexcept nogil:
    """Return whether the line has the right number of fields when its quotes are taken as text."""
    cdef Py_ssize_t position, fields = 1
    for position in range(at, line_end(text, at, end)):
        fields += text[position] == dialect.delimiter
    return dialect.fewest <= fields <= dialect.most


cdef Py_ssize_t time_length(const Dialect* dialect, const uint8_t* text, Py_ssize_t at, Py_ssize_t end) noexcept nogil:
    """Return the length of the line's time field, with quotes taken as text, or 0 if that field has no digit."""
    cdef Py_ssize_t position
    end = line_end(text, at, end)
    for _ in range(dialect.time_field):
        at = min(field_end(dialect, text, at, end) + 1, end)
    end = field_end(dialect, text, at, end)
    for position in range(at, end):
        if c'0' <= text[position] <= c'9':
            return end - at
    return 0


cdef bint is_own_row(const Dialect* dialect, const uint8_t* text, Py_ssize_t row, Py_ssize_t end) noexcept nogil:
    """Return whether a line with an open quote is a whole row, judging by whether the next line looks like one."""
    cdef Py_ssize_t following = skip_blank_rows(dialect, text, line_end(text, row, end), end), own, other
    if following == end or not is_whole_line(dialect, text, row, end):
        return is_whole_line(dialect, text, row, end)
    own = 0 if dialect.time_field < 0 else time_length(dialect, text, row, end)
    other = time_length(dialect, text, following, end) if own else 0
    if is_whole_line(dialect, text, following, end):
        return not own or (other and max(own - other, other - own) <= FRACTION_LENGTH)
    return own == other >= FRACTION_LENGTH


cdef Py_ssize_t most_rows(const uint8_t* text, Py_ssize_t end) noexcept nogil:
    cdef Py_ssize_t start, at, rows = 1
    cdef uint8_t few  # A one-byte sum lets the compiler count a vector's worth at once.
    for start in range(0, end, 224):
        few = 0
        for at in range(start, min(start + 224, end)):
            few += is_line_end(text[at])
        rows += few
    return rows


cdef struct Row:
    Py_ssize_t end, fields
    bint has_excess     # A field past the dialect's `width` is not empty.
    bint odd_quote      # A quote is not closed, or its field goes on after it.
    bint after_backslash


cdef inline Row read_row(
    Dialect own, const uint8_t* text, Py_ssize_t at, Py_ssize_t end, const int32_t* slots, int32_t* spans,
    Py_ssize_t stride,
) noexcept nogil:
    """Store the spans of a row's wanted fields. A span that needs unquoting has its start inverted bitwise."""
    cdef const Dialect* dialect = &own  # A copy can stay in registers, as no store to `spans` can touch it.
    cdef Row row = Row(0, 0, False, False, False)
    cdef Py_ssize_t start, closed
    cdef bint needs_decoding
    while True:
        start, needs_decoding = at, dialect.escape != NONE
        if at < end and text[at] == dialect.quote:
            closed, needs_decoding = after_quotes(dialect, text, at, end), True
            at = field_end(dialect, text, min(closed, end), end)
            if at != closed:
                row.odd_quote = True
                row.after_backslash |= closed < end and text[closed - 2] == c'\\' and dialect.escape == NONE
        else:
            at = field_end(dialect, text, at, end)
        if row.fields >= dialect.width:
            row.has_excess |= at > start
        elif slots[row.fields] >= 0:
            spans[slots[row.fields] * stride] = ~start if needs_decoding else start
            spans[slots[row.fields] * stride + 1] = at
        row.fields += 1
        if at == end or text[at] != dialect.delimiter:
            row.end = at
            return row
        at += 1


cdef inline Py_ssize_t read_unquoted_row(
    const uint8_t* text, Py_ssize_t at, Py_ssize_t end, uint8_t delimiter, int quote, const int32_t* slot,
    const int32_t* last_slot, int32_t* spans, Py_ssize_t stride,
) noexcept nogil:
    """Read a row that has the right width and no quoted field, and return its end. Return 0 for any other row."""
    cdef Py_ssize_t start, place
    while at < end and text[at] != quote:
        start, at, place = at, find(text, at, end, delimiter, c'\n', c'\r'), slot[0] * stride
        if place >= 0:
            spans[place], spans[place + 1] = start, at
        if at == end or text[at] != delimiter:
            return at if slot == last_slot else 0
        if slot == last_slot:
            break
        at, slot = at + 1, slot + 1
    return 0


cdef inline bint fits(const Dialect* dialect, const Row* row) noexcept nogil:
    return dialect.fewest <= row.fields <= dialect.most and not row.has_excess


cdef inline bint has_stray_quote(
    const Dialect* dialect, const uint8_t* text, Py_ssize_t start, Py_ssize_t end, const Row* row
) noexcept nogil:
    if line_end(text, start, row.end) < row.end:
        return is_own_row(dialect, text, start, end)
    return (row.odd_quote or not fits(dialect, row)) and not row.after_backslash and (
        is_whole_line(dialect, text, start, end)
    )


def find_fields(const uint8_t[::1] text, Dialect dialect, const int32_t[::1] slots):
    """Return where the wanted fields start and end, as [slot, row, 2], and the rows that have the wrong width.

    `slots` gives each of a row's fields a slot from 0 up, or -1 if it is not wanted. A row of the wrong width
    has empty fields, and is listed as its number, its width, its start and its end. Blank rows are left out.
    """
    cdef Py_ssize_t end = text.shape[0], wanted = np.max(slots, initial=-1) + 1
    if not 0 < end < 1 << 30 or slots.shape[0] != dialect.width:
        raise ValueError("A block must hold from 1 byte to 1 GiB, and each field have a slot.")
    cdef const uint8_t* bytes_ = &text[0]
    cdef const int32_t* slot_of = &slots[0] if dialect.width else NULL
    cdef Py_ssize_t at = 0, rows = 0, bad_count = 0, capacity, slot, row_end
    cdef const int32_t* last_slot = &slots[dialect.width - 1] if dialect.width else NULL
    cdef bint may_be_unquoted = dialect.width and dialect.escape == NONE
    cdef int delimiter = dialect.delimiter, quote = dialect.quote
    cdef Dialect unquoted = dialect
    cdef Row row
    unquoted.quote = NONE
    with nogil:
        capacity = most_rows(bytes_, end)
    all_spans, all_bad_rows = np.empty((max(wanted, 1), capacity, 2), np.int32), np.empty((capacity, 4), np.int32)
    cdef int32_t[:, :, ::1] spans = all_spans
    cdef int32_t[:, ::1] bad_rows = all_bad_rows
    with nogil:
        dialect.loose_quotes &= memchr(bytes_, dialect.quote, end) != NULL
        while True:
            at = skip_blank_rows(&dialect, bytes_, at, end)
            if at == end:
                break
            if may_be_unquoted:
                row_end = read_unquoted_row(
                    bytes_, at, end, delimiter, quote, slot_of, last_slot, &spans[0, rows, 0], 2 * capacity
                )
                if row_end:
                    at, rows = row_end, rows + 1
                    continue
            row = read_row(dialect, bytes_, at, end, slot_of, &spans[0, rows, 0], 2 * capacity)
            if dialect.loose_quotes and has_stray_quote(&dialect, bytes_, at, end, &row):
                row = read_row(unquoted, bytes_, at, end, slot_of, &spans[0, rows, 0], 2 * capacity)
            if row.after_backslash or not fits(&dialect, &row):
                for slot in range(wanted):
                    spans[slot, rows, 0] = spans[slot, rows, 1] = 0
                bad_rows[bad_count, 0] = rows
                bad_rows[bad_count, 1] = BACKSLASH_QUOTE if row.after_backslash else row.fields
                bad_rows[bad_count, 2], bad_rows[bad_count, 3] = at, row.end
                bad_count += 1
            at = row.end
            rows += 1
    return all_spans[:wanted, :rows], all_bad_rows[:bad_count]


cdef inline Py_ssize_t decode(
    const Dialect* dialect, const uint8_t* text, Py_ssize_t at, Py_ssize_t end, uint8_t* out
) noexcept nogil:
    """Copy a field without its quotes and escapes, and return its new length."""
    cdef Py_ssize_t length = 0, stop
    cdef bint inside = at < end and text[at] == dialect.quote
    cdef uint8_t quote = dialect.quote, escape = quote if dialect.escape == NONE else dialect.escape
    at += inside
    while at < end:
        stop = find(text, at, end, quote, escape, escape)
        memcpy(out + length, text + at, stop - at)
        length, at = length + stop - at, stop
        if at == end:
            break
        if inside and text[at] == quote:
            at += 1
            if at == end or text[at] != quote:
                inside = False
                continue
        else:
            at += escapes(dialect, text, at, end)
        out[length] = text[at]
        length, at = length + 1, at + 1
    return length


def gather_fields(const uint8_t[::1] text, Dialect dialect, const int32_t[:, ::1] spans):
    """Return one column's fields as the offsets and bytes of an Arrow string array, and whether all are ASCII."""
    cdef Py_ssize_t rows = spans.shape[0], row, start, length, total = 0
    cdef uint8_t bits = 0
    with nogil:
        for row in range(rows):
            total += spans[row, 1] - max(spans[row, 0], ~spans[row, 0])
    all_offsets, all_bytes = np.empty(rows + 1, np.int32), np.empty(total + COPY_STEP, np.uint8)
    cdef int32_t[::1] offsets = all_offsets
    cdef uint8_t[::1] out = all_bytes
    cdef uint8_t* copied = &out[0]
    with nogil:
        total = offsets[0] = 0
        for row in range(rows):
            start, length = spans[row, 0], spans[row, 1] - spans[row, 0]
            if start < 0:
                length = decode(&dialect, &text[0], ~start, spans[row, 1], copied + total)
            elif length <= COPY_STEP and start + COPY_STEP <= text.shape[0]:
                memcpy(copied + total, &text[start], COPY_STEP)  # A fixed size compiles to two moves.
            elif length:
                memcpy(copied + total, &text[start], length)
            total += length
            offsets[row + 1] = total
        for start in range(total):
            bits |= copied[start]
    return all_offsets, all_bytes[:total], bits < 128


cdef inline Py_ssize_t next_quote(
    const Dialect* dialect, const uint8_t* text, Py_ssize_t at, Py_ssize_t end
) noexcept nogil:
    cdef const uint8_t* found = NULL if dialect.quote == NONE else <uint8_t*>memchr(text + at, dialect.quote, end - at)
    return end if found == NULL else found - text


cdef inline bint is_escaped(const Dialect* dialect, const uint8_t* text, Py_ssize_t row, Py_ssize_t at) noexcept nogil:
    cdef Py_ssize_t first = at
    while first > row and text[first - 1] == dialect.escape:
        first -= 1
    return (at - first) & 1


cdef inline Py_ssize_t after_last_line(
    const Dialect* dialect, const uint8_t* text, Py_ssize_t start, Py_ssize_t end
) noexcept nogil:
    while end > start and not (is_line_end(text[end - 1]) and not is_escaped(dialect, text, start, end - 1)):
        end -= 1
    return end


cdef Py_ssize_t scan_rows(
    const Dialect* dialect, const uint8_t* text, Py_ssize_t at, Py_ssize_t end, bint* damaged
) noexcept nogil:
    cdef Py_ssize_t rows_end = at, quote, line, following
    while True:
        quote = next_quote(dialect, text, at, end)
        line = after_last_line(dialect, text, at, quote)
        if line > at:
            rows_end = line
        if quote == end:
            return rows_end
        at = quote + 1
        # Only at the start of a field does a quote open anything.
        if text[rows_end] == dialect.comment or quote > rows_end and (
            text[quote - 1] != dialect.delimiter or is_escaped(dialect, text, rows_end, quote - 1)
        ):
            continue
        at = after_quotes(dialect, text, quote, end)
        if dialect.loose_quotes and line_end(text, quote, min(at, end)) < min(at, end):
            line = line_end(text, rows_end, end)
            following = skip_blank_rows(dialect, text, line, end)
            if line > quote and line_end(text, following, end) == end:
                return rows_end  # The decision needs the next line, which has not been read.
            if line > quote and is_own_row(dialect, text, rows_end, end):
                at = line
                continue
        if at >= end:
            return rows_end
        if text[at] != dialect.delimiter and not is_line_end(text[at]) and line_end(text, quote, at) < at:
            damaged[0] = True
            return rows_end


def whole_rows(bytes text not None, Py_ssize_t start, Dialect dialect):
    """Return where the last whole row after `start` ends, and whether the row after it is damaged.

    A damaged row opens a quote that runs over its line's end, and stops in the middle of a later
    field. If it were read as one row, the rows in between would be lost.
    """
    cdef const uint8_t* first = text
    cdef Py_ssize_t end = len(text)
    cdef bint damaged = False
    if not 0 <= start <= end:
        raise ValueError("The start lies outside the text.")
    with nogil:
        end = scan_rows(&dialect, first, start, end, &damaged)
    return end, damaged
