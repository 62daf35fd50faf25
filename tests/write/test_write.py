"""`write` fills a folder, and harms nothing else."""

import json

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from engine import InputError, JobError
from tests.folders import JOB, TABLES, assert_folder_holds, contents, make_log, write_files

LOG = make_log(200)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_folder_holds_what_run_gives(tmp_path):
    sources = {"files": write_files(tmp_path / "logs", LOG), "table": LOG, "batches": LOG.to_batches(30)}
    for name, source in sources.items():
        stats = JOB.write(source if name == "table" else iter(source), tmp_path / name / "out")
        assert min(stats.late, stats.rejected, stats.emitted) > 0
        assert_folder_holds(tmp_path / name / "out", JOB, JOB.run(source), stats)


def test_a_table_with_no_rows_still_shows_its_columns(tmp_path):
    JOB.write(LOG[:0], "out")
    assert_folder_holds(tmp_path / "out", JOB, JOB.run(LOG[:0]))
    JOB.write([], "blank")
    assert pq.read_table("blank/windows").schema.names[0] == "user"


def test_overwrite_replaces_output_and_nothing_else(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    JOB.write(LOG, out, checkpoint="saved", checkpoint_every=50)
    (out / "late" / "_notes.txt").write_text("mine too")
    before = contents(out)
    with pytest.raises(JobError, match="overwrite=True"):
        JOB.write(LOG[:50], out)
    with pytest.raises(InputError):
        JOB.replace(on_invalid="raise").write(LOG, out, overwrite=True)
    assert contents(out) == before

    for rows in (80, 50):
        assert_folder_holds(out, JOB, JOB.run(LOG[:rows]), JOB.write(LOG[:rows], out, overwrite=True))
    assert [path.read_text() for path in sorted(out.rglob("*.txt"))] == ["mine too", "mine"]


@pytest.mark.parametrize("name", ["windows/mine.parquet", "late"])
def test_overwrite_refuses_to_remove_or_mix_with_the_files_of_others(tmp_path, name):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    pq.write_table(LOG, path)
    with pytest.raises(JobError, match=f"{name} is in the way"):
        JOB.write(LOG, "out", overwrite=True)
    assert pq.read_table(path) == LOG


def test_the_input_is_never_replaced(tmp_path):
    JOB.write(LOG, "out")
    (tmp_path / "link").symlink_to("out/late")
    before = contents(tmp_path / "out")
    for source in ("out/late", "link", "out/l*/*.parquet"):
        with pytest.raises(JobError, match="lies where the output goes"):
            JOB.write(source, "out", overwrite=True)
    assert contents(tmp_path / "out") == before
    assert JOB.write("out/late", "out/again").rows == len(pq.read_table("out/late"))


def test_output_within_the_source_must_be_hidden_from_it(tmp_path):
    write_files(tmp_path / "logs", LOG)
    for out, checkpoint in (("logs/out", None), ("logs", None), ("out", "logs/saved")):
        with pytest.raises(JobError, match="within the source"):
            JOB.write("logs", out, checkpoint=checkpoint)
    for _ in range(2):
        assert JOB.write("logs", "logs/_out", checkpoint="logs/_out/saved").rows == len(LOG)
        assert JOB.write("logs/*.parquet", "logs/out", overwrite=True).rows == len(LOG)
        (tmp_path / "logs/out").rename(tmp_path / f"logs/_moved{_}")


def test_a_file_uri_is_a_folder(tmp_path):
    JOB.write(LOG, (tmp_path / "my out").as_uri())
    assert json.loads((tmp_path / "my out" / "stats.json").read_text())["rows"] == len(LOG)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"out": "s3://bucket/out"}, "local or mounted folder"),
        ({"out": ""}, "path of a folder"),
        ({"out": __file__}, "must be a folder"),
        ({"checkpoint": True}, "path of a folder"),
        ({"checkpoint": "out/windows"}, "among the output"),
        ({"checkpoint_every": 5}, "Add checkpoint"),
        ({"finish": False}, "Add checkpoint"),
        ({"checkpoint": "saved", "checkpoint_every": 0}, "whole number"),
        ({"checkpoint": "saved", "finish": False}, "not files"),
        ({"checkpoint": "saved", "source": LOG.to_reader()}, "only once"),
    ],
)
def test_a_wrong_call_says_so_and_leaves_nothing(tmp_path, arguments, message):
    with pytest.raises(JobError, match=message):
        JOB.write(**{"source": LOG, "out": "out"} | arguments)
    assert list(tmp_path.iterdir()) == []


def test_files_that_a_killed_run_staged_are_removed(tmp_path):
    (tmp_path / "out" / ".staging").mkdir(parents=True)
    (tmp_path / "out" / ".staging" / f"{0:032}.staged").write_text("PAR1")
    JOB.write(LOG, "out")
    assert sorted(path.name for path in (tmp_path / "out").glob("[!.]*")) == sorted([*TABLES, "stats.json"])
    assert not list(tmp_path.rglob("*.staged"))


def test_encodings_that_parquet_lacks_are_written_plainly():
    codes = pa.DictionaryArray.from_arrays([0, 1] * 100, ["a", None])
    table = LOG.append_column("runs", pc.run_end_encode(LOG["amount"])).append_column("codes", codes)
    job = JOB.replace(keep=True)
    job.write(table, "out")
    assert pq.read_table("out/late").to_pylist() == job.run(table).late.to_pylist()
    with pytest.raises(InputError, match=r"'gap'.*Parquet cannot hold"):
        job.write(LOG.append_column("gap", pa.nulls(200, pa.month_day_nano_interval())), "other")
