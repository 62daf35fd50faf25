"""Test a job against a script of events, watermarks and moves of the clock.

A time in a script is an instant, or a duration such as "10s", which counts from 1970-01-01 UTC.
"""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from engine._api.job import Job
from engine._arrow.arrays import python_values
from engine._arrow.types import Array, duration_type, timestamp_type
from engine._errors import JobError
from engine._plan.needs import needs_of
from engine._plan.timing import gap_column, time_columns
from engine._run.results import Result, Stats
from engine._spec.options import stages_after
from engine._spec.quantities import (
    NANOS,
    Duration,
    DurationLike,
    Instant,
    InstantLike,
    parse_duration,
    parse_instant,
    show,
)

__all__ = ["Outcome", "Step", "clock", "event", "finish", "play", "restart", "watermark"]


@dataclass(frozen=True)
class Step:
    """A step is one line of a script. The functions of this module make steps."""

    _kind: str
    _time: Any = None
    _columns: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """An outcome holds what one step of a script gave, as lists of plain dicts.

    If every time in the script is a duration, so are the times here, as text: "0s", "90s", "2m". Otherwise they are
    datetimes.

    Attributes:
        windows: The windows that fired, sorted by their ends and then by their keys' text. The rows of one key keep
            their order.
        late: The late rows.
        rejected: The rejected rows.
        stats: The counts since the start of the script.
    """

    windows: list[dict[str, Any]]
    late: list[dict[str, Any]]
    rejected: list[dict[str, Any]]
    stats: Stats


def event(time: DurationLike | InstantLike | None, /, **columns: Any) -> Step:
    """Push one row. A column that is left out is null, except the arrival, which is then the event time.

    Arrival and punctuation columns are written as the time is, and session gaps as durations.
    """
    return Step("event", time, columns)


def watermark(time: DurationLike | InstantLike, /) -> Step:
    """Raise the watermark, whatever the strategy says."""
    return Step("watermark", time)


def clock(time: DurationLike | InstantLike, /) -> Step:
    """Let time pass with no rows."""
    return Step("clock", time)


def restart() -> Step:
    """Take a snapshot, and go on from it in a new stream."""
    return Step("restart")


def finish() -> Step:
    """End the input, which fires all that is left."""
    return Step("finish")


def play(job: Job, *script: Step) -> list[Outcome]:
    """Run the script on a new stream of the job, and return the outcome of each step."""
    for step in script:
        if not isinstance(step, Step):
            raise JobError(f"A script cannot hold {show(step)}. Use event, watermark, clock, restart and finish.")
    times = _ScriptTimes()
    moves = [times.read(step._time) if step._kind in ("watermark", "clock") else None for step in script]
    events = _events(job, [step for step in script if step._kind == "event"], times)
    stream, results, pushed = job.start(events.schema if len(events) else None, threads=1), [], 0
    for step, moment in zip(script, moves, strict=True):
        if step._kind == "event":
            result = stream.push(events.slice(pushed, 1))
            pushed += 1
        elif step._kind == "restart":
            stream = job.restore(stream.snapshot(), threads=1)
            result = stream.push(events.slice(0, 0))
        else:
            result = stream.finish() if step._kind == "finish" else stream.advance(**{step._kind: moment})
        results.append(result)
    return [_outcome(job, result, times) for result in results]


class _ScriptTimes:
    """This class reads a script's times, and writes the times of the results in the same form."""

    def __init__(self) -> None:
        self._all_durations = True

    def read(self, value: Any) -> Instant | None:
        if value is None:
            return None
        try:
            return Instant(parse_duration(value).nanos, zoned=True)
        except JobError:
            self._all_durations = False
        try:
            return parse_instant(value)
        except JobError:
            raise JobError(
                f"A script's time cannot be {show(value)}. Give a duration such as '10s', a datetime, or ISO 8601 text."
            ) from None

    def column(self, values: list[Any]) -> Array:
        instants = [self.read(value) for value in values]
        given = [each for each in instants if each is not None]
        if len({each.zoned for each in given}) > 1:
            raise JobError("Some of a script's times have a zone, and some have none. Write them all in one way.")
        unit = "ns" if any(each.nanos % 1000 for each in given) else "us"
        type = timestamp_type(unit, "UTC" if all(each.zoned for each in given) else None)
        return pa.array([each and each.nanos // NANOS[unit] for each in instants], type)

    def rows(self, table: pa.Table) -> list[dict[str, Any]]:
        for number, column in enumerate(table.columns):
            if self._all_durations and pa.types.is_timestamp(column.type):
                tick = NANOS[column.type.unit]
                texts = [None if at is None else str(Duration(at * tick)) for at in column.cast(pa.int64()).to_pylist()]
                table = table.set_column(number, table.column_names[number], pa.array(texts, pa.string()))
        rows: list[dict[str, Any]] = table.to_pylist()
        return rows


def _events(job: Job, steps: list[Step], times: _ScriptTimes) -> pa.Table:
    """Return all the events as one table, so that each column's type suits all its values."""
    rows = [dict.fromkeys(filter(None, (job.time, job.arrival)), step._time) | step._columns for step in steps]
    columns = {}
    for name in dict.fromkeys([*needs_of(job).columns, *(name for row in rows for name in row)]):
        values = [row.get(name) for row in rows]
        if name in time_columns(job).values():
            columns[name] = times.column(values)
        elif name == gap_column(job) and job.time_unit is None:
            gaps = [None if gap is None else parse_duration(gap, name).nanos for gap in values]
            unit = "ns" if any(gap and gap % 1000 for gap in gaps) else "us"
            columns[name] = pa.array([gap and gap // NANOS[unit] for gap in gaps], duration_type(unit))
        elif any(name in row for row in rows):
            try:
                columns[name] = pa.array(values)
            except (pa.ArrowException, OverflowError) as error:
                raise JobError(f"The script's values of {name!r} have no one type: {error}.") from None
    return pa.table(columns if rows else {})


def _outcome(job: Job, result: Result, times: _ScriptTimes) -> Outcome:
    windows = times.rows(result.windows)
    ends = python_values(result.windows["window_end"].cast(pa.int64()))
    # The engine promises no order across keys. Within a key, a retraction may end later than the row that follows it.
    keys = [str([row[name] for name in [job, *stages_after(job)][-1].key]) for row in windows]
    reached: dict[str, int] = {}
    places = []
    for key, end in zip(keys, ends, strict=True):
        reached[key] = max(reached.get(key, end), end)
        places.append((reached[key], key))
    ordered = [windows[number] for number in sorted(range(len(windows)), key=places.__getitem__)]
    return Outcome(ordered, times.rows(result.late), times.rows(result.rejected), result.stats)
