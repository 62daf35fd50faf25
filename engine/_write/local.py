"""The `Writer` of a call that runs in this process."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any, Generic

from engine._exec.executor import Executor, Work
from engine._exec.replay import Replay
from engine._graph.query import Account
from engine._run.program import Phase
from engine._run.result_base import tables_of
from engine._write.call import Call
from engine._write.tables import ResultWriter, Staged


class LocalWriter(Generic[Account]):
    def __init__(self, call: Call[Account]) -> None:
        self.executor: Executor[Any, Account] = call.start_executor(call.resources)
        self._call, self._files = call, ResultWriter(call.folder.staging, call.request.sinks)

    def run(self, is_due: Callable[[int], bool]) -> Generator[Phase, None, None]:
        call, executor = self._call, self.executor

        def pause(work: Work) -> bool:
            if (prepared := work.scanned.prepared) is None:
                return False
            call.take(work.log, prepared, executor.logs[work.log].time.watermark)
            return is_due(sum(log.intake.rows for log in executor.logs))

        pieces = [partial(each.pieces_for_checkpoints, call.request.checkpoint_every) for each in call.inputs]
        replay = Replay(executor, [each.log for each in call.inputs], pieces)
        with closing(
            replay.read(None if call.request.checkpoint is None else pause, finish=call.request.finish)
        ) as turns:
            for _, result, phase in turns:
                with call.folder.writing():
                    self._files.add(tables_of(result))
                yield phase

    def take_staged(self) -> Staged:
        return self._files.take()

    def close(self) -> None:
        self._files.abandon()
        self.executor.close()
