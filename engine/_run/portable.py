"""Prepared rows and their steps, in a form that can go to another machine or to disk, and be applied later."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.rows import row_bytes, take, with_large_offsets
from engine._plan.plan import Plan
from engine._run.prepare import Prepared
from engine._run.steps import CLOCK, POSITION, WATERMARK, Steps
from engine._sources.contract import BATCH_ROWS, rows_that_fit
from engine._spec.windows import Cumulative, Sliding, Tumbling, stride_of


def columns_of(prepared: Prepared, positions: NDArray[np.intp] | None) -> pa.RecordBatch:
    """What the windows read of some rows, or of all, in types that are the same for every batch."""
    times = prepared.times
    columns = [times.events, *prepared.keys, *prepared.lanes, *([] if times.gaps is None else [times.gaps])]
    if (marks := prepared.batch.marks) is not None:
        columns += (int64_array(np.ascontiguousarray(each)) for each in marks.T)
    if positions is not None:
        picks = pa.array(positions)
        columns = [take(column, picks) for column in columns]
    return pa.record_batch({str(number): with_large_offsets(column) for number, column in enumerate(columns)})


def batch_of(plan: Plan, rows: pa.RecordBatch) -> _core.Batch:
    times, *rest = rows.columns
    marks = None
    if plan.is_by_key:
        rest, marks = rest[:-2], np.column_stack([numbers_of(each, np.int64) for each in rest[-2:]])
    keys, lanes = rest[: len(plan.keys)], rest[len(plan.keys) :]
    gaps = lanes.pop() if len(lanes) > len(plan.lanes) else None
    batch = _core.Batch(times, keys, lanes, gaps=gaps, edges=plan.timing.edges(times))
    batch.marks = marks
    return batch


def in_batches(
    plan: Plan, rows: pa.RecordBatch | None, steps: Steps
) -> Iterator[tuple[int, pa.RecordBatch | None, Steps]]:
    """At least one: the position of its first row, its rows, and a copy of its share of the steps."""
    if rows is None or not rows.num_rows:
        yield 0, None, steps.copy()
        return
    most = rows_that_fit(row_bytes(rows), min(plan.most_rows or BATCH_ROWS, BATCH_ROWS))
    starts = range(0, rows.num_rows, most)
    shares = np.split(steps, np.searchsorted(steps[:, POSITION], starts[1:]))
    for start, own in zip(starts, shares, strict=True):
        yield start, rows.slice(start, most), own - np.array([start, 0, 0])


def visible_steps(plan: Plan, steps: Steps) -> NDArray[np.bool_]:
    """The steps of a batch that a shard needs even if it gets no rows. Final results do not show when they fired."""
    job, span = plan.job, plan.timing.span
    visible = np.zeros(len(steps), np.bool_)
    if plan.shows_steps:
        marks, window = steps[:, WATERMARK], job.window
        if isinstance(window, Tumbling | Sliding | Cumulative) and plan.timing.calendar is None and not plan.later:
            marks = _periods(marks, stride_of(window) // plan.timing.tick, span(window.offset) + span(window.size))
        visible[1:] = marks[1:] != marks[:-1]
        if job.early is not None:
            ticks = _periods(steps[:, CLOCK], span(job.early), 0)
            visible[1:] |= ticks[1:] != ticks[:-1]
        visible[:1] = True
    visible[-1:] = True
    return visible


def _periods(times: Int64s, period: int, offset: int) -> Int64s:
    """Numbers that change where the times reach `offset` plus a multiple of `period`. Nothing overflows."""
    whole, rest = np.divmod(times, period)
    numbers: Int64s = whole - (rest < offset % period)
    return numbers
