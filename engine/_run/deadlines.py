"""The watermark at which each row is late. It needs no state, and so no keys."""

import numpy as np

from engine._arrow.arrays import Int64s, numbers_of
from engine._plan.calendar import Edges
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._run.checks import Times
from engine._spec.windows import Session


def deadlines(plan: Plan, rows: Times, edges: Edges | None) -> Int64s:
    """For a session, this is the deadline of the row's own window: one that it merges with may save it."""
    timing, window = plan.timing, plan.job.window
    times = numbers_of(rows.events, np.int64)
    ends = np.empty(len(times), np.int64)
    if isinstance(window, Session):
        gaps = rows.gaps
        np.add(times, timing.span(window.gap) if gaps is None else numbers_of(gaps, np.int64), out=ends)
        if within := timing.span(window.within):
            ends = times + np.minimum(ends - times, within - times % within)
    else:
        timing.grid().last_ends(times, ends, edges)
    if timing.lateness:
        np.minimum(ends, END - timing.lateness, out=ends)
        ends += timing.lateness
    return ends
