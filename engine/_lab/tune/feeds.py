"""A feed passes each batch to all trials. Most rows behave alike under every strategy, so it counts them only once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._graph.contract import KeyedRows
from engine._lab.tune.baseline import Baseline
from engine._lab.tune.cost import WindowCost
from engine._lab.tune.loops import thin
from engine._lab.tune.scoring import Firings
from engine._lab.tune.timeline import STRIDE_BITS, TimelineScan, ceilings_of
from engine._lab.tune.trial import Runner, Trial, WeightedPlan
from engine._plan.plan import Plan
from engine._run.prepare import Prepared
from engine._run.steps import Steps
from engine._spec.aggregates import Count, First, Last, Max, Mean, Min, Stddev, Sum, Variance
from engine._spec.windows import Session

_FIXED_SIZE_AGGREGATES = Count | Sum | Min | Max | Mean | Variance | Stddev | First | Last


def may_skip_rows(plan: Plan) -> bool:
    """Return whether rows that no watermark affects may be replaced by a count, with no change in the state's size."""
    has_fixed_size = all(isinstance(each, _FIXED_SIZE_AGGREGATES) for each in plan.job.aggregates.values())
    return has_fixed_size and not plan.job.dedupe and not plan.is_by_key


class BatchWork(NamedTuple):
    """The trials have this work to do for one batch, or for the end of the log."""

    runs: list[Iterator[Firings]]
    """Each trial has a lazy iterator of firings, which any thread may consume."""
    rows: int
    """Each trial has about this many rows to process."""
    nbytes: int = 0


class Feed(ABC):
    """A feed owns the trials' windows, and decides which rows each of them must see.

    With `marks`, each firing of the first trial also carries the highest `monotonic()` watermark that its rows met.
    """

    agreed_windows = 0
    """This many windows are exact under every strategy, and so were passed to no trial."""

    def __init__(self, plan: Plan, tried: Plan, trials: list[Trial], *, marks: bool) -> None:
        """The trials run the plan `tried` in place of the job's `plan`."""
        plain = WeightedPlan.of(tried, with_marks=False)
        first = WeightedPlan.of(tried, with_marks=True) if marks else plain
        self._plan, self._weighted, self._marks, self.cost = plan, plain, marks, WindowCost()
        self._runners = [Runner(trial, plain if number else first) for number, trial in enumerate(trials)]

    @abstractmethod
    def work_for(self, scanned: Baseline, scans: list[TimelineScan], stretches: Int64s) -> BatchWork: ...

    def final_work(self, scans: list[TimelineScan]) -> BatchWork:
        runs = [runner.run(None, each.steps) for runner, each in zip(self._runners, scans, strict=True)]
        return BatchWork(runs, max(runner.trial.peak_windows for runner in self._runners))

    def hold_firings(self, holds: bool) -> None:
        for runner in self._runners:
            runner.hold_firings(holds)

    def measure(self, batch: _core.Batch, steps: Steps) -> None:
        """Measure the time and memory that the job's real windows take on this batch."""
        self.cost = WindowCost.of(self._plan, batch, steps)

    def close(self) -> None:  # noqa: B027
        """Estimate the peaks that the trials could not measure."""


class CombiningFeed(Feed):
    """Each trial keeps all of the job's windows. Where keys are few, rows are combined into weighted rows first."""

    def __init__(self, plan: Plan, trials: list[Trial], *, marks: bool) -> None:
        super().__init__(plan, self._tried(plan), trials, marks=marks)
        self._timing, self._may_thin = plan.timing, may_skip_rows(plan) and not isinstance(plan.job.window, Session)
        self._lanes = np.empty((0, 0), np.int64)
        """This buffer holds the watermarks and each trial's weights. Batches reuse it, because new pages are slow."""

    def _tried(self, plan: Plan) -> Plan:
        return plan

    def _with_weights(self, batch: _core.Batch, lanes: list[Int64s], marks: Int64s | None) -> _core.Batch:
        own = batch.lanes[: len(self._weighted.plan.lanes) - 1]  # This is empty if the trials only count.
        return batch.with_lanes([*own, *map(int64_array, lanes)], marks)

    def work_for(self, scanned: Baseline, scans: list[TimelineScan], stretches: Int64s) -> BatchWork:
        """Combine rows once for all trials, then again for each trial except the first, which carries the marks."""
        prepared, count = scanned.prepared, scanned.prepared.batch.rows
        if self._lanes.shape[1] < count:
            self._lanes = np.empty((len(scans) + 1, count), np.int64)
        marks, *weights = self._lanes[:, :count]
        kept = self._thin(prepared, scans, weights[0])
        if self._marks:
            rows = np.arange(count) if kept is None else kept.astype(np.int64)
            marks[rows] = scanned.watermarks_at(rows)

        def run(number: int, scan: TimelineScan) -> Iterator[Firings]:
            positions, lanes = kept, [weights[0]]
            if self._marks and not number:
                lanes.append(marks)
            if kept is not None and number:
                positions, lanes = self._thin(prepared, [scan], weights[number], kept, weights[0]), [weights[number]]
            batch = self._with_weights(prepared.batch, lanes, scan.marks)
            yield from self._runners[number].run(KeyedRows(batch, positions), scan.steps, stretches)

        return BatchWork(list(map(run, range(len(scans)), scans)), count if kept is None else len(kept))

    def _thin(
        self, prepared: Prepared, scans: list[TimelineScan], weights: Int64s, *earlier: Any
    ) -> NDArray[np.int32] | None:
        """Fill in `weights` and return the positions of the rows to keep, or None if all must be kept."""
        if not self._may_thin or (codes := prepared.batch.key_codes) is None:
            weights.fill(1)
            return None
        times, ceilings = numbers_of(prepared.times.events, np.int64), ceilings_of(scans, len(weights))
        return thin(self._timing.grid(), prepared.edges, times, codes, ceilings, STRIDE_BITS, weights, *earlier)


class CountingFeed(CombiningFeed):
    """The trials count rows and skip the job's aggregates, which affect neither loss nor wait."""

    _bytes_left_out = 0.0
    """The skipped aggregates would take this many bytes in each window."""

    def _tried(self, plan: Plan) -> Plan:
        return Plan(plan.job.replace(aggregates=None), plan.schema, learned=plan.learned)

    def measure(self, batch: _core.Batch, steps: Steps) -> None:
        super().measure(batch, steps)
        weighted = self._with_weights(batch, [np.ones(batch.rows, np.int64)], None)
        light = WindowCost.of(self._weighted.plan, weighted, steps)
        self._bytes_left_out = self.cost.bytes_a_window - light.bytes_a_window

    def close(self) -> None:
        for runner in self._runners:
            runner.trial.peak_bytes += round(runner.trial.peak_windows * self._bytes_left_out)
