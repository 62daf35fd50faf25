"""A trial runs the engine's own windows under one strategy, and records its late rows, waits and peak state."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine import _core
from engine._arrow.arrays import Int64s, numbers_of
from engine._exec.shard import Shard
from engine._graph.contract import KeyedRows, late_among
from engine._lab.tune.scoring import Firings, Score
from engine._lab.tune.survey import STRETCHES
from engine._lab.tune.tally import Tally, run_starts
from engine._lowering.job import job_graph
from engine._operators.windows import Windows
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.steps import NO_STEPS, Steps
from engine._spec import aggregates
from engine._spec.quantities import NANOS
from engine._spec.watermarks import Strategy

_FIRINGS_WORTH_NOTES = 1 << 14
"""Firings are recorded in groups of this size, because a smaller group holds the GIL for about as long."""


class Trial:
    """A trial holds one strategy's results. Waits are in ticks, and each pair is for the two halves of the log."""

    def __init__(self, strategy: Strategy, tick: int, half_clock: int) -> None:
        self.strategy, self.tick, self._half_clock = strategy, tick, half_clock
        self.late = [0] * STRETCHES
        """Each stretch of the log has this many late rows."""
        self.waits, self.wait_totals, self.wait_counts = Tally(), [0.0, 0.0], [0, 0]
        self.refirings = self.peak_windows = self.peak_bytes = 0
        self.score = Score()
        self.rows_per_second: float | None = None
        self.watermarks: list[Int64s] = []

    def note_late(self, positions: Int64s, stretches: Int64s) -> None:
        """Count late rows. `stretches` has the position in their batch at which each stretch of the log begins."""
        counts = np.bincount(np.searchsorted(stretches, positions, "right") - 1, minlength=STRETCHES)
        self.late = (counts + self.late).tolist()

    def note_firings(self, ends: Int64s, clocks: Int64s, counts: Int64s | None, *, at_the_end: bool) -> None:
        """Record the waits of on-time firings. A negative count cancels windows that another call records."""
        timely = clocks > UNSET
        if at_the_end:
            timely &= ends <= clocks  # The other windows had not ended when the log did.
        for half, chosen in enumerate((timely & (clocks <= self._half_clock), timely & (clocks > self._half_clock))):
            if chosen.any():
                waits = _saturating_waits(ends[chosen], clocks[chosen])
                starts = run_starts(waits)
                if counts is None and 2 * len(starts) > len(waits):  # Sorting here is far quicker than in the tally.
                    waits.sort()
                    starts = run_starts(waits)
                runs = np.diff(starts, append=len(waits)) if counts is None else np.add.reduceat(counts[chosen], starts)
                self.waits.add(waits[starts], runs)
                self.wait_totals[half] += float(np.multiply(waits[starts], runs, dtype=np.float64).sum())
                self.wait_counts[half] += int(runs.sum())

    @property
    def inexact_windows(self) -> int:
        return self.score.wrong + self.score.missing

    def seconds(self, ticks: float | None) -> float | None:
        return None if ticks is None else ticks * self.tick / 1e9

    def mean_wait(self, halves: slice = slice(2)) -> float | None:
        """Return the mean wait in seconds over these halves of the log, or None if no window fired on time."""
        count = sum(self.wait_counts[halves])
        return self.seconds(sum(self.wait_totals[halves]) / count if count else None)


def _saturating_waits(ends: Int64s, clocks: Int64s) -> Int64s:
    """Return `clocks - ends`, saturating on overflow."""
    waits = clocks - ends
    wrapped = (waits < 0) != (clocks < ends)
    waits[wrapped] = np.where(waits[wrapped] < 0, END, UNSET + 1)
    return waits


class WeightedPlan(NamedTuple):
    """This plan adds aggregates to the job's: the sum of the rows' weights and, optionally, their highest watermark."""

    plan: Plan
    weight: str
    mark: str | None

    @classmethod
    def of(cls, plan: Plan, *, with_marks: bool) -> "WeightedPlan":
        job, weight = plan.job, "_rows"
        while any(name.startswith(weight) for name in (*plan.schema.names, *job.columns, *job.aggregates)):
            weight += "_"
        mark = f"{weight}mark" if with_marks else None
        added = {weight: aggregates.Sum(weight)} | ({mark: aggregates.Max(mark)} if mark else {})
        schema = pa.schema([*plan.schema, *(pa.field(name, pa.int64()) for name in added)])
        weighted = job.replace(aggregates={**job.aggregates, **added})
        return cls(Plan(weighted, schema, learned=plan.learned), weight, mark)


class Runner:
    """A runner owns the window state of one trial."""

    def __init__(self, trial: Trial, counting: WeightedPlan) -> None:
        self.trial, self._weighted, self._shard = trial, counting, Shard(job_graph(counting.plan).segments[0])
        self._windows = self._shard.operator(Windows)

    def hold_firings(self, holds: bool) -> None:
        """Set whether `run` may buffer a small number of firings until a later call."""
        self._windows.least_output = _FIRINGS_WORTH_NOTES if holds else 1

    def run(self, rows: KeyedRows | None, steps: Steps, stretches: Int64s | None = None) -> Iterator[Firings]:
        """Apply rows and watermark steps, and yield the firings. The end of the log has no `rows` or `stretches`."""
        if rows is None:
            self.hold_firings(False)
            held = (each.rows for each in self._shard.outputs(0, None, NO_STEPS))
            yield from (self._note(each, at_the_end=False) for each in held if each is not None)
        for output in self._shard.outputs(0, rows, steps):
            if output.rows is not None:
                yield self._note(output.rows, at_the_end=rows is None)
        trial, peak = self.trial, self._windows.peak
        trial.peak_windows = max(trial.peak_windows, peak.open_windows, output.size.open_windows)
        trial.peak_bytes = max(trial.peak_bytes, peak.state_bytes, output.size.state_bytes)
        if stretches is not None and (late := late_among(output.losses)) is not None:
            trial.note_late(late.positions, stretches)

    def _note(self, fired: pa.Table, *, at_the_end: bool) -> Firings:
        """Record the waits and refirings of these windows in the trial, and return them in the scorer's form."""
        plan, weight, mark = self._weighted
        names = ["window_end", "_fired_at", weight] + ([mark] if mark else [])
        (wanted,) = fired.select(names).combine_chunks().to_batches()
        ends, clocks, *counts = (numbers_of(column, np.int64) for column in wanted.columns)
        ends = ends * (NANOS[plan.timing.bound_unit] // plan.timing.tick)
        on_time: slice | np.ndarray = slice(None)
        if plan.timing.lateness:
            on_time = np.array(pc.equal(fired["_firing"], pa.scalar("on_time")))
            self.trial.refirings += fired.num_rows - int(np.count_nonzero(on_time))
        self.trial.note_firings(ends[on_time], clocks[on_time], None, at_the_end=at_the_end)
        parts = fired.select(range(len(plan.keys))).to_batches()
        keys = np.concatenate([_core.key_hashes(tuple(part.columns), len(part)) for part in parts])
        return np.stack([keys.view(np.int64), ends, *counts])
