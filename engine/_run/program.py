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
    """A program says what is done with each item. Its three steps, and its branches, may run on several threads."""

    is_frugal = False
    """Whether it must notice soon that its state has grown, so that less is read and scanned ahead."""

    @property
    def branches(self) -> int:
        """Each branch, such as a shard, goes through every item apart from the others."""
        return 1

    @abstractmethod
    def scan(self, item: Item) -> Work: ...

    @abstractmethod
    def apply(self, work: Work, branch: int) -> Applied:
        """Do a bounded share of one branch's work. The driver calls it again until what it gives is the `last`."""

    def lead_up(self, work: Work, latest: Sequence[Applied]) -> Iterable[Collected]:
        """Return any results that are to come before the next call of `collect`, given every branch's latest output."""
        return ()

    @abstractmethod
    def collect(self, work: Work, applied: Sequence[Applied]) -> Collected:
        """Make a result from the outputs of the unfinished branches or, in the end, from the `last` of each."""

    def rows_in(self, work: Work) -> int:
        """Estimate how much there is to do."""
        return 0

    def holds_up_scans(self, work: Work) -> bool:
        """Whether the next scan must wait until this work has been collected."""
        return False

    def wants_rebalance(self) -> bool:
        """The driver calls `rebalance` at most once between two scans, so this may still be true afterwards."""
        return False

    def rebalance(self) -> None:
        """Share the state out anew while nothing is under way. The number of branches may change."""
        raise NotImplementedError


class Phase(Enum):
    """Where the program stands with the work that something was collected of."""

    MIDWAY = auto()
    DONE = auto()
    PAUSED = auto()
    """The work is done, and nothing later is begun until the caller asks for more, so the state can be saved."""


def collected(
    program: Program[Item, Work, Applied, Collected], work: Work, latest: Sequence[Applied], end: Phase
) -> Iterator[tuple[Work, Collected, Phase]]:
    """Yield the results of the branches' latest outputs. `end` is the phase once every branch is through."""
    for each in program.lead_up(work, latest):
        yield work, each, Phase.MIDWAY
    unfinished = [each for each in latest if not each.last]
    yield work, program.collect(work, unfinished or latest), Phase.MIDWAY if unfinished else end
