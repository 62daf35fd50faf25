"""Takes two whole logs through a join, reading next from the one that is behind."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from engine._arrow.arrays import numbers_of
from engine._errors import within_memory
from engine._join.results import JoinResult, warn_of_missed_losses
from engine._join.runtime import Arrival, JoinRuntime, JoinWork
from engine._join.sides import SideRun, on_side, reading_job, side_needs
from engine._join.spilling import join_runtime_for
from engine._run.driver import caught_up, drive, prefetched
from engine._run.intake import FINISH
from engine._run.log import Log, needs_outlook, partition_for
from engine._run.prepare import Prepared
from engine._run.program import Part, Phase
from engine._run.progress import report
from engine._run.resources import Resources
from engine._run.results import Stats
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
        closing(run.runtime),
        within_memory(MEMORY_ADVICE),
        closing(run.read()) as turns,
    ):
        yield from (result for _, result, _ in turns)
    warn_of_missed_losses(run.runtime.join, run.runtime.stats)


def lead_of(join: JoinOptions) -> int:
    """The nanoseconds by which the right side is best read ahead of the left."""
    return min(max(0, join.match.low.nanos), join.match.high.nanos) if isinstance(join.match, Interval) else 0


@dataclass(frozen=True)
class JoinReplay:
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
        runtime, threads, fractions = self.runtime, self.runtime.resources.threads, [0.0, 0.0]
        readers = [self._parts(side, (pieces or [log.pieces for log in self.logs])[side]) for side in (LEFT, RIGHT)]
        tests = [log.may_read_ahead(log.plan) for log in self.logs]

        def may_read_ahead() -> bool:
            return runtime.plan is not None and all(test() for test in tests)

        with ExitStack() as stack:
            # The driver reads one batch at a time, since each tells which side comes next.
            helpers = threads // 2 if threads >= _THREADS_TO_SPARE else 1
            batches = [
                stack.enter_context(prefetched(parts, helpers, test))
                for parts, test in zip(readers, tests, strict=True)
            ]
            parts = (iter([arrival]) for arrival in self._interleaved(batches, finish=finish))
            turns = stack.enter_context(closing(drive(runtime, parts, threads, may_read_ahead, pause)))
            for work, result, phase in caught_up(turns, runtime.catch_up):
                prepared = work.scanned.prepared
                fractions[work.side] = 1.0 if prepared is None else prepared.fraction or 0.0
                late = result.stats.left.late + result.stats.right.late
                stats, lag = Stats(rows=result.stats.rows, late=late, emitted=result.stats.emitted), Counter[int]()
                for log in self.logs:
                    lag.update(log.source.lag)
                report(sum(fractions) / 2, stats, lag=lag)
                yield work, result, phase

    def _parts(self, side: int, pieces: Callable[[], Iterator[Piece]]) -> Iterator[Part[Prepared]]:
        log, run, outlook = self.logs[side], self.runtime.sides[side], None
        with on_side(side):
            run.time.declare(log.known_partitions)
            log.courses = run.courses
            if needs_outlook(log.plan.job):
                outlook = log.look_ahead(pieces())
                run.time.declare(outlook.partitions)
        return log.parts(log.plan, pieces(), outlook, BATCH_ROWS)

    def _interleaved(self, batches: Sequence[Iterator[Prepared]], *, finish: bool) -> Iterator[Arrival]:
        """A side stands at the median of its latest times, which no stray row moves and which needs no scan.

        One that is followed, and has caught up, gives the other a turn.
        """
        runtime, reached = self.runtime, {LEFT: -np.inf, RIGHT: -np.inf}
        caught_up = None
        while reached:
            side = min(reached, key=lambda side: (side == caught_up, reached[side] - side * lead_of(runtime.join)))
            with on_side(side):
                prepared = next(batches[side], None)
                arrival = None if prepared is None else runtime.ready(runtime.sides[side], prepared)
            if prepared is None or arrival is None:
                del reached[side]
                yield from [Arrival(side, FINISH)] * finish
                continue
            news = prepared.chunk.news
            caught_up = side if news is not None and news.waited is not None else None
            if len(latest := numbers_of(prepared.times.events, np.int64)[-255:]):
                reached[side] = float(np.sort(latest)[len(latest) // 2]) * runtime.sides[side].plan.timing.tick
            yield arrival
