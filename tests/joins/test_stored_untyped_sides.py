"""Joins that version 2 stored while one side had no types go on as if they had never stopped."""

import tarfile
from collections import Counter
from pathlib import Path

import pytest

from tests.stored.untyped_sides import JOINS, ROWS

ARCHIVE = Path(__file__).parents[1] / "stored" / "v2" / "untyped_sides.tar.xz"


def rows_of(name, *results):
    return Counter(tuple(row.items()) for each in results for row in getattr(each, name).to_pylist())


@pytest.mark.parametrize("name", JOINS)
@pytest.mark.parametrize(("first", "second"), [("left", "right"), ("right", "left")])
def test_a_stream_goes_on(name, first, second):
    with tarfile.open(ARCHIVE) as archive:
        stream = JOINS[name].restore(archive.extractfile(f"./{name} {first}.snapshot").read())
    assert rows_of(name, stream.push(**{second: ROWS}), stream.finish()) == rows_of(name, JOINS[name].run(ROWS, ROWS))
