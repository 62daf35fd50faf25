"""Text that is made after the first windows gets the type that it would get in the first stage."""

import random
from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from engine import InputError, Job, Join, Side

TIME = {"time": "ts", "time_unit": "s"}
LAPS = pa.table({"ts": [1, 61, 121], "car": ["a", "b", "c"], "note": ["x 9s", "x 1m30s", "x 45s"]})
MINUTES = Job(**TIME, window="tumbling(1m)", key="car", aggregates={"note": "last(note)", "n": "count()"})
TOOK = "split_part(note, ' ', 2)"
SPELLINGS = {
    "durations": lambda n: f"{n // 60}m{n % 60}s" if n >= 60 else f"{n}s",
    "times": lambda n: f"2025-03-01T{n % 12 + 10}:00:00+0{n % 7}:00",
    "digits": str,
    "words": lambda n: "3d" if n % 20 == 0 else f"w{n}",
}


def column(job, rows=LAPS, name="m"):
    return job.run(rows).windows[name].to_pylist()


@pytest.mark.parametrize("kind", SPELLINGS)
@pytest.mark.parametrize(
    "options",
    [
        {"aggregates": {"m": f"max({TOOK})"}},
        {"aggregates": {"m": "min(took)"}, "columns": {"took": TOOK}},
        {"aggregates": {"m": f"max_by(car, {TOOK}, where=car != 'c3')"}},
        {"aggregates": {"m": f"count(where={TOOK} < split_part(note, ' ', 3))"}},
        {"aggregates": {"m": f"max(least({TOOK}, split_part(note, ' ', 3)))"}},
        {"aggregates": {"m": f"last({TOOK})"}, "key": "car", "rank": "top(1, by=m, ties=true)"},
        {"aggregates": {"m": f"max({TOOK}) > min(split_part(note, ' ', 3))"}},
    ],
    ids=lambda options: options["aggregates"]["m"],
)
def test_a_later_stage_gives_what_the_first_stage_gives(kind, options):
    chance, spell = random.Random(3), SPELLINGS[kind]
    notes = [f"x {spell(chance.randrange(1, 300))} {spell(chance.randrange(1, 300))}" for _ in range(40)]
    rows = pa.table({"ts": range(0, 2400, 60), "car": [f"c{n}" for n in range(40)], "note": notes})
    expected = Job(**TIME, window="tumbling(1h)", **options).run(rows).windows
    assert MINUTES.then(window="tumbling(1h)", **options).run(rows).windows == expected


def test_the_text_of_a_formula_is_ranked_by_value():
    job = MINUTES.replace(window="tumbling(1h)", aggregates={"m": "split_part(last(note), ' ', 2)"})
    assert column(job.replace(rank="top(1, by=m)")) == ["1m30s"]
    assert column(job.then(window="tumbling(1h)", aggregates={"m": "max(m)"})) == [timedelta(seconds=90)]


def test_a_type_passes_through_a_third_stage():
    second = MINUTES.then(window="tumbling(2m)", key="car", where="n > 0", aggregates={"took": f"last({TOOK})"})
    assert column(second.then(window="tumbling(1h)", aggregates={"m": "min(took)"})) == [timedelta(seconds=9)]


def test_text_that_a_later_stage_looks_up_gets_a_type():
    cars = pa.table({"car": ["a", "b", "c"], "best": ["9s", "1m30s", "45s"]})
    job = MINUTES.then(window="tumbling(1h)", lookup={"car": cars}, aggregates={"m": "max(car.best)"})
    assert column(job) == [timedelta(seconds=90)]


@pytest.mark.parametrize("schema", [None, LAPS.schema], ids=["guessed", "declared"])
def test_the_type_survives_a_snapshot(schema):
    job = MINUTES.replace(watermark="monotonic()").then(window="tumbling(1h)", aggregates={"m": f"max({TOOK})"})
    stream = job.start(schema=schema)
    stream.push(LAPS[:2])
    stream = job.restore(stream.snapshot())
    stream.push(LAPS[2:])
    assert stream.finish().windows["m"].to_pylist() == [timedelta(seconds=90)]


@pytest.mark.parametrize(
    "options",
    [
        {"aggregates": {"m": f"max({TOOK})"}},
        {"aggregates": {"m": f"last({TOOK})"}, "key": "car", "rank": "top(1, by=m)"},
        {"aggregates": {"m": f"count(where={TOOK} <= {TOOK})"}},
    ],
)
def test_text_that_no_sample_shows_is_refused_if_its_order_would_be_wrong(options):
    left, right = Side(**TIME, key="car", keep="note"), Side(**TIME, key="car")
    join = Join(left, right, "interval(0s, 0s)").then(window="tumbling(1h)", **options)
    with pytest.raises(InputError, match=r"holds times or durations, such as '9s'.*seconds\(\) or time\(\)"):
        join.run(LAPS, LAPS)
    for harmless in (["x pit", "x 3d", "x out"], ["x 2025-03-01", "x 2025-02-01", "x 2024-12-31"]):
        assert join.run(LAPS.set_column(2, "note", pa.array(harmless)), LAPS).windows.num_rows == 1


def compared(left, right, **options):
    rows = pa.table({"ts": [1] * len(left), "a": left, "b": right})
    return Job(**TIME, window="tumbling(1m)", aggregates={"m": "collect(a < b)"}, **options).run(rows)


def test_words_beside_durations_take_their_type():
    left, right = ["09:30:00", "10:00:00", "9:00:00"], ["10:00", "10:00", "10:00"]
    assert compared(left, right).windows["m"].to_pylist() == [[True, False, True]]
    with pytest.raises(InputError, match="'open', which is not a duration"):
        compared(["9s", "1m30s", "5s"], ["open", "shut", "10s"])


def test_words_that_look_like_durations_stay_words():
    left, right = ["3d", "pit", "out"], ["12h", "box", "run"]
    expected = pc.less(pa.array(left), pa.array(right)).to_pylist()
    assert compared(left, right).windows["m"].to_pylist() == [expected]
    job = Job(**TIME, window="tumbling(1m)", aggregates={"m": "collect(least(a, b))"})
    assert column(job, {"ts": [1] * 3, "a": left, "b": right}) == [["12h", "box", "out"]]
