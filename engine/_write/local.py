"""Carries out a call of `Job.write` in this process."""

from contextlib import closing

from engine._run.feeds import Position
from engine._run.replay import Replay
from engine._run.results import Stats
from engine._run.runtime import Runtime
from engine._snapshot.state import Capture
from engine._write.call import Call
from engine._write.cursor import Cutter
from engine._write.signals import HeldSignals
from engine._write.tables import ResultWriter


def write_locally(call: Call) -> Stats:
    runtime = Runtime(call.log.plan, call.resources) if call.snapshot is None else call.snapshot.restore(call.resources)
    replay, writer = Replay(call.log, runtime), ResultWriter(call.folder.staging)
    try:
        if call.request.checkpoint is None:
            _write_whole(call, replay, writer)
        else:
            _Checkpointed(call, replay, writer).write()
    finally:
        writer.abandon()
        runtime.close()
    return runtime.stats


def _write_whole(call: Call, replay: Replay, writer: ResultWriter) -> None:
    with closing(iter(replay)) as results:
        for result in results:
            with call.folder.writing():
                writer.add(result)
    with call.folder.writing():
        staged = writer.take(call.log.plan, call.tables_without_files)
    call.commit(staged, replay.runtime.stats, None, end=True)


class _Checkpointed:
    def __init__(self, call: Call, replay: Replay, writer: ResultWriter) -> None:
        self._call, self._replay, self._runtime, self._writer = call, replay, replay.runtime, writer
        self._cutter, self._signals = Cutter(call.request.checkpoint_every), HeldSignals()
        self._rows = self._rows_at_piece = self._rows_at_checkpoint = self._runtime.stats.rows
        self._piece: tuple[str | None, int] | None = None

    def write(self) -> None:
        call = self._call
        parts = self._replay.parts(lambda: self._cutter.pieces(call.pieces()))
        with self._signals:
            with closing(self._replay.steps(parts, self._is_due)) as steps:
                for step in steps:
                    self._note(step.position, step.result.stats.rows)
                    with call.folder.writing():
                        self._writer.add(step.result)
                    if step.paused:
                        self._commit(end=False)
                        self._signals.deliver()
            if call.request.finish:
                result = self._replay.finish()
                with call.folder.writing():
                    self._writer.add(result)
            self._commit(end=True)
            self._signals.deliver()

    def _is_due(self, position: Position, rows: int) -> bool:
        """Any thread asks, in the order of the batches."""
        interval = self._call.interval(self._runtime.stats.open_windows)
        return self._signals.pending is not None or rows - self._rows_at_checkpoint >= interval

    def _note(self, position: Position, rows: int) -> None:
        piece = position.file, position.piece
        if piece != self._piece:
            self._piece, self._rows_at_piece = piece, self._rows
        if self._call.ledger is not None and position.file is not None:
            last = self._cutter.last_pieces.get(piece) == rows - self._rows_at_piece
            self._call.ledger.note(position.file, rows - self._rows, last=last)
        self._rows = rows

    def _commit(self, *, end: bool) -> None:
        call, runtime = self._call, self._runtime
        with call.folder.writing():
            staged = self._writer.take(runtime.plan, call.tables_without_files if end else ())
        call.commit(staged, runtime.stats, Capture.of(runtime), end=end)
        self._rows_at_checkpoint = self._rows
