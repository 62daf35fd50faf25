"""Plans all the accumulators of one stage: for its aggregates, and for `dedupe`, `fill`, upgrades and `merge`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from engine._arrow.arrays import nulls_of
from engine._kernels.aggregates.groups import ReadAs
from engine._plan.conventions import Conventions
from engine._plan.custom import plan_custom
from engine._plan.derivation import ColumnCall, state_name
from engine._plan.measures import NUMERIC, Measure, MeasurePlanner, Sketches, lane_of, plan_latest, plan_unseen
from engine._plan.merging import Mergeable, mergeable, plan_merge, plan_state
from engine._plan.outputs import LATEST, unseen_name
from engine._plan.stores import Lanes
from engine._plan.values import Values
from engine._spec.aggregates import Merge, Variance
from engine._spec.combinations import merged_names
from engine._spec.formulas import is_custom, owner_of
from engine._spec.options import Options
from engine._spec.windows import length_of, overlaps, stride_of

_CUSTOM_STATES_AT_ONCE = 1 << 22


class Accumulators:
    def __init__(
        self,
        stages: Sequence[Options],
        calls: Mapping[str, ColumnCall],
        columns_of: Callable[[ColumnCall], list[tuple[str, Values]]],
        conventions: Conventions,
        unit: str,
        earlier: Mapping[str, Mergeable],
    ) -> None:
        """`stages` are this stage and the later ones. `earlier` has the calls of the stage before that it may merge."""
        job, lanes = stages[0], Lanes()
        self.dedupe_lanes = [lanes.place(lane_of(name, ReadAs.PRESENCE))[0] for name in job.dedupe]
        added = {name: lanes.apart(name) for name in conventions.added if name in job.aggregates}
        sketches = Sketches(conventions.sketch_hash, next(iter(conventions.hashed_as_integers), ()))
        is_changelog = job.emit == "changelog"
        planners = {
            view: MeasurePlanner(view, sketches, is_changelog=is_changelog) for view in (lanes, *added.values())
        }
        self.measures: dict[str, Measure] = {}
        """A measure for each call, and then those that only later operators read."""
        for name, call in calls.items():
            view = added.get(owner_of(name), lanes)
            if isinstance(call.aggregate, Merge):
                self.measures[name] = plan_merge(earlier[call.aggregate.column], call.columns[0], view)
            elif is_custom(call.aggregate):
                self.measures[name] = plan_custom(name, call.aggregate, columns_of(call), unit, view)
            else:
                self.measures[name] = _built_in(call, columns_of(call), planners[view])
        self.measures |= {unseen_name(name): plan_unseen(view) for name, view in added.items()}
        merged = merged_names(stages[1].aggregates) if stages[1:] else []
        self.mergeable = {name: mergeable(self.measures[name], lanes) for name in merged}
        self.measures |= {state_name(name): plan_state(each, lanes) for name, each in self.mergeable.items()}
        if job.fill is not None:
            self.measures[LATEST] = plan_latest(lanes)
        self.lanes = lanes.all


def _built_in(call: ColumnCall, columns: Sequence[tuple[str, Values]], planner: MeasurePlanner) -> Measure:
    measure = planner.plan(call.aggregate, columns)
    follows_input = isinstance(call.aggregate, NUMERIC) and not isinstance(call.aggregate, Variance)
    if follows_input and pa.types.is_null(columns[0][1].type):
        # Later rows may show the column to hold integers, floats or durations.
        return always_null(measure, pa.null())
    return measure


def always_null(measure: Measure, type: pa.DataType) -> Measure:
    return replace(measure, type=type, finish=lambda taken, present: nulls_of(len(present.counts), type))


def most_rows(job: Options) -> int | None:
    """Return the limit on a batch's rows that keeps the states of a user's aggregates within bounds.

    Such states are combined only between batches, and each window that fires before then copies those of its rows.
    """
    if not any(map(is_custom, job.aggregates.values())):
        return None
    overlap = length_of(job.window) // stride_of(job.window) if overlaps(job.window) else 1
    if job.emit != "final":
        overlap += 1 << 11  # Every row may fire its window again.
    return max(_CUSTOM_STATES_AT_ONCE // max(overlap, 1), 256)
