"""The steps of a flow: checked, normalised and frozen."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeAlias, TypedDict

import pyarrow as pa

from engine._errors import JobError, suggest
from engine._spec.attributes import stable_text
from engine._spec.expressions import Expression, ExpressionLike, parse_expression
from engine._spec.joins import How
from engine._spec.matches import Match, durations_of
from engine._spec.option_values import OnInvalid, Order, choice
from engine._spec.options import OPTION_NAMES, STAGE_TIME, Options, given_options, option_text, stages_after
from engine._spec.quantities import Duration, DurationLike, InstantLike, show
from engine._spec.rolling import Rolling
from engine._spec.sequences import EventSequence
from engine._spec.watermarks import Strategy
from engine._spec.windows import NoWindow
from engine._times.spelling import Ambiguous
from engine._times.ticks import TimeUnit

Function: TypeAlias = Callable[[pa.RecordBatch], Any]
"""A user's function from a batch of rows to an array with a value for each."""
WINDOW_OPTION_NAMES = ("window", "key", "aggregates", "allowed_lateness", "emit", "early", "fill", "having", "rank")
_LOG_NAME = re.compile("[A-Za-z][A-Za-z0-9_-]{0,63}")


class LogOptions(TypedDict, total=False):
    """The options for reading a flow's log, checking its rows and moving its watermark. They are those of a `Job`."""

    time: str
    watermark: Strategy | str | None
    arrival: str | None
    partition: str | None
    known_partitions: Iterable[object] | Literal["scan"] | None
    idle_after: DurationLike | None
    max_hold: DurationLike | None
    watermark_interval: DurationLike | None
    watermark_per: Literal["key"] | None
    align: DurationLike | None
    order: Order
    columns: Mapping[str, ExpressionLike] | None
    lookup: Mapping[str, object] | None
    where: ExpressionLike | None
    keep: str | Sequence[str] | bool | None
    confirm_rows: int
    max_future: DurationLike | None
    valid_range: Sequence[InstantLike | None] | None
    on_invalid: OnInvalid
    time_unit: TimeUnit | None
    time_format: str | None
    time_zone: str | None
    ambiguous: Ambiguous | None


LOG_OPTION_NAMES = tuple(LogOptions.__annotations__)


def row_stage(**options: Any) -> Options:
    """Return options that only compute with the rows of an earlier step."""
    return Options(**{"time": STAGE_TIME, "window": NoWindow(), "aggregates": {}, **options})


class Step:
    """One step of a flow, apart from the steps that it takes its rows from."""

    kind: ClassVar[str]
    keeps_state: ClassVar[bool] = False
    """Whether its results depend on other rows or on time, which makes a union count too."""
    judges_rows: ClassVar[bool] = False
    """Whether it takes some rows of a log as late by a rule of its own, so that no row is late after it."""

    def arguments(self) -> dict[str, str]:
        """Return the text of each argument that is not at its default. Snapshots store it, so its form is fixed."""
        return {}

    @property
    def labels(self) -> Sequence[str]:
        """The columns of its first input by which it tells rows apart."""
        return ()

    @property
    def durations(self) -> Sequence[Duration]:
        """The durations that must be whole numbers of the flow's ticks."""
        return ()

    def saved(self) -> dict[str, Any]:
        """Return the arguments of `from_saved`. Pickles store them, so they are only of classes with public names."""
        return dict(vars(self))

    @classmethod
    def from_saved(cls, **saved: Any) -> "Step":
        return cls(**saved)

    def __str__(self) -> str:
        return f"{self.kind}({', '.join(f'{name}={text}' for name, text in self.arguments().items())})"


@dataclass(frozen=True)
class Log(Step):
    """The start of a flow."""

    kind = "log"
    name: str
    job: Options
    """A job with no window that reads the log."""
    watermark_per: str | None
    """This option is apart from the job, which has no key until a window gives it one."""

    @classmethod
    def parse(cls, name: object, options: Mapping[str, Any]) -> Self:
        if not isinstance(name, str) or not _LOG_NAME.fullmatch(name):
            raise JobError(
                f"A log cannot be called {show(name)}. Its name becomes part of a folder's, so use up to 64 letters, "
                "digits, _ and -, and begin with a letter."
            )
        if unknown := [each for each in options if each not in LOG_OPTION_NAMES]:
            is_of_step = unknown[0] in OPTION_NAMES
            cure = "It belongs to a step, such as window() or dedupe()." if is_of_step else ""
            raise JobError(
                f"A flow's log has no option called {show(unknown[0])}. {cure or suggest(unknown[0], LOG_OPTION_NAMES)}"
            )
        if options.get("time") is None:
            raise JobError("A flow needs the option time: the name of the column that says when each event happened.")
        per = options.get("watermark_per")
        job = row_stage(**{**options, "watermark_per": None})
        return cls(name, job, None if per is None else choice(per, "watermark_per", ("key",)))

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self.job, name) for name in LOG_OPTION_NAMES} | {"watermark_per": self.watermark_per}

    def arguments(self) -> dict[str, str]:
        given = given_options(self.job) | ({"watermark_per": "'key'"} if self.watermark_per else {})
        return {name: given[name] for name in LOG_OPTION_NAMES if name in given}


@dataclass(frozen=True)
class Where(Step):
    kind = "where"
    condition: Expression

    def arguments(self) -> dict[str, str]:
        return {"condition": option_text(self.condition)}


@dataclass(frozen=True)
class Columns(Step):
    kind = "columns"
    columns: tuple[tuple[str, Expression | Function], ...]

    @staticmethod
    def parse_value(value: Any) -> Expression | Function:
        return value if callable(value) else parse_expression(value)

    @property
    def expressions(self) -> dict[str, Expression]:
        return {name: each for name, each in self.columns if isinstance(each, Expression)}

    @property
    def functions(self) -> dict[str, Function]:
        return {name: each for name, each in self.columns if not isinstance(each, Expression)}

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.columns]

    def arguments(self) -> dict[str, str]:
        texts = (
            f"{name!r}: {option_text(each) if isinstance(each, Expression) else _function_text(each)}"
            for name, each in self.columns
        )
        return {"columns": "{" + ", ".join(texts) + "}"}


def _function_text(function: Function) -> str:
    """Name a function and no more, since an object's attributes may be large, secret or changing."""
    return stable_text(function) if hasattr(function, "__name__") else type(function).__name__


@dataclass(frozen=True)
class Select(Step):
    kind = "select"
    names: tuple[str, ...]

    def arguments(self) -> dict[str, str]:
        return {"names": option_text(self.names)}


@dataclass(frozen=True)
class Explode(Step):
    kind = "explode"
    column: str

    def arguments(self) -> dict[str, str]:
        return {"column": repr(self.column)}


@dataclass(frozen=True)
class Lookups(Step):
    kind = "lookup"
    stage: Options
    """Options whose only setting is `lookup`."""

    def arguments(self) -> dict[str, str]:
        return {"tables": option_text(self.stage.lookup)}


@dataclass(frozen=True)
class Dedupe(Step):
    kind, keeps_state = "dedupe", True
    on: tuple[str, ...]
    within: Duration | None

    def arguments(self) -> dict[str, str]:
        return {"on": option_text(self.on)} | ({} if self.within is None else {"within": option_text(self.within)})

    @property
    def labels(self) -> Sequence[str]:
        return self.on


@dataclass(frozen=True)
class Sort(Step):
    kind, keeps_state, judges_rows = "sort", True, True


@dataclass(frozen=True)
class _InOrderOfTime(Step):
    """A step that takes each key's rows in order of time."""

    keeps_state, judges_rows = True, True
    spec: Any

    def arguments(self) -> dict[str, str]:
        return {name: repr(value) for name, value in self.spec.options.items() if value != []}

    @property
    def labels(self) -> Sequence[str]:
        return self.spec.key  # type: ignore[no-any-return]


@dataclass(frozen=True)
class RollingStep(_InOrderOfTime):
    kind = "rolling"
    spec: Rolling

    def saved(self) -> dict[str, Any]:
        return self.spec.options

    @classmethod
    def from_saved(cls, **saved: Any) -> Step:
        return cls(Rolling(**saved))


@dataclass(frozen=True)
class SequenceStep(_InOrderOfTime):
    kind = "sequence"
    spec: EventSequence

    def saved(self) -> dict[str, Any]:
        return {**vars(self.spec), "steps": dict(self.spec.steps)}

    @classmethod
    def from_saved(cls, **saved: Any) -> Step:
        return cls(EventSequence(**saved))


@dataclass(frozen=True)
class Windows(Step):
    kind, keeps_state, judges_rows = "window", True, True
    stage: Options
    """The options of the windows. A later window that needs their states or their firings is a stage of its `then`."""

    @property
    def stages(self) -> list[Options]:
        return [self.stage, *stages_after(self.stage)]

    def arguments(self) -> dict[str, str]:
        given = given_options(self.stage)
        return {name: given[name] for name in (*WINDOW_OPTION_NAMES, "then") if name in given}

    @property
    def labels(self) -> Sequence[str]:
        return self.stage.key

    @property
    def durations(self) -> Sequence[Duration]:
        settings = ([*vars(each.window).values(), each.allowed_lateness, each.early] for each in self.stages)
        return [value for values in settings for value in values if isinstance(value, Duration)]


@dataclass(frozen=True)
class JoinStep(Step):
    kind, keeps_state, judges_rows = "join", True, True
    key: tuple[str, ...]
    right_key: tuple[str, ...]
    match: Match
    how: How
    condition: Expression | None
    suffix: str

    def arguments(self) -> dict[str, str]:
        given = {
            "key": self.key or None,
            "right_key": None if self.right_key == self.key else self.right_key,
            "match": str(self.match),
            "how": None if self.how == "inner" else self.how,
            "condition": self.condition,
            "suffix": None if self.suffix == "_right" else self.suffix,
        }
        return {name: option_text(value) for name, value in given.items() if value is not None}

    @property
    def labels(self) -> Sequence[str]:
        return self.key

    @property
    def durations(self) -> Sequence[Duration]:
        return durations_of(self.match)


@dataclass(frozen=True)
class Union(Step):
    kind, keeps_state, judges_rows = "union", True, True


STEPS_BY_KIND: dict[str, type[Step]] = {
    each.kind: each
    for each in (
        Log,
        Where,
        Columns,
        Select,
        Explode,
        Lookups,
        Dedupe,
        Sort,
        RollingStep,
        SequenceStep,
        Windows,
        JoinStep,
        Union,
    )
}
