"""The baseline is the watermark steps of `monotonic()`. Any `bounded` has the same steps, lowered by its delay."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from time import thread_time
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, nulls_of
from engine._arrow.types import Array
from engine._lab.tune.loops import in_force, rising
from engine._plan.plan import Plan
from engine._run.codebooks import Codebooks
from engine._run.intake import Intake
from engine._run.prepare import Prepared
from engine._run.steps import CLOCK, WATERMARK, Steps
from engine._run.time import Time
from engine._run.time_by_key import time_of
from engine._sources.contract import Needs, Source
from engine._sources.opening import open_source
from engine._spec.watermarks import Monotonic, Strategy


@dataclass(frozen=True)
class Baseline:
    """A baseline holds one batch and its watermark steps under `monotonic()`."""

    prepared: Prepared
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


class BaselineScan:
    """This class scans one pass under `monotonic()`. The `partitions` hold the watermark back from the start."""

    def __init__(self, plan: Plan, partitions: Array | None) -> None:
        self.plan, self._partitions = plan, partitions
        self.time = self.time_under(Monotonic())
        self._intake, self._codebooks = Intake(plan, self.time), Codebooks(plan.job)

    def time_under(self, strategy: Strategy) -> Time:
        time = time_of(self.plan, strategy)
        time.declare(self._partitions)
        return time

    def scan(self, prepared: Prepared) -> Baseline:
        before = np.array([0, self.time.watermark, self.time.clock])
        self._codebooks.add_to(prepared.batch)
        start = thread_time()
        scanned = self._intake.scan(prepared)
        seconds, rises = thread_time() - start, rising(scanned.steps, before[WATERMARK])
        rows, marks = (scanned.first_row, scanned.stop_row), prepared.batch.marks
        return Baseline(prepared, *rows, scanned.steps, before, marks, scanned.counts.out_of_order, rises, seconds)


@contextmanager
def rereadable(source: object, needs: Needs) -> Iterator[Source]:
    """Open the source. If it can be read only once, copy the needed columns to temporary files and open those."""
    opened = open_source(source, needs)
    if opened.rereadable:
        yield opened
    elif opened.schema is None:
        yield open_source(pa.table({name: nulls_of(0) for name in needs.columns}), needs)
    else:
        with tempfile.TemporaryDirectory(prefix="floodmark-") as folder:
            paths: list[Path] = []
            batches = (chunk.batch for piece in opened.pieces() for chunk in piece.chunks())
            # Later rows may have wider types, and a file has one schema.
            for schema, run in groupby(batches, attrgetter("schema")):
                paths.append(Path(folder) / f"{len(paths)}.arrow")
                with pa.ipc.new_stream(str(paths[-1]), schema) as writer:
                    for batch in run:
                        writer.write_batch(batch)
            yield open_source(paths or pa.Table.from_batches([], opened.schema), needs)
