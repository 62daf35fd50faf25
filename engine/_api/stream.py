"""A job that is running, fed by its caller."""

import io
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import pyarrow as pa

from engine._api.explain import Explanation, explain
from engine._api.pushes import PushReader, is_python_data, pushed_chunks
from engine._errors import InputError, JobError, StateError, state_error, within_memory
from engine._plan.needs import needs_of
from engine._plan.plan import Plan
from engine._plan.surprises import check_surprises
from engine._plan.widening import WiderTypes, widened_plan, with_awaited_columns
from engine._run.driver import drive_one
from engine._run.intake import FINISH, Move, advances_of, check_advances, move_of
from engine._run.log import options_that_look_ahead
from engine._run.prepare import Prepared
from engine._run.resources import Resources, memory_advice
from engine._run.results import Result, Stats, join_results
from engine._run.runtime import Runtime
from engine._run.spill.runtime import runtime_for
from engine._run.unattended import warn_if_loss_is_missed
from engine._run.widening import widened_runtime
from engine._snapshot.state import Provisional, Snapshot, write_snapshot, write_untyped_snapshot
from engine._snapshot.upgrade import Probe
from engine._sources.contract import Chunk
from engine._spec.changes import note_upgrade
from engine._spec.options import Options
from engine._spec.quantities import InstantLike, parse_instant


class Stream:
    """Made by `Job.start` and `Job.restore`. Calls from several threads take turns."""

    def __init__(
        self, job: Options, resources: Resources, schema: Any = None, snapshot: Snapshot | None = None
    ) -> None:
        refuse_looking_ahead(job)
        self._job, self._resources = job, resources
        self._needs = with_awaited_columns(job, needs_of(job), is_growing=True)
        self._memory_advice = memory_advice(job, resources)
        self._lock = threading.RLock()
        self._refusal: str | None = None
        # Until the types are known, there is no tick to count in: advances wait, and a stand-in answers.
        self._early_advances = [] if snapshot is None else snapshot.advances
        self._runtime: Runtime | None = None
        self._stand_in: Runtime | None = None
        self._provisional: Provisional | None = None
        self._pushes: PushReader | None = None
        if snapshot is not None and snapshot.plan is not None:
            self._runtime, self._provisional = snapshot.restore(resources), snapshot.provisional
        elif schema is not None:
            self._runtime, self._provisional = self._begin(Plan(job, as_schema(schema))), "declared"

    def _begin(self, plan: Plan) -> Runtime:
        runtime = runtime_for(plan, self._resources)
        for advance in self._early_advances:
            deque(drive_one(runtime, move_of(plan, advance), 1), maxlen=0)
        return runtime

    def _current(self) -> Runtime:
        if self._runtime is not None:
            return self._runtime
        if self._stand_in is None:
            self._stand_in = self._begin(Plan.blank(self._job, zoned=any(at.zoned for _, at in self._early_advances)))
        return self._stand_in

    def __repr__(self) -> str:
        stats = self.stats
        return f"<Stream of {self._job.window}: {stats.rows:,} rows, {stats.open_windows:,} open windows>"

    def _check_usable(self) -> None:
        if self._refusal is not None:
            raise StateError(self._refusal)

    def push(self, batch: object) -> Result:
        """Take one batch or table, and give what it fired, dropped and rejected.

        An `InputError` leaves the stream as it was.
        """
        with self._lock:
            self._check_usable()
            try:
                runtime, parts = self._take(batch)
            except MemoryError as error:
                raise state_error(error, self._memory_advice) from error
            except InputError as error:
                note_upgrade(error, "snapshot")
                raise
            return self._nothing() if runtime is None else self._change(runtime, parts)

    def _take(self, batch: object) -> tuple[Runtime | None, list[Prepared]]:
        """No runtime for no rows."""
        runtime, needs = self._runtime, self._needs
        is_unsettled = runtime is not None and runtime.plan.conventions.unsettled_at == runtime.intake.rows
        if runtime is not None and not self._provisional and not is_unsettled:
            needs = runtime.plan.rules.needs
        elif runtime is not None and not is_unsettled and isinstance(batch, list | tuple):
            needs = replace(needs, schema=runtime.plan.schema)
        schema, chunks = pushed_chunks(batch, needs)
        batches = [chunk.batch for chunk in chunks]
        if not batches:
            if runtime is None and schema.names and not any(map(pa.types.is_null, schema.types)):
                with suppress(InputError):
                    self._runtime, self._provisional = self._begin(Plan(self._job, schema)), "guessed"
            return None, []
        if runtime is None:
            runtime = self._begin(Plan(self._job, schema, batches[0]))
        elif is_unsettled:
            runtime = self._settled(partial(Plan, self._job, schema, batches[0]))
        elif self._provisional and (plan := _better_plan(runtime.plan, self._provisional, schema, batches[0])):
            runtime = self._begin(plan)
        began = perf_counter()
        try:
            runtime, parts = self._prepare_all(runtime, chunks, is_python_data(batch))
        except InputError:
            if self._provisional != "guessed":
                raise
            runtime = self._begin(Plan(self._job, schema, batches[0]))
            runtime, parts = self._prepare_all(runtime, chunks, is_python_data(batch))
        if not runtime.intake.rows:
            check_surprises(runtime.plan, batches[0])
        runtime.reading_seconds += perf_counter() - began
        if self._runtime is not None and self._runtime is not runtime:
            self._runtime.close()
        self._runtime, self._provisional = runtime, None
        return runtime, parts

    def _settled(self, probe: Probe) -> Runtime:
        """After an upgrade, the first rows show what the columns hold that the job has begun to read."""
        return Snapshot(self._job, self.snapshot(), probe=probe).restore(self._resources)

    def _nothing(self) -> Result:
        runtime = self._current()
        return Result(runtime.plan.no_windows, runtime.plan.no_late, runtime.plan.no_rejected, runtime.stats)

    def _prepare_all(self, runtime: Runtime, chunks: list[Chunk], to_text: bool) -> tuple[Runtime, list[Prepared]]:
        """Check every row before any changes the state. Rows that need wider types get a new runtime."""
        while True:
            if self._pushes is None or self._pushes.plan is not runtime.plan:
                self._pushes = PushReader(runtime.plan)
            try:
                parts = self._pushes.prepared(chunks, runtime.intake, runtime.courses, to_text=to_text)
                return runtime, list(map(runtime.ready, parts))
            except WiderTypes as wider:
                runtime = widened_runtime(runtime, widened_plan(runtime.plan, wider.schema, wider.sample))

    def _change(self, runtime: Runtime, items: Sequence[Prepared | Move]) -> Result:
        threads = self._resources.threads
        try:
            results = [result for item in items for _, result, _ in drive_one(runtime, item, threads)]
            results += runtime.catch_up(counts_too=False)
            return join_results(results)
        except BaseException as error:
            failure = error if isinstance(error, StateError) else state_error(error, self._memory_advice)
            self._refusal = f"This stream cannot go on; restore a snapshot, or start again. {failure}"
            self._resources.close()
            if failure is error or not isinstance(error, Exception):
                raise
            raise failure from error

    def advance(self, *, watermark: InstantLike | None = None, clock: InstantLike | None = None) -> Result:
        """Let time pass with no rows: move the clock, or raise the watermark, or both in that order."""
        advances = advances_of(watermark, clock)
        with self._lock:
            self._check_usable()
            if self._runtime is not None:
                check_advances(self._runtime.plan, advances)
            if self._runtime is None or self._provisional:
                self._early_advances += advances
            if self._runtime is None:
                self._stand_in = None
                return self._nothing()
            return self._change(self._runtime, [move_of(self._runtime.plan, each) for each in advances])

    def snapshot(self) -> bytes:
        """The whole state, for `Job.restore`. The stream goes on as it was."""
        with self._lock, within_memory(self._memory_advice):
            self._check_usable()
            file = io.BytesIO()
            if self._runtime is None:
                write_untyped_snapshot(file, self._job, self._early_advances)
            else:
                write_snapshot(file, self._runtime.plan, self._runtime.dump(), self._provisional, self._early_advances)
            return file.getvalue()

    def finish(self) -> Result:
        """Fire all that is left. The stream then takes nothing more."""
        with self._lock:
            self._check_usable()
            runtime = self._current()
            result = self._change(runtime, [FINISH])
            self._refusal = "This stream has finished. Start another, or restore a snapshot from before finish()."
            runtime.close()
            self._resources.close()
            warn_if_loss_is_missed(self._job.watermark, result.stats)
            return result

    @property
    def stats(self) -> Stats:
        """The account so far."""
        runtime = self._runtime
        if runtime is not None:
            return runtime.stats
        with self._lock:
            return self._current().stats

    @property
    def partitions(self) -> pa.Table:
        """A row for each partition: `partition`, `watermark`, `rows`, `last_arrival` and `idle`."""
        with self._lock:
            return self._current().time.table()

    def explain(self, time: InstantLike | None = None) -> Explanation:
        """What the oldest open window waits for, and who holds it back. With `time`, the window that holds it."""
        instant = None if time is None else parse_instant(time, "time")
        with self._lock:
            runtime = self._current()
            if not runtime.is_closed:  # A finished stream can still say so.
                self._check_usable()
            return explain(runtime, instant, self._job, runtime.time.watermark)


def _better_plan(early: Plan, types: Provisional, schema: pa.Schema, rows: pa.RecordBatch) -> Plan | None:
    """Text shows what it holds only in rows, and the types of an empty frame are often its library's guess."""
    with suppress(InputError):
        plan = Plan(early.job, schema if types == "guessed" else early.schema, rows)
        keys = zip(plan.keys, early.keys, strict=True)
        if plan.conventions != early.conventions or any(own.type not in (key.type, pa.null()) for own, key in keys):
            return plan
    return None


def as_schema(schema: Any) -> pa.Schema:
    try:
        return pa.schema(schema)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise JobError(f"schema must be a pyarrow Schema, or what pyarrow.schema takes: {error}") from None


def restored_stream(job: Options, resources: Resources, saved: object, *, upgrade: bool) -> Stream:
    refuse_looking_ahead(job)
    snapshot = Snapshot(job, saved_bytes(saved), upgrade=upgrade)
    return Stream(snapshot.job, resources, snapshot=snapshot)


def saved_bytes(saved: object) -> bytes:
    if not isinstance(saved, bytes | bytearray | memoryview | pa.Buffer):
        raise StateError(
            f"restore takes the bytes that snapshot() gave, not a {type(saved).__name__}. "
            "For a file, use Path(name).read_bytes()."
        )
    return bytes(saved)


def runtime_of(stream: Stream) -> Runtime | None:
    """For metrics, which any thread may read. None until the stream knows its types."""
    return stream._runtime


def refuse_looking_ahead(job: Options) -> None:
    for name in options_that_look_ahead(job):
        raise JobError(f"{name} looks ahead in the log, which a stream cannot. Use run, replay or write.")
