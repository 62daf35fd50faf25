"""A followed folder counts no row twice and none from half a line, whatever its writers do."""

import gzip
import json
import os
import random
from contextlib import closing, suppress
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import Files, FloodmarkWarning, InputError, Job
from engine._run.progress import observing
from engine._sources.files import following, removed_files
from tests.effort import seeds

JOB = Job(time="ts", time_unit="s", window="tumbling(1d)", key="id", watermark="monotonic()")


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(following, "POLL_SECONDS", 0)


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "first.csv").write_text("ts,id\n1,0\n")
    return tmp_path / "logs"


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def rows_after_a_look(results):
    return list(islice(results, 6))[-1].stats.rows


def written(kind, ids):
    rows = pa.table({"ts": [1] * len(ids), "id": ids})
    lines = "".join(f"{json.dumps(row)}\n" for row in rows.to_pylist())
    texts = {
        "csv": "note,ts,id\r\n" + "".join(f'"one\n1,2,3\nline",1,{each}\r\n' for each in ids),
        "jsonl": lines,
        "json": json.dumps(rows.to_pylist(), indent=1),
    }
    if kind in texts:
        return texts[kind].encode()
    if kind == "jsonl.gz":
        return gzip.compress(lines.encode())
    sink = pa.BufferOutputStream()
    open_writer = {"parquet": pq.ParquetWriter, "arrow": pa.ipc.new_file, "arrows": pa.ipc.new_stream}[kind]
    with open_writer(sink, rows.schema) as writer:
        writer.write_table(rows)
    return sink.getvalue().to_pybytes()


TYPES = {"ts": "int64", "id": "int64"}
KINDS = ["csv", "jsonl", "json", "jsonl.gz", "parquet", "arrow", "arrows"]


class Writers:
    """Writes files a few bytes at a time, and moves them about."""

    def __init__(self, logs, rng):
        self.logs, self.rng, self.ids, self.left = logs, rng, [0], {}
        self.folder = logs / "sub"
        self.folder.mkdir()

    def step(self):
        rng, action = self.rng, self.rng.choice(["create", *["write"] * 6, "leave", "rename"])
        if action == "create" or not self.left:
            ids, kind = [100_000 + len(self.ids) + each for each in range(4)], rng.choice(["csv", "jsonl", *KINDS])
            self.ids += ids
            self.left[f"{ids[0]}.{kind}"] = written(kind, ids)
        elif action == "leave":
            self.folder = self.folder.rename(
                self.logs.parent / "sub" if self.folder.parent == self.logs else self.logs / "sub"
            )
        elif action == "rename" and (self.folder / (name := rng.choice(list(self.left)))).exists():
            (self.folder / name).rename(self.folder / f"x{name}")
            self.left[f"x{name}"] = self.left.pop(name)
        elif unfinished := [name for name, data in self.left.items() if data]:
            name = rng.choice(unfinished)
            size = rng.choice([rng.randint(1, 40), rng.randint(1, len(self.left[name]))])
            append(self.folder / name, self.left[name][:size])
            self.left[name] = self.left[name][size:]

    def finish(self):
        for name, data in self.left.items():
            append(self.folder / name, data)
        self.folder.rename(self.logs / "sub")


@pytest.mark.parametrize("seed", seeds(8))
def test_random_writers_and_restarts_give_each_row_once(logs, tmp_path, seed):
    rng, places = random.Random(seed), {"out": tmp_path / "out", "checkpoint": tmp_path / "saved"}
    writers = Writers(logs, rng)

    def act(progress):
        writers.step()
        if rng.random() < 0.05:
            raise KeyboardInterrupt

    for _ in range(4):
        try:
            with suppress(KeyboardInterrupt), observing(act):
                JOB.write(Files(logs, follow=True, column_types=TYPES), **places, checkpoint_every=rng.choice([1, 3]))
        except InputError as error:  # A file may go in the very middle of its reading.
            assert "missing from the source" in str(error) or "cannot be read" in str(error)
        writers.step()
    writers.finish()
    JOB.write(Files(logs, column_types=TYPES), **places)
    windows = pq.read_table(tmp_path / "out/windows").to_pylist()
    assert sorted((each["id"], each["count"]) for each in windows) == [(each, 1) for each in writers.ids]


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_written_slowly(logs, kind):
    data, seen = written(kind, [11, 22, 33]), set()
    with closing(JOB.replace(where="id % 11 == 0").replay(Files(logs, follow=True, column_types=TYPES))) as results:
        step = len(data) // 40 + 1
        for start in range(0, len(data), step):
            append(logs / f"slow.{kind}", data[start : start + step])
            stats = list(islice(results, 3))[-1].stats
            seen.add(stats.accepted)
    assert (stats.rows, stats.accepted) == (4, 4)
    assert seen == ({1, 2, 3, 4} if kind in ("csv", "jsonl") else {1, 4})


def test_a_last_line_waits_for_its_end_or_for_the_last_call(logs, tmp_path):
    append(logs / "first.csv", b"1,12")
    (logs / "whole.jsonl").write_text('{"ts": 1, "id": 5}')
    os.utime(logs / "first.csv", (0, 0))
    with pytest.warns(FloodmarkWarning, match="last 4 bytes"), closing(JOB.replay(Files(logs, follow=True))) as results:
        assert rows_after_a_look(results) == 2
    with closing(JOB.replay(Files(logs, follow=True, min_age="0s"))) as results:
        assert rows_after_a_look(results) == 3


def test_a_log_that_is_rotated(logs):
    with closing(JOB.replay(Files(logs, follow=True))) as results:
        assert rows_after_a_look(results) == 1
        append(logs / "first.csv", b"1,1\n")
        (logs / "first.csv").rename(logs / "first.1.csv")
        (logs / "first.csv").write_text("ts,id\n1,2\n")
        assert rows_after_a_look(results) == 3
        (logs / "first.csv").write_text("ts,id\n1,3\n1,4\n")
        with pytest.raises(InputError, match="has changed"):
            rows_after_a_look(results)


def test_a_folder_that_leaves_and_comes_back(logs, tmp_path, monkeypatch):
    monkeypatch.setattr(removed_files, "LEAST_CAPACITY", 2)
    (logs / "sub").mkdir()
    for number in range(1, 9):
        (logs / "sub" / f"{number}.csv").write_text(f"ts,id\n1,{number}\n")
    with closing(JOB.replay(Files(logs, follow=True))) as results:
        assert list(islice(results, 12))[-1].stats.rows == 9
        (logs / "sub").rename(tmp_path / "sub")
        for number in range(3):
            (logs / f"new{number}.csv").write_text(f"ts,id\n2,{number}\n")
            assert rows_after_a_look(results) == 10 + number
        (tmp_path / "sub").rename(logs / "back")
        assert rows_after_a_look(results) == 12
        logs.rename(tmp_path / "away")
        with pytest.warns(FloodmarkWarning, match="waits for it to come back"):
            rows_after_a_look(results)
        (tmp_path / "away").rename(logs)
        assert rows_after_a_look(results) == 12


def test_a_file_that_comes_back_after_it_was_forgotten_is_refused(logs, tmp_path, monkeypatch):
    monkeypatch.setattr(removed_files, "LEAST_CAPACITY", 2)
    with closing(JOB.replay(Files(logs, follow=True))) as results:
        rows_after_a_look(results)
        (logs / "first.csv").rename(tmp_path / "first.csv")
        for number in range(1, 9):
            (logs / f"{number}.csv").write_text("ts,id\n1,0\n")
            assert rows_after_a_look(results) == 1 + number
            (logs / f"{number}.csv").unlink()
        (tmp_path / "first.csv").rename(logs / "first.csv")
        with pytest.raises(InputError, match="may have been read before"):
            rows_after_a_look(results)
