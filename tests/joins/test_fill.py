"""`fill` after a join gives the same windows whichever log ends first, on every backend."""

import pyarrow as pa
import pytest

from engine import Join, Side
from tests.joins.test_dedupe import WAYS, outcome

SIDE = Side(time="ts", time_unit="s", key="k", watermark="monotonic()")


def log_up_to(end):
    """Only its first two rows have a match. Its other rows move the watermark, and each log has its own key there."""
    return pa.table({"ts": [1, 2, *range(3, end + 1)], "k": [1, 1, *[end] * (end - 2)]})


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("ends", [(30, 102), (102, 30)])
@pytest.mark.parametrize(("match", "aggregate"), [("interval(0s, 1s)", "count()"), ("asof()", "first(ts)")])
def test_the_log_that_reaches_further_decides_how_far_fill_goes(match, aggregate, ends, way, tmp_path, monkeypatch):
    join = Join(SIDE, SIDE, match).then(window="tumbling(5s)", key="k", fill="1h", aggregates={"a": aggregate})
    rows, _ = outcome(join, list(map(log_up_to, ends)), way, tmp_path, monkeypatch)
    assert sorted(int(row["window_start"].timestamp()) for row in rows) == list(range(0, 100, 5))


@pytest.mark.parametrize("way", WAYS)
def test_a_row_that_waits_past_the_last_watermark_does_not_extend_fill(way, tmp_path, monkeypatch):
    side = SIDE.replace(watermark="bounded(12s)")
    join = Join(side, side, "asof(direction=forward)").then(window="tumbling(5s)", key="k", fill="1h")
    logs = [pa.table({"ts": [1, 50], "k": [1, 2]}), pa.table({"ts": [2, 20], "k": [1, 3]})]
    rows, _ = outcome(join, logs, way, tmp_path, monkeypatch)
    assert sorted(int(row["window_start"].timestamp()) for row in rows) == list(range(0, 35, 5))
