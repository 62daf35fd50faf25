"""Takes back the types that format 2 guessed for a join's columns. `engine._snapshot.guessed_types` has the rule."""

from collections.abc import Iterable
from contextlib import closing
from functools import partial

import pyarrow as pa

from engine._errors import InputError
from engine._join.plan import JoinPlan
from engine._join.runtime import JoinRuntime
from engine._join.shard import HeldRows
from engine._join.sides import SideRun
from engine._join.widening import widened_join, widened_side
from engine._join.windowing import waiting_schema
from engine._plan.plan import Plan
from engine._snapshot.guessed_types import stages_hold_no_values, without_guessed_types
from engine._snapshot.upgrade import Probe


def side_without_guesses(old: JoinRuntime, held: HeldRows, side: int, probe: Probe) -> tuple[JoinRuntime, HeldRows]:
    """Return a runtime with empty shards that takes the place of `old`, and the `held` rows as it would hold them."""
    saved = old.sides[side].plan
    plan = without_guessed_types(saved, probe, partial(_holds_no_values, old, held, side))
    if plan is saved:
        return old, held
    with closing(old):
        return widened_join(old, _sides_with(old, side, plan), held)


def _sides_with(runtime: JoinRuntime, side: int, plan: Plan) -> list[SideRun]:
    return [widened_side(each, plan) if each.side == side else each for each in runtime.sides]


def _holds_no_values(runtime: JoinRuntime, held: HeldRows, side: int, plan: Plan) -> bool:
    old, later = runtime.plan, runtime.windowing
    try:
        new = JoinPlan(runtime.join, _sides_with(runtime, side, plan))
    except InputError:
        return False
    if old is None or not all(map(_are_null, held, old.stored, new.stored)):
        return False
    if later is None or new.later is None:
        return True
    is_free = stages_hold_no_values(later.runtime.plan, later.runtime.dump().stages, new.later)
    return is_free and _are_null(later.waiting, waiting_schema(old), waiting_schema(new))


def _are_null(batches: Iterable[pa.RecordBatch], old: pa.Schema, new: pa.Schema) -> bool:
    changed = [position for position, field in enumerate(old) if field != new.field(position)]
    return not changed or all(rows.column(each).null_count == len(rows) for rows in batches for each in changed)
