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
from engine._api.stream import as_schema, refuse_looking_ahead
from engine._errors import InputError, JobError, StateError, state_error, within_memory
from engine._join.replay import MEMORY_ADVICE
from engine._join.results import JoinResult, JoinStats, all_together, warn_of_missed_losses
from engine._join.runtime import Arrival
from engine._join.sides import SideRun, on_side, reading_job, side_needs
from engine._join.snapshot import JoinState, read_join_snapshot, settled_side, write_join_snapshot
from engine._join.spilling import join_runtime_for
from engine._plan.plan import Plan
from engine._plan.surprises import warn_of_surprises
from engine._plan.timing import UNSET
from engine._run.driver import drive_one
from engine._run.intake import FINISH, Advance, Move, advances_of, move_of
from engine._run.prepare import Prepared, Preparer
from engine._run.resources import Resources
from engine._sources.contract import Chunk
from engine._sources.opening import as_batches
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
        self._needs = [side_needs(join, side) for side in (LEFT, RIGHT)]
        self._lock = threading.RLock()
        self._refusal: str | None = None
        self._preparers: dict[int, Preparer] = {}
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
            runtime, sides, arrivals = self._runtime, list(self._runtime.sides), list[Arrival]()
            for side, rows in enumerate((left, right)):
                if rows is not None:
                    with on_side(side):
                        sides[side], parts = self._take(sides[side], rows)
                        arrivals += (runtime.ready(sides[side], part) for part in parts)
            if runtime.plan is None:
                plan = runtime.draft(sides)
                early = [(side, cargo) for side, some in enumerate(runtime.early) for cargo in some]
                for side, cargo in [*early, *((each.side, each.cargo) for each in arrivals)]:
                    if cargo is not None and all(each.is_settled for each in sides):
                        plan.admitted(side, cargo)
            runtime.sides = sides
            for arrival in arrivals:
                self._advances[arrival.side] = []
            # Types alone may be what the other side's rows have waited for.
            return self._change(arrivals or [Arrival(LEFT, Move("watermark", UNSET))])

    def _take(self, run: SideRun, rows: object) -> tuple[SideRun, list[Prepared]]:
        """The side may be planned afresh, for as long as it has had no row and the join has no plan."""
        side, is_unsettled = run.side, run.plan.conventions.unsettled_at == run.intake.rows
        known = run.plan.schema if run.typed and not is_unsettled else None
        schema, batches = as_batches(rows, replace(self._needs[side], schema=known))
        batches = [batch for batch in batches if batch.num_rows]
        if is_unsettled and batches:
            run = settled_side(run, partial(Plan, self._jobs[side], schema, batches[0]))
        shows_types = isinstance(rows, pa.Table | pa.RecordBatch) and schema.names and pa.null() not in schema.types
        if not run.intake.rows and self._runtime.plan is None and (batches or (shows_types and not run.typed)):
            plan = Plan(self._jobs[side], run.plan.schema if run.typed else schema, batches[0] if batches else None)
            run = SideRun.advanced(run.join, side, plan, self._advances[side])
        if side not in self._preparers or self._preparers[side].plan is not run.plan:
            self._preparers[side] = Preparer(run.plan)
        self._preparers[side].courses, rows_ahead = run.courses, 0
        try:
            parts = [part for batch in batches for part in self._preparers[side].prepare(Chunk(batch))]
        except pa.ArrowException as error:
            raise (
                error if isinstance(error, MemoryError) else InputError(f"The batch cannot be read: {error}")
            ) from error
        for part in parts:
            run.intake.check(part, rows_ahead)
            rows_ahead += part.chunk.batch.num_rows
        if batches and not run.intake.rows:
            warn_of_surprises(run.plan, batches[0])
        return run, parts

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
            warn_of_missed_losses(self._runtime.join, result.stats)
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
