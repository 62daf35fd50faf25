"""This module rounds delays up to values that a person would write, such as 30s or 5m."""

import numpy as np

from engine._arrow.arrays import Int64s
from engine._spec.quantities import NANOS

HEADROOM = 1.15
"""A recommended bound is at least this many times one that keeps the loss on each half of the log."""
_SMALL = (1, 2, 5, 10, 20, 50, 100, 200, 500)
_OF_SIXTY = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 45)
_ROUND = {
    "ns": _SMALL,
    "us": _SMALL,
    "ms": (1, 2, 5, 10, 20, 30, 50, 75, 100, 150, 200, 250, 300, 400, 500, 600, 800),
    "s": _OF_SIXTY,
    "m": _OF_SIXTY,
    "h": (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 15, 18),
    "d": (1, 1.5, 2, 3, 4, 5, 7, 10, 14, 21, 30, 45, 60, 90, 120, 180, *(365 * 2**n for n in range(9))),
}


def round_delays(tick: int) -> Int64s:
    """Return all round delays in ascending order from 0, in ticks of `tick` nanoseconds."""
    spans = (int(count * NANOS[unit]) for unit, counts in _ROUND.items() for count in counts)
    return np.array([0, *(span // tick for span in spans if span % tick == 0)], np.int64)


def rounded_up(delay: float, candidates: Int64s) -> int | None:
    """Return the least of `candidates` that is at least `delay`, or None if there is none."""
    at = int(np.searchsorted(candidates, delay))
    return int(candidates[at]) if at < len(candidates) else None
