"""Whatever schemas a run has written, each table of its output is one table to pyarrow, Polars and DuckDB."""

import itertools
import math
import random
import shutil
import tarfile
from contextlib import chdir, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import InputError, Job, StateError
from engine._run.results import Stats
from engine._write import parts
from engine._write.folder import Folder
from engine._write.history import ResumeOptions
from engine._write.tables import ResultWriter
from tests.effort import seeds
from tests.folders import contents
from tests.stored import outputs
from tests.stored.outputs import FIRST, FOLDERS, UPGRADED, arrive
from tests.write.test_checkpoints import Crash, break_disk, in_tmp_path, manifest, quick_disk  # noqa: F401

OUT, SAVED = Path("out"), Path("saved")


def one_table(name="windows"):
    """Read the folder with the defaults of each library."""
    folder = OUT / name
    files = sorted(folder.glob("*.parquet"))
    table = pq.read_table(folder)
    assert {pq.read_schema(path).remove_metadata() for path in files} == {table.schema.remove_metadata()}
    expected = len(table), [(name, table[name].null_count) for name in table.column_names]
    if pa.uuid() not in table.schema.types or not pl.__version__.startswith("1."):  # Polars 1.30 reads no UUID.
        frame = pl.read_parquet(folder)
        assert (len(frame), [(each.name, each.null_count()) for each in frame]) == expected
    other = duckdb.sql(f"from '{folder}/*.parquet'").to_arrow_table()
    assert (len(other), [(name, other[name].null_count) for name in other.column_names]) == expected
    return table


@contextmanager
def call(*, checkpoint=SAVED, follows=False, **resume):
    """Yield a function that commits tables as one call's windows, with no job behind them."""

    def commit(*tables, status="running" if follows else "waiting"):
        writer = ResultWriter(folder.staging)
        for table in tables:
            writer.add_table("windows", table)
        folder.commit(writer.take(), {}, Stats(), status, lambda file, pages: None)

    with Folder({}, OUT, checkpoint, ResumeOptions(**resume), overwrite=False, follows=follows) as folder:
        folder.begin()
        yield commit


def column(values, type=None):
    return pa.table({"v": pa.array(values, type)})


NOON, FAR = datetime(2025, 1, 1, 12), datetime(9999, 1, 1)
UTC_MS = pa.timestamp("ms", "UTC")
CHANGES = {
    "null to text": (column([None]), column(["a"]), {"v": [None, "a"]}),
    "null to a list": (column([None]), column([[1, 2]], pa.list_(pa.int8(), 2)), {"v": [None, [1, 2]]}),
    "all-null text to integers": (column([None], pa.string()), column([1]), {"v": [None, 1]}),
    "integers to floats": (column([1]), column([2.5]), {"v": [1.0, 2.5]}),
    "floats to integers": (column([2.5]), column([1]), {"v": [2.5, 1.0]}),
    "integers to decimals": (column([10]), column([Decimal("2.5")]), {"v": [Decimal(10), Decimal("2.5")]}),
    "decimals that fit 38 digits": (
        column([10], pa.decimal128(38, 0)),
        column([Decimal("0.5")], pa.decimal256(50, 4)),
        {"v": [Decimal(10), Decimal("0.5")]},
    ),
    "floats to text": (column([1.5]), column(["a"]), {"v": ["1.5", "a"]}),
    "booleans to text": (column([True]), column(["a"]), {"v": ["true", "a"]}),
    "a finer unit": (column([NOON], pa.timestamp("s")), column([NOON], pa.timestamp("us")), {"v": [NOON, NOON]}),
    "a zone": (column([None], pa.timestamp("ms")), column([NOON], UTC_MS), {"v": [None, NOON.replace(tzinfo=UTC)]}),
    "no zone yet": (
        column([NOON], UTC_MS),
        column([None], pa.timestamp("ms")),
        {"v": [NOON.replace(tzinfo=UTC), None]},
    ),
    "a field": (
        column([{"b": 1}, None]),
        column([{"a": "x", "b": 2.5}]),
        {"v": [{"a": None, "b": 1.0}, None, {"a": "x", "b": 2.5}]},
    ),
    "a field in a list": (
        column([[{"b": 1}]]),
        column([[{"a": "x", "b": 2}]]),
        {"v": [[{"a": None, "b": 1}], [{"a": "x", "b": 2}]]},
    ),
    "other columns": (
        pa.table({"a": [1], "b": [2]}),
        pa.table({"c": [3], "b": [4]}),
        {"c": [None, 3], "b": [2, 4], "a": [1, None]},
    ),
    "integers that no float holds": (
        column([2**53 + 1]),
        column([0.5]),
        {"v": [2.0**53, 0.5], "v_int64": [2**53 + 1, None]},
    ),
    "no common type": (column([1]), column([NOON]), {"v": [None, NOON], "v_int64": [1, None]}),
    "a time out of range": (
        column([FAR], pa.timestamp("ms")),
        column([None], pa.timestamp("ns")),
        {"v": [None, None], "v_timestamp": [FAR, None]},
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_two_schemas_become_one_and_a_rewind_undoes_it(change):
    first, second, expected = CHANGES[change]
    with call(checkpoint=None) as commit:
        commit(first, second)
    together = one_table()
    assert together.to_pydict() == expected and together.column_names == list(expected)
    shutil.rmtree(OUT)
    with call(keep=2) as commit:
        commit(first)
    before = one_table()
    with call() as commit:
        commit(second)
    assert one_table() == together
    with call(rewind_to=1) as commit:
        commit()
    assert one_table() == before


def test_decimals_are_wide_only_if_a_value_needs_it():
    with call() as commit:
        commit(column([1], pa.decimal128(38, 0)), column([10**40], pa.decimal256(50, 0)))
    assert pq.read_table(OUT / "windows")["v"].to_pylist() == [1, 10**40]


COLUMNS = [
    pa.nulls(2),
    pa.array([None, None], pa.string()),
    pa.array([7, None], pa.int8()),
    pa.array([2**62 + 1, -1]),
    pa.array([2**64 - 1, 0], pa.uint64()),
    pa.array([0.1, -math.inf]),
    pa.array([0.1, None], pa.float32()),
    pa.array([Decimal("1.25"), None]),
    pa.array([True, False]),
    pa.array(["007", "a"]),
    pa.array(["007", None]).dictionary_encode(),
    pa.array(["b", None], pa.string_view()),
    pa.array([b"\xff", None]),
    pa.array([NOON, FAR], pa.timestamp("ms")),
    pa.array([1000, None], pa.timestamp("ns")),
    pa.array([NOON, None], UTC_MS),
    pa.array([NOON.date(), None]),
    pa.array([timedelta(1), None]),
    pa.array([[1, None], None]),
    pa.array([[0.5], []]),
    pa.array([[], None]),
    pa.array([[1, 2], [3, 4]], pa.list_(pa.int64(), 2)),
    pa.array([{"x": 1, "y": None}, None]),
    pa.array([{"z": [1], "x": "a"}, {"z": None, "x": None}]),
    pa.array([{"x": 1}, {"x": 2}], pa.struct([pa.field("x", pa.int32(), nullable=False)])),
    pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int64())),
    pa.array([[("k", 0.5)], []], pa.map_(pa.string(), pa.float64())),
    pa.ExtensionArray.from_storage(pa.uuid(), pa.array([bytes(16), None], pa.binary(16))),
]


@pytest.mark.parametrize("seed", seeds(10))
def test_any_series_of_schemas_is_one_table_and_loses_nothing(seed):
    """Going back gives exactly each earlier table, so no conversion can have lost a value."""
    rng = random.Random(seed)
    kinds = [(name, rng.sample(COLUMNS, 3)) for name in ("a", "b", "c", "a_int64")]

    def table():
        return pa.table({name: rng.choice(choices) for name, choices in rng.sample(kinds, rng.randint(2, 4))})

    with call(keep=3) as commit:
        commit(table())
    first = one_table()
    with call() as commit:
        commit(table(), table())
    second = one_table()
    with call() as commit:
        pair = table(), table()
        for status in ("running", "running", "running", "waiting"):
            commit(rng.choice(pair), status=status)
    assert len(one_table()) == 14
    for number, then in ((2, second), (1, first)):
        with call(rewind_to=number) as commit:
            commit()
        assert pq.read_table(OUT / "windows") == then


def test_files_that_agree_are_not_opened_again(monkeypatch):
    with call() as commit:
        for number in range(20):
            commit(column([number]))
    before, read, opened = contents(OUT / "windows"), parts.PartFile.read, []
    monkeypatch.setattr(parts.PartFile, "read", lambda path: opened.append(path) or read(path))
    with call() as commit:
        for number in range(5):
            commit(column([number]))
    assert sum(path.parent.name == "windows" for path in opened) == 1
    assert before.items() <= contents(OUT / "windows").items()


def test_a_large_file_is_rewritten_a_batch_at_a_time(monkeypatch):
    monkeypatch.setattr(parts, "_BATCH_BYTES", 10_000)
    with call() as commit:
        commit(column(range(50_000)))
        commit(column([0.5]))
    metadata = pq.read_metadata(min((OUT / "windows").iterdir()))
    assert max(metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)) < 2_000
    assert one_table()["v"].to_pylist() == [*range(50_000), 0.5]


def test_files_that_a_follower_no_longer_lists_are_rewritten_unless_they_were_removed(monkeypatch):
    monkeypatch.setattr("engine._write.appending.MOST_ROWS", 1)  # Each commit then begins a file.
    with call(follows=True) as commit:
        for number in range(20):
            commit(column([number]))
    files = sorted((OUT / "windows").iterdir())
    files[0].unlink()
    with monkeypatch.context() as patch, pytest.raises(Crash), call(follows=True) as commit:
        patch.setattr("engine._write.output.make_folder", lambda path: (_ for _ in ()).throw(Crash))
        commit(column([0.5]))
    files[1].unlink()
    with call(follows=True):
        assert one_table()["v"].to_pylist() == [*range(2, 20), 0.5]
    assert len(manifest()["output"]) == 16


def test_an_added_aggregate_is_null_in_earlier_files():
    for number in range(2):
        arrive(number)
    FIRST.write("logs", **FOLDERS, finish=False)
    UPGRADED.write("logs", **FOLDERS, finish=False, upgrade=True)
    assert one_table().select(["total", "count"]).to_pylist() == [{"total": None, "count": 1}]
    arrive(2)
    UPGRADED.write("logs", **FOLDERS)
    assert one_table()["total"].to_pylist() == [None, None, 2]
    assert len(one_table("late")) == len(one_table("rejected")) == 0


def test_an_empty_file_takes_the_columns_of_later_rows():
    job = Job(time="ts", time_unit="s", window="tumbling(10s)", watermark="monotonic()")
    arrive(5)
    job.write("logs", **FOLDERS, finish=False)
    arrive(1)
    job.replace(keep=["v"]).write("logs", **FOLDERS, upgrade=True)
    assert one_table("late")["v"].to_pylist() == [1]


@pytest.mark.parametrize("crashing", [True, False], ids=["crash", "full disk"])
@pytest.mark.parametrize("rewinds", [False, True], ids=["upgrade", "rewind"])
def test_any_step_of_a_rewriting_can_fail(rewinds, crashing, monkeypatch):
    for number in range(3):
        arrive(number)
        FIRST.write("logs", **FOLDERS, finish=False, keep_checkpoints=3)
    arrive(3)
    if rewinds:
        UPGRADED.write("logs", **FOLDERS, finish=False, upgrade=True)

    def write():
        (FIRST if rewinds else UPGRADED).write("logs", **FOLDERS, upgrade=True, rewind_to=2 if rewinds else None)

    def reset(source, target):
        for folder in (OUT, SAVED):
            shutil.rmtree(f"{folder}{target}", ignore_errors=True)
            shutil.copytree(f"{folder}{source}", f"{folder}{target}")

    reset("", "-before")
    earlier = pq.read_table(OUT / "windows")
    write()
    expected = one_table()
    assert expected["count"].to_pylist() == [1] * 4 and ("total" in expected.column_names) != rewinds
    for step in itertools.count():
        reset("-before", "")
        with monkeypatch.context() as patch, suppress(Crash, StateError):
            steps = break_disk(patch, step, crashing=crashing)
            write()
        if len(steps) <= step:
            break
        if (OUT / "stats.json").exists():
            assert pq.read_table(OUT / "windows") in (earlier, expected)
        write()
        assert len({pq.read_schema(path).remove_metadata() for path in OUT.glob("windows/*")}) == 1
        assert pq.read_table(OUT / "windows") == expected


@pytest.fixture
def version_2():
    with tarfile.open(Path(outputs.__file__).parent / "v2/outputs.tar.xz") as archive:
        archive.extractall()


@pytest.mark.usefixtures("version_2")
def test_a_mixed_folder_of_version_2_is_mended_even_by_a_call_with_nothing_to_read():
    with chdir("nightly"):
        assert "total" not in pq.read_table(OUT / "windows").column_names
        UPGRADED.write("logs", **FOLDERS, finish=False)
        assert one_table()["total"].to_pylist() == [None, None]
        arrive(3)
        UPGRADED.write("logs", **FOLDERS, keep_checkpoints=3)
        assert one_table()["total"].to_pylist() == [None, None, 2, 3]
        FIRST.write("logs", **FOLDERS, rewind_to=1)
        assert one_table() == FIRST.run("logs").windows.cast(one_table().schema)


@pytest.mark.usefixtures("version_2")
def test_a_followed_run_of_version_2_is_mended_and_cannot_go_back_past_a_file_that_it_forgot():
    with chdir("followed"):
        with pytest.raises(InputError, match="removed from the followed folder"):
            FIRST.write("logs", **FOLDERS, rewind_to=1)
        UPGRADED.write("logs", **FOLDERS)
        assert one_table()["total"].to_pylist() == [None, None, *range(2, outputs.FOLLOWED_ROWS)]
        assert (manifest()["calls"], list(manifest()["kept"])) == (3, ["2"])
