"""The engine, and the model that the other tests trust, give Apache Flink's answers."""

import random
from itertools import pairwise

import pytest

from engine import Job
from tests.compare import fold, output_of, rows_of
from tests.effort import seeds
from tests.flink.recorded import firings_of, in_window_order, load_cases, table_of
from tests.model import Model

CASES = load_cases()
EMITS = ("final", "updates", "changelog")


def assert_flinks_answer(case, emit, output):
    windows = fold(output.windows) if emit == "changelog" else output.windows
    assert in_window_order(windows) == in_window_order(firings_of(case, emit)), emit
    assert [row["_row"] for row in output.late] == case["late"], emit
    if emit == "changelog":
        added = [row for row in output.windows if row["_diff"] == 1]
        assert in_window_order(added) == in_window_order(firings_of(case, "updates"))


@pytest.mark.parametrize("emit", EMITS)
def test_the_model_gives_flinks_answers(emit):
    for case in CASES:
        assert_flinks_answer(case, emit, Model(Job(**case["job"], emit=emit)).run(rows_of(table_of(case))))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_engine_gives_flinks_answer_however_the_rows_are_split(case):
    table, rng = table_of(case), random.Random(case["name"])
    for emit in EMITS:
        for _ in seeds(1):
            cuts = sorted(rng.choices(range(len(table) + 1), k=rng.choice([0, 1, 3, 8])))
            stream = Job(**case["job"], emit=emit).start(threads=rng.choice([1, 3]))
            results = [stream.push(table[start:end]) for start, end in pairwise([0, *cuts, len(table)])]
            assert_flinks_answer(case, emit, output_of(*results, stream.finish()))
