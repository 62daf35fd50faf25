"""The options of a flow's `rolling` step, and the parsing of its columns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine._errors import JobError
from engine._spec.aggregates import KINDS, Aggregate, BuiltIn, Merge
from engine._spec.attributes import set_attributes
from engine._spec.formulas import parse_formula
from engine._spec.grammar import LONGEST_TEXT, call_text, column_name, quote
from engine._spec.option_values import choice, name_list, named, optional_span
from engine._spec.quantities import Duration, DurationLike, parse_count, show

MOST_FRAME_ROWS = 1_000_000_000
MOST_CALLS = 1_000


@dataclass(frozen=True)
class Frame:
    """The rows of a key that a call takes for each row. With neither `over` nor `rows`, these are all rows so far."""

    over: Duration | None = None
    rows: int | None = None
    closed: str = "right"

    @property
    def is_bounded(self) -> bool:
        return self.over is not None or self.rows is not None

    def __str__(self) -> str:
        closed = None if self.closed == "right" else self.closed
        return call_text("", over=self.over, rows=self.rows, closed=closed)[1:-1]


@dataclass(frozen=True)
class Lag(Aggregate):
    """The value in the first row of a frame of rows, or null until that frame is full."""

    column: str


class FramedCall(NamedTuple):
    aggregate: Aggregate
    frame: Frame

    def __str__(self) -> str:
        if isinstance(self.aggregate, Lag):
            return call_text("lag", quote(self.aggregate.column), self.frame.rows)
        name, _, arguments = str(self.aggregate)[:-1].partition("(")
        return call_text(name, arguments or None, str(self.frame) or None)


def _frame(over: str | None, rows: str | None, closed: str) -> Frame:
    closed = choice(closed.lower(), "A frame's closed", ("right", "left", "both"))
    if over is not None and rows is not None:
        raise JobError("A frame is a length of time or a number of rows. Give over or rows, and not both.")
    if closed == "both" and over is None:
        raise JobError("closed=both includes the start of a length of time. Give over too, or leave closed out.")
    count = None if rows is None else parse_count(rows, "A frame's rows", MOST_FRAME_ROWS)
    return Frame(optional_span(over, "A frame's over", zero=closed == "both"), count, closed)


def _with_frame(kind: type[Aggregate]) -> Callable[..., FramedCall]:
    """Return a function that takes the arguments of an aggregate, and then those of a frame."""

    def make(
        *arguments: Any, over: str | None = None, rows: str | None = None, closed: str = "right", **keywords: Any
    ) -> FramedCall:
        return FramedCall(kind(*arguments, **keywords), _frame(over, rows, closed))

    of_frame = (each for each in inspect.signature(make).parameters.values() if each.kind is each.KEYWORD_ONLY)
    make.__signature__ = inspect.Signature([*inspect.signature(kind).parameters.values(), *of_frame])  # type: ignore[attr-defined]
    return make


def _lag(column: str, n: str = "1") -> FramedCall:
    frame = Frame(rows=parse_count(n, "The n of lag()", MOST_FRAME_ROWS), closed="left")
    return FramedCall(Lag(column_name(column, "The argument of lag()")), frame)


_MAKERS = {name: _with_frame(kind) for name, kind in KINDS.items() if kind is not Merge} | {"lag": _lag}


class RollingColumn:
    """An expression over a row's columns and calls. Its tree reads each call as a column, named as in `calls`."""

    def __init__(self, text: str) -> None:
        self.expression, self.calls = parse_formula(text, _MAKERS)

    def __str__(self) -> str:
        return str(self.expression)

    def __repr__(self) -> str:
        return repr(str(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RollingColumn) and (self.expression, self.calls) == (other.expression, other.calls)

    def __hash__(self) -> int:
        return hash(self.expression)

    def __reduce__(self) -> tuple[Any, ...]:
        return RollingColumn, (str(self),)


def _column(value: object) -> RollingColumn:
    if not isinstance(value, str | RollingColumn | BuiltIn):
        raise JobError(f"{show(value)} is not a rolling column. Give text such as 'sum(amount, over=1h)'.")
    if len(text := str(value).strip()) > LONGEST_TEXT:
        raise JobError(f"A rolling column can have {LONGEST_TEXT:,} characters, and this one has {len(text):,}.")
    return RollingColumn(text)


def key_columns(value: object) -> tuple[str, ...]:
    key = name_list(value, "key")
    if len(set(key)) < len(key):
        raise JobError(f"key names a column twice: {show(list(key))}. Remove one.")
    return key


@dataclass(frozen=True, init=False)
class Rolling:
    """Adds to each row values over the earlier rows of its key."""

    key: tuple[str, ...]
    """The columns that tell keys apart. With none, all rows have one key."""
    columns: Mapping[str, RollingColumn]
    """The columns to add or replace, by name."""
    forget_after: Duration | None
    """A key that has had no row for longer than this starts afresh. By default, none does."""

    def __init__(
        self,
        *,
        key: str | Sequence[str] | None = None,
        columns: Mapping[str, object],
        forget_after: DurationLike | None = None,
    ) -> None:
        example = "{'total': 'sum(amount, over=1h)'}"
        parsed = named(columns, "columns", _column, example)
        if not parsed:
            raise JobError(f"rolling needs at least one column, as in columns={example}.")
        if (count := sum(len(each.calls) for each in parsed.values())) > MOST_CALLS:
            raise JobError(f"rolling can have {MOST_CALLS:,} calls, and this one has {count:,}. Split it into two.")
        span = optional_span(forget_after, "forget_after", zero=True)
        set_attributes(self, key=key_columns(key), columns=parsed, forget_after=span)

    @property
    def calls(self) -> list[FramedCall]:
        """The calls of all columns, each once."""
        return list(dict.fromkeys(call for column in self.columns.values() for call in column.calls.values()))

    @property
    def durations(self) -> list[Duration]:
        return [each for each in (self.forget_after, *(call.frame.over for call in self.calls)) if each is not None]

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that make an equal step, as plain text, lists and dicts."""
        options = {"key": list(self.key), "columns": {name: str(each) for name, each in self.columns.items()}}
        return options if self.forget_after is None else options | {"forget_after": str(self.forget_after)}

    def __hash__(self) -> int:
        return hash((self.key, frozenset(self.columns), self.forget_after))

    def __str__(self) -> str:
        return call_text("rolling", **{name: repr(value) for name, value in self.options.items()})
