"""One call of `write`: its folders, its logs, and what it resumes from."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, Generic, Self

import pyarrow as pa

from engine._errors import AFRESH, FloodmarkError, JobError, warn
from engine._exec.backends import Backend
from engine._exec.executor import Executor
from engine._exec.replay import begun
from engine._graph.query import Account, Query, RunState
from engine._graph.segment import Segment
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._plan.widening import WiderTypes
from engine._run.log_state import LogState
from engine._run.prepare import Prepared, Preparer
from engine._run.reading import prepared_batches
from engine._run.resources import Resources
from engine._run.results import with_this_call
from engine._snapshot.checks import reading_snapshot
from engine._snapshot.pages import PageWriter
from engine._snapshot.state import read_snapshot, write_snapshot
from engine._sources.kafka.latest import with_fixed_start
from engine._sources.resuming import SavedCursor
from engine._spec.changes import note_upgrade
from engine._write.folder import Folder
from engine._write.inputs import Input
from engine._write.manifest import Status
from engine._write.output import tables_in
from engine._write.places import check_apart, check_output_folder
from engine._write.removed_input import check_rereadable
from engine._write.request import Request
from engine._write.routing import layout_of
from engine._write.store import MANIFEST
from engine._write.tables import Staged, check_writable, decoded, opened_rows, write_empty
from engine._write.watching import output_watcher


class Call(Generic[Account]):
    """One call of `write`. Within `with`, the folders are locked and the inputs are open."""

    _state: RunState

    def __init__(
        self,
        query: Query[Any, Account],
        sources: Sequence[object],
        request: Request,
        resources: Resources,
        widenings: Sequence[WiderTypes] = (),
    ) -> None:
        """`widenings` are those that earlier attempts at this call have asked for."""
        self.query, self.request, self.resources, self._widenings = query, request, resources, widenings
        self.inputs = inputs = list[Input]()
        if len(sources) > 1 and not (request.checkpoint and (request.checkpoint / MANIFEST).exists()):
            # Opening one topic waits for its first message, so every start is fixed before that.
            sources = [with_fixed_start(source, request.checkpoint) for source in sources]
        for number, (job, source) in enumerate(zip(query.jobs, sources, strict=True)):
            with query.naming(number):
                inputs.append(Input(job, source, resources))
        self.follows = any(each.follows for each in inputs)
        if self.follows and request.checkpoint is None:
            raise JobError("A log that is followed has no end at which to publish. Add checkpoint=DIR (--checkpoint).")
        self.folder = Folder(
            query.describe(),
            request.out,
            request.checkpoint,
            request.resume,
            overwrite=request.overwrite,
            follows=self.follows,
            tables=query.table_names,
            sinks=request.sinks,
        )
        check_output_folder(request, tables := tables_in(request.out, query.table_names))
        for each in inputs:
            check_apart(request, tables, each.files, each.locations)

    def start_executor(
        self, resources: Resources, entry: Callable[[Segment], Backend] | None = None
    ) -> Executor[Any, Account]:
        """Load the state that the call goes on from. The call lets go of it, so this can be done only once."""
        state, self._state = self._state, replace(self._state, tables={})
        with reading_snapshot() if state.tables else nullcontext():
            return Executor(state, resources, entry=entry)

    def settle_text(self) -> None:
        """Read each log until it has shown the text that the graph awaits, for workers that cannot make a new graph."""
        state = self._state.replanned(self._state.logs)
        graph = state.graph
        for number in sorted(graph.awaits_text):
            read = self.inputs[number]
            with self.query.naming(number):
                for prepared in prepared_batches(read.pieces(), Preparer(read.log.plan)):
                    graph = self.query.with_text_settled(graph, state.logs, number, prepared)
                    if number not in graph.awaits_text:
                        break
        self._state = state.replanned(state.logs, graph)

    def stats_with_this_call(self, stats: Account) -> Account:
        return stats if self.request.checkpoint is None else with_this_call(stats, self.folder.before)

    def idle_stats(self) -> Account:
        """Carry out a call that `is_done`. Its rewind takes effect only once the saved state has been loaded."""
        assert self.folder.last is not None
        with closing(self.start_executor(Resources() if self.resources.spill is None else self.resources)) as executor:
            saved: Any = executor.stats
        stats = self.stats_with_this_call(replace(saved, state_bytes=self.folder.last.stats.get("state_bytes", 0)))
        self.folder.commit_without_rows({name: table.schema for name, table in _no_results(self._state).items()})
        return stats

    def __enter__(self) -> Self:
        # A mistake in a new run leaves no folder behind.
        fresh = not self.folder.has_checkpoint
        if fresh:
            self.folder.check()
            self._open()
        self.folder.__enter__()
        try:
            if self.folder.last is not None or not fresh:
                self._open()
            self._open_sinks()
            self.folder.begin()
            self._check_columns()
        except BaseException as error:
            self.__exit__(None, error)
            raise
        return self

    def _open_sinks(self) -> None:
        folder = self.folder
        folder.deliveries.open(partial(layout_of, self.query, self.request.sinks), folder.committed)
        if folder.is_rewinding and folder.last is not None:
            folder.deliveries.check_rewind(folder.last)

    def _check_columns(self) -> None:
        """Have the sinks check the columns, as far as their types are known before any row is read."""
        logs = self._state.logs
        if not self.request.sinks or not all(log.is_typed for log in logs):
            return
        for name, table in _no_results(self._state).items():
            schema = decoded(table).schema
            if not all(log.plan.decided for log in logs):
                # Text has yet to show whether its times have a zone. The null type stands for any.
                schema = pa.schema([f.with_type(pa.null()) if pa.types.is_timestamp(f.type) else f for f in schema])
            self.folder.deliveries.check(name, pa.Table.from_batches([], schema))

    def __exit__(self, kind: object, error: BaseException | None, *trace: object) -> None:
        if isinstance(error, FloodmarkError) and self.folder.last is not None and self.request.checkpoint is not None:
            note_upgrade(error)
        self.folder.__exit__()

    def take(self, number: int, prepared: Prepared, watermark: int) -> None:
        """Note that these rows of a log have been taken, and have brought its watermark there."""
        read, history = self.inputs[number], self.folder.history
        history.see(number, len(prepared.times.events), _in_nanos(read.log.plan, watermark))
        if (leap := read.note(prepared, watermark)) is None:
            return
        call = history.note_leap(number, self.folder.last)
        back = f"go back to before it with rewind_to={call} and upgrade=True (--rewind-to {call} --upgrade)"
        afresh = f"rewind to a call before it with upgrade=True (--upgrade), if floodmark state shows one, or {AFRESH}"
        warn(
            f"{leap} If a wrong time moved it, guard the job with valid_range, max_future or confirm_rows, "
            f"and {back if call else afresh}.",
            again=True,
        )

    def _open(self) -> None:
        query, last, saved = self.query, self.folder.last, None
        if last is not None:
            probes = dict(enumerate(each.probe for each in self.inputs))
            saved = read_snapshot(
                query, *self.folder.read_snapshot(), upgrade=self.request.resume.upgrade, probes=probes
            )
        logs = []
        for number, name in enumerate(query.log_names):
            with query.naming(number):
                logs.append(self._open_input(number, name, None if saved is None else saved.logs[number]))
            self.folder.history.see(number, 0, _in_nanos(logs[-1].plan, logs[-1].time.watermark))
        self._state = RunState.begin(query, logs) if saved is None else saved.replanned(logs)
        check_writable(
            {name: each for name, each in _no_results(self._state).items() if name not in self.request.sinks}
        )
        if self.folder.is_rewinding:
            checkpoint, committed = self.request.checkpoint, self.folder.committed
            assert checkpoint is not None and committed is not None and last is not None
            for side, each in zip(last.places, self.inputs, strict=True):
                check_rereadable(checkpoint, committed, last, side, each)

    def _open_input(self, number: int, name: str, saved: LogState | None) -> LogState:
        """Open one input where its checkpoint left it, and return the state from which its log goes on."""
        read, folder, last, saved_cursor = self.inputs[number], self.request.checkpoint, self.folder.last, None
        if folder is not None and last is None:
            saved_cursor = SavedCursor(folder, None, None)
        elif folder is not None and last is not None:
            saved_cursor = SavedCursor(folder, last.input.get(name) if name else last.input, last.status)
        read.open(saved_cursor, saved, growing=not self.request.finish)
        plan = read.log.widen_again(wider for wider in self._widenings if wider.side == number)
        if saved is not None and (saved.is_typed or saved.time.watermark == END):
            log = saved.under(plan) if saved.is_typed else saved
        else:
            log = begun(self.query.jobs[number], read.log)
        log.intake.file_start = read.file_start
        return log

    @property
    def is_done(self) -> bool:
        """Whether an earlier call has left this one nothing to do."""
        status = None if self.folder.last is None else self.folder.last.status
        more = self.request.finish or any(each.cursor is not None and each.cursor.has_more for each in self.inputs)
        return status == "finished" or (status == "waiting" and not more and not self.folder.has_changed)

    def commit(self, staged: Staged, stats: Account, state: RunState, *, end: bool) -> None:
        """Commit output and state. With `end`, all input has been read and, if `request.finish`, all has fired."""
        if (watcher := output_watcher.get()) is None:
            self._commit(staged, stats, state, end=end)
            return
        name = self.query.output_name
        results = opened_rows(staged.get(name, []), for_sink=name in self.request.sinks)
        self._commit(staged, stats, state, end=end)
        for rows in chain(results, [_no_results(state)[name]] if end else []):
            watcher(rows)

    def _commit(self, staged: Staged, stats: Account, state: RunState, *, end: bool) -> None:
        status: Status = "running" if not end else "finished" if self.request.finish else "waiting"
        stats = self.stats_with_this_call(stats)
        tables, last = _no_results(state) if end else {}, self.folder.last
        with self.folder.writing():
            for name, table in tables.items():
                # A table with no files gets an empty one, so that its readers find the columns.
                for_sink = name in self.request.sinks
                if not staged.get(name) and not (last and last.has_written(name, for_sink=for_sink)):
                    staged[name] = [write_empty(self.folder.staging, table, for_sink=for_sink)]
        declared = {name: table.schema for name, table in tables.items()}
        if self.request.checkpoint is None:
            self.folder.commit(staged, declared, stats)
            return
        for cursor in (each.cursor for each in self.inputs if end and each.cursor is not None):
            cursor.reach_end()
        places = {
            name: each.cursor.to_json()
            for name, each in zip(self.query.log_names, self.inputs, strict=True)
            if each.cursor
        }

        def save(file: BinaryIO, pages: PageWriter) -> None:
            write_snapshot(file, state, pages)

        self.folder.commit(staged, declared, stats, status, save, places.get("", places))


def _no_results(state: RunState) -> Mapping[str, pa.Table]:
    return state.query.empty_tables(state.graph, state.logs)


def _in_nanos(plan: Plan, watermark: int) -> int | None:
    return None if watermark in (UNSET, END) else watermark * plan.timing.tick
