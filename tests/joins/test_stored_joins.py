"""Joins that version 2 stored go on, with keys that meet by value and nested columns in their present layout."""

import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.stored.joins import JOIN, KINDS, STREAMS, left_rows, night, put, right_rows, write_table

ARCHIVE = Path(__file__).parents[1] / "stored" / "v2" / "joins.tar.xz"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def carried(table, names=("views", "list_views", "coded")):
    return sorted(table.select(["k", *names]).to_pylist(), key=lambda row: row["k"])


@pytest.mark.parametrize("name", ["held", "early"])
def test_held_rows_keep_their_nested_columns(name):
    stream = JOIN.restore(Path(f"{name}.snapshot").read_bytes())
    stream = JOIN.restore(stream.snapshot())
    assert carried(stream.push(right=right_rows(7, 8, 9)).joined) == carried(left_rows())


def test_joined_rows_that_wait_for_then_go_on():
    stream = STREAMS["then"].restore(Path("then.snapshot").read_bytes())
    stream.push(right=right_rows(8, 9))
    assert stream.finish().windows["kinds"].to_pylist() == [KINDS]


def test_held_keys_meet_later_ones_by_value():
    put("csv/right/2.csv", "ts,k,amount\n11,7.0,2\n12,8,3\n")
    night("csv")
    rows = pq.read_table("csv/out/joined").to_pylist()
    assert sorted((int(row["amount"]), row["k"]) for row in rows) == [(1, "x"), (2, "7"), (3, "8.0")]


def test_pages_of_nested_columns_go_on():
    put("paged/right/2.arrow", right_rows(8, 9))
    night("paged")
    names = "views", "coded"
    assert carried(pq.read_table("paged/out/joined"), names) == carried(left_rows(), names)


def test_a_table_of_nested_columns_is_known_again():
    assert write_table().rows == 1
    assert pq.read_table("table/out/windows")["count"].to_pylist() == [1]
