"""The order in which a table's rows are read."""

import pickle
import random
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import WriterProperties, write_deltalake

from engine import Job, doctor, tune
from engine._plan.needs import needs_of
from engine._sources.files import merging
from engine._sources.opening import open_source
from tests.pools import InProcess, standing_in
from tests.sources.tables.lakes import JOB, Nightly, events

SECONDS = Job(time="ts", time_unit="s", window="tumbling(1s)", watermark="monotonic()")


def counts(source, job=SECONDS):
    stats = job.run(source).stats
    return stats.rows, stats.late


@pytest.mark.parametrize("partition_by", [["day"], ["region"], ["region", "day"], ["day", "region"]])
def test_ordered_writes_lose_no_row_whatever_is_done_to_their_files(make_lake, partition_by):
    lake = make_lake(*partition_by)
    lake.append(events(range(120), regions="abc"))
    assert counts(lake.path) == (120, 0)
    lake.append(events(range(120, 126), regions="ab"))
    lake.compact()
    assert counts(lake.path) == (126, 0)
    lake.append(events(range(126, 130)))
    lake.delete("id = 7")
    assert counts(lake.path) == (129, 0)
    lake.z_order()
    lake.append(events(range(130, 140)))
    lake.expire()
    assert counts(lake.path) == (139, 0)


def test_a_row_that_a_later_commit_brings_is_still_late(make_lake):
    lake = make_lake("region")
    lake.append(events(range(10)))
    lake.append(events([10, 11], [2, 20]))
    (late,) = SECONDS.run(lake.path).late.to_pylist()
    assert late["ts"] == 2 and "region=a" in late["_file"]


def day_first(second):
    return f"{datetime.fromtimestamp(second, UTC):%d/%m/%Y %H:%M:%S}"


@pytest.mark.parametrize(
    ("spell", "options"),
    [
        (lambda second: datetime.fromtimestamp(second, UTC), {}),
        (lambda second: datetime.fromtimestamp(second, UTC).isoformat(), {}),
        (day_first, {"time_format": "%d/%m/%Y %H:%M:%S"}),
        (float, {"time_unit": "s"}),
        (lambda second: {"at": second}, {"time": "ts.at", "time_unit": "s"}),
        (int, {"time": "at", "columns": {"at": "ts + 1"}, "time_unit": "s"}),
    ],
)
def test_times_of_every_kind_order_the_files(tmp_path, spell, options):
    times = [spell(86_400 * day) for day in range(40)]
    write_deltalake(tmp_path, pa.table({"ts": times, "p": [day % 3 for day in range(40)]}), partition_by=["p"])
    assert counts(tmp_path, Job(**{"time": "ts", "window": "tumbling(1h)", "watermark": "monotonic()"} | options)) == (
        40,
        0,
    )


def test_partition_values_order_the_files_when_no_one_column_has_the_time(tmp_path):
    write_deltalake(tmp_path, events(range(0, 120, 10)), partition_by=["day"])
    assert counts(tmp_path, SECONDS.replace(time="at", columns={"at": "day * 10 + id % 10"})) == (12, 0)


@pytest.mark.parametrize("seed", range(6))
def test_a_merge_gives_one_order_whatever_its_limits(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    times = [rng.choice([None, *range(rng.choice([3, 200]))]) for _ in range(300)]
    rows = pa.table({"ts": pa.array(times, pa.int64()), "id": range(300), "p": [rng.randrange(5) for _ in times]})
    groups = WriterProperties(max_row_group_size=rng.choice([7, 100]))
    write_deltalake(tmp_path, rows, partition_by=["p"], writer_properties=groups)

    def read():
        pieces = (pickle.loads(pickle.dumps(each)) for each in open_source(tmp_path, needs_of(JOB)).pieces())
        return [row for piece in pieces for chunk in piece.chunks() for row in chunk.batch.to_pylist()]

    whole = read()
    assert sorted(each["id"] for each in whole) == list(range(300))
    assert [each["ts"] for each in whole if each["ts"] is not None] == sorted(filter(lambda t: t is not None, times))
    monkeypatch.setattr(merging, "MEMORY_BYTES", rng.choice([0, 2000]))
    monkeypatch.setattr(merging, "BATCH_ROWS", rng.choice([1, 48]))
    assert read() == whole


@pytest.mark.parametrize("after_rows", [2, 17, 33])
def test_a_call_that_is_interrupted_gives_the_output_of_one_that_is_not(make_lake, tmp_path, after_rows):
    lake, rng = make_lake("region"), random.Random(after_rows)
    for start in 0, 12, 24:
        lake.append(events(range(start, start + 12), [max(start + rng.randint(-9, 9), 0) for _ in range(12)]))
    job = SECONDS.replace(aggregates={"ids": "collect(id)"})
    expected, nightly = job.run(lake.path), Nightly(tmp_path, job)
    nightly.interrupt(lake.path, after_rows)
    nightly.call(lake.path, finish=True)
    assert pq.read_table(nightly.out / "windows")["ids"].to_pylist() == expected.windows["ids"].to_pylist()
    assert pq.read_table(nightly.out / "late").to_pylist() == expected.late.to_pylist() != []


def test_tune_and_the_doctor_see_the_order_that_a_watermark_would(tmp_path):
    write_deltalake(tmp_path, events(range(400)), partition_by=["region"])
    job = Job(time="ts", time_unit="s", window="tumbling(10s)")
    assert doctor(job, tmp_path).stats.out_of_order == 0
    assert counts(tmp_path, job.replace(watermark=tune(job, tmp_path).recommended)) == (400, 0)


def test_ray_reads_a_table_in_the_same_order_and_keeps_its_place(make_lake, nightly):
    lake = make_lake("region")
    for start in 0, 10:
        lake.append(events(range(start, start + 10)))
        lake.compact()
        with standing_in(InProcess(2), 3):
            stats = nightly.call(lake.table, ray="auto", checkpoint_every=4)
        assert (stats.rows, stats.out_of_order) == (start + 10, 0)
    assert nightly.ids(lake.path) == list(range(20))


@pytest.mark.parametrize("memory_bytes", [0, 1 << 20])
def test_a_merge_keeps_the_reason_of_an_unreadable_row(tmp_path, monkeypatch, memory_bytes):
    times = pa.array([0, 0], pa.timestamp("us", "UTC"))
    write_deltalake(tmp_path, pa.table({"ts": times, "p": [0, 1]}), partition_by=["p"])
    rows = pa.table({"ts": pa.array([1, 400_000 * 365 * 86_400, *range(2, 50)], pa.timestamp("s"))})
    for path in tmp_path.glob("p=*/*.parquet"):
        pq.write_table(rows, path, use_deprecated_int96_timestamps=True, store_schema=False)
    monkeypatch.setattr(merging, "MEMORY_BYTES", memory_bytes)
    monkeypatch.setattr(merging, "BATCH_ROWS", 16)
    pieces = open_source(tmp_path, needs_of(Job(time="ts", window="tumbling(1s)", watermark="monotonic()"))).pieces()
    reasons = [reason for piece in pieces for chunk in piece.chunks() for reason in chunk.broken.values()]
    assert reasons == ["An INT96 time lies outside the range of a timestamp."] * 2
