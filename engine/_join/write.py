"""A call of `Join.write`, and its `Writer` in this process."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa

from engine._join.replay import JoinReplay, begun_side
from engine._join.results import JoinStats, tables_of, warn_of_each_side
from engine._join.runtime import JoinRuntime, JoinWork
from engine._join.sides import on_side, reading_job, side_needs
from engine._join.snapshot import JoinState, read_join_snapshot, write_join_snapshot
from engine._join.spilling import join_runtime_for
from engine._run.program import Phase
from engine._run.resources import Resources
from engine._run.unattended import warn_of_late_rows
from engine._snapshot.pages import Pages, PageWriter
from engine._sources.skipping import for_checkpoints
from engine._spec.joins import SIDES, JoinOptions, describe_join
from engine._write.call import Call, Request
from engine._write.inputs import Input
from engine._write.tables import ResultWriter, Staged


class JoinCall(Call[JoinState, JoinStats]):
    state: JoinState
    """To go on from. The runtime's shards are empty."""

    def __init__(self, join: JoinOptions, sources: Sequence[object], request: Request, resources: Resources) -> None:
        self._join, inputs = join, []
        for side, source in enumerate(sources):
            with on_side(side):
                inputs.append(
                    Input(reading_job(join, side), source, side_needs(join, side, resources.threads), resources)
                )
        super().__init__(describe_join(join), inputs, request, resources)

    def open(self, saved: tuple[bytes, Pages] | None, places: Any) -> None:
        state = snapshots = None
        if saved is not None:
            upgrade, probes = self.request.wishes.upgrade, [each.probe for each in self.inputs]
            state, snapshots = read_join_snapshot(
                self._join, saved[0], self.resources, saved[1], upgrade=upgrade, probes=probes
            )
        for side, (name, each) in enumerate(zip(SIDES, self.inputs, strict=True)):
            with on_side(side):
                bookmark = self.bookmark(None if places is None else places.get(name))
                each.open(bookmark, None if snapshots is None else snapshots[side], growing=not self.request.finish)
        if state is None:
            sides = [begun_side(self._join, side, each.log) for side, each in enumerate(self.inputs)]
            state = JoinState(join_runtime_for(self._join, sides, self.resources), [[], []])
        for run, each in zip(state.runtime.sides, self.inputs, strict=True):
            run.intake.file_start = each.file_start
        self.state = state

    def places(self) -> dict[str, Any]:
        return {name: each.cursor.to_json() for name, each in zip(SIDES, self.inputs, strict=True) if each.cursor}

    def no_results(self) -> Mapping[str, pa.Table]:
        return tables_of(self.state.runtime.result())

    def save(self, file: BinaryIO, pages: PageWriter, state: JoinState) -> None:
        write_join_snapshot(file, state, pages)

    def judge(self, stats: JoinStats) -> None:
        warn_of_each_side(self._join, stats, warn_of_late_rows)

    def saved_stats(self) -> JoinStats:
        assert self.folder.last is not None
        with closing(self.state.runtime) as runtime:
            runtime.load(self.state.held)
            return replace(runtime.stats, state_bytes=self.folder.last.stats.get("state_bytes", 0))


class LocalJoinWriter:
    def __init__(self, call: JoinCall) -> None:
        self._call, self._files = call, ResultWriter(call.folder.staging)
        self._replay = JoinReplay([each.log for each in call.inputs], call.state.runtime)
        self._runtime.load(call.state.held)
        call.state = call.state._replace(held=[[], []])

    @property
    def _runtime(self) -> JoinRuntime:
        return self._replay.runtime

    @property
    def stats(self) -> JoinStats:
        return self._runtime.stats

    def run(self, is_due: Callable[[int], bool]) -> Generator[Phase, None, None]:
        call, replay = self._call, self._replay

        def pause(work: JoinWork) -> bool:
            if work.scanned.prepared is None:
                return False
            runtime = self._runtime
            call.take(call.inputs[work.side], work.scanned.prepared, runtime.sides[work.side].time.watermark)
            return is_due(sum(side.intake.rows for side in runtime.sides))

        def pieces_of(read: Input) -> Any:
            return (
                read.pieces() if read.cursor is None else for_checkpoints(read.pieces(), call.request.checkpoint_every)
            )

        with closing(
            replay.read([partial(pieces_of, each) for each in call.inputs], pause, finish=call.request.finish)
        ) as turns:
            for _, result, phase in turns:
                with call.folder.writing():
                    self._files.add(tables_of(result))
                yield phase
        call.state = call.state._replace(runtime=self._runtime)

    def take_staged(self) -> Staged:
        return self._files.take()

    def dump(self) -> JoinState:
        return JoinState(self._runtime, self._runtime.held())

    def close(self) -> None:
        self._files.abandon()
        self._runtime.close()
