"""A running job: its time, its shards and its counts, as a program for the driver."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import add
from time import perf_counter
from typing import Any, NamedTuple

from engine import _core
from engine._arrow.rows import join_tables
from engine._plan.plan import Plan
from engine._run.codebooks import Codebooks
from engine._run.counts import NOTHING, Counts, Size
from engine._run.intake import Intake, Move, Scanned
from engine._run.prepare import Prepared
from engine._run.program import Program
from engine._run.repeats import Courses, no_courses
from engine._run.resources import Resources
from engine._run.results import Result, stats_of
from engine._run.set_aside import late_rows, rejected_rows
from engine._run.stages.contract import Chain, Dumps, KeyedRows, joined_losses
from engine._run.stages.gathering import Delivery
from engine._run.stages.shard import Output, Shard, has_tail, joined_dumps, shared_out, too_large
from engine._run.stages.tail import Tail
from engine._run.time import SavedTime, Time
from engine._run.time_by_key import time_of

SPLIT_AT_GROUPS = 1 << 15
"""Routing rows to shards pays once the state has outgrown the cache, or when there are threads to spare."""
_SPLIT_AT_BYTES, _SPLIT_AT_ROWS, _SPARE_THREADS = 4 << 20, 1 << 20, 4


class State(NamedTuple):
    """All that a run must keep in order to go on."""

    time: SavedTime
    counts: Counts
    stages: Dumps
    courses: Courses | None = None


class Runtime(Program[Prepared | Move, Scanned, Output, Result]):
    sees_every_step = is_closed = False

    def __init__(self, plan: Plan, resources: Resources, time: Time | None = None, counts: Counts = NOTHING) -> None:
        self.plan, self.resources, self.time = plan, resources, time or time_of(plan)
        if not self.sees_every_step:
            self.time.leave_out_unseen_steps()
        self.intake = Intake(plan, self.time, counts.rows)
        self.courses = no_courses(plan)
        self.shards = [Shard(plan, self.time.watermark, self.time.clock)]
        self._tail = Tail(plan, self.time.watermark, self.time.clock) if has_tail(plan) else None
        self.reading_seconds = self.computing_seconds = 0.0
        """Wall time, summed over threads. It is for metrics alone: no result may depend on it."""
        self._codebooks, self._counts = Codebooks(plan.job), counts
        self._update_stats(self.time.status(), self.shards[0].size)

    def ready(self, prepared: Prepared) -> Prepared:
        """Do ahead, on any thread, all that needs no state."""
        prepared.given = self.time.given(prepared)
        self._codebooks.add_to(prepared.batch)
        self._route(prepared)
        return prepared

    def _route(self, prepared: Prepared) -> None:
        shards = len(self.shards)
        if shards <= 1:
            prepared.routes = None
        elif prepared.routes is None or len(prepared.routes) != shards:
            prepared.routes = _core.route(prepared.batch, shards)

    @property
    def branches(self) -> int:
        return len(self.shards)

    def scan(self, item: Prepared | Move) -> Scanned:
        began = perf_counter()
        work = self.intake.scan(item)
        if work.prepared is not None:
            self.courses = work.prepared.courses
            self._route(work.prepared)  # The state may have been shared out anew since it was made ready.
        spent = perf_counter() - began
        self.computing_seconds += spent
        return work

    def apply(self, work: Scanned, branch: int) -> Output:
        prepared, began = work.prepared, perf_counter()
        rows = (
            None
            if prepared is None
            else KeyedRows(prepared.batch, prepared.routes[branch] if prepared.routes else None)
        )
        output = self.shards[branch].apply(rows, work.steps)
        spent = perf_counter() - began
        self.computing_seconds += spent
        return output

    def lead_up(self, work: Scanned, latest: Sequence[Output]) -> Iterable[Result]:
        return () if self._tail is None else self._through(self._tail, work, latest)

    def _through(self, tail: Tail, work: Scanned, latest: Sequence[Output]) -> Iterator[Result]:
        deliveries = [Delivery(output.windows, output.last) for output in latest]
        for output in latest:
            output.windows = None
        for windows in tail.results(deliveries, work.steps):
            self._counts += Counts(emitted=windows.num_rows)
            self._update_stats(self._status, self._size)
            yield Result(windows, self.plan.no_late, self.plan.no_rejected, self.stats)

    def collect(self, work: Scanned, applied: Sequence[Output]) -> Result:
        """A batch's rows are counted, and handed back, with the last of its results."""
        plan = self.plan
        tables = [output.windows for output in applied if output.windows is not None]
        windows = join_tables(tables) if tables else plan.no_windows
        if tables:
            self._counts += Counts(emitted=windows.num_rows)
        if not applied[0].last:
            self._update_stats(self._status, self._size)
            return Result(windows, plan.no_late, plan.no_rejected, self.stats)
        losses = joined_losses([output.losses for output in applied])
        self._counts += work.counts + losses.counts
        self._update_stats(work.status, reduce(add, [output.size for output in applied]))
        return Result(windows, late_rows(plan, work, losses.late), rejected_rows(plan, work), self.stats)

    def _update_stats(self, status: dict[str, Any], size: Size) -> None:
        self._status, self._size, limit = status, size, self.resources.memory_limit
        self.stats = stats = stats_of(self._counts, size if self._tail is None else size + self._tail.size, status)
        if limit is not None and stats.state_bytes > limit:
            whole = Size(stats.open_windows, stats.state_bytes)
            raise too_large(whole, limit, self._chains, {self.time.cause_of_size: status["state_bytes"]})

    @property
    def _chains(self) -> list[Chain]:
        return [*self.shards, *filter(None, [self._tail])]

    def rows_in(self, work: Scanned) -> int:
        return self.stats.open_windows if work.prepared is None else work.prepared.batch.rows

    def wants_split(self) -> bool:
        if not self._can_split:
            return False
        busy = self.resources.threads >= _SPARE_THREADS and self.stats.rows >= _SPLIT_AT_ROWS
        large = self.stats.open_windows >= SPLIT_AT_GROUPS or self._size.state_bytes >= _SPLIT_AT_BYTES
        return busy or large

    @property
    def _can_split(self) -> bool:
        return self.resources.threads > 1 and len(self.shards) == 1 and bool(self.plan.keys)

    def split(self) -> None:
        """Share the state among a shard for each thread."""
        (old,) = self.shards
        self.shards = [Shard(self.plan, *old.reached) for _ in range(min(self.resources.threads, _core.KEY_GROUPS))]
        self._share_out(old.dump())

    def _share_out(self, dumps: Dumps) -> None:
        for shard, share in zip(self.shards, shared_out(dumps, self.plan, len(self.shards)), strict=True):
            shard.load(share)

    def catch_up(self, *, counts_too: bool = True) -> Iterator[Result]:
        """What comes of the rows that were put off. Without `counts_too`, only if a window or a late row may."""
        return iter(())

    def count_all(self) -> None:
        """For a caller that has had all the results."""
        for result in self.catch_up():
            assert not result.windows.num_rows and not result.late.num_rows

    def each_shard(self) -> Iterator[Shard]:
        """To look at, one at a time."""
        return iter(self.shards)

    def dump(self) -> State:
        """Nothing may be under way."""
        return State(self.time.dump(), self._counts, joined_dumps(each.dump() for each in self._chains), self.courses)

    def load(self, dumps: Dumps) -> None:
        """Take up the stages' state. Splitting first saves moving a large one."""
        dumps = {section: list(states) for section, states in dumps.items()}
        if self._can_split and sum(len(state) for states in dumps.values() for state in states) >= SPLIT_AT_GROUPS:
            self.split()
        self._share_out(dumps)
        if self._tail is not None:
            self._tail.load(dumps)
        self._update_stats(self._status, reduce(add, [shard.size for shard in self.shards]))

    def close(self) -> None:
        """Let go of the stages' state. Time and the stats can still be read."""
        self.shards, self._tail, self.is_closed = [], None, True
