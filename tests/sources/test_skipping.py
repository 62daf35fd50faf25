"""Row groups that `where` excludes are counted and not read, and no result changes."""

import datetime
import decimal

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, Job, doctor, tune
from engine._plan.needs import needs_of
from engine._sources.opening import open_source
from tests.effort import examples
from tests.pools import InProcess, assert_same_folders, assert_same_stats, standing_in

DAY = 86_400_000
BASE = {"time": "ts", "window": "tumbling(1h)", "watermark": "bounded(1m)", "aggregates": {"n": "count()"}}


def excluded_rows(job, source):
    return sum(piece.rows for piece in open_source(source, needs_of(job)).pieces() if piece.excluded)


def assert_same_as_unskipped(job, source, **options):
    """A column that is computed has no statistics."""
    unskipped = job.replace(where="wanted", columns={**job.columns, "wanted": job.where})
    assert excluded_rows(unskipped, source) == 0
    ours, expected = job.run(source, **options), unskipped.run(source, **options)
    assert ours.windows.equals(expected.windows)
    assert ours.late.equals(expected.late)
    assert ours.rejected.equals(expected.rejected)
    for count in ("rows", "filtered", "accepted", "late", "rejected", "emitted", "watermark"):
        assert getattr(ours.stats, count) == getattr(expected.stats, count)
    return ours


def day_of_events(day):
    """Every tenth row is two hours late."""
    times = day * DAY + np.arange(100) * 600_000 + 7_200_000 * (np.arange(100) % 10 != 9)
    return pa.table({"ts": pa.array(times, pa.timestamp("ms", "UTC")), "size": np.arange(100) + 100 * day})


@pytest.fixture
def days(tmp_path):
    for day in range(10):
        folder = tmp_path / "log" / f"day=1970-01-{day + 1:02}" / f"n={day}"
        folder.mkdir(parents=True)
        pq.write_table(day_of_events(day), folder / "part.parquet", row_group_size=25)
    return tmp_path / "log"


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("where", "excluded"),
    [
        ("'1970-01-04' <= ts < '1970-01-05T00:00Z'", 900),
        ("day == '1970-01-04'", 900),
        ("day >= '1970-01-09'", 800),
        ("'-04' in day or n % 5 == 0", 700),
        ("n not in (1, 2)", 200),
        ("size in (330, 999)", 950),
        ("not (size < 10 * 95 and n != 0)", 850),
        ("size is None", 1000),
        ("size % 2 == 0", 0),
    ],
)
def test_counts_and_row_numbers_are_those_of_a_full_reading(days, where, excluded, threads):
    job = Job(**BASE, where=where)
    assert excluded_rows(job, days) == excluded
    assert assert_same_as_unskipped(job, days, threads=threads).stats.rows == 1000


@pytest.mark.parametrize("options", [{"watermark": "hindsight()"}, {"align": "1h"}, {"keep": True}])
def test_with_other_ways_of_reading(days, options):
    assert_same_as_unskipped(Job(**BASE | options, where="n in (3, 6)"), days)


def ruin_pages(path):
    data = bytearray(path.read_bytes())
    end = len(data) - 8 - pq.read_metadata(path).serialized_size
    data[4:end] = b"\xff" * (end - 4)
    path.write_bytes(data)


def test_excluded_pages_are_not_touched(days):
    job = Job(**BASE, where="day == '1970-01-04'")
    expected = job.run(days)
    assert expected.late["_row"].to_pylist() == list(range(309, 400, 10))
    for path in days.glob("*/n=[!3]/*"):
        ruin_pages(path)
    assert job.run(days).late.equals(expected.late)
    with pytest.raises(InputError, match="cannot be read"):
        job.replace(where="day != '1970-01-04'").run(days)


def test_checkpoints_fall_among_excluded_rows(days, tmp_path):
    job = Job(**BASE, where="size >= 660")
    written = job.write(days, tmp_path / "out", checkpoint=tmp_path / "state", checkpoint_every=70)
    assert (written.rows, written.filtered) == (1000, 660)
    assert pq.read_table(tmp_path / "out" / "late")["_row"].to_pylist() == job.run(days).late["_row"].to_pylist()


def test_on_ray(days, tmp_path):
    job = Job(**BASE, where="size >= 660")
    with standing_in(InProcess(2)):
        stats = job.write(days, tmp_path / "ray", ray="auto", checkpoint=tmp_path / "state")
    assert_same_stats(stats, job.write(days, tmp_path / "local"))
    assert_same_folders(job, tmp_path / "ray", tmp_path / "local")


def test_tuning_and_the_doctor_see_the_same_log(days):
    job = Job(**BASE, where="size >= 660")
    unskipped = job.replace(where="size + 0 >= 660")
    ours, expected = (tune(each, days).table.drop_columns("rows_per_second") for each in (job, unskipped))
    assert ours.equals(expected)
    assert doctor(job, days).findings == doctor(unskipped, days).findings


def test_a_computed_column_hides_the_stored_one(days):
    job = Job(**BASE, columns={"size": "1000 - size"}, where="size > 990")
    assert job.run(days).stats.filtered == 990


def test_a_column_that_is_read_as_another_type_has_no_bounds(tmp_path):
    for name, unit in (("a", "ms"), ("b", "us")):
        times = pa.array([DAY, 2 * DAY], pa.timestamp("ms")).cast(pa.timestamp(unit))
        pq.write_table(pa.table({"ts": times}), tmp_path / f"{name}.parquet")
    assert Job(**BASE, where="ts > '1970-01-02T12:00'").run(tmp_path).stats.filtered == 2


def test_a_file_that_is_rewritten_after_the_log_was_opened(days):
    results = Job(**BASE).replay(days, threads=1)
    pq.write_table(day_of_events(9)[:60], next(days.glob("*/n=9/*")))
    with pytest.raises(InputError, match="changed while"):
        list(results)


NOON = datetime.datetime(2025, 1, 29, 12)
COLUMNS = {
    "i": (pa.int16(), [-300, -1, 0, 2, 300], ["-1", "2", "1.5", "1e30"]),
    "u": (pa.uint64(), [0, 5, 2**63, 2**64 - 1], ["5", "-1", str(2**63)]),
    "f": (pa.float32(), [-0.0, 0.0, 0.1, 7.0, float("nan"), float("inf")], ["0", "0.1", "7", "1e400", "1e400 - 1e400"]),
    "d": (pa.decimal128(20, 1), [decimal.Decimal(text) for text in ("-1.5", "0.1", "3.0")], ["0.1", "3", "-2"]),
    "s": (pa.string(), ["", "a", "z" * 70, "é" * 40], ["''", "'a'", "'é'", repr("z" * 70)]),
    "c": (pa.dictionary(pa.int32(), pa.string()), ["m", "z", "a"], ["'a'", "'m'", "'n'"]),
    "w": (
        pa.string(),
        ["2025-01-29T12:00+05:00", "2025-01-29T09:00Z", "2025-01-29T05:00-05:00"],
        ["'2025-01-29T08:00Z'"],
    ),
    "t": (pa.timestamp("ns", "Asia/Tokyo"), [NOON, NOON.replace(hour=20)], ["'2025-01-30'", "'2025-01-29T12:00Z'"]),
    "y": (pa.date32(), [NOON.date(), datetime.date(1960, 1, 1)], ["'2025-01-29'", "'2025-01-29T01:00'"]),
    "b": (pa.bool_(), [False, True], ["True", "False"]),
}


@st.composite
def simple_tests(draw, names):
    name = draw(st.sampled_from(names))
    column = draw(st.sampled_from([name, f"nested.{name}"]))
    literal, sign = draw(st.sampled_from(COLUMNS[name][2])), draw(st.sampled_from(["<", "<=", "==", "!=", ">", ">="]))
    choice = literal.partition(" ")[0]
    forms = [f"{column} {sign} {literal}", f"{literal} {sign} {column}", f"{column} is None", f"{column} is not None"]
    return draw(st.sampled_from([*forms[:2], *forms, f"{column} in ({choice},)", f"{column} not in ({choice}, None)"]))


@st.composite
def logs_and_conditions(draw):
    names = draw(st.lists(st.sampled_from(list(COLUMNS)), min_size=1, max_size=2, unique=True))
    columns = {
        name: pa.array(
            draw(st.lists(st.sampled_from([None, *COLUMNS[name][1]]), min_size=8, max_size=8)), COLUMNS[name][0]
        )
        for name in names
    }
    nested = pa.StructArray.from_arrays(list(columns.values()), names, mask=pa.array(np.arange(8) == 2))
    condition = st.recursive(
        simple_tests(names),
        lambda inner: (
            inner.map("not ({})".format)
            | st.builds("({}) {} ({})".format, inner, st.sampled_from(["and", "or"]), inner)
        ),
        max_leaves=3,
    )
    return pa.table({"ts": pa.array(range(8), pa.timestamp("ms")), **columns, "nested": nested}), draw(condition)


WRITERS = {
    "pyarrow": lambda log, path: pq.write_table(log, path, row_group_size=len(log)),
    "Polars": lambda log, path: pl.from_arrow(log).write_parquet(path),
    "DuckDB": lambda log, path: duckdb.from_arrow(log).write_parquet(str(path)),
}


@pytest.mark.parametrize("writer", WRITERS)
@examples(70)
@given(logs_and_conditions())
def test_no_row_that_passes_is_skipped(tmp_path_factory, writer, drawn):
    log, where = drawn
    folder = tmp_path_factory.mktemp("log")
    for start in range(0, 8, 2):
        WRITERS[writer](log.take([start, start + 1]), folder / f"{start}.parquet")
    assert_same_as_unskipped(Job(**BASE, where=where), folder, threads=1)
