"""Logs for the doctor's tests, and ways to plant faults in them."""

import functools

import numpy as np
import pyarrow as pa

from engine import Job, doctor
from tests.samples import sample_table

JOB = Job(time="ts", key="device", window="tumbling(1m)", watermark="bounded(5s)")
TIMED = JOB.replace(arrival="arrival")
PARTITIONED = TIMED.replace(partition="partition", known_partitions="scan")
ROWS = 60_000  # ten minutes
START, SECOND, MINUTE, HOUR = 1_704_067_200_000, 1000, 60_000, 3_600_000
TIME = pa.timestamp("ms", "UTC")


@functools.cache
def sample(scenario="jitter", rows=ROWS):
    return sample_table(scenario, rows)


def millis(table, name="ts"):
    return table[name].cast(pa.int64()).to_numpy().copy()


def with_column(table, name, values, type=TIME, mask=None):
    return table.set_column(table.schema.get_field_index(name), name, pa.array(values, type, mask=mask))


def planted(rows, change, table=None):
    """The healthy sample, with `change` applied to the times of these rows."""
    table = sample() if table is None else table
    times = millis(table)
    times[rows] = change(times[rows])
    return with_column(table, "ts", times)


def log_of(times, arrivals=None, **columns):
    """Times count from START. With arrivals, the rows are put in their order."""
    table = pa.table({"ts": pa.array(START + np.asarray(times, np.int64), TIME), **columns})
    if arrivals is None:
        return table
    return table.append_column("arrival", pa.array(START + np.asarray(arrivals, np.int64), TIME)).sort_by("arrival")


def codes(job, source, **options):
    return [each.code for each in doctor(job, source, **options).findings]


def diagnosed(job, source, code, *words, also=(), leaves=(), curable=True):
    """The worst finding has this code and these words, and its fix leaves only the findings in `leaves`."""
    findings = doctor(job, source).findings
    assert sorted(each.code for each in findings) == sorted([code, *also]), findings
    finding = next(each for each in findings if each.code == code)
    for word in words:
        assert word in f"{finding.message} {finding.fix}"
    assert bool(finding.options) == curable
    if curable:
        assert codes(job.replace(**finding.options), source) == list(leaves)
    return finding
