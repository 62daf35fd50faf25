"""The slow model of `rolling`. It looks through all of a key's rows again for each row and call."""

from engine._spec.rolling import Lag
from tests.model_values import aggregate, evaluate, label, rows_for


def rolling(step, rows):
    """Return the rows with the step's columns. They come by time and then arrival, and `_time` is in nanoseconds."""
    runs, places = {}, []
    for row in rows:
        key = tuple(label(row[name]) for name in step.key)
        if key not in runs or is_forgotten(step, runs[key][-1], row):
            runs[key] = []
        places.append((runs[key], len(runs[key])))
        runs[key].append(row)
    return [with_columns(step, run, position) for run, position in places]


def is_forgotten(step, previous, row):
    return step.forget_after is not None and row["_time"] - previous["_time"] > step.forget_after.nanos


def with_columns(step, run, position):
    row, added = run[position], {}
    for name, column in step.columns.items():
        text, results = str(column), {}
        for stand_in, call in reversed(column.calls.items()):
            place = column.expression.columns[stand_in]
            text = text[: place.start] + stand_in + text[place.stop :]
            results[stand_in] = result_of(call, rows_in(call.frame, run, position))
        added[name] = evaluate(text, added | row | results)
    return row | added


def rows_in(frame, run, position):
    if frame.over is None:
        so_far = run[: position if frame.closed == "left" else position + 1]
        return so_far if frame.rows is None else so_far[-frame.rows :]
    end = run[position]["_time"]
    start = end - frame.over.nanos
    holds = {
        "right": lambda time: start < time <= end,
        "both": lambda time: start <= time <= end,
        "left": lambda time: start <= time < end,
    }[frame.closed]
    return [row for row in run if holds(row["_time"])]


def result_of(call, rows):
    if isinstance(call.aggregate, Lag):
        return evaluate(call.aggregate.column, rows[0]) if len(rows) == call.frame.rows else None
    return aggregate(*rows_for(call.aggregate, rows, {}))
