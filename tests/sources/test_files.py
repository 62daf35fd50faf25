"""Files as other systems leave them, and files that change or are damaged."""

import os
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import InputError, Job
from tests.answers import T1, answer, column, job_of, saved

LATE_EVENING = datetime(2025, 1, 29, 23, 30)


def parquet(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = values if isinstance(values, dict) else {"v": values}
    count = len(next(iter(columns.values())))
    pq.write_table(pa.table({"ts": pa.array(np.zeros(count, "datetime64[us]")), **columns}), path, **options)
    return path


def test_int96_times_are_instants(tmp_path):
    int96 = {"use_deprecated_int96_timestamps": True}
    parquet(
        tmp_path / "log" / "spark.parquet",
        {"ts": [LATE_EVENING], "s": [{"t": LATE_EVENING}]},
        **int96,
        store_schema=False,
    )
    instants = {"ts": [LATE_EVENING.replace(tzinfo=UTC)], "s": [{"t": LATE_EVENING.replace(tzinfo=UTC)}]}
    parquet(tmp_path / "log" / "arrow.parquet", instants, **int96)
    parquet(tmp_path / "log" / "int64.parquet", instants)
    job = Job(time="ts", time_zone="Europe/Paris", window="calendar(day, tz=Europe/Paris)")
    for time in ("ts", "s.t"):
        (window,) = job.replace(time=time).run(tmp_path / "log").windows.to_pylist()
        assert (window["window_start"], window["count"]) == (datetime(2025, 1, 29, 23, tzinfo=UTC), 3)
    said_to_be_local = parquet(tmp_path / "local.parquet", {"ts": [LATE_EVENING]}, **int96)
    assert job.run(said_to_be_local).windows["window_start"][0].as_py().day == 29


def test_a_damaged_page_is_noticed(tmp_path):
    options = {"write_page_checksum": True, "compression": "none", "use_dictionary": False, "write_statistics": False}
    path = parquet(tmp_path / "log.parquet", [0x1122334455667788 >> 8], **options)
    path.write_bytes(path.read_bytes().replace(b"\x77\x66\x55", b"\x78\x66\x55"))
    with pytest.raises(InputError, match=r"checksum.*damaged"):
        answer(path)


def test_a_parquet_file_that_is_swapped_while_it_is_read(tmp_path):
    options = {"row_group_size": 150_000, "compression": "none"}
    old, new = (parquet(tmp_path / f"{value}.parquet", np.full(600_000, value), **options) for value in (1, 2))
    os.utime(new, (0, 0))
    results = job_of().replay(old, threads=1)
    next(results)
    os.replace(new, old)
    with pytest.raises(InputError, match="changed while"):
        list(results)


@pytest.mark.parametrize(
    ("name", "first", "line"), [("a.csv", "ts,v\n", f"{T1},1\n"), ("a.jsonl", "", f'{{"ts":"{T1}","v":1}}\n')]
)
@pytest.mark.parametrize("change", ["cut", "rewritten", "appended"])
def test_a_text_file_that_changes_while_it_is_read(tmp_path, name, first, line, change):
    results = job_of().replay(saved(tmp_path, first + line * 400_000, name), threads=1)
    next(results)
    rows = {"cut": 300_000, "rewritten": 500_000, "appended": 500_000}[change]
    saved(tmp_path, first + (line.replace("1", "2") if change == "rewritten" else line) * rows, name)
    if change == "appended":
        assert list(results)[-1].stats.rows == rows
    else:
        with pytest.raises(InputError, match="changed while"):
            list(results)


def test_which_files_of_a_folder_count(tmp_path):
    for name in (
        "_kind=a/1.parquet",
        "b.parquet.tmp",
        "c.parquet._COPYING_",
        "_temporary/d.parquet",
        "e.tmp/f.parquet",
    ):
        parquet(tmp_path / name, [1])
    assert answer(tmp_path) == answer(f"{tmp_path}/**") == 2
    assert answer(tmp_path, where="_kind == 'a'") == answer(f"{tmp_path}/b*.tmp") == 1


def test_hive_values_are_numbers_where_the_job_takes_them_so(tmp_path):
    for hour, rate in (("09", "9.5"), ("10", "10")):
        parquet(tmp_path / f"hour={hour}" / f"rate={rate}" / "part.parquet", [int(hour)])
    assert answer(tmp_path, where="hour >= 10") == answer(tmp_path, "max(rate)") == 10
    assert answer(tmp_path, where="hour == '09'") == 9


@pytest.mark.parametrize(
    ("name", "spelled"),
    [
        ("a b", "a b"),
        ("a b", "a%20b"),
        ("é", "é"),
        ("t=1%3A2", "t=1%3A2"),
        ("t=1:2", "t=1%3A2"),
        ("b", "[abc]"),
        ("a#b", "a#b"),
    ],
)
def test_uris(tmp_path, name, spelled):
    parquet(tmp_path / name / "part.parquet", [1])
    for rest in ("", "/*.parquet", "/part.parquet"):
        assert answer(f"file://{tmp_path}/{spelled}{rest}") == 1


def test_integers_in_one_file_and_decimals_in_the_next(tmp_path):
    parquet(tmp_path / "1.parquet", [2**63 - 1])
    parquet(tmp_path / "2.parquet", pa.array([Decimal("1.25")], pa.decimal128(5, 2)))
    assert answer(tmp_path) == 2**63 + Decimal("0.25")


def test_a_key_in_a_map(tmp_path):
    tags = pa.array([[("host", "a")], [("k8s.pod", "x"), ("host", "b")], [], None], pa.map_(pa.string(), pa.string()))
    path = parquet(tmp_path / "log.parquet", {"tags": tags, "v": [1, 2, 4, 8]})
    table = pq.read_table(path)
    for source in (path, pa.concat_tables([table[:1], table[1:]]).to_batches(), pl.read_parquet(path)):
        windows = job_of(key="tags.host").run(source).windows.to_pylist()
        assert {row["tags.host"]: row["value"] for row in windows} == {"a": 1, "b": 2, None: 12}
        assert answer(source, where="tags.k8s.pod == 'x'") == 2


def test_files_whose_structs_differ_only_by_name(tmp_path):
    parquet(tmp_path / "1.parquet", {"a": [{"x": 1}], "b": [{"x": 2}]}, store_schema=False)
    parquet(tmp_path / "2.parquet", {"b": [{"x": 4}], "a": [{"x": 8}]}, store_schema=False)
    assert answer(tmp_path, "sum(a.x)", where="a.x > 0") == 9


def test_statistics_of_decimals_that_are_stored_as_integers(tmp_path):
    values = pa.array([Decimal("1.25"), Decimal("7.50")], pa.decimal128(5, 2))
    path = parquet(tmp_path / "log.parquet", values, store_decimal_as_integer=True, row_group_size=1)
    assert answer(path, where="v > 2") == Decimal("7.50")


def test_after_a_resume_an_error_names_the_row_of_the_file(tmp_path):
    saved(tmp_path, column(1, 2, 3), "1.csv")
    saved(tmp_path, column(1, 2, 3, 4, "x"), "2.csv")
    for _ in range(2):
        with pytest.raises(InputError, match=r"row 7, which is row 4 of .*2\.csv"):
            job_of().write(f"{tmp_path}/*.csv", tmp_path / "out", checkpoint=tmp_path / "state", checkpoint_every=2)
