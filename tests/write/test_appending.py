"""A run that follows its log appends to its last file of output."""

import json
import os
import random
import shutil
from collections import defaultdict
from contextlib import suppress

import duckdb
import polars as pl
import pyarrow.parquet as pq
import pytest

from engine import Files, Job, StateError
from engine._run.progress import observing
from engine._sources.files import following
from engine._write import appending, checkpoints, history, output

JOB = Job(time="ts", time_unit="s", window="tumbling(1s)", watermark="monotonic()", aggregates={"v": "sum(v)"})


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Follows a file to which each commit adds a line, and checks that readers always find each result once."""
    monkeypatch.setattr(following, "POLL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_RESULTS_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_COSTS_BETWEEN", 0)
    (log := tmp_path / "log" / "0.jsonl").parent.mkdir()
    log.write_text('{"ts": 0, "v": 0}\n')
    folders = {"out": tmp_path / "out", "checkpoint": tmp_path / "saved"}

    def follow(last, job=JOB, row=lambda second: {"ts": second, "v": second}, **options):
        def feed(progress):
            sent, files = len(log.read_text().splitlines()), follow.files()
            values = pq.read_table(files)["v"].to_pylist() if files else []
            assert values == sorted(set(values))
            if len(values) == progress.stats.emitted and progress.stats.rows == sent:
                if sent > last:
                    raise KeyboardInterrupt
                with log.open("a") as file:
                    print(json.dumps(row(sent)), file=file)

        with suppress(KeyboardInterrupt), observing(feed):
            job.write(Files(log.parent, follow=True), **folders, **options)

    follow.files = lambda table="windows": sorted(map(str, (folders["out"] / table).glob("*.parquet")))
    follow.sizes = lambda table="windows": [pq.read_metadata(each).num_rows for each in follow.files(table)]
    follow.write = lambda job=JOB, **options: job.write(log.parent, **folders, **options)
    follow.log = log
    return follow


def test_files_fill_up_and_every_reader_finds_each_row_once(run, monkeypatch):
    monkeypatch.setattr(appending, "MOST_ROWS", 5)
    monkeypatch.setattr(output, "_MOST_LISTED", 2)
    run(14)
    assert run.sizes() == [1, 5, 5, 3]
    run.write()
    in_duckdb = duckdb.read_parquet(run.files()).pl()["v"].to_list()
    assert in_duckdb == pl.read_parquet(run.files())["v"].to_list() == list(range(15))


@pytest.mark.filterwarnings("ignore:No row has the column")
def test_a_file_keeps_its_size_and_the_next_has_more_room(run, monkeypatch):
    """Polars finds a footer by the size that it listed, which may be that of the file before a commit."""
    monkeypatch.setattr(appending, "LEAST_BYTES", 16_000)
    sizes = defaultdict(set)

    def row(second):
        for path in run.files():
            sizes[path].add(os.path.getsize(path))
        return {"ts": second, "v": second, "text": random.Random(second).randbytes(750).hex()}

    run(30, JOB.replace(aggregates={"v": "sum(v)", "text": "collect(text)"}), row)
    (first,), (second,), *_ = list(sizes.values())[1:]
    assert second == 2 * first and run.sizes()[1] > 1 and sum(run.sizes()) == 30


def test_a_table_that_gains_a_type_or_loses_a_column_goes_on_appending(run):
    run(6, JOB.replace(aggregates={"v": "sum(v)", "n": "count()"}), lambda n: {"ts": n, "v": n + (n > 2) / 2})
    run(12, upgrade=True)
    assert run.sizes() == [1, 1, 4, 6]
    table = pq.read_table(run.files())
    assert table["v"].to_pylist() == [0, 1, 2, 3.5, 4.5, 5.5, 6.5, *range(7, 12)]
    assert table["n"].to_pylist() == [1] * 6 + [None] * 6


def test_no_file_reaches_past_the_end_of_a_call(run, monkeypatch):
    """The commit that begins the second call has no late row, and a later commit of that call has one."""

    def row(second):
        monkeypatch.setattr(history, "_FOLLOWED_CALL_SECONDS", 0 if second == 8 else 3600)
        return {"ts": 0 if second in (2, 4, 6, 10) else second, "v": second}

    monkeypatch.setattr(checkpoints, "_ROWS_SECONDS", 0)
    run(12, row=row)
    assert run.sizes("late") == [1, 2, 1]
    before = pq.read_table(run.files()).to_pylist()
    run.write(rewind_to=1, finish=False)
    assert pq.read_table(run.files()).to_pylist() == before
    assert pq.read_table(run.files("late"))["_row"].to_pylist() == [2, 4, 6, 10]


@pytest.mark.parametrize("restored", ["out", "saved"])
def test_a_folder_from_before_an_append_is_refused(run, tmp_path, restored):
    """The last file has the same name and size in both, and going on would lose its latest rows or repeat them."""

    def row(second):
        if second == 4:
            shutil.copytree(tmp_path / restored, tmp_path / "backup")
        return {"ts": second, "v": second}

    run(6, row=row)
    shutil.rmtree(tmp_path / restored)
    (tmp_path / "backup").rename(tmp_path / restored)
    with pytest.raises(StateError, match=r"part-000001.* is missing or has changed"):
        run.write()


@pytest.mark.parametrize("is_staging_lost", [False, True])
def test_a_crash_between_the_commit_of_an_append_and_its_publishing(run, tmp_path, monkeypatch, is_staging_lost):
    publish = output.OutputFolder.publish

    def crash(folder, manifest):
        if manifest.stats["emitted"] == 4:
            raise KeyboardInterrupt
        publish(folder, manifest)

    with monkeypatch.context() as patch:
        patch.setattr(output.OutputFolder, "publish", crash)
        run(6)
    assert run.sizes() == [1, 2]
    if is_staging_lost:
        shutil.rmtree(tmp_path / "out" / output.STAGING)
        with pytest.raises(StateError, match="is missing or has changed"):
            run.write()
    else:
        run.write()
        assert pq.read_table(run.files())["v"].to_pylist() == list(range(5))


def test_a_last_file_that_a_consumer_has_taken_is_not_appended_to(tmp_path):
    pq.write_table(pl.DataFrame({"v": [1]}).to_arrow(), staged := tmp_path / "staged")
    assert appending.Appender().appended(tmp_path / "taken", staged) is None and staged.exists()
