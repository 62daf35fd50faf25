"""A join is DuckDB's join of the rows that were not late, however the two logs interleave."""

import tempfile
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Job
from engine._spec.matches import Asof, Interval
from tests.compare import assert_same_windows, rows_of
from tests.effort import examples
from tests.exported import for_parquet
from tests.joins.oracle import JoinCase, actual, assert_accounts, expected, join_cases, late_ids, watermarks_of
from tests.pools import InProcess, standing_in
from tests.spilling import rooms, spilling

threads = st.sampled_from([1, 3])
fewer = examples(12)


@pytest.fixture(autouse=True, scope="module")
def paths_of_large_logs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("engine._operators.join_node.SPLIT_AT_ROWS", 12)
        patch.setattr("engine._operators.join._MOST_PAIRS", 23)
        patch.setattr("engine._operators.join._FEW_PAIRS", 2)
        patch.setattr("engine._operators.join._FEW_PAIRS_PER_ROW", 0)
        patch.setattr("engine._operators.join._LINK_STEPS", (3, 1))
        patch.setattr("engine._join.probing._LEAST_PAIRS", 4)
        patch.setattr("engine._join.store._SMALL_ROWS", 6)
        patch.setattr("engine._graph.contract.OUTPUT_BYTES", 600)
        yield


def slices(data, log):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(log)), max_size=7)))
    return [log[start:stop] for start, stop in pairwise([0, *cuts, len(log)])]


def interleaved(data, case):
    """Each push as a side and its rows."""
    parts = {name: slices(data, log) for name, log in zip(("left", "right"), case.logs, strict=True)}
    order = data.draw(st.permutations([name for name, some in parts.items() for _ in some]))
    return [(name, parts[name].pop(0)) for name in order]


def streamed(data, case, join, **spill):
    stream = join.start(threads=data.draw(threads), **spill)
    for name, rows in interleaved(data, case):
        yield name, len(rows), stream.push(**{name: rows})
        if data.draw(st.integers(0, 3)) == 3:
            saved = stream.snapshot()
            if spill:
                assert stream.explain() == join.restore(saved).explain()
                stream.finish()
            stream = join.restore(saved, threads=data.draw(threads), **spill)
    yield None, 0, stream.finish()


@pytest.mark.parametrize("kind", ["interval", "asof", "window"])
@examples(30)
@given(data=st.data())
def test_a_stream_gives_the_batch_answer(kind, data):
    case = data.draw(join_cases([kind]))
    results = [result for *_, result in streamed(data, case, case.join)]
    assert actual(case, *(each.joined for each in results)) == expected(case)
    assert_accounts(case, results[-1].stats)
    late = [row["_row"] for each in results for row in rows_of(each.right.late)]
    assert late == late_ids(case.join.right, case.logs[1])


def is_final(join, row, left, right, marks):
    """Whether no row at or after the watermarks can change a row of the answer so far."""
    match, (left_id, right_id, end) = join.match, row
    time = None if left_id is None else left[left_id]["ts"]
    own, side = (right[right_id], join.right) if left_id is None else (left[left_id], join.left)
    if any(own[name] is None for name in side.key):
        return True
    if not isinstance(match, Asof):
        if join.how == "semi" or None not in (left_id, right_id):
            return True
        if isinstance(match, Interval):
            return marks[0] > own["ts"] - match.low.nanos if left_id is None else marks[1] > time + match.high.nanos
        return marks[left_id is not None] >= end
    if not match.looks_forward:
        return marks[1] >= time if match.strict else marks[1] > time
    if right_id is None:
        return bool(match.within) and marks[1] > time + match.within.nanos
    distance = abs(right[right_id]["ts"] - time)
    return marks[1] >= time + distance and (match.forward or marks[1] > time)


@examples(20)
@given(st.data())
def test_a_row_is_emitted_as_soon_as_it_is_final(data):
    case = data.draw(join_cases(sizes=(2, 10, 40)))
    if isinstance(case.join.match, Asof) and case.join.how == "semi":
        case.join = case.join.replace(how="inner")
    join, logs, tables, taken = case.join, list(map(rows_of, case.logs)), [], [0, 0]
    stream = join.start(*(log.schema for log in case.logs))
    for name, rows in interleaved(data, case):
        tables.append(stream.push(**{name: rows}).joined)
        taken[name == "right"] += len(rows)
        marks = [
            watermarks_of(side, [row["ts"] for row in log[:count]])[-1]
            for side, log, count in zip((join.left, join.right), logs, taken, strict=True)
        ]
        so_far = expected(JoinCase(join, [log[:count] for log, count in zip(case.logs, taken, strict=True)]))
        assert set(actual(case, *tables)) == {row for row in so_far if is_final(join, row, *logs, marks)}


@examples(30)
@given(join_cases(sizes=(0, 10, 150, 400)), st.data())
def test_run_gives_the_batch_answer(case, data):
    sources = [
        pa.concat_tables(parts) if data.draw(st.booleans()) else iter(parts)
        for parts in (slices(data, log) for log in case.logs)
    ]
    result = case.join.run(*sources, threads=data.draw(threads))
    assert actual(case, result.joined) == expected(case)
    assert_accounts(case, result.stats)
    assert result.stats.emitted == len(result.joined)


LATER = {"key": "v", "aggregates": {"n": "count()", "ids": "collect(id)", "last": "last(note_a)"}}


def later_options(data, join):
    window = data.draw(st.sampled_from(["tumbling(5s)", "sliding(6s, 2s)", "session(2s)"]))
    aggregates = data.draw(st.sampled_from([LATER["aggregates"], {"n": "count()", "total": "sum(id)"}]))
    shows_right = join.how not in ("semi", "anti") and "ids" in aggregates
    return LATER | {
        "window": window,
        "aggregates": aggregates | ({"rights": "collect(id_right)"} if shows_right else {}),
    }


def windows_of_batch(case, options):
    joined = case.join.run(*case.logs).joined
    has_right = "id_right" in joined.column_names
    time = pa.compute.coalesce(*(joined[name].cast(pa.timestamp("ms")) for name in ["ts", *["ts_right"] * has_right]))
    order = [(name, "ascending") for name in ["time", "id", *["id_right"] * has_right]]
    rows = joined.select(["id", "v", "note_a", *["id_right"] * has_right]).append_column("time", time).sort_by(order)
    job = Job(time="time", **options)
    return job, rows_of(job.run(rows).windows)


@examples(30)
@given(join_cases(sizes=(2, 10, 40, 150)), st.data())
def test_then_gives_the_windows_of_the_joined_rows(case, data):
    options = later_options(data, case.join)
    job, wanted = windows_of_batch(case, options)
    results = [result for *_, result in streamed(data, case, case.join.then(**options))]
    assert_same_windows(job, [row for each in results for row in rows_of(each.windows)], wanted)
    assert results[-1].stats.emitted == len(wanted)


@fewer
@given(join_cases(sizes=(2, 10, 40, 150)), st.data())
def test_increments_go_on_here_or_on_a_pool(case, data):
    options = later_options(data, case.join) if data.draw(st.booleans()) else None
    join = case.join if options is None else case.join.then(**options)
    with tempfile.TemporaryDirectory() as name, spilling(data.draw(rooms)) as spill:
        folder, pushes = Path(name), interleaved(data, case)
        for number, (side, rows) in enumerate(pushes):
            (folder / side).mkdir(exist_ok=True)
            pq.write_table(for_parquet(rows), folder / side / f"{number:02}.parquet", row_group_size=9)
            finish = number == len(pushes) - 1
            if finish or ((folder / "left").exists() and (folder / "right").exists() and data.draw(st.booleans())):
                settings = {
                    "checkpoint": folder / "saved",
                    "checkpoint_every": 30,
                    "finish": finish,
                    "threads": data.draw(threads),
                    **data.draw(st.sampled_from([{}, spill])),
                }
                with standing_in(InProcess(3)):
                    ray = data.draw(st.sampled_from([None, "auto"]))
                    stats = join.write(folder / "left", folder / "right", folder / "out", ray=ray, **settings)
        assert_accounts(case, stats)
        assert sorted(pq.read_table(folder / "out/left_late")["_row"].to_pylist()) == late_ids(join.left, case.logs[0])
        if options is None:
            assert actual(case, pq.read_table(folder / "out/joined")) == expected(case)
        else:
            job, wanted = windows_of_batch(case, options)
            assert_same_windows(job, rows_of(pq.read_table(folder / "out/windows")), wanted)


@fewer
@given(join_cases(sizes=(2, 10, 40, 150)), st.data())
def test_rows_on_disk_change_nothing(case, data):
    options = later_options(data, case.join) if data.draw(st.booleans()) else None
    join = case.join if options is None else case.join.then(**options)
    with spilling(data.draw(rooms), data.draw(st.sampled_from([1, 20_000]))) as spill:
        if data.draw(st.booleans()):
            results = [result for *_, result in streamed(data, case, join, **spill)]
        else:
            results = list(join.replay(*(iter(slices(data, log)) for log in case.logs), **spill))
    assert_accounts(case, results[-1].stats)
    if options is None:
        assert actual(case, *(each.joined for each in results)) == expected(case)
    else:
        job, wanted = windows_of_batch(case, options)
        assert_same_windows(job, [row for each in results for row in rows_of(each.windows)], wanted)
