"""Awkward logs: against the fastest peer, and against the same log at a tenth of the length."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from benchmarks import peers, scores
from benchmarks.workloads import JOBS, make_log
from engine import Job


def with_key(log, key):
    return log.select(["ts", "amount"]).append_column("key", key if hasattr(key, "type") else pa.array(key))


def plain(log):
    return with_key(log, log["campaign"])


def heavily_late(log):
    delays = np.random.default_rng(1).integers(0, 60_000, len(log))
    return plain(log).set_column(0, "ts", pc.subtract(log["arrival"], pa.array(delays, pa.duration("ms"))))


LOGS = {
    "sorted": lambda log: plain(log).sort_by("ts"),
    "reversed": lambda log: plain(log).sort_by([("ts", "descending")]),
    "reversed, never()": lambda log: plain(log).sort_by([("ts", "descending")]),
    "heavily late": heavily_late,
    "heavily late, never()": heavily_late,
    "one hot key": lambda log: with_key(log, np.where(log["amount"].to_numpy() < 495, 7, log["user"])),
    "all keys distinct": lambda log: with_key(log, np.arange(len(log))),
    "multiples of 2^32": lambda log: with_key(log, log["user"].to_numpy() % 10_000 << 32),
    "long common prefix": lambda log: with_key(
        log, pc.binary_join_element_wise("https://" + "x" * 80, log["page"], "/")
    ),
    "two columns": lambda log: plain(log).append_column("part", log["part"]),
}


@pytest.fixture(scope="module")
def logs(reference_log):
    return reference_log, make_log(len(reference_log) // 10)


@pytest.mark.parametrize("name", LOGS)
def test_cliff(benchmark, logs, peer_threads, name):
    log, tenth = (LOGS[name](each).combine_chunks() for each in logs)
    keys = log.column_names[2:]
    job = Job(**JOBS["few-keys"] | {"key": keys} | ({"watermark": "never()"} if "never" in name else {}))
    sql = f"""select {", ".join(keys)}, epoch_ms(ts::timestamp) // 10000 * 10000 w, count(*) n, sum(amount) total
        from log group by all"""

    def query(frame):
        return frame.group_by(*keys, pl.col("ts").dt.truncate("10s")).agg(pl.len(), pl.col("amount").sum())

    rivals = peers.contenders(name, sql, log, peer_threads, query)
    references = {"tenth": lambda: job.run(tenth, threads=peer_threads)}
    ours, times = scores.race(benchmark, lambda: job.run(log, threads=peer_threads), rivals, references)
    peers.assert_right(job, log, sql, log, peer_threads)
    scores.record("cliffs", log=name, **peers.speeds(len(log), ours, times), growth=ours / times["tenth"])
