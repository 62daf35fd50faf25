"""Lets a progress bar or a metrics server follow a replay, with no argument for it in the public interface."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from engine._run.results import Stats
from engine._run.runtime import Runtime


@dataclass(frozen=True)
class Progress:
    fraction: float | None
    """How much of the source has been read, where its size is known."""
    stats: Stats
    runtime: Runtime | None = None
    lag: Mapping[int, int] | None = None
    """See `Source.lag`."""


Observer = Callable[[Progress], None]
_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Replays on this thread call `observer` after each batch."""
    token = _observers.set((*_observers.get(), observer))
    try:
        yield
    finally:
        _observers.reset(token)


def report(
    fraction: float | None, stats: Stats, runtime: Runtime | None = None, lag: Mapping[int, int] | None = None
) -> None:
    for observer in _observers.get():
        observer(Progress(fraction, stats, runtime, lag))
