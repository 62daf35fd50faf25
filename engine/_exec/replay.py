"""Takes whole logs through an executor. Several logs are read in turns, as `ReadOrder` says."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from time import perf_counter
from typing import Any, Generic, TypeAlias

from engine._errors import changing_state, within_memory
from engine._exec.budget import headroom
from engine._exec.executor import Arrival, Executor, Work
from engine._exec.read_order import ReadOrder
from engine._graph.query import Outcome, Query, RunState
from engine._plan.timing import END
from engine._plan.widening import WiderTypes
from engine._run.counts import EMPTY
from engine._run.driver import caught_up, drive, drive_one, prefetched
from engine._run.intake import FINISH
from engine._run.log import Log
from engine._run.log_state import LogState
from engine._run.outlook import needs_outlook
from engine._run.prepare import Prepared
from engine._run.program import Part, Phase
from engine._run.progress import is_observed, report
from engine._run.reading import Remaining
from engine._run.resources import Resources
from engine._run.steps import NO_STEPS, START
from engine._run.unattended import warn_if_nothing_fires, warn_of_late_rows
from engine._sources.contract import Piece
from engine._sources.kafka.latest import with_fixed_start
from engine._sources.opening import is_followed
from engine._spec.options import Options

Turns: TypeAlias = Generator[tuple[Work, Outcome, Phase], None, None]
Pieces: TypeAlias = Callable[[], Iterator[Piece]]
"""Gives the pieces of a log, and is called once for each pass over it."""
_THREADS_TO_SPARE, _LEAST_BATCH_ROWS = 4, 1 << 10


def open_replay(
    query: Query[Outcome, Any], sources: Sequence[object], resources: Resources
) -> tuple[Generator[Outcome, None, None], bool]:
    """Return the results of whole logs, and whether the sources can be read again.

    A source that cannot be opened fails here, and not at the first result.
    """
    logs = []
    with within_memory(query.memory_advice(resources)), resources.closed_on_failure():
        # Opening one topic waits for its first message, so every start is fixed before that.
        sources = [with_fixed_start(source, None) for source in sources]
        for number, (job, source) in enumerate(zip(query.jobs, sources, strict=True)):
            if is_followed(source) and len(sources) == 1:
                warn_if_nothing_fires(job)
            with query.naming(number):
                logs.append(Log(job, source, resources))
        state = RunState.begin(query, [begun(job, log) for job, log in zip(query.jobs, logs, strict=True)])
        return _results(Executor(state, resources), logs), all(log.source.rereadable for log in logs)


def begun(job: Options, log: Log) -> LogState:
    return LogState.begin(job, None if log.source.schema is None else log.plan)


def _results(executor: Executor[Outcome, Any], logs: Sequence[Log]) -> Generator[Outcome, None, None]:
    query, resources = executor.query, executor.resources
    with (
        closing(resources),
        closing(executor),
        within_memory(query.memory_advice(resources)),
        closing(Replay(executor, logs).read()) as turns,
    ):
        yield from (result for _, result, _ in turns)
    query.warn_of_each_log(executor.stats, warn_of_late_rows)


class _Reader:
    """Reads one log. What it has read ahead stays good while another log's plan widens."""

    def __init__(self, executor: Executor[Any, Any], number: int, log: Log, pieces: Pieces, batch_scale: int) -> None:
        self._executor, self.number, self.log, self._batch_scale = executor, number, log, batch_scale
        self._remaining, self._reading = Remaining(log.source, pieces), ExitStack()
        self._batches: Iterator[Prepared] | None = None
        self._rows_before, self.has_ended = executor.logs[number].intake.rows, False

    def parts(self) -> Iterator[Part[Prepared]]:
        """Begin a pass over the remaining pieces, after a look ahead if the job needs one."""
        state, log, outlook = self._executor.logs[self.number], self.log, None
        state.time.declare(log.known_partitions)
        log.clock_changes, self._rows_before = state.clock_changes, state.intake.rows
        if needs_outlook(log.plan.job):
            outlook = log.look_ahead(self._remaining.pieces())
            state.time.declare(outlook.partitions)
        return log.parts(log.plan, self._remaining.pieces(), outlook, self._batch_rows())

    def _batch_rows(self) -> int | None:
        """A join holds each batch until the other side has caught up, so under a limit a batch must add little."""
        most, budget = self._executor.query.batch_rows, self._executor.pipeline.entry.budget
        if most is None:
            return None
        if budget is None:
            return most * self._batch_scale
        return min(most, max(headroom() // budget.growth(self.number, EMPTY, START, 1, NO_STEPS), _LEAST_BATCH_ROWS))

    def begin(self) -> None:
        """Start to read a batch at a time, unless it is reading already."""
        if self._batches is None:
            threads = self._executor.resources.threads
            helpers = threads // 2 if threads >= _THREADS_TO_SPARE else 1
            batches = prefetched(self.parts(), helpers, self.log.may_read_ahead(self.log.plan))
            self._batches = self._reading.enter_context(batches)

    def next_batch(self) -> Prepared | None:
        assert self._batches is not None
        prepared = next(self._batches, None)
        self.has_ended = prepared is None
        return prepared

    def widened(self, wider: WiderTypes) -> LogState:
        """Stop before the rows that did not fit, and return the log's state under a plan that holds them."""
        self.close()
        state = self._executor.logs[self.number]
        self._remaining.resume_at(wider, state.intake.rows - self._rows_before)
        return state.under(self.log.widen(wider))

    def close(self) -> None:
        self._reading.close()
        self._batches = None


class Replay(Generic[Outcome]):
    def __init__(
        self, executor: Executor[Outcome, Any], logs: Sequence[Log], pieces: Sequence[Pieces] | None = None
    ) -> None:
        """Read all of each log, or only its `pieces`."""
        self._executor, self._fractions = executor, [0.0] * len(logs)
        self._order = ReadOrder(executor.query, logs)
        self._readers = [
            _Reader(
                executor, number, log, log.pieces if pieces is None else pieces[number], self._order.batch_scale(number)
            )
            for number, log in enumerate(logs)
        ]

    def read(self, pause: Callable[[Work], bool] | None = None, *, finish: bool = True) -> Turns[Outcome]:
        """Yield every result, widening the plans where rows need it. With `finish`, each log's time then ends."""
        executor = self._executor
        with ExitStack() as stack:
            for reader in self._readers:
                stack.callback(reader.close)
            while True:
                try:
                    yield from self.read_in_planned_types(pause, finish=finish)
                    break
                except WiderTypes as wider:
                    logs = list(executor.logs)
                    with executor.query.naming(wider.side):
                        logs[wider.side] = self._readers[wider.side].widened(wider)
                    executor.take_over(executor.dump().replanned(logs))
        if finish:
            with changing_state(executor.query.memory_advice(executor.resources)):
                for number in (number for number, log in enumerate(executor.logs) if log.time.watermark != END):
                    yield from drive_one(executor, Arrival(number, FINISH), executor.resources.threads)
            report(1.0, executor.stats, executor)

    def read_in_planned_types(
        self, pause: Callable[[Work], bool] | None = None, *, finish: bool = False
    ) -> Turns[Outcome]:
        """Yield the results of the rows. Raise `WiderTypes` after those of the last rows that fit their plan."""
        executor, (first, *others) = self._executor, self._readers
        parts: Iterator[Part[Arrival]]
        if others:
            for reader in self._readers:
                with executor.query.naming(reader.number):
                    reader.begin()
            parts = (iter([arrival]) for arrival in self._interleaved(finish=finish))
        else:
            parts = map(self._made_ready, first.parts())
        tests = [reader.log.may_read_ahead(reader.log.plan) for reader in self._readers]

        def may_read_ahead() -> bool:
            return all(test() for test in tests)

        def all_turns() -> Turns[Outcome]:
            yield from self._until_text_is_settled(parts, pause)
            yield from drive(executor, parts, executor.resources.threads, may_read_ahead, pause)

        with closing(all_turns()) as turns:
            # The end of time drains the disk in any case, and draining it twice would write and read all the state.
            for work, result, phase in caught_up(turns, executor.catch_up, at_end=bool(others) or not finish):
                self._report(work)
                yield work, result, phase

    def _until_text_is_settled(
        self, parts: Iterator[Part[Arrival]], pause: Callable[[Work], bool] | None
    ) -> Turns[Outcome]:
        """Take a batch at a time while the graph awaits text, since any of them may need a new graph."""
        executor, latest = self._executor, None
        while executor.graph.awaits_text and (part := next(parts, None)) is not None:
            for arrival in part:
                if executor.graph.is_stale:
                    executor.rebalance()
                graph = executor.graph
                if isinstance(arrival.item, Prepared):
                    graph = executor.query.with_text_settled(graph, executor.logs, arrival.log, arrival.item)
                if graph is not executor.graph:
                    if latest is not None:
                        yield from ((latest, result, Phase.MIDWAY) for result in executor.catch_up())
                    executor.take_over(executor.dump().replanned(executor.logs, graph))
                with closing(drive_one(executor, arrival, executor.resources.threads, pause)) as turns:
                    for latest, result, phase in turns:
                        yield latest, result, phase

    def _report(self, work: Work) -> None:
        if not is_observed():
            return
        prepared, lag = work.scanned.prepared, Counter[int]()
        for reader in self._readers:
            lag.update(reader.log.source.lag)
        if prepared is not None and prepared.fraction is None:
            report(None, self._executor.stats, self._executor, lag)
        else:
            self._fractions[work.log] = 1.0 if prepared is None else prepared.fraction or 0.0
            report(sum(self._fractions) / len(self._fractions), self._executor.stats, self._executor, lag)

    def _made_ready(self, part: Part[Prepared]) -> Part[Arrival]:
        began, executor = perf_counter(), self._executor
        for prepared in part:
            arrival = executor.ready(0, prepared)
            spent = perf_counter() - began
            executor.reading_seconds += spent
            yield arrival
            began = perf_counter()

    def _interleaved(self, *, finish: bool) -> Iterator[Arrival]:
        """Yield a batch at a time from the log whose turn it is. A followed log that has caught up gives way."""
        executor, query, idle = self._executor, self._executor.query, None
        while unread := [reader for reader in self._readers if not reader.has_ended]:
            reader = min(unread, key=lambda each: (each is idle, self._order.position(each.number)))
            began = perf_counter()
            with query.naming(reader.number):
                prepared = reader.next_batch()
                arrival = (
                    Arrival(reader.number, FINISH) if prepared is None else executor.ready(reader.number, prepared)
                )
            if prepared is not None:
                self._order.note(reader.number, prepared)
            executor.reading_seconds += perf_counter() - began
            news = None if prepared is None else prepared.chunk.news
            idle = reader if news is not None and news.waited is not None else None
            if prepared is not None or finish:
                yield arrival
