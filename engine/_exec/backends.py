"""Where the state of one segment lives. In this process it is in memory, and moves to disk and back as it must."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import chain
from operator import add
from typing import Any

import pyarrow as pa

from engine import _core
from engine._arrow.rows import bytes_of
from engine._exec.budget import Budget
from engine._exec.disk.backlog import Backlog
from engine._exec.disk.buckets import state_in
from engine._exec.shard import Shard
from engine._graph.contract import Disk, Message, Operator
from engine._graph.node import Node
from engine._graph.segment import Segment
from engine._graph.tables import OnDisk, TableRows, Tables, as_tables, rows_of_tables
from engine._plan.timing import END
from engine._run.counts import EMPTY, Size
from engine._run.resources import Resources
from engine._run.scratch import Scratch
from engine._run.steps import Moment


class Backend(ABC):
    size = EMPTY
    """The size of the state when its results were last collected. State on disk takes no bytes."""
    budget: Budget | None = None
    """The memory budget, if the backend must keep keyed state within a limit in this process."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment

    @abstractmethod
    def load(self, reached: Sequence[Moment], state: Iterator[TableRows], room: int) -> None:
        """Start at these times, from this state."""

    @abstractmethod
    def dump(self) -> Tables: ...

    def causes_of_size(self) -> Counter[str]:
        return Counter({self.segment.stateful[-1].cause_of_size(self.size): self.size.state_bytes})

    def close(self) -> None:  # noqa: B027
        """Let go of the state."""

    def _measured(self, state: Iterable[TableRows]) -> Iterator[TableRows]:
        """Pass on state that is not to be in memory, and work out its size on the way."""
        self.size = EMPTY
        for table, rows in state:
            self.size += self.segment.measure(table, rows)
            yield table, rows


class LocalBackend(Backend):
    """Keeps a segment in this process: in `shards` or, while its state is on disk, in a `backlog`."""

    def __init__(self, segment: Segment, resources: Resources, most_shards: int) -> None:
        super().__init__(segment)
        self._resources, self._most_shards = resources, min(most_shards, _core.KEY_GROUPS) if segment.can_split else 1
        self._scratch: Scratch | None = None
        """The files of a keyed segment, whose whole state can go to disk."""
        self._disk: Disk | None = None
        """The disk of any other segment, whose operators can only make room."""
        if resources.spill is not None and segment.is_keyed:
            self._scratch = Scratch(resources.spill.new_path)
        elif resources.spill is not None:
            room = max(resources.room_beside(0), Scratch.LEAST_ROOM) // 2
            self._disk = Disk(Scratch(resources.spill.new_path), room, resources.spill_limit)
        self.shards: list[Shard] = []
        self.backlog: Backlog | None = None
        self.budget = Budget(segment) if resources.memory_limit is not None and segment.is_keyed else None

    def load(self, reached: Sequence[Moment], state: Iterator[TableRows], room: int) -> None:
        if self._disk is not None:
            self._share_out(reached, state, 1)
            return
        if self._scratch is None:
            batches = list(state)
            # Splitting first saves moving a large state.
            rows = sum(each.num_rows for _, each in batches)
            self._share_out(reached, batches, self._most_shards if self._is_worth_splitting(Size(rows), rows) else 1)
            return
        self._share_out(reached, (), 1)
        for table, batch in state:
            if self.shards[0].size.state_bytes + 2 * bytes_of(batch) > room:
                self._spill(chain([(table, batch)], state))
                return
            self.shards[0].load(self._noting([(table, batch)]))
        self.size = self.shards[0].size

    def _share_out(self, reached: Sequence[Moment], state: Iterable[TableRows], count: int) -> None:
        # With spill, state moves before it grows too large, and the executor checks what cannot move.
        limit = self._resources.memory_limit if self._resources.spill is None else END
        self.shards = [Shard(self.segment, reached, self._disk, limit) for _ in range(count)]
        for shard, rows in self.segment.shares(self._noting(state), count):
            self.shards[shard].load([rows])
        self.size = reduce(add, [shard.size for shard in self.shards])

    @property
    def reached(self) -> list[Moment]:
        """Where time stands on each input."""
        return self.shards[0].reached if self.backlog is None else self.backlog.reached

    def _noting(self, state: Iterable[TableRows]) -> Iterable[TableRows]:
        return state if self.budget is None else self.budget.noting(state)

    def pieces(self, port: int, message: Message[Any], room: int) -> Iterator[Message[Any]]:
        """Cut a message whose rows the budget has noted. The state goes to disk before a piece that does not fit.

        The caller must apply each piece, and update `size`, before it asks for the next.
        """
        while self.budget is not None and self.backlog is None:
            head, rest, fits = self.budget.cut(port, message, self.size, self.shards[0].reached[port], room)
            if not fits and self._scratch is not None:
                self._spill()
            elif rest is None:
                break
            else:
                yield head
                message = rest
        yield message

    def _is_worth_splitting(self, size: Size, rows: int, most: int = _core.KEY_GROUPS) -> bool:
        if len(self.shards) >= min(self._most_shards, most) or self._most_shards == 1:
            return False
        return self.segment.stateful[-1].is_worth_splitting(size, rows, self._most_shards)

    def _has_outgrown(self, room: int) -> bool:
        return self._scratch is not None and self.size.state_bytes > room

    def wants_rebalance(self, room: int, rows: int, most_shards: int = _core.KEY_GROUPS) -> bool:
        """Whether the state should go to disk, come back, or be split. The logs have had so many `rows`."""
        if self.backlog is None:
            return self._has_outgrown(room) or self._is_worth_splitting(self.size, rows, most_shards)
        return self.backlog.has_just_drained and 8 * self.backlog.buckets.saved_bytes < room

    def rebalance(self, room: int, most_shards: int = _core.KEY_GROUPS) -> None:
        if (backlog := self.backlog) is not None and self._scratch is not None:
            self._share_out(backlog.reached, rows_of_tables(self.dump(), self.segment.owners), 1)
            self.backlog = None
            self._scratch.keep_only(())
        elif self._has_outgrown(room):
            self._spill()
        else:
            state = chain.from_iterable(map(Shard.dump, self.shards))
            self._share_out(self.shards[0].reached, state, min(self._most_shards, most_shards))

    def _spill(self, more: Iterable[TableRows] = ()) -> None:
        assert self._scratch is not None
        self.backlog = Backlog(self.segment, self.shards[0].reached, self._scratch, self._resources.spill_limit)
        self.budget = Budget(self.segment)
        shards = (self.shards.pop(0) for _ in range(len(self.shards)))
        self.backlog.buckets.add_state(self._measured(chain(chain.from_iterable(map(Shard.dump, shards)), more)))

    def dump(self) -> Tables:
        """Return the state. Any backlog must have been drained."""
        if self.backlog is not None:
            return state_in(self.backlog.buckets.all, self.segment.owners)
        if self._disk is not None:
            return {table: OnDisk(partial(self._dump_of, table)) for table in self.segment.owners}
        return as_tables(chain.from_iterable(map(Shard.dump, self.shards)))

    def _dump_of(self, table: str) -> Iterator[pa.RecordBatch]:
        operator = self.shards[0].operators[self.segment.owners[table]]
        return (rows for name, rows in operator.dump() if name == table and rows.num_rows)

    def operators(self, node: Node) -> Iterator[Operator[Any, Any]]:
        """Yield operators to look at, one at a time, that together hold the node's state."""
        if self.backlog is None:
            yield from (shard.operators[node] for shard in self.shards)
            return
        for table, rows in rows_of_tables(self.dump(), node.tables):
            shard = Shard(self.segment, self.backlog.reached)
            shard.load([(table, node.viewable(table, rows))])
            yield shard.operators[node]

    def causes_of_size(self) -> Counter[str]:
        return sum((shard.causes_of_size(self.size) for shard in self.shards), Counter[str]())

    def close(self) -> None:
        self.shards, self.backlog = [], None
        if self._disk is not None:
            self._disk.scratch.keep_only(())
        if self._scratch is not None:
            self._scratch.keep_only(())
