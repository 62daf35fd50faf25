"""The watermark's state at the start of each bundle, found without following the log row by row.

All of that state but the watermark itself is a sum or a maximum over rows, so bundles are surveyed side by side and
their summaries folded. The watermark depends on the path, but nothing depends on the watermark: a bundle is scanned
with one that is too low, and the owners, who see the bundles in order, raise it to the highest so far.

A strategy that remembers more than a maximum has no summary. The survey then hands on the times themselves, and the
fold scans them.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import numbers_of
from engine._arrow.rows import join_batches
from engine._arrow.types import Array
from engine._plan.plan import Plan
from engine._plan.timing import UNSET
from engine._ray.blueprint import Blueprint
from engine._ray.bundles import Bundle
from engine._run.checks import Times
from engine._run.outlook import Outlook, Stops
from engine._run.prepare import Prepared
from engine._run.time import SavedTime
from engine._run.time_by_key import time_of
from engine._sources.contract import Chunk
from engine._spec.watermarks import BehindClock, Bounded, Hindsight, Monotonic, Never, Punctuated

_MAXIMA = ("clock", "highest_time", "highest_arrival")
_SAMPLES = ("older_sample", "newer_sample")
_NO_ROWS = Chunk(pa.record_batch({}))


@dataclass(frozen=True)
class BundleStart:
    """The point just before a bundle."""

    time: SavedTime
    """The state of time, whose watermark may be too low."""
    bound: int
    """The watermark is not above this."""
    rows: int
    file_start: tuple[str | None, int]
    """The latest file, and the number of its first row."""


class _Unscanned(NamedTuple):
    """All that the scan needs of a batch."""

    times: Times
    keys: list[Array]
    partitions: Array | None
    lowest_after: int


@dataclass(frozen=True)
class Summary:
    files: dict[str | None, int]
    """The number of rows from each file."""
    time: SavedTime | list[_Unscanned]
    """What the bundle would leave if it were the whole log, or else all that the scan needs of its rows."""


def look(blueprint: Blueprint, bundle: Bundle, part: int) -> Outlook:
    plan = blueprint.plan().for_time_alone()
    with blueprint.naming():
        return Outlook.of(plan, bundle.batches(plan, part=part))


def has_summary(plan: Plan) -> bool:
    maxima = Never | Monotonic | Bounded | BehindClock | Punctuated | Hindsight
    return isinstance(plan.job.watermark, maxima) and plan.job.confirm_rows == 1 and not plan.is_by_key


def survey(blueprint: Blueprint, bundle: Bundle, stops: Stops | None, exact: bool = False) -> Summary:
    """Sum up a bundle for the fold. With `exact`, the fold is to give the true watermark, and not a lower bound."""
    plan = blueprint.plan().for_time_alone()
    time, files, unscanned = time_of(plan), Counter[str | None](), []
    is_summed_up = has_summary(plan) and not exact
    with blueprint.naming():
        for prepared in bundle.batches(plan, stops):
            files[prepared.chunk.file] += prepared.chunk.batch.num_rows
            if is_summed_up:
                time.scan(prepared, time.given(prepared))
            else:
                unscanned.append(_Unscanned(prepared.times, prepared.keys, prepared.partitions, prepared.lowest_after))
    return Summary(files, time.dump() if is_summed_up else unscanned)


def fold(blueprint: Blueprint, start: BundleStart, *summaries: Summary) -> list[BundleStart]:
    """Return the start of each bundle, and of whatever follows the last. This is the serial part of a run."""
    plan, starts = blueprint.plan().for_time_alone(), [start]
    for summary in summaries:
        if isinstance(summary.time, list):
            time = _scanned(plan, start.time, summary.time)
            bound = time.numbers["watermark"]
        else:
            time = _joined(start.time, summary.time)
            bound = max(start.bound, _bound(plan, time, start.time.partitions.num_rows))
        start = replace(start, time=time, bound=bound)
        for file, rows in summary.files.items():
            file_start = start.file_start if file == start.file_start[0] else (file, start.rows)
            start = replace(start, rows=start.rows + rows, file_start=file_start)
        starts.append(start)
    return starts


def _scanned(plan: Plan, before: SavedTime, batches: list[_Unscanned]) -> SavedTime:
    time = time_of(plan).load(before)
    for times, keys, partitions, lowest_after in batches:
        edges = plan.timing.edges(times.events)
        prepared = Prepared(_NO_ROWS, None, times, keys, [], partitions, edges, None, lowest_after=lowest_after)
        time.scan(prepared, time.given(prepared))
    return time.dump()


def _joined(before: SavedTime, alone: SavedTime) -> SavedTime:
    """Work out the state after a bundle, from that before it and that of the bundle alone."""
    numbers = before.numbers | {name: max(before.numbers[name], alone.numbers[name]) for name in _MAXIMA}
    if numbers["first_clock"] == UNSET:
        numbers["first_clock"] = alone.numbers["first_clock"]
    old, new, places = before.partitions, alone.partitions, np.zeros(1, np.int64)
    if "name" in old.schema.names:
        places = pc.index_in(new["name"], old["name"]).cast(pa.int64()).fill_null(-1).to_numpy().copy()
        joining = np.flatnonzero(places < 0)
        places[joining] = len(old) + np.arange(len(joining))
        old = join_batches([old, new.take(joining)])
    proposals, rows, clocks = (numbers_of(old[name], np.int64).copy() for name in ("proposal", "rows", "last_clock"))
    rows[len(before.partitions) :] = 0
    added = numbers_of(new["rows"], np.int64)
    rows[places] += added
    proposals[places] = np.maximum(proposals[places], numbers_of(new["proposal"], np.int64))
    clocks[places[added > 0]] = np.maximum(numbers_of(new["last_clock"], np.int64)[added > 0], before.numbers["clock"])
    changed = {"proposal": proposals, "rows": rows, "last_clock": clocks}
    return SavedTime(numbers, pa.record_batch({name: changed.get(name, old[name]) for name in old.schema.names}))


def _bound(plan: Plan, after: SavedTime, known_before: int) -> int:
    """Return a bound on the watermark during a bundle. The lower it is, the more rows count as punctual."""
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
    """Work out a scanner's true numbers after a bundle, from the true ones before it and those that its scan left."""
    floor = before["watermark"]
    samples = [(before[f"{sample}_watermark"], before[f"{sample}_clock"]) for sample in _SAMPLES]
    # A sample records the clock that a row found, so the bundle's own are those from its first clock on.
    own = [sample for sample in _SAMPLES if after[f"{sample}_clock"] >= before["clock"]]
    samples += [(max(after[f"{sample}_watermark"], floor), after[f"{sample}_clock"]) for sample in own]
    numbers = after | {"watermark": max(after["watermark"], floor)}
    for sample, (watermark, clock) in zip(_SAMPLES, samples[-2:], strict=True):
        numbers |= {f"{sample}_watermark": watermark, f"{sample}_clock": clock}
    return numbers
