"""Finds each column of a job's windows among those that were saved, whatever their order and spacing."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import int64_array, nulls_of
from engine._arrow.types import Array
from engine._graph.tables import mapped
from engine._plan.derivation import without_spacing
from engine._plan.plan import Plan
from engine._plan.stores import own_prefix
from engine._snapshot.checks import checked
from engine._snapshot.container import Section
from engine._spec.formulas import owner_of


def value_types(plan: Plan) -> dict[str, str]:
    """Return the type that each lane reads. A sum does not show its decimals' scale, nor a word that it is a time."""
    return {
        lane.name: ", ".join(str(plan.values[name].stored) for name in lane.columns if name in plan.values)
        for lane in plan.lanes
    }


def _meaning(name: str, is_column: Callable[[str], object]) -> object:
    """Return what the name of a lane, or of one of its columns, means whatever its spacing."""
    head, _, rest = name.partition("(")
    inner, _, tail = rest.rpartition(")")
    if not inner or is_column(inner):
        return name
    return head, without_spacing(inner), tail


def matching(wanted: Collection[str], saved: Collection[str], is_column: Callable[[str], object]) -> dict[str, str]:
    """Map each wanted name that was saved to its spelling there."""
    found = {name: name for name in wanted if name in saved}
    if len(found) < len(wanted):
        spellings = {_meaning(name, is_column): name for name in saved}
        others = ((name, spellings.get(_meaning(name, is_column))) for name in wanted if name not in found)
        found |= {name: spelling for name, spelling in others if spelling is not None}
    return found


def without_state(plan: Plan, wanted: pa.Schema, saved: pa.Schema, types: Mapping[str, str]) -> set[str]:
    """Return the aggregates for which nothing of the right type was saved."""
    columns, own = matching(wanted.names, set(saved.names), plan.rules.is_column), value_types(plan)
    lanes, lacking = matching(own, types, plan.rules.is_column), set()
    for name, measure in plan.measures.items():
        if measure.lane is None or owner_of(name) not in plan.job.aggregates:
            continue
        lane = plan.lanes[measure.lane]
        stores = ["nulls", *(store.name for store in lane.stores[measure.store or 0 :][: measure.store is not None])]
        for column in (f"{lane.name} {store}" for store in stores):
            is_kept = column in columns and saved.field(columns[column]).type == wanted.field(column).type
            if not is_kept or (lane.stores and types.get(lanes.get(lane.name, ""), own[lane.name]) != own[lane.name]):
                lacking.add(owner_of(name))
    return lacking


def realigned(
    section: Section, wanted: pa.Schema, is_column: Callable[[str], object], new: Collection[str] = ()
) -> Section:
    """Give a section the wanted columns. Those of `new` aggregates are blank, and a missing other raises KeyError."""
    if section.schema == wanted and not new:
        return section
    found, prefixes = matching(wanted.names, set(section.schema.names), is_column), tuple(map(own_prefix, new))
    sources = [None if name.startswith(prefixes) else found[name] for name in wanted.names]
    if any(name and section.schema.field(name).type != type for name, type in zip(sources, wanted.types, strict=True)):
        raise KeyError("a column has another type")

    def convert(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = [
            _blank(batch, field) if name is None else batch[name] for name, field in zip(sources, wanted, strict=True)
        ]
        return pa.RecordBatch.from_arrays(columns, schema=wanted)

    valid = mapped(partial(checked, section.schema, section.schema.names), section.batches)
    return Section(wanted, mapped(convert, valid))


def _blank(batch: pa.RecordBatch, field: "pa.Field[pa.DataType]") -> Array:
    type, count = field.type, batch.num_rows
    if pa.types.is_struct(type):
        return pa.StructArray.from_arrays(
            [int64_array(np.zeros(count, np.int64)).view(each.type) for each in type], fields=list(type)
        )
    if pa.types.is_large_list(type):
        return pa.LargeListArray.from_arrays(np.zeros(count + 1, np.int64), nulls_of(0, type.value_type))  # type: ignore[call-overload, no-any-return]
    return batch["rows"]
