"""A checkpoint's place in a table is the table's identity and version."""

import json
import random
import shutil
import subprocess
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from deltalake import convert_to_deltalake, write_deltalake

from engine import Files, InputError, JobError, Join, Side
from tests.effort import seeds
from tests.sources.tables.lakes import JOB, Delta, Iceberg, Nightly, events
from tests.sources.tables.test_delta import delete_by_vector
from tests.sources.test_following import until

pytestmark = pytest.mark.filterwarnings("ignore:Delete operation did not match")


@pytest.mark.parametrize("seed", seeds(4))
@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_random_histories_give_each_row_once(tmp_path, kind, seed):
    """A call may be refused only once the table has dropped something that tells new rows from old."""
    rng, nightly, count, taken = random.Random(seed), Nightly(tmp_path), 0, 0
    steps = ["append"] * 5 + ["call"] * 3 + ["crash", "compact", "compact", "z_order", "vacuum", "expire", "move"]
    is_mixed = is_begun = may_refuse = False
    with closing(kind(tmp_path, rng.choice([[], ["region"], ["day", "region"]]))) as lake:
        for step in ["append", *rng.choices(steps, k=18), "call"]:
            if step == "append":
                lake.append(events(range(count, count := count + rng.randint(1, 6))))
            elif step not in ("call", "crash"):
                getattr(lake, step)()
                is_mixed |= step in ("compact", "z_order")
                may_refuse |= is_mixed and (step == "expire" or (step == "vacuum" and is_begun))
            else:
                try:
                    if step == "crash":
                        nightly.interrupt(rng.choice(lake.names()), rng.randint(taken, count))
                        is_begun = True
                    else:
                        taken, is_mixed, is_begun, may_refuse = (
                            nightly.call(rng.choice(lake.names())).rows,
                            *[False] * 3,
                        )
                        assert taken == count
                except InputError as error:
                    assert may_refuse and ("history" in str(error) or "Bring" in str(error)), error
                    return
        assert nightly.ids(lake.path) == list(range(count))
        assert JOB.replace(window="tumbling(1s)").run(lake.path).stats.late == 0


@pytest.mark.parametrize("rewrite", ["compact", "z_order"])
def test_rows_that_were_compacted_and_vacuumed_before_they_were_read(make_lake, nightly, rewrite):
    lake = make_lake("region")
    lake.append(events(range(6), [1, 2, 3, 50, 51, 52]))
    nightly.call(lake.path)
    lake.append(events(range(6, 10), [60, 2, 61, 51]))
    getattr(lake, rewrite)()
    lake.append(events([10, 11], [62, 63]))
    lake.compact()
    lake.vacuum()
    assert nightly.ids(lake.path) == list(range(12))


def test_rows_that_statistics_cannot_tell_apart_are_refused_until_their_file_is_back(lake, nightly, tmp_path):
    lake.append(events([2, 4]))
    nightly.call(lake.path)
    lake.append(events([0, 6]))
    lake.compact()
    backup = shutil.copytree(lake.path, tmp_path / "backup")
    lake.vacuum()
    with pytest.raises(InputError, match=r"rewrote new rows together.* a vacuum"):
        nightly.call(lake.path)
    assert nightly.ids(backup) == [0, 2, 4, 6]


@pytest.mark.parametrize("kind", [Delta, Iceberg, lambda folder: Iceberg(folder, **{"format-version": "1"})])
def test_appends_are_read_once_their_commits_have_expired(tmp_path, nightly, kind):
    with closing(kind(tmp_path)) as lake:
        for night in range(3):
            for start in range(night * 6, night * 6 + 6, 2):
                lake.append(events([start, start + 1]))
            lake.expire()
            assert nightly.call(lake.path).this_call.rows == 6
        lake.append(events([18]))
        lake.compact()
        lake.append(events([19]))
        lake.expire()
        with pytest.raises(InputError, match="history no longer goes back"):
            nightly.call(lake.path)


@pytest.mark.parametrize("change", ["delete", "overwrite"])
def test_a_commit_that_changes_rows_that_were_read(lake, nightly, change):
    lake.append(events([0, 1]))
    nightly.call(lake.path)
    lake.append(events([2, 3]))
    lake.delete("id = 1") if change == "delete" else lake.overwrite(events(range(4)))
    lake.append(events([4]))
    with pytest.raises(InputError, match=r"(Version 3|Snapshot [0-9]+) \(\w+\) of the .* deletes or changes rows"):
        nightly.call(lake.path)
    assert nightly.call(Files(lake.path, skip_changes=True)).rows == 5
    assert nightly.ids(lake.path) == [0, 1, 2, 3, 4]


def test_an_append_that_follows_a_skipped_delete_is_read_from_the_command_line(lake, nightly):
    flags = ["--time", "ts", "--time-unit", "s", "--window", "tumbling(1000d)", "--watermark", "monotonic()"]
    lake.append(events([0, 1]))
    nightly.call(lake.path)
    lake.delete("id < 2")
    lake.append(events([2]))
    command = [sys.executable, "-m", "engine", "run", lake.path, *flags, "--key", "id", "--no-finish", "--skip-changes"]
    folders = ["--out", nightly.out, "--checkpoint", nightly.saved]
    subprocess.run([*command, *folders], cwd=Path(__file__).parents[3], check=True, capture_output=True)
    assert nightly.ids(lake.path) == [0, 1, 2]


def test_rows_that_are_deleted_before_they_are_read_are_no_error(lake, nightly):
    lake.append(events([0, 1]))
    nightly.call(lake.path)
    lake.append(events([2, 3]))
    lake.delete("id = 3")
    assert nightly.ids(lake.path) == [0, 1, 2]


def test_a_deletion_vector_is_kept_through_a_crash(tmp_path, nightly):

    write_deltalake(tmp_path / "table", events(range(8)))
    delete_by_vector(tmp_path / "table", [1, 6])
    nightly.interrupt(tmp_path / "table", 3)
    assert nightly.ids(tmp_path / "table") == [0, 2, 3, 4, 5, 7]


def test_a_restore_brings_back_no_row_twice(tmp_path, nightly):
    lake = Delta(tmp_path)
    lake.append(events([0, 1]))
    nightly.call(lake.path)
    lake.delete("id < 2")
    nightly.call(Files(lake.path, skip_changes=True))
    lake.table.restore(1)
    with pytest.raises(InputError, match="RESTORE"):
        nightly.call(lake.path)
    assert nightly.ids(Files(lake.path, skip_changes=True)) == [0, 1]


def test_another_table_or_an_earlier_state_is_refused(lake, nightly, tmp_path):
    lake.append(events([0]))
    earlier = shutil.copytree(lake.path, tmp_path / "earlier")
    lake.append(events([1]))
    nightly.call(lake.path)
    with pytest.raises(InputError, match="at the earlier version"):
        nightly.call(earlier)
    with pytest.raises(InputError, match="lies in a table that the checkpoint has read"):
        nightly.call(next(lake.path.rglob("*.parquet")))
    lake.make_again()
    lake.append(events([2]))
    with pytest.raises(InputError, match="another table"):
        nightly.call(lake.path)


def test_parts_of_a_table_and_then_the_whole(make_lake, nightly):
    lake = make_lake("region")
    lake.append(events(range(4)))
    a, b = (next(lake.path.rglob(f"region={name}")) for name in "ab")
    assert nightly.call(a).rows == 2
    lake.append(events([4, 5]))
    assert nightly.call(f"{b}/*.parquet").rows == 5
    lake.compact()
    assert nightly.call(lake.path).rows == 6
    lake.append(events([6, 7]))
    assert nightly.call(Files(lake.path, exclude="region=b")).rows == 7
    assert nightly.ids([a, b]) == list(range(8))


def test_files_that_are_made_into_a_table_are_not_read_again(tmp_path, nightly):
    (folder := tmp_path / "logs").mkdir()
    pq.write_table(events([0, 1]), folder / "1.parquet")
    nightly.call(folder)
    pq.write_table(events([2]), folder / "2.parquet")
    convert_to_deltalake(folder)
    assert nightly.ids(folder) == [0, 1, 2]


def test_the_place_does_not_grow_with_the_table(lake, nightly):
    sizes = []
    for night in range(6):
        lake.append(events([night]))
        nightly.call(lake.path)
        place = json.loads((nightly.saved / "checkpoint.json").read_text())["checkpoint"]["input"]
        sizes.append(len(json.dumps(place)))
    assert max(sizes) - min(sizes) < 10


@pytest.mark.parametrize("options", [{"watermark": "hindsight()"}, {"align": "1s"}])
def test_a_job_that_looks_ahead_goes_on_at_the_version_that_it_began(make_lake, tmp_path, options):
    lake, nightly = make_lake("region"), Nightly(tmp_path, JOB.replace(**options))
    for start in 0, 4:
        lake.append(events(range(start, start + 4)))
    nightly.interrupt(lake.path, 3, finish=True)
    lake.compact()
    copy = shutil.copytree(lake.path, tmp_path / "copy")
    lake.append(events([8]))
    with pytest.raises(InputError, match="is new since the checkpoint"):
        nightly.call(lake.path, finish=True)
    assert nightly.ids(copy) == list(range(8))


def test_a_join_of_a_table_with_itself_goes_on_across_a_compaction(make_lake, tmp_path):
    lake, side = make_lake("region"), Side(time="ts", time_unit="s", key="id", watermark="monotonic()")
    join, places = Join(side, side, "interval(0s, 1s)"), {"out": tmp_path / "out", "checkpoint": tmp_path / "saved"}
    for night in range(3):
        lake.append(events(range(night * 4, night * 4 + 4)))
        lake.compact()
        join.write(lake.path, lake.table, **places, finish=night == 2)
    assert sorted(pq.read_table(tmp_path / "out/joined")["id"].to_pylist()) == list(range(12))


@pytest.mark.parametrize("name", ["path", "table"])
def test_a_table_is_followed(make_lake, name):
    lake = make_lake("region")
    lake.append(events(range(4)))
    with closing(JOB.replace(window="tumbling(1s)").replay(Files(getattr(lake, name), follow=True))) as results:
        next(results)
        for count in 8, 12:
            lake.append(events(range(count - 4, count)))
            lake.compact()
            until(results, lambda each, count=count: each.stats.rows >= count)
        stats = list(islice(results, 2))[-1].stats
        assert (stats.rows, stats.late) == (12, 0)
        lake.delete("id = 1")
        with pytest.raises(InputError, match="deletes or changes rows"):
            list(islice(results, 3))


def test_one_state_of_a_table_cannot_be_followed(tmp_path):
    with closing(Iceberg(tmp_path)) as lake, pytest.raises(JobError, match="never changes"):
        next(JOB.replay(Files(lake.table.metadata_location, follow=True)))
    for version in 1, "1":
        with pytest.raises(JobError, match="never changes"):
            Files(tmp_path, version=version, follow=True)
