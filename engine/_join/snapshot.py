"""From a running join to a snapshot, and back. Each side, and what follows the join, has a snapshot within it."""

import io
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import int64_array, numbers_of, python_values
from engine._arrow.layouts import laid_out, plain_type
from engine._join.plan import ORDER, JoinPlan
from engine._join.runtime import JoinRuntime
from engine._join.shard import HeldRows, key_groups_of
from engine._join.sides import Cargo, SideRun, reading_job
from engine._join.spilling import join_runtime_for
from engine._join.store import saved_schema
from engine._join.windowing import Windowing, share_of_windows, waiting_schema
from engine._plan.timing import END, UNSET
from engine._run.intake import Advance
from engine._run.resources import Resources
from engine._run.runtime import State
from engine._run.stages.contract import mapped
from engine._run.stages.shard import Shard
from engine._snapshot.checks import check_same_job, checked, integers, reading_snapshot, typed
from engine._snapshot.container import Section, damaged, unpack
from engine._snapshot.pages import Pages, PageWriter
from engine._snapshot.state import Snapshot, pack_with, sections_with, write_snapshot, write_untyped_snapshot
from engine._snapshot.upgrade import Probe, not_upgradable
from engine._spec.joins import SIDES, JoinOptions, describe_join, job_after

_PARTS = pa.schema({"snapshot": pa.large_binary()})
_LATER = "then "
_OTHER_COLUMNS = "the rows that the join holds would have other columns"


class JoinState(NamedTuple):
    runtime: JoinRuntime
    """Nothing is under way in it."""
    held: HeldRows
    advances: Sequence[Sequence[Advance]] = ((), ())
    """Those of a side that has had no row, which are made again when its types are known."""


def _bytes_of(write: Callable[[BinaryIO], None]) -> bytes:
    write(file := io.BytesIO())
    return file.getvalue()


def _side_snapshot(side: SideRun, advances: Sequence[Advance], pages: PageWriter | None) -> bytes:
    if not side.typed:
        return _bytes_of(lambda file: write_untyped_snapshot(file, reading_job(side.join, side.side), advances))
    state = State(side.time.dump(), side.counts, Shard(side.plan).dump(), side.courses)
    write = partial(write_snapshot, plan=side.plan, state=state, pages=pages, prefix=f"{SIDES[side.side]} ")
    return _bytes_of(partial(write, provisional="declared" if advances else None, advances=advances))


def _early_rows(cargo: Cargo, schema: pa.Schema) -> pa.RecordBatch:
    words = map(int64_array, (cargo.times, np.zeros_like(cargo.times)))
    return pa.RecordBatch.from_arrays([*cargo.columns.columns, *words], schema=schema)


def _rows_schema(runtime: JoinRuntime, side: int, plan: JoinPlan | None) -> pa.Schema:
    own = runtime.sides[side].carriage.stored.types
    return saved_schema(
        pa.schema([(f"column{n}", type) for n, type in enumerate(own)]) if plan is None else plan.stored[side]
    )


def write_join_snapshot(file: BinaryIO, state: JoinState, pages: PageWriter | None = None) -> None:
    runtime, plan, later = state.runtime, state.runtime.plan, state.runtime.windowing
    parts = [_side_snapshot(*each, pages) for each in zip(runtime.sides, state.advances, strict=True)]
    if later is not None:
        windows = partial(write_snapshot, plan=later.runtime.plan, state=later.runtime.dump())
        parts.append(_bytes_of(partial(windows, pages=pages, prefix=_LATER)))
    sections = {"parts": Section(_PARTS, [pa.record_batch([parts], schema=_PARTS)])}
    for side, name in enumerate(SIDES):
        schema = _rows_schema(runtime, side, plan)
        held, early = state.held[side], [_early_rows(each, schema) for each in runtime.early[side]]
        groups = None if plan is None else partial(key_groups_of, plan)
        sections[name] = Section(schema, [*held, *early] if early else held, groups)
    if plan is not None and later is not None:
        sections["waiting"] = Section(waiting_schema(plan), later.waiting)
    header = {
        "job": describe_join(runtime.join),
        "settled": plan is not None,
        "guesses_types": [side.guesses_types for side in runtime.sides],
        "ended": [side.time.watermark == END for side in runtime.sides],
        "counts": {"emitted": runtime.emitted}
        | {name: side.unmatched for name, side in zip(SIDES, runtime.sides, strict=True)},
    }
    pack_with(pages, "", file, header, sections)


def read_join_snapshot(
    join: JoinOptions,
    data: bytes,
    resources: Resources,
    pages: Pages | None = None,
    *,
    upgrade: bool = False,
    probes: Sequence[Probe] = (lambda: None,) * 2,
) -> tuple[JoinState, list[Snapshot]]:
    """The runtime's shards are empty. With it come the snapshots of the sides."""
    with reading_snapshot():
        _, header, listed = unpack(data)
        changed = check_same_job(
            describe_join(join), typed(header["job"], dict, "the job"), "snapshot", upgrade=upgrade
        )
        sections = sections_with(pages, header, listed)
        counts = integers(header["counts"], ("emitted", *SIDES))
        left, right, *rest = (part for batch in _checked(sections["parts"], _PARTS) for part in python_values(batch[0]))
    snapshots = [
        Snapshot(
            reading_job(join, side),
            part,
            pages and pages.within(f"{SIDES[side]} "),
            upgrade=upgrade,
            probe=probes[side],
        )
        for side, part in enumerate((left, right))
    ]
    with reading_snapshot():
        sides = [_side_of(join, side, snapshot) for side, snapshot in enumerate(snapshots)]
        for side, name, guesses, ended in zip(sides, SIDES, header["guesses_types"], header["ended"], strict=True):
            side.unmatched, side.guesses_types = counts[name], typed(guesses, bool, "guesses_types")
            if ended:
                side.time.advance_watermark(END)
        runtime = join_runtime_for(join, sides, resources, counts["emitted"])
        plan = runtime.draft() if header["settled"] else None
        schemas = [_rows_schema(runtime, side, plan) for side in range(len(SIDES))]
        if changed and list(map(_plain, schemas)) != [_plain(sections[name].schema) for name in SIDES]:
            raise not_upgradable(_OTHER_COLUMNS)
        held = [_checked(sections[name], schema) for name, schema in zip(SIDES, schemas, strict=True)]
        held = [mapped(_with_valid_times, batches) for batches in held]
        if plan is None:
            runtime.early = [[_cargo_of(batch) for batch in batches] for batches in held]
            held = [[], []]
        elif (job := job_after(join)) is None:
            runtime.begin()
        else:
            saved = Snapshot(job if plan.later is None else plan.later.job, rest[0], pages and pages.within(_LATER))
            waiting = _checked(sections["waiting"], waiting_schema(plan))
            runtime.begin(windowing=Windowing(plan, resources, saved.restore(share_of_windows(resources)), waiting))
    return JoinState(runtime, held, [each.advances for each in snapshots]), snapshots


def _side_of(join: JoinOptions, side: int, snapshot: Snapshot) -> SideRun:
    if snapshot.plan is None:
        return SideRun.advanced(join, side, None, snapshot.advances)
    run = SideRun(join, side, snapshot.plan, snapshot.time(), True, counts=snapshot.counts)
    run.courses = snapshot.courses()
    return run


def settled_side(run: SideRun, probe: Probe) -> SideRun:
    """After an upgrade, a side's first rows show what the columns hold that it has begun to read."""
    saved = Snapshot(reading_job(run.join, run.side), _side_snapshot(run, (), None), probe=probe)
    settled = _side_of(run.join, run.side, saved)
    settled.unmatched, settled.guesses_types = run.unmatched, run.guesses_types
    if settled.carriage.stored != run.carriage.stored:
        raise not_upgradable(_OTHER_COLUMNS)
    return settled


def _checked(section: Section, schema: pa.Schema) -> Iterable[pa.RecordBatch]:
    nullable = [name for name in schema.names if name not in ("time", "matched", "snapshot", *ORDER)]
    if section.schema == schema or _plain(section.schema) != _plain(schema):
        return mapped(partial(checked, schema, nullable), section.batches)

    # Version 2 kept views and dictionaries within nested columns as they came.
    def in_todays_layout(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = checked(section.schema, nullable, batch).columns
        return pa.RecordBatch.from_arrays(list(map(laid_out, columns, schema.types)), schema=schema)

    return mapped(in_todays_layout, section.batches)


def _plain(schema: pa.Schema) -> pa.Schema:
    return pa.schema([(field.name, plain_type(field.type)) for field in schema])


def _with_valid_times(batch: pa.RecordBatch) -> pa.RecordBatch:
    times = numbers_of(batch["time"], np.int64)
    if ((times == UNSET) | (times == END)).any():
        raise damaged("a row's time is out of range")
    return batch


def _cargo_of(batch: pa.RecordBatch) -> Cargo:
    return Cargo(batch.select(range(batch.num_columns - 2)), numbers_of(batch["time"], np.int64))
