"""Cost against a sliding window's overlap and the number of partitions, and state when keys never repeat."""

import numpy as np
import pyarrow as pa
import pytest

from benchmarks import scores
from benchmarks.workloads import BASE, JOBS, TWO, make_log
from engine import Job

ROWS = 10_000_000


@pytest.fixture(scope="module")
def log():
    return make_log(ROWS)


def timed(benchmark, job, log):
    result = benchmark.pedantic(lambda: job.run(log, threads=1), rounds=3)
    assert result.stats.rows == ROWS
    return result, benchmark.stats.stats.min * 1e9 / ROWS


@pytest.mark.parametrize("overlap", [2, 10, 60, 600, 3_600])
def test_overlap(benchmark, log, overlap):
    job = Job(**BASE, key="campaign", window=f"sliding({overlap}s, 1s)", aggregates=TWO)
    result, nanoseconds = timed(benchmark, job, log)
    scores.record("overlap", overlap=overlap, ns_a_row=nanoseconds, emitted=result.stats.emitted)


@pytest.mark.parametrize("partitions", [4, 100, 10_000, 100_000, 1_000_000])
def test_partitions(benchmark, log, partitions):
    log = log.append_column("device", pa.array(np.random.default_rng(0).integers(0, partitions, ROWS)))
    job = Job(**JOBS["partitioned"] | {"partition": "device", "known_partitions": None})
    scores.record("partitions", partitions=partitions, ns_a_row=timed(benchmark, job, log)[1])


@pytest.mark.parametrize(
    "window", ["tumbling(10s)", "sliding(20s, 10s)", "cumulative(20s, 10s)", "session(10s)", "calendar(hour)"]
)
def test_state_when_keys_never_repeat(benchmark, window):
    """50 million rows, each with a key of its own, and about 100,000 to a window."""
    step = 36_000 if window.startswith("calendar") else 100
    job = Job(**BASE, key="key", window=window)

    def batches():
        for start in range(0, 50_000_000, 100_000):
            keys = np.arange(start, start + 100_000)
            yield pa.record_batch({"ts": pa.array(keys * step, pa.timestamp("us")), "key": keys})

    sizes = benchmark.pedantic(lambda: [each.stats.state_bytes for each in job.replay(batches(), threads=1)], rounds=1)
    early, whole = max(sizes[:50]), max(sizes)
    assert whole < 1.2 * early
    scores.record("state", window=window, MB_in_first_tenth=early / 1e6, MB_in_whole=whole / 1e6)


def growth(benchmark, run, small, large):
    """Ten times the input should take about ten times as long."""
    ours, times = scores.race(benchmark, lambda: run(large), {}, {"tenth": lambda: run(small)})
    return {"seconds": ours, "growth": ours / times["tenth"]}


def test_one_growing_session(benchmark):
    options = {"aggregates": {"n": "count_distinct(id)"}, "emit": "changelog", "early": "1s"}
    job = Job(time="ts", window="session(10s)", watermark="monotonic()", **options)
    log = pa.table({"ts": pa.array(np.arange(50_000), pa.timestamp("s")), "id": np.arange(50_000)})
    assert job.run(log).windows["n"][-1].as_py() == len(log)
    scores.record("growth", case="a growing session", **growth(benchmark, job.run, log[:5_000], log))


def test_many_columns(benchmark):
    times = pa.array(np.arange(1_000), pa.timestamp("s"))
    log = pa.table({"ts": times, **{f"c{number}": np.arange(1_000) for number in range(2_000)}})

    def run(log):
        sums = {name: f"sum({name})" for name in log.column_names[1:]}
        return Job(time="ts", window="tumbling(1h)", aggregates=sums).run(log)

    assert run(log).windows["c1999"].to_pylist() == [499_500]
    scores.record("growth", case="2,000 sums", **growth(benchmark, run, log.select(range(201)), log))
