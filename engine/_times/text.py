"""Parses times written as text, checks formats, and gives advice on text that cannot be read."""

import re
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, buffer_of, int64_array, is_true, text_buffers, validity
from engine._arrow.types import Array
from engine._errors import JobError
from engine._kernels.text.durations import parse_durations
from engine._kernels.text.times import INSTANT, NAMED, UNREADABLE, ZONELESS, parse_times
from engine._times.spelling import Spelling
from engine._times.ticks import DIGITS, Ticks
from engine._times.zone_names import known_names, named_zone
from engine._times.zones import to_instants

MAX_FORMAT_LENGTH = 200
NUMBER = re.compile(r"\s*[+-]?[0-9]{1,30}([.,][0-9]*)?([eE][+-]?[0-9]{1,2})?\s*")
_DIRECTIVES = "YymbdjaHMSfpzZ%"
_SYNONYMS = {
    **{"F": "%Y-%m-%d", "D": "%m/%d/%y", "T": "%H:%M:%S", "R": "%H:%M", "r": "%H:%M:%S %p"},
    **{"B": "%b", "h": "%b", "A": "%a", "e": "%d", "I": "%H"},
}


@lru_cache(maxsize=64)
def compile_format(time_format: str) -> bytes:
    """Translate a strptime format to the parser's directives. Raise JobError if it is invalid or unsupported."""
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
    letters = [letter for letter in re.findall("%(.)", pattern) if letter not in "%zZ"]
    if len(letters) != len(set(letters)):
        raise JobError(f"time_format {time_format!r} reads one field twice. %m is the month, and %M the minute.")
    return pattern.encode()


def parse_text(array: Array, spelling: Spelling, unit: str) -> tuple[Int64s, NDArray[np.uint8]]:
    """Return each value's ticks in `unit` and its kind: ZONELESS, INSTANT, or UNREADABLE (also for nulls)."""
    offsets, text = text_buffers(array)
    pattern = None if spelling.format is None else compile_format(spelling.format)
    number_digits = DIGITS[spelling.unit] if spelling.unit else -1
    ticks, kinds, spans = parse_times(offsets, text, pattern, DIGITS[unit], number_digits, spelling.order)
    if len(spans):
        # The spans serve as offsets, so the even items are zone names and the odd items are the text between them.
        cuts = [None, buffer_of(spans), buffer_of(text)]
        names = pa.Array.from_buffers(pa.large_binary(), spans.size - 1, cuts)
        _apply_names(ticks, kinds, names.take(int64_array(np.arange(0, spans.size, 2))), spelling, 10 ** DIGITS[unit])
    return ticks, kinds * validity(array) if array.null_count else kinds


def _apply_names(ticks: Int64s, kinds: NDArray[np.uint8], names: Any, spelling: Spelling, per_second: int) -> None:
    """Resolve the zone name of each NAMED time, updating `ticks` and `kinds` in place."""
    named, coded = np.flatnonzero(kinds == NAMED), names.cast(pa.large_string()).dictionary_encode()
    kinds[named] = UNREADABLE
    known = known_names(spelling.zone, long=bool(pc.match_substring(coded.dictionary, "/").true_count))
    for code in np.flatnonzero(is_true(pc.is_in(coded.dictionary, pa.array(known, pa.large_string())))).tolist():
        rows, name = named[coded.indices.to_numpy() == code], coded.dictionary[code].as_py()
        if name == spelling.zone:
            kinds[rows] = ZONELESS
        elif zone := named_zone(name, spelling.zone):
            wall = Ticks(ticks[rows], np.ones(len(rows), np.bool_))
            ticks[rows], valid = to_instants(wall, zone, per_second, spelling.ambiguous)
            kinds[rows] = INSTANT * valid


def parse_lengths(array: Array) -> Ticks:
    """Parse durations, rounded to microseconds."""
    nanos, valid = parse_durations(*text_buffers(array))
    return Ticks((nanos + 500) // 1000, valid & validity(array))


def spelling_advice(text: str) -> str:
    """Return advice for text that matches none of the formats that are read without `time_format`."""
    if zone := re.search(r"[0-9]:[0-9.,]{2,}(?: ?[AP]M)? ?(?![AP]M|UTC|GMT)([A-Z]{3,5})\b", text):
        return (
            f"If it is a real date, then {zone[1]} stands for several zones or for none. "
            "Set time_zone to the one that is meant, such as 'America/Chicago'."
        )
    return day_month_advice(text) or (
        "It is not a real date in ISO 8601, such as 2025-01-29T13:05:00Z. "
        "For another spelling, set time_format, as for strptime."
    )


def day_month_advice(text: str) -> str | None:
    """Suggest a day-first and a month-first format if `text` is a date that fits both. Otherwise return None."""
    date = re.fullmatch(
        r"\d\d?([-/.])\d\d?\1(\d{4}|\d\d)(?:([ T,]+)\d\d?:\d\d(:\d\d)?([.,]\d+)?( ?[AaPp][Mm])?( ?(?:Z|[+-][\d:]+))?)?",
        " ".join(text.split()),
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
    if len(year) == 2 and int(text.split(mark)[0]) > 12:
        day_first = f"%d{mark}%m{mark}{rest}"
        return f"The date may begin with its day or its year. If that is the day, set time_format to {day_first!r}."
    return (
        "The column leaves the order of day and month in doubt. Set time_format to "
        f"'%d{mark}%m{mark}{rest}' if the day comes first, or to '%m{mark}%d{mark}{rest}' if the month does."
    )
