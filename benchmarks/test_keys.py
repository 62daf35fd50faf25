"""A key of two columns against the fastest peer, and a watermark for each key against the plain job."""

import polars as pl
import pytest

from benchmarks import peers, scores
from benchmarks.workloads import JOBS
from engine import Job

SQL = """select campaign, part, epoch_ms(ts::timestamp) // 10000 * 10000 w, count(*) n, sum(amount) total
    from log group by all"""


@pytest.mark.parametrize("place", ["memory", "parquet"])
def test_a_key_of_two_columns(benchmark, request, reference_log, peer_threads, place):
    keys = ["campaign", "part"]
    log, job = reference_log.select(["ts", *keys, "amount"]), Job(**JOBS["few-keys"] | {"key": keys})
    source = log if place == "memory" else request.getfixturevalue("reference_file")

    def query(frame):
        return frame.group_by(*keys, pl.col("ts").dt.truncate("10s")).agg(pl.len(), pl.col("amount").sum())

    rivals = peers.contenders(None, SQL, source, peer_threads, query)
    ours, times = scores.race(benchmark, lambda: job.run(source, threads=peer_threads), rivals)
    peers.assert_right(job, log, SQL, source, peer_threads)
    scores.record(f"two-columns-{peer_threads}", source=place, **peers.speeds(len(log), ours, times))


@pytest.mark.parametrize("name", ["few-keys", "sliding", "many-keys", "session"])
def test_a_watermark_for_each_key(benchmark, reference_log, peer_threads, name):
    """With a bound that no row exceeds, the two jobs must give the same windows."""
    plain = Job(**JOBS[name])
    by_key = plain.replace(watermark_per="key", max_hold="2m")
    references = {"plain": lambda: plain.run(reference_log, threads=peer_threads)}
    ours, theirs = scores.race(benchmark, lambda: by_key.run(reference_log, threads=peer_threads), references)

    sample = reference_log[:1_000_000]
    times = pl.from_arrow(sample["ts"]).cast(pl.Int64)
    bound = f"bounded({(times.cum_max() - times).max() + 1}ms)"
    expected = pl.from_arrow(plain.replace(watermark=bound).run(sample).windows)
    expected = expected.with_columns(w=pl.col("window_start").dt.epoch("ms")).to_arrow()
    peers.assert_same_answer(by_key.replace(watermark=bound), sample, expected, peer_threads)
    scores.record(f"by-key-{peer_threads}", workload=name, seconds=ours, share_of_plain_speed=theirs["plain"] / ours)
