"""What a release stored opens in every later one. See `stored/record.py`."""

import os
import shutil
from contextlib import chdir
from pathlib import Path

import pyarrow as pa
import pytest

from engine._run.result_base import tables_of
from engine._snapshot import container
from engine._write import manifest
from tests.compare import assert_same_output, counts_of, output_of, rows_of
from tests.folders import JOB, assert_folder_holds
from tests.fuzz import fuzz
from tests.stored import VERSIONS
from tests.stored.jobs import JOBS, JOINS, KEEPING, MODIFIED, PIPELINES, SAVED_AFTER, join_stream_of, snapshot_of

each_version = pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)


def log_of(stored):
    return pa.ipc.open_file(stored / "log.arrow").read_all()


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        (stored, name)
        for stored in VERSIONS
        for name in (JOBS if stored.name == "v1" else JOBS | PIPELINES)
        if (stored.name, name) != ("v1", "adaptive")
    ],
)
def test_a_stored_snapshot_goes_on_as_if_it_had_never_stopped(stored, name):
    job, log = (JOBS | PIPELINES)[name], log_of(stored)
    restored, steady = job.restore((stored / f"{name}.snapshot").read_bytes()), job.start()
    steady.push(log[:SAVED_AFTER])
    assert restored.stats.open_windows == steady.stats.open_windows > 0
    assert rows_of(restored.partitions) == rows_of(steady.partitions)
    got, wanted = (output_of(each.push(log[SAVED_AFTER:]), each.finish()) for each in (restored, steady))
    assert_same_output(job, got, wanted)
    assert counts_of(restored.stats) == counts_of(steady.stats)


def test_an_earlier_adaptive_estimate_goes_on_from_where_it_stood():
    """Version 1 gave other watermarks than a new stream's."""
    stored, known = VERSIONS[0], {"user-3": 60 * 10**9}
    job, log = JOBS["adaptive"], log_of(stored)
    restored = job.restore((stored / "adaptive.snapshot").read_bytes())
    before = {row["partition"]: row["watermark"] for row in rows_of(restored.partitions)}
    assert known.items() <= before.items()
    restored.push(log[SAVED_AFTER:])
    after = {row["partition"]: row["watermark"] for row in rows_of(restored.partitions)}
    assert all(after[name] >= watermark for name, watermark in before.items() if watermark is not None)
    restored.finish()
    assert (restored.stats.rows, restored.stats.open_windows) == (len(log), 0)


@pytest.mark.parametrize("stored", VERSIONS[1:], ids=lambda path: path.name)
@pytest.mark.parametrize("name", JOINS)
def test_a_stored_join_goes_on_as_if_it_had_never_stopped(stored, name):
    def rest_of(stream):
        results = stream.push(left=log[SAVED_AFTER:], right=log[SAVED_AFTER:]), stream.finish()
        return sorted(repr(row) for each in results for row in next(iter(tables_of(each).values())).to_pylist())

    join, log = JOINS[name], log_of(stored)
    restored = join.restore((stored / f"{name}.snapshot").read_bytes())
    assert restored.stats.right.waiting > 0
    assert rest_of(restored) == rest_of(join_stream_of(join, log)) != []


@each_version
def test_a_stored_snapshot_from_before_any_types_keeps_its_watermark(stored):
    assert JOB.restore((stored / "untyped.snapshot").read_bytes()).stats.watermark.minute == 2


@each_version
@pytest.mark.parametrize("status", ["running", "waiting"])
def test_a_stored_checkpoint_resumes(stored, status, tmp_path):
    with chdir(shutil.copytree(stored, tmp_path / "copy")):
        for day in Path("logs").iterdir():
            os.utime(day, (MODIFIED, MODIFIED))
        stats = JOB.write("logs", f"{status}/out", checkpoint=f"{status}/saved")
        assert_folder_holds(Path(status, "out"), JOB, JOB.run("logs"), stats)


@pytest.mark.parametrize("stored", VERSIONS[1:], ids=lambda path: path.name)
@pytest.mark.parametrize("rewind_to", [None, 1])
def test_a_stored_checkpoint_in_pages_resumes_and_rewinds(stored, rewind_to, tmp_path):
    with chdir(shutil.copytree(stored, tmp_path / "copy")):
        for day in Path("logs").iterdir():
            os.utime(day, (MODIFIED, MODIFIED))
        assert '"picks": ["state' in Path("paged/saved/checkpoint.json").read_text()
        stats = KEEPING.write("logs", "paged/out", checkpoint="paged/saved", rewind_to=rewind_to)
        assert_folder_holds(Path("paged/out"), KEEPING, KEEPING.run("logs"), stats)


@each_version
def test_a_stored_checkpoint_is_upgraded_and_rewound(stored, tmp_path):
    job = JOB.replace(aggregates={**JOB.aggregates, "high": "max(amount)"}, allowed_lateness="1m", where="amount > 0")
    with chdir(shutil.copytree(stored, tmp_path / "copy")):
        for day in Path("logs").iterdir():
            os.utime(day, (MODIFIED, MODIFIED))
        arguments = {"checkpoint": "waiting/saved", "keep_checkpoints": 2}
        assert job.write("logs", "waiting/out", upgrade=True, **arguments).late < JOB.run("logs").stats.late
        stats = JOB.write("logs", "waiting/out", rewind_to=1, **arguments)
        assert_folder_holds(Path("waiting/out"), JOB, JOB.run("logs"), stats)


@pytest.mark.parametrize("name", JOBS)
def test_the_format_changes_only_with_its_version(name):
    def shape(data):
        _, header, sections = container.unpack(data)
        groups = sorted(group for batch in sections[2].batches for group in batch["key_group"].to_pylist())
        return set(header), set(header["time"]), [section.schema for section in sections], groups

    stored = VERSIONS[-1]
    assert stored.name == f"v{max(container.VERSION, manifest.VERSION)}"
    assert shape(snapshot_of(JOBS[name], log_of(stored))) == shape((stored / f"{name}.snapshot").read_bytes())


def test_damaged_snapshots_are_refused_or_harmless():
    outcomes = fuzz(cases=300, seed=0)
    assert min(outcomes["flipped", "refused"], outcomes["wrong_values", "refused"], outcomes["wrong_values", "ran"]) > 0
