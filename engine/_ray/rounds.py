"""The coordinator: hands out bundles a round at a time, and adds up the receipts.

Two rounds are under way at most: while the owners take one, the next is read. That is the back-pressure.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, repeat

import pyarrow as pa

from engine._errors import StateError
from engine._plan.plan import Plan
from engine._plan.timing import UNSET
from engine._ray.blueprint import Blueprint
from engine._ray.dispatch import Receipt, dispatch
from engine._ray.owner import Answer, OwnerState, own
from engine._ray.pool import Pool, Ref
from engine._ray.prefix import BundleStart, fold, has_summary, look, raised, survey
from engine._ray.staging import Allowance, Staging, discard, saved_batches
from engine._run.counts import NOTHING, Counts
from engine._run.log import needs_outlook
from engine._run.outlook import Outlook, Stops, changed_input
from engine._run.resources import Resources
from engine._run.results import Stats, stats_of
from engine._run.runtime import State
from engine._run.spill.buckets import Bucket, bytes_in, sections_of, state_in
from engine._run.stages.contract import Dumps
from engine._run.stages.gathering import Delivery
from engine._run.stages.shard import Shard, shared_out
from engine._run.stages.tail import Tail
from engine._run.time import SavedTime, Time
from engine._run.time_by_key import time_of
from engine._write.tables import Staged

BUNDLE_ROWS = 1 << 21
MOST_OWNERS = 64
_PARCEL_ROWS = 1 << 17
"""The coordinator keeps track of every parcel, so owners are few, and bundles grow with their number."""
_ROUND_BYTES_PER_CORE = 128 << 20
_MOST_BUNDLES_PER_CORE = 16
_SUMMARIES_PER_FOLD = 64


@dataclass(frozen=True)
class _Round:
    receipts: list[Ref]
    parcels: list[list[Ref]]
    """For each bundle, one for each owner."""
    end: Ref
    """The `BundleStart` after it."""
    inputs: list[Ref]
    """Kept, because no task can make them again, and a parcel that is lost with its node is made from them."""


@dataclass(frozen=True)
class Done:
    """A round that has ended."""

    receipts: list[Receipt]
    answers: list[Answer]
    last: bool
    of_tail: Staged

    @property
    def staged(self) -> list[Staged]:
        return (
            [receipt.staged for receipt in self.receipts] + [answer.staged for answer in self.answers] + [self.of_tail]
        )


class Rounds:
    """Holds the time, the counts and the `Tail`, but never the state of the shards."""

    def __init__(self, pool: Pool, plan: Plan, staging: Staging, resources: Resources, most_rows: int | None) -> None:
        """A round has about `most_rows` at most."""
        self._pool, self._plan, self._staging = pool, plan, staging
        self._blueprint = pool.put(Blueprint.of(plan))
        owners = min(pool.cores, MOST_OWNERS) if plan.keys else 1
        self._time, self._counts, self._owners = time_of(plan), NOTHING, [OwnerState(UNSET, UNSET)] * owners
        self._tail, self._allowance = Tail(plan), Allowance.of(resources, owners)
        self.bundle_rows = max(BUNDLE_ROWS, owners * _PARCEL_ROWS)
        self._most_bundles = pool.cores * _MOST_BUNDLES_PER_CORE
        if most_rows is not None:
            self.bundle_rows = max(min(self.bundle_rows, most_rows // pool.cores), 1)
            self._most_bundles = max(min(self._most_bundles, most_rows // self.bundle_rows), 1)
        self._bundle_bytes = 0

    def load(self, time: Time, counts: Counts, dumps: Dumps) -> None:
        """Go on from a checkpoint, which may have had any number of owners."""
        self._time, self._counts = time, counts
        self._tail = Tail(self._plan, time.watermark, time.clock)
        self._tail.load(dumps)
        buckets = [self._staging.store(()) for _ in self._owners]
        for section, state in sections_of({name: dumps[name] for name in Shard(self._plan).parts()}):
            for bucket, share in zip(buckets, shared_out({section: [state]}, self._plan, len(buckets)), strict=True):
                self._staging.store(sections_of(share), bucket)
        self._owners = [OwnerState(time.watermark, time.clock, [bucket]) for bucket in buckets]

    @property
    def _buckets(self) -> list[Bucket]:
        return [bucket for owner in self._owners for bucket in owner.buckets]

    def dump(self) -> State:
        stages: Dumps = {**state_in(self._buckets, Shard(self._plan).parts()), **self._tail.dump()}
        return State(self._time.dump(), self._counts, stages)

    @property
    def stats(self) -> Stats:
        return stats_of(self._counts, sum((owner.size for owner in self._owners), self._tail.size), self._time.status())

    def run(
        self, bundles: Callable[[], Iterator[Ref]], file_start: tuple[str | None, int], *, finish: bool
    ) -> Iterator[Done]:
        """There is at least one round. At each, `stats` and `dump` are those after it."""
        pool, stops = self._pool, look_ahead(self._pool, self._blueprint, self._time, self._plan, bundles)
        todo = zip(bundles(), stops, strict=False)
        start = BundleStart(self._time.dump(), self._time.watermark, self._counts.rows, file_start)
        current: _Round | None = self._begin(list(islice(todo, self._round_size())), start)
        while current is not None:
            following = list(islice(todo, self._round_size()))
            owners = self._hand_over(current, finish=finish and not following)
            start = pool.get(current.end)
            upcoming = self._begin(following, start) if following else None
            # In order, so that an error names the first bad row of the log.
            receipts = [pool.get(ref) for ref in current.receipts]
            answers = [pool.get(ref) for ref in owners]
            done = Done(receipts, answers, upcoming is None, self._through_tail(answers))
            current = upcoming
            self._add_up(done, start)
            yield done

    def _round_size(self) -> int:
        """Each round saves and loads the whole state, so rounds grow with it, as far as the pool has room."""
        pool, bundles = self._pool, self._pool.cores
        if self._bundle_bytes:
            wanted = max(pool.cores * _ROUND_BYTES_PER_CORE, 3 * bytes_in(self._buckets))
            bundles *= max(min(wanted, pool.room // 4) // (self._bundle_bytes * pool.cores), 1)
        return min(bundles, self._most_bundles)

    def _begin(self, bundles: list[tuple[Ref, Stops | None]], start: BundleStart) -> _Round:
        pool, blueprint, owners = self._pool, self._blueprint, len(self._owners)
        summaries = [pool.submit(survey, blueprint, *each) for each in bundles]
        starts = [pool.put(start)]
        # Without summaries the fold scans rows, and the first bundle should not wait for the last.
        at_once = _SUMMARIES_PER_FOLD if has_summary(self._plan) else 1
        for first in range(0, len(summaries), at_once):
            some = summaries[first : first + at_once]
            starts += pool.scatter(len(some) + 1, fold, blueprint, starts[-1], *some)[1:]
        sent = [
            pool.scatter(
                owners + 1, dispatch, blueprint, self._staging, owners, *each, before, self._allowance.room is None
            )
            for each, before in zip(bundles, starts, strict=False)
        ]
        inputs = [starts[0], *(bundle for bundle, _ in bundles)]
        return _Round([refs[0] for refs in sent], [refs[1:] for refs in sent], starts[-1], inputs)

    def _hand_over(self, round: _Round, *, finish: bool) -> list[Ref]:
        settings = self._blueprint, self._staging, self._allowance, finish
        return [
            self._pool.spread(own, *settings, state, *(parcels[owner] for parcels in round.parcels))
            for owner, state in enumerate(self._owners)
        ]

    def _through_tail(self, answers: list[Answer]) -> Staged:
        """The round is one batch to it, of which each owner delivers a little at a time."""
        files = [answer.for_tail for answer in answers]
        queues = [[] if path is None else saved_batches(path) for path in files]
        with self._staging.writer() as writer:
            for turn in range(max(map(len, queues)) + 1):
                deliveries = [
                    Delivery(pa.Table.from_batches([each[turn]]), False) if turn < len(each) else Delivery(None, True)
                    for each in queues
                ]
                for windows in self._tail.results(
                    deliveries, answers[0].steps, in_parts=self._allowance.room is not None
                ):
                    writer.add_table("windows", windows)
                    self._counts += Counts(emitted=windows.num_rows)
            for path in filter(None, files):
                path.unlink()
            return writer.take()

    def _add_up(self, done: Done, end: BundleStart) -> None:
        earlier, self._owners = self._buckets, [answer.state for answer in done.answers]
        discard(earlier, self._buckets)
        self._bundle_bytes = max((receipt.held for receipt in done.receipts), default=0)
        self._counts = sum((each.counts for each in done.receipts), self._counts)
        self._counts = sum((each.counts for each in done.answers), self._counts)
        if self._counts.rows != end.rows:
            raise changed_input()
        numbers = self._time.dump().numbers
        for receipt in done.receipts:
            numbers = raised(numbers, receipt.time)
        numbers["watermark"] = self._owners[0].watermark
        self._time = time_of(self._plan).load(SavedTime(numbers, end.time.partitions))
        stats, limit = self.stats, self._allowance.limit
        if limit is not None and stats.state_bytes > limit:
            raise StateError(
                f"The state has grown to {stats.state_bytes:,} bytes on all nodes together, past the memory_limit of "
                f"{limit:,}. It is {stats.open_windows:,} open windows. A watermark that moves closes them: try "
                "bounded(...), or a shorter allowed_lateness; or raise the limit, or set spill (--spill)."
            )


def look_ahead(
    pool: Pool, blueprint: Ref, time: Time, plan: Plan, bundles: Callable[[], Iterator[Ref]]
) -> Iterator[Stops | None]:
    """Declares the partitions that the job wants scanned, and gives each bundle's stops."""
    if not needs_outlook(plan.job):
        return repeat(None)
    whole = Outlook(plan)
    refs = (pool.submit(look, blueprint, bundle, part) for part, bundle in enumerate(bundles()))
    under_way = list(islice(refs, 2 * pool.cores))
    while under_way:
        outlook: Outlook = pool.get(under_way.pop(0))
        under_way += islice(refs, 1)
        whole.add(outlook)
        time.declare(outlook.partitions)
    after = whole.lowest_after(plan.timing.tick)
    return (after.get(part, {}) for part in itertools.count())
