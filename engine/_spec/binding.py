"""Binds the tree of an expression to one schema, which gives a function of a batch.

Binding finds each column and works out the types of numbers, flags and text. An operation on such types becomes one
call of an Arrow kernel. Any other goes through `Operation`, which also reads text as times, durations or numbers.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial, reduce
from operator import methodcaller
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import is_true
from engine._arrow.columns import column_type, find_column, read_column
from engine._arrow.layouts import plain_type
from engine._arrow.rows import null_unless, plain, take_rows
from engine._arrow.types import FLOAT64, INT64, Array, is_text
from engine._errors import InputError
from engine._kernels.text.equality import equal_to
from engine._spec import operators, tree
from engine._spec.choices import alike, broadcast
from engine._spec.operands import READING, OperandError, Value, report
from engine._spec.operations import Operation
from engine._spec.places import Place
from engine._spec.quantities import read_instant

Evaluator: TypeAlias = Callable[[pa.RecordBatch], Value]

_BOOL = pa.bool_()
_KERNELS = {"+": "add", "-": "subtract", "*": "multiply"}
_MOST_BINDINGS = 8
_FEWEST_FOR_OWN_KERNEL = 1024
_MIDDLES: ContextVar[dict[tree.Node, Value]] = ContextVar("middles")


class Failure(Exception):
    """An operation at this place failed. The exception's cause says why."""

    def __init__(self, place: Place) -> None:
        self.place = place


class _Bound(NamedTuple):
    evaluate: Evaluator
    type: pa.DataType | None = None
    """None if the type depends on how text or times are read."""
    is_safe: bool = False
    """Whether no row can make it fail or report a bad cell, so that it needs no guard."""


def as_written(name: str) -> str:
    """Return the name under which a batch may also hold a column of numbers as text, with the words among them."""
    return f"{name}\0"


def evaluator_for(root: tree.Node, schema: pa.Schema) -> Evaluator:
    """Return the function that computes the tree under the current `READING`. Any thread may call this."""
    reading = READING.get()
    is_typed = not (reading.doubts or reading.spelling.has_other_rules)
    for known, was_typed, evaluate in root.bindings:
        if was_typed == is_typed and known.equals(schema):
            return evaluate  # type: ignore[no-any-return]
    evaluate = _Binder(schema, is_typed).bind(root).evaluate
    root.bindings[:] = [(schema, is_typed, evaluate), *root.bindings[: _MOST_BINDINGS - 1]]
    return evaluate


class _Binder:
    def __init__(self, schema: pa.Schema, is_typed: bool) -> None:
        """Without `is_typed`, no column's type is trusted: it may have doubtful cells, or another log's time unit."""
        self._schema, self._is_typed = schema, is_typed
        self._middles: dict[tree.Node, _Bound] = {}

    def bind(self, node: tree.Node) -> _Bound:
        if node in self._middles:
            return self._middles[node]
        try:
            bound = self._unlocated(node)
        except InputError as error:
            raise Failure(node.place) from error
        return bound if bound.is_safe else bound._replace(evaluate=partial(_located, node.place, bound.evaluate))

    def _unlocated(self, node: tree.Node) -> _Bound:
        match node:
            case tree.Literal(value=value):
                return _Bound(lambda batch: value, value.type, True)
            case tree.Column():
                return self._column(node.name)
            case tree.Chain():
                return self._chain(node)
        parts = [self._bind_preferring_raw_text(each, node.takes_words) for each in node.operands]
        if (direct := _direct(node, parts)) is not None:
            return direct
        evaluators = [part.evaluate for part in parts]
        match node:
            case tree.ArrowExpression():
                return _Bound(partial(_evaluate_arrow, node.expression))
            case tree.Masked():
                return _Bound(partial(_masked, evaluators[0], evaluators[1]))
            case tree.Choice():
                return _Bound(partial(_chosen, Operation(node.takes, node.operands[:2]), evaluators))
            case tree.And() | tree.Or():
                return _Bound(partial(_connected, isinstance(node, tree.And), evaluators), _BOOL)
            case tree.Not():
                return _Bound(lambda batch: pc.invert(operators.condition(evaluators[0](batch))), _BOOL)
            case tree.Comparison(symbol="in"):
                evaluators = evaluators[:1]
        operation, compute = Operation(node.takes, node.operands[: len(evaluators)]), _computation(node)
        return _Bound(lambda batch: operation.apply(compute, [each(batch) for each in evaluators]))

    def _column(self, name: str) -> _Bound:
        path = find_column(self._schema, name)
        stored = column_type(self._schema, path)
        if self._is_typed and len(path) == 1 and plain_type(stored) == stored:
            return _Bound(methodcaller("column", path[0]), stored, True)

        def read(batch: pa.RecordBatch) -> Array:
            if doubts := READING.get().doubts:
                report([each for each in doubts if each.column == name])
            return plain(read_column(batch, path))

        return _Bound(read, plain_type(stored) if self._is_typed else None)

    def _bind_preferring_raw_text(self, node: tree.Node, takes_words: bool) -> _Bound:
        if takes_words and isinstance(node, tree.Column):
            position = self._schema.get_field_index(as_written(node.name).encode(errors="replace").decode())
            if position >= 0:
                return _Bound(methodcaller("column", position))
        return self.bind(node)

    def _chain(self, node: tree.Chain) -> _Bound:
        for middle in (link.operands[0] for link in node.operands[1:]):
            if middle.operands:
                bound = self.bind(middle)
                self._middles[middle] = bound._replace(evaluate=partial(_once, middle, bound.evaluate))
        links = [self.bind(link) for link in node.operands]

        def evaluate(batch: pa.RecordBatch) -> Value:
            outer = _MIDDLES.set({})
            try:
                return operators.connect("and_kleene", (link.evaluate(batch) for link in links))
            finally:
                _MIDDLES.reset(outer)

        return _Bound(evaluate, _BOOL, all(link.is_safe for link in links))


def _direct(node: tree.Node, parts: Sequence[_Bound]) -> _Bound | None:
    """Return the node as one kernel, if the types of its operands leave nothing to decide for each batch."""
    types, is_safe = [part.type for part in parts if part.type is not None], all(part.is_safe for part in parts)
    if len(types) < len(parts):
        return None
    if isinstance(node, tree.And | tree.Or) and is_safe and set(types) == {_BOOL}:
        kernel = "and_kleene" if isinstance(node, tree.And) else "or_kleene"
        return reduce(lambda left, right: _Bound(_calling(kernel, left, right), _BOOL, True), parts)
    are_numbers = all(pa.types.is_signed_integer(each) or each == FLOAT64 for each in types)
    if isinstance(node, tree.Comparison) and node.symbol in tree.COMPARISONS:
        if are_numbers and FLOAT64 in types:
            parts = [_cast(*each, FLOAT64) for each in zip(node.operands, parts, strict=True)]
        if are_numbers or (all(map(is_text, types)) and any(map(_is_text_literal_but_no_time, node.operands))):
            compare, text = _calling(tree.COMPARISONS[node.symbol], *parts), tree.text_of(node.operands[1])
            if node.symbol == "==" and text is not None and isinstance(node.operands[0], tree.Column):
                compare = partial(_equal_to, parts[0].evaluate, text.encode(), compare)
            return _Bound(compare, _BOOL, is_safe)
    if isinstance(node, tree.Arithmetic) and node.symbol in _KERNELS and are_numbers:
        type = FLOAT64 if FLOAT64 in types else INT64
        parts = [_cast(*each, type) for each in zip(node.operands, parts, strict=True)]
        kernel = _KERNELS[node.symbol] if type == FLOAT64 else f"{_KERNELS[node.symbol]}_checked"
        return _Bound(_calling(kernel, *parts), type, is_safe and type == FLOAT64)
    return None


def _equal_to(column: Evaluator, text: bytes, by_arrow: Evaluator, batch: pa.RecordBatch) -> Value:
    found = equal_to(column(batch), text) if batch.num_rows >= _FEWEST_FOR_OWN_KERNEL else None
    return by_arrow(batch) if found is None else found


def _is_text_literal_but_no_time(node: tree.Node) -> bool:
    text = tree.text_of(node)
    return text is not None and not tree.is_time_or_duration(node) and read_instant(text) is None


def _calling(kernel: str, left: _Bound, right: _Bound) -> Evaluator:
    call, first, second = pc.get_function(kernel).call, left.evaluate, right.evaluate
    return lambda batch: call([first(batch), second(batch)])


def _cast(node: tree.Node, part: _Bound, type: pa.DataType) -> _Bound:
    if part.type == type:
        return part
    if isinstance(node, tree.Literal):
        constant = node.value.cast(type, safe=False)
        return _Bound(lambda batch: constant)
    return _Bound(lambda batch: part.evaluate(batch).cast(type, safe=False))


def _computation(node: tree.Node) -> Callable[..., Value]:
    """Return the function that computes the node from the values of its operands."""
    first, names = node.operands[0].name, (node.operands[0].name, node.operands[-1].name)
    test: Callable[..., Value]
    match node:
        case tree.Call():
            return lambda *values: node.apply(values, first)
        case tree.Sign():
            return partial(operators.calculate, "*", right=pa.scalar(node.factor), names=(first, ""))
        case tree.Arithmetic():
            return partial(operators.calculate, node.symbol, names=names)
        case tree.Comparison(symbol="is None"):
            test = pc.is_null
        case tree.Comparison(symbol="in"):
            choices = [each.value for each in node.operands[1:] if isinstance(each, tree.Literal)]
            test = partial(operators.is_among, choices=choices, name=first)
        case tree.Comparison(symbol="in text"):
            test = operators.is_within
        case tree.Comparison():
            test = partial(operators.compare, tree.COMPARISONS[node.symbol], names=names)
    assert isinstance(node, tree.Comparison)
    return (lambda *values: pc.invert(test(*values))) if node.is_negated else test


def _located(place: Place, evaluate: Evaluator, batch: pa.RecordBatch) -> Value:
    try:
        return evaluate(batch)
    except MemoryError:
        raise
    except (pa.ArrowException, OperandError, InputError) as error:
        raise Failure(place) from error


def _once(middle: tree.Node, evaluate: Evaluator, batch: pa.RecordBatch) -> Value:
    known = _MIDDLES.get()
    if middle not in known:
        known[middle] = evaluate(batch)
    return known[middle]


def guarded(guard: Array, evaluate: Evaluator, batch: pa.RecordBatch) -> Value:
    """Evaluate, ignoring any failure or bad cell in the rows where the guard is not true."""
    reading = READING.get()
    READING.set(reading._replace(guards=(*reading.guards, guard)))
    try:
        return evaluate(batch)
    except MemoryError:
        raise
    except Exception:
        if (counted := is_true(guard)).all():
            raise
        return evaluate(take_rows(batch, pa.array(np.arange(len(batch)), mask=~counted)))
    finally:
        READING.set(reading)


def _rows_where(test: Evaluator, batch: pa.RecordBatch) -> Value:
    """Return a mask of the rows where the test is true. A null condition is not true, as in SQL."""
    chosen: Value = broadcast(operators.condition(test(batch)), len(batch))
    return chosen.fill_null(False) if chosen.null_count else chosen


def _masked(evaluate: Evaluator, test: Evaluator, batch: pa.RecordBatch) -> Value:
    chosen = _rows_where(test, batch)
    return null_unless(broadcast(guarded(chosen, evaluate, batch), len(batch)), chosen)


def _chosen(choice: Operation, parts: Sequence[Evaluator], batch: pa.RecordBatch) -> Value:
    if_true, otherwise, test = parts
    chosen = _rows_where(test, batch)
    guards = chosen, pc.call_function("invert", [chosen])

    def choose(first: Value, second: Value) -> Value:
        if pa.types.is_null(second.type):
            return null_unless(broadcast(first, len(batch)), chosen)
        return pc.if_else(chosen, *alike([first, second]))

    return choice.apply(choose, [guarded(guards[0], if_true, batch), guarded(guards[1], otherwise, batch)], guards)


def _connected(all_must_hold: bool, parts: Sequence[Evaluator], batch: pa.RecordBatch) -> Value:
    outcome = operators.condition(parts[0](batch))
    for part in parts[1:]:
        undecided: Value = broadcast(outcome if all_must_hold else pc.invert(outcome), len(batch))
        undecided = undecided.fill_null(True) if undecided.null_count else undecided
        value = guarded(undecided, part, batch)
        outcome = operators.connect("and_kleene" if all_must_hold else "or_kleene", [outcome, value])
    return outcome


def _evaluate_arrow(expression: pc.Expression, batch: pa.RecordBatch) -> Array:
    from pyarrow import acero  # The import is slow, and only pyarrow expressions need it.

    table = pa.Table.from_arrays([plain(column) for column in batch.columns], names=batch.schema.names)
    plan = acero.Declaration.from_sequence(
        [
            acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
            acero.Declaration("project", acero.ProjectNodeOptions([expression])),
        ]
    )
    return plan.to_table(use_threads=False).column(0).combine_chunks()
