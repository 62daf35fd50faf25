"""All that happens to a row before it meets any state: columns, `where`, times and their checks.

It changes nothing, so any thread can do it for any batch, and a batch that fails here leaves a stream as it was.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s, numbers_of
from engine._arrow.rows import plain, take
from engine._errors import InputError
from engine._plan.inputs import Carrier, raw_getter, spelling_of, typed_getter, value_getter, with_computed
from engine._plan.plan import Plan
from engine._plan.timing import gap_column, time_columns
from engine._run.checks import Fault, Times, Verdict, all_pass, judge
from engine._sources.contract import Chunk


@dataclass(frozen=True)
class Shuffled(Chunk):
    """Rows that are not in the order of one file."""

    files: pa.Array | None = None
    numbers: Int64s | None = None
    """Each row's position in the input, where that is not the order of reading."""
    finished: int | None = None
    """The number of a partition that has no rows after these."""


@dataclass(slots=True)
class Prepared:
    """A chunk, with the rows that passed as the kernels take them."""

    chunk: Chunk
    carried: Any
    times: Times
    """Of the rows that passed, as are the four that follow."""
    keys: list[pa.Array]
    lanes: list[pa.Array]
    partitions: pa.Array | None
    edges: tuple[Int64s, Int64s] | None
    verdict: Verdict | None
    """None when every row passed."""
    batch: _core.Batch = field(init=False)
    routes: list[NDArray[np.int32]] | None = None

    def __post_init__(self) -> None:
        self.give(self.times.marks)

    def give(self, given: pa.Array | None) -> None:
        """Set the number that the strategy is told for each row."""
        times = self.times
        try:
            self.batch = _core.Batch(
                times.events, self.keys, self.lanes, times.arrivals, self.partitions, given, times.gaps, self.edges
            )
        except ValueError as error:
            raise InputError(f"A column of the batch is damaged: {error}. Check how it was built.") from None

    @property
    def fault(self) -> Fault | None:
        return None if self.verdict is None else self.verdict.fault


class _Binding:
    """Where the plan's columns are in batches of one schema."""

    def __init__(self, plan: Plan, raw: pa.Schema, schema: pa.Schema) -> None:
        job = plan.job
        self.raw = raw
        self.times = {role: raw_getter(schema, name) for role, name in time_columns(job).items()}
        gap = gap_column(job)
        self.gap = None if gap is None else typed_getter(schema, gap, plan.types[gap])
        self.values = {name: value_getter(schema, name, values) for name, values in plan.values.items()}
        self.carrier = Carrier(raw, plan.carried, everything=job.keep is True)


class Preparer:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._binding: _Binding | None = None

    def prepare(self, chunk: Chunk) -> list[Prepared]:
        most = self._plan.most_rows
        if most is None or chunk.batch.num_rows <= most:
            return [self._prepare(chunk)]
        return [self._prepare(slice_of(chunk, start, start + most)) for start in range(0, chunk.batch.num_rows, most)]

    def _prepare(self, chunk: Chunk) -> Prepared:
        plan, job = self._plan, self._plan.job
        batch = with_computed(job, chunk.batch)
        binding, schema = self._binding, chunk.batch.schema
        if binding is None or not schema.equals(binding.raw):
            binding = self._binding = _Binding(plan, schema, batch.schema)
        raw = {role: get(batch) for role, get in binding.times.items()}
        ticks = {role: plan.timing.readers[role].read(array, plan.timing.unit) for role, array in raw.items()}
        if not plan.decided:
            plan.settle()
        columns = {name: get(batch) for name, get in binding.values.items()}
        partitions = columns.get(job.partition) if job.partition else None
        if job.align is not None and isinstance(chunk, Shuffled):
            partitions = chunk.files
        verdict = None
        if job.where is None and binding.gap is None and not chunk.broken and all_pass(plan, ticks):
            times = Times(ticks["time"], ticks.get("arrival"))
        else:
            if binding.gap is not None:
                raw["gap"] = binding.gap(batch)
            wanted = None if job.where is None else plain(job.where.evaluate(batch, spelling_of(job))).cast(pa.bool_())
            times, verdict = judge(plan, raw, ticks, wanted, chunk.broken)
            if verdict.passed is not None:
                passed = pa.array(verdict.passed)
                columns = {name: take(array, passed) for name, array in columns.items()}
                partitions = None if partitions is None else take(partitions, passed)
        calendar = plan.timing.calendar
        return Prepared(
            chunk,
            binding.carrier.columns(chunk.batch),
            times,
            [columns[name] for name in job.key],
            [
                columns[lane.column] if lane.convert is None else lane.convert(columns[lane.column], times.events)
                for lane in plan.lanes
            ],
            partitions,
            None if calendar is None else calendar.cover(numbers_of(times.events, np.int64)),
            verdict,
        )


def slice_of(chunk: Chunk, start: int, stop: int) -> Chunk:
    broken = {at - start: reason for at, reason in chunk.broken.items() if start <= at < stop}
    if not isinstance(chunk, Shuffled):
        return Chunk(chunk.batch[start:stop], chunk.file, broken)
    return Shuffled(
        chunk.batch[start:stop],
        chunk.file,
        broken,
        None if chunk.files is None else chunk.files[start:stop],
        None if chunk.numbers is None else chunk.numbers[start:stop],
        chunk.finished if stop >= chunk.batch.num_rows else None,
    )
