# These functions parse one text value. Each consumes what it recognises from the start of an `Unread`.
from libc.stdint cimport int32_t, int64_t, uint8_t

cdef extern from *:
    bint multiply_overflows "__builtin_mul_overflow"(int64_t, int64_t, int64_t*) noexcept nogil
    bint add_overflows "__builtin_add_overflow"(int64_t, int64_t, int64_t*) noexcept nogil

ctypedef fused offset_t:
    int32_t
    int64_t

cdef struct Unread:
    const uint8_t* at
    const uint8_t* end


cdef inline Unread trimmed(const uint8_t* start, const uint8_t* end) noexcept nogil:
    while start < end and start[0] <= c' ':
        start += 1
    while start < end and (end - 1)[0] <= c' ':
        end -= 1
    return Unread(start, end)


cdef inline bint at_digit(Unread* text) noexcept nogil:
    return text.at < text.end and <uint8_t>(text.at[0] - 48) < 10


cdef inline bint at_letter(Unread* text) noexcept nogil:
    return text.at < text.end and c'a' <= (text.at[0] | 32) <= c'z'


cdef inline bint skip(Unread* text, uint8_t character) noexcept nogil:
    if text.at < text.end and text.at[0] == character:
        text.at += 1
        return True
    return False


cdef inline bint skip_text(Unread* text, const char* wanted) noexcept nogil:
    """Consume `wanted` and return True, or consume nothing and return False."""
    cdef Unread rest = text[0]
    while wanted[0]:
        if not skip(&rest, wanted[0]):
            return False
        wanted += 1
    text[0] = rest
    return True


cdef inline void skip_spaces(Unread* text) noexcept nogil:
    """Consume spaces, including the no-break spaces that locales put before AM and PM."""
    while skip(text, c' ') or (
        text.at < text.end and text.at[0] > 127 and (skip_text(text, b"\xe2\x80\xaf") or skip_text(text, b"\xc2\xa0"))
    ):
        pass


cdef inline bint read_digits(Unread* text, int fewest, int most, int* value) noexcept nogil:
    cdef int count = 0, total = 0
    while count < most and at_digit(text):
        total = total * 10 + text.at[0] - 48
        text.at += 1
        count += 1
    value[0] = total
    return count >= fewest


cdef inline bint read_fraction(Unread* text, int* nanosecond) noexcept nogil:
    cdef const uint8_t* start = text.at
    if not read_digits(text, 1, 9, nanosecond):
        return False
    cdef Py_ssize_t missing = 9 - (text.at - start)
    nanosecond[0] *= (1_000_000 if missing >= 6 else 1_000 if missing >= 3 else 1)
    for _ in range(missing % 3):
        nanosecond[0] *= 10
    while at_digit(text):
        text.at += 1
    return True


cdef inline int read_word(Unread* text, const char* words) noexcept nogil:
    """Consume one of `words`, or three or more of its first letters. Return its position from 1, or 0 if none."""
    cdef Py_ssize_t length = 0, same
    cdef int position = 1
    while text.at + length < text.end and c'a' <= (text.at[length] | 32) <= c'z':
        length += 1
    while words[0]:
        same = 0
        while same < length and (text.at[same] | 32) == words[same]:
            same += 1
        if same == length and (length >= 3 or words[same] == c' '):
            text.at += length
            return position
        while words[0] != c' ':
            words += 1
        words += 1
        position += 1
    return 0
