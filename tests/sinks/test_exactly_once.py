"""Every built-in sink gets each row once, whatever fails and whoever else writes."""

import itertools
import shutil
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pytest

from engine import JobError, StateError
from engine._write.sink import CheckpointNumber
from tests.folders import JOB, contents
from tests.sinks import soak
from tests.sinks.calls import LOG, OUT, SAVED, Crash, Steps, nights, write
from tests.sinks.conftest import KAFKA
from tests.sinks.targets import FINAL, assert_holds, in_order

pytestmark = pytest.mark.filterwarnings("ignore:The run waits")
in_files = pytest.mark.parametrize("kind", ["parquet", "delta", "iceberg"])
upserting = pytest.mark.parametrize("kind", ["postgres", KAFKA])


def copy_run(to):
    for folder in (OUT, SAVED):
        shutil.copytree(folder, to / folder)
    shutil.copytree("logs", to / "logs")
    return to


def test_a_crash_at_any_step_of_a_delivery(target):
    """Each call gets one step further than the last, so the crash falls before and after every call of the sink."""
    seen = set()
    for step in itertools.count():
        steps = Steps(step % 13)
        with suppress(Crash):
            write(LOG, steps.on(target.sink(), "open", "check", "committed", "publish"), checkpoint_every=60)
            break
        seen.add(steps.seen[-1])
    assert len(seen) == 8
    assert_holds(target, FINAL.run(LOG).windows)


def test_a_commit_whose_answer_is_lost_is_not_repeated(target):
    steps = Steps("after publish", ConnectionError)
    write(LOG, steps.on(target.sink()), checkpoint_every=200)
    assert steps.seen.count("before publish") == 2
    assert_holds(target, FINAL.run(LOG).windows)


def test_two_runs_share_a_table(target):
    days, other = nights(2), FINAL.replace(window="tumbling(7s)")
    for day, finish in zip(days, (False, True), strict=True):
        write(day, target.sink(), finish=finish)
        write(day, target.sink(), other, Path("other"), finish=finish)
    assert_holds(target, FINAL.run(days).windows, other.run(days).windows)


@pytest.mark.parametrize("kind", ["delta", "iceberg", "postgres", KAFKA])
def test_a_second_copy_of_a_run_cannot_write(target):
    days = nights()
    write(days[0], target.sink(), finish=False)
    copy = copy_run(Path("copy"))
    # The copy commits a checkpoint of the same number, with other rows, and dies before it delivers those.
    with pytest.raises(Crash):
        write(copy / days[2], Steps(0).on(target.sink()), folder=copy, finish=False)
    stale = copy_run(Path("stale"))
    write(days[1], target.sink(), finish=False)
    for folder in (copy, stale):
        with pytest.raises(StateError, match=r"later state of this run.*second copy"):
            write(folder / days[2], target.sink(), folder=folder, finish=False)
    write(days[2], target.sink())
    assert_holds(target, FINAL.run(days).windows)


@pytest.mark.parametrize("kind", ["delta", "iceberg", "postgres", KAFKA])
@pytest.mark.parametrize("previous", [0, 1])
def test_a_copy_that_writes_between_the_question_and_the_commit_wins(target, previous):
    slow, fast, held = target.sink(), target.sink(), CheckpointNumber(previous, previous and 7)
    rows = [pa.table({"n": [each]}) for each in range(3)]
    if previous:
        fast.publish("run", CheckpointNumber(1, 7, 0), rows[0])
        fast.close()
    assert (slow.committed("run") or 0) == previous
    fast.publish("run", CheckpointNumber(2, 8, held), rows[1])
    with pytest.raises(ConnectionError):
        slow.publish("run", CheckpointNumber(3, 9, held), rows[2])
    assert slow.committed("run").stamp == 8
    assert_holds(target, *rows[1 - previous : 2])
    slow.close(), fast.close()


@pytest.mark.parametrize("kind", ["delta", "iceberg", "postgres", KAFKA])
def test_another_run_that_writes_between_the_question_and_the_commit_is_no_conflict(target):
    slow, fast, rows = target.sink(), target.sink(), pa.table({"n": [1]})
    fast.publish("other", 1, rows)
    assert slow.committed("run") is None
    fast.publish("other", 2, rows)
    slow.publish("run", 1, rows)
    assert (slow.committed("run"), fast.committed("other")) == (1, 2)
    assert_holds(target, rows, rows, rows)
    slow.close(), fast.close()


def test_a_table_that_was_made_again_has_lost_the_rows(target):
    days = nights()
    write(days[0], target.sink(), finish=False)
    target.remove()
    FINAL.write(days[0], "other", to=target.sink())
    before = contents(OUT, SAVED)
    with pytest.raises(StateError, match=r"Rows are missing.*acknowledged checkpoint 1"):
        write(days[1], target.sink())
    assert contents(OUT, SAVED) == before


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_a_table_that_was_rolled_back_has_lost_the_rows(kind, target):
    days = nights()
    for day in days[:2]:
        write(day, target.sink(), finish=False)
    if kind == "delta":
        target.table().restore(0)
    else:
        target.table().manage_snapshots().rollback_to_snapshot(target.table().snapshots()[0].snapshot_id).commit()
    FINAL.write(days[0], "other", to=target.sink())
    with pytest.raises(StateError, match="Rows are missing"):
        write(days[2], target.sink())


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_a_compaction_and_an_expiry_between_nights_change_nothing(target):
    days = nights()
    for day in days:
        write(day, target.sink(), finish=day == days[-1], checkpoint_every=70)
        target.rewrite()
    assert_holds(target, FINAL.run(days).windows)


@in_files
def test_a_rewind_removes_only_this_runs_later_rows(target):
    days, other = nights(), FINAL.replace(window="tumbling(7s)")
    write(days[0], target.sink(), finish=False, keep_checkpoints=3)
    first = target.rows()
    write(days[1], target.sink(), finish=False, checkpoint_every=50)
    other.write(days[0], "other", to=target.sink())
    # With nothing to read, a rewind only removes.
    write(days[0], target.sink(), finish=False, rewind_to=1)
    schema = (others := other.run(days[0]).windows).schema
    assert_holds(target, pa.Table.from_pylist(in_order(first, schema), schema), others)
    write(days[2], target.sink(), finish=False)
    for moment in ("before rewind", "after rewind", "after publish"):
        with pytest.raises(Crash):
            write(days[1:], Steps(moment).on(target.sink(), "rewind", "publish"), rewind_to=1)
    write(days[1:], target.sink(), rewind_to=1)
    assert_holds(target, FINAL.run(days).windows, others)


@in_files
def test_a_rewind_is_refused_once_later_files_are_rewritten(kind, target):
    days = nights()
    for day in days:
        write(day, target.sink(), finish=False, keep_checkpoints=3)
    if kind == "parquet":
        sorted(target.path.iterdir())[1].rename(target.path / "merged.parquet")
    elif kind == "delta":
        target.rewrite()
    else:
        target.table().delete("user == 'user-1'")
    before, rows = contents(OUT, SAVED), len(target.rows())
    with pytest.raises(StateError, match=r"cannot remove this run's later rows.*rewritten"):
        write(days[1:], target.sink(), rewind_to=1)
    assert contents(OUT, SAVED) == before and len(target.rows()) == rows


@upserting
def test_a_sink_that_cannot_go_back_refuses_a_rewind(target):
    write(LOG, target.sink())
    with pytest.raises(JobError, match="needs every sink to go back"):
        write(LOG, target.sink(), rewind_to=1)


@upserting
@pytest.mark.parametrize(
    "options",
    [
        {"emit": "updates", "window": "session(1500ms)", "allowed_lateness": "9s", "early": "2s"},
        {"emit": "changelog", "key": ["user", "odd"], "having": "n % 2 == 1", "early": "3s"},
    ],
    ids=["merging sessions", "having"],
)
def test_results_that_update_end_as_the_final_ones(target, options, monkeypatch):
    monkeypatch.setattr("engine._sinks.postgres._UPSERT_BYTES", 1000)
    monkeypatch.setattr("engine._sinks.kafka._SLICE_BYTES", 1000)
    users = pa.array([None if each == "user-0" else each for each in LOG["user"].to_pylist()])
    log = LOG.set_column(2, "user", users)
    job = JOB.replace(columns={"odd": "None if amount % 3 == 0 else amount % 2"}, **options)
    write(log, target.sink(), job, checkpoint_every=70)
    target.is_compacted = True
    expected = job.replace(emit="final", early=None).run(log).windows
    assert expected["user"].null_count and len(job.run(log).windows) > len(expected)
    assert_holds(target, expected)


def test_a_process_that_is_killed_again_and_again(kind, new_target, tmp_path, request):
    server = request.getfixturevalue("postgres") if kind == "postgres" else None
    assert soak.soak(new_target, 3, tmp_path, server, int(bool(server)), rows=3000)["kills"] >= 3


@pytest.mark.long
def test_a_process_that_is_killed_50_times_and_its_server_too(kind, new_target, tmp_path, request):
    fixture = {"postgres": "postgres", "kafka": "own_broker"}.get(kind)
    server = fixture and request.getfixturevalue(fixture)
    print(dict(outcomes := soak.soak(new_target, 50, tmp_path, server, 3 if server else 0)))
    assert outcomes["kills that left a delivery pending"]
