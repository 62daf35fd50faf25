"""Iceberg tables, as `pyiceberg` writes them."""

import itertools
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestContent, ManifestWriterV2
from pyiceberg.transforms import DayTransform
from pyiceberg.typedef import Record
from pyiceberg.types import LongType

from engine import Files, InputError, Job
from tests.answers import answer, job_of
from tests.reading import columns
from tests.sources.tables.lakes import events
from tests.sources.tables.test_delta import rows

pytestmark = pytest.mark.filterwarnings("ignore:Delete operation did not match")


@pytest.fixture
def create(tmp_path):
    catalog = SqlCatalog("test", uri="sqlite:///:memory:", warehouse=(tmp_path / "warehouse").as_uri())
    catalog.create_namespace("logs")

    def create(schema, **properties):
        table = catalog.create_table("logs.events", schema, properties=properties)
        return table, Path(table.location().removeprefix("file://"))

    yield create
    catalog.close()


@pytest.mark.parametrize("format", ["1", "2"])
def test_a_table_has_the_rows_of_its_snapshot(create, tmp_path, format):
    table, folder = create(rows().schema, **{"format-version": format})
    assert job_of().run(folder).stats.rows == 0
    table.append(rows(10, 20))
    first, first_metadata = table.current_snapshot().snapshot_id, table.metadata_location
    table.manage_snapshots().create_tag(first, "before").commit()
    table.overwrite(rows(15, 20))
    for source in (folder, folder.parent, folder / "data", f"{folder}/data/*.parquet", table.metadata_location):
        assert answer(source) == 35
    for source in (Files(folder, version=first), Files(folder, version="before"), first_metadata):
        assert answer(source) == 30
    with pytest.raises(InputError, match=r"it has .*before"):
        answer(Files(folder, version=1))
    table.delete("v = 15")
    shutil.move(folder, tmp_path / "moved")
    assert answer(tmp_path / "moved") == 20


def test_files_come_in_commit_order(create):
    table, folder = create(rows(p=pa.array([], pa.int64())).schema)
    with table.update_spec() as spec:
        spec.add_identity("p").add_field("ts", DayTransform())
    for number in range(8):
        table.append(rows(number, start=number, p=[9 - number]))
    stats = Job(time="ts", window="tumbling(1s)", watermark="monotonic()").run(folder).stats
    assert (stats.rows, stats.out_of_order) == (8, 0)
    assert answer(folder, where="p == 2") == 7


def test_columns_are_followed_by_their_ids(create):
    data = rows(1, w=pa.array([2], pa.int32()), s=[{"x": 3, "y": 4}])
    table, folder = create(data.schema)
    table.append(data)
    with table.update_schema() as schema:
        schema.delete_column("v").rename_column("s.x", "z").update_column("w", LongType())
    with table.update_schema() as schema:
        schema.rename_column("w", "u").add_column("v", LongType())
    table.append(rows(10, u=[20], s=[{"z": 30, "y": 40}]))
    assert [answer(folder, f"sum({name})", keep=True) for name in ("v", "u", "s.z")] == [10, 22, 33]
    assert answer(folder, "sum(u)", where="s.z == 3 and v is None") == 2
    with pytest.raises(InputError, match="no column 'w'"):
        answer(folder, "sum(w)")


def test_files_that_were_added_as_they_were(create, tmp_path):
    table, folder = create(rows().schema)
    pq.write_table(rows(1, 2), tmp_path / "elsewhere.parquet")
    table.add_files([(tmp_path / "elsewhere.parquet").as_uri()])
    with table.update_schema() as schema:
        schema.rename_column("v", "w")
    assert answer(folder, "sum(w)") == 3


def add_deletes(table, folder, content, deletes, monkeypatch):
    """The library reads files of deletes, and has no call that writes one."""
    pq.write_table(deletes, path := folder / "data" / "deletes.parquet")
    file = DataFile.from_args(
        content=content,
        file_path=path.as_uri(),
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=len(deletes),
        file_size_in_bytes=path.stat().st_size,
        equality_ids=[2] if content == DataFileContent.EQUALITY_DELETES else None,
    )
    monkeypatch.setattr(ManifestWriterV2, "content", lambda self: ManifestContent.DELETES)
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(file)


def test_deletes_by_position(create, monkeypatch):
    table, folder = create(rows().schema)
    table.append(rows(1, 2, 4, 8))
    (task,) = table.scan().plan_files()
    deletes = pa.table({"file_path": [task.file.file_path] * 2, "pos": [1, 3]})
    add_deletes(table, folder, DataFileContent.POSITION_DELETES, deletes, monkeypatch)
    assert answer(folder) == sum(table.scan().to_arrow()["v"].to_pylist()) == 5


def test_deletes_by_value_are_refused(create, monkeypatch):
    table, folder = create(rows().schema)
    table.append(rows(1, 2))
    add_deletes(table, folder, DataFileContent.EQUALITY_DELETES, pa.table({"v": [1]}), monkeypatch)
    with pytest.raises(InputError, match="equality"):
        answer(folder)


def test_metadata_that_only_the_catalog_can_choose_is_refused(create):
    table, folder = create(rows().schema)
    table.append(rows(1))
    shutil.copy(table.metadata_location.removeprefix("file://"), folder / "metadata" / "00001-failed.metadata.json")
    with pytest.raises(InputError, match="metadata_location"):
        answer(folder)


@pytest.mark.parametrize("cleaned", [1, 3])
def test_a_folder_that_has_held_two_tables_is_refused(create, cleaned):
    table, folder = create(rows().schema)
    for value in range(4):
        table.append(rows(value))
    for path in sorted(folder.glob("metadata/*.metadata.json"))[:cleaned]:
        path.unlink()
    table.catalog.drop_table(table.name())
    table, _ = create(rows().schema)
    table.append(rows(9))
    with pytest.raises(InputError, match="belongs to another table"):
        answer(folder)
    assert answer(table) == answer(table.metadata_location) == 9


def test_a_folder_with_more_metadata_than_its_log_lists_is_read(create):
    table, folder = create(rows().schema, **{"write.metadata.previous-versions-max": "1"})
    for value in range(4):
        table.append(rows(value))
    assert answer(folder) == 6


def test_nested_fields_have_their_initial_default(create):
    inner, number = {"a": 1}, pa.struct({"a": pa.int64()})
    keyed = pa.array([[("k", inner)], None, []], pa.map_(pa.string(), number))
    deep = [{"a": 1, "t": inner}, {"a": 2, "t": None}, None]
    data = rows(1, 2, 4, s=deep, l=[[inner, None], None, []], m=keyed)
    table, folder = create(data.schema)
    pq.write_table(data, folder / "as it is.parquet")  # The library's own writer turns null lists into empty ones.
    table.add_files([f"file://{folder}/as it is.parquet"])
    # The library writes no defaults below format version 3, and cannot write that version.
    path = Path(table.metadata_location.removeprefix("file://"))
    metadata, ids = json.loads(path.read_text()), itertools.count(100)
    _, _, s, items, keyed = (each["type"] for each in metadata["schemas"][0]["fields"])
    for struct in (s, s["fields"][1]["type"], items["element"], keyed["value"]):
        struct["fields"].append({"id": next(ids), "name": "x", "type": "long", "required": False, "initial-default": 7})
    path.write_text(json.dumps(metadata | {"format-version": 3, "last-column-id": 110, "next-row-id": 3}))
    assert [answer(path, f"sum({name})") for name in ("s.x", "s.t.x", "m.k.x", "s.a")] == [14, 7, 7, 3]
    assert answer(path, where="s.x == 7") == 3
    filled = inner | {"x": 7}
    assert columns(path, "l", "m") == {"l": [[filled, None], None, []], "m": [[("k", filled)], None, []]}


def test_deletes_by_position_of_rows_that_were_read_are_refused(create, monkeypatch, nightly):
    table, folder = create(events([]).schema)
    table.append(events([0, 1]))
    nightly.call(folder)
    (task,) = table.scan().plan_files()
    table.append(events([2]))
    deletes = pa.table({"file_path": [task.file.file_path], "pos": [1]})
    add_deletes(table, folder, DataFileContent.POSITION_DELETES, deletes, monkeypatch)
    with pytest.raises(InputError, match=f"Snapshot {table.current_snapshot().snapshot_id} .* deletes or changes rows"):
        nightly.call(folder)
    assert nightly.ids(Files(folder, skip_changes=True)) == [0, 1, 2]
