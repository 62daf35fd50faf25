"""The model's expressions and aggregates, on Python's values."""

import math
import statistics
from fractions import Fraction
from itertools import pairwise

import numpy as np

from engine import aggregates
from engine._spec.aggregates import arguments_of, condition_of
from engine._spec.formulas import Formula


def label(value):
    """What makes two keys, partitions or distinct values the same."""
    return ("NaN",) if value != value else value


def sort_key(value):
    return (2, 0) if value is None else (1, 0) if value != value else (0, value)


def evaluate(expression, row):
    """Enough for the tests' expressions, in which any null operand makes the whole null."""
    if (text := str(expression)) in row:
        return row[text]
    names = row | {"col": row.get, "coalesce": lambda *values: next((v for v in values if v is not None), None)}
    try:
        return eval(text, {}, names)
    except (TypeError, ZeroDivisionError):
        return None


def aggregates_of(job, rows, result, earlier):
    """`result` with the job's aggregates, and under `_behind`, for `merge`, each call's rows.

    `earlier` are the calls that the aggregates of the stage before come to.
    """
    behind = {}
    for name, kind in job.aggregates.items():
        if not isinstance(kind, Formula):
            call, behind[name] = rows_for(kind, rows, earlier)
            result[name] = aggregate(call, behind[name])
            continue
        text, calls = str(kind), {}
        for stand_in, call in reversed(kind.calls.items()):
            place = kind.expression.columns[stand_in]
            text, calls[stand_in] = (
                text[: place.start] + stand_in + text[place.stop :],
                aggregate(*rows_for(call, rows, earlier)),
            )
        result[name] = evaluate(text, result | calls)
    return result | {"_behind": behind}


def rows_for(kind, rows, earlier):
    """The call to make, and for each row that it takes, the time and the values."""
    rows = [row for row in rows if condition_of(kind) is None or evaluate(condition_of(kind), row)]
    if isinstance(kind, aggregates.Merge):
        parts = [row["_behind"][kind.column] for row in rows]
        taken = sorted((each for some in parts for each in some), key=lambda each: each[0])
        return earlier[kind.column], taken
    taken = [(row["_time"], *(evaluate(argument, row) for argument in arguments_of(kind))) for row in rows]
    return kind, [each for each in taken if all(value is not None for value in each)]


def aggregate(kind, rows):
    """The exact answer, for the approximate kinds too. `rows` are in order of event time, then of arrival."""
    if isinstance(kind, aggregates.Count):
        return len(rows)
    values = [row[1] for row in rows]
    ordered = sorted(values, key=sort_key)
    finite = not any(isinstance(value, float) and not math.isfinite(value) for value in values)
    match kind:
        case aggregates.CountDistinct() | aggregates.ApproxDistinct():
            return len(set(map(label, values)))
        case _ if not values:
            return None
        case aggregates.Sum():
            return sum(values)
        case aggregates.Min():
            return ordered[0]
        case aggregates.Max():
            return ordered[-1]
        case aggregates.Mean():
            return float(sum(map(Fraction, values)) / len(values)) if finite else sum(values)
        case aggregates.Variance() | aggregates.Stddev():
            if len(values) < 2:
                return None
            variance = float(statistics.variance(map(Fraction, values))) if finite else math.nan
            return variance if isinstance(kind, aggregates.Variance) else math.sqrt(variance)
        case aggregates.First():
            return values[0]
        case aggregates.Last():
            return values[-1]
        case aggregates.ApproxQuantile() | aggregates.ApproxPercentile():
            return float(ordered[max(math.ceil(Fraction(str(kind.q)) * len(values)), 1) - 1])
        case aggregates.Quantile() | aggregates.Median():
            at = kind.q * (len(values) - 1)
            low, high = float(ordered[math.floor(at)]), float(ordered[math.ceil(at)])
            return low if low == high or at % 1 == 0 else low * (1 - at % 1) + high * (at % 1)
        case aggregates.MinBy():
            return min(rows, key=lambda row: sort_key(row[2]))[1]
        case aggregates.MaxBy():
            return max(rows, key=lambda row: sort_key(row[2]))[1]
        case aggregates.TopK():
            return [row[1] for row in sorted(rows, key=lambda row: sort_key(row[-1]), reverse=True)[: kind.n]]
        case aggregates.Increase():
            return sum(now if now < before else now - before for before, now in pairwise(values)) + (
                0.0 if isinstance(values[0], float) else 0
            )
        case aggregates.Collect():
            return values
    times, *columns = map(np.array, zip(*rows, strict=True))
    states = kind.lift(columns[0] if len(columns) == 1 else tuple(columns), times.astype("datetime64[ns]"))
    return np.asarray(kind.lower(kind.combine(states, np.array([0])))).tolist()[0]
