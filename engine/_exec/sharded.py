"""Takes one message through the shards of a later segment, on threads if there is enough to do."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import reduce
from operator import add
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from engine import _core
from engine._exec.backends import LocalBackend
from engine._exec.shard import Output, taking_rows
from engine._graph.contract import KeyedRows, Message
from engine._run.driver import drive_one
from engine._run.program import Program
from engine._run.steps import Moment, Steps, moment_after

Forward: TypeAlias = Callable[[Sequence[Output], Steps, Sequence[Moment]], Iterator[pa.Table | None]]
"""Takes the latest output of each shard through the rest of the graph."""
_BYTES_PER_ROW = 32


def in_shards(
    backend: LocalBackend, port: int, message: Message[Any], threads: int, forward: Forward
) -> Iterator[pa.Table | None]:
    """Yield the graph's results of a message, for a segment whose state is in memory."""
    program = _Shards(backend, port, message, forward)
    if len(backend.shards) == 1:
        for output in backend.shards[0].outputs(port, message.rows, message.steps):
            yield from program.lead_up(None, [output])
        return
    with closing(drive_one(program, program, threads)) as turns:
        yield from (rows for _, rows, _ in turns if rows is not None)


class _Shards(Program["_Shards", None, Output, pa.Table | None]):
    """A program whose only item is itself."""

    nbytes = 0

    def __init__(self, backend: LocalBackend, port: int, message: Message[Any], forward: Forward) -> None:
        self._backend, self._port, self._message, self._forward = backend, port, message, forward
        self._reached = backend.reached
        self._reached[port] = moment_after(message.steps, self._reached[port])
        self._shares: Sequence[KeyedRows | None] = [None] * len(backend.shards)

    @property
    def branches(self) -> int:
        return len(self._shares)

    def scan(self, item: "_Shards") -> None:
        if (rows := self._message.rows) is None:
            return
        routes = _core.route(rows.batch, self.branches)
        if rows.positions is not None:
            routes = [route[np.isin(route, rows.positions, kind="table")] for route in routes]
        self._shares = [rows.only(route) for route in routes]

    def rows_in(self, work: None) -> int:
        """A step of time may release all that the shards hold."""
        rows, size = self._message.rows, self._backend.size
        held = size.open_windows + size.state_bytes // _BYTES_PER_ROW if len(self._message.steps) else 0
        return held if rows is None else held + int(rows.count_of_rows)

    def apply(self, work: None, branch: int) -> Output:
        return self._backend.shards[branch].apply(self._port, self._shares[branch], self._message.steps)

    def lead_up(self, work: None, latest: Sequence[Output]) -> Iterable[pa.Table | None]:
        if all(output.last for output in latest):
            self._backend.size = reduce(add, [output.size for output in latest])
        return self._forward(taking_rows(latest), self._message.steps, self._reached)

    def collect(self, work: None, applied: Sequence[Output]) -> None:
        """Every result has been given by `lead_up`."""
