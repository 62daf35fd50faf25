"""A join that is running, fed by its caller."""

import io
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from engine._api.explain import Explanation
from engine._api.explain_join import explain_join
from engine._api.pushes import PushReader, is_python_data, pushed_chunks
from engine._api.stream import as_schema, refuse_looking_ahead
from engine._errors import JobError, StateError, state_error, within_memory
from engine._join.replay import MEMORY_ADVICE
from engine._join.results import JoinResult, JoinStats, all_together, warn_of_each_side
from engine._join.runtime import Arrival
from engine._join.sides import SideRun, on_side, reading_job, side_needs
from engine._join.snapshot import JoinState, read_join_snapshot, settled_side, write_join_snapshot
from engine._join.spilling import join_runtime_for
from engine._join.widening import widened_and_loaded, widened_side
from engine._plan.plan import Plan
from engine._plan.surprises import check_surprises
from engine._plan.timing import UNSET
from engine._plan.widening import WiderTypes, widened_plan, with_awaited_columns
from engine._run.driver import drive_one
from engine._run.intake import FINISH, Advance, Move, advances_of, check_advances, move_of
from engine._run.prepare import Prepared
from engine._run.resources import Resources
from engine._run.unattended import warn_if_loss_is_missed
from engine._spec.joins import LEFT, RIGHT, SIDES, JoinOptions, SideName
from engine._spec.option_values import choice
from engine._spec.quantities import InstantLike, parse_instant


class JoinStream:
    """Made by `Join.start` and `Join.restore`. Calls from several threads take turns.

    Nothing is joined until the types of both sides are known.
    """

    def __init__(
        self,
        join: JoinOptions,
        resources: Resources,
        schemas: Sequence[Any] = (None, None),
        saved: bytes | None = None,
        *,
        upgrade: bool = False,
    ) -> None:
        self._jobs = [reading_job(join, side) for side in (LEFT, RIGHT)]
        for job in self._jobs:
            refuse_looking_ahead(job)
        self._needs = [
            with_awaited_columns(job, side_needs(join, side), is_growing=True) for side, job in enumerate(self._jobs)
        ]
        self._lock = threading.RLock()
        self._refusal: str | None = None
        self._pushes: dict[int, PushReader] = {}
        self._advances: list[list[Advance]] = [[], []]
        if saved is not None:
            state, _ = read_join_snapshot(join, saved, resources, upgrade=upgrade)
            self._runtime, self._advances = state.runtime, [list(each) for each in state.advances]
            self._runtime.load(state.held)
            return
        sides = []
        for side, schema in enumerate(schemas):
            with on_side(side):
                sides.append(
                    SideRun.advanced(join, side, None if schema is None else Plan(self._jobs[side], as_schema(schema)))
                )
        self._runtime = join_runtime_for(join, sides, resources)
        self._runtime.draft()

    def __repr__(self) -> str:
        stats = self.stats
        return f"<JoinStream of {self._runtime.join.match}: {stats.left.rows:,} and {stats.right.rows:,} rows>"

    def _check_usable(self) -> None:
        if self._refusal is not None:
            raise StateError(self._refusal)

    def push(self, *, left: object = None, right: object = None) -> JoinResult:
        """Take a batch or table of one side or of each, and give what came of it.

        An `InputError` leaves the stream as it was.
        """
        if left is None and right is None:
            raise JobError("push needs rows of a side: push(left=batch) or push(right=batch).")
        with self._lock, within_memory(MEMORY_ADVICE):
            self._check_usable()
            runtime, sides, taken, has_widened = self._runtime, list(self._runtime.sides), {}, False
            for side, rows in enumerate((left, right)):
                if rows is not None:
                    with on_side(side):
                        sides[side], taken[side], is_wider = self._take(sides[side], rows)
                    has_widened |= is_wider
            if has_widened:
                runtime = widened_and_loaded(runtime, sides)
            arrivals = list[Arrival]()
            for side, parts in taken.items():
                with on_side(side):
                    arrivals += (runtime.ready(sides[side], part) for part in parts)
            if runtime.plan is None:
                plan = runtime.draft(sides)
                early = [(side, cargo) for side, some in enumerate(runtime.early) for cargo in some]
                for side, cargo in [*early, *((each.side, each.cargo) for each in arrivals)]:
                    if cargo is not None and all(each.is_settled for each in sides):
                        plan.admitted(side, cargo)
            if runtime is not self._runtime:
                self._runtime.close()
            self._runtime, runtime.sides = runtime, sides
            for arrival in arrivals:
                self._advances[arrival.side] = []
            # Types alone may be what the other side's rows have waited for.
            return self._change(arrivals or [Arrival(LEFT, Move("watermark", UNSET))])

    def _take(self, run: SideRun, rows: object) -> tuple[SideRun, list[Prepared], bool]:
        """Return the side that takes the rows, the prepared rows, and whether the side's types have had to widen.

        The side may also be planned afresh, for as long as it has had no row and the join has no plan.
        """
        side, is_unsettled = run.side, run.plan.conventions.unsettled_at == run.intake.rows
        known = run.plan.schema if run.typed and not is_unsettled else None
        schema, chunks = pushed_chunks(rows, replace(self._needs[side], schema=known))
        batches = [chunk.batch for chunk in chunks]
        if is_unsettled and batches:
            run = settled_side(run, partial(Plan, self._jobs[side], schema, batches[0]))
        shows_types = isinstance(rows, pa.Table | pa.RecordBatch) and schema.names and pa.null() not in schema.types
        if not run.intake.rows and self._runtime.plan is None and (batches or (shows_types and not run.typed)):
            plan = Plan(self._jobs[side], run.plan.schema if run.typed else schema, batches[0] if batches else None)
            run = SideRun.advanced(run.join, side, plan, self._advances[side])
        before = run
        while True:
            if side not in self._pushes or self._pushes[side].plan is not run.plan:
                self._pushes[side] = PushReader(run.plan)
            try:
                parts = self._pushes[side].prepared(chunks, run.intake, run.courses, to_text=is_python_data(rows))
                break
            except WiderTypes as wider:
                run = widened_side(run, widened_plan(run.plan, wider.schema, wider.sample))
        if batches and not run.intake.rows:
            check_surprises(run.plan, batches[0])
        return run, parts, run is not before

    def _change(self, arrivals: Sequence[Arrival]) -> JoinResult:
        runtime = self._runtime
        try:
            threads = runtime.resources.threads
            results = [result for each in arrivals for _, result, _ in drive_one(runtime, each, threads)]
            results += runtime.catch_up(counts_too=False)
            return all_together(results)
        except BaseException as error:
            failure = error if isinstance(error, StateError) else state_error(error, MEMORY_ADVICE)
            self._refusal = f"This stream cannot go on; restore a snapshot, or start again. {failure}"
            runtime.resources.close()
            if failure is error or not isinstance(error, Exception):
                raise
            raise failure from error

    def advance(
        self, *, watermark: InstantLike | None = None, clock: InstantLike | None = None, side: SideName | None = None
    ) -> JoinResult:
        """Let time pass with no rows, on one side or on both: move the clock, or raise the watermark, or both."""
        advances = advances_of(watermark, clock)
        sides = (LEFT, RIGHT) if side is None else (SIDES.index(choice(side, "side", SIDES)),)
        with self._lock:
            self._check_usable()
            runs = [self._runtime.sides[number] for number in sides]
            for run in runs:
                with on_side(run.side):
                    check_advances(run.plan, advances)
            for run in runs:
                self._advances[run.side] += () if run.intake.rows or self._runtime.plan else advances
            return self._change([Arrival(run.side, move_of(run.plan, each)) for run in runs for each in advances])

    def snapshot(self) -> bytes:
        """The whole state, for `Join.restore`. The stream goes on as it was."""
        with self._lock, within_memory(MEMORY_ADVICE):
            self._check_usable()
            write_join_snapshot(file := io.BytesIO(), JoinState(self._runtime, self._runtime.held(), self._advances))
            return file.getvalue()

    def finish(self) -> JoinResult:
        """Emit all that is left. The stream then takes nothing more."""
        with self._lock:
            self._check_usable()
            result = self._change([Arrival(LEFT, FINISH), Arrival(RIGHT, FINISH)])
            self._refusal = "This stream has finished. Start another, or restore a snapshot from before finish()."
            self._runtime.close()
            self._runtime.resources.close()
            warn_of_each_side(self._runtime.join, result.stats, warn_if_loss_is_missed)
            return result

    @property
    def stats(self) -> JoinStats:
        """The account so far."""
        with self._lock:
            return self._runtime.stats

    def explain(self, time: InstantLike | None = None) -> Explanation:
        """Which side holds the output back, and why. With `time`, what a left row at that time waits for."""
        instant = None if time is None else parse_instant(time, "time")
        with self._lock:
            if not self._runtime.is_closed:  # A finished stream can still say so.
                self._check_usable()
            return explain_join(self._runtime, instant)
