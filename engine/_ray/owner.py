"""Takes the first segment of a graph through one round, for one range of key groups.

Between rounds the state rests in files, so an owner that dies costs that round alone, and Ray's retry is all the
recovery there is.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from engine._arrow.blocks import BlockWriter, SavedBlock
from engine._exec.backends import Backend
from engine._exec.budget import Budget
from engine._exec.disk.backlog import Backlog, Drained
from engine._exec.disk.buckets import Bucket, paths_of, state_in
from engine._exec.shard import Output, Shard, too_large
from engine._graph.contract import Disk, KeyedRows, Message, late_among
from engine._graph.graph import Graph
from engine._graph.segment import Segment
from engine._graph.tables import TableRows, Tables
from engine._plan.timing import END
from engine._ray.blueprint import GraphBlueprint
from engine._ray.parcels import Parcel
from engine._ray.staging import Allowance, Staging
from engine._run.counts import EMPTY, NOTHING, Counts, Size
from engine._run.scratch import Scratch
from engine._run.steps import NO_STEPS, WATERMARK, Moment, Steps, moment_after, step_to
from engine._write.tables import Staged

_WithLate: TypeAlias = tuple[Output, tuple[int, pa.Table] | None]
"""An output, and any late rows with the number of their log."""


@dataclass(frozen=True)
class OwnerState:
    reached: Sequence[Moment]
    buckets: Sequence[Bucket] = ()
    size: Size = EMPTY


class Forwarded(NamedTuple):
    """One output of an owner, for later segments. Only a segment that has no key gives steps of its own."""

    rows: SavedBlock | None
    steps: Steps = NO_STEPS
    outlet: int = 0

    def output(self) -> Output:
        rows = None if self.rows is None else pa.Table.from_batches([self.rows.batch()])
        return Output(rows, False, self.steps, outlet=self.outlet)


@dataclass(frozen=True)
class Answer:
    counts: Sequence[Counts]
    """What the round adds to the account of each log."""
    emitted: int
    staged: Staged
    state: OwnerState
    forwarded: Sequence[Forwarded]
    """The rows that this owner emitted for the later segments of the graph, if there are any."""
    steps: Steps
    """The steps that later segments need."""


class Owners(Backend):
    """The driver's view of all the owners. It holds only the names of their files."""

    def __init__(self, staging: Staging, most: int, segment: Segment) -> None:
        super().__init__(segment)
        self._staging, self._count = staging, most if segment.can_split else 1
        self.states: list[OwnerState] = []

    @property
    def buckets(self) -> list[Bucket]:
        return [bucket for owner in self.states for bucket in owner.buckets]

    def load(self, reached: Sequence[Moment], state: Iterator[TableRows], room: int) -> None:
        buckets = [self._staging.store(()) for _ in range(self._count)]
        for owner, rows in self.segment.shares(self._measured(state), self._count):
            self._staging.store([rows], buckets[owner])
        self.states = [OwnerState(reached, [bucket]) for bucket in buckets]

    def dump(self) -> Tables:
        return state_in(self.buckets, self.segment.owners)

    def take(self, states: list[OwnerState]) -> None:
        """Go on to the states after a round, and remove the files of the earlier ones."""
        earlier, self.states = paths_of(self.buckets), states
        self.size = sum((each.size for each in states), EMPTY)
        for path in earlier - paths_of(self.buckets):
            Path(path).unlink(missing_ok=True)


def own(
    blueprint: GraphBlueprint,
    staging: Staging,
    allowance: Allowance,
    ending: Mapping[int, int | None],
    state: OwnerState,
    *parcels: Parcel,
) -> Answer:
    """Take an owner's parcels, and then end the time of the logs that are `ending`, each with any `final_clock`."""
    query, owner = blueprint.query, _Owner(blueprint.graph(), staging, state, parcels, ending)
    counts, emitted = [NOTHING] * len(query.jobs), 0
    with staging.writer() as writer, closing(_Forwarder(staging)) as forwarder:
        for output, late in owner.outputs(allowance):
            for each in output.losses:
                counts[each.log] += each.counts
            if late is not None:
                writer.add_table(query.table_name(late[0], "late"), late[1])
            if owner.forwards:
                forwarder.add(output)
            elif output.rows is not None:
                writer.add_table(query.output_name, output.rows)
                emitted += output.rows.num_rows
        steps = np.concatenate([*owner.steps, step_to(*owner.state.reached[0])])
        return Answer(counts, emitted, writer.take(), owner.state, forwarder.saved, steps)


class _Forwarder:
    """Saves an owner's outputs in one file, which it makes when the first rows come."""

    def __init__(self, staging: Staging) -> None:
        self._staging, self.saved = staging, list[Forwarded]()
        self._writer: BlockWriter | None = None

    def add(self, output: Output) -> None:
        # Only a table of one batch has steps among its rows.
        batches = [] if output.rows is None else [each for each in output.rows.to_batches() if each.num_rows]
        if batches:
            self._writer = writer = self._writer or self._staging.scratch.writer()
            self.saved += (Forwarded(writer.add(each), outlet=output.outlet) for each in batches)
        if len(output.steps):
            rows = self.saved.pop().rows if batches else None
            self.saved.append(Forwarded(rows, output.steps, output.outlet))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class _Owner:
    """Runs one owner's round. `state` is up to date once `outputs` has ended."""

    def __init__(
        self,
        graph: Graph,
        staging: Staging,
        state: OwnerState,
        parcels: Sequence[Parcel],
        ending: Mapping[int, int | None],
    ) -> None:
        self._graph, self._segment, self._staging = graph, graph.segments[0], staging
        self.state, self._reached, self._parcels, self._ending = state, list(state.reached), parcels, ending
        self.forwards, self.steps = len(graph.segments) > 1, list[Steps]()

    def _last_step(self, log: int, final_clock: int | None) -> Steps:
        """Return the step that ends a log. The coordinator has worked out `final_clock` with too low a watermark."""
        watermark, clock = self._reached[log]
        return step_to(END, clock if final_clock is None else min(max(final_clock, watermark), END - 1))

    def _batches(self) -> Iterator[tuple[Parcel, int, pa.RecordBatch | None, Steps]]:
        """Yield each batch with its parcel, its position there and its steps."""
        ends = (Parcel(log, self._last_step(log, clock)) for log, clock in self._ending.items())
        for parcel in chain(self._parcels, ends):
            for start, rows, steps in self._segment.edges[parcel.log].in_batches(parcel.rows, parcel.steps):
                # The bundle was scanned with a watermark that may be too low: see `prefix`.
                before = self._reached[parcel.log]
                marks = steps[:, WATERMARK] = np.maximum(steps[:, WATERMARK], before[0])
                if self.forwards and self._segment.is_keyed:
                    self.steps.append(steps[(marks > np.append(before[0], marks[:-1])) & (marks < END)])
                self._reached[parcel.log] = moment_after(steps, before)
                yield parcel, start, rows, steps

    def outputs(self, allowance: Allowance) -> Iterator[_WithLate]:
        limit, room = allowance
        if room is not None and self._segment.is_keyed:
            drained = self._on_disk(limit or 0, room)
            yield from ((Output(each.rows, False, losses=each.losses), each.late) for each in drained)
        elif room is not None:
            disk = Disk(self._staging.scratch, max(room, Scratch.LEAST_ROOM) // 2, limit or 0)
            yield from self._in_memory(limit, disk)
            disk.scratch.keep_only(())
        else:
            yield from self._in_memory(limit)

    def _in_memory(self, limit: int | None, disk: Disk | None = None) -> Iterator[_WithLate]:
        shard = Shard(self._segment, self.state.reached, disk, limit)
        budget = Budget(self._segment) if limit is not None and self._segment.is_keyed else None
        shard.load(chain.from_iterable(map(Bucket.state, self.state.buckets)))
        for parcel, start, rows, steps in self._batches():
            if not start:
                shard.load(parcel.combined)
            log = parcel.log
            keyed = None if rows is None else self._segment.edges[log].restored(rows)
            for output in _outputs_within(limit, budget, shard, log, Message(keyed, steps)):
                late = late_among(output.losses)
                shown = None if late is None else (log, parcel.late_rows(self._graph.plans[log], start, late))
                yield replace(output, steps=NO_STEPS) if self._segment.is_keyed else output, shown
        self.state = OwnerState(self._reached, [self._staging.store(shard.dump())], shard.size)

    def _on_disk(self, limit: int, room: int) -> Iterator[Drained]:
        """Run the round with the state on disk. The parcels must have nothing `combined`."""
        backlog = Backlog(self._segment, self.state.reached, self._staging.scratch, limit, self.state.buckets)
        for parcel, start, rows, steps in self._batches():
            describe = partial(parcel.late_rows, self._graph.plans[parcel.log], start)
            backlog.add_portable(parcel.log, rows, steps, describe, room)
        yield from backlog.drain(room, 1, self._graph.order_after(0))
        self.state = OwnerState(self._reached, backlog.buckets.all, backlog.size)


def _outputs_within(
    limit: int | None, budget: Budget | None, shard: Shard, log: int, message: Message[KeyedRows] | None
) -> Iterator[Output]:
    """Take a message through a shard in pieces, and raise as soon as one has taken the state past the limit."""
    if budget is not None and message is not None:
        budget.note(log, message.rows)
    while (head := message) is not None:
        message = None
        if budget is not None and limit is not None:
            head, message, _ = budget.cut(log, head, shard.size, shard.reached[log], limit)
        yield from shard.outputs(log, head.rows, head.steps)
        if limit is not None and (size := shard.size).state_bytes > limit:
            raise too_large(size.state_bytes, limit, shard.causes_of_size(size))
