"""Binding a tree to a schema must not change what the tree computes."""

import random

import pyarrow as pa
import pytest

from engine import InputError
from engine._arrow.bad_cells import BadCells
from engine._spec import binding
from engine._spec.expressions import parse_expression

ROWS = pa.record_batch(
    {
        "small": pa.array([1, -128, None, 0], pa.int8()),
        "big": [2**62, 2**53 + 1, 3, None],
        "unsigned": pa.array([2**64 - 1, 1, None, 0], pa.uint64()),
        "real": [0.1, float("nan"), None, 2.0**53],
        "single": pa.array([0.1, None, 3, 0], pa.float32()),
        "word": ["a", None, "b", "5"],
        "coded": pa.array(["a", "a", None, "c"]).dictionary_encode(),
    }
)
NUMBERS = ["small", "big", "unsigned", "real", "single", "0", "3", "-1", "0.1", "9007199254740993"]
# A doubtful cell in any column switches the typed kernels off, and so gives the general operators' answer.
DOUBTS = [BadCells("unread", pa.nulls(len(ROWS), pa.large_string()), "")]


def number(chance, depth):
    if not depth or chance.random() < 0.4:
        return chance.choice(NUMBERS)
    return f"({number(chance, depth - 1)} {chance.choice('+-*/')} {number(chance, depth - 1)})"


def condition(chance, depth):
    sign, kind = chance.choice(["==", "!=", "<", "<=", ">", ">="]), chance.randrange(5 if depth else 3)
    if kind == 0:
        return f"{chance.choice(['word', 'coded'])} {sign} {chance.choice(['a', 'b', '5', ''])!r}"
    if kind < 3:
        return f" {sign} ".join(number(chance, 2) for _ in range(kind + 1))
    return f"({condition(chance, depth - 1)} {chance.choice(['and', 'or', 'and not'])} {condition(chance, depth - 1)})"


def outcome(text, doubts):
    try:
        values = parse_expression(text).evaluate(ROWS, doubts=doubts)
    except InputError as error:
        return str(error)
    return values.type, repr(values.to_pylist())


def test_typed_kernels_give_what_the_general_operators_give():
    chance = random.Random(7)
    for _ in range(600):
        text = chance.choice([number, condition])(chance, 2)
        assert outcome(text, ()) == outcome(text, DOUBTS), text


def test_a_tree_is_bound_once_for_each_schema(monkeypatch):
    found, find = [], binding.find_column
    monkeypatch.setattr(binding, "find_column", lambda schema, name: found.append(name) or find(schema, name))
    expression = parse_expression("bound_once * 2")
    for _ in range(3):
        assert expression.evaluate(pa.record_batch({"bound_once": [2]})).to_pylist() == [4]
        assert expression.evaluate(pa.record_batch({"other": [0], "bound_once": [0.25]})).to_pylist() == [0.5]
    assert len(found) == 2


def test_an_overflow_points_at_its_operation():
    with pytest.raises(InputError, match=r"64 bits.*\n    1 \+ big \* 4\n        \^{7}$"):
        parse_expression("1 + big * 4").evaluate(ROWS)
