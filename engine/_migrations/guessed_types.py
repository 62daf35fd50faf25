"""Takes back the types that format 2 gave to columns of CSV and JSON that had shown no value.

That format saved such a column as text or as floats, and did not note that this was a guess. A type counts as a guess
if the saved state holds no value of it, and the files at hand, read afresh, give the column another type. The column
then has the null type again, and widens as it does in a new run.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import pyarrow as pa

from engine._arrow.columns import column_names, column_type, search_fields
from engine._arrow.types import with_inner_fields
from engine._errors import InputError
from engine._graph.graph import Graph
from engine._graph.query import RunState
from engine._graph.tables import Tables
from engine._plan.plan import Plan
from engine._plan.widening import widened_plan
from engine._snapshot.upgrade import Probe

_GUESSES = (pa.string(), pa.float64())


def without_guessed_types(state: RunState, number: int, probe: Probe) -> RunState:
    """Return the state with the null type in place of each guess about one log."""
    plan = state.logs[number].plan
    fresh = cache(probe)
    for name in list(column_names(plan.schema)):
        path = search_fields(plan.schema, name)
        if path is None or name in plan.rules.needs.times or column_type(plan.schema, path) not in _GUESSES:
            continue
        if not _is_doubted(name, column_type(plan.schema, path), fresh()):
            continue
        with suppress(InputError):
            other = widened_plan(plan, pa.schema(_with_null_at(pa.struct(plan.schema), path)), None)
            # The names of partitions are saved with the watermarks, which stay as they are.
            if _partition_types(other) == _partition_types(plan):
                logs = [log.under(other) if log.plan is plan else log for log in state.logs]
                if _holds_no_values(state, graph := state.graph_for(logs)):
                    state, plan = state.replanned(logs, graph), other
    return state


def _is_doubted(name: str, saved: pa.DataType, fresh: Plan | None) -> bool:
    """Whether a fresh plan gives the column another type. Integers pass for floats, as JSON writes 20.0 as 20."""
    if fresh is None or (path := search_fields(fresh.schema, name)) is None:
        return False
    found = column_type(fresh.schema, path)
    return found != saved and (saved, found) != (pa.float64(), pa.int64())


def _with_null_at(type: pa.DataType, path: tuple[int, ...]) -> Any:
    if not path:
        return pa.null()
    fields = [type.field(position) for position in range(type.num_fields)]
    fields[path[0]] = fields[path[0]].with_type(_with_null_at(fields[path[0]].type, path[1:])).with_nullable(True)
    return with_inner_fields(type, fields)


def _partition_types(plan: Plan) -> list[pa.DataType]:
    return [each.type for each in (plan.keys if plan.is_by_key else [plan.partition]) if each is not None]


def _holds_no_values(state: RunState, graph: Graph) -> bool:
    """Whether the state has only nulls in each column that has another type in the new graph."""
    if len(state.logs) == 1:
        return _stages_hold_no_values(state.graph.plans[0], graph.plans[0], state.tables, "")
    for name, batches in state.tables.items():
        if not name.startswith("then "):
            old, new = (each.owners[name].tables[name].schema for each in (state.graph, graph))
            changed = [at for at, field in enumerate(old) if field != new.field(at)]
            if changed and any(rows.column(at).null_count < len(rows) for rows in batches for at in changed):
                return False
    return _stages_hold_no_values(state.graph.later, graph.later, state.tables, "then")


def _stages_hold_no_values(old: Plan | None, new: Plan | None, stages: Tables, prefix: str) -> bool:
    for before, after in zip(_stages_of(old), _stages_of(new), strict=True):
        changed = {name for name, type in before.types.items() if after.types.get(name) != type}
        labels = [f"key{number}" for number, name in enumerate(before.job.key) if name in changed]
        labels += (f"value{number}" for number, name in enumerate(before.job.dedupe) if name in changed)
        lanes = [lane.name for lane in before.lanes if changed.intersection(lane.columns)]
        sections = (batches for name, batches in stages.items() if changed and name.rpartition(" ")[0] == prefix)
        if any(_has_values(rows, labels, lanes) for batches in sections for rows in batches):
            return False
        prefix = f"{prefix} then".strip()
    return True


def _stages_of(plan: Plan | None) -> Iterator[Plan]:
    while plan is not None:
        yield plan
        plan = plan.next


def _has_values(rows: pa.RecordBatch, labels: list[str], lanes: list[str]) -> bool:
    names = rows.schema.names
    if any(rows[name].null_count < len(rows) for name in labels if name in names):
        return True
    return any(not rows[f"{lane} nulls"].equals(rows["rows"]) for lane in lanes if f"{lane} nulls" in names)
