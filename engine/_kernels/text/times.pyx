"""Reads times written as text. A value that cannot be read costs no more than one that can."""

import numpy as np

from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memset

cdef extern from *:
    bint multiply_overflows "__builtin_mul_overflow"(int64_t, int64_t, int64_t*) noexcept nogil
    bint add_overflows "__builtin_add_overflow"(int64_t, int64_t, int64_t*) noexcept nogil

ctypedef fused offset_t:
    int32_t
    int64_t

cpdef enum:
    UNREADABLE = 0
    ZONELESS = 1
    INSTANT = 2

cdef struct Unread:
    const uint8_t* at
    const uint8_t* end

cdef struct Civil:
    int year, month, day, day_of_year
    int days_after  # for a week's date, whose day may lie in another year
    int hour, minute, second, nanosecond
    int half_day  # 0 on a 24-hour clock, 1 for AM, 2 for PM
    int offset  # seconds east of UTC
    bint has_offset

cdef int64_t[10] POWERS = [1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000, 1000000000]
cdef int[13] DAYS_BEFORE = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365]
cdef const char* MONTHS = b"january february march april may june july august september october november december "
cdef const char* WEEKDAYS = b"monday tuesday wednesday thursday friday saturday sunday "
cdef const char* UTC_NAMES = b"z utc gmt "
cdef const char* HALF_DAYS = b"am pm "

# Dates that cannot be mistaken: the year comes first, or the month is a word. A time of day may follow each.
cdef enum:
    DATE_SPELLINGS = 12
cdef const char* DATES[DATE_SPELLINGS]
DATES[:] = [
    b"%d/%b/%Y", b"%Y-%m-%d", b"%Y/%m/%d", b"%Y.%m.%d", b"%Y%m%dT", b"%d-%b-%Y",
    b"%d %b %Y", b"%b %d, %Y", b"%b %d %Y", b"%a, %d %b %Y", b"%a, %b %d, %Y", b"%a %b %d %Y",
]


cdef inline bint at_digit(Unread* text) noexcept nogil:
    return text.at < text.end and <uint8_t>(text.at[0] - 48) < 10


cdef inline bint skip(Unread* text, uint8_t character) noexcept nogil:
    if text.at < text.end and text.at[0] == character:
        text.at += 1
        return True
    return False


cdef inline void skip_spaces(Unread* text) noexcept nogil:
    while skip(text, c' '):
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
    nanosecond[0] *= POWERS[9 - (text.at - start)]
    while at_digit(text):
        text.at += 1
    return True


cdef int read_word(Unread* text, const char* words) noexcept nogil:
    """The position, from 1, of the word at the cursor, which may be cut to three letters or more; else 0."""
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


cdef inline bint read_offset(Unread* text, Civil* time) noexcept nogil:
    cdef int sign, hours, minutes = 0, seconds = 0
    cdef bint named = skip(text, c'Z') or read_word(text, UTC_NAMES) != 0
    time.has_offset = True
    if skip(text, c'+'):
        sign = 1
    elif skip(text, c'-'):
        sign = -1
    else:
        return named
    if not read_digits(text, 2, 2, &hours):
        return False
    if (skip(text, c':') or at_digit(text)) and not read_digits(text, 2, 2, &minutes):
        return False
    if skip(text, c':') and not read_digits(text, 2, 2, &seconds):
        return False
    time.offset = sign * (hours * 3600 + minutes * 60 + seconds)
    return hours < 24 and minutes < 60 and seconds < 60


cdef bint read_directive(Unread* text, char directive, Civil* time) noexcept nogil:
    if directive == c'Y':
        return read_digits(text, 4, 4, &time.year)
    if directive == c'y':
        if not read_digits(text, 2, 2, &time.year):
            return False
        time.year += 2000 if time.year < 69 else 1900
        return True
    if directive == c'm':
        return read_digits(text, 1, 2, &time.month)
    if directive == c'b':
        time.month = read_word(text, MONTHS)
        return time.month != 0
    if directive == c'd':
        skip_spaces(text)
        return read_digits(text, 1, 2, &time.day)
    if directive == c'j':
        return read_digits(text, 1, 3, &time.day_of_year) and time.day_of_year > 0
    if directive == c'a':
        return read_word(text, WEEKDAYS) != 0
    if directive == c'H':
        return read_digits(text, 1, 2, &time.hour)
    if directive == c'M':
        return read_digits(text, 1, 2, &time.minute)
    if directive == c'S':
        return read_digits(text, 1, 2, &time.second)
    if directive == c'f':
        return read_fraction(text, &time.nanosecond)
    if directive == c'p':
        time.half_day = read_word(text, HALF_DAYS)
        return time.half_day != 0
    if directive == c'z':
        return read_offset(text, time)
    return directive == c'%' and skip(text, c'%')


cdef bint read_pattern(Unread* text, const char* pattern, Civil* time) noexcept nogil:
    memset(time, 0, sizeof(Civil))
    time.month = time.day = 1
    while pattern[0]:
        if pattern[0] == c'%' and pattern[1]:
            pattern += 1
            if not read_directive(text, pattern[0], time):
                return False
        elif not skip(text, pattern[0]):
            return False
        elif pattern[0] == c' ' and pattern[1] != c' ':
            skip_spaces(text)
        pattern += 1
    return True


cdef inline bint read_time_of_day(Unread* text, Civil* time) noexcept nogil:
    """Reads all that follows a date: nothing, or a time of day with or without an offset."""
    if text.at == text.end:
        return True
    if not (skip(text, c'T') or skip(text, c' ') or skip(text, c':') or skip(text, c't') or skip(text, c',')):
        if (text.at - 1)[0] != c'T':
            return False
    return read_clock(text, time)


cdef inline bint read_clock(Unread* text, Civil* time) noexcept nogil:
    cdef bint colons, has_seconds
    skip_spaces(text)
    if not read_digits(text, 1, 2, &time.hour):
        return False
    colons = skip(text, c':')
    if not read_digits(text, 2, 2, &time.minute):
        return False
    has_seconds = skip(text, c':') if colons else at_digit(text)
    if has_seconds:
        if not read_digits(text, 2, 2, &time.second):
            return False
        if (skip(text, c'.') or skip(text, c',')) and not read_fraction(text, &time.nanosecond):
            return False
    skip_spaces(text)
    if text.at < text.end and (text.at[0] | 32 == c'a' or text.at[0] | 32 == c'p'):
        time.half_day = read_word(text, HALF_DAYS)
        skip_spaces(text)
    if text.at == text.end:
        return True
    if not read_offset(text, time):
        return False
    if skip(text, c' '):  # Go follows the offset with the zone's name.
        while text.at < text.end and c'A' <= text.at[0] <= c'Z':
            text.at += 1
    return text.at == text.end


cdef inline bint read_any_spelling(Unread whole, Civil* time) noexcept nogil:
    cdef Unread text = whole
    cdef int spelling
    memset(time, 0, sizeof(Civil))
    if (
        read_digits(&text, 4, 4, &time.year) and skip(&text, c'-')
        and read_digits(&text, 2, 2, &time.month) and skip(&text, c'-')
        and read_digits(&text, 2, 2, &time.day)
    ):
        return read_time_of_day(&text, time)
    for spelling in range(DATE_SPELLINGS):
        text = whole
        if read_pattern(&text, DATES[spelling], time):
            return read_time_of_day(&text, time)
    return False


cdef bint read_week_date(Unread* text, Civil* time) noexcept nogil:
    """From after the W of 2025-W05-3. Week 1 is the one whose Thursday is the year's first."""
    cdef int week, weekday = 1, years = time.year - 1, days_before, thursday
    if not read_digits(text, 2, 2, &week):
        return False
    if (skip(text, c'-') or at_digit(text)) and not (read_digits(text, 1, 1, &weekday) and 1 <= weekday <= 7):
        return False
    days_before = years * 365 + years // 4 - years // 100 + years // 400
    thursday = (10 - days_before % 7) % 7 + 1 + 7 * (week - 1)
    time.month, time.day, time.day_of_year, time.days_after = 1, 1, thursday, weekday - 4
    return week > 0


cdef bint read_short_form(Unread text, Civil* time) noexcept nogil:
    """A date with no dashes or by its week, any character before the time, and an hour with no minutes."""
    cdef Unread rest
    memset(time, 0, sizeof(Civil))
    if not read_digits(&text, 4, 4, &time.year):
        return False
    cdef bint dashes = skip(&text, c'-')
    if skip(&text, c'W') or skip(&text, c'w'):
        if not read_week_date(&text, time):
            return False
    elif not (
        read_digits(&text, 2, 2, &time.month) and (not dashes or skip(&text, c'-'))
        and read_digits(&text, 2, 2, &time.day)
    ):
        return False
    if text.at == text.end:
        return True
    rest = text = Unread(text.at + 1, text.end)
    return read_clock(&rest, time) or (
        read_digits(&text, 2, 2, &time.hour) and (text.at == text.end or read_offset(&text, time))
        and text.at == text.end
    )


cdef inline bint to_ticks(Civil* time, int digits, int64_t* ticks) noexcept nogil:
    cdef int leap = time.year % 4 == 0 and (time.year % 100 != 0 or time.year % 400 == 0)
    cdef int years = time.year - 1, hour = time.hour, day_of_year = time.day_of_year
    cdef int64_t days, seconds
    if years < 0 or not 1 <= time.month <= 12 or time.day < 1 or day_of_year > 365 + leap:
        return False
    if time.day > DAYS_BEFORE[time.month] - DAYS_BEFORE[time.month - 1] + leap * (time.month == 2):
        return False
    if time.half_day:
        if not 1 <= hour <= 12:
            return False
        hour = hour % 12 + 12 * (time.half_day - 1)
    if time.minute > 59 or time.second > 60:
        return False
    if hour > 23 and (hour > 24 or time.minute or time.second or time.nanosecond):
        return False
    if not day_of_year:
        day_of_year = DAYS_BEFORE[time.month - 1] + leap * (time.month > 2) + time.day
    days = years * 365 + years // 4 - years // 100 + years // 400 + day_of_year + time.days_after - 719163
    # A leap second stays in its own minute.
    seconds = days * 86400 + hour * 3600 + time.minute * 60 + min(time.second, 59) - time.offset
    return not (
        multiply_overflows(seconds, POWERS[digits], ticks)
        or add_overflows(ticks[0], time.nanosecond // <int>POWERS[9 - digits], ticks)
    )


cdef bint read_number(Unread text, int shift, int64_t* ticks) noexcept nogil:
    """Reads a decimal number times 10 ** shift, rounded down, without passing through a float."""
    cdef bint negative = skip(&text, c'-'), dropped = False, shrinks
    cdef const uint8_t* digit
    cdef const uint8_t* last
    cdef Py_ssize_t whole, decimals = 0, wanted
    cdef int exponent = 0
    cdef int64_t total = 0
    if not negative:
        skip(&text, c'+')
    digit = text.at
    while at_digit(&text):
        text.at += 1
    whole = text.at - digit
    # A comma after three digits or fewer could be grouping thousands.
    if skip(&text, c'.') or (whole > 3 and skip(&text, c',')):
        while at_digit(&text):
            text.at += 1
            decimals += 1
    last = text.at
    if skip(&text, c'e') or skip(&text, c'E'):
        shrinks = skip(&text, c'-')
        if not shrinks:
            skip(&text, c'+')
        if not read_digits(&text, 1, 3, &exponent):
            return False
        if shrinks:
            exponent = -exponent
    # An exponent past the last digit, as in 1.41562E+12, is a time that a spreadsheet has rounded.
    if text.at != text.end or whole + decimals == 0 or exponent > decimals:
        return False
    wanted = whole + exponent + shift
    while digit < last:
        if digit[0] >= 48:
            if wanted <= 0:
                dropped |= digit[0] != 48
            elif multiply_overflows(total, 10, &total) or add_overflows(total, digit[0] - 48, &total):
                return False
            wanted -= 1
        digit += 1
    if wanted > 0 and multiply_overflows(total, POWERS[wanted], &total):
        return False
    ticks[0] = -total - dropped if negative else total
    return True


cdef inline uint8_t read_time(
    Unread whole, const char* pattern, int digits, int number_digits, int64_t* ticks
) noexcept nogil:
    cdef Civil time
    cdef Unread text
    cdef bint matched = False
    while whole.at < whole.end and whole.at[0] <= c' ':
        whole.at += 1
    while whole.at < whole.end and (whole.end - 1)[0] <= c' ':
        whole.end -= 1
    if pattern == NULL and whole.end - whole.at > 2 and whole.at[0] == c'[' and (whole.end - 1)[0] == c']':
        whole.at += 1
        whole.end -= 1
    if pattern != NULL:
        text = whole
        matched = read_pattern(&text, pattern, &time) and text.at == text.end
    if not matched and number_digits >= 0 and read_number(whole, digits - number_digits, ticks):
        return INSTANT
    if pattern == NULL:
        matched = read_any_spelling(whole, &time)
    if matched and to_ticks(&time, digits, ticks):
        return INSTANT if time.has_offset else ZONELESS
    ticks[0] = 0
    return UNREADABLE


def parse_times(const offset_t[::1] offsets, const uint8_t[::1] text, bytes pattern, int digits, int number_digits):
    """Each value's ticks, of which a second has 10 ** digits, and whether it is UNREADABLE, ZONELESS or an INSTANT.

    Without a `pattern`, every spelling that cannot be mistaken is read. Plain numbers count in
    10 ** -number_digits seconds, or are unreadable if `number_digits` is negative.
    """
    if not (0 <= digits <= 9 and number_digits <= digits):
        raise ValueError("Times can only be read into a unit as fine as their own.")
    cdef Py_ssize_t row, rows = offsets.shape[0] - 1
    all_ticks, all_kinds = np.zeros(rows, np.int64), np.zeros(rows, np.uint8)
    cdef int64_t[::1] ticks = all_ticks
    cdef uint8_t[::1] kinds = all_kinds
    cdef const char* directives = NULL
    cdef Unread value
    if pattern is not None:
        directives = pattern
    with nogil:
        for row in range(rows):
            if 0 <= offsets[row] < offsets[row + 1] <= text.shape[0]:
                value.at = &text[offsets[row]]
                value.end = value.at + (offsets[row + 1] - offsets[row])
                kinds[row] = read_time(value, directives, digits, number_digits, &ticks[row])
    return all_ticks, all_kinds


def parse_literal(bytes literal not None):
    """The nanoseconds of one time, of any year, and whether it has an offset; None if it is no time.

    Options take the forms of ISO 8601 that a column would be misread by, such as 20250129 for a day.
    """
    literal = literal.strip()
    cdef const uint8_t* start = literal
    cdef Unread whole = Unread(start, start + len(literal))
    cdef Civil time
    cdef int64_t seconds = 0
    if (read_any_spelling(whole, &time) or read_short_form(whole, &time)) and to_ticks(&time, 0, &seconds):
        return <object>seconds * 1_000_000_000 + time.nanosecond, time.has_offset
    return None
