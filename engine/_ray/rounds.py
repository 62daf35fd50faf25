"""The coordinator: hands out bundles a round at a time, and adds up the receipts.

Two rounds are under way at most: while the owners take one, the next is read. That is the back-pressure.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine._exec.disk.buckets import bytes_in
from engine._exec.executor import Executor
from engine._exec.shard import Output
from engine._plan.timing import END
from engine._ray.blueprint import GraphBlueprint
from engine._ray.dispatch import Receipt, dispatch
from engine._ray.feeds import Feed
from engine._ray.owner import Answer, Owners, own
from engine._ray.pool import Pool, Ref
from engine._ray.prefix import BundleStart, raised
from engine._ray.staging import Allowance, Staging
from engine._run.log_state import has_grown
from engine._run.outlook import changed_input
from engine._run.result_base import tables_of
from engine._run.time import SavedTime
from engine._run.time_by_key import time_of
from engine._write.tables import Staged

BUNDLE_ROWS = 1 << 21
MOST_OWNERS = 64
_PARCEL_ROWS = 1 << 17
"""The coordinator keeps track of every parcel, so owners are few, and bundles grow with their number."""
_ROUND_BYTES_PER_CORE = 128 << 20
_MOST_BUNDLES_PER_CORE = 16


@dataclass(frozen=True)
class _Round:
    sent: list[list[Ref]]
    """For each bundle, its receipt and then a parcel for each owner."""
    ends: list[Ref]
    """The `BundleStart` of each log after the round."""
    exhausted: list[int]
    """The logs that have no more bundles."""
    inputs: list[Any]
    """The round's inputs, which no task can make again. A parcel that is lost with its node is rebuilt from them."""


@dataclass(frozen=True)
class Done:
    """A round that has ended."""

    receipts: list[Receipt]
    staged: list[Staged]
    last: bool


class Rounds:
    """Runs the rounds. The executor holds the logs' time, the counts and later segments, and owners hold the first."""

    def __init__(self, pool: Pool, executor: Executor[Any, Any], staging: Staging, most_rows: int | None) -> None:
        """A round has about `most_rows` at most."""
        assert isinstance(executor.pipeline.entry, Owners)
        self._pool, self._executor, self._owners, self._staging = pool, executor, executor.pipeline.entry, staging
        self._blueprint = GraphBlueprint.of(executor.dump(with_tables=False))
        self._allowance = Allowance.of(executor.resources, owners := len(self._owners.states))
        self._settings = pool.put(self._blueprint), staging
        self.bundle_rows = max(BUNDLE_ROWS, owners * _PARCEL_ROWS)
        self._most_bundles, self._bundle_bytes = pool.cores * _MOST_BUNDLES_PER_CORE, 0
        if most_rows is not None:
            self.bundle_rows = max(min(self.bundle_rows, most_rows // pool.cores), 1)
            self._most_bundles = max(min(self._most_bundles, most_rows // self.bundle_rows), 1)

    def run(self, bundles: Sequence[Callable[[], Iterator[Ref]]], *, finish: bool) -> Iterator[Done]:
        """Yield one round or more, given each log's bundles. At each, the executor's state is that after it."""
        pool, executor = self._pool, self._executor
        of_each_log = zip(self._blueprint.logs, executor.logs, bundles, executor.graph.edges, strict=True)
        feeds = [Feed(pool, *each, exact=edge.drops_late_rows) for *each, edge in of_each_log]  # type: ignore[arg-type]
        current: _Round | None = self._begin(feeds)
        while current is not None:
            settings = *self._settings, self._allowance, self._ending(current) if finish else {}
            owning = [
                pool.spread(own, *settings, state, *(refs[1 + owner] for refs in current.sent))
                for owner, state in enumerate(self._owners.states)
            ]
            upcoming = None if len(current.exhausted) == len(feeds) else self._begin(feeds)
            # The receipts are read in order, so that an error names the first bad row of its log.
            receipts, answers = [pool.get(refs[0]) for refs in current.sent], [pool.get(ref) for ref in owning]
            self._add_up(receipts, answers, [pool.get(end) for end in current.ends])
            staged = [each.staged for each in (*receipts, *answers)]
            current = upcoming
            yield Done(receipts, [*staged, self._through_later_segments(answers)], upcoming is None)

    def _ending(self, current: _Round) -> dict[int, int | None]:
        """Return the logs that end with a round, each with the `final_clock` that the owners' node asks for."""
        node, logs = self._owners.segment.nodes[0], self._executor.logs
        if not current.exhausted or node.final_clock(logs) is None:
            return dict.fromkeys(current.exhausted)
        ends = (self._pool.get(end).time for end in current.ends)
        after = [replace(log, time=time_of(log.plan).load(end)) for log, end in zip(logs, ends, strict=True)]
        return dict.fromkeys(current.exhausted, node.final_clock(after))

    def _round_size(self) -> int:
        """Return the bundles for a round. Each round saves and loads all state, so rounds grow with it if they fit."""
        pool, bundles = self._pool, self._pool.cores
        if self._bundle_bytes:
            wanted = max(pool.cores * _ROUND_BYTES_PER_CORE, 3 * bytes_in(self._owners.buckets))
            bundles *= max(min(wanted, pool.room // 4) // (self._bundle_bytes * pool.cores), 1)
        return min(bundles, self._most_bundles)

    def _begin(self, feeds: Sequence[Feed]) -> _Round:
        """Dispatch a round's bundles. While several logs have any, each comes from the log that is behind."""
        pool, query, owners, wanted = self._pool, self._executor.query, len(self._owners.states), self._round_size()
        settings, sent, inputs = (*self._settings, owners, self._allowance.room is None), list[list[Ref]](), []
        for feed in feeds:
            feed.forget_lineage()

        def unread() -> list[int]:
            return [log for log, feed in enumerate(feeds) if feed.survey_ahead(pool.cores if len(feeds) > 1 else 1)]

        while (logs := unread()) and len(sent) < wanted:
            log = logs[0] if len(logs) == 1 else min(logs, key=lambda each: feeds[each].reached() - query.lead(each))
            if self._executor.logs[log].time.watermark == END:
                raise has_grown(query.log_names[log])
            inputs.append(taken := feeds[log].take(wanted - len(sent) if len(logs) == 1 else 1))
            sent += (pool.scatter(owners + 1, dispatch, *settings, log, *each) for each in taken)
        return _Round(sent, [feed.end for feed in feeds], [log for log in range(len(feeds)) if log not in logs], inputs)

    def _add_up(self, receipts: Sequence[Receipt], answers: Sequence[Answer], ends: Sequence[BundleStart]) -> None:
        executor = self._executor
        self._owners.take([answer.state for answer in answers])
        self._bundle_bytes = max((receipt.held for receipt in receipts), default=0)
        executor.emitted += sum(answer.emitted for answer in answers)
        for number, (log, end) in enumerate(zip(executor.logs, ends, strict=True)):
            counts, numbers = sum((answer.counts[number] for answer in answers), log.counts), log.time.dump().numbers
            for receipt in receipts:
                if receipt.log == number:
                    counts, numbers = counts + receipt.counts, raised(numbers, receipt.time)
            if counts.rows != end.rows:
                raise changed_input()
            watermark = answers[0].state.reached[number][0]
            if watermark != END:
                numbers["watermark"] = watermark
            time = time_of(log.plan).load(SavedTime(numbers, end.time.partitions))
            if watermark == END:
                time.advance_watermark(END)
            executor.logs[number] = replace(log, time=time, counts=counts)
        executor.update_stats()

    def _through_later_segments(self, answers: Sequence[Answer]) -> Staged:
        """Run the owners' output through the later segments as one batch, taking a little from each owner in turn."""
        executor, in_parts = self._executor, self._allowance.room is not None
        queues = [answer.forwarded for answer in answers]
        with self._staging.writer() as writer:
            for turn in range(max(map(len, queues)) + 1):
                outputs = [
                    queue[turn].output() if turn < len(queue) else Output(None, True, size=answer.state.size)
                    for queue, answer in zip(queues, answers, strict=True)
                ]
                for result in executor.results_of(
                    outputs, answers[0].steps, answers[0].state.reached, in_parts=in_parts
                ):
                    writer.add(tables_of(result))
            for result in executor.catch_up():
                writer.add(tables_of(result))
            for path in {each.rows.path for queue in queues for each in queue if each.rows is not None}:
                Path(path).unlink()
            executor.update_stats()
            return writer.take()
