"""A join whose sides widen while it lives gives what it would have given with the wide types from the start."""

import tempfile
from contextlib import nullcontext
from itertools import zip_longest
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Join, Side
from engine._run.result_base import output_of
from tests.compare import rows_of
from tests.effort import examples
from tests.pools import InProcess, standing_in
from tests.spilling import spilling
from tests.widening import LABELS, NUMBERS, changing_logs, save, short_read_ahead, whole_table

pytestmark = pytest.mark.filterwarnings("ignore::engine.FloodmarkWarning")
fewer = examples(12)

SIDE = Side(time="ts", time_unit="s", key="k", watermark="bounded(8s)")
TOTALS = {"total": "sum(v_right)", "last": "last(v)", "different": "approx_distinct(v)"}
JOINS = [
    Join(SIDE, SIDE, "interval(-2s, 9s)", how="full"),
    Join(SIDE, SIDE, "asof()", how="left"),
    Join(SIDE, SIDE, "sliding(10s, 5s)", condition="v_right > v"),
    Join(SIDE, SIDE, "interval(0s, 9s)", how="left").then(window="tumbling(30s)", aggregates=TOTALS),
    Join(SIDE, SIDE, "tumbling(10s)").then(window="tumbling(30s)", aggregates=TOTALS),
]


@st.composite
def cases(draw, keys=LABELS):
    join, keys = draw(st.sampled_from(JOINS)), [draw(st.sampled_from(keys))]
    is_carried_alone = join.condition is None and "then" not in repr(join)
    values = NUMBERS if is_carried_alone else NUMBERS[1:]
    return join, draw(changing_logs(values, keys)), draw(changing_logs(values, keys))


def as_set(tables):
    """List the rows without their nulls, and with one spelling for a key and for a number."""

    def spelled(name, value):
        return name, str(value) if name == "k" else value if name.startswith("window") else float(value)

    rows = (row for table in tables for row in rows_of(table))
    return sorted(sorted(spelled(*each) for each in row.items() if each[1] is not None) for row in rows)


def results_of(*results):
    return as_set(output_of(each) for each in results)


def expected(join, left, right):
    tables = [whole_table(left), whole_table(right)]
    if tables[0]["k"].type != tables[1]["k"].type:
        tables = [each.set_column(1, "k", each["k"].cast("string")) for each in tables]
    return results_of(join.run(*tables))


@fewer
@given(cases(keys=LABELS[:2] + LABELS[3:4]), st.booleans(), st.booleans())
def test_later_pushes_may_widen(case, restores, spills):
    join, left, right = case
    with spilling(room=1 << 20) if spills else nullcontext({}) as limits:
        stream, results = join.start(**limits), []
        for left_rows, right_rows in zip_longest(left, right):
            results.append(stream.push(left=left_rows, right=right_rows))
            if restores and not spills:
                stream = join.restore(stream.snapshot())
        results.append(stream.finish())
    assert results_of(*results) == expected(join, left, right)


def test_a_word_waits_for_the_other_side_to_widen_to_text():
    stream = Join(SIDE, SIDE, "interval(0s, 9s)").start()
    stream.push(left=[{"ts": 1, "k": "word"}, {"ts": 1, "k": "7"}], right=[{"ts": 1, "k": 8}])
    assert stream.push(right=[{"ts": 2, "k": 7}]).joined["k"].to_pylist() == ["7"]
    assert stream.push(right=[{"ts": 2, "k": "word"}]).joined["k"].to_pylist() == ["word"]


@fewer
@given(cases(), st.sampled_from([1, 4]))
def test_rows_after_the_read_ahead_may_widen(case, threads):
    join, *logs = case
    with tempfile.TemporaryDirectory() as folder, short_read_ahead():
        paths = [save([row for run in log for row in run], Path(folder, f"{n}.jsonl")) for n, log in enumerate(logs)]
        assert results_of(join.run(*paths, threads=threads)) == expected(join, *logs)


@fewer
@given(cases(), st.sampled_from(["jsonl", "csv"]), st.booleans())
def test_tomorrows_files_may_widen(case, format, on_ray):
    join, *logs = case
    nights, options = max(map(len, logs)), {"ray": "auto"} if on_ray else {}
    with tempfile.TemporaryDirectory() as name, standing_in(InProcess(2), 5) if on_ray else nullcontext():
        folder = Path(name)
        for night, both in enumerate(zip_longest(*logs), 1):
            for side, rows in zip(("left", "right"), both, strict=True):
                if rows is not None:
                    save(rows, folder / side / f"{night}.{format}")
            sources = folder / "left", folder / "right"
            join.write(*sources, folder / "out", checkpoint=folder / "saved", finish=night == nights, **options)
        written = pq.read_table(folder / "out" / ("windows" if "then" in repr(join) else "joined"))
    assert as_set([written]) == expected(join, *logs)
