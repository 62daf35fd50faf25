"""The files of spilled state, the bound on the process, and what cannot go to disk."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import InputError, Job, JobError, Join, Side, StateError
from engine._arrow.blocks import BlockWriter
from tests.folders import JOB, assert_folder_holds, make_log, write_files
from tests.write.test_checkpoints import in_tmp_path, quick_disk  # noqa: F401

SPILL = Path("spill")
SMALL = {"memory_limit": "1MB", "spill": SPILL}
BY_ID = Job(time="ts", key="id", window="tumbling(1h)", aggregates={"n": "count()", "last": "last(v)"})


def log_of(rows, seed=0):
    rng = np.random.default_rng(seed)
    times = pa.array(np.arange(rows) + rng.integers(0, 5000, rows), pa.timestamp("ms"))
    return pa.table({"ts": times, "id": rng.integers(0, rows, rows), "v": np.arange(rows)})


def files():
    return [path for path in SPILL.rglob("*") if path.is_file()]


def spilled_stream():
    stream = BY_ID.start(**SMALL)
    for seed in range(3):
        stream.push(log_of(30_000, seed))
    return stream


def in_order(table):
    return table.sort_by([(name, "ascending") for name in ("id", "window_start") if name in table.column_names])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": "session(2s)", "watermark": "bounded(100s)"},
        {"window": "sliding(100s, 50s)", "watermark": "bounded(2s)", "allowed_lateness": "1s", "emit": "changelog"},
        {"rank": "top(5, by=last)"},
        {"then": {"window": "tumbling(1d)", "aggregates": {"n": "sum(n)"}}},
        # One key group holds all of these.
        {"key": None, "window": "tumbling(3ms)", "emit": "updates"},
        {"key": None, "window": "session(1ms)", "aggregates": {"all": "collect(v)"}},
        {"key": None, "window": "tumbling(10s)", "dedupe": "id", "dedupe_for": "200s", "watermark": "bounded(4s)"},
        {"key": None, "aggregates": {"ids": "count_distinct(id)"}},
    ],
    ids=str,
)
def test_a_state_of_many_times_the_limit_gives_the_same_result(options):
    job, log = BY_ID.replace(**options), pa.Table.from_batches(log_of(300_000).to_batches(20_000))
    with pytest.raises(StateError, match=r"set spill \(--spill\)"):
        job.run(iter(log.to_batches()), memory_limit="1MB")
    got, wanted = job.run(iter(log.to_batches()), threads=2, **SMALL), job.run(log)
    assert in_order(got.windows) == in_order(wanted.windows)
    assert (got.late, got.stats.duplicates) == (wanted.late, wanted.stats.duplicates)
    assert not list(SPILL.iterdir())


@pytest.mark.parametrize("most_runs", [64, 2])
def test_arrival_order_is_sorted_on_disk(most_runs, monkeypatch):
    monkeypatch.setattr("engine._run.by_arrival._MOST_RUNS", most_runs)
    monkeypatch.setattr("engine._run.by_arrival._MERGING_BYTES", 200_000)
    log = make_log(100_000, rows_per_second=2000).take(np.random.default_rng(0).permutation(100_000))
    seconds = pa.compute.floor_temporal(log["seen"], unit="second")
    paths = write_files(Path("logs"), log.set_column(1, "seen", seconds), 7, 9000)
    job = JOB.replace(arrival="seen", order="arrival")
    results = job.replay(paths, **SMALL)
    assert files()
    stats = job.write(paths, "out", checkpoint="saved", checkpoint_every=40_000, **SMALL)
    assert_folder_holds(Path("out"), job, job.run(paths), stats)
    assert sum(len(each.late) for each in results) == stats.late
    assert not files()


def test_state_comes_back_to_memory_once_it_has_shrunk():
    stream = spilled_stream()
    assert files()
    assert len(stream.advance(watermark="1970-01-02").windows) == stream.stats.emitted > 20_000
    stream.push(log_of(10))
    assert not files()


def test_the_files_are_private_and_a_run_leaves_those_of_another():
    SPILL.mkdir()
    (SPILL / "notes.txt").touch()
    stream = spilled_stream()
    own = [path for path in SPILL.rglob("*") if path.name != "notes.txt"]
    assert len(own) > 1 and not any(path.stat().st_mode & 0o077 for path in own)
    spilled_stream().finish()
    assert stream.finish().stats.accepted == 90_000
    assert [path.name for path in SPILL.iterdir()] == ["notes.txt"]


def python(program, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.run([sys.executable, "-c", program, *arguments], env=environment, capture_output=True, text=True)


def test_the_next_run_removes_what_a_killed_one_left():
    program = (
        "import os; from tests.run.test_spill import spilled_stream; s = spilled_stream(); os.kill(os.getpid(), 9)"
    )
    assert python(program).returncode == -signal.SIGKILL
    assert files()
    BY_ID.run(log_of(5), **SMALL)
    assert not list(SPILL.iterdir())


def test_a_replay_that_is_dropped_leaves_nothing():
    results = BY_ID.replay(iter(log_of(200_000).to_batches(20_000)), **SMALL)
    while not files():
        next(results)
    del results
    assert not list(SPILL.iterdir())


@pytest.mark.parametrize("damage", ["flipped", "cut", "removed"])
def test_a_damaged_file_is_an_error(damage):
    stream = spilled_stream()
    path = max(files(), key=lambda path: path.stat().st_size)
    data = path.read_bytes()
    path.write_bytes(data[:-9] if damage == "cut" else data[:999] + bytes([data[999] ^ 1]) + data[1000:])
    if damage == "removed":
        path.unlink()
    with pytest.raises(StateError, match=path.name):
        stream.finish()
    assert not files()


@pytest.mark.parametrize("blocks", [3, 200, 500])
def test_a_full_disk_is_an_error_and_the_last_checkpoint_is_good(blocks, monkeypatch):
    paths, add, calls = write_files(Path("logs"), log_of(120_000), 4, 10_000), BlockWriter.add, iter(range(blocks))
    arguments = {"checkpoint": "saved", "checkpoint_every": 30_000, **SMALL}

    def fail(self, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:

        def counted(*arguments, **options):
            if next(calls, None) is None:
                patch.setattr(BlockWriter, "write", fail)
            return add(*arguments, **options)

        patch.setattr(BlockWriter, "add", counted)
        with pytest.raises(StateError, match="No space left"):
            BY_ID.write(paths, "out", **arguments)
    assert not files()
    BY_ID.write(paths, "out", **arguments)
    assert in_order(pq.read_table("out/windows")) == in_order(BY_ID.run(paths).windows)


def test_the_rows_before_a_bad_one_give_their_results_first():
    job, log, emitted = BY_ID.replace(window="tumbling(40s)", watermark="bounded(5s)"), log_of(100_000), []
    batches = [*log.to_batches(10_000), pa.record_batch([[None], [1], [1]], schema=log.schema)]
    for arguments in ({}, SMALL):
        emitted.append(0)
        with pytest.raises(InputError):
            for result in job.replay(iter(batches), **arguments):
                emitted[-1] += len(result.windows)
    assert emitted[0] == emitted[1] > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"partition": "id"}, "partitions"),
        ({"partition": "id", "known_partitions": "scan"}, "partitions"),
        ({"partition": "id", "confirm_rows": 100_000}, "lower confirm_rows"),
        ({"window": "tumbling(1s)", "fill": "1h", "watermark": "monotonic()"}, "fill"),
        ({"key": None, "window": "tumbling(1ms)", "emit": "updates", "early": "1h"}, "one key"),
    ],
)
def test_what_cannot_go_to_disk_is_refused(options, cause):
    with pytest.raises(StateError, match=f"cannot go to disk.*{cause}") as caught:
        BY_ID.replace(**options).run(write_files(Path("logs"), log_of(200_000), 10, 20_000), **SMALL)
    assert "set spill" not in str(caught.value)
    assert not files()


def test_one_key_of_a_join_must_fit():
    side = Side(time="ts")
    with pytest.raises(StateError, match="rows of one key"):
        Join(side, side, "asof()").run(*(iter(log_of(200_000).to_batches(20_000)) for _ in range(2)), **SMALL)


def test_wrong_arguments():
    Path("file").touch()
    with pytest.raises(JobError, match="Add memory_limit"):
        BY_ID.start(spill=SPILL)
    with pytest.raises(JobError, match="must be a folder"):
        BY_ID.start(spill="file", memory_limit="1MB")
    with pytest.raises(StateError, match="Cannot write state"):
        BY_ID.start(spill="file/below", memory_limit="1MB")
