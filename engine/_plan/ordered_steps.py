"""Says what `rolling` and `sequence` compute as the options of stages, which give their columns and text types."""

from collections.abc import Iterable

import pyarrow as pa

from engine._arrow.arrays import nulls_of
from engine._arrow.columns import find_column, read_column
from engine._arrow.types import INT64, Array
from engine._errors import InputError
from engine._plan.demands import COPYING, Demands, stage_demands
from engine._plan.derivation import as_expression
from engine._plan.measures import DISTINCT
from engine._plan.plan import Plan
from engine._plan.text_plan import value_name
from engine._spec.aggregates import Aggregate, Last, arguments_of, condition_of
from engine._spec.expressions import Expression, parse_expression
from engine._spec.options import STAGE_TIME, Options
from engine._spec.rolling import FramedCall, Lag, Rolling, RollingColumn
from engine._spec.sequences import EventSequence
from engine._spec.windows import NoWindow
from engine._times.meanings import read_values


def call_name(call: FramedCall) -> str:
    """Return the name of the column that holds a call's results."""
    return f"the call {call}"


def as_in_a_window(aggregate: Aggregate) -> Aggregate:
    """Return an aggregate that takes the same columns, and has a result of the same type."""
    return Last(aggregate.column) if isinstance(aggregate, Lag) else aggregate


def calls_stage(step: Rolling) -> Options:
    aggregates = {call_name(call): as_in_a_window(call.aggregate) for call in step.calls}
    return Options(time=STAGE_TIME, window=NoWindow(), aggregates=aggregates)


def formulas_stage(step: Rolling) -> Options:
    """Return the stage that computes the step's columns, from rows that also have a column for each call."""
    columns = {name: _over_call_columns(column) for name, column in step.columns.items()}
    return Options(time=STAGE_TIME, window=NoWindow(), columns=columns)


def _over_call_columns(column: RollingColumn) -> str:
    text, places = str(column), column.expression.columns or {}
    for stand_in, call in reversed(list(column.calls.items())):
        text = f"{text[: places[stand_in].start]}col({call_name(call)!r}){text[places[stand_in].stop :]}"
    return text


def conditions_stage(step: EventSequence) -> Options:
    """Return the stage that has a column for each step's condition, and then for `unless`, named as in messages."""
    names = [*(f"The step {name!r}" for name in step.steps), "The condition unless"]
    return Options(time=STAGE_TIME, window=NoWindow(), columns=dict(zip(names, step.conditions, strict=False)))


def rolling_demands(step: Rolling) -> Demands:
    """Return what the step itself asks of its input's columns."""
    found, of_formulas = stage_demands([calls_stage(step)]), stage_demands([formulas_stage(step)])
    calls = {call_name(call): as_in_a_window(call.aggregate) for call in step.calls}
    found.add(of_formulas.renamed(lambda name: () if name in calls else [name]))
    for name, aggregate in calls.items():
        if isinstance(aggregate, COPYING):
            # What a formula asks of a call that returns one of its values, it asks of that column.
            found.ask(_copied_by(aggregate.column), *set(of_formulas.uses_of(name)) - {"checked"})
        if isinstance(aggregate, DISTINCT):
            found.ask(_copied_by(aggregate.column), "labels")
        expressions = [parse_expression(where) for where in filter(None, [condition_of(aggregate)])]
        found.ask(_columns_of(expressions), "required")
        found.ask([each for each in arguments_of(aggregate) if as_expression(each) is None], "required")
    read = _columns_of(each.expression for each in step.columns.values())
    stand_ins = {name for each in step.columns.values() for name in each.calls}
    found.ask(read - stand_ins, "read")
    found.ask(read - stand_ins - step.columns.keys(), "required")
    found.ask(step.key, "read", "labels", "required")
    return found


def sequence_demands(step: EventSequence) -> Demands:
    """Return what the step itself asks of its input's columns."""
    found = stage_demands([conditions_stage(step)])
    found.ask(_columns_of(step.conditions), "required")
    found.ask(step.key, "read", "labels", "required")
    return found


def _columns_of(expressions: Iterable[Expression]) -> set[str]:
    return {name for each in expressions for name in each.columns or ()}


def _copied_by(argument: str) -> set[str]:
    """Return the columns whose values an aggregate's argument may be, as a name or as an expression."""
    expression = as_expression(argument)
    return {argument} if expression is None else {argument, *expression.uses.copied}


def computed_rows(plan: Plan, rows: pa.RecordBatch) -> pa.RecordBatch:
    """Add a stage's computed columns, and its converted text under `value_name`. A bad cell raises InputError."""
    if plan.schema.names != rows.schema.names:  # The rows of a log that has shown no types lack some columns.
        for field in plan.schema:
            if field.name not in rows.schema.names:
                rows = rows.append_column(field, nulls_of(rows.num_rows, field.type))
    computed, bad_cells = plan.rules.computed(rows), []
    converted: dict[str, Array] = {}
    for name, meaning in plan.text.converted.items():
        texts = read_column(computed.batch, find_column(computed.batch.schema, name))
        values, bad = read_values(name, texts, meaning, plan.spelling.under(plan.spelling.type_of(name).rules))
        converted[value_name(name)] = nulls_of(len(values), INT64) if meaning == "undecided" else values
        bad_cells += bad
    if reasons := plan.rules.wanted(computed, bad_cells)[1]:
        raise InputError(f"In one of its rows, {reasons[min(reasons)]}")
    rows = computed.batch
    for name, values in converted.items():
        rows = rows.append_column(name, values)
    return rows
