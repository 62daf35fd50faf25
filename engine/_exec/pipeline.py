"""The segments of a running graph, each on its backend. Those after the first run on the caller's thread."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from engine._exec.backends import Backend, LocalBackend
from engine._exec.disk.backlog import Drained
from engine._exec.exchange import Exchange, OrderedExchange
from engine._exec.shard import Output
from engine._graph.contract import Message
from engine._graph.graph import Segment
from engine._graph.query import RunState
from engine._graph.tables import Tables, rows_of_tables
from engine._plan.timing import END, UNSET
from engine._run.counts import Size
from engine._run.resources import Resources
from engine._run.steps import NO_STEPS, START, Moment, Steps, moment_after, step_to

_HELD_WINDOWS = "the results of one window, which fill, rank or then take together. Use shorter windows, or having"


class Pipeline:
    def __init__(self, state: RunState, resources: Resources, entry: Backend | None = None) -> None:
        """Load the state. The first segment runs on `entry`, or else in this process."""
        self._resources, (first, *later), self.logs = resources, state.graph.segments, list(state.logs)
        self.entry = entry or LocalBackend(first, resources, resources.threads)
        self.later = [LocalBackend(segment, resources, 1) for segment in later]
        self.backends = [self.entry, *self.later]
        self._exchanges = [Exchange() if each.order is None else OrderedExchange(each.order) for each in later]
        self.room = END if resources.memory_limit is None else resources.memory_limit
        """The bytes that the state of each keyed segment may take in memory."""
        self.share_room(sum(log.status["state_bytes"] for log in state.logs))
        reached = [log.reached for log in state.logs]
        try:
            for backend in self.backends:
                backend.load(reached, rows_of_tables(state.tables, backend.segment.owners), self.room)
                if backend is not self.backends[-1]:
                    steps = self._output_steps(backend.segment, step_to(*reached[0]), reached, backend.size.hold)
                    reached = [moment_after(steps, START)]
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> Size:
        return sum((backend.size for backend in self.later), self.entry.size) if self.later else self.entry.size

    def share_room(self, beside: int) -> int:
        """Work out `room`, given the bytes of the logs' own state. Return all the bytes that cannot go to disk."""
        fixed = beside + sum(each.size.state_bytes for each in self.later if not each.segment.is_keyed)
        fixed += sum(exchange.held_bytes for exchange in self._exchanges)
        if self._resources.spill is not None:
            self.room = self._resources.room_beside(fixed) // sum(each.segment.is_keyed for each in self.backends)
        return fixed

    def causes_of_size(self, *, only_fixed: bool) -> Counter[str]:
        backends = (each for each in self.backends if not (only_fixed and each.segment.is_keyed))
        held = Counter({_HELD_WINDOWS: sum(exchange.held_bytes for exchange in self._exchanges)})
        return sum((backend.causes_of_size() for backend in backends), held)

    def forward(
        self, number: int, outputs: Sequence[Output], steps: Steps, reached: Sequence[Moment], *, in_parts: bool = False
    ) -> Iterator[pa.Table | None]:
        """Take the latest output of each shard of one segment through the rest, and yield the graph's results.

        `steps` are those that the segment has had with this batch, and have brought its inputs to `reached`.
        """
        segment = self.backends[number].segment
        if number == len(self.later):
            yield from (output.rows for output in outputs if output.rows is not None)
            return
        messages: Iterable[Message[Any]]
        if segment.is_keyed:
            # Each shard or bucket may have seen only some of the steps, so the node works out those of its output.
            steps = self._output_steps(segment, steps, reached, min(output.size.hold for output in outputs))
            messages = self._exchanges[number].take(outputs, steps, in_parts=in_parts)
        else:
            messages = (Message(output.rows, output.steps) for output in outputs)
        for message in messages:
            if message.rows is not None or len(message.steps):
                yield from self._process(number + 1, message)

    def _output_steps(self, segment: Segment, steps: Steps, reached: Sequence[Moment], hold: int) -> Steps:
        """Return the steps of a segment's output. The last before the end is the same whichever log ends first."""
        steps = segment.output_steps(steps, reached, hold)
        if len(reached) == 1 or all(watermark != END for watermark, _ in reached):
            return steps
        if moment_after(segment.output_steps(NO_STEPS, reached, END), START)[0] != END:
            return steps
        watermark, last = moment_after(steps, START)[0], self._watermark_before_end(reached)
        if watermark == END:
            return np.concatenate([step_to(last, UNSET), steps])
        # Only rows that the segment holds keep its output from ending, and they may lie past that last watermark.
        return steps if last == UNSET else step_to(min(watermark, last), UNSET)

    def _watermark_before_end(self, reached: Sequence[Moment]) -> int:
        """Return the highest watermark that the first segment could have given, had its logs ended in any order."""
        marks = [UNSET]
        for port, log in enumerate(self.logs):
            almost = [*reached[:port], (log.time.watermark_before_end, UNSET), *reached[port + 1 :]]
            marks.append(moment_after(self.entry.segment.output_steps(NO_STEPS, almost, END), START)[0])
        return max(mark for mark in marks if mark != END)

    def _process(self, number: int, message: Message[Any]) -> Iterator[pa.Table | None]:
        backend = self.later[number - 1]
        if backend.wants_rebalance(self.room, 0):
            backend.rebalance(self.room)
        if backend.budget is not None and backend.backlog is None:
            backend.budget.note(0, message.rows)
        for piece in backend.pieces(0, message, self.room):
            yield from self._process_piece(number, backend, piece)

    def _process_piece(self, number: int, backend: LocalBackend, message: Message[Any]) -> Iterator[pa.Table | None]:
        if backend.backlog is not None:
            backend.backlog.add(0, message.rows, message.steps, None, self.room)
            if backend.backlog.is_overdue(self.room):
                yield from (each.rows for each in self.drain(number, backend))
            return
        (shard,) = backend.shards
        for output in shard.outputs(0, message.rows, message.steps):
            if output.last:
                backend.size = output.size
            yield from self.forward(number, [output], message.steps, shard.reached)

    def drain(self, number: int, backend: LocalBackend) -> Iterator[Drained]:
        """Take the rows that wait on disk through their segment, and its output through the later ones."""
        backlog = backend.backlog
        assert backlog is not None
        order = self.later[number].segment.order if number < len(self.later) else None
        forward = partial(self.forward, number, steps=backlog.steps(), reached=backlog.reached, in_parts=True)
        with closing(backlog.drain(self.room, self._resources.threads, order)) as draining:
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
                    yield from map(Drained, self.forward(number, [output], NO_STEPS, ()))
            elif not backlog.is_empty and (counts_too or backlog.may_emit):
                # Only the logs' own rows are accounted for.
                yield from (Drained(each.rows) if number else each for each in self.drain(number, backend))

    def dump(self) -> Tables:
        return {table: batches for backend in self.backends for table, batches in backend.dump().items()}

    def close(self) -> None:
        for backend in self.backends:
            backend.close()
