"""Carries out a call of `Join.write` on a pool of machines.

Each side's bundles are surveyed side by side, and one fold for each side scans their times. So the task that reads a
bundle knows its true watermark, and sets the late rows aside itself. The rest go to the owners of their keys, whose
state rests in files between rounds.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from engine._errors import InputError
from engine._join.backlog import JoinBacklog, Watermarks, added_up, by_section
from engine._join.plan import JoinPlan
from engine._join.replay import lead_of
from engine._join.results import JoinStats
from engine._join.shard import JoinShard, Load, Matched, routes_of
from engine._join.sides import Cargo, SideRun, on_side, reading_job
from engine._join.snapshot import JoinState
from engine._join.store import rows_at
from engine._join.widening import widened_join, widened_side
from engine._join.windowing import Windowing
from engine._join.write import JoinCall
from engine._plan.timing import END
from engine._plan.widening import WiderTypes
from engine._ray import rounds
from engine._ray.blueprint import Blueprint
from engine._ray.bundles import Bundle, bundles_of
from engine._ray.pool import Pool, Ref
from engine._ray.prefix import BundleStart, fold, survey
from engine._ray.retries import until_types_hold
from engine._ray.rounds import MOST_OWNERS, look_ahead
from engine._ray.staging import Allowance, Staging, discard, saved_batches
from engine._ray.write import cluster_for, files_for_ray
from engine._run.counts import NOTHING, Counts
from engine._run.intake import FINISH
from engine._run.outlook import Stops, changed_input
from engine._run.program import Phase
from engine._run.progress import report
from engine._run.resources import Resources
from engine._run.results import Stats
from engine._run.set_aside import late_rows, rejected_rows
from engine._run.spill.buckets import Bucket, state_in
from engine._run.time import Time
from engine._sources.files.source import FileSource
from engine._spec.joins import LEFT, RIGHT, SIDES, JoinOptions
from engine._write.call import Request
from engine._write.checkpoints import carry_out
from engine._write.tables import Staged


def write_join_on_ray(
    join: JoinOptions,
    sources: Sequence[object],
    request: Request,
    resources: Resources,
    address: object,
    *,
    every_core: bool,
) -> JoinStats:
    files = [files_for_ray(reading_job(join, side), source, address) for side, source in enumerate(sources)]

    def attempt(widenings: Sequence[WiderTypes]) -> JoinStats:
        with JoinCall(join, files, request, resources) as call:
            if call.is_done:
                return call.idle_stats()
            _widen_again(call, widenings)
            with cluster_for(call, address, every_core=every_core) as cluster:
                return carry_out(call, _RayJoinWriter(cluster, call))

    return until_types_hold(attempt)


def _widen_again(call: JoinCall, widenings: Sequence[WiderTypes]) -> None:
    """Bring the call's state to the types that earlier attempts have asked for."""
    if not widenings:
        return
    sides = []
    for run, each in zip(call.state.runtime.sides, call.inputs, strict=True):
        plan = each.log.widen_again(wider for wider in widenings if wider.side == run.side)
        sides.append(run if plan is run.plan or not run.typed else widened_side(run, plan))
    call.state = JoinState(*widened_join(call.state.runtime, sides, call.state.held))


@dataclass(frozen=True)
class _JoinBlueprint:
    """A join's plan in a form that travels."""

    join: JoinOptions
    sides: list[tuple[Blueprint, bool]]

    @classmethod
    def of(cls, join: JoinOptions, sides: Sequence[SideRun]) -> Self:
        # The blueprints hold the lookups' tables, whose sources may not travel.
        left, right = (getattr(join, SIDES[each.side]).replace(lookup=each.plan.job.lookup) for each in sides)
        return cls(
            join.replace(left=left, right=right), [(Blueprint.of(each.plan), each.guesses_types) for each in sides]
        )

    def runs(self) -> list[SideRun]:
        plans = [(blueprint.plan(), guesses) for blueprint, guesses in self.sides]
        return [SideRun(self.join, side, plan, Time(plan), True, guesses) for side, (plan, guesses) in enumerate(plans)]


class _Shipment(NamedTuple):
    """What an owner is sent of one bundle, a batch at a time: rows, and that side's watermark after them."""

    side: int
    batches: list[tuple[Cargo, int]]


class _Dispatched(NamedTuple):
    counts: Counts
    files: dict[str, int]
    size: int
    staged: Staged


class _Owned(NamedTuple):
    summary: Matched
    emitted: int
    staged: Staged
    state: Sequence[Bucket]
    for_windows: Path | None


def _dispatch(
    blueprint: _JoinBlueprint,
    staging: Staging,
    owners: int,
    side: int,
    bundle: Bundle,
    stops: Stops | None,
    start: BundleStart,
) -> list[_Dispatched | _Shipment]:
    runs = blueprint.runs()
    plan, run = JoinPlan(blueprint.join, runs), runs[side]
    run = replace(run, time=Time(run.plan).load(start.time), counts=Counts(rows=start.rows))
    run.intake.file_start = start.file_start
    shipments, files, counts = [_Shipment(side, []) for _ in range(owners)], Counter[str](), NOTHING
    with on_side(side), staging.writer() as writer:
        for prepared in bundle.batches(run.plan, stops):
            prepared.given = run.time.given(prepared)
            scanned, late = run.scan(prepared)
            columns, times = run.carriage.numbered(plan.admitted(side, run.carriage.cargo(prepared)), scanned)
            for shipment, route in zip(shipments, routes_of(plan, columns, owners), strict=True):
                picks = (route if late is None else route[~np.isin(route, late.positions)]).astype(np.int64)
                shipment.batches.append(
                    (Cargo(rows_at(columns, picks), times[picks]), plan.in_ticks(side, run.time.watermark))
                )
            writer.add_table(f"{SIDES[side]}_late", late_rows(run.plan, scanned, late))
            writer.add_table(f"{SIDES[side]}_rejected", rejected_rows(run.plan, scanned))
            files[str(prepared.chunk.file)] += scanned.counts.rows
            counts += scanned.counts
        return [_Dispatched(counts, files, sum(piece.size for piece in bundle.pieces), writer.take()), *shipments]


def _own(
    blueprint: _JoinBlueprint,
    staging: Staging,
    allowance: Allowance,
    state: Sequence[Bucket],
    before: Watermarks,
    after: Watermarks,
    *shipments: _Shipment,
) -> _Owned:
    plan, emitted, summary = JoinPlan(blueprint.join, blueprint.runs()), 0, Matched(None, True)

    def turns() -> Iterator[tuple[list[Load], Watermarks]]:
        left, right = before
        for side, batches in shipments:
            for cargo, watermark in batches:
                left, right = (watermark, right) if side == LEFT else (left, watermark)
                yield [Load(side, cargo, None)], (left, right)
        yield [], after

    def in_memory() -> Iterator[pa.Table | None]:
        nonlocal state, summary
        shard = JoinShard(plan, before)
        shard.load(list(state_in(state, SIDES).values()))
        for loads, watermarks in turns():
            while not (output := shard.apply(loads, watermarks)).last:
                yield output.joined
            yield output.joined
            summary = added_up(summary, Matched(None, True, output.unmatched, output.unassigned))
        state = [staging.store(by_section(shard.dump()))]
        summary = added_up(summary, shard.summary())

    def on_disk(limit: int, room: int) -> Iterator[pa.Table | None]:
        nonlocal state, summary
        backlog = JoinBacklog(plan, before, staging.scratch, limit, state)
        for loads, watermarks in turns():
            backlog.add(loads, watermarks, room)
        yield from backlog.settle(room, 1)
        state, summary = backlog.buckets.all, backlog.summary or summary

    with staging.writer() as writer:
        given = in_memory() if allowance.room is None else on_disk(allowance.limit or 0, allowance.room)
        tables = (table for table in given if table is not None)
        for table in tables if plan.later is None else ():
            writer.add_table("joined", table)
            emitted += table.num_rows
        for_windows = staging.save(batch for table in tables for batch in table.to_batches())
        return _Owned(summary, emitted, writer.take(), state, for_windows)


class _Surveyed:
    """One side's bundles, each with the point just before it. A few are surveyed ahead."""

    def __init__(self, pool: Pool, run: SideRun, bundles: Callable[[], Iterator[Ref]]) -> None:
        self._pool, self._blueprint = pool, pool.put(Blueprint.of(run.plan))
        stops = look_ahead(pool, self._blueprint, run.time, run.plan, bundles)
        self._todo = zip(bundles(), stops, strict=False)
        self.start = BundleStart(run.time.dump(), run.time.watermark, run.intake.rows, run.intake.file_start)
        self._ahead: deque[tuple[Ref, Stops | None, Ref]] = deque()

    def has_more(self) -> bool:
        for bundle, stops in islice(self._todo, self._pool.cores - len(self._ahead)):
            self._ahead.append((bundle, stops, self._pool.submit(survey, self._blueprint, bundle, stops, True)))
        return bool(self._ahead)

    def take(self) -> tuple[Ref, Stops | None, BundleStart]:
        (bundle, stops, summary), before = self._ahead.popleft(), self.start
        self.start = self._pool.get(self._pool.submit(fold, self._blueprint, before, summary))[-1]
        return bundle, stops, before


class _RayJoinWriter:
    """The runtime holds the sides, the counts and `then`. Its own shard stays empty."""

    def __init__(self, pool: Pool, call: JoinCall) -> None:
        self._pool, self._call, self._runtime = pool, call, call.state.runtime
        self._staging, self._staged = Staging(call.folder.staging), defaultdict[str, list[Path]](list)
        runtime = self._runtime
        if runtime.plan is None and not (call.request.finish or all(side.is_settled for side in runtime.sides)):
            raise InputError(
                "On Ray, both sides need a row with a time. Wait for one, or run this call in one process."
            )
        self._plan = plan = runtime.plan or runtime.begin()
        self._blueprint = pool.put(_JoinBlueprint.of(runtime.join, runtime.sides))
        owners = min(pool.cores, MOST_OWNERS) if plan.keys else 1
        self._early = [(side, plan.admitted(side, cargo)) for side, some in enumerate(runtime.early) for cargo in some]
        runtime.early = [[], []]
        self._allowance, buckets = (
            Allowance.of(call.resources, owners),
            [self._staging.store(()) for _ in range(owners)],
        )
        for name, rows in by_section(call.state.held):
            for bucket, route in zip(buckets, routes_of(plan, rows, owners), strict=True):
                self._staging.store([(name, rows_at(rows, route.astype(np.int64)))], bucket)
        self._states: list[Sequence[Bucket]] = [[bucket] for bucket in buckets]
        call.state = call.state._replace(held=[[], []])

    @property
    def stats(self) -> JoinStats:
        return self._runtime.stats

    def run(self, is_due: Callable[[int], bool]) -> Generator[Phase, None, None]:
        pool, call, runtime, size = self._pool, self._call, self._runtime, 0
        rows = max(min(rounds.BUNDLE_ROWS, (call.request.checkpoint_every or END) // pool.cores), 1)
        sides = []
        for run, each in zip(runtime.sides, call.inputs, strict=True):
            assert isinstance(each.log.source, FileSource)
            with on_side(run.side):
                sides.append(_Surveyed(pool, run, partial(bundles_of, pool, each.log.source, each.rows_to_skip, rows)))
        whole = sum(each.log.source.size or 0 for each in call.inputs)
        while True:
            size += self._round(sides)
            last = not any(side.has_more() for side in sides)
            report(1.0 if last or not whole else min(size / whole, 1), Stats(rows=self.stats.rows))
            yield Phase.PAUSED if not last and is_due(self.stats.rows) else Phase.DONE
            if last:
                return

    def _round(self, sides: Sequence[_Surveyed]) -> int:
        """Gives its share of the size of the logs."""
        pool, runtime, owners = self._pool, self._runtime, len(self._states)
        before, sent = runtime.watermarks, list[tuple[int, list[Ref]]]()

        def reached(side: int) -> int:
            highest = sides[side].start.time.numbers["highest_time"] * runtime.sides[side].plan.timing.tick
            return highest - side * lead_of(runtime.join)

        while len(sent) < 2 * pool.cores and (unread := [side for side in (LEFT, RIGHT) if sides[side].has_more()]):
            side = min(unread, key=reached)
            if runtime.sides[side].time.watermark == END:
                raise runtime.sides[side].has_grown()
            with on_side(side):
                arguments = self._blueprint, self._staging, owners, side, *sides[side].take()
            sent.append((side, pool.scatter(owners + 1, _dispatch, *arguments)))
        for run, surveyed in zip(runtime.sides, sides, strict=True):
            ended = run.time.watermark == END or (self._call.request.finish and not surveyed.has_more())
            run.time = Time(run.plan).load(surveyed.start.time)
            if ended:
                run.time.advance_watermark(FINISH.ticks)
            run.status = run.time.status()
        early, self._early = (
            [(side, cargo, routes_of(self._plan, cargo.columns, owners)) for side, cargo in self._early],
            [],
        )
        refs = []
        for owner, state in enumerate(self._states):
            picks = [(side, cargo, routes[owner].astype(np.int64)) for side, cargo, routes in early]
            first = [
                _Shipment(side, [(Cargo(rows_at(cargo.columns, at), cargo.times[at]), before[side])])
                for side, cargo, at in picks
            ]
            shipments = *first, *(each[1 + owner] for _, each in sent)
            settings = self._blueprint, self._staging, self._allowance
            refs.append(pool.spread(_own, *settings, state, before, runtime.watermarks, *shipments))
        # In order, so that an error names the first bad row of its log.
        receipts = [(side, pool.get(each[0])) for side, each in sent]
        self._add_up(receipts, [pool.get(ref) for ref in refs])
        if any(run.counts.rows != surveyed.start.rows for run, surveyed in zip(runtime.sides, sides, strict=True)):
            raise changed_input()
        return sum(receipt.size for _, receipt in receipts)

    def _add_up(self, receipts: Sequence[tuple[int, _Dispatched]], answers: Sequence[_Owned]) -> None:
        runtime, staged = self._runtime, [each.staged for each in answers]
        for side, receipt in receipts:
            runtime.sides[side].counts += receipt.counts
            staged.append(receipt.staged)
            if (cursor := self._call.inputs[side].cursor) is not None:
                for file, rows in receipt.files.items():
                    cursor.advance(file, rows)
        earlier, self._states = self._buckets, [each.state for each in answers]
        discard(earlier, self._buckets)
        runtime.emitted += sum(each.emitted for each in answers)
        if (windowing := runtime.windowing) is not None:
            with self._staging.writer() as writer:
                for windows in self._windows(windowing, answers):
                    writer.add_table("windows", windows)
                    runtime.emitted += windows.num_rows
                staged.append(writer.take())
        for table, paths in (item for each in staged for item in each.items()):
            self._staged[table] += paths
        runtime.add_up([each.summary for each in answers])

    def _windows(self, windowing: Windowing, answers: Sequence[_Owned]) -> Iterator[pa.Table]:
        for path in filter(None, (each.for_windows for each in answers)):
            for batch in saved_batches(path):
                yield from windowing.take(pa.Table.from_batches([batch]))
            path.unlink()
        earliest = min(each.summary.earliest_left for each in answers)
        yield from windowing.advance(self._plan.complete_to(*self._runtime.watermarks, earliest))
        yield from windowing.catch_up(counts_too=True)

    @property
    def _buckets(self) -> list[Bucket]:
        return [bucket for state in self._states for bucket in state]

    def take_staged(self) -> Staged:
        staged, self._staged = dict(self._staged), defaultdict(list)
        return staged

    def dump(self) -> JoinState:
        return JoinState(self._runtime, list(state_in(self._buckets, SIDES).values()))

    def close(self) -> None:
        self._runtime.close()
