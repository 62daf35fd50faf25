"""State that the release of format 2 saved while it computed with text goes on to that release's output."""

import tarfile
from datetime import timedelta
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from tests.stored.text_types import HALF, JOBS, JOINS, ROWS, push, results_of, write, write_log

ARCHIVE = Path(__file__).parents[1] / "stored" / "v2" / "text_types.tar.xz"


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def in_order(table):
    return table.schema.types, sorted(table.to_pylist(), key=str)


@pytest.mark.parametrize("name", JOBS | JOINS)
def test_a_snapshot_goes_on(name):
    job = (JOBS | JOINS)[name]
    stream = job.restore(job.restore(Path(f"{name}.snapshot").read_bytes()).snapshot())
    rest = results_of(name, push(stream, name, ROWS[HALF:]), stream.finish())
    assert len(rest) and in_order(rest) == in_order(feather.read_table(f"{name}.rest"))


@pytest.mark.parametrize("name", JOBS | JOINS)
def test_a_checkpoint_goes_on(name):
    write_log(0)
    write_log(1)
    write(name, finish=True)
    table = "joined" if name in ("carried", "tested") else "windows"
    got, wanted = (pq.read_table(f"{name}/{folder}/{table}") for folder in ("out", "whole"))
    assert len(got) and in_order(got) == in_order(wanted)


def test_an_added_aggregate_settles_its_own_column():
    job = JOBS["as_text"]
    job = job.replace(aggregates={**job.aggregates, "longest": "max(limit)"})
    stream = job.restore(Path("as_text.snapshot").read_bytes(), upgrade=True)
    stream.push([ROWS.to_pylist()[0] | {"ts": "2025-03-01 12:00:00", "limit": each} for each in ("9s", "1m")])
    assert stream.finish().windows["longest"].to_pylist()[-1] == timedelta(minutes=1)
