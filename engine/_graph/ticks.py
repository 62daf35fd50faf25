"""Converts times between the ticks of logs, flows and windows. A tick is given by its length in nanoseconds."""

import numpy as np

from engine._arrow.arrays import Int64s
from engine._errors import InputError
from engine._plan.timing import END, UNSET
from engine._run.steps import WATERMARK, Moment, Steps, moment_after, step_to


def steps_in_ticks(steps: Steps, tick: int, new_tick: int) -> Steps:
    """Convert watermarks and clocks. Each is rounded down, and one that the new ticks cannot count is clipped."""
    if tick == new_tick or not len(steps):
        return steps
    times, converted = steps[:, WATERMARK:], steps.copy()
    if tick < new_tick:
        scaled = times // (new_tick // tick)
    else:
        factor = tick // new_tick
        scaled = times.clip(-(END // factor), (END - 1) // factor) * factor
    converted[:, WATERMARK:] = np.where((times == UNSET) | (times == END), times, scaled)
    return converted


def moment_in_ticks(moment: Moment, tick: int, new_tick: int) -> Moment:
    return moment_after(steps_in_ticks(step_to(*moment), tick, new_tick), moment)


def times_in_ticks(times: Int64s, tick: int, new_tick: int) -> Int64s:
    """Convert the times of rows, rounding down. Raise InputError for one that the new ticks cannot count."""
    if tick <= new_tick or not len(times):
        return times if tick == new_tick else times // max(new_tick // tick, 1)
    factor = tick // new_tick
    if max(-int(times.min()), int(times.max())) > (END - 1) // factor:
        raise InputError(
            "A time lies outside those that the flow can count, as another log or a duration needs finer ticks. "
            "Check the unit of the times, or set such rows aside with valid_range."
        )
    return times * factor
