"""A join's options: checked, normalised and frozen."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias, TypedDict, Unpack, get_args

from engine._errors import JobError, suggest
from engine._spec.attributes import set_attributes
from engine._spec.combinations import merged_names
from engine._spec.expressions import Expression, ExpressionLike, parse_expression
from engine._spec.formulas import follow_arrival
from engine._spec.lookups import lookup_of
from engine._spec.matches import Asof, Match, parse_match
from engine._spec.memo import once_for_each
from engine._spec.option_values import OnInvalid, Order, StageOptions, choice, name_list
from engine._spec.options import (
    OPTION_NAMES,
    Options,
    describe,
    given_options,
    option_text,
    parse_stages,
    read_toml,
)
from engine._spec.quantities import DurationLike, InstantLike, show
from engine._spec.watermarks import Strategy
from engine._spec.windows import NoWindow
from engine._times.spelling import Ambiguous
from engine._times.ticks import TimeUnit

How: TypeAlias = Literal["inner", "left", "right", "full", "semi", "anti"]
SideName: TypeAlias = Literal["left", "right"]
SIDES: tuple[SideName, SideName] = ("left", "right")
LEFT, RIGHT = range(2)
JOIN_OPTION_NAMES = (*SIDES, "match", "how", "condition", "then")


class SideOptions(TypedDict, total=False):
    """The arguments of `Side`. But for `key` and `keep`, they mean what they do in a `Job`."""

    time: str
    key: str | Sequence[str] | None
    keep: str | Sequence[str] | bool | None
    watermark: Strategy | str | None
    arrival: str | None
    partition: str | None
    known_partitions: Iterable[object] | Literal["scan"] | None
    idle_after: DurationLike | None
    max_hold: DurationLike | None
    watermark_interval: DurationLike | None
    align: DurationLike | None
    order: Order
    columns: Mapping[str, ExpressionLike] | None
    lookup: Mapping[str, object] | None
    where: ExpressionLike | None
    confirm_rows: int
    max_future: DurationLike | None
    valid_range: Sequence[InstantLike | None] | None
    on_invalid: OnInvalid
    time_unit: TimeUnit | None
    time_format: str | None
    time_zone: str | None
    ambiguous: Ambiguous | None
    dedupe: str | Sequence[str] | None
    dedupe_for: DurationLike | None


SIDE_OPTION_NAMES = tuple(SideOptions.__annotations__)


@dataclass(frozen=True, init=False, repr=False)
class Side:
    """A side says how one log of a join is read. Each side has its own clock and watermark.

    A row is late if its time is before its own side's watermark. The two sides' times must both have a zone, or both
    have none.

    Args:
        **options: `time` is needed. It means what it does in a `Job`, and so do `watermark`, `arrival`, `partition`,
            `known_partitions`, `idle_after`, `max_hold`, `watermark_interval`, `align`, `order`, `columns`, `lookup`,
            `where`, `confirm_rows`, `max_future`, `valid_range`, `on_invalid`, `time_unit`, `time_format`, `time_zone`
            and `ambiguous`.

    Three options differ from a job's:

    - `key` names the columns that must be equal, as many on each side. A null matches nothing. With no key, any two
      rows may match.
    - `keep` names the columns to carry into the output, computed ones too. The default is all. The time is carried only
      if it is among them.
    - `dedupe` needs `dedupe_for`, since a side has no window. It compares the side's keys as they came, whatever the
      other side's type. A late row is not remembered, and a late copy of a remembered row is a duplicate.
    """

    _job: Options
    keep: tuple[str, ...] | Literal[True]

    def __init__(self, **options: Unpack[SideOptions]) -> None:
        for name in (name for name in options if name not in SIDE_OPTION_NAMES):
            cure = "To window the joined rows, use then." if name in OPTION_NAMES else suggest(name, SIDE_OPTION_NAMES)
            raise JobError(f"A side has no option called {show(name)}. {cure}")
        if options.get("time") is None:
            raise JobError("A side needs the option time: the name of the column that says when each event happened.")
        if options.get("dedupe") and options.get("dedupe_for") is None:
            raise JobError(
                "A side has no window to tell how long dedupe remembers a row. Set dedupe_for, such as '1h'."
            )
        given = options.get("keep")
        keep: Any = True if given is None or given is True else name_list(None if given is False else given, "keep")
        rest: dict[str, Any] = {**options, "keep": None, "aggregates": {}}
        job = Options(window=NoWindow(), **rest)
        for name in (name for name in (() if keep is True else keep) if lookup_of(name, job.lookup)):
            raise JobError(f"keep cannot name {name!r}, of a lookup. Give it a name in columns, and keep that.")
        read = keep is True or [name for name in keep if name not in job.columns]
        set_attributes(self, _job=job.replace(keep=read), keep=keep is True or tuple(dict.fromkeys(keep)))

    def __getattr__(self, name: str) -> Any:
        if name not in SIDE_OPTION_NAMES:
            raise AttributeError(f"A side has no attribute {name!r}.")
        return getattr(self._job, name)

    def replace(self, **options: Unpack[SideOptions]) -> Self:
        """Return a copy with these options changed."""
        changed: dict[str, Any] = {**{name: getattr(self, name) for name in SIDE_OPTION_NAMES}, **options}
        return type(self)(**changed)

    def __repr__(self) -> str:
        given = given_options(self._job) | {"keep": option_text(self.keep)}
        shown = (name for name in SIDE_OPTION_NAMES if name in given and (name != "keep" or self.keep is not True))
        return f"Side({', '.join(f'{name}={given[name]}' for name in shown)})"


def job_of(side: Side) -> Options:
    """The job that reads its log."""
    return side._job


class JoinChanges(TypedDict, total=False):
    """The arguments of `Join`, for `Join.replace`."""

    left: Side | Mapping[str, Any]
    right: Side | Mapping[str, Any]
    match: Match | str
    how: How
    condition: ExpressionLike | None
    then: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None


@dataclass(frozen=True, init=False, repr=False)
class JoinOptions:
    left: Side
    right: Side
    match: Match
    how: How
    condition: Expression | None
    _later: tuple[Options, ...]

    def __init__(
        self,
        left: Side | Mapping[str, Any] | None = None,
        right: Side | Mapping[str, Any] | None = None,
        match: Match | str | None = None,
        how: How = "inner",
        condition: ExpressionLike | None = None,
        then: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None = None,
        **others: object,
    ) -> None:
        for name in others:
            cure = "It belongs to each side." if name in SIDE_OPTION_NAMES else suggest(name, JOIN_OPTION_NAMES)
            raise JobError(f"A join has no option called {show(name)}. {cure}")
        if match is None:
            raise JobError("A join needs the option match, such as 'interval(0s, 15m)', 'asof()' or 'tumbling(1m)'.")
        set_attributes(
            self,
            left=_side(left, "left"),
            right=_side(right, "right"),
            match=parse_match(match),
            how=choice(how, "how", get_args(How)),
            condition=None if condition is None else parse_expression(condition),
            _later=parse_stages(then),
        )
        _check_join(self)

    def replace(self, **options: Unpack[JoinChanges]) -> Self:
        """Return a copy with these options changed."""
        own = {name: self._later if name == "then" else getattr(self, name) for name in JOIN_OPTION_NAMES}
        changed: dict[str, Any] = {**own, **options}
        return type(self)(**changed)

    def then(self, **options: Unpack[StageOptions]) -> Self:
        """Return a join whose rows go on into windows. The options are those of `Job.then`.

        A joined row has the time of its left row, or of its right row if there is no left. None is late. Rows of one
        time come in the order of the left row and then the right. At the end, `fill` gives the same windows whichever
        log ends first: it acts as if the log with the later times had ended last.
        """
        stages: Any = [*self._later, options]
        return self.replace(then=stages)

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Self:
        """Read the options from a TOML file, which has the tables `left` and `right`."""
        options = read_join_toml(path)
        try:
            return cls(**options)
        except JobError as error:
            raise JobError(f"In {os.fspath(path)}: {error}") from None

    def __repr__(self) -> str:
        texts = describe_join(self) | {"left": repr(self.left), "right": repr(self.right)}
        shown = (name for name in JOIN_OPTION_NAMES if texts[name] not in ("None", "[]", "'inner'"))
        return f"{type(self).__name__}({', '.join(f'{name}={texts[name]}' for name in shown)})"


def read_join_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A side's option that stands at the top is that of both sides, unless they have their own."""
    options = read_toml(path, (*JOIN_OPTION_NAMES, *SIDE_OPTION_NAMES), "join")
    shared = {name: options.pop(name) for name in SIDE_OPTION_NAMES if name in options}
    own = {side: options.get(side, {}) for side in SIDES}
    return options | {side: shared | given for side, given in own.items() if isinstance(given, dict)}


def _side(value: object, name: str) -> Side:
    if isinstance(value, Side):
        return value
    if not isinstance(value, Mapping):
        raise JobError(f"A join's {name} cannot be {show(value)}. Give Side(time=..., key=..., watermark=...).")
    try:
        return Side(**value)
    except JobError as error:
        raise JobError(f"In {name}: {error}") from None


def _check_join(join: JoinOptions) -> None:
    if len(join.left.key) != len(join.right.key):
        raise JobError(
            f"The left side has the key {list(join.left.key)}, and the right {list(join.right.key)}. "
            "Give both the same number of columns."
        )
    if isinstance(join.match, Asof):
        if join.how in ("right", "full"):
            raise JobError(f"asof finds a match for each left row, so it has no how={join.how!r}. Swap the sides.")
        if join.condition is not None:
            raise JobError("asof cannot take a condition. Choose the rows of each side with its where, or add a key.")
    for name in merged_names(join._later[0].aggregates) if join._later else ():
        raise JobError(f"merge({name}) takes up an aggregate of the stage before, and a join has none.")
    job_after(join)


def stages_of(join: JoinOptions) -> tuple[Options, ...]:
    """Return the stages of the option `then`, whose name is that of a method."""
    return join._later


def sees_order(stage: Options) -> bool:
    """Whether a stage of `then` can tell the order in which it is given its rows."""
    return bool(stage.dedupe) or follow_arrival(stage.aggregates)


@once_for_each
def job_after(join: JoinOptions) -> Options | None:
    """Return the job that windows the joined rows. Its watermark is moved from outside."""
    if not join._later:
        return None
    first, *rest = join._later
    later: Any = rest
    spelling = {name: getattr(join.left, name) for name in ("time_unit", "time_format", "time_zone")}
    return first.replace(then=later, **spelling)


def describe_join(join: JoinOptions) -> dict[str, str]:
    """Return the text of every option, as `describe` does for a job. Snapshots store it, so its form is fixed."""
    texts = {"match": repr(str(join.match)), "how": repr(join.how)}
    texts |= {"condition": option_text(join.condition), "then": option_text(join._later)}
    for name, side in zip(SIDES, (join.left, join.right), strict=True):
        own = describe(job_of(side)) | {"keep": option_text(side.keep)}
        texts |= {f"{name}.{option}": own[option] for option in SIDE_OPTION_NAMES}
    return texts
