"""The watermark's state: a few numbers, and a row for each partition."""

from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import numbers_of
from engine._kernels.base.columns import Column
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._plan.values import Values
from engine._run.time import Timekeeper
from engine._snapshot.checks import MOST_COUNT, check_batch, integers

_WORDS = ("proposal", "rows", "last_clock", "retired")
_TIMES = ("watermark", "clock", "first_clock", "highest_time", "highest_arrival")
_LAPS = ("older_lap_watermark", "older_lap_clock", "newer_lap_watermark", "newer_lap_clock")
_COUNTS = ("out_of_order", "arrival_backwards")


def save_partitions(timekeeper: Timekeeper, plan: Plan) -> tuple[dict[str, int], pa.RecordBatch]:
    scanner = timekeeper.scanner
    (numbers, recent), count = scanner.save(), scanner.partitions.count
    columns: dict[str, Any] = {}
    if plan.partition is not None:
        saved_as = Values(pa.large_binary() if plan.partition.size < 0 else plan.partition.stored)
        columns["name"] = saved_as.from_cells(scanner.partitions.take_names(0, count))
    columns.update(zip(_WORDS, scanner.partitions.save().T.copy(), strict=True))
    if recent is not None:
        columns["recent"] = pa.FixedSizeListArray.from_arrays(pa.array(recent.ravel()), recent.shape[1])
    if (strategy := scanner.generator.save(count)) is not None:
        columns["strategy"] = strategy
    return numbers, pa.record_batch(columns)


def load_partitions(timekeeper: Timekeeper, plan: Plan, numbers: Any, saved: pa.RecordBatch) -> None:
    """Into a timekeeper that has seen nothing. Raises ValueError for what no run can have left."""
    scanner, names = timekeeper.scanner, saved.schema.names
    check_batch(saved, save_partitions(timekeeper, plan)[1].schema, ("name", "strategy"))
    words = np.stack([numbers_of(saved[name], np.int64) for name in _WORDS], axis=1)
    if ((words[:, 1] < 0) | (words[:, 1] > MOST_COUNT)).any():
        raise ValueError("a partition's count of rows is out of range")
    if "name" in names and saved.num_rows:
        scanner.partitions.declare(Column(saved["name"]))
    scanner.partitions.load(words)
    recent = None
    if "recent" in names:
        recent = numbers_of(saved["recent"].flatten(), np.int64).reshape(-1, saved["recent"].type.list_size)
    scanner.load(integers(numbers, _TIMES + _LAPS, UNSET, END) | integers(numbers, _COUNTS), recent)
    scanner.generator.load(saved["strategy"] if "strategy" in names else None)
