"""One pass over a log, with the timeline of `monotonic()`. That of any `bounded` is the same, lowered by its delay."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._plan.timing import END
from engine._run.feeds import parts_of
from engine._run.prepare import Prepared, Preparer
from engine._run.progress import Progress, report
from engine._run.reorder import Aligned
from engine._run.replay import Log
from engine._run.resources import Resources
from engine._run.results import Stats
from engine._run.runtime import Runtime
from engine._run.time import Timekeeper
from engine._sources.contract import Needs
from engine._sources.opening import open_source
from engine._spec.options import Options
from engine._spec.watermarks import Monotonic, Strategy

T = TypeVar("T")
Steps = NDArray[np.int64]
ROW, WATERMARK, CLOCK = range(3)
"""The columns of `Steps`."""


@dataclass(frozen=True)
class Scanned:
    prepared: Prepared
    first_row: int
    steps: Steps
    before: Steps
    """A step at row 0 with the watermark and the clock that the batch met."""
    lowest_after: int = END
    """The lowest time in all later batches, where a survey has told it."""

    @property
    def stop_row(self) -> int:
        return self.first_row + int(self.prepared.chunk.batch.num_rows)

    def passed_before(self, rows: Any) -> Any:
        """How many of the batch's rows before each of these positions in the input reach the windows."""
        verdict, within = self.prepared.verdict, np.maximum(rows - self.first_row, 0)
        if verdict is None or verdict.passed is None:
            return np.minimum(within, self.prepared.batch.rows)
        return np.searchsorted(verdict.passed, within)


class Reading:
    def __init__(self, job: Options, source: object, threads: int, partitions: pa.Array | None = None) -> None:
        """`partitions` are those that an earlier reading found for `known_partitions="scan"`."""
        self.threads = threads
        self._log = Log(job, source, threads)
        self.plan = self._log.plan
        self.partitions = partitions
        self._size_read: float | None = None
        if isinstance(self._log.reordered, Aligned):
            self.partitions = self._log.reordered.files
        elif job.known_partitions == "scan" and partitions is None:
            self.partitions = self._find_partitions()
        self._runtime = Runtime(self.plan, Resources())
        self._runtime.timekeeper = self.timekeeper(Monotonic())
        self.scanner, self.counts = self._runtime.timekeeper.scanner, self._runtime.counts

    def _prepared(self) -> Iterator[tuple[int, Prepared]]:
        for part in parts_of(self._log.pieces(), Preparer(self.plan).prepare):
            yield from ((position.size_before, prepared) for position, prepared in part())

    def _find_partitions(self) -> pa.Array:
        timekeeper = Timekeeper(self.plan)
        for _, prepared in ahead(self._prepared(), self.threads):
            timekeeper.declare(prepared.partitions)
        return timekeeper.names()

    def timekeeper(self, strategy: Strategy) -> Timekeeper:
        timekeeper = Timekeeper(self.plan, strategy)
        if self.partitions is not None and len(self.partitions):
            timekeeper.declare(self.partitions)
        return timekeeper

    def __iter__(self) -> Iterator[Scanned]:
        size = None if isinstance(self._log.reordered, Aligned) else self._log.source.size
        for size_before, prepared in ahead(self._prepared(), self.threads):
            before = np.array([0, self.scanner.watermark, self.scanner.clock])
            work = self._runtime.scan(prepared)
            self._size_read = min(size_before / size, 1) if size else None
            yield Scanned(prepared, work.first_row, work.steps, before)

    def report(self, scanned: Scanned) -> None:
        """Move the progress bar. Observers follow the caller's thread."""
        report(Progress(self._size_read, Stats(rows=scanned.stop_row)))


def ahead(items: Iterator[T], threads: int) -> Iterator[T]:
    """Makes each item on another thread, while the caller works on the one before."""
    if threads == 1:
        yield from items
        return
    with ThreadPoolExecutor(1, "floodmark") as executor:
        coming = [executor.submit(next, items, None) for _ in range(3)]
        while (item := coming.pop(0).result()) is not None:
            coming.append(executor.submit(next, items, None))
            yield item


@contextmanager
def rereadable(source: object, needs: Needs) -> Iterator[object]:
    """The source itself or, if it can be read only once, a temporary file with the columns needed."""
    opened = open_source(source, needs)
    if opened.rereadable:
        yield source
    elif opened.schema is None:
        yield []
    else:
        with tempfile.TemporaryDirectory(prefix="floodmark-") as folder:
            path, schema = Path(folder) / "input.arrow", opened.schema
            with pa.ipc.new_stream(str(path), schema) as writer:
                for chunk in (chunk for piece in opened.pieces() for chunk in piece.chunks()):
                    writer.write_batch(chunk.batch.cast(schema))
            yield path
