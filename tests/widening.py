"""Logs whose columns turn out to need wider types, and the ways to store them."""

import csv
import json
from contextlib import contextmanager
from decimal import Decimal
from random import Random
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import strategies as st

_VALUES = {
    "absent": lambda random: ...,
    "null": lambda random: None,
    "whole": lambda random: random.choice([None, *range(-3, 9)]),
    "fraction": lambda random: random.choice([None, 2, 5, 0.5, 2.25, -1.5]),
    "cents": lambda random: random.choice([None, Decimal("2.00"), Decimal("5.00"), Decimal("0.25")]),
    "word": lambda random: random.choice([None, "2", "5", "007", "a word that is longer than a cell"]),
}
NUMBERS = [["absent", "whole", "fraction"], ["null", "whole", "fraction"], ["null", "fraction"], ["whole"]]
DECIMALS = [["whole", "cents"], ["null", "whole", "cents"]]
LABELS = [["whole"], ["null", "whole"], ["whole", "word"], ["null", "word"], ["null", "whole", "word"]]


@st.composite
def changing_logs(draw, values=NUMBERS, keys=LABELS, times=(False, True)):
    """Draw runs of rows with the columns ts, k and v. Each column's kind changes between some of the runs."""
    random, runs = Random(draw(st.integers(0, 1000))), draw(st.integers(3, 5))
    kinds = {"v": draw(st.sampled_from(values)), "k": draw(st.sampled_from(keys))}
    for name, stages in kinds.items():
        starts = sorted(random.sample(range(1, runs), len(stages) - 1))
        kinds[name] = [stages[sum(start <= run for start in starts)] for run in range(runs)]
    first_fraction = draw(st.integers(1, runs - 1)) if draw(st.sampled_from(times)) else runs
    log = []
    for run in range(runs):
        rows = []
        for number in range(12):
            time = 100 + 12 * run + number - random.choice([0, 0, 0, 2, 7, 20])
            row = {"ts": time + random.choice([0, 0.25, 0.5]) if run >= first_fraction else time}
            row |= {name: _VALUES[stages[run]](random) for name, stages in kinds.items()}
            rows.append({name: value for name, value in row.items() if value is not ...})
        log.append(rows)
    return log


def whole_table(runs):
    """Return the log in the types that hold all of it, as if they had been declared."""
    rows = [row for run in runs for row in run]
    columns = {name: [row.get(name) for row in rows] for name in ("ts", "k", "v")}
    if any(isinstance(key, str) for key in columns["k"]):
        columns["k"] = [None if key is None else str(key) for key in columns["k"]]
    return pa.table(columns)


def save(rows, path):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
            writer.writeheader()
            writer.writerows(rows)
    return path


@contextmanager
def short_read_ahead():
    """Settle the types of a text file on its first few rows, and read it in blocks of a few."""
    with (
        mock.patch.multiple("engine._sources.text.blocks", BLOCK_BYTES=150, HEAD_BYTES=60),
        mock.patch("engine._sources.text.file.SURVEY_BYTES", 1),
    ):
        yield
