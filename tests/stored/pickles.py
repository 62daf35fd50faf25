"""One object of each public class, and the pickles that a release made of them.

    NAME.pickle    the object
    texts.json     what that release printed for each

To record them, run this file with that release on the path: `python pickles.py v2/pickles`.
"""

import json
import pickle
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

import engine
from engine import Files, Job, Join, Kafka, Lookup, Side, doctor, testing, tune

LOG = pa.table(
    {
        "ts": pa.array([1, 12, 3, 25, 14, 40, 2, 55], pa.timestamp("s")),
        "seen": pa.array([2, 13, 14, 26, 27, 41, 42, 56], pa.timestamp("s")),
        "k": list("abababab"),
        "v": range(8),
    }
)
JOB = Job(time="ts", key="k", window="tumbling(10s)", watermark="monotonic()", aggregates={"v": "sum(v)"})
SIDE = Side(time="ts", key="k", watermark="bounded(2s)", where="v > 0", columns={"w": "v * 2"}, keep=["v", "w"])
JOIN = Join(SIDE, SIDE, "interval(0s, 15s)", how="left", condition="v_right >= v")
WINDOWS = [
    "tumbling(1m, 5s)",
    "sliding(1m, 5s)",
    "cumulative(1d, 1h, tz=UTC)",
    "session(5s, within=1h)",
    "calendar(day)",
]
STRATEGIES = [
    *("never()", "monotonic()", "bounded(1s)", "punctuated(ts)", "behind_clock(1s)", "percentile(90%)"),
    *("lag_stddev(2)", "by_rate(5)", "adaptive(1%)", "hindsight()"),
]
AGGREGATES = [
    *(f"{name}(v)" for name in ("count", "sum", "min", "max", "mean", "variance", "stddev", "first", "last")),
    *(f"{name}(v)" for name in ("collect", "count_distinct", "approx_distinct", "median", "increase")),
    *(f"{name}(v, 0.9)" for name in ("quantile", "approx_quantile", "approx_percentile")),
    *("max_by(k, v)", "min_by(k, v)", "sum(v * 2, where=v > 1) / count()"),
]


def jobs_and_joins():
    lookup = Lookup(pa.table({"id": ["a", "b"], "n": [1, 2]}), on="id")
    return {
        "aggregating": JOB.replace(aggregates={f"a{number}": text for number, text in enumerate(AGGREGATES)}),
        "filtering": JOB.replace(
            where=pc.field("v") > 0, having="v > 1", valid_range=("1970-01-01T00:00:02", None), on_invalid="reject"
        ),
        "looking_up": JOB.replace(lookup={"k": lookup}, where="k.n == 1", dedupe="v", dedupe_for="1m", fill="20s"),
        "ranking": JOB.replace(rank="top(1, v)"),
        "merging": JOB.replace(aggregates={"m": "median(v)"}).then(window="tumbling(1m)", aggregates={"m": "merge(m)"}),
        "interval_join": JOIN,
        "asof_join": Join(SIDE, SIDE, "asof(within=1m)").then(window="tumbling(1m)"),
        "window_join": Join(SIDE, SIDE, "tumbling(10s)", how="semi"),
    }


def descriptions():
    """Return the objects that describe work, each of which equals its copy."""
    return {
        **jobs_and_joins(),
        "side": SIDE,
        "files": Files("logs/*.csv", delimiter=";", column_types={"v": "int64"}, exclude="*.tmp", min_age="1m"),
        "kafka": Kafka("localhost:9092", "clicks", start="2024-01-01", end={0: 5}, config={"client.id": "a"}),
        "lookup": Lookup(Files("shops.csv"), on="id"),
        "windows": [JOB.replace(window=text).window for text in WINDOWS],
        "strategies": [JOB.replace(watermark=text, arrival="seen").watermark for text in STRATEGIES],
        "script": [testing.event("1s", k="a", v=1), testing.finish()],
    }


def _error_of(call):
    try:
        call()
    except engine.FloodmarkError as error:
        return error
    raise AssertionError("The call did not fail.")


def outputs():
    """Return the objects that calls give back or raise."""
    stream = JOB.start()
    stream.push(LOG)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        stats, no_files = JOB.write(LOG, "out", checkpoint="saved"), _error_of(lambda: JOB.run("*.csv"))
    kinds = [getattr(engine, name) for name in ("FloodmarkError", "JobError", "InputError", "StateError")]
    return {
        "result": JOB.run(LOG),
        "stats": stats,
        "join_result": JOIN.run(LOG, LOG),
        "explanation": stream.explain(),
        "diagnosis": doctor(JOB.replace(arrival="seen"), LOG),
        "join_diagnosis": doctor(JOIN, LOG, LOG),
        "tuning": tune(JOB, LOG, ["monotonic()", "bounded(20s)"]),
        "outcomes": testing.play(JOB, testing.event("1s", k="a", v=1), testing.finish()),
        "errors": [kind("The cause.") for kind in (*kinds, engine.FloodmarkWarning)],
        "no_files": no_files,
        "bad_expression": _error_of(lambda: JOB.replace(where="k * 2 > 1").run(LOG)),
    }


def record(path):
    path, objects = Path(path).absolute(), descriptions() | outputs()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name, value in objects.items():
            Path(f"{name}.pickle").write_bytes(pickle.dumps(value))
        Path("texts.json").write_text(json.dumps({name: str(value) for name, value in objects.items()}))
        shutil.make_archive(str(path), "xztar", owner="root", group="root")


if __name__ == "__main__":
    record(sys.argv[1])
