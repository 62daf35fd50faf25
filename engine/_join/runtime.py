"""A running join: its two sides, its shards and what follows them, as a program for the driver."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.rows import join_tables, row_bytes
from engine._errors import StateError
from engine._join.plan import JoinPlan
from engine._join.results import JoinResult, JoinStats, SideResult, SideStats
from engine._join.shard import HeldRows, JoinShard, Load, Matched, routes_of, shares_of
from engine._join.sides import Cargo, SideRun
from engine._join.store import rows_at
from engine._join.windowing import Windowing
from engine._plan.timing import END, UNSET
from engine._run.counts import EMPTY, Counts
from engine._run.intake import Move, Scanned
from engine._run.prepare import Prepared
from engine._run.program import Program
from engine._run.resources import Resources
from engine._run.results import stats_of
from engine._run.set_aside import late_rows, rejected_rows
from engine._run.stages.contract import LateRows
from engine._spec.joins import LEFT, RIGHT, SIDES, JoinOptions

SPLIT_AT_ROWS = 1 << 17


@dataclass(slots=True)
class Arrival:
    """A batch of one side, or a move of its time."""

    side: int
    item: Prepared | Move
    cargo: Cargo | None = None
    is_admitted: bool = False
    routes: list[NDArray[np.int32]] | None = None

    @property
    def nbytes(self) -> int:
        return self.item.nbytes


class Routed(NamedTuple):
    side: int
    cargo: Cargo
    routes: list[NDArray[np.int32]] | None
    punctual: NDArray[np.bool_] | None

    def load(self, shard: int) -> Load:
        positions = None if self.routes is None else self.routes[shard]
        if self.punctual is not None:
            positions = (
                np.flatnonzero(self.punctual).astype(np.int32)
                if positions is None
                else positions[self.punctual[positions]]
            )
        return Load(self.side, self.cargo, positions)


@dataclass(slots=True)
class JoinWork:
    side: int
    scanned: Scanned
    late: LateRows | None
    watermarks: tuple[int, int] = (UNSET, UNSET)
    """After it, in the join's ticks."""
    rows: list[Routed] = field(default_factory=list)
    loads: dict[int, list[Load]] = field(default_factory=dict)


class JoinRuntime(Program[Arrival, JoinWork, Matched, JoinResult]):
    """Until both sides are settled there is no `plan`, and rows are put by as they are."""

    is_closed = False

    def __init__(self, join: JoinOptions, sides: Sequence[SideRun], resources: Resources, emitted: int = 0) -> None:
        self.join, self.sides, self.resources, self.emitted = join, list(sides), resources, emitted
        self.plan: JoinPlan | None = None
        self.shards: list[JoinShard] = []
        self.windowing: Windowing | None = None
        self.early: list[list[Cargo]] = [[], []]
        self._summaries: Sequence[Matched] = ()
        self._draft: tuple[list[object], JoinPlan] | None = None

    def draft(self, sides: Sequence[SideRun] | None = None) -> JoinPlan:
        """The plan, or else one from what is known so far. Raises if the sides do not go together."""
        if self.plan is not None:
            return self.plan
        sides = sides or self.sides
        known: list[object] = [each for side in sides for each in (side.plan, side.plan.timing.zone, side.has_times)]
        if self._draft is None or self._draft[0] != known:
            self._draft = known, JoinPlan(self.join, sides)
        return self._draft[1]

    def begin(self, windowing: Windowing | None = None) -> JoinPlan:
        """Both sides are settled."""
        self.plan = plan = self.draft()
        self.windowing = windowing or (None if plan.later is None else Windowing(plan, self.resources))
        self._share_out(plan, ((), ()), 1, self.watermarks)
        return plan

    def load(self, held: HeldRows) -> None:
        """Of a saved state."""
        if self.plan is not None:
            self._share_out(self.plan, held, self._most_shards if JoinRuntime.wants_split(self) else 1, self.watermarks)

    @property
    def _most_shards(self) -> int:
        return min(self.resources.threads, _core.KEY_GROUPS)

    def _share_out(self, plan: JoinPlan, held: HeldRows, count: int, watermarks: tuple[int, int]) -> None:
        self.shards = [JoinShard(plan, watermarks) for _ in range(count)]
        for shard, share in zip(self.shards, shares_of(plan, held, count), strict=True):
            shard.load(share)
        self._summaries = [shard.summary() for shard in self.shards]

    @property
    def watermarks(self) -> tuple[int, int]:
        left, right = (self.draft().in_ticks(side.side, side.time.watermark) for side in self.sides)
        return left, right

    def earliest(self, side: int) -> int:
        """Of the rows that wait."""
        return min((shard.earliest(side) for shard in self.shards), default=END)

    def catch_up(self, *, counts_too: bool = True) -> Iterator[JoinResult]:
        """What comes of the rows that were put off."""
        return iter(())

    def held(self) -> HeldRows:
        dumps = [shard.dump() for shard in self.shards]
        return [[batch for dump in dumps for batch in dump[side]] for side in (LEFT, RIGHT)]

    def ready(self, side: SideRun, prepared: Prepared) -> Arrival:
        """Do ahead, on any thread, all that needs no state."""
        prepared.given = side.time.given(prepared)
        arrival = Arrival(side.side, prepared, cargo := side.carriage.cargo(prepared))
        if (plan := self.plan) is not None:
            arrival.cargo, arrival.is_admitted = plan.admitted(side.side, cargo), True
            if (shards := len(self.shards)) > 1:
                arrival.routes = routes_of(plan, arrival.cargo.columns, shards)
        return arrival

    @property
    def branches(self) -> int:
        return max(len(self.shards), 1)

    def scan(self, item: Arrival) -> JoinWork:
        side = self.sides[item.side]
        scanned, late = side.scan(item.item)
        work, cargo, punctual = JoinWork(item.side, scanned, late), item.cargo, None
        if cargo is not None:
            cargo = side.carriage.numbered(cargo, scanned)
            if late is not None:
                punctual = np.ones(len(cargo.times), np.bool_)
                punctual[late.positions] = False
            if item.is_admitted:
                work.rows.append(self._routed(item.side, cargo, item.routes, punctual))
            elif len(kept := np.arange(len(cargo.times)) if punctual is None else np.flatnonzero(punctual)):
                self.early[item.side].append(Cargo(rows_at(cargo.columns, kept), cargo.times[kept]))
        plan = self.plan or (self.begin() if all(each.is_settled for each in self.sides) else None)
        if plan is not None:
            for number, early in enumerate(self.early):
                work.rows += (self._routed(number, plan.admitted(number, each), None, None) for each in early)
                early.clear()
            work.watermarks = self.watermarks
        return work

    def _routed(
        self, side: int, cargo: Cargo, routes: list[NDArray[np.int32]] | None, punctual: NDArray[np.bool_] | None
    ) -> Routed:
        if len(self.shards) <= 1:
            routes = None
        elif len(routes or ()) != len(self.shards):
            routes = routes_of(self.draft(), cargo.columns, len(self.shards))
        return Routed(side, cargo, routes, punctual)

    def apply(self, work: JoinWork, branch: int) -> Matched:
        if not self.shards:
            return Matched(None, True)
        if branch not in work.loads:
            work.loads[branch] = [each.load(branch) for each in work.rows]
        return self.shards[branch].apply(work.loads[branch], work.watermarks)

    def lead_up(self, work: JoinWork, latest: Sequence[Matched]) -> Iterable[JoinResult]:
        return () if self.windowing is None else self._windowed(self.windowing, work.watermarks, latest)

    def _windowed(
        self, windowing: Windowing, watermarks: tuple[int, int], latest: Sequence[Matched]
    ) -> Iterator[JoinResult]:
        for output in latest:
            if output.joined is not None:
                yield from map(self.result, windowing.take(output.joined))
                output.joined = None
        if all(output.last for output in latest):
            earliest = min(output.earliest_left for output in latest)
            for windows in windowing.advance(self.draft().complete_to(*watermarks, earliest)):
                yield self.result(windows)

    def collect(self, work: JoinWork, applied: Sequence[Matched]) -> JoinResult:
        """A batch's rows are counted, and handed back, with the last of its results."""
        tables = [output.joined for output in applied if output.joined is not None]
        joined = join_tables(tables) if tables else None
        if not applied[0].last:
            return self.result(joined)
        side = self.sides[work.side]
        side.counts, side.status = side.counts + work.scanned.counts, work.scanned.status
        self.add_up(applied)
        return self.result(joined, work)

    def add_up(self, summaries: Sequence[Matched]) -> None:
        """Of every shard."""
        self._summaries = summaries
        for number, side in enumerate(self.sides):
            side.unmatched += sum(each.unmatched[number] for each in summaries)
            side.counts += Counts(unassigned=sum(each.unassigned[number] for each in summaries))
        self._check_size()

    def _check_size(self) -> None:
        stats, limit = self.stats, self.resources.memory_limit
        if limit is not None and stats.state_bytes > limit:
            fuller = RIGHT if stats.right.waiting > stats.left.waiting else LEFT
            raise StateError(
                f"The state has grown to {stats.state_bytes:,} bytes, past the memory_limit of {limit:,}. It holds "
                f"{stats.left.waiting:,} left rows and {stats.right.waiting:,} right rows. The {SIDES[fuller]} ones go "
                f"as the {SIDES[1 - fuller]} watermark moves: try bounded(...), idle_after for silent partitions, a "
                "narrower match, or fewer columns in keep; or raise the limit, or set spill (--spill)."
            )

    @property
    def stats(self) -> JoinStats:
        state_bytes = sum(each.state_bytes for each in self._summaries)
        state_bytes += sum((8 + row_bytes(each.columns)) * len(each.times) for side in self.early for each in side)
        sides = []
        for number, side in enumerate(self.sides):
            waiting = sum(each.waiting[number] for each in self._summaries)
            waiting += sum(len(each.times) for each in self.early[number])
            own = vars(stats_of(side.counts, EMPTY, side.status))
            sides.append(SideStats(**own, unmatched=side.unmatched, waiting=waiting))
            state_bytes += own["state_bytes"]
        later = self.windowing
        return JoinStats(
            left=sides[LEFT],
            right=sides[RIGHT],
            emitted=self.emitted,
            open_windows=0 if later is None else later.runtime.stats.open_windows,
            state_bytes=state_bytes + (0 if later is None else later.state_bytes),
        )

    def result(self, table: pa.Table | None = None, work: JoinWork | None = None) -> JoinResult:
        """It counts the table's rows as emitted."""
        plan = self.draft()
        self.emitted += 0 if table is None else table.num_rows
        stats, sides = self.stats, []
        for side, own in zip(self.sides, (stats.left, stats.right), strict=True):
            late, rejected = side.plan.no_late, side.plan.no_rejected
            if work is not None and work.side == side.side:
                late, rejected = late_rows(side.plan, work.scanned, work.late), rejected_rows(side.plan, work.scanned)
            sides.append(SideResult(late, rejected, own))
        name = "joined" if plan.later is None else "windows"
        return JoinResult(name, plan.no_results if table is None else table, sides[LEFT], sides[RIGHT], stats)

    def rows_in(self, work: JoinWork) -> int:
        return sum(len(each.cargo.times) for each in work.rows) or sum(sum(each.waiting) for each in self._summaries)

    def wants_split(self) -> bool:
        can_split = self.resources.threads > 1 and len(self.shards) == 1 and bool(self.join.left.key)
        return can_split and sum(side.counts.rows for side in self.sides) >= SPLIT_AT_ROWS

    def split(self) -> None:
        self._share_out(self.draft(), self.held(), self._most_shards, self.shards[0].watermarks)

    def close(self) -> None:
        """Let go of the rows. The stats can still be read."""
        self.shards, self.is_closed = [], True
        if self.windowing is not None:
            self.windowing.runtime.close()
