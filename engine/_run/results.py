"""Defines the results and the stats of a job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from typing import Any, TypeVar

import pyarrow as pa

from engine._display.tables import fields_html
from engine._run.counts import Counts, Size
from engine._run.result_base import ResultBase
from engine._run.widened_tables import as_one_table

Accounted = TypeVar("Accounted")
AnyStats = TypeVar("AnyStats", bound="Stats")
_COUNTED = (*Counts._fields, "accepted", "emitted")
_ALWAYS_SHOWN = ("rows", "accepted", "late", "rejected")


@dataclass(frozen=True, kw_only=True, repr=False)
class Stats:
    """These are the counts of a run since its start, and the state of its watermark.

    Every row has exactly one fate: `rows == accepted + late + rejected + filtered + unassigned`. The lag, the rate and
    the spread are None until there are watermarks to compare, and after the end of the input.

    Attributes:
        rows: The rows that were read.
        accepted: The rows that joined at least one window.
        late: The rows that came after all their windows had expired.
        rejected: The bad rows, and those outside `valid_range` or past `max_future`.
        filtered: The rows for which `where` was not true, the duplicates, and Kafka's tombstones.
        duplicates: The rows among `filtered` that `dedupe` dropped.
        unassigned: The rows that fell into the gaps between sliding windows.
        partly_late: The accepted rows that missed some of their windows.
        out_of_order: The rows whose event time was below that of an earlier row.
        arrival_backwards: The rows whose arrival time was below that of an earlier row. If there are many, set
            `order="arrival"`.
        ignored_marks: The values of a `punctuated` column that were outside `valid_range` or past `max_future`.
        emitted: The rows of output, withdrawals included.
        open_windows: The windows that have not expired, counted for each key. Sliding and cumulative windows share
            their state until they fire, and so count once for each slide or step. A window with rows that its `early`
            firing has not shown may count twice.
        state_bytes: The memory that the state takes.
        watermark: The watermark, or None if there is none yet or a `datetime` cannot hold it.
        clock: The clock, or None likewise.
        held_by: The partition that holds the watermark back.
        watermark_lag: The seconds by which the watermark trails the clock.
        watermark_rate: The seconds that the watermark gained for each second of the clock, over the last minute or two.
        late_share: The late rows, as a fraction of those that were not filtered.
        partition_spread: The seconds between the lowest watermark of an active partition and the highest of any.
        this_call: From `write` with a checkpoint, the same counts since the end of the last call that completed. A
            crash and a retry do not change them. Otherwise this is None.
    """

    rows: int = 0
    accepted: int = 0
    late: int = 0
    rejected: int = 0
    filtered: int = 0
    duplicates: int = 0
    unassigned: int = 0
    partly_late: int = 0
    out_of_order: int = 0
    arrival_backwards: int = 0
    ignored_marks: int = 0
    emitted: int = 0
    open_windows: int = 0
    state_bytes: int = 0
    watermark: datetime | None = None
    clock: datetime | None = None
    held_by: Any = None
    watermark_lag: float | None = None
    watermark_rate: float | None = None
    late_share: float = 0.0
    partition_spread: float | None = None
    this_call: "Stats | None" = field(default=None, compare=False)

    def _notable(self) -> dict[str, Any]:
        """Return the fates of the rows, and every other field that differs from its default."""
        values = ((each, getattr(self, each.name)) for each in fields(self) if each.compare)
        return {each.name: value for each, value in values if each.name in _ALWAYS_SHOWN or value != each.default}

    def __repr__(self) -> str:
        shown = {name: str(value) if isinstance(value, datetime) else value for name, value in self._notable().items()}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def _repr_html_(self) -> str:
        return fields_html("Stats", self._notable())


def stats_of(kind: type[AnyStats], counts: Counts, status: Mapping[str, Any], size: Size, **more: Any) -> AnyStats:
    """Make stats from a log's counts, its `Time.status` and the operators' size. `__init__` would slow each push."""
    rows, rejected, filtered, ignored_marks, out_of_order, backwards, late, unassigned, partly_late, duplicates, _ = (
        counts
    )
    values = {
        "rows": rows,
        "accepted": counts.accepted,
        "late": late,
        "rejected": rejected,
        "filtered": filtered,
        "duplicates": duplicates,
        "unassigned": unassigned,
        "partly_late": partly_late,
        "out_of_order": out_of_order,
        "arrival_backwards": backwards,
        "ignored_marks": ignored_marks,
        "open_windows": size.open_windows,
        "late_share": late / (rows - filtered) if late else 0.0,
        **status,
        **more,
    }
    values["state_bytes"] += size.state_bytes
    stats = object.__new__(kind)
    object.__setattr__(stats, "__dict__", values)
    return stats


def with_this_call(stats: Accounted, before: Mapping[str, Any]) -> Accounted:
    """Add `this_call` to the stats of any query, given its stats `before` the call as JSON."""
    whole: Any = stats
    changes = {
        name: with_this_call(each, before.get(name, {}))
        for name, each in vars(whole).items()
        if isinstance(each, Stats)
    }
    logs = {
        name: with_this_call(each, before.get("logs", {}).get(name, {}))
        for name, each in vars(whole).get("logs", {}).items()
    }
    since: dict[str, Any] = {
        name: value - before.get(name, 0) for name, value in vars(whole).items() if name in _COUNTED
    }
    if "late" in since:
        since["late_share"] = since["late"] / max(since["rows"] - since["filtered"], 1)
    if logs:
        since["logs"], whole = {name: each.this_call for name, each in logs.items()}, replace(whole, logs=logs)
    this_call = replace(whole, **since, **{name: each.this_call for name, each in changes.items()})
    return replace(whole, **changes, this_call=this_call)  # type: ignore[no-any-return]


@dataclass(frozen=True, repr=False)
class Result(ResultBase):
    """A result holds the windows that fired, the rows that were set aside, and the counts so far.

    Printing a result shows the first rows of each table. It speaks Arrow's stream protocol, so
    `polars.DataFrame(result)` and DuckDB read its windows.

    Attributes:
        windows: The key columns, `window_start`, `window_end` and the aggregates. The bounds are timestamps in the zone
            of the event-time column, and in its unit unless the job needs a finer one. The rows of one key come in the
            order in which they fired; the order across keys is not specified. `emit="updates"` adds `_firing` (`early`,
            `on_time` or `late`), `_watermark` (null before the first watermark and at the end of the input) and
            `_fired_at` (the clock). `emit="changelog"` also adds `_diff`, which is 1, or -1 for a row that withdraws an
            earlier one by repeating its key, bounds and aggregates exactly. All results of a stream have the same
            schema, empty ones too, until a type widens or a decimal needs over 38 digits.
        late: The rows that came after all their windows had expired. They have the input columns that the job reads or
            keeps, as they came; `_row`, the position in the whole input from 0; `_file`, if they were read from files;
            and `_watermark`, the watermark that they met. These three replace input columns of the same names, so late
            rows can be replayed.
        rejected: The bad rows, and those outside `valid_range` or past `max_future`. They have the columns of `late`,
            with `_reason` in place of `_watermark`.
        stats: The counts since the start of the run.
    """

    windows: pa.Table
    late: pa.Table
    rejected: pa.Table
    stats: Stats

    def __repr__(self) -> str:
        return f"<Result: {len(self.windows):,} windows, {len(self.late):,} late, {len(self.rejected):,} rejected>"

    def _tables(self) -> dict[str, pa.Table]:
        return {"windows": self.windows, "late": self.late, "rejected": self.rejected}

    def _accounts(self) -> list[str]:
        return [account_of(self.stats)]


def account_of(stats: Stats) -> str:
    """Say what became of a log's rows."""
    fates = [name for name in ("accepted", "late", "rejected", "filtered", "unassigned") if getattr(stats, name)]
    counts = ", ".join(f"{getattr(stats, name):,} {name}" for name in fates)
    return f"{stats.rows:,} {'row' if stats.rows == 1 else 'rows'} read{': ' if fates else ''}{counts}."


def join_results(results: Sequence[Result]) -> Result:
    if len(results) == 1:
        return results[0]
    windows, late, rejected = zip(*((each.windows, each.late, each.rejected) for each in results), strict=True)
    return Result(as_one_table(windows), as_one_table(late), as_one_table(rejected), results[-1].stats)
