"""A job that is running, fed by its caller."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import perf_counter
from typing import Any, Self

import pyarrow as pa

from engine._api.explain import Explanation, explain
from engine._errors import FloodmarkError, InputError, JobError, StateError
from engine._plan.inputs import needs_of
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._run.prepare import Prepared
from engine._run.replay import options_that_look_ahead, state_error
from engine._run.resources import Resources
from engine._run.results import Result, Stats, join_results
from engine._run.runtime import Runtime, Work
from engine._snapshot.state import Capture, Move, Snapshot
from engine._sources.contract import BATCH_ROWS, Chunk
from engine._sources.memory import sliced
from engine._sources.opening import as_batches
from engine._spec.options import Options
from engine._spec.quantities import InstantLike, parse_instant
from engine._times import TimeReader


class Stream:
    """Made by `Job.start` and `Job.restore`. Calls from several threads take turns."""

    def __init__(self, job: Options, resources: Resources, schema: Any = None) -> None:
        for name in options_that_look_ahead(job):
            raise JobError(f"{name} looks ahead in the log, which a stream cannot. Use run, replay or write.")
        self._job, self._resources = job, resources
        self._needs = needs_of(job)
        self._lock = threading.RLock()
        self._executor = ThreadPoolExecutor(resources.threads - 1, "floodmark") if resources.threads > 1 else None
        self._refusal: str | None = None
        # Until the types are known, there is no tick to count in: moves of time wait, and a stand-in answers.
        self._early_moves: list[Move] = []
        self._runtime: Runtime | None = None
        self._stand_in: Runtime | None = None
        self._types_are_from_no_rows = False
        if schema is not None:
            self._runtime = self._begin(Plan(job, _as_schema(schema)))

    @classmethod
    def _restored(cls, job: Options, resources: Resources, saved: object) -> Self:
        stream = cls(job, resources)
        if not isinstance(saved, bytes | bytearray | memoryview | pa.Buffer):
            raise StateError(
                f"restore takes the bytes that snapshot() gave, not a {type(saved).__name__}. "
                "For a file, use Path(name).read_bytes()."
            )
        snapshot = Snapshot(job, bytes(saved))
        stream._early_moves = snapshot.moves
        if snapshot.plan is not None:
            stream._runtime = snapshot.restore(resources)
        return stream

    def _begin(self, plan: Plan) -> Runtime:
        runtime = Runtime(plan, self._resources)
        for move in self._early_moves:
            runtime.process(_work_of(runtime, move))
        return runtime

    def _current(self) -> Runtime:
        if self._runtime is not None:
            return self._runtime
        if self._stand_in is None:
            self._stand_in = self._begin(Plan.blank(self._job, zoned=any(at.zoned for _, at in self._early_moves)))
        return self._stand_in

    def _check_usable(self) -> None:
        if self._refusal is not None:
            raise StateError(self._refusal)

    def push(self, batch: object) -> Result:
        """Take one batch or table, and give what it fired, dropped and rejected.

        An `InputError` leaves the stream as it was.
        """
        with self._lock:
            self._check_usable()
            schema, batches = as_batches(batch, self._needs)
            if len(batches) != 1 or batches[0].num_rows > BATCH_ROWS:
                batches = [part for each in batches for part in sliced(each)]
            runtime = self._runtime
            if not batches or not batches[0].num_rows:
                if runtime is None and schema.names and not any(map(pa.types.is_null, schema.types)):
                    with suppress(InputError):
                        self._runtime = self._begin(Plan(self._job, schema))
                        self._types_are_from_no_rows = True
                return self._nothing()
            if runtime is None:
                runtime = self._begin(Plan(self._job, schema, batches[0]))
            began = perf_counter()
            try:
                parts = _prepare_all(runtime, batches)
            except InputError:
                if not self._types_are_from_no_rows:
                    raise
                # The types of an empty frame are often a library's guess.
                runtime = self._begin(Plan(self._job, schema, batches[0]))
                parts = _prepare_all(runtime, batches)
            self._types_are_from_no_rows = False
            runtime.reading_seconds += perf_counter() - began
            self._runtime = runtime
            return self._change(runtime, runtime.scan, parts)

    def _nothing(self) -> Result:
        runtime = self._current()
        return Result(runtime.plan.no_windows, runtime.plan.no_late, runtime.plan.no_rejected, runtime.stats)

    def _change(self, runtime: Runtime, scan: Callable[[Any], Work], items: list[Any]) -> Result:
        results = []
        try:
            for item in items:
                if runtime.wants_split:
                    runtime.split()
                results.append(runtime.process(scan(item), self._executor))
            return join_results(results)
        except BaseException as error:
            runtime.stopping = True
            failure = error if isinstance(error, StateError) else state_error(error)
            self._refusal = f"This stream cannot go on; restore a snapshot, or start again. {failure}"
            if failure is error or not isinstance(error, Exception):
                raise
            raise failure from error

    def advance(self, *, watermark: "InstantLike | None" = None, clock: "InstantLike | None" = None) -> Result:
        """Let time pass with no rows: move the clock, or raise the watermark, or both in that order."""
        given = (("clock", clock), ("watermark", watermark))
        moves = [(name, parse_instant(value, name)) for name, value in given if value is not None]
        if not moves:
            raise JobError("advance needs a time to move to: advance(watermark=t) or advance(clock=t).")
        with self._lock:
            self._check_usable()
            if self._runtime is None or self._types_are_from_no_rows:
                self._early_moves += moves
            if self._runtime is None:
                self._stand_in = None
                return self._nothing()
            runtime = self._runtime
            return self._change(runtime, lambda move: _work_of(runtime, move), moves)

    def snapshot(self) -> bytes:
        """The whole state, for `Job.restore`. The stream goes on as it was."""
        with self._lock:
            self._check_usable()
            if self._runtime is None:
                return Capture.before_types(self._job, self._early_moves).to_bytes()
            return Capture.of(self._runtime).to_bytes()

    def finish(self) -> Result:
        """Fire all that is left. The stream then takes nothing more."""
        with self._lock:
            self._check_usable()
            runtime = self._current()
            result = self._change(runtime, runtime.move_watermark, [END])
            self._refusal = "This stream has finished. Start another, or restore a snapshot from before finish()."
            runtime.close()
            if self._executor is not None:
                self._executor.shutdown()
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
            return self._current().timekeeper.table()

    def explain(self, time: "InstantLike | None" = None) -> Explanation:
        """What the oldest open window waits for, and who holds it back. With `time`, the window that holds it."""
        instant = None if time is None else parse_instant(time, "time")
        with self._lock:
            runtime = self._current()
            if runtime.shards:  # A finished stream has none, and can still say so.
                self._check_usable()
            return explain(runtime, instant, self._job, runtime.timekeeper.scanner.watermark)


def _work_of(runtime: Runtime, move: Move) -> Work:
    ticks = runtime.plan.timing.instant(move[1])
    return runtime.move_clock(ticks) if move[0] == "clock" else runtime.move_watermark(min(ticks, END - 1))


def _as_schema(schema: Any) -> pa.Schema:
    try:
        return pa.schema(schema)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise JobError(f"schema must be a pyarrow Schema, or what pyarrow.schema takes: {error}") from None


def _prepare_all(runtime: Runtime, batches: list[pa.RecordBatch]) -> list[Prepared]:
    """Check every row before any changes the state."""
    plan = runtime.plan
    readers = None if plan.decided else {role: each.to_json() for role, each in plan.timing.readers.items()}
    try:
        parts = [part for batch in batches for part in runtime.prepare(Chunk(batch))]
        rows_ahead = 0
        for part in parts:
            if part.verdict is not None:
                runtime.check(part, rows_ahead)
            rows_ahead += part.chunk.batch.num_rows
        return parts
    except (FloodmarkError, pa.ArrowException) as error:
        if readers is not None:
            plan.timing.readers = {role: TimeReader.from_json(saved) for role, saved in readers.items()}
            plan.settle()
        if isinstance(error, FloodmarkError | MemoryError):
            raise
        raise InputError(f"The batch cannot be read: {error}") from error
