"""Nexmark from memory, beside Polars and DuckDB and, where it is installed, Flink SQL. Every answer is checked."""

from functools import partial
from statistics import geometric_mean

import duckdb
import pytest

from benchmarks import scores
from benchmarks.nexmark.generator import make_tables
from benchmarks.nexmark.in_flink import run_in_flink
from benchmarks.nexmark.in_polars import polars_queries
from benchmarks.nexmark.queries import QUERIES, assert_same_rows
from engine import Flow

FLINK_EVENTS, FLINK_ROUNDS = 1_000_000, 2


@pytest.fixture(scope="module")
def events(request):
    return request.config.getoption("--rows")


@pytest.fixture(scope="module")
def tables(events):
    return make_tables(events)


@pytest.fixture(scope="module")
def ratios(peer_threads):
    """Collects each query's ratio to the fastest peer, and adds their geometric mean to the table."""
    found = []
    yield found
    if found:
        scores.record(f"nexmark-{peer_threads}", query=f"geometric mean of {len(found)}", ratio=geometric_mean(found))


@pytest.mark.parametrize("name", QUERIES)
def test_against_batch_engines(benchmark, tables, events, peer_threads, ratios, name):
    query, plan = QUERIES[name], polars_queries(tables)[name]
    connection = duckdb.connect(config={"threads": peer_threads})
    for each in tables.items():
        connection.register(*each)
    expected = connection.sql(query.sql).to_arrow_table()
    assert_same_rows(query.run(tables, peer_threads), expected)
    assert_same_rows(plan.collect(), expected)
    rivals = {
        "Polars": partial(plan.collect, engine="in-memory"),
        "Polars streaming": partial(plan.collect, engine="streaming"),
        "DuckDB": lambda: connection.sql(query.sql).to_arrow_table(),
    }
    ours, times = scores.race(benchmark, partial(query.run, tables, peer_threads), rivals)
    best = {"Floodmark": ours, "Polars": min(times["Polars"], times["Polars streaming"]), "DuckDB": times["DuckDB"]}
    speeds = {each: events / 1e6 / seconds for each, seconds in best.items()}
    ratio = min(times.values()) / ours
    if isinstance(query.job, Flow):
        scores.record(f"nexmark-flows-{peer_threads}", query=name, **speeds, ratio=ratio)
    else:
        ratios.append(ratio)
        scores.record(f"nexmark-{peer_threads}", query=name, **speeds, ratio=ratio)


def test_against_flink(flink_jars, tmp_path):
    """Floodmark has one thread. Flink has one for each source and each keyed step, at parallelism 1."""
    (version, classpath, classes), tables = flink_jars, make_tables(FLINK_EVENTS)
    for name, (answer, theirs) in run_in_flink(classpath, classes, tables, tmp_path, FLINK_ROUNDS).items():
        run = partial(QUERIES[name].run, tables, 1)
        assert_same_rows(run(), answer)
        ours = min(scores.seconds(run) for _ in range(FLINK_ROUNDS))
        speeds = {"Floodmark": FLINK_EVENTS / 1e6 / ours, f"Flink {version}": FLINK_EVENTS / 1e6 / theirs}
        scores.record("nexmark-flink", query=name, **speeds, ratio=theirs / ours)
