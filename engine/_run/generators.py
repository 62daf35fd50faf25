"""Creates the watermark generator that runs each strategy."""

import copy
import json
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.types import Array
from engine._errors import JobError, StateError
from engine._kernels.watermarks.adaptive import AdaptiveGenerator
from engine._kernels.watermarks.clocked import ByRateGenerator, LagStddevGenerator
from engine._kernels.watermarks.generators import Delayed, Generator, Given, Scripted, TrailingClock, below_later
from engine._kernels.watermarks.percentile import PercentileGenerator
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.deadlines import deadlines
from engine._run.prepare import Prepared
from engine._spec.watermarks import (
    Adaptive,
    BehindClock,
    Bounded,
    ByRate,
    Hindsight,
    LagStddev,
    Monotonic,
    Never,
    Percentile,
    Punctuated,
    Strategy,
)
from engine._spec.windows import NoWindow


def create_generator(strategy: Strategy, plan: Plan) -> Generator:
    span = plan.timing.span
    match strategy:
        case Never():
            return Generator()
        case Monotonic():
            return Delayed(0)
        case Bounded():
            return Delayed(span(strategy.delay))
        case BehindClock():
            return TrailingClock(span(strategy.delay))
        case Punctuated() | Hindsight():
            return Given()
        case Percentile():
            return PercentileGenerator(strategy.share, strategy.rows)
        case LagStddev():
            return LagStddevGenerator(strategy.k, span(strategy.over))
        case ByRate():
            # For a rate below one row a second, the period is the interval between two rows at that rate.
            seconds = Fraction(1) / Fraction(str(strategy.rate)) if 0 < strategy.rate < 1 else 1
            period = min(int(seconds * 10**9 // plan.timing.tick), END)
            most = 1 if 0 < strategy.rate < 1 else min(int(strategy.rate), END)
            return ByRateGenerator(period, most, span(strategy.busy), span(strategy.quiet))
        case Adaptive():
            return AdaptiveGenerator(strategy.loss)
    return _UserDefinedGenerator(strategy, plan.timing.unit)


def needs_given(strategy: Strategy) -> bool:
    """Whether `given_to` gives the strategy anything."""
    return isinstance(strategy, Adaptive | Hindsight | Punctuated)


def given_to(strategy: Strategy, plan: Plan, prepared: Prepared) -> Array | None:
    """Return the value for each row that a strategy's generator needs besides the event time, if it needs one."""
    if isinstance(strategy, Adaptive) and isinstance(plan.job.window, NoWindow):
        # Without windows, a row is late once the watermark has passed its time.
        return int64_array(numbers_of(prepared.times.events, np.int64) + 1)
    if isinstance(strategy, Adaptive):
        return int64_array(deadlines(plan, prepared.times, prepared.edges))
    if isinstance(strategy, Hindsight):
        return int64_array(below_later(numbers_of(prepared.times.events, np.int64), prepared.lowest_after))
    return prepared.times.marks


class _UserDefinedGenerator(Scripted):
    """Runs a user's subclass of Strategy, with one deep copy of it for each partition."""

    def __init__(self, strategy: Strategy, unit: str) -> None:
        self._original, self._type = strategy, np.dtype(f"datetime64[{unit}]")
        self._copies: dict[int, Strategy] = {}

    def _strategy_of(self, partition: int) -> Strategy:
        if partition not in self._copies:
            self._copies[partition] = copy.deepcopy(self._original)
        return self._copies[partition]

    def _ticks(self, marks: Any, shape: tuple[int, ...], method: str) -> Int64s:
        marks = np.asarray(marks)
        if marks.dtype.kind != "M" or marks.shape != shape:
            raise JobError(
                f"{type(self._original).__name__}.{method} must return datetime64 values of the shape {shape}, "
                f"but gave {marks.dtype} of the shape {marks.shape}."
            )
        ticks: Int64s = marks.astype(self._type).view(np.int64)
        if np.can_cast(marks.dtype, self._type, "safe"):
            # A coarser unit reaches further than the run's, and NumPy wraps what does not fit.
            wrapped = (ticks.view(self._type).astype(marks.dtype) != marks) & ~np.isnat(marks)
            ticks = np.where(wrapped, np.where(marks.view(np.int64) < 0, UNSET, END), ticks)
        return ticks

    def propose(self, partitions: NDArray[np.uint32], times: Int64s, clocks: Int64s) -> Int64s:
        """Return the watermark that the strategy proposes after each row, or UNSET where it proposes none."""
        proposals = np.full(len(times), UNSET, np.int64)
        for partition in np.unique(partitions[times == UNSET]).tolist():
            self._strategy_of(partition)
        seen = np.flatnonzero(times != UNSET)
        if not len(seen):
            return proposals
        seen = seen[np.argsort(partitions[seen], kind="stable")]
        for rows in np.split(seen, np.flatnonzero(np.diff(partitions[seen])) + 1):
            strategy = self._strategy_of(int(partitions[rows[0]]))
            marks = strategy.watermarks(times[rows].view(self._type), clocks[rows].view(self._type))
            proposals[rows] = self._ticks(marks, rows.shape, "watermarks")
        return proposals

    def on_clock(self, clock: int) -> list[tuple[int, int]]:
        moment = np.int64(clock).view(self._type)
        marks = {partition: strategy.on_clock(moment) for partition, strategy in self._copies.items()}
        return [(number, int(self._ticks(mark, (), "on_clock"))) for number, mark in marks.items() if mark is not None]

    def save(self, partitions: int) -> Array:
        states = [self._copies.get(partition) for partition in range(partitions)]
        try:
            return pa.array([None if each is None else json.dumps(each.save()) for each in states], pa.large_string())
        except (TypeError, ValueError) as error:
            raise StateError(f"{type(self._original).__name__}.save must return what JSON can hold: {error}.") from None

    def load(self, saved: Array | None) -> None:
        if saved is None or saved.type != pa.large_string():
            raise ValueError("the strategy's state is missing")
        for partition, state in enumerate(saved.to_pylist()):
            if state is not None:
                self._strategy_of(partition).load(json.loads(state))
