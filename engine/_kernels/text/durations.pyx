"""Parses durations as programs write them: 0 days 00:01:30, 0:01:30, PT1M30S and 1m30s."""

import numpy as np

from libc.stdint cimport int64_t, uint8_t

from engine._kernels.text.cursor cimport (
    Unread, add_overflows, at_digit, multiply_overflows, offset_t, read_digits, read_fraction, read_word, skip,
    skip_spaces, skip_text, trimmed,
)

cdef int64_t SECOND = 1_000_000_000, MINUTE = 60 * SECOND, HOUR = 60 * MINUTE, DAY = 24 * HOUR
# A capital M could be a month or a million, so letters count in lower case only.
cdef const char* UNIT_WORDS = b"days hours minutes mins seconds secs "
cdef int64_t[7] WORD_NANOS = [0, DAY, HOUR, MINUTE, MINUTE, SECOND, SECOND]


cdef struct Amount:
    int64_t whole
    int billionths, sign


cdef inline int read_sign(Unread* text) noexcept nogil:
    return 1 if skip(text, c'+') or not skip(text, c'-') else -1


cdef inline bint read_amount(Unread* text, Amount* amount) noexcept nogil:
    amount[0] = Amount(0, 0, read_sign(text))
    if not at_digit(text):
        return False
    while at_digit(text):
        if amount.whole >= 100_000_000_000_000_000LL:
            return False
        amount.whole = amount.whole * 10 + text.at[0] - 48
        text.at += 1
    return not skip(text, c'.') or read_fraction(text, &amount.billionths)


cdef inline bint add(int64_t* nanos, Amount amount, int64_t unit) noexcept nogil:
    cdef int64_t part = amount.billionths * (unit // SECOND) if unit >= SECOND else amount.billionths * unit // SECOND
    cdef int64_t whole
    return not (
        multiply_overflows(amount.whole, unit * amount.sign, &whole)
        or add_overflows(nanos[0], whole, nanos) or add_overflows(nanos[0], part * amount.sign, nanos)
    )


cdef int64_t read_unit(Unread* text) noexcept nogil:
    """Read a unit, and return its length in nanoseconds, or 0 if there is none."""
    cdef int word = read_word(text, UNIT_WORDS)
    if word:
        return WORD_NANOS[word]
    if skip_text(text, b"ms"):
        return 1_000_000
    if skip_text(text, b"us") or skip_text(text, b"\xc2\xb5s") or skip_text(text, b"\xce\xbcs"):
        return 1_000
    if skip_text(text, b"ns"):
        return 1
    return SECOND if skip(text, c's') else MINUTE if skip(text, c'm') else HOUR if skip(text, c'h') else (
        DAY if skip(text, c'd') else 0
    )


cdef bint read_clock(Unread text, Amount hours, int64_t* nanos) noexcept nogil:
    """Read the rest of H:MM:SS after the first colon. Seconds are required, since 3:25 could mean minutes."""
    cdef int minutes, seconds, fraction = 0
    return (
        read_digits(&text, 2, 2, &minutes) and skip(&text, c':') and read_digits(&text, 2, 2, &seconds)
        and (not skip(&text, c'.') or read_fraction(&text, &fraction))
        and text.at == text.end and minutes < 60 and seconds < 60
        and add(nanos, hours, HOUR) and add(nanos, Amount(minutes * 60 + seconds, fraction, hours.sign), SECOND)
    )


cdef bint read_iso(Unread text, int sign, int64_t* nanos) noexcept nogil:
    """Read an ISO 8601 duration after its P. Months and years are rejected, since their length varies."""
    cdef Amount amount
    cdef bint in_time = False
    cdef int64_t unit
    while True:
        in_time |= skip(&text, c'T')
        if not read_amount(&text, &amount):
            return False
        amount.sign *= sign
        if in_time:
            unit = HOUR if skip(&text, c'H') else MINUTE if skip(&text, c'M') else SECOND * skip(&text, c'S')
        else:
            unit = DAY if skip(&text, c'D') else 7 * DAY * skip(&text, c'W')
        if not (unit and add(nanos, amount, unit)):
            return False
        if text.at == text.end:
            return True


cdef bint read_duration(Unread whole, int64_t* nanos) noexcept nogil:
    cdef Unread text = whole
    cdef Amount amount
    cdef int64_t unit, larger = DAY + 1
    cdef int days, hours, sign = read_sign(&text)
    if skip(&text, c'P'):
        return read_iso(text, sign, nanos)
    if read_digits(&text, 1, 6, &days) and skip(&text, c'.') and read_digits(&text, 2, 2, &hours) and skip(&text, c':'):
        return read_clock(text, Amount(24 * days + hours, 0, sign), nanos)  # .NET writes 1.02:03:04.
    text = whole
    while read_amount(&text, &amount):
        if skip(&text, c':'):  # The clock part has its own sign: "-1 day, 23:59:59" is minus one second.
            return larger >= DAY and not amount.billionths and read_clock(text, amount, nanos)
        amount.sign = min(amount.sign, sign)  # In Go's -1m30s, one sign covers all parts.
        skip_spaces(&text)
        unit = read_unit(&text)
        if not (0 < unit < larger and add(nanos, amount, unit)):
            return False
        if text.at == text.end:
            return True
        larger = unit
        skip(&text, c',')
        skip_spaces(&text)
    return False


def parse_durations(const offset_t[::1] offsets, const uint8_t[::1] text):
    """Return each value's length in nanoseconds, and a mask of the values that are valid durations."""
    cdef Py_ssize_t row, rows = offsets.shape[0] - 1
    all_nanos, all_valid = np.zeros(rows, np.int64), np.zeros(rows, np.uint8)
    cdef int64_t[::1] nanos = all_nanos
    cdef uint8_t[::1] valid = all_valid
    cdef const uint8_t* start = &text[0] if text.shape[0] else NULL
    with nogil:
        for row in range(rows):
            if 0 <= offsets[row] < offsets[row + 1] <= text.shape[0]:
                valid[row] = read_duration(trimmed(start + offsets[row], start + offsets[row + 1]), &nanos[row])
    return all_nanos, all_valid.view(np.bool_)
