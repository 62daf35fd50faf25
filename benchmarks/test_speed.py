"""The five workloads against the fastest of the peers, from memory and from Parquet."""

import pytest

from benchmarks import peers, scores
from benchmarks.floors import reading_alone
from benchmarks.workloads import JOBS, SQL
from engine import Job


def columns_of(name):
    options = JOBS[name]
    return ["ts", options["key"], "amount", *(options[each] for each in ("arrival", "partition") if each in options)]


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("place", ["memory", "parquet"])
def test_workload(benchmark, request, reference_log, peer_threads, place, name):
    log = reference_log.select(columns_of(name))
    source = log if place == "memory" else request.getfixturevalue("reference_file")
    job, rivals = Job(**JOBS[name]), peers.contenders(name, SQL[name], source, peer_threads)
    references = {} if place == "memory" else {"reading": reading_alone([source], log.column_names, peer_threads)}

    ours, times = scores.race(benchmark, lambda: job.run(source, threads=peer_threads), rivals, references)
    peers.assert_right(job, log, SQL[name], source, peer_threads)

    reading = {"over_reading": ours / times["reading"]} if references else {}
    scores.record(
        f"speed-{peer_threads}", source=place, workload=name, **peers.speeds(len(log), ours, times), **reading
    )
