"""This module draws the charts and writes the page of `floodmark tune --report`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes

from engine._api import wording
from engine._display import charts
from engine._lab.report.page import write_page
from engine._lab.subjects import log_phrase
from engine._lab.tune import advice, summary
from engine._lab.tune.comparison import Comparison, grounds_of, traces_of
from engine._spec.quantities import NANOS
from engine._spec.watermarks import Bounded, Hindsight, Monotonic

_MOST_CURVE_POINTS, _MOST_LINE_POINTS = 400, 50
_MARKERS = "osD^vP"
_DATES_THAT_PLOT = (-6e10, 2.5e11)  # These are the years 1 to 9999 in seconds, with a margin.


def write_report(logs: Mapping[str, Comparison], path: str | os.PathLike[str]) -> None:
    """Write a section for each log. The only log of a job has no name."""
    sections = [_section(name, tuning) for name, tuning in logs.items()]
    write_page(path, "tuning.html.j2", logs=sections, summary=summary, advice=advice)


def _section(name: str, tuning: Comparison) -> dict[str, object]:
    return {
        "title": log_phrase(name) if name else "",
        "tuning": tuning,
        "time": traces_of(tuning).job.time,
        "trade_off": trade_off_chart(tuning),
        "stretches": _stretch_chart(tuning),
        "delays": _delay_chart(tuning),
        "watermarks": _watermark_chart(tuning),
    }


def trade_off_chart(tuning: Comparison) -> str:
    with trade_off(tuning) as axes:
        return charts.image(axes, "Late rows against the mean wait, for each strategy and fixed bound")


def _colour(number: int) -> str:
    return charts.COLOURS[number % len(charts.COLOURS)]


def _span_axis(axes: Axes, name: str, values: list[float]) -> None:
    """Label an axis with durations. A wide range gets a log scale, with a linear part if it reaches zero."""
    positive = [value for value in values if value > 0]
    set_scale, axis = (axes.set_xscale, axes.xaxis) if name == "x" else (axes.set_yscale, axes.yaxis)
    if positive and max(positive) > 10 * min(values):
        if len(positive) == len(values):
            set_scale("log")
        else:
            set_scale("symlog", linthresh=max(min(positive), max(positive) / 200), linscale=0.7)
        axes.autoscale_view()
        charts.round_span_ticks(axis)
    charts.word_ticks(axis, wording.span)


@contextmanager
def trade_off(tuning: Comparison) -> Iterator[Axes]:
    """Draw the share of lost rows against the mean wait, for each strategy and for `bounded` at every delay."""
    with charts.chart("Mean wait after a window ends", "Rows lost", height=4.4) as axes:
        waits, measured = [], sorted(traces_of(tuning).bound_waits.items())
        if measured:
            delay = tuning.curve["delay"]
            delays = delay.cast(pa.int64()).to_numpy() * (NANOS[delay.type.unit] / 1e9)
            shares = tuning.curve["late_share"].to_numpy()
            kept = np.unique(len(delays) - np.geomspace(1, len(delays), _MOST_CURVE_POINTS).round().astype(int))
            kept = np.union1d(kept, np.arange(min(len(delays), _MOST_CURVE_POINTS // 4)))
            # The wait exceeds the delay by a small amount, which is interpolated between the delays that were run.
            run_at, waited = np.array(measured).T
            waits = list(delays[kept] + np.interp(delays[kept], run_at, waited - run_at))
            axes.plot(waits, shares[kept], color=charts.MUTED, label="bounded, at every delay")
        axes.axhline(
            tuning.max_loss, color=charts.ALARM, linestyle=":", label=f"limit: {wording.share(tuning.max_loss)}"
        )
        rows = _mark_strategies(axes, tuning)
        waits += [row["wait_mean"] for row in rows if row["wait_mean"] is not None]
        least = 10 ** np.floor(np.log10(max(1 / max(tuning.rows, 1), tuning.max_loss / 100)))
        axes.set_yscale("symlog", linthresh=least, linscale=0.6)
        highest = max(
            tuning.max_loss, least, tuning.curve["late_share"][0].as_py(), *(row["late_share"] for row in rows)
        )
        axes.set_ylim(0, 2 * highest)
        charts.word_ticks(axes.yaxis, wording.share)
        _span_axis(axes, "x", waits)
        charts.legend(axes)
        yield axes


def _mark_strategies(axes: Axes, tuning: Comparison) -> list[dict[str, Any]]:
    """Draw a point for the table's strategies, the recommendation and the job's own, and return their rows."""
    rows, best, own = tuning.table.to_pylist(), str(tuning.recommended), str(grounds_of(tuning).own)
    for text in (best, own):
        if text in traces_of(tuning).rows and all(row["strategy"] != text for row in rows):
            rows.append(traces_of(tuning).rows[text])
    for number, row in enumerate(rows):
        if row["wait_mean"] is None:
            continue
        place, is_best, is_own = (row["wait_mean"], row["late_share"]), row["strategy"] == best, row["strategy"] == own
        name = charts.label(advice.label(tuning, row["strategy"]))
        roles = [role for role, applies in (("recommended", is_best), ("the job's own", is_own)) if applies]
        # The rings differ in size, so that all of them show where they coincide.
        style: dict[str, Any] = {"marker": _MARKERS[number % len(_MARKERS)], "markersize": 7 + 3.5 * (number % 4)}
        style |= {"color": _colour(number), "markerfacecolor": "none", "markeredgewidth": 1.5, "zorder": 3}
        if roles:
            colour = charts.GOOD if is_best else charts.INK
            style = {
                "marker": "*" if is_best else "X",
                "markersize": 16 if is_best else 11,
                "color": colour,
                "zorder": 4,
            }
            name += f": {', and '.join(roles)}"
        axes.plot(*place, linestyle="none", clip_on=False, label=name, **style)
        if is_own:
            axes.annotate("the job's own", place, xytext=(8, 8), textcoords="offset points", fontweight="bold")
    return rows


def _stretch_chart(tuning: Comparison) -> str:
    if tuning.stretches is None or tuning.loss_range is None:
        return ""
    shares = tuning.stretches["late_share"].to_numpy()
    with charts.chart("Tenths of the log", "Rows lost", height=2.4) as axes:
        colours = [charts.ALARM if each > tuning.max_loss else charts.COLOURS[0] for each in shares]
        bars = axes.bar(np.arange(1, len(shares) + 1), shares, color=colours)
        axes.bar_label(bars, list(map(wording.share, shares)), padding=2)
        axes.axhline(
            tuning.max_loss, color=charts.ALARM, linestyle=":", label=f"limit: {wording.share(tuning.max_loss)}"
        )
        axes.set(xticks=np.arange(1, len(shares) + 1), ylim=(0, 1.25 * max(shares.max(), tuning.max_loss, 1e-4)))
        charts.word_ticks(axes.yaxis, wording.share)
        charts.legend(axes)
        return charts.image(axes, "The loss in each tenth of the log, under a choice that did not see it")


def _delay_chart(tuning: Comparison) -> str:
    delays = np.sort(traces_of(tuning).delays[np.abs(traces_of(tuning).delays) < 9e9])
    meaning = "Arrival minus event time" if tuning.clock == "arrival" else "Lag behind the highest event time"
    with charts.chart(meaning, "Rows delayed at least this long", height=3.2) as axes:
        if len(delays):
            beyond = np.unique(np.geomspace(1, len(delays), 1000).round().astype(int))
            axes.plot(delays[-beyond], beyond / len(delays))
            axes.set_yscale("log")
            for share, name in ((0.5, "median"), (0.01, "99%"), (0.001, "99.9%")):
                if share * len(delays) >= 1:
                    delay = delays[-round(share * len(delays))]
                    axes.plot(delay, share, "o", label=f"{name}: {wording.span(delay)}")
            _span_axis(axes, "x", list(delays[-beyond]))
        charts.word_ticks(axes.yaxis, wording.share)
        charts.legend(axes)
        return charts.image(axes, "The distribution of delays")


def _watermark_chart(tuning: Comparison) -> str:
    traces, lags = traces_of(tuning), []
    shown = (traces.clocks > _DATES_THAT_PLOT[0]) & (traces.clocks < _DATES_THAT_PLOT[1])
    clocks = (traces.clocks[shown] * 1e6).astype("datetime64[us]")
    grounds = grounds_of(tuning)
    with charts.chart("The clock (UTC)", "Watermark behind the clock", height=4) as axes:
        for number, (strategy, marks) in enumerate(traces.watermarks):
            chosen, is_fixed = strategy == grounds.closest, isinstance(strategy, Monotonic | Bounded | Hindsight)
            lag = (traces.clocks - marks)[shown] if len(marks) == len(shown) else np.empty(0)
            known = np.flatnonzero(np.isfinite(lag))
            if len(known) and (chosen or strategy in (grounds.bound, grounds.own) or not is_fixed):
                parts = np.array_split(known, min(len(known), _MOST_LINE_POINTS))
                lags += (medians := [float(np.median(lag[part])) for part in parts])
                axes.plot(
                    clocks[[part[len(part) // 2] for part in parts]],
                    medians,
                    color=_colour(number),
                    linewidth=2.2 if chosen else 1.2,
                    zorder=3 if chosen else 2,
                    label=charts.label(advice.label(tuning, strategy))
                    + (": the job's own" if strategy == grounds.own else ""),
                )
        if lags:
            charts.date_ticks(axes.xaxis)
        _span_axis(axes, "y", lags)
        charts.legend(axes)
        return charts.image(axes, "How far each strategy's watermark trails the clock")
