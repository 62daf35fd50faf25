"""The driver: hands out bundles a round at a time, and adds up the receipts.

Two rounds are under way at most: while the owners take one, the next is read. That is the back-pressure.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice, repeat

import pyarrow as pa

from engine import _core
from engine._errors import InputError, StateError
from engine._plan.timing import END
from engine._ray.blueprint import Blueprint
from engine._ray.dispatch import DISORDER, Receipt, dispatch
from engine._ray.owner import Answer, OwnerState, own
from engine._ray.pool import Pool, Ref
from engine._ray.prefix import BundleStart, Outlook, Time, fold, has_summary, look, raised, survey
from engine._ray.staging import Staged, Staging, saved_batches
from engine._run.results import Stats
from engine._run.runtime import Runtime
from engine._run.shard import keys_of
from engine._spec.watermarks import Hindsight

BUNDLE_ROWS = 1 << 21
MOST_OWNERS = 64
_PARCEL_ROWS = 1 << 17
"""The driver keeps track of every parcel, so owners are few, and bundles grow with their number."""
_ROUND_BYTES_PER_CORE = 128 << 20
_MOST_BUNDLES_PER_CORE = 16
_SUMMARIES_PER_FOLD = 64
_OF_SHARDS = ("late", "unassigned", "partly_late", "emitted")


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

    @property
    def staged(self) -> list[Staged]:
        return [receipt.staged for receipt in self.receipts] + [answer.staged for answer in self.answers]


class Rounds:
    """Goes on from `runtime`, which holds the time and the counts but never any windows."""

    def __init__(self, pool: Pool, runtime: Runtime, staging: Staging, most_rows: int | None = None) -> None:
        """A round has about `most_rows` at most."""
        self._pool, self.runtime, self._staging, self._plan = pool, runtime, staging, runtime.plan
        self._blueprint = pool.put(Blueprint.of(runtime.plan))
        scanner = runtime.timekeeper.scanner
        owners = min(pool.cores, MOST_OWNERS) if self._plan.keys else 1
        self._owners = [OwnerState(scanner.watermark, scanner.clock)] * owners
        self.bundle_rows = max(BUNDLE_ROWS, owners * _PARCEL_ROWS)
        self._most_bundles = pool.cores * _MOST_BUNDLES_PER_CORE
        if most_rows is not None:
            self.bundle_rows = max(min(self.bundle_rows, most_rows // pool.cores), 1)
            self._most_bundles = max(min(self._most_bundles, most_rows // self.bundle_rows), 1)
        self._bundle_bytes = 0
        self._counts = Counter({**runtime.counts, **{name: getattr(scanner, name) for name in DISORDER}})

    def adopt(self, dumps: Iterable[pa.RecordBatch], counts: dict[str, int]) -> None:
        """Share out the windows of a checkpoint, which may have had any number of owners."""
        self._counts.update({name: counts[name] for name in _OF_SHARDS})
        routed = [(dump, _core.route(keys_of(dump, self._plan), len(self._owners))) for dump in dumps]
        for owner, state in enumerate(self._owners):
            if share := [dump.take(routes[owner]) for dump, routes in routed if len(routes[owner])]:
                self._owners[owner] = replace(state, windows=self._staging.save(share))

    def dumps(self) -> Iterator[pa.RecordBatch]:
        return (batch for each in self._owners if each.windows is not None for batch in saved_batches(each.windows))

    def run(self, bundles: Callable[[], Iterator[Ref]], *, finish: bool) -> Iterator[Done]:
        """There is at least one round. At each, `stats`, `runtime` and `dumps` are those after it."""
        pool, runtime = self._pool, self.runtime
        later = self._look_ahead(bundles)
        todo = zip(bundles(), later, strict=False)
        time = Time.of(runtime.timekeeper, self._plan)
        moment = BundleStart(time, time.numbers["watermark"], runtime.counts["rows"], runtime.file_start)
        current: _Round | None = self._begin(list(islice(todo, self._round_size())), moment)
        while current is not None:
            following = list(islice(todo, self._round_size()))
            owners = self._hand_over(current, finish=finish and not following)
            moment = pool.get(current.end)
            upcoming = self._begin(following, moment) if following else None
            # In order, so that an error names the first bad row of the log.
            receipts = [pool.get(ref) for ref in current.receipts]
            done = Done(receipts, [pool.get(ref) for ref in owners], upcoming is None)
            current = upcoming
            self._settle(done, moment)
            yield done

    def _look_ahead(self, bundles: Callable[[], Iterator[Ref]]) -> Iterator[int]:
        """Declares the partitions that the job wants scanned, and gives the lowest time after each bundle."""
        pool, job = self._pool, self._plan.job
        if not isinstance(job.watermark, Hindsight) and job.known_partitions != "scan":
            return repeat(END)
        lowest, refs = [], (pool.submit(look, self._blueprint, bundle) for bundle in bundles())
        under_way = list(islice(refs, 2 * pool.cores))
        while under_way:
            outlook: Outlook = pool.get(under_way.pop(0))
            under_way += islice(refs, 1)
            lowest.append(outlook.lowest)
            if outlook.partitions is not None:
                self.runtime.timekeeper.declare(outlook.partitions)
        return chain(reversed(list(accumulate(reversed(lowest[1:]), min))), repeat(END))

    def _round_size(self) -> int:
        """Each round saves and loads the whole state, so rounds grow with it, as far as the pool has room."""
        pool, bundles = self._pool, self._pool.cores
        if self._bundle_bytes:
            wanted = max(pool.cores * _ROUND_BYTES_PER_CORE, 2 * sum(each.state_bytes for each in self._owners))
            bundles *= max(min(wanted, pool.room // 4) // (self._bundle_bytes * pool.cores), 1)
        return min(bundles, self._most_bundles)

    def _begin(self, bundles: list[tuple[Ref, int]], moment: BundleStart) -> _Round:
        pool, blueprint, owners = self._pool, self._blueprint, len(self._owners)
        summaries = [pool.submit(survey, blueprint, *each) for each in bundles]
        moments = [pool.put(moment)]
        # Without summaries the fold scans rows, and the first bundle should not wait for the last.
        at_once = _SUMMARIES_PER_FOLD if has_summary(self._plan) else 1
        for start in range(0, len(summaries), at_once):
            some = summaries[start : start + at_once]
            moments += pool.scatter(len(some) + 1, fold, blueprint, moments[-1], *some)[1:]
        sent = [
            pool.scatter(owners + 1, dispatch, blueprint, self._staging, owners, *each, before)
            for each, before in zip(bundles, moments, strict=False)
        ]
        inputs = [moments[0], *(bundle for bundle, _ in bundles)]
        return _Round([refs[0] for refs in sent], [refs[1:] for refs in sent], moments[-1], inputs)

    def _hand_over(self, round: _Round, *, finish: bool) -> list[Ref]:
        settings = self._blueprint, self._staging, self.runtime.resources.memory_limit, finish
        return [
            self._pool.spread(own, *settings, state, *(parcels[owner] for parcels in round.parcels))
            for owner, state in enumerate(self._owners)
        ]

    def _settle(self, done: Done, moment: BundleStart) -> None:
        runtime, counts = self.runtime, self._counts
        for state in self._owners:
            if state.windows is not None:
                state.windows.unlink(missing_ok=True)
        self._owners = [answer.state for answer in done.answers]
        self._bundle_bytes = max((receipt.held for receipt in done.receipts), default=0)
        for added in (*(each.counts for each in done.receipts), *(each.counts for each in done.answers)):
            counts.update(added)
        if counts["rows"] != moment.rows:
            raise InputError("The input changed between two readings. Run again on files that nothing writes to.")
        numbers = runtime.timekeeper.scanner.save()[0]
        for receipt in done.receipts:
            numbers = raised(numbers, receipt.time)
        numbers |= {name: counts[name] for name in DISORDER} | {"watermark": self._owners[0].watermark}
        runtime.timekeeper = Time(numbers, moment.time.partitions).timekeeper(self._plan)
        runtime.counts.update({name: counts[name] for name in runtime.counts})
        runtime.refresh()
        stats, limit = self.stats, runtime.resources.memory_limit
        if limit is not None and stats.state_bytes > limit:
            raise StateError(
                f"The state has grown to {stats.state_bytes:,} bytes on all nodes together, past the memory_limit of "
                f"{limit:,}. It is {stats.open_windows:,} open windows. A watermark that moves closes them: try "
                "bounded(...) or hindsight(), or a shorter allowed_lateness; or raise the limit."
            )

    @property
    def stats(self) -> Stats:
        stats, counts = self.runtime.stats, self._counts
        return replace(
            stats,
            late=counts["late"],
            unassigned=counts["unassigned"],
            partly_late=counts["partly_late"],
            emitted=counts["emitted"],
            accepted=stats.accepted - counts["late"] - counts["unassigned"],
            late_share=counts["late"] / (stats.rows - stats.filtered) if counts["late"] else 0.0,
            open_windows=sum(each.open_windows for each in self._owners),
            state_bytes=stats.state_bytes + sum(each.state_bytes for each in self._owners),
        )
