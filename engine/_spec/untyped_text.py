"""Keeps text that has no settled type from being put in a wrong order."""

from collections.abc import Iterable

import pyarrow.compute as pc

from engine._arrow.rows import null_unless, plain
from engine._arrow.types import Array
from engine._errors import InputError
from engine._times.meanings import meaning_of_texts
from engine._times.spelling import Spelling

_SAMPLE_VALUES = 64
_SORTS_AS_TEXT = r"^(\d\d:\d\d(:\d\d(\.\d+)?)?|\d{4}-\d\d-\d\d([T ][\d:.]+Z?)?)$"


def is_untyped(name: str, spelling: Spelling) -> bool:
    """Return whether a text's order must be checked. A run that began in format 2 keeps the order that it had."""
    type = spelling.type_of(name)
    return type.meaning is None and not (type.is_time or spelling.guesses_order)


def check_text_order(name: str, texts: Array, guards: Iterable[Array] = ()) -> None:
    """Refuse times and durations whose order as text is not that of their values, in the rows that pass the guards."""
    for guard in guards:
        texts = null_unless(texts, guard)
    sample = plain((texts.drop_null() if texts.null_count else texts)[:_SAMPLE_VALUES])
    if not pc.match_substring_regex(sample, r"\d").true_count:
        return
    others = sample.filter(pc.invert(pc.match_substring_regex(sample, _SORTS_AS_TEXT)))
    if len(others) and meaning_of_texts(sample, Spelling(), may_be_words=True) not in ("text", "number"):
        raise InputError(
            f"The text {name[:200]!r} holds times or durations, such as {others[0].as_py()!r:.80}, and cannot be put "
            "in order: it is computed after a window or a join, and the first rows did not show its type. "
            "Convert it with seconds() or time(), or compute it in the columns of the first stage."
        )


def with_seconds(texts: Array) -> Array:
    """Complete times of day such as 10:00, so that they can be compared with those such as 09:30:00."""
    return pc.replace_substring_regex(texts, r"^(\d\d?:\d\d)$", r"\1:00")
