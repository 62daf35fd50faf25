"""A window that fires for each of many late rows gives the right results, with work that is about linear."""

import math
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Job, StateError
from tests.effort import examples

WINDOWS = ["tumbling(1000s)", "session(2000s)"]
AGGREGATES = {"low": "quantile(v, 0)", "mid": "median(v)", "high": "quantile(v, 0.93)", "rise": "increase(v)"}
READINGS = {
    "counts": lambda rng, rows: rng.integers(0, 1000, rows),
    "ties": lambda rng, rows: rng.integers(0, 3, rows),
    "narrow": lambda rng, rows: rng.integers(0, 127, rows).astype(np.int8),
    "flags": lambda rng, rows: rng.random(rows) < 0.5,
    "rarely negative": lambda rng, rows: rng.integers(-1, 300, rows),
    "whole floats": lambda rng, rows: rng.integers(0, 1000, rows).astype(np.float64),
    "short floats": lambda rng, rows: rng.integers(0, 2**24, rows).astype(np.float32),
    "fractions": lambda rng, rows: rng.random(rows),
    "rarely NaN": lambda rng, rows: np.where(rng.random(rows) < 0.004, np.nan, rng.integers(0, 9, rows)),
}


def late_job(window, emit, aggregates):
    options = {"watermark": "monotonic()", "allowed_lateness": "1d", "having": "window_start < '1970-01-01T01:00'"}
    return Job(time="ts", window=window, emit=emit, aggregates=aggregates, **options)


def late_log(times, values):
    """The first row takes the watermark past the window of all the others."""
    return pa.table({"ts": pa.array(np.append(10_000, times), pa.timestamp("s")), "v": np.append(values[:1], values)})


def increase(times, values):
    readings = values[np.argsort(times, kind="stable")].tolist()
    return math.fsum(now if now < before else now - before for before, now in pairwise(readings))


def quantile(values, q):
    ordered, at = np.sort(values).astype(np.float64), q * (len(values) - 1)
    low, high = ordered[math.floor(at)], ordered[math.ceil(at)]
    return low + (high - low) * (at % 1)


@pytest.mark.parametrize("kind", READINGS)
@examples(4)
@given(st.integers(0, 2**32), st.sampled_from(WINDOWS), st.sampled_from(["updates", "changelog"]), st.integers(1, 600))
def test_each_update_is_that_of_the_rows_so_far(kind, seed, window, emit, saved_after):
    rng = np.random.default_rng(seed)
    times, values = rng.integers(0, rng.choice([5, 1000]), 600), READINGS[kind](rng, 600)
    job, log = late_job(window, emit, AGGREGATES), late_log(times, values)
    stream = job.start(threads=1)
    rows = stream.push(log[:saved_after]).windows.to_pylist()
    rows += job.restore(stream.snapshot()).push(log[saved_after:]).windows.to_pylist()
    results = np.array([[row[name] for name in AGGREGATES] for row in rows], np.float64)
    if emit == "changelog":
        np.testing.assert_array_equal(results[1::2], results[:-1:2])
        results = results[::2]
    expected = [
        [*(quantile(values[:count], q) for q in (0, 0.5, 0.93)), increase(times[:count], values[:count])]
        for count in range(1, 601)
    ]
    np.testing.assert_allclose(results, expected, rtol=1e-12)


@pytest.mark.parametrize("window", WINDOWS)
def test_early_firings_that_each_bring_many_rows(window):
    rng = np.random.default_rng(0)
    times, values, sizes = rng.integers(0, 1000, 6000), rng.integers(0, 500, 6000), rng.integers(1, 120, 100)
    stops = np.cumsum(sizes)[np.cumsum(sizes) <= 6000]
    stream = Job(time="ts", arrival="at", window=window, emit="updates", early="1s", aggregates=AGGREGATES).start()
    for second, (start, stop) in enumerate(pairwise([0, *stops])):
        ts, at = (pa.array(each, pa.timestamp("s")) for each in (times[start:stop], [second] * (stop - start)))
        stream.push(pa.table({"ts": ts, "at": at, "v": values[start:stop]}))
        (row,) = stream.advance(clock=np.datetime64(second + 1, "s")).windows.to_pylist()
        assert (row["mid"], row["rise"]) == (np.median(values[:stop]), increase(times[:stop], values[:stop]))


def test_collect_beside_increase_keeps_its_whole_list():
    job = late_job(WINDOWS[0], "updates", {"rise": "increase(v)", "all": "collect(v)"})
    last = job.run(late_log(np.arange(200), np.arange(200))).windows.to_pylist()[-1]
    assert (last["rise"], last["all"]) == (199, list(range(200)))


def test_an_increase_that_outgrows_its_type_is_still_an_error():
    values = np.append(np.arange(200), [2**62, 0, 2**62, 0, 2**62])
    with pytest.raises(StateError, match="rise"):
        late_job(WINDOWS[0], "updates", {"rise": "increase(v)"}).run(late_log(np.arange(205), values))


def test_a_quantile_that_an_upgrade_keeps_is_withdrawn_as_it_was_emitted():
    job, log = late_job(WINDOWS[1], "changelog", AGGREGATES), late_log(np.arange(201), np.arange(201))
    stream = job.start()
    assert stream.push(log[:-1]).windows["mid"][-1].as_py() == 99.5
    upgraded = job.replace(aggregates={"mid": "median(v)"}).restore(stream.snapshot(), upgrade=True)
    assert upgraded.push(log[-1:]).windows["mid"].to_pylist() == [99.5, 100]


@pytest.mark.parametrize("emit", ["updates", "changelog"])
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("call", ["median(v)", "quantile(v, 0.99)", "increase(v)", "count_distinct(v)"])
def test_the_work_is_about_linear(call, window, emit):
    """An operator ends a result after a few megabytes of work, so the number of results measures the work."""
    rng = np.random.default_rng(0)
    log = late_log(rng.integers(0, 1000, 20_000), rng.integers(0, 10**6, 20_000))
    assert sum(1 for _ in late_job(window, emit, {"x": call}).replay(log, threads=1)) < 25
