"""Text that a step makes gets the same type however late its first value comes, and numbers in JSON are numbers."""

import json
from contextlib import nullcontext
from datetime import timedelta

import pyarrow as pa
import pytest

from engine import Flow, InputError, Job
from tests.flows.logs import log, values
from tests.pools import InProcess, save_in_parts, standing_in, table_in
from tests.spilling import spilling

pytestmark = pytest.mark.filterwarnings("ignore::engine.FloodmarkWarning")
A, B = (Flow(name=name, time="ts", watermark="bounded(1s)") for name in "ab")
EVENTS = [{}, {}, {}, {"n": 9}, {}, {"n": 10, "m": 2, "took": "9s"}, {"n": 100, "m": 20, "took": "1m30s"}, {}]
ROWS = log(
    [0, 10_000, 20_000, 30_000, 31_000, 32_000, 33_000, 60_000],
    "ms",
    k=[1] * len(EVENTS),
    payload=[json.dumps(each) for each in EVENTS],
    items=[json.dumps([each] if each else []) for each in EVENTS],
)


def payload_of(rows):
    return rows["payload"]


FIELDS = A.columns({name: f"json(payload, {name!r})" for name in ("n", "m", "took")})
TOTALS = {"total": "sum(n)", "most": "max(m)", "longest": "max(took)"}
ANSWER = [(119.0, 20.0, timedelta(seconds=90))]
CASES = {
    "window": (FIELDS.window("tumbling(1h)", aggregates=TOTALS).select(*TOTALS), ANSWER),
    "sessions": (FIELDS.dedupe("ts", within="1s").window("session(1m)", aggregates=TOTALS).select(*TOTALS), ANSWER),
    "after a join": (
        FIELDS.join(B.select("k"), key="k", match="asof()").window("tumbling(1h)", aggregates=TOTALS).select(*TOTALS),
        ANSWER,
    ),
    "after a union": (FIELDS.union(B).window("tumbling(1h)", aggregates=TOTALS).select(*TOTALS), ANSWER),
    "condition": (
        A.join(FIELDS, key="k", match="interval(0s, 0s)", condition="n > m").select("n"),
        [("10",), ("100",)],
    ),
    "where": (
        A.sort().where("json(payload, 'n') > 9").columns({"n": "json(payload, 'n') * 2"}).select("n"),
        [(20.0,), (200.0,)],
    ),
    "rolling": (
        FIELDS.rolling(key="k", columns={"all": "sum(n)", "most": "max(m, over=1m)"})
        .where("m > 2")
        .select("all", "most"),
        [(119.0, 20.0)],
    ),
    "sequence": (
        FIELDS.sequence(steps={"one": "n < 10", "two": "n > 10"}).columns({"d": "two.m - one.n"}).select("d"),
        [(11.0,)],
    ),
    "items": (
        A.explode("items").where("items.n > items.m").columns({"both": "items.n + items.m"}).select("both"),
        [(12.0,), (120.0,)],
    ),
    "after a function": (
        A.columns({"copy": payload_of, "twice": "json(copy, 'n') * 2"}).where("twice > 20").select("twice"),
        [(200.0,)],
    ),
    "read under a guard first": (
        FIELDS.where("k == 1 or n > 5").window("tumbling(1h)", aggregates={"s": "sum(n)"}).select("s"),
        [(119.0,)],
    ),
}


def rows_in(*tables):
    return sorted((tuple(row.values()) for table in tables for row in table.to_pylist()), key=repr)


@pytest.mark.parametrize(("name", "declares"), [*((name, False) for name in CASES), ("after a join", True)])
def test_pushes_settle_text_when_it_first_has_a_value(name, declares):
    flow, expected = CASES[name]
    stream = flow.start(dict.fromkeys(flow.logs, ROWS.schema) if declares else None)
    results = [stream.push(b=ROWS[:1])] if "b" in flow.logs else []
    for at in range(len(ROWS)):
        results.append(stream.push(a=ROWS[at : at + 1]))
        stream = stream if declares else flow.restore(stream.snapshot())
    assert rows_in(*(each.rows for each in (*results, stream.finish()))) == expected


@pytest.mark.parametrize("name", ["window", "after a join", "items"])
def test_replays_and_writes_settle_text_when_it_first_has_a_value(name, tmp_path):
    flow, expected = CASES[name]
    sources = {"a": save_in_parts(ROWS, tmp_path / "a", [2, 4, 5]), "b": save_in_parts(ROWS[:1], tmp_path / "b", [])}
    sources = {name: sources[name] for name in flow.logs}
    in_one_push = flow.start()
    pieces = {"a": pa.concat_tables(ROWS[at : at + 1] for at in range(len(ROWS))), "b": ROWS[:1]}
    results = in_one_push.push({name: pieces[name] for name in flow.logs}), in_one_push.finish()
    assert rows_in(*(each.rows for each in results)) == expected
    for limited in (nullcontext({}), spilling(300)):
        with limited as limits:
            batches = {name: iter(pieces[name].to_batches()) for name in flow.logs}
            assert values(flow.run(batches, threads=2, **limits)) == expected
    for ray in (None, "auto"):
        with standing_in(InProcess(2), 2):
            flow.write(sources, tmp_path / f"{ray}", checkpoint=tmp_path / f"saved {ray}", ray=ray)
        assert rows_in(table_in(tmp_path / f"{ray}", "rows")) == expected


def test_text_that_turns_out_to_be_words_is_an_error_that_leaves_the_stream_as_it_was():
    stream = A.columns({"twice": "json(payload, 'n') * 2"}).select("twice").start()
    stream.push(log([0], payload=["{}"]))
    with pytest.raises(InputError, match=r"step 1 \(columns\).*'many'"):
        stream.push(log([1], payload=['{"n": "many"}']))
    assert values(stream.push(log([1], payload=['{"n": 2}']))) == [(4.0,)]


@pytest.mark.parametrize(("first", "later"), [(None, '[{"n": 2}]'), (None, [{"n": 2}]), ([], [{"n": 2}])])
def test_items_that_have_had_no_type_may_have_any_field(first, later):
    stream = A.explode("items").sort().window("tumbling(1h)", aggregates={"s": "sum(items.n)"}).start()
    stream.push(log([0], items=[first]))
    stream.push(log([1], items=[later]))
    assert values(stream.finish(), "s") == [(2,)]


@pytest.mark.parametrize(
    ("written", "highest"),
    [
        (["9", "10"], 10.0),
        (['"00501"', '"10001"'], "10001"),
        (["9007199254740993", "9007199254740992"], "9007199254740993"),
        (['"b"', '"a"'], "b"),
    ],
)
def test_numbers_in_json_are_ordered_as_numbers_unless_they_are_codes(written, highest):
    rows = log([0, 1], payload=[f'{{"v": {each}}}' for each in written], items=[f"[{each}]" for each in written])
    calls = {"a": "max(json(payload, 'v'))", "b": "max(copy)", "c": "max(coalesce(v, v), where=ts == ts)"}
    job = Job(time="ts", window="tumbling(1h)", columns={"copy": "v", "v": "json(payload, 'v')"}, aggregates=calls)
    assert job.run(rows).windows.select(list(calls)).to_pylist() == [dict.fromkeys(calls, highest)]
    assert values(A.explode("items").window("tumbling(1h)", aggregates={"a": "max(items)"}).run(rows), "a") == [
        (highest,)
    ]


def test_a_column_of_the_json_type_can_be_exploded():
    rows = pa.table({"ts": pa.array([1], pa.timestamp("s")), "items": pa.array(["[1, 2]"], pa.json_())})
    assert Flow(time="ts").explode("items").run(rows).rows["items"].to_pylist() == ["1", "2"]
