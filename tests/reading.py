"""Reads a source the way the engine does, for the tests of the input side."""

import pickle

import pyarrow as pa

from engine._sources.contract import Needs
from engine._sources.opening import open_source


def needs(*others, time=None, label=None, number=None, everything=False):
    named = [name for name in (time, label, number) if name]
    sets = [frozenset([name] if name else []) for name in (label, time, number)]
    return Needs((*named, *others), everything, *sets)


def read(source, *others, pickled=False, **roles):
    """The source's rows as a table, and its broken rows and bad cells by position."""
    opened = open_source(source, needs(*others, **roles))
    batches, broken, rows = [], {}, 0
    for piece in opened.pieces():
        for chunk in (pickle.loads(pickle.dumps(piece)) if pickled else piece).chunks():
            broken |= {rows + row: reason for row, reason in chunk.broken.items()}
            for cells in chunk.bad_cells:
                texts = enumerate(cells.texts.to_pylist(), rows)
                broken |= {row: cells.reason(text) for row, text in texts if text is not None}
            rows += chunk.batch.num_rows
            batches.append(chunk.batch.cast(opened.schema))
    return pa.Table.from_batches(batches, opened.schema), broken


def columns(source, *others, **roles):
    """The columns of a source that has no broken rows."""
    table, broken = read(source, *others, **roles)
    assert broken == {}
    return table.to_pydict()
