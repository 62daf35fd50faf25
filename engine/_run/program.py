"""What the driver drives.

read  ->  scan  ->  apply, for each branch  ->  collect
any       serial    serial within a branch      serial, on the caller's thread
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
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

    @property
    def branches(self) -> int:
        """Each branch, such as a shard, goes through every item apart from the others."""
        return 1

    @abstractmethod
    def scan(self, item: Item) -> Work: ...

    @abstractmethod
    def apply(self, work: Work, branch: int) -> Applied:
        """A bounded share of the work. It is called again until what it gives is the `last`."""

    @abstractmethod
    def collect(self, work: Work, applied: Sequence[Applied]) -> Collected:
        """Of some branches that are not through, and in the end of the `last` of every branch, in order."""

    def rows_in(self, work: Work) -> int:
        """About how much there is to do."""
        return 0

    def wants_split(self) -> bool:
        return False

    def split(self) -> None:
        """Change the number of branches. Nothing is under way."""
        raise NotImplementedError


class Phase(Enum):
    """Where the program stands with the work that something was collected of."""

    MIDWAY = auto()
    DONE = auto()
    PAUSED = auto()
    """Done, and nothing later is begun until the caller asks for more: the state can be saved."""
