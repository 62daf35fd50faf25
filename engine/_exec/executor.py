"""Runs a query: takes the logs' batches through time and through the graph, and keeps the counts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from time import monotonic, perf_counter
from typing import Any, Generic, Protocol, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.rows import join_tables
from engine._errors import InputError
from engine._exec.backends import Backend, LocalBackend
from engine._exec.budget import Budget, headroom
from engine._exec.combining import Combining
from engine._exec.disk.backlog import Backlog, Drained
from engine._exec.pipeline import Pipeline
from engine._exec.shard import Output, Shard, taking_rows, too_large
from engine._graph.contract import KeyedRows, LateRows, Losses, Message, late_among
from engine._graph.edge import Inlet
from engine._graph.query import Account, Outcome, Query, RunState, SetAside
from engine._graph.segment import Segment
from engine._kernels.joins.matchers import without_late
from engine._plan.timing import END
from engine._run.counts import NOTHING, Size
from engine._run.driver import drive_scanned
from engine._run.intake import Move, Scanned
from engine._run.log_state import LogState, has_grown
from engine._run.prepare import Prepared
from engine._run.program import Program
from engine._run.resources import Resources
from engine._run.set_aside import late_rows, rejected_rows
from engine._run.steps import Moment, Steps, moment_after
from engine._run.time import Time


@dataclass(slots=True)
class Arrival:
    """A batch of one log, or a move of its time."""

    log: int
    item: Prepared | Move
    edge: Inlet | None = None
    """The edge that has made `rows`. The graph may have been made anew since."""
    rows: KeyedRows | None = None
    routes: list[NDArray[np.int32]] | None = None
    """The positions of each shard's rows."""
    combined: KeyedRows | None = None
    """The same rows with most of them combined, to be used if the scan confirms that. `routes` are then for these."""

    @classmethod
    def of(cls, log: int, time: Time, edge: Inlet, prepared: Prepared) -> Self:
        prepared.given = time.given(prepared)
        return cls(log, prepared, edge, edge.rows_of(prepared))

    @property
    def nbytes(self) -> int:
        return self.item.nbytes


@dataclass(slots=True)
class Work:
    """An arrival that has been scanned."""

    log: int
    scanned: Scanned
    steps: Steps
    rows: KeyedRows | None = None
    routes: list[NDArray[np.int32]] | None = None
    late: LateRows | None = None
    """The rows that the edge has set aside."""
    reached: Sequence[Moment] = ()
    """Where all the logs stand after this arrival, if later segments need that."""
    may_not_fit: bool = False
    """Whether it may outgrow the room, so that the caller's thread takes it to the shards in pieces."""
    holds_up_scans: bool = False


class Observer(Protocol):
    """Watches a run, as the doctor does. An observer gets the late rows, so the results have none."""

    def before_scan(self, prepared: Prepared) -> None: ...

    def after_scan(self, scanned: Scanned) -> Steps:
        """Return the steps that the operators are to see."""

    def keeps_state(self, shard: Shard, size: Size, shards: int) -> bool:
        """Whether a shard that has taken a batch keeps its state. Otherwise it starts afresh."""

    def collected(self, scanned: Scanned, result: Any, late: LateRows | None, *, is_last: bool) -> None: ...


class Executor(Program[Arrival, Work, Output, Outcome], Generic[Outcome, Account]):
    """The program that the driver drives. Its branches are the shards of the graph's first segment."""

    is_closed = False
    stats: Account

    def __init__(
        self,
        state: RunState,
        resources: Resources,
        *,
        entry: Callable[[Segment], Backend] | None = None,
        observer: Observer | None = None,
    ) -> None:
        """`entry` makes the backend of the first segment, if that is not in this process."""
        self.query: Query[Outcome, Account] = state.query
        self.resources, self._observer, self.emitted = resources, observer, state.emitted
        self.is_frugal = resources.spill is not None
        self.reading_seconds = self.computing_seconds = 0.0
        """Wall time, summed over threads. It is for metrics alone: no result may depend on it."""
        self._no_drain_before = 0.0
        state = state.replanned(state.logs)
        self._install(state, Pipeline(state, resources, entry and entry(state.graph.segments[0])))

    def _install(self, state: RunState, pipeline: Pipeline) -> None:
        self.logs, self.graph, self.pipeline = pipeline.logs, state.graph, pipeline
        self._entry: LocalBackend = pipeline.entry  # type: ignore[assignment]  # Nothing drives another kind.
        for log in self.logs:
            if self._observer is None and pipeline.entry.segment.allows_coarse_steps:
                log.time.leave_out_unseen_steps()
            if self.resources.spill is not None:
                log.time.keep_within(self.resources.spill_limit)
        self._combining: Combining | None = None
        # Combined rows add their state all at once, which a budget cannot cut and an observer must not see.
        if self._observer is None and self.resources.memory_limit is None and len(self.logs) == 1:
            self._combining = Combining.of(pipeline.entry.segment, 0, self.resources.threads)
        self.update_stats()

    def take_over(self, state: RunState) -> None:
        """Go on from another state of the same run. If that cannot be loaded, the executor stays as it was."""
        earlier, pipeline = self.pipeline, Pipeline(state, self.resources)
        earlier.close()
        self._install(state, pipeline)

    def dump(self, *, with_tables: bool = True) -> RunState:
        """Return the state of the run. Nothing may be under way, and the caller must have had all the results."""
        if with_tables:
            self._count_deferred_rows()
        return RunState(self.query, self.logs, self.graph, self.pipeline.dump() if with_tables else {}, self.emitted)

    def _count_deferred_rows(self) -> None:
        for drained in self.pipeline.catch_up(counts_too=True):
            assert drained.rows is None and drained.late is None
            self._result_of(drained)

    def operators(self, table: str) -> Iterator[Any]:
        """Yield operators to look at, one at a time, that together hold one table."""
        backend = next(each for each in (self._entry, *self.pipeline.later) if table in each.segment.owners)
        if backend.backlog is not None:
            self._count_deferred_rows()
        return backend.operators(self.graph.owners[table])

    def ready(self, log: int, prepared: Prepared) -> Arrival:
        """Do the work on a batch that needs no state. Any thread may call this ahead of the scan."""
        if log in self.graph.awaits_text:  # These rows may need another graph, so the scan takes them to the edge.
            prepared.given = self.logs[log].time.given(prepared)
            return Arrival(log, prepared)
        arrival = Arrival.of(log, self.logs[log].time, self.graph.edges[log], prepared)
        assert arrival.rows is not None
        if self._combining is not None:
            arrival.combined = self._combining.before_scan(self.logs[log].time, prepared, arrival.rows)
        if (shards := len(self._entry.shards)) > 1:
            rows = arrival.combined or arrival.rows
            arrival.routes = _core.route(rows.batch, shards, rows.positions)
        return arrival

    @property
    def branches(self) -> int:
        return len(self._entry.shards) or 1

    def scan(self, item: Arrival) -> Work:
        began, log = perf_counter(), self.logs[item.log]
        before = None if self._entry.budget is None else log.reached
        if isinstance(item.item, Move):
            scanned = log.intake.scan(item.item)
            work = Work(item.log, scanned, self.pipeline.with_final_clock(self._entry.segment, scanned.steps))
        else:
            try:
                work = self._scan_rows(log, item, item.item)
            except InputError:
                with self.query.naming(item.log):
                    raise
        # The first batch often shows that the state should be split, and all that is scanned by then has one shard.
        work.holds_up_scans = work.scanned.first_row == 0
        if self.pipeline.later:
            work.reached = [each.reached for each in self.logs]
        if before is not None and (budget := self._entry.budget) is not None and self._entry.backlog is None:
            self._charge(work, budget, before)
        spent = perf_counter() - began
        self.computing_seconds += spent
        return work

    def _charge(self, work: Work, budget: Budget, before: Moment) -> None:
        """The size leaves out work that is under way. With spill, that work must therefore add little.

        Without spill, the shards' own checks stop it in time.
        """
        size, rows = self._entry.size, 0 if work.rows is None else work.rows.count_of_rows
        budget.note(work.log, work.rows)
        growth = budget.growth(work.log, size, before, rows, work.steps)
        free = max(self.pipeline.room - size.state_bytes, 0)
        work.may_not_fit = growth > free + headroom()
        adds_much = budget.depends_on_state or growth > max(free // 4, headroom())
        work.holds_up_scans = work.may_not_fit or (self.is_frugal and adds_much)

    def holds_up_scans(self, work: Work) -> bool:
        return work.holds_up_scans

    def _scan_rows(self, log: LogState, arrival: Arrival, prepared: Prepared) -> Work:
        edge, watermark, observer = self.graph.edges[arrival.log], log.time.watermark, self._observer
        if watermark == END and (name := self.query.log_names[arrival.log]):
            raise has_grown(name)
        rows, routes, combined = arrival.rows, arrival.routes, arrival.combined
        if rows is None or arrival.edge is not edge:
            rows, routes, combined = edge.rows_of(prepared), None, None
        if observer is not None:
            observer.before_scan(prepared)
        scanned = log.intake.scan(prepared)
        log.clock_changes = prepared.clock_changes
        if combined is not None and self._combining is not None and self._combining.confirm(prepared, combined):
            rows = combined
        elif combined is not None:
            routes = None
        rows, late = edge.admit(rows, scanned, watermark)
        if (shards := len(self._entry.shards)) <= 1:
            routes = None
        elif routes is None or len(routes) != shards:  # The state has been shared out since the batch was made ready.
            routes = _core.route(rows.batch, shards, rows.positions)
        if routes is not None and late is not None:
            routes = [without_late(route, late.positions) for route in routes]
        steps = scanned.steps if observer is None else observer.after_scan(scanned)
        return Work(arrival.log, scanned, steps, rows, routes, late)

    def apply(self, work: Work, branch: int) -> Output:
        entry, rows, began = self._entry, work.rows, perf_counter()
        if entry.backlog is not None or work.may_not_fit:
            return Output(None, True, size=entry.size)
        if rows is not None and work.routes is not None:
            rows = KeyedRows(rows.batch.for_shard(branch, len(work.routes)), work.routes[branch], rows.columns)
        shard = entry.shards[branch]
        output = shard.apply(work.log, rows, work.steps)
        if self._observer is not None and not self._observer.keeps_state(shard, output.size, len(entry.shards)):
            entry.shards[branch] = Shard(entry.segment, shard.reached)
        spent = perf_counter() - began
        self.computing_seconds += spent
        return output

    def lead_up(self, work: Work, latest: Sequence[Output]) -> Iterable[Outcome]:
        if work.may_not_fit:
            return self._in_pieces(work)
        if self._entry.backlog is not None:
            return self._deferred(work, self._entry.backlog)
        return self._forwarded(work, latest) if self.pipeline.later else ()

    def _in_pieces(self, work: Work) -> Iterator[Outcome]:
        """Take each piece through the graph as a batch of its own. The first accounts for the rows of all."""
        entry, scanned, late = self._entry, work.scanned, work.late
        reached = entry.shards[0].reached
        for message in entry.pieces(work.log, Message(work.rows, work.steps), self.pipeline.room):
            rows, routes = message.rows, work.routes
            if routes is not None and rows is not None and rows.positions is not None:
                routes = [route[np.isin(route, rows.positions, kind="table")] for route in routes]
            reached[work.log] = moment_after(message.steps, reached[work.log])
            piece = Work(work.log, scanned, message.steps, rows, routes, late, reached)
            yield from (result for _, result, _ in drive_scanned(self, piece))
            scanned, late = replace(scanned, counts=NOTHING), None

    def _forwarded(self, work: Work, latest: Sequence[Output]) -> Iterator[Outcome]:
        yield from self.results_of(taking_rows(latest), work.steps, work.reached)
        if self.is_frugal and all(output.last for output in latest):
            yield from self._catch_up_with_source(work)

    def results_of(
        self, outputs: Sequence[Output], steps: Steps, reached: Sequence[Moment], *, in_parts: bool = False
    ) -> Iterator[Outcome]:
        """Take the latest output of each shard of the first segment through the later ones."""
        return map(self._result, self.pipeline.forward(0, outputs, steps, reached, in_parts=in_parts))

    def _deferred(self, work: Work, backlog: Backlog) -> Iterator[Outcome]:
        describe = partial(late_rows, self.logs[work.log].plan, work.scanned)
        backlog.add(work.log, work.rows, work.steps, describe, self.pipeline.room)
        yield self._result_with_counts(work, None, ())
        if backlog.is_overdue(self.pipeline.room):
            yield from self._timed(self.pipeline.drain(0, self._entry))
        yield from self._catch_up_with_source(work)

    def _catch_up_with_source(self, work: Work) -> Iterator[Outcome]:
        """Drain the deferred rows while the source is idle, but for at most a third of the run's time."""
        news = None if work.scanned.prepared is None else work.scanned.prepared.chunk.news
        if news is not None and news.waited is not None and monotonic() >= self._no_drain_before:
            yield from self.catch_up(counts_too=False)

    def catch_up(self, *, counts_too: bool = True) -> Iterator[Outcome]:
        """Yield what comes of the rows that wait. Without `counts_too`, only if that may be a result or a late row."""
        return self._timed(self.pipeline.catch_up(counts_too=counts_too)) if self.is_frugal else iter(())

    def _timed(self, draining: Iterator[Drained]) -> Iterator[Outcome]:
        began = monotonic()
        yield from map(self._result_of, draining)
        spent = monotonic() - began
        self._no_drain_before = monotonic() + 2 * spent
        self.computing_seconds += spent

    def _result_of(self, drained: Drained) -> Outcome:
        self._count(drained.losses)
        if drained.late is None:
            return self._result(drained.rows)
        log, late = drained.late
        return self._result(drained.rows, SetAside(log, late, self.logs[log].plan.no_rejected))

    def collect(self, work: Work, applied: Sequence[Output]) -> Outcome:
        """Count a batch's rows, and return the last of its results with its late and rejected rows."""
        if self._entry.backlog is not None or work.may_not_fit:
            return self._result(None)
        output = applied[0] if len(applied) == 1 else _of_all_shards(applied)
        if output.last:
            self._entry.size = output.size
            result = self._result_with_counts(work, output.rows, output.losses)
        else:
            result = self._result(output.rows)
        if self._observer is not None:
            self._observer.collected(work.scanned, result, late_among(output.losses), is_last=output.last)
        return result

    def _result_with_counts(self, work: Work, rows: pa.Table | None, losses: Sequence[Losses]) -> Outcome:
        log, scanned, late = self.logs[work.log], work.scanned, work.late
        log.counts, log.status = log.counts + scanned.counts, scanned.status
        if losses:
            self._count(losses)
            late = late or (late_among(losses) if self._observer is None else None)
        if late is None and not scanned.counts.rejected:
            return self._result(rows)
        rejected = rejected_rows(log.plan, scanned) if scanned.counts.rejected else log.plan.no_rejected
        return self._result(rows, SetAside(work.log, late_rows(log.plan, scanned, late), rejected))

    def _count(self, losses: Iterable[Losses]) -> None:
        for each in losses:
            self.logs[each.log].counts += each.counts

    def _result(self, rows: pa.Table | None, set_aside: SetAside | None = None) -> Outcome:
        if rows is not None:
            self.emitted += rows.num_rows
        self.update_stats()
        return self.query.result(self.graph, rows, set_aside, self.stats)

    def update_stats(self) -> None:
        """Work out the stats, and then enforce the memory limit."""
        pipeline, limit = self.pipeline, self.resources.memory_limit
        self.stats = self.query.stats(self.logs, size := pipeline.size, self.emitted)
        if limit is None:
            return
        used = sum(log.status["state_bytes"] for log in self.logs)
        if spills := self.resources.spill is not None:
            used, limit = pipeline.share_room(used), self.resources.spill_limit
        else:
            used += size.state_bytes
        if used > limit:
            causes = pipeline.causes_of_size(only_fixed=spills)
            causes.update({log.time.cause_of_size: log.status["state_bytes"] for log in self.logs})
            raise too_large(used, limit, causes, spills=spills)

    def rows_in(self, work: Work) -> int:
        size = self._entry.size
        return size.open_windows + sum(size.waiting) if work.rows is None else work.rows.batch.rows

    def _load_on_shards(self) -> tuple[int, int]:
        """Return the work that the shards have had, in rows, and the most shards that could pay."""
        rows = self.logs[0].counts.rows if len(self.logs) == 1 else sum(log.counts.rows for log in self.logs)
        return (rows, _core.KEY_GROUPS) if self._combining is None else self._combining.load_left(rows, self.emitted)

    def wants_rebalance(self) -> bool:
        return self._entry.wants_rebalance(self.pipeline.room, *self._load_on_shards()) or self.graph.is_stale

    def rebalance(self) -> None:
        if self.graph.is_stale:
            self.take_over(self.dump().replanned(self.logs))
        else:
            self._entry.rebalance(self.pipeline.room, self._load_on_shards()[1])
            self.update_stats()

    def close(self) -> None:
        """Let go of the operators' state. Time and the stats can still be read."""
        self.pipeline.close()
        self.is_closed = True


def _of_all_shards(outputs: Sequence[Output]) -> Output:
    """Put the shards' outputs together. The driver offers either the last of every shard or the last of none."""
    tables = [output.rows for output in outputs if output.rows is not None]
    losses = [each for output in outputs for each in output.losses]
    size = reduce(add, [output.size for output in outputs])
    return Output(join_tables(tables) if tables else None, outputs[0].last, losses=losses, size=size)
