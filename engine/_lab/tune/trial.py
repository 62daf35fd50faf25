"""One strategy's way through the log: the engine's own scan and windows, and notes on what they do."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import Int64s, numbers_of
from engine._lab.tune.baseline import Baseline, BaselineScan
from engine._lab.tune.loops import fingerprints, lowered
from engine._lab.tune.scoring import Firings, Score
from engine._lab.tune.tally import Tally, run_starts
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.stages.contract import KeyedRows
from engine._run.stages.shard import Shard
from engine._run.stages.windows import Windows
from engine._run.steps import Steps
from engine._spec.quantities import NANOS
from engine._spec.watermarks import Bounded, Monotonic, Strategy


class Timeline:
    """A strategy's steps."""

    def __init__(self, strategy: Strategy, baseline: BaselineScan, *, shortcut: bool = True) -> None:
        self.time, self._delay = baseline.time, None
        self.before = np.array([0, UNSET, UNSET])
        """The latest step so far."""
        self.marks: Int64s | None = None
        """Of the latest batch: see `Batch.marks`."""
        if shortcut and isinstance(strategy, Monotonic | Bounded):
            self._delay = baseline.plan.timing.span(getattr(strategy, "delay", None))
        else:
            self.time = baseline.time_under(strategy)

    def scan(self, scanned: Baseline) -> Steps:
        if self._delay is None:
            steps = self.time.scan(scanned.prepared, self.time.given(scanned.prepared))
            self.marks = scanned.prepared.batch.marks
            return steps
        if scanned.marks is not None:
            self.marks = np.maximum(scanned.marks, UNSET + self._delay) - self._delay
        return lowered(scanned.steps, self._delay) if self._delay else scanned.steps


class Fired(NamedTuple):
    """Part of what a trial made of a batch."""

    trial: int
    windows: Firings | None
    last: bool


class Trial:
    """Pairs are of the log's first half and its second. Waits are in ticks."""

    def __init__(self, strategy: Strategy, plan: Plan, weight: str, half_clock: int) -> None:
        self.strategy, self.tick = strategy, plan.timing.tick
        self._plan, self._weight, self._half_clock = plan, weight, half_clock
        self._shard = Shard(plan)
        self.late = [0, 0]
        self.waits, self.wait_totals, self.wait_counts = Tally(), [0.0, 0.0], [0, 0]
        self.refirings = self.peak_windows = self.peak_bytes = 0
        self.score = Score()
        self.rows_per_second: float | None = None
        self.watermarks: list[Int64s] = []

    def apply(self, rows: KeyedRows | None, steps: Steps, first_half_rows: int) -> tuple[Firings | None, bool]:
        """As `Shard.apply`. Gives what fired, and whether that is the last of it."""
        output = self._shard.apply(rows, steps)
        if output.last:
            peak = self._shard.stage(Windows).peak
            self.peak_windows = max(self.peak_windows, peak.open_windows, output.size.open_windows)
            self.peak_bytes = max(self.peak_bytes, peak.state_bytes, output.size.state_bytes)
        if (late := output.losses.late) is not None:
            in_first_half = int(np.count_nonzero(late.positions < first_half_rows))
            self.late = [self.late[0] + in_first_half, self.late[1] + len(late.positions) - in_first_half]
        return None if output.windows is None else self._note(output.windows, at_the_end=rows is None), output.last

    def close(self) -> None:
        del self._shard

    def _note(self, fired: pa.Table, *, at_the_end: bool) -> Firings:
        timing, count = self._plan.timing, fired.num_rows
        (wanted,) = fired.select(["window_end", "_fired_at", self._weight]).combine_chunks().to_batches()
        ends, clocks, rows = (numbers_of(column, np.int64) for column in wanted.columns)
        ends = ends * (NANOS[timing.bound_unit] // timing.tick)
        timely = clocks > UNSET
        if timing.lateness:
            timely &= (on_time := np.array(pc.equal(fired["_firing"], pa.scalar("on_time"))))
            self.refirings += count - int(np.count_nonzero(on_time))
        if at_the_end:
            timely &= ends <= clocks  # The rest had not ended when the log did.
        self._note_waits(ends[timely], clocks[timely])
        parts = fired.select(range(len(self._plan.keys))).to_batches()
        keys = np.concatenate([fingerprints(part.columns, len(part)) for part in parts])
        return np.stack([keys, ends, rows])

    def _note_waits(self, ends: Int64s, clocks: Int64s) -> None:
        waits = clocks - ends
        wrapped = (waits < 0) != (clocks < ends)
        waits[wrapped] = np.where(waits[wrapped] < 0, END, UNSET + 1)
        starts = run_starts(waits)
        self.waits.add(waits[starts], np.diff(starts, append=len(waits)))
        for half, part in enumerate(np.split(waits, [np.searchsorted(clocks, self._half_clock, "right")])):
            self.wait_totals[half] += float(part.sum(dtype=np.float64))
            self.wait_counts[half] += len(part)

    @property
    def not_right(self) -> int:
        """Windows."""
        return self.score.wrong + self.score.missing

    def seconds(self, ticks: float | None) -> float | None:
        return None if ticks is None else ticks * self.tick / 1e9

    def mean_wait(self, halves: slice = slice(2)) -> float | None:
        """In seconds."""
        count = sum(self.wait_counts[halves])
        return self.seconds(sum(self.wait_totals[halves]) / count if count else None)
