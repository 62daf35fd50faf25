"""Record the answers of Flink SQL to queries with OVER.

    python over_oracle.py --jars DIR over_cases.json.gz

The file holds a log's ``rows`` as ``[ts, k, v]`` in arrival order, with times in milliseconds, and some ``cases``. Each
has the ``frame`` as `rolling` writes it, the watermark's ``delay``, and the ``answers``: for each row that Flink did
not drop, its position and the value of each of CALLS.

DIR is the ``pyflink/lib`` folder of ``pip install apache-flink-libraries``; Java 17 runs it.
"""

import argparse
import gzip
import json
import random
import subprocess
import tempfile
from pathlib import Path

CALLS = {
    "count({})": "count(*)",
    "count(v, {})": "count(v)",
    "sum(v, {})": "sum(v)",
    "sum(v, where=v > 0, {})": "sum(case when v > 0 then v end)",
    "min(v, {})": "min(v)",
    "max(v, {})": "max(v)",
    "mean(v, {})": "avg(cast(v as double))",
    "variance(v, {})": "var_samp(cast(v as double))",
    "first(v, {})": "first_value(v)",
    "last(v, {})": "last_value(v)",
    "count_distinct(v, {})": "count(distinct v)",
}
# RANGE UNBOUNDED takes in the later rows of a row's own time, as a frame of time does that is longer than the log.
CASES = [
    ("", "rows unbounded preceding", 1),
    ("", "rows unbounded preceding", 9),
    ("over=1d", "range unbounded preceding", 5),
]


def random_rows(count=500):
    """Times are close together, so that many rows tie or land exactly on the watermark."""
    rng, now, rows = random.Random(1), 1_700_000_000_000, []
    for _ in range(count):
        now += rng.choice([0, 0, 1, 1, 2])
        key = rng.choice([None, 0, 1, 1, 1, 2, rng.randrange(3, 40)])
        rows.append([now - int(rng.expovariate(1 / 3)), key, None if rng.random() < 0.2 else rng.randint(-20, 30)])
    return rows


def query(frame):
    calls = ", ".join(f"{call} over w" for call in CALLS.values())
    return f"select id, {calls} from log window w as (partition by k order by ts {frame})"


def ask_flink(rows, jars):
    with tempfile.TemporaryDirectory() as folder:
        log, answered = Path(folder, "log"), Path(folder, "out")
        log.write_text("".join(json.dumps(row, separators=(",", ":"))[1:-1] + "\n" for row in rows))
        classpath, source = f"{Path(jars, '*')}:{folder}", Path(__file__).with_name("OverOracle.java")
        queries = [each for _, frame, delay in CASES for each in (str(delay), query(frame))]
        subprocess.run(["javac", "-nowarn", "-proc:none", "-cp", classpath, "-d", folder, source], check=True)
        java = ["java", "-XX:TieredStopAtLevel=1", "-cp", classpath]
        subprocess.run([*java, "OverOracle", log, answered, *queries], check=True)
        answers = list(map(json.loads, answered.read_text().splitlines()))
    return [
        {"frame": frame, "delay": delay, "answers": sorted(each[1:] for each in answers if each[0] == number)}
        for number, (frame, _, delay) in enumerate(CASES)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jars", required=True)
    parser.add_argument("out", type=Path)
    args, rows = parser.parse_args(), random_rows()
    text = json.dumps({"rows": rows, "cases": ask_flink(rows, args.jars)}, separators=(",", ":"))
    args.out.write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main()
