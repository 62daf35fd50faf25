"""What a run settles when it begins, and keeps through every snapshot, so that its results stay of one kind."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from operator import index
from typing import Any, Self, get_args

from engine._kernels.text.times import DAY_FIRST, MONTH_FIRST, NO_ORDER
from engine._plan.measures import SKETCH_HASH
from engine._plan.needs import spelling_of
from engine._plan.timing import END, UNSET
from engine._spec.options import Options
from engine._times.spelling import Ambiguous, ColumnType, Meaning, Spelling, TimeRules
from engine._times.ticks import DIGITS


@dataclass(frozen=True)
class Conventions:
    sketch_hash: int = SKETCH_HASH
    narrows_decimals: bool = True
    date_order: int = NO_ORDER
    text_types: Mapping[str, ColumnType] = field(default_factory=dict)
    """The type of each text that the job computes with. After a join, these are the types that its sides gave."""
    settles_text: bool = True
    """False for a run that began in format 2 or earlier, whose text of no settled type has been taken as text."""
    guesses_types: bool = False
    """See `Source.guesses_types`."""
    looked_up: Mapping[str, str] = field(default_factory=dict)
    """The type of each column that the job takes from a lookup's table."""
    hashed_as_integers: Sequence[Sequence[str]] = ()
    """For this stage and each later one, the columns whose sketches began on whole numbers and now get other values."""
    # The rest are set by upgrades.
    units: Sequence[str] | None = None
    """Of the windows' bounds and of the tick, which later options do not make finer."""
    expired: Sequence[int] | None = None
    """The watermark at which `allowed_lateness` last changed, and the expiry there."""
    added: Sequence[str] = ()
    """The aggregates that have not seen the rows of some open windows."""
    unsettled_at: int | None = None
    """The count of rows when the job began to read other columns. The next rows show what those hold."""

    def spelling(self, job: Options) -> Spelling:
        spelling = spelling_of(job)
        return replace(spelling, order=self.date_order, types=marked_as_times(self.text_types, spelling))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        types = {name: _column_type(*each) for name, each in saved["text_types"].items()}
        known = cls(**{**saved, "added": tuple(saved.get("added", ())), "text_types": types})
        if not (
            type(known.sketch_hash) is int
            and 1 <= known.sketch_hash <= SKETCH_HASH
            and known.date_order in (NO_ORDER, DAY_FIRST, MONTH_FIRST)
            and (known.units is None or (len(known.units) == 2 and set(known.units) <= set(DIGITS)))
            and (known.expired is None or UNSET <= index(known.expired[1]) <= index(known.expired[0]) <= END)
        ):
            raise ValueError("its conventions are unknown")
        return known


def marked_as_times(types: Mapping[str, ColumnType], spelling: Spelling) -> dict[str, ColumnType]:
    """Add the job's time columns, which `spelling` knows, to these types."""
    times = {name: types.get(name, type)._replace(is_time=True) for name, type in spelling.types.items()}
    return {**types, **times}


def _column_type(meaning: Any, ordered_as_text: object, is_time: object, saved_rules: Any) -> ColumnType:
    rules = None if saved_rules is None else TimeRules(*saved_rules)
    if meaning not in (None, *get_args(Meaning)) or (rules is not None and not _are_valid(rules)):
        raise ValueError("the type of a column is unknown")
    return ColumnType(meaning, bool(ordered_as_text), bool(is_time), rules)


def _are_valid(rules: TimeRules) -> bool:
    return (
        rules.unit in (None, *DIGITS)
        and all(isinstance(each, str | None) for each in (rules.format, rules.zone))
        and rules.ambiguous in get_args(Ambiguous)
        and rules.order in (NO_ORDER, DAY_FIRST, MONTH_FIRST)
    )
