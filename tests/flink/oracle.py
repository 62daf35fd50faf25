"""Record Apache Flink's answers to window jobs, as conformance cases.

    python oracle.py --jars DIR --seed 1 --count 400 cases.jsonl.gz

Each line holds a ``job``, its ``rows`` in arrival order, the positions of the ``late`` rows, and the ``firings``:
``[key, window_start, window_end, n, total, low, high, first, last, watermark, final]``. Times are milliseconds.

DIR is the ``pyflink/lib`` folder of ``pip install apache-flink-libraries``; Java 17 runs it.
"""

import argparse
import gzip
import json
import random
import re
import subprocess
import tempfile
from pathlib import Path

NONE, END = -(2**63), 2**63 - 1
AGGREGATES = {
    "n": "count()",
    "total": "sum(value)",
    "low": "min(value)",
    "high": "max(value)",
    "first": "first(value)",
    "last": "last(value)",
}
MILLIS = {"ms": 1, "s": 1_000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}


def millis(text):
    amount, unit = re.fullmatch(r"(-?\d+)(ms|s|m|h|d)", text or "0s").groups()
    return int(amount) * MILLIS[unit]


def call(text):
    """Split ``sliding(10s, 5s, offset=1s)`` into its name, arguments and keywords."""
    name, inside = re.fullmatch(r"(\w+)\((.*)\)", text).groups()
    parts = [part.strip() for part in inside.split(",") if part.strip()]
    return name, [p for p in parts if "=" not in p], dict(p.split("=") for p in parts if "=" in p)


def for_java(case):
    job, rows = case["job"], case["rows"]
    window, sizes, options = call(job["window"])
    strategy, bounds, _ = call(job["watermark"])
    count = len(rows["ts"])
    names = ("ts", "key", job.get("partition"), job.get("arrival"), "mark", "gap")
    fields = [rows.get(name, [0] * count) for name in names]
    return {
        "window": window,
        "size": millis(sizes[0]) if sizes else 0,
        "slide": millis(sizes[1]) if len(sizes) > 1 else 0,
        "offset": millis(options.get("offset")),
        "strategy": strategy,
        "bound": millis(bounds[0]) if strategy == "bounded" else 0,
        "lateness": millis(job.get("allowed_lateness")),
        "idleAfter": millis(job.get("idle_after")),
        "emitEvery": millis(job.get("watermark_interval")),
        "partitions": job.get("known_partitions", []),
        "events": [[NONE if x is None else x for x in event] for event in zip(range(count), *fields, strict=True)],
    }


def from_java(case, answer):
    """Turn each firing's row numbers into aggregates, and mark those that no later one replaces."""
    times, values = case["rows"]["ts"], case["rows"]["value"]
    merging = case["job"]["window"].startswith("session")
    firings, replaced = [], set()
    for key, start, end, watermark, *rows in reversed(answer["firings"]):
        rows.sort(key=lambda row: (times[row], row))
        seen = [values[row] for row in rows]
        identity = set(rows) if merging else {(key, start, end)}
        final = not identity & replaced
        replaced |= identity
        watermark = None if watermark == END else watermark + 1
        aggregates = [len(seen), sum(seen), min(seen), max(seen), seen[0], seen[-1]]
        firings.append([key, start, end, *aggregates, watermark, final])
    return {**case, "firings": firings[::-1], "late": answer["late"]}


def ask_flink(cases, jars):
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "in"), Path(folder, "out")
        asked.write_text("\n".join(json.dumps(for_java(case)) for case in cases))
        classpath = f"{Path(jars, '*')}:{folder}"
        subprocess.run(
            ["javac", "-nowarn", "-proc:none", "-cp", classpath, "-d", folder, Path(__file__).with_name("Oracle.java")],
            check=True,
        )
        subprocess.run(["java", "-cp", classpath, "Oracle", asked, answered], check=True)
        answers = answered.read_text().splitlines()
    return [from_java(case, json.loads(line)) for case, line in zip(cases, answers, strict=True)]


def random_case(name):
    """Times are small multiples of one tick, so that events often land exactly on an edge."""
    rng = random.Random(name)
    tick = rng.choice([1, 1, 250, 1_000])

    def span(low, high):
        return f"{rng.randint(low, high) * tick}ms"

    size, slide = rng.randint(2, 12), rng.randint(2, 8)
    offset = f", offset={span(-1, 1)}" if rng.random() < 0.3 else ""
    window = rng.choice(
        [f"tumbling({size * tick}ms{offset})"] * 3
        + [f"sliding({size * tick}ms, {slide * tick}ms{offset})"] * 3
        + [f"cumulative({slide * rng.randint(2, 4) * tick}ms, {slide * tick}ms{offset})"]
        + [f"session({span(1, 8)})"] * 3
        + ["session(column=gap)"]
    )
    watermark = rng.choice(
        [f"bounded({span(1, 10)})"] * 8 + ["monotonic()"] * 2 + ["punctuated(mark)"] * 2 + ["never()"]
    )
    job = {"time": "ts", "key": "key", "window": window, "aggregates": AGGREGATES, "watermark": watermark}
    if rng.random() < 0.6:
        job["allowed_lateness"] = span(1, 15)
    partitions = rng.choice([1, 1, 2, 3, 5])
    if partitions > 1:
        job["partition"] = "part"
        job["known_partitions"] = list(range(rng.choice([0, partitions, partitions, partitions + 1])))
        if rng.random() < 0.6:
            job["idle_after"] = span(2, 15)
    if rng.random() < 0.25:
        job["watermark_interval"] = span(2, 10)
    if "idle_after" in job or "watermark_interval" in job:
        job["arrival"] = "arrival"

    rows = {column: [] for column in ("ts", "key", "value", "part", "arrival", "mark", "gap")}
    now = rng.choice([0, -40, 1_700_000_000])
    keys, disorder = rng.choice([1, 2, 4]), rng.choice([1, 3, 8])
    lags = [rng.choice([0, 0, 3, 12]) for _ in range(partitions)]
    awake = list(range(partitions))
    for _ in range(rng.choice([5, 30, 80, 150])):
        now += rng.choice([0, 1, 1, 1, 2, 3]) if rng.random() < 0.97 else rng.randint(10, 40)
        if rng.random() < 0.06:
            awake = rng.sample(range(partitions), rng.randint(1, partitions))
        part = rng.choice(awake)
        delay = int(rng.expovariate(1 / disorder)) if rng.random() < 0.92 else rng.randint(10, 45)
        time, key = (now - lags[part] - delay) * tick, rng.randrange(keys)
        # Flink 2.3 forgets a session's rows when a new row's own window equals that merged session.
        if "gap" in window and (time, key) in zip(rows["ts"], rows["key"], strict=True):
            continue
        rows["ts"].append(time)
        rows["key"].append(key)
        rows["value"].append(rng.randint(-999, 9_999))
        rows["part"].append(part)
        rows["arrival"].append((now - (rng.random() < 0.05) * 2) * tick)
        rows["mark"].append((now - lags[part] - rng.randint(0, 9)) * tick if rng.random() < 0.3 else None)
        rows["gap"].append(rng.randint(1, 8) * tick)
    needed = {
        "part": "partition" in job,
        "arrival": "arrival" in job,
        "mark": "(mark" in watermark,
        "gap": "gap" in window,
    }
    return {"name": name, "job": job, "rows": {c: v for c, v in rows.items() if needed.get(c, True)}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jars", required=True)
    parser.add_argument("--seed", default="1")
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    cases = ask_flink([random_case(f"{args.seed}-{i}") for i in range(args.count)], args.jars)
    text = "".join(json.dumps(case, separators=(",", ":")) + "\n" for case in cases)
    args.out.write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main()
