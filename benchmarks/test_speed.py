"""The five workloads against the fastest of the peers, from memory and from Parquet."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest

from benchmarks import peers, scores
from benchmarks.workloads import JOBS, SQL
from engine import Job


def columns_of(name):
    options = JOBS[name]
    return ["ts", options["key"], "amount", *(options[each] for each in ("arrival", "partition") if each in options)]


def decode(path, columns, threads):
    """The limit for any reader that uses pyarrow: the same columns, with dictionaries kept, and nothing done."""

    def read(group):
        file = pq.ParquetFile(path, read_dictionary=["campaign", "page"], buffer_size=1 << 16, pre_buffer=False)
        for _ in file.iter_batches(1 << 17, [group], columns, use_threads=False):
            pass

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(pq.read_metadata(path).num_row_groups)))


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("place", ["memory", "parquet"])
def test_workload(benchmark, request, reference_log, peer_threads, place, name):
    log = reference_log.select(columns_of(name))
    source = log if place == "memory" else request.getfixturevalue("reference_file")
    job, rivals = Job(**JOBS[name]), peers.contenders(name, SQL[name], source, peer_threads)
    references = {} if place == "memory" else {"decoding": lambda: decode(source, log.column_names, peer_threads)}

    ours, times = scores.race(benchmark, lambda: job.run(source, threads=peer_threads), rivals, references)
    peers.assert_right(job, log, SQL[name], source, peer_threads)

    decoding = {"decoding_share": times["decoding"] / ours} if references else {}
    scores.record(
        f"speed-{peer_threads}", source=place, workload=name, **peers.speeds(len(log), ours, times), **decoding
    )
