"""Joins of logs that are long enough to fill many blocks, grow the rings and change the kind of index."""

from bisect import bisect_left
from collections import defaultdict

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

from engine import Join, Side

SIDE = Side(time="ts", key="k", watermark="bounded(150ms)")
ROWS = 30_000
KEYS = {
    "unique": lambda rng: np.arange(ROWS) + rng.integers(0, 40, ROWS),
    "repeating": lambda rng: rng.integers(0, 20, ROWS),
    "hot for a while": lambda rng: np.where(abs(np.arange(ROWS) - 9000) < 700, 0, np.arange(ROWS) // 2),
    "long text": lambda rng: np.char.add("a key of more than fifteen bytes ", (np.arange(ROWS) // 3).astype(str)),
}


def logs_with(keys):
    """Two logs in which about one row in a hundred is late, and some keys are null."""
    rng = np.random.default_rng(0)
    return [
        pa.table(
            {
                "ts": pa.array(np.arange(ROWS) - rng.exponential(35, ROWS).astype(int), pa.timestamp("ms")),
                "k": pa.array(KEYS[keys](rng), mask=rng.random(ROWS) < 0.01),
                "id": np.arange(ROWS),
            }
        )
        for _ in range(2)
    ]


def on_time(log):
    rows = pl.from_arrow(log).with_columns(pl.col("ts").dt.epoch("ms"))
    return rows.filter(pl.col("ts") >= pl.col("ts").cum_max() - 150)


def results_of(join, logs, way):
    if way == "run":
        return [join.run(*(pa.Table.from_batches(log.to_batches(4500)) for log in logs), threads=1)]
    stream, results = join.start(*(log.schema for log in logs), threads=1), []
    for start in range(0, ROWS, 2500):
        # In the first half the right side is far behind, and in the second far ahead.
        results.append(stream.push(left=logs[0][start : start + 2500]))
        if start == ROWS // 2:
            results += (stream.push(right=part) for part in logs[1].to_batches(1700))
            stream = join.restore(stream.snapshot(), threads=1)
    return [*results, stream.finish()]


def assert_same_pairs(results, wanted):
    found = pl.from_arrow(pa.concat_tables(each.joined.select(["id", "id_right"]) for each in results))
    assert_frame_equal(found, wanted.select("id", "id_right"), check_row_order=False)
    stats, pairs = results[-1].stats, wanted.drop_nulls(["id", "id_right"])
    assert stats.left.unmatched == stats.left.accepted - pairs["id"].n_unique()
    assert stats.right.unmatched == stats.right.accepted - pairs["id_right"].n_unique()
    assert stats.left.waiting == stats.right.waiting == 0


@pytest.mark.parametrize("way", ["run", "push"])
@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.filterwarnings("ignore::floodmark.FloodmarkWarning")
def test_an_interval_join_agrees_with_polars(keys, way):
    logs = logs_with(keys)
    left, right = map(on_time, logs)
    near = right.with_columns(slot=pl.concat_list(pl.col("ts") // 100 + step for step in (-1, 0, 1))).explode("slot")
    pairs = left.with_columns(slot=pl.col("ts") // 100).join(near, ["k", "slot"])
    pairs = pairs.filter((pl.col("ts_right") - pl.col("ts")).is_between(-20, 60)).select("id", "id_right")
    lone = left.select("id").join(pairs, "id", "anti"), right.select(id_right="id").join(pairs, "id_right", "anti")
    results = results_of(Join(SIDE, SIDE, "interval(-20ms, 60ms)", "full"), logs, way)
    assert_same_pairs(results, pl.concat([pairs, *lone], how="diagonal"))


@pytest.mark.parametrize("way", ["run", "push"])
@pytest.mark.parametrize(
    ("keys", "direction", "strict", "within"),
    [
        ("unique", "backward", False, 30),
        ("unique", "nearest", True, None),
        ("repeating", "backward", True, None),
        ("repeating", "nearest", False, 9),
        ("hot for a while", "forward", False, None),
        ("long text", "forward", True, 50),
    ],
)
@pytest.mark.filterwarnings("ignore::floodmark.FloodmarkWarning")
def test_an_asof_join_agrees_with_a_binary_search(keys, direction, strict, within, way):
    logs = logs_with(keys)
    left, right = (on_time(log).sort("ts", "id") for log in logs)
    by_key = defaultdict(list)
    for key, time, id in right.drop_nulls("k").select("k", "ts", "id").iter_rows():
        by_key[key].append((time, id))

    def match_of(key, time):
        rows = by_key[key]
        earlier, later = bisect_left(rows, (time + (not strict),)), bisect_left(rows, (time + strict,))
        found = [] if direction == "forward" else rows[max(earlier - 1, 0) : earlier]
        found += [] if direction == "backward" else rows[later : later + 1]
        near = [row for row in found if abs(row[0] - time) <= (within or ROWS)]
        return min(near, key=lambda row: abs(row[0] - time))[1] if near else None

    wanted = left.select("id", id_right=pl.Series([match_of(*row) for row in left.select("k", "ts").iter_rows()]))
    match = f"asof(direction={direction}, strict={strict}, within={'none' if within is None else f'{within}ms'})"
    assert_same_pairs(results_of(Join(SIDE, SIDE, match, "left"), logs, way), wanted)


@pytest.mark.parametrize("hot", [False, True])
def test_left_rows_in_any_order_find_the_right_rows_of_their_time(hot):
    rng, side = np.random.default_rng(1), Side(time="ts", time_unit="s", key="k")
    keys, times = np.arange(ROWS) % (2 if hot else 3000), rng.permutation(ROWS)
    stream = Join(side, side.replace(watermark="monotonic()"), "asof()").start(threads=1)
    stream.push(right=pa.table({"ts": np.arange(ROWS + 1), "k": np.append(keys, -1)}))
    for some in np.split(times, 6):
        joined = stream.push(left=pa.table({"ts": np.minimum(some + 1, ROWS - 1), "k": keys[some], "t": some})).joined
        assert joined["t"].to_pylist() == joined["ts_right"].to_pylist() == some.tolist()


@pytest.mark.parametrize("match", ["interval(-1s, 1s)", "tumbling(2s)", "asof()"])
@pytest.mark.parametrize("watermark", ["bounded(1s)", "never()"])
def test_a_replay_does_not_hold_the_denser_log(match, watermark):
    def log(rows, apart):
        times = pa.array(np.arange(rows) * apart, pa.timestamp("ms"))
        return pa.Table.from_batches(pa.table({"ts": times, "k": np.arange(rows) * apart // 50}).to_batches(5000))

    side = SIDE.replace(watermark=watermark)
    results = list(Join(side, side, match).replay(log(100_000, 1), log(10_000, 10), threads=1))
    assert results[-1].stats.emitted >= 100_000
    assert max(each.stats.left.waiting for each in results) == 0


def test_then_gets_the_rows_of_a_long_join_in_order():
    rng, side = np.random.default_rng(2), SIDE.replace(watermark="bounded(1s)")
    left = pa.table({"ts": pa.array(np.arange(3000) // 3 * 30, pa.timestamp("ms")), "k": np.arange(3000)})
    keys = np.arange(ROWS) // 10 - rng.integers(0, 9, ROWS)
    right = pa.table({"ts": pa.array(np.arange(ROWS), pa.timestamp("ms")), "k": keys, "id": np.arange(ROWS)})
    join = Join(side, side, "interval(-1s, 1s)").then(window="tumbling(1h)", aggregates={"ids": "collect(id)"})
    (ids,) = join.run(left, pa.Table.from_batches(right.to_batches(11_000))).windows["ids"].to_pylist()
    assert ids == np.argsort(keys, kind="stable")[np.count_nonzero(keys < 0) :].tolist()


@pytest.mark.parametrize("memory_limit", [None, "1GB"])
def test_a_long_batch_gives_long_results_unless_memory_is_limited(memory_limit):
    rows, side = 250_000, SIDE.replace(watermark="bounded(1s)")
    ids = np.arange(rows)
    left = pa.table({"ts": pa.array(ids, pa.timestamp("ms")), "k": ids // 50, "id": ids})
    right = left.take(ids[::50])
    join = Join(side, side, "interval(-1s, 0s)", condition="id % 10 != 0")
    stream = join.start(threads=1, memory_limit=memory_limit)
    for part in right.to_batches(3000):  # The held rows lie in two batches.
        stream.push(right=part)
    joined = stream.push(left=left).joined
    assert (joined["id"].num_chunks == 1) == (memory_limit is None)
    joined, wanted = joined.sort_by("id"), ids[ids % 10 != 0]
    assert np.array_equal(joined["id"], wanted)
    assert np.array_equal(joined["id_right"], wanted // 50 * 50)
