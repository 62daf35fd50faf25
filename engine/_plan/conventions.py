"""What a run settles when it begins, and keeps through every snapshot, so that its results stay of one kind."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from operator import index
from typing import Any, Self, get_args

from engine._kernels.text.times import DAY_FIRST, MONTH_FIRST, NO_ORDER
from engine._plan.measures import SKETCH_HASH
from engine._plan.needs import spelling_of
from engine._plan.text_values import Meaning
from engine._plan.timing import END, UNSET
from engine._spec.options import Options
from engine._times import Spelling
from engine._times.ticks import DIGITS


@dataclass(frozen=True)
class Conventions:
    sketch_hash: int = SKETCH_HASH
    narrows_decimals: bool = True
    date_order: int = NO_ORDER
    meanings: Mapping[str, Meaning] = field(default_factory=dict)
    """Of columns of text that aggregates take as times or durations."""
    operands: Mapping[str, Meaning] = field(default_factory=dict)
    """The same, of those that expressions add or subtract."""
    guesses_types: bool = False
    """See `Source.guesses_types`."""
    looked_up: Mapping[str, str] = field(default_factory=dict)
    """The type of each column that the job takes from a lookup's table."""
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
        instants, durations = (
            frozenset(name for name, meaning in self.operands.items() if meaning == kind)
            for kind in ("instant", "duration")
        )
        return replace(spelling_of(job), order=self.date_order, instants=instants, durations=durations)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        known = cls(**{**saved, "added": tuple(saved.get("added", ()))})
        if not (
            type(known.sketch_hash) is int
            and 1 <= known.sketch_hash <= SKETCH_HASH
            and known.date_order in (NO_ORDER, DAY_FIRST, MONTH_FIRST)
            and {*known.meanings.values(), *known.operands.values()} <= set(get_args(Meaning))
            and (known.units is None or (len(known.units) == 2 and set(known.units) <= set(DIGITS)))
            and (known.expired is None or UNSET <= index(known.expired[1]) <= index(known.expired[0]) <= END)
        ):
            raise ValueError("its conventions are unknown")
        return known
