"""The slow model of `sequence`. Each attempt walks through the later rows of its key by itself."""

import math

from tests.model_values import evaluate, label


def sequence(step, rows, highest=None):
    """Return a row for each attempt, in the order of their first rows.

    The rows come by time and then arrival, and `_time` is in nanoseconds. `highest` is the latest time in the log, if
    that is not among these rows. A result keeps the entries of its first row whose names begin with an underscore.
    """
    highest = max((row["_time"] for row in rows), default=None) if highest is None else highest
    keys = [tuple(label(row[name]) for name in step.key) for row in rows]
    results, open_until = [], {}
    for position, first in enumerate(rows):
        key = keys[position]
        if not evaluate(step.conditions[0], first) or (not step.overlap and open_until.get(key, 0) > position):
            continue
        later = [(at, rows[at]) for at in range(position + 1, len(rows)) if keys[at] == key]
        met, ended, open_until[key] = attempt(step, first, later, highest)
        result = {name: value for name, value in first.items() if name in step.key or name.startswith("_")}
        result |= {"reached": len(met), "_ended": ended}
        for number, name in enumerate(step.steps):
            for column in (each for each in first if each not in step.key and not each.startswith("_")):
                result[f"{name}.{column}"] = met[number][column] if number < len(met) else None
        results.append(result)
    return results


def attempt(step, first, later, highest):
    """Return the rows that met its steps, how it ended, and the position from which it is no longer open."""
    met, conditions = [first], list(step.steps.values())
    deadline = None if step.within is None else first["_time"] + step.within.nanos
    unfinished = "timeout" if deadline is not None and highest > deadline else "end_of_input"
    if len(conditions) == 1:
        return met, "complete", 0
    for position, row in later:
        if deadline is not None and row["_time"] > deadline:
            return met, unfinished, position
        if step.unless is not None and evaluate(step.unless, row):
            return met, "unless", position
        if evaluate(conditions[len(met)], row):
            met.append(row)
            if len(met) == len(conditions):
                return met, "complete", position
    return met, unfinished, math.inf
