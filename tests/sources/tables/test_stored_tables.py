"""Checkpoints of format 2, which list a table's files, go on by the table's version."""

import json
import tarfile
from pathlib import Path

import pytest
from deltalake import DeltaTable, write_deltalake

from engine import InputError
from tests.sources.tables.lakes import Nightly, events
from tests.stored.tables import BY_ARRIVAL, UNHURRIED

TABLES = {"Delta": "table", "Iceberg": "logs/events"}


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "stored/v2/tables.tar.xz") as archive:
        archive.extractall(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["waiting", "running", "arrival"])
@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("is_moved", [False, True])
def test_a_list_of_files_goes_on(stored, kind, name, is_moved):
    table = stored / kind / TABLES[kind]
    table = table.rename(stored / "moved") if is_moved else table
    nightly = Nightly(stored / kind / name, BY_ARRIVAL if name == "arrival" else UNHURRIED)
    assert nightly.ids(table) == list(range(18))
    place = json.loads((nightly.saved / "checkpoint.json").read_text())["checkpoint"]["input"]
    assert place["files"] == [] and len(place["tables"]) == 1


@pytest.mark.parametrize("name", ["waiting", "running"])
def test_a_list_of_files_goes_on_across_a_compaction(stored, name):
    table = DeltaTable(stored / "Delta/table")
    table.optimize.compact()
    write_deltalake(table, events([18]), mode="append")
    if name == "waiting":
        table.vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)
    assert Nightly(stored / "Delta" / name, UNHURRIED).ids(table) == list(range(19))


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_list_of_files_that_the_history_has_forgotten_is_refused(stored, is_moved):
    table = DeltaTable(path := stored / "Delta/table")
    table.optimize.compact()
    write_deltalake(table, events([18]), mode="append")
    table.create_checkpoint()
    table.cleanup_metadata()
    with pytest.raises(InputError, match="cannot be told from the old"):
        Nightly(stored / "Delta/waiting", UNHURRIED).call(path.rename(stored / "moved") if is_moved else path)
