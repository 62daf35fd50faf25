"""Logs long enough for threads, growing tables and recycled state give one answer, however they are fed."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from engine import Job
from tests.compare import counts_of

ROWS = 300_000
AGGREGATES = {"n": "count()", "sum": "sum(value)", "first": "first(value)", "kinds": "count_distinct(value)"}


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(1)
    arrival = np.arange(ROWS)
    return pa.table(
        {
            "ts": pa.array(arrival - (rng.pareto(1.2, ROWS) * 300).astype(np.int64), pa.timestamp("ms")),
            "arrival": pa.array(arrival, pa.timestamp("ms")),
            "few": pa.array(rng.integers(0, 20, ROWS)).cast(pa.string()),
            "many": pa.array(rng.integers(0, 50_000, ROWS) << 32, mask=rng.random(ROWS) < 0.01),
            "part": (rng.integers(0, 6, ROWS) + arrival // 40_000) % 9,
            "value": pa.array(rng.integers(-50, 50, ROWS), mask=rng.random(ROWS) < 0.05),
        }
    )


@pytest.fixture(scope="module")
def path(log, tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "log.parquet"
    pq.write_table(log, path, row_group_size=35_000)
    return path


def settled(job, results):
    """A stable sort keeps the firing order within each key."""
    windows = pa.concat_tables(result.windows for result in results)
    keys = windows.select(job.key).cast(pa.schema(dict.fromkeys(job.key, pa.string())))
    order = pc.sort_indices(keys, [(name, "ascending") for name in job.key]) if job.key else None
    late = pa.concat_tables(result.late.select(["_row", "_watermark"]) for result in results)
    return windows if order is None else windows.take(order), late


@pytest.mark.parametrize(
    "options",
    [
        {"window": "tumbling(10s)"},
        {"window": "tumbling(10s)", "key": "few", "aggregates": {"n": "count()", "sum": "sum(value)"}},
        {"window": "tumbling(20s)", "key": "many", "allowed_lateness": "5s", "emit": "updates"},
        {"window": "tumbling(10s)", "key": ["few", "part"], "allowed_lateness": "9s", "emit": "updates", "early": "3s"},
        {"window": "sliding(25s, 10s)", "key": "many", "allowed_lateness": "4s"},
        {"window": "sliding(10s, 1s)", "key": "few", "allowed_lateness": "3s", "emit": "changelog"},
        {"window": "cumulative(30s, 5s)", "key": "few", "partition": "part", "idle_after": "2s"},
        {"window": "session(20s)", "key": "many", "allowed_lateness": "2s", "emit": "updates"},
        {"window": "session(30ms)", "key": "few", "watermark_interval": "200ms"},
        {"window": "calendar(hour, offset=2m)", "key": "many", "partition": "few", "watermark": "adaptive(1%)"},
    ],
    ids=lambda options: f"{options['window']}-{options.get('key')}",
)
def test_batches_threads_and_files_change_nothing(log, path, options):
    job = Job(**{"time": "ts", "arrival": "arrival", "watermark": "bounded(1s)", "aggregates": AGGREGATES} | options)
    stream = job.start(threads=1)
    pushed = [*(stream.push(batch) for batch in log.to_batches(3_999)), stream.finish()]
    windows, late = settled(job, pushed)
    assert len(late) > 0
    for result in (job.run(log, threads=1), job.run(log, threads=3), job.run(path, threads=3)):
        assert counts_of(result.stats) == counts_of(stream.stats)
        other_windows, other_late = settled(job, [result])
        assert other_windows.equals(windows)
        assert other_late.equals(late)


@pytest.mark.parametrize("run", [1, 700, 3_000])
@pytest.mark.parametrize("encode", [False, True], ids=["plain", "dictionary"])
def test_runs_of_keys_of_one_length(run, encode):
    """Keys of one length are read by another loop than mixed ones, and the two must meet at any row."""
    rng = np.random.default_rng(run)
    lengths = np.repeat(np.resize([3, 0, 15, 16, 8, 9, 1, 14], 30_000 // run), run)
    endings = rng.choice(["a", "\0"], (len(lengths), 2)).tolist()
    keys = ["".join(ending).rjust(length, "a")[:length] for ending, length in zip(endings, lengths, strict=True)]
    column = pa.array(keys).dictionary_encode() if encode else pa.array(keys)
    table = pa.table({"ts": pa.array([0] * len(keys), pa.timestamp("s")), "key": column})[5:]
    windows = Job(time="ts", key="key", window="tumbling(1s)", aggregates={"n": "count()"}).run(table).windows
    assert sorted(zip(windows["key"].to_pylist(), windows["n"].to_pylist(), strict=True)) == sorted(
        Counter(keys[5:]).items()
    )


def test_a_fixed_bound_follows_the_running_maximum(log):
    times = log["ts"].cast(pa.int64()).to_numpy()
    highest = np.maximum.accumulate(times)
    watermarks = np.append(times.min(), highest[:-1] - 1_000)
    late = np.flatnonzero((times // 2_000 + 1) * 2_000 <= watermarks)
    result = Job(time="ts", key="few", window="tumbling(2s)", watermark="bounded(1s)").run(log)
    assert result.late["_row"].to_pylist() == late.tolist()
    assert result.late["_watermark"].cast(pa.int64()).to_pylist() == watermarks[late].tolist()
    assert result.stats.out_of_order == np.count_nonzero(times < highest)


@pytest.mark.parametrize("window", ["tumbling(1s)", "sliding(3s, 1s)", "sliding(2500ms, 1s)", "cumulative(4s, 1s)"])
@pytest.mark.parametrize("spread", [8_000, 3_000_000], ids=["some-panes", "thousands"])
@pytest.mark.parametrize(
    "options", [{}, {"allowed_lateness": "2s", "emit": "changelog"}, {"emit": "updates", "early": "20s"}], ids=str
)
def test_rows_scattered_over_many_panes(window, spread, options):
    """Batches too short for a codebook are the reference. Times cross 1970, and one key is hot."""
    rng, rows = np.random.default_rng(spread), 40_000
    times = np.arange(rows) * 2 - 40_000 - rng.integers(0, spread, rows)
    keys = np.where(rng.random(rows) < 0.9, 0, rng.integers(0, 40, rows))
    table = pa.table({"ts": pa.array(times, pa.timestamp("ms")), "key": keys, "value": rng.integers(0, 99, rows) / 4})
    aggregates = {"n": "count()", "sum": "sum(value)"}
    watermark = f"bounded({spread // 4}ms)"
    job = Job(time="ts", key="key", window=window, aggregates=aggregates, watermark=watermark, **options)
    stream = job.start(threads=1)
    windows, late = settled(job, [*(stream.push(batch) for batch in table.to_batches(1_000)), stream.finish()])
    other_windows, other_late = settled(job, [job.run(table, threads=1)])
    assert len(late) > 0
    assert other_windows.equals(windows)
    assert other_late.equals(late)
