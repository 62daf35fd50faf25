"""The segments of a running graph, each on its backend. The caller's thread takes rows through the later ones."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import pyarrow as pa

from engine._exec.backends import Backend, LocalBackend
from engine._exec.disk.backlog import Drained
from engine._exec.exchange import Exchange, OrderedExchange
from engine._exec.shard import Output
from engine._exec.sharded import in_shards
from engine._exec.watermarks import Watermarks
from engine._graph.contract import Message
from engine._graph.graph import Link
from engine._graph.query import RunState
from engine._graph.segment import Segment
from engine._graph.tables import Tables, rows_of_tables
from engine._plan.timing import END
from engine._run.counts import Size
from engine._run.resources import Resources
from engine._run.steps import CLOCK, NO_STEPS, START, Moment, Steps, moment_after

_HELD_WINDOWS = "the results of one window, which fill, rank or then take together. Use shorter windows, or having"


class Pipeline:
    def __init__(self, state: RunState, resources: Resources, entry: Backend | None = None) -> None:
        """Load the state. The first segment runs on `entry`, or else in this process."""
        self._resources, self._graph, self.logs = resources, state.graph, list(state.logs)
        first, *later = state.graph.segments
        self.entry = entry or LocalBackend(first, resources, resources.threads)
        self.later = [LocalBackend(segment, resources, resources.threads) for segment in later]
        self.backends = [self.entry, *self.later]
        self._watermarks, self._rows_taken = Watermarks(state.graph, self.logs), Counter[int]()
        self._exchanges: list[dict[Link, Exchange]] = [{} for _ in self.backends]
        """For each segment, an exchange for each link that leaves it."""
        for link in state.graph.links:
            order = state.graph.segments[link.consumer].order
            self._exchanges[link.producer][link] = Exchange() if order is None else OrderedExchange(order)
        self.room = END if resources.memory_limit is None else resources.memory_limit
        """The bytes that the state of each keyed segment may take in memory."""
        self.share_room(sum(log.status["state_bytes"] for log in state.logs))
        try:
            self._load(state.tables)
        except BaseException:
            self.close()
            raise

    def _load(self, tables: Tables) -> None:
        reached = [[START] * len(backend.segment.sources) for backend in self.backends]
        reached[0] = [log.reached for log in self.logs]
        for backend, own, exchanges in zip(self.backends, reached, self._exchanges, strict=True):
            backend.load(own, rows_of_tables(tables, backend.segment.owners), self.room)
            for link in exchanges:
                reached[link.consumer][link.port] = self._watermarks.moment_on(link, own, backend.size.hold)

    @property
    def size(self) -> Size:
        return sum((backend.size for backend in self.later), self.entry.size) if self.later else self.entry.size

    def share_room(self, beside: int) -> int:
        """Work out `room`, given the bytes of the logs' own state. Return all the bytes that cannot go to disk."""
        fixed = beside + sum(each.size.state_bytes for each in self.backends if not each.segment.is_keyed)
        fixed += self._held_bytes()
        if self._resources.spill is not None:
            keyed = sum(each.segment.is_keyed for each in self.backends)
            self.room = self._resources.room_beside(fixed) // max(keyed, 1)
        return fixed

    def _held_bytes(self) -> int:
        return sum(exchange.held_bytes for exchanges in self._exchanges for exchange in exchanges.values())

    def causes_of_size(self, *, only_fixed: bool) -> Counter[str]:
        backends = (each for each in self.backends if not (only_fixed and each.segment.is_keyed))
        return sum((backend.causes_of_size() for backend in backends), Counter({_HELD_WINDOWS: self._held_bytes()}))

    def forward(
        self, number: int, outputs: Sequence[Output], steps: Steps, reached: Sequence[Moment], *, in_parts: bool = False
    ) -> Iterator[pa.Table | None]:
        """Take the latest output of each shard of one segment through the rest, and yield the graph's results.

        `steps` are those that the segment has had with this batch, and have brought its inputs to `reached`.
        """
        if not (exchanges := self._exchanges[number]):
            yield from (output.rows for output in outputs if output.rows is not None)
        elif self.backends[number].segment.is_keyed:
            # Each shard or bucket may have seen only some of the steps, so the node works out those of its output.
            steps = self._watermarks.steps_after(number, steps, reached, min(output.size.hold for output in outputs))
            for link, exchange in exchanges.items():
                for message in exchange.take(outputs, steps, in_parts=in_parts):
                    yield from self._process(link, message)
        else:
            for output in outputs:
                own = self._watermarks.with_last_before_end(number, output.steps, reached)
                for link in exchanges:
                    if link.outlet == output.outlet:
                        yield from self._process(link, Message(output.rows, own))

    def _process(self, link: Link, message: Message[Any]) -> Iterator[pa.Table | None]:
        if message.rows is None and not len(message.steps):
            return
        number, port, backend = link.consumer, link.port, self.later[link.consumer - 1]
        message = Message(message.rows, self.with_final_clock(backend.segment, message.steps), message.last)
        if backend.segment.is_keyed and message.rows is not None:
            self._rows_taken[number] += message.rows.count_of_rows
        if backend.wants_rebalance(self.room, self._rows_taken[number]):
            backend.rebalance(self.room)
        if backend.budget is not None and backend.backlog is None:
            backend.budget.note(port, message.rows)
        for piece in backend.pieces(port, message, self.room):
            if backend.backlog is None:
                yield from in_shards(backend, port, piece, self._resources.threads, partial(self.forward, number))
                continue
            backend.backlog.add(port, piece.rows, piece.steps, None, self.room)
            if backend.backlog.is_overdue(self.room):
                yield from (each.rows for each in self.drain(number, backend))

    def with_final_clock(self, segment: Segment, steps: Steps) -> Steps:
        """Return the steps for a segment. If they end its input, the last has the clock that the segment asks for."""
        if moment_after(steps, START)[0] != END or (clock := segment.nodes[0].final_clock(self.logs)) is None:
            return steps
        steps = steps.copy()
        steps[-1, CLOCK] = clock
        return steps

    def drain(self, number: int, backend: LocalBackend) -> Iterator[Drained]:
        """Take the rows that wait on disk through their segment, and its output through the later ones."""
        backlog = backend.backlog
        assert backlog is not None
        forward = partial(self.forward, number, steps=backlog.steps(), reached=backlog.reached, in_parts=True)
        with closing(backlog.drain(self.room, self._resources.threads, self._graph.order_after(number))) as draining:
            for drained in draining:
                yield drained._replace(rows=None)
                if drained.rows is not None:
                    yield from map(Drained, forward([Output(drained.rows, False)]))
        backend.size = backlog.size
        yield from map(Drained, forward([Output(None, True, size=backend.size)]))
        yield Drained()

    def catch_up(self, *, counts_too: bool) -> Iterator[Drained]:
        """Work off all that waits. Without `counts_too`, rows that can give no result go on waiting."""
        for number, backend in enumerate(self.backends):
            if not isinstance(backend, LocalBackend):
                continue
            if (backlog := backend.backlog) is None:
                for output in backend.shards[0].flush() if counts_too else ():
                    yield from map(Drained, self.forward(number, [output], NO_STEPS, backend.reached))
            elif not backlog.is_empty and (counts_too or backlog.may_emit):
                # Only the logs' own rows are accounted for.
                yield from (Drained(each.rows) if number else each for each in self.drain(number, backend))

    def dump(self) -> Tables:
        return {table: batches for backend in self.backends for table, batches in backend.dump().items()}

    def close(self) -> None:
        for backend in self.backends:
            backend.close()
