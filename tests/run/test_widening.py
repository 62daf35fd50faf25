"""A job whose columns widen while it lives gives what it would have given with the wide types from the start."""

import json
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Files, FloodmarkWarning, InputError, Job, doctor, tune
from tests import custom
from tests.compare import assert_same_output, counts_of, output_of
from tests.effort import examples
from tests.folders import TABLES
from tests.pools import InProcess, standing_in
from tests.spilling import spilling
from tests.widening import DECIMALS, NUMBERS, changing_logs, save, short_read_ahead, whole_table

pytestmark = pytest.mark.filterwarnings("ignore::engine.FloodmarkWarning")
fewer = examples(15)

CALLS = ["count", "sum", "mean", "min", "max", "first", "last", "stddev", "median", "collect", "increase"]
AGGREGATES = {kind: f"{kind}(v)" for kind in [*CALLS, "count_distinct", "approx_distinct"]} | {
    "high": "approx_percentile(v, 90%)",
    "who": "max_by(k, v)",
    "when": "min_by(v, ts)",
    "best": "top_k(v, 3)",
    "leaders": "top_k(k, 2, by=v)",
    "keys": "count_distinct(k)",
    "sketched_keys": "approx_distinct(k)",
    "twice": "sum(v * 2, where=v > 0)",
    "range": "max(v) - min(v)",
}
BASE = Job(time="ts", time_unit="s", key="k", window="tumbling(20s)", watermark="bounded(5s)", aggregates=AGGREGATES)
MERGED = {name: f"merge({name})" for name in [*CALLS[:-2], "count_distinct", "approx_distinct", "who", "best"]}
JOBS = [
    BASE,
    BASE.replace(key=None, window="sliding(30s, 10s)", emit="changelog", allowed_lateness="10s", early="4s"),
    BASE.replace(window="session(3s)", emit="updates", allowed_lateness="10s", confirm_rows=2),
    BASE.replace(partition="k", idle_after="6s", dedupe="v", dedupe_for="15s"),
    BASE.replace(watermark_per="key", max_hold="10s", watermark_interval="2s"),
    BASE.replace(window="tumbling(5s)", fill="10s", rank="top(2, by=sum)"),
    BASE.replace(window="tumbling(5s)").then(window="tumbling(1m)", aggregates=MERGED | {"n": "approx_distinct(k)"}),
    BASE.replace(aggregates={"spread": custom.Spread("v"), "n": "count()"}),
]
jobs = st.sampled_from(JOBS)


def assert_as_if_declared(job, runs, results, stats):
    expected = job.run(whole_table(runs))
    output, keys_are_text = output_of(*results), pa.types.is_string(whole_table(runs).schema.field("k").type)
    for row in output.windows if keys_are_text else ():
        row |= {name: str(row[name]) for name in ("k", "who") if row.get(name) is not None}
        if row.get("leaders"):
            row["leaders"] = list(map(str, row["leaders"]))
    assert_same_output(job, output, output_of(expected))
    assert counts_of(stats) == counts_of(expected.stats)


def is_comparable(job, runs):
    """Ties between keys go by their order, which differs between numbers and text. An absent column may not dedupe."""
    keys = {type(row["k"]) for run in runs for row in run}
    is_ordered = job.rank is not None or "merge(" in repr(job)
    return not (is_ordered and {int, str} <= keys) and not (job.dedupe and "v" not in runs[0][0])


def read_back(out):
    return SimpleNamespace(**{name: pq.read_table(out / name) for name in TABLES})


@examples(40)
@given(jobs, changing_logs(NUMBERS + DECIMALS), st.booleans(), st.booleans())
def test_later_pushes_may_widen(job, runs, restores, spills):
    if not is_comparable(job, runs) or (
        "spread" in job.aggregates and pa.types.is_decimal(whole_table(runs)["v"].type)
    ):
        return
    with spilling(room=1 << 20) if spills else nullcontext({}) as limits:
        stream, results = job.start(**limits), []
        for rows in runs:
            results.append(stream.push(rows))
            if restores and not spills:
                stream = job.restore(stream.snapshot())
        results.append(stream.finish())
    assert_as_if_declared(job, runs, results, stream.stats)


@fewer
@given(jobs, changing_logs(), st.sampled_from(["jsonl", "csv"]), st.sampled_from([1, 3]), st.booleans())
def test_rows_after_the_read_ahead_may_widen(job, runs, format, threads, looks_ahead):
    if not is_comparable(job, runs) or (format == "csv" and (job.rank or "merge(" in repr(job))):
        return
    if format == "csv":  # Keys are text in CSV that is longer than the read-ahead.
        runs[-1][-1]["k"] = "text"
    job = job.replace(watermark="hindsight()") if looks_ahead and job.emit == "final" else job
    with tempfile.TemporaryDirectory() as folder, short_read_ahead():
        result = job.run(save([row for run in runs for row in run], Path(folder, f"log.{format}")), threads=threads)
    assert_as_if_declared(job, runs, [result], result.stats)


@fewer
@given(jobs, changing_logs(), st.sampled_from(["jsonl", "csv", "parquet"]), st.booleans())
def test_tomorrows_file_may_widen(job, runs, format, on_ray):
    has_words = any(isinstance(row["k"], str) for run in runs for row in run)
    if not is_comparable(job, runs) or (format == "parquet" and has_words):
        return
    with tempfile.TemporaryDirectory() as name, standing_in(InProcess(2), 5) if on_ray else nullcontext():
        folder, options = Path(name), {"ray": "auto"} if on_ray else {}
        for night, rows in enumerate(runs, 1):
            save(rows, folder / "logs" / f"{night}.{format}")
            finish = night == len(runs)
            stats = job.write(folder / "logs", folder / "out", checkpoint=folder / "saved", finish=finish, **options)
        output = read_back(folder / "out")
        output.late = output.late.sort_by("_row")
        assert_as_if_declared(job, runs, [output], stats)
        for table in TABLES:
            files, expected = f"{folder}/out/{table}/*.parquet", getattr(output, table)
            assert pl.read_parquet(files).shape == duckdb.read_parquet(files).shape == expected.shape


@pytest.fixture
def fraction_late(tmp_path):
    rows = [{"ts": n, "v": 1} for n in range(40)] + [{"ts": 40, "v": 1.5, "tip": 5}, {"ts": 41, "v": 1}]
    with short_read_ahead():
        yield save(rows, tmp_path / "log.jsonl")


TOTAL = Job(time="ts", time_unit="s", window="tumbling(1h)", aggregates={"total": "sum(v)"}, watermark="monotonic()")


@pytest.mark.parametrize(
    "options", [{}, {"align": "5s"}, {"arrival": "ts", "order": "arrival"}, {"watermark": "hindsight()"}]
)
def test_every_way_of_reading_files_takes_a_late_fraction(fraction_late, options):
    assert TOTAL.replace(**options).run(fraction_late).windows["total"].to_pylist() == [42.5]


def test_ray_starts_again_for_a_fraction_after_the_read_ahead(fraction_late, tmp_path):
    with standing_in(InProcess(2), 5):
        stats = TOTAL.write(
            fraction_late, tmp_path / "out", checkpoint=tmp_path / "saved", checkpoint_every=8, ray="auto"
        )
    assert (stats.rows, pq.read_table(tmp_path / "out/windows")["total"].to_pylist()) == (42, [42.5])


def test_the_lab_takes_late_fractions(tmp_path):
    rows = [{"ts": n, "v": 1} for n in range(40)] + [{"ts": 40.5, "v": 1.5}, {"ts": 3, "v": 1}]
    with short_read_ahead():
        path, job = save(rows, tmp_path / "log.jsonl"), TOTAL.replace(window="tumbling(10s)")
        assert doctor(job, path).profile == doctor(job, pa.Table.from_pylist(rows)).profile
        assert tune(job, path, strategies=["monotonic()"]).table["late"].to_pylist()[0] == 1


def test_a_pipe_goes_on_when_a_key_widens():
    lines = "".join(json.dumps({"ts": n, "k": 7 if n < 900_000 else "guest"}) + "\n" for n in range(900_002))
    program = "import engine._sources.text.file as f; f.SURVEY_BYTES = 1; from engine._cli import main; main()"
    flags = ["run", "-", "--time", "ts", "--time-unit", "s", "--key", "k", "--window", "tumbling(30d)"]
    printed = subprocess.run(
        [sys.executable, "-c", program, *flags, "--format", "jsonl"], input=lines, capture_output=True, text=True
    )
    counts = {row["k"]: row["count"] for row in map(json.loads, printed.stdout.splitlines())}
    assert counts == {"7": 900_000, "guest": 2}, printed.stderr


def test_a_followed_folder_widens(tmp_path):
    save([{"ts": 1, "v": 1}], tmp_path / "1.jsonl")
    job, totals = TOTAL.replace(aggregates={"total": "sum(v)", "tips": "sum(tip)"}), []
    for result in job.replay(Files(tmp_path, follow=True)):
        totals += result.windows.select(["total", "tips"]).to_pylist()
        if result.stats.rows == 1 and not (tmp_path / "2.jsonl").exists():
            save([{"ts": 2, "v": 0.5, "tip": 3}, {"ts": 7200, "v": 1}], tmp_path / "2.tmp.jsonl").rename(
                tmp_path / "2.jsonl"
            )
        if totals:
            break
    assert totals == [{"total": 1.5, "tips": 3}]


def test_a_json_field_may_first_come_after_the_read_ahead(fraction_late):
    assert TOTAL.replace(aggregates={"tips": "sum(tip)"}).run(fraction_late).windows["tips"].to_pylist() == [5]
    kept = TOTAL.replace(window="tumbling(1s)", valid_range=(None, "1970-01-01T00:00:40Z"), keep=True)
    assert kept.run(fraction_late).rejected["tip"].to_pylist() == [5, None]


@pytest.mark.parametrize("threads", [1, 3])
def test_every_late_json_field_is_kept(tmp_path, threads):
    late = [{"a.b": 1}, {"user": {"age": 3}}, {"tags": None}, {"tags": {"x": 1}}, {"tags": 7}, {"\ud800": 1, "z": 2}]
    rows = [{"ts": 100, "user": {"id": 1}}] * 20 + [
        row for each in late for row in [{"ts": 1} | each, *[{"ts": 100}] * 9]
    ]
    job = Job(time="ts", time_unit="s", window="tumbling(1s)", watermark="bounded(0s)", keep=True)
    with short_read_ahead():
        kept = job.run(save(rows, tmp_path / "log.jsonl"), threads=threads).late.to_pydict()
    assert kept["a.b"] == [1, *[None] * 5]
    assert kept["user"][1] == {"id": None, "age": 3}
    assert kept["tags"] == [None, None, None, '{"x": 1}', "7", None]
    assert kept["z"] == [*[None] * 5, 2]


def test_an_object_that_was_read_as_text_stays_text_in_the_next_call(tmp_path):
    job = Job(time="ts", time_unit="s", window="tumbling(1s)", watermark="bounded(0s)", keep=True)
    nights = [[{"ts": 100}] * 20 + [{"ts": 1, "tags": {"x": 1}}], [{"ts": 2, "tags": {"y": 2}}]]
    for night, rows in enumerate(nights):
        save(rows, tmp_path / "log" / f"{night}.jsonl")
        with short_read_ahead():
            job.write(tmp_path / "log", tmp_path / "out", checkpoint=tmp_path / "saved", finish=bool(night))
    assert pq.read_table(tmp_path / "out" / "late")["tags"].to_pylist() == ['{"x": 1}', '{"y": 2}']


def test_keys_that_are_data_are_refused_by_a_job_that_reads_every_column(tmp_path):
    rows = [{"ts": 1}] * 20 + [{"ts": 2} | {f"user {number}": 1 for number in range(3000)}]
    with short_read_ahead(), pytest.raises(InputError, match="More than 2,000 fields"):
        TOTAL.replace(aggregates=None, keep=True).run(save(rows, tmp_path / "log.jsonl"))


def test_a_column_that_never_comes_is_an_error_where_that_can_be_known(fraction_late):
    with pytest.raises(InputError, match="no column 'gratuity'"):
        TOTAL.replace(aggregates={"tips": "sum(gratuity)"}).run(fraction_late)


def test_an_absent_column_is_awaited_only_if_a_wrong_name_would_show():
    rows = [{"ts": 1, "amount": 2}]
    with pytest.warns(FloodmarkWarning, match="No row has the column 'v' so far"):
        assert TOTAL.start().push(rows).stats.accepted == 1
    for options in ({"aggregates": {"total": "sum(amuont)"}}, {"key": "shop"}, {"where": "v > 0"}):
        with pytest.raises(InputError, match="has no column"):
            TOTAL.replace(**options).start().push(rows)


def test_a_column_that_is_kept_may_be_new():
    stream = TOTAL.replace(window="tumbling(1s)", keep=True).start()
    stream.push(pa.table({"ts": [9], "v": [1], "meta": [{"a": 1}]}))
    late = stream.push(pa.table({"ts": [1], "v": [1], "meta": [{"a": 2, "b": "x"}], "note": ["new"]})).late
    assert late.select(["meta", "note"]).to_pylist() == [{"meta": {"a": 2, "b": "x"}, "note": "new"}]


def test_values_that_fit_leave_the_types_alone():
    stream = TOTAL.start()
    stream.push(pa.table({"ts": [1], "v": [1]}))
    stream.push(pa.table({"ts": [2.0], "v": [2.0]}))
    windows = stream.finish().windows
    assert (windows["total"].type, windows["window_end"].type.unit) == (pa.int64(), "s")


def test_a_push_that_widens_and_then_fails_changes_nothing():
    stream = TOTAL.start()
    stream.push([{"ts": 1, "v": 1}])
    before = stream.snapshot()
    with pytest.raises(InputError, match="'ts' holds null"):
        stream.push([{"ts": 2, "v": 0.5}, {"ts": None, "v": 1}])
    assert stream.snapshot() == before


def test_keys_that_floats_cannot_tell_apart_are_not_merged():
    stream = TOTAL.replace(key="k").start()
    stream.push(pa.table({"ts": [1, 1], "v": [1, 2], "k": [2**53, 2**53 + 1]}))
    with pytest.raises(InputError, match="cannot be converted"):
        stream.push(pa.table({"ts": [1], "v": [1], "k": [0.5]}))
    assert sorted(stream.finish().windows["total"].to_pylist()) == [1, 2]


def test_decimals_gain_digits():
    stream = TOTAL.replace(aggregates={"total": "sum(v)", "low": "min(v)", "all": "collect(v)"}).start()
    for value in ("-9.5", "12.125", "1" + "0" * 40):
        stream.push([{"ts": 1, "v": Decimal(value)}])
    ((total, low, values),) = zip(
        *stream.finish().windows.select(["total", "low", "all"]).to_pydict().values(), strict=True
    )
    assert (str(total), low, values[:2]) == (
        "1" + "0" * 39 + "2.625",
        Decimal("-9.5"),
        [Decimal("-9.5"), Decimal("12.125")],
    )


@pytest.mark.parametrize("first", [[{"ts": 1, "v": 10}], [{"ts": 1, "v": 10}, {"ts": 1, "v": "NA"}]])
@pytest.mark.parametrize("second", [["x", 3], ["x", "3"]])
def test_a_word_among_pushed_numbers_is_a_bad_cell(first, second):
    job, later = TOTAL.replace(on_invalid="reject"), [{"ts": 2, "v": value} for value in second]
    stream = job.start()
    stream.push(first)
    rejected = stream.push(later).rejected
    assert rejected["_reason"].to_pylist() == ["The column 'v' holds 'x', which is not a number."]
    for windows in (stream.finish().windows, job.run(first + later).windows, job.run(iter([first, later])).windows):
        assert windows["total"].to_pylist() == [13]
    with pytest.raises(InputError, match="holds 'x'"):
        TOTAL.run(first + later)


def test_text_that_was_null_at_first_still_gets_its_meaning():
    schema = pa.schema({"ts": pa.int64(), "d": pa.string()})
    parts = {"ts": [1], "d": [None]}, {"ts": [2, 3], "d": ["9s", "1m30s"]}
    result = TOTAL.replace(aggregates={"m": "max(d)"}).run(pa.record_batch(each, schema=schema) for each in parts)
    assert result.windows["m"][0].as_py().total_seconds() == 90


def test_a_column_that_was_empty_on_the_first_night_is_ranked_as_numbers(tmp_path):
    job = TOTAL.replace(key="k", aggregates={"s": "last(score)"}, rank="top(1, by=s)")
    nights = [{"ts": 1, "k": "a", "score": None}], [{"ts": 2, "k": "a", "score": 9}, {"ts": 2, "k": "b", "score": 10}]
    for night, rows in enumerate(nights):
        save(rows, tmp_path / "logs" / f"{night}.csv")
        job.write(tmp_path / "logs", tmp_path / "out", checkpoint=tmp_path / "saved", finish=bool(night))
    assert pq.read_table(tmp_path / "out/windows").select(["k", "s"]).to_pylist() == [{"k": "b", "s": 10}]


def test_boolean_keys_in_csv_cannot_become_text(tmp_path):
    job, arguments = TOTAL.replace(key="k"), {"checkpoint": tmp_path / "saved", "finish": False}
    save([{"ts": 1, "v": 1, "k": True}], tmp_path / "logs/1.csv")
    job.write(tmp_path / "logs", tmp_path / "out", **arguments)
    save([{"ts": 1, "v": 1, "k": True}, {"ts": 1, "v": 1, "k": "maybe"}], tmp_path / "logs/2.csv")
    with pytest.raises(InputError, match="column_types"):
        job.write(tmp_path / "logs", tmp_path / "out", **arguments)


def test_rows_that_wait_on_disk_are_counted_across_a_widening():
    job = Job(time="ts", time_unit="s", key="k", window="tumbling(1h)", dedupe="id", aggregates={"s": "sum(v)"})
    with spilling(room=1 << 20) as limits:
        stream = job.start(**limits)
        for value in (1, 1, 1, 1.5):
            stream.push([{"ts": 1, "k": 1, "id": 1, "v": value}] * 2)
        stats = stream.finish().stats
    assert (stats.accepted, stats.duplicates) == (1, 7)


def test_a_list_of_keys_widens_to_text_with_the_keys(tmp_path):
    job = BASE.replace(aggregates={"leaders": "top_k(k, 2, by=v)"})
    nights = [[{"ts": 1, "v": 1, "k": 7}, {"ts": 30, "v": 1, "k": 8}], [{"ts": 60, "v": 1, "k": "x"}]]
    for night, rows in enumerate(nights):
        save(rows, tmp_path / "logs" / f"{night}.jsonl")
        job.write(tmp_path / "logs", tmp_path / "out", checkpoint=tmp_path / "saved", finish=bool(night))
    assert read_back(tmp_path / "out").windows.drop_columns(["k", "window_start", "window_end"]).to_pydict() == {
        "leaders": [["7"], ["8"], ["x"]]
    }
