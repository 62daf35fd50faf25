"""Brings what one job saved to a job that has changed."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import int64_array, numbers_of
from engine._arrow.columns import search_fields
from engine._errors import StateError
from engine._plan.needs import needs_of
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET, expiry_at, finest, time_columns
from engine._run.time import SavedTime
from engine._run.time_by_key import time_of
from engine._spec.changes import value_of
from engine._spec.formulas import owner_of
from engine._spec.options import Options
from engine._spec.quantities import NANOS, parse_span

Probe: TypeAlias = Callable[[], Plan | None]
"""A function that plans the changed job afresh on the log, if there is one to look at."""
READS_MORE = frozenset(("columns", "where", "keep", "aggregates", "watermark", "time_format", "steps"))
"""The options by which a job may come to read other columns, or in another way."""


def not_upgradable(cause: str) -> StateError:
    return StateError(f"No upgrade can take this change: {cause}. Go on with the job as it was, or start afresh.")


def is_unsettled(header: Any) -> bool:
    """Whether no row has been read since an upgrade that made the job read more columns."""
    return bool(header["conventions"].get("unsettled_at") == header["counts"]["rows"])


def _with_new_fields(saved: Any, found: Any) -> list["pa.Field[Any]"]:
    """Return the fields of a saved schema or struct, with those that it lacks or has no type for from `found`."""
    fields = {field.name: field for field in saved}
    for field in found:
        known = fields.setdefault(field.name, field)
        if pa.types.is_null(known.type):
            fields[field.name] = field
        elif pa.types.is_struct(known.type) and pa.types.is_struct(field.type):
            fields[field.name] = known.with_type(pa.struct(_with_new_fields(known.type, field.type)))
    return list(fields.values())


def upgraded_schema(job: Options, saved: pa.Schema, fresh: Plan | None) -> pa.Schema:
    if fresh is not None:
        # A column that only stood in may turn out to be a field, or an expression.
        settled = [field for field in saved if not pa.types.is_null(field.type)]
        return pa.schema(_with_new_fields(settled, fresh.schema))
    has = partial(search_fields, saved)
    return pa.schema([*saved, *((name, pa.null()) for name in needs_of(job).given(has).required if has(name) is None)])


def upgraded_header(
    job: Options, header: Any, changed: Collection[str], new: Collection[str], fresh: Plan | None
) -> dict[str, Any]:
    """Return the header as the changed job would have saved it. `new` are the aggregates that it has gained."""
    conventions, times, tick = dict(header["conventions"]), dict(header["times"]), header["tick"]
    learned = {"times": {}, "conventions": {}} if fresh is None else fresh.learned.to_json()
    if "mark" in time_columns(job) and ("watermark" in changed or is_unsettled(header)):
        times["mark"] = learned["times"].get("mark", times["time"])
    conventions["looked_up"] = learned["conventions"].get("looked_up", {}) | conventions.get("looked_up", {})
    young = {*new, *(conventions.get("added", ()) if is_unsettled(header) else ())}
    conventions["text_types"] = _upgraded_text_types(conventions, fresh, young)
    conventions["date_order"] = conventions.get("date_order") or learned["conventions"].get("date_order", 0)
    if READS_MORE.intersection(changed):
        conventions["unsettled_at"] = header["counts"]["rows"]
    # Version 1 did not save it. A tick that no column of times asks for was asked for by a duration.
    is_of_duration = finest(each["unit"] for each in header["times"].values()) != tick
    conventions["units"] = [header.get("bound_tick", tick if is_of_duration else times["time"]["unit"]), tick]
    watermark = header["time"]["watermark"]
    if "allowed_lateness" in changed and UNSET < watermark < END:
        nanos = parse_span(value_of(header["job"]["allowed_lateness"]), "allowed_lateness", zero=True).nanos
        expiry = expiry_at(watermark, -(-nanos // NANOS[tick]), *(conventions.get("expired") or ()))
        conventions["expired"] = [watermark, int(expiry)]
    return {**header, "conventions": conventions, "times": times}


def upgraded_time(plan: Plan, saved: SavedTime, changed: Collection[str]) -> SavedTime:
    """Bring saved time to the changed job. A new strategy starts afresh, and old proposals count only up to W."""
    time, old = time_of(plan), saved.partitions
    is_named = "name" in old.schema.names and not plan.is_by_key
    time.declare_saved(old)
    blank = time.dump().partitions
    places = (
        numbers_of(pc.index_in(blank["name"], old["name"]).cast(pa.int64()).fill_null(-1), np.int64)
        if is_named
        else np.arange(old.num_rows)
    )
    picks = int64_array(np.where(places < 0, old.num_rows + np.arange(blank.num_rows), places))
    if "published" not in old.schema.names:  # Without an interval, every proposal has been.
        old = old.append_column("published", old["proposal"])
    afresh = {"strategy": "watermark", "recent": "confirm_rows"}
    columns = {
        name: column if afresh.get(name) in changed else pa.concat_arrays([old[name], column]).take(picks)
        for name, column in zip(blank.schema.names, blank.columns, strict=True)
    }
    if "watermark" in changed and not plan.is_by_key:
        columns["proposal"] = int64_array(
            np.minimum(numbers_of(columns["proposal"], np.int64), saved.numbers["watermark"])
        )
    return SavedTime(saved.numbers, pa.record_batch(columns))


def _upgraded_text_types(conventions: dict[str, Any], fresh: Plan | None, young: Collection[str]) -> dict[str, Any]:
    """Add the types that a `fresh` plan has settled. Only the `young` aggregates have accumulated nothing so far."""
    if fresh is None:
        return dict(conventions["text_types"])
    taken = {each for name, call in fresh.calls.items() if owner_of(name) not in young for each in call.columns}
    found = fresh.conventions.to_json()["text_types"]
    return {name: type for name, type in found.items() if name not in taken} | dict(conventions["text_types"])
