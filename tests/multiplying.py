"""Jobs that make much of a small input. Each function takes a divisor of its rows, and returns the job and its logs."""

from functools import partial

import numpy as np
import pyarrow as pa

from engine import Job, Join, Side


def log_of(seconds, **columns):
    return pa.table({"ts": pa.array(np.asarray(seconds, np.int64), pa.timestamp("s")), **columns})


def sliding_join(divisor):
    ids, side = np.arange(100_000 // divisor), Side(time="ts", key="id", watermark="monotonic()")
    log = log_of(ids * 86_400 // len(ids), id=ids)
    return Join(left=side, right=side, match="sliding(1h, 1m)"), log, log


def one_step(keys, divisor, **options):
    """Every key has one row, and a last row moves the watermark by an hour."""
    ids = np.arange(keys // divisor + 1)
    job = Job(time="ts", key="id", watermark="monotonic()", **options)
    return job, log_of(np.where(ids == ids[-1], 3600, 0), id=ids)


def many_sums(divisor):
    ids, sums = np.arange(300_000 // divisor), {f"sum{n}": f"sum(v, where=c == {n})" for n in range(100)}
    job = Job(time="ts", key="id", window="tumbling(1h)", aggregates=sums)
    return job, log_of(ids * 0, id=ids, c=ids % 100, v=ids % 7)


def long_lookups(divisor):
    rows, texts = np.arange(300_000 // divisor), pa.table({"k": range(10), "d": [str(n) * 5000 for n in range(10)]})
    job = Job(time="ts", window="tumbling(1h)", lookup={"k": texts}, aggregates={"last": "max(k.d)"})
    return job, log_of(rows // 10, k=rows % 10)


def long_match(divisor, long="x" * 4000, short="x"):
    """One long row, among many short ones, is the match of every left row."""
    right = log_of(np.arange(1000), value=[short] * 999 + [long])
    join = Join(left=Side(time="ts"), right=Side(time="ts"), match="asof()")
    return join, log_of(np.full(130_000 // divisor, 1000)), right


KEPT = {"emit": "updates", "allowed_lateness": "1h"}
JOBS = {
    "sliding join": sliding_join,
    "many keys kept for late rows": partial(one_step, 200_000, window="sliding(1h, 1m)", **KEPT),
    "many windows kept for late rows": partial(one_step, 6000, window="sliding(1h, 1s)", **KEPT),
    "a watermark for each key": partial(one_step, 6000, window="sliding(1h, 1s)", watermark_per="key"),
    "early firings": partial(one_step, 200_000, window="sliding(1h, 1m)", emit="updates", early="1m"),
    "100 sums": many_sums,
    "long lookups": long_lookups,
    "a long match": long_match,
}
