"""A snapshot and a restore change nothing, and a snapshot that cannot be used says why."""

import struct
import subprocess
import sys
from dataclasses import replace
from datetime import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Job, StateError
from engine._snapshot.container import VERSION, unpack
from tests.compare import assert_same_output, fold, output_of, rows_of
from tests.effort import examples
from tests.fuzz import repacked
from tests.generators import cases, steps

JOB = Job(time="ts", key="user", window="tumbling(10s)", watermark="monotonic()")


def log(*seconds):
    return pa.table({"ts": pa.array(seconds, pa.timestamp("s")), "user": ["a"] * len(seconds)})


def saved_after(table, job=JOB):
    stream = job.start()
    stream.push(table)
    return stream.snapshot()


def account(stream):
    """As text, since a partition may be NaN. The size in memory is no part of the answer."""
    return repr(replace(stream.stats, state_bytes=0)), repr(rows_of(stream.partitions))


def check_restores_change_nothing(case, calls, threads):
    steady, restored, windows = case.job.start(threads=1), case.job.start(), []
    for call in [*calls, None]:
        restored = case.job.restore(restored.snapshot(), threads=threads)
        assert account(restored) == account(steady)
        got, wanted = (each.finish() if call is None else case.apply(each, call) for each in (restored, steady))
        assert_same_output(case.job, output_of(got), output_of(wanted))
        for table in ("windows", "late", "rejected"):
            assert getattr(got, table).schema == getattr(wanted, table).schema
        windows += rows_of(got.windows)
    assert account(restored) == account(steady)
    if case.job.emit == "changelog":
        fold(windows)


@examples(70)
@given(cases() | cases(estimating=True), st.data())
def test_a_restore_between_any_calls_changes_nothing(case, data):
    check_restores_change_nothing(case, data.draw(steps(case)), data.draw(st.sampled_from([1, 3])))


@examples(12)
@given(cases(sizes=[8, 25]) | cases(sizes=[25], estimating=True))
def test_a_restore_after_every_row_changes_nothing(case):
    check_restores_change_nothing(case, [case.table[row : row + 1] for row in range(len(case.table))], 1)


@pytest.mark.parametrize("window", ["sliding(20s, 10s)", "session(10s)"])
@pytest.mark.parametrize(("before", "after"), [(1, 3), (4, 1), (2, 5)])
def test_a_large_state_moves_between_numbers_of_threads(window, before, after):
    rng, rows = np.random.default_rng(0), 90_000
    times = np.arange(rows) // 3000 - rng.integers(0, 9, rows)
    table = pa.table({"ts": pa.array(times, pa.timestamp("s")), "user": rng.integers(0, 10**5, rows), "x": times})
    job = JOB.replace(window=window, allowed_lateness="4s", emit="changelog", aggregates={"x": "sum(x)"})
    stream = job.start(threads=before)
    results = [stream.push(table[:60_000]), stream.push(table[60_000:70_000])]
    saved = stream.snapshot()
    stream = job.restore(saved, threads=after)
    results += stream.push(table[70_000:]), stream.finish()
    whole = job.run(table, threads=1)
    assert pa.concat_tables(each.windows for each in results).sort_by("user") == whole.windows.sort_by("user")
    assert replace(stream.stats, state_bytes=0) == replace(whole.stats, state_bytes=0)
    groups = np.concatenate([batch["key_group"] for batch in unpack(saved)[2][2].batches])
    assert len(groups) > 1 << 15
    assert (groups[1:] >= groups[:-1]).all()


def test_the_watermark_survives_into_another_process(tmp_path):
    script = """
import sys, pyarrow as pa, engine
stream = engine.Job(time="ts", key="user", window="tumbling(10s)", watermark="monotonic()").start()
stream.push(pa.table({"ts": pa.array([1, 12], pa.timestamp("s")), "user": ["a", "a"]}))
sys.stdout.buffer.write(stream.snapshot())
"""
    result = JOB.restore(subprocess.check_output([sys.executable, "-c", script])).push(log(3, 15, 21))
    assert result.late["_row"].to_pylist() == [2]
    assert [(row["window_start"].second, row["count"]) for row in result.windows.to_pylist()] == [(10, 2)]


def test_time_that_passed_before_any_types_is_kept():
    stream = JOB.start()
    stream.advance(watermark=datetime(1970, 1, 1, 0, 0, 10))
    assert JOB.restore(stream.snapshot()).push(log(3, 15)).late["_row"].to_pylist() == [0]


def test_text_times_keep_what_they_have_shown_of_their_zone():
    job = JOB.replace(on_invalid="reject")
    stream = job.restore(saved_after(pa.table({"ts": ["soon"], "user": ["a"]}), job))
    stream.push(pa.table({"ts": ["2025-01-01T00:00:00Z"], "user": ["a"]}))
    stream = job.restore(stream.snapshot())
    assert len(stream.push(pa.table({"ts": ["2025-01-01T00:00:01"], "user": ["a"]})).rejected) == 1
    assert stream.finish().windows["window_start"].type.tz == "UTC"


@pytest.mark.parametrize(
    "values",
    [
        pa.array([b"\xff\xfe"]).view(pa.string()),
        pa.array([5], pa.int64()).view(pa.date64()),
        pa.array([Decimal(12345)], pa.decimal128(5)).view(pa.decimal128(2)),
        pa.array([b"0123456789abcdef"], pa.uuid()),
        pa.array(["a"], pa.string_view()),
        pa.array([1.5], pa.float16()),
        pa.nulls(1),
    ],
    ids=lambda values: str(values.type),
)
def test_odd_values_come_back_as_they_went_in(values):
    job = JOB.replace(partition="user", aggregates={"all": "collect(user)", "low": "min(user)"})
    table = log(1).set_column(1, "user", values)
    assert job.restore(saved_after(table, job)).finish().windows == job.run(table).windows


def test_a_snapshot_can_be_restored_twice_and_from_any_kind_of_bytes():
    saved = saved_after(log(1, 2))
    for data in (saved, saved, bytearray(saved), memoryview(b"." + saved)[1:], pa.py_buffer(saved)):
        assert JOB.restore(data).finish().windows["count"].to_pylist() == [2]


@pytest.mark.parametrize(
    "change",
    [{"window": "tumbling(20s)"}, {"key": None}, {"aggregates": {"n": "count()"}}, {"allowed_lateness": "1s"}],
    ids=lambda change: next(iter(change)),
)
def test_another_job_is_refused_by_the_option_that_differs(change):
    for saved in (saved_after(log(1)), JOB.start().snapshot()):
        with pytest.raises(StateError, match=f"another job: {next(iter(change))} was [^;]*$"):
            JOB.replace(**change).restore(saved)


def test_what_cannot_be_restored_is_refused_with_its_cause():
    saved = saved_after(log(1))
    faults = {
        "not a Floodmark snapshot": b"PAR1" * 20,
        "cut short": saved[:-30],
        "checksum": saved.replace(b'"rows": 1', b'"rows": 2'),
        f"version {VERSION + 1}, which is newer": saved[:8] + struct.pack("<I", VERSION + 1) + saved[12:],
        "read_bytes": "state.snapshot",
    }
    for message, data in faults.items():
        with pytest.raises(StateError, match=message):
            JOB.restore(data)
    with pytest.raises(StateError, match="memory_limit"):
        JOB.restore(saved, memory_limit=1)


def test_a_stream_that_has_finished_or_failed_has_no_snapshot():
    finished, failed = JOB.start(), JOB.start(memory_limit="200KiB")
    finished.finish()
    with pytest.raises(StateError):
        failed.push(pa.table({"ts": pa.array([1] * 50_000, pa.timestamp("s")), "user": np.arange(50_000)}))
    for stream in (finished, failed):
        with pytest.raises(StateError, match="restore a snapshot"):
            stream.snapshot()


def test_a_restored_session_withdraws_the_distinct_count_that_it_showed():
    options = {
        "aggregates": {"n": "count_distinct(id)"},
        "emit": "changelog",
        "early": "1s",
        "watermark": "monotonic()",
    }
    job = Job(time="ts", window="session(10s)", **options)
    log = pa.table({"ts": pa.array(range(0, 16, 2), pa.timestamp("s")), "id": [1, 2, 2, 3, 4, 4, 5, 1]})
    whole = job.run(log).windows
    assert whole["n"][-1].as_py() == 5
    for cut in range(1, len(log)):
        stream = job.start()
        before = stream.push(log[:cut])
        stream = job.restore(stream.snapshot())
        assert pa.concat_tables(each.windows for each in (before, stream.push(log[cut:]), stream.finish())).equals(
            whole
        )


@pytest.mark.parametrize("name", ["clock", "highest_time", "highest_arrival"])
def test_a_time_that_would_take_the_clock_to_its_end_is_refused(name):
    job, times = Job(time="ts", arrival="at", window="tumbling(1s)"), pa.array([1], pa.timestamp("s"))
    stream = job.start()
    stream.push(pa.table({"ts": times, "at": times}))
    _, header, sections = unpack(stream.snapshot())
    header["time"][name] = 2**63 - 1
    with pytest.raises(StateError, match="clock is out of range"):
        job.restore(repacked(header, sections))
