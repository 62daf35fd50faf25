"""Infers from a sample what a text column holds, and converts the column to that type."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import is_true, nulls_of
from engine._arrow.bad_cells import BadCells
from engine._arrow.rows import plain
from engine._arrow.types import FLOAT64, Array, timestamp_type
from engine._times.spelling import NULL_WORDS, Meaning, Spelling
from engine._times.text import parse_lengths
from engine._times.ticks import Ticks
from engine._times.values import (
    NO_DURATION,
    NO_TIME,
    OTHER_KIND,
    are_numbered_dates,
    bad_cells,
    count_durations,
    count_times,
    read_moments,
    without_guessing,
)
from engine._times.zones import arrow_name

REAL = r"(?i)^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)$"
_DIGITS = r"^\s*[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?\s*$"
_TOO_LONG_FOR_A_FLOAT = r"^\s*[+-]?[0-9]{17,}\s*$"
_NO_NUMBER = "which is not a number. Leave such rows out with where, or give the column a type in column_types."
_UNSETTLED = (
    "and the job has seen no value that tells the column's type. Give the type in column_types, or convert the text "
    "with float(), time() or seconds()."
)


def without_null_words(texts: Array) -> Array:
    return texts.filter(~is_true(pc.is_in(texts, pa.array(NULL_WORDS, texts.type))))


def meaning_of_texts(texts: Array, spelling: Spelling, *, may_be_words: bool) -> Meaning:
    """Infer the type of non-null texts. With `may_be_words`, a type other than text needs a majority of them."""
    texts = without_null_words(texts)
    least = len(texts) // 2 if may_be_words else 0
    counts = (count_times(texts, each) for each in (spelling, replace(spelling, format=None)))
    times = max(*counts, int(are_numbered_dates(texts).sum()))
    numbers, durations = pc.match_substring_regex(texts, _DIGITS).true_count, count_durations(texts)
    if times > least and times >= numbers:
        return kind_of_times(texts, spelling)
    if durations > least and durations >= numbers:
        return "duration"
    if spelling.unit and pc.match_substring_regex(texts, _TOO_LONG_FOR_A_FLOAT).true_count > least:
        return "instant"
    if numbers > least:
        return "number"
    return "text"


def kind_of_times(texts: Array, spelling: Spelling) -> Meaning:
    """Return "instant" if a zone is set or the first readable time has an offset, and otherwise "wall time"."""
    ticks, _, zoned = read_moments(texts, spelling)
    return "instant" if spelling.zone or zoned[ticks.valid][:1].any() else "wall time"


def arrow_type(meaning: Meaning, spelling: Spelling) -> pa.DataType:
    """Return the type that `read_values` gives."""
    if meaning in ("instant", "wall time"):
        zone = arrow_name(spelling.zone or "UTC") if meaning == "instant" else None
        return timestamp_type("ns" if spelling.unit == "ns" else "us", zone)
    return pa.duration("us") if meaning == "duration" else FLOAT64 if meaning == "number" else pa.null()


def read_values(name: str, texts: Array, meaning: Meaning, spelling: Spelling) -> tuple[Array, list[BadCells]]:
    """Convert a text column to the type for `meaning`. Values that do not fit become null and are reported."""
    texts = plain(texts).cast(pa.large_string())
    if meaning == "undecided":
        why = NO_TIME if spelling.type_of(name).is_time else _UNSETTLED
        return nulls_of(len(texts)), bad_cells(name, texts, is_true(texts.is_null()), why)
    if meaning == "number":
        trimmed = pc.utf8_trim_whitespace(texts)
        fits = pc.match_substring_regex(trimmed, REAL)
        numbers = pc.utf8_ltrim(pc.if_else(fits, trimmed, None), "+").cast(FLOAT64)
        return numbers, bad_cells(name, texts, is_true(fits), _NO_NUMBER)
    if meaning == "duration":
        ticks = parse_lengths(texts)
        bad = bad_cells(name, texts, ticks.valid, NO_DURATION)
    else:
        ticks, _, zoned = read_moments(texts, without_guessing(spelling))
        alike = zoned == (meaning == "instant")
        bad = bad_cells(name, texts, ticks.valid, NO_TIME) + bad_cells(name, texts, alike | ~ticks.valid, OTHER_KIND)
        ticks = Ticks(ticks.values, ticks.valid & alike)
    return ticks.to_arrow().view(arrow_type(meaning, spelling)), bad
