"""Combining a batch before its turn gives what the plain path and the model give."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from engine import Job
from engine._exec.combining import Combining
from engine._exec.executor import Executor
from tests.compare import assert_same_output, counts_of, output_of, rows_of
from tests.interleavings import interleaved
from tests.model import Model
from tests.pools import InProcess, save_in_parts
from tests.ray.test_ray_path import assert_as_local

AGGREGATES = {
    "n": "count()",
    "some": "count(amount)",
    "total": "sum(amount)",
    "exact": "sum(serial)",
    "low": "min(amount)",
    "spread": "variance(amount)",
    "first": "first(serial)",
    "last": "last(serial)",
}
BATCH = 6000


@pytest.fixture
def outcomes(monkeypatch):
    """Let short batches be combined, and count how often the scan ahead was right and wrong."""
    found, confirm = Counter(), Combining.confirm

    def counting(*arguments):
        found[is_right := confirm(*arguments)] += 1
        return is_right

    monkeypatch.setattr(Combining, "confirm", counting)
    monkeypatch.setattr("engine._exec.combining.LEAST_ROWS", 1000)
    monkeypatch.setattr("engine._exec.combining.LEAST_HEAD", 300)
    monkeypatch.setattr("engine._exec.combining._BATCHES_TO_REST", 0)
    monkeypatch.setattr("engine._run.codebooks.LEAST_ROWS", 1000)
    return found


def random_log(rng, rows, *, is_tame=False):
    """Return 50 rows for each second, whose times tie often. A few are far behind, and a partition falls silent.

    Unless the log `is_tame`, it may have times far ahead, and a dictionary that gives one key two codes.
    """
    numbers = np.random.default_rng(rng.getrandbits(32))
    arrivals = rng.choice([-100_000, 1_700_000_000_000]) + np.arange(rows) * 20
    times = (arrivals - numbers.lognormal(6, rng.choice([0.5, 1.8]), rows).astype(np.int64)) // 500 * 500
    times[numbers.integers(rows, size=2)] += 0 if is_tame else rng.choice([0, 0, 15_000, 400_000])
    parts = numbers.integers(0, 4, rows)
    parts[rows // 3 : rows // 2] %= 3
    parts[-rows // 5 :: 7] = rng.choice([0, 9])
    names = pa.array(
        ["a", "b", None, "a key that is longer than a cell", "c" if is_tame or rng.random() < 0.8 else "a"]
    )
    codes = pa.array(numbers.integers(0, len(names), rows), pa.int32())
    amounts = pa.array(
        numbers.integers(0, 99, rows) / 4, mask=(numbers.random(rows) < 0.2) & (arrivals % 400_000 > 2e5)
    )
    columns = {
        "ts": pa.array(times, pa.timestamp("ms")),
        "arrival": pa.array(arrivals, pa.timestamp("ms")),
        "name": rng.choice([names.take(codes), pa.DictionaryArray.from_arrays(codes, names)]),
        "part": parts,
        "amount": amounts,
        "serial": np.arange(rows),
    }
    return pa.Table.from_batches(pa.table(columns).to_batches(BATCH))


def random_job(rng):
    options = {
        "key": rng.choice(["name", "name", ["name", "part"], "part"]),
        "window": rng.choice(["tumbling(1m)", "tumbling(100s, offset=7s)", "sliding(16m, 2m)", "cumulative(6m, 90s)"]),
        "watermark": rng.choice(["bounded(2s)", "bounded(2s)", "bounded(20s)", "monotonic()", "never()"]),
        "emit": rng.choice(["final", "final", "updates", "changelog"]),
        "allowed_lateness": rng.choice(["0s", "0s", "10s"]),
        "watermark_interval": rng.choice([None, None, None, "3s"]),
        "where": rng.choice([None, None, "serial % 9 > 0"]),
    }
    if rng.random() < 0.5:
        options["arrival"] = "arrival"
        options["watermark"] = rng.choice([options["watermark"]] * 3 + ["behind_clock(4s)"])
    if rng.random() < 0.5:
        options |= {"partition": "part", "idle_after": rng.choice([None, "5s"])}
        options |= {"max_hold": rng.choice([None, "30s"]), "known_partitions": rng.choice([None, [0, 1, 2, 3]])}
    return Job(time="ts", aggregates=AGGREGATES, **options)


def replayed(job, log, threads):
    """Return the output, and the stats after each batch but for those that may depend on the way."""
    results = list(job.replay(log, threads=threads))
    stats = {each.stats.rows: replace(each.stats, state_bytes=0, held_by=None, emitted=0) for each in results[:-1]}
    return output_of(*results), [each for rows, each in stats.items() if rows < len(log)], results[-1].stats


def test_combined_batches_give_what_plain_ones_give(outcomes, monkeypatch):
    for seed in range(48):
        rng = random.Random(seed)
        job, log, threads = random_job(rng), random_log(rng, 8 * BATCH), rng.choice([1, 2, 3])
        with monkeypatch.context() as patch:
            patch.setattr(Combining, "of", lambda *_: None)
            expected, expected_stats, expected_last = replayed(job, log, 1)
        monkeypatch.setattr("engine._exec.combining.LEAST_HEAD", rng.choice([1, 5, 300]))
        with monkeypatch.context() as patch, interleaved(seed):
            patch.setattr("engine._graph.node.SPLIT_AT_GROUPS", rng.choice([3, 10**6]))
            patch.setattr("engine._graph.contract.OUTPUT_BYTES", rng.choice([2000, 1 << 22]))
            actual, _, last = replayed(job, log, threads)
        assert_same_output(job, actual, expected)
        assert counts_of(last) == counts_of(expected_last)
        with interleaved(seed):
            assert replayed(job, log, threads)[1] == expected_stats
    assert outcomes[True] > 150
    assert outcomes[False] > 15


@pytest.mark.parametrize("seed", range(3))
def test_combined_batches_give_what_the_model_gives(outcomes, seed):
    rng = random.Random(seed)
    job = random_job(rng).replace(watermark="bounded(2s)", window="tumbling(1m)", idle_after="5s", partition="part")
    job = job.replace(aggregates={name: AGGREGATES[name] for name in ("n", "total", "last")})
    log, model = random_log(rng, 2 * BATCH, is_tame=True), Model(job, zone="UTC", tick=10**6)
    log = log.set_column(3, "part", pa.array(np.arange(len(log)) % 3))
    result = job.run(log, threads=1)
    assert_same_output(job, output_of(result), model.run(rows_of(log)))
    assert counts_of(result.stats) == model.counts
    assert outcomes[True]


def test_a_scan_ahead_leaves_the_state_of_a_plain_scan(outcomes, monkeypatch):
    """A checkpoint holds the partitions' rows and clocks, which no result shows."""
    dumps, close = [], Executor.close
    monkeypatch.setattr(Executor, "close", lambda self: (dumps.append(self.logs[0].time.dump()), close(self)))
    rng = random.Random(1)
    log = random_log(rng, 30 * BATCH, is_tame=True)
    job = Job(time="ts", key="name", window="tumbling(5m)", watermark="bounded(2s)", partition="part", idle_after="5s")
    with interleaved(1):
        job.run(log, threads=3)
    monkeypatch.setattr(Combining, "of", lambda *_: None)
    job.run(log, threads=1)
    assert outcomes[True]
    assert dumps[0] == dumps[1]


@pytest.mark.parametrize("seed", range(8))
def test_the_workers_of_ray_combine_with_the_same_kernel(outcomes, monkeypatch, tmp_path, seed):
    combined, after_scan = [], Combining.after_scan

    def noting(*arguments):
        combined.append(after_scan(*arguments))
        return combined[-1]

    monkeypatch.setattr(Combining, "after_scan", noting)
    monkeypatch.setattr("engine._ray.combine.TRIAL_ROWS", BATCH)
    rng = random.Random(seed)
    job = random_job(rng).replace(key="part", partition=None, known_partitions=None, idle_after=None, max_hold=None)
    log = save_in_parts(
        random_log(rng, 4 * BATCH, is_tame=True).drop_columns("name"), tmp_path / "log", range(BATCH, 4 * BATCH, BATCH)
    )
    assert_as_local(
        job.replace(watermark="bounded(2s)", window="sliding(15m, 5m)"), log, tmp_path, InProcess(2), 2 * BATCH
    )
    assert any(combined)


def test_combined_rows_use_few_shards_until_the_keys_become_many(outcomes, monkeypatch):
    monkeypatch.setattr("engine._graph.node.SPLIT_AT_GROUPS", 3)
    shards, rebalance = [], Executor.rebalance
    monkeypatch.setattr(Executor, "rebalance", lambda self: (rebalance(self), shards.append(self.branches)))
    numbers = np.arange(12 * BATCH)
    keys = np.where(numbers < 4 * BATCH, numbers % 5, numbers)
    log = pa.Table.from_batches(pa.table({"ts": numbers, "k": keys}).to_batches(BATCH))
    with interleaved(0):
        result = Job(time="ts", time_unit="ms", key="k", window="tumbling(1h)").run(log, threads=6)
    assert shards == [4, 6]
    assert sorted(result.windows["count"].to_pylist()) == sorted(np.unique(keys, return_counts=True)[1])
