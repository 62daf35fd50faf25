"""Collects the figures of a run: as tables for the terminal, and as JSON for the charts."""

import gc
import json
import time
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "build" / "benchmarks"
race_seconds = 0
"""Set by `--seconds`."""
_tables = {}


def seconds(function):
    """One call. Freeing its result is not timed."""
    gc.collect()
    start = time.perf_counter()
    result = function()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def race(benchmark, ours, peers, references=None):
    """The best time of each. They take turns, so that a slow spell of the machine falls on all.

    After a first round come as many as fit in `race_seconds`, from 3 to 12. A peer that took over twice as long as
    the fastest one sits those out. `references` are timed in every round, and are no peers.
    """
    times = {name: [seconds(peer)] for name, peer in peers.items()}
    fastest = min(times.values(), default=[0])[0]
    racing = {name: peer for name, peer in peers.items() if times[name][0] <= 2 * fastest}
    one_round = seconds(ours) + sum(times[name][0] for name in racing)
    kept = []

    def time_others():
        kept.clear()
        for name, other in (racing | (references or {})).items():
            times.setdefault(name, []).append(seconds(other))

    rounds = min(max(round(race_seconds / one_round), 3), 12)
    benchmark.pedantic(lambda: kept.append(ours()), setup=time_others, rounds=rounds)
    return benchmark.stats.stats.min, {name: min(each) for name, each in times.items()}


def record(table, **row):
    _tables.setdefault(table, []).append(row)
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{table}.json").write_text(json.dumps(_tables[table]))


def load(table):
    return json.loads((FOLDER / f"{table}.json").read_text())


def lines():
    for table, rows in _tables.items():
        names = list(dict.fromkeys(name for row in rows for name in row))
        yield from ("", table, "| " + " | ".join(names) + " |")
        for row in rows:
            yield "| " + " | ".join(_text(row.get(name, "")) for name in names) + " |"


def _text(value):
    return str(value) if not isinstance(value, float) else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
