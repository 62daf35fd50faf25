"""Collects the figures of a run: as tables for the terminal, and as JSON for the charts."""

import gc
import json
import time
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "build" / "benchmarks"
_tables = {}


def seconds(function):
    """One call. Freeing its result is not timed."""
    gc.collect()
    start = time.perf_counter()
    result = function()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def race(benchmark, ours, peers):
    """The best time of each. They take turns, so that a slow spell of the machine falls on all.

    A round that warms up is not counted. Then come as many as fit in about 20 seconds, from 3 to 12.
    """
    rounds = min(max(round(20 / sum(map(seconds, [*peers.values(), ours]))), 3), 12)
    times = {name: [] for name in peers}
    kept = []

    def time_peers():
        kept.clear()
        for name, peer in peers.items():
            times[name].append(seconds(peer))

    benchmark.pedantic(lambda: kept.append(ours()), setup=time_peers, rounds=rounds)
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
