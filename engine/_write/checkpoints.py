"""The one loop that decides when to commit, wherever the rows are worked on."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Protocol, TypeVar

from engine._run.program import Phase
from engine._write.call import Call
from engine._write.signals import HeldSignals
from engine._write.tables import Staged

DEFAULT_ROWS, DEFAULT_ROWS_PER_WINDOW = 25_000_000, 100


class _Progressing(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def open_windows(self) -> int: ...


Dumped = TypeVar("Dumped", covariant=True)
Tallied = TypeVar("Tallied", bound=_Progressing, covariant=True)


class Writer(Protocol[Dumped, Tallied]):
    """Works through what a `Call` has left to read, and stages the output."""

    @property
    def stats(self) -> Tallied: ...

    def run(self, is_due: Callable[[int], bool]) -> Generator[Phase, None, None]:
        """Wherever it could pause it asks `is_due`, with the rows so far. It tells the cursors of the rows taken."""

    def take_staged(self) -> Staged: ...

    def dump(self) -> Dumped:
        """When paused, or at the end."""

    def close(self) -> None: ...


def carry_out(call: Call[Dumped, Tallied], writer: Writer[Dumped, Tallied]) -> Tallied:
    checkpointing, rows_at_commit = call.request.checkpoint is not None, writer.stats.rows

    def is_due(rows: int) -> bool:
        # A checkpoint's cost follows the size of the state, and so does the default spacing.
        every = call.request.checkpoint_every or max(DEFAULT_ROWS, DEFAULT_ROWS_PER_WINDOW * writer.stats.open_windows)
        return checkpointing and (signals.pending is not None or rows - rows_at_commit >= every)

    with HeldSignals(active=checkpointing) as signals, closing(writer), closing(writer.run(is_due)) as phases:
        for phase in phases:
            if phase is Phase.PAUSED:
                commit(call, writer, end=False)
                rows_at_commit = writer.stats.rows
                signals.deliver()
            elif phase is Phase.MIDWAY:
                signals.stop_holding_ctrl_c()
        commit(call, writer, end=True)
        signals.deliver()
    return writer.stats


def commit(call: Call[Dumped, Tallied], writer: Writer[Dumped, Tallied], *, end: bool) -> None:
    with call.folder.writing():
        staged, state = writer.take_staged(), None if call.request.checkpoint is None else writer.dump()
    call.commit(staged, writer.stats, state, end=end)
