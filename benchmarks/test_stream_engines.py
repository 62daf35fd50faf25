"""Floodmark on one thread against two stream engines, on the reference logs, with their answers checked.

    pip install bytewax && pip install --no-deps apache-flink-libraries   # Flink needs a JDK, 17 or later
    pytest benchmarks/test_stream_engines.py

Every engine starts with the log in memory, in its own form, and ends with its results in memory. Each figure is the
best of ROUNDS. The logs are short, so that the peers finish in seconds.
"""

import importlib.metadata
import subprocess
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from benchmarks import scores
from benchmarks.workloads import JOBS, make_log
from engine import Job, windows

ROUNDS = 3
FLINK_ROWS = {
    "few-keys": 4_000_000,
    "many-keys": 2_000_000,
    "sliding": 500_000,
    "session": 1_000_000,
    "partitioned": 4_000_000,
}
# Bytewax has neither a watermark for each partition nor allowed lateness.
BYTEWAX_ROWS = {"few-keys": 300_000, "many-keys": 50_000, "sliding": 20_000, "session": 50_000}
EPOCH, MILLISECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1)


def millis(duration):
    return duration.nanos // 10**6


def shape_of(window):
    """The kind, size and slide, in milliseconds."""
    match window:
        case windows.Session():
            return "session", millis(window.gap), 0
        case windows.Sliding():
            return "sliding", millis(window.size), millis(window.slide)
    return "tumbling", millis(window.size), millis(window.size)


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def assert_same_windows(job, ours, theirs):
    """`theirs` has the key, the start in milliseconds, and the aggregates."""
    names = [*job.key, "window_start", *job.aggregates]
    order = [(name, "ascending") for name in names[:3]]
    ours = ours.select(names).set_column(1, names[1], ours["window_start"].cast(pa.int64())).sort_by(order)
    theirs = theirs.rename_columns(names).cast(ours.schema).sort_by(order)
    assert ours.num_rows > 0
    assert ours.drop_columns("total").equals(theirs.drop_columns("total"))
    np.testing.assert_allclose(ours["total"], theirs["total"], rtol=1e-9)


@pytest.fixture
def compare(capsys, record_property):
    def report(peer, name, job, log, seconds):
        ours = min(timed(lambda: job.run(log, threads=1)) for _ in range(ROUNDS))
        record_property(f"speed over {peer}", seconds / ours)
        with capsys.disabled():
            print(
                f"\n{name}, {len(log):,} rows, in M rows/s: {peer} {len(log) / seconds / 1e6:.3g}, "
                f"Floodmark {len(log) / ours / 1e6:.3g}: {seconds / ours:.0f} times"
            )

    return report


@pytest.fixture(scope="module")
def flink(flink_jars):
    """Its version, and the class path of the compiled workload."""
    version, classpath, classes = flink_jars
    source = Path(__file__).with_name("FlinkWorkload.java")
    subprocess.run(["javac", "-nowarn", "-proc:none", "-cp", classpath, "-d", classes, source], check=True)
    return version, classpath


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "hashmap") for name in JOBS), ("many-keys", "rocksdb"), ("session", "rocksdb")]
)
def test_against_flink(flink, compare, tmp_path, name, backend):
    """Flink runs a thread for the source and one for the windows. It must give every firing that Floodmark gives."""
    (version, classpath), job, log = flink, Job(**JOBS[name]), make_log(FLINK_ROWS[name])
    keys, parts = log[job.key[0]], log[job.partition] if job.partition else np.zeros(len(log), np.int32)
    pyarrow.csv.write_csv(
        pa.table([keys, log["ts"].cast(pa.int64()), parts, log["amount"]], ["key", "time", "partition", "amount"]),
        tmp_path / "log.csv",
        pyarrow.csv.WriteOptions(include_header=False, quoting_style="none"),
    )
    # No partition of this log is ever silent for `idle_after`, so Flink is spared looking for one.
    settings = dict(zip(("window", "size", "slide"), shape_of(job.window), strict=True)) | {
        "delay": millis(job.watermark.delay),
        "lateness": millis(job.allowed_lateness),
        "partitions": len(job.known_partitions or [0]),
        "textKeys": pa.types.is_string(keys.type),
        "extremes": "low" in job.aggregates,
        "rounds": ROUNDS,
        "backend": backend,
    }
    java = ["java", "-Xms4g", "-Xmx4g", "-XX:+UseParallelGC", "-cp", classpath]
    java += [f"-D{setting}={value}" for setting, value in settings.items()]
    files = [tmp_path / "log.csv", tmp_path / "results.csv"]
    printed = subprocess.run([*java, "FlinkWorkload", *files], check=True, stdout=subprocess.PIPE, text=True).stdout

    theirs = pyarrow.csv.read_csv(files[1], pyarrow.csv.ReadOptions(autogenerate_column_names=True))
    assert_same_windows(job, job.run(log).windows, theirs)
    seconds = min(map(float, printed.split()[-ROUNDS:]))
    if backend == "hashmap":
        compare(f"Flink {version}", name, job, log, seconds)
        return
    limit = max(each.stats.state_bytes for each in job.replay(log)) // 10
    ours = min(scores.seconds(lambda: job.run(log, threads=1, memory_limit=limit, spill=tmp_path)) for _ in range(3))
    scores.record("flink on disk", workload=name, rows=len(log), Flink=seconds, Floodmark=ours, ratio=seconds / ours)


def bytewax_flow(job, events, results, dropped):
    """An event is (key, time, amount, row). Totals are [first time, count, sum, least, greatest]."""
    from bytewax import operators
    from bytewax.dataflow import Dataflow
    from bytewax.operators import windowing
    from bytewax.testing import TestingSink, TestingSource

    kind, size, slide = shape_of(job.window)
    extremes = "low" in job.aggregates

    def add(totals, event):
        _, at, amount, _ = event
        totals[1] += 1
        totals[2] += amount
        if kind == "session" and (totals[0] is None or at < totals[0]):
            totals[0] = at
        if extremes:
            totals[3], totals[4] = min(totals[3], amount), max(totals[4], amount)
        return totals

    def merge(one, other):
        firsts = [first for first in (one[0], other[0]) if first is not None]
        sums = [one[1] + other[1], one[2] + other[2]]
        return [min(firsts, default=None), *sums, min(one[3], other[3]), max(one[4], other[4])]

    # With the wall clock held still, the watermark follows the events alone.
    clock = windowing.EventClock(
        lambda event: event[1], millis(job.watermark.delay) * MILLISECOND, lambda: EPOCH, lambda _: None
    )
    if kind == "session":
        windower = windowing.SessionWindower(size * MILLISECOND)
    else:
        windower = windowing.SlidingWindower(size * MILLISECOND, slide * MILLISECOND, EPOCH)
    flow = Dataflow("workload")
    keyed = operators.key_on("key", operators.input("log", flow, TestingSource(events, 10_000)), lambda event: event[0])
    windowed = windowing.fold_window(
        "windows", keyed, clock, windower, lambda: [None, 0, 0.0, np.inf, -np.inf], add, merge, ordered=False
    )
    operators.output("results", windowed.down, TestingSink(results))
    operators.output("dropped", windowed.late, TestingSink(dropped))
    return flow


@pytest.mark.parametrize("name", BYTEWAX_ROWS)
def test_against_bytewax(compare, name):
    """Bytewax has a watermark for each key, and drops other rows. So its answer is checked on the rows that it kept."""
    testing = pytest.importorskip("bytewax.testing", reason="Bytewax is absent: pip install bytewax")
    job, log = Job(**JOBS[name]), make_log(BYTEWAX_ROWS[name])
    columns = log[job.key[0]].cast(pa.string()), log["ts"].cast(pa.timestamp("ms", "UTC")), log["amount"]
    events = [
        (key, at.replace(tzinfo=UTC), amount, row)
        for row, (key, at, amount) in enumerate(zip(*(column.to_pylist() for column in columns), strict=True))
    ]
    seconds = []
    for _ in range(ROUNDS):
        results, dropped = [], []
        flow = bytewax_flow(job, events, results, dropped)
        seconds.append(timed(lambda flow=flow: testing.run_main(flow, epoch_interval=timedelta(days=1))))

    kind, _, slide = shape_of(job.window)
    rows = [
        (key, (first - EPOCH) // MILLISECOND if kind == "session" else window * slide, *totals[: len(job.aggregates)])
        for key, (window, (first, *totals)) in results
    ]
    theirs = pa.table({str(index): column for index, column in enumerate(zip(*rows, strict=True))})
    kept = np.ones(len(log), np.bool_)
    kept[[event[3] for _, (_, event) in dropped]] = False
    assert kept.mean() > 0.99
    assert_same_windows(job, job.replace(watermark="never()").run(log.filter(kept)).windows, theirs)
    compare(f"Bytewax {importlib.metadata.version('bytewax')}", name, job, log, min(seconds))
