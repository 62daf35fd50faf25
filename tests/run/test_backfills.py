"""`align`, `order="arrival"`, `hindsight()` and `known_partitions="scan"`: together, on dirty files, on threads."""

import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, Job, JobError
from tests.compare import NANOS, assert_same_output, counts_of, output_of, rows_of
from tests.effort import examples
from tests.model import Model

TIME = pa.timestamp("us")
SCHEMA = pa.schema({"ts": TIME, "seen": TIME, "key": pa.string(), "n": pa.int64()})
BASE = Job(
    time="ts",
    key="key",
    window="tumbling(10us)",
    aggregates={"total": "sum(n)", "last": "last(n)"},
    watermark="monotonic()",
    on_invalid="reject",
)
BROKEN = dict.fromkeys(SCHEMA.names)
fewer = examples(40)

times = st.sampled_from([*range(60), None, None, None])
rows = st.fixed_dictionaries({"ts": times, "seen": times, "key": st.sampled_from("abc"), "n": st.integers(0, 9)})
logs = st.lists(
    st.tuples(
        st.sampled_from(["parquet", "csv", "arrow"]), st.lists(rows | rows | rows | st.just(BROKEN), max_size=15)
    ),
    min_size=1,
    max_size=5,
)
options = st.fixed_dictionaries(
    {
        "window": st.sampled_from(["tumbling(10us)", "sliding(9us, 4us)", "session(4us)"]),
        "watermark": st.sampled_from(["monotonic()", "bounded(7us)", "hindsight()"]),
        "emit": st.sampled_from(["final", "updates"]),
        "allowed_lateness": st.sampled_from([0, "5us"]),
        "where": st.sampled_from([None, "n > 2"]),
        "valid_range": st.sampled_from([None, ("1970-01-01T00:00:00.000005", None)]),
    }
)


def save(folder, log):
    """Writes the files, and gives each one's rows for the model. In CSV, a row of nulls is a torn line."""
    is_text = log[0][0] == "csv"
    files = {}
    for index, (format, records) in enumerate(log):
        format = "csv" if is_text else format.replace("csv", "parquet")
        table, path = pa.Table.from_pylist(records, SCHEMA), folder / f"{index}.{format}"
        if is_text:
            cells = [["" if cell is None else str(cell) for cell in row.values()] for row in table.to_pylist()]
            path.write_text("\n".join(",".join(row) if any(row) else "torn" for row in [SCHEMA.names, *cells]))
        elif format == "parquet":
            pq.write_table(table, path, row_group_size=4)
        else:
            with pa.ipc.new_file(path, SCHEMA) as writer:
                writer.write_table(table, max_chunksize=3)
        files[str(path)] = [row | {"_file": str(path)} for row in rows_of(table)]
    if is_text:  # A torn line is rejected, whatever `where` would say.
        files = {path: [row | {"n": 9} if row["n"] is None else row for row in rows] for path, rows in files.items()}
    return files


@contextmanager
def small_batches(size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("engine._run.aligned.BATCH_ROWS", size)
        patch.setattr("engine._sources.files.parquet.BATCH_ROWS", 4)
        patch.setattr("engine._sources.text.blocks.HEAD_BYTES", 20)
        patch.setattr("engine._sources.text.blocks.BLOCK_BYTES", 100)
        yield


def assert_as_the_model(job, result, model, expected, rows):
    assert_same_output(job, output_of(result), expected)
    assert counts_of(result.stats) == model.counts
    for table in (result.late, result.rejected):
        for row in rows_of(table, ["_row", "_file", "key"]):
            assert (row["_file"], row["key"]) == (rows[row["_row"]]["_file"], rows[row["_row"]]["key"])


@fewer
@given(logs, options, st.sampled_from(["input", "arrival"]), st.booleans(), st.sampled_from([1, 5, 99]), st.booleans())
def test_sorting_scanning_and_hindsight_combine(tmp_path_factory, log, options, order, scan, batch, threaded):
    folder = tmp_path_factory.mktemp("log")
    rows = [row for file in save(folder, log).values() for row in file]
    job = BASE.replace(**options, arrival="seen", order=order)
    if scan:
        job = job.replace(partition="key", known_partitions="scan")
    with small_batches(batch):
        result = job.run(folder, threads=3 if threaded else 1)
    model = Model(job, tick=NANOS["us"])
    expected = model.run([row | {"_file": None} for row in rows])
    assert_as_the_model(job, result, model, expected, rows)


def in_aligned_order(job, files):
    """The rows in the order of reading. One that is rejected or filtered waits for nothing."""
    admit, waiting = Model(job).admit, {path: list(rows) for path, rows in files.items() if rows}

    def next_time(path):
        return next((row["_time"] for row in map(admit, waiting[path]) if isinstance(row, dict)), -1)

    current = None
    while waiting:
        lowest = min(waiting, key=lambda path: (next_time(path), path))
        if current not in waiting or next_time(current) > next_time(lowest) + job.align.nanos:
            current = lowest
        rows, taken = waiting[current], 0
        while rows and (isinstance(admit(rows[0]), str) or not taken):
            taken += isinstance(admit(rows[0]), dict)
            yield rows.pop(0)
        if not rows:
            del waiting[current]


@fewer
@given(logs, options, st.integers(0, 20), st.sampled_from([1, 5, 99]), st.booleans())
def test_aligned_files_with_bad_rows(tmp_path_factory, log, options, slack, batch, threaded):
    folder = tmp_path_factory.mktemp("log")
    files, job = save(folder, log), BASE.replace(**options, align=f"{slack}us")
    rows = list(in_aligned_order(job, files))
    with small_batches(batch):
        result = job.run(folder, threads=3 if threaded else 1)

    model = Model(job, tick=NANOS["us"])
    if options["watermark"] == "hindsight()":
        expected = model.run(rows)
    else:
        for path in {row["_file"] for row in rows}:
            model.partition(path)
        finished = []
        for row in rows:
            model.push([row])
            if row is files[row["_file"]][-1]:
                finished.append(model.partitions.pop(row["_file"]).watermark)
                model.publish() if model.partitions else model.raise_to(max(finished))
        model.finish()
        expected = model.take()
    assert_as_the_model(job, result, model, expected, rows)


@pytest.mark.parametrize("option", [{"align": "1s"}, {"order": "arrival"}, {"watermark": "hindsight()"}])
def test_a_bad_row_is_named_with_its_file(tmp_path, option):
    (tmp_path / "a.csv").write_text("ts,seen\n5,5\n6,6\n")
    (tmp_path / "b.csv").write_text("ts,seen\n1,1\nsoon,2\n")
    with pytest.raises(InputError, match=r"b\.csv.*'soon'"):
        Job(time="ts", time_unit="s", arrival="seen", window="tumbling(1s)", **option).run(tmp_path)


def test_hindsight_loses_nothing_after_files_without_rows(tmp_path):
    for name, times in {"a": "\n", "b": "50\n", "c": "1\n", "d": "60\n"}.items():
        (tmp_path / f"{name}.csv").write_text(f"ts\n{times}")
    stats = Job(time="ts", time_unit="s", window="tumbling(1s)", watermark="hindsight()").run(tmp_path).stats
    assert (stats.accepted, stats.late) == (3, 0)


@pytest.mark.parametrize("other", [{"partition": "key"}, {"arrival": "seen", "order": "arrival"}])
def test_align_sets_the_partitions_and_the_order_alone(other):
    with pytest.raises(JobError, match="align cannot be used with"):
        BASE.replace(align="1s", **other)


@contextmanager
def room_for_open_files(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(int(path.name) for path in Path("/dev/fd").iterdir())
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + count, limits[1]))
    try:
        yield highest + count
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(("overlapping", "small"), [(True, True), (False, False), (True, False)])
def test_only_large_files_that_overlap_are_open_at_once(tmp_path, monkeypatch, overlapping, small):
    monkeypatch.setattr("engine._run.aligned._SMALL_FILE_BYTES", 1 << 20 if small else 0)
    job = Job(time="ts", time_unit="s", window="tumbling(10s)", watermark="monotonic()", align="1s", where="ts > 0")
    with room_for_open_files(20) as limit:
        for index in range(limit + 10):
            times = np.array([0, 1, 50, 99]) + np.array([0, 1, 1, 1]) * (0 if overlapping else 100 * index)
            pq.write_table(pa.table({"ts": times}), tmp_path / f"{index}.parquet")
        if overlapping and not small:
            with pytest.raises(InputError, match="ulimit -n"):
                job.run(tmp_path)
        else:
            assert job.run(tmp_path).stats.accepted == 3 * (limit + 10)


def test_max_hold_closes_windows_before_the_last_file_has_begun(tmp_path):
    for index in range(3):
        (tmp_path / f"{index}.csv").write_text(f"ts\n{index}01\n{index}12\n{index}45\n")
    job = Job(time="ts", time_unit="s", window="tumbling(10s)", watermark="monotonic()", align="5s")
    waiting, moving = (next(each.replay(tmp_path)) for each in (job, job.replace(max_hold="10s")))
    assert (waiting.windows.num_rows, moving.windows.num_rows) == (0, 2)
    assert job.replace(max_hold="10s").run(tmp_path).stats.late == 0


LAYOUTS = [[pa.string(), pa.large_string(), pa.string_view()], [pa.binary(), pa.large_binary(), pa.binary_view()]]


@pytest.mark.parametrize("order", [{}, {"order": "arrival"}, {"align": "1s"}], ids=["files", "arrival", "align"])
@pytest.mark.parametrize("types", [(first, second) for kind in LAYOUTS for first in kind for second in kind], ids=str)
def test_text_and_bytes_may_have_any_layout_in_each_file(tmp_path, order, types):
    for number, type in enumerate(types):
        times = pa.array([number, 60 + number, number], pa.timestamp("s"))
        arrivals = pa.array([10 * number, 10 * number + 1, 10 * number + 2], pa.timestamp("s"))
        table = pa.table({"ts": times, "arrival": arrivals, "key": pa.array(["a", "b", "c"]).cast(type)})
        pq.write_table(table, tmp_path / f"{number}.parquet")
    job = Job(time="ts", arrival="arrival", key="key", window="tumbling(1m)", watermark="never()", **order)
    windows = job.run(tmp_path).windows
    assert sorted(windows["key"].cast(pa.large_binary()).to_pylist()) == [b"a", b"b", b"c"]
    assert windows["count"].to_pylist() == [2, 2, 2]
    late = job.replace(watermark="monotonic()").run(tmp_path).late
    assert b"c" in late["key"].cast(pa.large_binary()).to_pylist()
