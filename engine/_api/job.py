"""The ways to run a job."""

from typing import Any

from engine._api.replay import Replay
from engine._api.running import run, write
from engine._api.session import Session
from engine._api.stream import Stream
from engine._display.tables import fields_html
from engine._lowering.job import JobQuery
from engine._run.job_sources import fitted_to
from engine._run.resources import Resources
from engine._run.results import Result, Stats
from engine._sinks.parsing import SinksLike
from engine._sources.locations import FolderLike
from engine._sources.opening import require_end
from engine._spec.options import Options, given_options
from engine._spec.quantities import DurationLike
from engine._write.request import Request


class Job(Options):
    """A job says what to compute from a log: which rows go into which windows, and how long to wait for stragglers.

    Only `time` and `window` are needed. A job is immutable, can be pickled, and is checked when it is built. Start it
    with `run`, `replay`, `write` or `start`.

    The result depends only on the job and on the order of the rows. Batch size, threads, the wall clock and restarts do
    not change it, except that floats may differ by rounding and sketches within their stated error.

    A duration is text such as `"90s"` or `"1h30m"`, or a `timedelta`. An option whose default is None is off unless its
    description says otherwise.

    Args:
        time: The column that says when each event happened. A name is tried whole, and then as a path into structs,
            such as `meta.ts`.
        window: The windows, such as `"tumbling(1m)"` or `"session(30m)"`. See `floodmark.windows`.
        key: A column, or a list of columns. Each key has windows of its own, and by default all rows share one key. A
            key may hold integers, strings, binary, booleans, dates, timestamps, decimals, floats, or dictionaries of
            those. Null is a key like any other. All NaNs are one key, and so are 0.0 and -0.0.
        aggregates: A dict from the name of each output column to what it holds, such as `{"total": "sum(amount)"}`. The
            default is `{"count": "count()"}`. See `floodmark.aggregates`.
        watermark: How long to wait for rows that are out of order, such as `"bounded(5s)"`. The default, `"never()"`,
            loses no row and gives all results at the end. See `floodmark.watermarks`.
        allowed_lateness: How long a window still takes rows after the watermark has reached its end. The default is 0.
        emit: `"final"`, the default, gives one row for each window, when the window expires. `"updates"` gives a row
            for each firing. `"changelog"` does too, and first withdraws the rows that a firing replaces. `Result`
            describes their columns.
        early: Also fire the open windows that have changed, once in this period of the clock. This needs
            `emit="updates"` or `"changelog"`.
        arrival: The column that says when each row arrived. Its highest value so far is the job's clock. Without it,
            event time stands in for the clock, so that one stray row or fast partition runs the clock ahead.
        partition: A column whose values each get a watermark of their own, such as a Kafka partition. The job's
            watermark is the lowest of them. Null is a partition like any other.
        known_partitions: The partitions that hold the watermark back from the start, before their first row. `"scan"`
            reads them from files or a table first.
        idle_after: A partition that has been silent for longer than this, on the clock, stops holding the watermark
            back until its next row.
        max_hold: The watermark stays within this distance of the highest partition's or key's. The rows of a slower one
            may then be late.
        watermark_interval: Publish the watermark once in this period of the clock, as Flink does. By default it is
            published after every row.
        align: Read the files side by side, each as a partition. The reader stays with one file until its next row is
            more than this past the lowest next row of any file, and then switches to that file; ties go by path. A
            finished file holds nothing back. This excludes `partition`, `known_partitions` and `order="arrival"`.
        order: `"input"`, the default, takes the rows as they are stored. `"arrival"` first sorts files or a table by
            the `arrival` column, stably. `_row` still counts in the stored order.
        columns: A dict from new columns' names to expressions, such as `{"failed": "status >= 500"}`. They are computed
            first, so any other option may use them. Within `columns`, a name means the input's column if there is one.
            `columns` and `lookup` may use each other's results, in any order without a cycle.
        where: An expression. A row for which it is not true counts as `filtered`, and does not move the watermark.
        having: An expression over the keys, `window_start`, `window_end` and the aggregates. Only the results for which
            it is true are emitted. A changelog withdraws a row that stops being true.
        confirm_rows: With n, the watermark strategy sees the lowest event time among the last n rows of a partition,
            and nothing before there are n. Fewer than n strays in a row then cannot move the watermark. The default is
            1.
        max_future: Reject a row whose event time is more than this after its arrival. This needs `arrival`.
        valid_range: A pair `(start, end)`. Reject event times outside `[start, end)`. None, or `""` in TOML, leaves an
            end open.
        on_invalid: What to do with a bad row: one that cannot be read, whose event or arrival time is null or
            unreadable, whose windows do not fit the output's type, or whose session gap is null or not positive.
            `"raise"`, the default, stops with an error that names the file, row, column and value. `"reject"` puts the
            row in `rejected`. `"arrival"` uses the arrival time in place of a bad event time, and rejects the rest.
        time_unit: `"s"`, `"ms"`, `"us"` or `"ns"`. Time columns that hold numbers need it.
        time_format: The strptime format of time columns that hold text. By default, ISO 8601 and other common spellings
            are read.
        time_zone: The zone in which times without an offset were written, such as `"Europe/Paris"`. By default such
            times stay zoneless. It is then an `InputError` to compare them with times that have a zone, under
            `behind_clock`, `punctuated`, `max_future`, `valid_range`, `on_invalid="arrival"` or `advance`.
        ambiguous: Which instant a local time means if it comes twice, when clocks go back: `"earliest"`, `"latest"`, or
            `"infer"` to tell by the order of the rows. By default, and with `"invalid"`, such a row is a bad row.
        keep: More input columns to carry into `late` and `rejected`, or True for all. By default those tables have only
            the columns that the job reads.
        lookup: A dict from a column to a table in which its values are looked up, such as `{"shop": "shops.csv"}`. The
            table's columns become `shop.region` and so on. See `Lookup`.
        dedupe: The column or columns that identify a row. A row is dropped if an earlier one with the same key and the
            same values is remembered.
        dedupe_for: How long `dedupe` remembers a row. The default is the length of the longest window. Sessions have no
            such length, so they need this option.
        fill: Also emit a key's empty windows, for this long after each of its rows. Sessions cannot be filled.
        rank: Keep only the best keys of each window, and add their `_rank`, from 1. Write `"top(3, by=total)"` or
            `"bottom(3, by=total)"`, where `by` names an aggregate. Nulls come last either way, and NaN is above all
            numbers. `per=region` or `per=[region, day]` names key columns whose values each get a ranking of their own.
            With `ties=true`, equal values share a rank, as in SQL's `RANK`; otherwise they go in key order. This needs
            `emit="final"`, and cannot take sessions.
        then: A list with the options of each later stage of windows. The method `then` adds one.
        watermark_per: `"key"` gives each key a watermark of its own. This excludes `partition`, `align`, `idle_after`,
            `fill`, `rank` and `then`, which need one watermark for all keys.

    Example:
        ```python
        from floodmark import Job

        rows = {"ts": ["2025-03-01 10:05", "2025-03-01 10:50", "2025-03-01 11:20"], "amount": [3, 5, 1]}
        job = Job(time="ts", window="tumbling(1h)", aggregates={"total": "sum(amount)"})
        print(job.run(rows))
        ```

        ```text
        window_start         window_end           total
        2025-03-01 10:00:00  2025-03-01 11:00:00      8
        2025-03-01 11:00:00  2025-03-01 12:00:00      1

        3 rows read: 3 accepted.
        ```
    """

    def run(
        self,
        source: object,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Result:
        """Replay a whole log, and return all its windows, late rows and rejected rows.

        Args:
            source: The log. This may be a path, folder, glob or URI, or a list of them; `Files` or `Kafka`; a pyarrow,
                Polars, pandas, DuckDB, Delta or Iceberg table; a list of dicts or a dict of columns; or an iterable of
                batches.
            threads: The default is the number of cores that the process may use. 1 means one thread in all.
            memory_limit: A size of state, such as `"4GiB"`. Past it, the call stops with a `StateError` that names what
                grew. By default there is no limit.
            spill: A folder in which the state past `memory_limit` is kept, so that the call goes on.
        """
        require_end("run", source)
        resources = Resources.parse(threads, memory_limit, spill).for_one_result()
        return run(JobQuery(fitted_to(self, source)), [source], resources)

    def replay(
        self,
        source: object,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Replay[Result, Stats]:
        """Replay a log a piece at a time, in memory that follows the open windows. The arguments are those of `run`.

        A large firing, as at the end of the input, comes as several results of a few megabytes each. The rows of a
        batch are counted in the last of its results.
        """
        return Replay(JobQuery(fitted_to(self, source)), [source], (threads, memory_limit, spill))

    def write(
        self,
        source: object,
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
    ) -> Stats:
        """Replay a log into Parquet files in `out/windows`, `out/late` and `out/rejected`, and return the counts.

        The counts are also written to `out/stats.json`. `source`, `threads`, `memory_limit` and `spill` are those of
        `run`.

        Args:
            out: A local or mounted folder.
            to: A sink from `floodmark.sinks` that takes the results, or a dict from the names of tables to sinks. `out`
                then holds `stats.json`, the rows that have yet to be delivered, and the tables with no sink.
            overwrite: By default, a folder that holds another run's output is refused. True removes the files that
                Floodmark wrote there, and nothing else, once this run has output to show. A checkpoint is resumed all
                the same; to start afresh, remove its folder.
            checkpoint: A folder in which progress is saved. After a crash, the same call goes on from there, and writes
                each row exactly once. By default nothing is saved, and all files appear at the end.
            checkpoint_every: The number of rows, or the duration, between checkpoints. Batches are cut to be no longer
                than that number. The default is 25 million rows, or 100 for each open window if that is more, and no
                sooner than 50 times as long as the last checkpoint took. A run that follows its source takes one
                whenever it has results.
            finish: By default, the end of the log fires every window. With False, windows stay open in the checkpoint,
                and the next call reads only what is new.
            upgrade: True goes on from the checkpoint of a job that has changed since. By default that is a
                `StateError`.
            keep_checkpoints: Keep the state at the end of this many of the latest calls, for `rewind_to`. The number
                holds for later calls too. The default is 1, or 3 for a run that begins by following its source.
            rewind_to: First go back to the end of that call, counting from 1, and replace the later output.
            ray: The address of a Ray cluster to run on, or `"local"` to start one. By default the run stays in this
                process.
        """
        request = Request.parse([self], out, overwrite, checkpoint, checkpoint_every, finish)
        request = request.resuming(upgrade, keep_checkpoints, rewind_to)
        return write(JobQuery(fitted_to(self, source)), [source], request, ray, (threads, memory_limit, spill), to)

    def start(
        self,
        schema: Any = None,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Stream:
        """Start a stream, into which you push batches yourself. `threads`, `memory_limit` and `spill` are as in `run`.

        Args:
            schema: The pyarrow schema of the rows. By default, the first batch sets the types. A later batch with other
                types is converted if its values fit, and otherwise widens the stream's types. To get one schema in all
                results, declare the widest types here. If times are text, set the job's `time_zone` too, since the
                bounds otherwise have no zone until a time has shown an offset.
        """
        return Stream(Session.start(JobQuery(self), [schema], Resources.parse(threads, memory_limit, spill)))

    def restore(
        self,
        saved: bytes,
        *,
        upgrade: bool = False,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Stream:
        """Start a stream that goes on from a snapshot. `threads`, `memory_limit` and `spill` are as in `run`.

        A snapshot that is damaged, that comes from a newer release or that another job made is a `StateError`.

        Args:
            saved: The bytes that `Stream.snapshot` returned, in any process and with any number of threads.
            upgrade: True also accepts the snapshot of a job that has changed since, in the ways that the manual lists
                under "Changing a job".
        """
        resources = Resources.parse(threads, memory_limit, spill)
        return Stream(Session.restore(JobQuery(self), saved, resources, upgrade=upgrade))

    def _repr_html_(self) -> str:
        return fields_html("Job", given_options(self))
