"""The counts of a run's rows, and the size of its state."""

from itertools import zip_longest
from operator import add
from typing import NamedTuple

from engine._errors import StateError
from engine._plan.timing import END


class Counts(NamedTuple):
    """Counts add, so those of batches, shards, workers and calls combine with `+`. `Stats` explains each."""

    rows: int = 0
    rejected: int = 0
    filtered: int = 0
    ignored_marks: int = 0
    out_of_order: int = 0
    arrival_backwards: int = 0
    late: int = 0
    unassigned: int = 0
    partly_late: int = 0
    duplicates: int = 0
    unmatched: int = 0

    def __add__(self, other: "Counts") -> "Counts":  # type: ignore[override]
        return self if other is NOTHING else tuple.__new__(Counts, map(add, self, other))

    @property
    def accepted(self) -> int:
        return self.rows - self.rejected - self.filtered - self.late - self.unassigned


NOTHING = Counts()


class Size(NamedTuple):
    """How large some state is. The sizes of operators and of shards combine with `+`."""

    open_windows: int = 0
    state_bytes: int = 0
    waiting: tuple[int, ...] = ()
    """The number of rows of each log that a join holds."""
    hold: int = END
    """A time that the watermark of the output may not pass, because a row of that time has yet to be emitted."""

    def __add__(self, other: "Size") -> "Size":  # type: ignore[override]
        waiting = tuple(map(sum, zip_longest(self[2], other[2], fillvalue=0))) if other[2] else self[2]
        return tuple.__new__(Size, (self[0] + other[0], self[1] + other[1], waiting, min(self[3], other[3])))


EMPTY = Size()


def past_limit(state_bytes: int, limit: int, cause: str, *, spills: bool) -> StateError:
    """Return the error for state that is too large. `cause` ends in a cure."""
    what = "The state that cannot go to disk" if spills else "The state"
    return StateError(
        f"{what} has grown to {state_bytes:,} bytes, past the memory_limit of {limit:,}. "
        f"Most of it is {cause}; or raise the limit{'' if spills else ', or set spill (--spill)'}."
    )
