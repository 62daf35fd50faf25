"""Draws the README's chart of the flights: python -m benchmarks.tune_chart"""

from pathlib import Path

from engine._display import charts
from engine._lab.tune.page import trade_off
from examples.flights import tune_flights

if __name__ == "__main__":
    path = Path(__file__).parents[1] / "docs" / "images" / "tune.svg"
    path.parent.mkdir(exist_ok=True)
    with trade_off(tune_flights()) as axes:
        axes.set_title("Hourly departures from New York in 2013: what each watermark loses, and how long it waits")
        path.write_text(charts.svg(axes), encoding="utf-8")
