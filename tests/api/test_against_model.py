"""The engine follows the model, for every option, and keeps its promises for every strategy."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, Job
from engine._arrow.types import narrowed
from tests.compare import (
    NANOS,
    assert_same_output,
    assert_same_windows,
    counts_of,
    fold,
    nanos_of,
    output_of,
    rows_of,
)
from tests.effort import examples
from tests.exported import for_parquet
from tests.generators import WINDOW_KINDS, Advance, cases, splits, steps
from tests.model import BELOW, Model

threads = st.sampled_from([1, 3])
fewer = examples(25)
any_cases = cases() | cases(estimating=True)


@pytest.fixture(autouse=True, scope="module")
def paths_of_large_logs():
    """Small logs get codebooks too, are split among threads midway, and have their firings cut in pieces."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("engine._run.codebooks.LEAST_ROWS", 6)
        patch.setattr("engine._graph.node.SPLIT_AT_GROUPS", 3)
        patch.setattr("engine._graph.contract.OUTPUT_BYTES", 150)
        yield


def model_of(case, job=None):
    return Model(job or case.job, zone=case.time_type.tz or "UTC", tick=NANOS[case.time_type.unit])


def tell(model, step):
    if isinstance(step, Advance):
        model.advance(step.watermark, step.clock)
    else:
        model.push(rows_of(step))
    return model.take()


def in_microseconds(nanos):
    return None if nanos in (None, BELOW) else nanos // 1000 * 1000


@pytest.mark.parametrize("kind", WINDOW_KINDS)
@examples(60)
@given(data=st.data())
def test_each_call_gives_what_the_model_gives(kind, data):
    case = data.draw(cases(windows=[kind]))
    stream, model = case.job.start(threads=data.draw(threads)), model_of(case)
    schemas = set()
    for step in data.draw(steps(case)):
        result = case.apply(stream, step)
        assert_same_output(case.job, output_of(result), tell(model, step))
        stats = stream.stats
        assert counts_of(stats) == model.counts
        assert nanos_of(stats.watermark) == in_microseconds(model.watermark)
        assert nanos_of(stats.clock) == in_microseconds(model.clock)
        schemas.add((narrowed(result.windows.schema), result.late.schema, result.rejected.schema))
    model.finish()
    result = stream.finish()
    assert_same_output(case.job, output_of(result), model.take())
    assert counts_of(stream.stats) == model.counts
    assert stream.stats.open_windows == 0
    assert schemas == {(narrowed(result.windows.schema), result.late.schema, result.rejected.schema)}


@examples(50)
@given(cases(whole_log=True), threads)
def test_run_gives_what_the_model_gives(case, threads):
    model, result = model_of(case), case.job.run(case.table, threads=threads)
    assert_same_output(case.job, output_of(result), model.run(rows_of(case.table)))
    assert counts_of(result.stats) == model.counts


@examples(10)
@given(cases(sizes=[1500, 2500]), threads)
def test_long_batches_give_what_the_model_gives(case, threads):
    """Long enough to cross the kernels' chunks. The model is quick only while windows close."""
    job = case.job.replace(aggregates={"n": "count()", "last": "last(value)"}, having=None)
    if str(job.watermark) == "never()" or job.known_partitions or job.partition:
        job = job.replace(watermark=f"bounded({3 * case.tick}ns)", idle_after=f"{9 * case.tick}ns")
    model, result = model_of(case, job), job.run(case.table, threads=threads)
    model.push(rows_of(case.table))
    model.finish()
    assert_same_output(job, output_of(result), model.take())
    assert counts_of(result.stats) == model.counts


@fewer
@given(cases(whole_log=True), st.data())
def test_hindsight_closes_windows_as_soon_as_it_can_and_loses_nothing(case, data):
    job = case.job.replace(watermark="hindsight()", watermark_interval=None, confirm_rows=1)
    source = pa.concat_tables(pa.table(part) for part in data.draw(splits(case.table)))
    result = job.run(source, threads=data.draw(threads))
    expected = model_of(case, job).run(rows_of(case.table))
    assert_same_output(job, output_of(result), expected)
    assert result.stats.late == result.stats.partly_late == 0

    final = job.replace(emit="final", early=None)
    batch = final.replace(watermark="never()").run(source)
    assert_same_windows(final, rows_of(final.run(source).windows), rows_of(batch.windows))


@fewer
@given(case=cases(whole_log=True, sizes=[8, 60, 120]), data=st.data())
def test_parquet_row_groups_give_what_the_model_gives(case, data, tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "log.parquet"
    pq.write_table(for_parquet(case.table), path, row_group_size=data.draw(st.integers(5, 50)))
    model = model_of(case)
    actual = output_of(*case.job.replay(path, threads=data.draw(threads)))
    assert_same_output(case.job, actual, model.run(rows_of(case.table)))


@examples(50)
@given(cases(estimating=True), st.data())
def test_estimating_strategies_do_not_depend_on_batches_or_threads(case, data):
    whole = case.job.run(case.table, threads=1)
    stream = case.job.start(threads=data.draw(threads))
    results = [stream.push(part) for part in data.draw(splits(case.table))]
    assert_same_output(case.job, output_of(*results, stream.finish()), output_of(whole))
    assert counts_of(stream.stats) == counts_of(whole.stats)


@examples(50)
@given(any_cases)
def test_a_changelog_folds_to_the_final_result(case):
    changelog = case.job.replace(emit="changelog").run(case.table)
    job = case.job.replace(emit="final", early=None)
    final = job.run(case.table)

    def in_order(rows):
        return sorted(rows, key=lambda row: (row["window_end"], row["window_start"]))

    assert_same_windows(job, in_order(fold(rows_of(changelog.windows))), in_order(rows_of(final.windows)))
    assert output_of(changelog).late == output_of(final).late


@examples(50)
@given(any_cases)
def test_every_row_is_accounted_for(case):
    job = case.job.replace(emit="final", early=None, aggregates={"n": "count()"}, having=None)
    result = job.run(case.table)
    stats, model = result.stats, model_of(case, job.replace(watermark="never()"))
    # `accepted` is what the other counts leave, so each is held against something that it is not made from.
    model.run(rows_of(case.table))
    assert (stats.rows, stats.rejected, stats.filtered) == (
        len(case.table),
        *map(model.counts.get, ("rejected", "filtered")),
    )
    assert stats.accepted <= model.counts["accepted"] <= stats.accepted + stats.late
    assert stats.unassigned <= model.counts["unassigned"]
    assert (stats.late, stats.rejected, stats.emitted) == (len(result.late), len(result.rejected), len(result.windows))
    if not str(job.window).startswith(("sliding", "cumulative")):
        assert sum(result.windows["n"].to_pylist()) == stats.accepted


@fewer
@given(cases(sizes=[25, 60]))
def test_late_and_rejected_rows_come_back_as_they_came(case):
    job, result = case.job, case.job.run(case.table)
    log = rows_of(case.table)
    named = {job.time, job.arrival, job.partition, *job.key, *(each.column for each in job.aggregates.values())}
    kept = set(case.table.schema.names) & ({*case.table.schema.names} if job.keep is True else {*named, *job.keep})
    for table, added in ((result.late, "_watermark"), (result.rejected, "_reason")):
        assert kept | {"_row", added} <= set(table.schema.names)
        for row in rows_of(table):
            assert row[added] is not None
            assert [repr(row[name]) for name in kept] == [repr(log[row["_row"]][name]) for name in kept]


@examples(50)
@given(cases(sizes=[3, 8, 25, 60]), st.data())
def test_a_stream_says_which_partition_holds_it_back(case, data):
    job = case.job.replace(partition="part", max_hold=None, watermark_interval=None)
    stream, model = job.start(), model_of(case, job)
    for step in data.draw(steps(case)):
        case.apply(stream, step)
        tell(model, step)
        table = stream.partitions
        assert {row["partition"]: (row["watermark"], row["rows"], row["idle"]) for row in rows_of(table)} == {
            name: (
                None if model.watermark_of(each) == BELOW else model.watermark_of(each),
                len(each.times),
                model.idle(each),
            )
            for name, each in model.partitions.items()
        }
        assert stream.stats.held_by in (model.slowest() or [None])


@fewer
@given(cases(), st.data())
def test_a_stream_counts_its_open_windows(case, data):
    stream, model = case.job.start(), model_of(case)
    for step in data.draw(steps(case)):
        case.apply(stream, step)
        tell(model, step)
        if str(case.job.window).startswith(("sliding", "cumulative")):  # They count their panes.
            assert bool(stream.stats.open_windows) == bool(model.open)
        elif case.job.early is None:
            assert stream.stats.open_windows == len(model.open)
        else:
            assert len(model.open) <= stream.stats.open_windows <= 2 * len(model.open)


@examples(15)
@given(cases(sizes=[8, 25, 60]) | cases(sizes=[8, 25, 60], estimating=True), st.data())
def test_a_push_that_raises_leaves_the_stream_as_it_was(case, data):
    job = case.job.replace(on_invalid="raise", where=None)
    gaps = [row["gap"] or 0 for row in rows_of(case.table)]
    table = pa.concat_tables(
        [case.table[:0]]
        + [
            case.table[index : index + 1]
            for index, row in enumerate(rows_of(case.table))
            if row["ts"] is not None and row["arrival"] is not None and gaps[index] > 0
        ]
    )
    no_time = case.table[:1].set_column(0, "ts", pa.nulls(1, case.time_type))
    spoilt = [pa.concat_tables([table, no_time]), table.drop_columns("ts"), table.set_column(0, "ts", table["real"])]
    stream, results = job.start(threads=data.draw(threads)), []
    for part in data.draw(splits(table)):
        results.append(stream.push(part))
        before = stream.stats
        with pytest.raises(InputError):
            stream.push(data.draw(st.sampled_from(spoilt if len(table) else spoilt[:1])))
        assert counts_of(stream.stats) == counts_of(before)
    assert_same_output(job, output_of(*results, stream.finish()), output_of(job.run(table)))


@fewer
@given(cases(sizes=[25, 60], windows=WINDOW_KINDS[:-1]), st.sampled_from(["number", "text"]))
def test_times_as_numbers_or_text_give_what_timestamps_give(case, form):
    table, unit = case.table, case.time_type.unit
    options = {"aggregates": {"n": "count()", "last": "last(value)", "least": "min(value)"}, "valid_range": None}
    for name in ("ts", "arrival", "mark", "gap")[: 4 if form == "number" else 3]:
        column = table[name].cast(pa.int64())
        if form == "text":
            column = column.cast(pa.timestamp(unit)).cast(pa.string())
        table = table.set_column(table.schema.get_field_index(name), name, column)
    job = case.job.replace(**options, time_unit=unit if form == "number" or unit == "ns" else None)
    assert_same_output(job, output_of(job.run(table)), model_of(case, job).run(rows_of(case.table)))


@fewer
@given(
    files=st.lists(st.lists(st.integers(0, 60), min_size=1, max_size=12), min_size=1, max_size=4),
    align=st.integers(0, 20),
    delay=st.integers(0, 10),
)
def test_aligned_files_are_read_side_by_side(files, align, delay, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    waiting = {f"{index}.parquet": list(times) for index, times in enumerate(files)}
    for name, times in waiting.items():
        pq.write_table(pa.table({"ts": pa.array(times, pa.timestamp("ms"))}), folder / name, row_group_size=5)
    job = Job(time="ts", window="tumbling(10ms)", watermark=f"bounded({delay}ms)", align=f"{align}ms")

    model, order, current = Model(job), [], None
    for name in waiting:
        model.partition(name)
    while waiting:
        lowest = min(waiting, key=lambda name: (waiting[name][0], name))
        if current not in waiting or waiting[current][0] > waiting[lowest][0] + align:
            current = lowest
        order.append({"ts": waiting[current].pop(0) * NANOS["ms"], "_file": current})
        model.push(order[-1:])
        if not waiting[current]:
            del waiting[current], model.partitions[current]
    model.finish()

    result = job.run(folder)
    assert_same_windows(job, rows_of(result.windows), model.output.windows)
    late = [(row["ts"], row["_file"][-len("0.parquet") :]) for row in rows_of(result.late)]
    assert late == [tuple(order[row["_row"]].values()) for row in model.output.late]
