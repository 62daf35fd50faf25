"""Nested, dictionary and view columns come out as they went in, along every path that carries a column."""

import pickle

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import Job, Join, Side
from tests.exported import exported, for_parquet, values_of
from tests.pools import InProcess, standing_in
from tests.spilling import spilling

pytestmark = pytest.mark.filterwarnings("ignore::floodmark.FloodmarkWarning")
ROWS = 300
SIDE = Side(time="ts", time_unit="s", key="k")
JOIN = Join(SIDE, SIDE.replace(keep=["id"]), "interval(0s, 0s)", "full")
JOB = Job(
    time="ts", time_unit="s", key="k", window="tumbling(1s)", watermark="monotonic()", keep=True, on_invalid="reject"
)
WRITABLE = ["polars struct", "pandas struct of categoricals", "pandas categorical", "duckdb map as views"]
"""One of each shape. The property tests draw from all kinds."""
KINDS = [*WRITABLE, "polars array", "duckdb union as views", "duckdb uuid as extensions", "runs of lists"]
every_kind, every_writable_kind = pytest.mark.parametrize("kind", KINDS), pytest.mark.parametrize("kind", WRITABLE)


def log(kind, rows=ROWS):
    """Three chunks, each with dictionaries of its own."""
    ids = np.arange(rows)
    table = pa.table({"ts": ids, "k": ids % 5, "id": ids, "seen": ids[::-1], "more": exported(kind, rows)})
    return pa.Table.from_batches(table.to_batches())


def disordered(kind):
    """Many of its rows are late, and some have no time."""
    rng = np.random.default_rng(0)
    return log(kind).set_column(0, "ts", pa.array(rng.integers(0, 50, ROWS), mask=rng.random(ROWS) < 0.2))


def others(rows=ROWS):
    return pa.table({"ts": np.arange(9, rows + 9), "k": np.arange(9, rows + 9) % 5, "id": np.arange(rows)})


def assert_carried(source, *tables, at_least=ROWS):
    wanted, count = dict(zip(source["id"].to_pylist(), values_of(source["more"]), strict=True)), 0
    for table in tables:
        table.validate(full=True)
        ids = table["id"].to_pylist()
        assert values_of(table["more"]) == [wanted.get(each) for each in ids]
        count += len(set(ids) - {None})
    assert count >= at_least


def save(folder, table, suffix):
    """A file for each chunk."""
    folder.mkdir(exist_ok=True)
    for number, batch in enumerate(table.to_batches()):
        if suffix == "parquet":
            pq.write_table(for_parquet(pa.table(batch)), folder / f"{number}.parquet", row_group_size=50)
        else:
            with pa.ipc.new_file(folder / f"{number}.arrow", batch.schema) as writer:
                writer.write_batch(batch)
    return folder


@every_kind
def test_a_join_holds_them_in_memory_in_snapshots_and_on_disk(kind, monkeypatch):
    monkeypatch.setattr("engine._operators.join_node.SPLIT_AT_ROWS", 100)
    left = log(kind)
    assert_carried(left, JOIN.run(left, others(), threads=2).joined)
    with spilling(3000, 20_000) as spill:
        stream = JOIN.start()
        stream.push(right=others()[:1])
        results = [stream.push(left=batch) for batch in left.to_batches(70)]
        stream = JOIN.restore(stream.snapshot(), **spill)
        results += stream.push(right=others()[1:]), stream.finish()
    assert_carried(left, *(each.joined for each in results))


@every_kind
@pytest.mark.parametrize("options", [{}, {"arrival": "seen", "order": "arrival"}], ids=["input", "arrival"])
def test_late_and_rejected_rows_keep_them(kind, options):
    source, job = disordered(kind), JOB.replace(**options)
    with spilling(room=1 << 20) as spill:
        for result in (job.run(source), job.run(source, **spill)):
            assert_carried(source, result.late, result.rejected, at_least=200)


@every_writable_kind
@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
def test_a_checkpointed_join_writes_them(kind, suffix, tmp_path):
    left = log(kind)
    sources = save(tmp_path / "left", left, suffix), save(tmp_path / "right", others(), suffix)
    with spilling():  # The state goes to pages.
        JOIN.write(*sources, tmp_path / "out", checkpoint=tmp_path / "saved", checkpoint_every=100, finish=False)
        with standing_in(InProcess(2)):
            JOIN.write(*sources, tmp_path / "out", checkpoint=tmp_path / "saved", ray="auto")
    assert_carried(left, pq.read_table(tmp_path / "out/joined"))


@every_writable_kind
@pytest.mark.parametrize("way", ["aligned", "on a pool", "from memory"])
def test_a_job_writes_them(kind, way, tmp_path):
    source = disordered(kind)
    folder, out = save(tmp_path / "log", source, "arrow"), tmp_path / "out"
    if way == "aligned":
        JOB.replace(align="5s").write(folder, out)
    elif way == "on a pool":
        with standing_in(InProcess(2)):
            JOB.write(folder, out, ray="auto")
    else:
        JOB.write(source, out, checkpoint=tmp_path / "saved")
    assert_carried(source, pq.read_table(out / "late"), pq.read_table(out / "rejected"), at_least=200)


@pytest.mark.parametrize("kind", ["polars struct", "pandas struct of categoricals", "duckdb struct as views"])
def test_their_fields_reach_then_and_come_from_lookups(kind):
    left, order = log(kind), {"kinds": "collect(more.kind)"}
    wanted = [each["kind"] for each in left["more"].to_pylist() if each and each["kind"] is not None]
    stream = (join := JOIN.replace(how="left").then(window="tumbling(1d)", aggregates=order)).start()
    stream.push(left=left, right=others())
    assert join.restore(stream.snapshot()).finish().windows["kinds"].to_pylist() == [wanted]
    job = Job(
        time="ts",
        time_unit="s",
        window="tumbling(1d)",
        lookup={"id": left},
        aggregates={"kinds": "collect(id.more.kind)"},
    )
    assert job.run(others()).windows["kinds"].to_pylist() == [wanted]


def polars_lists(rows):
    words = [[f"the text of row {row}, too long to lie in its view", "b"] for row in range(rows)]
    return pl.DataFrame({"ts": range(rows), "k": range(rows), "id": range(rows), "more": words})


@pytest.mark.parametrize("rows", [50, 20_000])
def test_a_snapshot_of_views_is_the_size_of_their_values(rows):
    stream = JOIN.start()
    stream.push(left=polars_lists(rows), right=others(1))
    saved = stream.snapshot()
    assert len(saved) < 12_000 + 150 * rows
    assert_carried(pa.table(polars_lists(rows)), JOIN.restore(saved).finish().joined, at_least=rows)


def test_sorting_views_by_arrival_copies_only_their_values():
    frame = polars_lists(20_000).with_columns(seen=-pl.col("ts"))
    late = JOB.replace(arrival="seen", order="arrival").run(frame).late
    assert_carried(pa.table(frame), late, at_least=19_999)
    assert len(pickle.dumps(late)) < 200 * len(frame)
    assert pl.from_arrow(late)["more"].dtype == pl.List(pl.String)


def test_a_polars_frame_is_taken_as_it_is():
    frame = polars_lists(50)
    coded = frame.with_columns(pl.col("more").cast(pl.List(pl.Categorical)))
    assert_carried(pa.table(frame), JOIN.run(coded, others()).joined, at_least=50)
