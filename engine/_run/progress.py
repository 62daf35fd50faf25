"""Lets a progress bar or a metrics server follow a run, with no argument for it in the public interface."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Progress:
    fraction: float | None
    """How much of the source has been read, where its size is known."""
    stats: Any
    """The stats of a job or of a join."""
    executor: Any = None
    lag: Mapping[int, int] | None = None
    """See `Source.lag`."""


Observer = Callable[[Progress], None]
_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Have every run on this thread call `observer` after each batch."""
    token = _observers.set((*_observers.get(), observer))
    try:
        yield
    finally:
        _observers.reset(token)


def is_observed() -> bool:
    return bool(_observers.get())


def report(fraction: float | None, stats: Any, executor: Any = None, lag: Mapping[int, int] | None = None) -> None:
    for observer in _observers.get():
        observer(Progress(fraction, stats, executor, lag))
