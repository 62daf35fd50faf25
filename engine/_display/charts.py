"""Draws SVG charts in one style, without pyplot's global state, so that no display is needed."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, tzinfo
from html import escape
from typing import Any

import matplotlib.style
from cycler import cycler
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

INK, MUTED, GRID, ALARM, GOOD = "#1c2733", "#66727f", "#e3e8ed", "#c0392b", "#007a58"
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b61c4", "#8c6d31", "#7a9a01", "#444444")

_LONGEST_LABEL = 48
_ROUND_SECONDS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 18_000, 43_200, 86_400, 172_800, 432_000)
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "floodmark",
    "text.parse_math": False,  # A name with dollar signs must stay plain text.
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=COLOURS),
    "grid.color": GRID,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.linewidth": 1.5,
}


@contextmanager
def chart(x_label: str, y_label: str, height: float = 3.6) -> Iterator[Axes]:
    """Yield axes as wide as the page. Draw on them, and call `svg` or `image`, inside the block."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        axes = Figure(figsize=(10, height), layout="constrained").subplots()
        axes.set(xlabel=x_label, ylabel=y_label)
        yield axes


def label(text: object) -> str:
    """Shorten a user's name for a chart. XML forbids control characters, and legends skip names that start with `_`."""
    shown = "".join(letter if letter.isprintable() else "\N{REPLACEMENT CHARACTER}" for letter in str(text))
    shown = shown if len(shown) <= _LONGEST_LABEL else shown[: _LONGEST_LABEL - 1] + "\N{HORIZONTAL ELLIPSIS}"
    return "\N{ZERO WIDTH SPACE}" + shown if shown.startswith("_") else shown


def legend(axes: Axes) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1))


def word_ticks(axis: Axis, wording: Callable[[float], str]) -> None:
    """Write the ticks with a function of `engine._api.wording`."""
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: wording(value)))
    axis.set_minor_formatter(ticker.NullFormatter())


def round_span_ticks(axis: Axis) -> None:
    """Put the ticks of a logarithmic axis of seconds at round lengths of time. Call it after drawing."""
    low, high = axis.get_view_interval()
    small = [digit * 10.0**power for power in range(-9, 0) for digit in (1, 2, 5)]
    large = [digit * 86_400 * 10**power for power in range(1, 6) for digit in (1, 2, 5)]
    candidates = [0, *(sign * tick for tick in (*small, *_ROUND_SECONDS, *large) for sign in (1, -1))]
    start, stop, *places = axis.get_transform().transform([low, high, *candidates])
    ticks: dict[float, float] = {}
    for tick, place in zip(candidates, places, strict=True):
        if low <= tick <= high and all(abs(place - other) > (stop - start) / 11 for other in ticks.values()):
            ticks[tick] = place
    if len(ticks) > 2:
        axis.set_major_locator(ticker.FixedLocator(sorted(ticks)))
    axis.set_minor_locator(ticker.NullLocator())


def date_ticks(axis: Axis, zone: tzinfo = UTC) -> None:
    locator = dates.AutoDateLocator(zone)  # type: ignore[no-untyped-call]
    axis.set_major_locator(locator)
    axis.set_major_formatter(dates.ConciseDateFormatter(locator, zone))  # type: ignore[no-untyped-call]


def svg(axes: Axes) -> str:
    text = io.StringIO()
    figure = axes.get_figure()
    assert isinstance(figure, Figure)
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()


def image(axes: Axes, description: str) -> str:
    """Return the chart as an `img` element, which shares no ids or styles with other charts and runs no script."""
    encoded = base64.b64encode(svg(axes).encode()).decode()
    return f'<img class="chart" alt="{escape(description)}" src="data:image/svg+xml;base64,{encoded}">'
