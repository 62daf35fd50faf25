"""Work moves in pieces of bounded bytes, however large a firing or a row is."""

import signal
import subprocess
import sys
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from engine import Job
from engine._arrow.rows import row_bytes
from engine._graph.contract import OUTPUT_BYTES
from engine._plan.needs import needs_of
from engine._run.log import Log
from engine._run.progress import observing
from engine._run.resources import Resources
from engine._sources.contract import BATCH_BYTES
from engine._sources.opening import open_source
from tests.compare import counts_of


def log_of(rows, **columns):
    return pa.table({"ts": pa.array(np.arange(rows) % 1000, pa.timestamp("s")), "id": np.arange(rows), **columns})


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"window": "sliding(1d, 1s)", "key": "id"}, 1000),
        ({"window": "sliding(1d, 1s)", "key": "id", "emit": "changelog", "early": "100s"}, 1000),
        ({"window": "sliding(1d, 1s)", "aggregates": {"all": "collect(id)"}}, 50_000),
        ({"window": "tumbling(1d)", "key": "id"}, 600_000),
        ({"window": "session(1d)", "key": "id"}, 600_000),
    ],
)
def test_a_large_firing_comes_in_pieces(options, rows, threads):
    results = (each for each in Job(time="ts", **options).replay(log_of(rows), threads=threads) if len(each.windows))
    first, second = islice(results, 2)
    assert max(first.windows.nbytes, second.windows.nbytes) < 2 * threads * OUTPUT_BYTES
    assert second.stats.emitted == len(first.windows) + len(second.windows)


def test_late_rows_that_fire_many_windows_come_in_pieces():
    log = pa.table({"ts": pa.array([30_000, *[0] * 30], pa.timestamp("s"))})
    job = Job(time="ts", window="sliding(6h, 1s)", watermark="monotonic()", allowed_lateness="1d", emit="updates")
    sizes = [len(each.windows) for each in job.replay(log)]
    assert sum(sizes) == 31 * 21_600
    assert max(sizes) < sum(sizes) / 2


@pytest.mark.parametrize("threads", [1, 3])
def test_filled_and_ranked_windows_come_in_pieces(threads):
    log = pa.table({"ts": pa.array([0] * 40 + [21_600], pa.timestamp("s")), "id": range(41)})
    job = Job(time="ts", key="id", window="tumbling(1s)", fill="6h", rank="top(30, by=count)")
    sizes = [len(each.windows) for each in job.replay(log, threads=threads)]
    assert sum(sizes) == 30 * 21_601
    assert max(sizes) < sum(sizes) / 4


WIDE = {
    "distinct": lambda rows: [f"{row:010}" * 1000 for row in range(rows)],
    "repeated": lambda rows: [f"{row % 3:010}" * 1000 for row in range(rows)],
    "between short bounds": lambda rows: ["", "z", *["m" * 10_000] * (rows - 2)],
}
KEEPING = Job(time="ts", window="tumbling(1s)", watermark="monotonic()", keep="text")


@pytest.mark.parametrize("kind", WIDE)
@pytest.mark.parametrize("form", ["parquet", "delta", "table", "dataset", "by arrival", "aligned"])
def test_wide_rows_come_in_batches_of_bounded_bytes(kind, form, tmp_path):
    table, path = log_of(5000, text=WIDE[kind](5000)), tmp_path / "log.parquet"
    delta = {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}} if form == "delta" else {}
    pq.write_table(table, path, **delta)
    job = KEEPING.replace(
        **{"by arrival": {"arrival": "ts", "order": "arrival"}, "aligned": {"align": "1s"}}.get(form, {})
    )
    source = open_source({"table": table, "dataset": ds.dataset(path)}.get(form, path), needs_of(job))
    batches = [chunk.batch for piece in Log(job, source, Resources()).pieces() for chunk in piece.chunks()]
    assert sum(map(len, batches)) == 5000
    assert max(map(len, batches)) * 10_000 < 3.1 * BATCH_BYTES


def test_hindsight_reads_wide_rows_twice_in_the_same_batches(tmp_path):
    pq.write_table(table := log_of(5000, text=WIDE["distinct"](5000)), tmp_path / "log.parquet")
    job, rows = KEEPING.replace(watermark="hindsight()"), []
    with observing(lambda progress: rows.append(progress.stats.rows)):
        stats = job.run(tmp_path / "log.parquet").stats
    assert counts_of(stats) == counts_of(job.run(table).stats)
    assert max(np.diff([0, *rows])) * 10_000 < 1.1 * BATCH_BYTES


ENDLESS_FIRING = """
import sys, threading, numpy as np, pyarrow as pa
from engine import Job
log = pa.table({"ts": pa.array(np.arange(150_000) % 20_000, pa.timestamp("s")), "id": np.arange(150_000)})
job = Job(time="ts", window="sliding(10d, 1s)", aggregates={"n": "count_distinct(id)"})
threading.Timer(1, lambda: print(flush=True)).start()
exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    "call",
    [
        "job.run(log, threads=2)",
        "stream = job.start(); stream.push(log); stream.finish()",
        "job.write(log, 'out', checkpoint='saved')",
    ],
)
def test_ctrl_c_stops_a_firing_that_would_take_hours(call, tmp_path, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", ENDLESS_FIRING, call], cwd=tmp_path, **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        try:
            assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()


def test_a_slice_of_views_is_weighed_without_its_parent():
    text = pa.array(["x" * 100] * 200_000, pa.string_view())
    assert (
        100
        <= row_bytes(pa.record_batch({"text": text, "inner": pa.StructArray.from_arrays([text], ["a"])})[5:15])
        < 300
    )
