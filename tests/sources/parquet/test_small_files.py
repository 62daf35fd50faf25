"""Small files are read in joined batches, which nothing but the speed may show."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import Files, InputError, Job, doctor
from engine._sources.contract import Needs
from engine._sources.files.source import FileSource
from engine._sources.skipping import for_checkpoints
from tests.folders import JOB, make_log

SIZES = [10, 10, 5, 5, 1, 45, 0, 74, 50]
"""The pieces have one file, one, two and then four, not counting the empty one."""
STARTS = np.cumsum([0, *SIZES]).tolist()
LOG = make_log(STARTS[-1])
CLEAN = LOG.set_column(0, "ts", LOG["seen"])


def write(folder, log=LOG, names=None):
    paths = [folder / name for name in names or [f"{number}.parquet" for number in range(len(SIZES))]]
    for path, start, size in zip(paths, STARTS, SIZES, strict=False):
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(log.slice(start, size), path, 20)
    return list(map(str, paths))


def chunks_of(paths, batch_rows=1000, every=None):
    source = FileSource(Files(paths), Needs((), True, frozenset(["user"]), batch_rows=batch_rows))
    return [chunk for piece in for_checkpoints(source.joined_pieces(), every) for chunk in piece.chunks()]


def test_files_are_joined_unless_they_differ(tmp_path):
    assert [len(chunk.batch) for chunk in chunks_of(write(tmp_path))] == [10, 10, 10, 170]
    paths = write(tmp_path, names=[f"a={number // 7}/{number}.parquet" for number in range(len(SIZES))])
    assert [len(chunk.batch) for chunk in chunks_of(paths)] == [10, 10, 10, 46, 124]
    pq.write_table(pq.ParquetFile(paths[7]).read().replace_schema_metadata({"by": "another"}), paths[7])
    assert [len(chunk.batch) for chunk in chunks_of(paths)] == [10, 10, 10, 46, 124]
    pq.write_table(pq.ParquetFile(paths[7]).read().select(["amount", "ts"]), paths[7])
    assert [len(chunk.batch) for chunk in chunks_of(paths)] == [10, 10, 10, 46, 74, 50]


@pytest.mark.parametrize("every", [None, 1, 23, 50])
@pytest.mark.parametrize("batch_rows", [1, 23, 62, 1000])
def test_a_cursor_learns_each_row_s_file_and_each_file_s_end(tmp_path, batch_rows, every):
    paths = write(tmp_path)
    parts = [part for chunk in chunks_of(paths, batch_rows, every) for part in chunk.by_file()]
    assert [part.file for part in parts for _ in range(len(part.batch))] == np.repeat(paths, SIZES).tolist()
    stops = np.cumsum([len(part.batch) for part in parts]).tolist()
    assert [stop for stop, part in zip(stops, parts, strict=True) if part.ends_file] == sorted(set(STARTS[1:]))
    assert pa.Table.from_batches([part.batch.cast(LOG.schema) for part in parts]).equals(LOG)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("options", [{}, {"watermark": "hindsight()"}, {"order": "arrival", "arrival": "seen"}])
def test_results_and_rows_set_aside_are_those_of_one_table(tmp_path, options, threads):
    job, files = JOB.replace(**options), np.repeat(write(tmp_path), SIZES)
    ours, expected = job.run(tmp_path, threads=threads), job.run(LOG, threads=1)
    assert ours.windows.equals(expected.windows)
    assert len(ours.rejected) > 5
    for table, wanted in ((ours.late, expected.late), (ours.rejected, expected.rejected)):
        assert table.drop_columns("_file").equals(wanted)
        assert table["_file"].to_pylist() == files[table["_row"].to_numpy()].tolist()


@pytest.mark.parametrize("batch_rows", [1, 1000])
@pytest.mark.parametrize(("row", "within", "file"), [(30, 0, 4), (31, 0, 5), (75, 44, 5), (76, 0, 7), (199, 49, 8)])
def test_an_invalid_row_is_named_by_its_own_file(tmp_path, monkeypatch, row, within, file, batch_rows):
    monkeypatch.setattr("engine._sources.contract.BATCH_BYTES", 1000 * batch_rows)
    times = pa.array(CLEAN["ts"].to_numpy(), mask=np.arange(len(LOG)) == row)
    paths = write(tmp_path, CLEAN.set_column(0, "ts", times))
    with pytest.raises(InputError, match=f"In row {row}, which is row {within} of {paths[file]} "):
        JOB.replace(on_invalid="raise").run(tmp_path)


def damage_last_group(path):
    group = pq.read_metadata(path).row_group(2)
    with open(path, "r+b") as file:
        file.seek(group.column(3).data_page_offset)
        file.write(b"\xff" * 8)


def overflow_amounts(path):
    table = pq.read_table(path)
    pq.write_table(table.set_column(3, "amount", pa.array([1 << 40] * len(table))), path)


@pytest.mark.parametrize("harm", [damage_last_group, overflow_amounts])
def test_a_bad_file_is_named_after_the_rows_before_it_and_can_be_mended(tmp_path, caplog, harm):
    caplog.set_level("INFO", "floodmark")
    paths = write(tmp_path / "log")
    files, out = Files(str(tmp_path / "log"), column_types={"amount": "int32"}), tmp_path / "out"
    options = {"checkpoint": tmp_path / "saved", "checkpoint_every": 10}
    harm(paths[7])
    with pytest.raises(InputError, match=paths[7]):
        JOB.write(files, out, **options)
    assert STARTS[7] - 10 < max(record.checkpoint["rows"] for record in caplog.records) <= STARTS[7]
    pq.write_table(LOG.slice(STARTS[7], SIZES[7]), paths[7])
    assert JOB.write(files, out, **options).rows == len(LOG)
    for name in ("late", "rejected"):
        assert pq.read_table(out / name).sort_by("_row").to_pylist() == getattr(JOB.run(files), name).to_pylist()


@pytest.mark.parametrize(("batch_rows", "every"), [(74, None), (100, None), (1000, 74), (1000, 100)])
def test_no_checkpoint_can_fall_within_a_file_that_fits_in_a_chunk(tmp_path, batch_rows, every):
    sizes = [len(chunk.batch) for chunk in chunks_of(write(tmp_path), batch_rows, every)]
    assert set(np.cumsum(sizes).tolist()) <= set(STARTS)
    assert (sum(sizes), max(sizes)) == (len(LOG), 74)


def test_a_small_file_with_an_invalid_row_can_be_replaced_under_a_checkpoint(tmp_path):
    times = pa.array(CLEAN["ts"].to_numpy(), mask=np.arange(len(LOG)) == STARTS[8] - 1)
    paths = write(tmp_path / "log", CLEAN.set_column(0, "ts", times))
    job, options = JOB.replace(on_invalid="raise"), {"checkpoint": tmp_path / "saved", "checkpoint_every": 80}
    with pytest.raises(InputError, match=paths[7]):
        job.write(tmp_path / "log", tmp_path / "out", **options)
    pq.write_table(CLEAN.slice(STARTS[7], SIZES[7]), paths[7])
    assert job.write(tmp_path / "log", tmp_path / "out", **options).rows == len(LOG)


def test_the_doctor_sees_each_file(tmp_path):
    times = np.arange(4000).reshape(4, 1000)[[0, 1, 3, 2]] * 1000
    for number, each in enumerate(times):
        pq.write_table(pa.table({"ts": pa.array(each, pa.timestamp("ms"))}), tmp_path / f"{number}.parquet")
    assert "1 file of 4 went back" in " ".join(str(doctor(Job(time="ts", window="tumbling(1m)"), tmp_path)).split())
