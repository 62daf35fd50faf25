"""Defines the interface through which a run submits tasks to a pool of machines."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeAlias

Ref: TypeAlias = Any
"""A reference stands for a value that may not exist yet. A task that is given one as an argument gets the value."""


class Pool(Protocol):
    cores: int
    room: int
    """Bytes of values that the pool can hold in memory."""

    def put(self, value: object) -> Ref: ...

    def get(self, ref: Ref) -> Any:
        """Wait for the value, or raise what its task raised."""

    def submit(self, task: Callable[..., Any], *arguments: object) -> Ref: ...

    def spread(self, task: Callable[..., Any], *arguments: object) -> Ref:
        """Submit a task that needs much memory. Such tasks go to different machines."""

    def scatter(self, count: int, task: Callable[..., Any], *arguments: object) -> list[Ref]:
        """Submit a task that returns two or more values, and return a reference to each."""

    def stream(self, task: Callable[..., Iterator[Any]], *arguments: object) -> Iterator[Ref]:
        """Start a generator, which stays only a little ahead of its reader."""
