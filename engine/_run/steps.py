"""Steps are all that an operator knows of time, so any thread or machine that is given them reaches the same answer."""

from typing import TypeAlias

import numpy as np

from engine._arrow.arrays import Int64s
from engine._plan.timing import UNSET

Steps: TypeAlias = Int64s
"""A row of (position, watermark, clock) for each move of either. It takes effect just before the row at `position`."""
POSITION, WATERMARK, CLOCK = range(3)
NO_STEPS: Steps = np.empty((0, 3), np.int64)
Moment: TypeAlias = tuple[int, int]
"""A watermark and a clock."""
START: Moment = UNSET, UNSET


def step_to(watermark: int, clock: int, position: int = 0) -> Steps:
    return np.array([[position, watermark, clock]], np.int64)


def moment_after(steps: Steps, before: Moment) -> Moment:
    return (int(steps[-1, WATERMARK]), int(steps[-1, CLOCK])) if len(steps) else before
