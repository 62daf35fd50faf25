"""Computes the watermark at which each row becomes late, from its time alone."""

import numpy as np

from engine._arrow.arrays import Int64s, numbers_of
from engine._plan.calendar import Edges
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._run.checks import Times
from engine._spec.windows import Session


def last_ends(plan: Plan, rows: Times, edges: Edges | None, plus: int = 0) -> Int64s:
    """Return the end of each row's last window plus `plus`, capped at END. Sessions count as if never merged."""
    timing, window = plan.timing, plan.job.window
    times = numbers_of(rows.events, np.int64)
    ends = np.empty(len(times), np.int64)
    if not isinstance(window, Session):
        timing.grid().last_ends(times, ends, edges, plus)
        return ends
    gaps = timing.span(window.gap) if rows.gaps is None else numbers_of(rows.gaps, np.int64)
    np.add(times, gaps, out=ends)
    if within := timing.span(window.within):
        ends = times + np.minimum(ends - times, within - times % within)
    return np.minimum(ends, END - plus) + plus if plus else ends


def deadlines(plan: Plan, rows: Times, edges: Edges | None) -> Int64s:
    """Return the watermark at which each row is late. A row of a session may still be accepted through a merge."""
    return last_ends(plan, rows, edges, plan.timing.lateness)
