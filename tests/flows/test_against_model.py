"""Random flows give the model's rows and account for every row, in every way that they can be run."""

import pickle
import random
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.compare import rows_of
from tests.effort import examples
from tests.flows.random_flows import make_case
from tests.pools import InProcess, save_in_parts, standing_in, table_in
from tests.spilling import spilling

pytestmark = pytest.mark.filterwarnings("ignore::engine.FloodmarkWarning")
seeds = st.integers(0, 2**32)
COUNTS = ("rows", "accepted", "late", "filtered", "duplicates", "unassigned", "partly_late")


def splitting_early():
    """In here, the smallest state is shared among threads, and operators give many small outputs."""
    return mock.patch.multiple("engine._graph.node", SPLIT_AT_GROUPS=1, _SPLIT_AT_BYTES=1)


def assert_answer(case, rows, late, stats):
    answer = case.answer()
    assert Counter(map(repr, rows)) == Counter(map(repr, answer.rows)), case
    for name in case.logs:
        assert {each: getattr(stats.logs[name], each) for each in COUNTS} == {
            each: answer.counts[name][each] for each in COUNTS
        }, case
        found = [{"_row": row["_row"], "_watermark": row["_watermark"]} for row in late[name]]
        assert sorted(found, key=lambda row: row["_row"]) == answer.late[name], case
    assert stats.emitted == len(rows)


def assert_results(case, results):
    for result in results:
        result.rows.validate(full=True)
    late = {name: [row for each in results for row in rows_of(each.logs[name].late)] for name in case.logs}
    assert_answer(case, [row for each in results for row in rows_of(each.rows)], late, results[-1].stats)


def pushed(case, rng, **resources):
    """Push the logs in random pieces and order, with a new stream from a snapshot now and then."""
    flow, left = case.flow, {name: log for name, log in case.logs.items() if len(log) or rng.random() < 0.5}
    declared = {name: log.schema for name, log in case.logs.items() if name not in left or rng.random() < 0.3}
    stream, results = flow.start(declared or None, threads=rng.choice([1, 3]), **resources), []
    while left:
        name, count = rng.choice(list(left)), rng.choice([1, 4, 15, 100])
        results.append(stream.push({name: left[name][:count]}))
        left[name] = left[name][count:]
        if not len(left[name]):
            del left[name]
        if rng.random() < 0.15:
            saved, flow = stream.snapshot(), pickle.loads(pickle.dumps(flow))
            assert stream.explain().message
            stream.finish()
            stream = flow.restore(saved, threads=rng.choice([1, 3]), **resources)
    return [*results, stream.finish()]


@examples(150)
@given(seeds)
def test_a_run_gives_the_models_answer(seed):
    case, rng = make_case(seed), random.Random(seed)
    logs = {
        name: pa.Table.from_batches(log.to_batches(rng.choice([7, 100])), log.schema) for name, log in case.logs.items()
    }
    with splitting_early(), mock.patch("engine._graph.contract.OUTPUT_BYTES", rng.choice([200, 1 << 22])):
        assert_results(case, list(case.flow.replay(logs, threads=rng.choice([1, 3]))))


@examples(80)
@given(seeds)
def test_pushes_in_any_order_and_restores_give_the_models_answer(seed):
    case = make_case(seed)
    with splitting_early():
        assert_results(case, pushed(case, random.Random(seed)))


@examples(25)
@given(seeds)
def test_spilled_pushes_give_the_models_answer(seed):
    case, rng = make_case(seed), random.Random(seed)
    with spilling(rng.choice([3000, 1 << 20])) as limits:
        assert_results(case, pushed(case, rng, **limits))


@examples(30)
@given(seeds)
def test_writing_here_or_on_ray_gives_the_models_answer(tmp_path_factory, seed):
    case, rng, folder = make_case(seed), random.Random(seed), tmp_path_factory.mktemp("flow")
    cuts = {name: [rng.randint(0, len(log)) for _ in range(2)] for name, log in case.logs.items()}
    logs = {name: save_in_parts(log, folder / name, cuts[name], row_group_size=8) for name, log in case.logs.items()}
    # Parquet has no times in seconds.
    case.logs = {name: log.set_column(0, "ts", log["ts"].cast(pa.timestamp("ms"))) for name, log in case.logs.items()}
    options = {"ray": rng.choice([None, "auto", "auto"]), "checkpoint": folder / "saved", "checkpoint_every": 25}
    with spilling(3000) if rng.random() < 0.4 else nullcontext({}) as limits, standing_in(InProcess(2), 10):
        if rng.random() < 0.5:
            case.flow.write(logs, folder / "out", finish=False, **options, **limits)
        stats = case.flow.write(logs, folder / "out", **options, **limits)
    late = {name: rows_of(table_in(folder / "out", f"{name}_late")) for name in logs}
    assert_answer(case, rows_of(table_in(folder / "out", "rows")), late, stats)
