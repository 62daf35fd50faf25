"""The page reader gives what pyarrow gives, and the footer decides which of the two reads a column."""

import decimal
from dataclasses import replace

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import fs

from engine import Files
from engine._sources.contract import Needs
from engine._sources.files.source import FileSource
from engine._sources.listing import list_files
from tests.effort import examples
from tests.footers import BINARY, LIST, edit_footer

INTEGERS = [
    *map(pa.type_for_alias, ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "date32"]),
    *(pa.timestamp("ms"), pa.timestamp("us", "Asia/Tokyo"), pa.timestamp("ns"), pa.duration("us"), pa.time32("ms")),
]
FLOATS = [pa.float32(), pa.float64()]
TEXTS = [pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.dictionary(pa.int32(), pa.string())]
TYPES = st.one_of(*map(st.sampled_from, (INTEGERS, FLOATS, TEXTS, [pa.bool_(), pa.int64(), pa.string()])))


def encodings_of(type):
    if pa.types.is_dictionary(type):
        return ["PLAIN"]
    if type in TEXTS:
        return ["PLAIN", "DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"]
    if type == pa.bool_():
        return ["PLAIN", "RLE"]
    return ["PLAIN", "BYTE_STREAM_SPLIT", *(["DELTA_BINARY_PACKED"] if type in INTEGERS else [])]


def random_column(rng, type, rows, distinct, nulls):
    """Values and nulls come in runs of every length, so that pages have both repeated and packed runs."""

    def in_runs(values):
        return np.repeat(values, rng.choice([1, 1, 1, 2, 9, 70], rows) if rng.random() < 0.5 else 1)[:rows]

    if type in TEXTS:
        lengths = rng.choice([0, 1, 7, 15, 16, 17, 40], distinct)
        entries = pa.array([f"{number:x}é".rjust(length, "k")[:length] for number, length in enumerate(lengths)])
    elif type == pa.bool_():
        entries = pa.array(rng.random(distinct) < 0.5)
    elif type in FLOATS:
        entries = pa.array(rng.normal(size=distinct).astype(f"f{type.byte_width}"))
    else:
        bits = rng.integers(1, 26 if pa.types.is_time(type) else type.bit_width + 1)
        words = rng.integers(0, 2**64, distinct, np.uint64) >> np.uint64(64 - bits)
        entries = pa.array(words.astype(f"u{type.byte_width}")).view(type)
    picks = pa.array(in_runs(rng.integers(0, distinct, rows)), mask=in_runs(rng.random(rows) < nulls))
    return entries.take(picks).dictionary_encode() if pa.types.is_dictionary(type) else entries.take(picks).cast(type)


@st.composite
def tables(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    rows, fields, columns = draw(st.sampled_from([1, 8, 100, 1025, 2500, 6000])), [], []
    for name in "abc":
        type, nulls = draw(TYPES), draw(st.sampled_from([None, 0, 0.02, 0.5, 1]))
        fields.append(pa.field(name, type, nulls is not None))
        columns.append(random_column(rng, type, rows, draw(st.sampled_from([1, 2, 5, 100, 3000])), nulls or 0))
    return pa.table(columns, pa.schema(fields))


def write_with_pyarrow(draw, table, path):
    encodings = {each.name: draw(st.sampled_from(encodings_of(each.type))) for each in table.schema}
    coded = [name for name in encodings if draw(st.booleans())]
    pq.write_table(
        table,
        path,
        draw(st.sampled_from([None, 333, 2048])),
        use_dictionary=coded,
        column_encoding={name: encoding for name, encoding in encodings.items() if name not in coded},
        compression=draw(st.sampled_from(["none", "snappy", "zstd", "gzip", "brotli"])),
        data_page_version=draw(st.sampled_from(["1.0", "2.0"])),
        data_page_size=draw(st.sampled_from([1, 700, None])),
        dictionary_pagesize_limit=draw(st.sampled_from([500, None])),
        write_batch_size=draw(st.sampled_from([37, 1024])),
        write_page_checksum=draw(st.booleans()),
    )


def write_with_polars(draw, table, path):
    pl.from_arrow(table).write_parquet(
        path,
        compression=draw(st.sampled_from(["uncompressed", "snappy", "zstd", "gzip"])),
        row_group_size=draw(st.sampled_from([None, 777])),
        data_page_size=draw(st.sampled_from([None, 500])),
    )


DUCKDB = duckdb.connect(config={"threads": 1})


def write_with_duckdb(draw, table, path):
    codec, version = draw(st.sampled_from(["uncompressed", "snappy", "zstd"])), draw(st.sampled_from(["v1", "v2"]))
    durations = [each.name for each in table.schema if pa.types.is_duration(each.type)]  # DuckDB's become intervals.
    for name in durations:
        table = table.set_column(table.schema.get_field_index(name), name, table[name].cast(pa.int64()))
    DUCKDB.register("log", table)
    options = f"format parquet, compression {codec}, parquet_version {version}, row_group_size 2048"
    DUCKDB.execute(f"copy log to '{path}' ({options})")


def read(path, labels=(), batch_rows=1 << 18, *, remote=False, validate=True):
    needs, files = Needs((), True, frozenset(labels), batch_rows=batch_rows), Files(str(path))
    locations = list_files(files)
    if remote:
        locations = [replace(each, filesystem=fs.SubTreeFileSystem("/", each.filesystem)) for each in locations]
    source = FileSource(files, needs, locations)
    batches = [chunk.batch for piece in source.joined_pieces() for chunk in piece.chunks()]
    for batch in batches:
        batch.validate(full=validate and not any(pa.types.is_temporal(type) for type in batch.schema.types))
    return pa.Table.from_batches([batch.cast(source.schema) for batch in batches], source.schema)


def assert_as_in_pyarrow(path, *arguments, **options):
    ours, theirs = read(path, *arguments, **options), pq.ParquetFile(path).read(use_threads=False)
    assert ours.schema.names == theirs.schema.names
    for name in ours.schema.names:
        assert pa.types.is_dictionary(theirs[name].type) or ours[name].type == theirs[name].type
        assert ours[name].equals(theirs[name].cast(ours[name].type)), name


@pytest.mark.parametrize(
    ("write", "count"), [(write_with_pyarrow, 250), (write_with_polars, 60), (write_with_duckdb, 60)]
)
def test_flat_columns_are_read_as_pyarrow_reads_them(tmp_path, left_to_pyarrow, write, count):
    @examples(count)
    @given(tables(), st.sets(st.sampled_from("abc")), st.sampled_from([61, 1500, 1 << 18]), st.booleans(), st.data())
    def check(table, labels, batch_rows, remote, data):
        write(data.draw, table, path := tmp_path / "log.parquet")
        assert_as_in_pyarrow(path, labels, batch_rows, remote=remote)
        assert not left_to_pyarrow

    check()


def test_indices_of_every_width(tmp_path, left_to_pyarrow):
    """Pages are written as the dictionary grows, so each has the width that its indices need."""
    rng, count = np.random.default_rng(0), (1 << 20) + 5000
    numbers = np.arange(count)
    numbers[1::16] = rng.integers(0, numbers[1::16])
    numbers = np.append(numbers, np.arange(count, count + count // 16))
    table, path = pa.table({"a": numbers, "b": numbers.astype(np.int32)}), tmp_path / "log.parquet"
    options = {"dictionary_pagesize_limit": 1 << 30, "data_page_size": 1, "write_batch_size": 100}
    pq.write_table(table, path, len(table), compression="none", write_statistics=False, **options)
    assert read(path).equals(table)
    assert not left_to_pyarrow


def test_headers_and_footers_may_be_long(tmp_path):
    table = pa.table({"text": ["a" * 4000, "z" * 4000] * 3}).replace_schema_metadata({"note": "n" * 100_000})
    pq.write_table(table, tmp_path / "log.parquet", use_dictionary=False, data_page_size=1, write_batch_size=2)
    assert_as_in_pyarrow(tmp_path / "log.parquet")
    assert_as_in_pyarrow(tmp_path / "log.parquet", remote=True)


@pytest.mark.parametrize("batch_rows", [7, 1000])
def test_pyarrow_reads_only_the_columns_that_need_it(tmp_path, left_to_pyarrow, batch_rows):
    rows = range(50)
    columns = {
        "key": [f"key-{row % 3}" for row in rows],
        "nested": [{"x": row, "y": [row] * (row % 3)} for row in rows],
        "number": [None if row % 7 == 0 else row for row in rows],
        "money": [decimal.Decimal(row) / 4 for row in rows],
        "in_lz4": [f"text-{row}" for row in rows],
        "int96": pa.array(rows, pa.timestamp("us")),
        "last": [row / 2 for row in rows],
    }
    table, path = pa.table(columns), tmp_path / "log.parquet"
    pq.write_table(table, path, 20, compression={"in_lz4": "lz4"}, use_deprecated_int96_timestamps=True)
    assert read(path, ["key", "in_lz4"], batch_rows).equals(table)
    assert left_to_pyarrow == {1, 2, 4, 5, 6}


def listing(*encodings):
    def edit(footer):
        for group in footer[4][1][1]:
            for chunk in group[1][1][1]:
                chunk[3][1][2] = [LIST, (5, [2 * each for each in encodings])]

    return edit


def written_by(name):
    return lambda footer: footer.update({6: [BINARY, name]})


@pytest.mark.parametrize(
    ("edit", "is_ours"),
    [
        (listing(0, 3, 4), True),
        (listing(0, 4), False),
        (listing(0, 3, 10), False),
        (written_by(b"parquet-mr version 1.13.1 (build db4183)"), True),
        (written_by(b"parquet-mr version 1.2.8"), False),
        (written_by(b"parquet-mr"), False),
        (written_by(b"parquet-cpp version 1.5.1-SNAPSHOT"), False),
    ],
)
def test_the_footer_decides_even_if_it_omits_an_encoding(tmp_path, left_to_pyarrow, edit, is_ours):
    table, path = pa.table({"a": [5, None, 7], "b": ["apple", "apply", None]}), tmp_path / "log.parquet"
    encodings = {"a": "DELTA_BINARY_PACKED", "b": "DELTA_BYTE_ARRAY"}
    pq.write_table(table, path, use_dictionary=False, column_encoding=encodings, compression="none")
    edit_footer(path, edit)
    assert read(path).equals(table)
    assert left_to_pyarrow == (set() if is_ours else {0, 1})


def test_a_pass_over_flat_columns_alone_is_cut_like_the_whole(tmp_path):
    table = pa.table({"money": [decimal.Decimal(row) for row in range(50)], "number": range(50)})
    pq.write_table(table, tmp_path / "log.parquet", 20)
    (piece,) = FileSource(Files(str(tmp_path)), Needs((), True, batch_rows=15)).pieces()
    narrow = [chunk.batch for chunk in piece.without(frozenset(["money"])).chunks()]
    assert narrow == [chunk.batch.select(["number"]) for chunk in piece.chunks()]
    assert sum(map(len, narrow)) == 50


@pytest.mark.parametrize("other", [1, decimal.Decimal(1)])
def test_a_dictionary_of_keys_is_never_expanded(tmp_path, other):
    pq.write_table(pa.table({"key": ["a", "z"] * 500, "other": [other] * 1000}), tmp_path / "log.parquet")
    (piece,) = FileSource(Files(str(tmp_path)), Needs((), True, frozenset(["key"]), batch_rows=500)).pieces()
    assert [chunk.batch["key"].dictionary.to_pylist() for chunk in piece.chunks()] == [["a", "z"]] * 2
