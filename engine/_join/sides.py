"""One side of a join: what it reads, what it carries, and where its time stands."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.columns import column_type, search_fields
from engine._arrow.rows import empty_batch, plain, take_rows
from engine._arrow.types import INT64, logical_type
from engine._errors import FloodmarkError, InputError
from engine._kernels.joins.matchers import find_late
from engine._plan.demands import Demands, SideJob, stage_demands
from engine._plan.inputs import Carrier
from engine._plan.needs import needs_of
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._plan.widening import WiderTypes
from engine._run.counts import NOTHING, Counts
from engine._run.intake import Advance, Intake, Move, Scanned, move_of
from engine._run.prepare import Prepared
from engine._run.repeats import no_courses
from engine._run.stages.contract import LateRows
from engine._run.time import Time
from engine._sources.contract import Needs
from engine._spec.formulas import follow_arrival
from engine._spec.joins import SIDES, JoinOptions, job_after, job_of
from engine._spec.options import Options, stages_after

ROW = "\0row"
"""Each row's position in its log, which is carried if `follows_order`."""
SUFFIX = "_right"


def follows_order(join: JoinOptions) -> bool:
    """Whether the windows after it can tell the order of rows that have one time."""
    later = job_after(join)
    return later is not None and follow_arrival(later.aggregates)


@contextmanager
def on_side(side: int) -> Iterator[None]:
    """What goes wrong in here says on which side."""
    try:
        yield
    except WiderTypes as wider:
        wider.side = side
        raise
    except FloodmarkError as error:
        error.args = (f"On the {SIDES[side]} side: {error}",)
        raise


def own_names(name: str, side: int) -> list[str]:
    """What a side may call the column that a condition, or `then`, calls this."""
    return list(dict.fromkeys([name, name.removeprefix(f"{SIDES[side]}."), name.removesuffix(SUFFIX * side)]))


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
    job = job_of(getattr(join, SIDES[side]))
    if _may_read_any_column(join):
        job = job.replace(keep=True)
    demands = join_demands(join)
    return SideJob.of(job, demands.renamed(lambda name: own_names(name, side))) if any(demands.values()) else job


def _may_read_any_column(join: JoinOptions) -> bool:
    """Which side has a column of the condition is not known until both are open, so each may have to read all."""
    if join.condition is None:
        return False
    named = {
        name for each in (join.left, join.right) for name in (*each.key, *(() if each.keep is True else each.keep))
    }
    return join.condition.columns is None or not named.issuperset(join.condition.columns)


def side_needs(join: JoinOptions, side: int, threads: int = 1) -> Needs:
    return needs_of(reading_job(join, side), threads)


class Cargo(NamedTuple):
    """Rows that passed their checks, with the columns that the join needs of them: the key's, and then the rest."""

    columns: pa.RecordBatch
    times: Int64s


class Carriage:
    """The columns of one side that the join holds. They do not depend on the other side."""

    def __init__(self, join: JoinOptions, side: int, plan: Plan) -> None:
        options, job = getattr(join, SIDES[side]), plan.job
        computed = plan.rules.computed(empty_batch(plan.schema)).batch.schema
        readable = list(dict.fromkeys([*plan.carried.names, *options.columns]))
        self.shown = [name for name in (readable if options.keep is True else options.keep) if name not in job.key]
        names = () if join.condition is None else join.condition.columns
        tested = readable if names is None else [own for name in names for own in own_names(name, side)]
        held = [*self.shown, *(name for name in tested if name not in job.key and search_fields(computed, name))]

        def type_of(name: str) -> pa.DataType:
            path = search_fields(computed, name)
            return pa.null() if path is None else logical_type(column_type(computed, path))

        self.schema = pa.schema([(name, type_of(name)) for name in (*job.key, *dict.fromkeys(held))])
        """With the types that the columns come in, and go out in."""
        self._stored = [plain(column).type for column in empty_batch(self.schema).columns]
        self._numbered = follows_order(join)
        self.stored = pa.schema([*zip(self.schema.names, self._stored, strict=True), *[(ROW, INT64)] * self._numbered])
        self._carrier: tuple[pa.Schema, Carrier] | None = None

    def cargo(self, prepared: Prepared) -> Cargo:
        """Any thread may call it. The rows get their numbers later."""
        rows, known = prepared.rows, self._carrier
        assert rows is not None
        if known is None or not rows.schema.equals(known[0]):
            known = self._carrier = rows.schema, Carrier(rows.schema, self.schema)
        carried = known[1].columns(rows)
        arrays = [plain(each) for each in (carried if isinstance(carried, list) else carried.columns)]
        arrays = [
            each if each.type == type else each.cast(type) for each, type in zip(arrays, self._stored, strict=True)
        ]
        batch = pa.record_batch(arrays, names=self.schema.names) if arrays else rows.select([])
        if prepared.verdict is not None and prepared.verdict.passed is not None:
            passed = prepared.verdict.passed
            batch = take_rows(batch, int64_array(passed)) if arrays else batch[: len(passed)]
        return Cargo(batch, numbers_of(prepared.times.events, np.int64))

    def numbered(self, cargo: Cargo, scanned: Scanned) -> Cargo:
        if not self._numbered or scanned.prepared is None:
            return cargo
        positions, given = scanned.prepared.in_chunk(np.arange(len(cargo.times))), scanned.prepared.chunk.numbers
        numbers = int64_array(positions + scanned.first_row if given is None else given[positions])
        columns = [*cargo.columns.columns, numbers]
        return cargo._replace(
            columns=pa.record_batch(columns, names=[*cargo.columns.schema.names, f"column{len(columns) - 1}"])
        )


@dataclass
class SideRun:
    """Without `typed`, its plan is a blank one, and only its moves of time are real."""

    join: JoinOptions
    side: int
    plan: Plan
    time: Time
    typed: bool
    guesses_types: bool = False
    """Its keys come as text, and are numbers or not by the look of them."""
    counts: Counts = NOTHING
    """As far as results have been given."""
    unmatched: int = 0

    def __post_init__(self) -> None:
        self.intake, self.courses = Intake(self.plan, self.time, self.counts.rows), no_courses(self.plan)
        self.carriage, self.status = Carriage(self.join, self.side, self.plan), self.time.status()

    @classmethod
    def advanced(cls, join: JoinOptions, side: int, plan: Plan | None, advances: Sequence[Advance] = ()) -> Self:
        """One that has had no row."""
        known = plan or Plan.blank(reading_job(join, side), zoned=any(at.zoned for _, at in advances))
        run = cls(join, side, known, Time(known), plan is not None)
        for advance in advances:
            run.status = run.intake.scan(move_of(known, advance)).status
        return run

    @property
    def has_times(self) -> bool:
        """Whether the kind of its times is known."""
        return (
            self.typed and self.plan.timing.readers["time"].decided and self.plan.types[self.plan.job.time] != pa.null()
        )

    @property
    def is_settled(self) -> bool:
        """Whether all that the join's plan takes from it is known, or never will be."""
        return (self.typed and self.plan.timing.readers["time"].decided) or self.time.watermark == END

    def has_grown(self) -> InputError:
        return InputError(
            f"The {SIDES[self.side]} log had ended when the checkpoint was made, and now has more rows. "
            "Repeat the call with the files that it had; to add files later, use finish=False (--no-finish)."
        )

    def scan(self, item: Prepared | Move) -> tuple[Scanned, LateRows | None]:
        before = self.time.watermark
        if before == END and isinstance(item, Prepared):
            raise self.has_grown()
        with on_side(self.side):
            scanned = self.intake.scan(item)
        if scanned.prepared is None:
            return scanned, None
        self.courses = scanned.prepared.courses
        late = LateRows(*find_late(numbers_of(scanned.prepared.times.events, np.int64), scanned.steps, before))
        scanned.counts += Counts(late=len(late.positions))
        return scanned, late if len(late.positions) else None
