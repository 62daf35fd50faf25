"""The examination replays the log once through the ordinary executor, and records what the doctor's checks need."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._api.explain import Bounds, Explanation, explain
from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.rows import take, with_large_offsets
from engine._exec.executor import Executor
from engine._exec.replay import Replay
from engine._exec.shard import Shard
from engine._graph.contract import LateRows
from engine._graph.query import RunState
from engine._kernels.watermarks.generators import Generator
from engine._lab.doctor.disorder import Disorder, add_to_histogram, new_histogram
from engine._lab.doctor.holding import StallTracker
from engine._lab.doctor.limits import Limits
from engine._lab.doctor.records import FileSpan, Rejections, Sample, SampledRows, TimeBands, TimeSeries, WindowCounts
from engine._lab.doctor.tap import Tap
from engine._lab.doctor.why import FiringWatch, explain_row, oldest_at_the_end
from engine._lab.subjects import Subject
from engine._lowering.job import JobQuery
from engine._operators.windows import Windows
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.checks import Times
from engine._run.counts import Size
from engine._run.deadlines import deadlines
from engine._run.intake import Scanned
from engine._run.log import Log
from engine._run.log_state import LogState
from engine._run.prepare import Prepared, Preparer
from engine._run.reading import in_widest_types
from engine._run.resources import Resources
from engine._run.results import Result, Stats
from engine._run.steps import NO_STEPS, Steps
from engine._run.time import Time
from engine._run.time_by_key import TimeByKey
from engine._sources.contract import Altered, Chunk, Piece
from engine._spec.aggregates import Count
from engine._spec.options import Options, windows_alone
from engine._spec.quantities import NANOS, Instant
from engine._spec.watermarks import Monotonic, Never
from engine._spec.windows import Session
from engine._times.reader import MissingUnit

_ROWS_IN_WINDOW = " rows in window"
_FIRST_BATCH_ROWS = 1 << 11


def examine(
    subject: Subject, job: Options, resources: Resources, limits: Limits, why: Instant | None = None
) -> "Examination":
    """Replay the subject's log under `job`, which is its own job or a variant of that."""
    changes: dict[str, Any] = {"on_invalid": "reject" if job.on_invalid == "raise" else job.on_invalid}
    if not isinstance(job.window, Session):
        # Each window then comes once, with its number of rows.
        counted = _counting_aggregate(job) is not None
        changes |= {"emit": "final", "early": None}
        changes["aggregates"] = {**job.aggregates, **({} if counted else {_ROWS_IN_WINDOW: Count()})}
    missing_units = []

    def with_the_likely_unit(job: Options, *arguments: Any, **options: Any) -> Plan:
        try:
            return subject.plan(job, *arguments, **options)
        except MissingUnit as error:
            if error.likely is None:
                raise
            missing_units.append(error)
            return subject.plan(job.replace(time_unit=error.likely), *arguments, **options)

    judged = windows_alone(job).replace(keep=None, **changes)
    # Kept columns are read even though the run has no use for them, so that the later filter finds its own.
    examined = subject.timed(judged).replace(keep=True) if subject.filters_after_watermarks else judged
    opened = subject.open(examined, resources)

    def attempt() -> "Examination":
        log = Log(examined, opened, resources, planner=with_the_likely_unit, is_new_run=False)
        examination = Examination(subject, job, log.plan, next(iter(missing_units), None), resources, limits, why)
        if subject.filters_after_watermarks:
            examination.later_filter = Preparer(log.plan_for(judged, with_the_likely_unit), most_rows=END)
        pieces = partial(_in_batches, log, small_at_first=resources.memory_limit is not None)
        try:
            deque(Replay(examination.executor, [log], [pieces]).read_in_planned_types(), maxlen=0)
        except BaseException:
            examination.close()
            raise
        return examination

    return in_widest_types(opened, attempt)


def _in_batches(log: Log, *, small_at_first: bool) -> Iterator[Piece]:
    """End a batch where a file ends, and optionally soon: files and state are measured only between batches."""

    def cut(chunks: Iterator[Chunk], rows: int) -> Iterator[Chunk]:
        for chunk in (part for each in chunks for part in each.by_file()):
            most = max(rows // 8, _FIRST_BATCH_ROWS, chunk.batch.num_rows // 12 + 1)
            yield from chunk.cut(most if small_at_first else None)
            rows += chunk.batch.num_rows

    before = 0
    for piece in log.pieces():
        yield Altered(piece, partial(cut, rows=before))
        before += piece.likely_rows


@dataclass(slots=True)
class _Tapped:
    """The tap copied these arrays from the scan of one batch. Each but `steps` has an entry for each row."""

    numbers: NDArray[np.uint32]
    clocks: Int64s
    proposals: Int64s
    steps: Steps
    partitions: int


def _counting_aggregate(job: Options) -> str | None:
    return next((name for name, each in job.aggregates.items() if each == Count()), None)


class Examination:
    """An examination is the `Observer` of the doctor's run, and gathers what the checks need.

    A job whose watermark is never() is scanned with monotonic(), whose steps do not reach its windows, so the doctor
    still sees what would hold a watermark back. With a watermark for each key, the doctor observes a single watermark
    for the whole log, while each window follows the watermark of its key.
    """

    def __init__(
        self,
        subject: Subject,
        job: Options,
        plan: Plan,
        missing_unit: MissingUnit | None,
        resources: Resources,
        limits: Limits,
        why: Instant | None,
    ) -> None:
        self.subject, self.job, self.missing_unit, timing = subject, job, missing_unit, plan.timing
        self.shadowed = isinstance(job.watermark, Never)
        self.state_limit = resources.memory_limit or END
        self.forgotten: list[Bounds] = []
        """Each state that was dropped for its size leaves the bounds of its oldest open window here."""
        self.forgot = False
        self._seen: deque[_Tapped] = deque()
        self.plan, self.time = plan, Time(plan, Monotonic() if self.shadowed else None, self._tap_into)
        self._by_key = TimeByKey(plan) if plan.is_by_key else None
        self.log = LogState(plan.job, plan, self.time)
        state = RunState.begin(JobQuery(plan.job), [self.log])
        self.executor: Executor[Result, Stats] = Executor(state, Resources(resources.threads), observer=self)
        self.holding: StallTracker | None = None
        second = 10**9 // timing.tick
        self.tolerance = max(second, timing.span(job.max_future))
        self.disorder = Disorder(max(timing.span(limits.lag), second), self.tolerance)
        self.series, self.bands, self.rejections = TimeSeries(), TimeBands(timing), Rejections()
        self.sample, self.early, self.late = Sample(1 << 14), Sample(1 << 11), Sample(1 << 11)
        self.lost, self.kept = WindowCounts(keep_fullest=True), WindowCounts(keep_fullest=False)
        self.overdue = new_histogram()
        """This histogram counts the late rows by the ticks by which they missed their deadlines."""
        self.files: list[FileSpan] = []
        self.lowest, self.highest = END, UNSET
        self._why = why
        self.firing = None if why is None or subject.by_row else FiringWatch(job, plan, why)
        self.later_filter: Preparer | None = None
        """This drops the rows that move the watermark and cannot be late, where the subject has such rows."""
        self._dropped = self._dropped_late = 0

    @property
    def stats(self) -> Stats:
        """Return the run's stats, in which the rows that the later filter drops count as filtered."""
        stats = self.executor.stats
        if not self._dropped:
            return stats
        late, filtered = stats.late - self._dropped_late, stats.filtered + self._dropped
        accepted = stats.accepted - self._dropped + self._dropped_late
        share = late / max(stats.rows - filtered, 1)
        return replace(stats, late=late, filtered=filtered, accepted=accepted, late_share=share)

    @property
    def floor(self) -> int | None:
        """Return the floor under all per-key watermarks, which alone holds for every window, or None without them."""
        return None if self._by_key is None else self._by_key.watermark

    def explanation(self, watermark: int) -> Explanation:
        """Explain the window that was asked about, or else the oldest that is open under the last `watermark`."""
        floor = self.floor
        if not self.subject.stand_in.needs_watermark:
            return Explanation(message="No step of the flow waits for this log's watermark.")
        if self.subject.by_row:
            time = self.highest if self._why is None else self.plan.timing.instant(self._why)
            return explain_row(self.log, self.job, time, watermark)
        if self.firing is None:
            return oldest_at_the_end(self.executor, self.job, watermark if floor is None else floor, self.forgotten)
        if floor is not None:  # Keys fire the window at different times.
            return explain(self.executor, self.firing.time, self.job, floor)
        return self.firing.explanation(self.executor, watermark)

    def _tap_into(self, generator: Generator) -> Generator:
        self._tap = Tap(generator)
        return self._tap

    def close(self) -> None:
        self.executor.close()

    def before_scan(self, prepared: Prepared) -> None:
        if self.holding is None:
            idle_after = self.plan.timing.span(self.job.idle_after, END)
            self.holding = StallTracker(self._tap, idle_after, self.time.partition_count)
        self._expected = self._tap.expect(prepared.batch.rows)

    def after_scan(self, scanned: Scanned) -> Steps:
        prepared, steps = scanned.prepared, scanned.steps
        self._seen.append(_Tapped(*self._expected, steps, self.time.partition_count))
        if self._by_key is not None and prepared is not None:
            steps = self._by_key.scan(prepared, prepared.given)
        return NO_STEPS if self.shadowed else steps

    def keeps_state(self, shard: Shard, size: Size, shards: int) -> bool:
        """Drop state that grows too large. Except with sessions, lateness does not depend on what windows hold."""
        if size.state_bytes <= self.state_limit // shards or not size.open_windows:
            return True
        self.forgotten += filter(None, [shard.operator(Windows).oldest_open()])
        self.forgot = True
        return False

    def collected(self, scanned: Scanned, result: Result, late: LateRows | None, *, is_last: bool) -> None:
        assert scanned.prepared is not None
        self._take_in_windows(result.windows)
        if is_last:
            rows = _PassedRows(scanned, scanned.prepared, self._seen.popleft())
            self._take_in(rows, self._filtered(scanned.prepared, late or LateRows(*np.empty((2, 0), np.int64))), result)

    def _filtered(self, prepared: Prepared, late: LateRows) -> LateRows:
        """Return the late rows that pass the later filter, and count those that it drops."""
        if self.later_filter is None:
            return late
        (passing,) = self.later_filter.prepare(prepared.chunk)
        kept = np.isin(prepared.in_chunk(late.positions), passing.in_chunk(np.arange(passing.batch.rows)))
        self._dropped += prepared.batch.rows - passing.batch.rows
        self._dropped_late += len(kept) - int(kept.sum())
        return LateRows(late.positions[kept], late.watermarks[kept])

    def _take_in_windows(self, windows: pa.Table) -> None:
        if not windows.num_rows:
            return
        if not isinstance(self.job.window, Session):
            scale = NANOS[self.plan.timing.bound_unit] // self.plan.timing.tick
            ends, counts = windows["window_end"], windows[str(_counting_aggregate(self.plan.job))]
            for some, theirs in zip(ends.chunks, counts.chunks, strict=True):
                self.kept.add(
                    numbers_of(some, np.int64) * scale, numbers_of(theirs, np.int64), lambda: self.lost.totals()[0]
                )
        elif self.firing is not None:
            self.firing.see_sessions(windows)

    def _take_in(self, rows: "_PassedRows", late: LateRows, result: Result) -> None:
        holding, series, seen, chunk = self.holding, self.series, rows.seen, rows.prepared.chunk
        assert holding is not None
        before = holding.rows
        for number in self.time.numbers_ended(chunk.news):
            holding.retire(number)
        series.widen(before + len(rows.times))
        holders, moments, marks = holding.follow(
            seen.numbers,
            seen.clocks,
            seen.proposals,
            seen.steps,
            seen.partitions,
            series.stride,
            series.CHARTED_PARTITIONS,
        )
        series.add(moments, marks, self.late.total + late.positions.searchsorted(moments["row"] - before, "right"))
        series.add_state(holding.clock, holding.rows, result.stats.state_bytes, result.stats.open_windows)
        if chunk.finished is not None:
            holding.retire(chunk.finished)
        if chunk.file is not None and (not self.files or self.files[-1].path != chunk.file):
            self.files.append(FileSpan(chunk.file, rows.first))
        if len(rows.times):
            self._take_in_times(rows)
        if len(late.positions):
            self._take_in_late(rows, *late)
        if result.rejected.num_rows:
            self.rejections.add(result.rejected)
        if self.firing is not None and not self.shadowed:
            self.firing.follow(seen.steps, holders, rows.number_of)

    def _take_in_times(self, rows: "_PassedRows") -> None:
        seen, max_hash = rows.seen, self.sample.offer(len(rows.times))
        lowest, highest, early, sampled = self.disorder.follow(
            seen.numbers, seen.clocks, rows.times, rows.arrivals, rows.first, rows.numbers, seen.partitions, max_hash
        )
        self.lowest, self.highest = min(self.lowest, lowest), max(self.highest, highest)
        self.bands.add(rows.times, lowest, highest, rows.number_of)
        if len(sampled):
            self.sample.add(rows.describe(sampled["position"], sampled["row_hash"], behind=sampled["behind"]))
        if len(early):
            self.early.draw(early, rows.describe)
        if rows.prepared.chunk.file is not None:
            self.files[-1].add(rows.times)

    def _take_in_late(self, rows: "_PassedRows", positions: Int64s, watermarks: Int64s) -> None:
        prepared, picks = rows.prepared, int64_array(positions)
        times = Times._make(None if each is None else take(each, picks) for each in prepared.times)
        due = deadlines(self.plan, times, prepared.edges)
        # The subtraction uses floats, since the difference of two times may overflow.
        add_to_histogram(self.overdue, np.minimum(watermarks.astype(float) - due, END // 2).astype(np.int64))
        self.late.draw(positions, rows.describe)
        if not isinstance(self.job.window, Session):
            self.lost.add(*np.unique(due - self.plan.timing.lateness, return_counts=True))


class _PassedRows:
    """The rows of a batch that were neither rejected nor filtered."""

    def __init__(self, work: Scanned, prepared: Prepared, seen: _Tapped) -> None:
        self.prepared, self.seen, self.first = prepared, seen, work.first_row
        events, arrivals, *_ = prepared.times
        self.times = numbers_of(events, np.int64)
        self.arrivals = None if arrivals is None else numbers_of(arrivals, np.int64)
        passed = None if prepared.validation is None else prepared.validation.passed
        self.numbers: Int64s | None = None if passed is None else passed + self.first
        """The rows' positions in the input, or None if those simply count on from `first`."""
        if prepared.chunk.numbers is not None:
            self.numbers = prepared.chunk.numbers if passed is None else prepared.chunk.numbers[passed]

    def number_of(self, position: int) -> int:
        position = min(position, len(self.times) - 1)
        return (
            self.first + max(int(position), 0) if self.numbers is None or position < 0 else int(self.numbers[position])
        )

    def describe(self, positions: Int64s, hashes: Any, **more: Int64s) -> SampledRows:
        positions = np.ascontiguousarray(positions)
        columns = {
            "row_hash": hashes,
            "row": positions + self.first if self.numbers is None else self.numbers[positions],
            "time": self.times[positions],
            "arrival": (self.seen.clocks if self.arrivals is None else self.arrivals)[positions],
            "clock": self.seen.clocks[positions],
            "partition": self.seen.numbers[positions],
            **more,
        }
        picks = int64_array(positions)
        return SampledRows(columns, [with_large_offsets(take(key, picks)) for key in self.prepared.keys])
