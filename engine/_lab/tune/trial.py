"""One strategy's way through the log: the engine's own scan and windows, and notes on what they do."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s, numbers_of
from engine._lab.tune.loops import fingerprints, lowered
from engine._lab.tune.reading import ROW, WATERMARK, Reading, Scanned, Steps
from engine._lab.tune.scoring import Score, Windows
from engine._lab.tune.tally import Tally, run_starts
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.deadlines import deadlines
from engine._run.feeds import hindsight_marks
from engine._run.prepare import Shuffled
from engine._run.shard import Shard
from engine._spec.quantities import NANOS
from engine._spec.watermarks import Adaptive, Bounded, Hindsight, Monotonic, Strategy


class Timeline:
    """A strategy's watermarks."""

    def __init__(self, strategy: Strategy, reading: Reading, *, shortcut: bool = True) -> None:
        self._strategy, self._plan = strategy, reading.plan
        self.scanner, self._delay = reading.scanner, None
        if shortcut and isinstance(strategy, Monotonic | Bounded):
            self._delay = self._plan.timing.span(getattr(strategy, "delay", None))
        else:
            self.scanner = reading.timekeeper(strategy).scanner

    def scan(self, scanned: Scanned) -> Steps:
        if self._delay is not None:
            return lowered(scanned.steps, self._delay) if self._delay else scanned.steps
        prepared, batch = scanned.prepared, scanned.prepared.batch
        if isinstance(self._strategy, Adaptive | Hindsight):
            if isinstance(self._strategy, Adaptive):
                given = pa.array(deadlines(self._plan, prepared))
            else:
                given = hindsight_marks(prepared, scanned.lowest_after)
            times = prepared.times
            batch = _core.Batch(times.events, (), (), times.arrivals, prepared.partitions, given)
        steps = _core.scan(self.scanner, batch)
        if isinstance(prepared.chunk, Shuffled) and prepared.chunk.finished is not None:
            retired = self.scanner.retire(prepared.chunk.finished).copy()
            retired[:, ROW] = batch.rows
            steps = np.concatenate([steps, retired])
        return steps


class Trial:
    """Pairs are of the log's first half and its second. Waits are in ticks."""

    def __init__(self, strategy: Strategy, plan: Plan, weight: str, half_clock: int) -> None:
        self.strategy, self.tick = strategy, plan.timing.tick
        self._plan, self._weight, self._half_clock = plan, weight, half_clock
        self._shard = Shard(plan, UNSET, UNSET)
        self.before = np.array([0, UNSET, UNSET])
        self.late = [0, 0]
        self.waits, self.wait_totals, self.wait_counts = Tally(), [0.0, 0.0], [0, 0]
        self.refirings = self.peak_windows = self.peak_bytes = 0
        self.score = Score()
        self.rows_per_second: float | None = None
        self.watermarks: list[Int64s] = []

    def apply(
        self, batch: _core.Batch | None, steps: Steps, positions: NDArray[np.int32] | None, first_half_rows: int
    ) -> Windows | None:
        outcome, operator = self._shard.apply(batch, steps, positions), self._shard.operator
        self.before = np.array([0, operator.watermark, operator.clock])
        self.peak_windows = max(self.peak_windows, operator.peak_windows, outcome.open_windows)
        self.peak_bytes = max(self.peak_bytes, operator.peak_bytes, outcome.state_bytes)
        if outcome.late_rows is not None:
            rows = np.frombuffer(outcome.late_rows, np.int64)[::2]
            self.late[0] += int(np.count_nonzero(rows < first_half_rows))
            self.late[1] = outcome.late - self.late[0]
        return None if outcome.windows is None else self._note(outcome.windows)

    def finish(self, clock: int) -> Windows | None:
        windows = self.apply(None, np.array([[0, END, clock]]), None, 0)
        del self._shard
        return windows

    def _note(self, fired: pa.Table) -> Windows:
        timing, count = self._plan.timing, fired.num_rows
        ends, clocks, rows = (
            numbers_of(fired[name].chunk(0) if fired[name].num_chunks == 1 else fired[name].combine_chunks(), np.int64)
            for name in ("window_end", "_fired_at", self._weight)
        )
        ends = ends * (NANOS[timing.bound_unit] // timing.tick)
        timely = clocks > UNSET
        if timing.lateness:
            timely &= (on_time := np.array(pc.equal(fired["_firing"], "on_time")))
            self.refirings += count - int(np.count_nonzero(on_time))
        if self.before[WATERMARK] == END:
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

    def seconds(self, ticks: float | None) -> float | None:
        return None if ticks is None else ticks * self.tick / 1e9

    def mean_wait(self, halves: slice = slice(2)) -> float | None:
        """In seconds."""
        count = sum(self.wait_counts[halves])
        return self.seconds(sum(self.wait_totals[halves]) / count if count else None)
