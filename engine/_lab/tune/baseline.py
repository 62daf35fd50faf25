"""The baseline is the watermark steps of `monotonic()`. Any `bounded` has the same steps, lowered by its delay."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from time import thread_time
from typing import Any

import numpy as np

from engine._arrow.arrays import Int64s
from engine._arrow.types import Array
from engine._lab.subjects import Subject
from engine._lab.tune.loops import in_force, rising
from engine._plan.plan import Plan
from engine._run.by_arrival import ByArrival
from engine._run.codebooks import Codebooks
from engine._run.intake import Intake
from engine._run.log import Log, Planner
from engine._run.outlook import Outlook
from engine._run.prepare import Prepared, Preparer
from engine._run.resources import Resources
from engine._run.steps import CLOCK, POSITION, WATERMARK, Steps
from engine._run.time import Time
from engine._run.time_by_key import time_of
from engine._sources.contract import Begun, Piece
from engine._spec.options import Options
from engine._spec.watermarks import Monotonic, Strategy

_WHOLE_CHUNKS = 1 << 30


class TunedLog(Log):
    """Every pass of `tune` reads this log, which is put in order only once. The check has counted its `rows`."""

    def __init__(self, subject: Subject, job: Options, resources: Resources, rows: int) -> None:
        self.subject, self.rows, self.threads = subject, rows, resources.threads
        super().__init__(job, subject.open(job, resources), resources, planner=subject.plan)
        self._sorted: list[Piece] | None = None
        if isinstance(self.reordered, ByArrival):
            # Gathering the sorted rows costs as much as a pass, so they are kept in place of the unsorted ones.
            self._sorted = [Begun(list(piece.chunks()), piece) for piece in self.reordered.pieces()]
            self.reordered = None

    def pieces(self) -> Iterator[Piece]:
        return super().pieces() if self._sorted is None else iter(self._sorted)

    def plan_for(self, job: Options, planner: Planner = Plan) -> Plan:
        return super().plan_for(job, self.subject.plan)

    def partitions_for(self, job: Options) -> Array | None:
        """Return the partitions that hold the watermark back from the start, besides any that the job lists."""
        if job.known_partitions == "scan":
            return self._scanned_partitions
        return None if job.partition is None and job.align is None else self.known_partitions

    @cached_property
    def _scanned_partitions(self) -> Array | None:
        job = self.plan.job.replace(known_partitions="scan")
        plan = self.plan_for(self.subject.timed(job)).for_time_alone()
        with self.prefetched(plan, self.pieces()) as batches:
            return Outlook.of(plan, batches).partitions


@dataclass(frozen=True)
class TimedRows:
    """These rows move the watermark. Where a filter follows the watermark, only some of them reach the windows."""

    prepared: Prepared
    kept: Int64s | None = None
    """The rows at these positions reach the windows. None means that all do."""

    def for_windows(self, steps: Steps, marks: Int64s | None) -> tuple[Steps, Int64s | None]:
        """Convert the steps, and the rows' own watermarks, from these rows to those that reach the windows."""
        if self.kept is None:
            return steps, marks
        moved = steps.copy()
        moved[:, POSITION] = np.searchsorted(self.kept, steps[:, POSITION])
        return moved, None if marks is None else marks[self.kept]


@dataclass(frozen=True)
class Baseline:
    """A baseline holds one batch and its watermark steps under `monotonic()`."""

    prepared: Prepared
    timed: TimedRows
    first_row: int
    stop_row: int
    steps: Steps
    before: Steps
    """This single step holds the watermark and the clock from before the batch."""
    marks: Int64s | None
    """With a watermark for each key, these are the rows' own watermarks, as in `Batch.marks`."""
    out_of_order: int
    rises: Steps
    """The steps at which the watermark rises."""
    scan_seconds: float

    def clocks_at(self, rows: Int64s) -> Int64s:
        return in_force(self.steps, CLOCK, self.before[CLOCK], rows)

    def watermarks_at(self, rows: Int64s) -> Int64s:
        """Return the watermark that each of these rows meets. The positions must be in ascending order."""
        shared = in_force(self.rises, WATERMARK, self.before[WATERMARK], rows)
        return shared if self.marks is None else np.maximum(shared, self.marks[rows, 0])

    def steps_of_rows(self) -> Steps:
        """Return the rising steps or, with a watermark for each key, one step for each row, which may also fall."""
        if self.marks is None:
            return self.rises
        rows = np.arange(len(self.marks))
        return np.column_stack([rows, self.watermarks_at(rows), self.clocks_at(rows)])

    def passed_before(self, rows: Any) -> Any:
        """Count the batch's rows that reach the windows before each of these positions in the input."""
        validation, within = self.prepared.validation, np.maximum(rows - self.first_row, 0)
        if validation is None or validation.passed is None:
            return np.minimum(within, self.prepared.batch.rows)
        return np.searchsorted(validation.passed, within)

    def counted_before(self, rows: Int64s) -> Int64s:
        """Count the batch's rows that passed `where`, rejected or not, before each of these positions in the input."""
        counts: Int64s = self.passed_before(rows)
        if self.prepared.validation is None:
            return counts
        return counts + np.searchsorted(self.prepared.validation.rejected, rows - self.first_row)

    def sampled_rows(self, spacing: int) -> Int64s:
        """Return the positions in this batch of a sample that is evenly spaced over the input."""
        first = self.first_row + -self.first_row % spacing
        rows: Int64s = self.passed_before(np.arange(first, self.stop_row, spacing))
        return rows[rows < self.prepared.batch.rows]


class BaselineScan:
    """This class scans one pass under `monotonic()`. Of several that share batches, one `encodes` them for all."""

    def __init__(self, log: TunedLog, plan: Plan, *, encodes: bool = True) -> None:
        self.plan, self._partitions, self.rejected = plan, log.partitions_for(plan.job), 0
        self.time = self.time_under(Monotonic())
        self._intake, self._codebooks = Intake(plan, self.time), Codebooks(plan.job) if encodes else None
        self._unfiltered: Preparer | None = None
        if log.subject.filters_after_watermarks:
            unfiltered = log.plan_for(log.subject.timed(plan.job)).for_time_alone()
            self._unfiltered = Preparer(unfiltered, most_rows=_WHOLE_CHUNKS)

    def time_under(self, strategy: Strategy) -> Time:
        time = time_of(self.plan, strategy)
        time.declare(self._partitions)
        return time

    def _timed(self, prepared: Prepared) -> TimedRows:
        if self._unfiltered is None:
            return TimedRows(prepared)
        self._intake.check(prepared)
        (timed,) = self._unfiltered.prepare(prepared.chunk)
        everyone, wanted = (each.in_chunk(np.arange(each.batch.rows)) for each in (timed, prepared))
        return TimedRows(timed, np.searchsorted(everyone, wanted))

    def scan(self, prepared: Prepared) -> Baseline:
        before, timed = np.array([0, self.time.watermark, self.time.clock]), self._timed(prepared)
        if self._codebooks is not None:
            self._codebooks.add_to(prepared.batch)
        start = thread_time()
        scanned = self._intake.scan(timed.prepared)
        seconds = thread_time() - start
        steps, marks = timed.for_windows(scanned.steps, timed.prepared.batch.marks)
        self.rejected += scanned.counts.rejected
        rows, rises = (scanned.first_row, scanned.stop_row), rising(steps, before[WATERMARK])
        return Baseline(prepared, timed, *rows, steps, before, marks, scanned.counts.out_of_order, rises, seconds)
