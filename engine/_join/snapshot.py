"""From a running join to a snapshot, and back. Each side, and what follows the join, has a snapshot within it."""

import io
from collections.abc import Callable, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import int64_array, numbers_of, python_values
from engine._join.plan import ORDER, JoinPlan
from engine._join.runtime import JoinRuntime
from engine._join.shard import HeldRows
from engine._join.sides import Cargo, SideRun, reading_job
from engine._join.store import saved_schema
from engine._join.windowing import Windowing
from engine._plan.timing import END, UNSET
from engine._run.intake import Advance
from engine._run.resources import Resources
from engine._run.runtime import State
from engine._run.stages.shard import Shard
from engine._snapshot.checks import check_batch, check_same_job, integers, typed
from engine._snapshot.container import Section, pack, unpack
from engine._snapshot.state import Snapshot, reading_snapshot, write_snapshot, write_untyped_snapshot
from engine._spec.joins import SIDES, JoinOptions, describe_join, job_after

_PARTS = pa.schema({"snapshot": pa.large_binary()})


class JoinState(NamedTuple):
    runtime: JoinRuntime
    """Nothing is under way in it."""
    held: HeldRows
    advances: Sequence[Sequence[Advance]] = ((), ())
    """Those of a side that has had no row, which are made again when its types are known."""


def _bytes_of(write: Callable[[BinaryIO], None]) -> bytes:
    write(file := io.BytesIO())
    return file.getvalue()


def _side_snapshot(side: SideRun, advances: Sequence[Advance]) -> bytes:
    if not side.typed:
        return _bytes_of(lambda file: write_untyped_snapshot(file, reading_job(side.join, side.side), advances))
    state = State(side.time.dump(), side.counts, Shard(side.plan).dump(), side.courses)
    return _bytes_of(lambda file: write_snapshot(file, side.plan, state, "declared" if advances else None, advances))


def _early_rows(cargo: Cargo, schema: pa.Schema) -> pa.RecordBatch:
    words = map(int64_array, (cargo.times, np.zeros_like(cargo.times)))
    return pa.RecordBatch.from_arrays([*cargo.columns.columns, *words], schema=schema)


def _waiting_schema(plan: JoinPlan) -> pa.Schema:
    hidden = zip(ORDER, (plan.timing.type, pa.int64(), pa.int64()), strict=True)
    return pa.schema([*((name, plan.schema.field(name).type) for name in plan.used_later), *hidden])


def _rows_schema(runtime: JoinRuntime, side: int, plan: JoinPlan | None) -> pa.Schema:
    own = runtime.sides[side].carriage.stored.types
    return saved_schema(
        pa.schema([(f"column{n}", type) for n, type in enumerate(own)]) if plan is None else plan.stored[side]
    )


def write_join_snapshot(file: BinaryIO, state: JoinState) -> None:
    runtime, plan, later = state.runtime, state.runtime.plan, state.runtime.windowing
    parts = [_side_snapshot(*each) for each in zip(runtime.sides, state.advances, strict=True)]
    if later is not None:
        parts.append(_bytes_of(lambda file: write_snapshot(file, later.runtime.plan, later.runtime.dump())))
    sections = {"parts": Section(_PARTS, [pa.record_batch([parts], schema=_PARTS)])}
    for side, name in enumerate(SIDES):
        schema = _rows_schema(runtime, side, plan)
        sections[name] = Section(
            schema, [*state.held[side], *(_early_rows(each, schema) for each in runtime.early[side])]
        )
    if plan is not None and later is not None:
        sections["waiting"] = Section(_waiting_schema(plan), later.waiting)
    header = {
        "job": describe_join(runtime.join),
        "sections": list(sections),
        "settled": plan is not None,
        "guesses_types": [side.guesses_types for side in runtime.sides],
        "ended": [side.time.watermark == END for side in runtime.sides],
        "counts": {"emitted": runtime.emitted}
        | {name: side.unmatched for name, side in zip(SIDES, runtime.sides, strict=True)},
    }
    pack(file, header, sections.values())


def read_join_snapshot(join: JoinOptions, data: bytes, resources: Resources) -> tuple[JoinState, list[Snapshot]]:
    """The runtime's shards are empty. With it come the snapshots of the sides."""
    with reading_snapshot():
        _, header, listed = unpack(data)
        check_same_job(describe_join(join), typed(header["job"], dict, "the job"), "snapshot")
        sections = dict(zip(header["sections"], listed, strict=True))
        counts = integers(header["counts"], ("emitted", *SIDES))
        (batch,) = sections["parts"].batches
        check_batch(batch, _PARTS, ())
        left, right, *rest = python_values(batch.column(0))
    snapshots = [Snapshot(reading_job(join, side), part) for side, part in enumerate((left, right))]
    with reading_snapshot():
        sides = [_side_of(join, side, snapshot) for side, snapshot in enumerate(snapshots)]
        for side, name, guesses, ended in zip(sides, SIDES, header["guesses_types"], header["ended"], strict=True):
            side.unmatched, side.guesses_types = counts[name], typed(guesses, bool, "guesses_types")
            if ended:
                side.time.advance_watermark(END)
        runtime = JoinRuntime(join, sides, resources, counts["emitted"])
        plan = runtime.draft() if header["settled"] else None
        held = [_checked(sections[name], _rows_schema(runtime, side, plan)) for side, name in enumerate(SIDES)]
        for times in (numbers_of(batch["time"], np.int64) for batches in held for batch in batches):
            if ((times == UNSET) | (times == END)).any():
                raise ValueError("a row's time is out of range")
        if plan is None:
            runtime.early = [[_cargo_of(batch) for batch in batches] for batches in held]
            held = [[], []]
        elif (job := job_after(join)) is None:
            runtime.begin()
        else:
            later = Snapshot(job if plan.later is None else plan.later.job, rest[0]).restore(Resources())
            runtime.begin(windowing=Windowing(plan, later, _checked(sections["waiting"], _waiting_schema(plan))))
    return JoinState(runtime, held, [each.advances for each in snapshots]), snapshots


def _side_of(join: JoinOptions, side: int, snapshot: Snapshot) -> SideRun:
    if snapshot.plan is None:
        return SideRun.advanced(join, side, None, snapshot.advances)
    run = SideRun(join, side, snapshot.plan, snapshot.time(), True, counts=snapshot.counts)
    run.courses = snapshot.courses()
    return run


def _checked(section: Section, schema: pa.Schema) -> list[pa.RecordBatch]:
    for batch in section.batches:
        check_batch(batch, schema, [name for name in schema.names if name not in ("time", "matched", *ORDER)])
    return list(section.batches)


def _cargo_of(batch: pa.RecordBatch) -> Cargo:
    return Cargo(batch.select(range(batch.num_columns - 2)), numbers_of(batch["time"], np.int64))
