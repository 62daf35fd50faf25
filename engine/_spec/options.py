"""A job's options: checked, normalised and frozen."""

import os
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, TypeVar

import numpy as np
import pyarrow as pa

from engine._errors import JobError, suggest
from engine._spec.aggregates import Aggregate, parse_aggregate
from engine._spec.attributes import set_attributes, stable_text
from engine._spec.expressions import Expression, parse_expression
from engine._spec.grammar import column_name
from engine._spec.quantities import (
    Duration,
    DurationLike,
    Instant,
    InstantLike,
    parse_count,
    parse_instant,
    parse_span,
    show,
)
from engine._spec.watermarks import BehindClock, Strategy, parse_strategy
from engine._spec.windows import Window, parse_window
from engine._times import zone_info

if TYPE_CHECKING:
    import pyarrow.compute as pc

T = TypeVar("T")

MOST_CONFIRM_ROWS = 100_000

_FIRING_COLUMNS = ("_firing", "_watermark", "_fired_at")
_EMIT_COLUMNS = {"final": (), "updates": _FIRING_COLUMNS, "changelog": (*_FIRING_COLUMNS, "_diff")}


class _FrozenMapping(Mapping[str, T]):
    """Unlike `MappingProxyType`, it can be pickled."""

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


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Options:
    """What to compute. It is immutable, picklable and checked when built."""

    time: str
    window: Window
    key: tuple[str, ...]
    aggregates: Mapping[str, Aggregate]
    watermark: Strategy
    allowed_lateness: Duration
    emit: Literal["final", "updates", "changelog"]
    early: Duration | None
    arrival: str | None
    partition: str | None
    known_partitions: tuple[Any, ...] | Literal["scan"] | None
    idle_after: Duration | None
    max_hold: Duration | None
    watermark_interval: Duration | None
    align: Duration | None
    order: Literal["input", "arrival"]
    columns: Mapping[str, Expression]
    where: Expression | None
    confirm_rows: int
    max_future: Duration | None
    valid_range: tuple[Instant | None, Instant | None] | None
    on_invalid: Literal["raise", "reject", "arrival"]
    time_unit: Literal["s", "ms", "us", "ns"] | None
    time_format: str | None
    time_zone: str | None
    keep: tuple[str, ...] | Literal[True]

    def __init__(
        self,
        *,
        time: str | None = None,
        window: Window | str | None = None,
        key: str | Sequence[str] | None = None,
        aggregates: Mapping[str, Aggregate | str] | None = None,
        watermark: Strategy | str | None = "never()",
        allowed_lateness: "DurationLike | None" = 0,
        emit: str = "final",
        early: "DurationLike | None" = None,
        arrival: str | None = None,
        partition: str | None = None,
        known_partitions: Iterable[object] | Literal["scan"] | None = None,
        idle_after: "DurationLike | None" = None,
        max_hold: "DurationLike | None" = None,
        watermark_interval: "DurationLike | None" = None,
        align: "DurationLike | None" = None,
        order: str = "input",
        columns: "Mapping[str, Expression | pc.Expression | str] | None" = None,
        where: "Expression | pc.Expression | str | None" = None,
        confirm_rows: int = 1,
        max_future: "DurationLike | None" = None,
        valid_range: "Sequence[InstantLike | None] | None" = None,
        on_invalid: str = "raise",
        time_unit: str | None = None,
        time_format: str | None = None,
        time_zone: str | None = None,
        keep: str | Sequence[str] | bool | None = None,
        **unknown: NoReturn,
    ) -> None:
        for name in unknown:
            raise JobError(f"A job has no option called {show(name)}. {suggest(name, OPTION_NAMES)}")
        if time is None:
            raise JobError("A job needs the option time: the name of the column that says when each event happened.")
        if window is None:
            raise JobError("A job needs the option window, such as 'tumbling(1m)' or 'session(30m)'.")
        if aggregates is None:
            aggregates = {"count": "count()"}
        set_attributes(
            self,
            time=column_name(time, "time"),
            window=parse_window(window),
            key=_column_names(key, "key"),
            aggregates=_named(aggregates, "aggregates", parse_aggregate, "{'total': 'sum(amount)'}"),
            watermark=parse_strategy("never()" if watermark is None else watermark),
            allowed_lateness=_span(allowed_lateness, "allowed_lateness", zero=True) or Duration(0),
            emit=_choice(emit, "emit", tuple(_EMIT_COLUMNS)),
            early=_span(early, "early", zero=False),
            arrival=None if arrival is None else column_name(arrival, "arrival"),
            partition=None if partition is None else column_name(partition, "partition"),
            known_partitions=_known_partitions(known_partitions),
            idle_after=_span(idle_after, "idle_after", zero=True),
            max_hold=_span(max_hold, "max_hold", zero=True),
            watermark_interval=_span(watermark_interval, "watermark_interval", zero=False),
            align=_span(align, "align", zero=True),
            order=_choice(order, "order", ("input", "arrival")),
            columns=_named(
                {} if columns is None else columns, "columns", parse_expression, "{'failed': 'status >= 500'}"
            ),
            where=None if where is None else parse_expression(where),
            confirm_rows=parse_count(confirm_rows, "confirm_rows", MOST_CONFIRM_ROWS),
            max_future=_span(max_future, "max_future", zero=True),
            valid_range=_valid_range(valid_range),
            on_invalid=_choice(on_invalid, "on_invalid", ("raise", "reject", "arrival")),
            time_unit=None if time_unit is None else _choice(time_unit, "time_unit", ("s", "ms", "us", "ns")),
            time_format=_time_format(time_format),
            time_zone=_time_zone(time_zone),
            keep=True if keep is True else tuple(dict.fromkeys(_column_names(None if keep is False else keep, "keep"))),
        )
        _check_combination(self)
        _check_output_names(self)
        # Taken now, so that the job stays the same job when a user's own aggregate changes its attributes.
        set_attributes(self, _texts={name: _text(getattr(self, name)) for name in OPTION_NAMES})

    def replace(self, **options: Any) -> Self:
        """A copy with these options changed."""
        return type(self)(**{name: getattr(self, name) for name in OPTION_NAMES} | options)

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Self:
        """Read the options from a TOML file, where they have the same names and text forms."""
        options = read_toml(path)
        try:
            return cls(**options)
        except JobError as error:
            raise JobError(f"In {os.fspath(path)}: {error}") from None

    def __eq__(self, other: object) -> bool:
        return describe(self) == describe(other) if isinstance(other, Options) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(describe(self).values()))

    def __repr__(self) -> str:
        defaults = describe(Options(time="time", window="tumbling(1s)")) | {"time": "", "window": ""}
        changed = (f"{name}={text}" for name, text in describe(self).items() if text != defaults[name])
        return f"{type(self).__name__}({', '.join(changed)})"


OPTION_NAMES = tuple(field.name for field in fields(Options))


def describe(options: Options) -> dict[str, str]:
    """Every option's text, which is the same in every process. Snapshots store it, so its form must not change."""
    return dict(vars(options)["_texts"])


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The options in a job file. Only their names are checked, since flags may add to them."""
    try:
        options = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise JobError(f"Cannot read the job file {os.fspath(path)}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise JobError(
            f"The job file {os.fspath(path)} is not TOML in UTF-8: {error}. "
            'Write one option a line, with text in quotes: window = "tumbling(1m)".'
        ) from None
    for name in options:
        if name not in OPTION_NAMES:
            raise JobError(
                f"In {os.fspath(path)}: a job has no option called {show(name)}. {suggest(name, OPTION_NAMES)}"
            )
    return options


def _text(value: object) -> str:
    """A Python literal, where there is one, that the option accepts."""
    if isinstance(value, Expression):
        return repr(value.whole_text)
    if isinstance(value, Window | Strategy | Aggregate | Duration | Instant):
        return repr(str(value))
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name!r}: {_text(item)}" for name, item in value.items()) + "}"
    if isinstance(value, tuple):
        return "[" + ", ".join(repr(item) if type(item) in (int, str) else _text(item) for item in value) + "]"
    return stable_text(value)


def _span(value: object, name: str, *, zero: bool) -> Duration | None:
    return None if value is None else parse_span(value, name, zero=zero)


def _choice(value: object, name: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise JobError(f"{name} cannot be {show(value)}. Choose from {', '.join(map(repr, choices))}.")
    return choices[choices.index(value)]


def _column_names(value: object, name: str) -> tuple[str, ...]:
    if value is None:
        return ()
    if isinstance(value, str | bytes | Set | Mapping) or not isinstance(value, Iterable):
        return (column_name(value, f"{name}, unless it is a list,"),)
    return tuple(column_name(item, f"Each item of {name}") for item in value)


def _named(value: object, name: str, parse: Callable[[Any], T], example: str) -> Mapping[str, T]:
    if not isinstance(value, Mapping):
        raise JobError(f"{name} cannot be {show(value)}. Give each a name, as in {example}.")
    parsed = {}
    for label, item in value.items():
        column = column_name(label, f"Each name in {name}")
        try:
            parsed[column] = parse(item)
        except JobError as error:
            # In TOML, every line below a [table] belongs to it.
            misplaced = f" If you mean the option {label}, put it above [{name}]." if label in OPTION_NAMES else ""
            raise JobError(f"In {name}, {show(label)}: {error}{misplaced}") from None
    return _FrozenMapping(parsed)


def _known_partitions(value: Any) -> tuple[Any, ...] | str | None:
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
    # The item of a time in nanoseconds would be a bare integer.
    return value.item() if isinstance(value, np.generic) and value.dtype.kind not in "mM" else value


def _valid_range(value: object) -> tuple[Instant | None, Instant | None] | None:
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


def _time_format(value: object) -> str | None:
    if value is None or (isinstance(value, str) and "%" in value):
        return value
    raise JobError(f"time_format cannot be {show(value)}. Give a strptime format, such as '%d/%m/%Y %H:%M:%S'.")


def _time_zone(value: object) -> str | None:
    if value is None:
        return None
    zone_info(str(value))  # A ZoneInfo gives its name.
    return str(value)


def _check_combination(job: Options) -> None:
    if job.early is not None and job.emit == "final":
        raise JobError("early gives provisional results, which emit='final' never shows. Set emit='updates'.")
    if job.arrival is None:
        users = {
            "max_future": job.max_future is not None,
            "behind_clock()": isinstance(job.watermark, BehindClock),
            "order='arrival'": job.order == "arrival",
            "on_invalid='arrival'": job.on_invalid == "arrival",
        }
        for name in filter(users.get, users):
            raise JobError(f"{name} needs arrival times. Set arrival to the column that says when each row arrived.")
    if job.align is not None:
        rivals = {
            "partition": job.partition is not None,
            "known_partitions": job.known_partitions is not None,
            "order='arrival'": job.order == "arrival",
        }
        for name in filter(rivals.get, rivals):
            raise JobError(
                f"align cannot be used with {name}: it makes each file a partition, and sets the order in which "
                "they are read. Remove one of the two."
            )
    for name in () if job.keep is True else job.keep:
        if name in job.columns:
            raise JobError(
                f"keep carries columns as they came, and {name!r} is computed. Remove it: "
                "the columns that it is computed from are kept."
            )
    if job.known_partitions and job.partition is None:
        raise JobError("known_partitions lists the values of a partition column. Set partition to that column.")


def _check_output_names(job: Options) -> None:
    owners = dict.fromkeys(("window_start", "window_end", *_EMIT_COLUMNS[job.emit]), "a column that Floodmark adds")
    for owner, names in (("a key", job.key), ("an aggregate", job.aggregates)):
        for name in names:
            if name in owners:
                cure = "Rename the aggregate" if names is job.aggregates else "Remove the key, or copy it with columns"
                raise JobError(
                    f"The output would have two columns called {name!r}: {owners[name]} and {owner}. {cure}."
                )
            owners[name] = owner
