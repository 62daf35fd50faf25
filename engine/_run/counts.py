"""The account of a run."""

from operator import add
from typing import NamedTuple

from engine._errors import StateError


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
    emitted: int = 0
    duplicates: int = 0

    def __add__(self, other: "Counts") -> "Counts":  # type: ignore[override]
        return self if other is NOTHING else tuple.__new__(Counts, map(add, self, other))

    @property
    def accepted(self) -> int:
        return self.rows - self.rejected - self.filtered - self.late - self.unassigned


NOTHING = Counts()


class Size(NamedTuple):
    """How large some state is. Sizes add too."""

    open_windows: int = 0
    state_bytes: int = 0

    def __add__(self, other: "Size") -> "Size":  # type: ignore[override]
        return tuple.__new__(Size, (self[0] + other[0], self[1] + other[1]))


EMPTY = Size()


def past_limit(state_bytes: int, limit: int, cause: str, *, spills: bool) -> StateError:
    """`cause` ends in a cure."""
    what = "The state that cannot go to disk" if spills else "The state"
    return StateError(
        f"{what} has grown to {state_bytes:,} bytes, past the memory_limit of {limit:,}. "
        f"Most of it is {cause}; or raise the limit{'' if spills else ', or set spill (--spill)'}."
    )
