"""Parquet, Arrow IPC, folders, URIs and objects in memory, as sources."""

import pickle
import re
from datetime import UTC, datetime

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from engine import InputError, Job, JobError
from engine._arrow.columns import find_column, read_column
from engine._arrow.rows import take_rows
from engine._sources.contract import BATCH_ROWS
from engine._sources.description import Files
from engine._sources.opening import as_batches, open_source
from tests.reading import columns, needs, read

TABLE = pa.table({"other": [0.5, 1.5, 2.5], "ts": [1, 2, 3], "user": ["a", None, "b"]})
EXPECTED = TABLE.select(["ts", "user"]).to_pydict()


def save(path, **data):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(data), path)
    return path


@pytest.mark.parametrize(
    ("make", "rereadable"),
    [
        (lambda: TABLE, True),
        (lambda: TABLE.to_batches()[0], True),
        (lambda: TABLE.to_batches(1), True),
        (lambda: pl.from_arrow(TABLE), True),
        (lambda: TABLE.to_pandas().assign(unconvertible=[1, "a", object()]), True),
        (lambda: TABLE.to_pandas().set_index("ts")[["user"]], True),
        (lambda: pl.from_arrow(TABLE).lazy(), False),
        (lambda: duckdb.from_arrow(TABLE), False),
        (lambda: ds.dataset(TABLE), False),
        (lambda: TABLE.to_reader(), False),
        (lambda: iter([TABLE[:0], TABLE[:1], pl.from_arrow(TABLE[1:]).select("user", "ts")]), False),
    ],
)
def test_objects_in_memory(make, rereadable):
    assert columns(make(), time="ts", label="user") == EXPECTED
    assert open_source(make(), needs("ts")).rereadable == rereadable
    with pytest.raises(InputError, match="Did you mean 'user'"):
        columns(make(), "usr")


@pytest.mark.parametrize("source", [None, 5, {"ts": 1}, [{"ts": 1}, 2], pa.array([1]), pd.Series([1]), b"log.csv"])
def test_things_that_are_not_sources(source):
    with pytest.raises(InputError):
        columns(source, "ts")
    with pytest.raises(InputError):
        as_batches(source)


def test_no_batches_means_no_schema():
    assert open_source([], needs("ts")).schema is None


def test_large_tables_are_sliced_in_place_and_crumbs_joined():
    table = pa.table({"ts": pa.array(range(2 * BATCH_ROWS + 1))})
    first, second = (next(piece.chunks()).batch for piece in open_source(table, needs("ts")).pieces())
    assert (len(first), len(second)) == (2 * BATCH_ROWS, 1)
    assert first[0].buffers()[1].address == table[0].chunk(0).buffers()[1].address
    assert [len(batch) for batch in as_batches(pa.Table.from_batches(table[:100].to_batches(1)))[1]] == [100]


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write(table)


def write_file(table, path):
    with pa.ipc.new_file(path, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table, max_chunksize=1)


@pytest.mark.parametrize("write", [pq.write_table, write_file, write_stream])
def test_binary_formats_whole_and_cut_short(tmp_path, write):
    path = tmp_path / "log"
    write(TABLE, path)
    assert columns(path, time="ts", label="user", pickled=True) == EXPECTED
    assert columns(path.as_uri(), time="ts", label="user") == EXPECTED
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"log cannot be read.*whole"):
        columns(path, "ts")


def test_row_groups_become_pieces_of_a_useful_size(tmp_path):
    path = tmp_path / "log.parquet"
    pq.write_table(pa.table({"ts": range(BATCH_ROWS + 5000)}), path, row_group_size=1024)
    source = open_source(path, needs("ts"))
    assert [piece.rows for piece in source.pieces()] == [BATCH_ROWS, 5000]
    assert sum(piece.size for piece in source.pieces()) == source.size == path.stat().st_size


@pytest.mark.parametrize("type", [pa.string(), pa.large_string(), pa.string_view()])
def test_only_repeating_labels_come_as_dictionaries(tmp_path, type):
    few, many = (pa.array([f"key-{row % count}" for row in range(5000)], type) for count in (3, 5000))
    for name, keys, coded in (("few", few, True), ("many", many, False)):
        source = open_source(save(tmp_path / name, key=keys), needs(label="key"))
        [column] = [chunk.batch[0] for piece in source.pieces() for chunk in piece.chunks()]
        assert pa.types.is_dictionary(column.type) == coded
        assert (column.type.value_type if coded else column.type) == source.schema.field(0).type
        assert column.to_pylist() == keys.to_pylist()


def test_only_the_needed_fields_of_a_struct_are_read(tmp_path):
    path = save(tmp_path / "log.parquet", meta=[{"ts": 1, "body": "x"}, None], **{"a.b": [1, 2]})
    assert columns(path, "meta.ts", "a.b") == {"meta": [{"ts": 1}, None], "a.b": [1, 2]}


def test_int96_times_never_wrap(tmp_path):
    path = tmp_path / "log.parquet"
    times = pa.array([0, 253402214400, 400_000 * 365 * 86_400], pa.timestamp("s"))
    pq.write_table(pa.table({"ts": times}), path, use_deprecated_int96_timestamps=True, store_schema=False)
    table, broken = read(path, time="ts")
    assert table["ts"].to_pylist() == [datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC), None]
    assert list(broken) == [2]


@pytest.fixture
def hive(tmp_path):
    for month, region in ((10, "a%20b"), (2, "__HIVE_DEFAULT_PARTITION__"), (2, "007")):
        save(tmp_path / f"month={month}" / f"region={region}" / "part.parquet", ts=[month])
    save(tmp_path / "_temporary" / "part.parquet", ts=[-1])
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "month=2" / ".part.crc").touch()
    return tmp_path


@pytest.mark.parametrize("pattern", ["", "/", "/*", "/**/*.parquet", "/month=*/*/part.parquet", "/**"])
def test_hive_folders_in_natural_order(hive, pattern):
    expected = {"ts": [2, 2, 10], "month": [2, 2, 10], "region": ["007", None, "a b"]}
    assert columns(f"{hive}{pattern}", "ts", "month", "region") == expected


@pytest.mark.parametrize(("name", "content"), [("a.csv", "x\n1\n2\n"), ("a.jsonl", '{"x":1}\n{}\n'), ("a.pq", None)])
def test_rows_count_when_only_the_path_is_read(tmp_path, name, content):
    path = save(tmp_path / "day=2025-01-01" / name, x=[1, 2])
    if content:
        path.write_text(content)
    assert columns(tmp_path, time="day") == {"day": ["2025-01-01"] * 2}


def test_a_list_keeps_its_order_and_pieces_can_be_chosen(tmp_path):
    paths = [str(save(tmp_path / name, ts=[ts])) for name, ts in (("b", 1), ("a", 2))]
    source = open_source(paths, needs("ts"))
    assert [mark.path for mark in source.files] == [piece.file for piece in source.pieces()] == paths
    assert [piece.file for piece in source.pieces(paths[1:])] == paths[1:]


def test_columns_are_matched_by_name_and_widened(tmp_path):
    save(tmp_path / "a", ts=pa.array([1], pa.timestamp("ms", "UTC")), n=pa.array([1], pa.int8()), meta=[{"x": 1}])
    save(tmp_path / "b", meta=[{"y": "y"}], n=[2.5], ts=pa.array([1], pa.timestamp("us", "Asia/Tokyo")), new=["x"])
    table, _ = read(tmp_path, "ts", "n", "new", "meta")
    assert table["ts"].cast(pa.int64()).to_pylist() == [1000, 1]
    assert table.drop_columns("ts").to_pydict() == {
        "n": [1, 2.5],
        "meta": [{"x": 1, "y": None}, {"x": None, "y": "y"}],
        "new": [None, "x"],
    }


def test_types_that_clash_name_both_files(tmp_path):
    save(tmp_path / "a.parquet", user=[7])
    save(tmp_path / "b.parquet", user=["007"])
    with pytest.raises(InputError, match=r"int64 in .*a\.parquet and string in .*b\.parquet"):
        columns(tmp_path, "user")
    assert columns(Files(tmp_path, column_types={"user": "string"}), "user") == {"user": ["7", "007"]}


def test_widening_never_rounds(tmp_path):
    save(tmp_path / "a.parquet", n=[2**53 + 1])
    save(tmp_path / "b.parquet", n=[0.5])
    with pytest.raises(InputError, match=r"a\.parquet"):
        columns(tmp_path, "n")


def test_paths_that_give_no_log(tmp_path):
    path = save(tmp_path / "logs" / "events.parquet", ts=[1])
    (tmp_path / "logs" / "README").write_text("Our logs\n")
    (tmp_path / "empty").mkdir()
    (tmp_path / "nothing.parquet").touch()
    for source, message in [
        (tmp_path / "logs" / "event.parquet", "Did you mean 'events.parquet'"),
        (tmp_path / "logs", "README has none of the columns"),
        (tmp_path / "empty", "holds no files"),
        (tmp_path / "*.csv", "No file matches"),
        (tmp_path / "nothing.parquet", "is empty"),
        ([path, path], "named twice"),
        (Files(path, column_types={"tss": "int64"}), "Did you mean 'ts'"),
        ("nosuch://me:secret@bucket/log", "nosuch://bucket/log cannot be opened"),
    ]:
        with pytest.raises(InputError, match=re.escape(message)) as caught:
            columns(source, "ts")
        assert "secret" not in str(caught.value)


def test_files_is_a_checked_value():
    files = Files(["a", "b"], format="NDJSON", delimiter="tab", column_types={"n": "int"})
    assert {files} == {pickle.loads(pickle.dumps(files))}
    assert (files.format, files.delimiter, files.column_types) == ("jsonl", "\t", (("n", pa.int64()),))
    for wrong in ({"format": "xlsx"}, {"delimiter": "||"}, {"encoding": "hex"}, {"column_types": {"n": "number"}}):
        with pytest.raises(JobError):
            Files("a", **wrong)


def test_a_whole_name_wins_over_a_path():
    batch = pa.record_batch({"a": [{"b": 1, "c.d": 2}, None], "a.b": [3, 4]})
    assert read_column(batch, find_column(batch.schema, "a.b")).to_pylist() == [3, 4]
    assert read_column(batch, find_column(batch.schema, "a.c.d")).to_pylist() == [2, None]


def test_rows_of_any_type_can_be_taken():
    view = pa.string_view()
    batch = pa.record_batch(
        {
            "view": pa.array(["a", None, "c"], view),
            "struct": pa.array([{"x": "a"}, None, {"x": "c"}], pa.struct({"x": view})),
            "list": pa.array([["a"], None, []], pa.large_list(view)),
            "coded": pa.DictionaryArray.from_arrays([0, None, 0], pa.array(["a"], view)),
        }
    )
    taken = take_rows(batch, pa.array([2, 1, 0]))
    assert taken.schema == batch.schema
    assert taken.to_pylist() == batch.to_pylist()[::-1]


@pytest.mark.parametrize("keep", [None, True])
def test_dictionaries_within_structs_and_lists_in_small_row_groups(tmp_path, keep):
    kinds = pa.array(["a", "b", None, "a"]).dictionary_encode()
    nested = {"meta": pa.StructArray.from_arrays([kinds], ["kind"]), "tags": pa.ListArray.from_arrays(range(5), kinds)}
    log = pa.table({"ts": pa.array(range(4), pa.timestamp("s")), **nested})
    pq.write_table(log, tmp_path / "log.parquet", row_group_size=2)
    windows = Job(time="ts", window="tumbling(1m)", key="meta.kind", keep=keep).run(tmp_path / "log.parquet").windows
    assert dict(zip(windows["meta.kind"].to_pylist(), windows["count"].to_pylist(), strict=True)) == {
        "a": 2,
        "b": 1,
        None: 1,
    }
