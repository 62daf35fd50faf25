"""Parses times written as text. An unreadable value costs no more than a readable one."""

import numpy as np

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from engine._kernels.text.cursor cimport (
    Unread, add_overflows, at_digit, at_letter, multiply_overflows, offset_t, read_digits, read_fraction, read_word,
    skip, skip_spaces, skip_text, trimmed,
)

cpdef enum:
    UNREADABLE = 0
    ZONELESS = 1
    INSTANT = 2
    NAMED = 3  # The value is a wall-clock time followed by a zone's name.

cpdef enum:  # These values say how to read a date of three numbers whose year is last.
    NO_ORDER = 0
    MONTH_FIRST = 1
    DAY_FIRST = 2  # This needs a four-digit year, since 25.01.29 could also begin with its year.
    DAY_FIRST_ANY_YEAR = 3

cdef struct Civil:
    int year, month, day, day_of_year
    int days_after  # for a week date, whose day may lie in another year
    int hour, minute, second, nanosecond
    int half_day  # 0 on a 24-hour clock, 1 for AM, 2 for PM
    int offset  # seconds east of UTC
    bint has_offset
    Unread zone  # its name, if it has one

cdef int64_t[10] POWERS = [1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000, 1000000000]
cdef int[13] DAYS_BEFORE = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365]
cdef const char* MONTHS = b"january february march april may june july august september october november december "
cdef const char* WEEKDAYS = b"monday tuesday wednesday thursday friday saturday sunday "
cdef const char* UTC_NAMES = b"z utc gmt "
cdef const char* HALF_DAYS = b"am pm "

cdef const char* ORDINALS = b"st nd rd th "

# These formats are unambiguous, since the year comes first or the month is a word. A time of day may follow each.
# %_ is the gap between two words of a date.
cdef enum:
    DATE_SPELLINGS = 13
cdef const char* DATES[DATE_SPELLINGS]
DATES[:] = [
    b"%d/%b/%Y", b"%Y-%m-%d", b"%Y/%m/%d", b"%Y.%m.%d", b"%Y%m%dT", b"%d-%b-%Y", b"%d%_%b%_%Y", b"%b%_%d%_%Y",
    b"%Y:%m:%d", b"%Y-%b-%d", b"%Y/%b/%d", b"%Y\xe5\xb9\xb4%m\xe6\x9c\x88%d\xe6\x97\xa5", b"%d-%b-%y",
]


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
    if not read_digits(text, 2 - named, 2, &hours):
        return False
    if (skip(text, c':') or at_digit(text)) and not read_digits(text, 2, 2, &minutes):
        return False
    if skip(text, c':') and not read_digits(text, 2, 2, &seconds):
        return False
    time.offset = sign * (hours * 3600 + minutes * 60 + seconds)
    return hours < 24 and minutes < 60 and seconds < 60


cdef bint read_zone_name(Unread* text, Civil* time) noexcept nogil:
    """Read a name such as CET, Europe/Paris or Etc/GMT+1. The caller checks that the zone exists."""
    cdef bint has_slash = False
    time.zone.at = text.at
    while at_letter(text) or (text.at < text.end and text.at > time.zone.at and (
        text.at[0] == c'/' or (has_slash and (at_digit(text) or text.at[0] in b"_+-"))
    )):
        has_slash |= text.at[0] == c'/'
        text.at += 1
    time.zone.end = text.at
    return text.at > time.zone.at


cdef bint read_zone(Unread* text, Civil* time) noexcept nogil:
    """Read an offset or a zone name. An offset that was read earlier takes precedence."""
    cdef Unread rest = text[0]
    cdef Civil other = time[0]
    if read_offset(&rest, &other):
        text[0] = rest
        if not time.has_offset:
            time[0] = other
        return True
    return read_zone_name(text, time)


cdef inline bint read_half_day(Unread* text, Civil* time) noexcept nogil:
    time.half_day = read_word(text, HALF_DAYS) or skip_text(text, b"a.m.") or 2 * skip_text(text, b"p.m.")
    return time.half_day != 0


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
        return read_half_day(text, time)
    if directive == c'z':
        return read_offset(text, time)
    if directive == c'Z':
        return read_zone(text, time)
    if directive == c'_':
        read_word(text, ORDINALS)
        while skip(text, c' ') or skip(text, c',') or skip(text, c'.'):
            pass
        return True
    return directive == c'%' and skip(text, c'%')


cdef bint read_pattern(Unread* text, const char* pattern, Civil* time) noexcept nogil:
    cdef const uint8_t* before
    memset(time, 0, sizeof(Civil))
    time.month = time.day = 1
    while pattern[0]:
        if pattern[0] == c'%' and pattern[1]:
            pattern += 1
            if not read_directive(text, pattern[0], time):
                return False
        elif pattern[0] == c' ' and pattern[1] != c' ':
            before = text.at
            skip_spaces(text)
            if text.at == before:
                return False
        elif not skip(text, pattern[0]):
            return False
        pattern += 1
    return True


cdef inline bint read_time_of_day(Unread* text, Civil* time) noexcept nogil:
    """Read everything after a date: nothing, or a time of day with an optional zone."""
    if text.at == text.end:
        return True
    cdef bint dash = text.at[0] == c'-'  # 2025-01-29-05:00 is a date with an offset.
    if text.at[0] in b"Tt :,_-":
        text.at += 1
    elif (text.at - 1)[0] != c'T':
        return False
    if not at_digit(text):
        skip_spaces(text)
        if skip_text(text, b"at ") or skip_text(text, b"@ ") or skip_text(text, b"- "):
            skip_spaces(text)
    return read_clock(text, time, dash) and read_ending(text, time)


cdef inline bint read_clock(Unread* text, Civil* time, bint needs_seconds) noexcept nogil:
    cdef uint8_t mark = 0
    if not read_digits(text, 1, 2, &time.hour):
        return False
    if text.at < text.end and text.at[0] in b":.-":
        mark = text.at[0]
        text.at += 1
    if not read_digits(text, 2, 2, &time.minute):
        return False
    if skip(text, mark) if mark else at_digit(text):
        return read_digits(text, 2, 2, &time.second) and read_after_seconds(text, time)
    return not needs_seconds and (mark == 0 or mark == c':') and read_after_clock(text, time)


cdef inline bint read_after_seconds(Unread* text, Civil* time) noexcept nogil:
    if (skip(text, c'.') or skip(text, c',')) and not read_fraction(text, &time.nanosecond):
        return False
    return text.at == text.end or read_after_clock(text, time)


cdef inline bint read_after_clock(Unread* text, Civil* time) noexcept nogil:
    skip_spaces(text)
    if text.at < text.end and (text.at[0] | 32 == c'a' or text.at[0] | 32 == c'p') and read_half_day(text, time):
        skip_spaces(text)
    return True


cdef inline bint read_ending(Unread* text, Civil* time) noexcept nogil:
    if text.at == text.end:
        return True
    if text.end - text.at == 1 and text.at[0] == c'Z':
        time.has_offset = True
        return True
    return (text.at[0] == c'[' or read_zone(text, time)) and (text.at == text.end or read_remarks(text, time))


cdef bint read_remarks(Unread* text, Civil* time) noexcept nogil:
    """Read a suffix such as Java's [Europe/Paris], JavaScript's (Central European Time) or Go's CET m=+0.1."""
    skip_spaces(text)
    if skip(text, c'['):
        return read_zone(text, time) and skip(text, c']') and (text.at == text.end or text.at[0] == c'[')
    if not time.has_offset:
        return False
    if skip(text, c'('):
        return (text.end - 1)[0] == c')'
    return (text.at - 1)[0] == c' ' and read_zone(text, time) and (text.at == text.end or skip_text(text, b" m="))


cdef bint read_year_last(Unread text, Civil* time) noexcept nogil:
    """Read the rest of ctime's Jan 29 13:05:07 2025 after the day. A zone may come before or after the year."""
    skip_spaces(&text)
    if not read_clock(&text, time, False) or not (at_digit(&text) or read_zone(&text, time)):
        return False
    skip_spaces(&text)
    if not read_digits(&text, 4, 4, &time.year):
        return False
    skip_spaces(&text)
    return read_ending(&text, time)


cdef bint read_numbered_date(Unread* text, int order, Civil* time) noexcept nogil:
    """Read a date of three numbers with the year last, such as 29.01.2025 or 1/29/25."""
    cdef int first, second
    cdef const uint8_t* start = text.at
    memset(time, 0, sizeof(Civil))
    if not read_digits(text, 1, 2, &first) or text.at == text.end or text.at[0] not in b"./-":
        return False
    cdef uint8_t mark = text.at[0]
    text.at += 1
    skip_spaces(text)
    if not (read_digits(text, 1, 2, &second) and skip(text, mark)):
        return False
    skip_spaces(text)
    time.month, time.day = (first, second) if order == MONTH_FIRST else (second, first)
    cdef Unread year = text[0]
    if read_directive(text, c'Y', time):
        return True
    text[0] = year
    # A two-digit year needs slashes or padded fields, since 1.2.10 is probably a version number.
    return order != DAY_FIRST and (mark == c'/' or year.at - start == 6) and read_directive(text, c'y', time)


cdef inline bint read_any_spelling(Unread whole, int order, Civil* time) noexcept nogil:
    cdef Unread text = whole
    memset(time, 0, sizeof(Civil))
    if (
        read_digits(&text, 4, 4, &time.year) and skip(&text, c'-')
        and read_digits(&text, 2, 2, &time.month) and skip(&text, c'-')
        and read_digits(&text, 2, 2, &time.day)
    ):
        return read_time_of_day(&text, time)
    return read_other_spelling(whole, order, time)


cdef bint read_other_spelling(Unread whole, int order, Civil* time) noexcept nogil:
    cdef int spelling
    if at_letter(&whole) and read_word(&whole, WEEKDAYS):
        read_directive(&whole, c'_', time)
    cdef Unread text = whole
    if order != NO_ORDER and read_numbered_date(&text, order, time):
        return read_time_of_day(&text, time)
    for spelling in range(DATE_SPELLINGS):
        text = whole
        if read_pattern(&text, DATES[spelling], time):
            return read_time_of_day(&text, time)
    text = whole
    if read_pattern(&text, b"%Y%m%d", time) and text.at - whole.at == 8 and text.at < text.end:
        return text.at[0] in b" _-" and read_time_of_day(&text, time)
    text = whole
    if read_pattern(&text, <const char*>b"%b %d" if at_letter(&text) else <const char*>b"%d %b", time):
        return read_year_last(text, time)
    return False


cdef bint read_week_date(Unread* text, Civil* time) noexcept nogil:
    """Read the rest of 2025-W05-3 after the W. Week 1 contains the year's first Thursday."""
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
    """Read ISO 8601's short forms: no dashes, week dates, any separator before the time, or an hour alone."""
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
    skip_spaces(&rest)
    if read_clock(&rest, time, False) and read_ending(&rest, time):
        return True
    time.minute = time.second = 0
    return (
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
    """Read a decimal number times 10 ** shift, rounded down, without passing through a float."""
    cdef bint negative = skip(&text, c'-'), dropped = False, shrinks, is_signed = False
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
        is_signed = shrinks or skip(&text, c'+')
        if not read_digits(&text, 1, 3, &exponent):
            return False
        if shrinks:
            exponent = -exponent
    # 1.41562E+12 is a time that a spreadsheet or printf has rounded. Java's 1.41562E12 has only lost its zeros.
    if text.at != text.end or whole + decimals == 0 or (exponent > decimals and is_signed and decimals <= 6):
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
    for _ in range(wanted):
        if multiply_overflows(total, 10, &total):
            return False
    ticks[0] = -total - dropped if negative else total
    return True


cdef bint read_json_date(Unread text, int digits, int64_t* ticks) noexcept nogil:
    """Read the rest of .NET's /Date(1738155907000+0100)/ after the bracket. The offset does not change the instant."""
    cdef Unread number = text
    skip(&text, c'-')
    while at_digit(&text):
        text.at += 1
    number.end = text.at
    if text.end - text.at == 7:
        text.at += 5
    return skip_text(&text, b")/") and text.at == text.end and read_number(number, digits - 3, ticks)


cdef inline int two_digits(const uint8_t* at) noexcept nogil:
    """Return the value of two digits, or a negative number if either character is not a digit."""
    return (at[0] - 48) * 10 + at[1] - 48 if (<uint8_t>(at[0] - 48) < 10) & (<uint8_t>(at[1] - 48) < 10) else -10_000


cdef inline uint8_t read_usual(Unread text, int digits, int64_t* ticks) noexcept nogil:
    """Read 2025-01-29T13:05:07, with an optional fraction and Z, from fixed positions. Return the time's kind."""
    cdef const uint8_t* at = text.at
    cdef Civil time
    if text.end - at < 19 or not (at[4] == at[7] == c'-' and at[13] == at[16] == c':' and at[10] in b"T "):
        return UNREADABLE
    time.year, time.month, time.day = two_digits(at) * 100 + two_digits(at + 2), two_digits(at + 5), two_digits(at + 8)
    time.hour, time.minute, time.second = two_digits(at + 11), two_digits(at + 14), two_digits(at + 17)
    time.day_of_year = time.days_after = time.nanosecond = time.half_day = time.offset = 0
    text.at += 19
    if (time.year | time.hour | time.minute | time.second) < 0:
        return UNREADABLE
    if skip(&text, c'.') and not read_fraction(&text, &time.nanosecond):
        return UNREADABLE
    cdef uint8_t kind = INSTANT if skip(&text, c'Z') else ZONELESS
    return kind if text.at == text.end and to_ticks(&time, digits, ticks) else UNREADABLE


cdef struct Rules:
    const char* pattern
    int digits, number_digits, order


cdef inline uint8_t read_time(Unread whole, const Rules* rules, Civil* time, int64_t* ticks) noexcept nogil:
    cdef Unread text
    cdef bint matched = False
    if rules.pattern != NULL:
        text = whole
        matched = read_pattern(&text, rules.pattern, time) and text.at == text.end
    elif whole.end - whole.at > 2 and whole.at[0] == c'[' and (whole.end - 1)[0] == c']':
        whole.at += 1
        whole.end -= 1
    if not matched and rules.number_digits >= 0 and read_number(whole, rules.digits - rules.number_digits, ticks):
        return INSTANT
    if rules.pattern == NULL:
        matched = read_any_spelling(whole, rules.order, time)
        if not matched and skip_text(&whole, b"/Date(") and read_json_date(whole, rules.digits, ticks):
            return INSTANT
    if matched and to_ticks(time, rules.digits, ticks):
        return INSTANT if time.has_offset else ZONELESS if time.zone.at == NULL else NAMED
    ticks[0] = 0
    return UNREADABLE


def parse_times(
    const offset_t[::1] offsets, const uint8_t[::1] text, bytes pattern, int digits, int number_digits, int order
):
    """Return each value's ticks (10 ** digits per second) and kind, and the span of each NAMED value's zone name.

    Without a `pattern`, every unambiguous format is accepted. Plain numbers count in units of 10 ** -number_digits
    seconds, or are unreadable if `number_digits` is negative.
    """
    if not (0 <= digits <= 9 and number_digits <= digits):
        raise ValueError("The target unit must be from seconds to nanoseconds, and no coarser than the numbers' unit.")
    cdef Py_ssize_t row, rows = offsets.shape[0] - 1, named = 0
    all_ticks, all_kinds, all_names = np.zeros(rows, np.int64), np.zeros(rows, np.uint8), np.empty((rows, 2), np.int64)
    cdef int64_t[::1] ticks = all_ticks
    cdef uint8_t[::1] kinds = all_kinds
    cdef int64_t[:, ::1] names = all_names
    cdef Rules rules = Rules(NULL, digits, number_digits, order)
    cdef Civil time
    cdef Unread value
    cdef uint8_t kind
    cdef const uint8_t* start = &text[0] if text.shape[0] else NULL
    if pattern is not None:
        rules.pattern = pattern
    with nogil:
        for row in range(rows):
            if 0 <= offsets[row] < offsets[row + 1] <= text.shape[0]:
                value = trimmed(start + offsets[row], start + offsets[row + 1])
                kind = read_usual(value, digits, &ticks[row]) if rules.pattern == NULL else UNREADABLE
                kinds[row] = kind = kind or read_time(value, &rules, &time, &ticks[row])
                if kind == NAMED:
                    names[named, 0], names[named, 1] = time.zone.at - start, time.zone.end - start
                    named += 1
    return all_ticks, all_kinds, all_names[:named]


def parse_literal(bytes literal not None):
    """Parse one time of any year into (nanoseconds, has an offset, zone name), or return None if it is invalid.

    This is for options, so it also accepts ISO 8601 forms that would be ambiguous in a column, such as 20250129.
    """
    cdef const uint8_t* start = literal
    cdef Unread whole = trimmed(start, start + len(literal))
    cdef Civil time
    cdef int64_t seconds = 0
    if (read_any_spelling(whole, NO_ORDER, &time) or read_short_form(whole, &time)) and to_ticks(&time, 0, &seconds):
        zone = None if time.has_offset or time.zone.at == NULL else literal[time.zone.at - start:time.zone.end - start]
        return <object>seconds * 1_000_000_000 + time.nanosecond, time.has_offset, zone
    return None
