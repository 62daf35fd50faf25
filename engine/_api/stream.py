"""Defines `Stream` and `JoinStream`, the public interfaces of a running job and of a running join."""

from typing import Any, Generic

import pyarrow as pa

from engine._api.explain import Explanation, explain
from engine._api.explain_join import explain_join, join_plan_of
from engine._api.session import Session
from engine._arrow.arrays import repeated_text
from engine._errors import JobError
from engine._exec.executor import Executor
from engine._graph.query import Account, Outcome
from engine._join.results import JoinResult, JoinStats
from engine._run.intake import advances_of
from engine._run.results import Result, Stats
from engine._spec.joins import LEFT, RIGHT, SIDES, SideName
from engine._spec.option_values import choice
from engine._spec.quantities import InstantLike, parse_instant


class StreamBase(Generic[Outcome, Account]):
    def __init__(self, session: Session[Outcome, Account]) -> None:
        self._session = session

    def snapshot(self) -> bytes:
        """Return the whole state as bytes, for `restore`. The stream goes on as it was.

        Store your own place in the input together with these bytes. They hold no pickle. A stream that has finished or
        failed has no snapshot.
        """
        return self._session.snapshot()

    def finish(self) -> Outcome:
        """Emit all that is left. The stream then takes nothing more."""
        return self._session.finish()

    @property
    def stats(self) -> Account:
        """The counts so far."""
        return self._session.executor.stats


class Stream(StreamBase[Result, Stats]):
    """A stream is a running job that you feed yourself. `Job.start` and `Job.restore` make one.

    Calls from several threads take turns.

    Example:
        ```python
        from floodmark import Job

        stream = Job(time="ts", window="tumbling(1h)", watermark="bounded(5m)").start()
        stream.push([{"ts": "2025-03-01 10:05"}, {"ts": "2025-03-01 10:50"}])
        print(stream.push([{"ts": "2025-03-01 11:20"}]))
        ```

        ```text
        window_start         window_end           count
        2025-03-01 10:00:00  2025-03-01 11:00:00      2

        3 rows read: 3 accepted.
        ```
    """

    def __repr__(self) -> str:
        stats, window = self.stats, self._session.executor.logs[0].job.window
        return f"<Stream of {window}: {stats.rows:,} rows, {stats.open_windows:,} open windows>"

    def push(self, batch: object) -> Result:
        """Take one batch, and return the windows that it fired, with its late and rejected rows.

        `batch` is a pyarrow, Polars or pandas table, a list of dicts or a dict of columns. A push costs least if its
        columns have the types of the last one, and its times are timestamps or whole numbers. An `InputError` leaves
        the stream as it was.
        """
        return self._session.push_only_log(batch)

    def advance(self, *, watermark: InstantLike | None = None, clock: InstantLike | None = None) -> Result:
        """Let time pass with no rows, and return the windows that this fired. The clock moves first.

        Args:
            watermark: Raise the watermark to this time, whatever the strategy says.
            clock: Move the clock to this time. That acts on `idle_after`, `early`, `watermark_interval` and
                `behind_clock`.
        """
        return self._session.advance([0], advances_of(watermark, clock))

    @property
    def partitions(self) -> pa.Table:
        """A row for each partition: `partition`, `watermark`, `rows`, `last_arrival` and `idle`."""
        with self._session.lock:
            return self._session.executor.logs[0].time.table()

    def explain(self, time: InstantLike | None = None) -> Explanation:
        """Say what the oldest open window, or the one that holds `time`, waits for, and who holds it back."""
        instant = None if time is None else parse_instant(time, "time")
        with self._session.lock:
            self._session.check_readable()
            (log,) = self._session.executor.logs
            return explain(self._session.executor, instant, log.job, log.time.watermark)


class JoinStream(StreamBase[JoinResult, JoinStats]):
    """A join that its caller feeds, made by `Join.start` or `Join.restore`. Calls from several threads take turns.

    Nothing is joined until the types of both sides are known.
    """

    def __repr__(self) -> str:
        stats, match = self.stats, join_plan_of(self._session.executor).join.match
        return f"<JoinStream of {match}: {stats.left.rows:,} and {stats.right.rows:,} rows>"

    def push(self, *, left: object = None, right: object = None) -> JoinResult:
        """Take a batch or table of one side or of each, and return what came of it.

        An `InputError` leaves the stream as it was.
        """
        if left is None and right is None:
            raise JobError("push needs rows of a side: push(left=batch) or push(right=batch).")
        return self._session.push({side: rows for side, rows in enumerate((left, right)) if rows is not None})

    def advance(
        self, *, watermark: InstantLike | None = None, clock: InstantLike | None = None, side: SideName | None = None
    ) -> JoinResult:
        """Let time pass with no rows, on one side or on both: move the clock, or raise the watermark, or both."""
        advances = advances_of(watermark, clock)
        return self._session.advance(
            [LEFT, RIGHT] if side is None else [SIDES.index(choice(side, "side", SIDES))], advances
        )

    @property
    def partitions(self) -> pa.Table:
        """A row for each partition of each side: its `side`, and the columns of `Stream.partitions`."""
        with self._session.lock:
            executor = self._session.executor
            return partitions_of_logs(executor, "side", join_plan_of(executor).timing.type)

    def explain(self, time: InstantLike | None = None) -> Explanation:
        """Say which side holds the output back, and why. With `time`, say what a left row at that time waits for."""
        instant = None if time is None else parse_instant(time, "time")
        with self._session.lock:
            self._session.check_readable()
            return explain_join(self._session.executor, instant)


def partitions_of_logs(executor: Executor[Any, Any], column: str, time_type: pa.DataType) -> pa.Table:
    """Return the partitions of all the logs in one table, which begins with a `column` of the logs' names."""
    tables = [log.time.table() for log in executor.logs]
    names = {each["partition"].type for each in tables} - {pa.null()}
    types = {"partition": pa.string() if len(names) > 1 else next(iter(names), pa.null())}
    types |= {"watermark": time_type, "last_arrival": time_type}
    schema = pa.schema([(field.name, types.get(field.name, field.type)) for field in tables[0].schema])
    return pa.concat_tables(
        each.cast(schema, safe=False).add_column(0, column, repeated_text(name, len(each)))
        for name, each in zip(executor.query.log_names, tables, strict=True)
    )


def executor_of(stream: StreamBase[Any, Any]) -> Executor[Any, Any]:
    """Return a stream's executor for metrics, which any thread may read."""
    return stream._session.executor
