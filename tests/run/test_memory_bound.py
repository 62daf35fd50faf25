"""One batch, or one step of the watermark, cannot take the state far past the memory limit."""

from datetime import datetime
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import Job, StateError
from engine._arrow.weights import varying_bytes
from engine._exec.shard import Shard
from engine._graph.contract import OUTPUT_BYTES
from engine._run.log import Log
from engine._run.resources import Resources
from engine._sources.contract import BATCH_BYTES
from tests.compare import assert_same_output, counts_of, output_of
from tests.multiplying import JOBS, KEPT, log_of, long_lookups, long_match, one_step
from tests.pools import InProcess, standing_in
from tests.spilling import spilling

LIMIT, LEAST_ROOM = 1 << 20, 1 << 15
BOUND = 3 * LIMIT
"""The limit, the headroom of half as much, and a pool that has just doubled."""
STATEFUL = {
    "sliding join": 50,
    "many keys kept for late rows": 50,
    "many windows kept for late rows": 100,
    "a watermark for each key": 100,
    "early firings": 50,
    "100 sums": 70,
}


@pytest.fixture
def sizes(monkeypatch):
    """Gives the bytes of a shard after each of its outputs."""
    seen, apply = [], Shard.apply

    def watched(shard, *arguments):
        try:
            return apply(shard, *arguments)
        finally:
            seen.append(shard.size.state_bytes)

    monkeypatch.setattr(Shard, "apply", watched)
    monkeypatch.setattr("engine._graph.contract.OUTPUT_BYTES", 1 << 17)
    return seen


def in_order(result):
    table = result.joined if hasattr(result, "joined") else result.windows
    return table.sort_by([(name, "ascending") for name in table.column_names if name != "_firing"][:5])


@pytest.mark.parametrize("name", STATEFUL)
def test_state_goes_to_disk_before_it_is_multiplied(name, sizes):
    job, *logs = JOBS[name](STATEFUL[name])
    expected = in_order(job.run(*logs, threads=1))
    assert max(sizes) > 2 * BOUND
    sizes.clear()
    with spilling(LEAST_ROOM, LIMIT) as spill, mock.patch("engine._exec.disk.buckets._SPLIT_INTO", 4):
        assert in_order(job.run(*logs, threads=2, **spill)).equals(expected)
    assert max(sizes) < BOUND


@pytest.mark.parametrize(
    ("name", "ray"), [*((name, None) for name in STATEFUL), ("sliding join", "local"), ("early firings", "local")]
)
def test_without_spill_the_error_comes_early(name, ray, sizes, tmp_path):
    job, *logs = JOBS[name](STATEFUL[name])
    paths = [tmp_path / f"{number}.parquet" for number in range(len(logs))]
    for log, path in zip(logs, paths, strict=True):
        pq.write_table(log, path)
    with (
        mock.patch("engine._run.scratch.Scratch.LEAST_ROOM", LEAST_ROOM),
        standing_in(InProcess(1), 1 << 20),
        pytest.raises(StateError, match="past the memory_limit"),
    ):
        job.write(*paths, tmp_path / "out", threads=1, memory_limit=LIMIT, ray=ray)
    assert max(sizes) < BOUND


def test_a_later_stage_is_bounded_too(sizes):
    job, log = one_step(6000, 1, window="tumbling(1s)")
    job = job.then(key="id", window="tumbling(1d)", aggregates={f"n{n}": f"max(count + {n})" for n in range(100)})
    expected = in_order(job.run(log))
    assert max(sizes) > 2 * BOUND
    sizes.clear()
    with spilling(LEAST_ROOM, LIMIT) as spill:
        assert in_order(job.run(log, **spill)).equals(expected)
    assert max(sizes) < BOUND


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("limit", [300_000, 3_000_000])
def test_a_batch_in_pieces_sets_aside_the_same_rows(limit, threads):
    rng, rows = np.random.default_rng(0), 6000
    times = pa.array(np.arange(rows) // 10 - rng.integers(0, 150, rows), pa.timestamp("s"), rng.random(rows) < 0.01)
    log = pa.table({"ts": times, "id": rng.integers(0, 400, rows)})
    options = {"emit": "changelog", "allowed_lateness": "60s", "on_invalid": "reject"}
    job = Job(time="ts", key="id", window="sliding(40s, 10s)", watermark="monotonic()", **options)
    expected = job.run(log)
    with spilling(1000, limit) as spill, mock.patch("engine._graph.node.SPLIT_AT_GROUPS", 1):
        stream = job.start(threads=threads, **spill)
        results = [stream.push(log[:50]), stream.push(log[50:]), stream.finish()]
    assert min(expected.stats.late, expected.stats.rejected) > 0
    assert counts_of(stream.stats) == counts_of(expected.stats)
    assert_same_output(job, output_of(*results), output_of(expected))


def test_few_keys_stay_in_memory_however_many_windows_they_have(tmp_path):
    log = log_of(np.arange(20_000), id=np.arange(20_000) % 3)
    job = Job(time="ts", key="id", window="sliding(1h, 1s)", watermark="monotonic()", **KEPT)
    with mock.patch("engine._exec.backends.Backlog", side_effect=AssertionError):
        assert job.run(log, memory_limit="20MB", spill=tmp_path).stats.emitted > 60_000


@pytest.mark.parametrize("columns", [{}, {"loud": "upper(k.d)"}])
def test_rows_are_prepared_by_the_bytes_that_they_gain(columns):
    job, table = long_lookups(10)
    job = job.replace(columns=columns, aggregates={"last": f"max({next(iter(columns), 'k.d')})"})
    log = Log(job, table, Resources(memory_limit=LIMIT))
    rows = [prepared.batch.rows for part in log.parts(log.plan, log.pieces()) for prepared in part]
    assert sum(rows) == len(table)
    assert max(*rows, log._planning_rows) * 5000 <= 2 * BATCH_BYTES


def test_hindsight_holds_few_wide_batches():
    job, table = long_lookups(5)
    job = job.replace(watermark="hindsight()", columns={"loud": "upper(k.d)"}, aggregates={"last": "max(loud)"})
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in job.replay(table, threads=1, memory_limit=LIMIT)]
    assert max(held) < 5000 * len(table) / 4


@pytest.mark.parametrize(
    ("long", "short"),
    [("x" * 4000, "x"), ([7] * 500, []), ({"a": ["x" * 4000]}, {"a": None})],
    ids=["text", "list", "nested"],
)
def test_a_long_match_comes_in_pieces(long, short):
    join, *logs = long_match(6, long, short)
    parts = [each.joined for each in join.replay(*logs)]
    assert sum(map(len, parts)) == len(logs[0])
    assert max(part.nbytes for part in parts) < 5 * OUTPUT_BYTES


@pytest.mark.parametrize(
    ("values", "type", "expected"),
    [
        (["a", None, "ccc"], pa.string_view(), [0, 3]),
        (["a", "bb", "a"], pa.dictionary(pa.int8(), pa.string()), [2, 1]),
        ([["a"], ["bb", "c"], None], pa.list_(pa.string()), [19, 0]),
        ([["a"], ["bb"], ["ccc"]], pa.list_(pa.string(), 1), [10, 11]),
        ([[], [("a", "bb")], []], pa.map_(pa.string(), pa.string()), [11, 0]),
    ],
)
def test_each_value_of_a_slice_is_measured(values, type, expected):
    assert varying_bytes(pa.array(values, type)[1:]).tolist() == expected


def test_a_limit_does_not_change_what_the_first_batch_shows():
    days = ["01/02/2024"] * 3000 + ["13/01/2024"] * 3000
    log = pa.table({"ts": pa.array(range(6000), pa.timestamp("s")), "k": [0] * 6000, "day": days})
    job = Job(
        time="ts",
        window="tumbling(1d)",
        watermark="monotonic",
        lookup={"k": pa.table({"k": [0], "text": ["x" * 10_000]})},
        columns={"loud": "upper(k.text)"},
        aggregates={"latest": "max(day)", "loud": "last(loud)"},
    )
    windows = job.run(log.to_reader(), memory_limit="64MB").windows
    assert windows["latest"].to_pylist() == [datetime(2024, 2, 1)]
