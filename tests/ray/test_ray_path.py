"""The data path of `ray=` gives the local answer. It runs here in one process, with no Ray."""

import gzip
import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workloads import JOBS, make_log
from engine import InputError, Job, JobError, StateError
from engine._run.progress import observing
from tests.effort import examples
from tests.exported import for_parquet
from tests.flink.recorded import load_cases, table_of
from tests.generators import WINDOW_KINDS, cases
from tests.pipelines import pipelines
from tests.pools import InProcess, assert_same_folders, assert_same_stats, save_in_parts, standing_in, table_in

fewer = examples(12)
SIZES = (0, 8, 25, 60, 120, 120)


def assert_as_local(job, source, folder, pool, bundle_rows=1):
    expected = job.write(source, folder / "local", threads=1)
    with standing_in(pool, bundle_rows):
        assert_same_stats(job.write(source, folder / "ray", ray="auto"), expected)
    assert_same_folders(job, folder / "ray", folder / "local")
    assert not (folder / "ray" / ".staging").exists()
    return expected


def draw_log(data, case, folder):
    cuts = data.draw(st.lists(st.integers(0, len(case.table)), min_size=1, max_size=7))
    return save_in_parts(for_parquet(case.table), folder / "log", cuts)


def check_case(data, case):
    job = case.job.replace(order="input")
    if data.draw(st.integers(0, 7)) == 7:
        job = job.replace(watermark="hindsight()")
    pool = InProcess(data.draw(st.sampled_from([3, 1, 2, 5])), twice=data.draw(st.integers(0, 3)) == 3)
    trial = mock.patch("engine._ray.combine.TRIAL_ROWS", data.draw(st.sampled_from([1000, 10])))
    with tempfile.TemporaryDirectory() as name, trial:
        folder = Path(name)
        assert_as_local(job, draw_log(data, case, folder), folder, pool, data.draw(st.sampled_from([1, 40, 1000])))


@pytest.mark.parametrize("kind", WINDOW_KINDS)
@examples(8)
@given(data=st.data())
def test_any_job_gives_the_local_answer(kind, data):
    check_case(data, data.draw(cases(windows=[kind], sizes=SIZES, whole_log=True)))


@examples(25)
@given(st.data())
def test_pipelines_give_the_local_answer(data):
    check_case(data, data.draw(pipelines(sizes=SIZES, whole_log=True)))


@fewer
@given(st.data())
def test_strategies_that_estimate_give_the_local_answer(data):
    check_case(data, data.draw(cases(estimating=True, sizes=SIZES)))


@fewer
@given(st.data())
def test_a_checkpoint_goes_on_anywhere(data):
    """Each file is one more call, here or on some number of cores."""
    case = data.draw(cases(sizes=SIZES) | cases(estimating=True, sizes=SIZES) | pipelines(sizes=SIZES))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = sorted(map(str, draw_log(data, case, folder).iterdir()))
        for count in [*range(1, len(files), 2), len(files)]:
            options = {"finish": count == len(files), "threads": 1}
            expected = case.job.write(files[:count], folder / "local", checkpoint=folder / "a", **options)
            cores = data.draw(st.sampled_from([3, 2, None]))
            with standing_in(InProcess(cores)):
                stats = case.job.write(
                    files[:count], folder / "ray", checkpoint=folder / "b", ray=cores and "auto", **options
                )
            assert_same_stats(stats, expected)
        assert_same_folders(case.job, folder / "ray", folder / "local")


def test_flinks_cases_give_the_local_answer(tmp_path):
    rng = random.Random(0)
    for number, case in enumerate(rng.sample(load_cases(), 30)):
        table, folder = table_of(case), tmp_path / str(number)
        folder.mkdir()
        log = save_in_parts(table, folder / "log", rng.choices(range(len(table)), k=4))
        assert_as_local(Job(**case["job"], emit="updates"), log, folder, InProcess(3))


@pytest.fixture(scope="module")
def events():
    """Three minutes of the reference log."""
    return make_log(1_800_000).take(np.arange(0, 1_800_000, 300))


@pytest.fixture
def log(events, tmp_path):
    return save_in_parts(events, tmp_path / "log", range(500, len(events), 500))


FEW = Job(**JOBS["few-keys"]).replace(watermark="bounded(1s)")


def test_every_format_gives_the_local_answer(events, tmp_path, monkeypatch):
    monkeypatch.setattr("engine._sources.text.blocks.BLOCK_BYTES", 1 << 14)
    events, log = events.select(["ts", "campaign", "amount"]), tmp_path / "log"
    log.mkdir()
    pa.csv.write_csv(events[:2000], log / "1.csv")
    with (log / "1.csv").open("a") as file:
        file.write("never,campaign-00001,1\n")
    pq.write_table(events[2000:3000], log / "2.parquet")
    (log / "3.csv").touch()
    pa.csv.write_csv(events[3000:4000], tmp_path / "4.csv")
    (log / "4.csv.gz").write_bytes(gzip.compress((tmp_path / "4.csv").read_bytes()))
    pa.feather.write_feather(events[4000:], log / "5.arrow")
    job = FEW.replace(on_invalid="reject")
    for name, files in {"text": ["1.csv", "3.csv", "4.csv.gz"], "binary": ["2.parquet", "5.arrow"]}.items():
        (tmp_path / name).mkdir()
        stats = assert_as_local(job, [log / file for file in files], tmp_path / name, InProcess(2))
        assert stats.late > 0
        assert stats.rejected == (name == "text")


def test_text_that_shows_its_zone_late_is_read_alike_everywhere(tmp_path):
    times = [["?"], ["2024-01-01T00:00:00Z"], ["2024-01-01T00:00:01", "2024-01-01T00:00:02Z"]]
    log = save_in_parts(pa.table({"ts": [time for part in times for time in part]}), tmp_path / "log", [1, 2])
    job = Job(time="ts", window="tumbling(1m)", on_invalid="reject")
    assert assert_as_local(job, log, tmp_path, InProcess(2)).rejected == 2


class Interrupted(Exception):
    pass


@pytest.mark.parametrize(("first", "second"), [("auto", "auto"), (None, "auto"), ("auto", None)])
@pytest.mark.parametrize("extension", ["parquet", "csv"])
def test_a_run_that_is_cut_short_goes_on_from_its_checkpoint(events, tmp_path, monkeypatch, extension, first, second):
    def interrupt(progress):
        if progress.stats.rows > 3000:
            raise Interrupted

    monkeypatch.setattr("engine._sources.text.blocks.BLOCK_BYTES", 1 << 14)
    monkeypatch.setattr("engine._sources.files.parquet.BATCH_ROWS", 400)
    log = tmp_path / f"log.{extension}"
    pq.write_table(events, log, row_group_size=400) if extension == "parquet" else pa.csv.write_csv(events, log)
    expected = FEW.write(log, tmp_path / "local")
    options = {"checkpoint": tmp_path / "checkpoint", "checkpoint_every": 700, "threads": 1}
    with standing_in(InProcess(2), 400), observing(interrupt), pytest.raises(Interrupted):
        FEW.write(log, tmp_path / "ray", ray=first, **options)
    assert 0 < len(table_in(tmp_path / "ray", "windows")) < expected.emitted
    with standing_in(InProcess(3), 400):
        assert_same_stats(FEW.write(log, tmp_path / "ray", ray=second, **options), expected)
    assert_same_folders(FEW, tmp_path / "ray", tmp_path / "local")


def parcels_of(pool):
    return [parcel for _, *parcels in pool.results("dispatch") for parcel in parcels]


def loose_rows(pool):
    return sum(len(parcel.rows) for parcel in parcels_of(pool) if parcel.rows is not None)


def test_without_a_key_only_rows_behind_the_watermark_travel(events, log, tmp_path):
    stats = assert_as_local(FEW.replace(key=None), log, tmp_path, pool := InProcess(3))
    assert 0 < stats.late <= loose_rows(pool) < len(events) // 8


def test_a_hot_key_among_unique_ones_is_combined(events, tmp_path, monkeypatch):
    monkeypatch.setattr("engine._ray.combine.TRIAL_ROWS", 3000)
    numbers = np.arange(len(events))
    log = save_in_parts(events.append_column("id", [numbers * (numbers % 2)]), tmp_path / "log", range(200, 6000, 200))
    job = FEW.replace(key="id", watermark="bounded(1m)", aggregates={"all": "collect(amount)", "end": "last(amount)"})
    assert_as_local(job, log, tmp_path, pool := InProcess(4), len(events))
    sizes = [len(parcel.rows) for parcel in parcels_of(pool)]
    assert max(sizes) < len(events) // 10 < sum(sizes)


def test_the_survey_reads_only_the_columns_of_time(log, tmp_path):
    job = FEW.replace(columns={"cents": "amount * 100", "odd": "part > 3"}, where="odd", keep=True)
    assert_as_local(job, log, tmp_path, pool := InProcess(2))
    blueprint, bundle, *_ = next(values for name, values, _ in pool.calls if name == "survey")
    assert next(bundle.batches(blueprint.plan().for_time_alone())).chunk.batch.schema.names == ["ts", "part"]


def test_reading_stays_within_two_rounds_of_the_owners(log, tmp_path):
    assert_as_local(FEW, log, tmp_path, pool := InProcess(2))
    waiting = np.cumsum([{"survey": 1, "own": -1}.get(name, 0) for name, _, _ in pool.calls])
    assert len(pool.results("survey")) == 12
    assert waiting.max() <= 2 * pool.cores


def test_the_first_bad_row_is_named_as_in_a_local_run(tmp_path):
    times = pa.array([1, 2, 3, 4, None, 6, None], pa.timestamp("ms"))
    log, job = save_in_parts(pa.table({"ts": times}), tmp_path / "log", [2, 5]), Job(time="ts", window="tumbling(1s)")
    with pytest.raises(InputError) as local:
        job.write(log, tmp_path / "local")
    with standing_in(InProcess(3)), pytest.raises(InputError) as remote:
        job.write(log, tmp_path / "ray", ray="auto")
    assert str(remote.value) == str(local.value)
    assert list((tmp_path / "ray").rglob("*.parquet")) == []


def test_the_memory_limit_is_of_all_owners_together(log, tmp_path):
    job = FEW.replace(key="user", watermark="never()")
    with standing_in(pool := InProcess(4)):
        job.write(log, tmp_path / "whole", ray="auto")
    most = max(answer.state.size.state_bytes for answer in pool.results("own"))
    with standing_in(InProcess(4)), pytest.raises(StateError, match=r"past the memory_limit.*open windows"):
        job.write(log, tmp_path / "limited", ray="auto", memory_limit=2 * most)


@pytest.mark.parametrize(
    ("options", "named"), [({"align": "1m"}, "align"), ({"order": "arrival", "arrival": "arrival"}, "order='arrival'")]
)
def test_options_that_cannot_run_are_refused_by_name(log, tmp_path, options, named):
    with standing_in(None), pytest.raises(JobError, match=f"^{named} cannot run on Ray"):
        FEW.replace(**options).write(log, tmp_path / "out", ray="local")
    assert not (tmp_path / "out").exists()


def test_a_source_in_memory_is_refused(events, tmp_path):
    with standing_in(None), pytest.raises(JobError, match="ray needs files"):
        FEW.write(events, tmp_path / "out", ray="local")


@pytest.mark.parametrize(
    ("address", "cure"), [("ray://head:10001", "ray job submit"), ("", "'local'"), (True, "'local'")]
)
def test_an_address_that_cannot_serve_is_refused(log, tmp_path, address, cure):
    with standing_in(None), pytest.raises(JobError, match=cure):
        FEW.write(log, tmp_path / "out", ray=address)


def test_without_ray_the_extra_is_named(log, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(JobError, match=r"install '\.\[ray\]"):
        FEW.write(log, tmp_path / "out", ray="local")
