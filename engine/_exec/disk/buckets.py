"""State on disk in ranges of key groups, with the rows that have been deferred for each.

Draining loads each bucket into a shard in turn, and takes it through its rows. Keys never meet, so each gets the
results that it would have got at once.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, pairwise
from operator import attrgetter
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import int64_array
from engine._arrow.blocks import SavedBlock
from engine._arrow.rows import take_rows
from engine._errors import StateError
from engine._exec.budget import Budget
from engine._exec.disk.episodes import Episode, Share, replay_piece, shares_of, without_notes
from engine._exec.shard import Output, Shard
from engine._graph.contract import Disk, KeyedRows, Message
from engine._graph.edge import steps_among
from engine._graph.segment import Segment
from engine._graph.tables import OnDisk, TableRows
from engine._run.driver import side_by_side
from engine._run.scratch import Scratch, give_back_memory
from engine._run.steps import Moment

KeyGroups: TypeAlias = NDArray[np.uint16]
Numbered: TypeAlias = tuple[int, Output]
"""An output with the number of the shard that made it. Each shard's outputs are in order."""

FIRST_BUCKETS = 64
_MOST_WORKERS, _SPLIT_INTO = 8, 4
_MOST_BUFFERED = 16 << 20
_QUIET_BACKLOG = 4 << 30
_NO_OUTPUT: Numbered = 0, Output(None, False)


@dataclass
class Bucket:
    low: int
    high: int
    saved: list[tuple[str, SavedBlock]] = field(default_factory=list)
    """Blocks with the names of their tables, in the order in which they are to be loaded."""

    def state(self) -> Iterator[TableRows]:
        return ((table, block.batch()) for table, block in self.saved)


def state_in(buckets: Sequence[Bucket], tables: Iterable[str]) -> dict[str, OnDisk]:
    def read(table: str) -> Iterator[pa.RecordBatch]:
        return (block.batch() for bucket in buckets for name, block in bucket.saved if name == table)

    return {table: OnDisk(partial(read, table)) for table in tables}


def paths_of(buckets: Iterable[Bucket]) -> set[str]:
    return {block.path for bucket in buckets for _, block in bucket.saved}


def bytes_in(buckets: Iterable[Bucket]) -> int:
    return sum(block.size for bucket in buckets for _, block in bucket.saved)


class _Task(NamedTuple):
    bucket: Bucket
    origin: int
    """The number of the bucket for which rows were deferred. This bucket may be a part of that one."""
    reached: Sequence[Moment]
    done: int = 0
    """The number of episodes that its state has taken in whole."""
    rest: Sequence[Share] | None = None
    """What is left of the next episode, if its state has begun on that."""


class Buckets:
    def __init__(self, segment: Segment, scratch: Scratch, limit: int, saved: Sequence[Bucket] = ()) -> None:
        self._segment, self._scratch, self._limit = segment, scratch, limit
        edges = range(0, _core.KEY_GROUPS + 1, _core.KEY_GROUPS // FIRST_BUCKETS)
        self.all = list(saved) if len(saved) > 1 else [Bucket(low, high) for low, high in pairwise(edges)]
        self._backlog: list[tuple[Episode, dict[int, dict[int, SavedBlock]]]] = []
        """Each episode, with its blocks by bucket and by input."""
        self.backlog_bytes, self._shard_numbers = 0, count()
        if len(saved) == 1:
            self.add_state(saved[0].state())

    @property
    def saved_bytes(self) -> int:
        return bytes_in(self.all)

    def is_overdue(self, room: int, *, quiet: bool) -> bool:
        """Whether the deferred rows outweigh the state. While it is `quiet`, no result waits, so more may pile up."""
        if quiet:
            return self.backlog_bytes >= max(
                8 * self.saved_bytes, min(128 * max(room, Scratch.LEAST_ROOM), _QUIET_BACKLOG)
            )
        return self.backlog_bytes >= max(2 * self.saved_bytes, room)

    def add_state(self, state: Iterable[TableRows]) -> None:
        self._spread(state, self.all)
        give_back_memory()

    def _spread(self, state: Iterable[TableRows], buckets: Sequence[Bucket]) -> None:
        with self._scratch.writer() as writer:
            for table, rows in state:
                for number, share in _shares(rows, partial(self._segment.key_groups, table), buckets):
                    buckets[number].saved.append((table, writer.add(share)))

    def _key_groups(self, port: int, rows: pa.RecordBatch) -> KeyGroups:
        return _core.key_groups(self._segment.edges[port].keys_of(without_notes(rows)))

    def defer(self, episode: Episode, rows: Mapping[int, pa.RecordBatch]) -> None:
        blocks = defaultdict[int, dict[int, SavedBlock]](dict)
        with self._scratch.writer() as writer:
            for port, batch in rows.items():
                for number, share in _shares(batch, partial(self._key_groups, port), self.all):
                    blocks[number][port] = block = writer.add(share)
                    self.backlog_bytes += block.size
        self._backlog.append((episode, blocks))
        give_back_memory()

    def drain(self, reached: Sequence[Moment], room: int, threads: int) -> Generator[Numbered, None, None]:
        """Yield the outputs of every bucket, whose state is that at `reached`. The caller removes the old files."""
        workers = max(min(threads, _MOST_WORKERS, room // (4 * Scratch.LEAST_ROOM)), 1)
        tasks, drained = deque(_Task(each, number, reached) for number, each in enumerate(self.all)), list[Bucket]()
        disk = Disk(self._scratch, max(room // workers, Scratch.LEAST_ROOM), self._limit)
        yield from side_by_side([self._work(tasks, drained, disk) for _ in range(workers)])
        self.all, self._backlog, self.backlog_bytes = sorted(drained, key=attrgetter("low")), [], 0

    def _work(self, tasks: deque[_Task], drained: list[Bucket], disk: Disk) -> Generator[Numbered, None, None]:
        """The parts of a bucket stay with one worker, which keeps each key's results in order."""
        while True:
            try:
                own = [tasks.popleft()]
            except IndexError:
                return
            while own:
                yield from self._drain_one(own.pop(), own, drained, disk)
                give_back_memory()

    def _drain_one(self, task: _Task, more: list[_Task], drained: list[Bucket], disk: Disk) -> Iterator[Numbered]:
        """Drain one bucket or, before it outgrows its room, add tasks for its parts to `more`."""
        (bucket, origin, reached, done, rest), backlog = task, self._backlog
        can_split = bucket.high - bucket.low > 1
        if not bucket.saved and not any(origin in blocks for _, blocks in backlog[done:]):
            drained.append(bucket)
            return
        if can_split and 2 * bytes_in([bucket]) > disk.room:
            more += self._split(task, bucket.state())
            yield _NO_OUTPUT
            return
        shard, shard_number = Shard(self._segment, reached, disk), next(self._shard_numbers)
        budget = Budget(self._segment)
        for state in budget.noting(bucket.state()):
            try:
                shard.load([state])
            except ValueError as error:
                raise StateError(
                    f"The saved state is damaged: {error}. Use another copy, or an earlier one."
                ) from error
            if not can_split and shard.size.state_bytes > disk.room:
                shard.make_room(disk.limit)
        for number, (episode, blocks) in enumerate(backlog[done:], done):
            shares = rest if number == done and rest is not None else shares_of(episode, blocks.get(origin, {}))
            batches = deque(batch for share in shares for batch in self._in_batches(task, share))
            while batches:
                port, noted, steps = share = batches.popleft()
                rows = None if noted is None else self._segment.edges[port].restored(without_notes(noted))
                budget.note(port, rows)
                message: Message[KeyedRows] | None = Message(rows, steps)
                while message is not None:
                    head, later, fits = budget.cut(port, message, shard.size, shard.reached[port], disk.room)
                    if can_split and not fits:
                        left = [share.rest(message), *batches]
                        more += self._split(_Task(bucket, origin, shard.reached, number, left), shard.dump())
                        return
                    if shard.size.state_bytes > disk.room:
                        shard.make_room(disk.limit)
                    yield from ((shard_number, output) for output in replay_piece(shard, episode, share, head))
                    message = later
            if not can_split:
                yield _NO_OUTPUT
        drained.append(renewed := Bucket(bucket.low, bucket.high))
        self._spread(shard.dump(), [renewed])
        yield shard_number, Output(None, True, size=shard.size)

    def _in_batches(self, task: _Task, share: Share) -> Iterator[Share]:
        """Cut into batches those rows of a share that belong to the task's bucket."""
        (port, rows, steps), bucket = share, task.bucket
        if rows is not None and bucket is not self.all[task.origin]:
            groups = self._key_groups(port, rows)
            own = np.flatnonzero((bucket.low <= groups) & (groups < bucket.high))
            rows, steps = take_rows(rows, int64_array(own)), steps_among(own, steps)
        return (Share(port, some, among) for _, some, among in self._segment.edges[port].in_batches(rows, steps))

    def _split(self, task: _Task, state: Iterable[TableRows]) -> list[_Task]:
        low, high = task.bucket.low, task.bucket.high
        parts = [Bucket(*edges) for edges in pairwise(range(low, high + 1, max((high - low) // _SPLIT_INTO, 1)))]
        self._spread(state, parts)
        return [task._replace(bucket=part) for part in parts]


def _shares(
    rows: pa.RecordBatch, key_groups: Callable[[pa.RecordBatch], KeyGroups], buckets: Sequence[Bucket]
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield the number of each bucket that owns some of the rows, with those rows."""
    if len(buckets) == 1:
        yield 0, rows
        return
    owners = np.zeros(_core.KEY_GROUPS, np.uint16)
    for number, bucket in enumerate(buckets):
        owners[bucket.low : bucket.high] = number
    for number, positions in grouped(owners[key_groups(rows)]):
        yield number, rows if len(positions) == rows.num_rows else take_rows(rows, int64_array(positions))


def buffer_bytes(room: int) -> int:
    """Return the bytes of rows to gather before they are shared out."""
    return min(max(room // 4, Scratch.LEAST_ROOM), _MOST_BUFFERED)


def grouped(numbers: KeyGroups) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Yield each number that occurs, with its positions in order."""
    order, stops = np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers)).tolist()
    return ((number, order[start:stop]) for number, (start, stop) in enumerate(pairwise([0, *stops])) if start < stop)
