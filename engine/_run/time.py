"""The watermark, the clock and the partitions of one stream."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, int64_array
from engine._errors import JobError
from engine._kernels.base.columns import Column
from engine._kernels.watermarks.generators import Generator
from engine._kernels.watermarks.partitions import Partitions
from engine._kernels.watermarks.scanner import Scanner
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.generators import create_generator
from engine._spec.watermarks import Hindsight, Strategy


class Timekeeper:
    def __init__(
        self, plan: Plan, strategy: Strategy | None = None, wrap: Callable[[Generator], Generator] = lambda same: same
    ) -> None:
        job, span = plan.job, plan.timing.span
        strategy = strategy or job.watermark
        self._plan = plan
        self.lock = threading.RLock()
        """Held by a scan, which may move the partitions in memory, and by any other thread that reads them."""
        self.scanner = Scanner(
            wrap(create_generator(strategy, plan)),
            Partitions(None if plan.partition is None else plan.partition.size, span(job.idle_after, END)),
            span(job.watermark_interval),
            # What hindsight proposes for one partition holds for all.
            0 if isinstance(strategy, Hindsight) else span(job.max_hold, END),
            job.confirm_rows,
            job.emit != "final",
            10**9 // plan.timing.tick,
        )
        self._last_named: tuple[int, Any] = (-1, None)
        if isinstance(job.known_partitions, tuple) and plan.partition is not None:
            self.declare(self._known(job.known_partitions, plan.partition.type))

    def _known(self, values: tuple[Any, ...], type: pa.DataType) -> pa.Array:
        """Flags and TOML give text and numbers, whatever the column's type."""
        try:
            if pa.types.is_integer(type) and all(value.__class__ is int for value in values):
                return int64_array(np.array(values, np.int64)).cast(type)
            return pa.concat_arrays([pa.array(values).cast(type)])
        except (pa.ArrowException, OverflowError):
            pass
        arrays = []
        for value in values:
            try:
                arrays.append(pa.array([value], None if isinstance(value, str | float) else type).cast(type))
            except (pa.ArrowException, OverflowError):
                raise JobError(
                    f"known_partitions lists {value!r}, which the column {self._plan.job.partition!r} of type {type} "
                    "cannot hold. List values of that column."
                ) from None
        return pa.concat_arrays(arrays)

    def declare(self, names: pa.Array) -> None:
        """Let these partitions hold the watermark back before their first row."""
        values = self._plan.partition
        assert values is not None
        self.scanner.partitions.declare(Column(names if values.reads_in_place(names.type) else values.adapt(names)))

    def names(self, start: int = 0, stop: int | None = None) -> pa.Array:
        partitions, values = self.scanner.partitions, self._plan.partition
        stop = partitions.count if stop is None else stop
        with self.lock:
            return pa.nulls(stop - start) if values is None else values.from_cells(partitions.take_names(start, stop))

    def held_by(self) -> Any:
        if self._plan.partition is None or self.scanner.watermark == END or (number := self.scanner.holder) < 0:
            return None
        if self._last_named[0] != number:
            name = self.names(number, number + 1)[0]
            try:
                self._last_named = number, name.as_py()
            except (OverflowError, ValueError):  # A time that `datetime` cannot hold.
                self._last_named = number, name
        return self._last_named[1]

    def marks_and_idleness(self) -> tuple[Int64s, NDArray[np.bool_]]:
        scanner, timing = self.scanner, self._plan.timing
        proposals, _, last_clocks, retired = scanner.partitions.save().T
        idle = retired != 0
        if self._plan.job.idle_after is not None and scanner.clock != UNSET:
            silence = (scanner.clock - np.maximum(last_clocks, scanner.first_clock)).view(np.uint64)
            idle |= silence > timing.span(self._plan.job.idle_after)
        return np.minimum(proposals, scanner.ceiling), idle

    def table(self) -> pa.Table:
        timing, (marks, idle) = self._plan.timing, self.marks_and_idleness()
        _, rows, last_clocks, _ = self.scanner.partitions.save().T
        return pa.table(
            {
                "partition": self.names(),
                "watermark": timing.timestamps(marks),
                "rows": np.ascontiguousarray(rows),
                "last_arrival": timing.timestamps(last_clocks),
                "idle": idle,
            }
        )
