"""The cost of `push` against the size of its batches, on few-keys."""

import pytest

from benchmarks import scores
from benchmarks.workloads import JOBS, make_log
from engine import Job


@pytest.fixture(scope="module")
def log():
    return make_log(4_000_000).select(["ts", "campaign", "amount"])


@pytest.mark.parametrize("size", [1, 10, 100, 1_000, 10_000, 100_000, 1_000_000])
def test_push(benchmark, log, size):
    batches = log[: 4_000 * size].to_batches(size)

    def push_all():
        stream = Job(**JOBS["few-keys"]).start(threads=1)
        for batch in batches:
            stream.push(batch)
        return stream.finish().stats

    stats = benchmark.pedantic(push_all, rounds=5)
    assert stats.rows == stats.accepted + stats.late == size * len(batches)
    each = benchmark.stats.stats.min / len(batches)
    scores.record("push", rows=size, microseconds=each * 1e6, million_rows_a_second=size / each / 1e6)
