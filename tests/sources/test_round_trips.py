"""A table gives the same answer through each library's writer, in each format."""

from datetime import datetime, timedelta

import duckdb
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Job
from tests.effort import examples

TIMES = st.integers(0, 10**7).map(lambda millis: datetime(2025, 3, 30) + timedelta(milliseconds=millis))
ROW = st.fixed_dictionaries(
    {
        "ts": TIMES,
        "end": TIMES,
        "key": st.none() | st.text("ab,;\"'\\\n\té7 ", max_size=4).map("k{}z".format),
        "whole": st.none() | st.integers(-(2**40), 2**40),
        "real": st.none() | st.integers(-(10**6), 10**6).map(lambda number: number / 8),
        "flag": st.booleans(),
    }
)
JOB = Job(
    time="ts",
    time_zone="UTC",
    key="key",
    window="tumbling(1h)",
    columns={"took": "end - ts"},
    where="flag or whole > 0",
    aggregates={
        name: name
        for name in (
            "count()",
            "sum(whole)",
            "max(whole)",
            "min(real)",
            "sum(real)",
            "sum(took)",
            "max(end)",
            "min(ts)",
        )
    },
)


def by_duckdb(options):
    def write(table, path):
        with duckdb.connect() as connection:
            connection.execute("set TimeZone = 'UTC'").from_arrow(table).query(
                "rows", f"copy rows to '{path}' {options}"
            )

    return write


def by_pandas(method, **options):
    return lambda table, path: getattr(table.to_pandas(), method)(path, **options)


def by_polars(method, **options):
    return lambda table, path: getattr(pl.from_arrow(table), method)(path, **options)


WRITERS = {
    "pandas.csv": by_pandas("to_csv"),
    "pandas.tsv": by_pandas("to_csv", sep="\t", index=False),
    "pandas-comma.csv": by_pandas("to_csv", sep=";", decimal=",", index=False, float_format="%.4f"),
    "pandas.json": by_pandas("to_json", orient="records", date_format="iso", indent=1),
    "pandas.jsonl": by_pandas("to_json", orient="records", date_format="iso", lines=True),
    "pandas.parquet": by_pandas("to_parquet"),
    "pandas.feather": by_pandas("to_feather"),
    "polars.csv": by_polars("write_csv"),
    "polars.json": by_polars("write_json"),
    "polars.jsonl": by_polars("write_ndjson"),
    "polars.parquet": by_polars("write_parquet"),
    "polars.arrow": by_polars("write_ipc"),
    "duckdb.csv": by_duckdb(""),
    "duckdb.tsv.gz": by_duckdb("(format csv, delimiter '\t', compression gzip)"),
    "duckdb.json": by_duckdb("(format json, array true)"),
    "duckdb.jsonl": by_duckdb("(format json)"),
    "duckdb.parquet": by_duckdb(""),
}


def answers(source):
    windows = JOB.run(source, threads=1).windows
    times = (name for name in windows.column_names if pa.types.is_timestamp(windows[name].type))
    for name in list(times):
        windows = windows.drop_columns(name).append_column(name, windows[name].cast(pa.timestamp("us")))
    return {(row["key"], row["window_start"]): row for row in windows.to_pylist()}


@pytest.mark.parametrize("name", WRITERS)
@examples(6)
@given(rows=st.lists(ROW, min_size=1, max_size=12), zone=st.sampled_from([None, "UTC"]))
def test_the_answer_survives(tmp_path_factory, name, rows, zone):
    times = pa.timestamp("us", zone)
    schema = {
        "ts": times,
        "end": times,
        "key": pa.string(),
        "whole": pa.int64(),
        "real": pa.float64(),
        "flag": pa.bool_(),
    }
    table, path = pa.Table.from_pylist(rows, pa.schema(schema)), tmp_path_factory.mktemp("trip") / name
    WRITERS[name](table, path)
    assert answers(path) == answers(table)
