"""The shortcuts of `push` give exactly what its usual path gives."""

import random
from datetime import UTC, date, datetime, timedelta, timezone
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from engine import InputError, Job, StateError
from engine._api.session import Session
from engine._sources.known_types import KnownTypes

START = datetime(2024, 3, 1)


@pytest.fixture
def usual_pushes(monkeypatch):
    """List the sessions whose pushes take the usual path."""
    sessions, push = [], Session.push
    monkeypatch.setattr(Session, "push", lambda self, rows: sessions.append(self) or push(self, rows))
    return sessions


def outcome(push, rows):
    try:
        result = push(rows)
    except InputError as error:
        return str(error)
    for table in (result.windows, result.late):
        table.validate(full=True)
    # NaN differs from itself, and its text does not.
    tables = [(table.schema, repr(table.to_pylist())) for table in (result.windows, result.late, result.rejected)]
    return tables, vars(result.stats)


def assert_same_as_usual(job, pushes, **options):
    """Return the session that has taken the shortcuts."""
    quick, usual = job.start(**options), job.start(**options)
    usual._session._readers[0].quickly_converted = lambda log, rows: None
    for rows in pushes:
        assert outcome(quick.push, rows) == outcome(lambda rows: usual._session.push({0: rows}), rows), rows
        assert quick.stats == usual.stats
    assert quick.snapshot() == usual.snapshot()
    assert outcome(lambda _: quick.finish(), None) == outcome(lambda _: usual.finish(), None)
    return quick._session


def random_batches(rng):
    numbers, rows = np.random.default_rng(rng.getrandbits(32)), 600
    arrivals = 1_700_000_000_000 + np.arange(rows) * 100
    names = pa.array(["a", "b", "a key that is longer than a cell", rng.choice(["c", None])])
    names = names.take(numbers.integers(0, 4, rows))
    times = arrivals - numbers.lognormal(6, 1.5, rows).astype(np.int64) + 10**6 * (numbers.random(rows) < 0.002)
    columns = {
        "other": rng.choice([np.arange(rows), pa.array([[1]] * rows)]),
        "ts": pa.array(times, pa.timestamp("ms", rng.choice([None, "Asia/Tokyo"])), mask=numbers.random(rows) < 0.003),
        "name": rng.choice([names, names.dictionary_encode(), names.cast(pa.large_string())]),
        "part": numbers.integers(0, 3, rows).astype(rng.choice(["i1", "i4"])),
        "amount": pa.array(numbers.integers(0, 9, rows), mask=numbers.random(rows) < rng.choice([0, 0.1])),
    }
    batch = pa.record_batch({**columns, "arrival": pa.array(arrivals, columns["ts"].type)})
    cuts = sorted({0, rows, *rng.sample(range(rows), 50)})
    return [batch[start:stop] for start, stop in pairwise(cuts)]


def random_job(rng):
    options = {
        "key": rng.choice(["name", ["name", "part"], None]),
        "window": rng.choice(["tumbling(3s)", "sliding(6s, 2s)", "sliding(1s, 3s)", "session(300ms)"]),
        "watermark": rng.choice(["bounded(1s)", "monotonic()", "percentile(90%)"]),
        "emit": rng.choice(["final", "updates", "changelog"]),
        "allowed_lateness": rng.choice(["0s", "2s"]),
        "where": rng.choice([None, None, "amount > 2", "net > 100"]),
        "having": rng.choice([None, None, "n > 1"]),
        "on_invalid": rng.choice(["raise", "reject"]),
        "keep": rng.choice([None, None, True, "other"]),
    }
    options |= rng.choice([{}, {"partition": "part"}, {"arrival": "arrival", "max_future": "1m"}])
    if options["key"] and "partition" not in options and rng.random() < 0.2:
        options["watermark_per"] = "key"
    computes = options["where"] == "net > 100" or rng.random() < 0.3
    aggregates = {"n": "count()", "total": "sum(net)" if computes else "sum(amount)", "all": "collect(amount)"}
    return Job(time="ts", aggregates=aggregates, columns={"net": "amount * 2"} if computes else None, **options)


def test_batches_give_the_same_on_the_direct_path(usual_pushes, monkeypatch):
    total = usual = 0
    for seed in range(30):
        rng = random.Random(seed)
        monkeypatch.setattr("engine._graph.contract.OUTPUT_BYTES", rng.choice([100, 1 << 22]))
        batches = random_batches(rng)
        session = assert_same_as_usual(random_job(rng), batches, threads=rng.choice([1, 2]))
        total, usual = total + len(batches), usual + usual_pushes.count(session)
    assert usual < total / 5


def test_the_direct_path_follows_wider_types_and_more_shards(usual_pushes, monkeypatch):
    monkeypatch.setattr("engine._graph.node.SPLIT_AT_GROUPS", 50)
    job = Job(time="ts", key="k", window="tumbling(1h)", aggregates={"total": "sum(v)"})

    def batch(rows, value):
        return pa.record_batch({"ts": [START] * rows, "k": range(rows), "v": [value] * rows})

    pushes = [batch(100, 1)] * 3 + [batch(100, 0.5)] * 3 + [batch(9000, 0.5), batch(100, 0.5)]
    assert usual_pushes.count(assert_same_as_usual(job, pushes[:6], threads=1)) == 2
    stream = job.start(threads=2)
    for each in pushes:
        stream.push(each)
    assert len(stream._session.executor.pipeline.entry.shards) == 2
    assert sum(stream.finish().windows["total"].to_pylist()) == 300 + 150 + 4500 + 50


def test_a_failure_on_the_direct_path_stops_the_stream(usual_pushes):
    stream = Job(time="ts", window="tumbling(1s)", watermark="monotonic()", aggregates={"total": "sum(v)"}).start()
    batches = [pa.record_batch({"ts": [START + timedelta(seconds=at)], "v": [2**62]}) for at in (0, 0, 5)]
    stream.push(batches[0])
    stream.push(batches[1])
    with pytest.raises(StateError, match="does not fit"):
        stream.push(batches[2])
    assert len(usual_pushes) == 1
    with pytest.raises(StateError, match="cannot go on"):
        stream.push(batches[0])


ODD_VALUES = {
    "ts": [
        None,
        START + timedelta(microseconds=1),
        START.replace(tzinfo=UTC),
        START.replace(tzinfo=timezone(timedelta(hours=2))),
        datetime(9999, 1, 1),
        date(2024, 3, 1),
        "2024-03-01 00:00:00",
        5,
    ],
    "k": [None, "", "\ud800", 7, b"a", float("nan")],
    "whole": [None, 1.5, 2.0, True, 2**63, "3", "open", np.int64(4)],
    "real": [None, 3, 2**53 + 1, float("nan"), float("inf"), False, "1.5"],
}


@pytest.mark.parametrize("time_type", [pa.timestamp("us"), pa.timestamp("ms", "UTC"), pa.timestamp("ns")])
def test_python_values_give_the_same_when_their_types_are_known(time_type, monkeypatch):
    converted, batch_of = [], KnownTypes.batch_of
    monkeypatch.setattr(KnownTypes, "batch_of", lambda *given: converted.append(batch_of(*given)) or converted[-1])
    aggregates = {"high": "max(whole)", "total": "sum(real)"}
    job = Job(time="ts", key="k", window="tumbling(1s)", watermark="monotonic()", aggregates=aggregates)
    row = {"ts": START.replace(tzinfo=time_type.tz and UTC), "k": "a", "whole": 1, "real": 0.5}
    first = pa.table({name: pa.array([value], time_type if name == "ts" else None) for name, value in row.items()})
    for name, values in ODD_VALUES.items():
        for value in values:
            odd, lacking = row | {name: value}, {key: each for key, each in row.items() if key != name}
            columns = {key: [row[key], each] for key, each in odd.items()}
            assert_same_as_usual(job, [first, [row | {"more": 1}], [odd], columns, [row, lacking], [row]], threads=1)
    assert sum(each is not None for each in converted) > len(converted) / 3


def test_keys_of_bytes_are_not_taken_for_the_columns():
    stream = Job(time="ts", key="k", window="tumbling(1s)", aggregates={"total": "sum(v)"}).start()
    row = {"ts": START, "k": "a", "v": 1}
    for rows in ([row], [{b"ts": START, b"v": 50, **row}], [{b"k": "b", **row}, row]):
        stream.push(rows)
    assert stream.finish().windows.select(["k", "total"]).to_pylist() == [{"k": "a", "total": 4}]


def test_frames_and_tables_take_the_direct_path(usual_pushes):
    job = Job(time="ts", key="k", window="tumbling(1s)", watermark="monotonic()", aggregates={"total": "sum(v)"})
    times = [START + timedelta(seconds=at) for at in (0, 1, 2, 0, 3, 1)]
    frames = [pl.DataFrame({"ts": [at], "k": ["a key that has its own buffer"], "v": [1], "x": [0.5]}) for at in times]
    for pushes in (frames, [frame.to_arrow() for frame in frames]):
        assert usual_pushes.count(assert_same_as_usual(job, pushes, threads=1)) == 2
    with_objects = [frame.with_columns(x=pl.Series([object()], dtype=pl.Object)) for frame in frames]
    assert_same_as_usual(job, [*frames[:2], *with_objects, frames[0].clear(), frames[0].drop("v")], threads=1)
