"""Finds where CSV rows end, so that a file can be cut into blocks that are parsed apart."""

from libc.string cimport memchr


cdef inline bint is_line_end(char character) noexcept nogil:
    return character == c'\n' or character == c'\r'


cdef inline const char* find_quote(const char* at, const char* end) noexcept nogil:
    cdef const char* found = <const char*>memchr(at, c'"', end - at)
    return end if found == NULL else found


cdef inline const char* after_last_line(const char* start, const char* end) noexcept nogil:
    while end > start and not is_line_end((end - 1)[0]):
        end -= 1
    return end


cdef const char* scan(const char* start, const char* end, char delimiter, bint* damaged) noexcept nogil:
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
        if at[0] != delimiter and not is_line_end(at[0]) and after_last_line(quote, at) > quote:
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
        end = scan(first + start, first + length, delimiter, &damaged)
    return end - first, damaged
