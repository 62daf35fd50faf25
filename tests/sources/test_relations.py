"""Several DuckDB relations of one connection, which can have only one open result, are each read whole."""

import random
from contextlib import suppress

import duckdb
import pytest

from engine import InputError, Job, Join, Side

ROWS = 2_100_000
"""DuckDB streams a million rows at a time."""
SIDE = Side(time="ts", time_unit="s", key="id", watermark="monotonic()")
JOB = Job(time="ts", time_unit="s", window="tumbling(1d)", watermark="monotonic()", aggregates={"total": "sum(ts)"})


@pytest.fixture
def connection():
    with duckdb.connect(config={"threads": 1}) as connection:
        yield connection


def counting(connection, rows=ROWS, step=1):
    return connection.sql(f"SELECT i * {step} AS ts, i % 2 AS id FROM range({rows}) t(i)")


def total(results):
    return sum(sum(each.windows["total"].to_pylist()) for each in results)


@pytest.mark.parametrize("threads", [1, 2])
def test_two_relations_are_joined(connection, threads):
    joined = Join(SIDE, SIDE, "asof()").run(counting(connection), counting(connection, 2, 0), threads=threads).joined
    assert len(joined) == ROWS
    assert connection.sql("SELECT 1").fetchall() == [(1,)]


def test_a_relation_is_joined_with_itself(connection):
    both = counting(connection)
    assert Join(SIDE, SIDE, "interval(0s, 0s)").run(both, both).stats.emitted == ROWS


def test_a_lookup_table_shares_the_connection_of_the_log(connection):
    table = connection.sql("SELECT i AS id, 10 * i AS rate FROM range(2) t(i)")
    job = JOB.replace(lookup={"id": table}, aggregates={"total": "sum(id.rate)"})
    assert [total([job.run(counting(connection))]) for _ in range(2)] == [5 * ROWS] * 2


@pytest.mark.parametrize("seed", range(3))
def test_runs_that_take_turns_each_get_every_row(connection, seed):
    rng, waiting, running, results = random.Random(seed), [0, 1, 2], {}, [[], [], []]
    while waiting or running:
        if waiting and (not running or rng.random() < 0.2):
            number = waiting.pop()
            running[number] = JOB.replay(counting(connection, ROWS + number))
        number = rng.choice(list(running))
        if (result := next(running[number], None)) is None:
            del running[number]
        else:
            results[number].append(result)
    assert list(map(total, results)) == [(ROWS + n) * (ROWS + n - 1) // 2 for n in range(3)]


def test_a_query_of_the_callers_own_loses_no_rows(connection):
    results = []
    for result in JOB.replay(counting(connection)):
        results.append(result)
        with suppress(duckdb.Error):
            connection.sql("SELECT 1").fetchall()
    assert total(results) == ROWS * (ROWS - 1) // 2


def test_a_query_that_fails_midway_is_an_error(connection):
    failing = connection.sql(f"SELECT if(i < {ROWS - 1}, i, error('no more')) AS ts, 1 AS id FROM range({ROWS}) t(i)")
    with pytest.raises(InputError, match=r"left side.*no more"):
        Join(SIDE, SIDE, "asof()").run(failing, counting(connection, 2))
