"""Fits the steps that keep no state to their rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import Any

import pyarrow as pa

from engine._arrow.arrays import nulls_of
from engine._arrow.layouts import plain_type
from engine._arrow.rows import empty_batch
from engine._arrow.types import INT64, Array, inner_fields, is_bytes, is_text, logical_type
from engine._errors import InputError
from engine._graph.row_type import RowType
from engine._lowering.flow.demands import ORDER
from engine._lowering.flow.site import Site, narrowed, sample_after
from engine._lowering.flow.wiring import AtLog, Stream, rows_after
from engine._operators.row_steps import Computing, Exploding, Filtering, Maker, computed_by, lists_of
from engine._operators.user_functions import UserFunction
from engine._plan.demands import Demands, SideJob
from engine._plan.derivation import holder_of
from engine._plan.lineage import exported_type
from engine._plan.plan import Plan
from engine._plan.text_types import is_text_column
from engine._spec import flow_steps as steps
from engine._spec.expressions import Expression
from engine._spec.json_text import json_items
from engine._spec.operands import READING, OperandError, Reading
from engine._times.spelling import UNTYPED, ColumnType, Spelling


def _settled_types(plan: Plan, rows: RowType, made: Sequence[str] = ()) -> dict[str, ColumnType]:
    """Return the types after a stage, with those of the columns that it has made or settled."""
    kept = {name: type for name, type in rows.types.items() if not holder_of(name, dict.fromkeys(made))}
    # A later step may meet values of an undecided text in rows in which this one does not read it.
    settled = [name for name in plan.conventions.settled_in_rows if name in rows.columns.names]
    return kept | {name: exported_type(name, plan.spelling) for name in (*settled, *made)}


def with_text_typed(stream: Stream, names: Iterable[str], asked: Demands, site: Site) -> Stream:
    """Give a type to each of these columns that is text without one, for the uses that are `asked` of it."""
    rows = stream.rows
    texts = (name for name in names if is_text_column(rows.columns, name))
    untyped = {name for name in texts if (type := rows.types.get(name, UNTYPED)).meaning is None and not type.is_time}
    if rows.from_log is None or not untyped:
        return stream
    demands = asked.renamed(lambda name: untyped & {name})
    demands.pop("checked", None)
    demands.ask(untyped, "required")
    plan = site.plan(SideJob.of(steps.row_stage(), demands), rows)
    types = {**rows.types, **{name: exported_type(name, plan.spelling) for name in untyped}}
    return replace(stream, rows=replace(rows, types=types))


def where(step: steps.Where, stream: Stream, site: Site) -> Stream:
    rows = stream.rows
    plan = site.plan(steps.row_stage(where=step.condition), rows)

    @cache
    def sample() -> pa.RecordBatch | None:
        with suppress(InputError):  # The row at fault reports the error in its turn.
            return None if (given := rows.sample()) is None else plan.rules.kept_rows(given)
        return None

    output = replace(narrowed(rows, site.after), types=_settled_types(plan, rows), sample=sample)
    return stream.then(Filtering(site.name, output, plan))


def _with_columns(rows: RowType, made: Mapping[str, pa.DataType], types: Mapping[str, ColumnType]) -> RowType:
    """Return the type with these columns, each in the place of any that has its name."""
    columns = {each.name: each.type for each in rows.columns} | {name: plain_type(type) for name, type in made.items()}
    return replace(rows, columns=pa.schema(columns), types=types, guessed=rows.guessed - made.keys())


def _computed(plan: Plan, names: Sequence[str], rows: pa.RecordBatch) -> Mapping[str, Array]:
    computed = computed_by(plan, rows)[0]
    return {name: computed[name] for name in names}


def _of_stage(plan: Plan, names: Sequence[str], rows: RowType) -> tuple[Maker, RowType]:
    maker = partial(_computed, plan, names)
    made = {name: logical_type(values.type) for name, values in maker(empty_batch(rows.schema)).items()}
    return maker, _with_columns(rows, made, _settled_types(plan, rows, names))


def _computing(site: Site, rows: RowType, output: RowType, makers: Sequence[Maker]) -> Computing:
    return Computing(
        site.name, replace(output, sample=sample_after(Computing(site.name, output, makers), rows)), makers
    )


def columns(step: steps.Columns, stream: Stream, site: Site) -> Stream:
    """Expressions that stand together are planned together. A name means the input's column, if the input has one."""
    rows = seen = output = stream.rows
    makers, replaced = list[Maker](), dict[str, ColumnType]()
    for group in _groups(step):
        maker, own = (_of_expressions if group.keys() <= step.expressions.keys() else _of_function)(group, seen, site)
        made = {name: own.columns.field(name).type for name in group}
        new = {name: type for name, type in made.items() if name not in seen.columns.names}
        replaced |= {name: own.types.get(name, UNTYPED) for name in made if name not in new}
        output = _with_columns(output, made, {**own.types, **replaced})
        unchanged = {name: seen.types.get(name, UNTYPED) for name in replaced}
        with_new = _with_columns(seen, new, {**own.types, **unchanged})
        seen = rows_after(_computing(site, seen, with_new, [partial(_only, maker, new)]), seen)
        makers.append(maker)
    return stream.then(_computing(site, rows, narrowed(output, site.after), makers))


def _groups(step: steps.Columns) -> Iterator[dict[str, Any]]:
    """Yield each function alone, and the expressions between two functions together."""
    for are_expressions, run in groupby(step.columns, lambda item: isinstance(item[1], Expression)):
        items = list(run)
        yield from [dict(items)] if are_expressions else (dict([item]) for item in items)


def _only(maker: Maker, names: Mapping[str, object], rows: pa.RecordBatch) -> Mapping[str, Array]:
    return {name: values for name, values in maker(rows).items() if name in names}


def _of_expressions(expressions: Mapping[str, Expression], rows: RowType, site: Site) -> tuple[Maker, RowType]:
    return _of_stage(site.plan(steps.row_stage(columns=expressions), rows), list(expressions), rows)


def _of_function(named: Mapping[str, steps.Function], rows: RowType, site: Site) -> tuple[Maker, RowType]:
    ((name, function),) = named.items()
    key = site.learning.key_for(f"the function for {name}")
    maker = UserFunction(name, function, rows, site.learning.known_type(key))
    site.learning.note_type(key, maker.type)
    types = {each: type for each, type in rows.types.items() if not holder_of(each, named)}
    return maker, _with_columns(rows, {name: maker.type}, types)


def lookup(step: steps.Lookups, stream: Stream, site: Site) -> Stream:
    plan = site.plan(step.stage, stream.rows)
    maker, output = _of_stage(plan, list(plan.rules.looked_up), stream.rows)
    return stream.then(_computing(site, stream.rows, narrowed(output, site.after), [maker]))


def select(step: steps.Select, stream: Stream, site: Site) -> Stream:
    stream = site.with_fields(stream, step.names)
    output = replace(stream.rows, columns=pa.schema(map(stream.rows.columns.field, step.names)))
    return stream.then(Computing(site.name, narrowed(output, site.after)))


def explode(step: steps.Explode, stream: Stream, site: Site) -> Stream:
    stream, name = site.with_fields(stream, [step.column]), step.column
    if isinstance(stream.origin, AtLog):  # An inlet gives at most one row for each.
        stream = site.wiring.connected(stream)
    rows, type = stream.rows, stream.rows.columns.field(name).type
    if is_json := is_text(type) or is_bytes(type) or isinstance(type, pa.JsonType):
        as_lists = partial(_json_lists, name)
        item = as_lists(nulls_of(0, type)).type.field(0).type
    elif pa.types.is_null(type) or (inner_fields(type) and not (pa.types.is_struct(type) or pa.types.is_union(type))):
        item = type if pa.types.is_null(type) else type.field(0).type
        as_lists = lists_of(item)  # type: ignore[assignment]
    else:
        raise InputError(f"The column {name!r} has the type {type}. Name a list, or text that holds a JSON array.")
    types = {each: known for each, known in rows.types.items() if not holder_of(each, {name: None})}
    if is_json or name in rows.types:
        types[name] = ColumnType(rules=rows.types.get(name, UNTYPED).rules, is_json=is_json)
    output, position = _with_columns(rows, {name: item}, types), f"{ORDER} of item {len(rows.order)}"
    if ORDER in site.after["wanted"]:
        output = replace(output, order=rows.order.append(pa.field(position, INT64)))
    output = narrowed(output, site.after)
    sample = sample_after(Exploding(site.name, output, name, as_lists, position), rows)
    stream = stream.then(Exploding(site.name, replace(output, sample=sample), name, as_lists, position))
    # Items that have been null so far may turn out to have any field.
    return _with_json_fields(stream, name, site) if is_json or pa.types.is_null(item) else stream


def _json_lists(name: str, texts: Array) -> Array:
    READING.set(Reading(Spelling(), None, (), (), None))
    try:
        return json_items(texts, name)
    except OperandError as error:
        raise InputError(f"In one of its rows, {error}") from None


def _with_json_fields(stream: Stream, name: str, site: Site) -> Stream:
    """Give a column to each field of the items that a later step names, as it would name a field of a struct."""
    wanted = sorted(each for each in site.after["wanted"] if each.startswith(f"{name}."))
    paths = {each: each.removeprefix(f"{name}.") for each in wanted if each.isprintable() and _is_path(each, site)}
    if not paths:
        return stream
    fields = {each: steps.Columns.parse_value(f"json(col({name!r}), {path!r})") for each, path in paths.items()}
    return columns(steps.Columns(tuple(fields.items())), stream, site)


def _is_path(name: str, site: Site) -> bool:
    """An aggregate's argument is wanted as a name too, although it may be an expression such as `item.price * 2`."""
    return name in site.after["required"] or all(part.isidentifier() for part in name.split("."))
