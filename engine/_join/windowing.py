"""`then` after a join: the joined rows go through a job of their own, whose watermark the join moves."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import int64_array, nulls_of, numbers_of
from engine._arrow.rows import join_batches, take_rows
from engine._join.plan import ORDER, JoinPlan
from engine._plan.timing import END, UNSET
from engine._run.driver import drive_one
from engine._run.intake import Move
from engine._run.prepare import Preparer
from engine._run.resources import Resources
from engine._run.results import Result
from engine._run.runtime import Runtime
from engine._run.spill.runtime import runtime_for
from engine._sources.contract import BATCH_ROWS, Chunk
from engine._spec.options import STAGE_TIME
from engine._spec.windows import Session


class Windowing:
    """If the order of rows can show, each waits until no other of its time can come."""

    def __init__(
        self,
        plan: JoinPlan,
        resources: Resources,
        runtime: Runtime | None = None,
        waiting: Iterable[pa.RecordBatch] = (),
    ) -> None:
        assert plan.later is not None
        self._plan, self.runtime = plan, runtime or runtime_for(plan.later, share_of_windows(resources))
        self._preparer = Preparer(self.runtime.plan)
        self._waiting = [(_earliest(batch), batch) for batch in waiting if batch.num_rows]

    @property
    def waiting(self) -> list[pa.RecordBatch]:
        return [batch for _, batch in self._waiting]

    @property
    def state_bytes(self) -> int:
        return self.runtime.stats.state_bytes + sum(batch.get_total_buffer_size() for _, batch in self._waiting)

    def take(self, joined: pa.Table) -> Iterator[pa.Table]:
        """Gives windows only if their firing had been put off."""
        for batch in joined.combine_chunks().to_batches():
            if self._plan.is_ordered:
                self._waiting.append((_earliest(batch), batch))
            else:
                yield from self._feed(batch)

    def advance(self, complete_to: int) -> Iterator[pa.Table]:
        """Given a time before which no more rows come, the windows that fire."""
        due = [batch for earliest, batch in self._waiting if earliest < complete_to]
        self._waiting = [each for each in self._waiting if each[0] >= complete_to]
        if due:
            rows = join_batches(due)
            times, lefts, rights = (numbers_of(rows[name], np.int64) for name in ORDER)
            ready, rest = np.flatnonzero(times < complete_to), np.flatnonzero(times >= complete_to)
            order = np.lexsort((rights[ready], lefts[ready], times[ready]))
            yield from self._feed(take_rows(rows, int64_array(ready[order])))
            if len(rest):
                self._waiting.append((int(times[rest].min()), take_rows(rows, int64_array(rest))))
        later = self.runtime.plan
        if complete_to not in (UNSET, END):
            complete_to = complete_to * self._plan.timing.tick // later.timing.tick - isinstance(
                later.job.window, Session
            )
            complete_to = min(max(complete_to, UNSET), END - 1)
        if complete_to > self.runtime.time.watermark:
            yield from _windows_of(each for _, each, _ in drive_one(self.runtime, Move("watermark", complete_to), 1))

    def catch_up(self, *, counts_too: bool) -> Iterator[pa.Table]:
        return _windows_of(self.runtime.catch_up(counts_too=counts_too))

    def _feed(self, batch: pa.RecordBatch) -> Iterator[pa.Table]:
        for field in self.runtime.plan.schema:
            if field.name not in self._plan.columns and field.name != STAGE_TIME:  # Of a side that never came.
                batch = batch.append_column(field, nulls_of(batch.num_rows, field.type))
        for first in range(0, batch.num_rows, BATCH_ROWS):
            for prepared in self._preparer.prepare(Chunk(batch[first : first + BATCH_ROWS])):
                yield from _windows_of(each for _, each, _ in drive_one(self.runtime, self.runtime.ready(prepared), 1))


def waiting_schema(plan: JoinPlan) -> pa.Schema:
    """Return the schema of the joined rows that wait to be put in order."""
    hidden = zip(ORDER, (plan.timing.type, pa.int64(), pa.int64()), strict=True)
    return pa.schema([*((name, plan.schema.field(name).type) for name in plan.used_later), *hidden])


def share_of_windows(resources: Resources) -> Resources:
    """The join judges the whole state, but windows that spill must know when to."""
    return Resources() if resources.spill is None else Resources(1, (resources.memory_limit or 0) // 2, resources.spill)


def _windows_of(results: Iterable[Result]) -> Iterator[pa.Table]:
    return (each.windows for each in results if each.windows.num_rows)


def _earliest(batch: pa.RecordBatch) -> int:
    return _core.extent(batch[STAGE_TIME])[0]
