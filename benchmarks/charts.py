"""Draws the performance page's charts from the figures of the last run: `python -m benchmarks.charts`."""

from pathlib import Path

import numpy as np

from benchmarks import scores
from benchmarks.workloads import JOBS
from engine._display.charts import INK, chart, svg

IMAGES = Path(__file__).parents[1] / "docs" / "images"


def draw_speed():
    with chart("", "Times the fastest of Polars, DuckDB and DataFusion") as axes:
        series = [(place, threads) for place in ("memory", "parquet") for threads in (1, 2)]
        for position, (place, threads) in enumerate(series):
            ratios = [row["ratio"] for row in scores.load(f"speed-{threads}") if row["source"] == place]
            name = f"{place.capitalize()}, {threads} thread{'s' * (threads > 1)}"
            axes.bar_label(axes.bar(np.arange(len(JOBS)) + 0.2 * position - 0.3, ratios, 0.19, label=name), fmt="%.1f")
        axes.axhline(1, color=INK, linewidth=1)
        axes.set_xticks(range(len(JOBS)), list(JOBS))
        axes.grid(axis="x", visible=False)
        axes.legend(ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1))
        (IMAGES / "speed.svg").write_text(svg(axes))


def draw_push():
    rows = scores.load("push")
    with chart("Rows in each push", "Million rows a second", 3) as axes:
        axes.semilogx([row["rows"] for row in rows], [row["million_rows_a_second"] for row in rows], marker="o")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        (IMAGES / "push.svg").write_text(svg(axes))


if __name__ == "__main__":
    IMAGES.mkdir(exist_ok=True)
    draw_speed()
    draw_push()
