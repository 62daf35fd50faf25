"""Results and replays go on into Polars, DuckDB and Arrow, and show themselves as text and as charts."""

from datetime import UTC, datetime

import duckdb
import matplotlib
import polars as pl
import pyarrow as pa
import pytest
from matplotlib import pyplot

import floodmark
from floodmark import Flow, InputError, Job, JobError, Join, Side, StateError
from tests.flows.logs import counted

LOG = pa.table(
    {
        "ts": pa.array([1, 12, 3, 25, 14, 40, 2, 55], pa.timestamp("s", "UTC")),
        "k": list("abababab"),
        "v": range(8),
    }
)
JOB = Job(time="ts", key="k", window="tumbling(10s)", watermark="bounded(15s)", aggregates={"v": "sum(v)"})
SIDE = Side(time="ts", key="k", watermark="bounded(15s)")
QUERIES = {
    "job": (JOB, [LOG], "windows"),
    "join": (Join(SIDE, SIDE, "interval(0s, 15s)"), [LOG, LOG], "joined"),
    "flow": (Flow(time="ts", watermark="bounded(15s)").sort(), [LOG], "rows"),
}
each_query = pytest.mark.parametrize(("query", "logs", "name"), QUERIES.values(), ids=QUERIES)


def batches():
    return iter(LOG.to_batches(max_chunksize=2))


def total_by_duckdb(rows):
    return duckdb.sql("select count(*), sum(v) from rows").fetchall()[0]


@each_query
def test_a_result_is_an_arrow_stream(query, logs, name):
    result = query.run(*logs)
    table = getattr(result, name)
    assert pa.table(result) == table
    assert pl.DataFrame(result).equals(result.to_polars())
    assert total_by_duckdb(result) == total_by_duckdb(table) != (0, None)


@each_query
def test_every_reading_of_a_replay_gives_the_whole_output(query, logs, name):
    result, replay = query.run(*logs), query.replay(*logs)
    table, lazy = getattr(result, name), replay.lazy()
    assert replay.stats is None
    assert counted(replay.to_reader().read_all()) == counted(table)
    assert replay.stats == result.stats
    assert total_by_duckdb(replay) == total_by_duckdb(table)
    assert len(lazy.head(2).collect()) == 2
    assert sorted(lazy.filter(pl.col("k") == "b").select("v").collect()["v"]) == sorted(
        row["v"] for row in table.to_pylist() if row["k"] == "b"
    )
    assert len(pl.concat([lazy, lazy]).collect()) == 2 * len(table) == 2 * len(pl.DataFrame(replay))
    assert counted(*(getattr(each, name) for each in replay)) == counted(table)


@pytest.mark.parametrize(
    "read", [total_by_duckdb, lambda replay: (len(rows := replay.lazy().collect()), rows["v"].sum())]
)
def test_a_source_that_is_read_once_is_not_used_up_by_planning_and_is_never_silently_empty(read):
    replay = JOB.replay(batches())
    assert read(replay) == total_by_duckdb(JOB.run(LOG))
    with pytest.raises(Exception, match="has been read already"):
        read(replay)
    with pytest.raises(StateError, match="has been read already"):
        next(replay)


def test_an_iterator_of_paths_is_not_read_twice(tmp_path):
    pl.DataFrame(LOG).write_parquet(tmp_path / "log.parquet")
    replay = JOB.replay(tmp_path.glob("*.parquet"))
    assert len(replay.to_reader().read_all()) == len(JOB.run(LOG).windows)
    with pytest.raises(StateError, match="has been read already"):
        replay.to_reader().read_all()


def test_asking_for_the_schema_loses_no_late_row():
    replay = JOB.replace(watermark="monotonic()", having="v > 6").replay(batches())
    assert replay.schema.names == ["k", "window_start", "window_end", "v"]
    assert sum(len(result.late) for result in replay) == 3


def test_a_reader_reads_no_more_of_the_log_than_it_needs():
    def endless():
        for second in range(1000):
            yield {"ts": [datetime.fromtimestamp(60 * second, UTC)] * 2, "k": ["a", "b"], "v": [1, 2]}
        raise AssertionError("The whole log was read.")

    logs = (pa.table(each) for each in endless())
    assert len(JOB.replay(logs, threads=1).lazy().head(3).collect()) == 3


def test_a_closed_replay_gives_no_more():
    with JOB.replay(batches()) as replay:
        next(replay)
    assert list(replay) == []


def test_a_type_that_widens_is_an_error_of_the_reader_unless_the_values_fit():
    def replay_of(last):
        rows = [{"ts": datetime.fromtimestamp(60 * at, UTC), "k": "a", "v": v} for at, v in enumerate([1, 2, 3, last])]
        return JOB.replay((pa.Table.from_pylist([row]) for row in rows), threads=1)

    assert replay_of(4.0).to_reader().read_all()["v"].to_pylist() == [1, 2, 3, 4]
    with pytest.raises(InputError, match="'v' began as int64, and now needs double"):
        replay_of(4.5).to_reader().read_all()


def test_duckdb_can_read_a_replay_of_a_relation():
    connection, count = duckdb.connect(), 1_500_000
    relation = connection.sql(f"select to_timestamp(range) as ts from range({count})")
    replay = Job(time="ts", window="tumbling(1h)", watermark="monotonic()").replay(relation)  # noqa: F841
    assert duckdb.connect().sql("select sum(count) from replay").fetchall()[0] == (count,)


def test_a_printed_result_shows_its_rows_as_text():
    rows = {"ts": LOG["ts"][:3], "k": ["a\x1b[2J", None, "b"], "v": [1, 20, 3]}
    assert str(JOB.replace(watermark="monotonic()").run(rows)).splitlines() == [
        "k         window_start               window_end                  v",
        "a\\x1b[2J  1970-01-01 00:00:00+00:00  1970-01-01 00:00:10+00:00   1",
        "null      1970-01-01 00:00:10+00:00  1970-01-01 00:00:20+00:00  20",
        "",
        "late:",
        "ts                         k  v  _row  _watermark",
        "1970-01-01 00:00:03+00:00  b  3     2  1970-01-01 00:00:12+00:00",
        "",
        "3 rows read: 2 accepted, 1 late.",
    ]


@pytest.fixture
def drawing():
    matplotlib.use("agg")
    yield
    pyplot.close("all")


def lines_of(axes):
    return {line.get_label(): list(line.get_ydata()) for line in axes.get_lines()}


@pytest.mark.parametrize("emit", ["final", "updates", "changelog"])
def test_a_plot_has_a_line_for_each_key_and_the_late_rows(drawing, emit):
    axes = JOB.replace(watermark="monotonic()", allowed_lateness="10s", emit=emit).run(LOG).plot()
    assert lines_of(axes) == {"a": [2, 4], "b": [1, 3, 5, 7]}
    (bars,) = axes.figure.axes[1].patches
    assert (bars.get_label(), bars.get_data().values.sum()) == ("1 late", 1)
    axes.figure.canvas.draw()


@each_query
def test_any_result_can_be_drawn_even_with_no_rows(drawing, query, logs, name):
    result = query.run(*logs)
    assert sum(map(len, lines_of(result.plot("v")).values())) == len(getattr(result, name))
    assert lines_of(query.run(*(log[:0] for log in logs)).plot()) == {}


def test_a_plot_of_many_keys_shows_the_highest_and_keeps_names_as_text(drawing):
    rows = {"ts": [datetime(2025, 1, 1)] * 20, "k": [f"_$\\{n}$" for n in range(20)], "v": range(20)}
    axes = JOB.run(rows).plot()
    assert [values[0] for values in lines_of(axes).values()] == list(range(19, 11, -1))
    assert axes.get_title() == "The 8 keys with the highest v, of 20"
    axes.figure.canvas.draw()


def test_a_plot_names_a_wrong_column(drawing):
    with pytest.raises(JobError, match=r"no column of numbers called 'vv'\. Did you mean 'v'"):
        JOB.run(LOG).plot("vv")


def test_the_version_is_that_of_the_command():
    from typer.testing import CliRunner

    from engine._cli import app

    assert CliRunner().invoke(app, ["--version"]).output == f"floodmark {floodmark.__version__}\n"


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: Job("ts", "tumbling(1m)"), "Job"),
        (lambda: Flow(time="ts").rolling(colums={}), "rolling"),
        (lambda: JOB.start().snapshot(1), "snapshot"),
    ],
)
def test_wrong_arguments_are_blamed_on_a_public_name(call, name):
    with pytest.raises(TypeError, match=rf"^{name}\(\)"):
        call()
