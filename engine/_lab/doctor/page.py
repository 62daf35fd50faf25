"""This module writes the doctor's HTML report, whose size does not grow with the rows or the partitions."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from engine._api import wording
from engine._api.explain import spelled
from engine._display import charts
from engine._lab.doctor import text
from engine._lab.doctor.evidence import python_value
from engine._lab.doctor.history import History
from engine._lab.doctor.profile import Profile
from engine._lab.doctor.vitals import Floats, Vital
from engine._lab.report.page import write_page
from engine._lab.subjects import log_phrase

_PARTITIONS_DRAWN, _PARTITIONS_LISTED = 8, 25
_YEAR_1, _YEAR_9999 = -62_000_000_000, 253_000_000_000


def write_report(path: str | os.PathLike[str], reports: Mapping[str, text.Report]) -> None:
    """Write a section for each log. The only log of a job has no name."""
    write_page(path, "doctor.html.j2", logs=[_section(name, report) for name, report in reports.items()])


def watermark_chart(report: text.Report) -> str:
    """Return the chart of the watermarks, or no text for a log that is too short to draw."""
    drawn = _charts_of(report)
    return drawn.watermarks() if drawn else ""


def _charts_of(report: text.Report) -> "_Charts | None":
    return _Charts(report.history, report.profile) if report.history.rows[-1] > 1 else None


def _section(name: str, report: text.Report) -> dict[str, object]:
    profile, vitals, history = report.profile, report.vitals, report.history
    drawn = _charts_of(report)
    return {
        "title": log_phrase(name) if name else "",
        "job": "" if name else repr(history.job),
        "verdict": text.verdict(report.findings),
        "all_clear": text.all_clear(history),
        "uncovered_heading": text.UNCOVERED,
        "report": report,
        "about": text.about_the_log(profile, history),
        "vital_table": (text.VITAL_HEADINGS, text.vital_rows(vitals)),
        "partition_table": (text.PARTITION_HEADINGS, text.partition_rows(profile, _PARTITIONS_LISTED)),
        "partitions": len(profile.partitions) if history.partitioned else 0,
        "watermark_charts": [drawn.watermarks(), drawn.partition_lags()] if drawn else [],
        "vital_charts": [drawn.vital(*each) for each in vitals.items() if drawn.has_chart(*each)] if drawn else [],
        "load_charts": [drawn.late(), drawn.state()] if drawn else [],
    }


def _dates(seconds: Any) -> Any:
    """Convert seconds since the epoch to dates, with NaT for those that a chart cannot show."""
    shown = (seconds > _YEAR_1) & (seconds < _YEAR_9999)
    return np.where(shown, (np.where(shown, seconds, 0) * 1e6).astype("datetime64[us]"), np.datetime64("NaT"))


def _round_spans(axes: Axes) -> None:
    """Put the ticks of an axis of seconds at round numbers of minutes, hours or days."""
    low, high = axes.get_ylim()
    unit = next((unit for unit in (86_400, 3600, 60) if high - low > 3 * unit), 1)
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low / unit, high / unit)
    axes.set_yticks([tick * unit for tick in ticks if low <= tick * unit <= high])


class _Charts:
    """Every chart's x axis is the clock, or the row number if the clock makes one big jump or mostly stands still."""

    def __init__(self, history: History, profile: Profile) -> None:
        self._history, self._profile = history, profile
        clocks = history.clocks[~np.isnan(history.clocks)]
        sane = len(clocks) > 1 and clocks[0] > _YEAR_1 and clocks[-1] < _YEAR_9999
        span = clocks[-1] - clocks[0] if sane else 0
        self._by_clock = sane and np.diff(clocks).max() < 0.75 * span and np.median(clocks) - clocks[0] < 0.9 * span
        self._x = _dates(history.clocks) if self._by_clock else history.rows

    def _x_of(self, clocks: Floats) -> Any:
        """Convert clock times to positions on the x axis."""
        history = self._history
        if self._by_clock:
            return _dates(clocks)
        positions = np.nan_to_num(history.clocks, nan=-np.inf).searchsorted(clocks)
        return history.rows[np.minimum(positions, len(self._x) - 1)]

    @contextmanager
    def _chart(self, y_label: str, height: float = 2.2) -> Iterator[Axes]:
        clock = "Clock (UTC)" if self._history.zoned else "Clock"
        with charts.chart(clock if self._by_clock else "Rows read", y_label, height) as axes:
            known = self._x[~np.isnat(self._x)] if self._by_clock else self._x
            axes.set_xlim(known[0], known[-1])
            if self._by_clock:
                charts.date_ticks(axes.xaxis)
            else:
                charts.word_ticks(axes.xaxis, wording.count)
            for number, stall in enumerate(self._history.stalls):
                start, end = self._x_of(np.array(stall))
                axes.axvspan(start, end, color=charts.ALARM, alpha=0.1, lw=0, label=None if number else "Stall")
            yield axes

    def _draw_partitions(self, axes: Axes, values: Floats, as_y: Any) -> None:
        """Draw a line for each partition that held the watermark back longest, and one band for the others."""
        if not self._history.partitioned:
            return
        numbers = text.by_hold(self._profile)
        named = numbers[numbers < values.shape[1]][:_PARTITIONS_DRAWN]
        others = np.delete(values, named, 1)
        if others.size:
            lowest, highest = (as_y(extreme.reduce(others, 1)) for extreme in (np.fmin, np.fmax))
            label = f"{others.shape[1]:,} others"
            axes.fill_between(self._x, lowest, highest, color=charts.MUTED, alpha=0.25, lw=0, label=label)
        for place, number in enumerate(named):
            name = charts.label(spelled(python_value(self._profile.partitions["partition"][number])))
            axes.plot(self._x, as_y(values[:, number]), lw=1, label=name, zorder=3 - place / 100)

    def watermarks(self) -> str:
        history = self._history
        with self._chart("Watermark", 4) as axes:
            self._draw_partitions(axes, history.marks, _dates)
            if not np.isnan(history.watermarks).all():
                axes.plot(self._x, _dates(history.watermarks), color=charts.INK, lw=2.5, label="The job's")
            elif not history.partitioned:
                axes.plot(self._x, _dates(history.marks[:, 0]), label="Highest time")
            if not np.isnat(_dates(history.marks)).all():
                lowest, highest = axes.get_ylim()  # The axis counts days, and must stay within the calendar.
                axes.set_ylim(max(lowest, _YEAR_1 / 86_400), min(highest, _YEAR_9999 / 86_400))
                charts.date_ticks(axes.yaxis)
            charts.legend(axes)
            return charts.image(axes, "Each partition's watermark over the clock, with stalls shaded")

    def partition_lags(self) -> str:
        """Chart each partition's lag behind the clock, which is too small to see in `watermarks` for a long log."""
        history = self._history
        if not history.partitioned:
            return ""
        with self._chart("Behind the clock", 3.2) as axes:
            self._draw_partitions(axes, history.clocks[:, None] - history.marks, np.asarray)
            _round_spans(axes)
            charts.word_ticks(axes.yaxis, wording.span)
            charts.legend(axes)
            return charts.image(axes, "How far each partition's watermark is behind the clock")

    def has_chart(self, name: str, vital: Vital) -> bool:
        return not np.isnan(vital.series).all() and (name != "partition_spread" or self._history.partitioned)

    def vital(self, name: str, vital: Vital) -> str:
        title, words = text.VITALS[name]
        with self._chart(title) as axes:
            axes.plot(self._x, vital.series, color=charts.COLOURS[0])
            axes.axhline(vital.limit, color=charts.ALARM, lw=1, ls="--")
            if name == "watermark_rate":  # Catching up after a stall would dwarf all else.
                axes.set_ylim(-0.1, max(2, 1.2 * vital.limit))
            elif name == "late_share":
                axes.set_ylim(0, 1.2 * max(np.nanmax(vital.series), vital.limit, 1e-4))
            else:
                _round_spans(axes)
            charts.word_ticks(axes.yaxis, words)
            return charts.image(axes, f"{title} over time, with its limit dashed")

    def late(self) -> str:
        with self._chart("Late rows so far") as axes:
            axes.plot(self._x, self._history.late, color=charts.COLOURS[5])
            axes.set_ylim(0, max(self._history.late[-1] * 1.05, 5))
            charts.word_ticks(axes.yaxis, wording.count)
            return charts.image(axes, "Late rows over time")

    def state(self) -> str:
        clocks, rows, sizes = self._history.states.T
        with self._chart("State") as axes:
            axes.plot(_dates(clocks) if self._by_clock else rows, sizes, color=charts.COLOURS[2], marker=".", ms=3)
            axes.set_ylim(0, max(sizes.max(initial=0) * 1.1, 1024))
            charts.word_ticks(axes.yaxis, wording.size)
            return charts.image(axes, "The size of the state over time")
