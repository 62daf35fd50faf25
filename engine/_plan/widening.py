"""Notices rows that do not fit a plan's types, and makes the plan that holds them.

A column that has been all null, absent or whole numbers may turn out otherwise at any time. The run then stops before
those rows, converts its state for a wider plan, and goes on.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.columns import find_column, names_along, read_column, search_fields
from engine._arrow.layouts import plain_type
from engine._arrow.types import Array, is_bytes, is_text, logical_type
from engine._errors import InputError
from engine._plan.needs import needs_of
from engine._plan.plan import Learned, Plan
from engine._plan.timing import END, UNSET, finest, time_columns
from engine._sources.contract import Needs
from engine._sources.schemas import cast_column, needed_positions, widen
from engine._spec.aggregates import ApproxDistinct
from engine._spec.memo import once_for_each
from engine._spec.options import Options
from engine._times import TimeReader

_FieldNames = tuple[str, ...]


class WiderTypes(InputError):
    """The next rows need a wider plan. Users see this error only if their source can neither go on nor start again."""

    def __init__(self, schema: pa.Schema, sample: pa.RecordBatch, side: int = 0) -> None:
        """`schema` holds the rows so far and those of `sample`. `side` is the number of the log among a join's."""
        super().__init__()
        self.schema, self.sample, self.side = schema, sample, side

    def __reduce__(self) -> tuple[Any, ...]:
        return WiderTypes, (self.schema, self.sample, self.side)

    def __str__(self) -> str:
        return (
            "Later rows have wider types than the first ones, and this source cannot be read again for them. "
            f"Give the types in column_types: {', '.join(f'{each.name}={each.type}' for each in self.schema)}."
        )


def with_awaited_columns(job: Options, needs: Needs, *, is_growing: bool) -> Needs:
    """Let the log lack, for now, the columns that only aggregates read or that are only kept.

    A wrong name among those shows as nulls in the result. Any other wrong name would drop or regroup rows in silence.
    """
    return replace(needs, awaited=_named_in(needs) - _decisive_columns(job), is_growing=is_growing)


@once_for_each
def _decisive_columns(job: Options) -> frozenset[str]:
    return _named_in(needs_of(job.replace(fill=None, having=None, rank=None, then=None, aggregates=None, keep=None)))


def _named_in(needs: Needs) -> frozenset[str]:
    return frozenset(needs.given(lambda name: False).required)


class TypeCheck:
    """Brings batches to the types of a plan. Any thread may call it."""

    def __init__(self, plan: Plan, *, to_text: bool) -> None:
        """With `to_text`, a column of numbers may become text: see `widen`."""
        self._plan, self._to_text, self._unchanged = plan, to_text, plan.schema

    def fitted(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the batch in the plan's types. Raises `WiderTypes` if those cannot hold its values."""
        plan = self._plan
        if not batch.schema.equals(self._unchanged):
            batch = self._converted(batch)
        if plan.undecided and plan.decides(batch):
            raise WiderTypes(plan.schema, batch)
        return batch

    def leaves_unchanged(self, schema: pa.Schema) -> bool:
        """Whether `fitted` has found that batches of this schema need no conversion, whatever their values."""
        return schema.equals(self._unchanged)

    def _converted(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        planned, needs = self._plan.schema, self._plan.rules.needs
        named = (path for name in needs.columns if (path := search_fields(batch.schema, name)) is not None)
        paths = None if needs.everything else {names_along(batch.schema, path) for path in named}
        wider, converted, is_unchanged = planned, batch, True
        for position in needed_positions(batch.schema, needs):
            name, array = batch.schema.field(position).name, batch.column(position)
            index = planned.get_field_index(name)
            known = pa.null() if index < 0 else planned.field(index).type
            if index >= 0 and _are_alike(known, array.type):
                continue
            is_unchanged, type = False, self._type_for(logical_type(known), array, (name,), paths)
            if index < 0:
                wider = wider.append(pa.field(name, type))
            elif type != logical_type(known):
                wider = wider.set(index, pa.field(name, type))
            # What cannot be converted is left for the plan's getters, which read only what they need and say why not.
            is_related = widen(type, logical_type(array.type), to_text=self._to_text) is not None
            if is_related and (cast := _try_cast(array, type)) is not None:
                converted = converted.set_column(position, name, cast)
        if wider is not planned:
            raise WiderTypes(wider, converted)
        if is_unchanged:
            self._unchanged = batch.schema
        return converted

    def _type_for(
        self, known: pa.DataType, array: Array, path: _FieldNames, needed: Collection[_FieldNames] | None
    ) -> pa.DataType:
        """Return `known` if it holds the array's values or no type holds both, and otherwise a wider type."""
        given = logical_type(array.type)
        if pa.types.is_struct(known) and pa.types.is_struct(given):
            fields = {field.name: field for field in known}
            for field in given:
                inner = (*path, field.name)
                if needed is None or any(each[: len(inner)] == inner[: len(each)] for each in needed):
                    before = fields.get(field.name, pa.field(field.name, pa.null()))
                    type = self._type_for(
                        logical_type(before.type), pc.struct_field(array, [field.name]), inner, needed
                    )
                    fields[field.name] = before if type == logical_type(before.type) else pa.field(field.name, type)
            return pa.struct(fields.values())
        wider = widen(known, given, to_text=self._to_text)
        if wider is None or _are_alike(known, wider):
            return known
        # Arrow would also cast "007" to a number, and drop the new fields of a struct within a list.
        may_narrow = not (pa.types.is_null(known) or is_text(given) or pa.types.is_nested(given))
        return known if may_narrow and _try_cast(array, known) is not None else wider


def _are_alike(first: pa.DataType, second: pa.DataType) -> bool:
    first, second = plain_type(first), plain_type(second)
    return first == second or any(kind(first) and kind(second) for kind in (is_text, is_bytes))


def _try_cast(array: Array, type: pa.DataType) -> Array | None:
    try:
        return cast_column(array, type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
        return None


def widened_plan(plan: Plan, schema: pa.Schema, sample: pa.RecordBatch | None, **facts: Any) -> Plan:
    """Plan the same job for wider types. `facts` are further arguments of `Plan`, and `plan` stays as it was."""
    job = plan.job

    def planned(learned: Learned) -> Plan:
        return Plan(job, schema, sample, from_files=plan.from_files, learned=learned, **facts)

    draft = planned(Learned.from_json(job, plan.learned.to_json()))
    if sample is not None and (draft.schema, draft.undecided) == (plan.schema, plan.undecided):
        raise InputError("The first values of a column do not show its type. Give it in column_types.")
    conventions = replace(draft.conventions, hashed_as_integers=_hashed_as_integers(plan, draft))
    if not conventions.settles_text and sample is not None:
        # A run that began in format 2 settles no text that it has accumulated, but a null column has none.
        fresh = Plan(job, schema, sample, from_files=plan.from_files, **facts).conventions.text_types
        unseen = {name for name, type in plan.types.items() if pa.types.is_null(type)}
        settled = {name: type for name, type in fresh.items() if name in unseen}
        conventions = replace(conventions, text_types=settled | dict(conventions.text_types))
    draft = planned(Learned(_readers_for(plan, draft, sample), conventions))
    if conventions.expired is None or draft.timing.tick == plan.timing.tick:
        return draft
    factor = plan.timing.tick // draft.timing.tick
    expired = [min(max(each * factor, UNSET), END) for each in conventions.expired]
    return planned(Learned(draft.timing.readers, replace(conventions, expired=expired)))


def _readers_for(old: Plan, new: Plan, sample: pa.RecordBatch | None) -> dict[str, TimeReader]:
    """Return the readers of the columns of times. Whole epoch numbers that get fractions need a finer unit."""
    readers = dict(new.timing.readers)
    for role, name in time_columns(new.job).items():
        if new.types[name] == old.types[name]:
            continue
        rows = None if sample is None else new.rules.computed(sample).batch
        values = None if rows is None else read_column(rows, find_column(rows.schema, name))
        fresh = TimeReader(name, logical_type(new.types[name]), values, new.spelling)
        unit = finest([readers[role].unit, fresh.unit])
        if readers[role].has_instants is None:
            fresh.assumes_utc, readers[role] = readers[role].assumes_utc, fresh
        readers[role].unit = unit
    return readers


def _hashed_as_integers(old: Plan | None, new: Plan | None) -> list[list[str]]:
    """List, for each stage, the columns whose sketches began on whole numbers and now get other values."""
    if old is None or new is None:
        return []
    sketched = (call.columns[0] for call in old.calls.values() if isinstance(call.aggregate, ApproxDistinct))
    widened = {
        name
        for name in sketched
        if pa.types.is_integer(old.values[name].type) and not pa.types.is_integer(new.values[name].type)
    }
    earlier = next(iter(old.conventions.hashed_as_integers), ())
    return [sorted(widened.union(earlier)), *_hashed_as_integers(old.next, new.next)]
