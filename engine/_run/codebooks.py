"""Decides which batches get codebooks. They change the speed, and never the result."""

from collections.abc import Callable

from engine import _core
from engine._spec.options import Options
from engine._spec.windows import Session

LEAST_ROWS = 1 << 12
_BATCHES_TO_REST = 16


class Codebooks:
    """Dictionary-encodes keys and partitions. After finding too many values, it skips the next few batches."""

    def __init__(self, job: Options) -> None:
        self._rests: dict[Callable[[_core.Batch], bool], int] = {}
        if not isinstance(job.window, Session):
            self._rests[_core.Batch.number_keys] = 0
        if job.partition is not None or job.align is not None:
            self._rests[_core.Batch.number_partitions] = 0

    def add_to(self, batch: _core.Batch) -> None:
        if batch.rows < LEAST_ROWS:
            return
        for attempt, rest in self._rests.items():
            self._rests[attempt] = rest - 1 if rest else 0 if attempt(batch) else _BATCHES_TO_REST
