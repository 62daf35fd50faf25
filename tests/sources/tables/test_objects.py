"""The table objects of `deltalake` and `pyiceberg` as sources."""

import pickle
import traceback
from contextlib import closing
from dataclasses import replace

import pytest
from deltalake import DeltaTable, write_deltalake
from moto.server import ThreadedMotoServer
from pyarrow import fs
from pyiceberg.catalog.sql import SqlCatalog

from engine import Files, InputError
from tests.sources.tables.lakes import JOB, SCHEMA, Delta, events

SECRET = "not-to-be-shown"


def test_an_object_is_read_at_the_version_that_it_has(tmp_path):
    lake = Delta(tmp_path)
    lake.append(events([0]))
    table = lake.table
    lake.append(events([1]))
    assert [JOB.run(each).stats.rows for each in (table, [table], lake.table, Files(table, version=2))] == [1, 1, 2, 2]
    assert pickle.loads(pickle.dumps(Files(table))) == Files(table) != Files(lake.table)
    assert JOB.run(replace(Files(table), skip_changes=True)).stats.rows == 1


def test_an_object_is_a_lookups_table(lake, nightly):
    lake.append(events([0, 1]))
    for finish in False, True:
        nightly.job = JOB.replace(lookup={"id": lake.table}, where="id.region == 'a'")
        assert nightly.call(lake.path, finish=finish).filtered == 1
        lake.append(events([2 + 2 * finish]))


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = "http://{}:{}".format(*server.get_host_and_port())
    options = {"access_key": "me", "secret_key": SECRET, "region": "us-east-1", "endpoint_override": address}
    fs.S3FileSystem(**options, allow_bucket_creation=True).create_dir("lake")
    yield address
    server.stop()


def assert_no_secret(nightly, source):
    stored = b"".join(each.read_bytes() for each in nightly.saved.rglob("*") if each.is_file())
    assert SECRET.encode() not in stored and SECRET not in repr(source) + repr(source.paths[0].table)


def test_a_delta_table_brings_its_storage_options(endpoint, nightly):
    options = {"aws_access_key_id": "me", "aws_secret_access_key": SECRET, "aws_region": "us-east-1"}
    options |= {"aws_endpoint": endpoint, "aws_allow_http": "true"}
    for start in 0, 4:
        rows = events(range(start, start + 4), regions=["a b", "c%20"])
        write_deltalake("s3://lake/delta", rows, mode="append", partition_by=["region"], storage_options=options)
        table = DeltaTable("s3://lake/delta", storage_options=options)
        table.optimize.compact()
        assert nightly.call(table).rows == start + 4
    assert_no_secret(nightly, Files(table))
    with pytest.raises(InputError, match="at version 9") as caught:
        JOB.run(Files(table, version=9))
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    table.create_checkpoint()
    fs.S3FileSystem(access_key="me", secret_key=SECRET, region="us-east-1", endpoint_override=endpoint).delete_file(
        f"lake/delta/_delta_log/{0:020}.json"
    )
    assert JOB.run(table).stats.rows == 8
    uri = f"s3://me:{SECRET}@lake/delta?region=us-east-1&scheme=http&endpoint_override={endpoint[len('http://') :]}"
    assert nightly.ids(uri) == list(range(8))


def test_an_iceberg_table_brings_its_catalogs_options(endpoint, nightly):
    options = {
        "s3.endpoint": endpoint,
        "s3.access-key-id": "me",
        "s3.secret-access-key": SECRET,
        "s3.region": "us-east-1",
    }
    with closing(SqlCatalog("test", uri="sqlite:///:memory:", warehouse="s3://lake/iceberg", **options)) as catalog:
        catalog.create_namespace("logs")
        table = catalog.create_table("logs.events", SCHEMA)
        for start in 0, 4:
            table.append(events(range(start, start + 4)))
            assert nightly.call(table).rows == start + 4
        assert_no_secret(nightly, Files(table))
        assert nightly.ids(Files(table, column_types={"id": "int64"})) == list(range(8))
