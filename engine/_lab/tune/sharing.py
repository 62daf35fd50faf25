"""With many keys or with sessions, the trials share the windows on which all strategies agree.

`AgreedSessions` keeps those, and each trial gets only the contested windows. One kernel serves every kind of window:
each becomes a session whose key is a hash of the job's key and the grid window, or the period of `within`. Each row of
a grid window lasts for just that window's final tick.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.types import INT64, duration_type, timestamp_type
from engine._graph.contract import KeyedRows
from engine._kernels.aggregates.groups import Groups
from engine._kernels.windows.operator import Emit
from engine._lab.tune.agreed import AgreedSessions
from engine._lab.tune.baseline import Baseline
from engine._lab.tune.feeds import BatchWork, Feed
from engine._lab.tune.scoring import Firings
from engine._lab.tune.timeline import STRIDE_BITS, TimelineScan, ceilings_of
from engine._lab.tune.trial import Runner, Trial
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET, Timing
from engine._run.deadlines import last_ends
from engine._run.prepare import Prepared
from engine._run.steps import CLOCK, NO_STEPS, POSITION, WATERMARK, Steps
from engine._spec.options import Options
from engine._spec.quantities import Duration
from engine._spec.windows import Calendar, Session, Tumbling

SHAREABLE = Session | Tumbling | Calendar
_ODD = 0x1E3779B97F4A7C15
_OPEN_WINDOWS_A_ROW = 4
"""Collecting ends scans every open window, so it runs only once there is a new row for every this many windows."""


class _Ends(NamedTuple):
    ends: Int64s
    counts: Int64s


class _Contested(NamedTuple):
    """A batch's contested rows, interleaved with the agreed sessions that they make contested."""

    rows: Int64s
    """Each entry has this position in the batch."""
    keys: Int64s
    ends: Int64s
    held: Int64s
    """A session that is handed over has this many rows. The entry for a single row is 0."""
    made_before: Int64s
    """This is the value of `AgreedSessions.made` before each row of the batch."""


class SharingFeed(Feed):
    """This feed keeps agreed windows once for all trials. The first trial must be `hindsight()`."""

    def __init__(self, plan: Plan, trials: list[Trial], *, marks: bool) -> None:
        timing = plan.timing
        lateness = Duration(timing.lateness * timing.tick)
        job = Options(time="time", key="name", window=Session(column="gap"), allowed_lateness=lateness, emit="updates")
        schema = pa.schema(
            {"time": timestamp_type(timing.unit, None), "name": INT64, "gap": duration_type(timing.unit)}
        )
        super().__init__(plan, Plan(job, schema), trials, marks=marks)
        no_lateness = {"span": 0, "since": UNSET, "floor": UNSET}
        self._agreed = AgreedSessions(0, 0, Groups([8], []), 1, Emit.FINAL, no_lateness, 0)
        self._trials = [_SharingTrial(runner, timing) for runner in self._runners]
        self._rows_since_report = 0

    def _as_sessions(self, prepared: Prepared) -> tuple[Int64s, Int64s, Int64s]:
        """Return each row's session key, start and end."""
        keys = _core.key_hashes(prepared.batch.keys, prepared.batch.rows).view(np.int64)
        ends, window = last_ends(self._plan, prepared.times, prepared.edges), self._plan.job.window
        if not isinstance(window, Session):
            return _session_keys(keys, ends), ends - 1, ends
        starts, within = numbers_of(prepared.times.events, np.int64), self._plan.timing.span(window.within)
        return _session_keys(keys, starts // within) if within else keys, starts, ends

    def work_for(self, scanned: Baseline, scans: list[TimelineScan], stretches: Int64s) -> BatchWork:
        agreed, (keys, starts, ends) = self._agreed, self._as_sessions(scanned.prepared)
        made_before = agreed.expect(len(keys), ceilings_of(scans, len(keys)), STRIDE_BITS)
        _core.apply(agreed, _batch_of(keys, starts, ends), scans[0].steps, None)
        made_before[-1] = agreed.made
        rows, starts, ends, held = agreed.take_passed_on()
        contested = _Contested(rows, keys[rows], ends, held, made_before)
        batch = _batch_of(contested.keys, starts, ends).with_lanes([int64_array(np.maximum(held, 1))], None)
        batches = [batch] * len(scans)
        if self._marks:
            watermarks = np.where(held, UNSET, scanned.watermarks_at(rows))
            batches[0] = batch.with_lanes([*batch.lanes, int64_array(watermarks)], None)
        reported, self._rows_since_report = None, self._rows_since_report + len(keys)
        if _OPEN_WINDOWS_A_ROW * self._rows_since_report >= agreed.open_windows:
            reported = self._take_ends(max(each.after for each in scans))
        runs = [
            shared.run(its_batch, scan, contested, stretches, reported)
            for shared, its_batch, scan in zip(self._trials, batches, scans, strict=True)
        ]
        return BatchWork(runs, len(rows) + (0 if reported is None else len(reported.ends)))

    def final_work(self, scans: list[TimelineScan]) -> BatchWork:
        _core.apply(self._agreed, None, scans[0].steps, None)
        reported, self.agreed_windows = self._take_ends(END), self._agreed.finished
        runs = [
            shared.finish(scan.steps, self._agreed.made, reported)
            for shared, scan in zip(self._trials, scans, strict=True)
        ]
        return BatchWork(runs, len(reported.ends))

    def _take_ends(self, ceiling: int) -> _Ends:
        """Take the ends of the agreed windows that have not been reported yet, up to the watermark `ceiling`."""
        self._rows_since_report = 0
        return _Ends(*np.unique(self._agreed.take_ends(ceiling), return_counts=True))

    def close(self) -> None:
        for shared in self._trials:
            trial = shared.runner.trial
            trial.peak_windows += shared.peak_agreed
            trial.peak_bytes = self.cost.empty_bytes + round(trial.peak_windows * self.cost.bytes_a_window)


def _session_keys(hashes: Int64s, numbers: Int64s) -> Int64s:
    """Combine each key's hash with a window's number into one session key."""
    keys: Int64s = hashes + numbers * _ODD
    return keys


def _batch_of(keys: Int64s, starts: Int64s, ends: Int64s) -> _core.Batch:
    return _core.Batch(int64_array(starts), [int64_array(keys)], gaps=int64_array(ends - starts))


class _PendingEnds:
    """This queue holds the window ends that a trial's watermark has not reached yet."""

    def __init__(self) -> None:
        self._chunks: list[tuple[int, _Ends]] = []

    def add(self, ends: Int64s, counts: Int64s) -> None:
        if len(ends):
            self._chunks.append((int(ends.min()), _Ends(ends, counts)))

    def take(self, watermarks: Int64s) -> Iterator[tuple[Int64s, Int64s, Int64s]]:
        """Remove the ends that these watermarks reach. Yield the first watermark's index, the ends and their counts."""
        chunks, self._chunks = self._chunks, []
        for lowest, (ends, counts) in chunks:
            if not len(watermarks) or lowest > watermarks[-1]:
                self._chunks.append((lowest, _Ends(ends, counts)))
                continue
            reached = ends <= watermarks[-1]
            self.add(ends[~reached], counts[~reached])
            yield np.searchsorted(watermarks, ends[reached]), ends[reached], counts[reached]


class _SharingTrial:
    """This class runs one trial's contested windows, and records when the agreed ones would fire and expire in it."""

    def __init__(self, runner: Runner, timing: Timing) -> None:
        self.runner, self._timing = runner, timing
        self._unfired, self._unexpired = _PendingEnds(), _PendingEnds()
        self._steps = [NO_STEPS]
        """The steps since the last report. Their position column counts the agreed windows not handed over."""
        self._handed_over = self._expired = 0
        self.peak_agreed = 0

    def run(
        self, batch: _core.Batch, scan: TimelineScan, contested: _Contested, stretches: Int64s, reported: _Ends | None
    ) -> Iterator[Firings]:
        rows, keys, ends, held, made_before = contested
        sessions = np.flatnonzero(held)
        watermarks = scan.watermarks_at(rows[sessions])
        has_fired, has_expired = ends[sessions] <= watermarks, ends[sessions] <= self._timing.expiry(watermarks)
        for pending, is_past in ((self._unfired, has_fired), (self._unexpired, has_expired)):
            pending.add(ends[sessions[~is_past]], np.full(np.count_nonzero(~is_past), -1))
        taken, gone = sessions[~has_expired], sessions[has_expired]
        # A fired session fires again when the trial takes it over. An expired session only needs to be scored.
        self.runner.trial.refirings -= int(np.count_nonzero(has_fired & ~has_expired))
        if len(gone):
            hashes = _core.key_hashes((int64_array(keys[gone]),), len(gone)).view(np.int64)
            yield np.stack([hashes, ends[gone], held[gone]])
        positions, steps = scan.steps[:, POSITION], scan.steps.copy()
        steps[:, POSITION] = np.searchsorted(rows, positions)
        kept = np.delete(np.arange(len(rows), dtype=np.int32), gone)
        yield from self.runner.run(KeyedRows(batch, kept), steps, np.searchsorted(rows, stretches))
        steps = scan.steps.copy()
        steps[:, POSITION] = made_before[positions] - self._handed_over - np.searchsorted(rows[taken], positions)
        self._steps.append(steps)
        self._handed_over += len(taken)
        if reported is not None:
            self._catch_up(reported)

    def finish(self, steps: Steps, made: int, reported: _Ends) -> Iterator[Firings]:
        yield from self.runner.run(None, steps)
        self._catch_up(reported)
        self.peak_agreed = max(self.peak_agreed, made - self._handed_over - self._expired)
        for at, ends, counts in self._unfired.take(steps[:, WATERMARK]):
            self.runner.trial.note_firings(ends, steps[at, CLOCK], counts, at_the_end=True)

    def _catch_up(self, reported: _Ends) -> None:
        """Replay the saved steps against the reported ends, to record the agreed windows' waits and peak number."""
        (made, watermarks, clocks), self._steps = np.concatenate(self._steps).T.copy(), [NO_STEPS]
        self._unfired.add(*reported)
        self._unexpired.add(*reported)
        for at, ends, counts in self._unfired.take(watermarks):
            self.runner.trial.note_firings(ends, clocks[at], counts, at_the_end=False)
        expiring = np.zeros(len(made) + 1)
        for at, _, counts in self._unexpired.take(self._timing.expiry(watermarks)):
            expiring += np.bincount(at + 1, counts, len(expiring))
        expired = self._expired + np.cumsum(expiring).astype(np.int64)
        self.peak_agreed = int(np.max(made - expired[:-1], initial=self.peak_agreed))
        self._expired = int(expired[-1])
