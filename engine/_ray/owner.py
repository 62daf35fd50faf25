"""Takes the first segment of a graph through one round, for one range of key groups.

Between rounds the state rests in files, so an owner that dies costs that round alone, and Ray's retry is all the
recovery there is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from engine._exec.backends import Backend
from engine._exec.budget import Budget
from engine._exec.disk.backlog import Backlog, Drained
from engine._exec.disk.buckets import Bucket, paths_of, state_in
from engine._exec.shard import Output, Shard, too_large
from engine._graph.contract import KeyedRows, Message, late_among
from engine._graph.graph import Graph, Segment
from engine._graph.tables import TableRows, Tables
from engine._plan.timing import END
from engine._ray.blueprint import GraphBlueprint
from engine._ray.parcels import Parcel
from engine._ray.staging import Allowance, Staging
from engine._run.counts import EMPTY, NOTHING, Counts, Size
from engine._run.steps import WATERMARK, Moment, Steps, moment_after, step_to
from engine._write.tables import Staged


@dataclass(frozen=True)
class OwnerState:
    reached: Sequence[Moment]
    buckets: Sequence[Bucket] = ()
    size: Size = EMPTY


@dataclass(frozen=True)
class Answer:
    counts: Sequence[Counts]
    """What the round adds to the account of each log."""
    emitted: int
    staged: Staged
    state: OwnerState
    forwarded: Path | None
    """A file of its output, if later segments are to take that."""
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
    ending: Sequence[int],
    state: OwnerState,
    *parcels: Parcel,
) -> Answer:
    """Take an owner's parcels, and then end the time of the logs that are `ending`."""
    query, owner = blueprint.query, _Owner(blueprint.graph(), staging, state, parcels, ending)
    counts, emitted = [NOTHING] * len(query.jobs), 0

    def rows_to_forward() -> Iterator[pa.RecordBatch]:
        nonlocal emitted
        limit, room = allowance
        for rows, late, losses in owner.in_memory(limit) if room is None else owner.on_disk(limit or 0, room):
            for each in losses:
                counts[each.log] += each.counts
            if late is not None:
                writer.add_table(query.table_name(late[0], "late"), late[1])
            if rows is not None and owner.forwards:
                yield from rows.to_batches()
            elif rows is not None:
                writer.add_table(query.output_name, rows)
                emitted += rows.num_rows

    with staging.writer() as writer:
        forwarded = staging.save(rows_to_forward())
        steps = np.concatenate([*owner.steps, step_to(*owner.state.reached[0])])
        return Answer(counts, emitted, writer.take(), owner.state, forwarded, steps)


class _Owner:
    """Runs one owner's round. `state` is up to date once `in_memory` or `on_disk` has ended."""

    def __init__(
        self, graph: Graph, staging: Staging, state: OwnerState, parcels: Sequence[Parcel], ending: Sequence[int]
    ) -> None:
        self._graph, self._segment, self._staging = graph, graph.segments[0], staging
        self.state, self._reached, self._parcels, self._ending = state, list(state.reached), parcels, ending
        self.forwards, self.steps = len(graph.segments) > 1, list[Steps]()

    def _batches(self) -> Iterator[tuple[Parcel, int, pa.RecordBatch | None, Steps]]:
        """Yield each batch with its parcel, its position there and its steps."""
        ends = (Parcel(log, step_to(END, self._reached[log][1])) for log in self._ending)
        for parcel in chain(self._parcels, ends):
            for start, rows, steps in self._segment.edges[parcel.log].in_batches(parcel.rows, parcel.steps):
                # The bundle was scanned with a watermark that may be too low: see `prefix`.
                before = self._reached[parcel.log]
                marks = steps[:, WATERMARK] = np.maximum(steps[:, WATERMARK], before[0])
                if self.forwards:
                    self.steps.append(steps[(marks > np.append(before[0], marks[:-1])) & (marks < END)])
                self._reached[parcel.log] = moment_after(steps, before)
                yield parcel, start, rows, steps

    def in_memory(self, limit: int | None) -> Iterator[Drained]:
        shard, budget = Shard(self._segment, self.state.reached, limit=limit), Budget(self._segment)
        shard.load(chain.from_iterable(map(Bucket.state, self.state.buckets)))
        for parcel, start, rows, steps in self._batches():
            if not start:
                shard.load(parcel.combined)
            log = parcel.log
            keyed = None if rows is None else self._segment.edges[log].restored(rows)
            for output in _outputs_within(limit, budget, shard, log, Message(keyed, steps)):
                late = late_among(output.losses)
                shown = None if late is None else (log, parcel.late_rows(self._graph.plans[log], start, late))
                yield Drained(output.rows, shown, output.losses)
        self.state = OwnerState(self._reached, [self._staging.store(shard.dump())], shard.size)

    def on_disk(self, limit: int, room: int) -> Iterator[Drained]:
        """Run the round with the state on disk. The parcels must have nothing `combined`."""
        backlog = Backlog(self._segment, self.state.reached, self._staging.scratch, limit, self.state.buckets)
        for parcel, start, rows, steps in self._batches():
            describe = partial(parcel.late_rows, self._graph.plans[parcel.log], start)
            backlog.add_portable(parcel.log, rows, steps, describe, room)
        yield from backlog.drain(room, 1, self._graph.segments[1].order if self.forwards else None)
        self.state = OwnerState(self._reached, backlog.buckets.all, backlog.size)


def _outputs_within(
    limit: int | None, budget: Budget, shard: Shard, log: int, message: Message[KeyedRows] | None
) -> Iterator[Output]:
    """Take a message through a shard in pieces, and raise as soon as one has taken the state past the limit."""
    if limit is not None and message is not None:
        budget.note(log, message.rows)
    while (head := message) is not None:
        message = None
        if limit is not None:
            head, message, _ = budget.cut(log, head, shard.size, shard.reached[log], limit)
        yield from shard.outputs(log, head.rows, head.steps)
        if limit is not None and (size := shard.size).state_bytes > limit:
            raise too_large(size.state_bytes, limit, shard.causes_of_size(size))
