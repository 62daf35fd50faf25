"""One log as a series of bundles, each with the state of time just before it."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import count, islice, repeat

from engine._ray.blueprint import Blueprint
from engine._ray.pool import Pool, Ref
from engine._ray.prefix import BundleStart, fold, has_summary, look, survey
from engine._run.log_state import LogState
from engine._run.outlook import Outlook, Stops, needs_outlook

_SUMMARIES_PER_FOLD = 64


class Feed:
    def __init__(
        self, pool: Pool, blueprint: Blueprint, log: LogState, bundles: Callable[[], Iterator[Ref]], *, exact: bool
    ) -> None:
        """With `exact`, each bundle is scanned with the true watermark, and not with one that may be too low."""
        self._pool, self._blueprint, self._naming, self._exact = pool, pool.put(blueprint), blueprint.naming, exact
        # Without summaries the fold scans rows, and the first bundle should not wait for the last.
        self._at_once = _SUMMARIES_PER_FOLD if has_summary(log.plan) and not exact else 1
        self._tick, self._bundles = log.plan.timing.tick, bundles
        self._todo = zip(self._read_bundles(), self._look_ahead(log), strict=False)
        self._surveyed: deque[tuple[Ref, Stops | None, Ref]] = deque()
        self.end: Ref = pool.put(
            BundleStart(log.time.dump(), log.time.watermark, log.counts.rows, log.intake.file_start)
        )
        """The `BundleStart` after the bundles that have been taken."""

    def _read_bundles(self) -> Iterator[Ref]:
        with self._naming():
            yield from self._bundles()

    def _look_ahead(self, log: LogState) -> Iterator[Stops | None]:
        """Declare the partitions that the job wants scanned, and return each bundle's stops."""
        if not needs_outlook(log.plan.job):
            return repeat(None)
        pool, whole = self._pool, Outlook(log.plan)
        refs = (pool.submit(look, self._blueprint, bundle, part) for part, bundle in enumerate(self._read_bundles()))
        under_way = list(islice(refs, 2 * pool.cores))
        while under_way:
            outlook: Outlook = pool.get(under_way.pop(0))
            under_way += islice(refs, 1)
            whole.add(outlook)
            log.time.declare(outlook.partitions)
        after = whole.lowest_after(self._tick)
        return (after.get(part, {}) for part in count())

    def survey_ahead(self, bundles: int) -> bool:
        """Have up to so many bundles surveyed or under way, and return whether there is any."""
        for bundle, stops in islice(self._todo, max(bundles - len(self._surveyed), 0)):
            self._surveyed.append(
                (bundle, stops, self._pool.submit(survey, self._blueprint, bundle, stops, self._exact))
            )
        return bool(self._surveyed)

    def reached(self) -> int:
        """Wait for the bundles that have been taken, and return their highest time in nanoseconds."""
        return int(self._pool.get(self.end).time.numbers["highest_time"]) * self._tick

    def forget_lineage(self) -> None:
        """Store `end` as a value, so that Ray need not keep the earlier bundles in order to make it again."""
        self.end = self._pool.put(self._pool.get(self.end))

    def take(self, most: int) -> list[tuple[Ref, Stops | None, Ref]]:
        """Return the next bundles, each with its stops and its `BundleStart`."""
        self.survey_ahead(most)
        taken, starts = [self._surveyed.popleft() for _ in range(min(most, len(self._surveyed)))], [self.end]
        for first in range(0, len(taken), self._at_once):
            summaries = [summary for _, _, summary in taken[first : first + self._at_once]]
            starts += self._pool.scatter(len(summaries) + 1, fold, self._blueprint, starts[-1], *summaries)[1:]
        self.end = starts[-1]
        return [(bundle, stops, start) for (bundle, stops, _), start in zip(taken, starts, strict=False)]
