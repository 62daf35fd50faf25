"""Floodmark inside a program or a notebook."""

import os
import pickle
import signal
from datetime import UTC, datetime
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import Job, StateError, doctor, tune
from engine._run.prepare import Preparer
from engine.watermarks import Strategy

JOB = Job(time="ts", time_unit="s", key="k", window="tumbling(10s)", aggregates={"total": "sum(v)"})
ROWS = [{"ts": 1, "k": "a", "other": 1}, {"ts": 2, "k": "a", "v": 2, "other": "x"}, {"ts": 3, "k": "<b>", "v": 3}]
COLUMNS = {"ts": np.array([1, 2, 3]), "k": ["a", "a", "<b>"], "v": pa.array([None, 2, 3])}
EMPTIES = [[], {}, pd.DataFrame(), pl.DataFrame(), pd.DataFrame(columns=list(COLUMNS)), {name: [] for name in COLUMNS}]


@pytest.mark.parametrize("data", [ROWS, COLUMNS], ids=["rows", "columns"])
def test_python_data(data):
    expected, stream = JOB.run(pa.table(COLUMNS)).windows, JOB.start()
    stream.push(data)
    assert stream.finish().windows == JOB.run(data).windows == JOB.run(iter([data])).windows == expected


@pytest.mark.parametrize("empty", [*EMPTIES, pd.DataFrame({name: [] for name in COLUMNS})])
@pytest.mark.parametrize("keys", [["a", "b"], [1, 2]])
def test_an_empty_frame_fixes_no_type(empty, keys):
    assert JOB.run(empty).stats.rows == 0
    stream = JOB.start()
    stream.push(empty)
    stream.advance(watermark="1970-01-01T00:00:10Z")
    for each in (JOB.restore(stream.snapshot()), stream):
        each.push({"ts": [1, 11], "k": keys, "v": [1, 1]})
        each.push(empty)
        result = each.finish()
        assert (result.windows["k"].combine_chunks(), result.stats.late) == (pa.array(keys[1:]), 1)


def test_a_stream_that_began_with_whole_numbers_takes_floats():
    stream = JOB.start()
    stream.push(ROWS)
    stream.push([{"ts": 4, "k": "a", "v": 0.5}])
    assert stream.finish().windows.sort_by("k")["total"].to_pylist() == [3.0, 2.5]


def test_results_as_frames():
    result = JOB.run([{"ts": 1, "k": "a", "v": 2**60 + 1}, {"ts": 1, "k": "b"}])
    assert result.to_polars()["total"][0] == result.to_pandas()["total"][0] == 2**60 + 1


def test_what_a_notebook_shows():
    result, diagnosis = JOB.run(ROWS), doctor(JOB.replace(watermark="monotonic()"), ROWS)
    assert repr(result.stats).startswith("Stats(rows=3, accepted=3, late=0, rejected=0, emitted=2")
    assert repr(diagnosis).startswith("<Diagnosis of 3 rows") and "0 rows" in repr(JOB.start())
    shown = {
        "&lt;b&gt;": result,
        "accepted": result.stats,
        "tumbling(10s)": JOB,
        "3 rows": diagnosis,
        "bounded": tune(JOB, ROWS),
    }
    for text, each in shown.items():
        assert text in each._repr_html_()


class Calling(Strategy):
    def __init__(self, function):
        self.function = function

    def watermarks(self, times, arrivals):
        return self.function(times)


def test_jobs_with_different_functions_differ():
    def job(function):
        return JOB.replace(watermark=Calling(function))

    def behind(delay):
        return job(lambda times: times - delay)

    assert job(lambda times: times - 1) != job(lambda times: times - 2)
    assert behind(1) == behind(1) != behind(2)
    assert job(partial(np.add, 1)) != job(partial(np.add, 2))
    assert pickle.loads(pickle.dumps(job(np.negative))) == job(np.negative)


def test_what_the_clock_releases():
    job = JOB.replace(partition="k", watermark="monotonic()", idle_after="5s")
    stream = job.start()
    assert not stream.push({"ts": [9, 12], "k": ["a", "b"], "v": [1, 1]}).windows
    assert stream.advance(clock=datetime.fromtimestamp(15, UTC)).windows["k"].to_pylist() == ["a"]
    assert not stream.advance(clock=datetime.fromtimestamp(1000, UTC)).windows


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_stream_with_threads_goes_on_after_a_fork():
    rows, stream = {"ts": np.zeros(100_000, int), "k": np.arange(100_000), "v": np.ones(100_000)}, JOB.start(threads=2)
    for _ in range(2):
        stream.push(rows)
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            os._exit(stream.push(rows).stats.rows != 300_000 or len(stream.finish().windows) != 100_000)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_running_out_of_memory(monkeypatch, tmp_path):
    def fail(*_):
        raise pa.ArrowMemoryError("malloc failed")

    monkeypatch.setattr(Preparer, "prepare", fail)
    for call in (JOB.run, JOB.start().push, partial(JOB.write, out=tmp_path / "out")):
        with pytest.raises(StateError, match=r"Set a watermark.*Set memory_limit"):
            call(ROWS)
    with pytest.raises(StateError, match="ran out of memory") as caught:
        JOB.replace(watermark="monotonic()").run(ROWS, memory_limit="1GB")
    assert "watermark" not in str(caught.value) and "memory_limit" not in str(caught.value)


def test_polars_text_within_structs_and_lists_is_written(tmp_path):
    count = 3000
    frame = pl.DataFrame({"ts": [20] + [1] * count, "k": "a long text, past a view's own room", "v": 1})
    inner = [pl.col("k"), pl.col("k").cast(pl.Categorical).alias("c")]
    frame = frame.with_columns(s=pl.struct(inner), l=pl.concat_list(pl.struct(inner)))
    JOB.replace(watermark="monotonic()", keep=True).write(frame, tmp_path)
    assert pq.read_table(tmp_path / "late").select(["s", "l"]).to_pylist() == frame[1:].select("s", "l").to_dicts()


def test_the_doctor_owns_up_to_a_loss_within_the_limit(tmp_path):
    times = np.arange(200_000) // 100
    times[100_000::10_000] -= 60
    diagnosis = doctor(
        Job(time="ts", time_unit="s", window="tumbling(10s)", watermark="bounded(1s)"), {"ts": times + 10**9}
    )
    diagnosis.write_report(tmp_path / "report.html")
    assert (
        not diagnosis.findings
        and "10 late rows" in str(diagnosis)
        and "10 late rows" in (tmp_path / "report.html").read_text()
    )


def test_python_times_of_several_kinds():
    job, ten = (
        Job(time="ts", window="tumbling(1h)", time_zone="Europe/Paris", on_invalid="reject"),
        datetime(2025, 1, 1, 10),
    )
    for other, hour in ((ten.date(), 0), (ten.replace(tzinfo=UTC), 11)):
        windows = job.run({"ts": time} for time in (other, ten)).windows
        assert {start.hour for start in windows["window_start"].to_pylist()} == {10, hour}
    rows = pd.DataFrame({"ts": [ten, None, ten], "k": ["a", "a", None]}).to_dict("records")
    result = job.replace(key="k").run(rows)
    assert (set(result.windows["k"].to_pylist()), result.stats.rejected) == ({"a", None}, 1)
