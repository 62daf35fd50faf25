"""Checks the value of each option, and converts it to the form in which a job keeps it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

import numpy as np
import pyarrow as pa

from engine._errors import JobError
from engine._spec.aggregates import Aggregate
from engine._spec.attributes import stable_text
from engine._spec.expressions import ExpressionLike
from engine._spec.grammar import column_name
from engine._spec.quantities import Duration, DurationLike, Instant, InstantLike, parse_instant, parse_span, show
from engine._spec.ranks import Ranking
from engine._spec.watermarks import Strategy
from engine._spec.windows import Window
from engine._times.spelling import Ambiguous
from engine._times.ticks import TimeUnit

T = TypeVar("T")

EmitMode: TypeAlias = Literal["final", "updates", "changelog"]
Order: TypeAlias = Literal["input", "arrival"]
OnInvalid: TypeAlias = Literal["raise", "reject", "arrival"]


class StageOptions(TypedDict, total=False):
    """The arguments of `Job.then`."""

    window: Window | str
    key: str | Sequence[str] | None
    aggregates: Mapping[str, Aggregate | str] | None
    columns: Mapping[str, ExpressionLike] | None
    where: ExpressionLike | None
    lookup: Mapping[str, object] | None
    dedupe: str | Sequence[str] | None
    dedupe_for: DurationLike | None
    fill: DurationLike | None
    having: ExpressionLike | None
    rank: Ranking | str | None
    emit: EmitMode


class Changes(StageOptions, total=False):
    """The arguments of `Job`, for `Job.replace`."""

    time: str
    watermark: Strategy | str | None
    allowed_lateness: DurationLike | None
    early: DurationLike | None
    arrival: str | None
    partition: str | None
    known_partitions: Iterable[object] | Literal["scan"] | None
    idle_after: DurationLike | None
    max_hold: DurationLike | None
    watermark_per: Literal["key"] | None
    watermark_interval: DurationLike | None
    align: DurationLike | None
    order: Order
    confirm_rows: int
    max_future: DurationLike | None
    valid_range: Sequence[InstantLike | None] | None
    on_invalid: OnInvalid
    time_unit: TimeUnit | None
    time_format: str | None
    time_zone: str | None
    ambiguous: Ambiguous | None
    keep: str | Sequence[str] | bool | None
    then: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None


class FrozenMapping(Mapping[str, T]):
    """A read-only mapping which, unlike `MappingProxyType`, can be pickled."""

    def __init__(self, items: Mapping[str, T]) -> None:
        self._items = dict(items)

    def __getitem__(self, name: str) -> T:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


def optional_span(value: object, name: str, *, zero: bool) -> Duration | None:
    return None if value is None else parse_span(value, name, zero=zero)


def choice(value: object, name: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise JobError(f"{name} cannot be {show(value)}. Choose from {', '.join(map(repr, choices))}.")
    return choices[choices.index(value)]


def name_list(value: object, name: str) -> tuple[str, ...]:
    if value is None:
        return ()
    if isinstance(value, str | bytes | Set | Mapping) or not isinstance(value, Iterable):
        return (column_name(value, f"{name}, unless it is a list,"),)
    return tuple(column_name(item, f"Each item of {name}") for item in value)


def named(value: object, name: str, parse: Callable[[Any], T], example: str) -> Mapping[str, T]:
    if not isinstance(value, Mapping):
        raise JobError(f"{name} cannot be {show(value)}. Give each a name, as in {example}.")
    parsed = {}
    for label, item in value.items():
        column = column_name(label, f"Each name in {name}")
        try:
            parsed[column] = parse(item)
        except JobError as error:
            # In TOML, every line below a [table] belongs to it.
            misplaced = (
                f" If you mean the option {label}, put it above [{name}]." if label in Changes.__annotations__ else ""
            )
            cause, *pointer = str(error).partition("\n")
            raise JobError(f"In {name}, {show(label)}: {cause}{misplaced}{''.join(pointer)}") from None
    return FrozenMapping(parsed)


def parse_known_partitions(value: Any) -> tuple[Any, ...] | str | None:
    if value is None or (isinstance(value, str) and value == "scan"):
        return value
    wrong = f"known_partitions cannot be {show(value)}. Give a list of the partition column's values, or 'scan'."
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise JobError(wrong)
    values = [_python_value(item) for item in value]
    try:
        return tuple(dict.fromkeys(sorted(values, key=stable_text) if isinstance(value, Set) else values))
    except TypeError:
        raise JobError(wrong) from None


def _python_value(value: Any) -> object:
    if isinstance(value, pa.Scalar):
        return value.as_py()
    # For a time in nanoseconds, `item()` would give a bare integer.
    return value.item() if isinstance(value, np.generic) and value.dtype.kind not in "mM" else value


def parse_valid_range(value: object) -> tuple[Instant | None, Instant | None] | None:
    if value is None:
        return None
    if isinstance(value, str | bytes) or not isinstance(value, Sequence) or len(value) != 2:
        raise JobError(f"valid_range cannot be {show(value)}. Give a start and an end; None or '' leaves one open.")
    # TOML and flags have no None.
    start, end = (
        None if bound is None or (isinstance(bound, str) and not bound) else parse_instant(bound, "A valid_range bound")
        for bound in value
    )
    if start and end and start.zoned == end.zoned and start.nanos >= end.nanos:
        raise JobError(f"valid_range would reject every row: its start, {start}, must be before its end, {end}.")
    return (start, end) if start or end else None


def parse_time_format(value: object) -> str | None:
    if value is None or (isinstance(value, str) and "%" in value):
        return value
    raise JobError(f"time_format cannot be {show(value)}. Give a strptime format, such as '%d/%m/%Y %H:%M:%S'.")
