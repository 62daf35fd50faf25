"""The choices that a run makes when it begins and keeps through every snapshot, so that its results stay alike."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from operator import index
from typing import Any, NamedTuple, Self, get_args

from engine._kernels.text.times import DAY_FIRST, MONTH_FIRST, NO_ORDER
from engine._plan.measures import SKETCH_HASH
from engine._plan.needs import spelling_of
from engine._plan.timing import END, UNSET, time_columns
from engine._spec.options import Options
from engine._times import TimeReader
from engine._times.spelling import Ambiguous, ColumnType, Meaning, Spelling, TimeRules
from engine._times.ticks import DIGITS


@dataclass(frozen=True)
class Conventions:
    sketch_hash: int = SKETCH_HASH
    narrows_decimals: bool = True
    date_order: int = NO_ORDER
    text_types: Mapping[str, ColumnType] = field(default_factory=dict)
    """The type of each text that the job computes with. After a join, these are the types that its sides gave."""
    made_in_rows: Mapping[str, ColumnType] = field(default_factory=dict)
    """In a stage of `then`, the type of each text that its columns, lookups, `where` and aggregates' arguments make."""
    made_in_results: Mapping[str, ColumnType] = field(default_factory=dict)
    """The type of each text that the stage's formulas and `having` make."""
    settles_text: bool = True
    """False for a run that began in format 2 or earlier, whose text of no settled type has been taken as text."""
    guesses_types: bool = False
    """See `Source.guesses_types`."""
    is_pushed: bool = False
    """Whether the rows come from `push`, whose results are never joined into one table or one output folder."""
    looked_up: Mapping[str, str] = field(default_factory=dict)
    """The type of each column that the stage takes from a lookup's table."""
    hashed_as_integers: Sequence[Sequence[str]] = ()
    """For this stage and each later one, the columns whose sketches began on whole numbers and now get other values."""
    later: "Conventions | None" = None
    """What the next stage of `then` has settled."""
    # Only upgrades set the remaining fields.
    units: Sequence[str] | None = None
    """The units of the windows' bounds and of the tick, which changed options must not make finer."""
    expired: Sequence[int] | None = None
    """The watermark at which `allowed_lateness` last changed, and the expiry at that watermark."""
    added: Sequence[str] = ()
    """The aggregates that have not seen the rows of some open windows."""
    unsettled_at: int | None = None
    """The count of rows when the job began to read other columns. The next rows show what those columns hold."""

    @property
    def settled_in_rows(self) -> dict[str, ColumnType]:
        """The entries of `made_in_rows` that are not undecided. Only a step of a flow has others."""
        return {name: type for name, type in self.made_in_rows.items() if type.meaning != "undecided"}

    @property
    def undecided_in_rows(self) -> set[str]:
        return self.made_in_rows.keys() - self.settled_in_rows.keys()

    def for_next_stage(self) -> "Conventions":
        return replace(
            self.later or Conventions(),
            narrows_decimals=self.narrows_decimals,
            settles_text=self.settles_text,
            is_pushed=self.is_pushed,
            hashed_as_integers=self.hashed_as_integers[1:],
        )

    def spelling(self, job: Options) -> Spelling:
        spelling = spelling_of(job)
        types = marked_as_times(self.text_types, spelling)
        return replace(spelling, order=self.date_order, types=types, guesses_order=not self.settles_text)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = {**saved, "added": tuple(saved.get("added", ()))}
        values["later"] = saved.get("later") and cls.from_json(saved["later"])
        for group in ("text_types", "made_in_rows", "made_in_results"):
            values[group] = {name: _column_type(*each) for name, each in saved.get(group, {}).items()}
        known = cls(**values)
        if not (
            type(known.sketch_hash) is int
            and 1 <= known.sketch_hash <= SKETCH_HASH
            and known.date_order in (NO_ORDER, DAY_FIRST, MONTH_FIRST)
            and (known.units is None or (len(known.units) == 2 and set(known.units) <= set(DIGITS)))
            and (known.expired is None or UNSET <= index(known.expired[1]) <= index(known.expired[0]) <= END)
        ):
            raise ValueError("its conventions are unknown")
        return known


class Learned(NamedTuple):
    """What a plan has learned from its log. Plans that are given the same instance share its readers."""

    readers: dict[str, TimeReader]
    conventions: Conventions

    def to_json(self) -> dict[str, Any]:
        times = {role: reader.to_json() for role, reader in self.readers.items()}
        return {"times": times, "conventions": self.conventions.to_json()}

    @classmethod
    def from_json(cls, job: Options, saved: Mapping[str, Any]) -> Self:
        conventions, times = Conventions.from_json(saved["conventions"]), saved["times"]
        spelling = conventions.spelling(job)
        readers = {role: TimeReader.from_json(name, times[role], spelling) for role, name in time_columns(job).items()}
        return cls(readers, conventions)


def marked_as_times(types: Mapping[str, ColumnType], spelling: Spelling) -> dict[str, ColumnType]:
    """Add the job's time columns, which `spelling` knows, to these types."""
    times = {name: types.get(name, type)._replace(is_time=True) for name, type in spelling.types.items()}
    return {**types, **times}


def _column_type(
    meaning: Any, ordered_as_text: object, is_time: object, saved_rules: Any, is_json: object = False
) -> ColumnType:
    rules = None if saved_rules is None else TimeRules(*saved_rules)
    if meaning not in (None, *get_args(Meaning)) or (rules is not None and not _are_valid(rules)):
        raise ValueError("the type of a column is unknown")
    return ColumnType(meaning, bool(ordered_as_text), bool(is_time), rules, bool(is_json))


def _are_valid(rules: TimeRules) -> bool:
    return (
        rules.unit in (None, *DIGITS)
        and all(isinstance(each, str | None) for each in (rules.format, rules.zone))
        and rules.ambiguous in get_args(Ambiguous)
        and rules.order in (NO_ORDER, DAY_FIRST, MONTH_FIRST)
    )
