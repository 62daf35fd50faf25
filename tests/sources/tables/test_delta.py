"""Delta tables, as `deltalake` writes them."""

import json
import shutil
import struct
import sys
import uuid
import zlib

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from pyroaring import BitMap

from engine import Files, InputError, Job
from tests.answers import answer, job_of

pytestmark = pytest.mark.filterwarnings("error::engine.FloodmarkWarning", "ignore:Under the watermark never")


def rows(*values, start=0, **others):
    times = pa.array(range(start * 10**6, (start + len(values)) * 10**6, 10**6), pa.timestamp("us", "UTC"))
    return pa.table({"ts": times, "v": pa.array(values, pa.int64()), **others})


@pytest.fixture
def table(tmp_path):
    write_deltalake(tmp_path / "my table", rows(10, 20))
    write_deltalake(tmp_path / "my table", rows(15, 20), mode="overwrite")
    return tmp_path / "my table"


def test_a_table_has_the_rows_of_its_log(table):
    for source in (table, table.parent, f"{table}/*.parquet", f"{table}/**", f"{table.parent}/*", table.as_uri()):
        assert answer(source) == 35
    assert answer(Files(table, version=0)) == 30
    DeltaTable(table).delete("v = 15")
    assert answer(table) == 20
    shutil.move(table, table.parent / "moved")
    assert answer(Files(table.parent / "moved", version="1")) == 35


def test_files_named_one_by_one_must_be_the_tables_own(table):
    before = set(table.glob("*.parquet"))
    with pytest.raises(InputError, match="Name the table's folder"):
        answer(sorted(before))
    write_deltalake(table, rows(1), mode="append")
    write_deltalake(table, rows(2), mode="append")
    assert answer(sorted(set(table.glob("*.parquet")) - before)) == 3


def test_a_percent_sign_in_the_folders_name(tmp_path):
    write_deltalake(tmp_path / "written", rows(1, 2, 4))
    DeltaTable(tmp_path / "written").create_checkpoint()
    write_deltalake(tmp_path / "written", rows(8), mode="append")
    table = (tmp_path / "written").rename(tmp_path / "my%20sales")
    assert answer(table) == answer(table.as_uri()) == 15


def test_versions_that_cannot_be_read(table, tmp_path):
    with pytest.raises(InputError, match="at version 9"):
        answer(Files(table, version=9))
    DeltaTable(table).vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)
    with pytest.raises(InputError, match="which is missing"):
        answer(Files(table, version=0))
    with pytest.raises(InputError, match="is neither"):
        answer(Files(next(table.glob("*.parquet")), version=0))


def test_files_come_in_commit_order(tmp_path):
    for number in range(12):
        write_deltalake(tmp_path, rows(number, start=number, p=[9 - number]), mode="append", partition_by=["p"])
        if number == 5:
            DeltaTable(tmp_path).create_checkpoint()
    stats = Job(time="ts", window="tumbling(1s)", watermark="monotonic()").run(tmp_path).stats
    assert (stats.rows, stats.out_of_order) == (12, 0)


def test_partition_values_have_the_type_and_spelling_of_the_table(tmp_path):
    names = ["007", "a b:c/d%20é", None]
    write_deltalake(tmp_path, rows(1, 2, 4, p=names), partition_by=["p"])
    windows = job_of(key="p").run(tmp_path).windows
    assert dict(zip(*windows.select(["p", "value"]).to_pydict().values(), strict=True)) == dict(
        zip(names, (1, 2, 4), strict=True)
    )
    assert answer(tmp_path, where="p == '007'") == 1
    write_deltalake(tmp_path, rows(8, p=["007"]), mode="overwrite", predicate="p = '007'")
    (tmp_path / "_link").symlink_to(tmp_path / "p=007")
    assert answer(tmp_path / "p=007") == answer(tmp_path / "_link") == 8


def test_columns_that_were_added_and_tables_with_no_rows(table):
    write_deltalake(table, rows(1, w=[5]), mode="append", schema_mode="merge")
    assert answer(table, "sum(w)") == 5
    DeltaTable(table).delete()
    assert job_of("sum(w)").run(table).stats.rows == 0
    with pytest.raises(InputError, match="no column 'x'"):
        answer(table, "sum(x)")


@pytest.mark.parametrize("mode", ["name", "id"])
def test_column_mapping(tmp_path, mode):
    data = rows(1, 2, p=["a", "b"], s=[{"x": 3}, {"x": 4}])
    write_deltalake(tmp_path, data, partition_by=["p"], configuration={"delta.columnMapping.mode": mode})
    assert answer(tmp_path, "sum(s.x)", where="p == 'b' and v > 1", keep=True) == 4


def commit(table, *actions):
    number = DeltaTable(table).version() + 1
    (table / "_delta_log" / f"{number:020}.json").write_text("\n".join(map(json.dumps, actions)))


def protocol(feature):
    features = {"readerFeatures": [feature], "writerFeatures": [feature]}
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}


def delete_by_vector(table, positions):
    """The library reads deletion vectors, and does not write them."""
    lines = (table / "_delta_log" / f"{0:020}.json").read_text().splitlines()
    (added,) = (action["add"] for action in map(json.loads, lines) if "add" in action)
    bitmap = struct.pack("<iqi", 1681511377, 1, 0) + BitMap(positions).serialize()
    framed = b"\1" + struct.pack(">i", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (path := table / f"deletion_vector_{uuid.uuid4()}.bin").write_bytes(framed)
    vector = {"storageType": "p", "pathOrInlineDv": path.as_uri(), "offset": 1, "sizeInBytes": len(bitmap)}
    again = added | {"deletionVector": vector | {"cardinality": len(positions)}}
    commit(table, protocol("deletionVectors"), {"remove": {"path": added["path"], "dataChange": True}}, {"add": again})


def test_deletion_vectors(tmp_path):
    table, gone = tmp_path / "a table", [0, 5, *range(131_000, 270_000), 299_999]
    write_deltalake(table, rows(*range(300_000)))
    job, places = job_of(window="tumbling(10d)"), {"out": tmp_path / "out", "checkpoint": tmp_path / "state"}
    job.write(table, **places, finish=False)
    delete_by_vector(table, gone)
    assert answer(table, window="tumbling(10d)") == sum(range(300_000)) - sum(gone)
    stats = job.replace(where="v < 0").run(table).stats
    assert stats.rows == stats.filtered == 300_000 - len(gone)
    with pytest.raises(InputError, match=r"Version 1 of the Delta table .* deletes or changes rows"):
        job.write(table, **places)


def test_a_checkpoint_takes_later_commits(tmp_path):
    table, places = tmp_path / "table", {"out": tmp_path / "out", "checkpoint": tmp_path / "state"}
    DeltaTable.create(table, rows().schema)
    for count in (0, 2, 4):
        assert job_of().write(table, **places, finish=False).rows == count
        write_deltalake(table, rows(1, 2), mode="append")


def test_an_unknown_feature_or_a_missing_library_is_refused(table, monkeypatch):
    commit(table, protocol("futureFeature"))
    with pytest.raises(InputError, match="futureFeature"):
        answer(table)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    monkeypatch.delitem(sys.modules, "engine._sources.tables.delta")
    with pytest.raises(InputError, match=r"pip install '\.\[delta\]'"):
        answer(table)
