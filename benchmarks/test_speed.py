"""The five workloads against the faster of Polars and DuckDB, from memory and from Parquet."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks import peers, scores
from benchmarks.workloads import JOBS, SQL
from engine import Job

PROMISED_ROWS_A_SECOND = 500_000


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
    if not isinstance(source, pa.Table):
        rivals["decoding"] = lambda: decode(source, log.column_names, peer_threads)

    ours, times = scores.race(benchmark, lambda: job.run(source, threads=peer_threads), rivals)
    peers.assert_right(job, log, SQL[name], source, peer_threads)

    decoding, millions = times.pop("decoding", None), len(log) / 1e6
    scores.record(
        f"speed-{peer_threads}",
        source=place,
        workload=name,
        Floodmark=millions / ours,
        Polars=millions / min(times["Polars"], times["Polars streaming"]),
        DuckDB=millions / times["DuckDB"],
        ratio=min(times.values()) / ours,
        over_floor=len(log) / ours / PROMISED_ROWS_A_SECOND,
        **({} if decoding is None else {"decoding_share": decoding / ours}),
    )
