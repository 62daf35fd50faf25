"""What a run asks of the machines that it runs on."""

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
        """Waits for the value, or raises what its task raised."""

    def submit(self, task: Callable[..., Any], *arguments: object) -> Ref: ...

    def spread(self, task: Callable[..., Any], *arguments: object) -> Ref:
        """Submit a task that needs much memory. Such tasks go to different machines."""

    def scatter(self, count: int, task: Callable[..., Any], *arguments: object) -> list[Ref]:
        """Submit a task that returns a sequence of two or more values, each of which goes its own way."""

    def stream(self, task: Callable[..., Iterator[Any]], *arguments: object) -> Iterator[Ref]:
        """Starts a generator, which stays only a little ahead of its reader."""
