"""The operator of `sequence` against its model, and the work and the memory that it takes."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError, JobError
from engine._operators.sequence import SequenceNode
from engine._plan.timing import END
from engine._spec.sequences import EventSequence
from tests.effort import examples
from tests.flows.driving import (
    ORDER,
    SECOND,
    Driver,
    batch_of,
    deliveries,
    in_order,
    model_rows,
    node_of,
    random_times,
    row_type,
)
from tests.flows.model_sequence import sequence

TYPES = {"k": pa.string(), "kind": pa.int8(), "note": pa.string(), "flag": pa.bool_(), "items": pa.list_(pa.int64())}
FUNNEL = {"view": "kind == 0", "cart": "kind == 1", "buy": "kind == 2"}


def make_rows(seed, count, keys):
    random = np.random.default_rng(seed)
    choices = {
        "k": ["a key that is too long for a cell", None, *"abcdefgh"][:keys],
        "kind": [0, 0, 0, 1, 1, 2, 2, 3, None],
        "note": [None, "", "short", "a note of more than sixteen bytes"],
        "flag": [None, True, False],
        "items": [None, [], [1, 2]],
    }
    return [
        {name: each[random.integers(len(each))] for name, each in choices.items()} | {"_time": time, ORDER: position}
        for position, time in enumerate(random_times(random, count))
    ]


conditions = st.sampled_from(["kind == 0", "kind == 1", "kind == 2", "kind < 2", "kind >= 0", "flag"])
steps = st.builds(
    EventSequence,
    key=st.sampled_from([None, "k", "k", ("k", "flag")]),
    steps=st.lists(conditions, min_size=1, max_size=4).map(lambda texts: dict(zip("abcd", texts, strict=False))),
    within=st.sampled_from([None, "0s", "2500ms", "5s", "40s"]),
    overlap=st.booleans(),
    unless=st.sampled_from([None, None, "kind == 3", "kind == 0"]),
)


@examples(120)
@given(
    steps, st.integers(0, 2**32), st.sampled_from([6, 40, 150]), st.sampled_from([1, 3, 8]), deliveries, st.booleans()
)
def test_against_the_model(step, seed, count, keys, delivery, has_later_rows):
    rows = make_rows(seed, count, keys)
    highest = rows[-1]["_time"] + (3 * SECOND if has_later_rows else 0)
    assert delivery.run(node_of(SequenceNode, step, row_type(TYPES)), rows, highest) == sequence(step, rows, highest)


def outcomes(events, **options):
    """The events are pairs of a second and a kind. Return each attempt's start, the steps that it met, and its end."""
    rows = [{"kind": kind, "_time": time * SECOND, ORDER: n} for n, (time, kind) in enumerate(events)]
    driver = Driver(node_of(SequenceNode, EventSequence(steps=FUNNEL, **options), row_type({"kind": pa.int8()})))
    driver.push(batch_of(driver.node, rows))
    driver.finish(events[-1][0])
    return [(row["_time"] // SECOND, row["reached"], row["_ended"]) for row in model_rows(driver.tables)]


def test_the_rules_on_examples():
    events = [(0, 0), (1, 0), (2, 1), (11, 2), (12, 0), (13, 3), (14, 0), (24, 1)]
    assert outcomes(events, within="10s", unless="kind == 3") == [
        (0, 2, "timeout"),
        (1, 3, "complete"),
        (12, 1, "unless"),
        (14, 2, "end_of_input"),
    ]
    assert outcomes(events, within="10s", overlap=False) == [(0, 2, "timeout"), (12, 1, "timeout")]


def test_the_watermark_ends_attempts_and_is_held_back_by_open_ones():
    driver = Driver(node_of(SequenceNode, EventSequence(steps=FUNNEL, within="10s"), row_type({"kind": pa.int8()})))
    driver.push(batch_of(driver.node, [{"kind": 0, "_time": 5 * SECOND, ORDER: 0}]), 15)
    assert (driver.given, driver.tables) == (5, [])
    driver.push(None, 16)
    assert (driver.given, driver.tables[0]["_ended"].to_pylist()) == (16, ["timeout"])


def test_only_the_wanted_columns_are_kept():
    rows, wanted = row_type(TYPES), ["reached", "view.note", "buy.items"]
    node = node_of(SequenceNode, EventSequence(key="k", steps=FUNNEL), rows, lambda rows: rows.only(wanted))
    assert node.output.columns.names == wanted
    driver = Driver(node)
    driver.push(batch_of(node, make_rows(0, 30, 3)), END - 1)
    driver.restore(2)
    driver.finish()
    assert [row["reached"] for row in model_rows(driver.tables)] == [
        row["reached"] for row in sequence(node.step, make_rows(0, 30, 3))
    ]


def numbered(node, start, kinds, keys):
    numbers = np.arange(start, start + len(kinds))
    return pa.record_batch([keys, kinds, pa.array(numbers // 10, pa.timestamp("s")), numbers], node.edge().schema)


NUMBERS = row_type({"k": pa.int64(), "kind": pa.int64()})


def test_open_attempts_of_a_hot_key_cost_their_own_number():
    """All 200,000 attempts stay open while as many rows pass that move none of them."""
    driver, count = Driver(node_of(SequenceNode, EventSequence(key="k", steps=FUNNEL), NUMBERS)), 200_000
    kinds = np.concatenate([np.zeros(count, np.int64), np.full(count, 2), [1, 2]])
    driver.push(numbered(driver.node, 0, kinds, np.zeros(len(kinds), np.int64)))
    driver.finish()
    assert pa.concat_tables(driver.tables)["_ended"].value_counts().to_pylist() == [
        {"values": "complete", "counts": count}
    ]
    assert len(driver.tables) > 1


@pytest.mark.parametrize("within", ["100s", None])
def test_memory_follows_the_open_attempts(within):
    """Keys come and go. Without `within`, the first attempt stays open and all others complete."""
    driver, sizes = Driver(node_of(SequenceNode, EventSequence(key="k", steps=FUNNEL, within=within), NUMBERS)), []
    for start in range(0, 99_900, 999):
        numbers = np.arange(start, start + 999)
        kinds = numbers % 3 if within is None else numbers % 2
        keys = np.where(numbers, numbers // 3, -1)
        driver.push(numbered(driver.node, start, kinds, keys), start // 10)
        sizes.append(driver.size.state_bytes)
    assert max(sizes) < 1.5 * max(sizes[:15])


def test_state_goes_on_in_wider_types_and_finer_ticks():
    step, rows = EventSequence(key="k", steps=FUNNEL, within="20s"), make_rows(4, 60, 3)
    for row in rows[:40]:
        row["note"] = None
    narrow = {name: type for name, type in TYPES.items() if name != "note"}
    driver = Driver(node_of(SequenceNode, step, row_type(narrow)))
    driver.push(batch_of(driver.node, rows[:40]), rows[35]["_time"] // SECOND)
    driver.restore(2, node_of(SequenceNode, step, row_type(TYPES | {"kind": pa.int64()}, "ms")), 1000)
    driver.push(batch_of(driver.node, rows[40:]))
    driver.finish(rows[-1]["_time"] // SECOND * 1000)
    no_notes = {f"{name}.note": None for name in FUNNEL}
    assert [no_notes | row for row in model_rows(driver.tables)] == in_order(sequence(step, rows))


def test_a_saved_attempt_that_cannot_be_open_is_refused():
    driver = Driver(node_of(SequenceNode, EventSequence(key="k", steps=FUNNEL), NUMBERS))
    driver.push(numbered(driver.node, 0, [0], [0]), 1)
    ((table, rows),) = driver.shards[0].dump()
    with pytest.raises(ValueError, match="impossible number of steps"):
        driver.shards[0].load(table, rows.set_column(1, "reached", pa.array([3])))
        driver.finish()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": {}}, "from 1 to 63 steps"),
        ({"steps": {f"s{n}": "a" for n in range(64)}}, "from 1 to 63 steps"),
        ({"steps": ["a"]}, "Give each a name"),
        ({"steps": {"a": "kind = 1"}}, "In steps, 'a'"),
        ({"within": "-1s"}, "zero or more"),
        ({"overlap": "no"}, "True or False"),
        ({"key": "reached"}, "Rename that column"),
        ({"key": ["k", "k"]}, "twice"),
    ],
)
def test_wrong_options_are_refused_when_it_is_built(options, message):
    with pytest.raises(JobError, match=message):
        EventSequence(**{"steps": FUNNEL} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": {"a": "knd == 1"}}, "Did you mean 'kind'"),
        ({"steps": {"View": "kind + 1"}}, "The step 'View' must be true or false"),
        ({"steps": FUNNEL, "unless": "kind"}, "unless must be true or false"),
        ({"steps": FUNNEL, "key": "view.kind"}, "two columns called 'view.kind'"),
    ],
)
def test_a_wrong_name_or_type_is_refused_when_it_is_planned(options, message):
    with pytest.raises((InputError, JobError), match=message):
        node_of(SequenceNode, EventSequence(**options), row_type({"kind": pa.int8(), "view.kind": pa.int8()}))


def test_the_options_are_a_value():
    step = EventSequence(key="k", steps={"a": "x > 1", "b": "y"}, within="60m", overlap=False)
    assert str(step) == "sequence(key=['k'], steps={'a': 'x > 1', 'b': 'y'}, within='1h', overlap=False)"
    assert {pickle.loads(pickle.dumps(step)), EventSequence(**step.options)} == {step}
    assert step != EventSequence(**step.options | {"steps": {"b": "y", "a": "x > 1"}})
