"""Lets the command line follow a call of `write`, with no argument for that in the public interface."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import pyarrow as pa


@dataclass
class SinkStatus:
    """How one sink is doing in this call. The run updates it, and any thread may read it."""

    delivered_rows: int = 0
    pending_rows: int = 0
    failures: int = 0
    is_away: bool = False
    busy_seconds: float = 0.0
    busy_since: float | None = None
    """When the run began to wait for the sink, on the monotonic clock, or None while it does not wait."""


SinkWatcher: TypeAlias = Callable[[Mapping[str, SinkStatus]], None]
OutputWatcher: TypeAlias = Callable[[pa.Table], None]
Watcher = TypeVar("Watcher")

sink_watcher = ContextVar[SinkWatcher | None]("sink watcher", default=None)
"""A call gives this function the status of each table's sink, once, before it contacts any."""
output_watcher = ContextVar[OutputWatcher | None]("output watcher", default=None)
"""A call gives this function its results, after each commit."""


@contextmanager
def watching(variable: ContextVar[Watcher | None], watcher: Watcher) -> Iterator[None]:
    token = variable.set(watcher)
    try:
        yield
    finally:
        variable.reset(token)
