"""Takes the stages of a range of key groups through one round.

Between rounds their state rests in files, so an owner that dies costs that round alone, and Ray's retry is all the
recovery there is.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array
from engine._arrow.types import Array
from engine._plan.inputs import take_carried
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._ray.blueprint import Blueprint
from engine._ray.parcels import Parcel, Portion
from engine._ray.staging import Allowance, Staging
from engine._run.counts import EMPTY, NOTHING, Counts, Size
from engine._run.portable import batch_of
from engine._run.spill.backlog import Backlog, Caught
from engine._run.spill.buckets import Bucket, sections_of, state_in
from engine._run.stages.contract import KeyedRows, LateRows
from engine._run.stages.shard import Shard, has_tail, too_large
from engine._run.steps import CLOCK, WATERMARK, Steps, step_to
from engine._write.tables import ResultWriter, Staged


@dataclass(frozen=True)
class OwnerState:
    """An owner between rounds."""

    watermark: int
    clock: int
    buckets: Sequence[Bucket] = ()
    """Its stages' state."""
    size: Size = EMPTY


@dataclass(frozen=True)
class Answer:
    counts: Counts
    """What the round adds."""
    staged: Staged
    state: OwnerState
    for_tail: Path | None
    """A file of its results, if they have stages ahead of them that must see every key."""
    steps: Steps
    """Those that such stages need."""


def own(
    blueprint: Blueprint, staging: Staging, allowance: Allowance, finish: bool, state: OwnerState, *parcels: Parcel
) -> Answer:
    plan = blueprint.plan()
    with staging.writer() as writer:
        owner = (_PlainOwner if allowance.room is None else _SpillingOwner)(plan, staging, writer, allowance, state)
        for_tail = staging.save(owner.results_for_tail(parcels, finish=finish))
        state = owner.state()
        steps = np.concatenate([*owner.steps, step_to(state.watermark, state.clock)])
        return Answer(owner.counts, writer.take(), state, for_tail, steps)


class _Owner(ABC):
    def __init__(
        self, plan: Plan, staging: Staging, writer: ResultWriter, allowance: Allowance, state: OwnerState
    ) -> None:
        self._plan, self._staging, self._writer, self._allowance = plan, staging, writer, allowance
        self._before, self._reached = state, (state.watermark, state.clock)
        self.counts, self.steps = NOTHING, list[Steps]()

    @abstractmethod
    def _results(self, portions: Iterable[Portion]) -> Iterator[Caught]: ...

    @abstractmethod
    def state(self) -> OwnerState: ...

    def results_for_tail(self, parcels: Iterable[Parcel], *, finish: bool) -> Iterator[pa.RecordBatch]:
        """Takes all the parcels. With no tail, it writes the results itself."""
        for windows, late, counts in self._results(map(self._scanned, self._portions(parcels, finish))):
            self.counts += counts
            if late is not None:
                self._writer.add_table("late", late)
            if windows is not None and has_tail(self._plan):
                yield from windows.to_batches()
            elif windows is not None:
                self._writer.add_table("windows", windows)
                self.counts += Counts(emitted=windows.num_rows)

    def _portions(self, parcels: Iterable[Parcel], finish: bool) -> Iterator[Portion]:
        for parcel in parcels:
            yield from parcel.portions(self._plan)
        if finish:
            yield from Parcel(step_to(END, self._reached[1])).portions(self._plan)

    def _scanned(self, portion: Portion) -> Portion:
        """A bundle was scanned with a watermark that may be too low: see `prefix`."""
        steps, watermark = portion.steps, self._reached[0]
        marks = steps[:, WATERMARK] = np.maximum(steps[:, WATERMARK], watermark)
        if has_tail(self._plan):
            self.steps.append(steps[(marks > np.append(watermark, marks[:-1])) & (marks < END)])
            self.steps = self.steps if self._plan.shows_steps else [np.concatenate(self.steps)[-1:]]
        if len(steps):
            self._reached = int(marks[-1]), int(steps[-1, CLOCK])
        return portion

    def _origins(self, portion: Portion, positions: Int64s) -> list[Array]:
        parcel, positions, schema = portion.parcel, portion.start + positions, self._plan.late_schema
        assert parcel.suspects is not None and parcel.origins is not None
        picks = np.searchsorted(parcel.suspects, positions)
        assert np.array_equal(parcel.suspects[picks], positions)
        return take_carried(parcel.origins, picks, schema.remove(len(schema) - 1))


class _PlainOwner(_Owner):
    def _results(self, portions: Iterable[Portion]) -> Iterator[Caught]:
        plan, limit = self._plan, self._allowance.limit
        self._shard = shard = Shard(plan, *self._reached)
        shard.load(state_in(self._before.buckets, shard.parts()))
        for portion in portions:
            shard.load({} if portion.start else portion.parcel.combined)
            rows = None if portion.rows is None else KeyedRows(batch_of(plan, portion.rows), None)
            for output in shard.outputs(rows, portion.steps):
                if limit is not None and output.size.state_bytes > limit:
                    raise too_large(output.size, limit, [shard], {})
                counts, late = output.losses
                yield Caught(output.windows, None if late is None else self._late(portion, late), counts)

    def _late(self, portion: Portion, late: LateRows) -> pa.Table:
        columns = [*self._origins(portion, late.positions), int64_array(late.watermarks, self._plan.timing.type)]
        return pa.Table.from_arrays(columns, schema=self._plan.late_schema)

    def state(self) -> OwnerState:
        return OwnerState(*self._reached, [self._staging.store(sections_of(self._shard.dump()))], self._shard.size)


class _SpillingOwner(_Owner):
    """Its parcels have nothing `combined`."""

    def _results(self, portions: Iterable[Portion]) -> Iterator[Caught]:
        limit, room = self._allowance
        assert limit is not None and room is not None
        self._backlog = Backlog(self._plan, self._reached, self._staging.scratch, limit, self._before.buckets)
        for portion in portions:
            self._backlog.add(portion.rows, portion.steps, partial(self._origins, portion), room)
        return self._backlog.settle(room, 1)

    def state(self) -> OwnerState:
        return OwnerState(*self._reached, self._backlog.buckets.all, Size(self._backlog.size.open_windows, 0))
