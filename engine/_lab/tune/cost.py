"""The trials share work, so the time and memory of a job's windows are measured separately on a sample of rows."""

from time import thread_time
from typing import NamedTuple, Self

import numpy as np

from engine import _core
from engine._exec.shard import Shard
from engine._graph.contract import KeyedRows
from engine._lowering.job import job_graph
from engine._operators.windows import Windows
from engine._plan.plan import Plan
from engine._run.steps import POSITION, Steps

MOST_ROWS = 1 << 17


class WindowCost(NamedTuple):
    rows: int = 0
    seconds_a_row: float = 0
    empty_bytes: int = 0
    bytes_a_window: float = 0

    @classmethod
    def of(cls, plan: Plan, batch: _core.Batch, steps: Steps) -> Self:
        count, shard = min(batch.rows, MOST_ROWS), Shard(job_graph(plan).segments[0])
        rows, steps = KeyedRows(batch, np.arange(count, dtype=np.int32)), steps[steps[:, POSITION] < count]
        empty, start = shard.size.state_bytes, thread_time()
        shard.apply_whole(rows, steps)
        seconds, now, peak = thread_time() - start, shard.size, shard.operator(Windows).peak
        windows, size = max(now.open_windows, peak.open_windows), max(now.state_bytes, peak.state_bytes)
        return cls(count, seconds / count, empty, (size - empty) / max(windows, 1))
