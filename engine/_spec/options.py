"""A job's options: checked, normalised and frozen."""

import os
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Any, Literal, ParamSpec, Self, Unpack, get_args

from engine._arrow.columns import STAGE_TIME as STAGE_TIME
from engine._errors import JobError, suggest
from engine._spec.aggregates import Aggregate
from engine._spec.attributes import functions_within, set_attributes, stable_text
from engine._spec.combinations import check_job, rivals_of_watermark_per
from engine._spec.expressions import Expression, ExpressionLike, parse_expression
from engine._spec.formulas import is_custom, parse_aggregate
from engine._spec.grammar import column_name
from engine._spec.lookups import Lookup, parse_lookup
from engine._spec.option_values import (
    Changes,
    EmitMode,
    OnInvalid,
    Order,
    StageOptions,
    choice,
    name_list,
    named,
    optional_span,
    parse_known_partitions,
    parse_time_format,
    parse_valid_range,
)
from engine._spec.quantities import (
    Duration,
    DurationLike,
    Instant,
    InstantLike,
    parse_count,
    show,
)
from engine._spec.ranks import Ranking, parse_ranking
from engine._spec.watermarks import Strategy, parse_strategy
from engine._spec.windows import Window, parse_time_zone, parse_window
from engine._times.spelling import Ambiguous
from engine._times.ticks import TimeUnit

Arguments = ParamSpec("Arguments")

MOST_CONFIRM_ROWS = 100_000
MOST_STAGES = 16
STAGE_OPTION_NAMES = tuple(StageOptions.__annotations__)


def _checking_names(init: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Turn a wrong or missing option name into a JobError, while type checkers still see the written signature."""

    @wraps(init)
    def checked(*arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        for name in options:
            if name not in OPTION_NAMES:
                raise JobError(f"A job has no option called {show(name)}. {suggest(name, OPTION_NAMES)}")
        if len(arguments) == 1 and options.get("time") is None:
            raise JobError("A job needs the option time: the name of the column that says when each event happened.")
        if len(arguments) == 1 and options.get("window") is None:
            raise JobError("A job needs the option window, such as 'tumbling(1m)' or 'session(30m)'.")
        init(*arguments, **options)

    return checked


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Options:
    """The options of a job. An instance is checked when it is built, is immutable, and can be pickled."""

    time: str
    window: Window
    key: tuple[str, ...]
    aggregates: Mapping[str, Aggregate]
    watermark: Strategy
    allowed_lateness: Duration
    emit: EmitMode
    early: Duration | None
    arrival: str | None
    partition: str | None
    known_partitions: tuple[Any, ...] | Literal["scan"] | None
    idle_after: Duration | None
    max_hold: Duration | None
    watermark_interval: Duration | None
    align: Duration | None
    order: Order
    columns: Mapping[str, Expression]
    where: Expression | None
    having: Expression | None
    confirm_rows: int
    max_future: Duration | None
    valid_range: tuple[Instant | None, Instant | None] | None
    on_invalid: OnInvalid
    time_unit: TimeUnit | None
    time_format: str | None
    time_zone: str | None
    ambiguous: Ambiguous | None
    keep: tuple[str, ...] | Literal[True]
    lookup: Mapping[str, Lookup]
    dedupe: tuple[str, ...]
    dedupe_for: Duration | None
    fill: Duration | None
    rank: Ranking | None
    watermark_per: Literal["key"] | None

    @_checking_names
    def __init__(
        self,
        *,
        time: str,
        window: Window | str,
        key: str | Sequence[str] | None = None,
        aggregates: Mapping[str, Aggregate | str] | None = None,
        watermark: Strategy | str | None = "never()",
        allowed_lateness: DurationLike | None = 0,
        emit: EmitMode = "final",
        early: DurationLike | None = None,
        arrival: str | None = None,
        partition: str | None = None,
        known_partitions: Iterable[object] | Literal["scan"] | None = None,
        idle_after: DurationLike | None = None,
        max_hold: DurationLike | None = None,
        watermark_interval: DurationLike | None = None,
        align: DurationLike | None = None,
        order: Order = "input",
        columns: Mapping[str, ExpressionLike] | None = None,
        where: ExpressionLike | None = None,
        having: ExpressionLike | None = None,
        confirm_rows: int = 1,
        max_future: DurationLike | None = None,
        valid_range: Sequence[InstantLike | None] | None = None,
        on_invalid: OnInvalid = "raise",
        time_unit: TimeUnit | None = None,
        time_format: str | None = None,
        time_zone: str | None = None,
        ambiguous: Ambiguous | None = None,
        keep: str | Sequence[str] | bool | None = None,
        lookup: Mapping[str, object] | None = None,
        dedupe: str | Sequence[str] | None = None,
        dedupe_for: DurationLike | None = None,
        fill: DurationLike | None = None,
        rank: Ranking | str | None = None,
        then: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None = None,
        watermark_per: Literal["key"] | None = None,
    ) -> None:
        if aggregates is None:
            aggregates = {"count": "count()"}
        set_attributes(
            self,
            time=column_name(time, "time"),
            window=parse_window(window),
            key=name_list(key, "key"),
            aggregates=named(aggregates, "aggregates", parse_aggregate, "{'total': 'sum(amount)'}"),
            watermark=parse_strategy("never()" if watermark is None else watermark),
            allowed_lateness=optional_span(allowed_lateness, "allowed_lateness", zero=True) or Duration(0),
            emit=choice(emit, "emit", get_args(EmitMode)),
            early=optional_span(early, "early", zero=False),
            arrival=None if arrival is None else column_name(arrival, "arrival"),
            partition=None if partition is None else column_name(partition, "partition"),
            known_partitions=parse_known_partitions(known_partitions),
            idle_after=optional_span(idle_after, "idle_after", zero=True),
            max_hold=optional_span(max_hold, "max_hold", zero=True),
            watermark_interval=optional_span(watermark_interval, "watermark_interval", zero=False),
            align=optional_span(align, "align", zero=True),
            order=choice(order, "order", get_args(Order)),
            columns=named(
                {} if columns is None else columns, "columns", parse_expression, "{'failed': 'status >= 500'}"
            ),
            where=None if where is None else parse_expression(where),
            having=None if having is None else parse_expression(having),
            confirm_rows=parse_count(confirm_rows, "confirm_rows", MOST_CONFIRM_ROWS),
            max_future=optional_span(max_future, "max_future", zero=True),
            valid_range=parse_valid_range(valid_range),
            on_invalid=choice(on_invalid, "on_invalid", get_args(OnInvalid)),
            time_unit=None if time_unit is None else choice(time_unit, "time_unit", get_args(TimeUnit)),
            time_format=parse_time_format(time_format),
            time_zone=parse_time_zone(time_zone),
            ambiguous=None if ambiguous is None else choice(ambiguous, "ambiguous", get_args(Ambiguous)),
            keep=True if keep is True else tuple(dict.fromkeys(name_list(None if keep is False else keep, "keep"))),
            lookup=named({} if lookup is None else lookup, "lookup", parse_lookup, "{'shop': 'shops.csv'}"),
            dedupe=tuple(dict.fromkeys(name_list(dedupe, "dedupe"))),
            dedupe_for=optional_span(dedupe_for, "dedupe_for", zero=True),
            fill=optional_span(fill, "fill", zero=True),
            rank=parse_ranking(rank),
            watermark_per=None if watermark_per is None else choice(watermark_per, "watermark_per", ("key",)),
            _later=parse_stages(then),
        )
        check_job(self, stages_after(self), is_stage=time == STAGE_TIME)
        # The texts are taken now, because a user's own aggregate may later change its attributes.
        set_attributes(self, _texts={name: option_text(value) for name, value in _values(self).items()})

    def replace(self, **options: Unpack[Changes]) -> Self:
        """Return a copy with these options changed. `replace(then=None)` gives the first stage alone."""
        return type(self)(**{**_values(self), **options})

    def then(self, **options: Unpack[StageOptions]) -> Self:
        """Return a job that feeds this one's windows, as rows, into another stage of windows.

        The stage takes `window`, `key`, `aggregates`, `columns`, `lookup`, `where`, `dedupe`, `dedupe_for`, `fill`,
        `having`, `rank` and `emit`, and inherits none of them. The stage before must have `emit="final"`.

        - Each window is a row whose time is one tick before its `window_end`. Rows of one time come in key order.
        - The stage's watermark is the job's minus `allowed_lateness`, and a tick less after sessions. No row is late
          there, so the result is that of a batch run over those rows.
        - Under `dedupe`, a row is a duplicate if it is less than `dedupe_for` after the last one with its key and
          values.
        - Columns keep the types that they had in the log, and the log's zone, format and unit. A value that the stage
          cannot read is an `InputError`.
        - The aggregate `merge(name)` gives an earlier aggregate over all the rows behind the windows.
        - `late`, `rejected` and the counts of rows remain the first stage's. So do the job's attributes, and the
          options that `replace` changes.
        """
        stages: Any = [*stages_after(self), options]
        return self.replace(then=stages)

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Self:
        """Read the options from a TOML file, where they have the same names and text forms."""
        options = read_toml(path)
        try:
            return cls(**options)
        except JobError as error:
            raise JobError(f"In {os.fspath(path)}: {error}") from None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle. An option that the pickle lacks gets the value under which jobs worked before it was added."""
        defaults = first_defaults()
        set_attributes(self, **vars(defaults) | state | {"_texts": describe(defaults) | state["_texts"]})
        # Earlier releases described long pyarrow expressions otherwise.
        texts = {name: option_text(_values(self)[name]) for name in ("columns", "where", "having", "then")}
        set_attributes(self, _texts=describe(self) | texts)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Options):
            return NotImplemented
        return _compared(self) == _compared(other) and _undescribed(self) == _undescribed(other)

    def __hash__(self) -> int:
        return hash(tuple(_compared(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={text}' for name, text in given_options(self).items())})"


OPTION_NAMES = (*(field.name for field in fields(Options)), "then")


def _values(options: Options) -> dict[str, Any]:
    return {name: stages_after(options) if name == "then" else getattr(options, name) for name in OPTION_NAMES}


def describe(options: Options) -> dict[str, str]:
    """Return each option's text, which is the same in every process. Snapshots store it, so it must keep its form."""
    return dict(vars(options)["_texts"])


def first_defaults() -> Options:
    """Return a job whose every option means what a release did before that option was added."""
    return Options(time="time", window="tumbling(1s)", ambiguous="earliest")


def _compared(options: Options) -> dict[str, str]:
    """Return the texts that tell jobs apart. With no `time_zone`, the earliest pass and the default are the same."""
    texts = describe(options)
    return texts | {"ambiguous": "None"} if options.time_zone is None and options.ambiguous == "earliest" else texts


def given_options(options: Options) -> dict[str, str]:
    """Return the texts of the options that differ from their defaults."""
    defaults = describe(Options(time="time", window="tumbling(1s)")) | {"time": "", "window": ""}
    return {name: text for name, text in describe(options).items() if text != defaults[name]}


def _undescribed(options: Options) -> list[object]:
    """Return what tells jobs apart besides their descriptions: the code of users' functions, and lookups' tables."""
    stages = (options, *stages_after(options))
    own = [each for stage in stages for each in stage.aggregates.values() if is_custom(each)]
    return [*functions_within([options.watermark, *own]), *(dict(stage.lookup) for stage in stages)]


def read_toml(path: str | os.PathLike[str], names: Sequence[str] = OPTION_NAMES, owner: str = "job") -> dict[str, Any]:
    """Return the options in a job file. Only their names are checked, since flags may add to them."""
    check_names(path, options := load_toml(path), names, owner)
    return options


def load_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise JobError(f"Cannot read the job file {os.fspath(path)}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise JobError(
            f"The job file {os.fspath(path)} is not TOML in UTF-8: {error}. "
            'Write one option a line, with text in quotes: window = "tumbling(1m)".'
        ) from None


def check_names(path: str | os.PathLike[str], options: Iterable[str], names: Sequence[str], owner: str) -> None:
    if (name := next((each for each in options if each not in names), None)) is not None:
        raise JobError(f"In {os.fspath(path)}: a {owner} has no option called {show(name)}. {suggest(name, names)}")


def option_text(value: object) -> str:
    """Return an option's value as a Python literal that the option accepts, where there is one."""
    if value is None:  # Most options are, and the tests below are slow.
        return "None"
    if isinstance(value, Expression):
        return repr(value.description)
    if isinstance(value, Lookup):  # A lookup's table may move or change while the job stays the same.
        return f"Lookup(..., on={value.on!r})"
    if isinstance(value, Options):
        given = given_options(value).items()
        return "{" + ", ".join(f"{name!r}: {text}" for name, text in given if name in STAGE_OPTION_NAMES) + "}"
    if isinstance(value, Window | Strategy | Aggregate | Ranking | Duration | Instant):
        return repr(str(value))
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name!r}: {option_text(item)}" for name, item in value.items()) + "}"
    if isinstance(value, tuple):
        return "[" + ", ".join(repr(item) if type(item) in (int, str) else option_text(item) for item in value) + "]"
    return stable_text(value)


def parse_stages(value: object) -> tuple[Options, ...]:
    """Parse the option `then`. Each stage becomes a job of its own, whose rows are the windows of the one before."""
    given = [value] if isinstance(value, Mapping) else () if value is None else value
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise JobError(f"then cannot be {show(value)}. Call job.then(window=...), or write [[then]] in a job file.")
    if len(given) > MOST_STAGES:
        raise JobError(f"A job can have {MOST_STAGES} stages of then, and this one has {len(given):,}.")
    stages = []
    for options in given:
        if isinstance(options, Options) and options.time == STAGE_TIME:
            stages.append(options)
            continue
        if not isinstance(options, Mapping):
            raise JobError("Each stage of then is a table of options, such as {'window': 'tumbling(1d)'}.")
        if unknown := [name for name in options if name not in STAGE_OPTION_NAMES]:
            name = unknown[0]
            cure = "It belongs to the first stage." if name in OPTION_NAMES else suggest(str(name), STAGE_OPTION_NAMES)
            raise JobError(f"then has no option called {show(name)}. {cure}")
        try:
            stages.append(Options(time=STAGE_TIME, **options))
        except JobError as error:
            raise JobError(f"In then: {error}") from None
    return tuple(stages)


def stages_after(job: Options) -> tuple[Options, ...]:
    """Return the option `then`, which cannot be an attribute because a method has its name."""
    stages: tuple[Options, ...] = vars(job)["_later"]
    return stages


def could_go_by_key(job: Options) -> bool:
    """Return whether the job could use `watermark_per="key"` in place of any partitions, with the same results."""
    rivals = set(rivals_of_watermark_per(job, stages_after(job))) - {"partition", "idle_after"}
    return bool(job.key) and job.watermark_per is None and not rivals


def windows_alone(job: Options) -> Options:
    """Return the job without `fill`, `having`, `rank` and `then`, so that it gives every window as it fires."""
    return job.replace(fill=None, having=None, rank=None, then=None)
