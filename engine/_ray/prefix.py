"""The watermark's state at the start of each bundle, found without following the log row by row.

All of that state but the watermark itself is a sum or a maximum over rows, so bundles are surveyed side by side and
their summaries folded. The watermark depends on the path, but nothing depends on the watermark: a bundle is scanned
with one that is too low, and the owners, who see the bundles in order, raise it to the highest so far.

A strategy that remembers more than a maximum has no summary. The survey then hands on the times themselves, and the
fold scans them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine import _core
from engine._arrow.arrays import numbers_of
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._ray.blueprint import Blueprint
from engine._ray.bundles import Bundle
from engine._run.checks import Times
from engine._run.feeds import hindsight_marks
from engine._run.generators import inform
from engine._run.prepare import Prepared, Preparer
from engine._run.time import Timekeeper
from engine._snapshot.partitions import load_partitions, save_partitions
from engine._sources.contract import Chunk
from engine._spec.watermarks import BehindClock, Bounded, Hindsight, Monotonic, Never, Punctuated

_MAXIMA = ("clock", "highest_time", "highest_arrival")
_LAPS = ("older_lap", "newer_lap")
_NO_ROWS = Chunk(pa.record_batch({}))


class Time(NamedTuple):
    """A saved `Timekeeper`."""

    numbers: dict[str, int]
    partitions: pa.RecordBatch

    @classmethod
    def of(cls, timekeeper: Timekeeper, plan: Plan) -> Self:
        return cls(*save_partitions(timekeeper, plan))

    def timekeeper(self, plan: Plan) -> Timekeeper:
        timekeeper = Timekeeper(plan)
        load_partitions(timekeeper, plan, *self)
        return timekeeper


@dataclass(frozen=True)
class BundleStart:
    """The point just before a bundle."""

    time: Time
    """Its watermark may be too low, and its counts of disorder are not kept up."""
    bound: int
    """The watermark is not above this."""
    rows: int
    file_start: tuple[str | None, int]
    """The latest file, and the number of its first row."""


class _Sight(NamedTuple):
    times: Times
    partitions: pa.Array | None


@dataclass(frozen=True)
class Summary:
    files: dict[str | None, int]
    """The rows of each."""
    time: Time | list[_Sight]
    """What the bundle would leave if it were the whole log, or else all that the scan needs of its rows."""


class Outlook(NamedTuple):
    """What a job that looks ahead must know of every bundle before it starts."""

    lowest: int
    partitions: pa.Array | None


def _read_times(blueprint: Blueprint, bundle: Bundle) -> tuple[Plan, Iterator[Prepared]]:
    plan, unused = blueprint.timing_plan()
    preparer = Preparer(plan)
    return plan, (each for chunk in bundle.chunks(unused) for each in preparer.prepare(chunk))


def _lowest(prepared: Prepared) -> int:
    return _core.extent(prepared.times.events)[0]


def look(blueprint: Blueprint, bundle: Bundle) -> Outlook:
    plan, batches = _read_times(blueprint, bundle)
    timekeeper, lowest = Timekeeper(plan), END
    scanning = plan.job.known_partitions == "scan" and plan.partition is not None
    for prepared in batches:
        lowest = min(lowest, _lowest(prepared))
        if scanning:
            timekeeper.declare(prepared.partitions)
    return Outlook(lowest, timekeeper.names() if scanning else None)


def with_hindsight(plan: Plan, batches: Iterable[Prepared], later: int) -> Iterable[Prepared]:
    """Serves `hindsight()`, if the job has it. `later` is the lowest time in the bundles after this one."""
    if isinstance(plan.job.watermark, Hindsight):
        batches = list(batches)
        for prepared in reversed(batches):
            prepared.times = prepared.times._replace(marks=hindsight_marks(prepared, later))
            prepared.give(prepared.times.marks)
            later = min(later, _lowest(prepared))
    return batches


def has_summary(plan: Plan) -> bool:
    maxima = Never | Monotonic | Bounded | BehindClock | Punctuated | Hindsight
    return isinstance(plan.job.watermark, maxima) and plan.job.confirm_rows == 1


def survey(blueprint: Blueprint, bundle: Bundle, later: int) -> Summary:
    plan, batches = _read_times(blueprint, bundle)
    timekeeper, files, sights = Timekeeper(plan), Counter[str | None](), []
    for prepared in with_hindsight(plan, batches, later):
        files[prepared.chunk.file] += prepared.chunk.batch.num_rows
        if has_summary(plan):
            _core.scan(timekeeper.scanner, prepared.batch)
        else:
            sights.append(_Sight(prepared.times, prepared.partitions))
    return Summary(files, Time.of(timekeeper, plan) if has_summary(plan) else sights)


def fold(blueprint: Blueprint, moment: BundleStart, *summaries: Summary) -> list[BundleStart]:
    """The moment before each bundle, and the one after the last. This is the serial part of a run."""
    plan, moments = blueprint.timing_plan()[0], [moment]
    for summary in summaries:
        if isinstance(summary.time, list):
            time = _scanned(plan, moment.time, summary.time)
            bound = time.numbers["watermark"]
        else:
            time = _joined(moment.time, summary.time)
            bound = max(moment.bound, _bound(plan, time, moment.time.partitions.num_rows))
        moment = replace(moment, time=time, bound=bound)
        for file, rows in summary.files.items():
            start = moment.file_start if file == moment.file_start[0] else (file, moment.rows)
            moment = replace(moment, rows=moment.rows + rows, file_start=start)
        moments.append(moment)
    return moments


def _scanned(plan: Plan, before: Time, sights: list[_Sight]) -> Time:
    timekeeper, calendar = before.timekeeper(plan), plan.timing.calendar
    for times, partitions in sights:
        edges = None if calendar is None else calendar.cover(numbers_of(times.events, np.int64))
        prepared = Prepared(_NO_ROWS, None, times, [], [], partitions, edges, None)
        inform(plan, prepared)
        _core.scan(timekeeper.scanner, prepared.batch)
    return Time.of(timekeeper, plan)


def _joined(before: Time, alone: Time) -> Time:
    """The state after a bundle, from that before it and that of the bundle alone."""
    numbers = before.numbers | {name: max(before.numbers[name], alone.numbers[name]) for name in _MAXIMA}
    if numbers["first_clock"] == UNSET:
        numbers["first_clock"] = alone.numbers["first_clock"]
    old, new, places = before.partitions, alone.partitions, np.zeros(1, np.int64)
    if "name" in old.schema.names:
        places = pc.index_in(new["name"], old["name"]).cast(pa.int64()).fill_null(-1).to_numpy().copy()
        joining = np.flatnonzero(places < 0)
        places[joining] = len(old) + np.arange(len(joining))
        old = pa.concat_batches([old, new.take(joining)])
    proposals, rows, clocks = (numbers_of(old[name], np.int64).copy() for name in ("proposal", "rows", "last_clock"))
    rows[len(before.partitions) :] = 0
    added = numbers_of(new["rows"], np.int64)
    rows[places] += added
    proposals[places] = np.maximum(proposals[places], numbers_of(new["proposal"], np.int64))
    clocks[places[added > 0]] = np.maximum(numbers_of(new["last_clock"], np.int64)[added > 0], before.numbers["clock"])
    changed = {"proposal": proposals, "rows": rows, "last_clock": clocks}
    return Time(numbers, pa.record_batch({name: changed.get(name, old[name]) for name in old.schema.names}))


def _bound(plan: Plan, after: Time, known_before: int) -> int:
    """Nothing above this was published during a bundle. The lower it is, the more rows count as punctual."""
    job, span = plan.job, plan.timing.span
    proposals = numbers_of(after.partitions["proposal"], np.int64)
    if isinstance(job.watermark, BehindClock):
        return max(after.numbers["clock"] - span(job.watermark.delay), UNSET)
    highest = int(proposals.max(initial=UNSET))
    if not known_before or job.idle_after is not None or isinstance(job.watermark, Hindsight):
        return highest
    lowest = int(proposals[:known_before].min())
    return lowest if job.max_hold is None else max(lowest, highest - span(job.max_hold))


def raised(before: dict[str, int], after: dict[str, int]) -> dict[str, int]:
    """A scanner's true numbers after a bundle, from the true ones before it and those that the bundle's scan left."""
    floor = before["watermark"]
    laps = [(before[f"{lap}_watermark"], before[f"{lap}_clock"]) for lap in _LAPS]
    # A lap records the clock that a row found, so the bundle's own are those from its first clock on.
    own = [lap for lap in _LAPS if after[f"{lap}_clock"] >= before["clock"]]
    laps += [(max(after[f"{lap}_watermark"], floor), after[f"{lap}_clock"]) for lap in own]
    numbers = after | {"watermark": max(after["watermark"], floor)}
    for lap, (watermark, clock) in zip(_LAPS, laps[-2:], strict=True):
        numbers |= {f"{lap}_watermark": watermark, f"{lap}_clock": clock}
    return numbers
