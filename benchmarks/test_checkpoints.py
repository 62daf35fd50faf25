"""`write` with checkpoints at the default interval, against `write` with none. Both sync their output."""

import json
import shutil
import time

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from benchmarks.workloads import JOBS, RATE, make_log
from engine import Job
from engine._write import checkpoints

FILE_ROWS, FILES = 5_000_000, 12
"""Long enough for every workload to take a checkpoint on the way, besides the one at the end."""
ROUNDS = 3


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder, log = tmp_path_factory.mktemp("logs"), make_log(FILE_ROWS)
    for number in range(FILES):
        shift = pa.scalar(number * FILE_ROWS * 1000 // RATE, pa.duration("ms"))
        shifted = {name: pc.add(log[name], shift) for name in ("ts", "arrival")}
        columns = {name: shifted.get(name, log[name]) for name in log.schema.names}
        pq.write_table(pa.table(columns), folder / f"{number}.parquet")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def pauses(monkeypatch):
    """The seconds for which each checkpoint on the way held the run still. Other load sways their share far less."""
    seconds, commit = [], checkpoints.commit

    def timed(call, writer, *, end):
        start = time.perf_counter()
        commit(call, writer, end=end)
        seconds.extend([] if end else [time.perf_counter() - start])

    monkeypatch.setattr(checkpoints, "commit", timed)
    return seconds


@pytest.mark.parametrize("workload", JOBS)
def test_checkpoints_against_none(benchmark, capsys, logs, pauses, tmp_path, workload):
    job, out, saved, plain = Job(**JOBS[workload]), tmp_path / "out", tmp_path / "saved", []

    def write_plainly():
        for folder in (out, saved):
            shutil.rmtree(folder, ignore_errors=True)
        start = time.perf_counter()
        stats = job.write(logs, out)
        plain.append((time.perf_counter() - start, stats.emitted))
        shutil.rmtree(out)

    stats = benchmark.pedantic(lambda: job.write(logs, out, checkpoint=saved), setup=write_plainly, rounds=ROUNDS)
    shutil.rmtree(out)
    checkpoints = json.loads((saved / "checkpoint.json").read_text())["checkpoint"]["number"]
    seconds, emitted = min(plain)
    assert (stats.rows, stats.emitted) == (FILE_ROWS * FILES, emitted)
    assert checkpoints > 1

    benchmark.extra_info["time over a write with no checkpoints"] = ratio = benchmark.stats.stats.min / seconds
    benchmark.extra_info["share of the time in checkpoints"] = share = sum(pauses) / benchmark.stats.stats.total
    with capsys.disabled():
        print(f"\n{workload}: {seconds:.2f} s with none, {ratio - 1:+.1%} with {checkpoints}, {share:.1%} paused")
