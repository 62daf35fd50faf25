"""State that is large enough for mappings of its own, and for the loops that suit large tables."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

from engine import Job

ROWS = 400_000


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    times = np.arange(ROWS) // 10 - rng.integers(0, 300, ROWS)
    return pa.table({"ts": times, "k": (10**6 * rng.random(ROWS) ** 3).astype(np.int64), "v": np.arange(ROWS)})


def run(log, window):
    aggregates = {"n": "count()", "total": "sum(v)"}
    job = Job(time="ts", time_unit="ms", key="k", window=window, watermark="bounded(1s)", aggregates=aggregates)
    return job.run(log, threads=1).to_polars().with_columns(pl.col("window_start", "window_end").dt.epoch("ms"))


def assert_same(windows, rows, groups):
    expected = rows.group_by(groups).agg(n=pl.len(), total=pl.col("v").sum()).select("k", "n", "total")
    assert_frame_equal(windows.select(expected.columns), expected, check_row_order=False, check_dtypes=False)
    assert windows["window_end"].is_sorted()


def test_windows_with_many_keys(log):
    assert_same(run(log, "tumbling(20s)"), pl.from_arrow(log), ["k", pl.col("ts") // 20_000])


@pytest.mark.parametrize("gap", [50, 15_000])
def test_final_sessions_come_in_the_order_of_their_ends(log, gap):
    opens = (pl.col("k") != pl.col("k").shift()) | (pl.col("ts").diff() > gap)
    rows = pl.from_arrow(log).sort("k", "ts").with_columns(session=opens.fill_null(True).cum_sum())
    assert_same(run(log, f"session({gap}ms)"), rows, ["k", "session"])
