"""The cost of `push` on few-keys, against the size and the form of its batches."""

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from benchmarks import scores
from benchmarks.workloads import JOBS, make_log
from engine import Job

PLAIN = Job(**JOBS["few-keys"])
COMPUTING = PLAIN.replace(
    where="amount > 50", columns={"net": "amount * 0.8"}, aggregates={"n": "count()", "total": "sum(net)"}
)
FORMS = {
    "a list of dicts": pa.RecordBatch.to_pylist,
    "a dict of lists": pa.RecordBatch.to_pydict,
    "Polars": pl.from_arrow,
}


@pytest.fixture(scope="module")
def log(request):
    return make_log(min(request.config.getoption("--rows"), 4_000_000)).select(["ts", "campaign", "amount"])


def pushed(job, batches):
    stream = job.start(threads=1)
    counted = sum(pc.sum(each["n"]).as_py() for each in _windows(stream, batches) if each.num_rows)
    assert counted == stream.stats.accepted
    return stream.stats


def _windows(stream, batches):
    for batch in batches:
        yield stream.push(batch).windows
    yield stream.finish().windows


@pytest.mark.parametrize("size", [1, 10, 100, 1_000, 10_000, 100_000, 1_000_000])
def test_push(benchmark, log, size):
    batches = log[: 4_000 * size].to_batches(size)
    stats = benchmark.pedantic(pushed, (PLAIN, batches), rounds=5)
    assert stats.rows == stats.accepted + stats.late == sum(map(len, batches))
    seconds = benchmark.stats.stats.min
    each = seconds / len(batches)
    scores.record("push", rows=size, microseconds=each * 1e6, million_rows_a_second=stats.rows / seconds / 1e6)


@pytest.mark.parametrize("job", [PLAIN, COMPUTING], ids=["plain", "where and a column"])
def test_short_batches_against_long_ones(benchmark, request, log, job):
    short, long = log.to_batches(1_000), log.to_batches(100_000)
    ours, times = scores.race(benchmark, lambda: pushed(job, short), {}, {"long": lambda: pushed(job, long)})
    assert pushed(job, short).accepted == pushed(job, long).accepted
    nanoseconds = {"1,000 rows, ns a row": ours / len(log) * 1e9, "100,000 rows": times["long"] / len(log) * 1e9}
    scores.record("push-sizes", job=request.node.callspec.id, **nanoseconds, ratio=ours / times["long"])


@pytest.mark.parametrize("form", FORMS)
def test_one_row_against_arrow(benchmark, log, form):
    batches = log[:4_000].to_batches(1)
    rows = list(map(FORMS[form], batches))
    ours, times = scores.race(benchmark, lambda: pushed(PLAIN, rows), {}, {"Arrow": lambda: pushed(PLAIN, batches)})
    assert pushed(PLAIN, rows).accepted == pushed(PLAIN, batches).accepted
    microseconds = {"microseconds": ours / len(rows) * 1e6, "Arrow": times["Arrow"] / len(rows) * 1e6}
    scores.record("push-forms", form=form, **microseconds, ratio=ours / times["Arrow"])
