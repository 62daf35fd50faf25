"""A call that is refused leaves both folders as they were, byte for byte."""

import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import FloodmarkError, InputError, Job, Join, Side, StateError
from tests.folders import contents, visible
from tests.pools import InProcess, standing_in
from tests.write.test_checkpoints import in_tmp_path, quick_disk, spoil  # noqa: F401

OUT, SAVED, LOGS = Path("out"), Path("saved"), Path("logs")
SIDE = {"time": "ts", "key": "k", "watermark": "bounded(15s)"}
SPILL = {"memory_limit": "2MB", "spill": "spill"}


def night(number, folder=LOGS, *, bad=False):
    times = [10 * number + second for second in range(10)] + ([None] if bad else [])
    folder.mkdir(exist_ok=True)
    table = pa.table({"ts": pa.array(times, pa.timestamp("s")), "k": [row % 3 for row in range(len(times))]})
    pq.write_table(table, folder / f"{number}.parquet")
    return folder / f"{number}.parquet"


def job_writer(source=LOGS, out=OUT, changes=None, **arguments):
    job = Job(**SIDE | {"window": "tumbling(10s)"} | (changes or {}))
    return job.write(source, out, **{"checkpoint": SAVED, "finish": False} | arguments)


def join_writer(source=LOGS, out=OUT, changes=None, *, right=None, **arguments):
    join = Join(Side(**SIDE | (changes or {})), Side(**SIDE), "interval(0s, 5s)")
    return join.write(source, right or source, out, **{"checkpoint": SAVED, "finish": False} | arguments)


def everything():
    """Folders count too, and so does anything that a call makes beside the two."""
    paths = (path for path in Path().rglob("*") if path.parts[0] not in ("logs", "right", "spill"))
    return {path for path in paths if path.suffix != ".lock"}, contents(OUT, SAVED)


def refused(write, error=FloodmarkError, match=None, **arguments):
    before = everything()
    with pytest.raises(error, match=match):
        write(**arguments)
    assert everything() == before


def damage(pattern):
    for path in SAVED.glob(pattern):
        spoil(path, path.stat().st_size // 2, path.stat().st_size // 2 + 64)


def add_many_keys(keys=20_000):
    pq.write_table(pa.table({"ts": pa.array([90] * keys, pa.timestamp("s")), "k": range(keys)}), LOGS / "9.parquet")


HARMS = {
    "a bad row": lambda: night(9, bad=True),
    "an unreadable file": lambda: spoil(night(9), 4, 100),
    "the memory limit": add_many_keys,
    "damaged pages": lambda: damage("*.pages"),
    "a damaged snapshot": lambda: damage("*.snapshot"),
    "a changed file": lambda: night(0, bad=True),
    "a removed file": lambda: (LOGS / "2.parquet").unlink(),
    "removed output": lambda: min(OUT.glob("*/part-000000*")).unlink(),
    "foreign output": lambda: shutil.copy(LOGS / "0.parquet", min(OUT.glob("*late")) / "mine.parquet"),
}
WRONG_ARGUMENTS = {
    "the memory limit": {"memory_limit": "100KB", "spill": None},
    "another output folder": {"out": "elsewhere/out"},
    "an unknown call": {"rewind_to": 7},
    "another key": {"changes": {"key": "ts"}},
    "an unknown column": {"changes": {"where": "absent > 1"}, "finish": True},
}


@pytest.mark.parametrize("write", [job_writer, join_writer], ids=["job", "join"])
@pytest.mark.parametrize("fault", HARMS | WRONG_ARGUMENTS)
def test_a_refused_call_changes_nothing_whatever_else_it_asks_for(fault, write, monkeypatch):
    monkeypatch.setattr("engine._snapshot.pages.LEAST_BYTES", 1)
    rng = random.Random(fault + write.__name__)
    for number in range(3):
        night(number)
        write(keep_checkpoints=3)
    night(3)
    call = rng.randint(1, 2)
    if fault in HARMS:
        HARMS[fault]()
    needed = WRONG_ARGUMENTS.get(fault, {})
    for rewind in ({}, *({"rewind_to": call, "checkpoint_every": every} for every in (None, 4))):
        choices = [
            {"upgrade": True, "changes": {"watermark": "bounded(20s)"}},
            {"overwrite": True},
            {"keep_checkpoints": 1},
            {"finish": True},
            {"threads": 1},
            SPILL,
        ]
        asked = {name: value for choice in rng.sample(choices, rng.randint(1, 5)) for name, value in choice.items()}
        refused(write, **rewind | asked | needed)


@pytest.fixture
def pool():
    with standing_in(InProcess(2)):
        yield


@pytest.mark.usefixtures("pool")
@pytest.mark.parametrize("write", [job_writer, join_writer], ids=["job", "join"])
@pytest.mark.parametrize("resources", [{}, SPILL, {"ray": "auto"}], ids=["in memory", "spilled", "ray"])
@pytest.mark.parametrize("more", [True, False], ids=["with rows to read", "alone"])
def test_a_rewind_to_damaged_pages_leaves_the_later_state_good(write, resources, more, monkeypatch):
    monkeypatch.setattr("engine._snapshot.pages.LEAST_BYTES", 1)
    for number in range(4):
        write(source=night(number), keep_checkpoints=4, **resources)
    damage("state-000001-*.pages")
    source = LOGS if more else LOGS / "0.parquet"
    refused(write, StateError, r"state-000001-\w+\.pages", source=source, rewind_to=1, **resources)
    assert write(finish=True, **resources).emitted == write(out="whole", checkpoint=None, finish=True).emitted


@pytest.mark.parametrize("checkpoint", [None, "new/saved"])
@pytest.mark.parametrize("out", [OUT, "new/out"])
def test_a_refused_first_call_leaves_no_folder_and_overwrites_nothing(checkpoint, out):
    night(0)
    job_writer()
    night(1, bad=True)
    refused(job_writer, InputError, out=out, checkpoint=checkpoint, overwrite=True, finish=True)


def test_a_rewind_names_a_retired_file_that_is_gone_and_takes_it_back_under_any_name():
    for number in range(3):
        job_writer(night(number), keep_checkpoints=3)
    Path("logs/0.parquet").unlink()
    Path("logs/1.parquet").rename("moved.parquet")
    refused(job_writer, InputError, r"logs/1\.parquet was read after call 1", source="logs/2.parquet", rewind_to=1)
    assert job_writer(["moved.parquet", "logs/2.parquet"], rewind_to=1, finish=True).accepted == 30


def test_a_file_with_no_rows_in_place_of_a_removed_one_lets_a_rewind_go_on_without_its_rows():
    for number in range(3):
        night(number)
        job_writer(keep_checkpoints=3)
    Path("logs/1.parquet").unlink()
    refused(job_writer, InputError, "put a file with no rows in its place", rewind_to=1)
    pq.write_table(pq.read_table("logs/0.parquet")[:0], "logs/1.parquet")
    assert job_writer(rewind_to=1, finish=True).rows == sum(visible(OUT, "windows")["count"].to_pylist()) == 20


@pytest.mark.parametrize("folder", ["logs", "right"])
def test_a_rewind_names_a_removed_file_of_either_side(folder):
    for number in range(2):
        night(number)
        join_writer(right=night(number, Path("right")).parent, keep_checkpoints=2)
    Path(folder, "1.parquet").unlink()
    refused(join_writer, InputError, rf"{folder}/1\.parquet was read after call 1", right="right", rewind_to=1)
