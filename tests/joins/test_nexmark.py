import duckdb
import pytest

from benchmarks.nexmark.generator import make_tables
from benchmarks.nexmark.queries import QUERIES, assert_same_rows


@pytest.fixture(scope="module")
def tables():
    return make_tables(250_000)


@pytest.mark.parametrize("name", QUERIES)
def test_the_answer_is_that_of_duckdb(tables, name):
    with duckdb.connect() as connection:
        for each in tables.items():
            connection.register(*each)
        assert_same_rows(QUERIES[name].run(tables, threads=2), connection.sql(QUERIES[name].sql).to_arrow_table())
