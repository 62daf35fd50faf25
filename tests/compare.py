"""Engine output as plain rows, and what it means for two outputs to agree."""

import math
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from itertools import groupby

import pyarrow as pa

from engine import aggregates
from engine._spec.options import stages_after
from tests.model import COUNTS, Output
from tests.model_values import label

NANOS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
FIRING_COLUMNS = ("_firing", "_watermark", "_fired_at")


def plain(column):
    """A column as a list, with timestamps and durations as integers of nanoseconds."""
    if isinstance(column, pa.ChunkedArray):
        return [value for chunk in column.chunks for value in plain(chunk)]
    kind = column.type
    if pa.types.is_dictionary(kind):
        values = plain(column.dictionary)
        return [None if index is None else values[index] for index in column.indices.to_pylist()]
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return [None if tick is None else tick * NANOS[kind.unit] for tick in column.cast(pa.int64()).to_pylist()]
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return [plain(item.values) if item.is_valid else None for item in column]
    return column.to_pylist()


def rows_of(table, names=None):
    names = names or table.schema.names
    return [dict(zip(names, values, strict=True)) for values in zip(*(plain(table[n]) for n in names), strict=True)]


def nanos_of(moment):
    """Of a datetime, reading one that has no zone as UTC."""
    if moment is None:
        return None
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
    return since // timedelta(microseconds=1) * 1000


def output_of(*results):
    """The engine's results, one after another, in the model's form."""
    output = Output()
    for result in results:
        for table in (result.windows, result.late, result.rejected):
            table.validate(full=True)
        output.windows += rows_of(result.windows)
        output.late += rows_of(result.late, ["_row", "_watermark"]) if len(result.late) else []
        output.rejected += rows_of(result.rejected, ["_row"]) if len(result.rejected) else []
    return output


def counts_of(stats):
    return {name: getattr(stats, name) for name in COUNTS}


def by_key(job, rows):
    """Each key's rows in firing order. The order across keys is open, as is that of withdrawals in a run."""
    grouped = defaultdict(list)
    for row in rows:
        if row.get("_diff") == -1:
            row = {name: value for name, value in row.items() if name not in FIRING_COLUMNS}
        grouped[tuple(label(row[name]) for name in job.key)].append(row)
    return {
        key: [
            row
            for withdrawn, run in groupby(rows, lambda row: row.get("_diff") == -1)
            for row in (sorted(run, key=lambda row: row["window_start"]) if withdrawn else run)
        ]
        for key, rows in grouped.items()
    }


def close(actual, expected, tolerance=1e-9):
    if isinstance(actual, list) and isinstance(expected, list):
        return len(actual) == len(expected) and all(map(close, actual, expected))
    if isinstance(expected, float) and actual is not None:
        return label(actual) == label(expected) or math.isclose(actual, expected, rel_tol=tolerance, abs_tol=1e-9)
    return actual == expected


def assert_same_windows(job, actual, expected):
    stages, rounding = [job, *stages_after(job)], aggregates.ApproxQuantile | aggregates.ApproxPercentile
    tolerances = {
        name: 0.0101 for each in stages for name, kind in each.aggregates.items() if isinstance(kind, rounding)
    }
    job = stages[-1]
    actual, expected = by_key(job, actual), by_key(job, expected)
    assert actual.keys() == expected.keys()
    for key, rows in expected.items():
        for index, (got, wanted) in enumerate(zip(actual[key], rows, strict=False)):
            assert list(got) == list(wanted), f"row {index} of key {key}:\n     got {got}\n  wanted {wanted}"
            for name in wanted:
                assert close(got[name], wanted[name], tolerances.get(name, 1e-9)), (
                    f"{name} in row {index} of key {key}:\n     got {got}\n  wanted {wanted}"
                )
        assert len(actual[key]) == len(rows), (
            f"key {key} ends with {actual[key][len(rows) :]}, not {rows[len(actual[key]) :]}"
        )


def assert_same_output(job, actual, expected):
    def position(row):
        return row["_row"]

    assert_same_windows(job, actual.windows, expected.windows)
    assert actual.late == expected.late
    assert sorted(actual.rejected, key=position) == sorted(expected.rejected, key=position)


def fold(changelog):
    """The rows that a changelog leaves standing. Each withdrawal must repeat a standing row exactly."""
    standing, rows = Counter(), {}
    for change in changelog:
        row = {name: value for name, value in change.items() if name not in (*FIRING_COLUMNS, "_diff")}
        text = repr([value + 0.0 if isinstance(value, float) else value for value in row.values()])
        standing[text] += change["_diff"]
        assert standing[text] >= 0, f"{row} is withdrawn, but does not stand"
        rows[text] = row
    return sorted((rows[text] for text in standing.elements()), key=lambda row: row["window_end"])
