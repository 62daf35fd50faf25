"""A query that is running and is fed by its caller. `Stream` and `JoinStream` are facades over it."""

import io
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import is_not
from time import perf_counter
from typing import Any, Generic, NoReturn, Self

import pyarrow as pa

from engine._api.pushes import Pushed, PushReader, awaits_rows_after_upgrade, plan_for_pushes, typed_by_empty_frame
from engine._arrow.rows import join_batches
from engine._errors import InputError, JobError, StateError, state_error, within_memory
from engine._exec.direct import DirectPath, direct_path
from engine._exec.executor import Arrival, Executor
from engine._graph.query import Account, Outcome, Query, RunState
from engine._plan.conventions import Learned
from engine._plan.timing import UNSET
from engine._run.driver import drive_one
from engine._run.intake import FINISH, Advance, Move, check_advances, move_of
from engine._run.job_sources import option_that_looks_ahead
from engine._run.log_state import LogState
from engine._run.prepare import Prepared
from engine._run.resources import Resources
from engine._run.unattended import warn_if_loss_is_missed
from engine._snapshot.checks import reading_snapshot
from engine._snapshot.state import read_snapshot, write_snapshot
from engine._spec.changes import note_upgrade


class Session(Generic[Outcome, Account]):
    """Runs a query on pushed rows. Threads take turns, and a call that raises an `InputError` changes nothing."""

    def __init__(self, state: RunState, resources: Resources) -> None:
        self.executor: Executor[Outcome, Account] = Executor(state, resources)
        self._query, self._memory_advice = self.executor.query, state.query.memory_advice(resources)
        self._readers = [PushReader(log.job) for log in state.logs]
        self.lock = threading.RLock()
        self._refusal: str | None = None
        self._direct: DirectPath[Outcome] | None = None
        self._direct_was_sought_for: tuple[object, pa.Schema] | None = None

    @classmethod
    def start(cls, query: Query[Outcome, Account], schemas: Sequence[Any], resources: Resources) -> Self:
        _refuse_looking_ahead(query)
        logs = []
        for number, (job, schema) in enumerate(zip(query.jobs, schemas, strict=True)):
            with query.naming(number):
                plan = None if schema is None else plan_for_pushes(job, _as_schema(schema))
            logs.append(LogState.begin(job, plan, provisional=None if plan is None else "declared"))
        return cls(RunState.begin(query, logs), resources)

    @classmethod
    def restore(cls, query: Query[Outcome, Account], saved: object, resources: Resources, *, upgrade: bool) -> Self:
        _refuse_looking_ahead(query)
        if not isinstance(saved, bytes | bytearray | memoryview | pa.Buffer):
            raise StateError(
                f"restore takes the bytes that snapshot() gave, not a {type(saved).__name__}. "
                "For a file, use Path(name).read_bytes()."
            )
        state = read_snapshot(query, bytes(saved), upgrade=upgrade)
        with reading_snapshot():
            return cls(state, resources)

    def _check_usable(self) -> None:
        if self._refusal is not None:
            raise StateError(self._refusal)

    def check_readable(self) -> None:
        """Raise if the session has failed. One that has finished can still be looked at."""
        if not self.executor.is_closed:
            self._check_usable()

    def push_only_log(self, rows: object) -> Outcome:
        """Do `push` for a query with one log. Batches like the last one take the `DirectPath` if they can."""
        with self.lock:
            began, direct = perf_counter(), self._direct
            if type(rows) is pa.RecordBatch:
                batch: pa.RecordBatch | None = rows
            else:
                batch = self._readers[0].quickly_converted(self.executor.logs[0], rows)
            if batch is None:
                return self.push({0: rows})
            if direct is None or self._refusal is not None or (read := direct.read(batch)) is None:
                result = self.push({0: batch})
                self._seek_direct_path(batch.schema)
                return result
            try:
                return direct.take(batch, read, began)
            except BaseException as error:
                self._fail(error)

    def _seek_direct_path(self, schema: pa.Schema) -> None:
        executor, log = self.executor, self.executor.logs[0]
        if self._direct is not None and not self._direct.is_current:
            self._direct = self._direct_was_sought_for = None  # It would keep the old state alive.
        if log.provisional or not log.intake.rows or not log.plan.decided or awaits_rows_after_upgrade(log):
            return
        if self._direct_was_sought_for != (executor.graph, schema):
            self._direct_was_sought_for, reader = (executor.graph, schema), self._readers[0].plain_reader(log, schema)
            self._direct = None if reader is None else direct_path(executor, schema, reader)

    def push(self, rows_by_log: Mapping[int, object]) -> Outcome:
        with self.lock:
            self._check_usable()
            began, executor = perf_counter(), self.executor
            # A plan learns the zone of its times as it prepares rows, and must forget it if the push fails.
            undecided = [(log.plan, log.plan.learned.to_json()) for log in executor.logs if not log.plan.decided]
            try:
                arrivals = self._take(rows_by_log)
            except BaseException as error:
                for plan, learned in undecided:
                    plan.timing.readers = Learned.from_json(plan.job, learned).readers
                    plan.fix_zone()
                if isinstance(error, MemoryError):
                    raise state_error(error, self._memory_advice) from error
                if isinstance(error, InputError):
                    note_upgrade(error, "snapshot")
                raise
            executor.reading_seconds += perf_counter() - began
            return self._apply(arrivals)

    def _take(self, rows_by_log: Mapping[int, object]) -> list[Arrival]:
        """Prepare and check all the rows, and only then bring the executor to the plans that they need."""
        executor, state, pushed = self.executor, None, {}
        number, logs = 0, executor.logs.copy()
        parts: list[tuple[int, Prepared]] = []
        try:
            for number, rows in rows_by_log.items():
                pushed[number] = self._readers[number].convert(logs[number], rows)
            if any(node.keeps_batches for segment in executor.graph.segments for node in segment.nodes):
                # The caller may fill the same memory again for its next push.
                for each in pushed.values():
                    each.chunks[:] = [replace(chunk, batch=join_batches([chunk.batch])) for chunk in each.chunks]
            if probed := [log for log, each in pushed.items() if each.chunks and awaits_rows_after_upgrade(logs[log])]:
                state = self._with_upgrade_finished({log: pushed[log] for log in probed})
                logs = list(state.logs)
            for number, each in pushed.items():
                log = logs[number]
                if each.chunks:
                    may_replan = log.provisional is not None and not self._depends_on_all_types()
                    logs[number], own = self._readers[number].prepare(log, each, may_replan=may_replan)
                    parts += [(number, part) for part in own]
                elif len(logs) == 1 or isinstance(rows_by_log[number], pa.Table | pa.RecordBatch):
                    # The types of one log decide those of the others' keys, so a frame's guess will not do there.
                    logs[number] = typed_by_empty_frame(log, each.schema)
        except InputError:
            with self._query.naming(number):
                raise
        graph = executor.graph
        if state is not None or graph.is_stale or any(map(is_not, logs, executor.logs)):
            graph = (state or executor.dump(with_tables=False)).graph_for(logs)
        for number, part in parts if graph.awaits_text else ():
            graph = self._query.with_text_settled(graph, logs, number, part)
        arrivals = []
        try:
            for number, part in parts:
                arrivals.append(Arrival.of(number, logs[number].time, graph.edges[number], part))
        except InputError:
            with self._query.naming(number):
                raise
        if graph is not executor.graph:
            executor.take_over((state or executor.dump()).replanned(logs, graph))
            # The types alone may be what the rows of another log have waited for.
            arrivals = arrivals or [Arrival(0, Move("watermark", UNSET))]
        for number, _ in parts:
            logs[number].provisional, logs[number].advances = None, ()
        return arrivals

    def _depends_on_all_types(self) -> bool:
        """Whether rows have been taken under the types of every log, so that those can only widen."""
        logs = self.executor.logs
        has_types = all(log.is_typed and log.plan.timing.readers["time"].decided for log in logs)
        return has_types and any(log.intake.rows for log in logs)

    def _with_upgrade_finished(self, pushed: Mapping[int, Pushed]) -> RunState:
        """Return the state, planned again with the types that these rows show for an upgraded job's new columns."""
        probes = {
            number: partial(plan_for_pushes, self.executor.logs[number].job, each.schema, each.chunks[0].batch)
            for number, each in pushed.items()
        }
        return read_snapshot(self._query, self.snapshot(), probes=probes)

    def _apply(self, arrivals: Sequence[Arrival]) -> Outcome:
        executor = self.executor
        if not arrivals:
            return self._query.result(executor.graph, None, None, executor.stats)
        try:
            return self._results_of(arrivals)
        except BaseException as error:
            if self._is_undone(error):
                raise
            self._fail(error)

    def _fail(self, error: BaseException) -> NoReturn:
        """Refuse all further calls, since the state may have changed in part, and raise the error for this one."""
        failure = error if isinstance(error, StateError) else state_error(error, self._memory_advice)
        self._refusal = f"This stream cannot go on; restore a snapshot, or start again. {failure}"
        self.executor.resources.close()
        if failure is error or not isinstance(error, Exception):
            raise error
        raise failure from error

    def _results_of(self, arrivals: Sequence[Arrival]) -> Outcome:
        executor, threads = self.executor, self.executor.resources.threads
        results = [result for each in arrivals for _, result, _ in drive_one(executor, each, threads)]
        results += executor.catch_up(counts_too=False)
        return results[0] if len(results) == 1 else self._query.concatenated(results)

    def _is_undone(self, error: BaseException) -> bool:
        """Whether the state is as it was before the call that raised this, so that the session can go on."""
        return False

    def advance(self, numbers: Sequence[int], advances: Sequence[Advance]) -> Outcome:
        """Move the time of the logs with these numbers."""
        with self.lock:
            self._check_usable()
            executor, logs = self.executor, self.executor.logs.copy()
            for number in numbers:
                with self._query.naming(number):
                    if logs[number].is_typed:
                        check_advances(logs[number].plan, advances)
                    else:  # There is no tick to count in yet, so the moves are kept, and a blank plan answers.
                        logs[number] = LogState.begin(logs[number].job, None, [*logs[number].advances, *advances])
            if any(map(is_not, logs, executor.logs)):
                executor.take_over(executor.dump().replanned(logs))
            typed = [(number, logs[number]) for number in numbers if logs[number].is_typed]
            for _, log in typed:
                if log.provisional:
                    log.advances = [*log.advances, *advances]
            return self._apply([Arrival(number, move_of(log.plan, each)) for number, log in typed for each in advances])

    def snapshot(self) -> bytes:
        with self.lock, within_memory(self._memory_advice):
            self._check_usable()
            write_snapshot(file := io.BytesIO(), self.executor.dump())
            return file.getvalue()

    def finish(self) -> Outcome:
        with self.lock:
            self._check_usable()
            result = self._apply([Arrival(number, FINISH) for number in range(len(self._readers))])
            self._refusal = "This stream has finished. Start another, or restore a snapshot from before finish()."
            self._direct = None
            self.executor.close()
            self.executor.resources.close()
            self._query.warn_of_each_log(self.executor.stats, warn_if_loss_is_missed)
            return result


def _as_schema(schema: Any) -> pa.Schema:
    try:
        return pa.schema(schema)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise JobError(f"schema must be a pyarrow Schema, or what pyarrow.schema takes: {error}") from None


def _refuse_looking_ahead(query: Query[Any, Any]) -> None:
    if name := next(filter(None, map(option_that_looks_ahead, query.jobs)), None):
        raise JobError(f"{name} looks ahead in the log, which a stream cannot. Use run, replay or write.")
