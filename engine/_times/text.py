"""Times written as text: formats, the call into the parser, and advice on what it cannot read."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, validity
from engine._arrow.types import Array
from engine._errors import JobError
from engine._kernels.text.times import parse_times
from engine._times.ticks import DIGITS

MAX_FORMAT_LENGTH = 200
NUMBER = re.compile(r"\s*[+-]?[0-9]{1,30}([.,][0-9]*)?([eE][+-]?[0-9]{1,2})?\s*")
_DIRECTIVES = "YymbdjaHMSfpz%"
_SYNONYMS = {
    **{"F": "%Y-%m-%d", "D": "%m/%d/%y", "T": "%H:%M:%S", "R": "%H:%M", "r": "%H:%M:%S %p"},
    **{"B": "%b", "h": "%b", "A": "%a", "e": "%d", "I": "%H", "Z": "%z"},
}


def compile_format(time_format: str) -> bytes:
    """A strptime format in the directives that the parser knows. Raises JobError for one that it cannot follow."""
    if len(time_format) > MAX_FORMAT_LENGTH or not time_format.replace("\t", " ").isprintable():
        raise JobError(f"time_format must be at most {MAX_FORMAT_LENGTH} printable characters.")

    def translate(match: re.Match[str]) -> str:
        letter = match[1]
        if letter in _SYNONYMS:
            return _SYNONYMS[letter]
        if letter and letter in _DIRECTIVES:
            return f"%{letter}"
        known = " ".join(f"%{each}" for each in sorted([*_DIRECTIVES, *_SYNONYMS], key=str.lower))
        cure = "For epoch numbers, set time_unit instead." if letter == "s" else f"Choose from {known}."
        raise JobError(f"time_format has the unknown directive {match[0]!r}. {cure}")

    pattern = re.sub(r"%[-:]?(.?)", translate, time_format.strip())
    used = set(re.findall("%(.)", pattern))
    if not used & {"Y", "y"}:
        raise JobError(f"time_format {time_format!r} has no year. Write it as for strptime: '%d/%m/%Y %H:%M:%S'.")
    if "I" in re.findall("%[-:]?(.)", time_format) and "p" not in used:
        raise JobError(f"time_format {time_format!r} has a 12-hour clock (%I) but no %p. Add %p, or use %H.")
    letters = [letter for letter in re.findall("%(.)", pattern) if letter not in "%z"]
    if len(letters) != len(set(letters)):
        raise JobError(f"time_format {time_format!r} reads one field twice. %m is the month, and %M the minute.")
    return pattern.encode()


def parse_text(
    array: Array, pattern: bytes | None, unit: str, number_unit: str | None
) -> tuple[Int64s, NDArray[np.uint8]]:
    """Each value's ticks in `unit`, and its kind: UNREADABLE (nulls too), ZONELESS or INSTANT."""
    if not len(array):
        return np.empty(0, np.int64), np.empty(0, np.uint8)
    if not pa.types.is_string(array.type):
        array = array.cast(pa.large_string())
    buffers: list[Any] = array.buffers()
    _, offsets, text = buffers
    width = np.dtype(np.int32 if pa.types.is_string(array.type) else np.int64)
    ticks, kinds = parse_times(
        np.frombuffer(offsets, width, len(array) + 1, array.offset * width.itemsize),
        np.frombuffer(text or b"", np.uint8),
        pattern,
        DIGITS[unit],
        DIGITS[number_unit] if number_unit else -1,
    )
    return ticks, kinds * validity(array) if array.null_count else kinds


def day_month_advice(text: str) -> str | None:
    """The formats to choose between, if `text` is a date whose day and month could change places."""
    date = re.fullmatch(
        r"\d\d?([-/.])\d\d?\1(\d{4}|\d\d)(?:([ T,]+)\d\d?:\d\d(:\d\d)?([.,]\d+)?( ?[AaPp][Mm])?( ?(?:Z|[+-][\d:]+))?)?",
        text.strip(),
    )
    if not date:
        return None
    mark, year, gap, seconds, fraction, half_day, offset = date.groups()
    rest = "%Y" if len(year) == 4 else "%y"
    if gap:
        rest += gap + ("%I:%M" if half_day else "%H:%M") + (":%S" if seconds else "")
        rest += f"{fraction[0]}%f" if fraction else ""
        for part, directive in ((half_day, "%p"), (offset, "%z")):
            rest += (" " * part.startswith(" ") + directive) if part else ""
    return (
        "The order of day and month is never guessed. Set time_format to "
        f"'%d{mark}%m{mark}{rest}' if the day comes first, or to '%m{mark}%d{mark}{rest}' if the month does."
    )
