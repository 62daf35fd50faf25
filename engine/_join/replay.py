"""Takes two whole logs through a join, reading next from the one that is behind."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from engine._arrow.arrays import numbers_of
from engine._errors import within_memory
from engine._join.results import JoinResult, warn_of_each_side
from engine._join.runtime import Arrival, JoinRuntime, JoinWork
from engine._join.sides import SideRun, on_side, reading_job, side_needs
from engine._join.spilling import join_runtime_for
from engine._join.widening import widened_and_loaded, widened_side
from engine._plan.plan import Plan
from engine._plan.widening import WiderTypes
from engine._run.driver import caught_up, drive, prefetched
from engine._run.intake import FINISH
from engine._run.log import Log, needs_outlook, partition_for
from engine._run.prepare import Prepared
from engine._run.program import Phase
from engine._run.progress import report
from engine._run.reading import Remaining
from engine._run.resources import Resources
from engine._run.results import Stats
from engine._run.unattended import warn_of_late_rows
from engine._sources.contract import Piece
from engine._sources.kafka.description import Kafka
from engine._sources.opening import open_source
from engine._spec.joins import LEFT, RIGHT, JoinOptions, job_of
from engine._spec.matches import Interval

AnyJoin = TypeVar("AnyJoin", bound=JoinOptions)
JoinTurns: TypeAlias = Generator[tuple[JoinWork, JoinResult, Phase], None, None]
MEMORY_ADVICE = (
    "Give both sides a watermark that moves, and keep fewer columns. Results that are held take memory too: "
    "write (--out) lets go of them."
)
_THREADS_TO_SPARE = 4
BATCH_ROWS = 1 << 16
"""A side is held for about a batch of the other, so shorter ones keep less in memory and more in the caches."""


def join_fitted_to(join: AnyJoin, *sources: object) -> AnyJoin:
    """See `fitted_to`."""
    left, right = (
        side.replace(partition=partition_for(job_of(side), source)) if isinstance(source, Kafka) else side
        for side, source in zip((join.left, join.right), sources, strict=True)
    )
    return join if left is join.left and right is join.right else join.replace(left=left, right=right)


def begun_side(join: JoinOptions, side: int, log: Log) -> SideRun:
    run = SideRun.advanced(join, side, None if log.source.schema is None else log.plan)
    run.guesses_types = log.source.guesses_types
    return run


def replay_join(join: JoinOptions, sources: Sequence[object], resources: Resources) -> Iterator[JoinResult]:
    """A source that cannot be opened, or sides that do not go together, fail here and not at the first result."""
    with within_memory(MEMORY_ADVICE), resources.closed_on_failure():
        logs = []
        for side, source in enumerate(sources):
            with on_side(side):
                opened = open_source(source, side_needs(join, side, resources.threads))
                logs.append(Log(reading_job(join, side), opened, resources))
        runtime = join_runtime_for(join, [begun_side(join, side, log) for side, log in enumerate(logs)], resources)
        runtime.draft()
    return _results(JoinReplay(logs, runtime))


def _results(run: "JoinReplay") -> Iterator[JoinResult]:
    with (
        closing(run.runtime.resources),
        closing(run),
        within_memory(MEMORY_ADVICE),
        closing(run.read()) as turns,
    ):
        yield from (result for _, result, _ in turns)
    warn_of_each_side(run.runtime.join, run.runtime.stats, warn_of_late_rows)


def lead_of(join: JoinOptions) -> int:
    """The nanoseconds by which the right side is best read ahead of the left."""
    return min(max(0, join.match.low.nanos), join.match.high.nanos) if isinstance(join.match, Interval) else 0


class _SideReader:
    """Reads one log. What it has read ahead stays good while the other side's plan widens."""

    def __init__(self, log: Log, side: int, pieces: Callable[[], Iterator[Piece]], threads: int) -> None:
        self._log, self.side, self._threads = log, side, threads
        self._remaining, self._reading = Remaining(log.source, pieces), ExitStack()
        self._batches: Iterator[Prepared] | None = None
        self._rows_given, self.has_ended = 0, False
        self.reached = -np.inf
        """The median of its latest times, in nanoseconds. No stray row moves that, and it needs no scan."""

    def begin(self, run: SideRun) -> None:
        """Start to read the remaining pieces, unless it is reading already."""
        if self._batches is not None:
            return
        log, outlook, self._rows_given = self._log, None, 0
        with on_side(self.side):
            run.time.declare(log.known_partitions)
            log.courses = run.courses
            if needs_outlook(log.plan.job):
                outlook = log.look_ahead(self._remaining.pieces())
                run.time.declare(outlook.partitions)
        parts = log.parts(log.plan, self._remaining.pieces(), outlook, BATCH_ROWS)
        self._batches = self._reading.enter_context(prefetched(parts, self._threads, log.may_read_ahead(log.plan)))

    def next_batch(self) -> Prepared | None:
        assert self._batches is not None
        prepared = next(self._batches, None)
        self.has_ended = prepared is None
        if prepared is not None:
            self._rows_given += prepared.chunk.batch.num_rows
            if len(latest := numbers_of(prepared.times.events, np.int64)[-255:]):
                self.reached = float(np.sort(latest)[len(latest) // 2]) * self._log.plan.timing.tick
        return prepared

    def widen(self, wider: WiderTypes) -> Plan:
        """Stop before the rows that did not fit, and return the plan under which `begin` takes them up."""
        self.close()
        self._remaining.resume_at(wider, self._rows_given)
        return self._log.widen(wider)

    def close(self) -> None:
        self._reading.close()
        self._batches = None


@dataclass
class JoinReplay:
    """Two logs and the runtime that joins them. Where a log's types widen, another runtime takes over."""

    logs: Sequence[Log]
    runtime: JoinRuntime

    def read(
        self,
        pieces: Sequence[Callable[[], Iterator[Piece]]] | None = None,
        pause: Callable[[JoinWork], bool] | None = None,
        *,
        finish: bool = True,
    ) -> JoinTurns:
        """With `finish`, a side's watermark goes to the end with its last row."""
        threads = self.runtime.resources.threads
        # The driver reads one batch at a time, since each tells which side comes next.
        helpers = threads // 2 if threads >= _THREADS_TO_SPARE else 1
        readers = [
            _SideReader(log, side, log.pieces if pieces is None else pieces[side], helpers)
            for side, log in enumerate(self.logs)
        ]
        with closing(readers[LEFT]), closing(readers[RIGHT]):
            while True:
                try:
                    yield from self._read_in_planned_types(readers, pause, finish=finish)
                    return
                except WiderTypes as wider:
                    sides = list(self.runtime.sides)
                    with on_side(wider.side):
                        sides[wider.side] = widened_side(sides[wider.side], readers[wider.side].widen(wider))
                    with closing(self.runtime) as narrower:
                        self.runtime = widened_and_loaded(narrower, sides)

    def _read_in_planned_types(
        self, readers: Sequence[_SideReader], pause: Callable[[JoinWork], bool] | None, *, finish: bool
    ) -> JoinTurns:
        runtime, fractions = self.runtime, [0.0, 0.0]
        for reader in readers:
            reader.begin(runtime.sides[reader.side])
        tests = [log.may_read_ahead(log.plan) for log in self.logs]

        def may_read_ahead() -> bool:
            return runtime.plan is not None and all(test() for test in tests)

        parts = (iter([arrival]) for arrival in self._interleaved(readers, finish=finish))
        with closing(drive(runtime, parts, runtime.resources.threads, may_read_ahead, pause)) as turns:
            for work, result, phase in caught_up(turns, runtime.catch_up):
                prepared = work.scanned.prepared
                fractions[work.side] = 1.0 if prepared is None else prepared.fraction or 0.0
                late = result.stats.left.late + result.stats.right.late
                stats, lag = Stats(rows=result.stats.rows, late=late, emitted=result.stats.emitted), Counter[int]()
                for log in self.logs:
                    lag.update(log.source.lag)
                report(sum(fractions) / 2, stats, lag=lag)
                yield work, result, phase

    def close(self) -> None:
        self.runtime.close()

    def _interleaved(self, readers: Sequence[_SideReader], *, finish: bool) -> Iterator[Arrival]:
        """Yield a batch at a time from the side that is behind. A followed side that has caught up gives way."""
        runtime, caught_up = self.runtime, None
        while unread := [reader for reader in readers if not reader.has_ended]:
            reader = min(unread, key=lambda each: (each is caught_up, each.reached - each.side * lead_of(runtime.join)))
            with on_side(reader.side):
                prepared = reader.next_batch()
                arrival = None if prepared is None else runtime.ready(runtime.sides[reader.side], prepared)
            if prepared is not None and arrival is not None:
                news = prepared.chunk.news
                caught_up = reader if news is not None and news.waited is not None else None
                yield arrival
            elif finish:
                yield Arrival(reader.side, FINISH)
