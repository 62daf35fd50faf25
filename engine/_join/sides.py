"""One side of a join: what it reads, and what the join holds of it."""

from typing import TypeVar

import pyarrow as pa

from engine._arrow.arrays import int64_array
from engine._arrow.columns import column_type, search_fields
from engine._arrow.rows import empty_batch, plain, take
from engine._arrow.types import INT64, Array, logical_type
from engine._kernels.base.gather import gather, gather_arrays
from engine._plan.demands import Demands, SideJob, stage_demands
from engine._plan.inputs import Carrier
from engine._plan.plan import Plan
from engine._run.job_sources import partition_for
from engine._run.prepare import Prepared
from engine._sources.kafka.description import Kafka
from engine._spec.joins import LEFT, RIGHT, SIDES, JoinOptions, job_after, job_of, sees_order
from engine._spec.memo import once_for_each
from engine._spec.options import Options, stages_after

AnyJoin = TypeVar("AnyJoin", bound=JoinOptions)
ROW = "\0row"
"""Each row's position in its log, which is carried if `follows_order`."""
SUFFIX = "_right"


def follows_order(join: JoinOptions) -> bool:
    """Whether the stage after the join can tell the order of its rows."""
    later = job_after(join)
    return later is not None and sees_order(later)


def own_names(name: str, side: int, suffix: str = SUFFIX) -> list[str]:
    """List the names that a side may have for a column that the condition or `then` reads."""
    return list(dict.fromkeys([name, name.removeprefix(f"{SIDES[side]}."), name.removesuffix(suffix * side)]))


def join_demands(join: JoinOptions) -> Demands:
    """Return what the condition and `then` ask of the joined rows."""
    later, found = job_after(join), Demands.of(join.condition)
    if later is not None:
        asked = stage_demands([later, *stages_after(later)])
        if join.condition is not None:
            asked["checked"] = set()  # The condition may drop the row.
        found.add(asked)
    return found


def reading_job(join: JoinOptions, side: int) -> Options:
    """Return the job that reads a side, which knows what the condition and `then` do with the side's columns."""
    return _reading_jobs(join)[side]


@once_for_each
def _reading_jobs(join: JoinOptions) -> tuple[Options, Options]:
    return _new_reading_job(join, LEFT), _new_reading_job(join, RIGHT)


def _new_reading_job(join: JoinOptions, side: int) -> Options:
    job = job_of(getattr(join, SIDES[side]))
    if _may_read_any_column(join):
        job = job.replace(keep=True)
    demands = join_demands(join)
    return SideJob.of(job, demands.renamed(lambda name: own_names(name, side))) if any(demands.values()) else job


def _may_read_any_column(join: JoinOptions) -> bool:
    """Whether each side must read all its columns, since the condition's may turn out to be on either side."""
    if join.condition is None:
        return False
    named = {
        name for each in (join.left, join.right) for name in (*each.key, *(() if each.keep is True else each.keep))
    }
    return join.condition.columns is None or not named.issuperset(join.condition.columns)


class Projection:
    """The columns of one side that the join holds, with the key first. They do not depend on the other side."""

    def __init__(self, join: JoinOptions, side: int, plan: Plan, suffix: str) -> None:
        options, job = getattr(join, SIDES[side]), plan.job
        computed = plan.rules.computed(empty_batch(plan.schema)).batch.schema
        readable = list(dict.fromkeys([*plan.carried.names, *options.columns]))
        self.shown = [name for name in (readable if options.keep is True else options.keep) if name not in job.key]
        names = () if join.condition is None else join.condition.columns
        tested = readable if names is None else [own for name in names for own in own_names(name, side, suffix)]
        held = [*self.shown, *(name for name in tested if name not in job.key and search_fields(computed, name))]

        def type_of(name: str) -> pa.DataType:
            path = search_fields(computed, name)
            return pa.null() if path is None else logical_type(column_type(computed, path))

        self.schema = pa.schema([(name, type_of(name)) for name in (*job.key, *dict.fromkeys(held))])
        """The columns in the types in which they come in and go out."""
        self._stored = [plain(column).type for column in empty_batch(self.schema).columns]
        self.stored, self.is_numbered = (
            pa.schema(zip(self.schema.names, self._stored, strict=True)),
            follows_order(join),
        )
        if self.is_numbered:
            self.stored = self.stored.append(pa.field(ROW, INT64))
        self.with_times = pa.schema(
            [("time", INT64), *((f"column{n}", each) for n, each in enumerate(self.stored.types))]
        )
        self._carrier: tuple[pa.Schema, Carrier] | None = None

    def columns(self, prepared: Prepared) -> list[Array]:
        """Return the columns of the rows that passed their checks. Any thread may call it."""
        rows, known = prepared.rows, self._carrier
        assert rows is not None
        if known is None or not rows.schema.equals(known[0]):
            known = self._carrier = rows.schema, Carrier(rows.schema, self.schema)
        carried = known[1].columns(rows)
        arrays = [plain(each) for each in (carried if isinstance(carried, list) else carried.columns)]
        arrays = [
            each if each.type == type else each.cast(type) for each, type in zip(arrays, self._stored, strict=True)
        ]
        if prepared.validation is not None and (passed := prepared.validation.passed) is not None:
            taken = gather_arrays(arrays, passed)
            return taken or [gather(each, passed) or take(each, int64_array(passed)) for each in arrays]
        return arrays


class JoinSide:
    """What is known of one side's types when the join is planned."""

    def __init__(self, join: JoinOptions, side: int, plan: Plan, is_typed: bool = True, suffix: str = SUFFIX) -> None:
        self.join, self.plan, self.is_typed, self.projection = (
            join,
            plan,
            is_typed,
            Projection(join, side, plan, suffix),
        )
        self.is_settled = is_typed and plan.timing.readers["time"].decided
        """Whether all that the join's plan takes from this side is known."""
        self.has_times = self.is_settled and plan.types[plan.job.time] != pa.null()


def join_fitted_to(join: AnyJoin, *sources: object) -> AnyJoin:
    """Give a side that reads a topic that topic's partitions, as `fitted_to` does for a job."""
    left, right = (
        side.replace(partition=partition_for(job_of(side), source)) if isinstance(source, Kafka) else side
        for side, source in zip((join.left, join.right), sources, strict=True)
    )
    return join if left is join.left and right is join.right else join.replace(left=left, right=right)
