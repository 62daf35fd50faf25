"""A running job that moves its state to disk when it must, and back when it can."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from time import monotonic
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.rows import bytes_of, take_rows
from engine._arrow.types import Array
from engine._kernels.windows.operator import Role
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._run.counts import NOTHING, Counts, Size
from engine._run.intake import Scanned
from engine._run.portable import columns_of
from engine._run.resources import Resources
from engine._run.results import Result, stats_of
from engine._run.runtime import Runtime, State
from engine._run.set_aside import origins
from engine._run.spill.backlog import Backlog
from engine._run.spill.buckets import SectionRows, sections_of
from engine._run.spill.folder import Scratch
from engine._run.stages.contract import Dumps
from engine._run.stages.gathering import Delivery
from engine._run.stages.shard import Output, Shard, too_large
from engine._run.steps import Steps
from engine._run.time import Time


def runtime_for(plan: Plan, resources: Resources, time: Time | None = None, counts: Counts = NOTHING) -> Runtime:
    return (Runtime if resources.spill is None else SpillingRuntime)(plan, resources, time, counts)


def _is_open(windows: pa.RecordBatch) -> NDArray[np.bool_]:
    return np.not_equal(numbers_of(windows["role"], np.int64), Role.REPLACED)


class Pacing:
    """A source that has caught up wants its results now, but may not spend all the time on settling."""

    def __init__(self) -> None:
        self._not_before = 0.0

    def allows(self, work: Scanned) -> bool:
        news = None if work.prepared is None else work.prepared.chunk.news
        return news is not None and news.waited is not None and monotonic() >= self._not_before

    def note(self, began: float) -> None:
        self._not_before = monotonic() + 2 * (monotonic() - began)


class SpillingRuntime(Runtime):
    """While there is a `_backlog` there are no shards, and all but the scan happens as results are collected."""

    is_frugal = True
    _backlog: Backlog | None = None
    _room = 0

    def __init__(self, plan: Plan, resources: Resources, time: Time | None = None, counts: Counts = NOTHING) -> None:
        assert resources.spill is not None
        self._scratch, self._pacing = Scratch(resources.spill.new_path), Pacing()
        super().__init__(plan, resources, time, counts)
        self.time.keep_within(resources.spill_limit)

    def _update_stats(self, status: dict[str, Any], size: Size) -> None:
        self._status, self._size, limit = status, size, self.resources.spill_limit
        self.stats = stats_of(self._counts, size if self._tail is None else size + self._tail.size, status)
        fixed = self.stats.state_bytes - size.state_bytes + (0 if self._tail is None else self._tail.held_bytes)
        self._room = self.resources.room_beside(fixed)
        if fixed > limit:
            causes = {self.time.cause_of_size: status["state_bytes"]}
            chains = [] if self._tail is None else [self._tail]
            raise too_large(Size(self.stats.open_windows, fixed), limit, chains, causes, spills=True)

    @property
    def branches(self) -> int:
        return len(self.shards) or 1

    def apply(self, work: Scanned, branch: int) -> Output:
        return super().apply(work, branch) if self._backlog is None else Output(None, True, size=self._size)

    def lead_up(self, work: Scanned, latest: Sequence[Output]) -> Iterable[Result]:
        return super().lead_up(work, latest) if self._backlog is None else self._put_off(self._backlog, work)

    def _put_off(self, backlog: Backlog, work: Scanned) -> Iterator[Result]:
        rows = None if work.prepared is None else columns_of(work.prepared, None)
        backlog.add(rows, work.steps, partial(self._origins, work), self._room)
        yield super().collect(work, [Output(None, True, size=self._size)])
        if backlog.reached[0] == END or backlog.is_overdue(self._room):
            yield from self.catch_up()
        elif self._pacing.allows(work):
            yield from self.catch_up(counts_too=False)

    def _origins(self, work: Scanned, positions: Int64s) -> list[Array]:
        assert work.prepared is not None
        return origins(self.plan, work, work.prepared.in_chunk(positions))

    def collect(self, work: Scanned, applied: Sequence[Output]) -> Result:
        return super().collect(work, applied) if self._backlog is None else self._result()

    def _result(self, windows: pa.Table | None = None, late: pa.Table | None = None) -> Result:
        plan = self.plan
        self._counts += NOTHING if windows is None else Counts(emitted=windows.num_rows)
        self._update_stats(self._status, self._size)
        windows, late = plan.no_windows if windows is None else windows, plan.no_late if late is None else late
        return Result(windows, late, plan.no_rejected, self.stats)

    def catch_up(self, *, counts_too: bool = True) -> Iterator[Result]:
        backlog, began = self._backlog, monotonic()
        if backlog is None or backlog.is_empty or not (counts_too or backlog.may_have_results):
            return
        steps = backlog.steps_for_tail()
        with closing(backlog.settle(self._room, self.resources.threads)) as settling:
            for windows, late, counts in settling:
                self._counts += counts
                if windows is None or self._tail is None:
                    yield self._result(windows, late)
                else:
                    yield from self._through_tail(Delivery(windows, False), steps)
        self._size = Size(backlog.size.open_windows, 0)
        yield from self._through_tail(Delivery(None, True), steps)
        self._pacing.note(began)
        self.computing_seconds += monotonic() - began

    def _through_tail(self, delivery: Delivery, steps: Steps) -> Iterator[Result]:
        yield from () if self._tail is None else map(self._result, self._tail.results([delivery], steps, in_parts=True))
        yield self._result()

    def wants_split(self) -> bool:
        if (backlog := self._backlog) is None:
            return self._size.state_bytes > self._room or super().wants_split()
        return backlog.has_just_settled and 8 * backlog.buckets.saved_bytes < self._room

    def split(self) -> None:
        if self._backlog is not None:
            self._return(self._backlog)
        elif self._size.state_bytes > self._room:
            self._spill()
        else:
            super().split()

    def _spill(self, more: Iterable[SectionRows] = ()) -> None:
        self._backlog = Backlog(self.plan, self.shards[0].reached, self._scratch, self.resources.spill_limit)
        self._open_windows = 0
        shards = (self.shards.pop(0) for _ in range(len(self.shards)))
        state = chain(chain.from_iterable(map(sections_of, map(Shard.dump, shards))), more)
        self._backlog.buckets.add_state(map(self._counted, state))
        self._update_stats(self._status, Size(self._open_windows, 0))

    def _counted(self, state: SectionRows) -> SectionRows:
        if state[0] == "windows":
            self._open_windows += int(np.count_nonzero(_is_open(state[1])))
        return state

    def _return(self, backlog: Backlog) -> None:
        self._backlog, self.shards = None, [Shard(self.plan, *backlog.reached)]
        self.shards[0].load(backlog.buckets.state(self.shards[0].parts()))
        self._scratch.keep_only(())
        self._update_stats(self._status, self.shards[0].size)

    def each_shard(self) -> Iterator[Shard]:
        if (backlog := self._backlog) is None:
            yield from self.shards
            return
        self.count_all()
        for state in backlog.buckets.state(["windows"])["windows"]:
            shard = Shard(self.plan, *backlog.reached)
            shard.load({"windows": [take_rows(state, int64_array(np.flatnonzero(_is_open(state))))]})
            yield shard

    def dump(self) -> State:
        self.count_all()
        state, backlog = super().dump(), self._backlog
        if backlog is None:
            return state
        return state._replace(stages={**state.stages, **backlog.buckets.state(Shard(self.plan).parts())})

    def load(self, dumps: Dumps) -> None:
        (shard,) = self.shards
        if self._tail is not None:
            self._tail.load(dumps)
        self._update_stats(self._status, shard.size)
        state = sections_of({section: dumps.get(section, ()) for section in shard.parts()})
        for section, rows in state:
            if shard.size.state_bytes + 2 * bytes_of(rows) > self._room and rows.num_rows:
                del shard
                self._spill(chain([(section, rows)], state))
                return
            shard.load({section: [rows]})
        self._update_stats(self._status, shard.size)

    def close(self) -> None:
        super().close()
        self._backlog = None
        self._scratch.keep_only(())
