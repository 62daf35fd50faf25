"""Converts the state of a running join after one of its sides has been planned for wider types."""

from dataclasses import replace
from functools import partial

from engine._join.plan import JoinPlan
from engine._join.runtime import JoinRuntime
from engine._join.shard import HeldRows
from engine._join.sides import Cargo, SideRun
from engine._join.spilling import join_runtime_for
from engine._join.windowing import Windowing, waiting_schema
from engine._plan.plan import Plan
from engine._plan.widened_stores import in_finer_ticks
from engine._plan.widening import widened_plan
from engine._run.stages.contract import mapped
from engine._run.time import Time
from engine._run.widening import converting, widened_courses, widened_runtime, widened_time
from engine._sources.schemas import conform
from engine._spec.joins import LEFT, RIGHT


def widened_side(old: SideRun, plan: Plan) -> SideRun:
    """Return a side that goes on from this one under a wider plan. The old one stays as it was."""
    new = replace(old, plan=plan, time=Time(plan).load(widened_time(old.plan, plan, old.time.dump())))
    new.courses, new.intake.file_start = widened_courses(old.plan, plan, old.courses), old.intake.file_start
    return new


def widened_join(old: JoinRuntime, sides: list[SideRun], held: HeldRows) -> tuple[JoinRuntime, HeldRows]:
    """Return a runtime for these sides, with empty shards, and the `held` rows as it would hold them."""
    new = join_runtime_for(old.join, sides, old.resources, old.emitted)
    new.early = [
        [_widened_cargo(cargo, before, after) for cargo in early]
        for early, before, after in zip(old.early, old.sides, sides, strict=True)
    ]
    plan = new.draft()
    if old.plan is None:
        return new, held
    new.begin(None if old.windowing is None else _widened_windowing(old.windowing, plan, new))
    return new, [mapped(partial(plan.readmitted, side, earlier=old.plan), held[side]) for side in (LEFT, RIGHT)]


def widened_and_loaded(old: JoinRuntime, sides: list[SideRun]) -> JoinRuntime:
    """Return a runtime that goes on from this one with these sides. The old one is unchanged, and still open."""
    new, held = widened_join(old, sides, old.held())
    try:
        new.load(held)
    except BaseException:
        new.close()
        raise
    return new


def _widened_cargo(cargo: Cargo, old: SideRun, new: SideRun) -> Cargo:
    if old is new:
        return cargo
    columns = cargo.columns
    if columns.num_columns:
        columns = columns.rename_columns(old.carriage.stored.names)
    with converting("the rows that the join holds"):
        times = in_finer_ticks(cargo.times, old.plan.timing.tick // new.plan.timing.tick)
    return Cargo(conform(columns, new.carriage.stored, {}, "the rows that the join holds"), times)


def _widened_windowing(old: Windowing, plan: JoinPlan, join: JoinRuntime) -> Windowing:
    assert plan.later is not None
    later = widened_plan(old.runtime.plan, plan.later.schema, None, given=plan.later.conventions.text_types)
    runtime = widened_runtime(old.runtime, later)
    waiting = [conform(batch, waiting_schema(plan), {}, "the joined rows") for batch in old.waiting]
    return Windowing(plan, join.resources, runtime, waiting)
