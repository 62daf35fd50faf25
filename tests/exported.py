"""Columns of nested, dictionary and view types, as Polars, pandas and DuckDB export them.

Each library really builds its columns here, so the tests meet the layouts of the versions that are installed. Every
seed has categories of its own, and a hundred of them: the dictionaries of two seeds do not fit one 8-bit index.
"""

import random
from contextlib import suppress
from functools import cache, lru_cache

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
from hypothesis import strategies as st

from engine._arrow.layouts import laid_out, plain_type, takeable_type
from engine._arrow.types import logical_type, mapped_types

POOL = 120
"""The number of different rows that a seed has."""
_POLARS = {
    "polars text": pl.col("word"),
    "polars binary": pl.col("word").cast(pl.Binary),
    "polars categorical": pl.col("word").cast(pl.Categorical),
    "polars list": pl.col("words"),
    "polars list of categoricals": pl.col("words").cast(pl.List(pl.Categorical)),
    "polars array": pl.col("pair").cast(pl.Array(pl.String, 2)),
    "polars struct": pl.struct("word", "words", kind=pl.col("word").cast(pl.Categorical)).shift(9),
    "polars list of structs": pl.col("entries"),
}
_DUCKDB = {
    "duckdb enum": "word::kind",
    "duckdb list": "words",
    "duckdb list of lists": "[words, NULL, [word]]",
    "duckdb array": "array_value(word, 'x')",
    "duckdb struct": "CASE WHEN n > 1 THEN {'kind': word::kind, 'kinds': words::kind[], 'n': n} END",
    "duckdb map": "CASE WHEN word IS NOT NULL THEN MAP {word: words, 'k': []} END",
    "duckdb uuid": "md5(word)::UUID",
    "duckdb json": "to_json(words)",
    "duckdb union": "CASE WHEN n > 4 THEN n::UNION(n BIGINT, w VARCHAR) ELSE word::UNION(n BIGINT, w VARCHAR) END",
}
_SETTINGS = {
    "": (),
    " as views": ("arrow_output_version = '1.4'", "produce_arrow_string_view = true", "arrow_output_list_view = true"),
    " as extensions": ("arrow_lossless_conversion = true",),
}
_PANDAS = ("pandas categorical", "pandas list", "pandas struct of categoricals", "pandas list of categoricals")
KINDS = (*_POLARS, *_PANDAS, *_DUCKDB, *(f"{name} as views" for name in _DUCKDB))
KINDS += ("duckdb uuid as extensions", "duckdb json as extensions", "runs of lists")
WRITABLE = tuple(kind for kind in KINDS if "union" not in kind)
"""Parquet has no unions."""
kinds, writable_kinds = st.sampled_from(KINDS), st.sampled_from(WRITABLE)


def _words(seed):
    return [f"{seed}-{n}" + " is too long to lie in its view" * (n % 2) for n in range(100)]


@cache
def _values(seed):
    rng, known = random.Random(seed), _words(seed)
    word = rng.sample([*known, *[None] * (POOL - len(known))], POOL)
    words = [None if rng.random() < 0.15 else rng.sample(word, rng.randrange(4)) for _ in word]
    return pa.table(
        {
            "n": [rng.randrange(9) for _ in word],
            "word": word,
            "words": words,
            "pair": [rng.sample(word, 2) for _ in word],
            "entries": [each and [{"word": item, "n": 1} for item in each] for each in words],
        }
    )


def _from_pandas(kind, rows):
    if kind == "pandas list":
        return pa.Table.from_pandas(rows.select(["words"]).to_pandas())["words"].chunk(0)
    coded = pa.Table.from_pandas(pd.DataFrame({"word": pd.Categorical(rows["word"].to_pylist())}))["word"].chunk(0)
    if kind == "pandas categorical":
        return coded
    # pandas holds nested columns as Arrow arrays, and exports them unchanged.
    if kind == "pandas struct of categoricals":
        return pa.StructArray.from_arrays([coded], ["kind"], mask=pa.array([n % 11 == 0 for n in range(POOL)]))
    return pa.ListArray.from_arrays([n - n % 3 for n in range(POOL + 1)], coded)


@cache
def _from_duckdb(seed, settings):
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute(f"CREATE TYPE kind AS ENUM {tuple(_words(seed))}")
        for setting in settings:
            with suppress(duckdb.CatalogException):  # Older versions lack some.
                connection.execute(f"SET {setting}")
        columns = ", ".join(f'{sql} AS "{name}"' for name, sql in _DUCKDB.items())
        return pa.table(connection.from_arrow(_values(seed)).project(columns))


@lru_cache(maxsize=512)
def pool(kind, seed=0):
    """An array of `POOL` rows."""
    rows = _values(seed)
    if kind in _POLARS:
        frame = pl.from_arrow(rows).select(_POLARS[kind]).rechunk()
        return frame.to_arrow(compat_level=pl.CompatLevel.newest()).column(0).chunk(0)
    if kind in _PANDAS:
        return _from_pandas(kind, rows)
    if kind == "runs of lists":
        return pa.RunEndEncodedArray.from_arrays(range(2, POOL + 1, 2), rows["words"].chunk(0)[: POOL // 2])
    name = kind.partition(" as ")[0]
    return _from_duckdb(seed, _SETTINGS[kind.removeprefix(name)])[name].chunk(0)


def exported(kind, rows, seed=0):
    """A column of so many rows. Each chunk is a slice of a pool, and has other dictionaries than the one before."""
    chunks, rng = [pool(kind, seed % 3)[:0]], random.Random(seed)
    while rows:
        count = min(rows, POOL)
        chunks.append(pool(kind, (seed + len(chunks)) % 3).slice(rng.randint(0, POOL - count), count))
        rows -= count
    return pa.chunked_array(chunks[1:] or chunks)


def for_parquet(table):
    """The table in layouts that pyarrow writes to Parquet. Dictionaries of text stay inside structs and lists."""

    def written(type):
        if pa.types.is_dictionary(type):
            return pa.dictionary(type.index_type, plain_type(type.value_type))
        return type

    columns = []
    for column in table.columns:
        type = (
            mapped_types(takeable_type(column.type), written) if column.type.num_fields else logical_type(column.type)
        )
        columns.append(pa.chunked_array([laid_out(chunk, type) for chunk in column.chunks], type))
    return pa.table(columns, table.column_names)


def values_of(column):
    """`to_pylist` of a copy, because pyarrow 21 misreads a slice of a sparse union."""
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    return [value for chunk in chunks for value in pa.concat_arrays([chunk]).to_pylist()]
