"""Takes the stages of a range of key groups through one round.

Between rounds their state rests in files, so an owner that dies costs that round alone, and Ray's retry is all the
recovery there is.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import int64_array
from engine._plan.inputs import take_carried
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._ray.blueprint import Blueprint
from engine._ray.parcels import Parcel, Portion
from engine._ray.staging import Staging, saved_batches
from engine._run.counts import EMPTY, NOTHING, Counts, Size
from engine._run.driver import drive_one
from engine._run.program import Program
from engine._run.stages.contract import Dumps, LateRows
from engine._run.stages.shard import Output, Shard, has_tail, too_large
from engine._run.steps import WATERMARK, Steps, step_to
from engine._write.tables import ResultWriter, Staged


@dataclass(frozen=True)
class OwnerState:
    """An owner between rounds."""

    watermark: int
    clock: int
    files: Mapping[str, Path] = field(default_factory=dict)
    """Its stages' state, by section."""
    size: Size = EMPTY

    def dumps(self) -> Dumps:
        return {section: saved_batches(path) for section, path in self.files.items()}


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
    blueprint: Blueprint, staging: Staging, memory_limit: int | None, finish: bool, state: OwnerState, *parcels: Parcel
) -> Answer:
    plan = blueprint.plan()
    shard = Shard(plan, state.watermark, state.clock)

    def portions() -> Iterator[Portion]:
        for parcel in parcels:
            shard.load(parcel.combined)
            yield from parcel.portions(plan)
        if finish:
            yield from Parcel(step_to(END, shard.reached[1])).portions(plan)

    with staging.writer() as writer:
        shard.load(state.dumps())
        owner = _Owner(plan, shard, writer, memory_limit)
        files = staging.save({"results": owner.results_for_tail(portions())})
        state = OwnerState(*shard.reached, staging.save(shard.dump()), shard.size)
        steps = np.concatenate([*owner.steps, step_to(*shard.reached)])
        return Answer(owner.counts, writer.take(), state, files.get("results"), steps)


@dataclass
class _Owner(Program[Portion, Portion, Output, pa.Table | None]):
    plan: Plan
    shard: Shard
    writer: ResultWriter
    memory_limit: int | None
    counts: Counts = NOTHING
    steps: list[Steps] = field(default_factory=list)

    def results_for_tail(self, portions: Iterable[Portion]) -> Iterator[pa.RecordBatch]:
        """Takes all the portions. With no tail, it writes the results itself."""
        for portion in portions:
            for _, windows, _ in drive_one(self, portion, 1):
                if windows is not None and has_tail(self.plan):
                    yield from windows.to_batches()
                elif windows is not None:
                    self.writer.add_table("windows", windows)
                    self.counts += Counts(emitted=windows.num_rows)

    def scan(self, item: Portion) -> Portion:
        """A bundle was scanned with a watermark that may be too low: see `prefix`."""
        item.steps[:, WATERMARK] = np.maximum(item.steps[:, WATERMARK], self.shard.reached[0])
        if has_tail(self.plan):
            marks = item.steps[:, WATERMARK]
            rising = item.steps[(marks > np.append(self.shard.reached[0], marks[:-1])) & (marks < END)]
            self.steps = (
                [*self.steps, rising] if self.plan.shows_steps else [np.concatenate([*self.steps, rising])[-1:]]
            )
        return item

    def apply(self, work: Portion, branch: int) -> Output:
        return self.shard.apply(work.rows, work.steps)

    def collect(self, work: Portion, applied: Sequence[Output]) -> pa.Table | None:
        (output,) = applied
        if self.memory_limit is not None and output.size.state_bytes > self.memory_limit:
            raise too_large(output.size, self.memory_limit, [self.shard], {})
        if output.losses.late is not None:
            self.writer.add_table("late", _late(self.plan, work, output.losses.late))
        self.counts += output.losses.counts
        return output.windows


def _late(plan: Plan, portion: Portion, late: LateRows) -> pa.Table:
    parcel, positions, schema = portion.parcel, portion.start + late.positions, plan.late_schema
    assert parcel.suspects is not None and parcel.origins is not None
    picks = np.searchsorted(parcel.suspects, positions)
    assert np.array_equal(parcel.suspects[picks], positions)
    columns = take_carried(parcel.origins, picks, schema.remove(len(schema) - 1))
    return pa.Table.from_arrays([*columns, int64_array(late.watermarks, plan.timing.type)], schema=schema)
