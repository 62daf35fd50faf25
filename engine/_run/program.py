"""What the driver drives.

read  ->  scan  ->  apply, for each branch  ->  collect
any       serial    serial within a branch      serial, on the caller's thread
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Generic, Protocol, TypeAlias, TypeVar

Item = TypeVar("Item", bound="_Weighed")
Work = TypeVar("Work")
Applied = TypeVar("Applied", bound="_Partial")
Collected = TypeVar("Collected")

Part: TypeAlias = Iterator[Item]
"""Consecutive items, which a thread can read apart from those of other parts."""


class _Weighed(Protocol):
    @property
    def nbytes(self) -> int: ...


class _Partial(Protocol):
    @property
    def last(self) -> bool: ...


class Program(ABC, Generic[Item, Work, Applied, Collected]):
    """What is done with each item. Its three steps, and its branches, may run on different threads at once."""

    is_frugal = False
    """It must see its state grow soon after it has, so less is read and scanned ahead."""

    @property
    def branches(self) -> int:
        """Each branch, such as a shard, goes through every item apart from the others."""
        return 1

    @abstractmethod
    def scan(self, item: Item) -> Work: ...

    @abstractmethod
    def apply(self, work: Work, branch: int) -> Applied:
        """A bounded share of the work. It is called again until what it gives is the `last`."""

    def lead_up(self, work: Work, latest: Sequence[Applied]) -> Iterable[Collected]:
        """Any number of results to give before each call of `collect`. It sees the latest of every branch."""
        return ()

    @abstractmethod
    def collect(self, work: Work, applied: Sequence[Applied]) -> Collected:
        """Of some branches that are not through, and in the end of the `last` of every branch, in order."""

    def rows_in(self, work: Work) -> int:
        """About how much there is to do."""
        return 0

    def wants_split(self) -> bool:
        """The driver calls `split` at most once between two scans, so this may still be true afterwards."""
        return False

    def split(self) -> None:
        """Share the state out anew, which may change the number of branches. Nothing is under way."""
        raise NotImplementedError


class Phase(Enum):
    """Where the program stands with the work that something was collected of."""

    MIDWAY = auto()
    DONE = auto()
    PAUSED = auto()
    """Done, and nothing later is begun until the caller asks for more: the state can be saved."""


def collected(
    program: Program[Item, Work, Applied, Collected], work: Work, latest: Sequence[Applied], end: Phase
) -> Iterator[tuple[Work, Collected, Phase]]:
    """`end` is the phase once every branch is through."""
    for each in program.lead_up(work, latest):
        yield work, each, Phase.MIDWAY
    unfinished = [each for each in latest if not each.last]
    yield work, program.collect(work, unfinished or latest), Phase.MIDWAY if unfinished else end
