"""An operator that keeps the contract gets threads, snapshots, spilling and Ray, as `sort` shows on a whole log."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

from engine import Job
from engine._api import running
from engine._api.session import Session
from engine._exec.backends import LocalBackend
from engine._exec.disk.backlog import Backlog
from engine._graph.graph import Graph
from engine._graph.node import Read
from engine._lowering.job import JobQuery
from engine._operators.key_by import CarriedRows
from engine._operators.sort import SortNode
from engine._run.resources import Resources
from engine._write.request import Request
from tests.folders import visible, write_files
from tests.pools import InProcess, standing_in
from tests.spilling import spilling

pytestmark = pytest.mark.filterwarnings("ignore::engine.FloodmarkWarning")

READING = Job(time="ts", time_unit="s", key="user", window="tumbling(1s)", watermark="bounded(300s)", keep="id")
SCHEMA = pa.schema({"ts": pa.int64(), "user": pa.int64(), "id": pa.int64()})


class LogRows(CarriedRows):
    def rows_of(self, prepared):
        return self.restored(prepared.rows.select(SCHEMA.names))


class Sorting(JobQuery):
    def lower(self, logs, earlier=None, learned=None):
        last = SortNode(Read(0, LogRows(SCHEMA, "ts", ["user"])), ["ts", "id"], "sort")
        return Graph(last, [logs[0].plan], SCHEMA.empty_table)


def make_log(rows=3000):
    random = np.random.default_rng(0)
    times = np.arange(rows) - random.choice([0, 40, 250, 400], rows, p=[0.5, 0.3, 0.15, 0.05])
    return pa.table([times, random.integers(0, 40, rows), np.arange(rows)], schema=SCHEMA)


def assert_sorted(emitted, late):
    log = make_log()
    times = log["ts"].to_numpy()
    is_late = times < np.append(times[0], np.maximum.accumulate(times)[:-1]) - 300
    # The sort by the key alone is stable, so each key's rows stay in the order in which they were emitted.
    assert emitted.sort_by("user") == log.filter(~is_late).sort_by(
        [(name, "ascending") for name in ("user", "ts", "id")]
    )
    assert sorted(late["id"].to_pylist()) == np.flatnonzero(is_late).tolist() != []


@pytest.fixture
def backends(monkeypatch):
    """Each number of shards that the first segment has had after a rebalancing."""
    rebalance, shards = LocalBackend.rebalance, []

    def noting(self, room, *more):
        rebalance(self, room, *more)
        shards.append(len(self.shards))

    monkeypatch.setattr(LocalBackend, "rebalance", noting)
    return shards


def test_threads_share_it_by_key(backends, monkeypatch):
    monkeypatch.setattr("engine._graph.node._SPLIT_AT_BYTES", 1)
    result = running.run(Sorting(READING), [make_log().to_batches(200)], Resources(3))
    assert backends == [3]
    assert_sorted(result.windows, result.late)


@pytest.mark.parametrize("room", [1, 1 << 20])
def test_it_spills(room):
    with spilling(room) as limits, mock.patch("engine._exec.backends.Backlog", wraps=Backlog) as backlog:
        result = running.run(Sorting(READING), [make_log().to_batches(200)], Resources.parse(2, **limits))
    assert backlog.called
    assert_sorted(result.windows, result.late)


def test_it_goes_on_from_every_snapshot():
    session, results = Session.start(Sorting(READING), [None], Resources()), []
    for batch in make_log().to_batches(700):
        results.append(session.push({0: batch}))
        session = Session.restore(Sorting(READING), session.snapshot(), Resources(2), upgrade=False)
        assert session.executor.stats.state_bytes > 3000
    result = Sorting(READING).concatenated([*results, session.finish()])
    assert_sorted(result.windows, result.late)


@pytest.mark.parametrize("spills", [False, True])
def test_it_runs_on_ray_from_a_local_checkpoint(tmp_path, spills):
    days = write_files(tmp_path / "logs", make_log(), 3, 100)
    for files, ray in ((days[:1], None), (days, "auto")):
        request = Request.parse([READING], tmp_path / "out", False, tmp_path / "saved", 600, finish=ray is not None)
        with standing_in(InProcess(3), 200) as pool, spilling(1 << 20) if spills else nullcontext({}) as limits:
            running.write(
                Sorting(READING), [files], request, ray, (None, limits.get("memory_limit"), limits.get("spill"))
            )
    assert len(pool.results("own")) >= 3
    assert_sorted(visible(tmp_path / "out", "windows"), visible(tmp_path / "out", "late"))
