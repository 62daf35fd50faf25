"""The command prints decimals with all their places, and never with an exponent."""

from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine._cli.cells import csv_cells, json_cells, table_cells

TYPES = [(pa.decimal32, 9), (pa.decimal64, 18), (pa.decimal128, 38), (pa.decimal256, 76)]


@given(st.sampled_from(TYPES), st.data())
def test_every_printer_writes_the_digits_that_python_does(kind, data):
    create, digits = kind
    scale = data.draw(st.integers(-3, digits))
    unscaled = st.integers(-99, 99) | st.integers(1 - 10**digits, 10**digits - 1)
    whole = data.draw(st.lists(st.none() | unscaled, min_size=1))
    type = create(digits, scale)
    array = pa.array([None if each is None else Decimal(each) for each in whole], create(digits, 0)).view(type)[1:]
    expected = [None if each is None else f"{Decimal(f'{each}e{-scale}'):f}" for each in whole[1:]]
    assert csv_cells(array, on_terminal=False).to_pylist() == [each or "" for each in expected]
    assert json_cells(array).to_pylist() == table_cells(array) == [each or "null" for each in expected]


@pytest.mark.parametrize(
    ("value", "nest", "expected"),
    [
        (Decimal(0), lambda type: type, "0.0000000000"),
        ([Decimal("1e-10")], pa.list_, "[0.0000000001]"),
        ({"a": Decimal(0)}, lambda type: pa.struct({"a": type}), '{"a": "0.0000000000"}'),
    ],
)
def test_small_decimals_at_any_depth(value, nest, expected):
    assert json_cells(pa.array([value], nest(pa.decimal128(38, 10)))).to_pylist() == [expected]
