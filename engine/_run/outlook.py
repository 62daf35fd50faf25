"""What a first pass over the log tells a job that looks ahead."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Self, TypeAlias

from engine import _core
from engine._arrow.types import Array
from engine._errors import InputError
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.prepare import Prepared
from engine._run.time import Time
from engine._spec.options import Options
from engine._spec.watermarks import Hindsight

Stops: TypeAlias = dict[int, int]
"""Maps the row at which each batch of one part stops to a time."""


class Outlook:
    """The log's partitions and, for each batch, the lowest time that comes after it.

    Batches are known by their part and by the row of it at which they stop. A second pass may cut the log elsewhere,
    so its batches wait until they reach a stop of the first.
    """

    def __init__(self, plan: Plan) -> None:
        self.partitions: Array | None = None
        self._tick = plan.timing.tick
        self._lowest: dict[int, Stops] = {}
        """The lowest time in each batch, by part and in order."""

    @classmethod
    def of(cls, plan: Plan, batches: Iterable[Prepared], limit: int | None = None) -> Self:
        """Make the outlook of these batches. `limit` bounds the bytes of the partitions."""
        outlook, time = cls(plan), Time(plan) if plan.job.known_partitions == "scan" and plan.partition else None
        if time is not None and limit is not None:
            time.keep_within(limit)
        for prepared in batches:
            outlook.note(prepared)
            if time is not None:
                time.declare(prepared.partitions)
        outlook.partitions = None if time is None else time.names()
        return outlook

    def note(self, prepared: Prepared) -> None:
        """Record a batch's lowest time."""
        stops = self._lowest.setdefault(prepared.part, {})
        stops[next(reversed(stops), 0) + prepared.chunk.batch.num_rows] = _core.extent(prepared.times.events)[0]

    def add(self, other: "Outlook") -> None:
        """Take in the batches of a pass over later parts."""
        self._lowest |= other._lowest

    def lowest_after(self, tick: int) -> dict[int, Stops]:
        """Return each part's stops for `with_lowest_after`, in ticks that may be finer than the first pass's."""
        after: dict[int, Stops] = {}
        lowest = END
        for part, stops in reversed(self._lowest.items()):
            for stop, own in reversed(stops.items()):
                after.setdefault(part, {})[stop] = lowest
                if own != END:
                    lowest = min(lowest, max(own * self._tick // tick, UNSET + 1))
        return after


def with_lowest_after(batches: Iterable[Prepared], stops: Stops) -> Iterator[Prepared]:
    """Yield the batches of one part, each with its `lowest_after` set."""
    waiting, row = [], 0
    for prepared in batches:
        waiting.append(prepared)
        row += prepared.chunk.batch.num_rows
        if row in stops:
            prepared.lowest_after = stops[row]
            for later, earlier in itertools.pairwise(reversed(waiting)):
                earlier.lowest_after = min(later.lowest_after, _core.extent(later.times.events)[0])
            yield from waiting
            waiting = []
    if row != max(stops, default=0):
        raise changed_input()


def changed_input() -> InputError:
    return InputError("The input changed between two readings. Run again on a copy that nothing writes to.")


def needs_outlook(job: Options) -> bool:
    return isinstance(job.watermark, Hindsight) or job.known_partitions == "scan"
