"""The ways to run a join."""

from typing import Any

from engine._api.replay import Replay
from engine._api.running import run, write
from engine._api.session import Session
from engine._api.stream import JoinStream
from engine._join.results import JoinResult, JoinStats
from engine._join.sides import join_fitted_to
from engine._lowering.join import JoinQuery
from engine._run.resources import Resources
from engine._sinks.parsing import SinksLike
from engine._sources.locations import FolderLike
from engine._sources.opening import require_end
from engine._spec.joins import JoinOptions
from engine._spec.quantities import DurationLike
from engine._write.request import Request


class Join(JoinOptions):
    """A join pairs the rows of two logs in event time.

    Its answer is the batch join of the rows that were not late, however the two logs interleave. A join is immutable,
    can be pickled, and is checked when it is built. Its methods are those of a `Job`, with two sources.

    For a left row at the time t, `match` chooses among the right rows, whose times are r:

    - `interval(low, high)` takes all with `t + low <= r <= t + high`.
    - `asof()` takes the latest with `r <= t`; of equal times, the last to arrive.
    - `asof(direction=forward)` takes the earliest with `r >= t`; of equal times, the first to arrive.
    - `asof(direction=nearest)` takes the nearer of those two, or the earlier if they are as near.
    - `strict=true` in `asof` leaves out the rows with `r == t`, and `within=1m` those that are further away than that.
    - Any window but a session, such as `tumbling(1m)`, takes the rows that share a window with the left row. Two rows
      match once for each window that they share, and having no match is judged for each.

    Args:
        left: How the left log is read: a `Side`, or a dict of its options.
        right: How the right log is read.
        match: Which times go together, as above.
        how: `"inner"`, the default, or `"left"`, `"right"`, `"full"`, `"semi"` or `"anti"`, as in SQL. `asof` has no
            `"right"` or `"full"`.
        condition: An expression that a pair must also meet, such as `"amount_right >= amount"`. It reads the names of
            the output, columns that are not kept, and `left.x` or `right.x`. `asof` takes none.
        then: A list with the options of each stage of windows that follows. The method `then` adds one.

    Example:
        ```python
        from floodmark import Join, Side

        trades = {"ts": ["2025-03-01 10:05"], "size": [100]}
        quotes = {"at": ["2025-03-01 10:00", "2025-03-01 10:04", "2025-03-01 10:06"], "price": [7, 8, 9]}
        print(Join(Side(time="ts"), Side(time="at"), "asof()").run(trades, quotes))
        ```

        ```text
        ts                size  at                price
        2025-03-01 10:05   100  2025-03-01 10:04      8

        left: 1 row read: 1 accepted.
        right: 3 rows read: 3 accepted.
        ```
    """

    def run(
        self,
        left: object,
        right: object,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> JoinResult:
        """Replay two whole logs, and return the joined rows. The other arguments are those of `Job.run`."""
        require_end("run", left, right)
        return run(
            JoinQuery(join_fitted_to(self, left, right)), (left, right), Resources.parse(threads, memory_limit, spill)
        )

    def replay(
        self,
        left: object,
        right: object,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Replay[JoinResult, JoinStats]:
        """Replay two logs a piece at a time, as `Job.replay` does.

        A row with very many matches comes in several results.
        """
        query = JoinQuery(join_fitted_to(self, left, right))
        return Replay(query, (left, right), (threads, memory_limit, spill))

    def write(
        self,
        left: object,
        right: object,
        out: FolderLike,
        *,
        to: SinksLike | None = None,
        overwrite: bool = False,
        checkpoint: FolderLike | None = None,
        checkpoint_every: int | DurationLike | None = None,
        finish: bool = True,
        upgrade: bool = False,
        keep_checkpoints: int | None = None,
        rewind_to: int | None = None,
        ray: str | None = None,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> JoinStats:
        """Replay two logs into Parquet files in `out`, and return the counts.

        The other arguments are as in `Job.write`. The folders are `joined`, or `windows` after `then`, and `left_late`,
        `left_rejected`, `right_late` and `right_rejected`.
        """
        query = JoinQuery(join_fitted_to(self, left, right))
        request = Request.parse(query.jobs, out, overwrite, checkpoint, checkpoint_every, finish)
        request = request.resuming(upgrade, keep_checkpoints, rewind_to)
        return write(query, (left, right), request, ray, (threads, memory_limit, spill), to)

    def start(
        self,
        left: Any = None,
        right: Any = None,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> JoinStream:
        """Start a stream to push batches into. Without a schema in `left` or `right`, the first batch sets it."""
        return JoinStream(Session.start(JoinQuery(self), (left, right), Resources.parse(threads, memory_limit, spill)))

    def restore(
        self,
        saved: bytes,
        *,
        upgrade: bool = False,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> JoinStream:
        """Start a stream that goes on from `JoinStream.snapshot()` of the same join, with any number of threads."""
        resources = Resources.parse(threads, memory_limit, spill)
        return JoinStream(Session.restore(JoinQuery(self), saved, resources, upgrade=upgrade))
