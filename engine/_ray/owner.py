"""Takes the windows of a range of key groups through one round.

Between rounds they rest in a file, so an owner that dies costs that round alone, and Ray's retry is all the recovery
there is.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from engine._plan.inputs import take_carried
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._ray.blueprint import Blueprint
from engine._ray.parcels import WATERMARK, Parcel
from engine._ray.staging import Staged, Staging, saved_batches
from engine._run.resources import Resources
from engine._run.results import Stats
from engine._run.runtime import Runtime
from engine._run.shard import Shard
from engine._write.tables import ResultWriter

_SHARD_COUNTS = ("late", "unassigned", "partly_late")


@dataclass(frozen=True)
class OwnerState:
    """An owner between rounds."""

    watermark: int
    clock: int
    windows: Path | None = None
    open_windows: int = 0
    state_bytes: int = 0


@dataclass(frozen=True)
class Answer:
    counts: dict[str, int]
    """What the round adds to the stats."""
    staged: Staged
    state: OwnerState


def own(
    blueprint: Blueprint, staging: Staging, memory_limit: int | None, finish: bool, state: OwnerState, *parcels: Parcel
) -> Answer:
    plan = blueprint.plan()
    runtime = Runtime(plan, Resources(memory_limit=memory_limit))
    shard = runtime.shards[0] = Shard(plan, state.watermark, state.clock)
    operator = shard.operator
    with staging.writer() as output:
        runtime.load([] if state.windows is None else saved_batches(state.windows))
        for parcel in parcels:
            _receive(runtime, parcel, output)
        if finish:
            _receive(runtime, Parcel(np.array([[0, END, operator.clock]])), output)
        windows = staging.save([shard.dump()]) if shard.live else None
        staged = output.take()
    counts = {name: getattr(operator, name) for name in _SHARD_COUNTS} | {"emitted": runtime.emitted}
    runtime.close()
    state = OwnerState(operator.watermark, operator.clock, windows, operator.open_windows, operator.state_bytes)
    return Answer(counts, staged, state)


def _receive(runtime: Runtime, parcel: Parcel, output: ResultWriter) -> None:
    plan, shard, limit = runtime.plan, runtime.shards[0], runtime.resources.memory_limit
    if parcel.panes is not None:
        shard.load(parcel.panes)
    for start, batch, steps in parcel.batches(plan):
        steps[:, WATERMARK] = np.maximum(steps[:, WATERMARK], shard.operator.watermark)
        outcome = shard.apply(batch, steps, None)
        if limit is not None and outcome.state_bytes > limit:
            runtime.stats = Stats(open_windows=outcome.open_windows, state_bytes=outcome.state_bytes)
            raise runtime.too_large(limit, 0)
        if outcome.windows is not None:
            runtime.emitted += outcome.windows.num_rows
            output.add_table("windows", outcome.windows)
        if outcome.late_rows is not None:
            output.add_table("late", _late(plan, parcel, start, outcome.late_rows))


def _late(plan: Plan, parcel: Parcel, start: int, late_rows: pa.Buffer) -> pa.Table:
    assert parcel.suspects is not None and parcel.origins is not None
    positions, watermarks = np.frombuffer(late_rows, np.int64).reshape(-1, 2).T
    picks = np.searchsorted(parcel.suspects, start + positions)
    assert np.array_equal(parcel.suspects[picks], start + positions)
    schema = plan.late_schema
    columns = take_carried(parcel.origins, pa.array(picks), schema.remove(len(schema) - 1))
    return pa.Table.from_arrays([*columns, pa.array(watermarks).view(plan.timing.type)], schema=schema)
