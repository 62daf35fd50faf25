"""The `Writer` of a call that runs in this process."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from engine._run.intake import Scanned
from engine._run.program import Phase
from engine._run.replay import Replay, Turns
from engine._run.results import Stats
from engine._run.runtime import State
from engine._run.spill.runtime import runtime_for
from engine._sources.skipping import for_checkpoints
from engine._write.call import JobCall
from engine._write.tables import ResultWriter, Staged


class LocalWriter:
    def __init__(self, call: JobCall) -> None:
        snapshot, resources = call.snapshot, call.resources
        runtime = runtime_for(call.input.log.plan, resources) if snapshot is None else snapshot.restore(resources)
        runtime.intake.file_start = call.input.file_start
        self._replay = Replay(call.input.log, runtime)
        self._call, self._files = call, ResultWriter(call.folder.staging)

    @property
    def stats(self) -> Stats:
        return self._replay.runtime.stats

    def run(self, is_due: Callable[[int], bool]) -> Generator[Phase, None, None]:
        call, read, replay = self._call, self._call.input, self._replay

        def pause(work: Scanned) -> bool:
            assert work.prepared is not None
            call.take(read, work.prepared, self._replay.runtime.time.watermark)
            return is_due(work.stop_row)

        if read.cursor is None:
            yield from self._write(replay.read())
        else:
            every = call.request.checkpoint_every
            yield from self._write(replay.read(lambda: for_checkpoints(read.pieces(), every), pause))
        if call.request.finish:
            yield from self._write(replay.finish())

    def _write(self, turns: Turns) -> Iterator[Phase]:
        with closing(turns):
            for _, result, phase in turns:
                with self._call.folder.writing():
                    self._files.add({"windows": result.windows, "late": result.late, "rejected": result.rejected})
                yield phase

    def take_staged(self) -> Staged:
        return self._files.take()

    def dump(self) -> State:
        return self._replay.runtime.dump()

    def close(self) -> None:
        self._files.abandon()
        self._replay.runtime.close()
