"""Draws a result over time, with its late rows. It uses pyplot, so that notebooks and `plt.show()` find the figure."""

from collections.abc import Sequence
from datetime import UTC
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib import dates, pyplot, rc_context, ticker
from matplotlib.axes import Axes

from engine._arrow.rows import plain
from engine._arrow.types import is_number
from engine._display.charts import ALARM, COLOURS, date_ticks, label
from engine._errors import JobError, suggest

_MOST_LINES = 8
_MOST_MARKERS = 200
_LATE_BARS = 100


def plot(rows: pa.Table, late: Sequence[pa.Table], value: str | None, time: str | None, axes: Axes | None) -> Axes:
    names = rows.column_names
    has_windows = "window_start" in names and "window_end" in names
    keys = names[: names.index("window_start")] if has_windows else []
    times = [field.name for field in rows.schema if pa.types.is_timestamp(field.type)]
    numbers = [field.name for field in rows.schema if _is_drawable(field.type) and field.name not in keys]
    time = _chosen("time", time, "window_end" if has_windows and "window_end" in times else None, times)
    value = _chosen("value", value, next((name for name in numbers if not name.startswith("_")), None), numbers)
    if "_diff" in names:
        rows = rows.filter(pc.field("_diff") > 0)
    zone = pa.scalar(0, rows.schema.field(time).type).as_py().tzinfo or UTC
    with rc_context({"text.parse_math": False}):  # A name with dollar signs must stay plain text.
        if axes is None:
            axes = pyplot.subplots(figsize=(10, 4), layout="constrained")[1]
        lines, key_count = _lines_of(rows, keys, time, value)
        for (name, x, y), colour in zip(lines, COLOURS, strict=False):
            style = {"marker": "." if len(x) <= _MOST_MARKERS or not has_windows else ""}
            style |= {"linestyle": "-" if has_windows else "none"}
            axes.plot(x, y, color=colour, label=label(name or value), **style)  # type: ignore[arg-type]
        axes.set(xlabel=label(time), ylabel=label(value))
        if key_count > len(lines):
            axes.set_title(f"The {len(lines)} keys with the highest {label(value)}, of {key_count:,}", fontsize=10)
        handles = [*axes.get_lines(), *_draw_late_rows(axes, late)]
        date_ticks(axes.xaxis, zone)
        if handles:
            axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.08, 1), frameon=False)
    return axes


def _is_drawable(type: pa.DataType) -> bool:
    return bool(is_number(type) or pa.types.is_duration(type))


def _chosen(argument: str, given: str | None, default: str | None, choices: Sequence[str]) -> str:
    kind = "timestamps" if argument == "time" else "numbers"
    if not choices:
        raise JobError(f"plot() needs a column of {kind}, and this result has none.")
    if given is not None and given not in choices:
        raise JobError(f"plot() has no column of {kind} called {given!r}. {suggest(str(given), choices)}")
    return given or default or choices[0]


def _lines_of(rows: pa.Table, keys: Sequence[str], time: str, value: str) -> tuple[list[tuple[str, Any, Any]], int]:
    """Return the name and the points of each key that is drawn, and the number of all keys."""
    if not len(rows):
        return [], 0
    column: Any = plain(rows[value].combine_chunks())
    if pa.types.is_duration(column.type):
        y = column.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")
    else:
        y = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    x, codes = rows[time].to_numpy(), np.zeros(len(rows), np.int64)
    for key in keys:
        own = plain(rows[key].combine_chunks()).dictionary_encode(null_encoding="encode")
        codes = np.unique(codes * len(own.dictionary) + own.indices.to_numpy(), return_inverse=True)[1]
    totals = np.bincount(codes, np.nan_to_num(y, posinf=0, neginf=0))
    lines = []
    for code in np.argsort(-totals, kind="stable")[:_MOST_LINES]:
        positions = np.flatnonzero(codes == code)
        # A window that fired several times is drawn at its last value.
        positions = positions[np.argsort(x[positions], kind="stable")]
        if "_firing" in rows.column_names:
            positions = positions[np.append(x[positions][1:] != x[positions][:-1], True)]
        name = ", ".join(str(rows[key][int(positions[0])].as_py()) for key in keys)
        lines.append((name, x[positions], y[positions]))
    return lines, len(totals)


def _draw_late_rows(axes: Axes, late: Sequence[pa.Table]) -> list[Any]:
    """Draw the late rows as bars on an axis of their own, and return the legend's entry, if there are any."""
    marks = [dates.date2num(table["_watermark"].drop_null().to_numpy()) for table in late if len(table)]  # type: ignore[no-untyped-call]
    if not marks or not len(days := np.concatenate(marks)):
        return []
    ends = [days.min(), days.max(), *(axes.get_xlim() if axes.get_lines() else ())]
    counts, edges = np.histogram(days, _LATE_BARS, (min(ends), max(ends)))
    bars = axes.twinx()
    drawn = bars.stairs(counts, edges, fill=True, color=ALARM, alpha=0.5, label=f"{len(days):,} late")
    bars.set(ylim=(0, 3 * counts.max()))  # The bars keep to the lower third, and leave the lines readable.
    bars.set_ylabel("late rows", color=ALARM)
    bars.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return [drawn]
